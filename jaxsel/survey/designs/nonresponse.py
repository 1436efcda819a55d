"""Unit nonresponse, as a second sampling phase whose probabilities are unknown to the estimator.

Sampled rows respond independently. The respondents are then treated as the sample, as is usual before calibration:
within each stratum their weights are scaled to the weight sum of the full sample. If rows are the sampling units, the
sampling fractions are multiplied by the response rate. If clusters are, response is an additional stage.
"""

from dataclasses import fields, replace
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from jaxsel._runtime.arrays import Array, xp
from jaxsel.survey.designs.base import (
    Design,
    SampleShape,
    draw_uniforms,
    get_sample_shape,
    pad_design,
    pad_population_array,
)
from jaxsel.survey.designs.sample import Sample, broadcast_to_rows, sum_by_psu, sum_within_strata


class Respondents(Sample):
    """The respondents of a sample.

    Attributes:
        drawn: The same rows with their design before nonresponse.
    """

    drawn: Any = None


def compute_uncounted_share(sample: Sample) -> Array:
    """For each row, the share of its response variance that the variances of the sample's stages omit."""
    return 1 - sum(broadcast_to_rows(stage, 1 - stage.fraction) for stage in sample.stages)


def add_response_stage(sample: Sample, rates: Array, strata: Array, stratum_count: int) -> Sample:
    """Append a stage for the response variance, given each row's response rate p (`rates`) and its stratum.

    That variance is `(1 - p)` times the squared deviations of the weighted row values from their stratum mean. Cluster
    totals already include a share of it, equal to the sum of their stages' `1 - fraction`, so the new stage adds only
    the remainder. A stage of rows includes only the respondents, so its contribution is multiplied by p.
    """
    stages = []
    uncounted_share = xp.ones_like(rates)
    for stage in sample.stages:
        if stage.psu is None:
            stages.append(replace(stage, fraction=1 - (1 - stage.fraction) * rates))
        else:
            stages.append(stage)
            uncounted_share = uncounted_share - broadcast_to_rows(stage, 1 - stage.fraction)
    responds = sample.weights > 0
    fraction = xp.where(responds, 1 - uncounted_share * (1 - rates), 1)
    response = Sample(sample.rows, sample.weights, fraction, xp.where(responds, strata, stratum_count), stratum_count)
    return replace(stages[0], later=(*stages[1:], response))


def _restrict_to_respondents(stage: Sample, weights: Array) -> Sample:
    """Return `stage` with `weights`, and with its units that have no respondent marked as padding."""
    responds = sum_by_psu(stage, weights) > 0
    strata = jnp.where(responds, stage.stratum_of_psu, stage.stratum_count)
    return replace(stage, weights=weights, fraction=jnp.where(responds, stage.fraction, 1), strata=strata, later=())


class Nonresponse(Design):
    """Wrap a design with unit nonresponse. For a given key, the rows drawn are those of the wrapped design.

    Args:
        design: The design that draws the sample.
        response: The response probability of each population row.
    """

    design: Design
    response: Array

    def draw(self, key: PRNGKeyArray) -> Sample:
        drawn = jax.tree.map(jnp.asarray, self.design.draw(key))
        sample = self._select_respondents(key, drawn)
        return Respondents(**{field.name: getattr(sample, field.name) for field in fields(Sample)}, drawn=drawn)

    def _select_respondents(self, key: PRNGKeyArray, sample: Sample) -> Sample:
        response = jnp.asarray(self.response)[sample.rows]
        uniforms = draw_uniforms(jax.random.fold_in(key, 2**31), len(response), response.dtype)
        respondent_weights = sample.weights * (uniforms <= response)
        totals, responding_totals = (
            sum_within_strata(sample, sum_by_psu(sample, weights)) for weights in (sample.weights, respondent_weights)
        )
        responds = respondent_weights > 0
        adjustment = broadcast_to_rows(sample, totals / responding_totals)
        weights = jnp.where(responds, respondent_weights * adjustment, 0)
        if sample.psu is None:
            fraction = (
                sample.fraction * sum_within_strata(sample, responds.astype(weights.dtype)) / sample.stratum_sizes
            )
            return _restrict_to_respondents(replace(sample, fraction=fraction), weights)
        first_stage, *later_stages = (_restrict_to_respondents(stage, weights) for stage in sample.stages)
        rates = jnp.where(responds, 1 / adjustment, 1)
        strata = broadcast_to_rows(sample, sample.stratum_of_psu)
        return add_response_stage(replace(first_stage, later=tuple(later_stages)), rates, strata, sample.stratum_count)

    def _get_shape(self) -> SampleShape:
        return get_sample_shape(self.design)

    def _pad(self) -> Design:
        return Nonresponse(pad_design(self.design), pad_population_array(self.response))
