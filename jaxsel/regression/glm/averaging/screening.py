"""The posterior over an enumeration of generalised linear models, skipping fits of provably negligible weight.

Each round decides a few more terms, the strongest first, and fits the largest model of each group of models that agree
on the decided terms. That fit's deviance gives an upper bound on the weight of every model in the group, and its
coefficients initialise the fits of the next round. The upper bounds of the unfitted models sum to less than
`NEGLIGIBLE_PROBABILITY` times the weight of a reference model.
"""

import numpy as np

from jaxsel._runtime.arrays import use_numpy
from jaxsel._runtime.precision import compute_context
from jaxsel.regression.averaging.model_priors import LogPrior
from jaxsel.regression.averaging.posteriors import (
    ByModel,
    ListedPosterior,
    Models,
    check_finite_weight,
    compute_logsumexp,
    select_top_indices,
)
from jaxsel.regression.glm.averaging.glm_fits import GlmFits
from jaxsel.regression.glm.duality import compute_converged_lower_bound
from jaxsel.regression.glm.starts import compute_initial_coef
from jaxsel.regression.search.limits import SearchLimitError

NEGLIGIBLE_PROBABILITY = 1e-9
"""The maximum total probability of unfitted models. The fit tolerance changes a probability by about as much."""

_MIN_SCREENED_MODELS = 32
_TERMS_PER_ROUND = 3


def _find_non_negligible(upper_bounds: ByModel, log_threshold: float) -> np.ndarray:
    """Mask out the lowest `upper_bounds`, whose exponentials sum to at most `exp(log_threshold)`."""
    weights = np.exp(upper_bounds - log_threshold)
    ordered = np.sort(weights[weights <= 1])
    return ~(weights < np.append(ordered, 1)[ordered.cumsum().searchsorted(1)])


def _fit_non_negligible(
    fits: GlmFits, models: Models, log_prior: ByModel, log_total: float, max_fit_count: float
) -> tuple[ByModel, np.ndarray]:
    """Return each model's log posterior or an upper bound on it, and the mask of the former."""
    space, solver = fits.space, fits.fitter.solver
    column_terms, all_terms = space.column_terms, ~space.forced_out
    sizes = solver.compute_effective_sizes(models[:, column_terms])
    supersets = fits.fit(all_terms[None, column_terms])
    drops = np.eye(len(all_terms), dtype=bool)[space.free]
    reduced_deviances = fits.fit((all_terms & ~drops)[:, column_terms]).deviance
    order = np.flatnonzero(space.free)[np.argsort(-reduced_deviances, kind="stable")]
    *rounds, last_round = np.split(order, range(len(order), 0, -_TERMS_PER_ROUND)[:0:-1])
    log_threshold = log_total + np.log(NEGLIGIBLE_PROBABILITY / max(len(rounds), 1))
    upper_bounds, is_undecided = np.full(len(models), np.inf), space.free
    pending, groups = np.arange(len(models)), np.zeros(len(models), int)

    def decide_terms(terms: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Split the groups. Return a model of each new group, its initial coefficients, and each model's group."""
        keys = groups << len(terms) | models[:, terms][pending] @ (1 << np.arange(len(terms)))
        _, first, new_groups = np.unique(keys, return_index=True, return_inverse=True)
        is_undecided[terms] = False
        # A later round has several times as many groups.
        if min(len(pending), 6 * len(first)) > max_fit_count:
            raise SearchLimitError(f"An exact average needs over {max_fit_count:,} fits.")
        used_groups, parents = np.unique(groups[first], return_inverse=True)
        columns = (models[pending[first]] | is_undecided)[:, column_terms]
        return pending[first], compute_initial_coef(solver, supersets.coef[used_groups], columns, parents), new_groups

    has_separated_starts = bool(supersets.separated.any())
    for terms in rounds:
        indices, starts, groups = decide_terms(terms)
        supersets = fits.fit((models[indices] | is_undecided)[:, column_terms], starts)
        has_separated_starts |= bool(supersets.separated.any())
        deviances = compute_converged_lower_bound(solver.data, supersets.deviance, supersets.converged)
        scores = solver.compute_scores(fits.criterion, deviances[groups], sizes[pending])
        upper_bounds[pending] = log_prior[pending] - scores / 2
        is_needed = _find_non_negligible(upper_bounds[pending], log_threshold)
        pending, groups = pending[is_needed], groups[is_needed]
    indices, starts, _ = decide_terms(last_round)
    upper_bounds[indices] = log_prior[indices] + fits.compute_log_weights(models[indices], starts, has_separated_starts)
    return upper_bounds, np.isin(np.arange(len(models)), indices)


class ScreenedPosterior(ListedPosterior):
    """The exact posterior over an enumeration of models.

    Args:
        fits: The model fits.
        prior: The log prior over models.
        models: The term masks of all models.
        reference: The model whose weight sets the screening threshold. With None, every model is fitted.
        max_fit_count: If screening would leave more models than this, it raises `SearchLimitError`.
    """

    fits: GlmFits

    @use_numpy()
    def __init__(
        self,
        fits: GlmFits,
        prior: LogPrior,
        models: Models,
        reference: np.ndarray | None,
        max_fit_count: float = np.inf,
    ) -> None:
        self.fits, self._all_models = fits, models
        self._log_prior = log_prior = prior.compute_log_prob(models)
        widths = fits.space.widths
        # A superset is expensive, and its bound is loose, for much smaller models.
        are_models_small = 4 * (models @ widths).max() < fits.space.full_size
        if (
            reference is None
            or len(models) < _MIN_SCREENED_MODELS
            or are_models_small
            or not fits.criterion.is_monotone
        ):
            self._upper_bounds = log_prior + fits.compute_log_weights(models)
            self._is_fitted = np.ones(len(models), bool)
        else:
            log_weight = fits.compute_log_weights(reference[None]) + prior.compute_log_prob(reference[None])
            self._upper_bounds, self._is_fitted = _fit_non_negligible(
                fits, models, log_prior, log_weight[0], max_fit_count
            )
        self._models, self._log_posterior = models[self._is_fitted], self._upper_bounds[self._is_fitted]
        check_finite_weight(self._log_posterior.max())
        self._log_total = compute_logsumexp(self._log_posterior)
        self._probabilities = np.exp(self._log_posterior - self._log_total)
        self.inclusion = np.einsum("m,mt->t", self._probabilities, self._models)
        self.count = int((self._upper_bounds > -np.inf).sum())
        self.log_evidence = float(self._log_total - compute_logsumexp(log_prior))

    @property
    def probabilities(self) -> tuple[Models, ByModel]:
        """The non-negligible models, and the probability of each."""
        return self._models, self._probabilities

    @compute_context()
    @use_numpy()
    def find_top_models(self, count: int) -> tuple[Models, ByModel]:
        """Return the `count` most probable models, fitting any screened model whose upper bound ranks among them."""
        while not self._is_fitted[best := select_top_indices(self._upper_bounds, count)].all():
            candidates = select_top_indices(self._upper_bounds, 4 * count)
            unfitted = candidates[~self._is_fitted[candidates]]
            self._upper_bounds[unfitted] = (
                self.fits.compute_log_weights(self._all_models[unfitted]) + self._log_prior[unfitted]
            )
            self._is_fitted[unfitted] = True
        return self._all_models[best], np.exp(self._upper_bounds[best] - self._log_total)
