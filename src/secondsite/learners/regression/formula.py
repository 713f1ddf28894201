"""Read a formula such as `rcs(age, 4) + log(creat) + sex * Killip`, and make the design for it."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product

from secondsite.errors import InputError, listed, suggestion
from secondsite.learners.regression.design import Design, Factor, Input, spline_expressions
from secondsite.learners.regression.expressions import (
    KEYWORD,
    LIST,
    NAME,
    NUMBER,
    TEXT,
    Expression,
    checked,
    quoted,
    syntax_of,
    with_types,
)
from secondsite.learners.regression.inputs import (
    OUTER_KNOT,
    design_of,
    knots_of,
    number_input,
    spline_scales,
)
from secondsite.learners.regression.rows import SiteSums
from secondsite.learners.regression.survey import Distribution, histograms
from secondsite.learners.tabular.summaries import Feature
from secondsite.learners.variables import Variable
from secondsite.metrics.sums import Totals
from secondsite.notices import notice
from secondsite.sites.records.levels import Level, category, level_of, variable_of

MAX_COEFFICIENTS = 2000
USUAL_KNOTS = 4


@dataclass(frozen=True)
class Predictor:
    """One factor of a formula's term, as it is written."""

    value: Expression
    knots: int | tuple[float, ...] = 0  # of a spline: their number, or their places
    reference: str | None = None  # the level that `C` names; empty if it names none

    @property
    def key(self) -> str:
        """What it is known by in any term, and in any letter case."""
        return str(self.value).casefold()

    @property
    def variable(self) -> str | None:
        """The name of the variable, if it is one with no transformation."""
        is_plain = self.value.op == NAME and not isinstance(self.value.value, Level)
        return str(self.value.value) if is_plain else None


Keys = tuple[str, ...]  # a term, by the keys of its predictors


@dataclass(frozen=True)
class Formula:
    """A formula's terms, with those of the fewest factors first."""

    terms: tuple[Keys, ...]
    predictors: dict[str, Predictor]  # by their keys
    removed: tuple[Predictor, ...]  # the main effects that "-" takes out
    others: bool  # whether it has "."
    outcome: str  # what stands before any "~"

    @property
    def variables(self) -> list[str]:
        """The variables that it names."""
        return _variables_in(
            [*(self.predictor(k) for term in self.terms for k in term), *self.removed]
        )

    @property
    def used(self) -> list[str]:
        """Those of them that its terms read."""
        return _variables_in(self.predictor(key) for term in self.terms for key in term)

    def predictor(self, key: str) -> Predictor:
        """A variable may be a spline in one term, and a straight line in another."""
        if key in self.predictors:
            return replace(self.predictors[key], knots=0)
        return self.predictors[key.removeprefix("rcs(")[:-1]]

    @property
    def reads_blanks(self) -> bool:
        return any(e.op == "missing" for one in self.predictors.values() for e in one.value.walk())

    @property
    def categories(self) -> list[str]:
        """The variables that it declares to be categories."""
        return [str(p.variable) for p in self.predictors.values() if p.reference is not None]


def _variables_in(predictors: Iterable[Predictor]) -> list[str]:
    names = (variable_of(name) for one in predictors for name in one.value.names)
    return list({name.casefold(): name for name in names}.values())


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except ValueError as cause:
        raise InputError(f"`formula` cannot be used: {str(cause).rstrip('.')}.") from None


@_refusing()
def parse_formula(text: str) -> Formula:
    """Read a formula as R does: `a:b` is a product, `a * b` is `a + b + a:b`, `(a + b + c)^2` has
    all products of two, and "-" takes a term out."""
    predictors: dict[str, Predictor] = {}
    removed: list[Keys] = []

    def crossed(left: list[Keys], right: list[Keys]) -> list[Keys]:
        if (".",) in left + right:
            raise ValueError('"." cannot be part of an interaction. Name its predictors')
        if len(left) * len(right) > MAX_COEFFICIENTS:
            raise ValueError(f"it has over {MAX_COEFFICIENTS:,} terms")
        return [tuple(dict.fromkeys(a + b)) for b, a in product(right, left)]

    def terms_of(tree: Expression) -> list[Keys]:
        steps = []
        while tree.op in ("+", "-", "*", ":"):  # a long sum is a deep tree
            steps.append((tree.op, tree.args[1]))
            tree = tree.args[0]
        found = first_of(tree)
        for op, right in reversed(steps):
            if right.op == NUMBER and op != "+":
                raise ValueError("the intercept stays, and arithmetic goes inside I(), as I(x - 1)")
            more = terms_of(right)
            if op == "-":
                removed.extend(term for term in more if len(term) == 1 and term != (".",))
                found = [term for term in found if set(term) not in map(set, more)]
            else:
                both = [] if op == "+" else crossed(found, more)
                found = _distinct(both if op == ":" else found + more + both)
        return found

    def first_of(tree: Expression) -> list[Keys]:
        if tree.op == "." or tree == Expression.of(1):
            return [(".",)] * (tree.op == ".")
        if tree.op == "^" and tree.args[0].op == "+" and tree.args[1].value in (2, 3, 4):
            found = terms = terms_of(tree.args[0])
            for _ in range(int(tree.args[1].value) - 1):
                found = _distinct(found + crossed(found, terms))
            return found
        if tree.op in ("^", "/", "negative"):
            raise ValueError("arithmetic goes inside I(), as in I(age^2) or I(weight / height)")
        new = _predictor(tree)
        old = predictors.setdefault(new.key, new)
        if old.reference and new.reference and old.reference.casefold() != new.reference.casefold():
            raise ValueError(f"it gives {new.variable} two reference levels")
        if old.knots and new.knots and old.knots != new.knots:
            raise ValueError(f"it gives {new.value} two different splines")
        reference = new.reference if old.reference is None else old.reference or new.reference or ""
        predictors[new.key] = Predictor(old.value, old.knots or new.knots, reference)
        return [(f"rcs({new.key})" if new.knots else new.key,)]

    before, tilde, after = text.partition("~")
    if not tilde or sum(map(before.count, "`'\"")) % 2:  # a name may have that sign
        before, after = "", text
    terms = terms_of(syntax_of(after))
    if not terms:
        raise ValueError("it has no term")
    others, outcome = (".",) in terms, before.strip().strip("`")
    formula = Formula(
        tuple(term for term in terms if term != (".",)), predictors, (), others, outcome
    )
    taken_out = tuple(formula.predictor(key) for (key,) in removed)
    terms = list(formula.terms)
    if others:  # as in R, it gives a main effect to a variable that only interactions name
        alone = (formula.predictor(term[0]) for term in terms if len(term) == 1)
        known = {name.casefold() for name in _variables_in([*alone, *taken_out])}
        for name in (name for name in formula.used if name.casefold() not in known):
            terms += first_of(Expression.of(name))
    return replace(formula, terms=tuple(sorted(terms, key=len)), removed=taken_out)


def _distinct(terms: list[Keys]) -> list[Keys]:
    found: dict[frozenset[str], Keys] = {}
    for term in terms:
        found.setdefault(frozenset(term), term)
    return list(found.values())


def _predictor(tree: Expression) -> Predictor:
    """Read a factor, which alone may be `rcs(...)` or `C(...)`."""
    if tree.op not in ("rcs", "C", "factor"):
        if not (value := checked(tree)).names:
            raise ValueError(f"the term {value} has no predictor, and the intercept always stays")
        return Predictor(value)
    inner, *rest = tree.args
    keyword = "knots" if tree.op == "rcs" else "ref"
    given = [one.args[0] if (one.op, one.value) == (KEYWORD, keyword) else one for one in rest]
    if tree.op != "rcs":
        if inner.op != NAME or len(given) > 1 or {one.op for one in given} - {TEXT, NUMBER}:
            raise ValueError("a category is written as C(Killip) or C(Killip, ref='I')")
        return Predictor(inner, 0, "".join(str(g.value if g.op == TEXT else g) for g in given))
    curved, given = _predictor(inner), given or [Expression.of(USUAL_KNOTS)]
    if not curved.knots and curved.reference is None:
        if len(given) == 1 and given[0].value in OUTER_KNOT:
            return Predictor(curved.value, int(given[0].value))
        places = given[0].args if len(given) == 1 and given[0].op == LIST else given
        knots = sorted({float(one.value) for one in places if one.op == NUMBER})
        if 3 <= len(knots) == len(places) <= 20:
            return Predictor(curved.value, tuple(knots))
    raise ValueError(
        "a spline is written with 3 to 7 knots, as rcs(age, 4), or with 3 to 20 different places "
        "for them, as rcs(age, [50, 65, 80])"
    )


@_refusing()
def plain_design(
    formula: Formula, found: Sequence[Distribution], totals: Totals, events: int, fewest: int
) -> Design:
    """Return the default design of the variables that the formula reads, in which those that it
    names have no spline. Their reference is the level that it gives, or else the first that
    has the `fewest` patients that a report may name."""
    named = {name.casefold() for name in formula.variables}
    known = {variable_of(one.feature.variable).casefold(): one.feature.variable for one in found}
    for name in formula.variables:
        if name.casefold() not in known:
            raise ValueError(
                f"{name} is no predictor that enough training patients have. "
                + suggestion(name, map(variable_of, known.values()))
            )
    used = {name.casefold() for name in formula.used}
    wanted = used | (known.keys() - named if formula.others else set())
    found = [one for one in found if variable_of(one.feature.variable).casefold() in wanted]
    references, common = [], {one.feature.variable for one in found if one.variable.stays >= fewest}
    for name in used:
        if levels := _levels_of(name, [one.feature.variable for one in found]):
            given = formula.predictors.get(quoted(name), Predictor(Expression.of(name))).reference
            references.append(
                _level(Level(name, given), levels)
                if given
                else next(filter(common.__contains__, levels), levels[0])
            )
    design = design_of(found, totals, events, {level.casefold() for level in references})
    return Design(
        tuple(
            replace(one, scales=one.scales[:1], knots=()) if _is_among(one, used) else one
            for one in design.inputs
        )
    )


def _is_among(one: Input, variables: Collection[str]) -> bool:
    return variable_of(one.feature.variable).casefold() in variables


def _levels_of(variable: str, names: Sequence[str]) -> list[str]:
    """Return a variable's levels in the order of their numbers, or else of the alphabet."""
    levels = [name for name in names if category(name) == category(Level(variable, ""))]
    try:
        return sorted(levels, key=lambda name: float(level_of(name)))
    except ValueError:
        return sorted(levels, key=lambda name: level_of(name).casefold())


def _level(wanted: Level, levels: Sequence[str]) -> str:
    for level in levels:
        if level.casefold() == wanted.casefold():
            return level
    raise ValueError(
        f"{wanted.variable} has no level {wanted.level!r} with enough training patients. "
        + suggestion(wanted.level, map(level_of, levels))
    )


@dataclass
class _Builder:
    """Makes a formula's inputs from those of its `plain_design`, which the sites have adopted."""

    formula: Formula
    plain: Design
    totals: Totals
    patients: int
    limit: int

    def __post_init__(self) -> None:
        self.names = [feature.variable for feature in self.plain.features]

    def typed(self, value: Expression) -> Expression:
        """Return an expression with the names and the types that the sites have."""

        def renamed(tree: Expression) -> Expression:
            if tree.op != NAME:
                return tree
            if isinstance(name := tree.value, Level):
                return Expression.of(_level(name, _levels_of(name.variable, self.names)))
            return Expression.of(variable_of(self.names[self.plain.place_of[str(name).casefold()]]))

        is_category = lambda name: bool(_levels_of(name, self.names))  # noqa: E731
        return with_types(value, is_category).rewritten(renamed)

    def surveyed(self, names: Sequence[str], values: Sequence[Expression]) -> list[Distribution]:
        """Return the distributions of some expressions, and refuse one that a patient lacks."""
        if not values:
            return []
        undefined = self.totals(SiteSums.sort_terms, [str(value) for value in values])
        if lacking := [name for name, count in zip(names, undefined, strict=True) if count]:
            raise ValueError(undefined_text(lacking[0], "some training patients"))
        each = zip(names, histograms(self.totals, len(values), self.limit), strict=True)
        return [
            Distribution(Feature(n), Variable(n, stays=self.patients), x, rows / rows.sum(), False)
            for n, (x, rows) in each
        ]

    def splines(self) -> dict[str, tuple[Distribution, tuple[float, ...]]]:
        """Return the distribution and the knots of each spline, by its predictor's key."""
        keys = (key for term in self.formula.terms for key in term)
        curved = {one.key: one for key in keys if (one := self.formula.predictor(key)).knots}
        values, found = [self.typed(one.value) for one in curved.values()], {}
        for one, spread in zip(
            curved.values(), self.surveyed([*map(str, values)], values), strict=True
        ):
            knots = knots_of(spread, one.knots) if isinstance(one.knots, int) else one.knots
            if not knots:
                raise ValueError(
                    f"{one.value} has too few different values for {one.knots} knots. Give fewer, "
                    "or their places"
                )
            found[one.key] = spread, knots
        return found

    def factors(self, one: Predictor, knots: Sequence[float], every_level: bool) -> list[Factor]:
        """Return a predictor's columns."""
        if one.variable and (levels := _levels_of(one.variable, self.names)):
            inputs = {i.feature.variable: i for i in self.plain.inputs}
            kept = (level for level in levels if every_level or inputs[level].scales)
            return [Factor(variable_of(n), n, str(Expression.of(n))) for n in kept]
        value = self.typed(one.value)
        name = str(value.value) if one.variable else str(value)
        name = name if value.op.isalnum() and not value.is_condition else f"({name})"
        each = enumerate([value, *spline_expressions(value, knots)])
        return [Factor(name, name + "'" * at, str(column)) for at, column in each]

    def columns(self, term: Keys, knots: dict[str, tuple[float, ...]]) -> list[tuple[Factor, ...]]:
        """Return the products in a term. As in R, a category has all its levels if the model lacks
        the term without it, since there is then no effect in the reference to compare with."""
        each, count = [], 1
        terms = [{self.formula.predictor(key).key for key in one} for one in self.formula.terms]
        for key in term:
            one = self.formula.predictor(key)
            rest = {self.formula.predictor(other).key for other in term} - {one.key}
            every_level = bool(rest) and rest not in terms
            each.append(self.factors(one, knots[one.key] if one.knots else (), every_level))
            if (count := count * len(each[-1])) > MAX_COEFFICIENTS:
                raise ValueError(f"it has over {MAX_COEFFICIENTS:,} columns")
        found = [factors[::-1] for factors in product(*each[::-1])]
        whole = [len(f) == len(_levels_of(f[0].term, self.names)) for f in each if f]
        return found[all(whole) :]  # all the cells of a table would add up to the intercept


def undefined_text(term: str, whom: str) -> str:
    return (
        f"{term} has no value for {whom}, as the logarithm of 0 has none. List any code under "
        "missing in site.toml, give the variable a range there, or change the term"
    )


@_refusing()
def formula_design(
    formula: Formula, plain: Design, others: Design, totals: Totals, patients: int, limit: int
) -> Design:
    """Return the formula's design, from its `plain_design` with an imputer. The other predictors
    keep the terms that they have in `others`, which is that design without its rare terms."""
    named = {name.casefold() for name in formula.variables}
    varying = {variable_of(one.feature.variable).casefold() for one in plain.inputs if one.scales}
    if constant := [name for name in formula.used if name.casefold() not in varying]:
        raise ValueError(f"nearly all the training patients have the same {listed(constant)}")
    totals(SiteSums.adopt, plain, None)
    builder = _Builder(formula, plain, totals, patients, limit)
    splines = builder.splines()
    knots = {key: places for key, (_, places) in splines.items()}
    unused = {
        one.feature.variable: replace(one, flags_missing=False, named=True)
        for one in plain.inputs
        if _is_among(one, named)
    }
    chosen: list[Input | tuple[Factor, ...]] = []
    for term in formula.terms:
        one = formula.predictor(term[0])
        if len(term) == 1 and not one.knots and (f"rcs({one.key})",) in formula.terms:
            continue  # the spline has that line
        if len(term) > 1 or not (one.variable or one.knots):
            chosen += builder.columns(term, knots)
        elif levels := _levels_of(one.variable or "", builder.names):
            each = [unused.pop(level) for level in levels]
            chosen += [i for i in each if not i.scales] + [i for i in each if i.scales]
        else:
            line: Input | None
            if one.variable:
                line = unused.pop(builder.names[plain.place_of[one.variable.casefold()]])
            else:
                (line,) = _products([(builder.factors(one, (), False)[0],)], builder)
            if line and one.knots:
                scales = (*line.scales, *spline_scales(*splines[one.key]))
                line = replace(line, scales=scales, knots=knots[one.key])
            chosen += [line] if line else []
    products = iter(_products([one for one in chosen if isinstance(one, tuple)], builder))
    inputs = [next(products) if isinstance(one, tuple) else one for one in chosen]
    inputs += [one for one in others.inputs if not _is_among(one, named)]
    inputs += [replace(one, scales=(), sparse=False) for one in unused.values()]
    return plain.with_inputs(filter(None, inputs)).without(())


def _products(each: Sequence[tuple[Factor, ...]], builder: _Builder) -> list[Input | None]:
    """Return an input for each product of factors, or None if few patients tell it from 0."""
    if len(each) > MAX_COEFFICIENTS:
        raise ValueError(f"it has over {MAX_COEFFICIENTS:,} columns")
    names = [":".join(factor.name for factor in factors) for factors in each]
    drafts = [Input(Feature(""), 0, (1,), named=True, factors=factors) for factors in each]
    found = map(number_input, builder.surveyed(names, [one.value for one in drafts]))
    inputs = [
        one and replace(one, named=True, factors=factors)
        for one, factors in zip(found, each, strict=True)
    ]
    if gone := [
        ":".join(f.term for f in fs) for fs, one in zip(each, inputs, strict=True) if not one
    ]:
        notice(
            f"Under {builder.limit} training patients would decide some of the formula's columns, "
            f"which are left out: {listed(dict.fromkeys(gone), 12)}."
        )
    return inputs
