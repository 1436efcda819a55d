"""The weights that a sample includes."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxsel._core.errors import InputError
from jaxsel._formula.variables import check_no_missing
from jaxsel._inputs.options import parse_weights
from jaxsel._inputs.samples.design_options import ReplicateOptions
from jaxsel._inputs.samples.replicates import read_replicates
from jaxsel._io.cells import to_numeric_array
from jaxsel._io.read import resolve_column
from jaxsel.survey.designs.sample import Sample
from jaxsel.survey.variance.replicates import Replicated


class SampleWeights(NamedTuple):
    """The provided weights of a sample.

    Attributes:
        values: One for each row of the table, or None if none were given.
        replicates: The replicate weights' variance method, or None.
        is_used: A mask of the rows that have a weight.
        exported_design: The sampling units and strata that jackknife weights from `weight_columns` encode, or None.
    """

    values: np.ndarray | None
    replicates: Replicated | None
    is_used: np.ndarray
    exported_design: Sample | None = None


def _read_signed_weights(table: pd.DataFrame, weights: Any) -> np.ndarray:
    column = resolve_column(table, "weights", weights)
    values = to_numeric_array(str(column.name), column)
    return np.copysign(parse_weights(table, pd.Series(np.abs(values), table.index, name=column.name)), values)


def read_weights(
    table: pd.DataFrame, weights: Any, replicate_names: list[str], options: ReplicateOptions, is_final: bool
) -> SampleWeights:
    """Read the weights and any replicates. Final weights with replicates may be negative, as a GREG's can be."""
    if weights is None:
        return SampleWeights(None, None, np.ones(len(table), bool))
    values = _read_signed_weights(table, weights) if is_final and replicate_names else parse_weights(table, weights)
    check_no_missing(weights if isinstance(weights, str) else "weights", np.isnan(values), "sample", "set them to 0")
    if not values.any():
        raise InputError("Every weight is zero.")
    if replicate_names:
        return SampleWeights(values, *read_replicates(table, replicate_names, options, values))
    return SampleWeights(values, None, values > 0)
