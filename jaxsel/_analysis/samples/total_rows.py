"""A table of estimates with its total rows: over each factor's levels, and over each column of domains."""

from itertools import groupby

import numpy as np
import pandas as pd

from jaxsel._analysis.samples.estimate_table import EstimateOutcome, compute_estimate_table
from jaxsel._inputs.samples.table_request import TableRequest, Variable
from jaxsel._runtime.arrays import use_numpy
from jaxsel._runtime.precision import compute_context
from jaxsel.survey.statistics import Estimand

TOTAL_LABEL = "Total"


def _add_level_totals(request: TableRequest) -> list[Variable]:
    """Append to each factor's variables their sum, whose `level` is None."""
    variables: list[Variable] = []
    for response, group in groupby(request.variables, lambda variable: variable.response):
        variables += group
        last = variables[-1]
        if last.level is not None and last.is_indicator:
            estimand = Estimand(last.estimand.statistic, np.ones_like(last.estimand.values), last.estimand.domains)
            variables.append(Variable(response, estimand, True, response))
    return variables


def _label_rows(request: TableRequest, domains: pd.DataFrame) -> pd.DataFrame:
    """Build the label columns of the table of `request`, whose listed domains have the labels `domains`."""
    factors = {variable.response for variable in request.variables if variable.level is not None}
    levels = [
        (TOTAL_LABEL if variable.response in factors else None) if variable.level is None else variable.level
        for variable in request.variables
    ]
    is_level_total = [variable.level is None and variable.response in factors for variable in request.variables]
    shape = len(request.variables), len(domains), max(len(request.quantiles), 1)
    variable, domain, quantile = np.indices(shape).reshape(3, -1)
    columns = {
        "variable_index": variable,
        "last_domain": domains.index[domain],
        "is_total": np.array(is_level_total)[variable],
        "is_indicator": np.array([item.is_indicator for item in request.variables])[variable],
        "response": np.array([item.response for item in request.variables], object)[variable],
        "level": np.array(levels, object)[variable],
        "quantile": np.array(request.quantiles or [np.nan])[quantile],
    }
    return pd.DataFrame(columns | {index: labels.to_numpy(object)[domain] for index, labels in domains.items()})


def compute_table_with_totals(result: EstimateOutcome) -> pd.DataFrame:
    """Estimate the total rows, and put each after the rows that it covers. A table of differences gets none.

    Returns:
        The columns of `result.table`; the labels `response`, `level` and `quantile`; each column of domains, named by
        its position; and the flags `is_total` and `is_indicator`.
    """
    request = result.request
    domains = pd.DataFrame(index=[0]) if request.domains is None else pd.DataFrame(request.domains.tolist())
    domains = domains.astype(object)
    if request.reference is not None:
        labels = _label_rows(request, domains.drop(index=request.reference))
        return labels.join(result.table.reset_index(drop=True))
    variables = _add_level_totals(request)
    parts = []
    is_last = np.ones(len(domains), bool)
    for column_count in range(domains.shape[1], -1, -1):
        if column_count < domains.shape[1]:
            leading = domains.iloc[:, :column_count]
            is_last = (leading != leading.shift(-1)).any(axis=1).to_numpy() | (domains.index == len(domains) - 1)
        merged = request.merge_domains(variables, np.cumsum(is_last) - is_last)
        with compute_context(), use_numpy():
            table = compute_estimate_table(merged, result.variance, result.weights).table
        merged_labels = domains[is_last].copy()
        merged_labels.iloc[:, column_count:] = TOTAL_LABEL
        labels = _label_rows(merged, merged_labels)
        if request.statistic == "mean":
            # A factor's shares sum to 1 in every sample.
            table.loc[labels["is_total"].to_numpy() & (table["n"] > 0), ["se", "lower", "upper", "cv"]] = 0, 1, 1, 0
        labels["is_total"] |= column_count < domains.shape[1]
        parts.append(labels.join(table.reset_index(drop=True)))
    return pd.concat(parts).sort_values(["variable_index", "last_domain"], kind="stable", ignore_index=True)
