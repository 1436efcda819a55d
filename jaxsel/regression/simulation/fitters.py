"""The compiled forms of the selection methods, each of which fits a batch of simulated data sets.

A fitter returns replicates x outputs x coefficients. NaN means that it could not finish that replicate.
"""

from abc import abstractmethod
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaxsel._core.errors import InputError
from jaxsel._runtime.arrays import Array, is_using_numpy, xp
from jaxsel._runtime.control_flow import vmap
from jaxsel._runtime.modules import Module
from jaxsel.regression.averaging.exact import average_models
from jaxsel.regression.averaging.model_priors import ModelPrior
from jaxsel.regression.averaging.model_weights import GMixture
from jaxsel.regression.criteria import Criterion
from jaxsel.regression.enumeration.lattice import model_risks, subset_ballots
from jaxsel.regression.linear.factor import Factor
from jaxsel.regression.linear.sweep import Correlations
from jaxsel.regression.posterior import transform_normals
from jaxsel.regression.priors import GPrior, Prior
from jaxsel.regression.search.batched import find_best_models_batch, search_batch
from jaxsel.regression.search.exhaustive import search_all_subsets
from jaxsel.regression.search.greedy import GreedySearch
from jaxsel.regression.simulation.data_sets import DataSet, Simulator, map_replicates
from jaxsel.regression.space import ModelSpace
from jaxsel.voting.rules import Rule
from jaxsel.voting.winners import NO_WINNER, elect_winners

MAX_ENUMERATED_TERMS = 7
"""Up to this many terms, scoring all subsets compiles several times faster than a search, and runs as fast."""

Coefficients = Float[Array, "batch outputs coefficients"]


class Method(eqx.Module):
    """The base class of a user's method in `jaxsel.compare`. Implement `__call__` with `jax.numpy`."""

    @abstractmethod
    def __call__(self, data: DataSet) -> Float[Array, " coefficients"]:
        """Fit one data set. The call is compiled, and mapped over the replicates.

        Args:
            data: The data set.

        Returns:
            The coefficients, with any intercept first. An excluded column has 0. NaN marks a failure.
        """


class StaticSpace(NamedTuple):
    """A `ModelSpace` without arrays, so that it can determine shapes inside a kernel."""

    widths: tuple[int, ...]
    needs: bytes
    force_in: tuple[int, ...]
    force_out: tuple[int, ...]
    max_size: int

    @classmethod
    def from_space(cls, space: ModelSpace) -> "StaticSpace":
        force_in, force_out = (tuple(np.flatnonzero(mask).tolist()) for mask in (space.forced_in, space.forced_out))
        return cls(space.term_widths, space.needs.tobytes(), force_in, force_out, int(space.max_size))

    def to_space(self) -> ModelSpace:
        needs = np.frombuffer(self.needs, bool).reshape(len(self.widths), len(self.widths))
        return ModelSpace.of(
            self.widths, needs=needs, force_in=self.force_in, force_out=self.force_out, max_size=self.max_size
        )


def _refit_models(factors: Factor, columns: Bool[Array, "batch outputs columns"], is_valid: Array) -> Coefficients:
    """Fit by least squares. A result is NaN unless it `is_valid` and no column is aliased."""
    if is_using_numpy():
        # A loop of sweeps would take longer than the searches. No search returns an aliased column.
        matrix = (factors.triangle.mT @ factors.triangle)[:, None]
        gram = np.where(columns[..., None] & columns[..., None, :], matrix[..., :-1, :-1], np.eye(columns.shape[-1]))
        slopes = np.linalg.solve(gram, matrix[..., :-1, -1:] * columns[..., None])[..., 0]
        slopes *= (factors.scale[:, -1:] / factors.scale[:, :-1])[:, None]
        intercepts = factors.centre[:, -1:] - np.matvec(slopes, factors.centre[:, :-1])
        return np.where(is_valid[..., None], np.dstack([intercepts, slopes])[..., 1 - factors.intercept :], np.nan)

    def fit_output(factor: Factor, columns: Array, is_valid: Array) -> Array:
        swept = Correlations.of(factor).fitted(columns)
        return xp.where(is_valid & (swept.columns == columns).all(), factor.coefficients(swept.slopes), np.nan)

    return vmap(lambda factor, *outputs: vmap(partial(fit_output, factor))(*outputs))(factors, columns, is_valid)


class BatchFitter(Module):
    """The base class of the compiled methods."""

    @abstractmethod
    def __call__(self, simulator: Simulator, batch: DataSet) -> Coefficients:
        """Fit a batch from `simulator.draw_batch`."""


class CustomFitter(BatchFitter):
    """A user's method."""

    method: Method

    def __call__(self, simulator: Simulator, batch: DataSet) -> Coefficients:
        coef = map_replicates(lambda data: jnp.asarray(self.method(simulator.add_fixed_arrays(data)), float), batch)
        if coef.shape != batch.coef.shape:
            raise InputError(
                f"{type(self.method).__name__} must return {batch.coef.shape[1]} coefficients"
                f"{', with the intercept first' * simulator.intercept}, not an array of shape {coef.shape[1:]}."
            )
        return coef[:, None]


class FixedFitter(BatchFitter):
    """Least squares on the same columns in every replicate."""

    columns: Bool[Array, " columns"]

    def __call__(self, simulator: Simulator, batch: DataSet) -> Coefficients:
        columns = xp.broadcast_to(self.columns, (len(batch.coef), 1, len(self.columns)))
        return _refit_models(batch.factor, columns, np.ones(columns.shape[:2], bool))


class SearchFitter(BatchFitter):
    """`select` by a greedy search or, if `search` is a model space, by the exact search.

    Attributes:
        max_size: A model with more columns is left unfinished, because `select` would repeat or reject its search.
    """

    search: GreedySearch | StaticSpace
    criterion: Criterion
    max_size: Array

    def _search_greedily(self, search: GreedySearch, factor: Factor) -> tuple[Array, Array]:
        table = Correlations.of(factor)
        walk = search(table, self.criterion)
        return walk.swept.columns, ~search.ran_out_of_rows(walk, table)

    def _search_exactly(self, space: ModelSpace, factors: Factor) -> tuple[Array, Array]:
        if is_using_numpy():
            terms = find_best_models_batch(factors, space, self.criterion)
        elif len(space.widths) > MAX_ENUMERATED_TERMS:
            return search_batch(factors, space, self.criterion)
        else:
            terms = vmap(lambda factor: search_all_subsets(factor, space, self.criterion)[0])(factors)
        return terms, np.ones(len(terms), bool)

    def __call__(self, simulator: Simulator, batch: DataSet) -> Coefficients:
        if isinstance(self.search, GreedySearch):
            columns, is_valid = vmap(partial(self._search_greedily, self.search))(batch.factor)
        else:
            space = self.search.to_space()
            terms, is_valid = self._search_exactly(space, batch.factor)
            columns = terms[:, space.column_terms]
        return _refit_models(batch.factor, columns[:, None], (is_valid & (columns.sum(1) <= self.max_size))[:, None])


class AverageFitter(BatchFitter):
    """`average`. Each of `outputs` is "average" for its coefficients, or "median" for its median-probability model."""

    space: StaticSpace
    prior: GPrior | GMixture | Criterion
    model_prior: ModelPrior
    outputs: tuple[str, ...]

    def __call__(self, simulator: Simulator, batch: DataSet) -> Coefficients:
        space = self.space.to_space()

        def average_replicate(factor: Factor) -> tuple[Array, Array]:
            average = average_models(factor, space, self.prior, self.model_prior)
            return average.coef, average.inclusion

        coef, inclusion = map_replicates(average_replicate, batch.factor)
        columns = (inclusion > 0.5)[:, None, space.column_terms]
        is_valid = (columns.sum(2) <= space.max_size) & jnp.isfinite(coef).all(1, keepdims=True)
        by_output = {"average": coef[:, None], "median": _refit_models(batch.factor, columns, is_valid)}
        return jnp.concatenate([by_output[output] for output in self.outputs], axis=1)


class VoteFitter(BatchFitter):
    """`vote`, with an output for each rule. The coefficients are infinite if a rule elects no model.

    Attributes:
        normals: The standard normal variates of the voters, which all replicates share.
        models: The column masks of the candidates, or None for all subsets of the terms.
    """

    normals: Array
    prior: Prior | None
    penalty: Array
    widths: tuple[int, ...]
    models: Bool[Array, "models columns"] | None
    rules: tuple[Rule, ...]

    def _elect_winners(self, factor: Factor) -> Any:
        draws = transform_normals(factor, self.prior, self.normals)
        if self.models is None:
            return elect_winners(subset_ballots(factor, draws, self.penalty, self.widths), self.rules)
        return elect_winners(model_risks(factor, draws, self.models, self.penalty), self.rules)

    def __call__(self, simulator: Simulator, batch: DataSet) -> Coefficients:
        winners = map_replicates(self._elect_winners, batch.factor)
        column_terms = np.repeat(np.arange(len(self.widths)), self.widths)
        columns = winners[..., None] >> column_terms & 1 > 0 if self.models is None else self.models[winners]
        coef = _refit_models(batch.factor, columns, jnp.ones(winners.shape, bool))
        return jnp.where(winners[..., None] == NO_WINNER, np.inf, coef)
