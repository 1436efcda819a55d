"""The folds of one sample, without each of which the working model is selected again."""

from typing import Any

import numpy as np
import pandas as pd

from jaxsel._core.errors import InputError, validate_integer
from jaxsel._inputs.samples.groups import compact_codes, read_groups
from jaxsel.survey.designs.sample import Sample, sum_by_psu
from jaxsel.survey.folds import MAX_FOLD_COUNT, Folds, IsolatingFolds, Split, split_sample

_MAX_DEFAULT_FOLDS = 40
_MIN_DEFAULT_FOLDS = 12
_FOLD_ELEMENT_BUDGET = 2**19


def build_random_split(folds: Folds | None, sample: Sample, table: np.ndarray, seed: int, reads_rows: bool) -> Split:
    """Build folds that depend on `seed` and on the units' values, and not on the order of the rows."""
    stage = next((stage for stage in sample.stages if (stage.fraction < 1).any()), sample)
    unit_count = len(stage.fraction)
    rng = np.random.default_rng(seed)
    projection = np.asarray(rng.standard_normal(table.shape[1]))
    fingerprints = sum_by_psu(stage, sample.weights * (table @ projection))
    order = rng.permutation(np.argsort(fingerprints))
    order = order[np.argsort(stage.stratum_of_psu[order], kind="stable")]
    # Each fold costs one search, so a wide table gets fewer folds. So does a long table, if the model reads the rows.
    cost = table.shape[1] ** 2 + reads_rows * table.size
    count = min(np.clip(_FOLD_ELEMENT_BUDGET // cost, _MIN_DEFAULT_FOLDS, _MAX_DEFAULT_FOLDS), max(unit_count, 2))
    split = split_sample(folds or IsolatingFolds(int(count)), stage, table, np.argsort(order))
    if not np.isin(np.asarray(split.of_row), np.arange(split.count)).all():
        raise InputError(f"folds must give each sampling unit an integer from 0 to {split.count - 1}.")
    return split


def read_split(folds: Any, sample: Sample, data: pd.DataFrame, is_used: np.ndarray) -> Split:
    """Read folds from a column."""
    fold = compact_codes(read_groups(data, "folds", folds, "sample", is_used)[0][is_used])[0]
    count = validate_integer("The number of folds", int(fold.max()) + 1, 2, MAX_FOLD_COUNT)
    psu = sample.psu_of_row
    if len(np.unique(psu * count + fold)) > len(np.unique(psu)):
        raise InputError("folds must assign all rows of a cluster to the same fold.")
    return Split(fold, count)
