"""The sample of a design-based regression, read from the design keywords of `estimate`."""

from abc import ABC, abstractmethod
from typing import Any, cast

import numpy as np
import pandas as pd

from jaxsel._core.errors import InputError, validate_choice
from jaxsel._inputs.options import parse_weights
from jaxsel._inputs.samples.design import SampleDesign
from jaxsel._inputs.samples.design_options import DesignOptions, ReplicateOptions
from jaxsel._inputs.samples.export_format import DF_COLUMN, SCALE_COLUMN
from jaxsel._inputs.samples.generated_replicates import generate_replicates
from jaxsel._inputs.samples.groups import list_column_names
from jaxsel._inputs.samples.replicates import find_replicate_columns
from jaxsel._inputs.samples.weights import read_weights
from jaxsel._inputs.totals import KnownTotals
from jaxsel._runtime.arrays import use_numpy
from jaxsel.regression.glm.sampling import ReplicateFactors, SamplingDesign
from jaxsel.survey.designs.sample import Lonely, Sample
from jaxsel.survey.regression_designs import ReplicateDesign, StageDesign
from jaxsel.survey.variance.jackknife import compute_jackknife_weights, iterate_deleted_units
from jaxsel.survey.variance.replicates import compute_rank_df

VARIANCE_METHODS = ("auto", "linearized", "jackknife")

DESIGN_COLUMN_OPTIONS = ("strata", "cluster", "fpc", "probabilities", "response_rate")

_MAX_JACKKNIFE_UNITS = 2000
_MAX_JACKKNIFE_ELEMENTS = 10**8


class SurveySample(ABC):
    """A table with its sampling weights and its design, before a formula or a subpopulation selects rows.

    Attributes:
        table: The data.
        weights: The weight of each row of `table`, or 0 if it has none.
        design_columns: The names of the columns that describe the design.
        notes: The assumptions that were made.
    """

    table: pd.DataFrame
    weights: np.ndarray
    design_columns: list[str]
    notes: list[str]

    @abstractmethod
    def build_design(self, is_included: np.ndarray) -> SamplingDesign:
        """Build the design of the rows of `table` in the mask `is_included`, all of which have a positive weight."""


def check_jackknife_size(sample: Sample) -> None:
    """Raise if refitting a model without each sampling unit of `sample` would take too long."""
    unit_count = sum(int((stage.fraction < 1).sum()) for stage in sample.stages)
    if unit_count > min(_MAX_JACKKNIFE_UNITS, _MAX_JACKKNIFE_ELEMENTS // len(sample.rows)):
        raise InputError(
            f"A jackknife of {unit_count:,} sampling units on {len(sample.rows):,} rows exceeds a regression's limit "
            f"of {_MAX_JACKKNIFE_UNITS:,} units, or {_MAX_JACKKNIFE_ELEMENTS:,} units x rows. "
            'Use variance="linearized", which agrees closely at this size.'
        )


@use_numpy()
def _build_jackknife(sample: Sample, lonely: Lonely, rows: np.ndarray) -> ReplicateFactors:
    check_jackknife_size(sample)
    replicates = [
        (compute_jackknife_weights(stage, np.asarray(unit))[rows] / sample.weights[rows], scale)
        for stage, unit, _, scale in iterate_deleted_units(sample, lonely)
    ]
    return ReplicateFactors(*map(np.array, zip(*replicates, strict=True)))


class DeclaredSample(SurveySample):
    """A sample whose design is in its columns. A missing weight counts as 0."""

    def __init__(
        self, table: pd.DataFrame, weights: Any, design: DesignOptions, replicates: ReplicateOptions, variance: Any
    ) -> None:
        self._variance = validate_choice("variance", variance, VARIANCE_METHODS)
        if table.empty:
            raise InputError("Too few rows. The data has none to use.")
        self.table, self.notes = table, []
        replicate_names = find_replicate_columns(table, replicates, weights)
        self.design_columns = list_column_names(weights, *(getattr(design, name) for name in DESIGN_COLUMN_OPTIONS))
        self.design_columns += [*replicate_names, SCALE_COLUMN, DF_COLUMN] if replicate_names else []
        if weights is not None:
            weights = np.nan_to_num(parse_weights(table, weights))
        elif design.fpc is None and design.probabilities is None:
            weights = np.ones(len(table))
            self.notes.append("No weights were given, so all rows have the same weight.")
        values, self._replicated, self._is_used, self._replicated_sample = read_weights(
            table, weights, replicate_names, replicates, is_final=False
        )
        stages = SampleDesign(table, values, self._is_used, design, KnownTotals(None, np.zeros(0)))
        self._sample = stages.build_sample(as_declared=True, omits_later_stages=variance == "jackknife")
        self._lonely = cast(Lonely, design.lonely.replace("error", "remove"))
        self.notes += stages.notes
        self.weights = np.zeros(len(table))
        self.weights[self._is_used] = stages.weights
        if replicates.generates_replicates:
            if variance != "auto":
                raise InputError(f'variance="{variance}" does not use replicates. Remove it, or replicate_method.')
            self._replicated, _, note = generate_replicates(self._sample, replicates, self._lonely, seed=0)
            self._replicated_sample = self._sample
            self.notes.append(note)
        elif variance != "auto" and (design.strata is not None or design.cluster is not None):
            self._replicated = None

    def build_design(self, is_included: np.ndarray) -> SamplingDesign:
        rows = np.flatnonzero(is_included[self._is_used])
        is_plain = self._variance == "linearized"
        if self._replicated is None:
            design = StageDesign(self._sample, rows, self._lonely, is_plain)
            if self._variance != "jackknife" or design.df < 1:
                return design
            return ReplicateDesign(_build_jackknife(self._sample, self._lonely, rows), is_plain, design.df)
        factors = self._replicated.weights[:, rows] / self._sample.weights[rows]
        df = min(compute_rank_df(factors), int(self._replicated.df))
        if self._replicated_sample is not None:
            df = min(df, StageDesign(self._replicated_sample, rows, self._lonely, is_plain).df)
        scales = np.broadcast_to(self._replicated.scale, len(factors))
        return ReplicateDesign(ReplicateFactors(factors, scales), is_plain, df)
