"""Population totals by the cells of crossed factors, from which the totals of the design columns are derived.

Totals may be given for every level or all but the first, for cells or margins, and under R's or formulaic's names.
Each is stored in a table with one axis per factor. A margin is the sum along an axis, so a line with one unknown entry
is completed, and a line with none is checked for consistency. This is repeated until no entry changes.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxsel._core.errors import InputError
from jaxsel._formula.encoding import Encoding
from jaxsel._formula.expressions import Expression

TOTALS_TOLERANCE = 1e-6
"""The relative tolerance within which two values of one total agree."""

_MAX_CELLS = 10**6


class TermComponent(NamedTuple):
    """One level of a factor, or one column of a numeric expression."""

    expression: str
    value_index: int


class Margin(NamedTuple):
    """Identifies a table: its axes, and the numeric columns whose product it totals. With none, it counts units."""

    factors: tuple[str, ...]
    numbers: frozenset[TermComponent]

    def drop_axis(self, axis: int) -> "Margin":
        return Margin(self.factors[:axis] + self.factors[axis + 1 :], self.numbers)


def format_level(level: Any) -> str:
    """Format a level as it appears in a name, such as "2" for 2.0."""
    text = str(int(level) if isinstance(level, float) and level.is_integer() else level)
    return unicodedata.normalize("NFC", text).strip()


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s`]", "", unicodedata.normalize("NFC", name)).replace("^", "**")


def _build_level_spellings(expression: Expression) -> dict[str, int]:
    texts = [format_level(level) for level in expression.levels or ()]
    spellings = {str(level): index for index, level in enumerate(expression.levels or ())}
    if texts in (["False", "True"], ["0", "1"]):
        spellings |= {case(str(truth)): truth + 0 for truth in (False, True) for case in (str, str.upper, str.lower)}
    return spellings | {text: index for index, text in enumerate(texts)}


class TotalNameParser:
    """Parses the names of totals, such as `sex[T.m]:x`, `sex[m]:x` and R's `sexm:x`.

    Attributes:
        factors: The expression for each spelling of a factor's name.
        levels: For each factor, the index for each spelling of a level.
    """

    def __init__(self, encoding: Encoding) -> None:
        self.factors: dict[str, str] = {}
        self.levels: dict[str, dict[str, int]] = {}
        numbers: dict[str, TermComponent] = {}
        for text, expression in encoding.expressions.items():
            if expression.levels is None:
                for index, name in enumerate(expression.get_column_names(is_reduced=False)):
                    spellings = (name, name.strip("`"), f"{name}TRUE", f"{name}[T.True]", f"{name}[True]")
                    numbers |= dict.fromkeys(spellings, TermComponent(text, index))
                continue
            self.levels[text] = _build_level_spellings(expression)
            self.factors[expression.label] = text
            if encoding.formula.is_column(text):
                (name,) = encoding.formula.get_variables([text]).values()
                self.factors |= dict.fromkeys((name, f"C({name})", f"factor({name})", f"as.factor({name})"), text)
        self._components = {
            spelling: TermComponent(text, index)
            for name, text in self.factors.items()
            for level, index in self.levels[text].items()
            for spelling in (f"{name}{level}", f"{name}[{level}]", f"{name}[T.{level}]")
            # The column x1 is not level 1 of the factor x.
            if spelling not in encoding.formula.columns
        } | numbers

    @cached_property
    def _normalized_components(self) -> dict[str, TermComponent]:
        return {_normalize_name(name): component for name, component in self._components.items()}

    def _find_component(self, name: str) -> TermComponent | None:
        return self._components.get(name) or self._normalized_components.get(_normalize_name(name))

    def parse_name(self, name: str) -> list[TermComponent] | None:
        """Return the components whose product `name` is, or None if the formula lacks one of them."""
        if component := self._find_component(name):
            return [component]
        # A level may itself contain a colon, so every split is tried.
        for colon in re.finditer(":", name):
            first = self._find_component(name[: colon.start()])
            if first and (rest := self.parse_name(name[colon.end() :])):
                return [first, *rest]
        return None


class CrossTables:
    """The known totals, in one table per margin, with NaN for unknown totals.

    Args:
        encoding: The design whose factors define the axes.
        width: The number of values of each total, stored along an extra last axis.
    """

    def __init__(self, encoding: Encoding, width: int = 1) -> None:
        self._encoding = encoding
        self._width = width
        self._tables: dict[Margin, np.ndarray] = {}
        self._sources: dict[Margin, np.ndarray] = {}

    def locate(self, components: Iterable[TermComponent]) -> tuple[Margin, tuple[int, ...]]:
        """Return the margin and the cell that hold the total of the product of `components`."""
        components = set(components)
        levels = sorted(
            component for component in components if self._encoding.expressions[component.expression].levels is not None
        )
        margin = Margin(tuple(component.expression for component in levels), frozenset(components.difference(levels)))
        return margin, tuple(component.value_index for component in levels)

    def get_table(self, margin: Margin) -> np.ndarray:
        """Return the table of `margin`, creating it and its sub-margins if necessary."""
        if margin not in self._tables:
            shape = [len(self._encoding.expressions[text].levels or ()) for text in margin.factors]
            if prod(shape) > _MAX_CELLS:
                raise InputError(f"The totals cross {prod(shape):,} cells; the limit is {_MAX_CELLS:,}. Give margins.")
            self._tables[margin] = np.full((*shape, self._width), np.nan)
            self._sources[margin] = np.full((*shape, 1), "", object)
            for axis in range(len(shape)):
                self.get_table(margin.drop_axis(axis))
        return self._tables[margin]

    def add(self, margin: Margin, cell: tuple[int, ...], totals: Any, source: str, magnitude: Any = 0.0) -> bool:
        """Store totals, and raise if they contradict known totals.

        Args:
            margin: Identifies the table.
            cell: An index into the table's leading axes, or () for the entire table.
            totals: The values, with NaN where unknown.
            source: The name of their origin, for error messages.
            magnitude: The sum of the absolute terms of each total, which scales the tolerance.

        Returns:
            Whether any total was previously unknown.
        """
        known = self.get_table(margin)[cell]
        sources = self._sources[margin][cell]
        totals = np.broadcast_to(totals, known.shape)
        differs = np.abs(known - totals) > TOTALS_TOLERANCE * np.maximum(magnitude, np.abs(known))
        if differs.any():
            conflict = tuple(np.argwhere(differs)[0])
            details = (
                f"{known[conflict]:,.12g} from {sources[conflict[:-1]][0]} and {totals[conflict]:,.12g} from {source}"
            )
            if name := self.format_name(margin, cell + conflict[:-1]):
                raise InputError(f"The totals disagree on '{name}': they give {details}. Make the margins agree.")
            raise InputError(
                f"The population must have one positive size, but the totals give {details}. Make the margins agree. "
                "A level that the sample lacks can cause this."
            )
        is_new = np.isnan(known[..., :1]) & ~np.isnan(totals[..., :1])
        np.copyto(known, totals, where=is_new)
        np.copyto(sources, source, where=is_new)
        return bool(is_new.any())

    def complete(self) -> None:
        """Derive every total that the known totals determine."""
        lines = [(margin, axis) for margin in self._tables for axis in range(len(margin.factors))]
        while sum(self._complete_axis(margin, axis) for margin, axis in lines):
            pass

    def _complete_axis(self, margin: Margin, axis: int) -> bool:
        table = self._tables[margin]
        labels = [self._encoding.expressions[text].label for text in margin.factors]
        source = f"'{':'.join(labels)}'"
        has_new_sums = self.add(margin.drop_axis(axis), (), table.sum(axis), source, np.abs(table).sum(axis))
        is_unknown = np.isnan(table)
        remainder = np.expand_dims(self._tables[margin.drop_axis(axis)] - np.nansum(table, axis), axis)
        is_last = is_unknown & (is_unknown.sum(axis, keepdims=True) == 1)
        return self.add(margin, (), np.where(is_last, remainder, np.nan), source) or has_new_sums

    def format_name(self, margin: Margin, cell: Iterable[int | np.integer]) -> str:
        """Return the name of a total, such as `sex[m]:x`, or "" for the population size."""
        expressions = self._encoding.expressions
        levels = [
            f"{expressions[text].label}[{(expressions[text].levels or ())[index]}]"
            for text, index in zip(margin.factors, cell, strict=True)
        ]
        numbers = [
            expressions[text].get_column_names(is_reduced=False)[index] for text, index in sorted(margin.numbers)
        ]
        return ":".join(levels + numbers)

    def compute_design_totals(self) -> np.ndarray:
        """Return the total of each design column, with NaN where the known totals do not determine it."""
        encoding = self._encoding
        blocks = [block for blocks in encoding.blocks for block in blocks]
        block_cells = [self.locate_cells(block) for block in blocks]
        self.complete()
        totals = [np.zeros(0)]
        for block, cells in zip(blocks, block_cells, strict=True):
            expressions = [encoding.expressions[text] for text in block]
            values = np.array([self._tables[margin][cell][0] for margin, cell in cells])
            values = values.reshape([len(expression.get_column_names(is_reduced=False)) for expression in expressions])
            for expression, is_reduced in zip(expressions, block.values(), strict=True):
                if expression.levels is None or expression.contrasts is None:
                    values = np.moveaxis(values[is_reduced:], 0, -1)
                    continue
                coding = expression.encode(np.arange(len(values)), is_reduced).astype(float)
                coded = np.tensordot(np.nan_to_num(values), coding, (0, 1))
                values = np.where(np.tensordot(np.isnan(values), np.abs(coding), (0, 1)) > 0, np.nan, coded)
            totals.append(values.ravel(order="F"))
        return np.concatenate(totals)

    def locate_cells(self, texts: Iterable[str]) -> list[tuple[Margin, tuple[int, ...]]]:
        """Locate each total of a product of expressions, and create their tables so that `complete` fills them."""
        cells = [self.locate(components) for components in _iterate_cells(self._encoding, texts)]
        for margin, _ in cells:
            self.get_table(margin)
        return cells


def _iterate_cells(encoding: Encoding, texts: Iterable[str]) -> Iterator[tuple[TermComponent, ...]]:
    counts = {text: len(encoding.expressions[text].get_column_names(is_reduced=False)) for text in texts}
    return product(*([TermComponent(text, index) for index in range(count)] for text, count in counts.items()))


def build_margin_rows(encoding: Encoding, terms: Iterable[int | np.integer]) -> tuple[pd.MultiIndex, np.ndarray]:
    """List the totals that `terms` determine, for every level of each factor, including the reference level.

    Args:
        encoding: The design.
        terms: The indices of the terms.

    Returns:
        The label (margin, level) of each total, and the matrix that maps `[N, *design column totals]` to the totals.
    """
    formula = encoding.formula
    identity = np.eye(1 + len(encoding.names))
    tables = CrossTables(encoding, len(identity))
    names = TotalNameParser(encoding)
    if formula.intercept:
        tables.add(*tables.locate([]), identity[0], "N")
    for name, row in zip(encoding.names, identity[1:], strict=True):
        if components := names.parse_name(name):
            tables.add(*tables.locate(components), row, name)
    term_cells = {term: tables.locate_cells(formula.expressions[term]) for term in terms}
    tables.complete()

    labels = []
    rows = []
    starts = np.cumsum(encoding.widths) - encoding.widths
    for term, cells in term_cells.items():
        expressions = [encoding.expressions[text] for text in formula.expressions[term]]
        levels = [
            ", ".join(map(str, cell)) for cell in product(*filter(None, (e.levels or e.fields for e in expressions)))
        ]
        term_rows = [tables.get_table(margin)[cell] for margin, cell in cells]
        if np.isnan(term_rows).any():
            # Columns of non-treatment contrasts do not correspond to cells, so the columns are listed instead.
            columns = range(starts[term], starts[term] + encoding.widths[term])
            levels = [encoding.names[column] for column in columns]
            term_rows = [identity[1 + column] for column in columns]
        labels += [(formula.labels[term], level) for level in levels]
        rows += term_rows
    return pd.MultiIndex.from_tuples(labels, names=["margin", "level"]), np.reshape(rows, (-1, len(identity)))
