"""`select` with splicing, the lasso and a validation table, against least squares and scikit-learn."""

import pickle
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.linear_model import ElasticNet

import jaxsel
from jaxsel import InputError


def make_table(row_count, column_count, family="gaussian", seed=0, slope=1.5):
    """Autocorrelated columns, of which x3 and x10 matter."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, column_count))
    x[:, 1:] += 0.8 * x[:, :-1]
    eta = slope * (x[:, 3] - x[:, 10])
    if family == "gaussian":
        y = 5 + eta + rng.normal(size=row_count)
    else:
        y = rng.poisson(np.exp(eta / 4)) if family == "poisson" else 1 * (rng.random(row_count) < expit(eta))
    return pd.DataFrame(np.column_stack([x + 10, y]), columns=[*(f"x{index}" for index in range(column_count)), "y"])


def compute_rss(table, terms):
    design = np.column_stack([np.ones(len(table)), table[list(terms)]])
    return ((table.y - design @ np.linalg.lstsq(design, table.y)[0]) ** 2).sum()


WIDE = make_table(60, 2100)


@pytest.fixture(scope="module")
def wide_selection():
    return jaxsel.select("y ~ .", WIDE)


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
def test_default_search_of_a_wide_table_equals_the_fit_of_the_true_terms(family):
    table = make_table(150, 2100, family)
    actual = jaxsel.select("y ~ .", table, family=family)
    expected = jaxsel.select("y ~ x3 + x10", table, family=family, force_in="x3 + x10")
    assert (actual.terms, actual.is_exact, actual.criterion, len(actual.candidates)) == (
        ["x3", "x10"],
        False,
        "ebic",
        2100,
    )
    assert_allclose(actual.coef, expected.coef, rtol=1e-6)
    assert_allclose(actual.predict(table[["x3", "x10"]]), expected.fitted, rtol=1e-6)
    assert_allclose(actual.coef_path.loc[2, actual.coef.index], actual.coef, rtol=1e-5)
    assert expected.is_exact


def test_no_swap_among_all_columns_improves_the_selected_model():
    table = make_table(30, 1100, slope=0.3)
    selection = jaxsel.select("y ~ .", table, search="splicing", criterion=0, max_size=2)
    x, y = np.hsplit((table - table.mean()).to_numpy(), [1100])
    for retained in selection.terms:
        designs = np.stack(np.broadcast_arrays(x[:, int(retained[1:])], x.T), axis=2)
        assert_allclose(selection.rss, ((y - designs @ np.linalg.pinv(designs) @ y) ** 2).sum(1).min())


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
def test_splicing_matches_the_exact_search_with_factors_hierarchy_and_constraints(family):
    table = make_table(120, 12, family).assign(g=np.resize(list("abc"), 120), w=np.resize([1, 2, 4], 120)[::-1])
    table["y"] = np.where((table.g == "b") & (table.x5 > 10), table.y.max(), table.y)
    options = {"family": family, "weights": "w", "weight_type": "frequency", "max_size": 8}
    options |= {"force_in": "x0", "force_out": "x4"}
    actual, expected = (
        jaxsel.select("y ~ . + g:x5 + I(x3^2)", table, search=search, **options)
        for search in ("splicing", "exhaustive")
    )
    assert "g" in expected.terms
    assert actual.terms == expected.terms
    assert_allclose(actual.score, expected.score)
    intervals = actual.coef_table
    assert ((intervals.lower <= intervals.coef) & (intervals.coef <= intervals.upper)).all()


def test_splicing_lists_the_best_pair_and_is_equal_on_both_engines():
    table = make_table(25, 40, slope=0.5)
    compiled, eager = (
        jaxsel.select("y ~ .", table, search="splicing", max_size=2, engine=engine) for engine in ("jax", "numpy")
    )
    assert (compiled.engine, eager.engine) == ("jax", "numpy")
    assert list(compiled.table.index) == list(eager.table.index)
    assert_allclose(eager.model(2).rss, min(compute_rss(table, pair) for pair in combinations(table.columns[:-1], 2)))


def test_summary_and_report_show_only_listed_terms(wide_selection):
    summary = " ".join(str(wide_selection).split())
    assert "2 of 2,100 candidate terms" in summary
    assert "local search" in summary
    assert len(summary) < 6000
    assert wide_selection.coef_path.shape[1] < 60


def test_intervals_of_strong_terms_are_near_the_usual_ones(wide_selection):
    actual, naive = wide_selection.coef_table, wide_selection.intervals(method="naive")
    assert actual.attrs["method"] == "selective"
    assert_allclose(actual[["lower", "upper"]][1:], naive[["lower", "upper"]][1:], atol=0.05)


@pytest.mark.parametrize("options", [{"search": "splicing", "max_size": 2}, {"search": "lasso", "penalties": 0.3}])
def test_intervals_cover_selected_noise_terms(options, unchecked_shapes):
    is_covered = []
    for seed in range(8):
        table = jaxsel.select("y ~ .", make_table(30, 50, seed=seed, slope=0), criterion=0, **options).coef_table[1:]
        is_covered += list((table.lower <= 0) & (table.upper >= 0))
    assert np.mean(is_covered) > 0.85


def test_wide_result_can_be_pickled(wide_selection):
    assert_allclose(pickle.loads(pickle.dumps(wide_selection)).coef_table, wide_selection.coef_table)


def test_forced_terms_may_use_over_half_of_the_rows():
    forced = [f"x{index}" for index in range(100, 131)]
    assert jaxsel.select("y ~ .", make_table(60, 300, slope=20), force_in=forced).terms == ["x3", "x10", *forced]


def test_stability_covers_every_candidate(wide_selection):
    stability = wide_selection.stability(3, replace=False)
    assert len(stability.inclusion) == 2100
    assert stability.inclusion[["x3", "x10"]].min() > 0.5


def test_separated_wide_model_has_finite_coefficients():
    selection = jaxsel.select("y ~ .", WIDE.assign(y=WIDE.x7 > 10), family="binomial")
    assert selection.terms == ["x7"]
    assert selection.separation
    assert np.isfinite(selection.coef_table.to_numpy()[:, :6]).all()


@pytest.mark.parametrize("search", ["splicing", "forward", "lasso"])
def test_validation_score_is_the_loss_of_the_predictions(search):
    training, validation = make_table(40, 300), make_table(30, 300, seed=1)
    validation.loc[0, "y"] = np.nan
    selection = jaxsel.select("y ~ .", training, search=search, validation=validation, max_size=12)
    assert_allclose(selection.score, ((selection.predict(validation) - validation.y) ** 2).mean())
    assert selection.score == selection.table.score.min()
    assert "29 rows of the validation table" in " ".join(str(selection).split())


def test_validation_table_may_have_one_label():
    table = make_table(80, 12, "binomial")
    table["y"] = np.where(table.y, "yes", "no")
    validation = table[table.y == "yes"]
    selection = jaxsel.select("y ~ .", table, family="binomial", search="splicing", validation=validation)
    assert_allclose(selection.score, -2 * np.log(selection.predict(validation)).mean())


@pytest.mark.parametrize("options", [{"search": "splicing", "max_size": 3}, {"search": "lasso", "penalties": [1, 0.3]}])
def test_cross_validation_repeats_the_search_in_each_fold(options):
    table = WIDE.iloc[:, -400:].assign(x0=WIDE.x3)
    selection = jaxsel.select("y ~ .", table, criterion="cv", folds=2, **options)
    row_to_fold = np.random.default_rng(0).permutation(60) % 2
    losses = []
    for fold in range(2):
        path = jaxsel.select("y ~ .", table[row_to_fold != fold], criterion=0, **options).coef_path
        held_out = table[row_to_fold == fold].assign(Intercept=1)
        losses.append(((path.to_numpy() @ held_out[path.columns].to_numpy().T - held_out.y.to_numpy()) ** 2).mean(1))
    assert_allclose(selection.table.score, np.mean(losses, 0), rtol=1e-6)


@pytest.mark.parametrize("l1_ratio", [1, 0.02])
def test_lasso_coefficients_match_scikit_learn(l1_ratio):
    table = make_table(30, 300)
    x = table.drop(columns="y")
    selection = jaxsel.select("y ~ .", table, search="lasso", penalties=0.4, l1_ratio=l1_ratio, criterion="aic")
    # glmnet divides the ridge term by the standard deviation of the response.
    alpha = 0.4 * (l1_ratio + (1 - l1_ratio) / table.y.std(ddof=0))
    reference = ElasticNet(alpha, l1_ratio=0.4 * l1_ratio / alpha, tol=1e-12, max_iter=10**5).fit(
        x / x.std(ddof=0), table.y
    )
    assert_allclose(selection.coef.reindex(x.columns, fill_value=0), reference.coef_ / x.std(ddof=0), atol=1e-6)
    assert_allclose(selection.predict(x), reference.predict(x / x.std(ddof=0)), atol=1e-5)


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_fully_relaxed_lasso_is_the_refit_of_its_columns(family):
    table = make_table(150, 300, family)
    selection = jaxsel.select("y ~ .", table, family=family, search="lasso", relax=True, criterion="ebic", max_size=9)
    expected = jaxsel.select("y ~ x3 + x10", table, family=family, force_in="x3 + x10")
    assert selection.gamma == 0
    assert_allclose(selection.coef, expected.coef, rtol=1e-5)
    assert_allclose(selection.coef_path.loc[(selection.penalty, 0), selection.coef.index], selection.coef)


def test_lasso_summary_shows_a_few_penalties_and_split_intervals():
    selection = jaxsel.select("y ~ .", make_table(40, 50), search="lasso", relax=True, criterion="ebic", max_size=9)
    summary = " ".join(str(selection).split())
    assert "gamma is 0" in summary
    assert len(summary) < 3000
    assert selection.interval_method == "split"
    assert selection.coef_table.lower["x3"] < 1.5 < selection.coef_table.upper["x3"]
    assert selection.plot("path").get_xlabel() == "penalty"


def test_default_search_is_splicing_if_the_exact_search_exceeds_its_limit():
    table = make_table(100, 30)
    assert not jaxsel.select("y ~ .", table, coef_penalty=1).is_exact
    assert jaxsel.select("y ~ .", table[:20], max_size=2).is_exact
    assert jaxsel.select("y ~ .", WIDE.iloc[:, -300:], max_size=2).is_exact
    assert jaxsel.select("I(y > 5) ~ .", table.iloc[:15, -17:], family="binomial", max_size=2).is_exact


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ .", {"search": "forward"}, "2,100 columns, and the limit"),
        ("y ~ .", {"search": "exhaustive"}, "Too few rows"),
        ("y ~ .", {"criterion": "cp"}, "needs the full model"),
        ("y ~ .", {"criterion": "aic"}, "rows ran out"),
        ("y ~ .", {"search": "splicing", "n_best": 2}, "n_best has no effect"),
        ("y ~ .", {"relax": True}, "only to the lasso"),
        ("y ~ .", {"search": "lasso", "l1_ratio": 0}, "l1_ratio must be above 0"),
        ("y ~ .", {"search": "lasso", "penalties": [1, 0]}, "above 0"),
        ("y ~ x1 * x2", {"search": "lasso"}, "hierarchy=False"),
        ("y ~ x1", {"validation": WIDE, "criterion": "aic"}, "replaces the criterion"),
        ("y ~ x1", {"validation": WIDE[["y"]]}, "validation table lacks a column"),
        ("I(x1 + x2) ~ . + x1 + x2", {}, "fitted perfectly by 'x1', 'x2'"),
    ],
)
def test_invalid_input_is_named(formula, options, message):
    with pytest.raises(InputError, match=message):
        jaxsel.select(formula, WIDE, **options)


def test_splicing_reaches_the_best_model_from_sizes_over_max_size():
    rng = np.random.default_rng(3)
    table = pd.DataFrame(rng.normal(size=(40, 6)) @ rng.normal(size=(6, 60)) + rng.normal(size=(40, 60))).add_prefix(
        "x"
    )
    actual, expected = (
        jaxsel.select("x0 ~ .", table, search=search, max_size=3, by_size=True).table.rss
        for search in ("splicing", "exhaustive")
    )
    assert len(actual) == 4
    assert_allclose(actual.iloc[-1], expected.iloc[-1])
