"""The lasso and the elastic net as working models.

The lasso slopes b also solve a ridge regression whose penalty on column j is `ridge + lasso / |b_j|`. The calibration
weights of that regression define the lasso GREG (McConville, Breidt, Lee and Moisen, 2017).
"""

import equinox as eqx
from jaxtyping import Bool

from jaxsel._runtime.arrays import Array, Parameter, to_parameter_array, xp
from jaxsel.regression.linear.sweep import Correlations
from jaxsel.regression.penalized.lasso import lasso_slopes
from jaxsel.survey.working_models.choice import Choice, WorkingModel


def build_lasso_choice(slopes: Array, lasso: Parameter, ridge: Parameter = 0.0) -> Choice:
    """Build the ridge regression whose solution is the lasso's `slopes`. `lasso` may differ by column."""
    is_active = slopes != 0
    return Choice(
        is_active, xp.where(is_active, ridge + lasso / xp.where(is_active, xp.abs(slopes), 1), 0).astype(slopes.dtype)
    )


class LassoModel(WorkingModel):
    """Calibrate on the columns that the lasso selects, with a ridge of `ridge + lasso / abs(slope)` on each.

    Args:
        columns: A mask of the candidate columns.
        lasso: The penalty on absolute standardised slopes, relative to half the mean weighted squared residual.
        ridge: The penalty on squared standardised slopes. A positive value gives the elastic net.
        unpenalised: A mask of the columns that have no lasso penalty.
    """

    columns: Bool[Array, " columns"]
    lasso: Parameter = eqx.field(converter=to_parameter_array)
    ridge: Parameter = eqx.field(converter=to_parameter_array, default=0.0)
    unpenalised: Parameter = False

    @property
    def factors(self) -> Array:
        """The multiplier of each column's lasso penalty."""
        return 1 - xp.asarray(self.unpenalised).astype(xp.int8)

    def __call__(self, table: Correlations) -> Choice:
        slopes = lasso_slopes(table, self.lasso, self.ridge, self.factors, self.columns)
        choice = build_lasso_choice(slopes, self.lasso * self.factors, self.ridge)
        return choice._replace(columns=choice.columns | (self.columns & self.unpenalised))
