"""A test of each term of one model, given its other terms.

Source: Lumley and Scott (2014), "Tests for regression models fitted to survey data".
"""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxsel._analysis.model_fit import ModelFit
from jaxsel._core.errors import InputError, validate_choice
from jaxsel._inputs.problem_options import is_glm
from jaxsel._runtime.precision import compute_context

if TYPE_CHECKING:
    from jaxsel._inputs.glm_problem import GlmProblem

_RANK_TOLERANCE = 1e-10


def _compute_wald_statistic(coef: np.ndarray, root: np.ndarray) -> float:
    """Compute the F statistic for `coef = 0`. It is NaN if the covariance `root @ root.T` is singular."""
    errors = np.linalg.norm(root, axis=1)
    if not (errors > 0).all():
        return np.nan
    correlation_root = root / errors[:, None]
    values, vectors = np.linalg.eigh(correlation_root @ correlation_root.T)
    return float(((coef / errors @ vectors) ** 2 / values).mean()) if values[0] > _RANK_TOLERANCE else np.nan


def _compute_deviance_statistic(problem: "GlmProblem", fit: ModelFit, is_tested: np.ndarray) -> tuple[float, float]:
    """Compute the F statistic from the deviance without the columns `is_tested`, and its numerator's df.

    The change in deviance is distributed as a sum of chi-squared variables, weighted by the term's design effects.
    Satterthwaite's approximation matches its first two moments (Rao and Scott, 1984).
    """
    from jaxsel.regression.glm.covariance import compute_information_root

    fitter = problem.fitter
    deviances = fitter.fit_max_likelihood(np.stack([fit.columns, fit.columns & ~is_tested])).deviance
    rows = np.flatnonzero(is_tested[fit.columns]) + problem.formula.intercept
    coef = fitter.estimate_coefficients(fit.columns)
    information_root = compute_information_root(fitter.solver, fit.columns, coef)[-len(is_tested) :][is_tested]
    root = np.linalg.solve(np.linalg.qr(information_root.T, mode="r").T, fit.inference.root[rows])
    effects = np.linalg.eigvalsh(root @ root.T)
    return float(deviances[1] - deviances[0]) / effects.sum(), effects.sum() ** 2 / (effects**2).sum()


def _build_full_fit(selected: ModelFit) -> ModelFit:
    problem = selected.problem
    if problem.parent is not None or problem.is_wide:
        raise InputError('A wide table has no full model in which to test its terms. Use model="selected".')
    terms = ~problem.space.forced_out
    fit = ModelFit(problem, terms, problem.fitter.get_fitted_columns(problem.space, terms[None])[0])
    coefficient_count = int(fit.columns.sum()) + problem.formula.intercept
    problem.require_rows(coefficient_count + 1, "A test in the full model", 'Use model="selected".')
    return fit


@compute_context()
def compute_term_tests(selected: ModelFit, model: Any, method: Any) -> pd.DataFrame:
    """Tabulate the tests of `FittedModel.test_terms`, which documents `model` and `method`."""
    from scipy.special import chdtrc, fdtrc

    validate_choice("method", method, ("auto", "wald", "lrt"))
    fit = _build_full_fit(selected) if validate_choice("model", model, ("full", "selected")) == "full" else selected
    problem, (coef, root, _, residual_df) = fit.problem, fit.inference
    design = problem.design if is_glm(problem) else None
    column_terms = problem.space.column_terms
    records = {}
    for term in np.unique(column_terms[fit.columns]):
        is_tested = fit.columns & (column_terms == term)
        rows = np.flatnonzero(is_tested[fit.columns]) + problem.formula.intercept
        statistic, df, name = _compute_wald_statistic(coef[rows], root[rows]), float(len(rows)), "wald"
        # A Wald test of several columns rejects too often if their covariance is estimated from few clusters.
        has_few_units = design is not None and design.has_clusters and not design.is_plain and len(rows) > 1
        if is_glm(problem) and (method == "lrt" or (method == "auto" and (has_few_units or np.isnan(statistic)))):
            (statistic, df), name = _compute_deviance_statistic(problem, fit, is_tested), "lrt"
        statistic = np.maximum(statistic, 0)
        p = chdtrc(df, statistic * df) if np.isinf(residual_df) else fdtrc(df, residual_df, statistic)
        records[problem.formula.labels[term]] = len(rows), name, statistic, df, residual_df, p
    columns = ["columns", "method", "F", "df", "denominator_df", "p"]
    return pd.DataFrame.from_dict(records, orient="index", columns=columns).rename_axis("term")
