"""Reduce a vote without a full model to one among the subsets of a few terms.

Let T be those terms, and S a subset. For a voter with the mean vector m, the squared bias of S is

    |m - H_S m|^2 = |m - H_T m|^2 + |H_T m - H_S H_T m|^2

where H is a hat matrix. The first term is the same for every candidate, so the projected voter `H_T m` casts the same
ballot as m, whichever terms it holds.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from jaxsel._inputs.problem import Problem
from jaxsel.regression.linear.factor import has_full_rank
from jaxsel.regression.posterior import Draws

_MIN_TERM_LIMIT = 12
_MAX_FREQUENT_TERM_COUNT = 16
_FREQUENT_SHARE = 0.05
_MINORITY_TERM_COUNT = 4
_MAX_REJECTED_TERMS = 256


class Screening(NamedTuple):
    """How the candidate terms of a vote relate to its voters.

    Attributes:
        term_count: The number of terms of the formula.
        drawn_term_count: The number of terms that any voter holds.
        max_omitted_share: The greatest share of voters who hold one term that is not a candidate.
        inclusion: The posterior inclusion probability of each candidate term.
        has_converged: False if the chains of the average disagree.
    """

    term_count: int
    drawn_term_count: int
    max_omitted_share: float
    inclusion: np.ndarray
    has_converged: bool


def compute_term_shares(problem: Problem, draws: Draws) -> np.ndarray:
    """Return the share of `draws` in which each term has nonzero coefficients."""
    counts: np.ndarray = (draws.coef != 0).sum(0)
    return counts[int(problem.formula.intercept) + problem.space.starts] / len(draws.sigma)


def _compute_term_limit(shares: np.ndarray) -> int:
    """Limit the free terms. Each doubles the count, because models that differ in rare terms cannot be pruned."""
    frequent_count, majority_count = (int(np.count_nonzero(shares > share)) for share in (_FREQUENT_SHARE, 0.5))
    return max(_MIN_TERM_LIMIT, min(frequent_count, _MAX_FREQUENT_TERM_COUNT), majority_count + _MINORITY_TERM_COUNT)


def select_candidate_terms(problem: Problem, shares: np.ndarray, max_term_count: int | None) -> np.ndarray:
    """Return the mask of the forced terms and of the terms with the greatest positive `shares`.

    A term is added with its prerequisites, unless the model of all the candidate terms would then be aliased or
    saturated. `max_term_count` limits the free terms, and defaults to a limit that depends on `shares`.
    """
    space = problem.space
    shares = shares * space.free
    if max_term_count is None:
        max_term_count = _compute_term_limit(shares)
    selected = space.forced_in
    order = np.argsort(-shares, kind="stable")[: np.count_nonzero(shares)]
    for term in order[: max_term_count + _MAX_REJECTED_TERMS]:
        extended = space.add_prerequisites(selected | (np.arange(len(shares)) == term))
        if selected[term] or np.count_nonzero(extended & space.free) > max_term_count:
            continue
        factor = problem.take_terms(np.flatnonzero(extended)).factor
        selected = extended if factor.residual_df > 0 and has_full_rank(factor) else selected
    return selected


def project_draws(problem: Problem, restricted: Problem, draws: Draws) -> Draws:
    """Project the mean vector of each of the `draws` of `problem` on the columns of `restricted`, a subset of them."""
    assert restricted.parent_terms is not None
    x, _, weights, _ = problem.cases
    first = int(problem.formula.intercept)
    all_coef = csr_array(draws.coef)
    candidate_columns = problem.space.columns_of(restricted.parent_terms)
    candidate_coefficients = np.append(np.arange(first), first + candidate_columns)
    other_columns = np.setdiff1d(all_coef.indices, candidate_coefficients) - first
    factor, other_centres = restricted.factor, problem.moments.centre[other_columns]
    root_weights = np.ones((len(x), 1)) if weights is None else np.sqrt(weights)[:, None]
    standardised = (x[:, candidate_columns] - factor.centre[:-1]) / factor.scale[:-1] * root_weights
    loadings = np.linalg.pinv(standardised) @ ((x[:, other_columns] - other_centres) * root_weights)
    loadings /= factor.scale[:-1, None]
    loadings = np.vstack([other_centres - factor.centre[:-1] @ loadings, loadings])[1 - first :]
    coef = all_coef[:, candidate_coefficients].toarray()
    coef += all_coef[:, first + other_columns] @ loadings.T
    return Draws(pd.DataFrame(coef, columns=restricted.coefficient_names), draws.sigma)
