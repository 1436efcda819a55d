import numpy as np
import pytest
import scipy.optimize
from hypothesis import example, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from jaxsel._runtime.arrays import use_numpy
from jaxsel.survey import Linear, Logit, Margins, Raking
from tests.references import seeds


def generate_margins(seed, ridge=0.0):
    rng = np.random.default_rng(seed)
    x = np.column_stack([np.ones(30), rng.normal(size=(30, 3))])
    totals = np.append(1, rng.normal(0, 0.1, 3))
    return Margins(x, rng.dirichlet(np.full(30, 5)), totals, np.array([0, ridge, ridge, ridge]), 1.0)


@given(seeds, st.sampled_from([Linear, Raking, Logit]), st.floats(0.1, 0.9))
@example(0, Logit, 0.354638110922629)
def test_bounded_calibration_converges_if_and_only_if_feasible(seed, calibration_class, width):
    margins = generate_margins(seed)
    bounds = 1 - width, 1 + 2 * width
    with use_numpy():
        g, is_met = calibration_class(bounds)(margins)
    equations = margins.x.T * margins.weights
    assert is_met == scipy.optimize.linprog(np.zeros(30), A_eq=equations, b_eq=margins.totals, bounds=bounds).success
    assert bounds[0] <= g.min() and g.max() <= bounds[1]
    if is_met:
        assert_allclose(equations @ g, margins.totals, atol=1e-10)


@pytest.mark.parametrize(
    ("calibration", "distance"),
    [(Linear((0.8, 1.3)), lambda g: (g - 1) ** 2 / 2), (Raking((0.8, 1.3)), lambda g: g * np.log(g) - g + 1)],
)
def test_ridge_calibration_minimises_penalised_distance(calibration, distance):
    margins = generate_margins(0, ridge=0.5)
    x, weights, totals, *_ = margins

    def compute_objective(g):
        return weights @ distance(g) + (((weights * g) @ x - totals)[1:] ** 2).sum() / (2 * 0.5)

    size = scipy.optimize.LinearConstraint(weights, 1, 1)
    best = scipy.optimize.minimize(
        compute_objective, np.ones(30), bounds=[(0.8, 1.3)] * 30, constraints=size, tol=1e-14
    )
    with use_numpy():
        assert_allclose(calibration(margins)[0], best.x, atol=1e-4)
