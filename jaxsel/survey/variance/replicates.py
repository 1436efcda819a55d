"""Variances from the replicate weights that public-use files provide (Wolter, 2007).

Each replicate's weights are calibrated again, and

    variance = sum scale (replicate's estimate - estimate)^2
"""

from collections.abc import Sequence

import equinox as eqx
import numpy as np
from jaxtyping import Float

from jaxsel._runtime.arrays import Array, Parameter, matmul, to_parameter_array, xp
from jaxsel._runtime.control_flow import map_sequentially
from jaxsel.survey.statistics import Domains, Estimand
from jaxsel.survey.variance.method import Precision, VarianceMethod
from jaxsel.survey.weighting import Weighting


def compute_rank_df(weights: np.ndarray) -> int:
    """Compute the degrees of freedom of replicates x rows of weights: one less than their rank, as in R's survey."""
    if not weights.size:
        return 0
    eigenvalues = np.linalg.eigvalsh(weights @ weights.T if len(weights) < weights.shape[1] else weights.T @ weights)
    return max(int((eigenvalues > 1e-12 * eigenvalues[-1]).sum()) - 1, 0)


def compute_domain_df(weights: np.ndarray, domains: Domains, max_df: int) -> np.ndarray:
    """Apply `compute_rank_df` to the rows of each domain. `max_df` is its value for all rows."""
    if domains.of_row is None:
        return np.array([max_df], float)

    def compute_df(rows: np.ndarray) -> int:
        # In a large domain a few rows per replicate usually reach the full rank already.
        stride = len(rows) // (8 * len(weights))
        has_full_rank = stride > 1 and compute_rank_df(weights[:, rows[::stride]]) >= max_df
        return max_df if has_full_rank else min(compute_rank_df(weights[:, rows]), max_df)

    order = np.argsort(domains.of_row, kind="stable")
    ends = np.searchsorted(domains.of_row[order], np.arange(1, domains.count + 1))
    return np.array([compute_df(rows) for rows in np.split(order, ends)[:-1]], float)


def concatenate_estimates(estimands: Sequence[Estimand], weights: Array) -> Array:
    """Concatenate the estimates of all `estimands`."""
    return xp.concatenate([estimand.estimates(weights) for estimand in estimands])


def split_by_estimand(values: Array, estimands: Sequence[Estimand]) -> list[Array]:
    """Split concatenated `values` into those of each estimand."""
    return xp.split(values, np.cumsum([estimand.domains.count for estimand in estimands])[:-1])


class Replicated(VarianceMethod):
    """Recalibrate each replicate's weights, on the columns selected for the full sample.

    A replicate in which an estimate is undefined is excluded from its variance, and the others are scaled up.

    Args:
        weights: Replicates by rows: complete design weights, not adjustment factors.
        scale: The multiplier of each squared error: one number, or one for each replicate.
        df: The degrees of freedom.
    """

    weights: Float[Array, "replicates rows"]
    scale: Parameter = eqx.field(converter=to_parameter_array)
    df: Parameter = eqx.field(converter=to_parameter_array)

    def _calibrate_replicate(self, weighting: Weighting, weights: Array) -> Array:
        return weighting.recalibrate(weights)

    def __call__(self, weighting: Weighting, estimands: Sequence[Estimand]) -> list[Precision]:
        def estimate_replicate(weights: Array) -> tuple[Array, Array]:
            calibrated = self._calibrate_replicate(weighting, weights)
            return concatenate_estimates(estimands, calibrated), calibrated.sum()

        estimates, sizes = map_sequentially(estimate_replicate, self.weights)
        errors = estimates - concatenate_estimates(estimands, weighting.weights)
        # The NaN of a failed calibration must propagate, unlike that of an empty domain.
        exists = xp.isfinite(errors) | xp.isnan(sizes)[:, None]
        scales = xp.broadcast_to(self.scale, len(errors))
        variances = matmul(scales, xp.where(exists, errors, 0) ** 2) * scales.sum() / matmul(scales, 1.0 * exists)
        return [Precision(part, xp.full_like(part, self.df)) for part in split_by_estimand(variances, estimands)]
