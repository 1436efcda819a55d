"""Simulate the largest cosine between a noise vector and the contrast of any coefficient in any model.

A coefficient's contrast is a row of the root of its model's `(X'X)^-1`. Dropping a column projects its row out of the
others, so a branch of the subset lattice yields the contrasts of all its models, and one matrix product evaluates them.
With many models, only a few draws are evaluated on all of them. They are the quantiles of many draws by their largest
cosine in a sample of the branches, which removes most of the Monte Carlo error.
"""

import numpy as np
from jaxtyping import Bool, Float

from jaxsel._runtime.arrays import Array, is_using_numpy, matmul, xp
from jaxsel._runtime.control_flow import map_sequentially
from jaxsel._runtime.devices import ByDevice
from jaxsel._runtime.dispatch import Stage, dispatch
from jaxsel._runtime.kernels import kernel
from jaxsel._runtime.padding import round_up_to_power_of_two, split_into_chunks
from jaxsel._runtime.parallel import map_parallel
from jaxsel._runtime.precision import compute_context
from jaxsel.regression.enumeration.lattice import drop_columns, subset_masks
from jaxsel.regression.enumeration.layout import Layout
from jaxsel.regression.inference.approximation import NormalApproximation
from jaxsel.regression.inference.multipliers import SimulatedMaxT
from jaxsel.regression.linear.factor import has_full_rank
from jaxsel.regression.space import ModelSpace

MAX_MODEL_COUNT = 2**20
_MAX_ELEMENT_COUNT = 2**32
"""The limit on the elements of all models' roots. It admits 20 terms with up to 55 columns."""
_MIN_DRAW_COUNT = 32
_MAX_DRAW_COUNT = 4096
_TARGET_COSINE_COUNT = 2**25
"""More than the fewest draws are used while the draws times the contrasts stay below this."""
_PILOT_DRAW_COUNT = 1024
_PILOT_MODEL_COUNT = 2**12
_MAX_QUANTILE_COUNT = 128
_CHUNK_ELEMENT_COUNT = ByDevice(2**20, 2**25)
_MAX_FLOAT32_CONDITION = 1e4
"""Up to this condition number of the root, float32 gives each cosine about three digits."""


def _sum_products(left: Array, right: Array) -> Array:
    """Sum the products over the second last axis, without the temporary array that NumPy would allocate."""
    return np.einsum("...em,em->...m", left, right) if is_using_numpy() else (left * right).sum(-2)


@kernel()
def _find_max_cosines(
    root: Float[Array, "coefficients coefficients"],
    noise_root: Float[Array, "coefficients sources"] | None,
    draws: Float[Array, "draws sources"],
    inner_rows: tuple[tuple[int, ...], ...],
    is_dropped: Bool[Array, "branches coefficients"],
    is_used: Bool[Array, "coefficients models"],
) -> Float[Array, " draws"]:
    """Find each draw's largest cosine in a batch of branches. `is_used` is ordered by leaf, and then by branch."""
    roots = drop_columns(root, is_dropped)[0].transpose(1, 2, 0).astype(draws.dtype)
    for rows in inner_rows:
        reduced = roots
        for row in rows:
            products = _sum_products(reduced, reduced[row])
            reduced = reduced - (products / products[row])[:, None] * reduced[row]
        roots = xp.concatenate([reduced, roots], axis=2)

    def evaluate_coefficient(arguments: tuple[Array, Array]) -> Array:
        contrasts, is_model = arguments
        contrasts = contrasts if noise_root is None else matmul(noise_root.T, contrasts)
        norms = xp.sqrt(_sum_products(contrasts, contrasts))
        cosines = matmul(draws, contrasts * xp.where(is_model & (norms > 0), 1 / norms, 0))
        return xp.maximum(cosines.max(1), -cosines.min(1))

    return map_sequentially(evaluate_coefficient, (roots, is_used)).max(0)


def simulate_max_t(approximation: NormalApproximation, space: ModelSpace) -> SimulatedMaxT | None:
    """Simulate the largest |t| over the models of `space`. Returns None for aliased columns or too many models."""
    factor = approximation.factor
    intercept, width = int(factor.intercept), factor.columns + factor.intercept
    if not has_full_rank(factor) or (layout := Layout.from_space(space, MAX_MODEL_COUNT)) is None:
        return None
    if width**2 * (layout.sizes.size + len(layout.branches) * layout.max_dropped_columns) > _MAX_ELEMENT_COUNT:
        return None
    root = approximation.compute_loadings(np.ones(factor.columns, bool), np.eye(width))[:, 1 - intercept :]
    root /= np.abs(root).max(1, keepdims=True)
    dtype = np.float32 if np.linalg.cond(root) < _MAX_FLOAT32_CONDITION else np.float64
    noise_root = None
    if approximation.is_sampled:
        noise_root = approximation.noise_root[1 - intercept :]
        noise_root = (noise_root / np.abs(noise_root).max()).astype(dtype)
    dimension = width if noise_root is None else noise_root.shape[1]
    affordable_count = round_up_to_power_of_two(_TARGET_COSINE_COUNT // (layout.model_count * width) + 1)
    draw_count = int(np.clip(affordable_count, _MIN_DRAW_COUNT, _MAX_DRAW_COUNT))
    rng = np.random.default_rng(0)
    draws = rng.standard_normal((max(draw_count, _PILOT_DRAW_COUNT), dimension))
    draws = (draws / np.linalg.norm(draws, axis=1, keepdims=True)).astype(dtype)

    inner_rows = tuple(tuple((space.columns_of(term[None]) + intercept).tolist()) for term in layout.inner)
    leaves = np.zeros((layout.sizes.shape[1], len(space.term_widths)), bool)
    leaves[:, layout.inner] = subset_masks(len(layout.inner))

    def to_coef_masks(models: np.ndarray) -> np.ndarray:
        return np.pad(models[:, space.column_terms], ((0, 0), (intercept, 0)), constant_values=True)

    leaf_masks, branch_masks = to_coef_masks(leaves), to_coef_masks(layout.branches)

    def find_cosines(draws: np.ndarray, branches: np.ndarray) -> np.ndarray:
        def process_chunk(indices: np.ndarray) -> Array:
            is_used = (branch_masks[indices, None] | leaf_masks) & (layout.sizes[indices, :, None] >= 0)
            is_dropped = ~(branch_masks[indices] | leaf_masks[-1])
            return _find_max_cosines(root, noise_root, draws, inner_rows, is_dropped, is_used.T.reshape(width, -1))

        branch_size = len(leaves) * max(width**2, len(draws))
        chunk_size = min(_CHUNK_ELEMENT_COUNT.element_limit // branch_size + 1, len(branches))
        chunks = list(split_into_chunks(branches, chunk_size))
        return np.max(list(map_parallel(process_chunk, chunks, "Simultaneous intervals")), axis=0)

    branches = np.arange(len(branch_masks))
    with compute_context(), dispatch(Stage.SIMULTANEOUS_MULTIPLIER, layout.model_count * width * draw_count):
        if (stride := len(draws) // draw_count) > 1:
            pilot_count = len(branches) * _PILOT_MODEL_COUNT // layout.model_count + 1
            order = find_cosines(draws, rng.permutation(branches)[:pilot_count]).argsort()
            draws = draws[order[stride // 2 :: stride]]
        cosines = find_cosines(draws, branches)
    quantiles = np.sort(cosines).reshape(min(draw_count, _MAX_QUANTILE_COUNT), -1).mean(1, dtype=float)
    return SimulatedMaxT(quantiles, dimension, approximation.df)
