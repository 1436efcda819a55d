"""The logistic GREG (Lehtonen and Veijanen, 1998), as a set of weights.

With m the fitted means of a logistic regression, the number of cases is estimated by

    sum of m over the population + sum d (y - m)

That is a linear GREG on the single column m with its slope fixed at 1. The ridge that gives this slope is the least-
squares slope of y on m, minus 1. The estimator therefore has weights, which also apply to domains and other variables.
"""

from dataclasses import fields, replace
from typing import NamedTuple

from jaxtyping import Bool, Float

from jaxsel._runtime.arrays import Array, dot, matmul, xp
from jaxsel.survey.calibration import RowVector
from jaxsel.survey.designs.sample import Lonely
from jaxsel.survey.folds import Rows, Training, get_row_folds
from jaxsel.survey.frame import Frame
from jaxsel.survey.greg import Moments
from jaxsel.survey.weighting import Weighting
from jaxsel.survey.working_models.choice import Choice, take_first
from jaxsel.survey.working_models.logistic import BINOMIAL, LogisticFit, LogisticModel


class PopulationUnits(NamedTuple):
    """A population's rows.

    Attributes:
        table: Their columns `[1, x, y]` on the frame's scale. y is not read.
        counts: The number of units that each row represents.
    """

    table: Float[Array, "units width"]
    counts: Float[Array, " units"]


def _predict_means(table: Array, coefficients: Array) -> Array:
    return BINOMIAL.mean(matmul(table, xp.pad(coefficients, (0, 1))))


def _calibrate_on_fitted_means(
    rows: Rows, population: PopulationUnits, is_observed: Array, coefficients: Array, lonely: Lonely
) -> Weighting:
    """Calibrate on the population size and on the fitted means. A missing y is replaced by its fitted mean."""
    frame, table, sample, _ = rows
    units, counts = population
    means = _predict_means(table, coefficients)
    y = xp.where(is_observed, frame.centre[-1] + frame.scale[-1] * table[:, -1], means)
    table = xp.column_stack([table[:, 0], means, y])
    totals = xp.stack([frame.totals[0], matmul(counts, _predict_means(units, coefficients))])
    ones = xp.ones(2, table.dtype)
    frame = Frame(table, totals, frame.total, xp.full((1, 1), xp.nan, table.dtype), 0 * ones, ones, True)
    moments = Moments.from_rows(frame, table, sample.weights)
    slope = moments.coefficients(moments.correlations.matrix[-1, :-1])[1]
    choice = Choice(xp.reshape(slope > 0, (1, 1)), xp.reshape(slope - 1, (1, 1)))
    return Weighting.of(Rows(frame, table, sample), moments, choice, lonely=lonely)


class LogisticWeighting(Weighting):
    """A sample that is calibrated on a logistic regression. The columns of its `rows.table` are `[1, m, y]`.

    Attributes:
        source: The rows that the regression was fitted on.
        population: The rows that its fitted means are summed over.
        is_observed: A mask of the sample's rows in which the response is not missing.
        model: The working model, fixed at the selected columns.
        regression: Its fit.
    """

    source: Rows
    population: PopulationUnits
    is_observed: Bool[Array, " rows"]
    model: LogisticModel
    regression: LogisticFit

    @classmethod
    def from_training(
        cls, model: LogisticModel, training: Training, population: PopulationUnits, lonely: Lonely
    ) -> "LogisticWeighting":
        """Fit a model to the full sample and without each fold, and calibrate on the full sample's fit."""
        rows = training.rows
        is_observed = training.weights != 0
        fits = model.fit_each(training)
        full_fit = take_first(fits)
        weighting = _calibrate_on_fitted_means(rows, population, is_observed, full_fit.coefficients, lonely)
        if (split := training.split) is not None:
            fold_coefficients = fits.coefficients[1 + get_row_folds(split, len(rows.table))]
            means = BINOMIAL.mean(dot(rows.table[:, :-1], fold_coefficients))
            held_out = xp.column_stack([rows.table[:, 0], means, weighting.rows.table[:, -1]])
            weighting = replace(weighting, held_out_table=held_out)
        field_values = {field.name: getattr(weighting, field.name) for field in fields(weighting)}
        field_values |= {"source": rows, "population": population, "is_observed": is_observed}
        return cls(**field_values, model=model.on_columns(full_fit.columns), regression=full_fit)

    @property
    def columns(self) -> Bool[Array, " columns"]:
        return self.regression.columns

    @property
    def slopes(self) -> Float[Array, " columns"]:
        return self.regression.coefficients[1:] / self.source.frame.scale[:-1]

    def recalibrate(self, weights: RowVector) -> RowVector:
        rows = self.source._replace(sample=replace(self.source.sample, weights=weights))
        observed_weights = weights * self.is_observed
        fit = self.model.fit(rows, observed_weights, Moments.from_rows(rows.frame, rows.table, observed_weights))
        weighting = _calibrate_on_fitted_means(rows, self.population, self.is_observed, fit.coefficients, self.lonely)
        return weighting.weights
