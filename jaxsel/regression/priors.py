"""Conjugate priors for the full model. Each is a set of pseudo-observations that is appended to the factor."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Float

from jaxsel._core.errors import InputError, quote_names
from jaxsel._runtime.arrays import Array, Parameter, matmul, to_parameter_array, xp
from jaxsel.regression.criteria import Scalar
from jaxsel.regression.linear.factor import Factor


class Evidence(NamedTuple):
    """Pseudo-observations of the centred intercept, standardised slopes and response, and their degrees of freedom."""

    rows: Float[Array, "rows columns+2"]
    df: Scalar | float


class Prior(eqx.Module):
    """A conjugate prior for the full model. To define a custom prior, subclass it and implement `evidence`."""

    @abstractmethod
    def evidence(self, factor: Factor) -> Evidence:
        """Express the prior as pseudo-observations.

        Args:
            factor: The regression that the prior applies to.

        Returns:
            The rows to append to the factor, and the degrees of freedom that they add.
        """

    def for_design(self, names: Sequence[str]) -> "Prior":
        """Validate the prior on the host, and align it with a design.

        Args:
            names: The names of the design's coefficients, intercept first.

        Returns:
            The prior, with its parameters in the order of `names`.
        """
        if not all(np.isfinite(leaf).all() and np.all(leaf > 0) for leaf in vars(self).values() if eqx.is_array(leaf)):
            raise InputError(f"The scale of {type(self).__name__} must be finite and positive.")
        return self


def _build_slope_evidence(precision_root: Array) -> Evidence:
    return Evidence(xp.pad(precision_root, ((0, 0), (1, 1))), len(precision_root))


class GPrior(Prior):
    """Zellner's g-prior: `slopes ~ N(0, g sigma^2 (X'X)^-1)`. It is flat in the intercept and `log sigma`.

    Args:
        g: The ratio of the prior variance to the variance of the least-squares slopes.
    """

    g: Parameter = eqx.field(converter=to_parameter_array)

    def evidence(self, factor: Factor) -> Evidence:
        return _build_slope_evidence(factor.triangle[:-1, :-1] / xp.sqrt(self.g))


class RidgePrior(Prior):
    """Slopes of unit-variance columns are `N(0, (scale * sigma)^2)`. It is flat in the intercept and `log sigma`.

    Args:
        scale: The prior standard deviation of such a slope, in units of sigma.
    """

    scale: Parameter = eqx.field(converter=to_parameter_array)

    def evidence(self, factor: Factor) -> Evidence:
        return _build_slope_evidence(xp.eye(factor.columns) / (self.scale * xp.sqrt(factor.rows)))


class NormalInverseGamma(Prior):
    """`coef ~ N(mean, sigma^2 covariance)` and `sigma^2 ~ InvGamma(shape, scale)`, in the data's units.

    Args:
        mean: The mean of the coefficients, intercept first. For `jaxsel.vote`, a scalar or a mapping by name.
        covariance: A matrix, a diagonal or a scalar. It follows the order of `mean`, unless it has its own names.
        shape: The shape of the inverse gamma distribution.
        scale: The scale of the inverse gamma distribution.
    """

    mean: Float[Array, "..."]
    covariance: Float[Array, "..."]
    shape: Scalar
    scale: Scalar
    names: tuple[str, ...] | None = eqx.field(static=True)

    def __init__(self, mean: Any, covariance: Any, shape: Any, scale: Any) -> None:
        self.names = tuple(mean.keys()) if hasattr(mean, "keys") else None
        if hasattr(covariance, "keys"):
            self.names = self.names or tuple(covariance.keys())
            if set(covariance.keys()) != set(self.names):
                raise InputError(
                    f"The prior's mean has the names {quote_names(self.names)}, but its covariance has "
                    f"{quote_names(covariance.keys())}."
                )
            columns = [covariance[name] for name in self.names]
            covariance = [
                [column[name] for name in self.names] if hasattr(column, "keys") else column for column in columns
            ]
        self.mean = to_parameter_array([mean[name] for name in self.names or ()] if hasattr(mean, "keys") else mean)
        self.covariance, self.shape, self.scale = map(to_parameter_array, (covariance, shape, scale))

    def for_design(self, names: Sequence[str]) -> Prior:
        if self.names is None and (self.mean.ndim or self.covariance.ndim):
            raise InputError(f"Pass the prior's mean by name, as a mapping with the keys {quote_names(names)}.")
        prior_names = list(self.names or names)
        if sorted(prior_names) != sorted(names) or self.covariance.shape not in ((), (len(names),), (len(names),) * 2):
            raise InputError(
                f"The prior covers {quote_names(prior_names)} with a covariance of shape {self.covariance.shape}, "
                f"but the design has {quote_names(names)}."
            )
        order = [prior_names.index(name) for name in names]
        matrix = (
            np.asarray(self.covariance)
            if self.covariance.ndim == 2
            else np.eye(len(names)) * np.asarray(self.covariance)
        )
        is_finite = all(np.isfinite(part).all() for part in (self.mean, matrix, self.shape, self.scale))
        if not (
            is_finite
            and np.allclose(matrix, matrix.T)
            and np.linalg.eigvalsh(matrix)[0] > 0
            and min(self.shape, self.scale) >= 0
        ):
            raise InputError(
                "The prior needs finite values, a positive definite covariance, and no negative shape or scale."
            )
        return NormalInverseGamma(
            np.broadcast_to(self.mean, len(names))[order], matrix[np.ix_(order, order)], self.shape, self.scale
        )

    def evidence(self, factor: Factor) -> Evidence:
        count = factor.columns + factor.intercept
        covariance = self.covariance if self.covariance.ndim == 2 else xp.eye(count) * self.covariance
        origin = factor.coefficients(xp.zeros(factor.columns))
        slopes = xp.diag(factor.scale[-1] / factor.scale[:-1])
        intercept = xp.append(factor.scale[-1] / xp.sqrt(factor.total_weight), -matmul(factor.centre[:-1], slopes))
        units = xp.concatenate([intercept[None], xp.pad(slopes, ((0, 0), (1, 0)))])[1 - factor.intercept :]
        rows = xp.linalg.solve(xp.linalg.cholesky(covariance), xp.column_stack([units, self.mean - origin]))
        scale_row = xp.append(xp.zeros(factor.columns + 1), xp.sqrt(2 * self.scale))
        return Evidence(xp.concatenate([rows, scale_row[None]]) / factor.scale[-1], count + 2 * self.shape)
