"""The values of each term's coefficients at which the model of a splicing search would lose that term.

With the residual fixed, a column i is swapped for a column z if its effect b is between the roots of
`d b^2 - 2 a g b - g^2`, in the notation of moves.py with `a = z'u_i` and `g = z'r`. Those roots do not depend on any
coefficient of the model.
"""

import numpy as np
from jaxtyping import Float

from jaxsel._runtime.arrays import use_numpy
from jaxsel.regression.selection.fitter import Fitter
from jaxsel.regression.space import ModelSpace
from jaxsel.regression.splicing.search import SplicingSearch


@use_numpy()
def compute_swap_limits(
    search: SplicingSearch, fitter: Fitter, space: ModelSpace, terms: np.ndarray
) -> Float[np.ndarray, "2 terms"]:
    """Compute the lower and upper multiples of each term's estimate between which a swap would replace it.

    Args:
        search: The search.
        fitter: The regression that it searched.
        space: Its models.
        terms: The indices of the model's terms.

    Returns:
        The limits, of which the first is at most 0. Those of a term with several columns are multiples of the length
        of its effects, and treat the best alternative as uncorrelated with it.
    """
    screener = search.create_screener(fitter, space)
    screener.include_terms(terms)
    fit = screener.working_set.fit_model(terms)
    screener.screen_by_moves(fit)
    working_set = screener.working_set
    moves = working_set.compute_moves(fit)
    widths, local_space = working_set.space.widths, working_set.space
    is_included = np.isin(working_set.terms, terms)
    is_alternative = ~is_included & ~(local_space.needs @ ~is_included)
    gains, losses = working_set.compute_term_gains(moves), working_set.compute_term_losses(fit, moves)
    included = np.flatnonzero(is_included)
    is_single = is_alternative & (widths == 1) & (gains > 0)
    # A single column competes with a factor through the criterion, and with another single column through the roots.
    is_block_alternative = is_alternative & (widths <= widths[included, None]) & (widths[included, None] > 1)
    symmetric = np.sqrt(np.where(is_block_alternative, gains, 0).max(1, initial=0) / losses)
    limits = np.array([-symmetric, symmetric])
    columns = local_space.starts[is_single]
    scores, remainders, loadings = moves.scores[columns], moves.remainders[columns], moves.loadings[:, columns]
    offsets = np.abs(scores) * np.sqrt(loadings**2 + remainders)
    centres = loadings * scores * np.sign(moves.effects)[:, None]
    lower = ((centres - offsets) / remainders).min(1, initial=0) / np.abs(moves.effects)
    upper = ((centres + offsets) / remainders).max(1, initial=0) / np.abs(moves.effects)
    fitted_terms = space.column_terms[fit.columns]
    is_swapped = space.widths[fitted_terms] == 1
    limits[:, np.searchsorted(terms, fitted_terms[is_swapped])] = lower[is_swapped], upper[is_swapped]
    return np.nan_to_num(limits)
