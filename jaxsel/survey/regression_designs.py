"""The designs of a survey, in the form that design-based regression reads."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import jax
import numpy as np

from jaxsel._core.errors import validate_choice
from jaxsel._runtime.arrays import use_numpy
from jaxsel._runtime.segments import compute_gram
from jaxsel.regression.glm.sampling import ReplicateFactors, SamplingDesign
from jaxsel.survey.designs.replication import build_replicate_factors
from jaxsel.survey.designs.sample import Lonely, Sample, compute_psu_totals, compute_signed_terms, restrict_stage
from jaxsel.survey.statistics import Domains
from jaxsel.survey.variance.degrees_of_freedom import count_units_and_strata

_MAX_CORRECTED_CLUSTERS = 300
"""With more clusters than this, each has a negligible share of the information, and no leverage correction."""


def _drop_empty_strata(stage: Sample) -> Sample:
    """Remove the strata that have no row. They add no variance, and must not count in `lonely="average"`."""
    strata = stage.stratum_of_psu
    present = np.unique(strata[stage.psu])
    is_retained = np.isin(strata, present)
    return replace(
        stage,
        fraction=stage.fraction[is_retained],
        strata=np.searchsorted(present, strata[is_retained]),
        stratum_count=len(present),
        psu=(np.cumsum(is_retained) - 1)[stage.psu],
    )


class StageDesign(SamplingDesign):
    """Strata and stages of sampling.

    Args:
        sample: The whole sample.
        rows: The indices of the regression's rows in `sample`.
        lonely: The rule for a stratum with one sampling unit.
        is_plain: Whether to omit the correction for each cluster's leverage.
        linearize: A replacement for `compute_deviations`, whose leading rows are the sampling units of `sample`.
    """

    @use_numpy()
    def __init__(
        self,
        sample: Sample,
        rows: np.ndarray,
        lonely: Lonely,
        is_plain: bool,
        linearize: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> None:
        first, *later = (restrict_stage(stage, rows, stage.weights[rows]) for stage in sample.stages)
        self._sample = replace(first if linearize else _drop_empty_strata(first), later=tuple(later))
        self._lonely = lonely
        self._linearize = linearize
        self.is_plain = is_plain
        self.has_clusters = bool(np.bincount(first.psu_of_row).max() > 1)
        unit_counts, stratum_counts = count_units_and_strata(self._sample, Domains())
        self._unit_count, self._stratum_count = int(unit_counts[0]), int(stratum_counts[0])
        self.df = self._unit_count - self._stratum_count
        has_few_clusters = self.has_clusters and len(self._sample.fraction) <= _MAX_CORRECTED_CLUSTERS
        self._corrects_leverage = has_few_clusters and not is_plain

    def describe(self) -> str:
        units = f"{self._unit_count:,} {'clusters' if self.has_clusters else 'rows'}"
        strata = f" in {self._stratum_count:,} strata" * (self._stratum_count > 1)
        method = "leverage-corrected linearization" if self._corrects_leverage else "linearization"
        return (
            f"The weights are sampling weights, and the sampling units are {units}{strata}. Standard errors are from "
            f"{method}, and the design has {self.df:,} degrees of freedom."
        )

    @use_numpy()
    def compute_deviations(self, scores: np.ndarray) -> np.ndarray:
        if self._linearize:
            return self._linearize(scores)
        ones = np.ones(len(scores))
        totals = ((stage, compute_psu_totals(stage, scores, ones)) for stage in self._sample.stages)
        return np.concatenate([compute_signed_terms(*pair, self._lonely) for pair in totals])

    def iterate_information_losses(self, table: np.ndarray, weights: np.ndarray) -> Iterator[np.ndarray]:
        if not self._corrects_leverage:
            return
        clusters = self._sample.psu_of_row
        ends = np.cumsum(np.bincount(clusters, minlength=len(self._sample.fraction)))
        cluster_rows = np.split(np.argsort(clusters, kind="stable"), ends[:-1])
        for rows, fraction in zip(cluster_rows, self._sample.fraction, strict=True):
            yield compute_gram(table[rows], weights[rows] * (fraction < 1))

    @use_numpy()
    def draw_unit_keys(self, rng: np.random.Generator) -> np.ndarray:
        """A row's unit is that of its first stage with random sampling, or else the row itself."""
        keys = rng.random(len(self._sample.weights))
        for stage in reversed(self._sample.stages):
            strata = stage.stratum_of_psu
            order = np.lexsort((rng.random(len(strata)), strata))
            ranks = np.empty(len(strata))
            ranks[order] = np.arange(len(strata)) - np.searchsorted(strata[order], strata[order])
            unit_keys = (ranks + rng.random(stage.stratum_count)[strata]) / stage.stratum_sizes
            keys = np.where(stage.fraction[stage.psu] < 1, unit_keys[stage.psu], keys)
        return keys

    def draw_bootstrap_factors(self, rng: np.random.Generator) -> np.ndarray:
        # Two is the smallest set of replicates that has a scale.
        return build_replicate_factors(self._sample, is_balanced=False, replicate_count=2, rng=rng).values[0]


class ReplicateDesign(SamplingDesign):
    """Replicate weights. A reported model is refitted in each replicate.

    Args:
        replicates: The replicates, for the rows of the regression.
        is_plain: Whether the degrees of freedom are those of R's `svyglm`.
        df: The degrees of freedom.
    """

    replicates: ReplicateFactors

    def __init__(self, replicates: ReplicateFactors, is_plain: bool, df: int) -> None:
        self.replicates = replicates
        self.is_plain = is_plain
        self.has_clusters = True
        self.df = df

    def describe(self) -> str:
        return (
            f"The weights are sampling weights. Standard errors are from {len(self.replicates.scales):,} replicates, "
            f"and the design has {self.df:,} degrees of freedom."
        )

    def compute_deviations(self, scores: np.ndarray) -> np.ndarray:
        factors, scales = self.replicates
        return np.sqrt(scales)[:, None] * (factors @ scores - scores.sum(0))

    def iterate_information_losses(self, table: np.ndarray, weights: np.ndarray) -> Iterator[np.ndarray]:
        return (compute_gram(table, weights * (1 - factors)) for factors in self.replicates.factors)

    def draw_unit_keys(self, rng: np.random.Generator) -> np.ndarray:
        """Project the factors at random. A unit's rows get one value, and the units of a stratum have mean 0."""
        factors, scales = self.replicates
        direction = rng.standard_normal(len(scales)) * np.sqrt(scales)
        projections = direction @ factors - direction.sum()
        return (1 + np.tanh(projections.round(6) / 2)) / 2


def regression_design(sample: Sample, lonely: Lonely = "remove", variance: str = "auto") -> SamplingDesign:
    """Convert a sample for the functions of `jaxsel.regression` that take a `design`.

    Args:
        sample: The design, without padding. Its rows are those of the `Observations`, whose weights are its weights,
            or 0 outside a subpopulation.
        lonely: The rule for a stratum with one sampling unit.
        variance: "linearized", as in R's `svyglm`, or "auto", which corrects for the leverage of up to 300 clusters.

    Returns:
        The design.
    """
    is_plain = validate_choice("variance", variance, ("auto", "linearized")) == "linearized"
    return StageDesign(jax.device_get(sample), np.arange(len(sample.weights)), lonely, is_plain)
