"""Compute every measure of a sample, on the data and in each resample. Add new measures here."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import inf
from typing import NamedTuple

import numpy as np

from secondsite.metrics.bootstrap import (
    FEWEST_RESAMPLES,
    Draws,
    Statistic,
    StatisticOf,
    resample,
    seed_after,
    weighted_sums,
)
from secondsite.metrics.calibration import calibration_statistic, clipped, error_statistic
from secondsite.metrics.censored_measures import censored_draws
from secondsite.metrics.decisions import alarm_statistic, decision_statistic
from secondsite.metrics.discrimination import discrimination_statistic
from secondsite.metrics.meta_analysis import AS_IT_IS, SCALES
from secondsite.metrics.rubin import pooled_draws
from secondsite.metrics.sample import Sample
from secondsite.metrics.small_samples import with_small_sample_intervals
from secondsite.metrics.stays import time_statistics, warning_statistic


class Measure(NamedTuple):
    """How a measure is named and shown."""

    name: str
    decimals: int
    main: bool = False  # shown in the report's main table, in comparisons and in studies
    averaged: bool = False  # over several outcomes, unless opposite errors would cancel
    range: tuple[float, float] = (0.0, 1.0)  # which no interval may leave


# Each function computes one or more measures from one outcome's labels, risks and patients. With
# follow-up, the counts that its statistic gets are weights, which are not whole numbers.
STATISTICS: tuple[StatisticOf, ...] = (discrimination_statistic, error_statistic)
MEASURES = {
    "auroc": Measure("AUROC", 3, main=True, averaged=True),
    "auprc": Measure("AUPRC", 3, main=True, averaged=True),
    "harrell_c": Measure("Harrell's C", 3, main=True),
    "uno_c": Measure("Uno's C", 3, main=True),
    "observed_risk": Measure("Observed risk", 3),
    "accuracy": Measure("Accuracy", 3, main=True),
    "brier": Measure("Brier score", 4, main=True, averaged=True),
    "log_loss": Measure("Log loss", 4, main=True, averaged=True, range=(0, inf)),
    "ece": Measure("ECE (interval biased upward)", 4, main=True, averaged=True),
    "observed_expected": Measure("Observed / expected", 2, main=True, range=(0, inf)),
    "intercept": Measure("Calibration intercept", 2, main=True, range=(-inf, inf)),
    "slope": Measure("Calibration slope", 2, main=True, range=(-inf, inf)),
    "sensitivity": Measure("Sensitivity", 3, averaged=True),
    "specificity": Measure("Specificity", 3, averaged=True),
    "ppv": Measure("PPV", 3),
    "npv": Measure("NPV", 3),
    "net_benefit": Measure("Net benefit", 4, range=(-inf, 1)),
    "utility": Measure("Utility", 3, range=(-inf, 1)),
    "alarms_per_100_days": Measure("Alarms per 100 patient-days", 1, range=(0, inf)),
    "alarm_hours_per_100_days": Measure("Hours in alarm per 100 patient-days", 0, range=(0, 2400)),
    "caught": Measure("Proportion of events detected", 3),
    "lead_hours": Measure("Median lead time, hours", 1, range=(-inf, inf)),
    "auroc_hour_alone": Measure("AUROC of the hour alone", 3),
    "auroc_year_alone": Measure("AUROC of the years since the first visit alone", 3),
}
MAIN = tuple(key for key, one in MEASURES.items() if one.main)
NOT_A_RISK = "a score is not a risk"
_OF_RISKS = ("brier", "log_loss", "ece", "observed_expected", "intercept", "slope", "net_benefit")


def outcome_draws(
    sample: Sample, resamples: int, *, full: bool, curves: bool = False
) -> Iterator[dict[str, Draws]]:
    """Yield the measures of each outcome against the rest.

    `full` adds the measures that follow stays over time, and `curves` the decision curve.
    """
    if copies := sample.copies():
        yield from _imputed_draws(copies, resamples, full=full, curves=curves)
        return
    usual = [*STATISTICS, decision_statistic] if curves else [*STATISTICS]
    if sample.is_score:
        usual = [discrimination_statistic]
    for k in range(len(sample.outcome.names)):
        if sample.follow_up is None:
            draws = _binary_draws(sample, k, usual, resamples, full=full)
        else:
            draws = censored_draws(sample, usual, resamples, full=full)
        if sample.is_score:
            draws |= dict.fromkeys(_OF_RISKS, Draws(np.full(resamples + 1, np.nan), NOT_A_RISK))
        yield draws


def _imputed_draws(
    copies: Sequence[Sample], resamples: int, *, full: bool, curves: bool
) -> Iterator[dict[str, Draws]]:
    """Yield each outcome's measures, pooled over the imputations, which share out the resamples."""
    starts = np.arange(len(copies) + 1) * resamples // len(copies)
    shares, fewest = np.diff(starts).tolist(), min(resamples, FEWEST_RESAMPLES)
    moved = (
        replace(copy, seed=seed_after(copy.seed, start))
        for copy, start in zip(copies, starts.tolist(), strict=False)
    )
    found = (outcome_draws(c, max(*shares, fewest), full=full, curves=curves) for c in moved)
    for each in zip(*found, strict=True):
        yield {
            key: pooled_draws(
                [draws[key] for draws in each],
                shares,
                SCALES.get(key, AS_IT_IS),
                MEASURES[key].range if key in MEASURES else (-inf, inf),
            )
            for key in each[0]
        }


def _binary_draws(
    sample: Sample, k: int, usual: Sequence[StatisticOf], resamples: int, *, full: bool
) -> dict[str, Draws]:
    rows = sample.usable[:, k]
    y, p = sample.labels[rows, k].astype(np.float64), sample.risks[rows, k]
    patient, alarms = (
        sample.patient[rows],
        None if sample.alarms is None else sample.alarms[rows, k],
    )
    statistics = [statistic(y, p, patient) for statistic in usual]
    if not sample.is_score:
        statistics.append(calibration_statistic(y, p, patient))
    statistics.append(alarm_statistic(y, alarms, patient, sample.threshold))
    if full and sample.stay is not None and sample.hour is not None:
        statistics.append(
            warning_statistic(y, alarms, patient, sample.stay[rows], sample.hour[rows])
        )
    if timing := sample.timing(rows) if full else None:
        statistics += time_statistics(y, p, patient, *timing)
    draws = resample(statistics, sample.patient_count, resamples, sample.seed)
    threshold = None if sample.is_score else sample.threshold
    return with_small_sample_intervals(draws, y, p, patient, alarms, timing, threshold)


def overall_draws(sample: Sample, each: list[dict[str, Draws]], resamples: int) -> dict[str, Draws]:
    """Combine the measures of each outcome into those of the sample, leaving out curves.

    With several outcomes, the result has their means and each one's own as `MEASURE_OUTCOME`.
    """
    each = [{key: d for key, d in draws.items() if d.values.ndim == 1} for draws in each]
    if sample.outcome.task == "binary":
        return each[0]
    averaged = (key for key, one in MEASURES.items() if one.averaged)
    overall = {key: mean_where_defined([draws[key] for draws in each]) for key in averaged}
    if sample.outcome.task == "classes":
        joint = resample([_class_statistic(sample)], sample.patient_count, resamples, sample.seed)
        few = all(draws["brier"].unreliable for draws in each)
        overall |= {key: replace(draws, unreliable=few) for key, draws in joint.items()}
    for name, draws in zip(sample.outcome.names, each, strict=True):
        overall |= {f"{key}_{name}": value for key, value in draws.items()}
    return overall


def measure(sample: Sample, resamples: int, *, full: bool = False) -> dict[str, Draws]:
    """Return the measures of a sample, on the data and in each resample."""
    return overall_draws(sample, list(outcome_draws(sample, resamples, full=full)), resamples)


def mean_where_defined(each: Sequence[Draws]) -> Draws:
    """Average a measure over the outcomes, or the sites, for which the data define it.

    The mean is undefined in a resample that lacks one of them.
    """
    defined = [draws for draws in each if np.isfinite(draws.values[0])]
    if len(defined) < 2:
        return (defined or each)[0]
    values = np.mean([draws.values for draws in defined], axis=0)
    return Draws(values, unreliable=all(draws.unreliable for draws in defined))


def _class_statistic(sample: Sample) -> Statistic:
    """Return the statistic for the log loss and accuracy over all classes together."""
    rows = sample.usable.all(1)
    truth, risks = sample.labels[rows].argmax(1), sample.risks[rows]
    losses = -np.log(clipped(risks[np.arange(len(truth)), truth]))
    totals = weighted_sums(
        sample.patient[rows], [np.ones(len(truth)), losses, risks.argmax(1) == truth]
    )

    def compute(counts: np.ndarray) -> dict[str, np.ndarray]:
        size, loss, right = totals(counts)[:, 0]
        return {"log_loss": loss / size, "accuracy": right / size}

    return Statistic(compute)
