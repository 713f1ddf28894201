"""Measures that follow a stay through time: the utility of the PhysioNet/CinC Challenge 2019, the
burden of alarms, and how early they come."""

import itertools
from typing import Literal

import numpy as np

from secondsite.metrics.bootstrap import Statistic, weighted_sums
from secondsite.metrics.decisions import NO_THRESHOLD
from secondsite.metrics.discrimination import discrimination_statistic

LABEL_LEAD = 6  # the label becomes 1 this many steps before onset
FALSE_ALARM = -0.05  # the utility of an alarm when no event is near
HOUR_BANDS = (0, 12, 24, 48, 96, np.inf)  # each band includes its end
YEAR_BANDS = (0, 1, 2, 4, 8, np.inf)  # since the first visit
LONGEST_LABEL = 13  # hourly rows: from six hours before onset to as many after it
NOT_LIKE_SEPSIS = "it is only for hourly labels that turn on a few hours before an onset"
NO_ROWS_IN_BAND = "no row falls in this period"
ALARM_MEASURES = (
    "utility",
    "alarm_hours_per_100_days",
    "alarms_per_100_days",
    "caught",
    "lead_hours",
)


Unit = Literal["hour", "year"]


def alarm_gains(labels: np.ndarray, stay: np.ndarray, time: np.ndarray) -> np.ndarray:
    """Return the (N,) utility of an alarm at each row, minus the utility of no alarm.

    The challenge's score, (U − U_never) / (U_best − U_never), is the sum of the gains of the rows
    with an alarm divided by the sum of all positive gains. `stay` numbers the stays from 0, and
    `time` counts hours.
    """
    first_positive = np.full(stay.max(initial=0) + 1, np.inf)
    np.minimum.at(first_positive, stay[labels == 1], time[labels == 1])
    delta = time - (first_positive[stay] + LABEL_LEAD)  # −∞ in a stay with no event
    early = np.maximum((delta + 12) / 6, FALSE_ALARM)
    late = np.clip(delta, -6, 3)
    return np.select([delta <= -6, delta <= 3], [early, (3 - late) / 9 + 2 * (late + 6) / 9], 0.0)


def suits_utility(labels: np.ndarray, stay: np.ndarray, hour: np.ndarray) -> bool:
    """Tell whether labels are like those of the challenge, for which its utility was made.

    They are hourly, and in most stays with the event they turn on after the first row, for a few
    hours. The rows must be in order of stay and time.
    """
    _, first, each = np.unique(stay, return_index=True, return_inverse=True)
    lengths = np.bincount(each, labels == 1)
    alike = (lengths <= LONGEST_LABEL) & (labels[first] != 1)
    return usual_step(stay, hour) == 1 and 2 * alike[lengths > 0].sum() >= (lengths > 0).sum()


def youden_gains(labels: np.ndarray) -> np.ndarray:
    """Return what an alarm at each row adds to sensitivity + specificity (Youden's index).

    These (N,) gains take the place of the utility for rows without times.
    """
    return np.where(labels == 1, 1 / max(labels.sum(), 1), -1 / max((1 - labels).sum(), 1))


def time_bands(unit: Unit) -> dict[str, tuple[float, float]]:
    """Return the bounds of each band of hours or of years, by the key of its measure."""
    pairs = itertools.pairwise(HOUR_BANDS if unit == "hour" else YEAR_BANDS)
    return {
        f"auroc_{unit}s_" + (f"{a}_{b}" if b < np.inf else f"over_{a}"): (a, b) for a, b in pairs
    }


def rows_by_band(time: np.ndarray, unit: Unit) -> dict[str, np.ndarray]:
    """Return the mask of the rows in each band of time, by the key of its measure."""
    bands = time_bands(unit)
    band = np.digitize(time, [start for start, _ in bands.values()][1:], right=True)
    return {name: band == index for index, name in enumerate(bands)}


def time_statistics(
    labels: np.ndarray, risks: np.ndarray, patient: np.ndarray, time: np.ndarray, unit: Unit
) -> list[Statistic]:
    """Return statistics for the AUROC within each band of time, and for that of the time alone."""

    def auroc(name: str, scores: np.ndarray, rows: np.ndarray | slice) -> Statistic:
        statistic = discrimination_statistic(labels[rows], scores[rows], patient[rows])
        return Statistic(
            lambda counts: {name: statistic.compute(counts)["auroc"]},
            {name: statistic.reasons["auroc"] if len(labels[rows]) else NO_ROWS_IN_BAND},
        )

    banded = [auroc(name, risks, rows) for name, rows in rows_by_band(time, unit).items()]
    return [auroc(f"auroc_{unit}_alone", time, slice(None)), *banded]


def usual_step(stay: np.ndarray, hour: np.ndarray) -> float:
    """Return the median hours between a stay's rows, which must be in order of stay and time."""
    steps = np.diff(hour)[np.diff(stay) == 0]
    return float(np.median(steps)) if len(steps) else 1.0


def warning_statistic(
    labels: np.ndarray,
    alarms: np.ndarray | None,
    patient: np.ndarray,
    stay: np.ndarray,
    hour: np.ndarray,
) -> Statistic:
    """Return the statistic for `ALARM_MEASURES`. The rows must be in order of stay and time.

    An alarm is an unbroken run of rows at or over the threshold. An event is detected (`caught`) if
    a row with a positive label has an alarm. Its lead time runs from the start of that alarm to the
    first positive label.
    """
    if alarms is None or not len(labels):
        return Statistic(
            lambda counts: {key: np.full(counts.shape[1], np.nan) for key in ALARM_MEASURES},
            dict.fromkeys(ALARM_MEASURES, NO_THRESHOLD if len(labels) else None),
        )
    starts = alarms & ~np.r_[False, alarms[:-1] & (np.diff(stay) == 0)]
    positive, hits = np.flatnonzero(labels == 1), np.flatnonzero(alarms & (labels == 1))
    event_stays, first = np.unique(stay[positive], return_index=True)
    caught_stays, first_hit = np.unique(stay[hits], return_index=True)
    onsets, hits = positive[first], hits[first_hit]
    start_rows = np.flatnonzero(starts)
    began = start_rows[np.searchsorted(start_rows, hits, "right") - 1]
    leads = hour[onsets[np.searchsorted(event_stays, caught_stays)]] - hour[began]
    order = np.argsort(leads)
    leads, warned = leads[order], patient[hits][order]

    gains, rows = alarm_gains(labels, stay, hour), np.arange(len(labels))
    columns = [gains * alarms, np.maximum(gains, 0), np.ones(len(rows)), alarms, starts]
    totals = weighted_sums(patient, [*columns, np.isin(rows, onsets), np.isin(rows, hits)])
    step, suited = usual_step(stay, hour), suits_utility(labels, stay, hour)

    def compute(counts: np.ndarray) -> dict[str, np.ndarray]:
        gained, best, steps, alarmed, started, events, caught = totals(counts)[:, 0]
        return {
            "utility": gained / best if suited else np.full(len(best), np.nan),
            "alarm_hours_per_100_days": 2400 * alarmed / steps,
            "alarms_per_100_days": 2400 * started / (steps * step),
            "caught": caught / events,
            "lead_hours": _medians(leads, counts[warned]),
        }

    no_event = "no stay has the event"
    reasons = {"utility": no_event if suited else NOT_LIKE_SEPSIS, "caught": no_event}
    return Statistic(compute, reasons | {"lead_hours": "no event was detected"})


def _medians(ascending: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the median in each resample, with each value repeated as often as its count."""
    if not len(ascending):
        return np.full(counts.shape[1], np.nan)
    twice = 2 * counts.cumsum(0, dtype=np.int32)
    total = twice[-1] // 2
    middle = ascending[(twice >= total).argmax(0)] + ascending[(twice > total).argmax(0)]
    return np.where(total > 0, middle / 2, np.nan)
