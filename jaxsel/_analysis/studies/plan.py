"""A grid of settings on one design and sample size: validation, execution and summary statistics."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxsel._core.errors import InputError
from jaxsel._inputs.samples.groups import read_groups, read_positive_column
from jaxsel._inputs.samples.logistic import check_no_calibration_options
from jaxsel._inputs.samples.models import build_calibration, validate_variance
from jaxsel._inputs.samples.options import CalibrationOptions
from jaxsel._inputs.studies.grid import Grid
from jaxsel._inputs.studies.population import Population
from jaxsel._inputs.studies.sampler import Sampler
from jaxsel._runtime.trees import tree_concatenate
from jaxsel.regression.search.greedy import GreedySearch
from jaxsel.regression.space import ModelSpace
from jaxsel.survey.designs.base import get_sample_shape, pad_design
from jaxsel.survey.folds import DealtFolds, Folds
from jaxsel.survey.study.checkpoint import SurveyCheckpoint
from jaxsel.survey.study.outcomes import Outcome, Replicate, count_replicates
from jaxsel.survey.study.runner import run_study
from jaxsel.survey.study.study import Study
from jaxsel.survey.study.summaries import OutcomeAccumulator
from jaxsel.survey.variance.naive import Naive

LINEAR_CALIBRATION = CalibrationOptions()

_MIN_SUMMARY_BATCH_SIZE = 2**14


class StudyInputs(NamedTuple):
    """The inputs that all designs of a study share."""

    population: Population
    space: ModelSpace
    grid: Grid
    variance: Any
    calibration: CalibrationOptions = LINEAR_CALIBRATION


@dataclass(frozen=True, eq=False)
class StudyRun:
    """The results of a `StudyPlan`.

    Attributes:
        plan: The plan.
        key: The random key of its samples.
        statistics: The summary statistics by name, each with shape (settings, estimates).
        baseline_statistics: The same for Horvitz-Thompson and the full model.
        inclusion: The fraction of replicates that selected each term, with shape (settings, terms).
        replicates: `estimate`, `se` and `df`, with shape (settings, estimates, replicates); and `size` and
            `is_calibrated`, whose estimates axis has length 1.
    """

    plan: "StudyPlan"
    key: Any
    statistics: dict[str, np.ndarray]
    baseline_statistics: dict[str, np.ndarray]
    inclusion: np.ndarray
    replicates: dict[str, np.ndarray]


def _merge_small_batches(batches: Iterator[Replicate]) -> Iterator[Replicate]:
    """Concatenate small batches of replicates, because each accumulator update has a fixed overhead."""
    pending: list[Replicate] = []
    for batch in batches:
        pending.append(batch)
        if len(pending) * batch.strategies.estimate.size >= _MIN_SUMMARY_BATCH_SIZE:
            yield tree_concatenate(pending) if len(pending) > 1 else batch
            pending = []
    if pending:
        yield tree_concatenate(pending)


class StudyPlan:
    """The settings that share the samples of one design and sample size.

    Args:
        inputs: The population and the settings.
        sampler: The design.
        n: The sample size, in any form that `simulate` accepts.
        name: The design's label, if it has one.

    Attributes:
        count: The number of sampling units drawn.
        has_full_model: Whether a sample has enough rows to fit the full model.
    """

    def __init__(self, inputs: StudyInputs, sampler: Sampler, n: Any, name: str | None = None) -> None:
        population, space, grid, variance, _ = self.inputs = inputs
        self.sampler = sampler
        self.n = n
        self.name = name
        design = sampler.build_design(n)
        self.count = get_sample_shape(design).psus
        rows = sampler.estimate_row_count(design)
        self.has_full_model = bool(rows > len(population.encoding.names) + population.frame.intercept)
        self._check_row_count(rows)
        layout = grid.build_layout(space, rows, population.frame.intercept)
        self._setting_indices = layout.setting_indices
        self.study = Study(
            population.frame,
            pad_design(design),
            grid.get_greedy_search(space) or GreedySearch(space),
            layout.criteria,
            layout.ridges,
            validate_variance(variance),
            population.true_slopes,
            lassos=layout.lassos,
            targets=population.targets,
            keys=population.keys,
            lonely="remove" if sampler.options.response is None else "adjust",
            folds=DealtFolds() if grid.options.folds is None else grid.options.folds,
            full_setting=self._find_full_setting(),
            **self._build_calibration_arguments(),
        )
        if isinstance(self.study.method, Naive):
            self._check_naive_variance()
        if not isinstance(grid.options.folds, Folds | None):
            raise InputError("A study creates folds for each sample, so folds must be a jaxsel.survey.Folds.")
        if grid.options.folds is not None and not self.study.uses_folds:
            raise InputError('folds has no effect unless variance="auto" repeats the model selection. Remove it.')

    def _check_row_count(self, rows: float) -> None:
        population, space, grid, *_ = self.inputs
        intercept = population.frame.intercept
        starts_full = (search := grid.get_greedy_search(space)) is not None and search.starts_full
        if not self.has_full_model and (starts_full or grid.fits_full_model(space, rows)):
            subject = "A backward search" if starts_full else "The full model, which Cp and criterion=None fit,"
            raise InputError(
                f"{subject} needs more rows than its {space.widths.sum() + intercept:,} coefficients, but a sample has "
                f"{rows:,.0f}. Increase n, or use a forward search with AIC or BIC."
            )
        if (forced := space.widths[space.forced_in].sum() + intercept) >= rows:
            raise InputError(f"force_in has {forced:,} coefficients, but a sample has {rows:,.0f} rows. Increase n.")

    def _check_naive_variance(self) -> None:
        population, _, grid, _, calibration = self.inputs
        if not self.sampler.is_simple(self.n):
            raise InputError('The naive variance applies only to simple random sampling. Use variance="linearized".')
        is_linear = not grid.is_binomial and calibration.dispersion is None
        if not (is_linear and population.is_one_variable and population.statistic in ("total", "mean")):
            raise InputError(
                "The naive variance is for one total or mean without domains, under a linear model with equal "
                'variances. Use variance="linearized".'
            )

    def _find_full_setting(self) -> int | None:
        """Return the index of a setting that is the full model, or of a placeholder if that cannot be fitted."""
        for setting, index_in_study in zip(self.inputs.grid.settings, self._setting_indices, strict=True):
            is_penalised = setting.lasso or setting.ridge or setting.model or setting.family != "gaussian"
            if not self.has_full_model or (setting.criterion is None and not is_penalised):
                return int(index_in_study)
        return None

    def _build_calibration_arguments(self) -> dict[str, Any]:
        population, _, grid, _, options = self.inputs
        if grid.is_binomial:
            check_no_calibration_options(options.list_non_default())
        arguments: dict[str, Any] = {"calibration": build_calibration(options.calibration, options.bounds)}
        if options.dispersion is not None:
            values = read_positive_column(population.data, "dispersion", options.dispersion)
            arguments["dispersion"] = population.pad_to_frame(values / values.mean())
        if options.same_within is not None:
            households = read_groups(population.data, "same_within", options.same_within, "population")[0]
            if not self.sampler.draws_complete_groups(households):
                raise InputError(
                    "same_within requires complete households in every sample. Pass their column as cluster=, or last "
                    "in its list."
                )
            arguments["households"] = population.pad_to_frame(households)
        return arguments

    def _reshape_by_setting(self, outcome: Outcome, setting_indices: np.ndarray) -> Outcome:
        """Reshape each field to (replicates, settings) in the user's order. Per-estimate fields get a third axis."""
        axes = outcome.size.ndim
        is_in_order = (setting_indices == np.arange(len(setting_indices))).all()
        index = slice(len(setting_indices)) if is_in_order else setting_indices
        count = outcome.size[0].size
        outcome = jax.tree.map(lambda leaf: leaf.reshape(len(leaf), count, *leaf.shape[axes:])[:, index], outcome)
        if self.study.targets is not None:
            return outcome
        fields = {name: getattr(outcome, name) for name in ("estimate", "se", "df", "skewness", "design_df")}
        return outcome._replace(**{name: values[..., None] for name, values in fields.items() if values is not None})

    def run(self, key: PRNGKeyArray, replicate_count: int, checkpoint: SurveyCheckpoint | None = None) -> StudyRun:
        """Run `replicate_count` replicates, and compute their summary statistics."""
        population, space, grid, *_ = self.inputs
        accumulator, baseline_accumulator = (
            OutcomeAccumulator(population.truth, population.level, len(population.formula.terms)) for _ in range(2)
        )
        replicates: dict[str, np.ndarray] = {}
        start = 0
        searches_on_host = grid.get_greedy_search(space) is None
        for batch in _merge_small_batches(run_study(self.study, key, replicate_count, checkpoint, searches_on_host)):
            strategies = self._reshape_by_setting(batch.strategies, self._setting_indices)
            accumulator.add(strategies)
            baseline_accumulator.add(self._reshape_by_setting(batch.baselines, np.arange(1 + self.has_full_model)))
            stop = start + count_replicates(batch)
            for name in ("estimate", "se", "df", "size", "is_calibrated"):
                values = np.moveaxis(np.atleast_3d(getattr(strategies, name)), 0, -1)
                if name not in replicates:
                    replicates[name] = np.empty((*values.shape[:2], replicate_count), values.dtype)
                replicates[name][..., start:stop] = values
            start = stop
        statistics, baseline_statistics = accumulator.compute_statistics(), baseline_accumulator.compute_statistics()
        return StudyRun(self, key, statistics, baseline_statistics, accumulator.inclusion, replicates)
