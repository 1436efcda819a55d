"""The variables, statistic and domains of a table of estimates, validated and converted to arrays."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from jaxsel._core.errors import InputError, build_unknown_name_error, validate_choice, validate_proportion
from jaxsel._formula.parsing import Formula, has_tilde, quote_name
from jaxsel._formula.responses import Responses, build_response_matrix
from jaxsel._formula.variables import check_finite_columns, check_no_missing
from jaxsel._inputs.samples.expressions import read_option_values, read_subpopulation
from jaxsel._inputs.samples.groups import cross_groups, list_columns, read_groups
from jaxsel._inputs.samples.options import TableOptions
from jaxsel.survey.statistics import Domains, Estimand, Function, Mean, Ratio, Statistic, Total

MAX_ESTIMATE_COUNT = 10**6

_STATISTICS = {"total": Total(), "mean": Mean(), "ratio": Ratio(), "median": Mean(), "quantile": Mean()}


class Variable(NamedTuple):
    """The estimand for one response, or for one level of a factor."""

    label: str
    estimand: Estimand
    is_indicator: bool
    """Whether its values are all 0 or 1, so that its mean is a proportion."""
    response: str
    """Its label without the level."""
    level: Any = None


def should_exclude_missing(missing: str) -> bool:
    """Whether `missing` excludes a row with a missing response from that estimate, instead of raising."""
    return validate_choice("missing", missing, ("error", "exclude")) == "exclude"


def parse_responses(responses: str | Sequence[str], table: pd.DataFrame) -> Formula:
    """Parse "y1 + y2", or a list of columns."""
    if not isinstance(responses, str | list | tuple) or not responses:
        raise InputError(f'Name the variables to estimate, as in "y1 + y2", not {responses!r}.')
    parts = [responses] if isinstance(responses, str) else responses
    text = " + ".join(quote_name(part) if part in table.columns else str(part).strip().lstrip("~") for part in parts)
    formula = Formula(text if has_tilde(text) else f"{text} ~ 1", table.columns)
    if formula.terms:
        raise InputError(f'The weights are already calibrated. Name only the variables, as in "y1 + y2", not {text!r}.')
    return formula


def _check_differentiable(statistic: Statistic, values: np.ndarray) -> None:
    requirement = "A statistic must return one number, computed from (weights, values) with jax.numpy"
    try:
        shape = jax.eval_shape(lambda *arrays: statistic(*arrays), values[:, 0], values)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise InputError(f"{requirement}, so that it can be differentiated: no NumPy, `if` or masks.") from error
    if getattr(shape, "shape", None) != ():
        raise InputError(f"{requirement}.")


class TableRequest:
    """The specification of a table of estimates. It changes neither the design nor the weights.

    Attributes:
        formula: The text of the formula.
        statistic: The name of the statistic.
        level: The confidence level.
        where: The label of the subpopulation's condition, or None.
        variables: The estimands, before they are crossed with the domains and quantiles.
        domains: The labels of the domains, or None.
        domain_names: The names of the columns that define them.
        reference: The index of the reference domain, or None.
        quantiles: The probabilities of any quantiles.
        excluded_counts: For each response, denominator, condition or domain with missing values, the number of rows
            excluded.
    """

    def __init__(self, formula: Formula, table: pd.DataFrame, is_used: np.ndarray, options: TableOptions) -> None:
        if not formula.responses:
            raise InputError(f'Name the variables to estimate, as in "y {formula.text}". For weights, use calibrate.')
        self.formula = formula.text
        self.level = validate_proportion("level", options.level)
        self._table = table
        self._is_used = is_used
        self._excludes_missing = should_exclude_missing(options.missing)
        statistic = self._read_statistic(options)
        self.excluded_counts: dict[str, int] = {}
        self.where, membership = read_subpopulation(table, options.where, is_used)
        self._record_missing(str(self.where), np.isnan(membership))
        self._is_included = is_used & (membership == 1)
        self._read_domains(options)
        responses = build_response_matrix(formula, table, rows=self._is_included, keeps_missing=self._excludes_missing)
        count = len(responses.labels) * self._domain_count * max(len(self.quantiles), 1)
        if count > MAX_ESTIMATE_COUNT:
            raise InputError(
                f"This table has {count:,} estimates; the limit is {MAX_ESTIMATE_COUNT:,}. Use fewer domains."
            )
        self.variables = self._build_variables(responses, statistic, options.denominator)

    @property
    def labels(self) -> pd.Index:
        """The table's index: variable (omitted for one variable with domains), non-reference domain, and quantile."""
        name = "variable_" if self.domains is not None and "variable" in self.domains.names else "variable"
        axes = [pd.Index([variable.label for variable in self.variables], name=name)]
        if self.domains is not None:
            domains = self.domains if self.reference is None else self.domains.delete(self.reference)
            axes = [*axes * (len(self.variables) > 1), domains]
        if self.quantiles:
            axes.append(pd.Index(self.quantiles, name="quantile"))
        if len(axes) == 1:
            return axes[0]
        grid = np.indices([len(axis) for axis in axes]).reshape(len(axes), -1)
        expanded_axes = [axis[indices] for axis, indices in zip(axes, grid, strict=True)]
        levels = [axis.get_level_values(index) for axis in expanded_axes for index in range(axis.nlevels)]
        return pd.MultiIndex.from_arrays(levels)

    @property
    def reference_label(self) -> Any:
        """The label of the reference domain, or None."""
        return None if self.domains is None or self.reference is None else self.domains[self.reference]

    def merge_domains(self, variables: list[Variable], parents: np.ndarray) -> "TableRequest":
        """Copy the request with other `variables`, and with domain d merged into the domain numbered `parents[d]`."""
        count = int(parents.max()) + 1

        def merge_variable(variable: Variable) -> Variable:
            if (domain := variable.estimand.domains.of_row) is None:
                return variable
            domains = Domains(np.append(parents, count)[domain], count)
            return variable._replace(estimand=replace(variable.estimand, domains=domains))

        merged = copy(self)
        merged.variables = list(map(merge_variable, variables))
        merged.domains = pd.RangeIndex(count)
        return merged

    def _read_statistic(self, options: TableOptions) -> Statistic:
        statistic = options.statistic
        if callable(statistic):
            self.statistic = getattr(statistic, "__name__", type(statistic).__name__).strip("<>")
            statistic = statistic if isinstance(statistic, Statistic) else Function(statistic)
            if type(statistic) in (Total, Mean, Ratio):
                self.statistic = self.statistic.lower()
        else:
            self.statistic = validate_choice("statistic", statistic, _STATISTICS)
            statistic = _STATISTICS[statistic]
        if (type(statistic) is Ratio) != (options.denominator is not None):
            raise InputError('statistic="ratio" and denominator= must be passed together.')
        self.quantiles: list[float] = []
        if options.statistic == "quantile":
            probabilities = np.atleast_1d(0.5 if options.quantiles is None else options.quantiles).tolist()
            self.quantiles = [validate_proportion("Each quantile", p) for p in probabilities or [None]]
        elif options.quantiles is not None:
            raise InputError('quantiles needs statistic="quantile".')
        elif options.statistic == "median":
            self.statistic = "quantile"
            self.quantiles = [0.5]
        return statistic

    def _read_denominator(self, denominator: Any) -> tuple[str, np.ndarray]:
        name, values = read_option_values(self._table, "denominator", denominator, self._is_included)
        self._record_missing(name, np.isnan(values))
        check_finite_columns(np.where(np.isnan(values), 0, values)[:, None], [name], range(len(values)))
        return name, values

    def _read_domains(self, options: TableOptions) -> None:
        columns = list_columns(options.by, len(self._table))
        groups = [read_groups(self._table, "by", by, "sample", is_required=False) for by in columns]
        self._domain = np.zeros(len(self._table), int)
        for codes, labels in groups:
            self._record_missing(str(labels.name), self._is_included & (codes < 0))
        for codes, _ in groups:
            self._is_included = self._is_included & (codes >= 0)
        if not self._is_included.any():
            raise InputError("No row that has a weight has a value in every column of by.")
        self._domain[self._is_included], labels = cross_groups(groups, self._is_included)
        self._domain_count = len(labels)
        self.domains = labels if groups else None
        self.domain_names = list(labels.names) if groups else []
        self.reference = None if options.versus is None else self._find_domain_index(options.versus)

    def _find_domain_index(self, label: Any) -> int:
        if self.domains is None or len(self.domains) < 2:
            raise InputError("versus names a reference domain, so by must give two or more domains.")

        def format_domain(label: Any) -> str:
            parts = label if isinstance(label, tuple | list) else [label]
            return ",".join(f"{part:.15g}" if isinstance(part, float) else str(part) for part in parts)

        domain_texts = [format_domain(domain) for domain in self.domains]
        if format_domain(label) not in domain_texts:
            raise build_unknown_name_error("domain", format_domain(label), domain_texts)
        return domain_texts.index(format_domain(label))

    def _record_missing(self, name: str, is_missing: np.ndarray) -> None:
        """Count the rows with a missing value, or raise InputError unless `missing` is "exclude"."""
        if not self._excludes_missing:
            check_no_missing(name, is_missing, "sample", 'use missing="exclude"')
        if is_missing.any():
            self.excluded_counts[name] = int(is_missing.sum())

    def _build_estimand(self, statistic: Statistic, values: np.ndarray) -> Estimand:
        is_missing = np.isnan(values).any(1)
        if is_missing.any():
            values = np.where(is_missing[:, None], 0, values)
        domain = np.where(self._is_included & ~is_missing, self._domain, self._domain_count)
        if not self._is_used.all():
            domain = domain[self._is_used]
            values = values[self._is_used]
        domains = Domains(domain, self._domain_count) if domain.any() else Domains()
        return Estimand(statistic, values, domains, self.reference)

    def _build_variables(self, responses: Responses, statistic: Statistic, denominator: Any) -> list[Variable]:
        values, labels, levels = responses
        if type(statistic) not in (Total, Mean, Ratio):
            label = " + ".join(dict.fromkeys(labels))
            self._record_missing(label, np.isnan(values).any(1))
            estimand = self._build_estimand(statistic, values)
            _check_differentiable(statistic, estimand.values)
            return [Variable(label, estimand, False, label)]
        name, divisors = ("", None) if denominator is None else self._read_denominator(denominator)
        variables = []
        for column, label, level in zip(values.T, labels, levels, strict=True):
            if level is not None and self.quantiles:
                raise InputError(
                    f"A quantile needs numbers, but '{label}' is categorical. For the codes of a Stata, SPSS or SAS "
                    "file, read it with labels=False."
                )
            self._record_missing(label, np.isnan(column))
            estimand = self._build_estimand(statistic, column[:, None] if divisors is None else np.c_[column, divisors])
            suffix = "" if divisors is None else f" / {name}"
            full_label = label + ("" if level is None else f"[{level}]") + suffix
            is_indicator = divisors is None and bool(((estimand.values == 0) | (estimand.values == 1)).all())
            variables.append(Variable(full_label, estimand, is_indicator, label + suffix, level))
        return variables
