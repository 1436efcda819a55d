"""The delete-one jackknife, centred on the full sample's estimate (Wolter, 2007).

Each replicate deletes one sampling unit, and multiplies the weights of the other n - 1 in its stratum by `n / (n - 1)`:

    variance = sum (1 - f) (n - 1) / n (replicate's estimate - estimate)^2
"""

from collections.abc import Callable, Iterator, Sequence

from jaxtyping import Float

from jaxsel._runtime.arrays import Array, matmul, xp
from jaxsel._runtime.control_flow import map_sequentially
from jaxsel.survey.calibration import RowVector
from jaxsel.survey.designs.sample import ByPsu, Lonely, Sample, broadcast_to_rows
from jaxsel.survey.statistics import Estimand
from jaxsel.survey.variance.method import Precision, VarianceMethod
from jaxsel.survey.variance.replicates import concatenate_estimates, split_by_estimand
from jaxsel.survey.weighting import Weighting


def compute_jackknife_scales(stage: Sample, lonely: Lonely) -> ByPsu:
    """Compute the multiplier of each replicate's squared error. The `lonely` rules are those of R's JKn."""
    sizes = stage.stratum_sizes
    scales = (1 - stage.fraction) * (1 - 1 / sizes)
    is_random = stage.fraction < 1
    if lonely == "adjust":
        return xp.where(is_random & (sizes == 1), 1 - 1 / stage.stratum_count, scales)
    return scales * is_random.sum() / xp.maximum((scales > 0).sum(), 1) if lonely == "average" else scales


def compute_jackknife_weights(stage: Sample, deleted_unit: Array) -> RowVector:
    """Compute the design weights without one unit. If it is alone in its stratum, the other strata are scaled up."""
    strata = stage.stratum_of_psu
    is_same_stratum = strata == strata[deleted_unit]
    is_lonely = is_same_stratum.sum() == 1
    count = xp.where(is_lonely, stage.stratum_count, is_same_stratum.sum()).astype(stage.weights.dtype)
    factors = xp.where(is_same_stratum | is_lonely, count / xp.maximum(count - 1, 1), 1)
    return stage.weights * broadcast_to_rows(stage, factors * (xp.arange(len(strata)) != deleted_unit))


def iterate_deleted_units(sample: Sample, lonely: Lonely) -> Iterator[tuple[Sample, int, int, float]]:
    """Yield each replicate's stage, deleted unit, stratum (numbered from 1 over all stages) and scale, on the host."""
    first_stratum = 1
    for stage in sample.stages:
        strata = stage.stratum_of_psu
        for unit, scale in enumerate(compute_jackknife_scales(stage, lonely)):
            if scale > 0:
                yield stage, unit, first_stratum + int(strata[unit]), float(scale)
        first_stratum += stage.stratum_count


def jackknife_variance(
    estimator: Callable[[RowVector], Float[Array, " estimates"]], sample: Sample, lonely: Lonely = "remove"
) -> Float[Array, " estimates"]:
    """Estimate variances by deleting one sampling unit at a time.

    Args:
        estimator: Maps design weights to estimates. Any calibration in it is repeated for each replicate.
        sample: The design.
        lonely: The rule for a stratum with one sampling unit.

    Returns:
        The variance of each estimate.
    """
    full_estimates = estimator(sample.weights)

    def compute_stage_variance(stage: Sample) -> Array:
        scales = compute_jackknife_scales(stage, lonely)
        estimates = map_sequentially(
            lambda unit: estimator(compute_jackknife_weights(stage, unit)), xp.arange(len(scales))
        )
        return matmul(scales, xp.where(scales[:, None] > 0, estimates - full_estimates, 0) ** 2)

    return sum(map(compute_stage_variance, sample.stages))


class Jackknife(VarianceMethod):
    """Delete one sampling unit at a time and recalibrate, on the columns selected for the full sample."""

    def __call__(self, weighting: Weighting, estimands: Sequence[Estimand]) -> list[Precision]:
        variances = jackknife_variance(
            lambda weights: concatenate_estimates(estimands, weighting.recalibrate(weights)),
            weighting.rows.sample,
            weighting.lonely,
        )
        return [Precision(variance) for variance in split_by_estimand(variances, estimands)]
