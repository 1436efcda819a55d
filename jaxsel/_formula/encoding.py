"""The encoding of a formula's terms as design columns, which is fitted on one table and applied to others."""

__lazy_modules__ = ["scipy.sparse"]

from collections.abc import Iterable, Sequence
from copy import copy
from functools import cached_property
from itertools import compress, pairwise, product
from math import prod
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array

from jaxsel._core.errors import InputError
from jaxsel._formula.evaluator import depends_on_other_rows
from jaxsel._formula.expansion import MAX_DESIGN_COLUMNS, Term
from jaxsel._formula.expressions import Expression, check_column_count
from jaxsel._formula.margins import Block, MarginDependency, code_terms, find_lower_order_terms
from jaxsel._formula.numeric_block import NumericBlock
from jaxsel._formula.parsing import Formula, quote_name
from jaxsel._formula.variables import Variables, check_finite_columns

_MAX_WIDE_ELEMENTS = 10**9
"""The limit on rows x columns, for more than `MAX_DESIGN_COLUMNS` columns."""


def check_design_size(row_count: int, column_count: int, max_columns: int) -> None:
    """Raise if a design matrix exceeds `max_columns`, or the limit on the size of a wide design."""
    check_column_count(column_count, max_columns)
    if column_count > MAX_DESIGN_COLUMNS and column_count * row_count > _MAX_WIDE_ELEMENTS:
        raise InputError(
            f"The design has at least {column_count:,} columns of {row_count:,} rows. With more than "
            f"{MAX_DESIGN_COLUMNS:,} columns, the limit is {_MAX_WIDE_ELEMENTS:,} rows times columns."
        )


class Encoding:
    """A formula's design columns, with levels and transforms fitted on one table of complete rows.

    Args:
        formula: The parsed formula.
        variables: The columns that its terms and offsets read, except those of `is_numeric`.
        is_numeric: A mask of the terms of a `NumericBlock`. Objects are created for these only on demand.
        max_columns: The limit on the number of design columns.

    Attributes:
        names: The design columns, without the intercept.
        widths: The number of columns of each term.
        is_numeric: As passed.
    """

    def __init__(
        self,
        formula: Formula,
        variables: Variables,
        is_numeric: np.ndarray | None = None,
        max_columns: int = MAX_DESIGN_COLUMNS,
    ) -> None:
        self.formula = formula
        self.is_numeric = np.zeros(len(formula.terms), bool) if is_numeric is None else is_numeric
        self._max_columns = max_columns
        self._row_count = len(variables.rows)
        self._numeric_count = int(self.is_numeric.sum())
        coded_indices = np.flatnonzero(~self.is_numeric).tolist()
        coded_terms = [formula.expressions[index] for index in coded_indices]
        self._check_column_count(len(coded_terms))
        texts = dict.fromkeys(text for term in (*coded_terms, formula.offsets) for text in term)
        self._expressions = {text: Expression(formula, text) for text in texts}
        self._dtypes = {alias: column.dtype for alias, column in variables.columns.items()}
        self._fitted_values = {}
        basis_width = 0
        for text, expression in self._expressions.items():
            self._fitted_values[text] = expression.fit(variables)
            basis_width += len(expression.fields[expression.spans_intercept :])
            self._check_column_count(basis_width)
        factors = {text for text, expression in self._expressions.items() if expression.spans_intercept}
        if factors:
            self._check_level_counts(coded_terms)
        blocks, dependencies = code_terms(coded_terms, factors, formula.intercept)
        self._blocks = dict(zip(coded_indices, blocks, strict=True))
        self._margin_dependencies = [
            MarginDependency(coded_indices[dependent], coded_indices[provider], subterm)
            for dependent, provider, subterm in dependencies
        ]
        self._set_names()
        self._check_column_count(len(self.names) - self._numeric_count)
        if not self.widths.all():
            label = formula.labels[int(self.widths.argmin())]
            raise InputError(f"'{label}' is constant: it has one level. Remove it from the formula.")

    def _set_names(self) -> None:
        self.names: list[str] = []
        self.widths = np.ones(len(self.is_numeric), int)
        start = 0
        for term, blocks in self._blocks.items():
            names = [name for block in blocks for name in self._build_column_names(block)]
            self.names += self.formula.labels[start:term] + names
            self.widths[term] = len(names)
            start = term + 1
        self.names += self.formula.labels[start:]

    def _check_column_count(self, coded_count: int) -> None:
        """Check the limits, for `coded_count` columns in addition to those of `is_numeric`."""
        check_design_size(self._row_count, coded_count + self._numeric_count, self._max_columns)

    @cached_property
    def expressions(self) -> dict[str, Expression]:
        """Each fitted expression of the terms and offsets, by its text."""
        texts = (text for term in (*self.formula.expressions, self.formula.offsets) for text in term)
        return {text: self._get_expression(text) for text in texts}

    @cached_property
    def dtypes(self) -> dict[str, Any]:
        """By alias, the type of each column in the fitted table."""
        return self._dtypes | dict.fromkeys(compress(self.formula.terms, self.is_numeric), np.dtype(float))

    @cached_property
    def blocks(self) -> list[list[Block]]:
        """How each term's factors are coded."""
        return list(map(self._get_blocks, range(len(self.widths))))

    @cached_property
    def term_names(self) -> list[list[str]]:
        """`names`, grouped by term."""
        return [self.names[start:stop] for start, stop in pairwise([0, *np.cumsum(self.widths).tolist()])]

    def take_terms(self, terms: np.ndarray) -> Self:
        """Return the encoding of the terms at the ascending indices `terms`, with their coding unchanged."""
        encoding = copy(self)
        for name in ("expressions", "dtypes", "blocks", "term_names"):
            vars(encoding).pop(name, None)
        new_indices = {term: index for index, term in enumerate(terms.tolist())}
        encoding.formula = self.formula.take_terms(terms)
        encoding.is_numeric = self.is_numeric[terms]
        encoding._blocks = {index: self._blocks[term] for term, index in new_indices.items() if term in self._blocks}
        encoding._margin_dependencies = [
            MarginDependency(new_indices[dependent], new_indices[provider], subterm)
            for dependent, provider, subterm in self._margin_dependencies
            if dependent in new_indices and provider in new_indices
        ]
        encoding._set_names()
        return encoding

    @property
    def has_fitted_transforms(self) -> bool:
        """Whether any transform has parameters fitted on the table."""
        return any(expression.has_fitted_transforms for expression in self.expressions.values())

    def get_factor_levels(self) -> dict[str, list[Any]]:
        """Return the levels of each column that is used as a factor, by alias."""
        return {
            next(iter(self.formula.get_variables([text]))): expression.levels
            for text, expression in self.expressions.items()
            if expression.levels is not None and self.formula.is_column(text)
        }

    def get_prerequisites(self, hierarchy: bool) -> Any:
        """Return the terms that a model must contain if it contains each term.

        Even without `hierarchy`, an interaction requires the margins that the coding of its factors depends on. This
        excludes no model: `g:x` alone spans the same columns as `x + g:x`.

        Args:
            hierarchy: Whether a term also requires its other margins and its lower powers.

        Returns:
            A terms x terms mask, true at `[i, j]` if term i requires term j. It is a sparse array for more than
                `MAX_DESIGN_COLUMNS` terms.
        """
        terms, coded_indices = self.formula.expressions, list(self._blocks)
        lower_order = find_lower_order_terms([terms[index] for index in coded_indices]) if hierarchy else []
        pairs = [(coded_indices[higher], coded_indices[lower]) for higher, lower in lower_order]
        pairs += [
            (dependent, provider)
            for dependent, provider, _ in self._margin_dependencies
            if set(terms[provider]) < set(terms[dependent])
        ]
        indices, shape = tuple(np.array(pairs, int).reshape(-1, 2).T), (len(terms),) * 2
        if len(terms) > MAX_DESIGN_COLUMNS:
            return csr_array((np.ones(len(pairs), bool), indices), shape)
        prerequisites = np.zeros(shape, bool)
        prerequisites[indices] = True
        return prerequisites

    def check_shared_margins(self, is_forced_in: np.ndarray, is_forced_out: np.ndarray) -> None:
        """Raise if a model's columns would differ from those of its terms alone, as for `h:x` in `y ~ g:x + h:x`.

        Args:
            is_forced_in: A mask of the terms that every model contains.
            is_forced_out: A mask of the terms that no model contains.
        """
        formula = self.formula
        for dependent, provider, subterm in self._margin_dependencies:
            is_margin = set(formula.expressions[provider]) < set(formula.expressions[dependent])
            if is_margin or is_forced_in[provider] or is_forced_out[dependent]:
                continue
            margin = formula.format_source(":".join(subterm)) or "1"
            shared = f"the margin '{margin}'" if subterm else "the intercept"
            raise InputError(
                f"'{formula.labels[provider]}' and '{formula.labels[dependent]}' both hold {shared}, so the second "
                f'would lose a level in a model without the first. Add it, as in "{formula.text} + {margin}", or name '
                f"'{formula.labels[provider]}' in force_in."
            )

    def check_no_aggregates(self, terms: Iterable[int | np.integer]) -> None:
        """Raise for a term such as `I(x - np.mean(x))`, whose definition would differ in another table."""
        for text in (*(text for term in terms for text in self.formula.expressions[term]), *self.formula.offsets):
            if not text.isidentifier() and depends_on_other_rows(text):
                raise InputError(
                    f"'{self.expressions[text].label}' depends on the other rows, so it would mean something else in "
                    "another table. Use center() or scale(), which store their parameters, or write a constant."
                )

    def encode_fitted_table(self, variables: Variables, numeric_block: NumericBlock) -> np.ndarray:
        """Return the columns of every term for the fitted table, and release the values cached during fitting."""
        values, self._fitted_values = self._fitted_values, {}
        return self._assemble_columns(np.arange(len(self.widths)), variables, values, "data", numeric_block)

    def encode(
        self,
        variables: Variables,
        terms: Sequence[int] | np.ndarray,
        table_name: str = "data",
        numeric_block: NumericBlock | None = None,
    ) -> np.ndarray:
        """Return the columns of `terms` for the complete rows of another table. With a block, `terms` must ascend."""
        self.check_no_aggregates(terms)
        return self._assemble_columns(np.asarray(terms, int), variables, {}, table_name, numeric_block)

    def _get_expression(self, text: str) -> Expression:
        return self._expressions.get(text) or Expression(self.formula, text)

    def _get_blocks(self, term: int) -> list[Block]:
        return self._blocks.get(term, [{self.formula.terms[term]: False}])

    def compute_offset(self, variables: Variables) -> np.ndarray | None:
        """Return the sum of the formula's offsets in each row, or None if it has none."""
        offsets = [self._expressions[text] for text in self.formula.offsets]
        if not offsets:
            return None
        for offset in offsets:
            if offset.levels is not None or offset.fields:
                raise InputError(f"'{offset.label}' must be one column of numbers.")
        values = np.concatenate([offset.evaluate(variables) for offset in offsets]).T
        check_finite_columns(values, [offset.label for offset in offsets], variables.rows)
        return values.sum(1)

    def _build_column_names(self, block: Block) -> list[str]:
        """Name the columns of `block`. The first expression's columns vary fastest."""
        names = [self._expressions[text].get_column_names(is_reduced) for text, is_reduced in block.items()]
        return names[0] if len(names) == 1 else [":".join(parts[::-1]) for parts in product(*names[::-1])]

    def _assemble_columns(
        self,
        terms: np.ndarray,
        variables: Variables,
        values: dict[str, Any],
        table_name: str,
        numeric_block: NumericBlock | None,
    ) -> np.ndarray:
        """Return the rows x columns matrix of `terms`. `values` holds the expressions that are already evaluated."""

        def encode_expression(text: str, is_reduced: bool) -> np.ndarray:
            expression = self._get_expression(text)
            evaluated = values[text] if text in values else expression.evaluate(variables, table_name)
            return expression.encode(evaluated, is_reduced)

        widths = self.widths[terms]
        starts = np.cumsum(widths) - widths
        row_count = len(variables.rows)
        by_column = np.empty((widths.sum(), row_count))
        is_finite = np.zeros(len(by_column), bool)
        is_copied = np.zeros(len(terms), bool)
        if numeric_block is not None:
            is_copied = numeric_block.is_member[terms]
            numeric_block.copy_to(by_column, starts[is_copied], variables.rows)
            is_finite[starts[is_copied]] = numeric_block.is_finite
        with np.errstate(all="ignore"):
            for term, start in zip(terms[~is_copied].tolist(), starts[~is_copied].tolist(), strict=True):
                stop = start
                for block in self._get_blocks(term):
                    columns, *others = (encode_expression(*entry) for entry in block.items())
                    for other in others:
                        columns = (other[:, None] * columns).reshape(len(other) * len(columns), row_count)
                    by_column[stop : (stop := stop + len(columns))] = columns
        if not np.isfinite(by_column[~is_finite] if is_finite.any() else by_column).all():
            names = [name for term in terms for name in self.term_names[term]]
            check_finite_columns(by_column.T, names, variables.rows, table_name)
        return by_column.T

    def _check_level_counts(self, terms: list[Term]) -> None:
        """Check the factors' sizes before any column is allocated, because an interaction can exhaust memory."""
        formula, row_count = self.formula, self._row_count
        level_counts = {
            text: len(expression.levels)
            for text, expression in self._expressions.items()
            if expression.levels is not None
        }
        for text, level_count in level_counts.items():
            is_identifier = text.isidentifier() and (
                level_count == row_count > 2 or level_count > max(20, row_count / 2)
            )
            if level_count > MAX_DESIGN_COLUMNS and not formula.is_column(text):
                raise InputError(f"A factor has {level_count:,} levels; the limit is {MAX_DESIGN_COLUMNS:,} columns.")
            if level_count > MAX_DESIGN_COLUMNS or is_identifier:
                (name,) = formula.get_variables([text]).values()
                raise InputError(
                    f"Column '{name}' has {level_count:,} different values in {row_count:,} rows, so it looks like an "
                    f'identifier. Leave it out, as in "{formula.text} - {quote_name(name)}".'
                )
        self._check_column_count(sum(prod(level_counts.get(text, 2) - 1 for text in term) for term in terms))
        # A term and its margins need one column fewer than the term has cells.
        for term in terms:
            self._check_column_count(prod(max(level_counts[text], 2) for text in term if text in level_counts) - 1)
