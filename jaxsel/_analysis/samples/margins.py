"""The margins of a dense calibration in the data's units, the diagnosis of a failure, and extrapolation checks."""

import numpy as np
import pandas as pd

from jaxsel._core.errors import InputError, quote_names
from jaxsel._formula.cross_tables import TOTALS_TOLERANCE, build_margin_rows
from jaxsel._formula.encoding import Encoding
from jaxsel._inputs.totals import KnownTotals
from jaxsel.survey.calibration import Calibration, Limited, get_g_weight_range
from jaxsel.survey.frame import Frame
from jaxsel.survey.weighting import Weighting

_MAX_REPORTED_MARGINS = 4
MARGIN_COLUMNS = ["population", "before", "after", "gap"]
FAR_ROW_COLUMNS = ["column", "value", "sample_min", "sample_max"]


def _unscale_columns(frame: Frame, scaled: np.ndarray) -> np.ndarray:
    """Convert rows or totals of `[1, x]` from the frame's scale to the data's units."""
    return scaled * np.append(1, frame.scale[:-1]) + scaled[..., :1] * np.append(0, frame.centre[:-1])


def _compute_totals(frame: Frame, weights: np.ndarray) -> np.ndarray:
    return _unscale_columns(frame, (weights @ frame.table)[:-1])


def _compute_max_total(values: np.ndarray, minimum: np.ndarray, maximum: np.ndarray, size: float) -> float:
    """Maximize the total over weights within their limits that sum to `size`, greedily from the largest value."""
    order = np.argsort(-values)
    added = np.diff(np.minimum(np.cumsum((maximum - minimum)[order]), size - minimum.sum()), prepend=0)
    return float(minimum @ values + added @ values[order])


def _format_margin(label: tuple[str, str]) -> str:
    margin, level = label
    return f"'{margin}[{level}]'" if level else f"'{margin}'"


def describe_missed_margins(gaps: pd.Series) -> str:
    """Describe the failure of a calibration from its margins' `gaps`, which are sorted by decreasing importance."""
    missed = [
        f"{_format_margin(label)} by {gap:,.4g}" for label, gap in gaps[gaps != 0][:_MAX_REPORTED_MARGINS].items()
    ]
    return f"the margins are jointly infeasible, and the last iteration missed {', '.join(missed)}"


def build_convergence_error(calibration: Calibration, subject: str, cause: str) -> InputError:
    """Build the error for a calibration that did not converge."""
    has_bounds = getattr(calibration, "bounds", None) is not None
    within = " with g-weights from {:g} to {:g}".format(*get_g_weight_range(calibration)) if has_bounds else ""
    hint = "Widen the bounds, merge levels" if has_bounds else "Merge levels"
    if isinstance(calibration, Limited):
        within, hint = " within min_weight and max_weight", "Widen the limits, merge levels"
    return InputError(f"The calibration{subject} did not converge{within}: {cause}. {hint}, or add a ridge.")


def tabulate_margins(labels: pd.Index, totals: list[np.ndarray], tolerances: np.ndarray) -> pd.DataFrame:
    """Tabulate the `totals` of the population, and before and after calibration. A gap within tolerance is 0."""
    gaps = totals[2] - totals[0]
    return pd.DataFrame(np.c_[*totals, np.where(np.abs(gaps) <= tolerances, 0, gaps)], labels, MARGIN_COLUMNS)


class DenseMargins:
    """The totals that `terms` constrain: the population size, each numeric column, and every level of each factor."""

    def __init__(self, encoding: Encoding, terms: np.ndarray, frame: Frame, known: KnownTotals) -> None:
        self._frame = frame
        labels, rows = build_margin_rows(encoding, terms) if len(terms) else ([], np.zeros((0, len(frame.totals))))
        self.labels = pd.MultiIndex.from_tuples([("N", "")] * frame.intercept + list(labels), names=["margin", "level"])
        self._column_to_margin = np.vstack([np.eye(int(frame.intercept), len(frame.totals)), rows])
        self._population = self._column_to_margin @ np.append(known.size or 0, known.totals)

    def build_table(self, before: np.ndarray, after: np.ndarray) -> pd.DataFrame:
        """Tabulate each margin in the population, and under the weights `before` and `after`."""
        totals = [self._column_to_margin @ _compute_totals(self._frame, weights) for weights in (before, after)]
        magnitudes = np.abs(after).sum() * np.append(1, self._frame.scale[:-1] + np.abs(self._frame.centre[:-1]))
        tolerances = 1e-10 * (np.abs(self._column_to_margin) @ magnitudes)
        return tabulate_margins(self.labels, [self._population, *totals], tolerances)

    def _describe_infeasible_total(self, index: int, minimum: float, maximum: float) -> str:
        limits = f"{minimum:,.7g} to {maximum:,.7g}" if np.isfinite(minimum) else f"at most {maximum:,.7g}"
        limits = limits if np.isfinite(maximum) else f"{minimum:,.7g} or more"
        return f"{_format_margin(self.labels[index])} is {self._population[index]:,.7g} but can only reach {limits}"

    def build_error(self, weighting: Weighting, subject: str = "") -> InputError:
        """Build the error for a calibration that did not converge. It names the infeasible margins."""
        design_weights = weighting.rows.sample.weights
        low, high = get_g_weight_range(weighting.calibration)
        x = _unscale_columns(self._frame, self._frame.table[:, :-1])
        violations = []
        joint_violations = []
        gap_scales = []
        for index, (combination, total) in enumerate(zip(self._column_to_margin, self._population, strict=True)):
            values = x @ combination
            magnitudes = np.abs(values)
            is_nonzero = magnitudes > 1e-12 * magnitudes.max()
            parts = design_weights * np.where(is_nonzero, values, 0)
            minimum, maximum = (parts @ np.select([parts > 0, parts < 0], ends) for ends in ([low, high], [high, low]))
            if not minimum < total < maximum:
                violations.append(self._describe_infeasible_total(index, minimum, maximum))
            elif index and self._frame.intercept and np.isfinite(low).all():
                limits = design_weights * low, design_weights * np.minimum(high, 1e30), self._population[0]
                minimum, maximum = -_compute_max_total(-values, *limits), _compute_max_total(values, *limits)
                if not minimum < total < maximum:
                    description = self._describe_infeasible_total(index, minimum, maximum)
                    joint_violations.append(f"{description} with weights that sum to N")
            gap_scales.append(np.sqrt(np.abs(parts * values).sum()))
        cause = "; ".join((violations or joint_violations)[:_MAX_REPORTED_MARGINS])
        if not cause:
            table = self.build_table(design_weights, np.nan_to_num(weighting.weights))
            worst = np.argsort(-np.abs(table["gap"].to_numpy()) / gap_scales)
            cause = describe_missed_margins(table["gap"].iloc[worst])
        return build_convergence_error(weighting.calibration, subject, cause)


def check_aliased_totals(weighting: Weighting, is_selected: np.ndarray, names: list[str], known: KnownTotals) -> None:
    """Raise if aliased margins, such as regions and their districts, have inconsistent totals."""
    frame = weighting.rows.frame
    swept = weighting.least_squares
    if weighting.ridge.any() or not (is_aliased := is_selected & ~swept.columns).any():
        return
    calibrated_totals = _compute_totals(frame, weighting.weights)[1:]
    magnitudes = frame.totals[0] * (frame.scale + np.abs(frame.centre))[:-1]
    if (differs := is_aliased & (np.abs(calibrated_totals - known.totals) > TOTALS_TOLERANCE * magnitudes)).any():
        column = int(differs.argmax())
        collinear_names = np.array(names)[swept.columns & (np.abs(swept.matrix[column, :-1]) > 1e-6)]
        relation = f"a linear combination of {quote_names(collinear_names)}" if len(collinear_names) else "constant"
        raise InputError(
            f"In the sample '{names[column]}' is {relation}, which implies a total of "
            f"{calibrated_totals[column]:,.10g}, but the population's is {known.totals[column]:,.10g}. Make the totals "
            "agree, merge levels, or remove a term."
        )


def find_far_rows(x: np.ndarray, names: list[str], known: KnownTotals) -> pd.DataFrame | None:
    """Find the population rows outside the sample's range by more than its width, in decreasing order of distance."""
    if known.units is None or known.index is None or not names:
        return None
    low = x.min(0)
    high = x.max(0)
    width = np.where(high > low, high - low, np.inf)
    rows = np.flatnonzero(((known.units < low - width) | (known.units > high + width)).any(1))
    outlying_units = known.units[rows]
    distances = np.maximum(low - outlying_units, outlying_units - high) / width
    order = np.argsort(-distances.max(1), kind="stable")
    rows = rows[order]
    columns = distances.argmax(1)[order]
    values = np.array(names)[columns], known.units[rows, columns], low[columns], high[columns]
    return pd.DataFrame(dict(zip(FAR_ROW_COLUMNS, values, strict=True)), known.index[rows])
