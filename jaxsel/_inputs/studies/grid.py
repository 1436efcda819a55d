"""A study's grid of settings: validated, and ordered so that the settings share computation."""

from collections.abc import Callable
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxsel._core.errors import InputError, validate_choice, validate_non_negative
from jaxsel._inputs.options import build_criterion, build_search, get_criterion_name, needs_full_model
from jaxsel._inputs.samples.models import build_working_model, check_model_options, validate_penalty
from jaxsel._inputs.samples.options import ModelOptions
from jaxsel._inputs.studies.options import GridOptions
from jaxsel.regression.criteria import CoefficientPenalty, InformationCriterion
from jaxsel.regression.search.greedy import GreedySearch
from jaxsel.regression.space import ModelSpace
from jaxsel.survey.study.study import Strategy
from jaxsel.survey.working_models.lasso import LassoModel


def to_option_list(option: str, value: Any) -> list[Any]:
    """Convert an option that accepts one value or several to a non-empty list."""
    values = list(value) if isinstance(value, list | tuple | range | np.ndarray) else [value]
    if not values:
        raise InputError(f"{option} is an empty list. Pass at least one value.")
    return values


def _validate_each(validate: Callable[..., Any], option: str, value: Any, *arguments: Any) -> list[Any]:
    return [validate(option, item, *arguments) for item in to_option_list(option, value)]


class SelectionRule(NamedTuple):
    """The options that determine how a setting selects its columns. Each rule is crossed with every ridge."""

    criterion: Any = None
    coef_penalty: float = 0.0
    lasso: float | str = 0.0
    family: str = "gaussian"


class GridLayout(NamedTuple):
    """A grid in the form that `Study` accepts.

    Attributes:
        criteria: As in `Study`.
        lassos: As in `Study`.
        ridges: As in `Study`.
        setting_indices: For each setting in the user's order, its flat index in the study's criteria x ridges.
    """

    criteria: tuple[Strategy, ...]
    lassos: LassoModel | None
    ridges: list[Any]
    setting_indices: np.ndarray


def _get_execution_order(strategy: Strategy, rows: float) -> tuple[str, float]:
    """Return a sort key: class name, then decreasing penalty for information criteria. Checkpoints store this order."""
    base, penalty = (strategy.base, strategy.weight) if isinstance(strategy, CoefficientPenalty) else (strategy, 0)
    if isinstance(base, InformationCriterion) and not penalty:
        return type(base).__name__, -float(base.k + base.per_log_n * np.log(rows))
    return type(base).__name__, 1


class Grid:
    """The Cartesian product of selection rules and ridges.

    Args:
        options: The options that all settings share.
        rules: The selection rules.
        ridges: Each is a number or "cv".
    """

    def __init__(self, options: ModelOptions, rules: list[SelectionRule], ridges: list[Any]) -> None:
        self.options = options
        self.rules = rules
        self.ridges = ridges
        self.settings = [replace(options, **rule._asdict(), ridge=ridge) for rule, ridge in product(rules, ridges)]
        self.has_criterion = any(rule.criterion is not None for rule in rules)
        self.is_binomial = any(rule.family == "binomial" for rule in rules)

    @classmethod
    def from_options(cls, options: GridOptions) -> "Grid":
        """Cross the list-valued options. Criteria and lassos are alternatives, so they are concatenated instead."""
        penalties = _validate_each(validate_non_negative, "coef_penalty", options.coef_penalty)
        lassos = _validate_each(validate_penalty, "lasso", options.lasso)
        families = _validate_each(validate_choice, "family", options.family, ("gaussian", "binomial"))
        has_criteria = options.has_explicit_criterion or not (any(lassos) or options.model is not None)
        criteria = to_option_list("criterion", options.criterion) if has_criteria else []
        # As in `estimate`, criterion=None with a lasso requests only the lasso.
        criteria = [] if options.criterion is None and any(lassos) else criteria
        rules = [SelectionRule(criterion, penalty) for criterion, penalty in product(criteria, penalties)]
        rules += [SelectionRule(lasso=lasso) for lasso in lassos if any(lassos) or not rules]
        rules = [rule._replace(family=family) for family in families for rule in rules]
        shared_options = ModelOptions.from_keywords(options.to_keywords() | {"coef_penalty": penalties})
        return cls(shared_options, rules, _validate_each(validate_penalty, "ridge", options.ridge))

    def check_unused_options(self) -> None:
        """Raise `InputError` if an option has no effect on any setting."""
        lasso = next((rule.lasso for rule in self.rules if rule.lasso), 0.0)
        ridge: Any = "cv" if "cv" in self.ridges else self.ridges
        merged = replace(
            self.options,
            criterion=self.rules[0].criterion,
            ridge=ridge,
            lasso=0.0 if self.has_criterion else lasso,
            family="binomial" if self.is_binomial else "gaussian",
        )
        check_model_options(merged, self.has_criterion)

    def to_table(self) -> pd.DataFrame:
        """Return a table with one row per setting."""
        columns = {"criterion": [get_criterion_name(item.model or item.criterion) for item in self.settings]}
        for name in ("ridge", "coef_penalty", "lasso", "family"):
            columns[name] = [getattr(setting, name) for setting in self.settings]
        table = pd.DataFrame(columns)
        return table.drop(columns=["lasso"] * (not table["lasso"].any()) + ["family"] * (not self.is_binomial))

    def get_greedy_search(self, space: ModelSpace) -> GreedySearch | None:
        """Return the greedy search, or None if the requested search is of another kind and runs on the host."""
        search = build_search(space, self.options.search, self.options.start)
        return search if isinstance(search, GreedySearch) else None

    def fits_full_model(self, space: ModelSpace, rows: float) -> bool:
        """Whether any setting fits the full model, which requires more rows than columns."""

        def requires_full_model(setting: ModelOptions) -> bool:
            if setting.criterion is None:
                return not (setting.lasso or setting.ridge or setting.model)
            return needs_full_model(build_criterion(setting.criterion, space=space, rows=int(rows)))

        return any(map(requires_full_model, self.settings))

    def build_layout(self, space: ModelSpace, rows: float, intercept: bool) -> GridLayout:
        """Arrange the settings for samples of approximately `rows` rows."""
        is_tuned = any("cv" in (setting.lasso, setting.ridge) for setting in self.settings)
        if is_tuned or self.is_binomial or self.options.model is not None or self.get_greedy_search(space) is None:
            # The ridge affects how these models are selected, so settings share only the sample's cross-products.
            models = tuple(build_working_model(setting, space, int(rows), intercept) for setting in self.settings)
            return GridLayout(models, None, [0.0], np.arange(len(models)))

        def build_strategy(rule: SelectionRule) -> Strategy:
            if rule.criterion is None:
                return None
            criterion = build_criterion(rule.criterion, space=space, rows=int(rows))
            # If any criterion has a coefficient penalty, all are wrapped, so that they share one compiled search.
            has_penalty = any(other.coef_penalty for other in self.rules)
            return CoefficientPenalty(criterion, rule.coef_penalty) if has_penalty else criterion

        strategies = {index: build_strategy(rule) for index, rule in enumerate(self.rules) if not rule.lasso}
        order = sorted(strategies, key=lambda index: _get_execution_order(strategies[index], rows))
        lasso_penalties = {index: rule.lasso for index, rule in enumerate(self.rules) if rule.lasso}
        allowed, forced = (terms[space.column_terms] for terms in (~space.forced_out, space.forced_in))
        lassos = LassoModel(allowed, list(lasso_penalties.values()), 0.0, forced) if lasso_penalties else None
        indices_by_rule = np.arange(len(self.settings)).reshape(len(self.rules), -1)
        setting_indices = indices_by_rule[np.argsort([*order, *lasso_penalties])]
        return GridLayout(tuple(strategies[index] for index in order), lassos, self.ridges, setting_indices.ravel())
