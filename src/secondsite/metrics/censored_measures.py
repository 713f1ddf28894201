"""The measures of one outcome at a horizon, where some rows were lost to follow-up before it.

Most are the usual statistics, on the rows whose outcome is known. Each resample's counts of the
patients are first turned into those rows' weights.
"""

from dataclasses import replace

import numpy as np

from secondsite.metrics.bootstrap import Draws, Statistic, resample, weighted_sums
from secondsite.metrics.calibration import ECE_BINS, clipped
from secondsite.metrics.censored_calibration import Fit, intercept_fit, slope_fit
from secondsite.metrics.censoring import (
    CENSORED,
    EVENT,
    FEW_REMAIN,
    NO_WEIGHTS,
    FollowUp,
    redistribute,
)
from secondsite.metrics.concordance import CONCORDANCES, NO_PAIR, concordances
from secondsite.metrics.decisions import (
    ADVANTAGE,
    CURVE,
    THRESHOLDS,
    alarm_statistic,
    decision_statistic,
)
from secondsite.metrics.discrimination import discrimination_statistic
from secondsite.metrics.estimate import Undefined, why_not_both
from secondsite.metrics.sample import Sample
from secondsite.metrics.small_samples import with_small_sample_intervals
from secondsite.metrics.stays import time_statistics


def censored_draws(sample: Sample, resamples: int, *, full: bool, curves: bool) -> dict[str, Draws]:
    """Return the measures of a sample with follow-up, all of whose rows can be scored."""
    follow_up, risks = sample.followed(), sample.risks[:, 0]
    order = follow_up.order
    known = order[follow_up.status[order] != CENSORED]
    y, p, each = (follow_up.status[known] == EVENT) * 1.0, risks[known], np.arange(len(known))
    alarms = None if sample.alarms is None else sample.alarms[known, 0]
    weighted = [discrimination_statistic(y, p, each), alarm_statistic(y, alarms, each, None)]
    if not sample.is_score:
        weighted += [_errors(y, p), *([decision_statistic(y, p, each)] if curves else [])]
    if timing := sample.timing(known) if full else None:
        weighted += time_statistics(y, p, each, *timing)
    statistics = [_reweighted(sample, follow_up, weighted), _linearised(sample, follow_up, y)]
    if sample.alarms is not None and not sample.is_score and sample.threshold not in (None, 1):
        statistics.append(_net_benefit(sample, follow_up))
    draws = resample(statistics, sample.patient_count, resamples, sample.seed)
    if not follow_up.reaches_horizon:
        for key in draws.keys() - {"harrell_c"}:
            draws[key] = Draws(np.full_like(draws[key].values, np.nan), FEW_REMAIN)
    elif CURVE in draws and len(risks):
        draws |= _decision_curve(draws, follow_up, risks)

    # The exact interval of observed/expected needs the events that were expected while followed.
    expected = risks @ np.where(follow_up.status == CENSORED, follow_up.time / follow_up.horizon, 1)
    if (ratio := draws["observed_expected"].values[0]) > 0:
        expected = y.sum() / ratio
    p = np.full(len(y), expected / max(len(y), 1))
    threshold = None if sample.is_score else sample.threshold
    return with_small_sample_intervals(
        draws, y, p, sample.patient[known], alarms, timing, threshold
    )


def _errors(labels: np.ndarray, risks: np.ndarray) -> Statistic:
    """Return the statistic for `brier`, `log_loss` and `ece`, with a weight for each row."""
    each, p = np.arange(len(labels)), clipped(risks)
    losses = -np.log(np.where(labels == 1, p, 1 - p))
    columns = [np.ones(len(labels)), (risks - labels) ** 2, losses, labels - risks]
    bins = np.digitize(risks, np.arange(1, ECE_BINS) / ECE_BINS)
    totals = weighted_sums(each, columns, bins, ECE_BINS)

    def compute(weights: np.ndarray) -> dict[str, np.ndarray]:
        sums = totals(weights)
        rows, squares, loss = sums[:3].sum(1)
        return {
            "brier": squares / rows,
            "log_loss": loss / rows,
            "ece": np.abs(sums[3]).sum(0) / rows,
        }

    return Statistic(compute, dict.fromkeys(("brier", "log_loss", "ece"), why_not_both(labels)))


def _reweighted(sample: Sample, follow_up: FollowUp, weighted: list[Statistic]) -> Statistic:
    """Return the statistic for the observed risk, and for the `weighted` ones of the known rows."""
    status = follow_up.status[follow_up.order]
    patient, known = sample.patient[follow_up.order].astype(np.uint32), (status != CENSORED).sum()
    expected = weighted_sums(sample.patient, [sample.risks[:, 0]])

    def compute(counts: np.ndarray) -> dict[str, np.ndarray]:
        weights = np.empty((known, counts.shape[1]), np.float32)
        events, rows, stranded = redistribute(patient, status, counts, weights)
        found = {key: own for one in weighted for key, own in one.compute(weights).items()}
        found["observed_risk"] = events / rows
        found["observed_expected"] = events / expected(counts)[0, 0]
        return {key: np.where(stranded, np.nan, own) for key, own in found.items()}

    reasons = {key: why for one in weighted for key, why in one.reasons.items()}
    reasons |= {"observed_risk": None, "observed_expected": "every risk is 0"}
    return Statistic(compute, reasons)


def _linearised(sample: Sample, follow_up: FollowUp, labels: np.ndarray) -> Statistic:
    """Return the statistic for the intercept, the slope and both C. In a resample, each is its
    value on the data plus the influence of the rows that were drawn."""
    risks = sample.risks[:, 0]
    fits: dict[str, Fit] = concordances(follow_up, risks)
    reasons = dict.fromkeys(CONCORDANCES, why_not_both(labels) or NO_PAIR)
    for key, fit in () if sample.is_score else (("intercept", intercept_fit), ("slope", slope_fit)):
        try:
            if why := why_not_both(labels):
                raise Undefined(why)
            fits[key] = fit(follow_up, risks)
        except Undefined as reason:
            fits[key], reasons[key] = (np.nan, np.zeros(len(risks))), str(reason)
    totals = weighted_sums(
        sample.patient, [own - own.sum() / max(len(own), 1) for _, own in fits.values()]
    )

    def compute(counts: np.ndarray) -> dict[str, np.ndarray]:
        moves = zip(fits.items(), totals(counts)[:, 0], strict=True)
        found = {key: value + move for (key, (value, _)), move in moves}
        return found | {key: found[key].clip(0, 1) for key in CONCORDANCES}

    return Statistic(compute, reasons)


def _net_benefit(sample: Sample, follow_up: FollowUp) -> Statistic:
    """Net benefit takes the observed risk among the rows with an alarm, as Vickers et al. do (BMC
    Med Inform Decis Mak 2008;8:53). It replaces the weighted one, which has no threshold."""
    assert sample.alarms is not None
    assert sample.threshold is not None
    alarmed = follow_up.order[sample.alarms[follow_up.order, 0]]
    patient, status = sample.patient[alarmed].astype(np.uint32), follow_up.status[alarmed]
    odds = sample.threshold / (1 - sample.threshold)
    rows = weighted_sums(sample.patient, [np.ones(len(sample.patient))])

    def compute(counts: np.ndarray) -> dict[str, np.ndarray]:
        events, alarms, _ = redistribute(patient, status, counts, NO_WEIGHTS)
        return {"net_benefit": (events - (alarms - events) * odds) / rows(counts)[0, 0]}

    return Statistic(compute)


def _decision_curve(
    draws: dict[str, Draws], follow_up: FollowUp, risks: np.ndarray
) -> dict[str, Draws]:
    """Move the weighted decision curve, with its resamples, onto that of `_net_benefit`."""
    exact = np.empty(len(THRESHOLDS))
    for at, threshold in enumerate(THRESHOLDS):
        observed = follow_up.observed_in(alarmed := risks >= threshold)
        exact[at] = alarmed.mean() * (observed - (1 - observed) * threshold / (1 - threshold))
    shift = (exact - draws[CURVE].values[:, 0])[:, None]
    return {
        key: replace(draws[key], values=draws[key].values + shift) for key in (CURVE, ADVANTAGE)
    }
