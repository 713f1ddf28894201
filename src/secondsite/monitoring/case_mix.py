"""What a site's inputs alone can show: how its patients differ from those of development, and
what calibration to expect there. They cannot show a changed baseline risk."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from scipy.special import expit, logit

from secondsite.calibration.calibrator import Spread
from secondsite.disclosure import Count, shown
from secondsite.learners.base import Model
from secondsite.learners.site_checks import by_category
from secondsite.learners.variables import Variable
from secondsite.metrics.bootstrap import Z
from secondsite.metrics.calibration import clipped
from secondsite.metrics.small_samples import count_patients
from secondsite.notices import keep_notices
from secondsite.progress import hide_progress
from secondsite.sites.predictions.table import UNFAMILIAR, UNKNOWN_LEVEL, UNUSUAL
from secondsite.sites.records.levels import Level, variable_of
from secondsite.sites.records.stays import Stays
from secondsite.sites.records.units import centre_and_spread
from secondsite.sites.records.visits import GAP_VARIABLE, Visits
from secondsite.sites.site import Data

DIFFERS = 0.2  # a standardised difference from which an input counts as different
MOST_ROWS, MOST_RUNS = 10_000, 80  # on which the model is run, and how often, for the effects
WITHIN = 0.2, 0.1  # the margins of observed/expected for which sample sizes are given


@dataclass(frozen=True)
class Shift:
    """How one input differs. For a category, the values are the shares of one `level`."""

    name: str
    level: str | None = None
    learned: float | None = None  # the median or the share in development, if the model keeps it
    here: float | None = None
    difference: float | None = None  # in standard deviations
    differs: bool = False  # whether that is neither small nor likely to be chance
    lacking: bool = False  # no patient has it
    missing: Count = 0  # patients
    outside: Count | None = None  # patients beyond its range, or with a level that is not known
    effect: float | None = None  # the mean risk, less what it would be with the learned values


@dataclass(frozen=True)
class CaseMix:
    """A site's patients beside those of development. The shifts that matter most come first."""

    patients: int
    shifts: list[Shift]
    outside: Count | None  # with any input outside what the model has seen, if it keeps that


@dataclass(frozen=True)
class Expectation:
    """The calibration that 95% of new sites would have, and what it takes to know this one's."""

    mean_risk: float
    observed_expected: tuple[float, float]
    slope: tuple[float, float]
    needed: dict[float, tuple[int, int]]  # patients and events, by the margin of `WITHIN`
    measured_at: int  # the sites behind the spread, or 0 if that is assumed


def expectation(risks: np.ndarray, spread: Spread) -> Expectation:
    """Return what to expect of these (N,) risks of one outcome."""
    risks = clipped(risks[~np.isnan(risks)])
    mean, information = float(risks.mean()), float((risks * (1 - risks)).mean())
    low, high = (float(expit(logit(risks) + z * spread.intercept).mean() / mean) for z in (-Z, Z))
    needed = {}
    for margin in WITHIN:  # log(observed/expected) moves by information / mean for each logit
        error = math.log1p(margin) / Z * mean / information
        patients = max(error**-2 - spread.intercept**-2, 0) / information
        needed[margin] = int(float(f"{patients:.2g}")), math.ceil(float(f"{patients * mean:.2g}"))
    slopes = max(1 - Z * spread.slope, 0), 1 + Z * spread.slope
    return Expectation(mean, (low, high), slopes, needed, spread.sites)


def inputs_by_row(model: Model, data: Data) -> pl.DataFrame:
    """Return the model's inputs at each row: a visit's own values, or its stay's first ones."""
    if not isinstance(data, Stays):
        return pl.DataFrame()
    unit = data.stay_of_row
    if isinstance(data, Visits):
        each = data.ids.gather(unit), data.patients.gather(unit), np.arange(len(unit) + 1)
        data = Stays(*each, data.time, data.labels, data.values, data.variables, long=data.long)
        unit = np.arange(len(unit))
    found = {column.name.casefold(): column for column in Stays.characteristics([data])}
    names = dict.fromkeys(variable_of(v.name) for v in model.learned_from() if not v.tick)
    blank = pl.repeat(None, len(data), dtype=pl.Float32, eager=True)
    columns = {name: found.get(name.casefold(), blank) for name in names if name != GAP_VARIABLE}
    return pl.DataFrame(columns)[unit] if columns else pl.DataFrame()


def case_mix(model: Model, data: Data, flags: np.ndarray | None, limit: int) -> CaseMix:
    """Compare a site with what the model's file keeps of its development. `flags` are its rows'."""
    patient = data.keys()["patient"].rank("dense").to_numpy()
    total = int(patient.max())

    def count(rows: np.ndarray) -> int:
        return count_patients(patient[rows])

    outside = None if flags is None else np.isin(flags, (UNUSUAL, UNFAMILIAR, UNKNOWN_LEVEL))
    shifts: list[tuple[Shift, Sequence[Variable]]] = []
    for group in by_category(model.learned_from()) if isinstance(data, Stays) else ():
        assert isinstance(data, Stays)
        name, recorded = variable_of(group[0].name), data.recorded(group[0].name)
        if not recorded.any():
            shifts.append((Shift(name, lacking=True, missing=shown(total, limit)), group))
            continue
        values = data.aligned([v.name for v in group], np.flatnonzero(recorded))
        shift = _compared(group, values, patient[recorded], limit)
        shift = replace(shift, missing=shown(total - count(recorded), limit, total))
        if (beyond := _beyond(group, values)) is not None:
            recorded[recorded] = beyond
            outside = recorded if outside is None else outside | recorded
            shift = replace(shift, outside=shown(count(recorded), limit, total))
        shifts.append((shift, group))
    shifts.sort(key=lambda each: -abs(each[0].difference or 0))
    found = _with_effects(model, data, shifts) if isinstance(data, Stays) else []
    found.sort(key=lambda one: (not one.lacking, -abs(one.effect or 0)))
    return CaseMix(total, found, None if outside is None else shown(count(outside), limit, total))


def _shares(group: Sequence[Variable]) -> np.ndarray | None:
    """Return the learned mean of each level of a category, or of a number that has two values."""
    means = np.array([np.nan if v.mean is None else v.mean for v in group])
    if np.isnan(means).sum() == 1 < len(means):
        means = np.nan_to_num(means, nan=max(1 - np.nansum(means), 0))
    return None if np.isnan(means).all() else np.nan_to_num(means)


def _compared(
    group: Sequence[Variable], values: np.ndarray, patient: np.ndarray, limit: int
) -> Shift:
    """Compare the (n, V) recorded values of one number, or of the V levels of one category."""
    first, patients = group[0], count_patients(patient)
    shift = Shift(variable_of(first.name))
    if patients < limit or first.tick or first.treatment:
        return shift
    if (shares := _shares(group)) is not None and np.isin(values - shares // 1, (0, 1)).all():
        learned, values = shares % 1, values - shares // 1
        having = (count_patients(patient[column == 1]) for column in values.T)
        usable = [isinstance(shown(n, limit, patients), int) for n in having]
        gaps = 2 * (np.arcsin(values.mean(0) ** 0.5) - np.arcsin(learned**0.5))  # Cohen's h
        if not usable[at := int(np.argmax((1 + np.abs(gaps)) * usable))]:
            return shift
        name, difference = group[at].name, float(gaps[at])
        level = name.level if isinstance(name, Level) else f"{shares[0] // 1 + 1:g}"
        shift = replace(shift, level=level, learned=round(float(learned[at]), 2))
        shift = replace(shift, here=round(float(values[:, at].mean()), 2))
    elif isinstance(first.name, Level):
        return shift
    else:
        median = centre_and_spread(values[:, 0])[0]
        shift = replace(shift, here=float(f"{median:.3g}"))
        if not first.spread:
            return shift
        shift, difference = (
            replace(shift, learned=first.centre),
            (median - first.centre) / first.spread,
        )
    beyond_chance = 3 * math.sqrt(1 / patients + 1 / (first.stays or math.inf))
    differs = abs(difference) >= max(DIFFERS, beyond_chance)
    return replace(shift, difference=round(float(difference), 2), differs=bool(differs))


def _beyond(group: Sequence[Variable], values: np.ndarray) -> np.ndarray | None:
    """Mark the values that are outside a number's range, or are none of a category's levels."""
    first = group[0]
    if isinstance(first.name, Level):
        return ~(values == 1).any(1)
    if first.low == first.high or first.tick:
        return None
    low, high = np.array([0 if first.treatment else first.low, first.high], np.float32)
    return (values[:, 0] < low) | (values[:, 0] > high)


def _with_effects(
    model: Model, stays: Stays, shifts: Sequence[tuple[Shift, Sequence[Variable]]]
) -> list[Shift]:
    """Run the model with one input at a time moved back to its distribution in development.

    A number is moved and stretched to the learned median and spread. For a category, everyone is
    given each level in turn, and those mean risks are weighed by the change in the levels' shares.
    """
    if len(model.card.outcome.names) > 1:
        return [shift for shift, _ in shifts]
    every = -(-len(stays.time) // MOST_ROWS)
    sample = stays.select(np.random.default_rng(0).permutation(len(stays)) % every == 0).trainable()
    names = tuple(v.name for _, group in shifts for v in group)
    sample = replace(
        sample, values=sample.aligned(names, np.arange(len(sample.time))), variables=names
    )
    sample = replace(sample, photos=None) if isinstance(sample, Visits) else sample

    def mean_risk(columns: np.ndarray, values: np.ndarray) -> float:
        changed = sample.values.copy()
        changed[:, columns] = np.where(np.isnan(changed[:, columns]), np.nan, values)
        return float(np.nanmean(model.card.risks(model.logits(replace(sample, values=changed)))))

    def effect(shift: Shift, group: Sequence[Variable]) -> float:
        columns, first = sample.columns([v.name for v in group]), group[0]
        values = sample.values[:, columns]
        if shift.level is None or (shares := _shares(group)) is None:
            median, spread = centre_and_spread(values[~np.isnan(values)])
            moved = first.centre + (values - median) * (first.spread / spread if spread else 1)
            low, high = (first.low, first.high) if first.low < first.high else (-np.inf, np.inf)
            return as_given - mean_risk(
                columns, moved.clip(min(low, np.nanmin(values)), max(high, np.nanmax(values)))
            )
        gaps = np.nanmean(values, 0) - shares
        if not isinstance(first.name, Level):
            return gaps[0] * (mean_risk(columns, shares // 1 + 1) - mean_risk(columns, shares // 1))
        risks = np.array([mean_risk(columns, level) for level in np.eye(len(group))])
        return gaps @ (risks - as_given)

    found, runs = [], 0
    with keep_notices(quietly=True), hide_progress():
        as_given = mean_risk(np.empty(0, int), np.empty(0)) if len(sample) and names else math.nan
        for shift, group in shifts:
            known = (
                shift.difference is not None
                and len(sample)
                and sample.recorded(group[0].name).any()
            )
            if known and (runs := runs + len(group)) <= MOST_RUNS:
                shift = replace(shift, effect=float(f"{effect(shift, group):.2g}"))
            found.append(shift)
    return found
