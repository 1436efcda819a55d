"""Selects the algorithm for the posterior over least-squares models: lattice sums, a model list, or MCMC."""

import numpy as np

from jaxsel._core.errors import InputError
from jaxsel._runtime.arrays import use_numpy
from jaxsel._runtime.devices import ByDevice
from jaxsel.regression.averaging.branches import Branches
from jaxsel.regression.averaging.chains import SampledPosterior
from jaxsel.regression.averaging.exact import LatticePosterior
from jaxsel.regression.averaging.linear_fits import LinearFits
from jaxsel.regression.averaging.model_priors import BetaBinomial, LogPrior, ModelPrior
from jaxsel.regression.averaging.model_weights import HyperG
from jaxsel.regression.averaging.posteriors import ListedPosterior, ModelPosterior
from jaxsel.regression.averaging.wide_posterior import WideFits, WidePosterior
from jaxsel.regression.enumeration.layout import Layout
from jaxsel.regression.linear.factor import Factor
from jaxsel.regression.space import ModelSpace

METHODS = ("auto", "exact", "sample")

_MAX_AUTO_SUBSETS = ByDevice(2**28, 2**30)
_MAX_CPU_SECONDS = {"auto": 120, "exact": 7200}
"""The limit on the estimated single-core time. Multi-column terms increase the cost per model."""
_MAX_LISTED_MODELS = {"auto": 2**20, "exact": 2**22}
_MAX_LISTED_ELEMENTS = 2**28
_MAX_CHEAP_BRANCHES = 2**10
_MAX_CHEAP_SECONDS = 0.03


def _get_max_listed_count(space: ModelSpace, method: str) -> int:
    return min(_MAX_LISTED_MODELS[method], _MAX_LISTED_ELEMENTS // (len(space.term_widths) + 1))


def _compute_exact_posterior(fits: LinearFits, prior: LogPrior, method: str) -> ModelPosterior | None:
    """Use lattice sums or a model list, whichever is faster. Return None if both exceed the limits of `method`."""
    factor, space = fits.factor, fits.space
    branches = Branches.from_space(space, factor) if fits.has_full_model else None
    seconds = float(_MAX_CPU_SECONDS[method])
    if branches is not None:
        # In a restricted space, the lattice can contain several times as many subsets as there are valid models.
        is_restricted = space.has_hierarchy or space.max_size < space.widths[~space.forced_out].sum()
        is_too_large = method == "auto" and branches.subset_count > _MAX_AUTO_SUBSETS.compiled_value * (
            4 if is_restricted else 1
        )
        if is_too_large or len(branches.outer_masks) * branches.seconds > seconds:
            branches = None
        else:
            seconds = len(branches.outer_masks) * branches.seconds
    typical_size = min(int(space.max_size), factor.columns / 2)
    seconds_per_model = 4e-6 + 1e-9 * min(factor.columns, factor.rows) * typical_size**2
    max_model_count = min(int(seconds / seconds_per_model), _get_max_listed_count(space, method))
    if (
        not space.has_over(max_model_count)
        and (layout := Layout.from_space(space, max(max_model_count, 1))) is not None
    ):
        with use_numpy():
            return ListedPosterior(fits, prior, layout.build_term_masks())
    return None if branches is None else LatticePosterior(fits, prior, branches)


def can_list_models(space: ModelSpace, method: str) -> bool:
    """Return whether a lower bound on the number of models is within the limit of `method` for a model list."""
    return method != "sample" and not space.has_over(_get_max_listed_count(space, method))


def compute_linear_posterior(
    fits: LinearFits, model_prior: ModelPrior, method: str = "auto", steps: int | None = None, seed: int = 0
) -> ModelPosterior:
    """Compute the posterior over `fits.space`. `method` and `steps` are as in `jaxsel.average`."""
    space = fits.space
    with use_numpy():
        prior = model_prior.over(space.free)
    is_wide = isinstance(fits, WideFits)
    # If every term is forced, there is only one model, and a chain has no valid move.
    method = method if space.free.any() or is_wide else "exact"
    if method != "sample" and not is_wide and (exact := _compute_exact_posterior(fits, prior, method)) is not None:
        return exact
    if method == "exact":
        raise InputError(
            "There are too many models to average exactly. Restrict them with force_in, force_out or max_size, "
            'or use method="sample".'
        )
    if np.isnan(fits.compute_residuals(space.forced_in[None])[0]):
        raise InputError("The terms in force_in have a constant or aliased column. Remove such a term from force_in.")
    posterior_class = WidePosterior if is_wide else SampledPosterior
    return posterior_class(fits, fits.create_neighbour_scorer(), space, prior, seed, steps)


def compute_inclusion_if_cheap(factor: Factor, space: ModelSpace) -> np.ndarray | None:
    """Return the inclusion probabilities under the default priors, or None if that would take over about 0.2 s."""
    branches = Branches.from_space(space, factor, _MAX_CHEAP_BRANCHES) if factor.rows >= factor.intercept + 3 else None
    if branches is None or len(branches.outer_masks) * branches.seconds > _MAX_CHEAP_SECONDS:
        return None
    with use_numpy():
        fits = LinearFits(factor, space, HyperG(scale=factor.rows))
        return LatticePosterior(fits, BetaBinomial().over(space.free), branches).inclusion
