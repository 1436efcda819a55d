"""`simulate`: the bias, error and coverage of designs and estimators over repeated samples."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxsel._analysis.studies.simulation import simulate_fixed_sizes, simulate_for_target_cv
from jaxsel._analysis.studies.study_setup import prepare_study
from jaxsel._core.errors import InputError, validate_proportion
from jaxsel._inputs.option_groups import expand_option_groups
from jaxsel._inputs.samples.options import TableOptions
from jaxsel._inputs.studies.grid import Grid
from jaxsel._inputs.studies.options import GridOptions, SamplingOptions, StudyCalibrationOptions
from jaxsel._inputs.studies.sampler import resolve_designs
from jaxsel._runtime.entry_points import entry_point
from jaxsel._runtime.precision import compute_context, resolve_dtype
from jaxsel.results.calls import record_call
from jaxsel.results.simulation import Simulation
from jaxsel.survey.variance.method import VarianceMethod


@record_call
@entry_point("Simulating")
@expand_option_groups
def simulate(
    formula: str,
    population: Any,
    *,
    sampling_options: SamplingOptions,
    designs: Mapping[str, Mapping[str, Any]] | None = None,
    target_cv: float | None = None,
    replicates: int = 1000,
    table_options: TableOptions,
    calibration_options: StudyCalibrationOptions,
    grid_options: GridOptions,
    variance: str | VarianceMethod = "auto",
    seed: int = 0,
    dtype: str | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    engine: str = "auto",
) -> Simulation:
    """Draw repeated samples from a population, and estimate from each as `estimate` would.

    Lists for `n`, `criterion`, `ridge`, `coef_penalty`, `lasso` and `family` define a grid of settings. Settings with
    the same design and `n` share their samples.

    Args:
        formula: The responses and the candidate terms, as in `estimate`. With no terms, as in "y ~ 1", the estimates
            use the design weights alone.
        population: A complete table of units, or a file.
        sampling_options: The sample size and the design.
        designs: Designs to compare: for each label, its own values of n, strata, allocation, take_all, cluster,
            per_cluster, size and response.
        target_cv: Instead of n, the maximum RMSE of any estimate, as a fraction of its true value. Each setting is
            then run at the minimum n that meets it.
        replicates: The number of samples.
        table_options: The estimates.
        calibration_options: The calibration.
        grid_options: The working models.
        variance: auto, linearized, jackknife, naive, or a `jaxsel.survey.VarianceMethod`.
        seed: The seed of the samples.
        dtype: "float64", or "float32", which is the default on a TPU.
        checkpoint: A directory that stores completed replicates, so that the same call resumes or extends the study.
        engine: As in `vote`.

    Returns:
        The bias, error and coverage of each setting, and every replicate.
    """
    if target_cv is not None and checkpoint is not None:
        raise InputError("checkpoint cannot be combined with target_cv. Find n without a checkpoint, then pass that n.")
    checkpoint_directory = None if checkpoint is None else Path(checkpoint).expanduser()
    inputs, samplers = prepare_study(
        formula,
        population,
        resolve_designs(sampling_options, designs),
        Grid.from_options(grid_options),
        table_options=table_options,
        calibration=calibration_options,
        variance=variance,
        checkpoint_directory=checkpoint_directory,
    )
    precision = resolve_dtype(dtype)
    inputs.population.check_precision(precision)
    with compute_context(precision):
        if target_cv is None:
            return Simulation(simulate_fixed_sizes(inputs, samplers, replicates, seed, precision, checkpoint_directory))
        target_cv = validate_proportion("target_cv", target_cv)
        return Simulation(simulate_for_target_cv(inputs, samplers, replicates, seed, target_cv))
