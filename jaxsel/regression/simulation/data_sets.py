"""Simulated data sets with known coefficients, and the loss of coefficients that are fitted to one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Float, Int, PRNGKeyArray

from jaxsel._runtime.arrays import Array, get_namespace, matmul
from jaxsel._runtime.devices import is_on_cpu
from jaxsel._runtime.modules import Module
from jaxsel.regression.glm.family import Binomial, Family, Gaussian
from jaxsel.regression.linear.factor import Factor, factorise, factorise_responses

_DATA_STREAM = 2**31
"""Voter i uses `fold_in(key, i)`, so data sets use an index that no voter has."""


class DataSet(NamedTuple):
    """One simulated regression. In a batch, every array has a leading axis of replicates.

    Attributes:
        x: The rows x columns design, without a column of ones.
        y: The response.
        offset: The known part of each row's linear predictor.
        factor: `factorise(x, y - offset)`. None unless the family is Gaussian.
        coef: The true coefficients, with any intercept first.
        sigma: The true standard deviation of the errors. It is 1 unless the family is Gaussian.
        validation_x: The design of an independent validation set. It equals `x` unless the predictors are drawn.
        validation_y: The response of the validation set.
        key: A random key for this replicate, independent of the data.
    """

    x: Any
    y: Any
    offset: Any
    factor: Any
    coef: Any
    sigma: Any
    validation_x: Any
    validation_y: Any
    key: Any


def compute_linear_predictor(x: Float[Array, "rows columns"], coef: Float[Array, "... coefficients"]) -> Array:
    """Multiply by the design. `coef` starts with an intercept if it has more entries than `x` has columns."""
    intercept_count = coef.shape[-1] - x.shape[1]
    return matmul(coef[..., intercept_count:], x.T) + coef[..., :intercept_count].sum(-1, keepdims=True)


def coefficient_loss(data: DataSet, coef: Float[Array, "... coefficients"], family: Family | None = None) -> Array:
    """Compute the loss that `jaxsel.compare` reports. It is differentiable in `coef`.

    Args:
        data: The data set.
        coef: Fitted coefficients, with any intercept first, or a batch of them.
        family: The family of `data`; by default Gaussian.

    Returns:
        `|X (coef - beta)|^2 / sigma^2`. In another family, twice the Kullback-Leibler divergence from the true model.
    """
    if family is None or isinstance(family, Gaussian):
        return (compute_linear_predictor(data.x, coef - data.coef) ** 2).sum(-1) / data.sigma**2
    true_eta = compute_linear_predictor(data.x, data.coef) + data.offset
    eta = compute_linear_predictor(data.x, coef) + data.offset
    means = family.mean(true_eta)
    return (family.unit_deviance(means, eta) - family.unit_deviance(means, true_eta)).sum(-1)


def map_replicates(function: Callable[[Any], Any], batch: Any) -> Any:
    """Map `function` over replicates: in sequence on a CPU, where it may call LAPACK, and otherwise with `vmap`."""
    return jax.lax.map(function, batch) if is_on_cpu() else jax.vmap(function)(batch)


class Simulator(Module):
    """Draws data sets. Replicate i depends only on the key and i.

    Attributes:
        x: The fixed design, or None if the predictors are drawn.
        root: If they are drawn, the lower Cholesky factor of their correlation matrix.
        offset: The offset of each row.
        coef: Rows of true coefficients. Replicate i uses row i modulo their number.
        sigma: The standard deviation of the errors for each row of `coef`.
        family: The family of the response.
        intercept: Whether the models have an intercept.
    """

    x: Float[Array, "rows columns"] | None
    root: Float[Array, "columns columns"] | None
    offset: Float[Array, " rows"]
    coef: Float[Array, "truths coefficients"]
    sigma: Float[Array, " truths"]
    family: Family
    intercept: bool = eqx.field(static=True)

    @property
    def element_count(self) -> int:
        """The approximate number of array elements in one data set."""
        return len(self.offset) * (1 if self.root is None else len(self.root))

    def _draw_rows(self, key: PRNGKeyArray, coef: Array, sigma: Array) -> tuple[Array, Array]:
        x_key, y_key = jax.random.split(key)
        x: Array = self.x
        if self.root is not None:
            x = matmul(jax.random.normal(x_key, (len(self.offset), len(self.root))), self.root.T)
        means = self.family.mean(compute_linear_predictor(x, coef) + self.offset)
        if isinstance(self.family, Gaussian):
            return x, means + sigma * jax.random.normal(y_key, means.shape)
        sample: Callable[..., Array] = jax.random.bernoulli if isinstance(self.family, Binomial) else jax.random.poisson
        return x, sample(y_key, means).astype(means.dtype)

    def draw(self, key: PRNGKeyArray, index: Array) -> DataSet:
        """Draw replicate `index`, without its factor. Its fixed arrays are None until `add_fixed_arrays` adds them."""
        replicate_key = jax.random.fold_in(jax.random.fold_in(key, _DATA_STREAM), index)
        training_key, validation_key, method_key = jax.random.split(replicate_key, 3)
        coef, sigma = (jnp.asarray(truths)[index % len(truths)] for truths in (self.coef, self.sigma))
        x, y = self._draw_rows(training_key, coef, sigma)
        validation_x, validation_y = self._draw_rows(validation_key, coef, sigma)
        data = DataSet(x, y, None, None, coef, sigma, validation_x, validation_y, method_key)
        return data if self.x is None else data._replace(x=None, validation_x=None)

    def add_fixed_arrays(self, data: DataSet) -> DataSet:
        """Add the arrays that all replicates share to one replicate."""
        data = data._replace(offset=self.offset)
        return data if self.x is None else data._replace(x=self.x, validation_x=self.x)

    def draw_batch(self, key: PRNGKeyArray, indices: Int[Array, " batch"]) -> DataSet:
        """Draw the replicates at `indices`, with their factors."""
        batch = jax.vmap(lambda index: self.draw(key, index))(indices)
        if not isinstance(self.family, Gaussian):
            return batch
        responses = batch.y - self.offset
        if self.x is not None:
            return batch._replace(factor=factorise_responses(self.x, responses, intercept=self.intercept))

        def factorise_replicate(rows: tuple[Array, Array]) -> Factor:
            return factorise(*rows, intercept=self.intercept)

        return batch._replace(factor=map_replicates(factorise_replicate, (batch.x, responses)))

    @property
    def has_test_loss(self) -> bool:
        """Whether the loss on new rows has a closed form that differs from the loss on the same rows."""
        return self.root is not None and isinstance(self.family, Gaussian)

    def compute_losses(self, data: DataSet, coef: Float[Array, "methods coefficients"]) -> Array:
        """Return a row for each method: its loss and, if `has_test_loss`, the expected loss on as many new rows."""
        losses = [coefficient_loss(data, coef, self.family)]
        if self.has_test_loss:
            errors = coef - data.coef
            start = int(self.intercept)
            squares = (errors[:, :start] ** 2).sum(1) + (matmul(errors[:, start:], self.root) ** 2).sum(1)
            losses.append(len(self.offset) * squares / data.sigma**2)
        return get_namespace(*losses).stack(losses, axis=1)
