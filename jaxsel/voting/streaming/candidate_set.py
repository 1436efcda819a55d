"""A set of candidates whose risks are computed on demand, and never stored all at once."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jax.tree_util import Partial

from jaxsel._runtime.arrays import Array, is_using_numpy, xp
from jaxsel._runtime.devices import ByDevice
from jaxsel._runtime.dispatch import Stage, dispatch
from jaxsel._runtime.kernels import kernel
from jaxsel._runtime.padding import pad_axis
from jaxsel._runtime.parallel import map_parallel
from jaxsel._runtime.sharding import copy_to_device, fetch_to_host, sharded_kernel

_CHUNK_ELEMENTS = ByDevice(2**19, 2**27)
_CHUNK_SIZE_RANGE = (256, 8192)


class BranchGroup(NamedTuple):
    """Consecutive branches of a `CandidateSet`.

    Attributes:
        compute_biases: Maps branch indices within the group, and the features of their voters (indices x voters x
            features), to the voter-dependent part of each risk (indices x leaves x voters).
        costs: The constant part of each risk, as branches x leaves. It is infinite for a leaf without a candidate.
        compute_lower_bounds: Maps voter features to a lower bound on the risks in each branch, as branches x voters.
    """

    compute_biases: Partial
    costs: np.ndarray
    compute_lower_bounds: Partial


@sharded_kernel((None, 0), 0)
def _evaluate_risks(risk_function: Partial, voter_features: Array) -> Array:
    return risk_function(voter_features)


@kernel()
def take_rows(array: Array, indices: Array) -> Array:
    """Gather rows without leaving the device. An index past the end selects the last row."""
    return xp.take(array, indices, axis=0, mode="clip")


class CandidateSet(ABC):
    """Candidates arranged as the leaves of branches of similar candidates. Consecutive branches form groups.

    A candidate index is a flat index into `is_candidate`.

    Attributes:
        is_candidate: A branches x leaves mask of the leaves that are candidates. Low-risk branches should come first.
        voter_features: A row for each voter, which determines that voter's risks. It may be on the device.
        group_size: The number of branches in a group.
        tolerance: The relative difference within which two risks tie. It is 0 if ballots cannot have ties.
    """

    is_candidate: np.ndarray
    voter_features: Array
    group_size: int
    tolerance: float

    @abstractmethod
    def build_risk_function(self, candidate_indices: np.ndarray | None) -> Partial:
        """Build a function from voter features to the voters x candidates risks of `candidate_indices`.

        None selects all candidates. On the JAX engine, the function may append columns of infinite risk.
        """

    @abstractmethod
    def get_group(self, index: int) -> BranchGroup:
        """Return the group at `index`, padded to `group_size` branches."""

    @abstractmethod
    def compute_group_lower_bounds(self, index: int) -> np.ndarray:
        """For each voter, bound all risks in a group from below. This is much cheaper than the bounds by branch."""

    @abstractmethod
    def compute_mean_risks(self, candidate_indices: np.ndarray) -> np.ndarray:
        """Average the risks of `candidate_indices` over the voters."""

    @abstractmethod
    def select_min_mean_risk(self, count: int) -> np.ndarray:
        """Return the indices of the `count` candidates of lowest mean risk, best first."""

    @cached_property
    def size(self) -> int:
        """The number of candidates."""
        return int(np.count_nonzero(self.is_candidate))

    def use_engine(self) -> AbstractContextManager[None]:
        """Select the engine of this election. All of its stages use the same one, so that arrays stay on its device."""
        return dispatch(Stage.ELECTION, self.size * len(self.voter_features))

    def split_voters(self, candidate_count: int, voter_indices: np.ndarray | None = None) -> list[tuple[int, Array]]:
        """Split `voter_indices`, by default all voters, into chunks sized for `candidate_count` candidates.

        Returns:
            Each chunk's voter count and features. On the JAX engine, the features are padded to a common length.
        """
        indices = np.arange(len(self.voter_features)) if voter_indices is None else voter_indices
        chunk_size = 2 ** int(np.log2(np.clip(_CHUNK_ELEMENTS.element_limit // candidate_count, *_CHUNK_SIZE_RANGE)))
        chunks = [indices[start : start + chunk_size] for start in range(0, len(indices), chunk_size)]
        return [
            (len(chunk), take_rows(self.voter_features, chunk if is_using_numpy() else pad_axis(chunk, chunk_size)))
            for chunk in chunks
        ]

    def compute_risks(self, candidate_indices: np.ndarray, voter_indices: np.ndarray | None = None) -> Array:
        """Compute voters x candidates risks on the current engine, with any padding columns of the risk function."""
        risk_function = copy_to_device(self.build_risk_function(candidate_indices))
        chunks = self.split_voters(len(candidate_indices), voter_indices)
        voter_count = sum(count for count, _ in chunks)
        if not is_using_numpy():
            return xp.concatenate([_evaluate_risks(risk_function, features) for _, features in chunks])[:voter_count]
        risks = np.empty((voter_count, len(candidate_indices)), self.voter_features.dtype)

        def write_chunk(index: int) -> None:
            count, features = chunks[index]
            risks[index * chunks[0][0] :][:count] = _evaluate_risks(risk_function, features)

        list(map_parallel(write_chunk, range(len(chunks)), None))
        return risks

    def fetch_risks(self, candidate_indices: np.ndarray) -> np.ndarray:
        """Compute the voters x candidates risks of `candidate_indices`, on the host and without padding."""
        with self.use_engine():
            return fetch_to_host(self.compute_risks(candidate_indices))[:, : len(candidate_indices)]
