"""Turn features into the columns of a regression: values, splines, categories and missingness."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Annotated

import numpy as np
from pydantic import Field

from secondsite.data.stays.stays import LEVEL_MARK, category
from secondsite.models.regression.survey import Distribution
from secondsite.models.tabular.summaries import Feature
from secondsite.models.variables import FEW_STAYS, Variable
from secondsite.notices import notice

KNOT_QUANTILES = ((0.05, 0.35, 0.65, 0.95), (0.1, 0.5, 0.9))  # Harrell's, tried in this order
FEWEST_FOR_SPLINE = 7  # different values
INDICATOR_SCALE = 0.5  # the SD of an indicator that is 1 in half of the rows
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
    """

    feature: Feature
    centre: Value = 0.0
    scales: tuple[Scale, ...] = ()
    limits: tuple[Value, Value] | None = None
    knots: tuple[Value, ...] = ()
    flags_missing: bool = False

    def __post_init__(self) -> None:
        terms = (len(self.knots) - 1,) if self.knots else (0, 1)
        ordered = (np.diff(self.knots) > 0).all() and len(self.knots) not in (1, 2)
        if len(self.scales) not in terms or not ordered or np.diff(self.limits or (0, 0)) < 0:
            raise ValueError("a predictor's knots, limits and terms do not match")

    @property
    def terms(self) -> list[str]:
        """The names of its columns. The spline terms are marked with primes."""
        name = self.feature.name
        names = [name + "'" * at for at in range(len(self.scales))]
        missing = [f"{name.partition(LEVEL_MARK)[0]} missing"] if self.flags_missing else []
        return names + missing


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
        counts = [1, *(len(own.terms) for own in self.inputs)]
        return np.repeat(np.arange(-1, len(self.inputs)), counts)

    @cached_property
    def scales(self) -> np.ndarray:
        flags = ([INDICATOR_SCALE] if own.flags_missing else [] for own in self.inputs)
        each = ([*own.scales, *flag] for own, flag in zip(self.inputs, flags, strict=True))
        return np.array([1.0, *(scale for scales in each for scale in scales)])

    @property
    def terms(self) -> list[str]:
        return ["Intercept", *(term for own in self.inputs for term in own.terms)]

    @cached_property
    def bounds(self) -> np.ndarray:
        """The (3, L) centre, lower limit and upper limit of each input."""
        each = [(own.centre, *(own.limits or (-LARGEST, LARGEST))) for own in self.inputs]
        return np.array(each).reshape(-1, 3).T

    @cached_property
    def _places(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Each input's first and last column, and those that have a value and a flag."""
        starts = np.searchsorted(self.owners, np.arange(len(self.inputs) + 1))
        valued = np.flatnonzero([bool(own.scales) for own in self.inputs])
        return (
            starts[:-1],
            starts[1:] - 1,
            valued,
            np.flatnonzero([o.flags_missing for o in self.inputs]),
        )

    def columns(self, rows: np.ndarray) -> np.ndarray:
        """Return the (N, P) columns for (N, L) features, in the features' own units."""
        (first, last, valued, flagged), (centre, low, high) = self._places, self.bounds[..., None]
        x = np.array(rows.T, np.float64, order="C")
        missing = np.isnan(x)
        np.copyto(x.clip(low, high, out=x), centre, where=missing)
        columns = np.empty((len(self.owners), len(rows)))
        columns[0], columns[last[flagged]] = 1, missing[flagged]
        for at, own in enumerate(self.inputs):
            if own.knots:
                columns[first[at] + 1 : first[at] + len(own.scales)] = spline_terms(
                    x[at], own.knots
                ).T
        x -= centre
        columns[first[valued]] = x[valued]
        return columns.T


def design_of(found: Sequence[Distribution]) -> Design:
    """Choose each feature's centre, limits, knots and scales from its distribution."""
    inputs: list[Input] = []
    ordered = sorted(found, key=lambda own: category(own.feature.variable))
    for _, group in groupby(ordered, key=lambda own: category(own.feature.variable)):
        each = list(group)
        levels = [
            o for o in each if LEVEL_MARK in o.feature.variable and o.feature.summary == "last"
        ]
        inputs += _categories(levels) if levels else []
        inputs += filter(None, (_number(own) for own in each if not any(own is o for o in levels)))
    return Design(tuple(inputs))


def variables_of(found: Sequence[Distribution], design: Design) -> tuple[Variable, ...]:
    """Describe the variables that the design reads, so that a site can be checked against them."""
    read = {own.feature.key[:2] for own in design.inputs}
    dynamic = {own.feature.key[:2] for own in found if own.feature.summary == "change"}
    variables = []
    for own in found:
        if own.feature.summary == "last" and (key := own.feature.key[:2]) in read:
            low, centre, high = own.smooth_quantiles(0.16, 0.5, 0.84).tolist()
            variables.append(
                Variable(
                    own.feature.variable,
                    own.feature.treatment,
                    float(f"{centre:.3g}"),
                    _significant((high - low) / 2 or own.sd),
                    own.count,
                    _significant(own.measured),
                    dynamic=key in dynamic,
                    low=own.range[0],
                    high=own.range[1],
                )
            )
    return tuple(variables)


def _categories(levels: Sequence[Distribution]) -> list[Input]:
    """Give each level an indicator, except the commonest, which is the reference, and rare ones.

    The levels of a treatment have no reference, since there a missing value means none of them.
    """
    counts = [round(own.count * own.mean) for own in levels]
    if rare := sum(count < FEW_STAYS for count in counts):
        name = levels[0].feature.variable.partition(LEVEL_MARK)[0]
        notice(
            f"{rare:,} value(s) of {name} have under {FEW_STAYS} training patients each, and get "
            "no term of their own."
        )
    if rare == len(levels):
        return []
    reference = None if levels[0].feature.treatment else levels[int(np.argmax(counts))]
    inputs = [Input(reference.feature, flags_missing=reference.incomplete)] if reference else []
    return inputs + [
        Input(own.feature, scales=(INDICATOR_SCALE,))
        for own, count in zip(levels, counts, strict=True)
        if own is not reference and count >= FEW_STAYS
    ]


def _number(own: Distribution) -> Input | None:
    """Return the input for a number, or None if it is always the same."""
    feature, distinct = own.feature, np.unique(own.points)
    flags = own.incomplete and feature.summary == "last"
    low, median, high = own.quantiles(0.025, 0.5, 0.975).tolist()
    if not own.sd:
        return Input(feature, flags_missing=True) if flags else None
    if len(distinct) <= 2 or low == high:  # it is binary, or nearly always the same
        offset = abs(own.mean - median)
        usual_gap = min((own.sd**2 + offset**2) / (offset or 1e-300), 20 * own.sd)
        scale = _significant(max(own.sd, usual_gap / 2))
        centre = float(str(np.float32(median)))
        other = round(centre + math.copysign(usual_gap, own.mean - median), 3)
        # Whole numbers that all differ from the median by the same 1 are the codes of a binary.
        binary = centre.is_integer() and abs(other - centre) == 1
        ends = (min(centre, other), max(centre, other)) if binary else None
        return Input(feature, centre, (scale,), ends, flags_missing=flags)
    spread = own.sd_of(own.points.clip(low, high))
    decimals = 1 - math.floor(math.log10(spread))
    limits = round(2 * low - high, decimals), round(2 * high - low, decimals)
    knots: tuple[float, ...] = ()
    if feature.summary == "last" and len(distinct) >= FEWEST_FOR_SPLINE:
        tried = (own.smooth_quantiles(*shares).round(decimals) for shares in KNOT_QUANTILES)
        knots = next((tuple(t.tolist()) for t in tried if np.diff(t).min() > spread / 10), ())
    terms = spline_terms(own.points.clip(low, high), knots).T if knots else ()
    scales = tuple(map(_significant, [spread, *map(own.sd_of, terms)]))
    return Input(feature, round(median, decimals), scales, limits, knots, flags)


def _significant(scale: float) -> float:
    return float(f"{scale:.2g}")
