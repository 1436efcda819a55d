"""The public GLM subset searches of the array API. They run on the host, and cannot be traced."""

import numpy as np

from jaxsel._runtime.entry_points import entry_point
from jaxsel.regression.criteria import Criterion
from jaxsel.regression.enumeration.layout import Layout
from jaxsel.regression.glm.batches import BatchSolver
from jaxsel.regression.glm.observations import Observations
from jaxsel.regression.glm.search.branch_and_bound import run_branch_and_bound
from jaxsel.regression.glm.search.greedy import compute_deviance_path
from jaxsel.regression.search.branch_and_bound.driver import MAX_NODES
from jaxsel.regression.search.exhaustive import rank_models
from jaxsel.regression.search.greedy import GreedySearch
from jaxsel.regression.search.limits import SearchLimitError
from jaxsel.regression.space import ModelSpace

_MAX_FITTED_MODELS = 2**18
_MAX_STORED_COEFFICIENTS = 2**25


def compute_max_model_count(space: ModelSpace) -> int:
    """Compute the limit on models that are all fitted: for an average, or a criterion that allows no pruning."""
    return min(_MAX_FITTED_MODELS, _MAX_STORED_COEFFICIENTS // (len(space.column_terms) + 1))


def select_best_glms(
    solver: BatchSolver, models: np.ndarray, space: ModelSpace, criterion: Criterion, by_size: bool, top_k: int
) -> np.ndarray:
    """Fit each row of the term mask `models`, and return the best `top_k`, overall or at each size."""
    columns = models[:, space.column_terms]
    scores = solver.score_fits(criterion, columns, solver.fit(columns))
    return models[rank_models(scores, models @ space.widths, by_size, top_k)]


def find_small_glms(
    solver: BatchSolver, space: ModelSpace, criterion: Criterion, by_size: bool, top_k: int, max_nodes: int
) -> np.ndarray:
    """Fit every model within `space.max_size`. Unlike branch and bound, this needs no full model."""
    max_count = min(compute_max_model_count(space), max_nodes)
    if space.has_over(max_count) or (layout := Layout.from_space(space, max_count)) is None:
        raise SearchLimitError(
            "Without a full model, an exact search fits every model within max_size, and there are over "
            f'{max_count:,}. Lower max_size, or use search="splicing".'
        )
    return select_best_glms(solver, layout.build_term_masks(), space, criterion, by_size, top_k)


def find_best_glms(
    solver: BatchSolver, space: ModelSpace, criterion: Criterion, by_size: bool, top_k: int, max_nodes: int
) -> np.ndarray:
    """Run `best_glm_subsets` with an existing `solver`."""
    if criterion.is_monotone and space.free.any():
        return run_branch_and_bound(solver, space, criterion, by_size, top_k, max_nodes)
    if (layout := Layout.from_space(space, max_count := compute_max_model_count(space))) is None:
        raise SearchLimitError(
            f"This criterion allows no pruning, so every model must be fitted, and there are over {max_count:,}. "
            "Restrict them with force_in, force_out or max_size, or use a greedy search."
        )
    return select_best_glms(solver, layout.build_term_masks(), space, criterion, by_size, top_k)


@entry_point("Searching")
def best_glm_subsets(
    data: Observations,
    space: ModelSpace,
    criterion: Criterion,
    *,
    by_size: bool = False,
    places: int = 1,
    max_nodes: int = MAX_NODES,
) -> np.ndarray:
    """Find the exact best subsets of a generalised linear model.

    A separated model is scored by the infimum of its deviance. `fit_glm` reports whether a model is separated.

    Args:
        data: The observations.
        space: The models to search.
        criterion: The score of a model, from its deviance and rank.
        by_size: Whether to return the best models of each size, and not overall.
        places: The number of models to return, overall or at each size.
        max_nodes: The maximum number of Newton steps at nodes. A search that exceeds it raises `InputError`.

    Returns:
        A models x terms mask in increasing order of score, within each size if `by_size`.
    """
    return find_best_glms(BatchSolver(data), space, criterion, by_size, places, max_nodes)


@entry_point("Searching")
def greedy_glm_path(data: Observations, search: GreedySearch, criterion: Criterion) -> np.ndarray:
    """Run a forward, backward or stepwise search of a generalised linear model, as R's `step` does.

    Args:
        data: The observations.
        search: The direction, and the models to search.
        criterion: The score of a model, from its deviance and rank.

    Returns:
        A models x terms mask of the path, from the initial model to the selected model.
    """
    solver = BatchSolver(data)
    factor = solver.build_quadratic_approximation(solver.data.start)
    return compute_deviance_path(solver, factor, search, criterion)[0].terms
