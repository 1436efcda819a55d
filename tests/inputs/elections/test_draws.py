import numpy as np
import pandas as pd
import pytest
import xarray
from numpy.testing import assert_allclose

import jaxsel
from jaxsel._inputs.elections.draws import validate_external_draws
from jaxsel._inputs.problem import Problem
from tests.references import make_mixed_data, make_regression_data

DATA = make_regression_data(0, 100, 4, correlation=0)
PROBLEM = Problem("y ~ .", DATA)


def sample_draws(data=DATA, formula="y ~ .", **options):
    return jaxsel.average(formula, data, **options).draws(200)


DRAWS = sample_draws()
COEF, SIGMA = DRAWS.coef.to_numpy(), DRAWS.sigma
STRONGEST_TERM = DRAWS.coef.drop(columns="Intercept").mean().idxmax()


def assert_draws_equal(actual, expected=DRAWS):
    pd.testing.assert_frame_equal(actual.coef, expected.coef)
    assert_allclose(actual.sigma, expected.sigma)


def group_by_chain(values):
    return np.reshape(values, (4, 50, *np.shape(values)[1:]))


@pytest.mark.parametrize(
    "sites",
    [
        {"alpha": COEF[:, 0], "beta": COEF[:, 1:], "tau": SIGMA},
        {"intercept": COEF[:, 0], "slopes": COEF[:, 1:], "mu": np.ones((200, 100))},
        {"alpha": SIGMA, "beta": COEF, "lambda": COEF**2},
        {"Intercept": COEF[:, 0], "x0": COEF[:, 1], "rest": COEF[:, 2:]},
    ],
)
def test_vector_sites_from_numpyro_and_their_arviz_forms(sites):
    sites = sites | {"sigma": SIGMA}
    chains = {name: group_by_chain(values) for name, values in sites.items()}
    dataset = xarray.Dataset(
        {name: (("chain", "draw", f"{name}_dim_0")[: values.ndim], values) for name, values in chains.items()},
        {"chain": range(4), "draw": range(50)},
    )
    tree = xarray.DataTree.from_dict({"posterior": dataset})
    # arviz.extract shuffles the samples in this way when num_samples is set.
    extracted = dataset.stack(sample=("chain", "draw")).isel(sample=np.random.default_rng(0).permutation(200))
    for posterior in (sites, chains, dataset, tree, tree["posterior"], extracted):
        assert_draws_equal(validate_external_draws(PROBLEM, posterior))


def test_dataframe_of_draws_is_accepted():
    assert_draws_equal(
        validate_external_draws(
            PROBLEM, DRAWS.coef.assign(sigma=SIGMA, lp=0).rename(columns={"Intercept": "(Intercept)"})
        )
    )


def test_bambi_factors_interactions_and_bases_are_matched():
    data, formula = make_mixed_data(0, 120), "y ~ g * h + x0 * g + poly(x1, 2) + I(x2 ** 2) + exp(x1)"
    expected = sample_draws(data, formula)
    coef = expected.coef
    crossed = [(g, h) for g in "bc" for h in "vwz"]
    vectors = {
        "g": (["c", "b"], ["g[T.c]", "g[T.b]"]),
        "h": (list("vwz"), [f"h[T.{h}]" for h in "vwz"]),
        "g:h": ([f"{g}, {h}" for g, h in crossed], [f"g[T.{g}]:h[T.{h}]" for g, h in crossed]),
        "x0:g": (["b", "c"], ["x0:g[T.b]", "x0:g[T.c]"]),
        "poly(x1, 2)": ([0, 1], ["poly(x1, 2)[1]", "poly(x1, 2)[2]"]),
    }
    scalars = {name: coef[name] for name in ("Intercept", "x0", "I(x2 ** 2)")}
    scalars |= {"np.exp(x1)": coef["exp(x1)"], "sigma": expected.sigma}
    dataset = xarray.Dataset(
        {name: (("chain", "draw"), group_by_chain(values.tolist())) for name, values in scalars.items()}
        | {
            name: (("chain", "draw", f"{name}_dim"), group_by_chain(coef[columns].values))
            for name, (_, columns) in vectors.items()
        },
        {f"{name}_dim": labels for name, (labels, _) in vectors.items()},
    )
    assert_draws_equal(validate_external_draws(Problem(formula, data), dataset), expected)
    with pytest.raises(jaxsel.InputError, match="same first level"):
        validate_external_draws(Problem(formula, data), dataset.assign_coords(g_dim=["a", "b"]))


@pytest.mark.parametrize(
    ("sites", "message"),
    [
        ({"alpha": COEF[:, 0], "u": COEF[:, 1:], "v": COEF[:, 1:], "sigma": SIGMA}, "Any of the posterior's 'u', 'v'"),
        ({"beta": COEF[:, :2], "sigma": SIGMA}, "lacks 'Intercept', 'x0'"),
        ({"beta": COEF, "scale": SIGMA}, "lacks 'sigma'"),
        ({"beta": COEF[:50], "sigma": SIGMA}, "a different number"),
    ],
)
def test_unmatched_sites_raise(sites, message):
    with pytest.raises(jaxsel.InputError, match=message):
        validate_external_draws(PROBLEM, sites)


@pytest.mark.parametrize(
    "draws",
    [
        sample_draws(DATA.assign(**{STRONGEST_TERM: DATA[STRONGEST_TERM] / 10})),
        sample_draws(DATA.assign(y=DATA.y * 100)),
        sample_draws(DATA.assign(y=DATA.y / 10)),
        sample_draws(DATA.assign(y=DATA.y - 2 * DATA[STRONGEST_TERM])),
        sample_draws(DATA.assign(y=DATA.y.to_numpy()[::-1]), criterion=0, force_in=list(DATA)[:4]),
        DRAWS._replace(sigma=SIGMA * 3),
        DRAWS._replace(sigma=SIGMA / 3),
    ],
    ids=[
        "column",
        "larger response",
        "smaller response",
        "another response",
        "shuffled rows",
        "wide sigma",
        "narrow sigma",
    ],
)
def test_draws_inconsistent_with_data_raise(draws):
    with pytest.raises(jaxsel.InputError, match="does not fit the data"):
        jaxsel.vote("y ~ .", DATA, posterior=draws)


def test_slopes_inconsistent_with_sigma_raise():
    data = make_regression_data(0, 100, 4, correlation=0, noise=0.3)
    with pytest.raises(jaxsel.InputError, match="its sigma is about"):
        validate_external_draws(
            Problem("y ~ .", data), sample_draws(data.assign(**{STRONGEST_TERM: data[STRONGEST_TERM] * 50}))
        )


@pytest.mark.parametrize("noise", [1e-3, 1, 30])
@pytest.mark.parametrize("rows", [9, 400])
@pytest.mark.parametrize("prior", ["g:0.01", "g:1", "g", "hyper-g/n"])
def test_shrinkage_posterior_is_accepted(prior, rows, noise):
    data = make_regression_data(1, rows, 4, noise=noise).assign(w=np.geomspace(1, 1000, rows))
    draws = sample_draws(data, prior=prior, weights="w")
    assert_draws_equal(validate_external_draws(Problem("y ~ .", data, "w"), draws), draws)


def test_robust_and_centred_posteriors_are_accepted():
    contaminated = DATA.copy()
    contaminated.loc[:4, STRONGEST_TERM] += 30
    contaminated.loc[5:9, "y"] -= 40
    assert_draws_equal(validate_external_draws(Problem("y ~ .", contaminated), DRAWS))
    assert_draws_equal(validate_external_draws(Problem("y ~ .", DATA + 100), DRAWS))


def test_average_provides_draws_as_voters():
    average = jaxsel.average("y ~ .", DATA)
    assert_draws_equal(validate_external_draws(PROBLEM, average, 300, 7), average.draws(300, 7))
    result = jaxsel.vote("y ~ .", DATA, posterior=average, penalty=1e-9, rules="plurality")
    # With a negligible penalty, each voter's first choice is the model that it was drawn from.
    assert_allclose(result.inclusion, average.inclusion, atol=0.02)
