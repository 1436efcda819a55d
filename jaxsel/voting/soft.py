"""Differentiable tallies. Each converges to its exact count as `temperature`, in units of risk, tends to 0."""

import jax
import jax.numpy as jnp
from jaxtyping import Float

from jaxsel._runtime.arrays import Array
from jaxsel.voting.counts import Risks


@jax.jit
def soft_first_shares(risks: Risks, temperature: Array | float) -> Float[Array, " candidates"]:
    """Compute plurality shares, with each ballot distributed by a softmax.

    Args:
        risks: A row for each voter and a column for each candidate.
        temperature: The smoothing scale, in units of risk.

    Returns:
        Each candidate's share of the vote.
    """
    return jax.nn.softmax(-risks / temperature, axis=1).mean(0)


@jax.jit
def soft_pairwise(risks: Risks, temperature: Array | float) -> Float[Array, "candidates candidates"]:
    """Compute head-to-head shares, with each preference smoothed by a sigmoid. A tie counts half for each side.

    Args:
        risks: A row for each voter and a column for each candidate.
        temperature: The smoothing scale, in units of risk.

    Returns:
        The share of voters who prefer each row's candidate to each column's.
    """

    @jax.checkpoint
    def compare_with_all(candidate_risks: Float[Array, " voters"]) -> Array:
        return jax.nn.sigmoid((risks - candidate_risks[:, None]) / temperature).mean(0)

    return jnp.where(jnp.eye(risks.shape[1], dtype=bool), 0, jax.lax.map(compare_with_all, risks.T))


def soft_mean_ranks(risks: Risks, temperature: Array | float) -> Float[Array, " candidates"]:
    """Compute one plus the expected number of candidates ahead of each candidate.

    Args:
        risks: A row for each voter and a column for each candidate.
        temperature: The smoothing scale, in units of risk.

    Returns:
        Each candidate's mean rank.
    """
    return 1 + soft_pairwise(risks, temperature).sum(0)
