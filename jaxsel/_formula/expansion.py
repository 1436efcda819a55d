"""Expansion of a formula's operators into terms, in formulaic's order.

formulaic's own parser takes quadratic time for a long sum, and has no limit on the size of a product.
"""

from collections.abc import Iterable, Sequence
from itertools import chain

from jaxsel._core.errors import InputError

MAX_DESIGN_COLUMNS = 2000
"""The limit for one factor or basis, and for any computation with a columns x columns matrix."""
MAX_WIDE_COLUMNS = 50_000
"""The limit for a formula, and for computations whose cost is linear in the columns."""

Term = tuple[str, ...]
"""The expressions whose product a term is: none for the intercept, one for a main effect, or several."""

_TermSet = dict[Term, Term]
"""Terms in order of first appearance, each by its sorted expressions."""


def _add_terms(term_set: _TermSet, terms: Iterable[Term]) -> _TermSet:
    for term in terms:
        term_set.setdefault(tuple(sorted(term)) if len(term) > 1 else term, term)
    return term_set


def _multiply_terms(left: Sequence[Term], right: Sequence[Term]) -> list[Term]:
    if len(left) * len(right) > MAX_WIDE_COLUMNS:
        raise InputError(f"The formula's interactions make too many terms; the limit is {MAX_WIDE_COLUMNS:,}.")
    return list(_add_terms({}, (tuple(dict.fromkeys(a + b)) for a in left for b in right)).values())


class _Expander:
    """A recursive descent parser. A method parses one level of precedence, and returns its terms."""

    def __init__(self, tokens: Sequence[str | Term], available: Sequence[str]) -> None:
        self._tokens = ["", *reversed(tokens)]
        self._available = available

    def expect(self, token: str) -> None:
        """Consume `token`, which is "" at the end of the tokens."""
        if (actual := self._tokens.pop()) != token:
            raise SyntaxError(f"Unexpected '{''.join(actual)}'." if actual else "It is incomplete.")

    def parse_sum(self, initial: Iterable[Term] = ()) -> list[Term]:
        """Add and remove terms, starting from `initial`. Adding 0 removes the intercept."""
        terms = _add_terms({}, initial)
        while True:
            is_removed = False
            while self._tokens[-1] in ("+", "-"):
                is_removed ^= self._tokens.pop() == "-"
            if self._tokens[-1] == "0":
                self._tokens[-1], is_removed = "1", not is_removed
            if is_removed:
                for key in _add_terms({}, self._parse_product()):
                    terms.pop(key, None)
            else:
                _add_terms(terms, self._parse_product())
            if self._tokens[-1] not in ("+", "-"):
                return list(terms.values())

    def _parse_product(self) -> list[Term]:
        left = self._parse_interaction()
        while (operator := self._tokens[-1]) in ("*", "/", "%in%"):
            self._tokens.pop()
            right = self._parse_interaction()
            left, right = (right, left) if operator == "%in%" else (left, right)
            products = _multiply_terms(left if operator == "*" else [tuple(chain(*left))], right)
            left = list(_add_terms({}, chain(left, right if operator == "*" else (), products)).values())
        return left

    def _parse_interaction(self) -> list[Term]:
        terms = self._parse_power()
        while self._tokens[-1] == ":":
            self._tokens.pop()
            terms = _multiply_terms(terms, self._parse_power())
        return terms

    def _parse_power(self) -> list[Term]:
        terms = base = self._parse_operand()
        if isinstance(token := self._tokens[-1], str) and token.startswith("**"):
            self._tokens.pop()
            if not (exponent := token[2:].strip("() ")).isdecimal() or not int(exponent):
                raise InputError("A power in a formula must be a positive integer. For arithmetic, write I(x^0.5).")
            for _ in range(min(int(exponent), len(base)) - 1):
                terms = _multiply_terms(terms, base)
        return terms

    def _parse_operand(self) -> list[Term]:
        if (token := self._tokens[-1]) not in ("(", ".", "1") and isinstance(token, str):
            self.expect("(")
        self._tokens.pop()
        if isinstance(token, tuple):
            return [token]
        if token != "(":
            return list(zip(self._available)) if token == "." else [()]
        terms = self.parse_sum()
        self.expect(")")
        return terms


def expand_terms(tokens: Sequence[str | Term], available: Sequence[str], initial: Sequence[Term] = ()) -> list[Term]:
    """Expand one side of a formula, or raise `SyntaxError`.

    Args:
        tokens: Each operator, number or parenthesis as text, and each expression as a term. `**` includes its exponent.
        available: The expressions that `.` stands for.
        initial: The terms that are present unless they are removed.

    Returns:
        The terms, in order of their number of expressions.
    """
    if not tokens:
        return list(initial)
    expander = _Expander(tokens, available)
    terms = expander.parse_sum(initial)
    expander.expect("")
    return sorted(terms, key=len)
