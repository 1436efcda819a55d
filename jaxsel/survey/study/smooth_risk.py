"""The mean squared error of a total as a differentiable function of the penalties.

A forward search visits nested models and stops at the first step that does not improve the criterion. The relaxation
continues with probability `sigmoid(improvement / temperature)`, and averages the squared error over the stopping point.
The smooth risk is therefore the exact risk of a randomised rule, and converges to the risk of the deterministic rule as
the temperature tends to 0.

The lasso requires no relaxation, because its slopes are continuous in its penalties.
"""

from abc import abstractmethod
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from jaxsel._core.errors import InputError
from jaxsel._runtime.array_ops import prevent_fusion
from jaxsel._runtime.arrays import Array, to_parameter_array
from jaxsel._runtime.random_keys import derive_keys
from jaxsel.regression.criteria import CoefficientPenalty, Criterion, InformationCriterion, Scalar
from jaxsel.regression.linear.sweep import SweepState, eliminate_pivot
from jaxsel.regression.penalized.lasso import lasso_slopes
from jaxsel.regression.search.greedy import GreedySearch, Walk
from jaxsel.regression.space import ModelSpace
from jaxsel.survey.designs.base import Design
from jaxsel.survey.frame import Frame
from jaxsel.survey.greg import Greg, Moments


class _ForwardPath(NamedTuple):
    """The models of a forward search without a stopping rule, beginning with the initial model."""

    residual: Float[Array, " models"]
    columns: Bool[Array, "models columns"]
    slopes: Float[Array, "models columns"]
    is_reached: Bool[Array, " models"]


def _compute_forward_path(
    search: GreedySearch, moments: Moments, criterion: Criterion, full_variance: Scalar
) -> _ForwardPath:
    table = moments.correlations

    def take_step(state: Walk, _: None) -> tuple[Walk, _ForwardPath]:
        model = _ForwardPath(state.swept.matrix[-1, -1], state.swept.columns, state.swept.slopes, state.moved)
        unscored_state = state._replace(score=jnp.full_like(state.score, jnp.inf))
        return search.step(unscored_state, table, criterion, full_variance), model

    return lax.scan(take_step, search.start(table), length=len(search.space.widths) + 1)[1]


def _compute_total_gaps(frame: Frame, moments: Moments) -> Float[Array, " columns"]:
    """Compute the population total minus the weighted sample total of each standardised column."""
    differences = frame.totals - moments.gram[0, :-1]
    return (differences[1:] - moments.centre[:-1] * differences[0]) * moments.inverse_norms[:-1]


def _compute_null_model_error(frame: Frame, moments: Moments) -> Scalar:
    table = moments.correlations
    return Greg(moments, SweepState(table.matrix, jnp.zeros(len(table.matrix) - 1, bool))).total(frame) - frame.total


def _compute_path_errors(frame: Frame, moments: Moments, path: _ForwardPath, ridge: Array) -> Float[Array, " models"]:
    """Compute the error of each model's ridge GREG total, with one elimination of the columns in entry order."""
    table = moments.correlations
    gaps = _compute_total_gaps(frame, moments)
    order = jnp.argsort(-path.columns.sum(0))
    penalties = jnp.append(jnp.broadcast_to(ridge, gaps.shape), 0).astype(gaps.dtype)

    # `cholesky` is avoided because two concurrent batched LAPACK calls can deadlock the CPU thread pool.
    def eliminate_column(system: Array, column: Array) -> tuple[Array, Array]:
        is_used = path.columns[-1, column]
        row = prevent_fusion(jnp.where(is_used, system[column], 0))
        ratio = row / jnp.where(is_used, row[column], 1)
        return eliminate_pivot(system, row[:-2], ratio), row[-2] * ratio[-1]

    system = jnp.column_stack([(table.matrix + jnp.diag(penalties))[:-1], gaps])
    gains = jnp.where(path.columns[:, order], lax.scan(eliminate_column, system, order)[1], 0).sum(1)
    return _compute_null_model_error(frame, moments) + jnp.sqrt(table.total_squares) * gains


class Risk(eqx.Module):
    """A mean squared error over a fixed set of samples (common random numbers)."""

    frame: Frame
    design: Design
    space: ModelSpace
    key: PRNGKeyArray
    replicates: int = eqx.field(static=True, default=1000)
    batch: int = eqx.field(static=True, default=16)

    def _draw_moments(self, key: PRNGKeyArray) -> Moments:
        sample = self.design.draw(key)
        rows = self.frame.take(sample.rows)
        return Moments.from_rows(self.frame, rows, sample.astype(rows.dtype).weights)

    @abstractmethod
    def squared_error(self, key: PRNGKeyArray, *parameters: Any, **keywords: Any) -> Scalar:
        """Compute the squared error on the sample that `key` draws."""

    @abstractmethod
    def _build_arguments(self, penalties: Array, temperature: Array) -> tuple[Any, ...]:
        """Convert the penalty vector that `tune` optimises to the arguments of `squared_error`."""

    def summed(self, parameters: tuple[Any, ...], indices: Int[Array, " batch"], counts: Array) -> Scalar:
        """Compute a weighted sum of the squared errors of some replicates.

        Args:
            parameters: The arguments of `squared_error` after the key.
            indices: The replicate indices.
            counts: The weight of each replicate.

        Returns:
            The weighted sum.
        """
        errors = jax.vmap(lambda key: self.squared_error(key, *parameters))(derive_keys(self.key, indices))
        return (errors * counts).sum()


class SmoothRisk(Risk):
    """The smooth risk of forward selection followed by a ridge GREG. Every call uses the same samples.

    Args:
        frame: The population.
        design: The sampling design.
        space: The model space to search.
        key: The random key of the samples.
        replicates: The number of samples.
        batch: The number of samples in one vectorised batch.
    """

    def _build_arguments(self, penalties: Array, temperature: Array) -> tuple[Any, ...]:
        k, ridge, weight = penalties
        return CoefficientPenalty(InformationCriterion(k), weight), ridge, temperature

    def squared_error(
        self,
        key: PRNGKeyArray,
        criterion: Criterion,
        ridge: Array,
        temperature: Array,
        order_by: Criterion | None = None,
    ) -> Scalar:
        """Compute the expected squared error on one sample.

        Args:
            key: The random key of the sample.
            criterion: The criterion that determines the stopping probabilities.
            ridge: One penalty, or one for each column.
            temperature: The scale of the sigmoid, in the criterion's units.
            order_by: The criterion that determines the entry order of the terms. Defaults to `criterion`.

        Returns:
            The squared error, averaged over the stopping point.
        """
        moments = self._draw_moments(key)
        table = moments.correlations
        full_variance = table.residual_variance(table.fitted(True))
        ordering = jax.tree.map(
            lambda leaf: lax.stop_gradient(leaf) if eqx.is_array(leaf) else leaf, order_by or criterion
        )
        path = _compute_forward_path(GreedySearch(self.space), moments, ordering, full_variance)
        scores = criterion.scores(table.fit(path.residual, path.columns.sum(1), path.slopes, full_variance))
        # Sums of logarithms keep the gradient finite where a probability is 0.
        log_continue_probabilities = jnp.cumsum(jax.nn.log_sigmoid((scores[:-1] - scores[1:]) / temperature))
        reach_probabilities = jnp.where(path.is_reached, jnp.exp(jnp.append(0, log_continue_probabilities)), 0)
        stop_probabilities = reach_probabilities - jnp.append(reach_probabilities[1:], 0)
        errors = _compute_path_errors(self.frame, moments, path, ridge)
        return (stop_probabilities * errors**2).sum().astype(table.matrix.dtype)

    def __call__(
        self, criterion: Criterion, ridge: Any = 0.0, temperature: Any = 1.0, order_by: Criterion | None = None
    ) -> Scalar:
        """Compute the mean squared error, differentiable in the arrays of `criterion`, `ridge` and `temperature`.

        Args:
            criterion: The criterion that determines the stopping probabilities.
            ridge: One penalty, or one for each column.
            temperature: The scale of the sigmoid, in the criterion's units.
            order_by: The criterion that determines the entry order of the terms. Defaults to `criterion`. The order is
                independent of k if every term has one column. If it depends on a parameter, the risk has a small
                discontinuity wherever two terms swap. A fixed `order_by` removes those discontinuities.

        Returns:
            The mean over the replicates.
        """
        parameters = criterion, to_parameter_array(ridge), to_parameter_array(temperature), order_by
        return _compute_mean_risk_jit(parameters, risk=self)


class LassoRisk(Risk):
    """The risk of the lasso or elastic-net GREG. Every call uses the same samples.

    Args:
        frame: The population.
        design: The sampling design.
        space: The model space. Forced-in terms have no lasso penalty, and forced-out terms are not fitted.
        key: The random key of the samples.
        replicates: The number of samples.
        batch: The number of samples in one vectorised batch.
    """

    def _build_arguments(self, penalties: Array, temperature: Array) -> tuple[Any, ...]:
        return tuple(penalties)

    def squared_error(self, key: PRNGKeyArray, lasso: Array, ridge: Array) -> Scalar:
        """Compute the squared error on one sample.

        Args:
            key: The random key of the sample.
            lasso: The penalty on absolute standardised slopes: one non-negative value, or one for each term.
            ridge: The penalty on squared standardised slopes: one value, or one for each column.

        Returns:
            The squared error of the total.
        """
        frame = self.frame
        space = self.space
        moments = self._draw_moments(key)
        table = moments.correlations
        is_forced, is_allowed = (terms[space.column_terms] for terms in (space.forced_in, ~space.forced_out))
        factors = jnp.where(is_forced, 0, jnp.broadcast_to(lasso, len(space.widths))[space.column_terms])
        slopes = lasso_slopes(table, 1.0, ridge, factors, is_allowed)
        gain = jnp.sqrt(table.total_squares) * (_compute_total_gaps(frame, moments) * slopes).sum()
        return ((_compute_null_model_error(frame, moments) + gain) ** 2).astype(table.matrix.dtype)

    def __call__(self, lasso: Any, ridge: Any = 0.0) -> Scalar:
        """Compute the mean squared error, differentiable in both penalties.

        Args:
            lasso: The penalty on absolute standardised slopes: one non-negative value, or one for each term.
            ridge: The penalty on squared standardised slopes: one value, or one for each column.

        Returns:
            The mean over the replicates.
        """
        lasso = to_parameter_array(lasso)
        term_count = len(self.space.widths)
        if lasso.shape not in {(), (term_count,)}:
            raise InputError(f"lasso has shape {lasso.shape}. Give one value, or one for each of {term_count} terms.")
        return _compute_mean_risk_jit((lasso, to_parameter_array(ridge)), risk=self)


def _average_over_batches(term: Any, risk: Risk) -> Any:
    """Average `term(indices, counts)` over the replicates, one batch at a time."""

    def evaluate_batch(batch: Array | int) -> Any:
        indices = batch * risk.batch + jnp.arange(risk.batch)
        return term(indices, (indices < risk.replicates).astype(risk.frame.table.dtype) / risk.replicates)

    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(evaluate_batch, 0))
    batch_count = -(-risk.replicates // risk.batch)
    return lax.fori_loop(0, batch_count, lambda batch, total: jax.tree.map(jnp.add, total, evaluate_batch(batch)), zero)


@eqx.filter_custom_jvp
def _compute_mean_risk(parameters: tuple[Any, ...], *, risk: Risk) -> Scalar:
    return _average_over_batches(lambda *batch: risk.summed(parameters, *batch), risk)


@_compute_mean_risk.def_jvp
def _compute_mean_risk_jvp(primals: tuple[Any], tangents: tuple[Any], *, risk: Risk) -> tuple[Scalar, Scalar]:
    """Accumulate the gradient per batch in the forward pass, so that reverse mode stores nothing per replicate."""
    value, gradient = _average_over_batches(
        lambda *batch: eqx.filter_value_and_grad(risk.summed)(primals[0], *batch), risk
    )
    leaves = (jax.tree.leaves(tree, is_leaf=lambda leaf: leaf is None) for tree in (gradient, tangents[0]))
    pairs = [(left, right) for left, right in zip(*leaves, strict=True) if left is not None and right is not None]
    tangent_out = sum(((derivative * tangent).sum() for derivative, tangent in pairs), 0 * value)
    return value, tangent_out.astype(value.dtype)


_compute_mean_risk_jit = eqx.filter_jit(_compute_mean_risk)
