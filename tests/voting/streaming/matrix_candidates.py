"""A candidate set that is backed by a stored matrix of risks."""

import numpy as np
from jax.tree_util import Partial

from jaxsel.voting.streaming.candidate_set import BranchGroup, CandidateSet

BRANCH_COUNT, LEAF_COUNT, VOTER_COUNT = 20, 8, 40


def select_risks(candidate_indices, voter_features):
    return voter_features[:, candidate_indices]


def select_tiles(first, branch_indices, voter_features):
    by_branch = voter_features.reshape(*voter_features.shape[:2], BRANCH_COUNT, LEAF_COUNT)
    return by_branch[np.arange(len(voter_features)), :, first + branch_indices].swapaxes(1, 2)


def compute_branch_minima(branches, voter_features):
    return voter_features.reshape(-1, BRANCH_COUNT, LEAF_COUNT).min(2).T[branches]


class MatrixCandidateSet(CandidateSet):
    """A candidate set whose voter features are the risks."""

    def __init__(self, risks, is_candidate, tolerance):
        self.voter_features, self.is_candidate, self.tolerance, self.group_size = risks, is_candidate, tolerance, 4

    def build_risk_function(self, candidate_indices):
        return Partial(
            select_risks, np.flatnonzero(self.is_candidate) if candidate_indices is None else candidate_indices
        )

    def get_group(self, index):
        branches = 4 * index + np.arange(4)
        costs = np.where(self.is_candidate[branches], 0, np.inf)
        return BranchGroup(Partial(select_tiles, branches[0]), costs, Partial(compute_branch_minima, branches))

    def compute_group_lower_bounds(self, index):
        return self.get_group(index).compute_lower_bounds(self.voter_features).min(0)

    def compute_mean_risks(self, candidate_indices):
        return self.voter_features[:, candidate_indices].mean(0)

    def select_min_mean_risk(self, count):
        return np.argsort(np.where(self.is_candidate.ravel(), self.voter_features.mean(0), np.inf), kind="stable")[
            :count
        ]
