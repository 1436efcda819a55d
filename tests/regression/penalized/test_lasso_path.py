import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxsel import InputError
from jaxsel._runtime.arrays import use_numpy
from jaxsel.regression.glm.family import FAMILIES
from jaxsel.regression.penalized import screening
from jaxsel.regression.penalized.path import fit_lasso_path

MEANS = {"gaussian": lambda eta: eta, "binomial": lambda eta: 1 / (1 + np.exp(-eta)), "poisson": np.exp}


def make_regression(family, row_count, column_count, seed=0):
    """Correlated columns in different units, with a constant column, a duplicate, and rows of weight 0."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, column_count)) + rng.normal(size=(row_count, 1))
    offset = rng.normal(size=row_count) / 4
    mean = MEANS[family](x[:, 2] - x[:, 3] + x[:, -1] / 2 + offset)
    y = {"gaussian": rng.normal, "binomial": lambda mean: rng.binomial(1, mean), "poisson": rng.poisson}[family](mean)
    x[:, 0] = 0.1
    x[:, 1] = -3 * x[:, 2]
    weights = rng.integers(0, 6, row_count).astype(float)
    return x * rng.uniform(0.1, 10, column_count) + 5, y.astype(float), weights, offset


def fit_in_numpy(x, y, family="gaussian", *arguments, **options):
    with use_numpy():
        return fit_lasso_path(x, y, FAMILIES[family], *arguments, **options)


def assert_optimal(path, x, y, family, weights, offset, factors=1.0, l1_ratio=1.0, intercept=True):
    shares = weights / weights.sum()
    centred = x - shares @ x * intercept
    scale = np.sqrt(shares @ centred**2)
    is_usable = (scale > 1e-9) & np.isfinite(factors)
    assert path.is_fitted.all()
    assert not path.slopes[:, ~is_usable].any()

    scores = shares * (y - MEANS[family](path.intercepts[:, None] + path.slopes @ x.T + offset))
    assert_allclose(scores.sum(1) if intercept else path.intercepts, 0, atol=1e-7)
    target = y - offset
    unit = np.sqrt(shares @ (target - shares @ target * intercept) ** 2) if family == "gaussian" else 1
    bounds = path.penalties[:, None] * np.broadcast_to(factors, len(scale))[is_usable]
    slopes = (path.slopes * scale)[:, is_usable]
    gradients = scores @ (centred[:, is_usable] / scale[is_usable]) - bounds * (1 - l1_ratio) / unit * slopes
    assert_allclose(gradients[slopes != 0], (l1_ratio * bounds * np.sign(slopes))[slopes != 0], atol=1e-6)
    assert (np.abs(gradients) <= l1_ratio * bounds + 1e-6).all()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("l1_ratio", [1.0, 0.6])
@pytest.mark.parametrize(("row_count", "column_count", "intercept"), [(60, 9, True), (60, 9, False), (30, 600, True)])
def test_path_satisfies_kkt_conditions(family, l1_ratio, row_count, column_count, intercept):
    x, y, weights, offset = make_regression(family, row_count, column_count)
    factors = np.resize([1.0, 1, 1, 2, 0.5], column_count)
    factors[[4, 5]] = 0, np.inf
    options = {"factors": factors, "l1_ratio": l1_ratio, "intercept": intercept}
    path = fit_in_numpy(x, y, family, weights, offset, penalties=20, **options)
    assert_optimal(path, x, y, family, weights, offset, **options)
    assert_array_equal(np.flatnonzero(path.slopes[0]), [4])
    assert np.count_nonzero(path.slopes[1]) > 1


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("penalties", [[1e-4], [0.3, 1e-2, 1e-3, 1e-5]])
def test_distant_penalties_reach_a_saturated_model(family, penalties):
    x, y, weights, offset = make_regression(family, 25, 400, seed=1)
    path = fit_in_numpy(x, y, family, weights, offset, penalties=np.array(penalties))
    assert_optimal(path, x, y, family, weights, offset)


@pytest.mark.parametrize(("family", "l1_ratio"), [("gaussian", 1.0), ("gaussian", 0.5), ("poisson", 1.0)])
def test_relaxed_fits_maximise_the_likelihood_on_each_support(family, l1_ratio):
    x, y, weights, offset = make_regression(family, 50, 150)
    path = fit_in_numpy(x, y, family, weights, offset, penalties=6, min_ratio=0.2, l1_ratio=l1_ratio, relax=True)
    intercepts, slopes = path.blend(0)
    scores = weights * (y - MEANS[family](intercepts[:, None] + slopes @ x.T + offset))
    assert_allclose((scores @ x)[path.slopes != 0], 0, atol=1e-4)
    assert not slopes[path.slopes == 0].any()
    assert_allclose(path.blend(0.25)[1], (path.slopes + 3 * slopes) / 4)


def test_blend_requires_relax():
    with pytest.raises(InputError, match="relax=True"):
        fit_in_numpy(*make_regression("gaussian", 20, 5)[:2]).blend(0.5)


@pytest.mark.parametrize("column_count", [20, 300])
def test_path_stops_before_max_size_is_exceeded(column_count):
    x, y, *_ = make_regression("gaussian", 40, column_count)
    full, limited = fit_in_numpy(x[:, 2:], y), fit_in_numpy(x[:, 2:], y, max_size=6)
    count = (np.count_nonzero(full.slopes, axis=1) > 6).argmax()
    assert_array_equal(limited.is_fitted, np.arange(100) < count)
    rows = np.minimum(np.arange(100), count - 1)
    assert_allclose(limited.slopes, full.slopes[rows], atol=1e-10)
    assert_allclose(limited.deviances, ((y - full.intercepts[:, None] - full.slopes @ x[:, 2:].T) ** 2).sum(1)[rows])


@pytest.mark.parametrize(
    ("family", "value"), [("gaussian", 0.0), ("gaussian", 0.7), ("binomial", 0.0), ("poisson", 3.0)]
)
def test_constant_response_selects_nothing(family, value):
    path = fit_in_numpy(make_regression(family, 20, 120)[0], np.full(20, value), family, penalties=5)
    assert path.is_fitted.all()
    assert not path.slopes.any()
    assert_allclose(MEANS[family](path.intercepts), value, atol=1e-6)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("family", "column_count"), [("gaussian", 150), ("binomial", 8)])
def test_compiled_paths_under_vmap_match_numpy(family, column_count):
    x, y, weights, offset = make_regression(family, 30, column_count)
    x = x[:, 2:]
    responses = np.array([y, y[::-1]])
    options = {"penalties": 15, "min_ratio": 0.05, "relax": family == "gaussian"}
    actual = jax.vmap(lambda y: fit_lasso_path(x, y, FAMILIES[family], weights, offset, **options))(responses)
    for index, response in enumerate(responses):
        expected = fit_in_numpy(x, response, family, weights, offset, **options)
        for actual_values, expected_values in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
            assert_allclose(actual_values[index], expected_values, atol=1e-6)


# From glmnet 4.1.6 with thresh = 1e-20: the last penalty, the intercept, two slopes, the deviance, and the size.
@pytest.mark.parametrize(
    ("family", "l1_ratio", "expected", "expected_size"),
    [
        ("gaussian", 1.0, [0.1330187, 0.2162265, 2.479035, -0.1348298, 14.80087], 13),
        ("gaussian", 0.5, [0.2660374, 0.2526073, 2.416628, -0.2061085, 18.0698], 12),
        ("binomial", 1.0, [0.0155052, -0.537035, 2.01372, 0.6021326, 4.261588], 12),
        ("binomial", 0.5, [0.0310104, -0.3211809, 1.278799, 0.4640129, 7.591877], 15),
        ("poisson", 1.0, [0.2764687, 0.9958357, 0.8667519, -0.05219531, 17.57623], 10),
        ("poisson", 0.5, [0.5529373, 1.119761, 0.7708263, -0.07054981, 21.66267], 14),
    ],
)
def test_path_matches_glmnet(family, l1_ratio, expected, expected_size):
    rows, columns = np.arange(1, 25), np.arange(1, 41)
    x = np.sin(np.outer(rows, columns) + columns**2 / 3)
    signal = x[:, 0] - x[:, 1] + np.cos(5 * rows**2) / 2
    y = {"gaussian": 3 * signal, "binomial": signal > 0, "poisson": np.floor(np.exp(1 + signal))}[family]
    options = {"penalties": 4, "min_ratio": 0.05, "l1_ratio": l1_ratio, "factors": np.append(np.ones(37), [0, 2, 1])}
    path = fit_in_numpy(x, y, family, 1 + rows % 3, np.cos(rows) / 4, **options)
    actual = [path.penalties[-1], path.intercepts[-1], *path.slopes[-1, [0, 37]], path.deviances[-1]]
    assert_allclose(actual, expected, rtol=2e-5)
    assert np.count_nonzero(path.slopes[-1]) == expected_size


def test_elastic_net_can_select_many_more_columns_than_rows():
    x, y, weights, offset = make_regression("gaussian", 20, 300)
    path = fit_in_numpy(x, y, "gaussian", weights, offset, penalties=np.array([0.4]), l1_ratio=0.01)
    assert_optimal(path, x, y, "gaussian", weights, offset, l1_ratio=0.01)
    assert np.count_nonzero(path.slopes) > 150


def test_path_does_not_depend_on_the_scale_of_counts_or_factors():
    x, y, *_ = make_regression("poisson", 30, 120)
    expected = fit_in_numpy(x[:, 2:], y, "poisson", penalties=8)
    actual = fit_in_numpy(x[:, 2:], y * 1e9, "poisson", penalties=8, factors=1e-12)
    assert_allclose(actual.slopes, expected.slopes, atol=1e-6)


@pytest.mark.parametrize("seed", [16, 28, 46])
def test_tied_columns_have_no_slopes_of_rounding_error(seed):
    rng = np.random.default_rng(seed)
    x, y = np.eye(150)[rng.integers(0, 150, 12)], rng.integers(0, 3, 12)
    path = fit_in_numpy(x, y, penalties=25)
    assert_optimal(path, x, y, "gaussian", np.ones(12), 0)
    assert np.abs(path.slopes[path.slopes != 0]).min() > 1e-9


@pytest.mark.parametrize("column_count", [11, 150])
def test_first_of_duplicate_columns_is_selected(column_count):
    x, y, *_ = make_regression("gaussian", 40, column_count)
    slopes = fit_in_numpy(np.column_stack([x[:, 2:], x[:, 2:]]), y).slopes
    assert not slopes[:, column_count - 2 :].any()


def test_duplicates_of_active_columns_do_not_fill_the_working_set(monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 80))
    y = x[:, :8].sum(1) + rng.normal(size=40)
    rounds, fit_penalties = [], screening.fit_penalties
    monkeypatch.setattr(screening, "fit_penalties", lambda *values: rounds.append(1) or fit_penalties(*values))
    actual = fit_in_numpy(np.repeat(x, 5, axis=1), y)
    assert len(rounds) < 12
    assert_allclose(actual.deviances, fit_in_numpy(x, y).deviances)
