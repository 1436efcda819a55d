"""The baselines that a vote is compared with: noise inclusion, inclusion probabilities, and the AIC and BIC models."""

from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
import scipy.special

from jaxsel._analysis.vote import VoteOutcome
from jaxsel._core.errors import InputError
from jaxsel._core.monte_carlo import compute_monte_carlo_error
from jaxsel._inputs.problem import Problem
from jaxsel._inputs.problem_options import is_glm
from jaxsel._runtime.precision import compute_context
from jaxsel.regression.averaging.linear_posterior import compute_inclusion_if_cheap
from jaxsel.regression.criteria import CRITERIA, Criterion
from jaxsel.regression.search.exhaustive import best_subsets, search_listed_models
from jaxsel.regression.space import ModelSpace

if TYPE_CHECKING:
    from jaxsel._inputs.glm_problem import GlmProblem

_MAX_SEARCH_ELEMENTS = 2**23
_MIN_NODE_LIMIT = 64
"""A GLM search stops after `max(_MAX_SEARCH_ELEMENTS // rows, _MIN_NODE_LIMIT)` nodes."""


def _compute_noise_levels(space: ModelSpace, penalty: float) -> dict[str, np.ndarray]:
    """Compute the mean and the 95th percentile of the inclusion of a noise term that is independent of other terms.

    A draw includes a term of w columns if `|estimate + error|^2 > penalty * w`, where `estimate` and `error` are
    standard normal vectors of length w.
    """
    cost = penalty * space.widths
    squared_estimate_95 = scipy.special.chdtri(space.widths, 0.05)
    levels = {
        "noise": scipy.special.chdtrc(space.widths, cost / 2),
        "noise_95": 1 - scipy.special.chndtr(cost, space.widths, squared_estimate_95),
    }
    return {name: np.where(space.free, level, np.nan) for name, level in levels.items()}


def _compute_inclusion_probabilities(problem: Problem) -> np.ndarray | None:
    if not is_glm(problem):
        return compute_inclusion_if_cheap(problem.factor, problem.space)
    from jaxsel.regression.glm.averaging.glm_posterior import compute_glm_inclusion_if_cheap

    return compute_glm_inclusion_if_cheap(problem.fitter, problem.space)


def compute_inclusion_errors(outcome: VoteOutcome) -> np.ndarray:
    """Compute the Monte Carlo error of each term's share of first choices."""
    if outcome.inputs.is_external:
        return compute_monte_carlo_error(outcome.layout.build_term_masks(outcome.tally.first_choice_indices))
    return np.sqrt(outcome.inclusion * (1 - outcome.inclusion).clip(0) / outcome.tally.voters)


def compute_term_statistics(outcome: VoteOutcome, has_flat_prior: bool) -> dict[str, np.ndarray]:
    """Compute the columns of `Vote.term_table`."""
    inputs = outcome.inputs
    columns = {"inclusion": outcome.inclusion, "se": compute_inclusion_errors(outcome)}
    if has_flat_prior and inputs.field != "listed":
        columns |= _compute_noise_levels(inputs.problem.space, outcome.penalty)
    with compute_context():
        probabilities = _compute_inclusion_probabilities(inputs.problem)
    return columns if probabilities is None else columns | {"probability": probabilities}


def _find_best_linear_model(problem: Problem, criterion: Criterion, models: np.ndarray | None) -> np.ndarray:
    if models is None:
        return best_subsets(problem.factor, problem.space, criterion)[0]
    return search_listed_models(problem.factor, problem.space, criterion, models)[0]


def _find_best_glm(problem: "GlmProblem", criterion: Criterion, models: np.ndarray | None) -> np.ndarray | None:
    """Return None if the search exceeds its limit."""
    from jaxsel.regression.glm.search.subsets import select_best_glms

    options = problem.space, criterion, False, 1
    with suppress(InputError):
        if models is None:
            max_nodes = max(_MAX_SEARCH_ELEMENTS // problem.rows, _MIN_NODE_LIMIT)
            return problem.fitter.find_best_models(*options, max_nodes)[0]
        return select_best_glms(problem.fitter.solver, models, *options)[0]
    return None


def find_criterion_models(outcome: VoteOutcome) -> dict[str, str]:
    """Label the best models by AIC and BIC: among the candidates if they were listed, and otherwise among all."""
    problem = outcome.inputs.problem
    models = outcome.layout.build_term_masks() if outcome.inputs.field == "listed" else None
    labels = {}
    with compute_context():
        for name in ("aic", "bic"):
            if is_glm(problem):
                model = _find_best_glm(problem, CRITERIA[name], models)
            else:
                model = _find_best_linear_model(problem, CRITERIA[name], models)
            if model is not None:
                labels[name] = problem.formula.format_model(model)
    return labels
