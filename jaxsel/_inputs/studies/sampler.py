"""The sampling designs of a study, built from its options and the population's columns."""

import numbers
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from jaxsel._core.errors import InputError, quote_names, validate_choice, validate_integer
from jaxsel._formula.variables import check_no_missing
from jaxsel._inputs.samples.expressions import read_option_values
from jaxsel._inputs.samples.groups import (
    compact_codes,
    list_columns,
    nest_clusters,
    read_groups,
    read_positive_column,
)
from jaxsel._inputs.studies.options import SamplingOptions
from jaxsel._inputs.studies.population import Population
from jaxsel._io.cells import format_row
from jaxsel.survey.designs.allocation import allocate_sample, compute_inclusion_probabilities, compute_neyman_shares
from jaxsel.survey.designs.base import Design, get_sample_shape
from jaxsel.survey.designs.clusters import Clustered, TwoStage
from jaxsel.survey.designs.nonresponse import Nonresponse
from jaxsel.survey.designs.pps import PpsClass, RandomisedSystematic
from jaxsel.survey.designs.stratified import SimpleRandom, Stratified


def resolve_designs(defaults: SamplingOptions, designs: Any) -> dict[str | None, SamplingOptions]:
    """Return each design's options by label. Options that a design omits come from `defaults`."""
    if designs is None:
        return {None: defaults}
    if not (isinstance(designs, Mapping) and designs and all(isinstance(item, Mapping) for item in designs.values())):
        raise InputError(
            'designs must map each label to the options of a design, as in {"simple": {}, "pps": {"size": "x"}}.'
        )
    for options in designs.values():
        for name in options:
            validate_choice("design option", name, SamplingOptions.list_names())
    return {str(label): replace(defaults, **options) for label, options in designs.items()}


def _read_complete_values(table: pd.DataFrame, option: str, value: Any) -> np.ndarray:
    """Evaluate an option to one finite value per unit."""
    values = read_option_values(table, option, value, np.ones(len(table), bool))[1]
    check_no_missing(value if isinstance(value, str) else option, ~np.isfinite(values), "population")
    return values


class Sampler:
    """Builds one design for any sample size. Its sampling units are the first-stage clusters, or else the rows.

    Args:
        population: The population.
        options: The design options.
        pps_class: The design class for sampling with probability proportional to size.

    Attributes:
        strata: The stratum index of each sampling unit.
        cluster: The cluster index of each row, or None.
        size: The size measure of each sampling unit, or None.
        counts: The number of sampling units in each stratum.
        min_counts: The minimum sample size of each stratum.
    """

    def __init__(
        self, population: Population, options: SamplingOptions, pps_class: PpsClass = RandomisedSystematic
    ) -> None:
        self.options = options
        self._table = table = population.data
        self._pps_class = pps_class
        self.strata, labels = read_groups(table, "strata", options.strata, "population")
        self._labels = [str(label) for label in labels]
        self._read_stages()
        sizes = None if options.size is None else read_positive_column(table, "size", options.size)
        self.size = None if sizes is None else self._sum_by_unit(sizes)
        self._is_take_all = self._read_take_all()
        self.counts = np.bincount(self.strata)
        self.min_counts = np.where(self._is_take_all, self.counts, np.minimum(self.counts, 2))
        self._shares = self._read_allocation(population)
        self._response = None if options.response is None else self._read_response()

    def _sum_by_unit(self, values: np.ndarray) -> np.ndarray:
        return values if self.cluster is None else np.bincount(self.cluster, values)

    def _read_stages(self) -> None:
        columns = list_columns(self.options.cluster, len(self._table))
        per_cluster = self.options.per_cluster
        if len(columns) > 2:
            raise InputError(f"cluster names {len(columns)} stages, but a study supports one or two.")
        if (per_cluster is not None and not columns) or (per_cluster is None and len(columns) == 2):
            raise InputError(
                "Two stages need both cluster= and per_cluster=, the number of rows or smaller clusters drawn in each."
            )
        self._per_cluster = None if per_cluster is None else validate_integer("per_cluster", per_cluster, 2)
        codes = [read_groups(self._table, "cluster", column, "population")[0] for column in columns]
        self.cluster, self._second_stage = None, None
        if codes:
            self.cluster, self.strata = nest_clusters(self.strata, codes[0])
            self._second_stage = nest_clusters(self.cluster, codes[1]) if len(codes) == 2 else None

    def _read_take_all(self) -> np.ndarray:
        """Return a mask of the take-all strata. Units that satisfy a `take_all` condition move to a new stratum."""
        value = self.options.take_all
        labels = [str(label) for label in list_columns(value, len(self._table))]
        if value is None or (self.options.strata is not None and set(labels) <= set(self._labels)):
            return np.isin(self._labels, labels)
        is_label = isinstance(value, str) and value.replace(" ", "").isalnum() and value not in self._table.columns
        if is_label or len(labels) != 1 or not hasattr(value, "__len__"):
            raise InputError(
                f'take_all must be a condition such as "staff > 500", a column of true and false, or some of the '
                f"strata{f' {quote_names(self._labels)}' * (self.options.strata is not None)}, not {value!r}."
            )
        values = _read_complete_values(self._table, "take_all", value)
        if not np.isin(values, (0, 1)).all() or not values.any():
            raise InputError('take_all must be true or false in each row, as "staff > 500" is, and true in some.')
        self.strata, present_strata = compact_codes(
            np.where(self._sum_by_unit(values) > 0, len(self._labels), self.strata)
        )
        self._labels = [*(self._labels[stratum] for stratum in present_strata[:-1]), "take-all"]
        return present_strata == present_strata[-1]

    def _read_allocation(self, population: Population) -> np.ndarray:
        if self.options.allocation is None:
            return self.counts
        if self.options.strata is None:
            raise InputError("allocation divides n among strata. Pass strata=, or remove allocation.")
        name, _, column = str(self.options.allocation).partition(":")
        if validate_choice("allocation", name.lower(), ("proportional", "equal", "neyman")) == "neyman":
            values = (
                _read_complete_values(self._table, "allocation", column.strip()) if column else population.values[1]
            )
            size = np.ones(len(self.strata)) if self.size is None else self.size
            return compute_neyman_shares(self._sum_by_unit(values), self.strata, size)
        if column:
            raise InputError(f'Only a Neyman allocation takes a column, as in "neyman:{column}".')
        return self.counts if name.lower() == "proportional" else np.ones(len(self.counts))

    def _read_response(self) -> np.ndarray:
        value = self.options.response
        value_by_row = np.full(len(self._table), value) if isinstance(value, numbers.Real) else value
        values = _read_complete_values(self._table, "response", value_by_row)
        if (is_invalid := (values < 0) | (values > 1)).any() or not values.any():
            row = int(is_invalid.argmax())
            raise InputError(
                f"response must be probabilities from 0 to 1, not all 0, but {format_row(row)} has {values[row]:g}."
            )
        return values

    def is_simple(self, n: Any) -> bool:
        """Whether the design is simple random sampling."""
        return not self.options.provided_modifiers and (isinstance(n, SimpleRandom) or not isinstance(n, Design))

    def draws_complete_groups(self, groups: np.ndarray) -> bool:
        """Whether every sample contains either all or none of the rows of each group."""
        last_stage = self._second_stage[0] if self._second_stage else None if self._per_cluster else self.cluster
        last_stage = np.arange(len(groups)) if last_stage is None else last_stage
        return len(np.unique(groups * len(groups) + last_stage)) == groups.max() + 1

    def list_identity_arrays(self) -> list[np.ndarray]:
        """List the arrays that determine the samples, besides `strata`, `cluster` and `size`."""
        shares = None if self.options.allocation is None else self._shares
        minimums = None if self.options.take_all is None else self.min_counts
        arrays = [shares, minimums, self._per_cluster, self._second_stage and self._second_stage[0], self._response]
        return [np.append(values, index_in_list) for index_in_list, values in enumerate(arrays) if values is not None]

    def allocate(self, n: Any) -> pd.Series:
        """Return the number of sampling units to draw from each stratum."""
        index = pd.Index(self._labels, name="stratum")
        if not isinstance(n, Mapping | pd.Series):
            unit_name = "units" if self.cluster is None else "clusters"
            if validate_integer("n", n, 2) > self.counts.sum():
                raise InputError(
                    f"n is {n:,}, but the population has only {self.counts.sum():,} {unit_name}. Decrease n."
                )
            if n < self.min_counts.sum():
                take_all_count = self.counts[self._is_take_all].sum()
                raise InputError(
                    f"n is {n:,}, but {f'{take_all_count:,} {unit_name} are take-all and ' * bool(take_all_count)}a "
                    f"variance requires two units in each stratum: {self.min_counts.sum():,} in all."
                )
            return pd.Series(allocate_sample(int(n), self._shares, self.min_counts, self.counts), index)
        if self.options.allocation is not None:
            raise InputError("n is given for each stratum, so allocation has no effect. Remove it.")
        requested = dict(zip(index[self._is_take_all], self.counts[self._is_take_all], strict=True))
        requested |= {str(label): count for label, count in n.items()}
        if requested.keys() != set(index):
            raise InputError(f"n is given for the strata {quote_names(n.keys())}, but they are {quote_names(index)}.")
        bounds = zip(index, self.min_counts.tolist(), self.counts.tolist(), strict=True)
        return pd.Series(
            [validate_integer(f"n for stratum '{name}'", requested[name], *limits) for name, *limits in bounds], index
        )

    def format_size(self, n: Any) -> str:
        """Return a label that distinguishes values of `n`, including those with equal totals."""
        if isinstance(n, Mapping | pd.Series):
            return ", ".join(f"{label}={count}" for label, count in self.allocate(n).items())
        return type(n).__name__ if isinstance(n, Design) else str(validate_integer("n", n))

    def estimate_row_count(self, design: Design) -> float:
        """Return the approximate mean number of responding rows in a sample of `design`."""
        if isinstance(design, Nonresponse):
            return self.estimate_row_count(design.design) * float(design.response.mean())
        if isinstance(design, Clustered):
            return self.estimate_row_count(design.design) * float(design.sizes.mean())
        if isinstance(design, TwoStage):
            return self.estimate_row_count(design.design) * np.minimum(design.sizes, design.per_cluster).mean()
        return get_sample_shape(design).rows

    def has_variance(self, n: Any) -> bool:
        """False if a stratum of a PPS sample has exactly one non-certainty unit."""
        if self.size is None:
            return True
        sizes = np.split(self.size[np.argsort(self.strata, kind="stable")], np.cumsum(self.counts)[:-1])
        pairs = zip(sizes, self.allocate(n), strict=True)
        return all(count - (compute_inclusion_probabilities(size, count) == 1).sum() != 1 for size, count in pairs)

    def _build_first_stage(self, n: Any) -> Design:
        counts = self.allocate(n).to_numpy()
        if self.size is None or counts.sum() == len(self.strata):
            return Stratified(self.strata, counts)
        if not self.has_variance(n):
            raise InputError("Only one non-certainty unit is drawn, so the variance is undefined. Increase n.")
        return self._pps_class(self.size, counts, self.strata)

    def build_design(self, n: Any) -> Design:
        """Build the design. `n` is a number of units or clusters, a mapping from stratum to number, or a `Design`."""
        if isinstance(n, Design):
            if conflicting := [name for name in self.options.provided_modifiers if name != "response"]:
                raise InputError(f"n is a Design, so {conflicting[0]} has no effect. Remove it.")
            design = n
        else:
            design = self._build_first_stage(n)
        if self._second_stage is not None and self._per_cluster:
            design = Clustered(self._second_stage[0], TwoStage(self._second_stage[1], design, self._per_cluster))
        elif self.cluster is not None:
            per_cluster = self._per_cluster
            design = TwoStage(self.cluster, design, per_cluster) if per_cluster else Clustered(self.cluster, design)
        return design if self._response is None else Nonresponse(design, self._response)
