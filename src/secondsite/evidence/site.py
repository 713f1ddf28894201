"""Evaluate one site's predictions, and compare them with another model's."""

from dataclasses import dataclass, replace

import numpy as np

from secondsite.evidence.bootstrap import Draws
from secondsite.evidence.calibration import clipped
from secondsite.evidence.calibration_curve import CalibrationPlot, calibration_plot
from secondsite.evidence.decisions import DecisionCurve
from secondsite.evidence.discrimination import Curve, discrimination_curves
from secondsite.evidence.estimate import Estimate, why_not_both
from secondsite.evidence.measures import measure, outcome_draws, overall_draws
from secondsite.evidence.sample import Sample
from secondsite.evidence.subgroups import Subgroup, patients_with_event, subgroups


@dataclass(frozen=True)
class Counts:
    """Counts of what was scored at a site, and of the rows that lacked a label or a risk.

    Each list has an entry for each outcome.
    """

    patients: int
    stays: int | None
    rows: int
    patients_with_event: list[int]
    patients_without_event: list[int]  # patients with at least one row without the event
    rows_with_event: list[int]
    missing_label: int
    missing_risk: int
    clipped: int  # risks so near 0 or 1 that logits and log loss use a clipped value

    @property
    def occurring(self) -> tuple[bool, ...]:
        """Return whether each outcome has rows both with and without it."""
        pairs = zip(self.patients_with_event, self.patients_without_event, strict=True)
        return tuple(map(all, pairs))


@dataclass(frozen=True)
class Curves:
    """The curves that a report draws for one outcome."""

    roc: Curve
    precision_recall: Curve
    calibration: CalibrationPlot
    decision: DecisionCurve


@dataclass(frozen=True)
class SiteEvidence:
    """All results at one site. `draws` holds the resampled values behind `measures`."""

    counts: Counts
    draws: dict[str, Draws]
    measures: dict[str, Estimate]
    curves: dict[str, Curves]  # by outcome; absent for one that never or always occurs
    subgroups: dict[str, list[Subgroup]]


@dataclass(frozen=True)
class Comparison:
    """The measures of two models on the same rows and in the same resamples."""

    first: dict[str, Estimate]
    second: dict[str, Estimate]
    difference: dict[str, Estimate]  # the first model's value minus the second's


def evaluate_site(given: Sample, resamples: int) -> SiteEvidence:
    """Compute all results for one site. Rows with no label or no risk are counted and left out."""
    sample = given.scorable()
    each = list(outcome_draws(sample, resamples, full=True))
    draws, curves = overall_draws(sample, each, resamples), {}
    for k, (name, rows) in enumerate(zip(sample.outcome.names, sample.usable.T, strict=True)):
        y, p = sample.labels[rows, k].astype(np.float64), sample.risks[rows, k]
        if not why_not_both(y):
            plot = calibration_plot(y, p, sample.patient[rows])
            curves[name] = Curves(
                *discrimination_curves(y, p), plot, DecisionCurve.of(each[k], y.mean())
            )
    measures = estimates(draws)
    measures.setdefault(
        "utility", Estimate(None, reason="it needs stays with times, and one event")
    )
    by_group = {name: subgroups(sample, group, resamples) for name, group in sample.groups.items()}
    return SiteEvidence(_counts(given, sample), draws, measures, curves, by_group)


def compare(first: Sample, second: Sample, resamples: int) -> Comparison:
    """Compare two models whose samples differ only in their risks and alarms.

    Only the rows that both predict are used. The net benefit of both weighs a false alarm by the
    first model's threshold.
    """
    both, second = first.usable & second.usable, replace(second, threshold=first.threshold)
    ours, theirs = (
        measure(replace(s, risks=np.where(both, s.risks, np.nan)).scorable(), resamples, full=True)
        for s in (first, second)
    )
    differences = {key: draws - theirs[key] for key, draws in ours.items()}
    return Comparison(estimates(ours), estimates(theirs), estimates(differences))


def estimates(draws: dict[str, Draws]) -> dict[str, Estimate]:
    return {key: value.estimate() for key, value in draws.items()}


def _counts(given: Sample, sample: Sample) -> Counts:
    return Counts(
        patients=len(np.unique(sample.patient)),
        stays=None if sample.stay is None else len(np.unique(sample.stay)),
        rows=len(sample.patient),
        patients_with_event=patients_with_event(sample),
        patients_without_event=patients_with_event(replace(sample, labels=1 - sample.labels)),
        rows_with_event=((sample.labels == 1) & sample.usable).sum(0).tolist(),
        missing_label=int(np.isnan(given.labels).any(1).sum()),
        missing_risk=int(np.isnan(given.risks).any(1).sum()),
        clipped=int(((clipped(sample.risks) != sample.risks) & sample.usable).any(1).sum()),
    )
