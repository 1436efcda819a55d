"""Posterior sums over the models in branches of the subset lattice, at a constant cost per model.

A branch is a set of models that agree on the outer terms and include every subset of the inner terms.

The computation uses the effects `e = R b`, where R is the triangular factor of X and b is the full model's slopes.
Dropping a set of columns projects e onto the orthogonal complement of their rows C of `R^-1`. With `A = C C'` and
`m = A^-1 C e`, the RSS increases by `m' A m`, and the model's effects have

    mean = e - d;    covariance = sigma^2 (I - P);    where d = C' m and P = C' A^-1 C

Outer terms are dropped by Gram-Schmidt. Inner terms are dropped by sweeps of their small matrix A, which models share
along a binary tree. One bottom-up pass over that tree then accumulates the moments of m by back substitution.
"""

from dataclasses import replace
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel._runtime.array_ops import prevent_fusion
from jaxsel._runtime.arrays import Array, matmul, set_at_index, xp
from jaxsel._runtime.control_flow import scan
from jaxsel._runtime.devices import is_on_cpu
from jaxsel._runtime.modules import Module
from jaxsel.regression.averaging.model_priors import LogPrior
from jaxsel.regression.averaging.model_weights import KNOT_COUNT, ModelWeights, WeightFunction
from jaxsel.regression.enumeration.lattice import subset_masks
from jaxsel.regression.linear.factor import Factor
from jaxsel.regression.linear.subset_fits import project_out
from jaxsel.regression.linear.sweep import eliminate_pivot
from jaxsel.regression.space import ModelSpace

TermMask = Bool[Array, "branches terms"]
"""A mask of the outer terms included in each branch."""
BySubset = Float[Array, "branches subsets"]
"""One value per subset of the inner terms, in the order of `subset_masks`."""


class PosteriorSums(NamedTuple):
    """Sums over models, each weighted by `prior * weight / exp(max_log_weight)`.

    Attributes:
        max_log_weight: The maximum of `log(prior * weight)`.
        mass: The sum of the weights.
        inclusion: The weighted sum of the term masks.
        variance: The weighted sum of `sigma^2 / TSS`.
        shift: The weighted sum of the posterior mean effects minus the full model's effects.
        second_moment: The weighted sum of the second moments of the effects about the full model's effects.
    """

    max_log_weight: Float[Array, "*batch"]
    mass: Float[Array, "*batch"]
    inclusion: Float[Array, "*batch terms"]
    variance: Float[Array, "*batch"]
    shift: Float[Array, "*batch columns"]
    second_moment: Float[Array, "*batch columns columns"]

    def reduce_batch(self) -> "PosteriorSums":
        """Sum over the first axis, rescaling to a common `max_log_weight`."""
        max_log_weight = self.max_log_weight.max(0)
        scales = xp.exp(self.max_log_weight - max_log_weight)
        return PosteriorSums(
            max_log_weight, *((part * scales.reshape(-1, *[1] * (part.ndim - 1))).sum(0) for part in self[1:])
        )

    def add(self, other: "PosteriorSums") -> "PosteriorSums":
        return PosteriorSums(*(xp.stack(pair) for pair in zip(self, other, strict=True))).reduce_batch()


class BranchMasses(NamedTuple):
    """The per-branch statistics needed to find the top models and to sample models.

    Attributes:
        max_log_weight: The maximum of `log(prior * weight)` over the branch's models.
        log_mass: The log of the sum of `prior * weight` over the branch's models.
    """

    max_log_weight: Array
    log_mass: Array


class _SweepStep(NamedTuple):
    """The sweep that drops one inner column, at each node of a level of the tree."""

    ratios: Float[Array, "later branches nodes"]
    """The pivot row divided by the pivot."""
    reciprocal: Float[Array, "branches nodes"]
    """The reciprocal of the pivot."""


def _prevent_fusion(array: Array) -> Array:
    """Store `array`. XLA for a GPU would otherwise recompute all earlier levels of the tree in each level's kernel."""
    return prevent_fusion(array) if is_on_cpu() else jax.lax.optimization_barrier(array)


def _compute_residuals(
    matrix: Float[Array, "width width branches 1"], widths: tuple[int, ...]
) -> tuple[BySubset, list[_SweepStep]]:
    """Branch on each inner term. `matrix` is `[[A, C e], [e' C', -RSS]]`; its last entry becomes each -RSS."""
    drops = []
    for width in widths:
        reduced = matrix
        for _ in range(width):
            reciprocal = 1 / reduced[0, 0]
            drops.append(_SweepStep(reduced[0, 1:] * reciprocal, reciprocal))
            reduced = eliminate_pivot(reduced[1:, 1:], reduced[0, 1:], drops[-1].ratios)
        matrix = _prevent_fusion(xp.concatenate([reduced, matrix[width:, width:]], axis=-1))
    return -matrix[0, 0], drops


def _add_border(moments: Array, row: Array, corner: Array) -> Array:
    """Prepend `row` as the first row of `moments` and `row[:-1]` as its first column, with `corner` at [0, 0]."""
    rest = xp.concatenate([row[:-1, None], moments], axis=1)
    return xp.concatenate([xp.concatenate([corner[None], row])[None], rest])


def _accumulate_moments(
    moments: Float[Array, "1 2 branches subsets"], variances: BySubset, drops: list[_SweepStep], widths: tuple[int, ...]
) -> Float[Array, "width width+1 branches"]:
    """Sum `z [z', t] - variance * A^-1` over each branch's models, where `z = (1 - t) [m, -1]` for shrinkage t.

    At a leaf, z has only its last entry. Each level that dropped a column prepends `-ratios' z`.
    """
    pending_steps = list(drops)
    for width in reversed(widths):
        node_count = variances.shape[1] // 2
        drop_moments = moments[..., :node_count]
        moments = drop_moments + moments[..., node_count:]
        for remaining in reversed(range(width)):
            ratios, reciprocal = pending_steps.pop()
            row = -(ratios[:, None] * drop_moments).sum(0)
            corner = -(ratios * row[:-1]).sum(0) - variances[:, :node_count] * reciprocal
            moments = _add_border(moments, row, corner)
            if remaining:
                drop_moments = _add_border(drop_moments, row, corner)
        moments, variances = map(_prevent_fusion, (moments, variances[:, :node_count] + variances[:, node_count:]))
    return moments[..., 0]


class _BranchModels(NamedTuple):
    """The subsets in a batch of branches.

    Attributes:
        size: The number of columns of each subset.
        residual: `1 - R^2` of each subset.
        weights: The log weight and shrinkage moments of each subset.
        log_posterior: `log(prior * weight)`; -inf for a subset that is not a valid model.
        outer: An orthonormal basis of the rows C of each branch's dropped outer columns, padded with zero rows.
        inner: The rows C of the inner columns, minus their projection onto `outer`.
        drops: The sweeps of the inner columns.
    """

    size: Int[Array, "branches subsets"]
    residual: BySubset
    weights: ModelWeights
    log_posterior: BySubset
    outer: Float[Array, "branches outer columns"]
    inner: Float[Array, "branches inner columns"]
    drops: list[_SweepStep]


class WeightedLattice(Module):
    """A regression and its priors, prepared for evaluating the models of any batch of branches."""

    factor: Factor
    root: Float[Array, "columns columns"]
    """`R^-1`."""
    space: ModelSpace
    weight_function: WeightFunction
    prior: LogPrior
    inner: Int[Array, " inner"]
    """The terms whose subsets each branch enumerates. None is a prerequisite of another term."""
    widths: tuple[int, ...] = eqx.field(static=True)
    """The number of columns of each inner term."""
    subsets: Float[Array, "inner subsets"]
    """The indicator matrix of the inner terms in each subset."""
    subset_counts: Int[Array, " subsets"]
    subset_sizes: Int[Array, " subsets"]
    droppable_columns: Int[Array, " listed"]
    """The columns of the outer terms that are not forced in, followed by those of the inner terms."""

    @classmethod
    def from_factor(
        cls, factor: Factor, space: ModelSpace, weight_function: WeightFunction, prior: LogPrior, inner: np.ndarray
    ) -> "WeightedLattice":
        outer = np.setdiff1d(np.flatnonzero(~space.forced_in), inner)
        droppable_columns = space.columns_of(np.concatenate([outer, inner]))
        widths = space.widths[inner]
        subsets = subset_masks(len(inner))
        by_subset = subsets.T.astype(factor.triangle.dtype), subsets.sum(1), subsets @ widths
        return cls(
            factor,
            factor.root,
            space,
            weight_function,
            prior,
            inner,
            tuple(widths.tolist()),
            *by_subset,
            droppable_columns,
        )

    def tabulate_weights(self, count: int, max_size: int) -> "WeightedLattice":
        """Switch to interpolated weights if the table has fewer entries than `count` branches have subsets."""
        if count << len(self.widths) <= (max_size + 1) * KNOT_COUNT:
            return self
        min_residual = self.factor.triangle[-1, -1] ** 2
        return replace(self, weight_function=self.weight_function.for_many_models(self.factor, min_residual, max_size))

    @property
    def effects(self) -> Float[Array, " columns"]:
        return self.factor.triangle[:-1, -1]

    def _compute_sizes(self, outer_masks: TermMask) -> Int[Array, "branches subsets"]:
        return (outer_masks * self.space.widths).sum(1, keepdims=True) + self.subset_sizes

    def compute_log_prior(self, outer_masks: TermMask) -> BySubset:
        """Return the log prior probability of each subset; -inf for a subset that is not a valid model."""
        dtype = self.root.dtype
        by_count = xp.asarray(self.prior.by_count, dtype)
        by_term = xp.asarray(self.prior.by_term, dtype)
        counts = (outer_masks & self.prior.free).sum(1, keepdims=True) + self.subset_counts
        by_terms = (outer_masks * by_term).sum(1, keepdims=True) + matmul(by_term[self.inner], self.subsets)
        is_model = self._compute_sizes(outer_masks) <= self.space.max_size
        if self.space.has_hierarchy:
            lacks_prerequisite = (self.space.needs[self.inner] & ~outer_masks[:, None]).any(2)
            is_model &= matmul(lacks_prerequisite.astype(dtype), self.subsets) == 0
        return xp.where(is_model, by_count.take(counts, mode="clip") + by_terms, -np.inf)

    def _drop_outer(self, outer_masks: TermMask) -> tuple[Array, Array]:
        """Compute `outer` and `inner` of `_BranchModels`."""
        count = len(self.droppable_columns) - sum(self.widths)
        is_dropped = ~outer_masks[:, self.space.column_terms][:, self.droppable_columns]

        def drop_column(rows: Array, position: Array) -> tuple[Array, Array]:
            pivot = prevent_fusion(rows[:, position])
            rows, is_applied = project_out(rows, pivot, len(self.root), is_dropped[:, position])
            return rows, pivot * is_applied[:, None] / xp.linalg.norm(pivot, axis=1, keepdims=True)

        rows = xp.broadcast_to(self.root[self.droppable_columns], (*is_dropped.shape, len(self.root)))
        if not count:
            return rows[:, :0], rows
        rows, outer = scan(drop_column, rows, np.arange(count))
        return outer.swapaxes(0, 1), rows[:, count:]

    def _evaluate_models(self, outer_masks: TermMask) -> _BranchModels:
        outer, inner = self._drop_outer(outer_masks)
        residual = self.factor.triangle[-1, -1] ** 2 + (matmul(outer, self.effects) ** 2).sum(1)
        slopes = matmul(inner, self.effects)[:, None]
        matrix = xp.block([[matmul(inner, inner.mT), slopes.mT], [slopes, -residual[:, None, None]]])
        residuals, drops = _compute_residuals(_prevent_fusion(matrix.T[..., None]), self.widths)
        sizes = self._compute_sizes(outer_masks)
        model_weights = self.weight_function(self.factor, sizes, residuals)
        log_prior = self.compute_log_prior(outer_masks)
        log_posterior = _prevent_fusion(xp.where(log_prior > -np.inf, log_prior + model_weights.log_weight, -np.inf))
        return _BranchModels(sizes, residuals, model_weights, log_posterior, outer, inner, drops)

    def compute_log_posterior(self, outer_masks: TermMask) -> BySubset:
        """Return `log(prior * weight)` for each subset."""
        return self._evaluate_models(outer_masks).log_posterior

    def create_empty_sums(self) -> PosteriorSums:
        """Return the identity element of `PosteriorSums.add`."""
        dtype = self.root.dtype
        shapes = (), (len(self.space.widths),), (), self.root.shape[:1], self.root.shape
        return PosteriorSums(xp.asarray(np.finfo(dtype).min / 2, dtype), *(xp.zeros(shape, dtype) for shape in shapes))

    def compute_sums(
        self, outer_masks: TermMask, is_valid: Bool[Array, " branches"]
    ) -> tuple[PosteriorSums, BranchMasses]:
        """Sum over the models of a batch of branches. Branches that are not `is_valid` are padding."""
        models = self._evaluate_models(outer_masks)
        max_log_weights = xp.where(is_valid, models.log_posterior.max(1), -np.inf)
        max_log_weight = xp.maximum(max_log_weights.max(), self.create_empty_sums().max_log_weight)
        weights = _prevent_fusion(xp.exp(models.log_posterior - xp.where(is_valid, max_log_weight, np.inf)[:, None]))
        masses = weights.sum(1)
        outer_inclusion = matmul(masses, outer_masks.astype(masses.dtype))
        inclusion = set_at_index(outer_inclusion, self.inner, matmul(self.subsets, weights.sum(0)))
        variance, slope_variance = self.weight_function.variances(
            self.factor, models.size, models.residual, models.weights
        )
        shift, second_moment = self._compute_moments(models, weights, weights * slope_variance)
        sums = PosteriorSums(max_log_weight, masses.sum(), inclusion, (weights * variance).sum(), shift, second_moment)
        return sums, BranchMasses(max_log_weights, max_log_weight + xp.log(masses))

    def _compute_moments(self, models: _BranchModels, weights: BySubset, variances: BySubset) -> tuple[Array, Array]:
        """Compute `shift` and `second_moment`. With shrinkage t, a model's mean is offset by `-t e - (1 - t) d`."""
        effects = self.effects
        _, mean, square = models.weights
        leaves = xp.stack([weights * (1 - 2 * mean + square), weights * (square - mean)])
        moments = xp.moveaxis(
            _accumulate_moments(prevent_fusion(leaves[None]), prevent_fusion(variances), models.drops, self.widths),
            -1,
            0,
        )
        # These vectors map the `z` of `_accumulate_moments` to `(1 - t) d`.
        outer_drop = matmul(matmul(models.outer, effects)[:, None], models.outer)
        vectors = xp.concatenate([models.inner, -outer_drop], axis=1)

        def sum_products(left: Array, right: Array) -> Array:
            rows = left.shape[0] * left.shape[1]
            return matmul(left.reshape(rows, left.shape[2]).T, right.reshape(rows, right.shape[2]))

        with_last, with_shrinkage = sum_products(moments[..., -2:], vectors)
        crossed = xp.outer(with_shrinkage, effects)
        by_branch = variances.sum(1)[:, None, None]
        second_moment = (
            sum_products(vectors, matmul(moments[..., :-1], vectors))
            + (crossed + crossed.T + (weights * square).sum() * xp.outer(effects, effects))
            + (
                by_branch.sum() * xp.eye(len(effects), dtype=effects.dtype)
                - sum_products(models.outer * by_branch, models.outer)
            )
        )
        return with_last - with_shrinkage - (weights * mean).sum() * effects, second_moment
