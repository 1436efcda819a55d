"""The grid of a comparison: each setting is a design, true coefficients and an error scale."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from jaxsel._core.errors import InputError, build_unknown_name_error, quote_names, validate_choice
from jaxsel._inputs.comparisons.predictors import Predictors, build_drawn_predictors, build_fixed_predictors
from jaxsel._inputs.elections.draws import is_average
from jaxsel._inputs.problem_options import ProblemOptions
from jaxsel._io.read import to_dataframe
from jaxsel.regression.glm.family import FAMILIES
from jaxsel.regression.simulation.data_sets import Simulator

MAX_SETTING_COUNT = 1000
POSTERIOR_BLOCK_SIZE = 1024
"""The number of true coefficient vectors in one call to `Average.draws`."""


@dataclass(frozen=True, eq=False)
class Setting:
    """One point of the grid.

    Attributes:
        levels: Its value of each option that is a list.
        predictors: The design.
        family: The name of the family.
        truth: The true coefficients in the order of the design, or an average from which they are drawn.
        sigma: The standard deviation of the errors, unless it is drawn from the average.
        seed: The seed of the comparison.
    """

    levels: dict[str, Any]
    predictors: Predictors
    family: str
    truth: Any
    sigma: float
    seed: int

    def get_block_index(self, replicate_index: int) -> int:
        """Return the argument of `build_simulator` for a replicate."""
        return replicate_index // POSTERIOR_BLOCK_SIZE if is_average(self.truth) else 0

    def build_simulator(self, block_index: int) -> Simulator:
        """Build the simulator of the replicates that have this block index."""
        _, _, problem, root = self.predictors
        if is_average(self.truth):
            seed = int(np.random.SeedSequence([self.seed, block_index]).generate_state(1)[0])
            draws = self.truth.draws(POSTERIOR_BLOCK_SIZE, seed)
            coef = draws.coef[problem.coefficient_names].to_numpy()
            sigma = np.asarray(draws.sigma) if self.family == "gaussian" else np.ones(len(coef))
        else:
            coef, sigma = self.truth[None], np.array([self.sigma])
        matrix = problem.matrix
        offset = np.zeros(len(matrix.x)) if matrix.offset is None else matrix.offset
        x = matrix.x if root is None else None
        return Simulator(x, root, offset, coef, sigma, FAMILIES[self.family], bool(problem.formula.intercept))


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | range | np.ndarray)


def _list_levels(option: str, value: Any) -> dict[Any, Any]:
    """Map each value of a list to itself. A single value has the key None."""
    if not _is_list(value) or (option == "correlation" and any(map(_is_list, value))):
        return {None: value}
    values = value.tolist() if isinstance(value, np.ndarray) else list(value)
    if not values or not all(isinstance(item, numbers.Real) for item in values) or len(set(values)) < len(values):
        raise InputError(f"A list for {option} must hold one or more distinct numbers, not {value!r}.")
    return dict(zip(values, values, strict=True))


def _list_truths(coef: Any) -> dict[Any, Any]:
    """Map labels to true models. A list labels them by index, and a single model has the key None."""

    def is_model(item: Any) -> bool:
        return isinstance(item, Mapping | pd.Series) or _is_list(item) or is_average(item)

    if isinstance(coef, Mapping) and coef and all(map(is_model, coef.values())):
        return dict(coef)
    return dict(enumerate(coef)) if _is_list(coef) and len(coef) and all(map(is_model, coef)) else {None: coef}


def check_truth_family(result: Any, family: str) -> None:
    """Raise unless the `result` that was passed as `coef` is of `family`."""
    if (result_family := getattr(result, "family", "gaussian")) != family:
        raise InputError(f"coef is a result of the {result_family} family. Pass family={result_family!r}.")


def _validate_average(average: Any, names: list[str], family: str) -> Any:
    check_truth_family(average, family)
    if differing := sorted(set(average.coef.index) ^ set(names)):
        raise InputError(
            f"coef is an average with other coefficients: only one of the two has {quote_names(differing)}. Use the "
            "same formula for both."
        )
    return average


def _parse_truth(coef: Any, predictors: Predictors, family: str) -> Any:
    """Return the coefficients in the order of the design, or the validated average."""
    problem = predictors.problem
    names = problem.coefficient_names
    if is_average(coef):
        return _validate_average(coef, names, family)
    if _is_list(coef) and len(coef) == problem.column_count:
        coef = dict(zip(problem.encoding.names, coef, strict=True))
    if not isinstance(coef, Mapping | pd.Series):
        raise InputError(
            f'coef must be a mapping such as {{"{names[-1]}": 1.0}}, a slope for each of the {problem.column_count:,} '
            'columns, the result of select or average, or "average".'
        )
    values = dict.fromkeys(names, 0.0)
    for name, value in coef.items():
        if name not in values:
            raise build_unknown_name_error("coefficient", name, names)
        if not isinstance(value, numbers.Real) or not math.isfinite(value):
            raise InputError(f"The coefficient of '{name}' must be a finite number, not {value!r}.")
        values[str(name)] = float(value)
    return np.array(list(values.values()))


def _validate_sigma(sigma: Any, truth: Any, family: str) -> float:
    if not isinstance(sigma, numbers.Real) or isinstance(sigma, bool) or not 1e-100 < float(sigma) < 1e100:
        raise InputError(f"sigma must be a positive, finite number, not {sigma!r}.")
    if sigma != 1 and (family != "gaussian" or is_average(truth)):
        cause = "it is drawn from the average" if family == "gaussian" else f"the {family} family has none"
        raise InputError(f"sigma has no effect, because {cause}. Remove it.")
    return float(sigma)


def build_settings(
    formula: str, data: Any, options: ProblemOptions, seed: int, *, coef: Any, n: Any, correlation: Any, sigma: Any
) -> list[Setting]:
    """Combine the values of `coef`, `n`, `correlation` and `sigma`, with the last varying fastest."""
    family = validate_choice("family", options.family, FAMILIES)
    options = replace(options, family="gaussian")
    lists = {"n": n, "correlation": correlation, "sigma": sigma}
    axes = {"coef": _list_truths(coef)} | {option: _list_levels(option, value) for option, value in lists.items()}
    if (setting_count := math.prod(map(len, axes.values()))) > MAX_SETTING_COUNT:
        raise InputError(f"The grid has {setting_count:,} settings, but the limit is {MAX_SETTING_COUNT:,}.")
    table = None if data is None or isinstance(data, numbers.Real) else to_dataframe(data)
    if table is not None and correlation is not None:
        raise InputError(
            "correlation is for drawn predictors, but data is a table. Pass their number as data, or omit data and "
            "pass a correlation matrix such as table.corr()."
        )

    def build_predictors(row_count: Any, column_correlation: Any) -> Predictors:
        if table is None:
            return build_drawn_predictors(formula, data, row_count, column_correlation, options)
        return build_fixed_predictors(formula, table, row_count, seed, options)

    designs = {
        (n_label, correlation_label): build_predictors(axes["n"][n_label], axes["correlation"][correlation_label])
        for n_label, correlation_label in product(axes["n"], axes["correlation"])
    }
    settings = []
    for labels in product(*axes.values()):
        predictors = designs[labels[1], labels[2]]
        truth = _parse_truth(axes["coef"][labels[0]], predictors, family)
        levels = {option: label for option, label in zip(axes, labels, strict=True) if label is not None}
        error_scale = _validate_sigma(axes["sigma"][labels[3]], truth, family)
        settings.append(Setting(levels, predictors, family, truth, error_scale, seed))
    return settings
