"""The small grammar of a formula's terms and of an equation's, such as `log(creat) * (age > 65)`.

Its text comes from strangers. It is parsed into a tree with a fixed list of operations, and Python
never evaluates it. docs/reference/formulas.md describes the grammar.
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Self

import numpy as np

from secondsite.errors import suggestion
from secondsite.sites.records.levels import Level, variable_of
from secondsite.tables.names import normalised
from secondsite.tables.numbers import TRUTH

MOST_DEPTH = 100  # of a tree
NUMBER, NAME, TEXT, LIST, KEYWORD, NEGATIVE = "number", "name", "text", "list", "=", "negative"
COMPARISONS = {
    "==": np.equal,
    "!=": np.not_equal,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
}
# How tightly each operator binds. Only a formula has ":", and `in` is rewritten as comparisons.
_BINDING = {"or": 1, "and": 2, "not": 3, **dict.fromkeys([*COMPARISONS, "in"], 4)}
_BINDING |= {"+": 5, "-": 5, "*": 6, "/": 6, ":": 7, NEGATIVE: 8, "^": 9}
_ATOM = 10
_OTHER_SPELLINGS = {"**": "^", "&": "and", "|": "or", "!": "not", "%in%": "in", "−": "-", "×": "*"}
_OTHER_SPELLINGS |= {"≤": "<=", "≥": ">="}
_WORDS = ("and", "or", "not", "in")
_PLAIN_NAME = r"[^\W\d][\w.]*"
_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_TOKEN = re.compile(
    rf"\s*(?:(?P<number>{_NUMBER}(?![\w.]))"
    rf"|(?P<name>{_PLAIN_NAME}|`(?:[^`\\]|\\.)+`)"
    r"""|(?P<text>'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
    r"|(?P<sign>\*\*|[<>=!]=|%in%|[-+*/^:<>=!&|()\[\],.~−×≤≥]))",
    re.DOTALL,
)


def spline(x: np.ndarray, t: float, a: float, b: float, c: float) -> np.ndarray:
    """Return a restricted cubic spline's term for the knot t, in Harrell's form. Its first knot is
    a, and its last two are b and c."""
    at_t, at_b, at_c = (np.maximum(x - knot, 0) ** 3 for knot in (t, b, c))
    return (at_t - at_b * (c - t) / (c - b) + at_c * (b - t) / (c - b)) / (c - a) ** 2


# Each function, with the number of its arguments.
FUNCTIONS: dict[str, tuple[int, Callable[..., np.ndarray]]] = {
    "log": (1, np.log),
    "log2": (1, np.log2),
    "log10": (1, np.log10),
    "exp": (1, np.exp),
    "sqrt": (1, np.sqrt),
    "abs": (1, np.abs),
    "min": (2, np.minimum),
    "max": (2, np.maximum),
    "clip": (3, np.clip),
    "spline": (5, spline),
    "missing": (1, np.isnan),
}
# An imputed level is a share between 0 and 1, so logic is written as for probabilities.
_OPERATORS: dict[str, Callable[..., np.ndarray]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "^": np.power,
    NEGATIVE: np.negative,
    "and": np.multiply,
    "or": lambda a, b: a + b - a * b,
    "not": lambda a: 1 - a,
}


@dataclass(frozen=True)
class Expression:
    """A tree of operations. A leaf is a `NUMBER` or a `NAME`, which has its `value`.

    `Killip == 'II'` is one leaf, whose name is a `Level`.
    """

    op: str
    args: tuple["Expression", ...] = ()
    value: float | str = ""

    @classmethod
    def of(cls, given: float | str) -> Self:
        """Return the leaf for a number, or for the name of a variable or of a level."""
        return cls(NAME, (), given) if isinstance(given, str) else cls(NUMBER, (), float(given))

    def walk(self) -> Iterator["Expression"]:
        """Yield this tree, and every tree within it."""
        yield self
        for one in self.args:
            yield from one.walk()

    @property
    def names(self) -> list[str]:
        """The variables and levels that it reads, each once, in their order."""
        each = (one.value for one in self.walk() if one.op == NAME and isinstance(one.value, str))
        return list({name.casefold(): name for name in each}.values())

    @property
    def is_condition(self) -> bool:
        """Whether it is true or false, which count as 1 and 0."""
        return isinstance(self.value, Level) or self.op in (*COMPARISONS, "and", "or", "not")

    @property
    def code_of(self) -> str | None:
        """The variable that it compares with one code, as `smoker == 1` does.

        A value that is imputed between two codes counts as a share of each.
        """
        is_code = self.op in ("==", "!=") and {one.op for one in self.args} == {NAME, NUMBER}
        return self.names[0] if is_code else None

    def rewritten(self, change: Callable[["Expression"], "Expression"]) -> "Expression":
        """Apply `change` to every tree within it, from the leaves upwards."""
        return change(replace(self, args=tuple(one.rewritten(change) for one in self.args)))

    def computed(
        self, values: Callable[[str], np.ndarray], blank: Callable[[str], np.ndarray]
    ) -> np.ndarray:
        """Return its value in each row, which is NaN or infinite where it has none.

        `values` gives a name's float64 values, and `blank` marks the rows in which it was missing
        before any imputation. Sites hold float32, so both sides of a comparison are rounded to
        that: otherwise a recorded 1.1 would be above 1.1.
        """
        if self.op == NUMBER:
            return np.array(self.value)
        if self.op == NAME:
            assert isinstance(self.value, str)
            return values(self.value)
        if self.op == "missing":
            return blank(self.names[0]).astype(float)
        args = [one.computed(values, blank) for one in self.args]
        with np.errstate(all="ignore"):
            if self.op not in COMPARISONS:
                return (_OPERATORS.get(self.op) or FUNCTIONS[self.op][1])(*args)
            left, right = (np.asarray(side, np.float32) for side in args)
            unknown = np.isnan(left) | np.isnan(right)
            found = np.where(unknown, np.nan, COMPARISONS[self.op](left, right))
            if name := self.code_of:
                share = np.maximum(1 - np.abs(args[0] - args[1]), 0)
                found = np.where(blank(name), share if self.op == "==" else 1 - share, found)
            return found

    def __str__(self) -> str:
        """Return the text from which `parse` gives the same tree."""
        if self.op == NUMBER:
            return repr(self.value).removesuffix(".0")
        if isinstance(self.value, Level):
            return f"{quoted(self.value.variable)} == {_in_quotes(self.value.level, chr(39))}"
        if self.op == NAME:
            return quoted(str(self.value))
        if self.op not in _BINDING:
            return f"{self.op}({', '.join(map(str, self.args))})"
        binding = _BINDING[self.op]
        if len(self.args) == 1:
            return ("-" if self.op == NEGATIVE else "not ") + self.args[0]._within(binding)
        left = self.args[0]._within(binding + (self.op in (*COMPARISONS, "^")))
        sign = self.op if self.op == "^" else f" {self.op} "
        return left + sign + self.args[1]._within(binding + 1)

    def _within(self, binding: int) -> str:
        own = _BINDING["=="] if isinstance(self.value, Level) else _BINDING.get(self.op, _ATOM)
        if isinstance(self.value, float) and math.copysign(1, self.value) < 0:
            own = _BINDING[NEGATIVE]
        return f"({self})" if own < binding else str(self)


def joined(op: str, *parts: Expression) -> Expression:
    """Return the parts with this operator between each two."""
    return reduce(lambda left, right: Expression(op, (left, right)), parts)


def quoted(name: str) -> str:
    """Return a variable's name as the grammar reads it, in backticks unless it is plain."""
    is_plain = re.fullmatch(_PLAIN_NAME, name) and name not in _WORDS
    return name if is_plain else _in_quotes(name, "`")


def _in_quotes(text: str, quote: str) -> str:
    return quote + text.replace("\\", "\\\\").replace(quote, "\\" + quote) + quote


def parse(text: str) -> Expression:
    """Return the tree of a term. Raise `ValueError`, with the cause as a clause, if it has none."""
    return checked(syntax_of(text))


def checked(tree: Expression, depth: int = 0) -> Expression:
    """Return a tree of `syntax_of` as one that can be computed, or raise `ValueError`."""
    if depth > MOST_DEPTH:
        raise ValueError("it is too long")
    op, args = tree.op, tree.args
    if op == "in":
        plain = all(one.op in (NUMBER, TEXT) for one in args[1].args)
        if args[0].op != NAME or args[1].op != LIST or not plain:
            raise ValueError("\"in\" needs a name and a list, as in Killip in ('III', 'IV')")
        each = (Expression("==", (args[0], one)) for one in args[1].args)
        different = {str(one.args[1].value).casefold(): one for one in each}
        return checked(joined("+", *different.values()), depth)
    if op in ("==", "!=") and {args[0].op, args[1].op} == {NAME, TEXT}:
        name, text = (str(one.value) for one in sorted(args, key=lambda one: one.op))
        level = Expression.of(Level(name, text))
        return level if op == "==" else Expression("not", (level,))
    if op in _MISPLACED:
        raise ValueError(_MISPLACED[op])
    if op == "I" and len(args) == 1:
        return checked(args[0], depth + 1)
    if op not in (NUMBER, NAME, *_OPERATORS, *COMPARISONS):
        if op not in FUNCTIONS:
            raise ValueError(f"there is no function {op!r}. {suggestion(op, FUNCTIONS)}"[:-1])
        if len(args) != FUNCTIONS[op][0]:
            raise ValueError(f"{op} takes {FUNCTIONS[op][0]} argument(s), and not {len(args)}")
        if op == "missing" and args[0].op != NAME:
            raise ValueError("missing takes the name of a variable")
    return replace(tree, args=tuple(checked(one, depth + 1) for one in args))


_MISPLACED = {
    TEXT: "text in quotes can only be compared with a variable, as in Killip == 'II'. The name of "
    "a variable goes in backticks",
    LIST: 'a list belongs after "in"',
    KEYWORD: 'it has "=" where a comparison needs "=="',
    ":": 'it has ":" where a product needs "*"',
    ".": '"." stands for the other predictors only as a term of a formula',
}


def with_types(tree: Expression, is_category: Callable[[str], bool]) -> Expression:
    """Return the tree for data in which these variables are categories, and the others numbers.

    `grade == 2` is a level if grade is a category. `smoker == 'yes'` compares numbers if smoker is
    read as numbers. Raise `ValueError` if a category is used as a number, or a number is compared
    with another word.
    """
    if tree.op == "missing":
        return tree
    if tree.code_of:
        name, number = sorted(tree.args, key=lambda one: one.op)
        if not isinstance(name.value, Level) and is_category(str(name.value)):
            level = Expression.of(Level(str(name.value), str(number)))
            return level if tree.op == "==" else Expression("not", (level,))
    if tree.op != NAME:
        return replace(tree, args=tuple(with_types(one, is_category) for one in tree.args))
    assert isinstance(tree.value, str)
    variable = variable_of(tree.value)
    if is_category(variable) == isinstance(tree.value, Level):
        return tree
    if not isinstance(tree.value, Level):
        example = Expression.of(Level(variable, "LEVEL"))
        raise ValueError(f"{variable} is a category, so compare it with a level: {example}")
    word = tree.value.level
    if not re.fullmatch(rf"-?{_NUMBER}", digits := TRUTH.get(word.casefold(), word)):
        raise ValueError(f"{variable} is read as numbers, so it is never {word!r}")
    return Expression("==", (Expression.of(variable), Expression.of(float(digits))))


def syntax_of(text: str) -> Expression:
    """Return the tree of any text in the grammar, before its functions are looked up."""
    parser = _Parser(list(_tokens(normalised(text))))
    tree = parser.expression(0, 0)
    parser.expect("")
    return tree


def _tokens(text: str) -> Iterator[tuple[str, str]]:
    """Yield the kind and the content of each token. An operator's kind is the operator."""
    at, end = 0, len(text.rstrip())
    while at < end:
        if not (found := _TOKEN.match(text, at)):
            raise ValueError(
                f"it cannot be read from {text[at:].strip()[:20]!r}. Close any quotes, and put a "
                "name in backticks if it starts with a digit, or has spaces or signs in it"
            )
        at, kind = found.end(), str(found.lastgroup)
        if (token := found[kind])[0] in "`'\"":
            yield kind, re.sub(r"\\(.)", r"\1", token[1:-1], flags=re.DOTALL).strip()
        elif kind == "sign" or token in _WORDS:
            yield _OTHER_SPELLINGS.get(token, token), token
        else:
            yield kind, token
    yield "", ""


@dataclass
class _Parser:
    """A parser by precedence climbing."""

    tokens: list[tuple[str, str]]
    at: int = 0

    @property
    def next(self) -> str:
        return self.tokens[self.at][0]

    def take(self, *kinds: str) -> bool:
        found = self.next in kinds
        self.at += found
        return found

    def expect(self, kind: str) -> None:
        if not self.take(kind):
            raise self.unexpected()

    def unexpected(self) -> ValueError:
        kind, token = self.tokens[self.at]
        if not kind:
            return ValueError("it ends too early, or a bracket is not closed")
        if kind == KEYWORD:
            return ValueError(_MISPLACED[KEYWORD])
        advice = ". Put a name in backticks if it has spaces or signs in it" * (kind == NAME)
        return ValueError(f"{token[:20]!r} is out of place{advice}")

    def expression(self, least: int, depth: int) -> Expression:
        """Read operands for as long as the operators between them bind more than `least`."""
        if depth > MOST_DEPTH:
            raise ValueError("it has too many brackets")
        left, compared = self.operand(depth + 1), False
        while (op := self.next) != "not" and _BINDING.get(op, 0) > least:
            if compared and op in COMPARISONS:
                raise ValueError('it compares three things. Join two comparisons with "and"')
            self.at, compared = self.at + 1, op in COMPARISONS
            right = self.expression(_BINDING[op] - 2 * (op == "^"), depth + 1)
            if op == "in" and right.op in (NUMBER, TEXT):
                right = Expression(LIST, (right,))
            left = Expression(op, (left, right))
        return left

    def operand(self, depth: int) -> Expression:
        kind, token = self.tokens[self.at]
        if not self.take(NUMBER, NAME, TEXT, "(", "[", "-", "not", "."):
            raise self.unexpected()
        if kind == NUMBER:
            if not math.isfinite(float(token)):
                raise ValueError(f"{token[:20]} is too large")
            return Expression.of(float(token))
        if kind in ("-", "not"):
            op = NEGATIVE if kind == "-" else kind
            inner = self.expression(_BINDING[op] - 1, depth)
            if op == NEGATIVE and isinstance(inner.value, float):
                return Expression.of(-inner.value)
            return Expression(op, (inner,))
        if kind in ("(", "["):
            items = self.items(")" if kind == "(" else "]", depth)
            return items[0] if kind == "(" and len(items) == 1 else Expression(LIST, items)
        if kind == NAME and self.take("("):
            if token in (NUMBER, NAME, TEXT, *_BINDING) or not token.isidentifier():
                raise ValueError(f"there is no function {token!r}")
            return Expression(LIST if token == "c" else token, self.items(")", depth))
        return Expression(kind, (), token)

    def items(self, closing: str, depth: int) -> tuple[Expression, ...]:
        """Read a list, or a function's arguments, up to its closing bracket."""
        found: list[Expression] = []
        while not found or self.take(","):
            if self.next == NAME and self.tokens[self.at + 1][0] == KEYWORD:
                name, self.at = self.tokens[self.at][1], self.at + 2
                found.append(Expression(KEYWORD, (self.expression(0, depth),), name))
            else:
                found.append(self.expression(0, depth))
        self.expect(closing)
        return tuple(found)
