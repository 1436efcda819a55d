"""Parse an expression with R's operator precedence, and print it in a canonical form.

The canonical form is valid Python with the same meaning under either language's precedence, so `age >= 65 & !retired`
becomes `(age >= 65) & ~retired`. It writes `%in%` as `@`, and a dot that Python does not allow as `_dot_`.
"""

import ast
import re
from collections.abc import Iterator
from functools import lru_cache

from jaxsel._core.errors import build_unknown_name_error
from jaxsel._formula.functions import METHODS

STRING_PATTERN = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
DOT = "_dot_"

_TOKEN = re.compile(
    rf"{STRING_PATTERN}|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?(?:_\d+)*L?|not\s+in\b|\.?\w[\w.]*"
    r"|%in%|%/%|%%|\*\*|//|&&|\|\||[<>=!]=|\S"
)
_OR, _AND, _NOT, _COMPARISON, _SUM, _PRODUCT, _SPECIAL, _RANGE, _SIGN, _POWER = range(1, 11)
_BINARY: dict[str, tuple[int, ast.operator]] = {
    **dict.fromkeys(("|", "||", "or"), (_OR, ast.BitOr())),
    **dict.fromkeys(("&", "&&", "and"), (_AND, ast.BitAnd())),
    "+": (_SUM, ast.Add()),
    "-": (_SUM, ast.Sub()),
    "*": (_PRODUCT, ast.Mult()),
    "/": (_PRODUCT, ast.Div()),
    "%": (_PRODUCT, ast.Mod()),
    "//": (_PRODUCT, ast.FloorDiv()),
    "%%": (_SPECIAL, ast.Mod()),
    "%/%": (_SPECIAL, ast.FloorDiv()),
    "%in%": (_SPECIAL, ast.MatMult()),
    "**": (_POWER, ast.Pow()),
}
_COMPARISONS: dict[str, ast.cmpop] = {
    "==": ast.Eq(),
    "!=": ast.NotEq(),
    "<": ast.Lt(),
    "<=": ast.LtE(),
    ">": ast.Gt(),
    ">=": ast.GtE(),
    "in": ast.In(),
    "not in": ast.NotIn(),
}


def _parenthesize(node: ast.expr) -> ast.expr:
    return ast.Name(f"({ast.unparse(node)})")


def _group_logical(node: ast.expr) -> ast.expr:
    """Parenthesize a logical operand of a comparison, which `ast.unparse` would print without parentheses."""
    is_logical = isinstance(getattr(node, "op", None), ast.BitAnd | ast.BitOr | ast.Invert)
    return _parenthesize(node) if is_logical else node


def _validate_method(name: str) -> str:
    if name not in METHODS:
        raise build_unknown_name_error("method", name, METHODS)
    return name


class _Parser:
    """A precedence-climbing parser. Its tree is only printed, so a `Name` may hold any text."""

    def __init__(self, text: str) -> None:
        tokens = [re.sub(r"^not\s+in$", "not in", token) for token in _TOKEN.findall(text)]
        self._tokens = ["", "", *reversed(tokens)]

    def _accept(self, token: str) -> bool:
        is_next = self._tokens[-1] == token
        if is_next:
            self._tokens.pop()
        return is_next

    def _create_error(self) -> SyntaxError:
        token = self._tokens[-1]
        hint = " To compare values, write ==." if token == "=" else ""
        return SyntaxError(f"Unexpected '{token}'.{hint}" if token else "An expression is incomplete.")

    def expect(self, token: str) -> None:
        """Consume `token`, which is "" at the end of the text."""
        if not self._accept(token):
            raise self._create_error()

    def parse_expression(self, min_precedence: int = _OR, left: ast.expr | None = None) -> ast.expr:
        """Parse operators of at least `min_precedence`. `left` is a first operand that was already parsed."""
        left = left or self._parse_unary()
        while True:
            token = self._tokens[-1]
            if token in _COMPARISONS and min_precedence <= _COMPARISON:
                left = ast.Compare(_group_logical(left), [], [])
                while self._tokens[-1] in _COMPARISONS:
                    left.ops.append(_COMPARISONS[self._tokens.pop()])
                    left.comparators.append(_group_logical(self.parse_expression(_SUM)))
            elif min_precedence <= _RANGE and self._accept(":"):
                left = ast.Call(ast.Name("seq"), [left, self.parse_expression(_SIGN)], [])
            elif token in _BINARY and min_precedence <= _BINARY[token][0]:
                precedence, operator = _BINARY[self._tokens.pop()]
                if token == "%in%" and isinstance(left, ast.BinOp | ast.UnaryOp):
                    left = _parenthesize(left)
                left = ast.BinOp(left, operator, self.parse_expression(min(precedence + 1, _POWER)))
            else:
                return left

    def _parse_unary(self) -> ast.expr:
        if self._accept("!") or self._accept("not"):
            return ast.UnaryOp(ast.Invert(), self.parse_expression(_NOT))
        if self._accept("~"):
            # pandas' negation binds more tightly than arithmetic, but `~age > 5` negates the comparison.
            operand = self.parse_expression(_SIGN)
            is_compared = self._tokens[-1] in (*_COMPARISONS, "%in%")
            return ast.UnaryOp(ast.Invert(), self.parse_expression(_NOT, operand) if is_compared else operand)
        if self._tokens[-1] in ("-", "+"):
            return ast.UnaryOp(ast.USub() if self._tokens.pop() == "-" else ast.UAdd(), self.parse_expression(_SIGN))
        node = self._parse_atom()
        while self._tokens[-1].startswith("."):
            method = ast.Attribute(node, _validate_method(self._tokens.pop()[1:]))
            self.expect("(")
            node = self._parse_call(method)
        return node

    def _parse_atom(self) -> ast.expr:
        if self._accept("("):
            items = [(self.parse_expression(), self._tokens[-1]) for _ in self._iterate_items(")")]
            is_group = len(items) == 1 and items[0][1] != ","
            return items[0][0] if is_group else ast.Tuple([item for item, _ in items])
        if self._accept("["):
            return ast.List([self.parse_expression() for _ in self._iterate_items("]")])
        if self._accept("{"):
            return self._parse_mapping()
        token = self._tokens[-1]
        if re.match(r"""["'].|\.?\d""", token, re.DOTALL):
            return ast.Constant(ast.literal_eval(re.sub(r"^0+(?=\d)|L$", "", self._tokens.pop())))
        if not re.match(r"\w", token) or token in _BINARY or token in _COMPARISONS:
            raise self._create_error()
        name = ast.Name(re.sub(r"^(is|as)\.", rf"\1{DOT}", self._tokens.pop()))
        if token.startswith("_") and "." in token:
            _validate_method(token.partition(".")[2])
        return self._parse_call(name) if self._accept("(") else name

    def _iterate_items(self, closing: str) -> Iterator[None]:
        """Yield before each comma-separated item, for the caller to parse it, and consume the `closing` bracket."""
        while not self._accept(closing):
            yield
            if self._tokens[-1] != closing:
                self.expect(",")

    def _parse_mapping(self) -> ast.expr:
        mapping = ast.Dict([], [])
        for _ in self._iterate_items("}"):
            mapping.keys.append(self.parse_expression(_SIGN))
            self.expect(":")
            mapping.values.append(self.parse_expression())
        return mapping

    def _parse_call(self, function: ast.expr) -> ast.expr:
        call = ast.Call(function, [], [])
        for _ in self._iterate_items(")"):
            if self._tokens[-2] == "=":
                keyword = self._tokens.pop().replace(".", DOT)
                self.expect("=")
                call.keywords.append(ast.keyword(keyword, self.parse_expression()))
            else:
                call.args.append(self.parse_expression())
        return call


@lru_cache(4096)
def canonicalize_expression(text: str) -> str:
    """Return the canonical form of an expression whose columns are aliases, or raise `SyntaxError`."""
    parser = _Parser(text)
    try:
        tree = parser.parse_expression()
        parser.expect("")
        canonical = ast.unparse(tree)
        parse_canonical(canonical)
    except RecursionError as error:
        raise SyntaxError("An expression is nested too deeply. Compute it as a column.") from error
    return canonical


@lru_cache(4096)
def parse_canonical(text: str) -> ast.expr:
    """Return the syntax tree of a canonical expression. The tree is cached, so callers must not modify it."""
    return ast.parse(text, mode="eval").body


def restore_spelling(text: str) -> str:
    """Write `%in%` and dotted names in a canonical expression as a user types them."""
    if "@" not in text and DOT not in text:
        return text
    spellings = {"@": "%in%", DOT: "."}
    return re.sub(rf"{STRING_PATTERN}|@|{DOT}", lambda match: spellings.get(match[0], match[0]), text)
