"""`compare`: the loss and the selections of several methods, over simulated data sets with known coefficients."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxsel._analysis.comparisons.comparison import run_comparison
from jaxsel._analysis.comparisons.plan import ComparisonPlan
from jaxsel._api.average import average
from jaxsel._api.select import select
from jaxsel._api.vote import vote
from jaxsel._core.errors import InputError, validate_integer
from jaxsel._inputs.averaging_options import MAX_SEED
from jaxsel._inputs.comparisons.methods import MethodCall, parse_methods
from jaxsel._inputs.comparisons.settings import build_settings, check_truth_family
from jaxsel._inputs.elections.draws import MAX_DRAW_COUNT
from jaxsel._inputs.options import get_criterion_name, validate_boolean
from jaxsel._inputs.problem_options import ProblemOptions
from jaxsel._runtime.entry_points import entry_point
from jaxsel._runtime.precision import compute_context
from jaxsel.results.calls import record_call
from jaxsel.results.comparison import Comparison
from jaxsel.results.selection import Selection


def _add_default_options(call: MethodCall, draws: int, seed: int) -> MethodCall:
    defaults = {"vote": {"draws": draws, "seed": seed}, "average": {"seed": seed}}.get(call.kind, {})
    is_lasso = call.options.get("search") == "lasso" and call.options.get("validation") is None
    criterion_name = get_criterion_name(call.options.get("criterion", "auto"))
    if call.kind == "select" and (criterion_name == "cv" or (is_lasso and criterion_name == "auto")):
        defaults = {"seed": seed}
    return call._replace(options=defaults | call.options)


@record_call
@entry_point("Comparing")
def compare(
    formula: str,
    data: Any = None,
    *,
    coef: Mapping[str, float] | Sequence[Mapping[str, float]] | str | Any,
    methods: Sequence[str | float] | Mapping[str, Any] | Any,
    sigma: float | Sequence[float] | None = None,
    n: int | Sequence[int] | None = None,
    correlation: float | Sequence[float] | Any = None,
    replicates: int = 1000,
    draws: int = 1000,
    family: str = "gaussian",
    coverage: bool = False,
    force_in: str | Sequence[str] | None = None,
    force_out: str | Sequence[str] | None = None,
    max_size: int | None = None,
    hierarchy: bool = True,
    seed: int = 0,
    checkpoint: str | os.PathLike[str] | None = None,
    engine: str = "auto",
) -> Comparison:
    """Simulate responses from known coefficients, and compare selection methods on the same data sets.

    Lists for `coef`, `n`, `correlation` and `sigma` define a grid of settings.

    Args:
        formula: The regression, such as "y ~ .". Its response is simulated.
        data: A table or a file, whose predictors every replicate keeps; or the number of normal predictors x0, x1 and
            so on to draw for each replicate. Omit it if `correlation` is a matrix.
        coef: The true coefficients by column, such as {"x0": 1.0}, where the others are 0; or a slope for each column.
            The result of `average` draws each replicate's coefficients and sigma from its posterior, and "average"
            first fits that average to `data`. The result of `select` gives its coefficients.
        methods: Any of "full"; a criterion such as "bic", or a number k; a search such as "forward" or "lasso";
            "average"; "median"; and a voting rule such as "borda". "forward:aic" sets a criterion, "average:g" a
            prior, and "stv:average" draws the voters from the average. In Python, also a module, a function, a dict
            of keywords, or a mapping from labels to methods.
        sigma: The standard deviation of the errors, in the Gaussian family. The default is that of a result passed as
            `coef`, and otherwise 1.
        n: The number of rows. For a table, it defaults to all rows, and any other number takes one random subset or
            repeats them.
        correlation: For drawn predictors, a number r that gives columns i and j the correlation `r^|i - j|`, or a
            correlation matrix. By default they are independent.
        replicates: The number of data sets in each setting.
        draws: The number of voters in a vote.
        family: gaussian, binomial or poisson.
        coverage: Whether to measure the coverage of each method's 95% intervals. It is much slower.
        force_in: As in `select`.
        force_out: As in `select`.
        max_size: As in `select`.
        hierarchy: As in `select`.
        seed: The seed of the data sets. Each method that takes a seed also receives it.
        checkpoint: As in `simulate`.
        engine: As in `vote`.

    Returns:
        Each method's loss and selection rates with Monte Carlo errors, and every replicate.
    """
    seed = validate_integer("seed", seed, 0, MAX_SEED)
    draws = validate_integer("draws", draws, 1, MAX_DRAW_COUNT)
    has_coverage = validate_boolean("coverage", coverage)
    calls = {label: _add_default_options(call, draws, seed) for label, call in parse_methods(methods).items()}
    shared_options: dict[str, Any] = {"family": family, "force_in": force_in, "force_out": force_out}
    shared_options |= {"max_size": max_size, "hierarchy": hierarchy}
    if isinstance(coef, str) and coef == "average":
        if data is None or isinstance(data, int):
            raise InputError('coef="average" needs a table that has the response. Pass it as data.')
        coef = average(formula, data, seed=seed, **shared_options)
    if isinstance(coef, Selection):
        check_truth_family(coef, family)
        coef, sigma = coef.coef, coef.sigma if sigma is None and family == "gaussian" else sigma
    sigma = 1.0 if sigma is None else sigma
    options = ProblemOptions.from_keywords(shared_options)
    settings = build_settings(formula, data, options, seed, coef=coef, n=n, correlation=correlation, sigma=sigma)
    entry_points = {"select": select, "average": average, "vote": vote}
    plans = [ComparisonPlan(setting, calls, entry_points, shared_options, has_coverage) for setting in settings]
    with compute_context():
        return Comparison(
            run_comparison(plans, replicates, None if checkpoint is None else Path(checkpoint).expanduser())
        )
