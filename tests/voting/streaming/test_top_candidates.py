"""Compare the sorting and pruning counters with a reference count of the same risks."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.strategies import sampled_from
from numpy.testing import assert_allclose, assert_array_equal

from jaxsel import InputError, voting
from jaxsel._runtime.devices import ByDevice
from jaxsel._runtime.dispatch import track_execution
from jaxsel.voting.streaming import pass_runner, pruning_counter, stv, top_candidates
from tests import references
from tests.references import seeds
from tests.voting.streaming.matrix_candidates import BRANCH_COUNT, LEAF_COUNT, VOTER_COUNT, MatrixCandidateSet


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("engine", "max_sorted"), [("auto", 0), ("numpy", 0), ("numpy", 10**6)])
@settings(max_examples=10)
@given(seed=seeds, spread=sampled_from([0.0, 0.2, 3.0]), digits=sampled_from([0, 8]), pool_size=sampled_from([2, 40]))
def test_streamed_count_matches_reference_count(engine, max_sorted, seed, spread, digits, pool_size):
    rng = np.random.default_rng(seed)
    quality = np.sort(spread * rng.standard_normal(BRANCH_COUNT * LEAF_COUNT))
    risks = np.round(2 * (rng.standard_normal((VOTER_COUNT, len(quality))) + quality), digits)
    risks -= risks.min()
    is_candidate = rng.random((BRANCH_COUNT, LEAF_COUNT)) > 0.05
    candidate_indices = np.flatnonzero(is_candidate)
    with pytest.MonkeyPatch.context() as patch, track_execution(engine):
        patch.setattr(stv, "MAX_BALLOT_ELEMENTS", ByDevice(200, 200))
        patch.setattr(stv, "FINALIST_COUNT", 2)
        patch.setattr(top_candidates, "_MAX_SORTED_RISKS", ByDevice(max_sorted, max_sorted))
        patch.setattr(pass_runner, "PARTITION_SIZE", ByDevice(128, 128))
        patch.setattr(pruning_counter, "_POOL_SIZE", pool_size)
        patch.setattr(pruning_counter, "_MAX_UNRESOLVED_COUNT", 1)
        candidates = MatrixCandidateSet(risks, is_candidate, 1e-13 * (digits == 0))
        with candidates.use_engine():
            tally = top_candidates.TopCandidateTally(candidates, {"places", "record", "runoff"}, top=3)
        for rule, winners in references.find_winners(risks[:, candidate_indices]).items():
            rule_tally = tally.stv_tally if rule == "stv" else tally
            assert_array_equal(
                rule_tally.candidate_indices[voting.RULES[rule].decide(rule_tally)], candidate_indices[winners], rule
            )
            assert np.isin(candidate_indices[winners], tally.candidate_indices).all()
    expected = (
        references.compute_standings(risks[:, candidate_indices])
        .set_axis(candidate_indices)
        .loc[tally.candidate_indices]
    )
    assert_allclose(tally.first_votes / VOTER_COUNT, expected.first_share)
    assert_allclose(tally.places.ranks(len(candidate_indices)).mean(0), expected.mean_rank)
    assert_array_equal(tally.record.wins - tally.record.losses, expected.copeland)


def test_stv_with_too_many_tied_ballots_raises(monkeypatch):
    monkeypatch.setattr(stv, "MAX_SPLIT_COST", 10**5)
    candidates = MatrixCandidateSet(
        np.ones((VOTER_COUNT, BRANCH_COUNT * LEAF_COUNT)), np.ones((BRANCH_COUNT, LEAF_COUNT), bool), 1e-13
    )
    with pytest.raises(InputError, match=r"40 ballots are tied for first among 160 models"), candidates.use_engine():
        top_candidates.TopCandidateTally(candidates, {"runoff"}, top=3)
