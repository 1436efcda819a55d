"""The choice between enumeration and sampling for a posterior over generalised linear models."""

from contextlib import suppress

import numpy as np

from jaxsel._core.errors import InputError
from jaxsel._runtime.arrays import use_numpy
from jaxsel.regression.averaging.model_priors import BetaBinomial, ModelPrior
from jaxsel.regression.criteria import CRITERIA, Criterion
from jaxsel.regression.enumeration.layout import Layout
from jaxsel.regression.glm.averaging.glm_fits import GlmFits
from jaxsel.regression.glm.averaging.reweighting import ReweightedPosterior
from jaxsel.regression.glm.averaging.screening import ScreenedPosterior
from jaxsel.regression.glm.fitter import GlmFitter
from jaxsel.regression.glm.search.subsets import compute_max_model_count
from jaxsel.regression.linear.factor import has_full_rank
from jaxsel.regression.search.greedy import GreedySearch
from jaxsel.regression.search.limits import SearchLimitError
from jaxsel.regression.space import ModelSpace

_MAX_AUTO_ELEMENTS = 2**28
"""`method="auto"` enumerates if the model count times the row count is at most this. Screening skips most fits."""
_MIN_AUTO_MODEL_LIMIT = 2**10
_MAX_AUTO_FITTED_ELEMENTS = 2**26
_AUTO_FIT_COUNT_RANGE = 2**12, 2**15
_MAX_CHEAP_ELEMENTS = 2**22


GlmPosterior = ScreenedPosterior | ReweightedPosterior


def _is_single_compiled_batch(fitter: GlmFitter, model_count: int) -> bool:
    """Return whether one compiled call fits every model, which is faster than a greedy search and screening."""
    runner = fitter.solver.get_runner(model_count)
    return runner.is_compiled and model_count <= runner.batch_size and has_full_rank(fitter.factor)


def _compute_max_fit_count(fitter: GlmFitter) -> int:
    """Compute the number of fits, after screening, above which sampling is several times faster."""
    return int(np.clip(_MAX_AUTO_FITTED_ELEMENTS // len(fitter.cases.y), *_AUTO_FIT_COUNT_RANGE))


def compute_glm_posterior(
    fitter: GlmFitter,
    space: ModelSpace,
    criterion: Criterion,
    model_prior: ModelPrior,
    method: str = "auto",
    steps: int | None = None,
    seed: int = 0,
) -> GlmPosterior:
    """Compute the posterior over `space`, with `method` and `steps` as in `jaxsel.average`."""
    max_count = compute_max_model_count(space)
    layout = None
    if method != "sample" or not space.free.any():
        auto_max_count = min(max(_MAX_AUTO_ELEMENTS // len(fitter.cases.y), _MIN_AUTO_MODEL_LIMIT), max_count)
        layout = Layout.from_space(space, auto_max_count if method == "auto" else max_count)
    if layout is None and method == "exact":
        raise InputError(
            f"An exact average enumerates every model, and there are over {max_count:,}. Restrict them with "
            'force_in, force_out or max_size, or use method="sample".'
        )
    with use_numpy():
        prior = model_prior.over(space.free)
    if layout is not None and _is_single_compiled_batch(fitter, layout.model_count):
        models = layout.build_term_masks()
        largest = models[(models @ space.widths).argmax()]
        return ScreenedPosterior(GlmFits(fitter, space, criterion, largest[space.column_terms]), prior, models, None)
    path = fitter.compute_greedy_path(GreedySearch(space, "stepwise"), criterion)
    fits = GlmFits(fitter, space, criterion, path.columns[-1])
    if layout is not None:
        max_fit_count = np.inf if method == "exact" else _compute_max_fit_count(fitter)
        with suppress(SearchLimitError):
            return ScreenedPosterior(fits, prior, layout.build_term_masks(), path.terms[-1], max_fit_count)
    return ReweightedPosterior(fits, prior, path.terms[-1], seed, steps)


def compute_glm_inclusion_if_cheap(fitter: GlmFitter, space: ModelSpace) -> np.ndarray | None:
    """Compute inclusion probabilities by BIC and the default prior, or None if over `_MAX_CHEAP_ELEMENTS`."""
    elements_per_model = len(fitter.cases.y) * max(1, fitter.factor.columns // 10) + 200
    if Layout.from_space(space, max(1, _MAX_CHEAP_ELEMENTS // elements_per_model)) is None:
        return None
    return compute_glm_posterior(fitter, space, CRITERIA["bic"], BetaBinomial(), "exact").inclusion
