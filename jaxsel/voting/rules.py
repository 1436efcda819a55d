"""The voting rules. Each returns all tied winners, and has a test for whether its result is a close call.

A rule reads a `Tally`. It works on traced arrays under the caller's `jit`, and on NumPy arrays in the entry points.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool

from jaxsel._core.errors import validate_choice
from jaxsel._runtime.arrays import Array
from jaxsel.voting.counts import Places, Risks, find_most_votes, is_not_significant
from jaxsel.voting.majority_graph import compute_path_strengths, find_ranked_pairs_winners
from jaxsel.voting.tally import Tally

TallyAttribute = Literal["first_votes", "places", "record", "runoff", "support", "risks"]
_RivalFinder = Callable[[Tally, np.ndarray], np.ndarray | None]


@dataclass(frozen=True)
class Rule:
    """A voting rule. Pass a custom rule in the `rules` of `elect` or `vote`, or call it on a matrix of risks.

    Attributes:
        reads: The attribute of the `Tally` that determines the winners: "first_votes", "places", "support", "record",
            "runoff" or "risks". The result's table shows the statistics of that attribute.
        decide: Maps a `Tally` to a mask of all tied winners. Its name is the rule's name.
        rivals: Maps a `Tally` and that mask to a mask of the candidates that could change the result with another
            sample of voters, or to None if there are none. If omitted, the result does not report a close call.
    """

    reads: TallyAttribute
    decide: Callable[[Tally], Array]
    rivals: Callable[[Tally, np.ndarray], np.ndarray | None] | None = None

    def __post_init__(self) -> None:
        validate_choice("tally attribute", self.reads, get_args(TallyAttribute))

    @property
    def name(self) -> str:
        """The rule's name in results: the name of `decide`, without leading underscores."""
        return getattr(self.decide, "__name__", "rule").strip("_<>")

    @partial(jax.jit, static_argnums=0)
    def __call__(self, risks: Risks) -> Bool[Array, " candidates"]:
        """Find the winners. It works under `jit` and `vmap`.

        Args:
            risks: A row for each voter and a column for each candidate. Lower is better.

        Returns:
            A mask of all tied winners. It is all false if any risk is NaN.
        """
        return self.decide(Tally(risks)) & ~jnp.isnan(risks).any()


def _exclude_winner(rivals: np.ndarray, winners: np.ndarray) -> np.ndarray | None:
    """Remove the first winner from `rivals`, so that other tied winners remain. Return None if no rival is left."""
    other_candidates = rivals & (np.arange(len(winners)) != winners.argmax())
    return other_candidates if other_candidates.any() else None


def _find_plurality_winners(tally: Tally) -> Array:
    return find_most_votes(tally.first_votes)


def _find_plurality_rivals(tally: Tally, winners: np.ndarray) -> np.ndarray | None:
    return _exclude_winner(is_not_significant(tally.first_votes.max(), tally.first_votes, tally.clear_lead), winners)


def _compute_borda_scores(tally: Tally) -> Array:
    return tally.places.behind.sum(0) - tally.places.ahead.sum(0)


def _find_borda_winners(tally: Tally) -> Array:
    scores = _compute_borda_scores(tally)
    return scores == scores.max()


def _find_borda_rivals(tally: Tally, winners: np.ndarray) -> np.ndarray | None:
    """Find the candidates whose ranks are not significantly worse than the winner's, by a paired test."""

    def compute_ranks(candidate: int) -> np.ndarray:
        return Places(*(side[:, candidate] for side in tally.places)).ranks(tally.field_size)

    winner = int(winners.argmax())
    winner_ranks = compute_ranks(winner)
    scores = _compute_borda_scores(tally)
    leads = (scores[winner] - scores) / 2
    # A rank difference on one ballot is at most `field_size`, which excludes most candidates without a test.
    rivals = leads < tally.clear_lead * tally.field_size * tally.voters**0.5
    for rival in np.flatnonzero(rivals).tolist():
        rivals[rival] = leads[rival] < tally.clear_lead * np.linalg.norm(compute_ranks(rival) - winner_ranks)
    return _exclude_winner(rivals, winners)


def _find_condorcet_winners(tally: Tally) -> Array:
    return tally.record.wins == tally.field_size - 1


def _find_condorcet_rivals(tally: Tally, winners: np.ndarray) -> np.ndarray | None:
    record = tally.record
    if not winners.any():
        can_win = record.wins + record.close_ties + record.close_losses == tally.field_size - 1
        return can_win if can_win.any() else None
    winner = winners.argmax()
    if not record.close_wins[winner]:
        return None
    return is_not_significant(tally.support[winner], tally.support[:, winner], tally.clear_lead)


def _find_copeland_winners(tally: Tally) -> Array:
    score = tally.record.wins - tally.record.losses
    return score == score.max()


def _find_copeland_rivals(tally: Tally, winners: np.ndarray) -> np.ndarray | None:
    """Find the candidates that would overtake the winner if every non-significant comparison favoured them."""
    record = tally.record
    score = record.wins - record.losses
    min_winner_score = (score - 2 * record.close_wins - record.close_ties)[winners.argmax()]
    return _exclude_winner(score + 2 * record.close_losses + record.close_ties > min_winner_score, winners)


def _find_stv_winners(tally: Tally) -> Array:
    return tally.stv_winner


def _find_stv_rivals(tally: Tally, winners: np.ndarray) -> np.ndarray | None:
    """Find the candidates eliminated by a non-significant margin, either to the winner or while able to beat it."""
    exit_rounds = tally.runoff.exit_round
    winner = int(winners.argmax())
    is_close = partial(is_not_significant, z_threshold=tally.clear_lead)
    # `StvTally` omits candidates without a first-place vote, which are eliminated before all others.
    rivals = (tally.first_votes == 0) & is_close(tally.first_votes[winner], 0)
    for loser in np.flatnonzero((exit_rounds >= 0) & ~winners).tolist():
        votes = tally.runoff.history[exit_rounds[loser]]
        survivors = exit_rounds > exit_rounds[loser]
        is_close_survivor = survivors & is_close(votes, votes[loser])
        support, against = tally.duel(winner, loser)
        could_beat_winner = support < against or is_close(support, against) or survivors.sum() <= 2
        rivals[loser] = is_close_survivor[winner] or (is_close_survivor.any() and could_beat_winner)
    return _exclude_winner(rivals, winners)


def _compute_max_defeat_margins(tally: Tally) -> Array:
    return (tally.support.T - tally.support).max(1)


def _find_minimax_winners(tally: Tally) -> Array:
    max_defeats = _compute_max_defeat_margins(tally)
    return max_defeats == max_defeats.min()


def _find_margin_rivals(tally: Tally, winners: np.ndarray) -> np.ndarray | None:
    """Find the candidates whose maximum defeat margin is not significantly larger than the winner's."""
    if _find_condorcet_winners(tally).any() and not tally.record.close_wins[winners.argmax()]:
        return None
    max_defeats = _compute_max_defeat_margins(tally)
    return _exclude_winner(
        max_defeats - max_defeats[winners.argmax()] < 2 * tally.clear_lead * tally.voters**0.5, winners
    )


def _find_schulze_winners(tally: Tally) -> Array:
    strength = tally.count_on_margins(compute_path_strengths)
    return (strength >= strength.T).all(1)


def _find_ranked_pairs_winners(tally: Tally) -> Array:
    return tally.count_on_margins(find_ranked_pairs_winners)


def _create_rule(name: str, reads: TallyAttribute, decide: Callable[[Tally], Array], rivals: _RivalFinder) -> Rule:
    """Create a built-in rule. `Rule.name` is read from `decide.__name__`."""
    decide.__name__ = name
    return Rule(reads, decide, rivals)


plurality = _create_rule("plurality", "first_votes", _find_plurality_winners, _find_plurality_rivals)
"""The most first-place votes. A ballot tied for first place is split equally."""
condorcet = _create_rule("condorcet", "record", _find_condorcet_winners, _find_condorcet_rivals)
"""Beats every other candidate head to head. Often no candidate does."""
copeland = _create_rule("copeland", "record", _find_copeland_winners, _find_copeland_rivals)
"""The most head-to-head wins minus losses."""
borda = _create_rule("borda", "places", _find_borda_winners, _find_borda_rivals)
"""The lowest mean rank. Tied candidates share the mean of their ranks."""
stv = _create_rule("stv", "runoff", _find_stv_winners, _find_stv_rivals)
"""The last remaining candidate in Hare's count. `runoff` breaks ties, so there is one winner."""
minimax = _create_rule("minimax", "support", _find_minimax_winners, _find_margin_rivals)
"""The smallest maximum margin of defeat."""
schulze = _create_rule("schulze", "support", _find_schulze_winners, _find_margin_rivals)
"""The strongest path of wins to each other candidate is at least as strong as the strongest path back."""
ranked_pairs = _create_rule("ranked_pairs", "support", _find_ranked_pairs_winners, _find_margin_rivals)
"""Undefeated after the wins are locked by decreasing margin. Equal margins are locked in index order."""

RULES = {rule.name: rule for rule in list(globals().values()) if isinstance(rule, Rule)}

DEFAULT_RULES = (plurality, condorcet, copeland, borda, stv)
"""The paper's rules. A `TopCandidateTally` always lists their winners. Any other rule needs all candidates listed."""
