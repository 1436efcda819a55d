"""The allow-list of an expression: every function, method and constant that it can name. All are pure."""

__lazy_modules__ = ["formulaic.transforms"]

from collections.abc import Callable
from functools import partial, reduce
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS

from jaxsel._core.errors import InputError
from jaxsel._formula import logic, transforms
from jaxsel._formula.levels import format_levels, parse_number
from jaxsel._formula.values import (
    Basis,
    DeclaredFactor,
    create_labels,
    expand_levels,
    find_missing,
    to_labels,
    to_list,
    to_logical,
    to_numbers,
)

Function = Callable[..., Any]

_MAX_SEQUENCE_LENGTH = 10_000
_UNARY_NAMES = (
    *("abs", "sign", "sqrt", "exp", "exp2", "expm1", "log2", "log10", "log1p", "floor", "trunc"),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan", "asinh", "acosh", "atanh"),
)
_NUMPY_UFUNC_NAMES = (
    *_UNARY_NAMES,
    *("log", "absolute", "fabs", "ceil", "rint", "square", "cbrt", "reciprocal", "negative"),
    *("arcsin", "arccos", "arctan", "arcsinh", "arccosh", "arctanh", "radians", "degrees", "deg2rad", "rad2deg"),
    *("add", "subtract", "multiply", "divide", "power", "mod", "floor_divide"),
    *("minimum", "maximum", "hypot", "arctan2", "logaddexp", "heaviside"),
)


def wrap_ufunc(ufunc: np.ufunc) -> Function:
    """Apply `ufunc` to floats. It takes no further argument, which NumPy would use as the output array."""
    if ufunc.nin == 1:
        return lambda x: ufunc(to_numbers(x))
    return lambda x, y: ufunc(to_numbers(x), to_numbers(y))


def _return_argument(x: Any = None, /, **keywords: Any) -> Any:
    if keywords:
        raise InputError("To compare values, write ==.")
    return x


def _compute_log(x: Any, base: Any = None) -> Any:
    if base is None:
        return np.log(to_numbers(x))
    if np.ndim(base) == 0 and base in (2, 10):
        # Exact at powers of the base, which matters in floor(log(x, 10)).
        return (np.log2 if base == 2 else np.log10)(to_numbers(x))
    return np.log(to_numbers(x)) / np.log(to_numbers(base))


def _round_as_r(x: Any, digits: int = 0) -> Any:
    """Take the nearer candidate, and the even one in a tie. NumPy rounds x * 10**digits, so 9.65 gives it 9.6."""
    x, factor = to_numbers(x), 10.0**digits
    floor = np.floor(x * factor)
    lower, upper = floor / factor, np.ceil(x * factor) / factor
    return np.where((x - lower < upper - x) | ((x - lower == upper - x) & (floor % 2 == 0)), lower, upper)[()]


def _clip_numbers(x: Any, lower: Any = None, upper: Any = None) -> Any:
    return np.clip(to_numbers(x), *(None if bound is None else to_numbers(bound) for bound in (lower, upper)))


def _convert_to_numeric(x: Any) -> Any:
    """Labels give the numbers that they represent, never their indices."""
    if isinstance(x, np.ndarray) or np.isscalar(x):
        return to_numbers(x)
    labels = to_labels(x)
    numbers = list(map(parse_number, labels.categories.tolist()))
    return to_numbers(labels) if None in numbers else expand_levels(labels, numbers)


def _convert_type(x: Any, dtype: str) -> Any:
    numbers = _convert_to_numeric(x)
    if dtype not in ("float", "float64", "int", "int64", "bool"):
        raise InputError(f"astype takes float, int or bool, not {dtype!r}.")
    if dtype == "bool":
        return to_logical(numbers != 0, np.isnan(numbers))
    return np.trunc(numbers) if dtype.startswith("int") else numbers


def _create_sequence(start: float, to: float, by: float | None = None) -> list[Any]:
    step = (1 if to >= start else -1) if by is None else by
    if not step or not 0 <= (step_count := (to - start) / step + 1e-10) < _MAX_SEQUENCE_LENGTH:
        raise InputError(f"A sequence must have from 1 to {_MAX_SEQUENCE_LENGTH:,} elements.")
    return [start + index * step for index in range(int(step_count) + 1)]


def _bind_columns(*columns: Any) -> Basis:
    return Basis(np.array(np.broadcast_arrays(*map(to_numbers, columns))), list(range(len(columns))))


def _declare_factor(x: Any, contrasts: Any = None, levels: Any = None) -> DeclaredFactor:
    """A flat list in second position is `levels`, as in R's `factor`."""
    contrasts = contrasts() if callable(contrasts) else contrasts
    if type(contrasts) is list and levels is None and not any(type(row) is list for row in contrasts):
        contrasts, levels = None, contrasts
    if levels is not None and len(set(levels := to_list(levels))) < len(levels):
        raise InputError(f"levels lists a level twice: {format_levels(levels)}.")
    if isinstance(x, DeclaredFactor):
        return x._replace(contrasts=x.contrasts if contrasts is None else contrasts, levels=levels or x.levels)
    return DeclaredFactor(to_labels(x), contrasts, levels)


def _create_contrasts(name: str, /, *arguments: Any, **keywords: Any) -> Any:
    namespace, *attributes = name.split(".")
    return reduce(getattr, attributes, TRANSFORMS[namespace])(*arguments, **keywords)


def _relevel_factor(x: Any, ref: Any) -> DeclaredFactor:
    return _declare_factor(x)._replace(reference=ref)


def _cut_numbers(x: Any, breaks: Any, labels: Any = None, include_lowest: bool = False, right: bool = True) -> Any:
    """R's `cut` with explicit breaks. A value outside them is missing."""
    x, edges = to_numbers(x), np.sort(np.array(to_list(breaks), float))
    if len(edges) < 2 or not (np.diff(edges) > 0).all():
        raise InputError("breaks must list two or more distinct numbers, such as c(0, 18, 65, Inf).")
    codes = np.searchsorted(edges, x, "left" if right else "right") - 1
    texts = [f"{edge:.12g}".replace("inf", "Inf") for edge in edges]
    names = [f"({lower},{upper}]" if right else f"[{lower},{upper})" for lower, upper in pairwise(texts)]
    if include_lowest:
        end = 0 if right else len(names) - 1
        codes[x == edges[0 if right else -1]] = end
        names[end] = f"[{names[end][1:-1]}]"
    if labels is not None and len(set(to_list(labels))) != len(names):
        raise InputError(f"labels must hold {len(names)} distinct names, one for each interval.")
    return create_labels(np.where(codes < len(names), codes, -1), names if labels is None else to_list(labels))


def _wrap_aggregate(function: Function, **options: Any) -> Function:
    def aggregate(x: Any, *, na_rm: bool = True) -> Any:
        values = np.atleast_1d(to_numbers(x))
        return function(values[~np.isnan(values)] if na_rm else values, **options).tolist()

    return aggregate


def _compute_quantiles(x: Any, probs: Any, *, na_rm: bool = True) -> Any:
    return _wrap_aggregate(np.quantile, q=probs)(x, na_rm=na_rm)


_SUMMARIES = {name: _wrap_aggregate(getattr(np, name)) for name in ("mean", "median", "sum", "min", "max")} | {
    "quantile": _compute_quantiles
}

AGGREGATES: dict[str, Function] = {
    **{f"{prefix}{name}": function for name, function in _SUMMARIES.items() for prefix in ("", ".", "np.")},
    **dict.fromkeys(("sd", ".std"), _wrap_aggregate(np.std, ddof=1)),
    **dict.fromkeys(("var", ".var"), _wrap_aggregate(np.var, ddof=1)),
    **dict.fromkeys(("rank", ".rank"), lambda x: pd.Series(to_numbers(x)).rank().to_numpy()),
    "np.std": _wrap_aggregate(np.std),
    "np.var": _wrap_aggregate(np.var),
}
"""Aggregates of a column. In every table of this module, a name with a leading dot is a method."""

STATEFUL_TRANSFORMS: dict[str, Function] = {
    "center": transforms.center,
    "scale": transforms.scale,
    "standardize": transforms.standardize,
    "poly": transforms.build_polynomials,
    "bs": transforms.build_b_spline,
    "ns": transforms.build_natural_spline,
    **dict.fromkeys(("cr", "cs"), partial(transforms.build_cubic_spline, False)),
    "cc": partial(transforms.build_cubic_spline, True),
}

MISSING_AWARE_FUNCTIONS: dict[str, Function] = {
    **dict.fromkeys(("is.na", "np.isnan", ".isna", ".isnull"), find_missing),
    **dict.fromkeys((".notna", ".notnull"), lambda x: ~find_missing(x)),
    **dict.fromkeys(("is.finite", "np.isfinite"), lambda x: np.isfinite(to_numbers(x))),
    **dict.fromkeys(("ifelse", "np.where"), logic.select_values),
    ".fillna": logic.fill_missing,
    "np.nan_to_num": lambda x, *, nan=0: np.nan_to_num(to_numbers(x), nan=nan),
    ".where": lambda x, cond, other=np.nan: logic.select_values(cond, x, other),
    ".mask": lambda x, cond, other=np.nan: logic.select_values(cond, other, x),
    ".between": logic.is_between,
    "np.logical_and": logic.apply_and,
    "np.logical_or": logic.apply_or,
    "cut": _cut_numbers,
}
"""Functions whose result is not missing in exactly the rows in which an argument is."""

_CONTRASTS: dict[str, Function] = {
    name: partial(_create_contrasts, name)
    for name in (
        *("Treatment", "Sum", "Helmert", "Poly", "Diff"),
        *(f"contr.{name}" for name in ("treatment", "sum", "helmert", "poly", "SAS", "diff", "custom")),
    )
}

FUNCTIONS: dict[str, Function] = {
    **dict.fromkeys(("I", "offset"), _return_argument),
    **dict.fromkeys(("C", "factor", "as.factor"), _declare_factor),
    "relevel": _relevel_factor,
    "log": _compute_log,
    "exp10": lambda x: 10 ** to_numbers(x),
    **{name: wrap_ufunc(getattr(np, name)) for name in _UNARY_NAMES},
    "ceiling": wrap_ufunc(np.ceil),
    ".abs": wrap_ufunc(np.abs),
    ".pow": wrap_ufunc(np.power),
    "round": _round_as_r,
    **dict.fromkeys(("np.round", ".round"), lambda x, decimals=0: np.round(to_numbers(x), decimals)),
    **dict.fromkeys(("np.clip", ".clip"), _clip_numbers),
    "pmin": lambda x, *others: reduce(np.minimum, map(to_numbers, (x, *others))),
    "pmax": lambda x, *others: reduce(np.maximum, map(to_numbers, (x, *others))),
    "as.numeric": _convert_to_numeric,
    "as.integer": lambda x: _convert_type(x, "int"),
    ".astype": _convert_type,
    **dict.fromkeys((".isin", "np.isin"), logic.is_in),
    "np.logical_not": logic.negate,
    "xor": lambda x, y: logic.compare(np.not_equal, logic.negate(x), logic.negate(y)),
    "c": lambda *items: [value for item in items for value in to_list(item)],
    "np.array": to_list,
    "seq": _create_sequence,
    "cbind": _bind_columns,
    **{f"np.{name}": wrap_ufunc(getattr(np, name)) for name in _NUMPY_UFUNC_NAMES},
    **MISSING_AWARE_FUNCTIONS,
    **STATEFUL_TRANSFORMS,
    **AGGREGATES,
    **_CONTRASTS,
}

METHODS = [name[1:] for name in FUNCTIONS if name.startswith(".")]

CONSTANTS: dict[str, Any] = {
    **dict.fromkeys(("TRUE", "True"), True),
    **dict.fromkeys(("FALSE", "False"), False),
    **dict.fromkeys(("NULL", "None")),
    **dict.fromkeys(("NA", "np.nan"), np.nan),
    **dict.fromkeys(("Inf", "np.inf"), np.inf),
    **dict.fromkeys(("pi", "np.pi"), np.pi),
    "np.e": np.e,
    **{name: name for name in ("int", "float", "bool")},
    **_CONTRASTS,
}
