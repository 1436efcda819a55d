"""The steps for one sample: select a model, calibrate, and estimate with a standard error.

`estimate` runs these steps once, and a study maps them over its samples.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import equinox as eqx
from jaxtyping import Bool, Float, Int

from jaxsel._runtime.arrays import Array, Parameter, set_at_index, to_parameter_array, xp
from jaxsel._runtime.kernels import kernel
from jaxsel._runtime.modules import Module
from jaxsel.survey.calibration import Calibration, Linear, RowVector
from jaxsel.survey.designs.sample import Lonely, Sample
from jaxsel.survey.folds import DealtFolds, Rows, Split, Training, compute_training_moments, split_sample
from jaxsel.survey.frame import Frame
from jaxsel.survey.greg import Moments
from jaxsel.survey.logistic_greg import LogisticWeighting, PopulationUnits
from jaxsel.survey.statistics import Domains, Estimand, Mean, Statistic, Total
from jaxsel.survey.variance.crossfit import CrossFitted
from jaxsel.survey.variance.degrees_of_freedom import compute_design_df
from jaxsel.survey.variance.jackknife import Jackknife
from jaxsel.survey.variance.linearized import Linearized
from jaxsel.survey.variance.method import Precision, VarianceMethod
from jaxsel.survey.variance.naive import Naive
from jaxsel.survey.weighting import Weighting
from jaxsel.survey.working_models.choice import Choice, WorkingModel, merge_choices, take_first
from jaxsel.survey.working_models.logistic import LogisticModel

VARIANCE_METHODS: dict[str, VarianceMethod] = {
    "auto": CrossFitted(),
    "crossfit": CrossFitted(),
    "linearized": Linearized(),
    "jackknife": Jackknife(),
    "naive": Naive(),
}


def resolve_variance_method(variance: str | VarianceMethod, has_margins: bool = True) -> VarianceMethod:
    """Resolve a method's name. Without margins, crossfit is replaced by the design's linearized formula."""
    method = VARIANCE_METHODS[variance] if isinstance(variance, str) else variance
    return Linearized() if type(method) is CrossFitted and not has_margins else method


def get_variance_name(method: VarianceMethod) -> str:
    """Get the name of `method` in results."""
    names = {type(builtin): name for name, builtin in VARIANCE_METHODS.items()}
    return names.get(type(method), type(method).__name__.lower())


def replace_response(rows: Rows, y: RowVector) -> Rows:
    """Return `rows` with `y`, centred and scaled, as the last column."""
    frame = rows.frame
    y = y.astype(rows.table.dtype)
    centre = y.mean() * frame.intercept
    scale = xp.abs(y - centre).max()
    scale = xp.where(scale > 0, scale, 1)
    frame = replace(frame, centre=set_at_index(frame.centre, -1, centre), scale=set_at_index(frame.scale, -1, scale))
    return rows._replace(frame=frame, table=set_at_index(rows.table, (slice(None), -1), (y - centre) / scale))


def build_training(rows: Rows, split: Split | None, key: RowVector | None = None) -> Training:
    """Build the training data for the key variable `key`, which is NaN where missing. It defaults to the frame's y."""
    weights = rows.sample.weights / rows.dispersion
    if key is not None:
        weights = xp.where(xp.isnan(key), 0, weights)
        rows = replace_response(rows, xp.where(xp.isnan(key), xp.nanmean(key), key))
    return Training(rows, weights, split, compute_training_moments(rows.frame, rows.table, weights, split))


def weigh(
    model: WorkingModel | LogisticModel,
    rows: Rows,
    split: Split | None = None,
    calibration: Calibration | None = None,
    lonely: Lonely = "remove",
    *,
    keys: Sequence[RowVector] | None = None,
    moments: Moments | None = None,
    population: PopulationUnits | None = None,
) -> Weighting:
    """Select a model for one sample, and calibrate on it.

    Args:
        model: The working model.
        rows: The sample.
        split: The folds without which the model is selected again, for the default standard error.
        calibration: The method; by default linear. A logistic model always uses linear calibration.
        lonely: The rule for a stratum with one sampling unit.
        keys: The variables to select on, with NaN for missing values; by default the frame's y. A column is included if
            it is selected for any of them. A logistic model takes exactly one.
        moments: Without `keys`, the precomputed `Training.moments`, if available.
        population: The rows that a logistic model predicts; by default the frame's.

    Returns:
        The weights, with the fit that produced them.
    """
    weights = rows.sample.weights / rows.dispersion

    def get_training(key: RowVector | None) -> Training:
        if key is None and moments is not None:
            return Training(rows, weights, split, moments)
        return build_training(rows, split, key)

    if isinstance(model, LogisticModel):
        population = population or PopulationUnits(rows.frame.table, rows.frame.table[:, 0])
        return LogisticWeighting.from_training(
            model, get_training(None if keys is None else keys[0]), population, lonely
        )
    if keys is None:
        training = get_training(None)
        return Weighting.of(rows, take_first(training.moments), model.choose(training), split, calibration, lonely)
    choices = merge_choices([model.choose(get_training(key)) for key in keys])
    return Weighting.of(rows, Moments.from_rows(rows.frame, rows.table, weights), choices, split, calibration, lonely)


@kernel()
def compute_precisions(method: VarianceMethod, weighting: Weighting, estimands: Sequence[Estimand]) -> list[Precision]:
    """Compute each estimand's variances and degrees of freedom."""

    def fill_defaults(estimand: Estimand, precision: Precision) -> Precision:
        variance, df, skewness = Precision(*precision)
        df = compute_design_df(weighting.rows.sample, estimand) if df is None else xp.asarray(df)
        return Precision(xp.asarray(variance), df, skewness)

    return [fill_defaults(*pair) for pair in zip(estimands, method(weighting, estimands), strict=True)]


class Estimates(NamedTuple):
    """The output of an `Estimator`.

    Attributes:
        estimate: The estimate in each domain.
        se: Its standard error.
        g_weights: The ratio of each calibrated weight to its design weight.
        is_calibrated: False if no g-weights within the bounds reproduce the totals.
    """

    estimate: Float[Array, " domains"]
    se: Float[Array, " domains"]
    g_weights: Float[Array, " rows"]
    is_calibrated: Bool[Array, ""]


class Estimator(Module):
    """The GREG on some columns of a frame. With no columns and no intercept it is Horvitz-Thompson.

    Args:
        ridge: The penalty on squared standardised slopes.
        bounds: The minimum and the maximum g-weight.
        statistic: "total", "mean" or a `Statistic`.
        variance: "linearized", "crossfit", "jackknife", "naive" or a `VarianceMethod`.
        lonely: The rule for a stratum with one sampling unit.
    """

    ridge: Parameter = eqx.field(converter=to_parameter_array, default=0.0)
    bounds: Parameter = None
    statistic: Literal["total", "mean"] | Statistic = "total"
    variance: str | VarianceMethod = "linearized"
    lonely: Lonely = eqx.field(static=True, default="remove")

    def __call__(
        self,
        frame: Frame,
        sample: Sample,
        kept: Bool[Array, "fits columns"],
        domains: Int[Array, " rows"] | None = None,
        domain_count: int = 1,
    ) -> Estimates:
        """Estimate from one sample.

        Args:
            frame: The rows and the population's totals.
            sample: The sample.
            kept: Row 0 is the mask of the model's columns. For crossfit after selection, row `f + 1` is the mask
                selected without fold f; the sampling units are assigned to the folds round-robin.
            domains: Each row's domain, numbered from 0.
            domain_count: The number of domains.

        Returns:
            The estimates, their standard errors and the g-weights.
        """
        return _run_estimator(self, frame, sample, kept, Domains(domains, domain_count))


@kernel()
def _run_estimator(estimator: Estimator, frame: Frame, sample: Sample, kept: Array, domains: Domains) -> Estimates:
    table = frame.take(sample.rows)
    rows = Rows(frame, table, sample.astype(table.dtype))
    split = split_sample(DealtFolds(len(kept) - 1), rows.sample, table) if len(kept) > 1 else None
    choices = Choice(kept, xp.broadcast_to(estimator.ridge, kept.shape).astype(table.dtype))
    moments = Moments.from_rows(frame, table, rows.sample.weights)
    weighting = Weighting.of(rows, moments, choices, split, Linear(estimator.bounds), estimator.lonely)
    statistic = estimator.statistic
    if not isinstance(statistic, Statistic):
        statistic = {"total": Total(), "mean": Mean()}[statistic]
    estimand = Estimand(statistic, frame.response(sample.rows)[:, None], domains)
    precision = compute_precisions(
        resolve_variance_method(estimator.variance, weighting.has_margins), weighting, [estimand]
    )[0]
    estimates = estimand.estimates(weighting.weights)
    return Estimates(estimates, xp.sqrt(precision.variance), weighting.g_weights, weighting.is_met)
