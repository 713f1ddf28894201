"""Compare a model with others at each site and side by side, within the limit on small counts.

A model that lacks risks for some rows is compared on the rest. Its exact measures and curves would
then tell the outcomes of those rows, which the site's own published counts do not protect.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from secondsite.disclosure import is_small
from secondsite.metrics.bootstrap import Draws
from secondsite.metrics.comparison import Comparison, SideBySide, compare, sample_within
from secondsite.metrics.counts import Counts, total_counts
from secondsite.metrics.measures import measure
from secondsite.metrics.publishing import HIDDEN, Measures, beside_withheld, measures_beside
from secondsite.metrics.sample import Sample
from secondsite.metrics.site import Curves, evaluate_site
from secondsite.metrics.small_samples import FEWEST_EVENTS
from secondsite.metrics.validation import EvaluatedSite, Validation
from secondsite.notices import notice

ROC_STEPS = (100, 50, 20, 10)  # into which a rounded curve may cut the sensitivity

# Numbers of patients, by which of the other models give them a risk, by outcome and by label.
Coverage = Counter[tuple[tuple[bool, ...], int, int]]


def distinct_names(
    candidates: Sequence[Sequence[str]], given: Sequence[str | None]
) -> tuple[str, ...]:
    """Name each model as the user has, or else by the first of its candidates that no other model
    has. If there is none, its number tells it apart."""
    shared = Counter(
        folded
        for names, name in zip(candidates, given, strict=True)
        for folded in {one.casefold() for one in ([name] if name else names)}
    )
    found: list[str] = []
    for number, (names, name) in enumerate(zip(candidates, given, strict=True), 1):
        if not (name := name or next((n for n in names if shared[n.casefold()] == 1), None)):
            name = f"model {number}" if names[0] == "risk" else f"{names[0]} (model {number})"
            while shared[name.casefold()]:
                name += "*"
        found.append(name)
    return tuple(found)


@dataclass(frozen=True)
class ComparedModels:
    """The samples of a model by site, and those of the `others` by their names and then by site."""

    samples: Mapping[str, Sample]
    others: Mapping[str, Mapping[str, Sample]]

    def at(
        self, sites: Sequence[str], resamples: int, known: Mapping[str, Draws] | None = None
    ) -> dict[str, Comparison]:
        """Compare the model with each other at these sites together. `known` has its own draws."""
        if not self.others:
            return {}
        first = _together(self.samples, sites)
        if not known or first.imputed is not None:
            first = replace(first, imputed=None)
            known = measure(first.scorable(), resamples, full=True)
        return {
            model: compare(first, _together(other, sites), resamples, known)
            for model, other in self.others.items()
        }

    def published(self, validation: Validation) -> Validation:
        """Add the models side by side to a published validation, and withhold what would tell of
        the few patients for whom only some models have a risk."""
        if not self.others:
            return validation

        def safe(site: EvaluatedSite, members: Sequence[EvaluatedSite]) -> EvaluatedSite:
            return replace(site, comparisons=self._safe(site.comparisons, members, validation))

        sites, totals = validation.sites, dict[EvaluatedSite, EvaluatedSite]()
        for total in validation.totals:
            every = total is validation.overall
            totals[total] = safe(total, [s for s in sites if every or s.internal == total.internal])
        self._note_missing_risks(sites)
        return replace(
            validation,
            sites=[safe(site, [site]) for site in sites],
            overall=validation.overall and totals[validation.overall],
            together=[totals[total] for total in validation.together],
            side_by_side=self._side_by_side(validation),
        )

    def _side_by_side(self, validation: Validation) -> SideBySide:
        members, limit = validation.assessed, validation.limit
        names = [site.name for site in members]
        if whole := members[0] if len(members) == 1 else validation.assessed_together:
            counts, comparisons = whole.evidence.counts, whole.comparisons
        else:
            roles = dict.fromkeys(site.role for site in members)
            counts = total_counts([validation.by_role[role].counts for role in roles])
            beside = partial(
                measures_beside, counts=counts, outcome=validation.outcome, limit=limit
            )
            exact = self.at(names, validation.resamples)
            comparisons = {model: each.published(beside) for model, each in exact.items()}
        complete = [model for model, each in comparisons.items() if not each.rows_left_out]
        safe = self._safe(comparisons, members, validation)
        if len(complete) < len(comparisons):
            rounded = self._reveals(members, limit)
            if curves := self._curves(validation, list(comparisons), counts, rounded=rounded):
                exactly = self._curves(validation, complete, counts) if rounded else {}
                for model, by_outcome in exactly.items():
                    for name in curves[model].keys() & by_outcome.keys():
                        decision = by_outcome[name].decision
                        curves[model][name] = replace(curves[model][name], decision=decision)
                return SideBySide(safe, curves, on_all_rows=False, rounded=rounded)
        return SideBySide(safe, self._curves(validation, complete, counts))

    def _curves(
        self,
        validation: Validation,
        models: Sequence[str],
        counts: Counts,
        *,
        rounded: bool = False,
    ) -> dict[str, dict[str, Curves]]:
        """Return the curves of the first model and these, on the assessed rows that all predict."""
        if not models:
            return {}
        sites, outcomes = [site.name for site in validation.assessed], validation.outcome.names
        each = {validation.compared[0]: self.samples} | {m: self.others[m] for m in models}
        samples = {model: _together(by_site, sites) for model, by_site in each.items()}
        shared = np.logical_and.reduce([sample.usable for sample in samples.values()])
        found = {model: dict[str, Curves]() for model in samples}
        for model, sample in samples.items():
            evidence = evaluate_site(sample_within(sample, shared), 0, limit=validation.limit)
            for name, curves in evidence.curves.items():
                k = outcomes.index(name)
                fewest = max(validation.limit, 2 * min(ROC_STEPS)) if rounded else 0
                if (
                    not counts.hides("patients_with_event", k)
                    and evidence.counts.rarer(k) >= fewest
                ):
                    events = evidence.counts.patients_with_event[k]
                    found[model][name] = _rounded_curves(curves, events) if rounded else curves
        return found if any(found.values()) else {}

    @cached_property
    def _coverage(self) -> dict[str, Coverage]:
        found = {site: Coverage() for site in self.samples}
        for site, sample in self.samples.items():
            predicted = np.stack([other[site].usable for other in self.others.values()], -1)
            for k, rows in enumerate(sample.usable.T):
                kinds = np.column_stack([predicted[rows, k], sample.labels[rows, k] == 1])
                distinct, kind = np.unique(kinds, axis=0, return_inverse=True)
                for at, (*models, label) in enumerate(distinct.tolist()):
                    patients = np.unique(sample.patient[rows][kind.ravel() == at])
                    found[site][tuple(models), k, int(label)] = len(patients)
        return found

    def _added_up(self, sites: Sequence[EvaluatedSite]) -> Coverage:
        return sum((self._coverage[site.name] for site in sites), Coverage())

    def _reveals(self, members: Sequence[EvaluatedSite], limit: int) -> bool:
        """Tell whether exact results on a part of these sites' rows would give a small count away,
        once those of the sites that show theirs are subtracted."""

        def has_small_count(sites: Sequence[EvaluatedSite]) -> bool:
            return any(is_small(count, limit) for count in self._added_up(sites).values())

        unshown = [s for s in members if s.evidence.counts.hides_events or has_small_count([s])]
        kinds = ([s for s in unshown if s.internal == internal] for internal in (True, False))
        return any(map(has_small_count, kinds))

    def _safe(
        self,
        comparisons: dict[str, Comparison],
        members: Sequence[EvaluatedSite],
        validation: Validation,
    ) -> dict[str, Comparison]:
        """Return the comparisons at these sites together as they may be published."""
        lacking = [model for model, each in comparisons.items() if each.rows_left_out]
        if not lacking or not self._reveals(members, limit := validation.limit):
            return comparisons
        found, coverage = dict(comparisons), self._added_up(members)
        for model in lacking:
            at = list(self.others).index(model)
            shared = np.zeros((len(validation.outcome.names), 2))  # patients, by label
            for (models, k, label), count in coverage.items():
                shared[k, label] += count * models[at]
            if shared.any():
                rounded = partial(_rounded, rarer=int(shared.min()), limit=limit)
                found[model] = comparisons[model].published(rounded)
        return found

    def _note_missing_risks(self, sites: Sequence[EvaluatedSite]) -> None:
        for model in self.others:
            if affected := [site for site in sites if site.comparisons[model].rows_left_out]:
                rows = f"{sum(site.comparisons[model].rows_left_out for site in affected):,} row(s)"
                if any(site.evidence.counts.hides("patients") for site in affected):
                    rows = "some rows"
                where = affected[0].name if len(affected) == 1 else f"{len(affected):,} sites"
                notice(f"{where}: {rows} have no risk from {model}, and are not compared with it.")


def _together(samples: Mapping[str, Sample], sites: Sequence[str]) -> Sample:
    """The sites are sorted, so that their order changes no interval."""
    each = [samples[site] for site in sorted(sites)]
    return each[0] if len(each) == 1 else Sample.joined(each)


def _rounded(measures: Measures, rarer: int, limit: int) -> Measures:
    """Return the measures that tell no count, of patients of whom `rarer` have the rarer label."""
    return {
        key: HIDDEN if rarer < limit else beside_withheld(key, estimate, rarer >= FEWEST_EVENTS)
        for key, estimate in measures.items()
    }


def _rounded_curves(curves: Curves, events: int) -> Curves:
    """Return curves that tell no count: a smooth calibration curve with no points, and an ROC curve
    on a grid whose every step holds two events or more."""
    steps = next(steps for steps in ROC_STEPS if events >= 2 * steps)
    false = np.linspace(0, 1, 51)
    true = np.round(np.interp(false, *curves.roc) * steps) / steps
    plot, none = curves.calibration, np.empty(0)
    if plot:
        edges = np.ceil(10 * plot.edges[[0, -1]]) / 10
        plot = replace(plot, groups=(none, none), edges=edges, spread=none)
    return Curves((np.r_[0, false], np.r_[0, true]), (none, none), plot, None)
