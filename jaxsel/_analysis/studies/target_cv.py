"""The sample size search for `simulate(target_cv=...)`."""

from functools import cache
from math import ceil
from typing import NamedTuple

import numpy as np
from jaxtyping import PRNGKeyArray

from jaxsel._analysis.studies.plan import StudyInputs, StudyPlan, StudyRun
from jaxsel._core.errors import InputError, quote_names
from jaxsel._inputs.studies.sampler import Sampler
from jaxsel.survey.study.sample_size import find_min_sample_sizes

_INITIAL_SAMPLE_SIZE = 200


class SampleSize(NamedTuple):
    """The result of the search for one setting.

    Attributes:
        n: The minimum sample size that meets the target, or NaN if none does.
        n_mcse: Its Monte Carlo error.
        cv: The CV at that size, or the minimum CV found.
        cv_mcse: Its Monte Carlo error.
    """

    n: float
    n_mcse: float
    cv: float
    cv_mcse: float


def _compute_max_cvs(run: StudyRun) -> tuple[np.ndarray, np.ndarray]:
    """Return each setting's maximum CV over its estimates (infinite if one is undefined), and its Monte Carlo error."""
    statistics = run.statistics
    cvs = np.nan_to_num(statistics["cv"], nan=np.inf)
    worst = np.arange(len(cvs)), cvs.argmax(1)
    return cvs[worst], statistics["cv_mcse"][worst]


def compute_sample_size(run: StudyRun, grid_index: int, target: float) -> SampleSize:
    """Compute the search result for setting `grid_index`, from the run that `run_for_target_cv` returned for it."""
    cv, cv_mcse = (float(values[grid_index]) for values in _compute_max_cvs(run))
    if cv > target:
        return SampleSize(np.nan, np.nan, cv, cv_mcse)
    n = run.plan.count
    # A squared CV is nearly proportional to 1 / n - 1 / N.
    return SampleSize(n, 2 * n * (1 - n / len(run.plan.sampler.strata)) * cv_mcse / (cv or 1), cv, cv_mcse)


def run_for_target_cv(
    inputs: StudyInputs, sampler: Sampler, name: str | None, target: float, key: PRNGKeyArray, replicates: int
) -> list[StudyRun]:
    """Return each setting's run at the minimum size that meets `target`, or else at the size with the smallest CV."""
    population = inputs.population
    if sampler.options.n is not None:
        raise InputError("target_cv determines the sample size, so it cannot be combined with n. Remove one of them.")
    if not population.truth.values.all():
        raise InputError(
            f"target_cv requires nonzero true values, but the value is 0 for "
            f"{quote_names(population.labels[population.truth.values == 0])}."
        )
    max_size = len(sampler.strata)
    # The minimum size leaves the full model a residual, unless the table is wide and no setting fits that model.
    rows = len(population.encoding.names) + 3
    is_wide = rows > _INITIAL_SAMPLE_SIZE and not inputs.grid.fits_full_model(inputs.space, rows)
    rows = inputs.space.widths[inputs.space.forced_in].sum() + 3 if is_wide else rows
    rows_per_unit = sampler.estimate_row_count(sampler.build_design(max_size)) / max_size
    min_size = min(max(int(sampler.min_counts.sum()), ceil(rows / rows_per_unit)), max_size)

    @cache
    def run_with_size(n: int) -> StudyRun:
        return StudyPlan(inputs, sampler, n, name).run(key, replicates)

    def compute_cvs(n: int) -> np.ndarray:
        if not sampler.has_variance(n):
            return np.full(len(inputs.grid.settings), np.inf)
        return _compute_max_cvs(run_with_size(n))[0]

    initial_size = min(max(min_size, min(_INITIAL_SAMPLE_SIZE, max_size // 4)), max_size)
    return [run_with_size(n) for n in find_min_sample_sizes(compute_cvs, target, initial_size, min_size, max_size)]
