"""Construction of a study's inputs, under the conventions of the checkpoint format in which it was started."""

from pathlib import Path
from typing import Any

from jaxsel._analysis.studies.plan import StudyInputs
from jaxsel._inputs.samples.groups import list_column_names
from jaxsel._inputs.samples.models import build_working_space, validate_variance
from jaxsel._inputs.samples.options import TableOptions
from jaxsel._inputs.studies.grid import Grid
from jaxsel._inputs.studies.options import SamplingOptions, StudyCalibrationOptions
from jaxsel._inputs.studies.population import Population
from jaxsel._inputs.studies.sampler import Sampler
from jaxsel._io.read import to_dataframe
from jaxsel.regression.space import ModelSpace
from jaxsel.survey.estimator import resolve_variance_method
from jaxsel.survey.study.checkpoint import read_conventions
from jaxsel.survey.study.migrations import Conventions, build_margin_space
from jaxsel.survey.variance.naive import Naive


def _build_space(population: Population, grid: Grid, conventions: Conventions) -> ModelSpace:
    options = grid.options
    if not conventions.precedes_format_3:
        return build_working_space(options, population.encoding, grid.has_criterion)
    return build_margin_space(
        population.encoding.widths,
        population.formula.expressions,
        options.hierarchy,
        force_in=population.formula.find_terms(options.force_in),
        force_out=population.formula.find_terms(options.force_out),
        max_size=options.max_size,
    )


def _requires_calibration(calibration: StudyCalibrationOptions, grid: Grid, variance: Any) -> bool:
    """Whether an option has an effect only through calibration, so that `estimate` would require the population."""
    is_naive = isinstance(resolve_variance_method(validate_variance(variance)), Naive)
    return calibration.is_explicit or is_naive or grid.is_binomial or grid.options.model is not None


def prepare_study(
    formula: str,
    population_data: Any,
    designs: dict[str | None, SamplingOptions],
    grid: Grid,
    *,
    table_options: TableOptions,
    calibration: StudyCalibrationOptions,
    variance: Any,
    checkpoint_directory: Path | None,
) -> tuple[StudyInputs, dict[str | None, Sampler]]:
    """Read the population, and return the inputs that all designs share and a `Sampler` for each of `designs`."""
    conventions = read_conventions(checkpoint_directory)
    if not conventions.precedes_format_3:
        grid.check_unused_options()
    group_columns = [name for design in designs.values() for name in list_column_names(design.strata, design.cluster)]
    table = to_dataframe(population_data, group_columns + list_column_names(table_options.by, calibration.same_within))
    reserved = [name for design in designs.values() for name in design.reserved_columns]
    reserved += list_column_names(calibration.same_within)
    is_calibrated = conventions.precedes_format_5 or _requires_calibration(calibration, grid, variance)
    population = Population(formula, table, reserved, table_options, grid.is_binomial, is_calibrated)
    samplers = {name: Sampler(population, design, conventions.pps_class) for name, design in designs.items()}
    return StudyInputs(population, _build_space(population, grid, conventions), grid, variance, calibration), samplers
