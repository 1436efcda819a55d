"""The replicate weights that a sample includes, read from its columns and validated."""

import re
from collections import Counter
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import pandas as pd

from jaxsel._core.errors import InputError, quote_names, validate_choice, validate_proportion
from jaxsel._formula.variables import check_finite_columns, check_no_missing
from jaxsel._inputs.samples.design_options import ReplicateOptions
from jaxsel._inputs.samples.export_format import read_exported_design, read_exported_scales, read_generated_constants
from jaxsel._io.cells import to_numeric_array
from jaxsel._io.read import resolve_column
from jaxsel.survey.designs.sample import Sample
from jaxsel.survey.variance.replicates import Replicated, compute_rank_df

_METHODS = ("brr", "fay", "jackknife", "jk2", "bootstrap", "successive-differences", "jkn")
_METHOD_ALIASES = {
    "jk1": "jackknife",
    "successive-difference": "successive-differences",
    "acs": "successive-differences",
}
_MAX_MEAN_FACTOR = 8
"""The bound on the factor, and on its inverse, by which a replicate multiplies the total weight of retained rows."""

_FACTOR_TOLERANCE = 1e-4


def _match_columns(pattern: str, names: list[str]) -> list[str]:
    """Match `pattern` as a wildcard on whole names or, if none matches, as a regular expression on their prefixes."""
    if matches := [name for name in names if fnmatchcase(name, pattern)]:
        return matches
    try:
        return [name for name in names if re.match(pattern, name)]
    except re.error:
        return []


def find_replicate_columns(table: pd.DataFrame, options: ReplicateOptions, weights: Any) -> list[str]:
    """Find the columns of replicate weights. The list is empty if `replicate_weights` is None."""
    requested = options.replicate_weights
    if requested is None:
        if options.replicate_scale is not None:
            raise InputError("replicate_scale describes replicate weights. Name their columns with replicate_weights=.")
        if options.replicate_count is not None and not options.generates_replicates:
            raise InputError('replicate_count needs a replicate_method: "bootstrap", "brr" or "fay".')
        return []
    if options.replicate_count is not None:
        raise InputError("replicate_count makes replicates from a design, so omit either it or replicate_weights.")
    if weights is None:
        raise InputError("Replicate weights need the full sample's weights too. Name their column with weights=.")
    if isinstance(requested, str):
        excluded = [weights] if isinstance(weights, str) else []
        names = _match_columns(requested, [name for name in table.columns if name not in excluded])
    else:
        names = list(requested) if np.ndim(requested) == 1 else []
    if len(set(names)) < max(len(names), 2):
        raise InputError(
            'replicate_weights must list two or more different columns, or be a pattern for them such as "repwt*", '
            f"but it gives {quote_names(names) or 'none'}."
        )
    if isinstance(requested, str):
        _check_pattern_matches(requested, names)
    return names


def _check_pattern_matches(pattern: str, names: list[str]) -> None:
    """Raise if numbered columns come with others, such as a flag or a second set of replicates."""
    templates = [re.sub(r"\d+", "#", name.lower()) for name in names]
    most_common, count = Counter(templates).most_common(1)[0]
    if 1 < count < len(names):
        numbered = [name for name, template in zip(names, templates, strict=True) if template == most_common]
        others = [name for name in names if name not in numbered]
        suggested_pattern = re.sub(r"\d+", "[0-9]*", numbered[0])
        raise InputError(
            f"replicate_weights={pattern!r} matches {describe_columns(numbered)}, and also {quote_names(others)}. "
            f"Narrow the pattern, as in {suggested_pattern!r}, or list the columns."
        )


def describe_columns(names: list[str]) -> str:
    """Describe a list of columns by its length and its first and last names."""
    text = quote_names(names) if len(names) <= 4 else f"{quote_names(names[:2])}, ..., {quote_names(names[-1:])}"
    return f"the {len(names):,} columns {text}"


def _check_columns(names: list[str], replicates: np.ndarray, weights: np.ndarray) -> None:
    """Raise if a column cannot be a replicate of `weights`."""
    if not 0.5 < (ratio := np.median(replicates.sum(1)) / weights.sum()) < 2:
        raise InputError(
            f"The replicate weights sum to {ratio:.3g} times the full sample's. If they are factors, multiply each "
            "column by the full sample's weight."
        )
    for name, values in zip(names, replicates, strict=True):
        is_retained = values != 0
        ratio = np.abs(values).sum() / np.abs(weights).sum(where=is_retained)
        if not 1 / _MAX_MEAN_FACTOR < ratio < _MAX_MEAN_FACTOR or (values == is_retained).all():
            raise InputError(
                f"'{name}' is not a replicate weight: it ranges from {values.min():g} to {values.max():g}, and the "
                f"full sample's weights from {weights.min():g} to {weights.max():g}. Remove it from replicate_weights."
            )
    # A balanced set has a multiple of 4 replicates, and one of those may equal the full sample.
    if len(names) % 4 == 1 and re.search(r"\D0+$", names[0]) and np.allclose(replicates[0], weights):
        raise InputError(f"'{names[0]}' contains the full sample's weights. Remove it from replicate_weights.")


def parse_replicate_method(options: ReplicateOptions) -> str | None:
    """Validate `replicate_method` and `fay`, and resolve any alias."""
    method = "fay" if options.replicate_method is None and options.fay is not None else options.replicate_method
    if method is None:
        return None
    method = str(method).lower()
    method = validate_choice("replicate_method", _METHOD_ALIASES.get(method, method), _METHODS)
    if (method == "fay") != (options.fay is not None):
        raise InputError('replicate_method="fay" and its coefficient, such as fay=0.5, must be passed together.')
    return method


def _infer_jkn_scales(replicates: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Read `(n - 1) / n` from the factor `n / (n - 1)` that each replicate applies to the rest of one stratum."""
    scales = []
    for values in replicates:
        factors = values[weights != 0] / weights[weights != 0]
        changed = factors[(factors != 0) & (np.abs(factors - 1) > _FACTOR_TOLERANCE)]
        unit_count = np.rint(1 / (1 - 1 / np.median(changed))) if len(changed) else 0
        is_regular = unit_count > 1 and np.allclose(changed, unit_count / (unit_count - 1), 0, _FACTOR_TOLERANCE)
        if not is_regular or factors.all():
            raise InputError(
                'replicate_method="jkn" needs replicate_scale=, with (n - 1) / n for the n sampling units of each '
                "replicate's stratum. These weights were adjusted or rounded, so n cannot be read from them."
            )
        scales.append(1 - 1 / unit_count)
    return np.array(scales)


def _parse_scale(scale: Any, count: int) -> np.ndarray:
    scales = np.asarray(scale)
    is_valid = scales.dtype.kind in "iuf" and scales.shape in ((), (count,)) and np.isfinite(scales).all()
    if not is_valid or (scales < 0).any() or not scales.any():
        raise InputError(f"replicate_scale must be a positive number, or one for each of the {count} replicates.")
    return scales.astype(float)


def _read_scale(
    options: ReplicateOptions,
    table: pd.DataFrame,
    replicates: np.ndarray,
    weights: np.ndarray,
    exported_design: Sample | None,
) -> np.ndarray:
    method = parse_replicate_method(options)
    if method in (None, "jackknife", "jkn"):
        if options.replicate_scale is not None:
            return _parse_scale(options.replicate_scale, len(replicates))
        if exported_design is not None and (scales := read_exported_scales(table, exported_design)) is not None:
            return _parse_scale(scales, len(replicates))
    if method is None or options.replicate_scale is not None:
        raise InputError(
            f"Replicate weights need either replicate_method ({', '.join(_METHODS)}) or replicate_scale, "
            "the c in variance = c * sum (replicate - estimate)^2. The survey's documentation gives it."
        )
    if method == "jkn":
        return _infer_jkn_scales(replicates, weights)
    count = len(replicates)
    if method == "fay":
        return np.asarray(1 / (count * (1 - validate_proportion("fay", options.fay)) ** 2))
    scales = {"brr": 1 / count, "jackknife": 1 - 1 / count, "jk2": 1.0, "bootstrap": 1 / (count - 1)}
    return np.asarray((scales | {"successive-differences": 4 / count})[method])


def read_replicates(
    table: pd.DataFrame, names: list[str], options: ReplicateOptions, weights: np.ndarray
) -> tuple[Replicated, np.ndarray, Sample | None]:
    """Read and check the replicate weights.

    Returns:
        The variance method; a mask of the rows with a weight in the full sample or in any replicate; and for jackknife
        weights from `weight_columns`, the design that they encode.
    """
    replicates = np.empty((len(names), len(table)))
    is_used = weights != 0
    for values, name in zip(replicates, names, strict=True):
        values[:] = to_numeric_array(name, resolve_column(table, "replicate_weights", name))
        check_no_missing(name, np.isnan(values) & (weights != 0), "sample")
        values[np.isnan(values)] = 0
        check_finite_columns(values[:, None], [name], range(len(table)))
        is_used |= values != 0
    _check_columns(names, replicates, weights)
    if not is_used.all():
        replicates, weights = replicates[:, is_used], weights[is_used]
    exported_design = read_exported_design(names, replicates, weights, np.flatnonzero(is_used))
    stored_scale, max_df = read_generated_constants(table, names, is_used) or (None, len(names))
    if stored_scale is not None and options.replicate_scale is None:
        parse_replicate_method(options)
        scale = np.asarray(stored_scale)
    else:
        scale = _read_scale(options, table, replicates, weights, exported_design)
    return Replicated(replicates, scale, min(compute_rank_df(replicates), int(max_df))), is_used, exported_design
