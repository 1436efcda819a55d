"""Compare the histogram's bounds with ranks counted by comparing every pair."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.strategies import sampled_from
from numpy.testing import assert_allclose

from jaxsel._runtime.devices import ByDevice
from jaxsel._runtime.dispatch import track_execution
from jaxsel.voting.streaming import pass_runner
from jaxsel.voting.streaming.rank_histogram import RankHistogram
from tests.references import seeds
from tests.voting.streaming.matrix_candidates import BRANCH_COUNT, LEAF_COUNT, VOTER_COUNT, MatrixCandidateSet


@pytest.mark.usefixtures("x64")
@settings(max_examples=10)
@given(seed=seeds, digits=sampled_from([0, 8]), pool_size=sampled_from([1, 5, BRANCH_COUNT * LEAF_COUNT]))
def test_bounds_never_exceed_ranks(seed, digits, pool_size):
    risks = np.round(np.random.default_rng(seed).gamma(4, size=(VOTER_COUNT, BRANCH_COUNT * LEAF_COUNT)), digits)
    candidates = MatrixCandidateSet(risks, np.ones((BRANCH_COUNT, LEAF_COUNT), bool), 1e-13 * (digits == 0))
    with pytest.MonkeyPatch.context() as patch, track_execution("numpy"), candidates.use_engine():
        patch.setattr(pass_runner, "PARTITION_SIZE", ByDevice(128, 128))
        histogram = RankHistogram(pass_runner.PassRunner(candidates), candidates, risks[:, :pool_size])
        mean_bounds = histogram.bound_mean_ranks(candidates.is_candidate.ravel())
    bounds = histogram.bound_ranks(risks)
    ranks = 1 + (risks[:, None, :] < risks[:, :, None]).sum(2)
    assert (bounds <= ranks).all()
    assert_allclose(mean_bounds, bounds.mean(0))
    if digits and pool_size == risks.shape[1]:
        assert (ranks - bounds).mean() < 0.5
