"""Replicate weights that are made from a sample's design."""

from functools import partial

import numpy as np

from jaxsel._core.errors import InputError, validate_integer, validate_proportion
from jaxsel._inputs.samples.design_options import ReplicateOptions
from jaxsel._inputs.samples.replicates import parse_replicate_method
from jaxsel._runtime.arrays import use_numpy
from jaxsel.survey.designs.replication import build_replicate_factors
from jaxsel.survey.designs.sample import Lonely, Sample
from jaxsel.survey.statistics import Domains
from jaxsel.survey.variance.degrees_of_freedom import count_units_and_strata
from jaxsel.survey.variance.replicates import Replicated

MAX_REPLICATE_COUNT = 5000

MAX_REPLICATE_ELEMENT_COUNT = 2 * 10**8
"""The maximum of rows x replicates for replicate weights that are made from a design."""

_METHOD_DESCRIPTIONS = {"bootstrap": "Rao-Wu bootstrap", "brr": "balanced half-sample", "fay": "Fay"}


def _check_size(row_count: int, replicate_count: int) -> None:
    """Raise if the replicate weights would exceed `MAX_REPLICATE_ELEMENT_COUNT`."""
    if replicate_count * row_count > MAX_REPLICATE_ELEMENT_COUNT:
        raise InputError(
            f"{replicate_count:,} replicates of {row_count:,} rows exceed the limit of {MAX_REPLICATE_ELEMENT_COUNT:,} "
            f'weights. Use replicate_method="bootstrap" with a replicate_count of at most '
            f"{MAX_REPLICATE_ELEMENT_COUNT // row_count:,}, or the default variance."
        )


def generate_replicates(
    sample: Sample, options: ReplicateOptions, lonely: Lonely, seed: int
) -> tuple[Replicated, list[str], str]:
    """Make the replicates of `sample`. Returns their variance method, their column names, and a description."""
    method = parse_replicate_method(options)
    if method is None or method not in _METHOD_DESCRIPTIONS:
        raise InputError(
            f"replicate_method={options.replicate_method!r} describes existing columns. Name them with "
            'replicate_weights=. A design gives "bootstrap", "brr" or "fay" replicates, or variance="jackknife".'
        )
    count = options.replicate_count
    count = None if count is None else validate_integer("replicate_count", count, 2, MAX_REPLICATE_COUNT)
    fay = validate_proportion("fay", options.fay) if method == "fay" else 0.0
    rng, check_size = np.random.default_rng(seed), partial(_check_size, len(sample.weights))
    factors = build_replicate_factors(sample, method != "bootstrap", count, rng, fay, lonely, check_size)
    with use_numpy():
        units, strata = count_units_and_strata(sample, Domains())
    weights = np.multiply(factors.values, sample.weights, out=factors.values)
    note = f"{len(weights):,} {_METHOD_DESCRIPTIONS[method]} replicates were made from the design."
    if factors.amplitude < 1 - fay:
        note += (
            f" To keep weights non-negative in strata with an odd number of sampling units, they use Fay's coefficient "
            f"{1 - factors.amplitude:.4g}, so their scale is {factors.scale:.6g}."
        )
    names = [f"{method}{number}" for number in range(1, len(weights) + 1)]
    return Replicated(weights, factors.scale, min(factors.df, (units - strata)[0])), names, note
