"""Turn features into the columns of a regression: values, splines, categories and missingness."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from decimal import ROUND_CEILING, ROUND_FLOOR
from functools import cached_property, lru_cache
from itertools import groupby
from statistics import NormalDist
from typing import Annotated

import numpy as np
from pydantic import Field

from secondsite.disclosure import rounded_down
from secondsite.learners.regression.survey import SHARES, Distribution, SurveySums
from secondsite.learners.tabular.summaries import Feature
from secondsite.learners.variables import Variable, rounded_mean, two_digits
from secondsite.metrics.sums import Totals
from secondsite.sites.records.levels import Level, category, category_numbers, variable_of

KNOT_QUANTILES = ((0.05, 0.35, 0.65, 0.95), (0.1, 0.5, 0.9))  # Harrell's, tried in this order
FEWEST_FOR_SPLINE = 7  # different values
INDICATOR_SCALE = 0.5  # the SD of an indicator that is 1 in half of the rows
MOSTLY = 0.7  # of the rows, for a variable to have one usual value
FEW_PATIENTS = 50  # who have a variable, or another value of it than the usual one
PATIENTS_IN_BIN = 7  # about so many are in an outer bin of the survey
LARGEST = float(np.finfo(np.float32).max)

Scale = Annotated[float, Field(gt=0)]
Value = Annotated[float, Field(ge=-10 * LARGEST, le=10 * LARGEST)]


@dataclass(frozen=True)
class Input:
    """How one feature enters the regression.

    Attributes:
        feature: The feature.
        centre: What is subtracted from its value, and what stands in for a missing one.
        scales: The scale of its linear term, and of each spline term, on which the ridge penalty
            acts. A reference category has no term.
        limits: A value beyond these counts as the nearer of the two.
        knots: The knots of its restricted cubic spline, if it has one.
        flags_missing: Whether a further term is 1 where the feature is missing.
        sparse: Whether it is a category, or a number that mostly has one or two values.
    """

    feature: Feature
    centre: Value = 0.0
    scales: tuple[Scale, ...] = ()
    limits: tuple[Value, Value] | None = None
    knots: tuple[Value, ...] = ()
    flags_missing: bool = False
    sparse: bool = False

    def __post_init__(self) -> None:
        terms = (len(self.knots) - 1,) if self.knots else (0, 1)
        ordered = (np.diff(self.knots) > 0).all() and len(self.knots) not in (1, 2)
        if len(self.scales) not in terms or not ordered or np.diff(self.limits or (0, 0)) < 0:
            raise ValueError("a predictor's knots, limits and terms do not match")

    @property
    def terms(self) -> list[str]:
        """The names of its columns. The spline terms are marked with primes."""
        name = self.feature.name
        names = [name + "'" * at if at else name for at in range(len(self.scales))]
        missing = [f"{variable_of(name)} missing"] if self.flags_missing else []
        return names + missing

    @property
    def is_binary(self) -> bool:
        return bool(
            self.limits and self.limits[1] == self.limits[0] + 1 and self.centre in self.limits
        )

    @property
    def is_level(self) -> bool:
        return isinstance(self.feature.variable, Level) and self.feature.summary == "last"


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
    """All the inputs. Its columns are the intercept's, and then each input's terms in turn."""

    inputs: tuple[Input, ...]

    @cached_property
    def owners(self) -> np.ndarray:
        """The input that each column belongs to, which is −1 for the intercept."""
        counts = [1, *(len(predictor.terms) for predictor in self.inputs)]
        return np.repeat(np.arange(-1, len(self.inputs)), counts)

    @cached_property
    def variable_of_column(self) -> np.ndarray:
        """A number for each column, which those of one variable share. The intercept has −1."""
        return np.r_[-1, category_numbers(f.variable for f in self.features)][self.owners + 1]

    @cached_property
    def is_flag(self) -> np.ndarray:
        """Whether each column is the one that says that its feature is missing."""
        return np.isin(np.arange(len(self.owners)), self._places[1][self._places[3]])

    def kept_in(self, smaller: "Design") -> np.ndarray:
        """Mark the columns that a design with fewer of them has too."""
        kept = set(smaller._keys)
        return np.array([key in kept for key in self._keys])

    @property
    def _keys(self) -> list[object]:
        places = np.arange(len(self.owners)) - np.searchsorted(self.owners, self.owners)
        each = zip(self.owners.tolist(), np.where(self.is_flag, -1, places).tolist(), strict=True)
        return [(owner >= 0 and self.inputs[owner].feature.key, at) for owner, at in each]

    @cached_property
    def scales(self) -> np.ndarray:
        flags = ([INDICATOR_SCALE] if predictor.flags_missing else [] for predictor in self.inputs)
        each = (
            [*predictor.scales, *flag] for predictor, flag in zip(self.inputs, flags, strict=True)
        )
        return np.array([1.0, *(scale for scales in each for scale in scales)])

    @property
    def terms(self) -> list[str]:
        return ["Intercept", *(term for predictor in self.inputs for term in predictor.terms)]

    @cached_property
    def bounds(self) -> np.ndarray:
        """The (3, L) centre, lower limit and upper limit of each input."""
        each = [
            (predictor.centre, *(predictor.limits or (-LARGEST, LARGEST)))
            for predictor in self.inputs
        ]
        return np.array(each).reshape(-1, 3).T

    @cached_property
    def _places(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Each input's first and last column, and those that have a value and a flag."""
        starts = np.searchsorted(self.owners, np.arange(len(self.inputs) + 1))
        valued = np.flatnonzero([bool(predictor.scales) for predictor in self.inputs])
        flagged = np.flatnonzero([predictor.flags_missing for predictor in self.inputs])
        return starts[:-1], starts[1:] - 1, valued, flagged

    def columns(self, rows: np.ndarray, stand_ins: np.ndarray | None = None) -> np.ndarray:
        """Return the (N, P) columns for (N, L) features, in the features' own units. A missing
        feature counts as its centre, or as its value among the (L,) `stand_ins`."""
        (first, last, valued, flagged), (centre, low, high) = self._places, self.bounds[..., None]
        x = np.array(rows.T, np.float64, order="C")
        missing = np.isnan(x)
        instead = centre if stand_ins is None else stand_ins[:, None]
        np.copyto(x.clip(low, high, out=x), instead, where=missing)
        columns = np.empty((len(self.owners), len(rows)))
        columns[0], columns[last[flagged]] = 1, missing[flagged]
        for at, predictor in enumerate(self.inputs):
            if predictor.knots:
                columns[first[at] + 1 : first[at] + len(predictor.scales)] = spline_terms(
                    x[at], predictor.knots
                ).T
        x -= centre
        columns[first[valued]] = x[valued]
        return columns.T

    @property
    def features(self) -> list[Feature]:
        return [one.feature for one in self.inputs]

    @cached_property
    def indicators(self) -> np.ndarray:
        """The columns that set a group of rows apart: categories, binaries and missing values."""
        first, last, _, flagged = self._places
        valued = [i.sparse and bool(i.scales) and i.feature.summary == "last" for i in self.inputs]
        return np.sort(np.r_[first[np.array(valued, bool)], last[flagged]])

    def of_last_values(self) -> "Design":
        """Return a design with the same indicators, and nothing else that is slow to make."""
        return Design(tuple(one for one in self.inputs if one.feature.summary == "last"))

    def groups(self, rows: np.ndarray) -> np.ndarray:
        """Mark the rows that have each indicator, those that lack each, and then those in each
        reference category."""
        marked = self.columns(rows) != 0
        kinds = category_numbers(feature.variable for feature in self.features)
        references = [
            ~marked[:, self.variable_of_column == kind].any(1)
            for one, kind in zip(self.inputs, kinds, strict=True)
            if one.is_level and not one.scales
        ]
        marked = marked[:, self.indicators]
        return np.column_stack([marked, ~marked, *references])

    def groups_with_values(self) -> np.ndarray:
        """Mark those of the `groups` outside which some number's columns are all 0: the rows that
        have a dose, and those in which a measurement is not missing."""
        inputs = [self.inputs[owner] for owner in self.owners[self.indicators]]
        is_flag = self.is_flag[self.indicators]
        valued = np.array(
            [bool(i.scales) and not i.is_level and not i.is_binary for i in inputs], bool
        )
        return np.r_[valued & ~is_flag, valued & is_flag]

    def without(self, columns: Collection[int]) -> "Design":
        """Leave these columns out. A spline that loses a term becomes a straight line, and a
        category that loses its term joins the reference."""
        inputs = []
        for one, first in zip(self.inputs, self._places[0].tolist(), strict=True):
            gone = [first + at in columns for at in range(len(one.terms))]
            if any(gone[1 : len(one.scales)]):
                one = replace(one, scales=one.scales[:1], knots=())
            if one.flags_missing and gone[-1]:
                one = replace(one, flags_missing=False)
            if one.scales and gone[0]:
                if one.is_level and not one.flags_missing:
                    continue
                one = Input(one.feature, flags_missing=one.flags_missing)
            inputs.append(one)
        used = {category(one.feature.variable) for one in inputs if one.terms}
        kept = [
            i for i in inputs if i.terms or (i.is_level and category(i.feature.variable) in used)
        ]
        return Design(tuple(kept))


def design_of(found: Sequence[Distribution], totals: Totals) -> Design:
    """Choose each feature's centre, limits, knots and scales from its distribution."""

    def kind(one: Distribution) -> str:
        return category(one.feature.variable)

    inputs: list[Input] = []
    for _, group in groupby(sorted(found, key=lambda one: (kind(one), one.feature.key)), kind):
        each = list(group)
        levels = [one for one in each if Input(one.feature).is_level]
        inputs += _categories(levels, totals) if levels else []
        inputs += filter(None, (_number(one) for one in each if not Input(one.feature).is_level))
    return Design(tuple(inputs))


def variables_of(
    found: Sequence[Distribution], design: Design, timed: bool, limit: int
) -> tuple[Variable, ...]:
    """Describe the variables that the design reads, so that a site can be checked against them."""
    read = {one.feature.variable: one for one in design.inputs if one.feature.summary == "last"}
    read = {one.feature.variable: one for one in design.inputs} | read
    patients = Counter[str]()
    for one in found:
        patients[category(one.feature.variable)] += one.variable.stays * (
            one.feature.summary == "last"
        )
    dynamic = {one.feature.variable for one in found if one.feature.summary == "change"}
    variables = []
    for one in found:
        if one.feature.summary == "last" and (name := one.feature.variable) in read:
            low, centre, high = one.smooth_quantiles(0.16, 0.5, 0.84).tolist()
            ranged = timed and one.variable.dynamic == (name in dynamic)  # a clock runs on and on
            mean = None
            if read[name].is_level or read[name].is_binary:
                least, count = (read[name].limits or (0,))[0], patients[category(name)]
                mean = rounded_mean(least, one.weights @ one.points, count, limit)
            variables.append(
                Variable(
                    name,
                    one.feature.treatment,
                    float(f"{centre:.3g}"),
                    two_digits((high - low) / 2 or one.sd_of(one.points)),
                    rounded_down(one.variable.stays, limit),
                    float(f"{one.variable.frequency:.1g}"),
                    dynamic=name in dynamic,
                    low=two_digits(one.points[0], ROUND_FLOOR) * ranged,
                    high=two_digits(one.points[-1], ROUND_CEILING) * ranged,
                    open_below=ranged and not one.feature.treatment,
                    open_above=ranged and not one.feature.treatment,
                    mean=mean,
                )
            )
    return tuple(variables)


def _categories(levels: Sequence[Distribution], totals: Totals) -> list[Input]:
    """Give each level an indicator, except the commonest, which is the reference.

    The levels of a treatment have no reference, since there a missing value means none of them.
    """
    most = max(one.variable.stays for one in levels)
    commonest = [one for one in levels if one.variable.stays == most]
    reference = None if commonest[0].feature.treatment else commonest[0]
    if reference and len(commonest) > 1:
        draws = totals(SurveySums.lots, [one.feature.variable for one in commonest])
        reference = commonest[int(draws.argmax())]
    inputs = [Input(reference.feature, flags_missing=reference.incomplete)] if reference else []
    others = (one.feature for one in levels if one is not reference)
    return inputs + [Input(feature, scales=(INDICATOR_SCALE,), sparse=True) for feature in others]


def _number(found: Distribution) -> Input | None:
    """Return the input for a number, or None if it is the same for all but a few patients."""
    feature, points, patients = found.feature, found.points, found.variable.stays
    flags = found.incomplete and feature.summary == "last"
    if len(points) == 1:
        return Input(feature, flags_missing=True) if flags else None
    low, median, high = found.quantiles(0.025, 0.5, 0.975).tolist()
    usual, mode = found.quantiles(*SHARES), found.weights.max()
    centre, least, most = (float(str(np.float32(x))) for x in (median, points[0], points[-1]))
    if len(points) == 2 and least.is_integer() and most == least + 1:
        return Input(feature, centre, (INDICATOR_SCALE,), (least, most), (), flags, sparse=True)
    few_differ = mode > MOSTLY and (1 - mode) * patients < FEW_PATIENTS
    if few_differ or (len(np.unique(usual)) <= 2 and (mode > MOSTLY or patients >= FEW_PATIENTS)):
        if few_differ:  # an outer bin's largest values would decide the term
            least = points[1] if points[1] < centre else least
            most = points[-2] if points[-2] > centre else most
        held = points.clip(least, most)
        sd, offset = found.sd_of(held), abs(found.weights @ held - median)
        usual_gap = min((sd**2 + offset**2) / (offset or 1e-300), 20 * sd)
        ends = two_digits(least, ROUND_FLOOR), two_digits(most, ROUND_CEILING)
        limits = (ends[0] if least < centre else centre), (ends[1] if most > centre else centre)
        scales: tuple[float, ...] = (two_digits(max(sd, usual_gap / 2)),)
        return Input(feature, centre, scales, limits, (), flags, sparse=True)
    spread = float(usual.std())
    decimals = 1 - math.floor(math.log10(spread))
    # Among few patients, the outer bins lie well inside the middle 95% of the values.
    outer = min(max(PATIENTS_IN_BIN / patients, 0.025), 0.25)
    margin = (high - low) * (1.5 * NormalDist().inv_cdf(0.025) / NormalDist().inv_cdf(outer) - 0.5)
    limits = round(low - margin, decimals), round(high + margin, decimals)
    knots: tuple[float, ...] = ()
    if feature.summary == "last" and len(np.unique(usual)) >= FEWEST_FOR_SPLINE:
        tried = (found.smooth_quantiles(*shares).round(decimals) for shares in KNOT_QUANTILES)
        knots = next((tuple(t.tolist()) for t in tried if np.diff(t).min() > spread / 10), ())
    scales = tuple(map(two_digits, [spread, *(spline_terms(usual, knots).std(0) if knots else ())]))
    return Input(feature, round(median, decimals), scales, limits, knots, flags)
