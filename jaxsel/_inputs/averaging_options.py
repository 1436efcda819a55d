"""Validation of the options of `average`."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxsel._core.errors import InputError, validate_choice, validate_integer, validate_proportion
from jaxsel._formula.expansion import MAX_DESIGN_COLUMNS
from jaxsel._inputs.averaging_priors import build_model_prior, build_slope_prior, build_weighting_criterion
from jaxsel._inputs.problem import Problem
from jaxsel._inputs.problem_options import is_glm
from jaxsel.regression.averaging.chains import MIN_STEP_COUNT
from jaxsel.regression.averaging.linear_posterior import METHODS, can_list_models
from jaxsel.regression.averaging.model_priors import ModelPrior
from jaxsel.regression.averaging.model_weights import GMixture
from jaxsel.regression.criteria import Criterion
from jaxsel.regression.priors import GPrior
from jaxsel.regression.space import ModelSpace

_DEFAULT_PRIOR = "hyper-g/n"
MAX_SEED = 2**32 - 1
_MAX_TOP = 10_000
_MAX_GLM_COLUMNS = 1000
_MAX_STEPS_TIMES_TERMS = 2**23
_MAX_SPARSE_STEPS = 2**16
"""Least squares stores no mask for each visit, so it allows this many steps whatever the number of terms."""


class AveragingOptions(NamedTuple):
    """The validated options of `average`, which documents `method`, `steps`, `top`, `level` and `seed`.

    Attributes:
        space: The models to average. Its `max_size` is lower than the problem's if there are too few rows.
        weighting: The prior on the slopes, or the criterion, that weights each model.
        weighting_name: The description of `weighting`.
        model_prior: The prior over models.
        model_prior_name: The description of `model_prior`.
    """

    space: ModelSpace
    weighting: GPrior | GMixture | Criterion
    weighting_name: str
    model_prior: ModelPrior
    model_prior_name: str
    method: str
    steps: int | None
    top: int
    level: float
    seed: int


def _limit_space_to_row_count(problem: Problem, uses_criterion: bool) -> ModelSpace:
    """Lower `max_size` if the full model has no residual degrees of freedom.

    Some set of noise columns then nearly interpolates the response. So unless `max_size` already leaves a residual, a
    model may use at most half of the degrees of freedom that the forced terms leave.
    """
    space, intercept = problem.space, problem.formula.intercept
    problem.require_rows(intercept + 3, "An average")
    problem.require_searchable()
    max_column_count = problem.observation_count - intercept - 1
    if problem.column_count <= max_column_count:
        return space
    if uses_criterion and space.max_size > max_column_count // 2:
        alternative = "use select, and then stability" if is_glm(problem) else "remove criterion"
        raise InputError(
            f"With {problem.column_count:,} columns and {problem.rows:,} rows, a criterion favours models that fit "
            f"noise. Set max_size to at most {max_column_count // 2:,}, or {alternative}."
        )
    if space.max_size <= max_column_count:
        return space
    forced_column_count = int(space.widths[space.forced_in].sum())
    return replace(space, max_size=np.array((max_column_count + forced_column_count + 1) // 2))


def _validate_steps(problem: Problem, steps: Any) -> int:
    step_count = validate_integer("steps", steps, MIN_STEP_COUNT)
    term_count = max(len(problem.space.term_widths), 1)
    max_steps = max(_MAX_STEPS_TIMES_TERMS // term_count, _MAX_SPARSE_STEPS if problem.is_least_squares else 0)
    if step_count > max_steps:
        raise InputError(f"With {term_count:,} terms, steps can be at most {max_steps:,}, not {step_count:,}.")
    return step_count


def _check_column_limit(problem: Problem, method: str) -> None:
    """Raise if a generalised linear model has too many columns. Its sampler stores a mask of all terms per visit."""
    if problem.is_least_squares or problem.column_count <= _MAX_GLM_COLUMNS:
        return
    if problem.column_count > MAX_DESIGN_COLUMNS or not can_list_models(problem.space, method):
        raise InputError(
            f"Except in least squares, models are sampled among at most {_MAX_GLM_COLUMNS:,} columns, but there are "
            f"{problem.column_count:,}. Use fewer terms, or use select, and then stability."
        )


def _resolve_criterion(problem: Problem, prior: Any, criterion: Any) -> Any:
    """Return the criterion that weights the models, or None if `prior` does."""
    is_default_prior = isinstance(prior, str) and prior == _DEFAULT_PRIOR
    if criterion is not None:
        if not is_default_prior:
            raise InputError("Pass prior or criterion, not both: each defines the weights of the models.")
        return criterion
    if not is_glm(problem):
        return None
    if not is_default_prior:
        raise InputError(
            f"prior is for least squares only. With {problem.scoring_option}, models are weighted by criterion, "
            'which defaults to "bic". Remove prior.'
        )
    return "bic"


def build_averaging_options(
    problem: Problem,
    *,
    prior: Any,
    criterion: Any,
    model_prior: Any,
    method: str,
    seed: int,
    steps: int | None = None,
    top: int = 20,
    level: float = 0.95,
) -> AveragingOptions:
    """Validate the options of `average` for `problem`, whose columns may be aliased."""
    top = validate_integer("top", top, 1, _MAX_TOP)
    level = validate_proportion("level", level)
    seed = validate_integer("seed", seed, 0, MAX_SEED)
    if validate_choice("method", method, METHODS) != "sample" and steps is not None:
        raise InputError('steps applies only to sampling. Add method="sample", or remove steps.')
    steps = None if steps is None else _validate_steps(problem, steps)
    _check_column_limit(problem, method)
    criterion = _resolve_criterion(problem, prior, criterion)
    space = _limit_space_to_row_count(problem, criterion is not None)
    weighting, weighting_name = (
        build_slope_prior(prior, problem.rows) if criterion is None else build_weighting_criterion(criterion)
    )
    if problem.is_wide and isinstance(weighting, Criterion) and weighting.needs_full_model:
        raise InputError("This criterion needs the full model, which is not fitted on a wide table. Use another.")
    return AveragingOptions(
        space, weighting, weighting_name, *build_model_prior(problem, model_prior), method, steps, top, level, seed
    )
