"""Breadth-first exact search for few terms, which branches on one column at a time in all unpruned models.

It starts from the full model of each problem of a batch. Later decisions can only increase the RSS or the size, so a
model is pruned as soon as it cannot improve on the models found by backward elimination. This bound is weaker than that
of branch and bound, but a search takes a few hundred NumPy operations and compiles nothing. It aborts if too many
models remain.
"""

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel._runtime.arrays import use_numpy
from jaxsel.regression.criteria import Criterion
from jaxsel.regression.linear.factor import Factor
from jaxsel.regression.search.branch_and_bound.objectives import CriterionObjective
from jaxsel.regression.search.elimination import compute_augmented_inverses, eliminate_columns, run_backward_elimination
from jaxsel.regression.space import ModelSpace

_MAX_TERM_COUNT = 32
_MAX_COLUMN_COUNT = 96
_MAX_ELEMENT_COUNT = 2**22
"""The limit on the array elements of one level, and of all levels per problem. They take about 20 ms."""
_MAX_RELATIVE_ERROR = 1e-2

BySize = Float[np.ndarray, "problems sizes"]


def _compute_bias_limits(
    factors: Factor, criterion: Criterion | None, biases: BySize, relative_errors: np.ndarray, max_size: int
) -> BySize:
    """Return the largest bias at each size that ties with the best of `biases`; -inf above `max_size`."""
    problems, sizes = np.arange(len(biases)), np.arange(biases.shape[1])
    limits = biases
    if criterion is not None:
        objective = CriterionObjective.from_factors(factors, criterion)
        scores = objective.compute_score(biases, np.broadcast_to(sizes, biases.shape), problems[:, None])
        min_scores = np.fmin.reduce(np.where(biases < np.inf, scores, np.inf), axis=1)
        limits = objective.compute_bias_limits(np.nextafter(min_scores, np.inf), problems, sizes)
    full_residuals = factors.triangle[:, -1, -1:] ** 2
    return np.where(sizes <= max_size, limits + relative_errors[:, None] * (limits + full_residuals), -np.inf)


@use_numpy()
def search_breadth_first(
    factors: Factor, space: ModelSpace, criterion: Criterion | None, max_nodes: int
) -> tuple[Int[np.ndarray, " models"], Bool[np.ndarray, "models terms"]]:
    """Find each factor's best model, or its best of each size if `criterion` is None, and ties within rounding error.

    `criterion` must be monotone and, for several factors, broadcast.

    Returns:
        The index of each model's factor, and the models by increasing size. A factor has no model if it is
        rank-deficient or ill-conditioned, or if the search exceeds a limit.
    """
    term_count, problem_count, width = len(space.term_widths), len(factors.rows), factors.columns + 1
    no_result = np.zeros(0, int), np.zeros((0, term_count), bool)
    if term_count > _MAX_TERM_COUNT or factors.columns > _MAX_COLUMN_COUNT:
        return no_result
    # The relative error of an RSS grows with the largest variance inflation factor.
    rounding = 4 * float(np.finfo(factors.triangle.dtype).eps) * width**2
    inverses, inflation = compute_augmented_inverses(factors.triangle, _MAX_RELATIVE_ERROR / rounding)
    column_to_term, term_widths = space.column_terms, space.widths
    inverses = eliminate_columns(inverses, space.forced_out[column_to_term])
    path = run_backward_elimination(inverses, space)
    max_size = int(space.max_size)
    limits = _compute_bias_limits(factors, criterion, path.biases, rounding * inflation, max_size)
    # A partial model can still reach any larger size, so the loosest limit among those sizes applies.
    min_corners = -np.maximum.accumulate(limits[:, ::-1], axis=1)[:, ::-1].ravel()

    min_size = space.forced_size
    free_columns = path.order[:, min_size : space.full_size]
    problems = np.flatnonzero(inflation < np.inf)
    columns = np.column_stack([free_columns, np.full(problem_count, -1)])[problems].T
    # Each model has a column of `triangles`: the upper triangle of its matrix, row by row. The last entry is -bias.
    upper_rows, upper_columns = np.triu_indices(len(columns))
    triangles = inverses[problems, columns[upper_rows], columns[upper_columns]]
    # A model is encoded as an integer whose bit t is set if it includes term t.
    bits = 1 << np.arange(term_count)
    models = np.full(len(problems), space.forced_in @ bits)
    # A model's index in `min_corners` encodes its problem and its size.
    indices = problems * width + min_size
    terms = column_to_term[free_columns.T]
    is_first_column = np.diff(terms, axis=0, prepend=-1) != 0
    level_bits = np.repeat(bits[terms], width, axis=1)
    has_constraints = space.has_hierarchy or term_count < factors.columns
    node_count = element_count = 0
    for level in range(len(terms)):
        pivot_rows, triangles = triangles[: len(columns) - level], triangles[len(columns) - level :]
        can_drop = triangles[-1] - pivot_rows[-1] ** 2 / pivot_rows[0] >= min_corners[indices]
        kept_indices, kept_models = indices + 1, models | level_bits[level, indices]
        can_keep: np.ndarray | bool = True
        if has_constraints:
            # The first column of a term decides the whole term.
            term, is_first = terms[level, indices // width], is_first_column[level, indices // width]
            kept_indices = indices + term_widths[term] * is_first
            prerequisites = np.where(is_first, (space.needs @ bits)[term], bits[term])
            can_keep = models & prerequisites == prerequisites
            can_drop &= models != kept_models
        dropped = can_drop.nonzero()[0]
        kept = (can_keep & (triangles[-1] >= min_corners[kept_indices])).nonzero()[0]
        triangles = triangles.take(np.concatenate([dropped, kept]), 1)
        pivot_rows = pivot_rows.take(dropped, 1)
        updates = pivot_rows.take(upper_rows[-len(triangles) :] - level, 0)
        updates *= (pivot_rows / pivot_rows[0]).take(upper_columns[-len(triangles) :] - level, 0)
        triangles[:, : len(dropped)] -= updates
        models = np.concatenate([models[dropped], kept_models[kept]])
        indices = np.concatenate([indices[dropped], kept_indices[kept]])
        node_count += len(models)
        element_count += triangles.size
        if (
            node_count > max_nodes * problem_count
            or max(element_count / problem_count, triangles.size) > _MAX_ELEMENT_COUNT
        ):
            return no_result
    biases = -triangles[-1]
    min_biases = np.full(limits.size, np.inf, biases.dtype)
    np.minimum.at(min_biases, indices, biases)
    limits = _compute_bias_limits(factors, criterion, min_biases.reshape(limits.shape), rounding * inflation, max_size)
    best = np.flatnonzero(biases <= limits.ravel()[indices])
    best = best[indices[best].argsort()]
    return indices[best] // width, models[best, None] & bits > 0
