"""Evaluate one site's predictions: its counts, measures, curves and subgroups.

Several sites' results can be added up in part, for a consortium whose risks never come together.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from secondsite.disclosure import MIN_CELL_COUNT
from secondsite.metrics.bootstrap import FEWEST_RESAMPLES, Draws, Z
from secondsite.metrics.calibration import (
    GROUPS,
    CalibrationPlot,
    SmallPlot,
    SmoothCurve,
    calibration_plot,
    design_effect,
    smooth_curve,
)
from secondsite.metrics.censored_measures import RiskGroup, calibration_at_horizon, risk_groups
from secondsite.metrics.censoring import CENSORED, repeated_rows
from secondsite.metrics.counts import Counts, counts_of, total_counts
from secondsite.metrics.decisions import DecisionCurve
from secondsite.metrics.discrimination import Curve, discrimination_curves
from secondsite.metrics.estimate import Estimate, Undefined, why_not_both
from secondsite.metrics.measures import MEASURES, outcome_draws, overall_draws
from secondsite.metrics.meta_analysis import AS_IT_IS, on_scale
from secondsite.metrics.sample import Sample
from secondsite.metrics.small_samples import FEWEST_EVENTS, rarer_count
from secondsite.metrics.subgroups import Subgroup, subgroups
from secondsite.metrics.tallies import Tally, tallies_of

NOT_TIMED = "it needs stays on a grid of times, and one event"
APART = "it cannot be added up from what the hospitals send"


@dataclass(frozen=True)
class Curves:
    """The curves that a report draws for one outcome."""

    roc: Curve
    precision_recall: Curve
    calibration: CalibrationPlot | None  # these two are None for a score
    decision: DecisionCurve | None
    risk_groups: list[RiskGroup] = field(default_factory=list)  # if there is follow-up


@dataclass(frozen=True)
class SiteEvidence:
    """All results at one site. `draws` holds the resampled values behind `measures`."""

    counts: Counts
    draws: dict[str, Draws]
    measures: dict[str, Estimate]
    curves: dict[str, Curves]  # by outcome; absent if it never or always occurs, or is hidden
    subgroups: dict[str, list[Subgroup]]
    horizon: float | None = None  # in the unit of the follow-up, if there is any
    # By outcome. No report shows them, and a hospital sends none beside a hidden count.
    tallies: list[Tally | None] = field(default_factory=list)
    delayed_entry: bool = False  # whether any row began to be at risk after the time 0
    imputations: int = 0  # over which the measures are pooled


def evaluate_site(
    given: Sample, resamples: int, *, curves: bool = True, limit: int = MIN_CELL_COUNT
) -> SiteEvidence:
    """Compute all results for one site. Rows with no label or no risk are counted and left out.

    One site among very many needs no `curves`. If it has few events, its resamples are of no use,
    so only a few are made. A subgroup with a count under the `limit` is not measured.
    """
    sample = given.scorable()
    counts = counts_of(given, sample)
    made = resamples if curves or counts.has_enough() else min(resamples, FEWEST_RESAMPLES)
    each = list(outcome_draws(sample, made, full=True, curves=curves))
    draws = overall_draws(sample, each, made)
    measures = estimates(draws)
    if made < resamples:
        measures = {key: replace(estimate, skipped=0) for key, estimate in measures.items()}
    measures.setdefault("utility", Estimate(None, reason=NOT_TIMED))
    by_group = {
        name: subgroups(sample, group, resamples, limit) for name, group in sample.groups.items()
    }
    drawn = _curves(sample, each, limit) if curves else {}
    delayed = sample.follow_up is not None and sample.followed().is_delayed
    more = sample.horizon, tallies_of(sample), delayed, len(sample.copies())
    return SiteEvidence(counts, draws, measures, drawn, by_group, *more)


def coarse_curves(sample: Sample, resamples: int, limit: int) -> dict[str, Curves]:
    """Return curves in which no step rests on under `limit` patients with the event or without it.

    They are those of risks that are replaced by their means in bands. There are no risk groups
    over time, whose steps are single events, and no curves where all the rows form one band.
    """
    sample, risks, banded = sample.scorable(), [], []
    lost = False if sample.follow_up is None else sample.followed().status == CENSORED
    for k, rows in enumerate(sample.usable.T):
        labels = np.where(lost, np.nan, sample.labels[:, k])[rows]
        p, column = sample.risks[rows, k], sample.risks[:, k].copy()
        band = _bands(labels, p, sample.patient[rows], sample.threshold, limit)
        column[rows] = (np.bincount(band, p) / np.bincount(band))[band]
        risks.append(column)
        banded.append(band.any())
    coarse = replace(sample, risks=np.column_stack(risks), imputed=None)
    found = _curves(coarse, list(outcome_draws(coarse, resamples, full=False, curves=True)), limit)
    return {
        name: replace(found[name], calibration=_sized(found[name], coarse, k), risk_groups=[])
        for k, name in enumerate(sample.outcome.names)
        if banded[k] and name in found
    }


def _sized(curves: Curves, sample: Sample, outcome: int) -> CalibrationPlot | None:
    """Return the calibration plot with what each of its groups is worth in a pooled curve."""
    labels, risks, patient, weights = _columns(sample, outcome)
    rows = np.bincount(_tenths(risks))
    sizes = rows[rows > 0] / float(f"{design_effect(labels, risks, patient, weights):.2g}")
    return curves.calibration and replace(curves.calibration, sizes=sizes)


def _columns(sample: Sample, outcome: int) -> list[np.ndarray]:
    """Return the labels, risks, patients and weights of the rows that are scored for an outcome."""
    labels, risks = (a[:, outcome].astype(np.float64) for a in (sample.labels, sample.risks))
    return [a[sample.usable[:, outcome]] for a in (labels, risks, sample.patient, sample.weights())]


def _tenths(risks: np.ndarray) -> np.ndarray:
    return np.searchsorted(np.quantile(risks, np.arange(1, GROUPS) / GROUPS), risks)


def smooth_curve_of(sample: Sample, outcome: int) -> SmoothCurve | None:
    """Return the smooth calibration curve of scorable rows, if they allow one."""
    if sample.is_score or (sample.follow_up is not None and sample.followed().why_unobserved):
        return None
    labels, risks, patient, weights = _columns(sample, outcome)
    rows = repeated_rows(labels, weights)
    if rarer_count(labels[rows], patient[rows]) < FEWEST_EVENTS:
        return None
    try:
        return smooth_curve(labels[rows], risks[rows], patient[rows])
    except Undefined:
        return None


def small_plot(sample: Sample, outcome: int, limit: int) -> SmallPlot | None:
    """Compute a site's small calibration plot, if it has a smooth curve.

    Its groups are tenths of the risks, which are joined until each has `limit` patients with the
    event and as many without it.
    """
    if not (smooth := smooth_curve_of(sample, outcome)):
        return None
    labels, risks, patient, weights = _columns(sample, outcome)
    tenth, starts = _tenths(risks), [0]
    for last in range(GROUPS):
        rows = (starts[-1] <= tenth) & (tenth <= last) & (weights > 0)
        if rarer_count(labels[rows], patient[rows]) >= limit:
            starts.append(last + 1)
    group = np.searchsorted(starts[1:-1], tenth, "right")
    size, expected, events = (np.bincount(group, weights * one) for one in (1, risks, labels))
    return SmallPlot(
        smooth, (expected / size, events / size), np.quantile(risks, [0.25, 0.5, 0.75])
    )


def _bands(
    labels: np.ndarray, risks: np.ndarray, patient: np.ndarray, threshold: float | None, limit: int
) -> np.ndarray:
    """Number the rows by bands of risk, each with `limit` patients of either outcome or more.

    One band starts at the threshold if it can, and otherwise none starts near it, since the curves
    less the measures at the threshold would leave a few rows.
    """
    starts: list[float] = []
    above = risks >= (-np.inf if threshold is None else threshold)
    for side in (~above, above):
        rows = np.flatnonzero(side)[np.argsort(risks[side], kind="stable")]
        seen: tuple[set[int], set[int]] = set(), set()
        ordered, start = risks[rows].tolist(), 0
        for at, (label, who) in enumerate(
            zip(labels[rows].tolist(), patient[rows].tolist(), strict=True)
        ):
            if label in (0, 1):
                seen[int(label)].add(who)
            tied = at + 1 < len(ordered) and ordered[at + 1] == ordered[at]
            if min(map(len, seen)) >= limit and not tied:
                starts.append(ordered[start])
                seen, start = (set(), set()), at + 1
    return np.searchsorted(starts[1:], risks, "right")


def _curves(sample: Sample, each: list[dict[str, Draws]], limit: int) -> dict[str, Curves]:
    if sample.follow_up is not None:
        return _censored_curves(sample, each[0], limit)
    curves = {}
    for k, (name, rows) in enumerate(zip(sample.outcome.names, sample.usable.T, strict=True)):
        y, p = sample.labels[rows, k].astype(np.float64), sample.risks[rows, k]
        if why_not_both(y):
            continue
        plot, decision = None, None
        if not sample.is_score:
            plot = calibration_plot(y, p, sample.patient[rows])
            decision = DecisionCurve.of(each[k], y.mean())
        curves[name] = Curves(*discrimination_curves(y, p), plot, decision)
    return curves


def _censored_curves(sample: Sample, draws: dict[str, Draws], limit: int) -> dict[str, Curves]:
    follow_up, y, p = sample.followed(), sample.labels[:, 0].astype(np.float64), sample.risks[:, 0]
    rows = repeated_rows(y, follow_up.weights)
    if why_not_both(y[rows]) or follow_up.why_unobserved:
        return {}
    plot, decision = None, None
    if not sample.is_score:
        plot = calibration_at_horizon(follow_up, p, sample.patient, y, rows)
        decision = DecisionCurve.of(draws, float(draws["observed_risk"].values[0]))
    found = Curves(
        *discrimination_curves(y[rows], p[rows]), plot, decision, risk_groups(follow_up, p, limit)
    )
    return {sample.outcome.names[0]: found}


def estimates(draws: dict[str, Draws]) -> dict[str, Estimate]:
    return {key: value.estimate() for key, value in draws.items()}


def added_up(sites: Sequence[SiteEvidence]) -> SiteEvidence:
    """Return the counts of all the sites, and each measure that is a weighted mean of theirs."""
    counts = total_counts([site.counts for site in sites])
    measures = dict.fromkeys(sites[0].measures, Estimate(None, reason=APART))
    if len(counts.rows_with_event) == 1:
        rows, events = np.array(
            [(s.counts.rows, *s.counts.rows_with_event) for s in sites], float
        ).T
        weights = {"brier": rows, "log_loss": rows, "net_benefit": rows}
        if counts.censored is None:
            weights |= {"sensitivity": events, "specificity": rows - events}
        else:
            weights["observed_risk"] = rows
        weights["observed_expected"] = np.ravel([site.counts.expected_rows for site in sites])
        for key, by_site in weights.items():
            measures[key] = weighted_mean([site.measures[key] for site in sites], by_site, key)
    delayed = any(site.delayed_entry for site in sites)
    return SiteEvidence(counts, {}, measures, {}, {}, sites[0].horizon, delayed_entry=delayed)


def weighted_mean(estimates: Sequence[Estimate], weights: np.ndarray, key: str) -> Estimate:
    """The mean has a normal interval if every site that counts in it has an interval."""
    counted = weights != 0
    values, variances = (column[counted] for column in on_scale(estimates, AS_IT_IS))
    shares = weights[counted] / weights[counted].sum()
    if not counted.any() or np.isnan(mean := float(shares @ values)):
        return Estimate(None, reason=APART)
    if np.isnan(half := Z * np.sqrt(shares**2 @ variances)):
        return Estimate(mean)
    lower, upper = np.clip([mean - half, mean + half], *MEASURES[key].range).tolist()
    return Estimate(mean, lower, upper)
