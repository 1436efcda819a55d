"""The option groups of `calibrate`, `estimate`, `simulate` and `tune`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from jaxsel._inputs.option_groups import OptionGroup, declare_option
from jaxsel._inputs.samples.design_options import DesignOptions, ReplicateOptions
from jaxsel._inputs.samples.groups import list_column_names
from jaxsel.regression.criteria import Criterion
from jaxsel.survey.calibration import Calibration
from jaxsel.survey.folds import Folds
from jaxsel.survey.statistics import Statistic
from jaxsel.survey.variance.method import VarianceMethod
from jaxsel.survey.working_models.choice import WorkingModel


@dataclass(frozen=True, kw_only=True)
class CalibrationOptions(OptionGroup):
    """The distance function and the constraints of a calibration."""

    calibration: str | Calibration = declare_option(
        "linear", "linear, raking, logit, or a `jaxsel.survey.Calibration`."
    )
    bounds: Sequence[float] | None = declare_option(None, "The minimum and the maximum g-weight.")
    same_within: Any = declare_option(None, "A column of households. All members of a household get the same weight.")
    dispersion: Any = declare_option(
        None,
        'A column to which the working variance is proportional. "y ~ 0 + x" with dispersion="x" is the ratio '
        "estimator.",
    )


@dataclass(frozen=True, kw_only=True)
class LimitOptions(OptionGroup):
    """The absolute limits on calibrated weights."""

    min_weight: float | None = declare_option(None, "The minimum calibrated weight. The totals are still matched.")
    max_weight: float | None = declare_option(None, "The maximum calibrated weight. The totals are still matched.")


@dataclass(frozen=True, kw_only=True)
class ResponseOptions(OptionGroup):
    """The adjustment for nonresponse, which precedes any calibration."""

    respondent: Any = declare_option(
        None,
        'For a sample that includes its nonrespondents: a boolean column, or a condition such as "status == 1". The '
        "respondents' weights are divided by their estimated response probabilities. Without a population, the "
        "formula's terms and criterion give the logistic model of response.",
    )
    response_classes: str | Sequence[str] | None = declare_option(
        None, "A column of weighting classes, or several columns to cross-classify. By default, the strata."
    )
    response_model: str | None = declare_option(
        None, 'Instead of response_classes, the terms of a logistic model of response, as in "~ a + b".'
    )
    response_criterion: str | float | Criterion | None = declare_option(
        None, "The criterion of a stepwise search among the terms of response_model. None includes every term."
    )


@dataclass(frozen=True, kw_only=True)
class SpaceOptions(OptionGroup):
    """The constraints on the terms of a working model."""

    force_in: str | Sequence[str] | None = declare_option(None, "Terms that every model includes.")
    force_out: str | Sequence[str] | None = declare_option(None, "Terms that every model excludes.")
    max_size: int | None = declare_option(None, "The maximum number of columns in a model, excluding the intercept.")
    hierarchy: bool = declare_option(True, "Whether an interaction or a power requires its lower-order terms.")


@dataclass(frozen=True, kw_only=True)
class ModelOptions(SpaceOptions):
    """How the working model is selected and penalised."""

    criterion: str | float | Criterion | None = declare_option(
        None, "The selection criterion: aic, bic or another criterion of `select`. None includes every term."
    )
    search: Any = declare_option("forward", "forward, backward, stepwise or exhaustive.")
    start: str | None = declare_option(None, 'The initial model of a stepwise search: "null" or "full".')
    coef_penalty: float = declare_option(0.0, "The criterion's penalty per unit of absolute standardised slope.")
    ridge: float | str = declare_option(
        0.0,
        "The penalty on squared standardised slopes, relative to the mean weighted squared residual. The totals are "
        'then matched only approximately. "cv" selects it by cross-validation.',
    )
    lasso: float | str = declare_option(
        0.0,
        'The penalty on absolute standardised slopes, relative to half the mean weighted squared residual, or "cv". It '
        "selects the columns instead of a criterion. With ridge it gives the elastic net.",
    )
    family: str = declare_option(
        "gaussian", '"binomial" gives the logistic GREG, for a binary response. It requires a table of units.'
    )
    model: WorkingModel | None = declare_option(
        None, "A `jaxsel.survey.WorkingModel`, instead of the criterion, the search and the penalties."
    )
    folds: Folds | Any = declare_option(
        None, "The folds without which crossfit repeats the selection: a column, or a `jaxsel.survey.Folds`."
    )


@dataclass(frozen=True, kw_only=True)
class SampleOptions(OptionGroup):
    """All options that `calibrate` and `estimate` share."""

    population: Any = declare_option(
        None,
        'A table of units or of counts, or totals by name, as in `{"N": 900, "sex": {"f": 460, "m": 440}}`. Counts may '
        "be shares or percentages.",
    )
    population_weights: str | None = declare_option(
        None, "The column of weights, if the population is a weighted reference sample."
    )
    weights: Any = declare_option(None, "A column of design weights. Without calibration, totals are on their scale.")
    design: DesignOptions
    replicates: ReplicateOptions
    response: ResponseOptions
    calibration: CalibrationOptions
    limits: LimitOptions
    model: ModelOptions
    variance: str | VarianceMethod = declare_option(
        "auto",
        "auto, linearized, jackknife, naive, or a `jaxsel.survey.VarianceMethod`. auto uses the replicate weights if "
        "there are any; otherwise crossfit for a calibrated estimate, and the design's formula for any other.",
    )
    seed: int = declare_option(0, "The seed of the fold assignment, and of any replicates that are made.")

    def list_label_columns(self) -> list[str]:
        """List the columns whose values label groups of rows."""
        design = self.design
        return list_column_names(
            design.strata, design.cluster, self.calibration.same_within, self.response.response_classes
        )


@dataclass(frozen=True, kw_only=True)
class TableOptions(OptionGroup):
    """The estimates in a table. These options change neither the design nor the weights."""

    statistic: str | Statistic | Callable[..., Any] = declare_option(
        "total",
        "total, mean, ratio, median or quantile; a differentiable function of (weights, values) in jax.numpy, where "
        "values has a column for each response; or a `jaxsel.survey.Statistic`.",
    )
    by: str | Sequence[str] | None = declare_option(
        None, "A column of domains, each of which gets an estimate, or several columns to cross-classify."
    )
    where: Any = declare_option(None, 'The subpopulation: a boolean column, or a condition such as "age >= 65".')
    denominator: Any = declare_option(None, "The denominator column of a ratio.")
    quantiles: float | Sequence[float] | None = declare_option(
        None, 'The probabilities for statistic="quantile"; by default 0.5.'
    )
    versus: str | Sequence[str] | None = declare_option(
        None, "The reference domain. The table then contains each other domain's difference from it."
    )
    missing: str = declare_option(
        "error", '"error", or "exclude" to omit a row from each estimate for which it has a missing value.'
    )
    level: float = declare_option(0.95, "The confidence level of the intervals.")
