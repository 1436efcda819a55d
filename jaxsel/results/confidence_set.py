"""The confidence set of models that a selection, a vote and an average return, with its chart and report section."""

from abc import abstractmethod
from functools import cached_property
from itertools import compress
from typing import Any, ClassVar

import pandas as pd

from jaxsel._core.errors import validate_proportion
from jaxsel._inputs.problem import Problem
from jaxsel._runtime.entry_points import entry_point
from jaxsel.regression.inference.model_sets import ModelSet
from jaxsel.results.base import Result
from jaxsel.results.charts.figures import Chart
from jaxsel.results.charts.kinds import MAX_ROW_COUNT
from jaxsel.results.charts.model_grid import draw_term_grid
from jaxsel.results.document import Block, Document, Figure, Table
from jaxsel.results.phrases import regressions
from jaxsel.results.phrases.common import format_count, format_level, format_list, include_if
from jaxsel.results.render.rounding import format_small_percent
from jaxsel.results.render.summary import render_html_summary, render_text_summary

_DEFAULT_LEVEL = 0.95
_DISPLAYED_ROW_COUNT = 20
_VALUE_HEADINGS = {"p": "p-value", "first_share": "Share of first choices", "probability": "Probability"}
_DEFINITIONS = {
    "p": "the models that a test against the full model does not reject",
    "first_share": "the fewest models that hold that share of the first choices",
    "probability": "the fewest models that hold that share of the probability",
}


class ConfidenceSet(pd.DataFrame):
    """A table of the models that the data cannot rule out, indexed by labels such as "x0 + x2".

    It lists at most 10,000 members. The attributes describe the whole set, and a slice is a plain DataFrame.

    Attributes:
        level: The confidence level.
        model_count: The number of members.
        model_count_mcse: The Monte Carlo error of `model_count` if it is an estimate, and otherwise None.
        smallest: The members with the fewest columns.
        common_terms: The terms that all members include.
        is_summary_exact: False if `smallest` and `common_terms` describe only a sample of the members.
    """

    _metadata = ["level", "model_count", "model_count_mcse", "smallest", "common_terms", "is_summary_exact"]  # noqa: RUF012
    level: float
    model_count: int
    model_count_mcse: float | None
    smallest: list[str]
    common_terms: list[str]
    is_summary_exact: bool

    @classmethod
    def from_model_set(cls, members: ModelSet, problem: Problem, level: float, value_name: str) -> "ConfidenceSet":
        """Label `members`, whose values go in the column `value_name`."""
        formula = problem.formula
        labels = pd.Index(list(map(formula.format_model, members.models)), name="model", dtype=str)
        table = cls({"size": members.models @ problem.space.widths, value_name: members.values}, labels)
        table.level, table.is_summary_exact = level, members.is_summary_exact
        table.model_count, table.model_count_mcse = round(members.member_count), members.count_error
        table.smallest = list(map(formula.format_model, members.smallest))
        table.common_terms = list(compress(formula.labels, members.common_terms))
        return table

    def _describe_members(self) -> list[str]:
        definition = next((_DEFINITIONS[name] for name in self.columns if name in _DEFINITIONS), "its members")
        subject = f"The {format_level(self.level)} confidence set, {definition},"
        if not self.model_count:
            return [f"{subject} is empty: no allowed model fits the data."]
        count = format_count(self.model_count, "model")
        if self.model_count_mcse is not None:
            error = format_small_percent(self.model_count_mcse / self.model_count)
            count = f"about {float(f'{self.model_count:.3g}'):,.15g} models, with a Monte Carlo error of {error}"
        smallest = [regressions.describe_model(regressions.split_terms(model)) for model in self.smallest[:2]]
        others = include_if(len(self.smallest) > 2, f", and {len(self.smallest) - 2:,} more of that size")
        return [
            f"{subject} has {count}.",
            f"The smallest {'are' if smallest[1:] else 'is'} {'; '.join(smallest)}{others}.",
            f"In every one: {format_list(self.common_terms, 20) or 'no term'}.",
            include_if(
                not self.is_summary_exact,
                "These members are a sample, so the set may have a smaller one, or fewer common terms.",
            ),
        ]

    def _build_summary(self) -> Document:
        displayed_count = min(len(self), _DISPLAYED_ROW_COUNT)
        note = include_if(displayed_count < self.model_count, f"The first {displayed_count}:")
        table = Table(self[:displayed_count]) if displayed_count else None
        return Document(title="", finding=[*self._describe_members(), note], sections={"": [table]})

    def __repr__(self) -> str:
        return render_text_summary(self._build_summary())

    def _repr_html_(self) -> str:
        return render_html_summary(self._build_summary())


class ConfidenceSetResult(Result):
    """A mixin that gives a result `confidence_set`, and builds its chart and report section."""

    _problem: Problem
    _member_value_name: ClassVar[str]
    """The column of `ModelSet.values`: a key of `_DEFINITIONS`."""

    @abstractmethod
    def _find_model_set(self, level: float) -> ModelSet:
        """Find the confidence set."""

    @entry_point("Finding the confidence set")
    def confidence_set(self, level: float = _DEFAULT_LEVEL) -> ConfidenceSet:
        """Find the models that the data cannot rule out.

        For a selection they are those that a test against the full model does not reject. For a vote or an average
        they are the fewest that hold `level` of the first choices or of the probability.

        Args:
            level: The confidence level.

        Returns:
            A table indexed by model, with the attributes `model_count`, `smallest` and `common_terms`.
        """
        level = validate_proportion("level", level)
        members = self._default_model_set if level == _DEFAULT_LEVEL else self._find_model_set(level)
        return ConfidenceSet.from_model_set(members, self._problem, level, self._member_value_name)

    @cached_property
    @entry_point("Finding the confidence set")
    def _default_model_set(self) -> ModelSet:
        return self._find_model_set(_DEFAULT_LEVEL)

    def _build_confidence_blocks(self) -> list[Block]:
        """Build the report-only blocks of the section on the confidence set."""
        members = self.confidence_set()
        description = " ".join(members._describe_members())
        if members.empty:
            return [description]
        displayed = members[:_DISPLAYED_ROW_COUNT]
        names, legend = regressions.build_model_names(list(displayed.index), self._problem.formula.labels)
        table = Table(
            displayed.rename(index=names),
            include_if(len(displayed) < members.model_count, f"The first {len(displayed)} members."),
            {"model": "Model", "size": "Slopes", **_VALUE_HEADINGS},
            percent_columns=["first_share", "probability"],
        )
        caption = "One row for each member, in the order of the table. A square marks each term that it contains."
        return [description, table, legend or Figure("confidence_set", caption)]

    def _draw_confidence_set(self, ax: Any) -> None:
        members = self._default_model_set
        labels = [f"{value:.3g}" for value in members.values[:MAX_ROW_COUNT]]
        grid = pd.DataFrame(members.models[:MAX_ROW_COUNT], labels, self._problem.formula.labels)
        title = f"The {format_level(_DEFAULT_LEVEL)} confidence set"
        heading = _VALUE_HEADINGS[self._member_value_name].lower()
        draw_term_grid(ax, grid, title, heading, model_count=round(members.member_count))

    @property
    def _confidence_chart(self) -> Chart:
        max_member_count = 2 ** len(self._problem.space.term_widths)
        return Chart(self._draw_confidence_set, min(max_member_count, MAX_ROW_COUNT))
