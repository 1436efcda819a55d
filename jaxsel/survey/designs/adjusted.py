"""The design of respondents whose weights were divided by response probabilities estimated from the full sample.

With design weights d and response indicators r, the logistic probabilities p solve `sum d (r - p) x = 0`. Weighting
classes are the case in which x holds their indicators. For an estimate whose respondents' weighted residuals are u,

    c = -X H^-1 X' (1 - p) u,    H = X' diag(d p (1 - p)) X

and every sampled row, responding or not, adds `d (r - p) c` to its sampling unit's total.

A finite population correction would also remove a share of the response variance. A last stage restores that share.
Its units are the respondents, with the totals `u + d c`.
"""

from dataclasses import fields, replace
from typing import Any, NamedTuple

from jaxsel._runtime.arrays import Array, matmul, segment_sum, xp
from jaxsel._runtime.modules import Module
from jaxsel._runtime.segments import compute_weighted_sums
from jaxsel.survey.designs.sample import Sample, compute_psu_totals, restrict_stage


class ClassProjection(Module):
    """The operator `X H^-1 X'` for weighting classes.

    Attributes:
        classes: Each sampled row's class.
        reciprocals: The diagonal of `H^-1`, with 0 for a class in which every row responded.
    """

    classes: Array
    reciprocals: Array

    def __call__(self, values: Array, rows: Array) -> Array:
        """Apply it to a matrix that is `values` in the sampled `rows` and 0 elsewhere. Returns every sampled row."""
        sums = segment_sum(values, self.classes[rows], len(self.reciprocals))
        return (sums * self.reciprocals[:, None])[self.classes]


class LogisticProjection(Module):
    """The counterpart of `ClassProjection` for a logistic regression.

    Attributes:
        x: The sampled rows' columns.
        inverse: `H^-1`.
    """

    x: Array
    inverse: Array

    def __call__(self, values: Array, rows: Array) -> Array:
        return matmul(self.x, matmul(self.inverse, matmul(self.x[rows].T, values)))


class ResponseFit(NamedTuple):
    """A fitted response model.

    Attributes:
        respondents: The indices of the respondents among the sampled rows.
        probabilities: Each sampled row's p.
        projection: The operator `X H^-1 X'`.
    """

    respondents: Array
    probabilities: Array
    projection: ClassProjection | LogisticProjection


class AdjustedStage(Sample):
    """One stage of the design. Its rows are the respondents, and its units include those without any.

    Attributes:
        response: The `ResponseFit`.
        sampled_psu: Each sampled row's unit, or the number of units for a row in none.
        coefficients: The multiplier of each sampled row's c.
    """

    response: Any = None
    sampled_psu: Any = None
    coefficients: Any = None

    def compute_corrections(self, table: Array, weights: Array) -> Array:
        """Compute the change in each unit's weighted totals of `table` that estimating the probabilities causes."""
        respondents, probabilities, projection = self.response
        shifts = projection(table * (weights * (probabilities[respondents] - 1))[:, None], respondents)
        return compute_weighted_sums(shifts, self.coefficients, self.sampled_psu, len(self.fraction))

    def compute_linearized_totals(self, table: Array, weights: Array) -> Array:
        return compute_psu_totals(self, table, weights) + self.compute_corrections(table, weights)


def _attach_response(stage: Sample, response: ResponseFit, sampled_psu: Array, coefficients: Array) -> AdjustedStage:
    values = {field.name: getattr(stage, field.name) for field in fields(Sample)}
    return AdjustedStage(**values, response=response, sampled_psu=sampled_psu, coefficients=coefficients)


def build_adjusted_sample(
    sample: Sample, response: ResponseFit, weights: Array, uncounted_shares: Array, classes: Array
) -> Sample:
    """Build the respondents' design.

    Args:
        sample: The full sample's design.
        response: The fitted response model.
        weights: The respondents' adjusted weights.
        uncounted_shares: For each respondent, the share of its response variance that the stages of `sample` omit.
        classes: For each respondent, its stratum in the stage that restores that share.

    Returns:
        A sample in which every stage is an `AdjustedStage`.
    """
    respondents, probabilities, _ = response
    responded = segment_sum(xp.ones_like(weights), respondents, len(probabilities))
    scores = sample.weights * (responded - probabilities)
    stages = [
        _attach_response(restrict_stage(stage, respondents, weights), response, stage.psu_of_row, scores)
        for stage in sample.stages
    ]
    fraction = 1 - uncounted_shares * (1 - probabilities[respondents])
    if (fraction < 1).any():
        response_stage = Sample(stages[0].rows, weights, fraction, classes, int(classes.max()) + 1)
        units = xp.where(responded > 0, xp.cumsum(responded > 0) - 1, len(respondents))
        stages.append(_attach_response(response_stage, response, units, sample.weights))
    return replace(stages[0], later=tuple(stages[1:]))
