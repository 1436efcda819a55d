"""Bootstrap and balanced replicate weights, made from a design.

At each stage a replicate multiplies a sampling unit's weight by `1 + amplitude * sqrt(1 - f) * e`. The contrasts e have
mean 0 and variance 1, and sum to 0 within a stratum:

- In the bootstrap, `e = m n / (n - 1) - 1`, where m counts the unit among n - 1 draws with replacement (Rao, Wu and
  Yue, 1992).
- In balanced repeated replication, e is 1 and -1 for a pair of units, from one column of a Hadamard matrix (Wolter,
  2007). The units of a larger stratum are paired at random, and an odd count leaves one group of three,
  whose two Helmert contrasts each get a column.

The amplitude is 1 minus Fay's coefficient. It is reduced further if a weight could otherwise be negative.
"""

from collections.abc import Callable
from itertools import count
from math import isqrt
from typing import NamedTuple

import numpy as np

from jaxsel._runtime.arrays import use_numpy
from jaxsel.survey.designs.sample import Lonely, Sample, compute_fpc_factors

DEFAULT_REPLICATE_COUNT = 500

_ZERO_TOLERANCE = 1e-12
_TRIPLE_CONTRASTS = np.array([[1, -1, 0], [1, 1, -2]]) * np.sqrt([[3 / 4], [1 / 4]])


class ReplicateFactors(NamedTuple):
    """The factors by which replicates multiply the design weights.

    Attributes:
        values: Replicates by rows.
        scale: The multiplier of each squared error.
        amplitude: The factors' distance from 1, relative to that in the plain method.
        df: The number of independent contrasts among the replicates.
    """

    values: np.ndarray
    scale: float
    amplitude: float
    df: int


def _build_jacobsthal_matrix(prime: int) -> np.ndarray | None:
    """Build the matrix of quadratic characters of `column - row`, or return None if `prime` is not an odd prime."""
    if prime < 3 or any(prime % divisor == 0 for divisor in range(2, isqrt(prime) + 1)):
        return None
    residues = np.arange(prime)
    characters = np.where(np.isin(residues, residues**2 % prime), 1, -1) * (residues > 0)
    return characters[residues - residues[:, None]]


def _build_paley_matrix(order: int) -> np.ndarray | None:
    """Build a Hadamard matrix by one of Paley's constructions and doubling, or return None if none applies."""
    doubling = np.array([[1, 1], [1, -1]])
    if order % 4:
        return None
    if (core := _build_jacobsthal_matrix(order - 1)) is not None:
        return np.pad(core - np.eye(order - 1, dtype=int), (1, 0), constant_values=1)
    if order % 8 and (core := _build_jacobsthal_matrix(order // 2 - 1)) is not None:
        conference = np.pad(core, (1, 0), constant_values=1)
        conference[0, 0] = 0
        return np.kron(conference, doubling) + np.kron(np.eye(order // 2, dtype=int), [[1, -1], [-1, -1]])
    half = _build_paley_matrix(order // 2)
    return None if half is None else np.kron(doubling, half)


def build_balanced_signs(min_count: int) -> np.ndarray:
    """Build at least `min_count` rows of 1 and -1, with one column fewer. The columns are orthogonal and sum to 0."""
    matrix = next(matrix for order in count(min_count) if (matrix := _build_paley_matrix(order)) is not None)
    return matrix[:, 1:] * matrix[:, :1]


class _StageContrasts:
    """The contrasts of one stage's sampling units.

    Attributes:
        variances: Each unit's `1 - f`, after the rule for lonely strata.
        units: Each row's unit.
        contrast_count: The number of Hadamard columns that full balance needs.
    """

    def __init__(self, stage: Sample, lonely: Lonely, rng: np.random.Generator) -> None:
        with use_numpy():
            self.variances = np.asarray(compute_fpc_factors(stage, lonely))
            self.units = np.asarray(stage.psu_of_row)
            self._strata = np.asarray(stage.stratum_of_psu)
        self._rng = rng
        stratum_sizes = np.bincount(self._strata)
        self._sizes = stratum_sizes[self._strata]
        self._starts = (np.cumsum(stratum_sizes) - stratum_sizes)[self._strata]
        self._order = np.lexsort((rng.random(len(self._strata)), self._strata))
        rank = np.argsort(self._order) - self._starts
        self._is_lonely = (self._sizes == 1) & (self.variances > 0)
        is_random = (np.bincount(self._strata, self.variances) > 0)[self._strata]
        self._is_draw = is_random & (rank > 0)

        # Each unit has a coefficient on two columns. The second is 0 outside a group of three.
        in_triple = (self._sizes % 2 == 1) & (self._sizes > 1) & (rank >= self._sizes - 3)
        position = np.where(in_triple, rank - (self._sizes - 3), rank % 2)
        pair_coefficients = np.outer([1, 0], 1 - 2 * position)
        self._coefficients = np.where(in_triple, _TRIPLE_CONTRASTS[:, position], pair_coefficients) * is_random
        new_column_counts = (is_random * (position == 0) * (1 + in_triple))[self._order]
        self._columns = np.cumsum(new_column_counts)[np.argsort(self._order)] - 1 - in_triple
        self.contrast_count = int(new_column_counts.sum())

    def compute_max_decrease(self, is_balanced: bool) -> float:
        """Compute the largest fraction of its weight that a unit can lose, at amplitude 1."""
        deviations = np.sqrt(self.variances)
        decreases = deviations * (np.abs(self._coefficients).sum(0) if is_balanced else 1)
        return float(decreases.max() + deviations[self._is_lonely].sum() / len(deviations))

    def draw_bootstrap(self) -> np.ndarray:
        """Draw one replicate's contrasts."""
        draws = self._order[self._starts[self._is_draw] + self._rng.integers(self._sizes[self._is_draw])]
        contrasts = np.bincount(draws, minlength=len(self._sizes)) * self._sizes / np.maximum(self._sizes - 1, 1) - 1
        contrasts[self._is_lonely] = self._rng.choice([-1, 1], self._is_lonely.sum())
        return contrasts

    def get_balanced(self, signs: np.ndarray, first_column: int) -> np.ndarray:
        """Get the contrasts for one row of `build_balanced_signs`. Columns are reused if there are too few."""
        columns = first_column + self._columns + np.arange(2)[:, None]
        return (self._coefficients * signs.take(columns, mode="wrap")).sum(0)

    def compute_changes(self, contrasts: np.ndarray) -> np.ndarray:
        """Compute each row's relative change in weight, with the centring of the design's variance formula."""
        changes = np.sqrt(self.variances) * contrasts
        stratum_means = np.bincount(self._strata, changes)[self._strata] / self._sizes * (self._sizes > 1)
        return (changes - stratum_means - changes[self._is_lonely].sum() / len(changes))[self.units]


def build_replicate_factors(
    sample: Sample,
    is_balanced: bool,
    replicate_count: int | None,
    rng: np.random.Generator,
    fay: float = 0.0,
    lonely: Lonely = "remove",
    validate_count: Callable[[int], object] = int,
) -> ReplicateFactors:
    """Make replicates of a design.

    Args:
        sample: The design.
        is_balanced: True for balanced repeated replication, and false for the bootstrap.
        replicate_count: The number of replicates. A balanced set rounds it up to the order of a Hadamard matrix. None
            gives `DEFAULT_REPLICATE_COUNT`, or the smallest fully balanced set if that is smaller.
        rng: Draws the bootstrap's units, and the pairs.
        fay: Fay's coefficient.
        lonely: The rule for a stratum with one sampling unit.
        validate_count: Called with the final number of replicates, before they are allocated.

    Returns:
        The factors and their scale.
    """
    stages = [_StageContrasts(stage, lonely, rng) for stage in sample.stages]
    *first_columns, contrast_count = np.cumsum([0, *(stage.contrast_count for stage in stages)]).tolist()
    default_count = min(contrast_count + 1, DEFAULT_REPLICATE_COUNT) if is_balanced else DEFAULT_REPLICATE_COUNT
    replicate_count = replicate_count or default_count
    if is_balanced:
        signs = build_balanced_signs(replicate_count)
        replicate_count = len(signs)
    validate_count(replicate_count)
    amplitude = min(1 - fay, 1 / max(1, *(stage.compute_max_decrease(is_balanced) for stage in stages)))
    values = np.ones((replicate_count, len(sample.weights)))
    # The factors of the earlier stages multiply a stage's variance by their mean square.
    mean_squares = np.ones(len(sample.weights))
    for stage, first_column in zip(stages, first_columns, strict=True):
        multipliers = amplitude / np.sqrt(mean_squares)
        for index, factors in enumerate(values):
            contrasts = stage.get_balanced(signs[index], first_column) if is_balanced else stage.draw_bootstrap()
            # Centring leaves rounding error in a factor of 0, and with unequal probabilities can take it below 0.
            stage_factors = 1 + multipliers * stage.compute_changes(contrasts)
            factors *= np.where(stage_factors > _ZERO_TOLERANCE, stage_factors, 0)
        mean_squares = mean_squares + amplitude**2 * stage.variances[stage.units]
    divisor = replicate_count if is_balanced else replicate_count - 1
    df = min(contrast_count, replicate_count - 1) if is_balanced else replicate_count - 1
    return ReplicateFactors(values, 1 / (divisor * amplitude**2), amplitude, df)
