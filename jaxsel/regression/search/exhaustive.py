"""The exact best least-squares models under a criterion. `find_best_models` selects one of five algorithms.

Branch and bound prunes for any monotone criterion. Each of the others is kept because it is the only one that applies
to some inputs, or is several times faster on them (CPU time in NumPy, 200 rows):

- All subsets is traceable for any criterion. It shares projections between models, so it is faster than a list of the
  same models: 0.7 ms against 9 ms for 10 terms, and 4 ms against 104 ms for 12 terms with a coefficient penalty.
- Listed models scores an arbitrary list, such as a vote's candidates or the models of size 2 among 200 terms. It does
  not require a monotone criterion or a full-rank design.
- `find_small_models` needs no full model, so it serves more columns than rows, up to a small `max_size`.
- Breadth-first search finds one best model among up to 32 terms faster than branch and bound: 1.7 ms against 31 ms for
  20 terms, and 3.5 ms against 144 ms for the best of each size among 30.
"""

from functools import partial
from typing import ClassVar

import jax
import numpy as np
from jaxtyping import Bool, Float

from jaxsel._core.errors import InputError
from jaxsel._runtime.arrays import Array, use_numpy, xp
from jaxsel._runtime.devices import ByDevice
from jaxsel._runtime.dispatch import Stage, dispatch, should_compile
from jaxsel._runtime.entry_points import runtime_context
from jaxsel._runtime.kernels import kernel
from jaxsel._runtime.padding import round_up_to_power_of_two, split_into_chunks
from jaxsel._runtime.parallel import map_parallel
from jaxsel.regression.criteria import ByModel, Criterion, Fit, Scalar
from jaxsel.regression.enumeration.lattice import subset_masks
from jaxsel.regression.enumeration.layout import Layout
from jaxsel.regression.linear.factor import Factor, drop_aliased_columns, has_full_rank, stack_factors
from jaxsel.regression.linear.subset_fits import SubsetFits, fit_all_subsets, fit_subsets, get_aliasing_norm
from jaxsel.regression.search.aliasing import build_full_rank_subproblems
from jaxsel.regression.search.branch_and_bound.bounds import check_column_limit
from jaxsel.regression.search.branch_and_bound.driver import MAX_NODES, run_branch_and_bound
from jaxsel.regression.search.branch_and_bound.objectives import (
    BiasBySizeObjective,
    CriterionObjective,
    Incumbents,
    Objective,
)
from jaxsel.regression.search.breadth_first import search_breadth_first
from jaxsel.regression.search.elimination import compute_augmented_inverses, eliminate_columns, run_backward_elimination
from jaxsel.regression.search.limits import MAX_EXACT_COLUMNS, SearchLimitError
from jaxsel.regression.search.small_models import find_small_models
from jaxsel.regression.search.traced import search_traced
from jaxsel.regression.space import ModelSpace

MAX_ENUMERATED_MODELS = 2**20
"""The maximum number of models for a criterion that does not allow pruning."""
PRUNING_THRESHOLD = 2**10
"""Up to this many models, all are scored without pruning."""
MAX_TRACED_TERMS = 16
"""The maximum number of terms whose subsets are all scored under `jit` or `vmap`, with all fits in memory at once."""

_MAX_SUBSET_ELEMENTS = 2**18
_CHUNK_ELEMENT_COUNT = ByDevice(2**18, 2**25)


def build_criterion_input(factor: Factor, fits: SubsetFits, full_variance: Scalar) -> Fit:
    """Convert least-squares fits to the input of a criterion."""
    total_squares = factor.scale[-1] ** 2
    # The lower limit keeps the logarithm finite for a perfect fit.
    rss = xp.maximum(fits.residual, np.finfo(total_squares.dtype).eps ** 2) * total_squares
    rank = (fits.size + factor.intercept).astype(rss.dtype)
    null_variance = total_squares / (factor.rows - factor.intercept)
    return Fit(factor.rows, rss, rank, fits.slopes, factor.scale[-1] / factor.scale[:-1], null_variance, full_variance)


def select_best_indices(scores: Array, sizes: np.ndarray | None, count: int) -> Array:
    """Return the indices of the `count` lowest scores, overall or for each size. The lower index wins a tie."""
    if sizes is None:
        return scores.argmin()[None] if count == 1 else xp.argsort(scores, stable=True)[:count]
    sorted_sizes = np.sort(sizes)
    rank_within_size = np.arange(len(sizes)) - np.searchsorted(sorted_sizes, sorted_sizes)
    return xp.lexsort((scores, sizes))[np.flatnonzero(rank_within_size < count)]


@use_numpy()
def rank_models(scores: np.ndarray, sizes: np.ndarray, by_size: bool, count: int) -> np.ndarray:
    """Return the indices of the `count` best models, overall or of each size. The smaller model wins a tie."""
    order = np.argsort(sizes, kind="stable")
    return order[select_best_indices(scores[order], sizes[order] if by_size else None, count)]


def _score_fits(factor: Factor, criterion: Criterion, fits: SubsetFits, full_variance: Scalar) -> Array:
    """Score `fits`, replacing NaN with infinity."""
    scores = criterion.scores(build_criterion_input(factor, fits, full_variance))
    return xp.where(xp.isnan(scores), xp.inf, scores)


@kernel()
def _score_all_subsets(factor: Factor, criterion: Criterion, term_widths: tuple[int, ...]) -> Float[Array, " subsets"]:
    fits = fit_all_subsets(xp.asarray(factor.triangle), term_widths, not criterion.is_monotone)
    residual_df = xp.maximum(factor.rows - factor.intercept - fits.size[-1], 1).astype(fits.residual.dtype)
    full_variance = fits.residual[-1] * factor.scale[-1] ** 2 / residual_df
    return _score_fits(factor, criterion, fits, full_variance)


def search_all_subsets(
    factor: Factor, space: ModelSpace, criterion: Criterion, by_size: bool = False, n_best: int = 1
) -> Bool[Array, "models terms"]:
    """Score every subset of the terms and return the best. Traceable by `jit`."""
    return _rank_subsets(_score_all_subsets(factor, criterion, space.term_widths), space, by_size, n_best)


def _rank_subsets(scores: Array, space: ModelSpace, by_size: bool, n_best: int) -> Bool[Array, "models terms"]:
    """Return the `n_best` allowed subsets with the lowest `scores`, which are in the order of `subset_masks`."""
    models = subset_masks(len(space.term_widths))
    allowed = space.allows(models)
    if isinstance(allowed, jax.core.Tracer):
        if by_size or n_best > 1:
            raise InputError("by_size=True and places > 1 require a concrete space. Build it outside jit and vmap.")
        return xp.asarray(models)[select_best_indices(xp.where(allowed, scores, xp.inf), None, 1)]
    indices = np.flatnonzero(allowed)
    sizes = models[indices] @ space.widths if by_size else None
    return xp.asarray(models[indices])[select_best_indices(scores[indices], sizes, n_best)]


@kernel()
def _score_listed_models(
    factor: Factor, criterion: Criterion, full_variance: Scalar, max_size: int, columns: Bool[Array, "models columns"]
) -> Float[Array, " models"]:
    fits = fit_subsets(xp.asarray(factor.triangle), columns, not criterion.is_monotone, max_size)
    return _score_fits(factor, criterion, fits, full_variance)


def search_listed_models(
    factor: Factor, space: ModelSpace, criterion: Criterion, models: np.ndarray, by_size: bool = False, n_best: int = 1
) -> np.ndarray:
    """Return the `n_best` best rows of the models x terms mask `models`, overall or of each size."""
    sizes = models @ space.widths
    max_size = int(sizes.max())
    elements_per_model = (max_size + 1) * (factor.columns + 1)
    variance = np.asarray(drop_aliased_columns(factor).full_variance)
    score = partial(_score_listed_models, factor, criterion, variance, max_size)
    with dispatch(Stage.MODEL_SCORES, len(models) * max_size * elements_per_model):
        batch_size = min(
            round_up_to_power_of_two(_CHUNK_ELEMENT_COUNT.element_limit // elements_per_model + 1),
            round_up_to_power_of_two(len(models)),
        )
        chunks = list(split_into_chunks(models[:, space.column_terms], batch_size))
        scores = [np.asarray(score(chunks[0]))] if len(chunks) == 1 else list(map_parallel(score, chunks, "Models"))
    return models[rank_models(np.concatenate(scores)[: len(models)], sizes, by_size, n_best)]


class _FixedVarianceCriterion(Criterion):
    """A criterion that uses the `full_variance` of the original design in a subproblem with fewer columns."""

    base: Criterion
    full_variance: Scalar
    is_monotone: ClassVar[bool] = True
    broadcasts: ClassVar[bool] = True

    def __call__(self, fit: Fit) -> ByModel:
        return self.base.scores(fit._replace(full_variance=self.full_variance))


def _search_rank_deficient(
    factor: Factor, space: ModelSpace, criterion: Criterion, by_size: bool, n_best: int, max_nodes: int
) -> np.ndarray:
    """Search each full-rank subproblem, and rank the combined results by their unperturbed fits."""
    scorer = _FixedVarianceCriterion(criterion, np.asarray(drop_aliased_columns(factor).full_variance))
    subproblems = build_full_rank_subproblems(factor, space)
    node_budget = max(max_nodes // len(subproblems), 1)
    candidates = [
        subproblem.expand_term_masks(
            find_best_models(subproblem.factor, subproblem.space, scorer, by_size, n_best, node_budget)
        )
        for subproblem in subproblems
    ]
    models = np.unique(np.concatenate(candidates), axis=0)
    return search_listed_models(factor, space, criterion, models[space.allows(models)], by_size, n_best)


@use_numpy()
def _find_initial_incumbents(
    factors: Factor, space: ModelSpace, objective: Objective, n_best: int
) -> Incumbents | None:
    """Return the models of backward elimination for a batch of one factor, or None if it is ill-conditioned."""
    inverses, inflation = compute_augmented_inverses(factors.triangle)
    if inflation[0] == np.inf:
        return None
    inverses = eliminate_columns(inverses, space.forced_out[space.column_terms])
    return run_backward_elimination(inverses, space).build_incumbents(objective, n_best)


def _needs_enumeration(factor: Factor, space: ModelSpace) -> bool:
    """Return whether `max_size` allows a search that branch and bound cannot do, because it needs the full model."""
    if space.max_size >= min(factor.rows - factor.intercept, space.full_size):
        return False
    if factor.columns > MAX_EXACT_COLUMNS or factor.residual_df >= 1:
        return factor.columns > MAX_EXACT_COLUMNS
    return bool(abs(drop_aliased_columns(factor).triangle[-1, -1]) < get_aliasing_norm(factor.triangle.dtype))


def find_best_models(
    factor: Factor,
    space: ModelSpace,
    criterion: Criterion,
    by_size: bool,
    n_best: int,
    max_nodes: int,
    is_repeated: bool = False,
) -> np.ndarray:
    """Implement `best_subsets` for NumPy input. `is_repeated` is passed to `run_branch_and_bound`."""
    can_prune = criterion.is_monotone and factor.columns > 0
    is_full_rank = has_full_rank(factor)
    subset_count = 2 ** len(space.term_widths)
    is_pruning_faster = can_prune and is_full_rank and subset_count > PRUNING_THRESHOLD
    if subset_count * (factor.columns + 1) <= _MAX_SUBSET_ELEMENTS and not is_pruning_faster:
        with dispatch(Stage.MODEL_SCORES, subset_count * (factor.columns + 1) ** 2):
            scores = np.asarray(_score_all_subsets(factor, criterion, space.term_widths))
        with use_numpy():
            return _rank_subsets(scores, space, by_size, n_best)
    if (layout := Layout.from_space(space, PRUNING_THRESHOLD if can_prune else MAX_ENUMERATED_MODELS)) is not None:
        return search_listed_models(factor, space, criterion, layout.build_term_masks(), by_size, n_best)
    if not can_prune:
        raise SearchLimitError(
            "This criterion allows no pruning, so every model must be scored, and there are over "
            f"{MAX_ENUMERATED_MODELS:,}. Restrict them with force_in, force_out or max_size, or use a greedy search."
        )
    if _needs_enumeration(factor, space):
        *vectors, response = np.asarray(factor.triangle[factor.triangle.any(1)].T, float)
        models = find_small_models(np.array(vectors), response, space, n_best, max_nodes)
        return search_listed_models(factor, space, criterion, models, by_size, n_best)
    if not is_full_rank:
        return _search_rank_deficient(factor, space, criterion, by_size, n_best, max_nodes)
    factors = stack_factors([factor])
    # Breadth-first search takes one step per term. Its shapes depend on the data, so it runs only in NumPy.
    if n_best == 1 and not should_compile(Stage.EXACT_SEARCH, len(space.term_widths)):
        _, models = search_breadth_first(factors, space, None if by_size else criterion, max_nodes)
        if len(models):
            has_ties = len(models) > (len(np.unique(models @ space.widths)) if by_size else 1)
            return search_listed_models(factor, space, criterion, models, by_size) if has_ties else models
    objective = BiasBySizeObjective() if by_size else CriterionObjective.from_factors(factors, criterion)
    check_column_limit(factor.columns)
    incumbents = run_branch_and_bound(
        factor.root,
        factor.slopes,
        space,
        objective,
        n_best,
        max_nodes,
        is_repeated,
        float(factor.triangle[-1, -1] ** 2),
        _find_initial_incumbents(factors, space, objective, n_best),
    )
    order = np.argsort(incumbents.scores, axis=1, kind="stable")
    models = np.take_along_axis(np.asarray(incumbents.models), order[..., None], axis=1)
    return models[np.isfinite(np.sort(incumbents.scores, axis=1))][:, space.starts]


def best_subsets(
    factor: Factor,
    space: ModelSpace,
    criterion: Criterion,
    *,
    by_size: bool = False,
    places: int = 1,
    max_nodes: int = MAX_NODES,
) -> Bool[Array, "models terms"]:
    """Find the exact best models. Supports `jit` and `vmap`.

    Under `jit` or `vmap`, a criterion that is not monotone is limited to 16 terms.

    Args:
        factor: The result of `factorise`. Aliased columns may be selected, and do not add to a model's rank.
        space: The models to search.
        criterion: The criterion that scores a model.
        by_size: Whether to find the best models of each size instead of overall.
        places: The number of models to find, overall or of each size.
        max_nodes: The search raises `InputError` if it visits more nodes than this. Under `vmap` it is a mean over
            the batch, and under `jit` JAX wraps the error in a `JaxRuntimeError`.

    Returns:
        A models x terms mask.
    """
    if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((factor, space, criterion))):
        with runtime_context("Searching"):
            return find_best_models(
                jax.device_get(factor), jax.device_get(space), criterion, by_size, places, max_nodes
            )
    term_count = len(space.term_widths)
    is_pruning_faster = 2**term_count > PRUNING_THRESHOLD and not by_size and places == 1
    if criterion.is_monotone and (is_pruning_faster or term_count > MAX_TRACED_TERMS):
        return search_traced(factor, space, criterion, by_size, places, max_nodes, find_best_models)
    if term_count > MAX_TRACED_TERMS:
        raise InputError(
            f"This criterion allows no pruning, so under jit or vmap an exact search takes at most {MAX_TRACED_TERMS} "
            f"terms, not {term_count}. Call best_subsets outside them, or use GreedySearch."
        )
    return search_all_subsets(factor, space, criterion, by_size, places)
