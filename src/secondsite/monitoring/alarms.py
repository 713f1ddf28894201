"""Alarms for a change in calibration, in discrimination or in an input.

After each batch, the latest patients (a window) are compared with all those before them since the
last alarm of that kind (the baseline). Each test gives a normal deviate, and its thresholds were
set on simulations, so that all tests together raise a false alarm in under 5% of 5,000 patients.
Beyond that many, the thresholds rise slowly, so that false alarms stay rare at a large hospital.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
import polars as pl
import scipy
from scipy.special import expit, logit, xlogy

from secondsite.calibration.calibrator import Spread
from secondsite.metrics.calibration import clipped
from secondsite.metrics.small_samples import auroc_variance
from secondsite.monitoring.batches import Batches, is_first
from secondsite.sites.records.units import centre_and_spread, likely_conversion

USUAL_PATIENTS = 5000
FEWEST_BEFORE = 100  # patients in a baseline, and in the sample from which an input's bins come
MOST_ALARMS = 20  # of one kind, for one outcome or input
EVENT_RATE = 0.1  # with a rarer outcome, a window is as long as it takes to expect as many events
RIGHT_AT_FIRST = 0.25  # the prior probability that the original risks suit the first baseline
FEWEST_EVENTS = 10  # and as many patients without one, for an AUROC
GRID, MOST_STEPS = 0.25, 20  # the spacing of logits in a histogram, and steps of Newton's method
QUANTILES, MOST_LEVELS = (0.1, 0.3, 0.5, 0.7, 0.9), 8
BY_CHANCE = 0.01  # that some input is blamed for a change which affects all patients alike


@dataclass(frozen=True)
class Window:
    """How many of the latest patients are tested, and the deviates of a rise and of a fall."""

    patients: int
    rise: float
    fall: float


CALIBRATION = Window(120, 4.4, 4.4), Window(490, 3.23, 4.1), Window(2000, 4.0, 4.0)
DISCRIMINATION = Window(500, np.inf, 4.1), Window(2000, 4.2, 4.0)
INPUT = Window(30, 4.5, np.inf), Window(150, 4.3, np.inf), Window(1000, 4.2, np.inf)


@dataclass(frozen=True)
class Alarm:
    """A change that was found. Days count as the site's dates do."""

    kind: Literal["calibration", "discrimination", "input"]
    day: int  # on which it was raised
    since: int  # the likeliest date of the first patients after the change
    change: str  # in words
    variable: str | None = None  # the input that changed, or that most likely caused the change
    outcome: str | None = None  # which one, if there are several


@dataclass(frozen=True)
class Change:
    """The batches at which a baseline began and changed, and the one after the alarm."""

    start: int
    onset: int
    end: int
    rises: bool


# Deviates, from (n, ...) totals over some baselines and over the windows that follow them.
Test = Callable[[np.ndarray, np.ndarray], np.ndarray]


def _first_change(
    totals: np.ndarray,
    patients: np.ndarray,
    test: Test,
    windows: Sequence[Window],
    start: int,
    tests: int,
) -> Change | None:
    """Return the first change after the batch `start`, given running totals over the batches.

    `patients` are the running counts by which windows are measured, and the thresholds allow for as
    many such `tests` side by side.
    """
    found, ends = [], np.arange(start + 1, len(patients))
    allowance = 2 * np.log(tests * np.maximum(patients[ends] / USUAL_PATIENTS, 1))

    def deviates(onsets: np.ndarray, end: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.nan_to_num(test(totals[onsets] - totals[start], totals[end] - totals[onsets]))

    for window in windows:
        onsets = (patients.searchsorted(patients[ends] - window.patients, "right") - 1).clip(start)
        usable = patients[onsets] - patients[start] >= FEWEST_BEFORE
        z = deviates(onsets[usable], ends[usable])
        threshold = np.where(z > 0, window.rise, window.fall) ** 2 + allowance[usable]
        for at in np.flatnonzero(z**2 > threshold)[:1]:
            found.append((int(ends[usable][at]), bool(z[at] > 0)))
    if not found:
        return None
    end, rises = min(found)
    onsets = np.arange(patients.searchsorted(patients[start] + FEWEST_BEFORE), end)
    z = deviates(onsets, np.full(len(onsets), end))
    return Change(start, int(onsets[np.argmax(z if rises else -z)]), end, rises)


def _changes(first_after: Callable[[int], Change | None]) -> Iterator[Change]:
    start = 0
    for _ in range(MOST_ALARMS):
        if not (change := first_after(start)):
            return
        yield change
        start = change.end


def outcome_changes(
    batches: Batches, labels: np.ndarray, risks: np.ndarray, spread: Spread, outcomes: int
) -> tuple[list[Change], list[Change]]:
    """Return the changes in calibration and in discrimination of one of a model's `outcomes`.

    The labels and the original risks are those of the batches' rows.
    """
    weights = batches.weights
    expected = np.minimum(*(np.diff(batches.totals(weights * p)) for p in (risks, 1 - risks)))
    patients = np.minimum(batches.totals(weights), np.r_[0, expected.cumsum()] / EVENT_RATE)
    # Each row is shared between the two nearest points of a grid of logits.
    place = logit(clipped(risks)) / GRID
    first, below = np.floor(place.min()), np.floor(place)
    grid = np.arange(first, below.max() + 2) * GRID
    bins, share = (below - first).astype(int) + len(grid) * (labels == 1), place - below
    counts = batches.histograms(bins, 2 * len(grid), weights * (1 - share))
    counts += batches.histograms(bins + 1, 2 * len(grid), weights * share)

    def in_calibration(start: int) -> Change | None:
        test = partial(_calibration_test, grid, spread.intercept, RIGHT_AT_FIRST * (start == 0))
        return _first_change(counts, patients, test, CALIBRATION, start, outcomes)

    in_auroc = partial(_first_change, counts, patients, _auroc_test, DISCRIMINATION, tests=outcomes)
    return list(_changes(in_calibration)), list(_changes(in_auroc))


def _calibration_test(
    grid: np.ndarray, spread: float, right: float, before: np.ndarray, since: np.ndarray
) -> np.ndarray:
    """Compare calibration intercepts by the signed root of their likelihood ratio.

    The histograms are over the `grid` of logits, without the event and then with it. `right` is the
    prior probability that the risks suit the baseline, whose own error then need not count in full.
    """
    others, events = np.split(before, 2, axis=1)
    shift = _intercepts(grid, rows := others + events, events.sum(1))
    p = expit(grid + shift[:, None])
    variance = 1 / _information(rows, p)
    # Outcomes scatter more than the risks imply if the calibration slope is under 1.
    dispersion = np.maximum((others * p**2 + events * (1 - p) ** 2).sum(1) * variance, 1)
    wide = variance + spread**2
    evidence = (shift**2 * (1 / variance - 1 / wide) + np.log(variance / wide)) / 2
    is_off = expit(evidence - logit(right))
    usual, variance = is_off * shift, is_off * (variance + (1 - is_off) * shift**2)

    others, events = np.split(since, 2, axis=1)
    latest = _intercepts(grid, rows := others + events, events.sum(1))
    old, new = (grid + one[:, None] for one in (usual, latest))
    ratio = events * (new - old) - rows * (np.logaddexp(0, new) - np.logaddexp(0, old))
    inflation = dispersion * (1 + variance * _information(rows, expit(old)))
    return np.sign(latest - usual) * np.sqrt(2 * ratio.sum(1).clip(0) / inflation)


def _information(rows: np.ndarray, p: np.ndarray) -> np.ndarray:
    return (rows * p * (1 - p)).sum(1)


def _intercepts(logits: np.ndarray, rows: np.ndarray, events: np.ndarray) -> np.ndarray:
    """Fit n calibration intercepts at once, to (n, L) counts of rows that have these L logits."""
    wanted, found = events.clip(0.5, rows.sum(1) - 0.5), np.zeros(len(rows))
    for _ in range(MOST_STEPS):
        p = expit(logits + found[:, None])
        step = ((wanted - (rows * p).sum(1)) / _information(rows, p)).clip(-1.5, 1.5)
        found += step
        if not (np.abs(step) > 1e-3).any():
            break
    return found


def _auroc_test(before: np.ndarray, since: np.ndarray) -> np.ndarray:
    """Compare AUROCs, from histograms of the risks without the event and then with it."""

    def auroc(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        others, events = np.split(counts, 2, axis=1)
        pairs = (events * (others.cumsum(1) - others / 2)).sum(1)
        return pairs / (events.sum(1) * others.sum(1)), events.sum(1), others.sum(1)

    (old, *old_sizes), (new, *new_sizes) = auroc(before), auroc(since)
    usual = auroc(before + since)[0].clip(0.02, 0.98)
    variance = auroc_variance(usual, *old_sizes) + auroc_variance(usual, *new_sizes)  # type: ignore[arg-type]
    # An AUROC near 1 has a long tail downwards, which the arcsine shortens.
    gap = np.arcsin(np.sqrt(new.clip(0, 1))) - np.arcsin(np.sqrt(old.clip(0, 1)))
    z = 2 * gap * np.sqrt(usual * (1 - usual) / variance)
    return np.where(np.min([*old_sizes, *new_sizes], axis=0) >= FEWEST_EVENTS, z, 0)


def input_alarms(
    inputs: pl.DataFrame, day: np.ndarray, patient: np.ndarray, fewest: int
) -> list[Alarm]:
    """Return an alarm for each change in the distribution of an input, or in how often it is blank.

    A patient counts once on any day.
    """
    on_day = np.unique(day, return_inverse=True)[1]
    batches = Batches.of(
        np.flatnonzero(is_first(patient * len(day) + on_day)), day, patient, fewest
    )
    patients, alarms = batches.bounds.astype(float), []
    for column in inputs[batches.rows] if len(batches) else ():

        def first_after(start: int, column: pl.Series = column) -> Change | None:
            enough = min(patients.searchsorted(patients[start] + FEWEST_BEFORE), len(batches))
            bins, count = _bins(column, column[batches.bounds[start] : batches.bounds[enough]])
            counts = batches.histograms(bins, count, None)
            return _first_change(counts, patients, _g_test, INPUT, start, inputs.width)

        for change in _changes(first_after):
            start, onset, end = batches.bounds[[change.start, change.onset, change.end]]
            words = _in_words(column[start:onset], column[onset : max(end, onset + FEWEST_BEFORE)])
            raised, since = batches.days[change.end - 1], day[batches.rows[onset]]
            alarms.append(Alarm("input", int(raised), int(since), words, column.name))
    return alarms


def _bins(column: pl.Series, sample: pl.Series) -> tuple[np.ndarray, int]:
    """Number each value's bin, with 0 for a blank, and count the bins. The `sample` sets them."""
    sample = sample.drop_nulls()
    if column.dtype.is_numeric():
        values = column.cast(pl.Float64).to_numpy()
        edges = np.unique([sample.quantile(q, "lower") or 0.0 for q in QUANTILES])
        # A value that many patients have, such as a dose of 0, is a bin by itself.
        tied = [edge for edge in edges if (sample == edge).sum() >= len(sample) / 10]
        edges = np.sort(np.r_[edges, np.nextafter(tied, np.inf)])
        return np.where(np.isnan(values), 0, 1 + edges.searchsorted(values, "right")), len(
            edges
        ) + 2
    counts = sample.alias("level").value_counts().sort("count", "level", descending=True)
    levels = {level: at for at, level in enumerate(counts["level"][:MOST_LEVELS], 2)}
    bins = column.replace_strict(levels, default=1, return_dtype=pl.Int64) * column.is_not_null()
    return bins.to_numpy(), len(levels) + 2


def _g_test(before: np.ndarray, since: np.ndarray) -> np.ndarray:
    """Compare histograms by the likelihood ratio, and give the deviate of the same probability."""
    both = before + since
    shares = both / both.sum(1, keepdims=True)
    each = (xlogy(n, n / (shares * n.sum(1, keepdims=True))) for n in (before, since))
    g, freedom = 2 * np.nansum(sum(each), 1), (both > 0).sum(1) - 1
    ninth = 2 / (9 * freedom)  # Wilson and Hilferty's cube root makes a chi-square normal
    return (np.cbrt(g / freedom) - 1 + ninth) / np.sqrt(ninth)


def _in_words(before: pl.Series, since: pl.Series) -> str:
    """Say how an input changed, with no count and no patient's value."""
    old, new = before.drop_nulls(), since.drop_nulls()
    blanker = len(old) / len(before) - len(new) / len(since)
    if abs(blanker) >= 0.1 or not (len(old) and len(new)):
        return f"It is blank {'more' if blanker > 0 else 'less'} often."
    if not before.dtype.is_numeric():
        return "Its categories have other shares."
    earlier, later = (values.cast(pl.Float64).to_numpy() for values in (old, new))
    if guess := likely_conversion(before.name, later, centre_and_spread(earlier)):
        return f"It looks like another unit: {guess.old} in place of {guess.new}."
    higher = scipy.stats.mannwhitneyu(later, earlier).statistic / (len(old) * len(new))
    if abs(higher - 0.5) < 0.03:
        return "Its distribution has another shape."
    return f"Its values are {'higher' if higher > 0.5 else 'lower'}."


def likely_variable(
    inputs: pl.DataFrame, labels: np.ndarray, risks: np.ndarray, weights: np.ndarray, onset: int
) -> str | None:
    """Return the input that most likely caused a change, unless none stands out beyond chance.

    The rows are those of a baseline, and from `onset` those after its change. An input stands out
    if its own distribution changed then, or if it tells whose odds changed. The test of that is of
    an interaction between the period and the input's bins, once each period has its own intercept.
    """
    since, logits, best = np.arange(len(labels)) >= onset, logit(clipped(risks)), {}
    for part in (~since, since):
        events = np.array([weights[part] @ labels[part]])
        logits[part] += _intercepts(logits[part], weights[None, part], events)
    p = expit(logits)
    for column in inputs:
        bins, count = _bins(column, column)
        sizes, residuals, information = (
            np.bincount(2 * bins + since, weights * x, 2 * count).reshape(-1, 2)
            for x in (1, labels - p, p * (1 - p))
        )
        with np.errstate(divide="ignore", invalid="ignore"):
            moved = np.nan_to_num(_g_test(*sizes.T[:, None]))[0]
        best[column.name] = scipy.special.ndtr(-moved)
        if (filled := information.min(1) >= 1).sum() > 1:
            gaps = np.diff(residuals[filled] / information[filled])[:, 0]
            precision = 1 / (1 / information[filled]).sum(1)
            square = precision @ (gaps - np.average(gaps, weights=precision)) ** 2
            by_chance = scipy.special.chdtrc(filled.sum() - 1, square)
            best[column.name] = min(best[column.name], by_chance)
    name = min(best, key=best.__getitem__, default=None)
    return name if name and best[name] * 2 * len(best) < BY_CHANCE else None
