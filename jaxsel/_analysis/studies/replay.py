"""Reconstruction of one replicate as a survey sample, with its design columns and the arguments for `estimate`."""

from typing import Any

import numpy as np
import pandas as pd

from jaxsel._analysis.studies.plan import StudyRun
from jaxsel._inputs.samples.groups import list_columns
from jaxsel._inputs.samples.models import list_selection_options
from jaxsel._inputs.samples.options import ModelOptions
from jaxsel._runtime.arrays import use_numpy
from jaxsel.survey.designs.base import Design
from jaxsel.survey.designs.nonresponse import Nonresponse
from jaxsel.survey.designs.sample import Sample, broadcast_to_rows
from jaxsel.survey.folds import get_row_folds, split_sample
from jaxsel.survey.study.runner import draw_replicate_sample
from jaxsel.survey.variance.jackknife import Jackknife


def _compute_stage_probabilities(sample: Sample) -> list[np.ndarray]:
    """Compute, for each of at most two stages, the inclusion probability of each row's sampling unit."""
    first = broadcast_to_rows(sample, sample.fraction)
    later = (broadcast_to_rows(stage, 1 - stage.fraction) for stage in sample.later)
    return [first, *(1 - shares / np.where(first > 0, first, 1) for shares in later)]


class Replay:
    """The sample of one replicate, redrawn from the run's key.

    Attributes:
        table: The responding rows of the sample, with their weights and design columns.
    """

    def __init__(self, run: StudyRun, replicate: int) -> None:
        self._plan = run.plan
        self._population = run.plan.inputs.population
        design = run.plan.study.design
        self._sample = draw_replicate_sample(design, run.key, replicate)
        # If rows are the sampling units, their probabilities include nonresponse. Cluster probabilities exclude it.
        self._drawn_sample = self._sample
        if isinstance(design, Nonresponse) and self._sample.psu is not None:
            self._drawn_sample = draw_replicate_sample(design.design, run.key, replicate)
        self._is_real = self._sample.weights > 0
        self._rows = self._sample.rows[self._is_real]
        self.table = self._population.data.iloc[self._rows].copy()
        with use_numpy():
            self._design_arguments = self._add_design_columns()

    def _add_column(self, name: str, values: np.ndarray) -> str:
        """Add a column, appending underscores to `name` until it is unique, and return that name."""
        while name in self.table:
            name += "_"
        self.table[name] = values[self._is_real]
        return name

    def _subset_option(self, value: Any) -> Any:
        """Subset a per-unit option to the sample's rows. Other values are returned unchanged."""
        is_per_unit = not isinstance(value, str) and np.ndim(value) == 1 and len(value) == len(self._population.data)
        return np.asarray(value)[self._rows] if is_per_unit else value

    def _add_design_columns(self) -> dict[str, Any]:
        sample = self._sample
        options = self._plan.sampler.options
        arguments = {"strata": self._subset_option(options.strata), "cluster": self._subset_option(options.cluster)}
        arguments["weights"] = self._add_column("weight", sample.weights)
        names = "probability", "probability2"
        probabilities = _compute_stage_probabilities(self._drawn_sample)
        # Sampling with replacement has no finite population correction.
        if probabilities[0][self._is_real].all():
            columns = list(map(self._add_column, names, probabilities))
            arguments["probabilities"] = columns if len(columns) > 1 else columns[0]
            if self._drawn_sample is not sample:
                rates = self._drawn_sample.weights / np.where(self._is_real, sample.weights, 1)
                arguments["response_rate"] = self._add_column("response_rate", rates)
        is_custom_design = isinstance(self._plan.n, Design)
        # Certainty units form a separate stratum, which affects the variance if some of them do not respond.
        has_certainty_stratum = options.take_all is not None or not (options.size is None or options.response is None)
        if (is_custom_design or has_certainty_stratum) and sample.stratum_count > 1:
            arguments["strata"] = self._add_column("stratum", broadcast_to_rows(sample, sample.stratum_of_psu))
            # Certainty clusters from several strata now share one stratum, in which their labels could collide.
            if options.strata is not None and sample.psu is not None:
                later_stages = list_columns(arguments["cluster"], len(self.table))[1:]
                arguments["cluster"] = [self._add_column("psu", sample.psu), *later_stages]
        if is_custom_design and sample.psu is not None:
            arguments["cluster"] = self._add_column("psu", sample.psu)
        if is_custom_design or options.response is not None:
            arguments["lonely"] = self._plan.study.lonely
        return {name: value for name, value in arguments.items() if value is not None}

    def build_arguments(self, setting: ModelOptions) -> dict[str, Any]:
        """Return the keyword arguments with which `estimate` reproduces `setting` on this sample."""
        population, _, _, variance, calibration = self._plan.inputs
        study = self._plan.study
        arguments: dict[str, Any] = {
            "formula": population.format_formula(range(len(population.formula.terms))),
            "sample": self.table,
            "population": population.data,
            # With the string "jackknife", `estimate` would omit the later stages, as R does.
            "variance": Jackknife() if variance == "jackknife" and self._sample.later else variance,
        }
        options = population.options.to_keywords() | calibration.to_keywords()
        arguments |= {name: self._subset_option(value) for name, value in options.items() if value is not None}
        # `estimate` rejects search options for a setting without a search.
        omitted = ["folds", *(list_selection_options(setting) if setting.criterion is None else ())]
        if population.has_margins:
            arguments |= {name: getattr(setting, name) for name in setting.list_non_default() if name not in omitted}
        else:
            del arguments["population"]
        selects = setting.criterion is not None or setting.list_non_default("lasso", "family") or setting.ridge == "cv"
        if study.uses_folds and (selects or getattr(setting.model, "selects", False)):
            with use_numpy():
                split = split_sample(study.folds, self._sample, study.frame.take(self._sample.rows))
                row_folds = get_row_folds(split, len(self._is_real))
                arguments["folds"] = pd.Series(row_folds[self._is_real], self.table.index)
        return arguments | self._design_arguments
