"""Forward, backward and stepwise search of generalised linear models, on exact deviances, as in R's `step`.

Each iteration makes the move that reduces the criterion most. One Newton step from the current fit bounds the deviance
after every move (duality.py), so only the moves that could be the best are fitted.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from jaxsel._runtime.arrays import use_numpy
from jaxsel._runtime.trees import tree_concatenate, tree_take
from jaxsel.regression.criteria import Criterion
from jaxsel.regression.glm.batches import BatchSolver
from jaxsel.regression.glm.duality import compute_bounds_from_fit, compute_orthogonal_scores
from jaxsel.regression.glm.newton import Expansion, create_convergence_error
from jaxsel.regression.glm.starts import compute_initial_coef
from jaxsel.regression.linear.factor import Factor
from jaxsel.regression.search.greedy import GreedySearch
from jaxsel.regression.search.greedy_path import GreedyPath, PathEntry, get_initial_model, iterate_greedy_path
from jaxsel.regression.selection.linear_fitter import LinearFitter

_FIT_BATCH_SIZE = 4


class _FitState(NamedTuple):
    """The standardised coefficients and the criterion score of one model."""

    coef: np.ndarray
    score: float


def _compute_lower_bounds(
    solver: BatchSolver, reference_columns: np.ndarray, coef: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """Compute a lower bound on each model's deviance, from the fit `coef` of the model `reference_columns`."""
    coef_mask = solver.to_coef_mask(columns)
    reference_mask = solver.to_coef_mask(reference_columns[None])

    def expand_reference(reduced_solver: BatchSolver, indices: np.ndarray) -> tuple[Expansion, np.ndarray]:
        expansion = reduced_solver.compute_expansion(coef[None, indices])
        scores = reduced_solver.run(compute_orthogonal_scores, expansion, reference_mask[:, indices])
        return tree_take((expansion, scores), 0)

    get_full_expansion = cache(lambda: expand_reference(solver, np.arange(len(coef))))

    def compute_batch_bounds(batch: slice) -> np.ndarray:
        reduced_solver, indices = solver.restrict_columns(coef_mask[batch] | reference_mask)
        shared = get_full_expansion() if reduced_solver is solver else expand_reference(reduced_solver, indices)
        is_nested = (coef_mask[batch] <= reference_mask).all(1)
        return reduced_solver.run(compute_bounds_from_fit, coef_mask[batch, indices], is_nested, shared=shared)

    return tree_concatenate(list(solver.map(compute_batch_bounds, len(coef_mask), "Bounding models")))


def _find_best_move(
    solver: BatchSolver,
    criterion: Criterion,
    current_columns: np.ndarray,
    coef: np.ndarray,
    columns: np.ndarray,
    threshold: float,
) -> tuple[int, _FitState] | None:
    """Return the index and fit of the best row of `columns`, or None if no score is below `threshold`."""
    sizes = solver.compute_effective_sizes(columns)
    score_bounds = np.full(len(sizes), -np.inf)
    if criterion.is_monotone:
        score_bounds = solver.compute_scores(
            criterion, _compute_lower_bounds(solver, current_columns, coef, columns), sizes
        )
    candidate_coef = np.zeros((len(sizes), len(coef)), coef.dtype)
    pending = np.argsort(score_bounds, kind="stable")
    scores = np.full(len(sizes), np.inf)
    not_converged = np.zeros(len(sizes), bool)
    while len(pending := pending[score_bounds[pending] <= min(threshold, scores.min())]):
        batch, pending = np.split(pending, [_FIT_BATCH_SIZE if criterion.is_monotone else len(pending)])
        fits = solver.fit(columns[batch], compute_initial_coef(solver, coef, columns[batch]))
        batch_scores = solver.compute_scores(criterion, fits.deviance, sizes[batch], fits.coef)
        scores[batch] = np.where(fits.converged & ~np.isnan(batch_scores), batch_scores, np.inf)
        candidate_coef[batch] = fits.coef
        not_converged[batch] = ~fits.converged
    best = int(scores.argmin())
    if (not_converged & (score_bounds < min(threshold, scores[best]))).any():
        raise create_convergence_error()
    return (best, _FitState(candidate_coef[best], scores[best])) if scores[best] < threshold else None


def compute_deviance_path(
    solver: BatchSolver, factor: Factor, search: GreedySearch, criterion: Criterion, to_the_end: bool = False
) -> tuple[GreedyPath, np.ndarray]:
    """Run `search`, and return its path and each model's standardised coefficients.

    Columns that are aliased in `factor` are skipped. With `to_the_end`, the search continues while any move is allowed,
    even if the score increases.
    """
    space = search.space
    max_columns = solver.observation_count - solver.data.intercept - 1
    linear_fitter = LinearFitter(factor)

    def take_step(entry: PathEntry[_FitState]) -> PathEntry[_FitState]:
        terms, columns, (coef, score) = entry
        neighbours = terms ^ np.eye(len(terms), dtype=bool)
        neighbour_columns = linear_fitter.get_fitted_columns(space, neighbours)
        allowed = search.allowed(terms, columns.sum(), neighbour_columns.sum(1), max_columns)
        threshold = np.inf if to_the_end or columns.sum() > space.max_size else score
        # A term that is aliased with the others is dropped, although the score does not change.
        if (is_redundant := allowed & terms & (neighbour_columns.sum(1) == columns.sum())).any():
            allowed, threshold = is_redundant, np.inf
        candidates = neighbour_columns[allowed]
        if allowed.any() and (move := _find_best_move(solver, criterion, columns, coef, candidates, threshold)):
            index, state = move
            return PathEntry(neighbours[allowed][index], candidates[index], state)
        return entry

    terms, columns = get_initial_model(factor, search)
    fit = solver.fit(columns[None])
    score = solver.score_fits(criterion, columns[None], fit)[0]
    start = PathEntry(terms, columns, _FitState(fit.coef[0], score))
    with use_numpy():
        path_terms, path_columns, states = zip(*iterate_greedy_path(start, take_step), strict=True)
    ran_out_of_rows = not search.starts_full and max_columns <= path_columns[-1].sum() < space.max_size
    path = GreedyPath(np.array(path_terms), np.array(path_columns), bool(ran_out_of_rows))
    return path, np.array([state.coef for state in states])
