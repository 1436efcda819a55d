"""King and Slud's variance of a total under simple random sampling (their equation 11, corrected):

    N^2 (1 - n / N) / n * s^2 * (1 + tr((X'X)^-1 S^2))

X holds the sample's centred columns, `S^2` is their covariance in the population, and `s^2` the residual variance.
"""

from collections.abc import Sequence

from jaxsel._runtime.arrays import matmul, xp
from jaxsel.survey.statistics import Estimand, Mean
from jaxsel.survey.variance.method import Precision, VarianceMethod
from jaxsel.survey.weighting import Weighting


class Naive(VarianceMethod):
    """King and Slud's formula, for the total or mean of the frame's response. It treats the model as fixed."""

    def __call__(self, weighting: Weighting, estimands: Sequence[Estimand]) -> list[Precision]:
        frame = weighting.rows.frame
        moments, swept = weighting.fit
        table = moments.correlations
        inverse_norms = moments.inverse_norms[:-1]
        size = frame.totals[0]
        residual = swept.matrix[-1, -1] - (weighting.ridge * swept.slopes**2).sum()
        df = xp.maximum(table.rows - table.intercept - swept.columns.sum(), 1).astype(residual.dtype)
        error_variance = xp.maximum(residual, 0) * table.total_squares / size / df
        inverse = weighting.least_squares.inverse * inverse_norms[:, None] * inverse_norms
        trace = matmul(inverse.ravel(), frame.covariance.ravel())
        variance = size**2 * xp.maximum(1 - table.rows / size, 0) * error_variance * (1 + trace * size / table.rows)
        divisors = (weighting.weights.sum() if isinstance(estimand.statistic, Mean) else 1 for estimand in estimands)
        return [Precision((variance / divisor**2)[None]) for divisor in divisors]
