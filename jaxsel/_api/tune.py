"""`tune`: the penalties that minimise the mean squared error of a total, evaluated on new samples."""

from typing import Any

from jaxsel._analysis.studies.trials import TrialRunner
from jaxsel._analysis.studies.tuning import PENALTIES_BY_METHOD, tune_penalties
from jaxsel._core.errors import InputError, quote_names, validate_choice, validate_integer
from jaxsel._inputs.option_groups import expand_option_groups
from jaxsel._inputs.samples.groups import list_column_names
from jaxsel._inputs.samples.models import build_working_space
from jaxsel._inputs.samples.options import SpaceOptions
from jaxsel._inputs.studies.options import TuningSamplingOptions
from jaxsel._inputs.studies.population import Population
from jaxsel._inputs.studies.sampler import Sampler
from jaxsel._io.read import to_dataframe
from jaxsel._runtime.entry_points import entry_point
from jaxsel._runtime.precision import compute_context, resolve_dtype
from jaxsel.results.calls import record_call
from jaxsel.results.tuned_penalties import TunedPenalties
from jaxsel.survey.study.runner import require_gradients

_DEFAULT_STEP_COUNT = 120


@record_call
@entry_point("Tuning")
@expand_option_groups
def tune(
    formula: str,
    population: Any,
    *,
    sampling_options: TuningSamplingOptions,
    method: str = "forward",
    family: str = "gaussian",
    seed: int = 0,
    steps: int = _DEFAULT_STEP_COUNT,
    replicates: int = 2000,
    dtype: str | None = None,
    space_options: SpaceOptions,
    engine: str = "auto",
) -> TunedPenalties:
    """Find the penalties of forward selection, or of the lasso, that minimise the error of the response's total.

    Args:
        formula: The response and the candidate terms.
        population: A complete table of units, or a file.
        sampling_options: The sample size and the design.
        method: "forward" tunes the criterion's k, the ridge and the coefficient penalty; "lasso" tunes the lasso
            penalty; and "elastic-net" tunes the lasso penalty and the ridge.
        family: "binomial" tunes the logistic GREG, by a grid search over one penalty at a time.
        seed: The seed of the samples.
        steps: The number of gradient descent steps, each on 128 new samples.
        replicates: The number of samples that select the starting point and check the end point. The result is
            evaluated on as many new samples.
        dtype: As in `simulate`.
        space_options: The constraints on the terms.
        engine: As in `vote`. The descent requires gradients, so "numpy" is valid only with `family="binomial"`.

    Returns:
        The penalties, and their comparison with AIC, BIC and the full model on new samples.
    """
    names = PENALTIES_BY_METHOD[validate_choice("method", method, PENALTIES_BY_METHOD)]
    is_binomial = validate_choice("family", family, ("gaussian", "binomial")) == "binomial"
    steps = validate_integer("steps", steps, 1, 100_000)
    replicates = validate_integer("replicates", replicates, 2, 500_000)
    if isinstance(sampling_options.n, list | tuple | range):
        raise InputError("n must be an integer or one allocation, because the optimal penalties depend on it.")
    if is_binomial and steps != _DEFAULT_STEP_COUNT:
        raise InputError('steps has no effect with family="binomial", which is tuned by grid search. Remove it.')
    if not is_binomial:
        require_gradients('Tuning with family="gaussian"')
    if method != "forward" and space_options.max_size is not None:
        raise InputError(f'max_size has no effect with method="{method}". Use method="forward", or remove max_size.')
    table = to_dataframe(population, list_column_names(sampling_options.strata, sampling_options.cluster))
    units = Population(formula, table, sampling_options.reserved_columns, is_binomial=is_binomial)
    if units.keys is not None:
        raise InputError(f"tune requires the total of one variable, but the formula has {quote_names(units.labels)}.")
    if not units.formula.terms:
        raise InputError('The formula has no terms, so there is nothing to tune. Add candidates, as in "y ~ .".')
    precision = resolve_dtype(dtype)
    units.check_precision(precision)
    space = build_working_space(space_options, units.encoding, selects=True)
    trials = TrialRunner(units, space, Sampler(units, sampling_options), family, replicates, seed)
    with compute_context(precision):
        return TunedPenalties(tune_penalties(trials, names, steps), trials)
