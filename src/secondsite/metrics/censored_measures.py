"""The measures of one outcome at a horizon, where some rows were lost to follow-up before it.

Most are the usual statistics, on the rows whose outcome is known. Each resample's counts of the
patients are first turned into those rows' weights. Harrell's and Uno's C have estimators for
censored data, and so do the calibration intercept and slope, on the complementary log-log scale.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from secondsite.disclosure import Count, shown
from secondsite.metrics.bootstrap import Draws, Statistic, StatisticOf, resample, weighted_sums
from secondsite.metrics.calibration import (
    GROUPS,
    CalibrationPlot,
    calibration_plot,
    clipped,
)
from secondsite.metrics.censoring import (
    CENSORED,
    COMPETING,
    EVENT,
    NO_WEIGHT,
    NO_WEIGHTS,
    OUTLASTED,
    FollowUp,
    redistribute,
)
from secondsite.metrics.decisions import (
    ADVANTAGE,
    CURVE,
    THRESHOLDS,
    alarm_statistic,
)
from secondsite.metrics.estimate import Undefined, why_not_both
from secondsite.metrics.newton import newton
from secondsite.metrics.sample import Sample
from secondsite.metrics.small_samples import with_small_sample_intervals
from secondsite.metrics.stays import time_statistics
from secondsite.parallel import kernel

Fit = tuple[float, np.ndarray]  # a value, and how far one more unit of weight on each row moves it
STEEPEST = 30.0  # a coefficient beyond this is on its way to infinity
FLAT = 1e-14
STALLED = 1e-5  # a fit that ends with a longer step still to take has not found a minimum
_NO_FIT = "the fit on the complementary log-log scale does not converge"
CONCORDANCES = ("harrell_c", "uno_c")
NO_PAIR = "no row outlasts one with the event"
RISK_GROUPS, FEWEST_IN_GROUP = 4, 25
DRAWN_TIMES, COUNTED_TIMES = 61, 5  # evenly spaced from 0 to the horizon


def censored_draws(
    sample: Sample, usual: Sequence[StatisticOf], resamples: int, *, full: bool
) -> dict[str, Draws]:
    """Return the measures of a sample with follow-up, all of whose rows can be scored.

    The `usual` statistics take each known row as a patient, and its weight as that patient's count.
    """
    follow_up, risks = sample.followed(), sample.risks[:, 0]
    order = follow_up.order
    known = order[follow_up.status[order] != CENSORED]
    y, p, each = (follow_up.status[known] == EVENT) * 1.0, risks[known], np.arange(len(known))
    alarms = None if sample.alarms is None else sample.alarms[known, 0]
    weighted = [statistic(y, p, each) for statistic in usual]
    threshold = None if sample.is_score else sample.threshold
    # With delayed entry, even the share of the rows that have an alarm needs the weights.
    delayed = follow_up.is_delayed
    weighted.append(alarm_statistic(y, alarms, each, threshold if delayed else None))
    if timing := sample.timing(known) if full else None:
        weighted += time_statistics(y, p, each, *timing)
    statistics = [_reweighted(sample, follow_up, weighted), _linearised(sample, follow_up, y)]
    if sample.alarms is not None and threshold not in (None, 1) and not delayed:
        statistics.append(_net_benefit(sample, follow_up))
    draws = resample(statistics, sample.patient_count, resamples, sample.seed)
    if why := follow_up.why_unobserved:
        for key in draws.keys() - {"harrell_c"}:
            draws[key] = Draws(np.full_like(draws[key].values, np.nan), why)
    elif CURVE in draws and len(risks) and not delayed:
        draws |= _decision_curve(draws, follow_up, risks)

    # The exact interval of observed/expected needs the events that were expected while followed.
    until = np.where(follow_up.status == CENSORED, follow_up.time, follow_up.horizon)
    expected = risks @ (until - follow_up.entry) / follow_up.horizon
    if (ratio := draws["observed_expected"].values[0]) > 0:
        expected = y.sum() / ratio
    p = np.full(len(y), expected / max(len(y), 1))
    return with_small_sample_intervals(
        draws, y, p, sample.patient[known], alarms, timing, threshold
    )


def _reweighted(sample: Sample, follow_up: FollowUp, weighted: list[Statistic]) -> Statistic:
    """Return the statistic for the observed risk, and for the `weighted` ones of the known rows."""
    (rows, status), order, risks = follow_up.history, follow_up.order, sample.risks[:, 0]
    patient, known = (
        sample.patient[rows].astype(np.uint32),
        order[follow_up.status[order] != CENSORED],
    )
    delayed = follow_up.is_delayed  # the mean risk is then weighted, as in `FollowUp.mean`
    who, theirs = (np.arange(len(known)), risks[known]) if delayed else (sample.patient, risks)
    expected = weighted_sums(who, [theirs])

    def compute(counts: np.ndarray) -> dict[str, np.ndarray]:
        weights = np.empty((len(known), counts.shape[1]), np.float32)
        events, total, stranded = redistribute(patient, status, counts, weights)
        found = {key: values for one in weighted for key, values in one.compute(weights).items()}
        found["observed_risk"] = events / total
        found["observed_expected"] = events / expected(weights if delayed else counts)[0, 0]
        return {key: np.where(stranded, np.nan, values) for key, values in found.items()}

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
        sample.patient, [moves - moves.sum() / max(len(moves), 1) for _, moves in fits.values()]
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


def cloglog(risks: np.ndarray) -> np.ndarray:
    return np.log(-np.log1p(-clipped(risks)))


def intercept_fit(follow_up: FollowUp, risks: np.ndarray) -> Fit:
    """Return the shift in the risks' complementary log-log that fits best, with a slope of 1."""
    return _least_squares(follow_up, np.ones((1, len(risks))), cloglog(risks))


def slope_fit(follow_up: FollowUp, risks: np.ndarray) -> Fit:
    """Return the slope of a Cox model of follow-up up to the horizon (McLernon et al., Ann Intern
    Med 2023;176:105). With a competing event it comes from a regression on pseudo-observations (van
    Geloven et al., BMJ 2022;377:e069249), as the intercept always does."""
    x = cloglog(risks)
    if np.ptp(x) < 1e-9:
        raise Undefined("all risks are equal")
    if not (follow_up.status == COMPETING).any():
        return _cox(follow_up, x - x.mean())
    design = np.stack([np.ones(len(x)), x - x.mean()])
    more, influence = _least_squares(follow_up, design, x)
    return 1 + more, influence


def pseudo_observations(follow_up: FollowUp) -> np.ndarray:
    """Return each row's share in the observed risk, by the infinitesimal jackknife.

    Their mean is that risk, and with no censoring they are the labels.
    """
    level, status = follow_up.level, follow_up.status
    events, (lost, exposed) = follow_up.weights * (status == EVENT), follow_up.losses()
    later = follow_up.from_level(events) - follow_up.by_level(events)
    if_lost = later / exposed.clip(min=1)
    if_kept = if_lost - later / (exposed - lost).clip(min=1)
    here = (status == CENSORED) * if_lost[level] + (status == OUTLASTED) * if_kept[level]
    return events + np.r_[0.0, if_kept.cumsum()][level] + here


def _least_squares(follow_up: FollowUp, design: np.ndarray, offset: np.ndarray) -> Fit:
    """Fit risks with a complementary log-log link by Gauss and Newton's method, and return the
    last coefficient of the (K, N) design.

    Delayed entry would bias a fit to pseudo-observations, so that one is to the weighted labels.
    """
    if follow_up.is_delayed:
        observed, root = (follow_up.status == EVENT) * 1.0, np.sqrt(follow_up.weights)
    else:
        observed, root = pseudo_observations(follow_up), np.ones(1)
    errors, slopes = observed, design  # at the latest point

    def derivatives(beta: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal errors, slopes
        hazard = np.exp(np.minimum(offset + beta @ design, STEEPEST))
        errors = root * (observed + np.expm1(-hazard))
        slopes = design * (root * hazard * np.exp(-hazard))
        least, most = np.linalg.eigvalsh(information := slopes @ slopes.T)[[0, -1]]
        if least <= max(most * FLAT, FLAT**2):  # the fitted risks have run off to 0 or 1
            return errors @ errors, beta * np.nan
        return errors @ errors, np.linalg.solve(information, slopes @ errors).clip(-2, 2)

    beta, converged = newton(derivatives, np.zeros(len(design)), most_passes=400)
    if not converged or np.abs(beta).max() >= STEEPEST:
        raise Undefined(_NO_FIT)
    moves = np.linalg.inv(slopes @ slopes.T) @ slopes * errors
    if np.abs(moves.sum(1)).max() > STALLED:
        raise Undefined(_NO_FIT)
    return float(beta[-1]), moves[-1]


def _cox(follow_up: FollowUp, x: np.ndarray) -> Fit:
    """Fit a Cox model with one predictor, and with Efron's correction for tied events."""
    event = follow_up.status == EVENT
    level, tied = np.sort(follow_up.level[event]), follow_up.by_level(event)
    gone = (np.arange(len(level)) - np.searchsorted(level, level)) / tied[level]
    at_events, rate, total, mean, information = x[event].sum(), x, x, x, 0.0  # at the latest point

    def derivatives(beta: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal rate, total, mean, information
        rate = np.exp(beta * x - (top := (beta * x).max()))
        total, first, second = (
            follow_up.at_risk(terms)[level] - gone * follow_up.by_level(terms * event)[level]
            for terms in (rate, rate * x, rate * x * x)
        )
        with np.errstate(divide="ignore", invalid="ignore"):
            mean, loss = first / total, (np.log(total) + top).sum() - beta[0] * at_events
            information = (second / total - mean**2).sum()
        if not information > 1e-9 or abs(beta[0]) > STEEPEST:
            return loss, beta * np.nan
        return loss, np.clip([(at_events - mean.sum()) / information], -1, 1)

    (slope,), converged = newton(derivatives, np.zeros(1))
    if not converged:
        raise Undefined(_NO_FIT)
    hazard, centred = (
        follow_up.while_at_risk(np.bincount(level, terms / total, len(tied)))
        for terms in (np.ones(len(level)), mean)
    )
    expected = (np.bincount(level, mean, len(tied)) / tied.clip(min=1))[follow_up.level]
    scores = event * (x - expected) - rate * (x * hazard - centred)
    return float(slope), (scores - scores.mean()) / information


def concordances(follow_up: FollowUp, risks: np.ndarray) -> dict[str, tuple[float, np.ndarray]]:
    """Return each C with the (N,) change in it that one more unit of weight on each row makes.

    C is how often the row with the earlier event has the higher risk of a pair. A row with a
    competing event never has the event, so it is compared with later events too (Wolbers et al.,
    Biostatistics 2014;15:526).
    """
    rank, status = np.unique(risks, return_inverse=True)[1], follow_up.status
    event, competing = status == EVENT, status == COMPETING
    place, inverse = 2 * follow_up.level + ~event, 1 / follow_up.still_followed
    everyone, forever = np.ones(len(rank)), np.where(competing, place.max(initial=0) + 1, place)
    harrell = _pairs(forever, rank, event * 1.0, everyone)
    uno = _pairs(place, rank, event * inverse**2, everyone)
    if competing.any():
        uno += _pairs(-place, rank, event * inverse, competing * inverse)
    if follow_up.is_delayed:  # take away the pairs whose second row had not entered yet
        places, nobody = np.r_[place, 2 * follow_up.entry_level - 1], np.zeros(len(rank))
        for sums, first in ((harrell, event * 1.0), (uno, event * inverse**2)):
            early = _pairs(places, np.r_[rank, rank], np.r_[first, nobody], np.r_[nobody, everyone])
            sums -= early.reshape(2, 2, -1).sum(1)
    found = {}
    for key, (agreeing, compared) in zip(CONCORDANCES, (harrell, uno), strict=True):
        if (total := compared.sum() / 2) > NO_WEIGHT:  # each pair is counted at both its rows
            value = agreeing.sum() / 2 / total
            found[key] = float(value), (agreeing - value * compared) / total
        else:
            found[key] = np.nan, np.zeros(len(rank))
    return found


def _pairs(
    place: np.ndarray, rank: np.ndarray, first: np.ndarray, second: np.ndarray
) -> np.ndarray:
    """Return (2, N): the weight of each row's concordant pairs, and that of all its pairs.

    A pair is a row i and a row j at a later place. It weighs first[i] · second[j], and is
    concordant if i has the higher rank. Equal ranks count as one half.
    """
    order = np.argsort(place, kind="stable")
    as_first = _passed(order[::-1].copy(), place, rank, second)
    as_second = _passed(order, place, rank.max(initial=0) - rank, first)
    return as_first * first + as_second * second


@kernel
def _passed(
    order: np.ndarray, place: np.ndarray, rank: np.ndarray, weight: np.ndarray
) -> np.ndarray:
    """Go through the rows in `order`. Return (2, N): the weight of the rows at the places before
    each row's own that have a lower rank, and that of all those rows. It uses a Fenwick tree."""
    size = len(order)
    tree, at_rank, found = np.zeros(size + 1), np.zeros(size), np.zeros((2, size))
    total, added = 0.0, 0
    for row in order:
        while place[order[added]] != place[row]:
            other = order[added]
            added += 1
            if weight[other]:
                total += weight[other]
                at_rank[rank[other]] += weight[other]
                node = rank[other] + 1
                while node <= size:
                    tree[node] += weight[other]
                    node += node & -node
        node, lower = rank[row], at_rank[rank[row]] / 2
        while node > 0:
            lower += tree[node]
            node -= node & -node
        found[0, row], found[1, row] = lower, total
    return found


@dataclass(frozen=True)
class RiskGroup:
    """The rows whose predicted risks lie between two quantiles."""

    mean_risk: float
    observed: np.ndarray  # (DRAWN_TIMES,) the observed risk by each time
    at_risk: list[Count]  # (COUNTED_TIMES,) the rows still followed then, as they may be published


def _quantile_groups(risks: np.ndarray, count: int) -> list[np.ndarray]:
    """Return the masks of up to `count` groups of rising risk. Equal risks stay together."""
    group = np.searchsorted(np.quantile(risks, np.arange(1, count) / count), risks)
    return [group == at for at in np.unique(group)]


def risk_groups(follow_up: FollowUp, risks: np.ndarray, limit: int) -> list[RiskGroup]:
    """Return the quarters of the rows by their risk, or fewer groups if there are few rows."""
    found, count = [], int(np.clip(len(risks) // max(FEWEST_IN_GROUP, limit), 1, RISK_GROUPS))
    drawn, counted = (np.linspace(0, follow_up.horizon, n) for n in (DRAWN_TIMES, COUNTED_TIMES))
    for rows in _quantile_groups(risks, count):
        group = follow_up.select(rows)
        followed = ((group.entry <= time) & (group.time >= time) for time in counted)
        at_risk = [shown(int(still.sum()), limit) for still in followed]
        found.append(RiskGroup(group.mean(risks[rows]), group.observed_by(drawn), at_risk))
    return found


def calibration_at_horizon(
    follow_up: FollowUp,
    risks: np.ndarray,
    patient: np.ndarray,
    labels: np.ndarray,
    rows: np.ndarray,
) -> CalibrationPlot:
    """The smooth curve is fitted to the known `rows`, which are repeated by their weights. Each
    tenth of the risks has its own estimate of the observed risk."""
    tenths = _quantile_groups(risks, GROUPS)
    each = [(follow_up.select(t).mean(risks[t]), follow_up.observed_in(t)) for t in tenths]
    predicted, observed = np.array(each).T
    plot = calibration_plot(labels[rows], risks[rows], patient[rows])
    return replace(plot, groups=(predicted, observed))
