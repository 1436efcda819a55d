import itertools

import jax
import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis.strategies import sampled_from
from numpy.testing import assert_allclose, assert_array_equal

from jaxsel import voting
from jaxsel._runtime.arrays import use_numpy
from jaxsel._runtime.devices import ByDevice
from jaxsel.voting import transferable_vote
from tests import references
from tests.references import seeds


def make_risks(seed, levels):
    """Sample risks from `levels` distinct values. A small `levels` gives many ties."""
    return np.random.default_rng(seed).integers(0, levels, (12, 5)).astype(np.float32)


def find_winners(rule, risks):
    return np.flatnonzero(voting.RULES[rule](risks)).tolist()


@given(seeds, sampled_from([2, 4, 1000]))
def test_default_rules_match_reference_count(seed, levels):
    risks = make_risks(seed, levels)
    for rule, winners in references.find_winners(risks).items():
        assert find_winners(rule, risks) == winners, rule
    assert_allclose(voting.mean_ranks(risks), references.compute_standings(risks).mean_rank, rtol=1e-6)
    assert_array_equal(voting.pairwise_support(risks), references.count_pairwise_support(risks))


@given(seeds, sampled_from([3, 1000]))
def test_margin_rules_match_their_definitions(seed, levels):
    risks = make_risks(seed, levels)
    margin, all_candidates = (
        references.count_pairwise_support(risks) - references.count_pairwise_support(risks).T,
        range(5),
    )
    assert find_winners("minimax", risks) == np.flatnonzero(margin.max(0) == margin.max(0).min()).tolist()

    def compute_strength(a, b):
        between = [c for c in all_candidates if c not in (a, b)]
        paths = [(a, *middle, b) for length in range(4) for middle in itertools.permutations(between, length)]
        return max(0, *(min(margin[step] for step in itertools.pairwise(path)) for path in paths))

    expected = [
        a
        for a in all_candidates
        if all(compute_strength(a, b) >= compute_strength(b, a) for b in all_candidates if b != a)
    ]
    assert find_winners("schulze", risks) == expected


@given(seeds, sampled_from([(12, 5), (4, 30), (7, 30)]), sampled_from([2, 3, 1000]))
def test_ranked_pairs_matches_locking_every_pair(seed, shape, levels):
    risks = np.random.default_rng(seed).integers(0, levels, shape).astype(np.float32)
    margin, locked = (
        references.count_pairwise_support(risks) - references.count_pairwise_support(risks).T,
        np.zeros((shape[1],) * 2),
    )
    for a, b in sorted(map(tuple, np.argwhere(margin > 0)), key=lambda pair: -margin[pair]):
        locked[a, b] = not np.linalg.matrix_power(locked + np.eye(len(locked)), len(locked))[b, a]
    assert find_winners("ranked_pairs", risks) == np.flatnonzero(~locked.any(0)).tolist()


@given(seeds, sampled_from([3, 1000]))
def test_runoff_rounds_match_reference_count(seed, levels):
    risks = make_risks(seed, levels)
    rounds = references.run_stv(risks)[0]
    history = np.asarray(voting.runoff(risks).history)[4 - len(rounds) : 4]
    assert_allclose(
        history, np.reshape([[float(votes.get(c, 0)) for c in range(5)] for votes in rounds], (-1, 5)), atol=1e-5
    )


@pytest.mark.parametrize("rule", voting.RULES)
@given(seed=seeds)
def test_axioms(rule, seed):
    rng, risks = np.random.default_rng(seed), make_risks(seed, 1000)
    winners = find_winners(rule, risks)
    assert find_winners(rule, risks[rng.permutation(12)]) == winners, "anonymity"
    unanimous = risks.copy()
    unanimous[:, 3] = -1
    assert find_winners(rule, unanimous) == [3], "unanimity"
    dominated = risks.copy()
    dominated[:, 0] = risks[:, 1] + 0.5
    assert 0 not in find_winners(rule, dominated), "Pareto"
    if rule not in ("plurality", "borda", "stv") and find_winners("condorcet", risks):
        assert winners == find_winners("condorcet", risks), "Condorcet consistency"
    if rule not in ("stv", "ranked_pairs"):
        order = rng.permutation(5)
        assert sorted(order[find_winners(rule, risks[:, order])]) == winners, "neutrality"
    if rule != "stv" and winners:
        risks[0, winners[0]] = -1
        assert winners[0] in find_winners(rule, risks), "monotonicity"


@pytest.mark.parametrize("rule", voting.RULES)
def test_vmap_matches_separate_elections(rule):
    batch = np.stack([make_risks(seed, 4) for seed in range(6)])
    batch[5, 0, 0] = np.nan
    batched = jax.jit(jax.vmap(voting.RULES[rule]))(batch)
    assert_array_equal(batched, [voting.RULES[rule](risks) for risks in batch])
    assert not batched[5].any()


def test_condorcet_winner_can_lose_borda():
    risks = np.array([[0, 1, 2]] * 3 + [[2, 0, 1]] * 2)
    assert (find_winners("condorcet", risks), find_winners("borda", risks)) == ([0], [1])


def test_sorted_places_match_reference_for_many_candidates():
    risks = np.random.default_rng(0).standard_normal((3, 1001)).round(1)
    risks[0, :2] = np.inf, -np.inf
    assert_allclose(voting.mean_ranks(risks), scipy.stats.rankdata(risks, axis=1).mean(0), rtol=1e-6)
    assert_array_equal(voting.pairwise_support(risks), (risks[:, :, None] < risks[:, None]).sum(0))


@pytest.mark.parametrize("voters", [130, 17_000])
def test_runoff_with_many_voters(voters):
    risks = np.random.default_rng(0).integers(0, 30, (voters, 6)).astype(np.float32)
    count = voting.runoff(risks)
    for round_, votes in enumerate(count.history):
        active_risks = np.where(count.exit_round >= round_, risks, np.inf)
        is_best = active_risks == active_risks.min(1, keepdims=True)
        assert_allclose(votes, (is_best / is_best.sum(1, keepdims=True)).sum(0), rtol=1e-4)


@pytest.mark.parametrize("is_numpy", [True, False])
@given(seed=seeds, levels=sampled_from([30, 10**6]))
def test_queued_elimination_matches_sequential(is_numpy, seed, levels):
    rng = np.random.default_rng(seed)
    risks = (rng.integers(0, levels, (90, 60)) + rng.integers(0, levels // 10, 60)).astype(np.float32)
    with use_numpy():
        sequential = voting.runoff(risks)
    with use_numpy(is_numpy):
        queued = voting.runoff(risks, keep_history=False)
    assert_array_equal(queued.exit_round, sequential.exit_round)
    assert queued.standing.argmax() == references.run_stv(risks)[1]


def test_transfer_spanning_several_batches(monkeypatch):
    monkeypatch.setattr(transferable_vote, "_RECOUNT_BYTES", ByDevice(24, 24))
    risks = np.random.default_rng(0).random((300, 6))
    with use_numpy():
        assert voting.runoff(risks, keep_history=False).standing.argmax() == references.run_stv(risks)[1]
