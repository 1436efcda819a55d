"""Model selection criteria. A lower score is better.

Most have the form `-2 log likelihood + penalty`. For least squares the first term is `n log(RSS / n)`, as in R's
`step`, which omits a constant common to all models.
"""

from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool, Float

from jaxsel._runtime.arrays import Array, Parameter, is_using_numpy, to_parameter_array, use_numpy, xp
from jaxsel._runtime.kernels import kernel
from jaxsel._runtime.modules import Module
from jaxsel._runtime.padding import pad_axis, round_up_to_power_of_two

Scalar = Float[Array, ""]
ByModel = Float[Array, "..."]


class Fit(NamedTuple):
    """The statistics of a fitted model that a criterion can read.

    For a batch of models, `rss`, `rank`, `deviance` and `slopes` have leading axes that broadcast.

    Attributes:
        n: The number of rows.
        rss: The residual sum of squares, or the deviance for a non-Gaussian family.
        rank: The number of coefficients, including the intercept.
        slopes: The slopes of the standardised response on the standardised columns; 0 for an excluded column.
        slope_units: Scale factors such that `slopes * slope_units` is in the units of the data.
        null_variance: The residual variance of the null model.
        full_variance: The residual variance of the full model.
        deviance: The deviance, for a family with known dispersion. None for least squares.
    """

    n: Scalar
    rss: ByModel
    rank: ByModel
    slopes: Float[Array, "... columns"]
    slope_units: Float[Array, " columns"]
    null_variance: Scalar
    full_variance: Scalar
    deviance: ByModel | None = None

    @property
    def lack_of_fit(self) -> ByModel:
        """`-2 log likelihood` up to a constant: `deviance` if it is set, otherwise `n log(RSS / n)`."""
        return self.n * xp.log(self.rss / self.n) if self.deviance is None else self.deviance


class Criterion(Module):
    """Base class of criteria. A subclass implements `__call__` for a single model, using `jax.numpy`.

    Attributes:
        is_monotone: Whether the score is independent of the slopes and non-decreasing in `rss` and `rank`. An exact
            search can prune only if this is True.
        needs_full_model: Whether the score reads `full_variance`. If so, too few rows to fit the full model is an
            error.
        broadcasts: Whether `__call__` accepts a batch of models, in both NumPy and JAX, as the built-in criteria do.
    """

    is_monotone: ClassVar[bool] = False
    needs_full_model: ClassVar[bool] = False
    broadcasts: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # An overridden `__call__` does not inherit `broadcasts`.
        if "__call__" in vars(cls) and "broadcasts" not in vars(cls):
            cls.broadcasts = False

    @abstractmethod
    def __call__(self, fit: Fit) -> ByModel:
        """Score one model.

        Args:
            fit: The statistics of the model.

        Returns:
            The score. Lower is better.
        """

    def scores(self, fits: Fit) -> ByModel:
        """Score one model or a batch of models.

        Args:
            fits: The statistics of the models, batched along leading axes.

        Returns:
            The score of each model.
        """
        return self(fits) if self.broadcasts else _score_with_vmap(self, fits)

    def reads_slopes(self) -> Bool[Array, ""] | bool:
        """Return whether a search must compute the slopes of each candidate model.

        Returns:
            False if the score is independent of the slopes.
        """
        return not self.is_monotone

    def strictness(self, n: ByModel) -> ByModel | None:
        """Return the penalty per coefficient. A forward search with a lower penalty extends the same path.

        Args:
            n: The number of rows.

        Returns:
            `k` if the score has the form `n log(RSS / n) + k * rank`, otherwise None.
        """
        return None

    def reported(self, score: ByModel) -> ByModel:
        """Convert a score to its conventional form for display.

        Args:
            score: A value returned by `__call__`.

        Returns:
            The value to display.
        """
        return score


@kernel()
def _score_batch(criterion: Criterion, shared: Fit, batched_fields: dict[str, Any]) -> Float[Array, " models"]:
    return jax.vmap(lambda model_fields: criterion(shared._replace(**model_fields)))(batched_fields)


def _score_with_vmap(criterion: Criterion, fits: Fit) -> ByModel:
    """Batch a single-model criterion. It is compiled on either engine, because it may call `jax.numpy`."""
    shape = np.broadcast_shapes(np.shape(fits.rss), np.shape(fits.rank))
    model_count = int(np.prod(shape))
    trailing_shapes = {"rss": (), "rank": (), "slopes": fits.slopes.shape[-1:]}
    trailing_shapes |= {} if fits.deviance is None else {"deviance": ()}
    batched_fields = {
        name: xp.broadcast_to(getattr(fits, name), shape + trailing_shape).reshape(model_count, *trailing_shape)
        for name, trailing_shape in trailing_shapes.items()
    }
    shared = fits._replace(**dict.fromkeys(batched_fields))
    if not is_using_numpy():
        return _score_batch(criterion, shared, batched_fields).reshape(shape)
    batched_fields = {
        name: pad_axis(values, round_up_to_power_of_two(model_count, 64)) for name, values in batched_fields.items()
    }
    with use_numpy(False):
        return np.asarray(_score_batch(criterion, shared, batched_fields))[:model_count].reshape(shape)


class InformationCriterion(Criterion):
    """`n log(RSS / n) + (k + per_log_n * log n) * rank`, as in R's `step`. AIC is (2, 0) and BIC is (0, 1).

    Args:
        k: The constant penalty per coefficient.
        per_log_n: The multiple of `log n` added to that penalty.
    """

    k: Parameter = eqx.field(converter=to_parameter_array)
    per_log_n: Parameter = eqx.field(converter=to_parameter_array, default=0.0)
    is_monotone: ClassVar[bool] = True
    broadcasts: ClassVar[bool] = True

    def __call__(self, fit: Fit) -> ByModel:
        return fit.lack_of_fit + self.strictness(fit.n) * fit.rank

    def strictness(self, n: ByModel) -> ByModel:
        return (self.k + self.per_log_n * xp.log(n)).astype(xp.result_type(n, xp.float32))


def extended_bic(columns: int, gamma: float = 1.0) -> InformationCriterion:
    """Build EBIC: BIC plus `2 gamma log(columns)` per coefficient (Chen and Chen, 2012).

    The extra penalty corrects for multiplicity: the best of many noise columns fits much better than a typical one.

    Args:
        columns: The number of candidate columns.
        gamma: The weight of the extra penalty, from 0 (BIC) to 1.

    Returns:
        The criterion.
    """
    return InformationCriterion(2 * gamma * np.log(max(columns, 1)), 1.0)


class CorrectedPenalty(Criterion):
    """An information criterion whose penalty is multiplied by `n / (n - rank - 1)`, similarly to AICc.

    The expected decrease in `n log(RSS / n)` from a noise column grows by that factor, so a constant penalty cannot
    stop a search whose rank is a large fraction of `n`.

    Args:
        base: The criterion to correct.
    """

    base: InformationCriterion
    is_monotone: ClassVar[bool] = True
    broadcasts: ClassVar[bool] = True

    def __call__(self, fit: Fit) -> ByModel:
        return fit.lack_of_fit + self.base.strictness(fit.n) * fit.rank * fit.n / xp.maximum(fit.n - fit.rank - 1, 0)


class CorrectedAIC(Criterion):
    """AIC plus `2 m (m + 1) / (n - m - 1)` (Hurvich and Tsai, 1989); infinite if `n <= m + 1`.

    `m` is the number of parameters: the coefficients and, for least squares, the residual variance.
    """

    is_monotone: ClassVar[bool] = True
    broadcasts: ClassVar[bool] = True

    def __call__(self, fit: Fit) -> ByModel:
        parameter_count = fit.rank + (fit.deviance is None)
        denominator = xp.maximum(fit.n - parameter_count - 1, 0)
        return fit.lack_of_fit + 2 * fit.rank + 2 * parameter_count * (parameter_count + 1) / denominator


class MallowsCp(Criterion):
    """`RSS / s^2 - n + 2 * rank`, with `s^2` from the full model (Mallows, 1973)."""

    is_monotone: ClassVar[bool] = True
    needs_full_model: ClassVar[bool] = True
    broadcasts: ClassVar[bool] = True

    def __call__(self, fit: Fit) -> ByModel:
        return fit.rss / fit.full_variance - fit.n + 2 * fit.rank


class AdjustedR2(Criterion):
    """One minus the adjusted R^2, so that lower is better."""

    is_monotone: ClassVar[bool] = True
    broadcasts: ClassVar[bool] = True

    def __call__(self, fit: Fit) -> ByModel:
        return fit.rss / xp.maximum(fit.n - fit.rank, 0) / fit.null_variance

    def reported(self, score: ByModel) -> ByModel:
        return 1 - score


class CoefficientPenalty(Criterion):
    """A base criterion plus `weight * sum |slope|` over the standardised slopes (King and Slud).

    Args:
        base: The criterion to add the penalty to.
        weight: The penalty per unit of absolute slope.
    """

    base: Criterion
    weight: Parameter = eqx.field(converter=to_parameter_array)

    def __call__(self, fit: Fit) -> ByModel:
        return self.base(fit) + self.weight.astype(fit.slopes.dtype) * xp.abs(fit.slopes).sum(-1)

    @property
    def needs_full_model(self) -> bool:  # type: ignore[override]
        return self.base.needs_full_model

    @property
    def broadcasts(self) -> bool:  # type: ignore[override]
        return self.base.broadcasts

    def reads_slopes(self) -> Bool[Array, ""] | bool:
        return self.base.reads_slopes() | (self.weight != 0)

    def strictness(self, n: ByModel) -> ByModel | None:
        k = self.base.strictness(n)
        return None if k is None else xp.where(self.weight == 0, k, xp.nan)

    def reported(self, score: ByModel) -> ByModel:
        return self.base.reported(score)


class QuadraticCriterion(Criterion):
    """Applies `base` to the quadratic approximation of a deviance, whose RSS equals that deviance up to a constant."""

    base: Criterion
    is_monotone: ClassVar[bool] = True
    broadcasts: ClassVar[bool] = True

    def __call__(self, fit: Fit) -> ByModel:
        return self.base.scores(fit._replace(deviance=fit.rss))


CRITERIA: dict[str, Criterion] = {
    "aic": InformationCriterion(2.0),
    "aicc": CorrectedAIC(),
    "bic": InformationCriterion(0.0, 1.0),
    "cp": MallowsCp(),
    "adjr2": AdjustedR2(),
}
