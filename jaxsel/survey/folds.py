"""Folds: groups of sampling units, without each of which the working model is selected again."""

from abc import abstractmethod
from typing import NamedTuple

import equinox as eqx
import jax
from jaxtyping import Float, Int

from jaxsel._core.errors import validate_integer
from jaxsel._runtime.arrays import Array, Parameter, dot, matmul, segment_sum, xp
from jaxsel._runtime.control_flow import vmap
from jaxsel._runtime.modules import Module
from jaxsel._runtime.segments import compute_segment_grams
from jaxsel.survey.designs.sample import Sample, broadcast_to_rows, sum_by_psu
from jaxsel.survey.frame import Frame, Table
from jaxsel.survey.greg import Moments
from jaxsel.survey.products import compute_sample_gram

MAX_FOLD_COUNT = 1000


class Rows(NamedTuple):
    """One sample's data.

    Attributes:
        frame: The population's totals.
        table: The sample's rows of the frame.
        sample: Their design.
        dispersion: Each row's working variance, or 1.
    """

    frame: Frame
    table: Table
    sample: Sample
    dispersion: Parameter = 1.0


class Folds(Module):
    """The base class of fold assignments. A subclass implements `__call__`.

    Args:
        count: The number of folds.
    """

    count: int = eqx.field(static=True, default=10)

    def __check_init__(self) -> None:
        validate_integer("The number of folds", self.count, 2, MAX_FOLD_COUNT)

    @abstractmethod
    def __call__(self, turn: Int[Array, " psus"], influence: Float[Array, " psus"]) -> Int[Array, " psus"]:
        """Assign each primary sampling unit to a fold.

        Args:
            turn: Its rank when the units are sorted by stratum, and randomly within a stratum.
            influence: A measure of its weight and its distance from the centre of the data; 0 for a certainty unit.

        Returns:
            Its fold, from 0 to `count - 1`.
        """


class DealtFolds(Folds):
    """Assign the units to folds round-robin, which balances each stratum. This is the default in a study.

    Args:
        count: The number of folds.
    """

    def __call__(self, turn: Int[Array, " psus"], influence: Float[Array, " psus"]) -> Int[Array, " psus"]:
        return turn % self.count


class IsolatingFolds(Folds):
    """Assign each of the most influential units its own fold, and the rest round-robin: the default in `estimate`.

    A few units can dominate both the model and the standard error, so isolating them reduces the effect of the seed.
    They get three quarters of the folds, or all folds if there are at least as many folds as units.

    Args:
        count: The number of folds.
    """

    def __call__(self, turn: Int[Array, " psus"], influence: Float[Array, " psus"]) -> Int[Array, " psus"]:
        rank = xp.argsort(xp.lexsort((turn, -influence)))
        isolated_count = 3 * self.count // 4
        round_robin_index = xp.argsort(xp.lexsort((turn, rank < isolated_count)))
        assigned_folds = xp.where(
            rank < isolated_count, rank, isolated_count + round_robin_index % (self.count - isolated_count)
        )
        return xp.where((influence > 0).sum() <= self.count, rank % self.count, assigned_folds)


class Split(Module):
    """A sample's folds.

    Attributes:
        of_row: Each row's fold; None if every row is a unit and the rows are assigned round-robin in order.
        count: The number of folds.
    """

    of_row: Int[Array, " rows"] | None
    count: int = eqx.field(static=True)


def split_sample(folds: Folds, sample: Sample, table: Table, turn: Array | None = None) -> Split:
    """Assign the folds. Without `turn`, the units must be sorted by stratum, and randomly within a stratum."""
    if type(folds) is DealtFolds and turn is None and sample.psu is None:
        return Split(None, folds.count)
    influence = (1 - sample.fraction) * sum_by_psu(sample, sample.weights * xp.sqrt(dot(table, table))) ** 2
    psu_folds = folds(xp.arange(len(influence)) if turn is None else turn, influence)
    return Split(broadcast_to_rows(sample, xp.asarray(psu_folds)), folds.count)


def get_row_folds(split: Split, row_count: int) -> Int[Array, " rows"]:
    """Get each row's fold."""
    return xp.arange(row_count) % split.count if split.of_row is None else split.of_row


def compute_fold_moments(frame: Frame, grams: Array, weights: Array, split: Split, with_full_sample: bool) -> Moments:
    """Compute the moments without each fold from the folds' Gram matrices, optionally after the full sample's."""
    row_counts = segment_sum((weights != 0).astype(grams.dtype), get_row_folds(split, len(weights)), split.count)
    # Summing the other folds gives exactly 0 for an absent level. Subtracting from the total would not.
    complement_masks = 1 - xp.eye(split.count + with_full_sample, split.count, -with_full_sample, grams.dtype)
    grams = matmul(complement_masks, grams.reshape(split.count, -1)).reshape(-1, *grams.shape[1:])
    return vmap(lambda gram, count: Moments.from_gram(frame, gram, count))(grams, matmul(complement_masks, row_counts))


def compute_training_moments(frame: Frame, table: Table, weights: Array, split: Split | None) -> Moments:
    """Compute a batch of moments: those of the full sample, and then those of the sample without each fold."""
    if split is None:
        full_moments = Moments.from_gram(frame, compute_sample_gram(frame, table, weights), (weights > 0).sum())
        return jax.tree.map(lambda leaf: xp.asarray(leaf)[None], full_moments)
    grams = compute_segment_grams(table, weights, split.of_row, split.count)
    return compute_fold_moments(frame, grams, weights, split, with_full_sample=True)


class Training(NamedTuple):
    """The training data of a working model: the full sample at position 0, and the sample without fold f at f + 1.

    Attributes:
        rows: The data. The last column of `rows.table` is the key variable.
        weights: The design weights divided by the working variances; 0 where the key variable is missing.
        split: The folds, if there are any.
        moments: A batch, with a member for each position.
    """

    rows: Rows
    weights: Float[Array, " rows"]
    split: Split | None
    moments: Moments

    @property
    def positions(self) -> Int[Array, " fits"]:
        """The indices of the batch: 0, and then one for each fold."""
        return xp.arange(len(self.moments.gram))

    def weights_of(self, position: Int[Array, ""]) -> Float[Array, " rows"]:
        """Compute the weights without one fold.

        Args:
            position: One of `positions`.

        Returns:
            The weights, with 0 in that fold.
        """
        if self.split is None:
            return self.weights
        return self.weights * (get_row_folds(self.split, len(self.weights)) != position - 1)
