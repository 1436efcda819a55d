"""The confidence set of models of a selection, a vote or an average."""

import numpy as np

from jaxsel._core.errors import InputError
from jaxsel._inputs.problem import Problem
from jaxsel._runtime.arrays import use_numpy
from jaxsel._runtime.precision import compute_context
from jaxsel.regression.averaging.model_priors import ModelPrior
from jaxsel.regression.averaging.posteriors import ModelPosterior
from jaxsel.regression.enumeration.layout import Layout
from jaxsel.regression.inference import model_sets
from jaxsel.regression.inference.approximation import NormalApproximation
from jaxsel.regression.inference.model_sets import ModelSet
from jaxsel.regression.linear.factor import has_full_rank
from jaxsel.regression.space import ModelSpace

_TOP_COUNTS = 2**8, 2**12, 2**16
_MAX_MASK_ELEMENTS = 2**24
_DRAW_COUNT = 4000


def has_full_model_test(problem: Problem) -> bool:
    """Return whether the model of all candidate terms has independent columns and a residual degree of freedom."""
    return bool(problem.parent is None and problem.factor.residual_df >= 1 and has_full_rank(problem.factor))


@compute_context()
def find_tested_set(problem: Problem, level: float) -> ModelSet:
    """Find the models that a test against the full model does not reject."""
    if not has_full_model_test(problem):
        raise InputError(
            "confidence_set tests each model against the full model, which needs more rows than coefficients and no "
            "aliased column. Use fewer terms, or the confidence_set of an average."
        )
    approximation = NormalApproximation(problem.fitter, np.ones(problem.column_count, bool))
    return model_sets.find_unrejected_models(approximation, problem.space, level)


def find_voted_set(layout: Layout, first_choice_indices: np.ndarray, level: float) -> ModelSet:
    """Find the fewest models that hold `level` of the first choices."""
    indices, counts = np.unique(first_choice_indices, return_counts=True)
    shares = counts / counts.sum()
    result = model_sets.find_leading_models(layout.build_term_masks(indices), shares, layout.space.widths, level)
    # The share of single votes estimates that of the models without a vote (Good, 1953).
    return result._replace(is_summary_exact=bool(shares[counts == 1].sum() <= 1 - level))


@compute_context()
def find_probable_set(
    posterior: ModelPosterior, space: ModelSpace, model_prior: ModelPrior, level: float, seed: int
) -> ModelSet:
    """Find the fewest models that hold `level` of the posterior probability."""
    max_count = _MAX_MASK_ELEMENTS // (len(space.term_widths) + 1)
    for count in _TOP_COUNTS:
        models, probabilities = posterior.find_top_models(min(count, max_count))
        if probabilities.sum() >= level:
            leading = model_sets.find_leading_models(models, probabilities, space.widths, level)
            return leading._replace(is_summary_exact=posterior.log_evidence is not None)
    with use_numpy():
        log_prior = model_prior.over(space.free)

    def compute_log_weights(models: np.ndarray) -> np.ndarray:
        return posterior.fits.compute_log_weights(models) + log_prior.compute_log_prob(models)

    draws = posterior.draw_models(np.random.default_rng(seed), min(_DRAW_COUNT, max_count))
    return model_sets.estimate_leading_models(models, probabilities, draws, compute_log_weights, space.widths, level)
