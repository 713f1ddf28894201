"""Evaluate one site's predictions, also by subgroup, and compare them with another model's.

Several sites' results can be added up in part, for a consortium whose risks never come together.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from secondsite.disclosure import MIN_CELL_COUNT, WITHHELD, Count, shown
from secondsite.metrics import special
from secondsite.metrics.bootstrap import FEWEST_RESAMPLES, LEVEL, Draws, Z
from secondsite.metrics.calibration import CalibrationPlot, calibration_plot, clipped
from secondsite.metrics.censored_measures import RiskGroup, calibration_at_horizon, risk_groups
from secondsite.metrics.censoring import CENSORED, COMPETING, EVENT, repeated_rows
from secondsite.metrics.decisions import DecisionCurve
from secondsite.metrics.discrimination import Curve, discrimination_curves
from secondsite.metrics.estimate import Estimate, why_not_both
from secondsite.metrics.measures import MEASURES, measure, outcome_draws, overall_draws
from secondsite.metrics.meta_analysis import AS_IT_IS, on_scale
from secondsite.metrics.sample import Grouping, Sample
from secondsite.metrics.small_samples import FEWEST_EVENTS

NOT_TIMED = "it needs stays on a grid of times, and one event"
APART = "it cannot be added up from what the hospitals send"


@dataclass(frozen=True)
class Subgroup:
    """The counts and measures of one subgroup. Its counts are exact until it is published."""

    name: str
    patients: Count
    with_event: Count  # patients with the event, or with the rarest of several outcomes that occurs
    measures: dict[str, Estimate] = field(default_factory=dict)  # none if a count is small


def patients_with_event(sample: Sample) -> list[int]:
    """Count the patients with the event, for each outcome."""
    events = (sample.labels == 1) & sample.usable
    return [len(np.unique(sample.patient[rows])) for rows in events.T]


def subgroups(sample: Sample, grouping: Grouping, resamples: int, limit: int) -> list[Subgroup]:
    """Count each subgroup that has rows, and evaluate those that have no small count."""
    found = []
    for index in np.unique(grouping.of_row):
        part = sample.select(grouping.of_row == index)
        patients, each = part.patient_count, patients_with_event(part)
        events, measures = min(filter(None, each), default=0), {}
        if all(isinstance(shown(count, limit, patients), int) for count in each):
            measures = {key: d.estimate() for key, d in measure(part, resamples).items()}
        found.append(Subgroup(grouping.names[index], patients, events, measures))
    return found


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
    expected_rows: list[float]  # with the event, by the sum of the risks; 0 for a score
    missing_label: int
    missing_risk: int
    clipped: int  # risks so near 0 or 1 that logits and log loss use a clipped value
    patients_without_label: int  # those who are not among `patients`, since no row has a label
    patients_without_risk: int  # and those with labels, but with no risk in a labelled row
    # With follow-up: the rows lost before the horizon and those with a competing event by then,
    # and the time, in horizons, for which all rows were followed and could have been.
    censored: int | None = None
    competing: int | None = None
    time_followed: float | None = None
    time_possible: float | None = None
    # What is published in the place of each hidden count, by its name and any outcome's number. The
    # field then says only whether there are enough: it is 1 if not, and else at most the limit.
    hidden: dict[str, str] = field(default_factory=dict)

    def shown(self, name: str, outcome: int | None = None) -> Count:
        """Return a count as it is published."""
        if outcome is None:
            return self.hidden.get(name, getattr(self, name))
        return self.hidden.get(f"{name} {outcome}", getattr(self, name)[outcome])

    def hides(self, name: str, outcome: int | None = None) -> bool:
        return isinstance(self.shown(name, outcome), str)

    @property
    def hides_events(self) -> bool:
        """Whether the number of patients with any of the outcomes is hidden."""
        return any(name.startswith("patients_with_event") for name in self.hidden)

    @property
    def followed(self) -> int:
        """The rows that were followed to the horizon, and had no event of any kind."""
        return self.rows - self.rows_with_event[0] - (self.competing or 0) - (self.censored or 0)

    def as_json(self) -> dict[str, object]:
        return {
            name: [self.shown(name, k) for k in range(len(value))]
            if isinstance(value, list)
            else self.shown(name)
            for name, value in vars(self).items()
            if name != "hidden"
        }

    @property
    def occurring(self) -> tuple[bool, ...]:
        """Return whether each outcome has rows both with and without it."""
        pairs = zip(self.patients_with_event, self.patients_without_event, strict=True)
        return tuple(map(all, pairs))

    def rarer(self, outcome: int) -> int:
        """Count the patients with this outcome or those without it, whichever are fewer."""
        return min(self.patients_with_event[outcome], self.patients_without_event[outcome])

    def shortfall(self, outcome: int, tests: int = 1) -> int:
        """Say whether an outcome is rare although the risks made it common, beyond chance.

        The result is −1 if the risks are then too high, 1 if they are too low, and otherwise 0. The
        exact Poisson test is corrected for the number of `tests`, and needs a row per patient.
        """
        events, others = self.patients_with_event[outcome], self.patients_without_event[outcome]
        expected = self.expected_rows[outcome]
        if self.rows > self.patients or self.censored or not expected or self.has_enough(outcome):
            return 0
        side, wanted = (-1, expected) if events < others else (1, events + others - expected)
        most = special.gammaincinv(min(events, others) + 1, 1 - (1 - LEVEL) / 2 / tests)
        return side if wanted > max(most, FEWEST_EVENTS) else 0

    def has_enough(self, outcome: int | None = None) -> bool:
        """Return whether an outcome, or any of them, has enough events for a verdict."""
        chosen = range(len(self.patients_with_event)) if outcome is None else [outcome]
        return any(self.rarer(k) >= FEWEST_EVENTS for k in chosen)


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


@dataclass(frozen=True)
class Comparison:
    """The measures of two models on the same rows and in the same resamples."""

    first: dict[str, Estimate]
    second: dict[str, Estimate]
    difference: dict[str, Estimate]  # the first model's value minus the second's


def evaluate_site(
    given: Sample, resamples: int, *, curves: bool = True, limit: int = MIN_CELL_COUNT
) -> SiteEvidence:
    """Compute all results for one site. Rows with no label or no risk are counted and left out.

    One site among very many needs no `curves`. If it has few events, its resamples are of no use,
    so only a few are made. A subgroup with a count under the `limit` is not measured.
    """
    sample = given.scorable()
    counts = _counts(given, sample)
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
    return SiteEvidence(counts, draws, measures, drawn, by_group, sample.horizon)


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
    coarse = replace(sample, risks=np.column_stack(risks))
    found = _curves(coarse, list(outcome_draws(coarse, resamples, full=False, curves=True)), limit)
    return {
        name: replace(found[name], risk_groups=[])
        for name, several in zip(sample.outcome.names, banded, strict=True)
        if several and name in found
    }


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
    extreme = (clipped(sample.risks) != sample.risks) & sample.usable
    labelled = given.patient[~np.isnan(given.labels).all(1)]
    every, labelled, scored = (len(np.unique(p)) for p in (given.patient, labelled, sample.patient))
    counts = Counts(
        patients=scored,
        stays=None if sample.stay is None else len(np.unique(sample.stay)),
        rows=len(sample.patient),
        patients_with_event=patients_with_event(sample),
        patients_without_event=patients_with_event(replace(sample, labels=1 - sample.labels)),
        rows_with_event=((sample.labels == 1) & sample.usable).sum(0).tolist(),
        expected_rows=np.sum(sample.risks, 0, where=sample.usable & (not sample.is_score)).tolist(),
        missing_label=int(np.isnan(given.labels).any(1).sum()),
        missing_risk=int(np.isnan(given.risks).any(1).sum()),
        clipped=0 if sample.is_score else int(extreme.any(1).sum()),
        patients_without_label=every - labelled,
        patients_without_risk=labelled - scored,
    )
    if sample.follow_up is None:
        return counts
    follow_up = sample.followed()
    lost, time = follow_up.status == CENSORED, follow_up.time / follow_up.horizon
    entry = follow_up.entry / follow_up.horizon
    return replace(
        counts,
        patients_without_event=[len(np.unique(sample.patient[follow_up.status > EVENT]))],
        censored=int(lost.sum()),
        competing=int((follow_up.status == COMPETING).sum()),
        time_followed=round(float((time - entry).sum()), 1),
        time_possible=round(float((np.where(lost, 1, time) - entry).sum()), 1),
    )


def total_counts(each: Sequence[Counts]) -> Counts:
    """Add up the counts. A total is withheld if any of its terms is hidden."""
    columns = {name: [vars(counts)[name] for counts in each] for name in vars(each[0])}
    hidden = {name: WITHHELD for names in columns.pop("hidden") for name in names}
    totals = {name: None if None in n else np.sum(n, 0).tolist() for name, n in columns.items()}
    return Counts(**totals, hidden=hidden)  # type: ignore[arg-type]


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
            measures[key] = _weighted_mean([site.measures[key] for site in sites], by_site, key)
    return SiteEvidence(counts, {}, measures, {}, {}, sites[0].horizon)


def _weighted_mean(estimates: Sequence[Estimate], weights: np.ndarray, key: str) -> Estimate:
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
