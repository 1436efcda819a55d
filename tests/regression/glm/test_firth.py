import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import expit

from jaxsel.regression.glm.fitter import GlmFitter
from jaxsel.regression.selection.fitter import RegressionData
from tests.regression.glm.glm_references import FAMILIES, generate_table


@pytest.mark.parametrize(("name", "is_complete"), [("binomial", False), ("binomial", True), ("poisson", False)])
@pytest.mark.parametrize("seed", range(3))
def test_firth_estimate_maximises_penalised_likelihood(name, is_complete, seed):
    x, y, weights, offset = generate_table(seed, name, 40, 3)
    x = (x - x.mean(0)) / x.std(0)
    x[:, 0] = np.isin(np.arange(40), np.flatnonzero(y == 0)[: seed + 1])
    y = 1.0 * (x[:, 1] > x[:, 2]) if is_complete else y
    design = np.c_[np.ones(40), x]

    def compute_objective(coef):
        eta = design @ coef + offset
        cumulant = np.logaddexp(0, eta) if name == "binomial" else np.exp(eta)
        variance = expit(eta) * expit(-eta) if name == "binomial" else np.exp(eta)
        return weights @ (cumulant - y * eta) - np.linalg.slogdet(design.T * (weights * variance) @ design)[1] / 2

    actual = GlmFitter(RegressionData(x, y, weights, offset), FAMILIES[name], True).coefficients(np.ones((1, 3), bool))[
        0
    ]
    np.testing.assert_allclose(actual, minimize(compute_objective, np.zeros(4), method="BFGS", tol=1e-9).x, atol=2e-3)
