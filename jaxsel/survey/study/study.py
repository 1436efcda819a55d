"""One replicate of a simulation study: draw a sample, and apply every strategy's estimator to it.

The steps are those of `estimate`: select a model, calibrate, estimate, and estimate the variance.
"""

from dataclasses import replace

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float, Int, PRNGKeyArray

from jaxsel._runtime.arrays import Array, Parameter, segment_sum, to_parameter_array, xp
from jaxsel._runtime.control_flow import map_sequentially
from jaxsel._runtime.kernels import kernel
from jaxsel._runtime.random_keys import derive_keys
from jaxsel._runtime.trees import tree_concatenate, tree_take
from jaxsel.regression.criteria import Criterion
from jaxsel.regression.linear.sweep import SweepState
from jaxsel.regression.search.greedy import GreedySearch
from jaxsel.survey.calibration import Calibration, Linear
from jaxsel.survey.designs.base import Design
from jaxsel.survey.designs.nonresponse import Nonresponse, Respondents
from jaxsel.survey.designs.sample import Lonely, Sample
from jaxsel.survey.estimator import build_training, compute_precisions, resolve_variance_method, weigh
from jaxsel.survey.folds import DealtFolds, Folds, Rows, Split, split_sample
from jaxsel.survey.frame import Frame
from jaxsel.survey.greg import Greg, Moments
from jaxsel.survey.statistics import Estimand, Total
from jaxsel.survey.study.model_selector import (
    ModelSelector,
    SettingChoices,
    add_batch_axis,
    group_by_structure,
    scan_modules,
)
from jaxsel.survey.study.outcomes import Outcome, OutcomeFields, Replicate, Targets, compute_skewness_fields
from jaxsel.survey.study.response_variance import ResponseLinearized, compute_response_precision, compute_sum_precision
from jaxsel.survey.variance.crossfit import CrossFitted
from jaxsel.survey.variance.degrees_of_freedom import compute_design_df
from jaxsel.survey.variance.linearized import Linearized
from jaxsel.survey.variance.method import Precision, VarianceMethod
from jaxsel.survey.variance.naive import Naive
from jaxsel.survey.weighting import Weighting
from jaxsel.survey.working_models.choice import Choice, FixedModel, WorkingModel, merge_choices, take_first
from jaxsel.survey.working_models.lasso import LassoModel
from jaxsel.survey.working_models.logistic import LogisticModel

Strategy = Criterion | WorkingModel | LogisticModel | None
"""A criterion for the study's search, a model with its own selection rule, or None for the full model."""


def _average_within_households(rows: Rows, household: Array) -> Rows:
    """Replace each row's columns, weight and working variance by their means over its household."""
    frame, table, sample, dispersion = rows
    is_real = (sample.weights > 0).astype(table.dtype)
    group = xp.searchsorted(xp.sort(household), household)
    values = xp.column_stack([table[:, :-1], sample.weights, dispersion * xp.ones_like(is_real)])
    sums = segment_sum(values * is_real[:, None], group, len(group))[group]
    means = xp.where(is_real[:, None] > 0, sums / sums[:, :1], values)
    table = xp.column_stack([means[:, :-2], table[:, -1]])
    return Rows(frame, table, replace(sample, weights=means[:, -2]), means[:, -1])


def _build_greg_from_slopes(moments: Moments, columns: Array, slopes: Array) -> Greg:
    """Build a `Greg` from `slopes`. Only the last row of the swept matrix (slopes and residual) is valid."""
    correlations = moments.correlations.matrix[-1]
    last_row = xp.append(slopes, correlations[-1] - (correlations[:-1] * slopes).sum())
    return Greg(moments, SweepState(xp.broadcast_to(last_row, moments.correlations.matrix.shape), columns))


class Study(eqx.Module):
    """A grid of criteria and ridges, evaluated on shared samples.

    Args:
        frame: The population.
        design: The sampling design.
        search: The search that is run with each criterion.
        criteria: Each is a `Criterion`, a `WorkingModel`, a `LogisticModel`, or None to keep every term. List
            information criteria by decreasing penalty, so that each forward search resumes the preceding one.
        ridges: Each is one value, or one for each column. It is added to the model's own ridge.
        variance: "auto", "linearized", "jackknife", "naive" or a `VarianceMethod`.
        true_slopes: The slopes from which `slope_error` is measured, if known.
        lassos: A `LassoModel` with an array of penalties, which share one path. Their outcomes follow the criteria's.
        targets: The quantities to estimate. Defaults to the total of the frame's response.
        keys: The variables on which models are selected, with NaN for missing values. Defaults to the frame's response.
        calibration: The calibration method of the linear models.
        dispersion: The working variance of each row.
        households: The household index of each row. The members of a household get equal weights.
        lonely: The variance rule for a stratum with one sampling unit.
        folds: The assignment of sampling units to folds. Selection is repeated without each fold.
        full_setting: The flat index, in criteria x ridges, of a setting to report as the full model, which is then not
            fitted separately.
    """

    frame: Frame
    design: Design
    search: GreedySearch
    criteria: tuple[Strategy, ...]
    ridges: Parameter = eqx.field(converter=to_parameter_array, default=(0.0,))
    variance: str | VarianceMethod = "auto"
    true_slopes: Float[Array, " columns"] | None = None
    lassos: LassoModel | None = eqx.field(default=None, kw_only=True)
    targets: Targets | None = eqx.field(default=None, kw_only=True)
    keys: Float[Array, "units keys"] | None = eqx.field(default=None, kw_only=True)
    calibration: Calibration = eqx.field(default_factory=Linear, kw_only=True)
    dispersion: Float[Array, " units"] | None = eqx.field(default=None, kw_only=True)
    households: Int[Array, " units"] | None = eqx.field(default=None, kw_only=True)
    lonely: Lonely = eqx.field(static=True, default="remove", kw_only=True)
    folds: Folds = eqx.field(default_factory=DealtFolds, kw_only=True)
    full_setting: int | None = eqx.field(static=True, default=None, kw_only=True)

    @property
    def shape(self) -> tuple[int, int]:
        """The number of criteria plus lassos, and the number of ridges."""
        return len(self.criteria) + (0 if self.lassos is None else len(self.lassos.lasso)), len(self.ridges)

    @property
    def method(self) -> VarianceMethod:
        """The variance method of every calibrated estimate."""
        return resolve_variance_method(self.variance, self.frame.intercept or bool(self.search.space.term_widths))

    @property
    def adjusts_for_skewness(self) -> bool:
        """Whether intervals are adjusted for skewness, as those of the default variance method are."""
        return isinstance(resolve_variance_method(self.variance), CrossFitted)

    @property
    def uses_folds(self) -> bool:
        """Whether any model is selected again without each fold."""
        strategies = [strategy for strategy in (*self.criteria, self.lassos) if strategy is not None]
        selects = any(getattr(strategy, "selects", True) for strategy in strategies)
        return selects and self.method.uses_folds and bool(self.search.space.term_widths)

    def _gather_rows(self, sample: Sample) -> Rows:
        table = self.frame.take(sample.rows)
        rows = Rows(self.frame, table, sample.astype(table.dtype))
        if self.dispersion is not None:
            rows = rows._replace(dispersion=xp.take(self.dispersion, sample.rows, mode="clip").astype(table.dtype))
        if self.households is None:
            return rows
        return _average_within_households(rows, xp.take(self.households, sample.rows, mode="clip"))

    def _get_uncalibrated_method(self, sample: Sample) -> VarianceMethod:
        """Return the linearized variance method for an estimate that uses the uncalibrated weights of `sample`."""
        if isinstance(self.design, Nonresponse) and isinstance(sample, Respondents):
            return ResponseLinearized(sample.drawn)
        return Linearized()

    def _compute_fields(self, weighting: Weighting) -> OutcomeFields:
        method = self.method
        if type(method) is Linearized and not weighting.has_margins:
            method = self._get_uncalibrated_method(weighting.rows.sample)
        if self.targets is not None:
            return self.targets.figures(method, weighting, self.adjusts_for_skewness)
        frame, table, _, _ = weighting.rows
        # Centring avoids cancellation in float32. The sum of the weights determines the mean's contribution.
        centred = Estimand(Total(), frame.scale[-1] * table[:, -1:])
        is_linear = type(self.calibration) is Linear and self.calibration.bounds is None
        if is_linear and type(weighting) is Weighting and self.dispersion is None:
            estimate = weighting.fit.total(frame)
        else:
            estimate = centred.estimates(weighting.weights)[0] + frame.centre[-1] * frame.totals[0]
        precision = compute_precisions(method, weighting, [centred])[0]
        return self._build_total_fields(estimate, weighting.rows.sample, centred, precision)

    def _build_total_fields(
        self, estimate: Array, sample: Sample, estimand: Estimand, precision: Precision
    ) -> OutcomeFields:
        fields = {"se": xp.sqrt(precision.variance), "df": precision.df}
        fields |= compute_skewness_fields(sample, estimand, precision) if self.adjusts_for_skewness else {}
        return {"estimate": estimate, **take_first(fields)}

    def _compute_slope_error(self, slopes: Array) -> Array:
        return xp.zeros((), slopes.dtype) if self.true_slopes is None else ((slopes - self.true_slopes) ** 2).sum()

    def _compute_outcome(self, weighting: Weighting) -> Outcome:
        space = self.search.space
        fields = self._compute_fields(weighting)
        return Outcome(
            size=weighting.columns.sum(dtype=xp.int32),
            terms=space.terms_with(weighting.columns) | space.forced_in,
            slope_error=self._compute_slope_error(weighting.slopes),
            is_calibrated=weighting.is_met,
            **{name: xp.where(weighting.is_met, values, xp.nan) for name, values in fields.items()},
        )

    def _compute_horvitz_thompson(self, rows: Rows) -> Outcome:
        frame, table, sample, _ = rows
        method = self._get_uncalibrated_method(sample)
        if self.targets is None:
            y = frame.response(sample.rows)
            estimand = Estimand(Total(), y[:, None])
            if isinstance(method, ResponseLinearized):
                precision = compute_response_precision(y, sample.weights, method.drawn)
            else:
                precision = compute_sum_precision(sample.weights * y, sample, self.lonely)
            precision = precision._replace(df=compute_design_df(sample, estimand))
            fields = self._build_total_fields((sample.weights * y).sum(), sample, estimand, precision)
        else:
            no_columns = Rows(
                Frame.of(table[:, :0], table[:, -1], intercept=False), table[:, np.array([0, -1])], sample
            )
            uncalibrated = weigh(FixedModel(xp.zeros(0, bool)), no_columns, lonely=self.lonely)
            fields = self.targets.figures(method, uncalibrated, self.adjusts_for_skewness)
        return Outcome(
            size=xp.int32(0),
            terms=xp.zeros(len(self.search.space.term_widths), bool),
            slope_error=self._compute_slope_error(xp.zeros(table.shape[1] - 2, table.dtype)),
            is_calibrated=xp.array(True),
            **fields,
        )

    def _compute_linear_outcomes(self, rows: Rows, split: Split | None, chosen: SettingChoices) -> Outcome:
        def compute_setting_outcome(setting: tuple[Choice, Array | None]) -> Outcome:
            choice, slopes = setting
            weighting = Weighting.of(rows, chosen.moments, choice, split, self.calibration, self.lonely)
            if slopes is not None and isinstance(self.method, Naive):
                # `Naive` reads only the slopes and the residual, so XLA can eliminate the sweeps of the original fit.
                weighting = replace(weighting, fit=_build_greg_from_slopes(chosen.moments, choice.columns[0], slopes))
            return self._compute_outcome(weighting)

        return map_sequentially(compute_setting_outcome, (chosen.choices, chosen.slopes))

    def _compute_logistic_outcomes(self, rows: Rows, split: Split | None, keys: list[Array] | None) -> list[Outcome]:
        def fit_model(_: None, model: LogisticModel) -> tuple[None, Outcome]:
            return None, self._compute_outcome(weigh(model, rows, split, lonely=self.lonely, keys=keys))

        rules = [strategy.model for strategy in self.criteria if isinstance(strategy, LogisticModel)]
        models = [LogisticModel(replace(rule, ridge=rule.ridge + ridge)) for rule in rules for ridge in self.ridges]
        return [scan_modules(fit_model, None, group) for group in group_by_structure(models)]

    def _prepare_inputs(self, sample: Sample) -> tuple[Rows, Split | None, list[Array] | None]:
        rows = self._gather_rows(sample)
        split = split_sample(self.folds, rows.sample, rows.table) if self.uses_folds else None
        return rows, split, None if self.keys is None else list(xp.take(self.keys, sample.rows, axis=0, mode="clip").T)

    def choose(self, sample: Sample) -> SettingChoices | None:
        """Select the models, which is the first step of `estimate`.

        Args:
            sample: Rows of the frame, with their design.

        Returns:
            The sample's moments and the choices of the linear settings, or None if there are no such settings. The full
                model is the last choice, so that one compiled estimator handles all of them.
        """
        strategies = [item for item in self.criteria if not isinstance(item, LogisticModel)]
        includes_full_model = self.full_setting is None
        if not (strategies or self.lassos or includes_full_model):
            return None
        rows, split, keys = self._prepare_inputs(sample)
        trainings = [build_training(rows, split, key) for key in keys or [None]]
        selectors = [ModelSelector(self.search, training, isinstance(self.method, Naive)) for training in trainings]
        chosen = [
            selector(strategies, self.lassos, xp.asarray(self.ridges), includes_full_model) for selector in selectors
        ]
        if keys is None:
            return chosen[0]
        moments = Moments.from_rows(rows.frame, rows.table, rows.sample.weights / rows.dispersion)
        return SettingChoices(moments, merge_choices([item.choices for item in chosen]))

    def estimate(self, sample: Sample, chosen: SettingChoices | None = None) -> Replicate:
        """Apply every strategy to one sample.

        Args:
            sample: Rows of the frame, with their design.
            chosen: The result of `choose(sample)`, if it is already computed.

        Returns:
            The outcomes.
        """
        chosen = chosen or self.choose(sample)
        rows, split, keys = self._prepare_inputs(sample)
        linear = [] if chosen is None else [self._compute_linear_outcomes(rows, split, chosen)]
        outcomes = tree_concatenate(self._compute_logistic_outcomes(rows, split, keys) + linear)
        is_linear = np.ones(self.shape, bool)
        for index, strategy in enumerate(self.criteria):
            is_linear[index] = not isinstance(strategy, LogisticModel)
        indices = np.argsort(np.argsort(is_linear.ravel(), kind="stable"))
        full = tree_take(outcomes, -1 if self.full_setting is None else indices[self.full_setting])
        baselines = tree_concatenate([add_batch_axis(self._compute_horvitz_thompson(rows)), add_batch_axis(full)])
        return Replicate(tree_take(outcomes, indices.reshape(self.shape)), baselines)

    def replicate(self, key: PRNGKeyArray) -> Replicate:
        """Draw one sample, and apply every strategy to it.

        Args:
            key: A JAX random key.

        Returns:
            The outcomes.
        """
        return self.estimate(self.design.draw(key))

    def run(self, key: PRNGKeyArray, indices: Int[Array, " replicates"]) -> Replicate:
        """Run a batch of replicates. Each depends only on `key` and its index.

        Args:
            key: A JAX random key.
            indices: The replicate indices.

        Returns:
            The outcomes, with a leading axis of replicates.
        """
        return _run_replicates(self, key, indices)


@kernel()
def _run_replicates(study: Study, key: PRNGKeyArray, indices: Array) -> Replicate:
    return jax.vmap(study.replicate)(derive_keys(key, indices))
