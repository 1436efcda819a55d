"""The steps that precede a calibration: the weights, totals, the design, its replicates, nonresponse and households."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from jaxsel._analysis.samples.respondents import RespondentDesign
from jaxsel._core.errors import InputError, validate_integer
from jaxsel._formula.model_matrix import ModelMatrix
from jaxsel._formula.parsing import Formula
from jaxsel._inputs.samples.design import SampleDesign
from jaxsel._inputs.samples.generated_replicates import generate_replicates
from jaxsel._inputs.samples.groups import compact_codes, list_column_names, read_groups, read_positive_column
from jaxsel._inputs.samples.options import CalibrationOptions, SampleOptions
from jaxsel._inputs.samples.replicates import find_replicate_columns
from jaxsel._inputs.samples.response_request import read_response_request
from jaxsel._inputs.samples.weights import read_weights
from jaxsel._inputs.totals import KnownTotals, read_known_totals
from jaxsel._runtime.segments import compute_weighted_sums
from jaxsel.survey.designs.sample import restrict_stage

_NO_TOTALS = KnownTotals(None, np.zeros(0))


def _compute_household_means(values: np.ndarray, household: np.ndarray) -> np.ndarray:
    sizes = np.bincount(household)
    return compute_weighted_sums(values, 1 / sizes[household], household, len(sizes))[household]


def _describe_totals(known: KnownTotals) -> list[str]:
    notes = []
    if known.is_size_estimated:
        notes.append(
            f"The targets are shares, so they were scaled to the design weights' sum of {known.size:,.7g}. Standard "
            "errors of totals treat that size as known."
        )
    if known.reference_size is not None:
        notes.append(
            f"The totals come from a reference sample with an effective size of {known.reference_size:,.0f}. Standard "
            "errors treat them as known."
        )
    return notes


class PreparedSample:
    """A sample's formula, design and respondents. `_prepare_design` sets the attributes that depend on the population.

    Attributes:
        table: The data.
        formula: The parsed formula.
        is_used: A mask of the rows that have a weight and responded. Every other array contains only those rows.
        design: The stages of sampling. With `respondent`, a `RespondentDesign`.
        replicates: The replicate weights' variance method, or None.
        replicate_names: The names of their columns.
        replicate_note: A description of the replicates if they were made from the design, and otherwise None.
        exported_design: The sampling units and strata that jackknife weights from `weight_columns` encode, or None.
    """

    def __init__(self, formula: str, table: pd.DataFrame, options: SampleOptions) -> None:
        if table.empty:
            raise InputError("The sample has no rows.")
        design, respondent = options.design, options.response.respondent
        self.table = table
        self._options = options
        self._seed = validate_integer("seed", options.seed, 0)
        self._lonely: Any = design.lonely.replace("error", "remove") if isinstance(design.lonely, str) else None
        self.replicate_names = find_replicate_columns(table, options.replicates, options.weights)
        reserved = self.replicate_names + list_column_names(
            *(options.weights, design.cluster, design.fpc, design.probabilities, design.response_rate),
            *(options.calibration.same_within, respondent),
        )
        self.formula = Formula(formula, table.columns, reserved)
        is_final = options.population is None and respondent is None
        self._provided = read_weights(table, options.weights, self.replicate_names, options.replicates, is_final)
        self._response = read_response_request(table, self.formula, options, self._provided.is_used, reserved)
        self.is_used = self._provided.is_used if self._response is None else self._response.is_respondent
        self._has_intercept = self.formula.intercept and options.population is not None
        self._households: np.ndarray | None = None

    def _read_design(self, known: KnownTotals) -> SampleDesign:
        magnitudes = None if self._provided.values is None else np.abs(self._provided.values)
        return SampleDesign(self.table, magnitudes, self._provided.is_used, self._options.design, known)

    def _estimate_size(self) -> float:
        """Sum the design weights, which are 1 if nothing determines them."""
        if self._provided.values is None and not self._options.design.list_non_default("fpc", "probabilities"):
            return len(self.table)
        return float(self._read_design(_NO_TOTALS).weights.sum())

    def _read_totals(self, matrix: ModelMatrix, numeric_names: list[str] | None = None) -> KnownTotals:
        """Match the population to the design columns, as `read_known_totals` does."""
        options = self._options
        if options.population is None:
            return _NO_TOTALS
        weights = None
        if isinstance(options.weights, str):
            weights = pd.Series(self._provided.values, self.table.index, name=options.weights)[self._provided.is_used]
        return read_known_totals(
            options.population, matrix, weights, numeric_names, options.population_weights, self._estimate_size
        )

    def _rescale_for_bounds(self, known: KnownTotals) -> list[str]:
        """Rescale the weights if their sum is too far from the population size for `bounds`. Return any note."""
        values, replicates, *_ = self._provided
        bounds = self._options.calibration.bounds
        if bounds is None or values is None or known.size is None or not self.formula.intercept:
            return []
        if min(bounds[0], 0.5) < (factor := known.size / values.sum()) < max(bounds[1], 2):
            return []
        replicates = replicates and replace(replicates, weights=replicates.weights * factor)
        self._provided = self._provided._replace(values=values * factor, replicates=replicates)
        return [f"The weights were multiplied by {factor:,.6g} to sum to the population's size, before bounds applied."]

    def _prepare_design(self, known: KnownTotals) -> None:
        """Read the design, make any replicates, and adjust the sample and its replicates for nonresponse."""
        self._known = known
        if self._has_intercept and known.size is None:
            raise InputError("The population's totals lack its size. Add it under the name 'N'.")
        notes = self._rescale_for_bounds(known) + _describe_totals(known)
        design = self._read_design(known)
        design.notes += notes
        self.design: SampleDesign | RespondentDesign = design
        _, self.replicates, _, self.exported_design = self._provided
        self.replicate_note: str | None = None
        if self._options.replicates.generates_replicates:
            self.replicates, self.replicate_names, self.replicate_note = generate_replicates(
                design.build_sample(as_declared=False), self._options.replicates, self._lonely, self._seed
            )
        if self._response is None:
            return
        self.design = adjusted = RespondentDesign(design, self.table, self._response)
        if self.replicates is not None:
            self.replicates = adjusted.adjust_replicates(self.replicates, self._seed if self.replicate_note else None)
        if self.exported_design is not None:
            self.exported_design = restrict_stage(
                self.exported_design, adjusted.model.fit.respondents, adjusted.weights
            )

    def average_within_households(self, weights: np.ndarray) -> np.ndarray:
        """Replace each nonzero weight by the mean of those in its household, if `same_within` was provided."""
        if self._households is None:
            return weights
        is_nonzero = weights != 0
        means = np.bincount(self._households, weights) / np.maximum(np.bincount(self._households, is_nonzero), 1)
        return means[self._households] * is_nonzero

    def _apply_households(self, x: np.ndarray, options: CalibrationOptions) -> np.ndarray:
        """Read the working variances, and replace `x` by its household means so that members get the same weight."""
        self._dispersion: Any = 1.0
        if options.dispersion is not None:
            values = read_positive_column(self.table, "dispersion", options.dispersion, self.is_used)[self.is_used]
            self._dispersion = values / values.mean()
        if options.same_within is None:
            return x
        household = read_groups(self.table, "same_within", options.same_within, "sample", self.is_used)[0]
        self._households = household = compact_codes(household[self.is_used])[0]
        weights = _compute_household_means(self.design.weights[:, None], household)[:, 0]
        if not np.allclose(weights, self.design.weights, rtol=1e-9):
            self.design.notes.append("Design weights that differed within a household were averaged.")
        self.design.weights = weights
        if self.replicate_note is not None:
            units = np.asarray(self.design.build_sample(as_declared=True).psu_of_row)
            if len(np.unique(units * len(household) + household)) > household.max() + 1:
                raise InputError(
                    "Replicates resample whole households of same_within, but a household spans several sampling "
                    "units. Name the households, or units that contain them, in cluster=."
                )
        if self.replicates is not None:
            means = _compute_household_means(self.replicates.weights.T, household)
            self.replicates = replace(self.replicates, weights=means.T)
        if options.dispersion is not None:
            self._dispersion = _compute_household_means(self._dispersion[:, None], household)[:, 0]
        return _compute_household_means(x, household)

    def expand_to_series(self, values: np.ndarray, fill_value: float) -> pd.Series:
        """Label `values` with the table's index. Rows outside `is_used` get `fill_value`."""
        expanded = np.full(len(self.is_used), float(fill_value))
        expanded[self.is_used] = values
        return pd.Series(expanded, self.table.index, copy=False)
