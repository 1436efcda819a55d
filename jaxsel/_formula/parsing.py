"""Parsing a model formula against a table's column names.

Every column is replaced by a generated alias, so a name is never parsed. `syntax.py` parses each function call, and
`expansion.py` expands the operators between terms.
"""

import re
import unicodedata
from collections.abc import Collection, Iterable
from copy import copy
from itertools import chain, compress, repeat
from typing import Any, Self

import numpy as np

from jaxsel._core.errors import InputError, build_unknown_name_error
from jaxsel._core.text import split_outside_brackets
from jaxsel._formula.expansion import MAX_WIDE_COLUMNS, Term, expand_terms
from jaxsel._formula.functions import CONSTANTS, FUNCTIONS
from jaxsel._formula.syntax import DOT, STRING_PATTERN, canonicalize_expression, restore_spelling

_ALIAS = re.compile(r"\b_v+\d+_\b")
_TOKEN = re.compile(rf"`(?P<quoted>[^`]*)`|{STRING_PATTERN}|(?<![\w.])(?P<name>[^\W\d][\w.]*)|\^|%in%")
_TERM_TOKEN = re.compile(
    rf"{STRING_PATTERN}|(?P<opening>[^\W\d][\w.]*\s*\(|\{{)|\)\.\w+\(|\*\*\s*(?:\(\s*\d+\s*\)|[\d.]*)|%in%|\w[\w.]*|\S"
)
_FOLLOWING_TEXT = re.compile(r"\s*(.{0,2})", re.DOTALL)
"""The next two characters. A slice to the end of a long formula would take quadratic time."""
_DECLARED_FACTOR = re.compile(rf"\b(?:C|factor|as{DOT}factor|relevel)\((_v+\d+_)[,)]")
_COMPARED_WITH_TEXT = re.compile(r"""(_v+\d+_)(?: (?:[=!]=|in|not in|@) |\.isin\()[c(\[]*["']|["'] [=!]= (_v+\d+_)""")


def has_tilde(text: str) -> bool:
    """Whether `text` has a "~" outside brackets and quotes, as a formula does."""
    return len(split_outside_brackets(text, "~")) > 1


def _tokenize_terms(aliased: str) -> list[str | Term]:
    """Split a formula into operators and expressions. An outermost call or `{expression}` is made canonical."""
    tokens: list[str | Term] = []
    depth = start = 0
    for match in _TERM_TOKEN.finditer(aliased):
        token = match[0]
        if match["opening"] or (depth and token == "("):
            start = start if depth else match.start()
            depth += 1
        elif not depth:
            tokens.append((token,) if _ALIAS.fullmatch(token) else token)
        elif token in (")", "}") and not (depth := depth - 1):
            source = aliased[start : match.end()]
            tokens.append((canonicalize_expression(source[1:-1] if source[0] + source[-1] == "{}" else source),))
    if depth:
        raise SyntaxError("A bracket is not closed.")
    return tokens


def quote_name(name: str) -> str:
    """Return a column's name as it is written in a formula, in backticks if necessary."""
    return name if re.fullmatch(r"[^\W\d][\w.]*", name) else f"`{name}`"


def _format_column_name(name: str) -> str:
    """Return a column's name for labels, in backticks if it could be read as a sum, an interaction or the intercept."""
    if name.isidentifier() and name != "Intercept":
        return name
    is_balanced = name.replace(".", "").replace("-", "").isalnum() or all(
        name.count(left) == name.count(right) for left, right in ("()", "[]", "{}")
    )
    return (
        name if is_balanced and not re.search("[+:'\"]", name) and name not in ("0", "1", "Intercept") else f"`{name}`"
    )


def _normalize_label(label: str) -> frozenset[str]:
    """Return a key for a term's label that ignores quotes, spaces and the order within an interaction."""
    factors = split_outside_brackets(unicodedata.normalize("NFC", label).replace("^", "**"), ":")
    return frozenset(re.sub(r"[`\s]", "", factor) for factor in factors)


class Formula:
    """A formula's responses, terms and offsets. All but the labels are written with aliases for the columns.

    Args:
        text: The formula, such as "y ~ a * b", "y1 + y2 ~ a" or "~ a + b".
        columns: The table's column names.
        reserved: Columns that `.` excludes, in addition to those of the responses.

    Attributes:
        responses: The expressions on the left of "~".
        terms: The terms on the right, without the intercept and the offsets.
        expressions: For each term, the expressions that it is the product of.
        labels: Each term, with column names in place of aliases.
        offsets: The terms written as offset(...).
        intercept: Whether the model has one.
    """

    def __init__(self, text: str, columns: Iterable[str], reserved: Collection[Any] = ()) -> None:
        if not isinstance(text, str) or not has_tilde(text):
            raise InputError(f'The formula must have a response and one "~", as in "y ~ x1 + x2", not {text!r}.')
        self.text = text
        self.columns = columns.tolist() if hasattr(columns, "tolist") else list(columns)
        normalized_text = unicodedata.normalize("NFC", text)
        # The prefix is long enough that no string literal in the formula equals an alias.
        stem = "_" + "v" * (1 + max(map(len, re.findall("(?<=_)v+", normalized_text)), default=0))
        self._names = {f"{stem}{i}_": name for i, name in enumerate(self.columns)}
        self._aliases = {unicodedata.normalize("NFC", name): alias for alias, name in self._names.items()}
        left, right = self._parse_sides(_TOKEN.sub(self._substitute_alias, normalized_text), reserved)

        self.responses = [":".join(term) for term in left]
        if any(len(term) > 1 or not self.get_variables(term) for term in left):
            raise InputError(f"Each response in {text!r} must be a column or a function of columns, such as I(a * b).")
        self.intercept = () in right
        self.offsets = [term[0] for term in right if len(term) == 1 and term[0].startswith("offset(")]
        excluded = {(), *zip(self.offsets)}
        self.expressions = [term for term in right if term not in excluded]
        self.terms = list(map(":".join, self.expressions))
        self.labels = list(map(self.format_text, self.terms))
        if len(self.terms) > MAX_WIDE_COLUMNS:
            raise InputError(f"The formula has {len(self.terms):,} terms; the limit is {MAX_WIDE_COLUMNS:,}.")
        if "offset(" in " ".join(self.terms):
            raise InputError(f"An offset must be a term of its own, as in y ~ x + offset(log(t)), unlike in {text!r}.")
        if len(self.responses) == 1 and self.response in self.terms:
            raise InputError(f"The response '{self.response_label}' is also among the terms. Remove it from them.")

    def _parse_sides(self, aliased: str, reserved: Collection[Any]) -> tuple[list[Term], list[Term]]:
        try:
            tokens = _tokenize_terms(aliased)
            if tokens.count("~") != 1 or "|" in tokens:
                raise InputError(
                    f'The formula must have one "~" and one set of terms, as in "y ~ x", not {self.text!r}.'
                )
            tilde = tokens.index("~")
            left_aliases = self.get_variables(chain(*(token for token in tokens[:tilde] if isinstance(token, tuple))))
            available = [
                alias for alias, name in self._names.items() if name not in reserved and alias not in left_aliases
            ]
            return expand_terms(tokens[:tilde], available), expand_terms(tokens[tilde + 1 :], available, [()])
        except (SyntaxError, RecursionError) as error:
            cause = self.format_text(str(error))
            raise InputError(
                f"The formula {self.text!r} cannot be read. {cause} Put unusual names in `backticks`."
            ) from error

    def _substitute_alias(self, match: re.Match[str]) -> str:
        name = match["quoted"] or match["name"]
        rest = next(_FOLLOWING_TEXT.finditer(match.string, match.end()))[1]
        if name is None:
            # `^` is a power in R, but exclusive or in Python.
            return "**" if match[0] == "^" else match[0]
        if match["name"] and re.match(r"=(?!=)", rest):
            return name
        if name in self._aliases and (match["quoted"] or not rest.startswith("(")):
            return self._aliases[name]
        if match["name"]:
            owner, _, method = name.rpartition(".")
            if rest.startswith("(") and name in FUNCTIONS:
                return name
            if rest.startswith("(") and owner in self._aliases:
                return f"{self._aliases[owner]}.{method}"
            before = match.string[: match.start()]
            is_in_call = before.count("(") + before.count("{") > before.count(")") + before.count("}")
            if is_in_call and (name in CONSTANTS or name in ("and", "or", "not", "in")):
                return name
            if rest.startswith("("):
                raise build_unknown_name_error(
                    "function", name, [function for function in FUNCTIONS if not function.startswith(".")]
                )
        for column in self.columns:
            if match["name"] and column != name and match.string.startswith(column, match.start()) and name in column:
                raise InputError(f"Write the column '{column}' in backticks: `{column}`.")
        raise build_unknown_name_error("column", name, self.columns)

    @property
    def response(self) -> str:
        """The response, for an entry point that takes exactly one."""
        if not self.responses:
            raise InputError(f'The formula must have a response, as in "y ~ x1 + x2", not {self.text!r}.')
        if len(self.responses) > 1:
            raise InputError(f"The formula {self.text!r} must have one response. For a sum, write I(a + b).")
        return self.responses[0]

    @property
    def response_label(self) -> str:
        """The response, with column names in place of aliases."""
        return self.format_text(self.response)

    def format_text(self, text: str) -> str:
        """Replace the aliases in `text` by column names, for labels and messages."""
        if text in self._names:
            return _format_column_name(self._names[text])
        return _ALIAS.sub(
            lambda match: self.format_text(match[0]) if match[0] in self._names else match[0], restore_spelling(text)
        )

    def format_source(self, term: str) -> str:
        """Return `term` as it would be written in a formula."""
        return _ALIAS.sub(
            lambda match: quote_name(self._names[match[0]]) if match[0] in self._names else match[0],
            restore_spelling(term),
        )

    def get_variables(self, terms: Iterable[str]) -> dict[str, str]:
        """Return the names of the columns that `terms` read, by alias."""
        return {alias: self._names[alias] for alias in _ALIAS.findall(" ".join(terms)) if alias in self._names}

    def find_declared_factors(self) -> set[str]:
        """Return the aliases that the formula wraps in C(), factor() or relevel()."""
        return set(_DECLARED_FACTOR.findall(" ".join(self.responses + self.terms)))

    def find_text_comparisons(self) -> set[str]:
        """Return the aliases that the formula compares with a quoted constant."""
        return set(map("".join, _COMPARED_WITH_TEXT.findall(" ".join(self.responses + self.terms))))

    def find_plain_columns(self) -> set[str]:
        """Return the aliases that are a response or part of a term without any function."""
        return {text for term in (self.responses, *self.expressions) for text in term if text in self._names}

    def locate_isolated_terms(self, column_names: list[str]) -> np.ndarray:
        """Return the index in `column_names` of each term that is a plain column used nowhere else, or -1."""
        if column_names == self.columns:
            indices = dict(zip(self._names, range(len(column_names)), strict=True))
        else:
            index_by_name = dict(zip(column_names, range(len(column_names)), strict=True))
            indices = {alias: index_by_name[name] for alias, name in self._names.items() if name in index_by_name}
        compound_terms = [term for term in self.terms if term not in self._names]
        indices |= dict.fromkeys(self.get_variables(self.responses + self.offsets + compound_terms), -1)
        return np.fromiter(map(indices.get, self.terms, repeat(-1)), int, len(self.terms))

    def take_terms(self, terms: np.ndarray) -> Self:
        """Return the formula with only the terms at the indices `terms`. Its `text` is unchanged."""
        formula = copy(self)
        formula.expressions = [self.expressions[term] for term in terms]
        formula.terms = [self.terms[term] for term in terms]
        formula.labels = [self.labels[term] for term in terms]
        return formula

    def is_column(self, text: str) -> bool:
        """Whether an expression is a plain column, or a column declared as a factor."""
        return text in self._names or bool(_DECLARED_FACTOR.match(text))

    def find_terms(self, labels: str | Iterable[str] | None) -> list[int]:
        """Return the indices of the terms in `labels`, a list or a sum such as "a + b"."""
        if isinstance(labels, str):
            labels = [labels] if labels in self.labels else split_outside_brackets(labels, "+")
        names = [] if labels is None else [str(label) for label in labels]
        if not names:
            return []
        exact = {label: i for i, label in enumerate(self.labels)}
        exact |= {label.strip("`"): i for label, i in exact.items() if label.strip("`") not in exact}
        if exact.keys() >= set(names):
            return [exact[name] for name in names]
        normalized = {_normalize_label(label): i for i, label in enumerate(self.labels)}
        return [exact[name] if name in exact else self._find_equivalent_term(name, normalized) for name in names]

    def _find_equivalent_term(self, label: str, normalized: dict[frozenset[str], int]) -> int:
        """Look up `label` or else its canonical form, which for `I(a > 1 & b)` is `I((a > 1) & b)`."""
        try:
            if (key := _normalize_label(label)) not in normalized:
                (key,) = map(_normalize_label, Formula(f"~ {label}", self.columns).labels)
            return normalized[key]
        except (ValueError, KeyError):
            raise build_unknown_name_error("term", label, self.labels) from None

    def format_model(self, model: np.ndarray) -> str:
        """Return the label of a mask of terms, in formula order, or "1" for the intercept alone."""
        return " + ".join(compress(self.labels, model.tolist())) or str(int(self.intercept))

    def parse_model(self, label: str) -> np.ndarray:
        """Parse a label from `format_model` into a mask of terms."""
        parts = [part for part in split_outside_brackets(label, "+") if part != str(int(self.intercept))]
        return np.isin(np.arange(len(self.terms)), self.find_terms(parts))
