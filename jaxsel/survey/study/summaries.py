"""Streaming summary statistics of replicates, with Monte Carlo errors (Morris, White and Crowther, 2019).

Arrays of statistics have shape (settings, estimates). A replicate without an estimate is counted, and excluded from the
statistics of that estimate.
"""

from math import comb
from typing import Any, NamedTuple

import numpy as np

from jaxsel.survey.study.outcomes import Outcome
from jaxsel.survey.variance.intervals import compute_proportion_interval, compute_skewed_quantiles, compute_t_quantile

PAIRED_TEST_LEVEL = 0.9545
"""The confidence level of the paired test on mean squared errors: about two Monte Carlo errors."""


class Truth(NamedTuple):
    """The true values with which the estimates are compared.

    Attributes:
        values: The true value of each estimate.
        magnitudes: The magnitude of the inputs of each estimate, which bounds its rounding error.
        is_share: A mask of the estimates that use Korn and Graubard's interval.
        slopes: The true slope of each term, if known.
    """

    values: np.ndarray
    magnitudes: np.ndarray
    is_share: np.ndarray
    slopes: np.ndarray | None


class _PowerSums:
    """Running sums of powers of a quantity, centred on an early value to avoid cancellation. NaN is ignored."""

    def __init__(self, first_batch: np.ndarray, order: int) -> None:
        typical_values = np.fmax.reduce(first_batch[:8])
        self._origin = np.nan_to_num(typical_values)
        self._sums = np.zeros((order + 1, *self._origin.shape))

    def add(self, values: np.ndarray) -> None:
        # With the replicates along a contiguous last axis, NumPy's sums are vectorised.
        deviations = np.subtract(np.moveaxis(values, 0, -1), self._origin[..., None], order="C")
        is_missing = np.isnan(deviations)
        deviations[is_missing] = 0
        self._sums[0] += len(values) - is_missing.sum(-1) if is_missing.any() else len(values)
        self._sums[1] += deviations.sum(-1)
        power = deviations
        for order in range(2, len(self._sums)):
            self._sums[order] += np.vecdot(power, deviations)
            power = power * deviations if order + 1 < len(self._sums) else power

    @property
    def count(self) -> np.ndarray:
        return np.asarray(self._sums[0])

    def compute_central_moment(self, order: int) -> np.ndarray:
        raw = self._sums / self.count
        terms = [comb(order, k) * raw[k] * (-raw[1]) ** (order - k) for k in range(order + 1)]
        return np.maximum(np.asarray(sum(terms)), 0)

    def compute_mean(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and its standard error."""
        return self._origin + self._sums[1] / self.count, np.sqrt(self.compute_central_moment(2) / (self.count - 1))


def _compute_root_mean(mean: np.ndarray, error: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the square root of a mean square, and its standard error by the delta method."""
    mean = np.maximum(mean, 0)
    return np.sqrt(mean), error / (2 * np.sqrt(np.where(mean > 0, mean, 1)))


def _is_covered(outcome: Outcome, truth: Truth, level: float) -> np.ndarray:
    """Whether the interval that `estimate` would report contains the true value. False if there is no interval."""
    estimate, se, df = outcome.estimate, outcome.se, np.asarray(outcome.df)
    # With this tolerance, an exact estimate (as in a census) covers the true value despite rounding error.
    rounding = 64 * np.finfo(estimate.dtype).eps * truth.magnitudes
    if outcome.lower is not None:
        # A bound outside the range of the sample is NaN, and that side of the interval is unbounded.
        return ~(outcome.lower > truth.values) & ~(outcome.upper < truth.values) & ~np.isnan(se)
    excess = np.abs(estimate - truth.values) - rounding
    # t quantiles are slow. Those for the maximum and the minimum df decide most replicates.
    is_covered = excess <= compute_t_quantile(level, np.inf) * se
    is_undecided = ~is_covered & (excess <= compute_t_quantile(level, np.fmin.reduce(df, None)) * se)
    is_covered[is_undecided] = excess[is_undecided] <= compute_t_quantile(level, df[is_undecided]) * se[is_undecided]
    if outcome.skewness is not None and outcome.design_df is not None:
        is_missed = ~is_covered
        skewed_df = np.maximum(outcome.design_df, df)[is_missed]
        below, above = compute_skewed_quantiles(level, skewed_df, outcome.skewness[is_missed])
        multipliers = np.where((estimate > truth.values)[is_missed], below, above)
        is_covered[is_missed] = excess[is_missed] <= multipliers * se[is_missed]
    if outcome.rows is not None and outcome.even_rows is not None:
        share_fields = np.array([estimate, se, df, outcome.rows, outcome.even_rows], float)[..., truth.is_share]
        share, share_se, share_df, rows, effective_rows = share_fields
        lower, upper = compute_proportion_interval(share, share_se, share_df, rows, effective_rows, level)
        shares, tolerance = truth.values[truth.is_share], rounding[truth.is_share]
        is_covered[..., truth.is_share] = (lower - tolerance <= shares) & (shares <= upper + tolerance)
    return is_covered


def _count_selected(packed_terms: np.ndarray, is_counted: np.ndarray) -> np.ndarray:
    """Count each model's terms that are in the mask `is_counted`."""
    return np.bitwise_count(packed_terms & np.packbits(is_counted)).sum(-1, keepdims=True)


def _count_inclusions(packed_terms: np.ndarray) -> np.ndarray:
    """Count the replicates that set each bit. Maps shape (replicates, settings, bytes) to (settings, bits)."""
    by_byte = np.ascontiguousarray(np.moveaxis(packed_terms, 0, -1))
    counts = [(by_byte >> shift & 1).sum(-1, dtype=np.uint32) for shift in reversed(range(8))]
    return np.stack(counts, -1).reshape(len(by_byte), -1)


class OutcomeAccumulator:
    """Accumulates summary statistics from batches of outcomes with shape (replicates, settings, estimates).

    Args:
        truth: The true values.
        level: The confidence level of the intervals.
        term_count: The number of terms.
    """

    def __init__(self, truth: Truth, level: float, term_count: int) -> None:
        self._truth = truth
        self._level = level
        self._term_count = term_count
        self._sums: dict[str, _PowerSums] = {}
        self._inclusion_counts: np.ndarray | int = 0
        self._failure_counts: np.ndarray | int = 0
        self._count = 0

    @np.errstate(all="ignore")
    def add(self, outcome: Outcome) -> None:
        """Accumulate a batch of replicates."""
        error = outcome.estimate - self._truth.values
        error[np.isinf(error)] = np.nan
        quantities = {
            "bias": error,
            "rmse": error**2,
            "mean_se": np.where(np.isnan(error), np.nan, outcome.se),
            "coverage": np.where(np.isnan(error), np.nan, _is_covered(outcome, self._truth, self._level)),
            "mean_size": outcome.size[..., None],
        }
        if (slopes := self._truth.slopes) is not None:
            quantities |= {
                "slope_error": outcome.slope_error[..., None],
                "true_selected": _count_selected(outcome.terms, slopes != 0),
                "false_selected": _count_selected(outcome.terms, slopes == 0),
            }
        for name, values in quantities.items():
            values = values.astype(float, copy=False)
            if name not in self._sums:
                self._sums[name] = _PowerSums(values, 4 if name == "bias" else 2)
            self._sums[name].add(values)
        batch_inclusion_counts = _count_inclusions(outcome.terms)[:, : self._term_count]
        self._inclusion_counts = self._inclusion_counts + batch_inclusion_counts
        self._failure_counts = self._failure_counts + (~np.asarray(outcome.is_calibrated)).sum(0)[:, None]
        self._count += len(error)

    @property
    def inclusion(self) -> np.ndarray:
        """The fraction of replicates that selected each term, with shape (settings, terms)."""
        return np.asarray(self._inclusion_counts) / self._count

    @np.errstate(all="ignore")
    def compute_statistics(self) -> dict[str, np.ndarray]:
        """Return each statistic followed by its Monte Carlo error, then the `failed` and `undefined` counts."""
        errors = self._sums["bias"]
        variance = errors.compute_central_moment(2)
        variance_error = np.sqrt(np.maximum(errors.compute_central_moment(4) - variance**2, 0) / (errors.count - 1))
        statistics = {
            "bias": errors.compute_mean(),
            "sd": _compute_root_mean(*np.array([variance, variance_error]) * errors.count / (errors.count - 1)),
        }
        for name, sums in self._sums.items():
            mean = sums.compute_mean()
            statistics[name] = _compute_root_mean(*mean) if name in ("rmse", "slope_error") else mean
        truth = self._truth.values
        statistics["cv"] = tuple(np.array(statistics["rmse"]) / np.where(truth, np.abs(truth), np.nan))
        values_by_name: dict[str, Any] = {}
        for name, (value, mcse) in statistics.items():
            values_by_name |= {name: value, f"{name}_mcse": mcse}
        undefined_counts = self._count - errors.count.astype(int) - self._failure_counts
        values_by_name |= {"failed": self._failure_counts, "undefined": undefined_counts}
        return {name: np.broadcast_to(values, errors.count.shape) for name, values in values_by_name.items()}


@np.errstate(all="ignore")
def find_best_settings(estimates: np.ndarray, truth: np.ndarray, rmse: np.ndarray) -> list[int]:
    """Find the setting with the minimum error, and those that a paired test does not show to be worse.

    Args:
        estimates: The estimates, with shape (settings, estimates, replicates).
        truth: The true value of each estimate.
        rmse: The RMSE, with shape (settings, estimates). Each estimate's squared errors are divided by their mean over
            the settings.

    Returns:
        The indices of those settings, by increasing error.
    """
    scales = np.nansum(rmse**2, 0) / np.isfinite(rmse).sum(0)
    is_compared = scales > (1e-12 * truth) ** 2
    order = np.argsort(np.where(is_compared, rmse**2 / scales, 0).sum(1), kind="stable")

    def compute_losses(setting: int) -> np.ndarray:
        total = np.zeros(estimates.shape[2])
        for index in np.flatnonzero(is_compared):
            total += np.nan_to_num((estimates[setting, index] - truth[index]) ** 2 / scales[index], posinf=0)
        return np.where(np.isfinite(estimates[setting]).any(0), total, np.nan)

    min_losses = compute_losses(order[0])

    def is_significantly_worse(setting: int) -> bool:
        differences = compute_losses(setting) - min_losses
        differences = differences[~np.isnan(differences)]
        if (count := len(differences)) < 2:
            return False
        margin = compute_t_quantile(PAIRED_TEST_LEVEL, count - 1) * differences.std(ddof=1) / count**0.5
        # The threshold 1e-9 ignores rounding differences between settings with equal estimates.
        return differences.mean() > max(margin, 1e-9)

    return [int(order[0]), *(int(setting) for setting in order[1:] if not is_significantly_worse(setting))]
