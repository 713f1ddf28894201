"""The columns of a regression: values, splines, categories, missingness and a formula's terms."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Annotated

import numpy as np
from pydantic import Field

from secondsite.learners.regression.expressions import Expression, joined, parse
from secondsite.learners.regression.imputation import Imputer
from secondsite.learners.tabular.summaries import Feature
from secondsite.sites.records.levels import Level, Name, variable_of

INDICATOR_SCALE = 0.5  # the SD of an indicator that is 1 in half of the rows
LARGEST = float(np.finfo(np.float32).max)

Scale = Annotated[float, Field(gt=0)]
Value = Annotated[float, Field(ge=-10 * LARGEST, le=10 * LARGEST)]


@dataclass(frozen=True)
class Factor:
    """One of the columns whose product is a transformation or an interaction."""

    term: str  # what the formula has it from, which the levels of a category share
    name: Name
    text: str  # in the grammar of `expressions`

    def __post_init__(self) -> None:
        parse(self.text)


@dataclass(frozen=True)
class Input:
    """How one feature, or one product of a formula's factors, enters the regression.

    Attributes:
        feature: The feature, or only the name of the product.
        centre: Its usual value. That is subtracted from it, unless it is `named`.
        scales: The scale of its linear term, and of each spline term, on which the ridge penalty
            acts. A reference category has no term, nor has a feature that only products read.
        limits: A value beyond these counts as the nearer of the two, unless it is `named`.
        knots: The knots of its restricted cubic spline, if it has one.
        flags_missing: Whether a further term is 1 where the feature is missing.
        sparse: Whether it is a category, or a number that mostly has one or two values.
        quartiles: The lower and the upper one, of a number that is not sparse.
        named: Whether a formula names it, so that it enters just as it is written.
        factors: Those of a product.
        imputed: Whether enough training patients lack it for them to be imputed. The sums would
            give away fewer, so those are fitted at the centre.
    """

    feature: Feature
    centre: Value = 0.0
    scales: tuple[Scale, ...] = ()
    limits: tuple[Value, Value] | None = None
    knots: tuple[Value, ...] = ()
    flags_missing: bool = False
    sparse: bool = False
    quartiles: tuple[Value, Value] | None = None
    named: bool = False
    factors: tuple[Factor, ...] = ()
    imputed: bool = False

    def __post_init__(self) -> None:
        terms = (len(self.knots) - 1,) if self.knots else (0, 1)
        ordered = len(self.knots) not in (1, 2) and sorted(set(self.knots)) == list(self.knots)
        low, high = self.limits or (0, 0)
        if len(self.scales) not in terms or not ordered or low > high:
            raise ValueError("a predictor's knots, limits and terms do not match")
        if self.factors and (self.flags_missing or not self.named or not self.scales):
            raise ValueError("a product is not one of a formula")

    def terms_of(self, name: str) -> list[str]:
        """Name its columns after this name. The spline terms are marked with primes."""
        names = [name + "'" * at if at else name for at in range(len(self.scales))]
        missing = [f"{variable_of(name)} missing"] if self.flags_missing else []
        return names + missing

    @property
    def has_terms(self) -> bool:
        return bool(self.scales or self.flags_missing)

    @property
    def term(self) -> str:
        """The name of its variable, or of a product's term, which names no level."""
        return ":".join(one.term for one in self.factors) or variable_of(self.feature.variable)

    @property
    def is_binary(self) -> bool:
        return bool(
            self.limits and self.limits[1] == self.limits[0] + 1 and self.centre in self.limits
        )

    @property
    def is_level(self) -> bool:
        return isinstance(self.feature.variable, Level) and self.feature.summary == "last"

    @cached_property
    def value(self) -> Expression:
        """Its value in a cohort, from the imputed features."""
        if self.factors:
            return joined("*", *(parse(factor.text) for factor in self.factors))
        value = Expression.of(self.feature.variable)
        if self.limits and not self.named:
            return Expression("clip", (value, *map(Expression.of, self.limits)))
        return value

    @cached_property
    def variables(self) -> frozenset[str]:
        """The name in lower case of each variable that it reads."""
        names = self.value.names if self.factors else [self.feature.variable]
        return frozenset(variable_of(name).casefold() for name in names)

    @property
    def expressions(self) -> list[Expression]:
        """Its columns in a cohort."""
        line = self.value
        if self.centre and not self.named:
            line = joined("-" if self.centre > 0 else "+", line, Expression.of(abs(self.centre)))
        missing = Expression("missing", (Expression.of(variable_of(self.feature.variable)),))
        values = [line, *spline_expressions(self.value, self.knots)][: len(self.scales)]
        return values + [missing] * self.flags_missing


def spline_expressions(x: Expression, knots: Sequence[float]) -> list[Expression]:
    """Return what `spline_terms` computes."""
    each = ((knot, knots[0], *knots[-2:]) for knot in knots[:-2])
    return [Expression("spline", (x, *map(Expression.of, numbers))) for numbers in each]


def spline_terms(x: np.ndarray, knots: Sequence[float]) -> np.ndarray:
    """Return the (N, K − 2) nonlinear terms of a restricted cubic spline, in Harrell's form."""
    above = np.maximum(x - np.array(knots)[:, None], 0)
    return (above * above * above).T @ spline_weights(tuple(knots))


@lru_cache(maxsize=4096)
def spline_weights(knots: tuple[float, ...]) -> np.ndarray:
    """Return the (K, K − 2) weights of the truncated cubes (x − t)₊³ in each nonlinear term."""
    inner, (before, last) = np.array(knots[:-2]), knots[-2:]
    tails = np.array([inner - last, before - inner]) / (last - before)
    return np.vstack([np.eye(len(inner)), tails]) / (last - knots[0]) ** 2


@dataclass(frozen=True)
class Design:
    """All the inputs. Its columns are the intercept's, and then each input's terms in turn.

    It reads the L features of the inputs that are not products, and the `imputer` has just those.
    """

    inputs: tuple[Input, ...]
    imputer: Imputer | None = None

    def __post_init__(self) -> None:
        if self.imputer and list(self.imputer.names) != [one.variable for one in self.features]:
            raise ValueError("its imputation model does not fit its predictors")
        for at in self.products:
            for name in self.inputs[at].value.names:
                if variable_of(name).casefold() not in self.place_of:
                    raise ValueError(f"a term reads {name}, which is not among its predictors")

    @cached_property
    def read(self) -> list[int]:
        """The inputs that are features."""
        return [at for at, one in enumerate(self.inputs) if not one.factors]

    @cached_property
    def products(self) -> list[int]:
        return [at for at, one in enumerate(self.inputs) if one.factors]

    @cached_property
    def features(self) -> list[Feature]:
        return [self.inputs[at].feature for at in self.read]

    @cached_property
    def place_of(self) -> dict[str, int]:
        """The place among a cohort's features of each name in lower case, and of each variable."""
        names = list(enumerate(feature.variable for feature in self.features))
        each = {variable_of(name).casefold(): at for at, name in names}
        return each | {name.casefold(): at for at, name in names}

    @cached_property
    def owners(self) -> np.ndarray:
        """The input that each column belongs to, which is −1 for the intercept."""
        counts = [1, *(len(one.scales) + one.flags_missing for one in self.inputs)]
        return np.repeat(np.arange(-1, len(self.inputs)), counts)

    @cached_property
    def variable_of_input(self) -> np.ndarray:
        """A number for each input, which those that read the same variables share."""
        numbers: dict[frozenset[str], int] = {}
        each = (numbers.setdefault(one.variables, len(numbers)) for one in self.inputs)
        return np.fromiter(each, np.int64)

    @cached_property
    def variable_of_column(self) -> np.ndarray:
        """That number for each column. The intercept has −1."""
        return np.r_[-1, self.variable_of_input][self.owners + 1]

    @cached_property
    def is_flag(self) -> np.ndarray:
        """Whether each column is the one that says that its feature is missing."""
        return np.isin(np.arange(len(self.owners)), self._places[1][self._places[3]])

    @cached_property
    def is_bend(self) -> np.ndarray:
        """Whether each column is a spline's further term, or a product with one."""
        bends = (np.diff(self.owners, prepend=-2) == 0) & ~self.is_flag
        for at in self.products:
            bends[self.owners == at] |= any(e.op == "spline" for e in self.inputs[at].value.walk())
        return bends

    def kept_in(self, smaller: "Design") -> np.ndarray:
        """Mark the columns that a design with fewer of them has too."""
        kept = set(smaller._keys)
        return np.array([key in kept for key in self._keys])

    @property
    def _keys(self) -> list[object]:
        places = np.arange(len(self.owners)) - np.searchsorted(self.owners, self.owners)
        each = zip(self.owners.tolist(), np.where(self.is_flag, -1, places).tolist(), strict=True)
        keys = [*((one.feature.key, one.factors) for one in self.inputs), None]
        return [(keys[owner], at) for owner, at in each]

    @cached_property
    def scales(self) -> np.ndarray:
        each = (one.scales + (INDICATOR_SCALE,) * one.flags_missing for one in self.inputs)
        return np.array([1.0, *(scale for scales in each for scale in scales)])

    @cached_property
    def shifts(self) -> np.ndarray:
        """What each column is at its input's centre. A fit subtracts that, before it scales."""
        first, _, valued, _ = self._places
        shifts = np.zeros(len(self.owners))
        shifts[first[valued]] = [self.inputs[at].centre * self.inputs[at].named for at in valued]
        return shifts

    @property
    def expressions(self) -> list[Expression]:
        """Each column of a cohort's regression, from the imputed features."""
        return [Expression.of(1), *(each for one in self.inputs for each in one.expressions)]

    @cached_property
    def centres(self) -> np.ndarray:
        """The (L,) centres of the features."""
        return np.array([self.inputs[at].centre for at in self.read])

    @cached_property
    def bounds(self) -> np.ndarray:
        """What is subtracted from each input, and the two ends that it is held within."""
        whole = (-LARGEST, LARGEST)
        each = [(0, *whole) if i.named else (i.centre, *(i.limits or whole)) for i in self.inputs]
        return np.array(each).reshape(-1, 3).T

    @cached_property
    def _places(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Each input's first and last column, and those that have a value and a flag."""
        starts = np.searchsorted(self.owners, np.arange(len(self.inputs) + 1))
        valued = np.flatnonzero([bool(predictor.scales) for predictor in self.inputs])
        flagged = np.flatnonzero([predictor.flags_missing for predictor in self.inputs])
        return starts[:-1], starts[1:] - 1, valued, flagged

    def as_fitted(self, rows: np.ndarray) -> np.ndarray:
        """Return training patients' (N, L) features, with the missing ones that are `imputed`."""
        imputed = np.array([self.inputs[at].imputed for at in self.read], bool)
        if not (self.imputer and imputed.any()):
            return rows
        return self.imputer.filled(np.where(np.isnan(rows) & ~imputed, self.centres, rows))

    def computed(
        self, expressions: Iterable[Expression], rows: np.ndarray, filled: np.ndarray
    ) -> list[np.ndarray]:
        """Return the (N,) values of expressions, from (N, L) features and the same once imputed."""

        def values(name: str) -> np.ndarray:
            if (at := self.place_of.get(name.casefold())) is None:
                return np.zeros(len(rows))  # a level that too few patients had
            return np.where(np.isnan(filled[:, at]), self.centres[at], filled[:, at])

        def blank(name: str) -> np.ndarray:
            return np.isnan(rows[:, self.place_of[variable_of(name).casefold()]])

        return [np.broadcast_to(one.computed(values, blank), len(rows)) for one in expressions]

    def columns(self, rows: np.ndarray, filled: np.ndarray | None = None) -> np.ndarray:
        """Return the (N, P) columns for (N, L) features, in the features' own units.

        A missing feature has its value in `filled`, or else counts as its centre. So does a product
        that has no value, such as the logarithm of 0, for which a site is refused beforehand.
        """
        (first, last, valued, flagged), (centre, low, high) = self._places, self.bounds[..., None]
        filled = rows if filled is None else filled
        x = np.empty((len(self.inputs), len(rows)))
        x[self.read] = filled.T
        products = self.computed((self.inputs[at].value for at in self.products), rows, filled)
        for at, values in zip(self.products, products, strict=True):
            x[at] = np.where(np.isfinite(values), values, np.nan)
        usual = np.array([one.centre for one in self.inputs])[:, None]
        np.copyto(x.clip(low, high, out=x), usual, where=np.isnan(x))
        columns = np.empty((len(self.owners), len(rows)))
        columns[0] = 1
        columns[last[flagged]] = np.isnan(rows[:, np.searchsorted(self.read, flagged)]).T
        for at, predictor in enumerate(self.inputs):
            if predictor.knots:
                columns[first[at] + 1 : first[at] + len(predictor.scales)] = spline_terms(
                    x[at], predictor.knots
                ).T
        x -= centre
        columns[first[valued]] = x[valued]
        return columns.T

    @cached_property
    def indicators(self) -> np.ndarray:
        """The columns that set a group of rows apart: categories, binaries and missing values."""
        first, last, _, flagged = self._places
        valued = [i.sparse and bool(i.scales) and i.feature.summary == "last" for i in self.inputs]
        return np.sort(np.r_[first[np.array(valued, bool)], last[flagged]])

    @cached_property
    def of_indicators(self) -> "Design":
        """A design with the same groups, and nothing else that is slow to make."""
        if self.products:
            return replace(self, imputer=None)
        last = (one for one in self.inputs if one.feature.summary == "last")
        kept = (i for i in last if i.sparse or i.is_level or i.flags_missing or i.imputed)
        return Design(
            tuple(replace(i, scales=i.scales[:1], knots=()) if i.knots else i for i in kept)
        )

    @cached_property
    def _other_groups(self) -> tuple[list[int], list[int]]:
        """The reference categories, and one imputed input of each variable that has no flag."""
        flagged = {one.variables for one in self.inputs if one.flags_missing}
        each = list(enumerate(self.inputs))
        imputed = {i.variables: at for at, i in each if i.imputed and i.variables not in flagged}
        return [at for at, one in each if one.is_level and not one.scales], [*imputed.values()]

    def groups(self, rows: np.ndarray) -> np.ndarray:
        """Mark the rows that have each indicator, those that lack each, those in each reference
        category, and those that are imputed in each variable that has no indicator for it."""
        marked, (references, imputed) = self.columns(rows) != self.shifts, self._other_groups
        others = [
            ~marked[:, self.variable_of_column == self.variable_of_input[at]].any(1)
            for at in references
        ]
        marked, lacking = marked[:, self.indicators], rows[:, np.searchsorted(self.read, imputed)]
        return np.column_stack([marked, ~marked, *others, np.isnan(lacking)])

    @cached_property
    def input_of_group(self) -> np.ndarray:
        owners, (references, imputed) = self.owners[self.indicators], self._other_groups
        return np.array([*owners, *owners, *references, *imputed], np.int64)

    def groups_with_values(self) -> np.ndarray:
        """Mark those of the `groups` outside which some number's columns are all 0: the rows that
        have a dose, those in which a measurement is not missing, and those of a category that
        interacts with a number."""
        inputs, size = [self.inputs[at] for at in self.input_of_group], len(self.indicators)
        is_flag = self.is_flag[self.indicators]
        valued = np.array(
            [bool(i.scales) and not (i.is_level or i.is_binary) for i in inputs], bool
        )
        valued &= np.r_[~is_flag, is_flag, np.zeros(len(inputs) - 2 * size, bool)]
        products = (self.inputs[at] for at in self.products if not self.inputs[at].is_binary)
        inside = {key for one in products if len(one.variables) > 1 for key in one.variables}
        return valued | np.array([one.variables <= inside for one in inputs], bool)

    def without(self, columns: Collection[int]) -> "Design":
        """Leave these columns out. A spline that loses a term becomes a straight line, and a
        category that loses its term joins the reference."""
        each, columns = [], set(columns)
        for one, first in zip(self.inputs, self._places[0].tolist(), strict=True):
            gone = [first + at in columns for at in range(len(one.scales) + one.flags_missing)]
            if any(gone[1 : len(one.scales)]):
                one = replace(one, scales=one.scales[:1], knots=())
            if one.flags_missing and gone[-1]:
                one = replace(one, flags_missing=False)
            if lost := bool(one.scales and gone[0]):
                if one.factors:
                    continue
                one = replace(one, scales=(), knots=(), sparse=False)
            each.append((one, lost))
        used = {key for one, _ in each if one.has_terms for key in one.variables}
        wanted = {n.casefold() for one, _ in each if one.factors for n in one.value.names}
        return self.with_inputs(
            one
            for one, lost in each
            if one.has_terms
            or {one.feature.variable.casefold(), *one.variables} & wanted
            or (one.is_level and not lost and one.variables <= used)
        )

    def with_inputs(self, inputs: Iterable[Input]) -> "Design":
        """Return the design of these inputs, which read no further feature."""
        kept = tuple(inputs)
        names = [one.feature.variable for one in kept if not one.factors]
        return Design(kept, self.imputer.only(names) if self.imputer and names else None)
