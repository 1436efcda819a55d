"""Transforms with parameters fitted on the rows in use: scaling, polynomials and splines.

Each takes `state`, a dict that is empty on the first call and holds the fitted parameters afterwards, and a finite
float array `x`.
"""

__lazy_modules__ = ["formulaic"]

from typing import Any

import numpy as np
from formulaic import transforms

from jaxsel._core.errors import InputError, validate_integer
from jaxsel._formula.expansion import MAX_DESIGN_COLUMNS
from jaxsel._formula.values import Basis, to_list
from jaxsel._runtime.compat import call_stateful_transform

State = dict[str, Any]


def _validate_width(name: str, value: Any, minimum: int = 1) -> int:
    """Check a parameter that sets the number of columns, before any is allocated."""
    if isinstance(value, np.ndarray):
        raise InputError(f"{name} must be one integer, not a column.")
    if (width := validate_integer(name, value, minimum)) > MAX_DESIGN_COLUMNS:
        raise InputError(f"{name}={width:,} makes too many columns; the limit is {MAX_DESIGN_COLUMNS:,}.")
    return width


def _to_basis(columns: dict[int, np.ndarray], spans_intercept: bool) -> Basis:
    return Basis(np.array(list(columns.values())), list(columns), spans_intercept)


def scale(state: State, x: np.ndarray, center: Any = True, scale: Any = True, ddof: float = 1) -> np.ndarray:
    """R's `scale`."""
    if np.ndim(center) or np.ndim(scale):
        raise InputError("center and scale must each be TRUE, FALSE or one number.")
    return np.asarray(call_stateful_transform(transforms.scale, state, x, center=center, scale=scale, ddof=ddof))


def center(state: State, x: np.ndarray) -> np.ndarray:
    """Subtract the mean."""
    return scale(state, x, scale=False)


def standardize(state: State, x: np.ndarray, center: Any = True, rescale: Any = True, ddof: float = 0) -> np.ndarray:
    """patsy's `standardize`, which divides by the standard deviation with divisor n."""
    return scale(state, x, center, rescale, ddof)


def build_polynomials(state: State, x: np.ndarray, degree: int = 1, raw: bool = False) -> Basis:
    """R's `poly`."""
    degree = _validate_width("degree", degree)
    if not raw and not state and degree >= (distinct_count := len(np.unique(x))):
        raise InputError(f"degree={degree} must be less than the number of distinct values, {distinct_count:,}.")
    values = np.asarray(call_stateful_transform(transforms.poly, state, x, degree, raw))
    return Basis(values.T, [index + (not raw) for index in range(degree)])


def _fit_knots(state: State, x: np.ndarray, df: Any, min_df: int, knots: Any, bounds: Any) -> None:
    """Store the boundary knots and the interior knots, which by default are `df - min_df` quantiles of `x`."""
    if df is not None and knots is not None:
        raise InputError("Give df or knots, not both.")
    if len(bounds) != 2:
        raise InputError("Boundary.knots must hold two numbers.")
    lower, upper = (
        float(x.min() if bounds[0] is None else bounds[0]),
        float(x.max() if bounds[1] is None else bounds[1]),
    )
    if not lower < upper:
        raise InputError(f"A spline needs a range of values, but its boundary knots are {lower:g} and {upper:g}.")
    if knots is None:
        knot_count = 0 if df is None else _validate_width("df", df, max(min_df, 1)) - min_df
        interior = np.quantile(x[(lower <= x) & (x <= upper)], np.linspace(0, 1, knot_count + 2)[1:-1])
        # As in R 4.3 and later, a quantile on a boundary moves an eighth of the distance to the nearest other knot.
        for bound in (lower, upper):
            if len(others := interior[interior != bound]):
                interior[interior == bound] += (others[np.abs(others - bound).argmin()] - bound) / 8
    else:
        interior = np.sort(np.array(to_list(knots), float))
        _validate_width("The number of knots", len(interior), 0)
    if not ((lower < interior) & (interior < upper)).all():
        raise InputError(
            f"Interior knots must lie strictly between {lower:g} and {upper:g}. Give other knots, or a smaller df."
        )
    state.update(knots=interior.tolist(), lower_bound=lower, upper_bound=upper)


def build_b_spline(
    state: State,
    x: np.ndarray,
    df: int | None = None,
    knots: Any = None,
    degree: int = 3,
    include_intercept: bool = False,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    extrapolation: str = "extend",
    *,
    intercept: bool = False,
    boundary_knots: Any = None,
) -> Basis:
    """R's `bs`. Outside the boundary knots, the outermost polynomial pieces continue."""
    degree = _validate_width("degree", degree, 0)
    has_intercept = bool(intercept or include_intercept)
    if not state:
        _fit_knots(state, x, df, degree + has_intercept, knots, boundary_knots or (lower_bound, upper_bound))
    options = {"degree": degree, "include_intercept": has_intercept, "extrapolation": extrapolation}
    return _to_basis(transforms.basis_spline(x, **state, **options), has_intercept)


def build_natural_spline(
    state: State,
    x: np.ndarray,
    df: int | None = None,
    knots: Any = None,
    intercept: bool = False,
    boundary_knots: Any = (None, None),
) -> Basis:
    """R's `ns`: cubic B-splines whose second derivative is 0 at the boundary knots, and which are linear outside."""
    from scipy.interpolate import BSpline

    if not state:
        _fit_knots(state, x, df, 1 + bool(intercept), knots, boundary_knots)
    bounds = [state["lower_bound"], state["upper_bound"]]
    all_knots = np.sort(bounds * 4 + state["knots"])
    coefficients = np.eye(len(all_knots) - 4)[:, int(not intercept) :]
    constraints = BSpline(all_knots, coefficients, 3)(bounds, nu=2)
    null_space = np.linalg.qr(constraints.T, mode="complete").Q[:, 2:]
    spline = BSpline(all_knots, coefficients @ null_space, 3)
    clipped = x.clip(*bounds)
    values = spline(clipped) + (x - clipped)[:, None] * spline(clipped, nu=1)
    return Basis(values.T, list(range(1, values.shape[1] + 1)), bool(intercept))


def build_cubic_spline(
    is_cyclic: bool,
    state: State,
    x: np.ndarray,
    df: int | None = None,
    knots: Any = None,
    lower_bound: float | None = None,
    upper_bound: float | None = None,
    constraints: Any = None,
    *,
    extrapolation: str = "extend",
) -> Basis:
    """mgcv's cubic regression spline. Without `constraints`, its columns sum to 1."""
    if df is not None:
        df = _validate_width("df", df)
    if knots is not None:
        _validate_width("The number of knots", len(knots := to_list(knots)), 0)
    transform = transforms.cyclic_cubic_spline if is_cyclic else transforms.natural_cubic_spline
    columns = call_stateful_transform(
        transform, state, x, df, knots, lower_bound, upper_bound, constraints, extrapolation=extrapolation
    )
    return _to_basis(columns, constraints is None and extrapolation != "zero")
