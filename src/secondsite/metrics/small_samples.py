"""Intervals for samples with few events, where the bootstrap claims a certainty that is not there.

No resample of patients without an event has one, so their percentile interval would have no width.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from secondsite.metrics import special
from secondsite.metrics.bootstrap import FEWEST_RESAMPLES, LEVEL, Draws, Z
from secondsite.metrics.stays import ALARM_MEASURES, Unit, rows_by_band

FEWEST_EVENTS = 10  # patients with the event, and as many without it, for the bootstrap to hold

Limits = tuple[float, float]


def count_patients(patient: np.ndarray) -> int:
    """Count the different numbers in an array of patients."""
    return int(np.count_nonzero(np.bincount(patient)))


def rarer_count(labels: np.ndarray, patient: np.ndarray) -> int:
    """Count the patients with the event or those with a row without it, whichever are fewer."""
    return min(count_patients(patient[labels == label]) for label in (0, 1))


def with_small_sample_intervals(
    draws: Mapping[str, Draws],
    labels: np.ndarray,
    risks: np.ndarray,
    patient: np.ndarray,
    alarms: np.ndarray | None,
    timing: tuple[np.ndarray, Unit] | None,
    threshold: float | None,
) -> dict[str, Draws]:
    """Mark the measures whose resamples are unreliable, and give some of them another interval.

    Those intervals count each patient once, however many rows the patient has.
    """
    limits: dict[str, Limits | None] = {}
    if rarer_count(labels, patient) < FEWEST_EVENTS:
        limits = dict.fromkeys(draws)
        if (ratio := draws.get("observed_expected")) and np.isfinite(ratio.values[0]):
            limits["observed_expected"] = _ratio_limits(labels, risks, patient)
    areas: dict[str, np.ndarray | slice] = {"auroc": slice(None)}
    if timing:
        areas |= {f"auroc_{timing[1]}_alone": slice(None), **rows_by_band(*timing)}
    for key, rows in areas.items():
        value, who = float(draws[key].values[0]), patient[rows]
        events, others = (count_patients(who[labels[rows] == label]) for label in (1, 0))
        if not math.isnan(value) and (min(events, others) < FEWEST_EVENTS or value in (0, 1)):
            limits[key] = newcombe_interval(value, events, others)
    if alarms is not None:
        if not alarms.any():
            limits |= dict.fromkeys(draws.keys() & {"net_benefit", *ALARM_MEASURES})
            if threshold is not None and threshold < 1 and len(labels):
                most = wilson_interval(0, count_patients(patient))[1]  # that might have an alarm
                limits["net_benefit"] = -most * threshold / (1 - threshold), most
        limits |= _proportion_limits(draws, labels == 1, alarms, patient)
    wanted = len(draws["auroc"].values) > FEWEST_RESAMPLES
    return dict(draws) | {
        key: replace(draws[key], unreliable=True, limits=ends if wanted else None)
        for key, ends in limits.items()
    }


def _ratio_limits(labels: np.ndarray, risks: np.ndarray, patient: np.ndarray) -> Limits | None:
    """Return the exact Poisson interval of observed/expected, from the count of the rarer outcome.

    A patient's rows are no independent counts, so there is none if any patient has several.
    """
    rows, events = len(labels), int(labels.sum())
    if count_patients(patient) < rows or not risks.any():
        return None
    low, high = np.minimum(poisson_interval(min(events, rows - events)), rows).tolist()
    low, high = (low, high) if 2 * events <= rows else (rows - high, rows - low)
    return low / float(risks.sum()), high / float(risks.sum())


def _proportion_limits(
    draws: Mapping[str, Draws], event: np.ndarray, alarms: np.ndarray, patient: np.ndarray
) -> dict[str, Limits | None]:
    """Return Wilson's interval for each proportion that has few patients on either side."""
    true, false, missed, quiet = event & alarms, ~event & alarms, event & ~alarms, ~event & ~alarms
    sides = {
        "sensitivity": (true, missed),
        "specificity": (quiet, false),
        "ppv": (true, false),
        "npv": (quiet, missed),
    }
    if "caught" in draws:
        sides["caught"] = true, event & ~np.isin(patient, patient[true])
    few = rarer_count(event, patient) < FEWEST_EVENTS
    limits: dict[str, Limits | None] = {}
    for key, (right, wrong) in sides.items():
        fewest = min(count_patients(patient[right]), count_patients(patient[wrong]))
        if np.isfinite(value := float(draws[key].values[0])) and (few or fewest < FEWEST_EVENTS):
            limits[key] = wilson_interval(value, count_patients(patient[right | wrong]))
    if "caught" in draws and count_patients(patient[true]) < FEWEST_EVENTS:
        limits["lead_hours"] = None
    return limits


def poisson_interval(count: int) -> Limits:
    """Return Garwood's exact interval for the mean of a Poisson count."""
    lower = special.gammaincinv(count, (1 - LEVEL) / 2) if count else 0.0
    return float(lower), float(special.gammaincinv(count + 1, (1 + LEVEL) / 2))


def wilson_interval(share: float, size: int) -> Limits:
    """Return Wilson's score interval for a proportion."""
    centre, shrink = share + Z**2 / (2 * size), 1 + Z**2 / size
    half = Z * math.sqrt(share * (1 - share) / size + Z**2 / (4 * size**2))
    lower, upper = (centre - half) / shrink, (centre + half) / shrink
    return min(max(lower, 0.0), share), max(min(upper, 1.0), share)


def auroc_variance(auroc: float, events: float, others: float) -> float:
    """Return Newcombe's form of Hanley and McNeil's variance (Stat Med 2006;25:559)."""
    shape = (1 - auroc) / (2 - auroc) + auroc / (1 + auroc)
    return auroc * (1 - auroc) * (1 + ((events + others) / 2 - 1) * shape) / (events * others)


def newcombe_interval(auroc: float, events: int, others: int) -> Limits:
    """Return the score interval of an AUROC: the true values from which it is at most Z SDs."""

    def limit(inside: float, outside: float) -> float:
        for _ in range(30):
            middle = (inside + outside) / 2
            near = (middle - auroc) ** 2 <= Z**2 * auroc_variance(middle, events, others)
            inside, outside = (middle, outside) if near else (inside, middle)
        return inside

    return limit(auroc, 0.0), limit(auroc, 1.0)
