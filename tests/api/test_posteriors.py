import jax
import numpy as np
import numpyro
import pandas as pd
import pytest
import scipy.stats
import xarray
from numpy.testing import assert_allclose
from numpyro import distributions

import jaxsel
from jaxsel.regression import NormalInverseGamma
from tests.references import ReferenceDesign, make_regression_data

DATA = make_regression_data(0, 25, 3).eval("x0 = 10 + 3 * x0")
DESIGN = ReferenceDesign("y ~ .", DATA)
CENTRED = DESIGN.x - DESIGN.x.mean(0)
MEAN, COVARIANCE = np.array([1.0, 0.5, 0, -0.2]), np.diag([4, 0.1, 0.2, 0.3]) + 0.05
NAMED_PRIOR = NormalInverseGamma(
    pd.Series(MEAN, DESIGN.names)[::-1], pd.DataFrame(COVARIANCE, DESIGN.names, DESIGN.names), 3, 2
)


def run_vote(**options):
    return jaxsel.vote("y ~ .", DATA, rules="plurality", **options)


@pytest.mark.parametrize(
    ("prior", "precision", "mean", "df", "squares"),
    [
        ("g:4", CENTRED.T @ CENTRED / 4, np.zeros(4), 24, 0),
        ("ridge:0.2", np.diag(CENTRED.var(0) / 0.04), np.zeros(4), 24, 0),
        (NAMED_PRIOR, np.linalg.inv(COVARIANCE), MEAN, 25 + 6, 4),
    ],
)
def test_priors_match_closed_form_posterior(prior, precision, mean, df, squares):
    x, y = DESIGN.x, DESIGN.y
    posterior_precision = x.T @ x + precision
    centre = np.linalg.solve(posterior_precision, x.T @ y + precision @ mean)
    squares += y @ y + mean @ precision @ mean - centre @ posterior_precision @ centre
    coef, sigma = run_vote(prior=prior, draws=20_000).posterior
    assert scipy.stats.kstest(squares / sigma**2, "chi2", (df,)).pvalue > 1e-3
    whitened = (coef.to_numpy() - centre) / sigma[:, None] @ np.linalg.cholesky(posterior_precision)
    assert_allclose(whitened.T @ whitened / 20_000, np.eye(4), atol=0.04)


def test_numpyro_samples_and_arviz_form_agree():
    def sample_model():
        coef = [numpyro.sample(name, distributions.Normal(0, 30)) for name in DESIGN.names]
        sigma = numpyro.sample("sigma", distributions.LogNormal(0, 3))
        numpyro.sample("y", distributions.Normal(DESIGN.x @ jax.numpy.stack(coef), sigma), obs=DESIGN.y)

    run = numpyro.infer.MCMC(numpyro.infer.NUTS(sample_model), num_warmup=300, num_samples=2000, progress_bar=False)
    run.run(jax.random.key(0))
    result = run_vote(posterior=run.get_samples())
    assert_allclose(result.inclusion, run_vote(draws=2000).inclusion, atol=0.06)

    chains, shuffled = run.get_samples(group_by_chain=True), DESIGN.names[::-1]
    variables = {
        "beta": (("term", "chain", "draw"), [chains[name] for name in shuffled]),
        "sigma": (("chain", "draw"), chains["sigma"]),
    }
    arviz = xarray.DataTree.from_dict({"posterior": xarray.Dataset(variables, {"term": shuffled})})
    for posterior_form in (chains, arviz):
        assert list(run_vote(posterior=posterior_form).first_choice) == list(result.first_choice)


def test_penalty_path_reports_winner_changes():
    result = run_vote(draws=2000)
    path = result.penalty_path([0, 0.001, 6, 1000])
    assert path[["lowest", "highest"]].to_numpy().tolist() == [[0, 0.001], [6, 6], [1000, 1000]]
    assert list(path.winner) == ["x0 + x1 + x2", *run_vote(draws=2000, penalty=6).winners["plurality"], "1"]


SITES = {name: np.ones(5) for name in [*DESIGN.names, "sigma"]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"posterior": {"beta": np.ones((5, 2)), "sigma": np.ones(5)}}, "lacks 'Intercept', 'x0'"),
        ({"posterior": SITES | {"x1": np.ones((5, 2))}}, r"'x1' has shape \(5, 2\)"),
        ({"posterior": SITES | {"sigma": -np.ones(5)}}, "sigma finite and positive"),
        ({"posterior": jaxsel.Draws(pd.DataFrame(SITES), np.ones(5))}, "but the design's are"),
        ({"posterior": SITES, "prior": "g"}, "not both"),
        ({"prior": "g:-1"}, "finite and positive"),
        ({"prior": NormalInverseGamma(MEAN, 1, 1, 1)}, "by name"),
        ({"prior": NormalInverseGamma(0, -1, 1, 1)}, "positive definite"),
    ],
)
def test_invalid_input_raises(options, message):
    with pytest.raises(jaxsel.InputError, match=message):
        run_vote(**options)
