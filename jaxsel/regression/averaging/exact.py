"""The exact average over all least-squares models, in one pass over the branches of the subset lattice.

A model's posterior probability is proportional to its prior probability times its weight (see `model_weights`).
Branches are summed in batches, so memory grows with the number of branches and not with the number of models.

The size of a branch's smallest model and the RSS of its largest model bound its posterior mass. Branches whose bounds
sum to less than the rounding error of the total are skipped.
"""

from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxsel._core.errors import InputError
from jaxsel._runtime.arrays import Array, matmul, use_numpy, xp
from jaxsel._runtime.control_flow import scan
from jaxsel._runtime.devices import ByDevice, get_device_count
from jaxsel._runtime.dispatch import Stage, should_compile
from jaxsel._runtime.kernels import kernel
from jaxsel._runtime.padding import split_into_chunks
from jaxsel._runtime.parallel import map_parallel
from jaxsel._runtime.precision import compute_context
from jaxsel._runtime.sharding import PER_DEVICE, fetch_to_host, sharded_kernel
from jaxsel.regression.averaging.branch_sums import BranchMasses, PosteriorSums, WeightedLattice
from jaxsel.regression.averaging.branches import Branches, compute_branch_priors
from jaxsel.regression.averaging.linear_fits import LinearFits, unstandardise_covariance
from jaxsel.regression.averaging.model_priors import BetaBinomial, LogPrior, ModelPrior
from jaxsel.regression.averaging.model_weights import GMixture, HyperG, create_weight_function
from jaxsel.regression.averaging.posteriors import (
    ByModel,
    CoefficientMoments,
    ModelPosterior,
    Models,
    check_finite_weight,
    compute_logsumexp,
    select_top_indices,
)
from jaxsel.regression.criteria import Criterion
from jaxsel.regression.linear.factor import Factor
from jaxsel.regression.priors import GPrior
from jaxsel.regression.space import ModelSpace

_NEGLIGIBLE_MASS = 1e-15
"""The fraction of the posterior mass that may be skipped."""
_MAX_BOUNDED_BRANCHES = ByDevice(2**20, 2**12)
"""The maximum number of branches to bound on the host. Above it, an accelerator sums them faster."""
_BATCHES_PER_CALL = 16
_MAX_SUBSETS_PER_PASS = 2**20


def _sum_batches(lattice: WeightedLattice, outer_masks: Array, is_valid: Array) -> tuple[PosteriorSums, BranchMasses]:
    def add_batch(total: PosteriorSums, batch: tuple[Array, Array]) -> tuple[PosteriorSums, BranchMasses]:
        sums, masses = lattice.compute_sums(*batch)
        return total.add(sums), masses

    return scan(add_batch, lattice.create_empty_sums(), (outer_masks, is_valid))


_sum_on_each_device = sharded_kernel((None, 0, 0), (PER_DEVICE, 0), one_thread=True)(_sum_batches)


@sharded_kernel((None, 0), 0, one_thread=True)
def _compute_log_posteriors(lattice: WeightedLattice, outer_masks: Array) -> Array:
    return lattice.compute_log_posterior(outer_masks)


class ModelAverage(NamedTuple):
    """The posterior summary of a regression averaged over its models.

    Attributes:
        inclusion: The posterior inclusion probability of each term.
        coef: The posterior mean of the coefficients, in the units of the data, with the intercept first.
        covariance: The posterior covariance of the coefficients, within and between models.
        log_evidence: The log Bayes factor of the mixture against the null model. For a criterion, the log of the prior
            mean of `exp(-score / 2)`.
    """

    inclusion: Float[Array, " terms"]
    coef: Float[Array, " coefficients"]
    covariance: Float[Array, "coefficients coefficients"]
    log_evidence: Float[Array, ""]


def _normalise_sums(lattice: WeightedLattice, sums: PosteriorSums, log_priors: Array) -> ModelAverage:
    factor = lattice.factor
    inclusion, variance, shift, second_moment = (part / sums.mass for part in sums[2:])
    # Zero the rows of terms with inclusion probability 0, so that their coefficients are exactly 0.
    root = xp.where(inclusion[lattice.space.column_terms, None] > 0, lattice.root, 0)
    coef = factor.coefficients(matmul(root, lattice.effects + shift))
    covariance = unstandardise_covariance(
        factor, matmul(matmul(root, second_moment - xp.outer(shift, shift)), root.T), variance
    )
    return ModelAverage(
        inclusion, coef, covariance, sums.max_log_weight + xp.log(sums.mass) - compute_logsumexp(log_priors)
    )


@kernel()
def _compute_average(
    lattice: WeightedLattice,
    outer_masks: Array,
    batches: Array,
    is_valid: Array,
    prior_groups: tuple[Array, Array],
    max_size: int,
) -> ModelAverage:
    sums, _ = _sum_batches(lattice.tabulate_weights(len(outer_masks), max_size), outer_masks[batches], is_valid)
    return _normalise_sums(lattice, sums, compute_branch_priors(lattice, outer_masks, *prior_groups)[0])


def build_weighted_lattice(
    factor: Factor,
    space: ModelSpace | None,
    prior: GPrior | GMixture | Criterion | None,
    model_prior: ModelPrior | None,
) -> tuple[WeightedLattice, Branches]:
    """Apply the defaults of `average_models`, and partition its models into branches."""
    space = ModelSpace.of(factor.columns) if space is None else space
    branches = Branches.from_space(space)
    if branches is None:
        raise InputError("There are too many models to average exactly. Restrict the space, or use jaxsel.average.")
    weight_function = create_weight_function(HyperG(scale=factor.rows) if prior is None else prior)
    log_prior = (BetaBinomial() if model_prior is None else model_prior).over(space.free)
    return WeightedLattice.from_factor(factor, space, weight_function, log_prior, branches.inner), branches


def average_models(
    factor: Factor,
    space: ModelSpace | None = None,
    prior: GPrior | GMixture | Criterion | None = None,
    model_prior: ModelPrior | None = None,
) -> ModelAverage:
    """Average exactly over all models. Supports `jit`, `vmap`, and `grad` in the data and in both priors.

    Args:
        factor: The result of `factorise`. The full model must have full rank and a non-zero residual.
        space: The models; by default all subsets of the columns. It determines shapes, so close over it under `jit`.
        prior: The prior on a model's slopes; by default hyper-g/n. A criterion gives the weight `exp(-score / 2)`.
        model_prior: `BetaBinomial` (the default) or `Bernoulli`.

    Returns:
        The inclusion probabilities, the averaged coefficients, their covariance, and the log evidence.
    """
    lattice, branches = build_weighted_lattice(factor, space, prior, model_prior)
    space = lattice.space
    batches = branches.split_into_batches(np.arange(len(branches.outer_masks)))
    return _compute_average(
        lattice, branches.outer_masks, *batches, branches.group_by_prior(space), int(space.max_size)
    )


class LatticePosterior(ModelPosterior):
    """The exact posterior, summed on all threads and devices. Model probabilities are recomputed on demand."""

    fits: LinearFits

    def __init__(self, fits: LinearFits, prior: LogPrior, branches: Branches) -> None:
        self.fits = fits
        self._branches = branches
        with use_numpy():
            lattice = WeightedLattice.from_factor(fits.factor, fits.space, fits.weight_function, prior, branches.inner)
            self._lattice = lattice.tabulate_weights(len(branches.outer_masks), int(fits.space.max_size))
            log_priors, counts = compute_branch_priors(
                lattice, branches.outer_masks, *branches.group_by_prior(fits.space)
            )
            bounds = log_priors + self._compute_log_weight_bounds()
            # For a skipped branch, `max_log_weight` remains its upper bound.
            self._masses = BranchMasses(bounds.copy(), np.full(len(bounds), -np.inf))
            sums = self._sum_significant_branches(bounds)
            self._log_total = float(sums.max_log_weight + np.log(sums.mass))
            check_finite_weight(self._log_total)
            self._average = _normalise_sums(self._lattice, sums, log_priors)
        self.inclusion = self._average.inclusion
        self.count = int(counts.sum())
        self.log_evidence = float(self._average.log_evidence)

    def _compute_log_weight_bounds(self) -> np.ndarray:
        smallest = self._branches.outer_masks
        if not 1 < len(smallest) <= _MAX_BOUNDED_BRANCHES.compiled_value:
            return np.full(len(smallest), np.inf)
        largest = smallest | np.isin(np.arange(smallest.shape[1]), self._branches.inner)
        sizes = np.einsum("bt,t->b", smallest, self.fits.space.widths)
        residuals = np.fmax(self.fits.compute_residuals(largest), self.fits.factor.triangle[-1, -1] ** 2)
        # A mixture over g gives size 0 a weight of 1 regardless of the residual, so also evaluate size 1.
        bounds = (
            self._lattice.weight_function(self.fits.factor, size, residuals) for size in (sizes, sizes.clip(min=1))
        )
        return np.maximum(*(model_weights.log_weight for model_weights in bounds))

    def _sum_significant_branches(self, bounds: np.ndarray) -> PosteriorSums:
        """Sum over the branch with the largest bound, then over all branches that are not negligible relative to it."""
        order = np.argsort(bounds, kind="stable")
        sums = self._sum_branches(order[-1:], self._lattice.create_empty_sums())
        remaining_bounds = bounds[order[:-1]]
        is_negligible = np.logaddexp.accumulate(remaining_bounds) < sums.max_log_weight + np.log(
            _NEGLIGIBLE_MASS * sums.mass
        )
        return self._sum_branches(order[:-1][~is_negligible], sums)

    def _should_compile(self, branch_count: int) -> bool:
        return should_compile(Stage.AVERAGE, 1e6 * branch_count * self._branches.seconds)

    def _sum_branches(self, branches: np.ndarray, total: PosteriorSums) -> PosteriorSums:
        """Add `branches` to `total`, and record their masses."""
        if not len(branches):
            return total
        uses_numpy = not self._should_compile(len(branches))
        batches, is_valid = self._branches.split_into_batches(branches, uses_numpy)
        self.devices = 1 if uses_numpy else get_device_count()
        batches_per_call = 1 if uses_numpy else min(_BATCHES_PER_CALL, self._branches.batch_count) * self.devices
        calls = list(
            zip(
                split_into_chunks(batches, batches_per_call),
                split_into_chunks(is_valid, batches_per_call, False),
                strict=True,
            )
        )

        def sum_call(call: tuple[np.ndarray, np.ndarray]) -> tuple[PosteriorSums, BranchMasses]:
            with compute_context(), use_numpy(uses_numpy):
                return fetch_to_host(_sum_on_each_device(self._lattice, self._branches.outer_masks[call[0]], call[1]))

        for (branch_indices, is_called), (sums, masses) in zip(
            calls, map_parallel(sum_call, calls, "Averaging"), strict=True
        ):
            total = total.add(sums.reduce_batch())
            for stored, computed in zip(self._masses, masses, strict=True):
                stored[branch_indices[is_called]] = computed[is_called]
        return total

    def compute_moments(self) -> CoefficientMoments:
        return CoefficientMoments(self._average.coef, self._average.covariance)

    def _compute_log_probabilities(self, branches: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the log posterior probabilities of the subsets of each branch."""
        uses_numpy = not self._should_compile(len(branches))

        def evaluate_batch(batch: np.ndarray) -> np.ndarray:
            with compute_context(), use_numpy(uses_numpy):
                return (
                    fetch_to_host(_compute_log_posteriors(self._lattice, self._branches.outer_masks[batch]))
                    - self._log_total
                )

        batches = list(self._branches.split_into_batches(branches, uses_numpy)[0])
        return islice(chain.from_iterable(map_parallel(evaluate_batch, batches, "Finding models")), len(branches))

    def _decode_models(self, branches: np.ndarray, subsets: np.ndarray) -> Models:
        models = self._branches.outer_masks[branches]
        models[:, self._branches.inner] = self._lattice.subsets.T[subsets]
        return models

    def find_top_models(self, count: int) -> tuple[Models, ByModel]:
        """Evaluate branches by decreasing `max_log_weight`, in growing batches, until none can contain a top model."""
        subset_count = 2 ** len(self._branches.inner)
        max_log_weights = self._masses.max_log_weight - self._log_total
        pending = select_top_indices(max_log_weights, len(max_log_weights))
        indices = np.zeros(0, int)
        top_log_probabilities = np.zeros(0)
        run_length = 1
        while len(pending):
            visited, pending = pending[:run_length], pending[run_length:]
            indices = np.append(indices, visited[:, None] * subset_count + np.arange(subset_count))
            top_log_probabilities = np.concatenate([top_log_probabilities, *self._compute_log_probabilities(visited)])
            top_indices = select_top_indices(top_log_probabilities, count)
            indices, top_log_probabilities = indices[top_indices], top_log_probabilities[top_indices]
            pending = (
                pending
                if len(top_log_probabilities) < count
                else pending[max_log_weights[pending] > top_log_probabilities[-1]]
            )
            run_length = min(4 * run_length, _MAX_SUBSETS_PER_PASS // subset_count)
        return self._decode_models(*np.divmod(indices, subset_count)), np.exp(top_log_probabilities)

    def draw_models(self, rng: np.random.Generator, count: int) -> Models:
        masses = np.exp(self._masses.log_mass - self._log_total)
        branches, counts = np.unique(rng.choice(len(masses), count, p=masses / masses.sum()), return_counts=True)
        subsets = []
        for log_probabilities, draw_count in zip(self._compute_log_probabilities(branches), counts, strict=True):
            cumulative_probabilities = np.exp(log_probabilities).cumsum()
            subsets.append(
                np.searchsorted(cumulative_probabilities, rng.random(draw_count) * cumulative_probabilities[-1])
            )
        return rng.permutation(self._decode_models(np.repeat(branches, counts), np.concatenate(subsets)))
