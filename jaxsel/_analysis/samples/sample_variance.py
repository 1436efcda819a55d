"""The application of a variance method to one sample, and its replicate weights."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import jax
import numpy as np

from jaxsel._analysis.samples.calibrated_sample import CalibratedSample
from jaxsel._analysis.samples.respondents import RespondentDesign
from jaxsel._core.errors import InputError
from jaxsel._core.progress import track_progress
from jaxsel._inputs.samples.export_format import format_replicate_name
from jaxsel._inputs.samples.models import validate_variance
from jaxsel._inputs.samples.replicates import describe_columns
from jaxsel._runtime.dispatch import Stage, dispatch
from jaxsel._runtime.kernels import kernel
from jaxsel.survey.estimator import compute_precisions, get_variance_name, resolve_variance_method
from jaxsel.survey.sparse_calibration import SparseWeighting
from jaxsel.survey.statistics import Domains, Estimand, Mean, Total, add_reference_sums
from jaxsel.survey.variance.crossfit import CrossFitted, compute_crossfit_terms
from jaxsel.survey.variance.degrees_of_freedom import compute_design_df, compute_welch_df
from jaxsel.survey.variance.jackknife import Jackknife, compute_jackknife_weights, iterate_deleted_units
from jaxsel.survey.variance.linearized import Linearized, compute_domain_residuals, compute_linearized_terms
from jaxsel.survey.variance.method import Precision
from jaxsel.survey.variance.naive import Naive
from jaxsel.survey.variance.replicates import Replicated, compute_domain_df, concatenate_estimates, split_by_estimand
from jaxsel.survey.variance.reselected import Reselected
from jaxsel.survey.variance.skewness import compute_row_skewness
from jaxsel.survey.variance.sparse_linearized import SparseLinearized, compute_sparse_residuals
from jaxsel.survey.weighting import Weighting, calibrate_replicate

MAX_JACKKNIFE_ELEMENT_COUNT = 10**9
"""The maximum of rows x sampling units for a jackknife."""

MAX_EXPORTED_ELEMENT_COUNT = 10**8
"""The maximum of rows x replicates for exported jackknife weights."""

_PRODUCTS_PER_SWEEP = 300_000
"""The number of multiplications in a Gram product that take as long as one sweep, in NumPy."""


@kernel()
def _compute_row_skewness(weighting: Weighting | SparseWeighting, estimand: Estimand) -> np.ndarray:
    if isinstance(weighting, SparseWeighting):
        residuals = compute_sparse_residuals(weighting, estimand)
    else:
        residuals = compute_domain_residuals(weighting, estimand)
    return compute_row_skewness(estimand, weighting.weights * residuals)


class SampleVariance:
    """A variance method, configured for one sample.

    Attributes:
        method: The method.
        design: The design that it reads.
        name: The method's name in results.
        adjusts_for_skewness: Whether its intervals are extended in the direction of the skew.
        is_population_scale: Whether the weights sum to the population's size.
        notes: The inputs that the method read or omitted.
    """

    def __init__(self, sample: CalibratedSample, variance: Any) -> None:
        self._sample = sample
        self.method = resolve_variance_method(validate_variance(variance), sample.weighting.has_margins)
        self.adjusts_for_skewness = variance in ("auto", "crossfit") or isinstance(variance, CrossFitted)
        self.is_population_scale = sample.design.is_population_scale
        self.design = sample.design.build_sample(as_declared=variance not in ("auto", "crossfit"))
        self.notes: list[str] = []
        if variance == "auto" and sample.replicates is not None:
            self.method = sample.replicates
            self.design = sample.exported_design or self.design
            columns = describe_columns(sample.replicate_names)
            self.notes.append(sample.replicate_note or f"The replicate weights are {columns}.")
        elif variance == "jackknife" and self.design.later:
            self._omit_later_stages()
        self.name = get_variance_name(self.method)
        if sample.sparse is not None:
            self._adapt_to_sparse_table(variance)
        self._unit_count = sum(len(stage.fraction) for stage in self.design.stages)
        self._jackknife_size = isinstance(self.method, Jackknife) * len(self.design.rows) * self._unit_count
        if self._jackknife_size > MAX_JACKKNIFE_ELEMENT_COUNT:
            raise InputError(
                f"A jackknife of {self._unit_count:,} sampling units on {len(self.design.rows):,} rows exceeds "
                f"the limit of {MAX_JACKKNIFE_ELEMENT_COUNT:,} units x rows. "
                'Use variance="linearized", which agrees closely at this size.'
            )

    def _adapt_to_sparse_table(self, variance: Any) -> None:
        if type(self.method) is Linearized:
            self.method = SparseLinearized(corrects_leverage=False)
        elif variance == "auto" and self._sample.replicates is None:
            self.method, self.name = SparseLinearized(corrects_leverage=True), "leverage-corrected"
        elif type(self.method) not in (Jackknife, Replicated):
            self._sample = self._sample.dense

    def _omit_later_stages(self) -> None:
        designs = self.design, self._sample.design.build_sample(as_declared=True, omits_later_stages=True)
        self.design = designs[1]
        if len({sum((stage.fraction < 1).sum() for stage in design.stages) for design in designs}) > 1:
            self.notes.append(
                "As in R, the jackknife omits the variance within sampled clusters that their fpc removes. "
                "variance=jaxsel.survey.Jackknife() includes it."
            )

    @property
    def _reselected(self) -> Reselected | None:
        """The replacement for the provided replicates after selection, or None. It is computed on first use."""
        return self._sample.reselected if self.method is self._sample.replicates else None

    @property
    def has_replicates(self) -> bool:
        """Whether the method is a jackknife or uses replicate weights."""
        return isinstance(self.method, Jackknife) or self.method is self._sample.replicates

    @property
    def term_count(self) -> int:
        """The number of replicates or sampling units, which bounds the rows of `compute_terms`."""
        return len(self._sample.replicate_names) if self.method is self._sample.replicates else self._unit_count

    def _build_weighting(self) -> Any:
        weighting = self._sample.fold_weighting if self.method.uses_folds else self._sample.weighting
        return replace(weighting, rows=weighting.rows._replace(sample=self.design))

    def __call__(self, estimands: Sequence[Estimand]) -> list[Precision]:
        """Compute each estimand's variances, degrees of freedom and, if the method provides it, skewness."""
        if isinstance(self.method, Naive):
            return [self._compute_naive_precision(estimand) for estimand in estimands]
        if isinstance(self.method, Jackknife) and isinstance(self._sample.design, RespondentDesign):
            variances = split_by_estimand(np.square(self.compute_terms(estimands)).sum(0), estimands)
            pairs = zip(variances, estimands, strict=True)
            return [Precision(variance, compute_design_df(self.design, estimand)) for variance, estimand in pairs]
        weighting = self._build_weighting()
        row_count, column_count = weighting.rows.table.shape
        sweep_count = self._unit_count * (column_count + 4 + row_count * column_count**2 / _PRODUCTS_PER_SWEEP)
        method = self._reselected or self.method
        with dispatch(Stage.JACKKNIFE if isinstance(method, Jackknife) else Stage.VARIANCE, sweep_count):
            precisions = jax.device_get(compute_precisions(method, weighting, list(estimands)))
        if all(np.isnan(precision.variance).all() for precision in precisions):
            for name, weights, _ in self.iterate_replicates():
                self._sample.check_replicate_converges(name, weights)
        if self.method is self._sample.replicates:
            return [self._add_domain_statistics(*pair) for pair in zip(estimands, precisions, strict=True)]
        return precisions

    def compute_terms(self, estimands: Sequence[Estimand]) -> np.ndarray:
        """Compute a matrix U, with a column for each estimate, for which `U'U` is their covariance.

        The naive method and custom methods define only variances, so they get the linearized terms.
        """
        if self.has_replicates:
            return self.compute_replicate_terms(lambda weights: concatenate_estimates(estimands, weights))
        if isinstance(self.method, SparseLinearized):
            return np.asarray(self.method.compute_terms(self._build_weighting(), estimands))
        compute = compute_crossfit_terms if isinstance(self.method, CrossFitted) else compute_linearized_terms
        return np.asarray(compute(self._build_weighting(), estimands))

    def compute_total_terms(self, values: np.ndarray) -> np.ndarray:
        """Compute `compute_terms` for the weighted total of each column of `values`."""
        if self.has_replicates:
            return self.compute_replicate_terms(lambda weights: weights @ values)
        return self.compute_terms([Estimand(Total(), column[:, None]) for column in values.T])

    def compute_replicate_terms(self, estimator: Callable[[np.ndarray], Any]) -> np.ndarray:
        """Compute each replicate's scaled error in `estimator` of the final weights, or 0 where that is undefined."""
        scales, estimates = zip(
            *((scale, estimator(weights)) for _, weights, scale in self._calibrate_replicates()), strict=True
        )
        errors = np.array(estimates) - estimator(self._sample.weighting.weights)
        return np.sqrt(scales)[:, None] * np.where(np.isfinite(errors), errors, 0)

    def compute_df(self, is_included: np.ndarray) -> float:
        """Compute the design's degrees of freedom in the rows of the mask `is_included`."""
        estimand = Estimand(Total(), np.ones((len(is_included), 1)), Domains(np.where(is_included, 0, 1)))
        if self.method is self._sample.replicates:
            return float(self._compute_replicate_df(estimand)[0])
        return float(compute_design_df(self.design, estimand)[0])

    @property
    def _has_known_units(self) -> bool:
        """Whether the replicate weights come with their sampling units and strata."""
        return self._sample.exported_design is not None or self._sample.replicate_note is not None

    def _compute_replicate_df(self, estimand: Estimand) -> np.ndarray:
        replicates = cast(Replicated, self.method)
        if self._sample.exported_design is not None:
            return np.asarray(compute_design_df(self.design, estimand))
        if self._has_known_units:
            return np.minimum(compute_design_df(self.design, estimand), replicates.df)
        return compute_domain_df(replicates.weights, estimand.domains, int(replicates.df))

    def _add_domain_statistics(self, estimand: Estimand, precision: Precision) -> Precision:
        """Add each domain's degrees of freedom and skewness to a variance from replicate weights."""
        weighting = self._sample.weighting
        with dispatch(Stage.VARIANCE):
            skewness = np.asarray(_compute_row_skewness(weighting, estimand))
        df = self._compute_replicate_df(estimand)
        if self._has_known_units:
            return Precision(precision.variance, df, skewness)
        # Within one sampling unit, every replicate gives a mean the same value.
        lacks_variance = add_reference_sums(estimand, 1.0 * (df == 0)) * (not isinstance(estimand.statistic, Total)) > 0
        if estimand.reference is not None:
            terms = weighting.weights * estimand.influence(weighting.weights)
            df = np.fmin(compute_welch_df(estimand, terms, df), cast(Replicated, self.method).df)
        return Precision(np.where(lacks_variance, np.nan, precision.variance), df, skewness)

    def _compute_naive_precision(self, estimand: Estimand) -> Precision:
        if type(estimand.statistic) not in (Total, Mean) or estimand.domains.of_row is not None:
            raise InputError('The naive variance is for a total or mean without domains. Use variance="linearized".')
        weighting = self._sample.build_naive_weighting(estimand.values[:, 0])
        with dispatch(Stage.VARIANCE):
            return jax.device_get(compute_precisions(self.method, weighting, [estimand])[0])

    def iterate_replicates(self) -> Iterator[tuple[str, np.ndarray, float]]:
        """Yield each replicate's name, design weights and scale, if the method has replicates."""
        if (provided := self._sample.replicates) is self.method:
            scales = np.broadcast_to(provided.scale, len(provided.weights))
            yield from zip(self._sample.replicate_names, provided.weights, scales, strict=True)
        elif isinstance(self.method, Jackknife):
            is_stratified = sum(stage.stratum_count for stage in self.design.stages) > 1
            deletions = iterate_deleted_units(self.design, self._sample.weighting.lonely)
            for number, (stage, unit, stratum, scale) in enumerate(deletions, 1):
                name = format_replicate_name(number, stratum if is_stratified else None)
                yield name, self._compute_jackknife_weights(stage, unit), scale

    def _compute_jackknife_weights(self, stage: Any, unit: int) -> np.ndarray:
        if isinstance(design := self._sample.design, RespondentDesign):
            return self._sample.average_within_households(design.adjust_jackknife_replicate(stage, unit))
        return np.asarray(compute_jackknife_weights(stage, np.asarray(unit)))

    def iterate_calibrated_replicates(self) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each replicate's name and calibrated weights."""
        if self._jackknife_size > MAX_EXPORTED_ELEMENT_COUNT:
            raise InputError(
                f"Weights for {self._unit_count:,} jackknife replicates of {len(self.design.rows):,} rows exceed the "
                f"limit of {MAX_EXPORTED_ELEMENT_COUNT:,}. Group the sampling units into fewer clusters."
            )
        return ((name, weights) for name, weights, _ in self._calibrate_replicates())

    def _calibrate_replicates(self) -> Iterator[tuple[str, np.ndarray, float]]:
        reselected = self._reselected
        with track_progress("Calibrating replicates", self.term_count) as set_progress:
            for index, (name, weights, scale) in enumerate(self.iterate_replicates()):
                calibrated = (
                    reselected.weights[index] if reselected else calibrate_replicate(self._sample.weighting, weights)
                )
                if np.isnan(calibrated).any():
                    self._sample.check_replicate_converges(name, weights)
                set_progress(index + 1)
                yield name, calibrated, scale
