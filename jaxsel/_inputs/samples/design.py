"""The sampling design of one sample, read from its columns and validated."""

from dataclasses import replace
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxsel._core.errors import InputError, quote_names, validate_choice
from jaxsel._formula.variables import check_no_missing
from jaxsel._inputs.population_forms import NUMBER_TYPES
from jaxsel._inputs.samples.design_options import DesignOptions
from jaxsel._inputs.samples.groups import compact_codes, list_columns, nest_clusters, read_groups, read_positive_column
from jaxsel._inputs.totals import KnownTotals
from jaxsel._io.cells import format_row, to_numeric_array
from jaxsel._io.read import resolve_column
from jaxsel.survey.designs.nonresponse import add_response_stage
from jaxsel.survey.designs.sample import Sample

_PROBABILITY_TOLERANCE = 1e-6


class _SamplingStage(NamedTuple):
    """One stage of sampling. Its strata are the units of the previous stage."""

    unit: np.ndarray
    """Each row's unit."""
    stratum: np.ndarray
    """Each unit's stratum."""
    fraction: np.ndarray
    """Each unit's sampling fraction, conditional on the previous stages."""


def _build_lonely_error(subject: str, unit: str) -> InputError:
    hint = 'Merge it with another, or choose lonely="remove", "average" or "adjust".'
    return InputError(f"{subject} has only one {unit}, so its variance is unknown. {hint}")


class SampleDesign:
    """The stages of a sample, and its weights.

    A row of weight 0 may have missing values. If its design columns are complete, its unit still counts as sampled.

    Attributes:
        weights: The design weights of the rows in `is_used`.
        notes: The assumptions that were made.
        is_simple: Whether this is a simple random sample.
        is_population_scale: Whether the final weights sum to the population's size, and were not normalised.
    """

    def __init__(
        self,
        table: pd.DataFrame,
        weights: np.ndarray | None,
        is_used: np.ndarray,
        options: DesignOptions,
        known: KnownTotals,
    ) -> None:
        size = known.size
        self.notes: list[str] = []
        self._table = table
        self._lonely = validate_choice("lonely", options.lonely, ("error", "remove", "average", "adjust"))
        self._has_probabilities = options.probabilities is not None
        if options.fpc is not None and self._has_probabilities:
            raise InputError("fpc and probabilities both specify the sampling fractions. Pass only one of them.")
        clusters = list_columns(options.cluster, len(table))
        fraction_values = list_columns(options.probabilities if self._has_probabilities else options.fpc, len(table))
        if weights is None and not fraction_values:
            simple_size = self._infer_srs_population_size(options, known)
            if known.is_relative:
                weights = np.full(len(table), simple_size / len(table))
            else:
                fraction_values = [simple_size]
        self._check_stage_counts(len(clusters), len(fraction_values), weights is not None)

        strata, self._stratum_labels = read_groups(table, "strata", options.strata, "sample", is_used)
        units = [read_groups(table, "cluster", column, "sample", is_used)[0] for column in clusters]
        columns = [self._read_fraction_column(value, is_used) for value in fraction_values]
        is_sampled_row = np.logical_and.reduce(
            [strata >= 0, *(unit >= 0 for unit in units), *(c.notna() for c in columns)]
        )
        self._is_used = is_used[is_sampled_row]
        self._rows = np.flatnonzero(is_sampled_row)
        parent, present_codes = compact_codes(strata[is_sampled_row])
        self._stratum_labels = self._stratum_labels[present_codes]
        self._stages: list[_SamplingStage] = []
        for labels, column in zip_longest(units, columns) if units or columns else [(None, None)]:
            unit, stratum = (
                (np.arange(len(parent)), parent) if labels is None else nest_clusters(parent, labels[is_sampled_row])
            )
            fraction = np.zeros(len(stratum)) if column is None else self._compute_fractions(column, unit, stratum)
            self._stages.append(_SamplingStage(unit, stratum, fraction))
            parent = unit

        stage_probabilities = [stage.fraction[stage.unit] for stage in self._stages]
        self._probabilities = np.prod(stage_probabilities, axis=0)
        self._response_rates = None
        if options.response_rate is not None:
            self._response_rates = self._read_rates(options.response_rate, is_used)
            self._probabilities[self._is_used] *= self._response_rates
        self.weights = 1 / self._probabilities if weights is None else weights[is_used]
        if size is not None and not 0.5 < self.weights.sum() / size < 2:
            self.notes.append(
                f"The weights sum to {self.weights.sum():,.6g}, but the population has {size:,.6g} units."
            )
        has_equal_weights = np.ptp(self.weights) <= 1e-9 * self.weights[0]
        is_one_group = len(self._stratum_labels) == 1 and not clusters
        self.is_simple = is_one_group and has_equal_weights and bool(self._is_used.all())
        is_size_stated = size is not None and not known.is_size_estimated
        self.is_population_scale = not known.is_relative if is_size_stated else self._has_inverse_probability_weights()

    def _has_inverse_probability_weights(self) -> bool:
        """False for normalised weights: a mean near 1, many values below 1, or a sum far below what the fpc implies."""
        if self._probabilities.all():
            return bool(self.weights.sum() > 0.8 * (1 / self._probabilities[self._is_used]).sum())
        return bool(self.weights.mean() >= 2 and (self.weights < 1).mean() < 0.05)

    def _infer_srs_population_size(self, options: DesignOptions, known: KnownTotals) -> float:
        size = known.size
        if size is None or options.strata is not None or options.cluster is not None:
            raise InputError(
                "The sample's weights are unknown. Name a column with weights=, fpc= or probabilities=, or for a "
                "simple random sample give the population or its size."
            )
        if known.is_size_estimated:
            self.notes.append("With no weights or fpc, the rows were taken as a simple random sample.")
            return size
        self.notes.append(
            f"The targets sum to {size:,.6g}, which was taken as a scale and not as the population's size, so there "
            f"is no finite population correction. If it is the size, give fpc={size:.6g}."
            if known.is_relative
            else f"With no weights or fpc, the rows were taken as a simple random sample of {size:,.0f}."
        )
        return size

    def _check_stage_counts(self, cluster_count: int, fraction_count: int, has_weights: bool) -> None:
        if fraction_count > cluster_count + 1 or (fraction_count < cluster_count and not has_weights):
            raise InputError(
                f"cluster names {cluster_count} stages, but {self._fraction_option} has {fraction_count}. Give one for "
                "each stage, and one more if rows were sampled within the last clusters."
            )

    @property
    def _fraction_option(self) -> str:
        return "probabilities" if self._has_probabilities else "fpc"

    def _read_fraction_column(self, value: Any, is_required: np.ndarray) -> pd.Series:
        if isinstance(value, NUMBER_TYPES):
            if float(value) > 1 and len(self._stratum_labels) > 1 and not self._has_probabilities:
                raise InputError(
                    f"fpc={value:g} could be the size of the population or of each of its "
                    f"{len(self._stratum_labels):,} strata. Name a column that gives each row its stratum's size."
                )
            value = np.full(len(self._table), float(value))
        column = resolve_column(self._table, self._fraction_option, value)
        values = to_numeric_array(str(column.name), column)
        check_no_missing(str(column.name), np.isnan(values) & is_required, "sample")
        return pd.Series(values, name=column.name)

    def _read_rates(self, value: Any, is_used: np.ndarray) -> np.ndarray:
        if not self._has_probabilities:
            raise InputError("response_rate needs probabilities=, with each sampling unit's inclusion probability.")
        column = np.full(len(self._table), float(value)) if isinstance(value, NUMBER_TYPES) else value
        rates = read_positive_column(self._table, "response_rate", column, is_used)[is_used]
        if rates.max() > 1 + _PROBABILITY_TOLERANCE:
            raise InputError(f"A response_rate is at most 1, not {rates.max():g}. Pass a proportion, not a percentage.")
        return np.where(rates > 1 - 1e-9, 1, rates)

    def _describe_stratum(self, stratum: int, row: int) -> str:
        """Name a stratum of the stage that is being read, for an error message."""
        if self._stages:
            return f"the cluster of {format_row(self._rows[row])}"
        return "the sample" if len(self._stratum_labels) == 1 else f"stratum '{self._stratum_labels[stratum]}'"

    def _compute_fractions(self, column: pd.Series, unit: np.ndarray, stratum: np.ndarray) -> np.ndarray:
        """Compute each unit's sampling fraction. As in R, an fpc is either a population count or a fraction."""
        values = column.to_numpy()[self._rows]
        group = unit if self._has_probabilities else stratum[unit]
        group_values = np.zeros(group.max() + 1)
        group_values[group] = values
        if (differs := group_values[group] != values).any():
            row = int(differs.argmax())
            raise InputError(
                f"The probability '{column.name}' varies within the cluster of {format_row(self._rows[row])}. List a "
                "column for each stage, with each unit's probability at that stage."
                if self._has_probabilities
                else f"The fpc '{column.name}' varies within {self._describe_stratum(group[row], row)}. It must have "
                "one value there. For units with unequal probabilities, use probabilities=."
            )
        is_probability = (values > 0) & (values <= 1 + _PROBABILITY_TOLERANCE * self._has_probabilities)
        if self._has_probabilities:
            if not is_probability.all():
                row = int(is_probability.argmin())
                raise InputError(
                    f"A probability must be in (0, 1], but '{column.name}' is {values[row]:g} in "
                    f"{format_row(self._rows[row])}. Use 1 for certainty units, and allocate the rest of n to the "
                    "others."
                )
            return np.where(group_values > 1 - 1e-9, 1, group_values)
        if is_probability.all():
            return group_values[stratum]
        counts = np.bincount(stratum)
        if (is_too_small := (group_values < counts)[group]).any():
            row = int(is_too_small.argmax())
            kind = "clusters" if len(stratum) < len(unit) else "units"
            raise InputError(
                f"The fpc is {values[row]:g} in {self._describe_stratum(group[row], row)}, which has "
                f"{counts[group[row]]:,} sampled {kind}. It must count the population's {kind}."
            )
        return (counts / group_values)[stratum]

    def _infer_row_stage(self, certain_only: bool) -> list[_SamplingStage]:
        """Infer a stage of rows within clusters, if the weights imply one and it contributes most of the variance."""
        cluster = self._stages[-1].unit
        row_counts = np.bincount(cluster)
        if len(row_counts) == len(cluster) or self._probabilities.max() <= 0.5:
            return []
        probability = np.bincount(cluster, self._probabilities) / row_counts
        cluster_weight_sums = np.bincount(cluster[self._is_used], self.weights, len(row_counts))
        fraction = row_counts / (probability * cluster_weight_sums)
        is_dominant = probability * (1 - fraction) > 1 - probability + _PROBABILITY_TOLERANCE
        is_sampled = is_dominant & (row_counts > 1) & (probability >= certain_only)
        if not is_sampled.any():
            return []
        note = "The weights show that rows were sampled within clusters, so that stage counts in the standard errors."
        self.notes += [note] * (note not in self.notes)
        return [_SamplingStage(np.arange(len(cluster)), cluster, np.where(is_sampled, fraction, 1)[cluster])]

    def _check_lonely_strata(
        self, stage: _SamplingStage, strata: np.ndarray, fraction: np.ndarray, is_first: bool
    ) -> None:
        is_lonely = (np.bincount(strata)[strata] == 1) & (fraction < 1)
        if is_first and is_lonely.any() and is_lonely[fraction < 1].all() and self._lonely != "adjust":
            raise InputError("No stratum has two sampling units, so there is no variance to estimate. Merge strata.")
        if is_lonely.any() and (self._lonely == "error" or (self._lonely == "average" and is_lonely.all())):
            subject = (
                f"Stratum {quote_names(self._stratum_labels[stage.stratum[is_lonely]])}"
                if is_first
                else (f"At a later stage, the cluster of {format_row(self._rows[is_lonely[stage.unit].argmax()])}")
            )
            raise _build_lonely_error(subject, "sampling unit" + " with probability below 1" * self._has_probabilities)

    def build_sample(self, as_declared: bool, omits_later_stages: bool = False) -> Sample:
        """Build the design as arrays.

        Args:
            as_declared: If false, include the stage that `_infer_row_stage` infers in clusters of any probability.
            omits_later_stages: Whether to include a later stage only within certainty units.
        """
        rows = np.arange(len(self.weights))
        samples: list[Sample] = []
        cumulative_fraction = np.ones(len(self._stratum_labels))
        for stage in self._stages + self._infer_row_stage(as_declared):
            # A later stage's variance is multiplied by the product of the earlier stages' sampling fractions.
            fraction = 1 - cumulative_fraction[stage.stratum] * (1 - stage.fraction) if samples else stage.fraction
            if omits_later_stages:
                fraction = np.where(cumulative_fraction[stage.stratum] < 1, 1, fraction)
            strata = stage.stratum
            if self._has_probabilities:
                strata = compact_codes(np.where(stage.fraction < 1, strata, len(cumulative_fraction)))[0]
            cumulative_fraction = cumulative_fraction[stage.stratum] * stage.fraction
            if samples and (fraction == 1).all():
                continue
            self._check_lonely_strata(stage, strata, fraction, is_first=not samples)
            unit = stage.unit[self._is_used]
            psu = None if len(strata) == len(rows) and (unit == rows).all() else unit
            samples.append(Sample(rows, self.weights, fraction, strata, int(strata.max()) + 1, psu))
        sample = replace(samples[0], later=tuple(samples[1:]))
        if self._response_rates is not None:
            sample = self._add_nonresponse(sample, self._response_rates)
        if all((stage.fraction == 1).all() for stage in sample.stages) and self.weights.mean() > 1.5:
            raise InputError(
                f"By {self._fraction_option}, every unit was sampled, but the mean weight is "
                f"{self.weights.mean():.3g}. Name the stage that was sampled, with a list for cluster and "
                f"{self._fraction_option}, or omit it."
            )
        return sample

    def _add_nonresponse(self, sample: Sample, rates: np.ndarray) -> Sample:
        first = self._stages[0]
        strata = first.stratum[first.unit[self._is_used]]
        sample = add_response_stage(sample, rates, strata, len(self._stratum_labels))
        is_lonely = (np.bincount(strata)[strata] == 1) & (sample.later[-1].fraction < 1)
        if is_lonely.any() and self._lonely == "error":
            raise _build_lonely_error(f"Stratum {quote_names(self._stratum_labels[strata[is_lonely]])}", "respondent")
        return sample
