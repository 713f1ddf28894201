"""An equation from a paper, or a regression written as one: what it may hold, and its risks.

Each field is a key of its TOML file, which docs/guides/equations.md describes.
"""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, Field, StrictBool, model_validator
from scipy.special import expit, log_expit, logit

from secondsite.errors import InputError, listed, suggestion
from secondsite.learners.card import SeenSite, Validated
from secondsite.learners.regression.expressions import NAME, Expression, parse, with_types
from secondsite.learners.regression.imputation import MOST_IMPUTED, Imputer
from secondsite.learners.regression.likelihood import LEAST_RISK, Hazards
from secondsite.sites.records.levels import Level, variable_of
from secondsite.sites.settings import SiteSettings, StrictSettings, Word, Words
from secondsite.tables.durations import (
    SAME_TIME,
    UNITS,
    TimeUnit,
    bare_number,
    stated_hours,
    unit_name,
)
from secondsite.tables.numbers import TRUTH

MOST_TERMS, MOST_PERIODS, LONGEST_TEXT = 5000, 200, 2000
MOST_TEXT = 300_000  # characters in all the terms

Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Numbers = Annotated[tuple[Number, ...], Field(max_length=3 * MOST_TERMS)]
Share = Annotated[Number, Field(ge=0, le=1)]
Survival = Annotated[Number, Field(gt=0, lt=1)]
Text = Annotated[str, Field(max_length=LONGEST_TEXT)]
Terms = Annotated[dict[Text, Number], Field(max_length=MOST_TERMS)]


def _lower_triangle(rows: Any) -> Any:
    """Return the rows of a symmetric matrix up to its diagonal, which is all that a file needs."""
    if not isinstance(rows, list | tuple) or not all(isinstance(r, list | tuple) for r in rows):
        return rows
    lower = [list(row[: at + 1]) for at, row in enumerate(rows)]
    is_square = all(len(row) == len(rows) for row in rows)
    if not is_square and any(len(row) != at + 1 for at, row in enumerate(rows)):
        raise ValueError("it must be a square matrix, or that matrix's rows up to the diagonal")
    if is_square and any(row[at] != rows[at][i] for i, row in enumerate(rows) for at in range(i)):
        raise ValueError("it is not symmetric")
    return lower


Triangle = Annotated[tuple[Numbers, ...], BeforeValidator(_lower_triangle)]


def _with_undefined(given: Any) -> Any:
    """TOML has no None, so a validation's undefined measure is left out, or has no value."""
    if not isinstance(given, dict):
        return given
    each = {key: given.get(key, {}) for key in ("auroc", "observed_expected", "slope")}
    return given | {k: {"value": None} | v for k, v in each.items() if isinstance(v, dict)}


_Validated = Annotated[Validated, BeforeValidator(_with_undefined)]


def full_matrix(triangle: Sequence[Sequence[float]]) -> np.ndarray:
    """Return the symmetric matrix that has these rows up to its diagonal."""
    matrix = np.zeros((len(triangle),) * 2)
    for at, row in enumerate(triangle):
        matrix[at, : at + 1] = matrix[: at + 1, at] = row
    return matrix


class Predictor(StrictSettings):
    """What is known of one variable, under `[predictors.NAME]`.

    Attributes:
        label: What people call it.
        range: The values for which the equation was made.
        levels: The values that it can have: words for a category, or else numbers.
        other_levels: Whether any other value is accepted. In a category it is none of the levels.
        missing: What a missing value counts as: a number, a level, or each level's share.
        columns: Other names that its column may have.
        spellings: The level that each other spelling stands for.
        codes: The numbers that stand for a missing value, at a site that declares none.
    """

    label: Text = ""
    unit: Text = ""
    range: tuple[Number, Number] | None = None
    levels: Annotated[tuple[Number, ...] | tuple[Text, ...], Field(max_length=MOST_TERMS)] = ()
    other_levels: StrictBool = False
    missing: Number | Text | dict[Text, Share] | None = None
    columns: tuple[Text, ...] = ()
    spellings: dict[Text, Text] = Field(default_factory=dict)
    codes: Numbers = ()

    @property
    def is_category(self) -> bool:
        return any(isinstance(level, str) for level in self.levels)

    def stand_in(self, name: str) -> float:
        """Return what this number, or one of its levels, counts as if it is missing, or NaN."""
        if self.missing is None:
            return math.nan
        if not isinstance(name, Level):
            return float(TRUTH.get(str(self.missing).casefold(), str(self.missing)))
        shares = self.missing if isinstance(self.missing, dict) else {_word(self.missing): 1.0}
        return {level.casefold(): x for level, x in shares.items()}.get(name.level.casefold(), 0.0)


class Imputation(StrictSettings):
    """The fields of an `Imputer`. Each of its `terms` is a number's name, or a level's term."""

    terms: Annotated[tuple[Text, ...], Field(max_length=MOST_IMPUTED)]
    means: Numbers
    spreads: Numbers
    lows: Numbers
    highs: Numbers
    correlations: Triangle

    @model_validator(mode="after")
    def _one_each(self) -> Self:
        if any(len(getattr(self, key)) != len(self.terms) for key in type(self).model_fields):
            raise ValueError("each of its lists needs one entry for each of its terms")
        return self


class Recalibration(StrictSettings):
    """The risk's logit becomes intercept + slope · logit."""

    intercept: Number = 0.0
    slope: Annotated[Number, Field(gt=0)] = 1.0


class CompetingHazard(StrictSettings):
    """The hazard of a competing event, in the same periods as that of the event."""

    intercept: Number
    steps: Numbers = ()
    terms: Terms = Field(default_factory=dict)


class PeriodHazards(StrictSettings):
    """A hazard that is constant within each period, as `Hazards` has it. Time is in horizons.

    Attributes:
        intercept: The log hazard in the first period, where every term is 0.
        starts: When each period starts. The first is 0.
        steps: The change in the log hazard from each period to the next.
        until: The latest time by which it gives a risk. With none, it has only its own horizon.
    """

    intercept: Number
    starts: Annotated[Numbers, Field(max_length=MOST_PERIODS)] = (0.0,)
    steps: Numbers = ()
    until: Number | None = None
    competing: CompetingHazard | None = None


class Equation(SiteSettings):
    """A logistic equation, a Cox equation, or one of hazards over periods.

    Those have `intercept`, `baseline_survival` and `hazards`. A Cox equation's risk is
    1 − baseline_survival ^ exp(the sum of its terms − mean_linear_predictor).

    Attributes:
        outcome: The event, in words.
        baseline_survival: At the `horizon`, or a table of it by time that includes the horizon.
        horizon: A time such as "10y", or a number in `time_unit`.
        covariance: Of its `parameters`, as the rows up to the diagonal.
        approximate_covariance: Whether it leaves out that between variables.
        positive: The label of the event, and `competing` those of any other, as in site.toml.
        changes: How it has been updated, in words.
        sites: Those whose rows have shaped it, so that none of them can count as external.
    """

    title: Text = ""
    outcome: Text = ""
    source: Text = ""
    simulated: StrictBool = False
    intercept: Number | None = None
    horizon: Annotated[Number, Field(gt=0)] | Text | None = None
    time_unit: TimeUnit | None = None
    baseline_survival: Survival | dict[Text, Survival] | None = None
    mean_linear_predictor: Number = 0.0
    threshold: Share | None = None
    positive: Word | tuple[Word, ...] | None = None
    competing: Words = ()
    changes: tuple[Text, ...] = ()
    covariance: Triangle = ()
    approximate_covariance: bool = False
    terms: Terms
    predictors: dict[Text, Predictor] = Field(default_factory=dict)
    hazards: PeriodHazards | None = None
    calibration: Recalibration = Recalibration()
    imputation: Imputation | None = None
    validations: Annotated[tuple[_Validated, ...], Field(max_length=100)] = ()
    sites: tuple[SeenSite, ...] = ()

    def changed(self, **fields: Any) -> Self:
        """Return a checked copy with these fields."""
        return self.model_validate({key: getattr(self, key) for key in _KEYS} | fields)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Equation) and self.model_dump() == other.model_dump()

    @property
    def kind(self) -> str:
        return "hazard" if self.hazards else "logistic" if self.horizon is None else "Cox"

    @cached_property
    def _parsed(self) -> list[Expression]:
        return [_parsed(text) for text in self.terms]

    @cached_property
    def variables(self) -> dict[str, Predictor]:
        """Every variable that it reads, by its name, with what its terms show filled in.

        One that is compared with a word is a category, unless that word is yes or no.
        """
        imputed = map(_parsed, self.imputation.terms if self.imputation else ())
        named: dict[str, list[str]] = {}
        for tree in (*self._parsed, *imputed):
            for name in tree.names:
                named.setdefault(variable_of(name).casefold(), []).append(name)
        described = {name.casefold(): name for name in self.predictors}
        if unused := [name for key, name in described.items() if key not in named]:
            raise ValueError(f"no term has {unused[0]!r}. {suggestion(unused[0], named)}"[:-1])
        found = {}
        for key, names in named.items():
            name = described.get(key, variable_of(names[0]))
            words = {n.level.casefold(): n.level for n in names if isinstance(n, Level)}
            found[name] = one = self.predictors.get(name, Predictor())
            if words and not one.levels:
                is_yes_or_no = words.keys() <= TRUTH.keys()
                levels = (0.0, 1.0) if is_yes_or_no else tuple(words.values())
                found[name] = one.model_copy(
                    update={"levels": levels, "other_levels": not is_yes_or_no}
                )
        return found

    def predictor(self, name: str) -> Predictor:
        """Return what is known of a variable, given its name or a level's, in any letter case."""
        return self._by_key[variable_of(name).casefold()]

    @cached_property
    def _by_key(self) -> dict[str, Predictor]:
        return {name.casefold(): one for name, one in self.variables.items()}

    @cached_property
    def expressions(self) -> list[Expression]:
        """The tree of each term, in which a `Level` stands only for a level of a category."""
        return [with_types(t, lambda name: self.predictor(name).is_category) for t in self._parsed]

    @cached_property
    def inputs(self) -> list[str]:
        """The L names of its numbers, and of the levels of its categories."""
        each = (
            [Level(name, str(level)) for level in one.levels] if one.is_category else [name]
            for name, one in self.variables.items()
        )
        return [name for names in each for name in names]

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name.casefold(): at for at, name in enumerate(self.inputs)}

    @cached_property
    def imputed(self) -> list[str]:
        """The inputs that its imputation fills in, in that model's order."""
        trees = map(_parsed, self.imputation.terms if self.imputation else ())
        return [one.names[0] if one.op == NAME else str(one) for one in trees]

    @cached_property
    def imputer(self) -> Imputer | None:
        """The imputation model, whose names are `imputed`."""
        if not (given := self.imputation):
            return None
        matrix = tuple(map(tuple, full_matrix(given.correlations).tolist()))
        names = tuple(self.imputed)
        return Imputer(names, given.means, given.spreads, matrix, given.lows, given.highs)

    def fills(self, variable: str) -> bool:
        """Return whether it says what a missing value of this variable counts as."""
        imputed = (variable_of(name).casefold() for name in self.imputed)
        return self.predictor(variable).missing is not None or variable.casefold() in imputed

    def hours_of(self, time: float | str) -> float:
        """Return the hours in one of its times. A bare number with no `time_unit` is kept."""
        number, unit = bare_number(time), UNITS[self.time_unit or "hours"]
        hours = stated_hours(time, "horizon") if number is None else number * unit
        if hours is None or not 0 < hours < math.inf:
            raise ValueError(f'{time!r} is not a time such as "30d" or "10y"')
        return hours

    @property
    def unit(self) -> str:
        """The unit of its times, which is empty if it states none."""
        if self.time_unit or self.horizon is None or bare_number(self.horizon) is not None:
            return self.time_unit or ""
        return unit_name(self.hours_of(re.sub(r"[\d.]+", "1", str(self.horizon))))

    @property
    def hours(self) -> float | None:
        """Its horizon, as `hours_of` gives it. A logistic equation has none."""
        return None if self.horizon is None else self.hours_of(self.horizon)

    @cached_property
    def survivals(self) -> dict[float, float]:
        """A Cox equation's baseline survival, by the hours at which it is given."""
        if isinstance(given := self.baseline_survival, dict):
            return dict(sorted((self.hours_of(time), x) for time, x in given.items()))
        return {self.hours: given} if self.hours and given else {}

    def survival_at(self, hours: float) -> float | None:
        same = (x for at, x in self.survivals.items() if math.isclose(at, hours, rel_tol=SAME_TIME))
        return next(same, None)

    @cached_property
    def layout(self) -> Hazards | None:
        """The layout of its `parameters`, if it has hazards."""
        if not (self.hazards and self.hours):
            return None
        competing = self.hazards.competing is not None
        return Hazards(self.hours, 1 + len(self.terms), competing, False, self.hazards.starts)

    @cached_property
    def parameters(self) -> np.ndarray:
        """The intercept, and each term's coefficient. Any steps follow, and then all three for a
        competing event. A Cox equation's intercept is its log cumulative hazard by the horizon."""
        betas = list(self.terms.values())
        if self.hazards:
            found = [self.hazards.intercept, *betas, *self.hazards.steps]
            if other := self.hazards.competing:
                betas = [other.terms.get(text, 0.0) for text in self.terms]
                found += [other.intercept, *betas, *other.steps]
            return np.array(found)
        if survival := self.survival_at(self.hours or 0):
            return np.array([math.log(-math.log(survival)) - self.mean_linear_predictor, *betas])
        return np.array([self.intercept, *betas])

    def is_unlisted(self, rows: np.ndarray) -> np.ndarray:
        """Mark the (N, L) inputs whose variable has a value that is none of its levels."""
        found, start = np.zeros(rows.shape, bool), 0
        for one in self.variables.values():
            at = slice(start, start := start + (len(one.levels) if one.is_category else 1))
            if one.is_category:
                found[:, at] = (rows[:, at] == 0).all(1, keepdims=True)
            elif one.levels:
                values = rows[:, at].astype(np.float32)
                found[:, at] = ~np.isnan(values) & ~np.isin(values, np.array(one.levels, "f4"))
        return found

    def filled(self, rows: np.ndarray) -> np.ndarray:
        """Return (N, L) inputs with each missing one imputed or replaced, where it has a rule."""
        values = np.array(rows, np.float64)
        if self.imputer:
            places = [self._places[name.casefold()] for name in self.imputed]
            values[:, places] = self.imputer.filled(values[:, places])
        stand_ins = [self.predictor(name).stand_in(name) for name in self.inputs]
        return np.where(np.isnan(values), stand_ins, values)

    def columns(self, rows: np.ndarray) -> np.ndarray:
        """Return a column of 1 and each term's value, for (N, L) inputs that are NaN if missing.

        A term that has no value is NaN, as it is with a level that the equation does not accept.
        """
        closed = np.array([not self.predictor(name).other_levels for name in self.inputs], bool)
        values = np.where(self.is_unlisted(rows) & closed, np.nan, self.filled(rows)).T.copy()
        first = {variable_of(n).casefold(): at for at, n in reversed(list(enumerate(self.inputs)))}
        columns = np.ones((1 + len(self.terms), len(rows)))
        for at, tree in enumerate(self.expressions, 1):
            columns[at] = tree.computed(
                lambda name: values[self._places[name.casefold()]],
                lambda name: np.isnan(rows[:, first[variable_of(name).casefold()]]),
            )
        return np.where(np.isfinite(columns), columns, np.nan).T

    def logits(self, columns: np.ndarray, hours: float | None = None) -> np.ndarray:
        """Return the (N,) logit of each row's risk, by its horizon or by these `hours`.

        At another time, a calibration changes the cumulative hazard by the same factor as it does
        at the horizon.
        """
        with np.errstate(all="ignore"):
            own = self._uncalibrated(columns, self.hours)
            calibrated = self.calibration.intercept + self.calibration.slope * own
            if self.hours is None or hours in (None, self.hours):
                return calibrated
            factor = log_expit(-calibrated) / log_expit(-own)
            return _logit(-np.expm1(log_expit(-self._uncalibrated(columns, hours)) * factor))

    def _uncalibrated(self, columns: np.ndarray, hours: float | None) -> np.ndarray:
        if hours is None:
            return columns @ self.parameters
        if self.layout:
            return _logit(self.layout.risks(columns, self.parameters, hours))
        linear = columns[:, 1:] @ self.parameters[1:] - self.mean_linear_predictor
        return _logit(-np.expm1(np.exp(linear) * math.log(self.survival_at(hours) or math.nan)))

    def risks(
        self, patients: Mapping[str, Sequence[Any]], hours: float | None = None
    ) -> np.ndarray:
        """Return the (N,) risks for each variable's N values, which are NaN where there is none.

        A value is a number, a level, or None if it is missing. It is rounded as a site's would be.
        """
        given, each = {name.casefold(): values for name, values in patients.items()}, []
        for name in self.inputs:
            values = given[variable_of(name).casefold()]
            if isinstance(name, Level):
                level = name.level.casefold()
                values = [None if x is None else _word(x).casefold() == level for x in values]
            each.append(np.array(values, np.float32))
        return expit(self.logits(self.columns(np.column_stack(each)), hours))

    @model_validator(mode="after")
    def _sound(self) -> Self:
        try:
            self._require_one_kind()
        except InputError as error:  # which names an argument, where this is a key
            raise ValueError(str(error).replace("`", "")) from None
        if sum(map(len, self.terms)) > MOST_TEXT:
            raise ValueError(f"its terms have over {MOST_TEXT:,} characters, which is the limit")
        if not self.variables:
            raise ValueError("it needs a term that has a variable")
        _require_distinct([str(tree) for tree in self.expressions], "terms")
        _require_distinct(self.predictors, "predictors")
        for name, one in self.variables.items():
            _require_sound(name, one)
        read = (n for tree in self.expressions for n in tree.names if isinstance(n, Level))
        for level in (name for name in read if name.casefold() not in self._places):
            hint = suggestion(level.level, map(str, self.predictor(level).levels))
            raise ValueError(f"{level.level!r} is not among the levels of {level.variable}. {hint}")
        _require_distinct(self.imputed, "imputation")
        if odd := [name for name in self.imputed if name.casefold() not in self._places]:
            raise ValueError(f"imputation has {odd[0]}, which is neither a number nor a level")
        if self.imputer:  # every level of a category is imputed, or none is
            stems = {variable_of(name).casefold() for name in self.imputed}
            names = (n for tree in self.expressions for n in tree.names if isinstance(n, Level))
            imputed = {name.casefold() for name in self.imputed}
            for name in (n for n in names if n.casefold() not in imputed):
                if variable_of(name).casefold() in stems and self.predictor(name).missing is None:
                    raise ValueError(f"imputation lacks {Expression.of(name)}")
        if self.covariance and len(self.covariance) != len(self.parameters):
            raise ValueError(
                f"covariance needs {len(self.parameters)} rows, of which the intercept's is first"
            )
        if any(row[-1] < 0 for row in self.covariance):
            raise ValueError("covariance has a negative variance")
        return self

    def _require_one_kind(self) -> None:
        if misplaced := [text for text in self.terms if text.strip("()").casefold() in _BASELINES]:
            key = misplaced[0].strip("()").casefold()
            raise ValueError(f"{misplaced[0]} is no term: write {key} = ... above [terms]")
        kinds = [key for key in _BASELINES[:3] if getattr(self, key) is not None]
        if len(kinds) != 1:
            raise ValueError(
                "give an intercept for a logistic equation, or baseline_survival and horizon for a "
                f"Cox equation{f', and not {listed(kinds)} together' * bool(kinds)}"
            )
        if self.intercept is not None and self.horizon is not None:
            raise ValueError(
                'a logistic equation has no horizon: write outcome = "death by day 30"'
            )
        if self.intercept is None and self.hours is None:
            raise ValueError(f'{kinds[0]} needs the time that it is for, such as horizon = "10y"')
        if (self.competing and self.horizon is None) or (
            isinstance(self.positive, tuple) and not self.competing
        ):
            raise ValueError(
                "competing needs a horizon, and several positive labels need competing"
            )
        if self.mean_linear_predictor and self.baseline_survival is None:
            raise ValueError("mean_linear_predictor is for a Cox equation")
        if self.baseline_survival and self.calibration != Recalibration():
            raise ValueError("a Cox equation has no calibration: change its baseline and its terms")
        if isinstance(table := self.baseline_survival, dict):
            bare = {bare_number(time) is None for time in (*table, self.horizon)}
            if len(bare) > 1 and not self.time_unit:
                raise ValueError('give every time its unit, as in "5y"')
            falling = (np.diff(list(self.survivals.values())) <= 0).all()
            if len(self.survivals) < len(table) or not falling:
                raise ValueError("baseline_survival must have each time once, and never rise")
            if not self.survival_at(self.hours or 0):
                raise ValueError(f"baseline_survival lacks the horizon, {self.horizon}")
        if self.hazards and self.layout:
            other = self.hazards.competing
            if {len(h.steps) + 1 for h in (self.hazards, other) if h} != {len(self.layout.starts)}:
                raise ValueError("hazards needs one step fewer than it has starts")
            if other and (odd := other.terms.keys() - self.terms.keys()):
                raise ValueError(f"the competing event's term {min(odd)!r} is not under [terms]")


_KEYS = tuple(Equation.model_fields)
_BASELINES = ("intercept", "baseline_survival", "hazards", "horizon", "mean_linear_predictor")


@lru_cache(MOST_TERMS)
def _parsed(text: str) -> Expression:
    try:
        return parse(text)
    except ValueError as error:
        raise ValueError(f"the term {listed([text])!r} is wrong: {error}") from None


def _word(value: object) -> str:
    """Write a level, which may be given as a number."""
    return value if isinstance(value, str) else str(value).removesuffix(".0")


def _logit(risks: np.ndarray) -> np.ndarray:
    return logit(risks.clip(LEAST_RISK, 1 - LEAST_RISK))


def _require_distinct(names: Collection[str], key: str) -> None:
    seen = set[str]()
    for name in names:
        if name.casefold() in seen:
            raise ValueError(f"{key} has {name} twice")
        seen.add(name.casefold())


def _require_sound(name: str, one: Predictor) -> None:
    """Refuse a predictor whose keys contradict each other."""
    _require_distinct(words := [_word(level) for level in one.levels], f"the levels of {name}")
    if one.range and (one.is_category or one.range[0] > one.range[1]):
        raise ValueError(f"the range of {name} must be [lowest, highest], and is for a number")
    if one.missing is None:
        return
    if not one.is_category:
        if not isinstance(one.missing, float) and str(one.missing).casefold() not in TRUTH:
            raise ValueError(f"{name} is a number, so its missing must be one")
        return
    shares = one.missing if isinstance(one.missing, dict) else {_word(one.missing): 1.0}
    known = {word.casefold() for word in words}
    is_listed = all(level.casefold() in known for level in shares)
    if not (is_listed or (one.other_levels and not isinstance(one.missing, dict))):
        raise ValueError(f"the missing of {name} must be among its levels, {listed(words)}")
