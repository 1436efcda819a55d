"""The covariance of a table's estimates, and tests of association between its factors and its domains."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
import pandas as pd
from scipy.linalg import helmert

from jaxsel._analysis.samples.estimate_table import EstimateOutcome, list_rows
from jaxsel._analysis.samples.sample_variance import SampleVariance
from jaxsel._core.errors import InputError
from jaxsel._inputs.samples.groups import compact_codes
from jaxsel._inputs.samples.table_request import TableRequest, Variable
from jaxsel._runtime.arrays import use_numpy
from jaxsel._runtime.precision import compute_context
from jaxsel.survey.statistics import Domains, Estimand, Total

MAX_COVARIANCE_SIZE = 2000
"""The maximum number of estimates in a covariance matrix, and of cells in a test."""

MAX_TERM_ELEMENT_COUNT = 2 * 10**8
"""The maximum of that number times the number of sampling units or replicates."""

_ASSOCIATION_COLUMNS = ["chi2", "F", "df1", "df2", "p"]


def is_covariance_small(variance: SampleVariance, size: int) -> bool:
    """Whether a covariance of `size` estimates is within a tenth of each limit, so that outputs include it."""
    return 10 * size <= MAX_COVARIANCE_SIZE and 10 * size * variance.term_count <= MAX_TERM_ELEMENT_COUNT


def _check_size(variance: SampleVariance, size: int) -> None:
    max_size = min(MAX_COVARIANCE_SIZE, MAX_TERM_ELEMENT_COUNT // variance.term_count)
    if size > max_size:
        raise InputError(
            f"This needs the covariance of {size:,} estimates; the limit for this design is {max_size:,}. Use fewer "
            "variables or domains."
        )


def compute_covariance(result: EstimateOutcome) -> pd.DataFrame:
    """Compute the covariance matrix. The correlations are scaled by the table's standard errors."""
    table = result.table
    _check_size(result.variance, len(table))
    with compute_context(), use_numpy():
        terms = list_rows(result.request, result.variance.compute_terms(result.estimands).T)
        norms = np.linalg.norm(terms, axis=1)
        terms = terms * (table["se"].to_numpy() / np.where(norms > 0, norms, np.inf))[:, None]
    return pd.DataFrame(terms @ terms.T, table.index, table.index)


def group_categorical_variables(request: TableRequest) -> dict[str, list[Variable]]:
    """Get the variables of each factor or boolean response that is counted in two or more domains."""
    if request.domains is None or len(request.domains) < 2 or request.statistic not in ("total", "mean"):
        return {}
    indicators = [variable for variable in request.variables if variable.is_indicator]
    return {response: list(group) for response, group in groupby(indicators, lambda variable: variable.response)}


def _compute_share_terms(variance: SampleVariance, cells: Estimand, weights: np.ndarray) -> np.ndarray:
    def compute_shares(weights: np.ndarray) -> np.ndarray:
        totals = np.asarray(cells.estimates(weights))
        return totals / totals.sum()

    if variance.has_replicates:
        return variance.compute_replicate_terms(compute_shares)
    terms = variance.compute_terms([cells])
    return (terms - np.outer(terms.sum(1), compute_shares(weights))) / np.sum(cells.estimates(weights))


def _test_association(variables: Sequence[Variable], variance: SampleVariance, weights: np.ndarray) -> list[float]:
    """Divide Pearson's statistic by the sum of its generalised design effects (Rao and Scott, 1984)."""
    from scipy.special import fdtrc

    domains = variables[0].estimand.domains
    domain = np.asarray(domains.of_row)
    is_included = domain < domains.count
    level = sum(number * variable.estimand.values[:, 0] for number, variable in enumerate(variables, 1))
    if not is_included.any():
        return [np.nan] * len(_ASSOCIATION_COLUMNS)
    rows, columns = (compact_codes(np.asarray(codes, int)[is_included])[0] for codes in (level, domain))
    shape = int(rows.max()) + 1, int(columns.max()) + 1
    cell_count = shape[0] * shape[1]
    _check_size(variance, cell_count)
    codes = np.full(len(weights), cell_count)
    codes[is_included] = np.ravel_multi_index((rows, columns), shape)
    cells = Estimand(Total(), np.ones((len(weights), 1)), Domains(codes, cell_count))
    totals = np.asarray(cells.estimates(weights))
    shares = totals / totals.sum()
    expected = np.outer(shares.reshape(shape).sum(1), shares.reshape(shape).sum(0)).ravel()
    df = variance.compute_df(is_included)
    if min(shape) < 2 or shares.min() < 0 or df < 1:
        return [np.nan] * len(_ASSOCIATION_COLUMNS)
    discrepancy = np.sum((shares - expected) ** 2 / expected)
    contrasts = np.kron(helmert(shape[0]), helmert(shape[1])).T
    scaled_contrasts = contrasts / np.where(shares > 0, shares, np.inf)[:, None]
    terms = _compute_share_terms(variance, cells, weights) @ scaled_contrasts
    effects = np.linalg.pinv(contrasts.T @ scaled_contrasts, 1e-12, hermitian=True) @ (terms.T @ terms)
    statistic = discrepancy / np.trace(effects)
    effect_df = np.trace(effects) ** 2 / np.sum(effects * effects.T)
    p_value = fdtrc(effect_df, effect_df * df, statistic)
    return [is_included.sum() * discrepancy, statistic, effect_df, effect_df * df, p_value]


def compute_association_tests(result: EstimateOutcome) -> pd.DataFrame:
    """Test each categorical response for independence of the domains."""
    groups = group_categorical_variables(result.request)
    with compute_context(), use_numpy():
        rows = [_test_association(variables, result.variance, result.weights) for variables in groups.values()]
    return pd.DataFrame(rows, pd.Index(groups, name="variable"), _ASSOCIATION_COLUMNS, float)
