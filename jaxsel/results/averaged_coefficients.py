"""The coefficients, the draws and the predictions of an average."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import issparse

from jaxsel._analysis import prediction
from jaxsel._analysis.averaged_intervals import compute_coefficient_intervals, compute_prediction_intervals
from jaxsel._core.errors import InputError, validate_integer
from jaxsel._inputs.averaging_options import MAX_SEED, AveragingOptions
from jaxsel._inputs.elections.draws import MAX_DRAW_COUNT
from jaxsel._inputs.prediction_options import build_prediction_options
from jaxsel._inputs.problem import Problem
from jaxsel._io.read import to_dataframe
from jaxsel._runtime.entry_points import entry_point
from jaxsel._runtime.precision import compute_context
from jaxsel.regression.averaging.chains import SampledPosterior
from jaxsel.regression.averaging.posteriors import Marginals, ModelPosterior
from jaxsel.regression.posterior import Draws

INTERVAL_DRAW_COUNT = 20_000
"""With this many draws, a bound of a 95% interval has a Monte Carlo error of about 2% of a standard error."""

_MAX_DRAW_ELEMENTS = 10**8
_DEFAULT_DRAW_COUNT = 10_000


class AveragedCoefficients:
    """The members of `Average` that depend on the coefficients of its models."""

    inclusion: pd.Series

    def __init__(self, problem: Problem, posterior: ModelPosterior, options: AveragingOptions) -> None:
        self._problem = problem
        self._posterior = posterior
        self._sample = posterior if isinstance(posterior, SampledPosterior) else None
        self._options = options
        self._coefficient_index = pd.Index(problem.coefficient_names, name="column")

    @cached_property
    @entry_point("Averaging coefficients")
    @compute_context()
    def _marginals(self) -> Marginals:
        return self._posterior.compute_marginals()

    @property
    def coef(self) -> pd.Series:
        """The averaged coefficients. A model without a column contributes 0 to its coefficient."""
        return pd.Series(self._marginals.mean, self._coefficient_index, name="coef", copy=True)

    @property
    @entry_point("Averaging coefficients")
    @compute_context()
    def covariance(self) -> pd.DataFrame:
        """The covariance matrix of `coef`, including model uncertainty. It is limited to 2,000 columns."""
        index = self._coefficient_index
        return pd.DataFrame(self._posterior.moments.covariance, index, index, copy=True)

    @property
    def se(self) -> pd.Series:
        """The standard errors of `coef`, including model uncertainty."""
        return pd.Series(np.sqrt(self._marginals.variance), self._coefficient_index, name="se")

    @entry_point("Drawing")
    @compute_context()
    def _draw_arrays(self, count: int, seed: int) -> Draws:
        """Draw as `draws` does. `coef` is an array, which is sparse for a wide table."""
        return self._posterior.draw(validate_integer("seed", seed, 0, MAX_SEED), count)

    @cached_property
    def _interval_draws(self) -> Draws:
        return self._draw_arrays(INTERVAL_DRAW_COUNT, self._options.seed)

    @cached_property
    def coef_table(self) -> pd.DataFrame:
        """`coef` and `se`, with central intervals and the probability that each coefficient is nonzero."""
        lower, upper = compute_coefficient_intervals(self._interval_draws, self._options.level)
        column_inclusion = self.inclusion.to_numpy()[self._problem.space.column_terms]
        inclusion = np.append(np.ones(int(self._problem.formula.intercept)), column_inclusion)
        table = self.coef.to_frame().assign(se=self.se, lower=lower, upper=upper, inclusion=inclusion)
        return table.assign(mc_error=self._sample.coef_error) if self._sample else table

    def draws(self, count: int | None = None, seed: int = 0) -> Draws:
        """Draw from the averaged posterior: first a model, then its coefficients and sigma.

        Args:
            count: The number of draws. The default is 10,000, or fewer above 10,000 coefficients.
            seed: The random seed.

        Returns:
            The draws. A coefficient that is not in the model of a draw is 0.
        """
        names = list(self._coefficient_index)
        max_count = _MAX_DRAW_ELEMENTS // max(len(names), 1)
        count = min(_DEFAULT_DRAW_COUNT, max_count) if count is None else count
        if (count := validate_integer("The number of draws", count, 1, MAX_DRAW_COUNT)) > max_count:
            raise InputError(f"With {len(names):,} coefficients, count must be at most {max_count:,}, not {count:,}.")
        coef, sigma = self._draw_arrays(count, seed)
        return Draws(pd.DataFrame(coef.toarray() if issparse(coef) else coef, columns=names, copy=False), sigma)

    def _predict_means(self, rows: prediction.EncodedRows) -> np.ndarray:
        return rows.x @ self._marginals.mean + rows.offset

    @entry_point("Predicting")
    def predict(
        self, data: Any, interval: str | None = None, *, level: float | None = None, weights: Any = None
    ) -> Any:
        """Predict the mean response, averaged over the models. In the binomial family it is the event probability.

        Args:
            data: A table with the variables of the terms and offsets. A row with a missing value gets NaN.
            interval: "confidence" for an interval of the mean. "prediction" for an interval of a new response, in
                least squares or the Poisson family.
            level: The probability of the interval. The default is the `level` passed to `average`.
            weights: The precision weights or exposures of the new rows, for a prediction interval. If the fit had
                such weights, the default is the column of `data` with their name.

        Returns:
            A Series of predicted means or, with `interval`, a table with `fit`, `lower` and `upper`.
        """
        problem, table = self._problem, to_dataframe(data)
        options = build_prediction_options(problem, table, interval, level, weights, self._options.level)
        rows = prediction.encode_complete_rows(problem, table)
        values = np.full((len(table), 3), np.nan)
        values[rows.is_complete, 0] = self._predict_means(rows)
        if interval is None:
            return pd.Series(values[:, 0], table.index, name=problem.formula.response_label)
        values[rows.is_complete, 1:] = compute_prediction_intervals(
            problem, rows, self._interval_draws, options, self._options.seed
        ).T
        return pd.DataFrame(values, table.index, ["fit", "lower", "upper"])
