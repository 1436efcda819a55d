"""Statistics: functions of weights and data.

To first order a smooth statistic varies like the weighted total of its derivative in each row's weight (Demnati and
Rao, 2004). Those derivatives, its influence values, are all that a linearized variance needs. A domain's statistic is
the same function with no weight outside the domain.
"""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Float, Int

from jaxsel._runtime.arrays import Array, segment_sum, use_numpy, xp
from jaxsel._runtime.kernels import kernel
from jaxsel._runtime.modules import Module
from jaxsel.survey.calibration import RowVector

Values = Float[Array, "rows variables"]
DomainVector = Float[Array, " domains"]


class Domains(Module):
    """Groups of rows that each get an estimate.

    Attributes:
        of_row: Each row's domain, numbered from 0, or `count` if it is in none. None puts every row in one.
        count: The number of domains.
    """

    of_row: Int[Array, " rows"] | None = None
    count: int = eqx.field(static=True, default=1)


def sum_by_domain(domains: Domains, values: RowVector) -> DomainVector:
    """Sum `values` over the rows of each domain."""
    return values.sum()[None] if domains.of_row is None else segment_sum(values, domains.of_row, domains.count)


def broadcast_domain_values(domains: Domains, values: Array) -> Array:
    """Give each row its domain's entry of `values`. A row in no domain gets the last entry."""
    return values[0] if domains.of_row is None else xp.take(values, domains.of_row, axis=0, mode="clip")


class Statistic(Module):
    """The base class of differentiable statistics. A subclass implements `__call__`, which JAX differentiates."""

    @abstractmethod
    def __call__(self, weights: RowVector, values: Values) -> Float[Array, ""]:
        """Compute the statistic.

        Args:
            weights: One for each row; 0 outside the domain.
            values: A column for each of the formula's responses.

        Returns:
            One number.
        """

    def denominator(self, values: Values) -> Array | float:
        """Compute each row's contribution to the denominator total of a ratio.

        Args:
            values: As for `__call__`.

        Returns:
            A number for each row, or by default 1 for all.
        """
        return 1.0

    def by_domain(self, weights: RowVector, values: Values, domains: Domains) -> DomainVector:
        """Compute the statistic in every domain.

        Args:
            weights: One for each row.
            values: As for `__call__`.
            domains: The domains.

        Returns:
            A number for each domain.
        """
        with use_numpy(False):
            result = _differentiate_by_domain(self, weights, values, domains)[0]
        return xp.asarray(result)

    def influence(self, weights: RowVector, values: Values, domains: Domains) -> RowVector:
        """Linearize the statistic.

        Args:
            weights: One for each row.
            values: As for `__call__`.
            domains: The domains.

        Returns:
            For each row, the derivative of its domain's statistic in its weight.
        """
        with use_numpy(False):
            result = _differentiate_by_domain(self, weights, values, domains)[1]
        return xp.asarray(result)


@kernel()
def _differentiate_by_domain(
    statistic: Statistic, weights: Array, values: Array, domains: Domains
) -> tuple[Array, Array]:
    def add_domain(influence: Array, domain: Array) -> tuple[Array, Array]:
        is_inside = jnp.ones(len(weights), bool) if domains.of_row is None else domains.of_row == domain
        # Rows outside the domain copy a member's values, because a weight of 0 would not cancel a NaN or infinity.
        domain_values = jnp.where(is_inside[:, None], values, values[is_inside.argmax()])
        value, slopes = jax.value_and_grad(lambda point: statistic(point, domain_values))(weights * is_inside)
        return jnp.where(is_inside, slopes, influence), value

    influence, estimates = jax.lax.scan(add_domain, jnp.zeros_like(weights), jnp.arange(domains.count))
    return estimates, influence


class Function(Statistic):
    """A statistic defined by a function of weights and values."""

    function: Callable[[Any, Any], Any] = eqx.field(static=True)

    def __call__(self, weights: RowVector, values: Values) -> Any:
        return self.function(weights, values)


class Total(Statistic):
    """The weighted sum of the first variable."""

    def __call__(self, weights: RowVector, values: Values) -> Float[Array, ""]:
        return self.by_domain(weights, values, Domains())[0]

    def by_domain(self, weights: RowVector, values: Values, domains: Domains) -> DomainVector:
        return sum_by_domain(domains, weights * values[:, 0])

    def influence(self, weights: RowVector, values: Values, domains: Domains) -> RowVector:
        return values[:, 0]


class Ratio(Statistic):
    """The total of the first variable divided by that of the second."""

    def __call__(self, weights: RowVector, values: Values) -> Float[Array, ""]:
        return self.by_domain(weights, values, Domains())[0]

    def denominator(self, values: Values) -> Array | float:
        return values[:, 1]

    def by_domain(self, weights: RowVector, values: Values, domains: Domains) -> DomainVector:
        denominators = sum_by_domain(domains, weights * self.denominator(values))
        return sum_by_domain(domains, weights * values[:, 0]) / denominators

    def influence(self, weights: RowVector, values: Values, domains: Domains) -> RowVector:
        denominator = self.denominator(values)
        ratios = broadcast_domain_values(domains, self.by_domain(weights, values, domains))
        residuals = values[:, 0] - ratios * denominator
        return residuals / broadcast_domain_values(domains, sum_by_domain(domains, weights * denominator))


class Mean(Ratio):
    """The total of the first variable divided by the sum of the weights."""

    def denominator(self, values: Values) -> Array | float:
        return 1.0


class Estimand(Module):
    """The quantity to estimate, as a variance method receives it.

    Attributes:
        statistic: The function.
        values: The data that it reads.
        domains: The groups of rows that each get an estimate.
        reference: A domain whose estimate is subtracted from that of every domain, or None.
    """

    statistic: Statistic
    values: Values
    domains: Domains = eqx.field(default_factory=Domains)
    reference: int | None = eqx.field(static=True, default=None)

    def estimates(self, weights: RowVector) -> DomainVector:
        """Compute the estimates.

        Args:
            weights: Calibrated weights.

        Returns:
            One for each domain.
        """
        result = self.statistic.by_domain(weights, self.values, self.domains)
        return result if self.reference is None else result - result[self.reference]

    def influence(self, weights: RowVector) -> RowVector:
        """Linearize the statistic, before any reference is subtracted.

        Args:
            weights: Calibrated weights.

        Returns:
            For each row, the derivative of its domain's statistic in its weight.
        """
        return self.statistic.influence(weights, self.values, self.domains)


def add_reference_sums(estimand: Estimand, sums: DomainVector) -> DomainVector:
    """Add the reference domain's sum, if any, so that each sum covers all rows that its estimate reads."""
    return sums if estimand.reference is None else sums + sums[estimand.reference]
