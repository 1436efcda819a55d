"""The `Sample` type, and the design-based variance of a total.

With `t` the weighted total of each sampling unit, `f` its sampling fraction and `n` the unit count of its stratum,

    variance = sum (1 - f) n / (n - 1) (t - stratum mean of t)^2

Each later stage adds a sum of the same form (Sarndal, Swensson and Wretman, 1992).
"""

from dataclasses import replace
from typing import Any, Literal

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsel._runtime.arrays import Array, segment_sum, xp
from jaxsel._runtime.modules import Module
from jaxsel._runtime.padding import pad_axis
from jaxsel._runtime.segments import compute_weighted_sums

Lonely = Literal["remove", "average", "adjust"]
ByPsu = Float[Array, " psus"]


class Sample(Module):
    """Row indices into a frame, with their design weights. A row of weight 0 is padding.

    A primary sampling unit (PSU) is a cluster, or a row if there are no clusters. In a study, order the PSUs by stratum
    and randomly within strata, because they are assigned to folds round-robin.

    Attributes:
        rows: The row indices in the frame.
        weights: The design weight of each row.
        fraction: The sampling fraction of each PSU: 0 for sampling with replacement, 1 for a certainty unit.
        strata: The zero-based stratum index of each PSU. The index `stratum_count` marks padding.
        stratum_count: The number of strata.
        psu: The PSU index of each row, or None if each row is a PSU.
        later: A `Sample` of the same rows for each later stage. Its strata are the units of the preceding stage, and
            its `1 - fraction` is multiplied by the sampling fractions of all earlier stages.
    """

    rows: Int[Array, " rows"]
    weights: Float[Array, " rows"]
    fraction: ByPsu
    strata: Int[Array, " psus"] | None = None
    stratum_count: int = eqx.field(static=True, default=1)
    psu: Int[Array, " rows"] | None = None
    later: tuple[Any, ...] = eqx.field(default=(), metadata={"fingerprinted": False})

    def astype(self, dtype: Any) -> "Sample":
        """Cast the weights and fractions.

        Args:
            dtype: A floating-point dtype.

        Returns:
            The sample with its floating-point arrays in `dtype`.
        """
        return jax.tree.map(lambda leaf: xp.asarray(leaf, dtype if eqx.is_inexact_array(leaf) else None), self)

    def lengthened(self, rows: int, psus: int) -> "Sample":
        """Pad the sample, so that samples of similar size share one compiled program.

        Args:
            rows: The row count after padding.
            psus: The PSU count after padding. Added PSUs have fraction 1 and stratum index `stratum_count`.

        Returns:
            A one-stage sample that gives the same estimates.
        """
        strata = np.zeros(len(self.fraction), np.int32) if self.strata is None else self.strata
        return replace(
            self,
            rows=pad_axis(self.rows, rows),
            weights=pad_axis(self.weights, rows, 0),
            fraction=pad_axis(self.fraction, psus, 1),
            strata=pad_axis(strata, psus, self.stratum_count),
            psu=None if self.psu is None else pad_axis(self.psu, rows),
        )

    def compute_linearized_totals(self, table: Array, weights: Array) -> Array:
        """Compute the PSU totals to which the design's variance formula applies.

        Args:
            table: A row of values for each row of the sample.
            weights: The multiplier of each row.

        Returns:
            PSUs by columns. After a nonresponse adjustment, they include the effect of estimating it.
        """
        return compute_psu_totals(self, table, weights)

    @property
    def stages(self) -> tuple["Sample", ...]:
        """All stages, starting with the first."""
        return self, *self.later

    @property
    def stratum_of_psu(self) -> Int[Array, " psus"]:
        """`strata`, or zeros if it is None."""
        return xp.zeros(len(self.fraction), xp.int32) if self.strata is None else xp.asarray(self.strata)

    @property
    def psu_of_row(self) -> Int[Array, " rows"]:
        """`psu`, or the row indices if it is None."""
        return xp.arange(len(self.weights)) if self.psu is None else self.psu

    @property
    def is_real(self) -> Bool[Array, " psus"]:
        """A mask of the PSUs that are not padding."""
        return self.stratum_of_psu < self.stratum_count

    @property
    def psu_count(self) -> Float[Array, ""]:
        """The number of PSUs, excluding padding."""
        return self.is_real.sum(dtype=self.fraction.dtype)

    @property
    def stratum_sizes(self) -> ByPsu:
        """For each PSU, the number of sampled PSUs in its stratum."""
        strata = self.stratum_of_psu
        counts = segment_sum(xp.ones_like(self.fraction), strata, self.stratum_count)
        return xp.maximum(xp.take(counts, strata, mode="clip"), 1)


def restrict_stage(stage: Sample, rows: Array, weights: Array) -> Sample:
    """Keep all units of `stage`, but only `rows`, which get `weights`."""
    return replace(stage, rows=stage.rows[rows], weights=weights, psu=stage.psu_of_row[rows], later=())


def sum_by_psu(sample: Sample, values: Array) -> Array:
    """Sum per-row `values` within each PSU."""
    return values if sample.psu is None else segment_sum(values, sample.psu, len(sample.fraction))


def compute_psu_totals(sample: Sample, table: Array, weights: Array) -> Array:
    """Sum the rows of `table`, multiplied by `weights`, within each PSU."""
    if sample.psu is None:
        return table * weights[:, None]
    return compute_weighted_sums(table, weights, sample.psu, len(sample.fraction))


def broadcast_to_rows(sample: Sample, values: Array) -> Array:
    """Expand per-PSU `values` to one value per row."""
    return values if sample.psu is None else xp.asarray(values)[sample.psu]


def is_certain(sample: Sample) -> Bool[Array, " rows"]:
    """Return a mask of the rows whose sampling fraction is 1 at every stage."""
    return xp.stack([broadcast_to_rows(stage, stage.fraction >= 1) for stage in sample.stages]).all(0)


def sum_within_strata(sample: Sample, values: Array, weights: Array | None = None) -> Array:
    """Return for each PSU the sum of `values` (a vector or a matrix) over its stratum, with optional `weights`."""
    columns = values.reshape(len(values), -1)
    strata = None if sample.stratum_count == 1 else sample.strata
    weights = sample.is_real.astype(values.dtype) if weights is None else weights * sample.is_real
    sums = compute_weighted_sums(columns, weights, strata, sample.stratum_count)
    psu_values = xp.broadcast_to(sums, columns.shape) if strata is None else xp.take(sums, strata, axis=0, mode="clip")
    return psu_values.reshape(values.shape)


def compute_fpc_factors(sample: Sample, lonely: Lonely) -> ByPsu:
    """Compute each PSU's finite population correction `1 - f`, applying the `lonely` rule to strata with one PSU."""
    if lonely == "adjust":
        return 1 - sample.fraction
    is_lonely = (sample.stratum_sizes == 1) & (sample.fraction < 1)
    factors = xp.where(is_lonely, 0, 1 - sample.fraction)
    return factors / (1 - is_lonely.sum(dtype=factors.dtype) / sample.stratum_count) if lonely == "average" else factors


def compute_square_weights(sample: Sample, lonely: Lonely) -> ByPsu:
    """Compute `(1 - f) n / (n - 1)`, the weight of each PSU's squared deviation."""
    sizes = sample.stratum_sizes
    return compute_fpc_factors(sample, lonely) * sizes / xp.maximum(sizes - 1, 1)


def compute_centring_weights(sample: Sample) -> ByPsu:
    """Compute `1 / n` for each PSU, or 0 for the only PSU of a stratum, which is not centred."""
    sizes = sample.stratum_sizes
    return (sizes > 1) / sizes


def centre_within_strata(sample: Sample, totals: Float[Array, "psus columns"]) -> Float[Array, "psus columns"]:
    """Subtract the stratum means from `totals`."""
    return totals - sum_within_strata(sample, totals, compute_centring_weights(sample))


def compute_signed_terms(sample: Sample, totals: Float[Array, "psus columns"], lonely: Lonely) -> Array:
    """Compute the matrix U for which `U'U` is the covariance of the column sums of `totals`."""
    deviations = centre_within_strata(sample, totals)
    if lonely == "adjust":
        deviations = deviations - (sample.stratum_sizes == 1)[:, None] * (totals.sum(0) / sample.psu_count)
    return xp.sqrt(compute_square_weights(sample, lonely))[:, None] * deviations


def design_variance(values: Float[Array, " rows"], sample: Sample, lonely: Lonely = "remove") -> Float[Array, ""]:
    """Estimate the design variance of `sum(sample.weights * values)`.

    Args:
        values: One value for each row of the sample.
        sample: The sample and its design.
        lonely: The contribution of a stratum with one PSU: zero ("remove"), the mean of the other strata ("average"),
            or its squared deviation from the mean of all PSUs ("adjust").

    Returns:
        The variance, summed over the stages.
    """
    totals = ((stage, stage.compute_linearized_totals(values[:, None], sample.weights)) for stage in sample.stages)
    return sum((compute_signed_terms(*pair, lonely) ** 2).sum() for pair in totals)
