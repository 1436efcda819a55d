"""A best-first search of the models near the posterior mode, on exact deviances.

If `max_size` excludes strong terms, the most probable models differ by swaps of those terms. The error of a quadratic
approximation for such a swap is proportional to a large deviance, so a sample from it can miss all of these models.
"""

from typing import NamedTuple

import numpy as np

from jaxsel._runtime.arrays import use_numpy
from jaxsel.regression.averaging.model_priors import LogPrior
from jaxsel.regression.averaging.posteriors import ByModel, Models, compute_logsumexp
from jaxsel.regression.glm.averaging.glm_fits import GlmFits
from jaxsel.regression.space import ModelSpace

MAX_FITTED_MODELS = 2**16
_MIN_EXPANDED_SHARE = 0.01
"""A model is expanded if it has this fraction of the fitted models' probability, or is the most probable."""


class Neighbourhood(NamedTuple):
    """The models that the search fitted.

    Attributes:
        models: Their masks of terms, without duplicates.
        log_posterior: The unnormalised log posterior of each.
        is_complete: False if the search stopped at `MAX_FITTED_MODELS`.
    """

    models: Models
    log_posterior: ByModel
    is_complete: bool


def is_size_binding(space: ModelSpace, model: np.ndarray) -> bool:
    """Return whether adding some free term to `model` would exceed `max_size`."""
    return bool((space.free & ~model & (model @ space.widths + space.widths > space.max_size)).any())


def _list_neighbours(space: ModelSpace, model: np.ndarray) -> Models:
    """List the allowed models that drop at most one term of `model`, and add at most one."""
    flips = np.eye(len(model), dtype=bool)
    neighbours = []
    for smaller in np.vstack([model, model ^ flips[space.free & model]]):
        candidates = np.vstack([smaller, smaller | flips[space.free & ~model]])
        neighbours.append(candidates[space.allows(candidates)])
    return np.concatenate(neighbours)


@use_numpy()
def search_neighbourhood(fits: GlmFits, prior: LogPrior, starts: Models) -> Neighbourhood:
    """Fit the neighbours of each of `starts`, and then those of every probable model that is found."""
    models, log_posterior = starts[:0], np.zeros(0)
    fitted: set[bytes] = set()
    expanded: set[bytes] = set()
    pending = list(starts)
    while pending and len(models) < MAX_FITTED_MODELS:
        expanded.add((model := pending.pop(0)).tobytes())
        neighbours = _list_neighbours(fits.space, model)
        unfitted = neighbours[[neighbour.tobytes() not in fitted for neighbour in neighbours]]
        if len(unfitted):
            fitted.update(neighbour.tobytes() for neighbour in unfitted)
            models = np.concatenate([models, unfitted])
            log_posterior = np.append(
                log_posterior, fits.compute_log_weights(unfitted) + prior.compute_log_prob(unfitted)
            )
        if not pending:
            threshold = min(compute_logsumexp(log_posterior) + np.log(_MIN_EXPANDED_SHARE), log_posterior.max())
            probable = np.flatnonzero(log_posterior >= threshold)
            ordered = models[probable[np.argsort(-log_posterior[probable], kind="stable")]]
            pending = [model for model in ordered if model.tobytes() not in expanded][:1]
    return Neighbourhood(models, log_posterior, not pending)
