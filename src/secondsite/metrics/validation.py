"""The results of a validation: at every site, at all of them together, and across them."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import Literal

import numpy as np

from secondsite.disclosure import MIN_CELL_COUNT, is_small
from secondsite.metrics.bootstrap import FEWEST_RESAMPLES, Z
from secondsite.metrics.calibration import SmallPlot
from secondsite.metrics.censored_measures import CONCORDANCES
from secondsite.metrics.censoring import FEW_REMAIN
from secondsite.metrics.comparison import Comparison, SideBySide
from secondsite.metrics.counts import Counts
from secondsite.metrics.estimate import Estimate
from secondsite.metrics.measures import MEASURES
from secondsite.metrics.meta_analysis import (
    AS_IT_IS,
    BY_EVENT_RATE,
    DIFFERENCE_SCALES,
    FEWEST_SITES,
    SCALES,
    Pooled,
    Scale,
    binomial_meta_analysis,
    meta_analysis,
    on_scale,
)
from secondsite.metrics.pooled_curve import PooledCurve
from secondsite.metrics.pooled_subgroups import PooledSubgroups
from secondsite.metrics.sample import Outcome
from secondsite.metrics.sample_size import PRECISION
from secondsite.metrics.site import SiteEvidence
from secondsite.metrics.small_samples import FEWEST_EVENTS
from secondsite.metrics.subgroups import Subgroup
from secondsite.metrics.tallies import (
    Tally,
    completed,
    intercept_likelihoods,
    ratio_likelihoods,
    without_count,
)

# A development site is scored at its test part, in folds, or by the very model that it gave.
Role = Literal[
    "internal test", "cross-validated", "apparent", "external", "left out", "recalibrated here"
]
INTERNAL = "internal test", "cross-validated", "apparent"  # which say nothing of a new site

MOST_APART = 12  # of more internal tests than this, or more other sites, the curves are joint
MOST_UNEQUAL = 5  # times, that a site's variance of net benefit may be under the mean
OVERALL = "All sites together"
POOLED_DIFFERENCES = tuple(DIFFERENCE_SCALES)
CROSS_FITTED = "each site's risks were recalibrated on its own patients"
TOO_FEW_SITES = (
    f"it needs {FEWEST_SITES} sites that are new to the model, each with {FEWEST_EVENTS} "
    "patients with the event and as many without it"
)
FROM_TALLIES = ("observed_expected", "intercept")  # to which a site of any size contributes
TOO_FEW_TALLIES = f"it needs the events of {FEWEST_SITES} sites that are new to the model"
TOO_FEW_IN_ALL = "the sites have too few patients with the event, or without it, between them"


@dataclass(frozen=True, eq=False)
class EvaluatedSite:
    """The results of one site, or of several together, with its role in the model's development."""

    name: str
    role: Role | None  # None if it is not known, or if the sites have different roles
    simulated: bool
    evidence: SiteEvidence
    comparisons: dict[str, Comparison] = field(default_factory=dict)  # by the other model's name
    added: int = 0  # in a consortium's total, how many hospitals' results were added up

    @property
    def heading(self) -> str:
        notes = ["simulated"] if self.simulated else []
        if self.role and self.role != "left out":  # which all the sites of that report are
            notes.append(self.role)
        return f"{self.name} ({', '.join(notes)})" if notes else self.name

    @property
    def internal(self) -> bool:
        return self.role in INTERNAL


@dataclass(frozen=True)
class RoleTotal:
    """The published counts of the sites that have one role. Table 1 must show no more."""

    counts: Counts
    subgroups: dict[str, list[Subgroup]] = field(default_factory=dict)


@dataclass(frozen=True)
class Validation:
    """All results of a validation, from which the report is written."""

    outcome: Outcome
    sites: list[EvaluatedSite]
    threshold: float | None
    resamples: int
    overall: EvaluatedSite | None = None  # all patients together, if there are several sites
    # Many internal tests as one site, and many other sites as one. Either may be `overall` itself.
    together: list[EvaluatedSite] = field(default_factory=list)
    compared: tuple[str, ...] = ()  # the names of the model and of those that it is compared with
    is_score: bool = False
    precision: dict[str, float] = field(default_factory=PRECISION.copy)  # the widths wanted
    thresholds_by_site: bool = (
        False  # each site's alarms are by its own threshold, not by `threshold`
    )
    # The risks were recalibrated on other folds of the same patients, so that they are calibrated
    # by construction, and only the comparison with the original risks says anything.
    cross_fitted: bool = False
    threshold_source: str = ""  # a sentence that says where the threshold came from
    time_unit: str = ""  # of the follow-up, such as "days", if it is known
    limit: int = MIN_CELL_COUNT  # under which a count of patients is small
    side_by_side: SideBySide | None = None  # the `compared` models, as they may be published
    rejected: tuple[tuple[str, str], ...] = ()  # the site and id of each photograph left out
    # metrics/pooling.py sets these three. The curves are by outcome, and the plots then by site.
    pooled_subgroups: list[PooledSubgroups] = field(default_factory=list)
    pooled_curves: dict[str, PooledCurve] = field(default_factory=dict)
    small_plots: dict[str, dict[str, SmallPlot]] = field(default_factory=dict)
    # `published` sets these two. Only the meta-analysis reads the sites' exact results.
    by_role: dict[Role | None, RoleTotal] = field(default_factory=dict)
    exact: list[EvaluatedSite] = field(default_factory=list)

    @cached_property
    def _unpublished(self) -> "Validation":
        """The sites' exact results, unless the meta-analysis would single a small site out.

        A site with ten events enters it although its count is hidden. The number of sites in it
        would tell which those are, if there were not more small sites that stay out.
        """
        if not self.exact:
            return self
        sites, exact = self.exact, {site.name: site for site in self.exact}
        for k in range(len(self.outcome.names)):
            few = {site.name for site in self.assessed if not site.evidence.counts.has_enough(k)}
            entering = sum(exact[name].evidence.counts.has_enough(k) for name in few)
            if entering and 2 * entering >= len(few):
                sites = [site if site.name in few else exact[site.name] for site in self.sites]
                break
        return replace(self, sites=sites, exact=[])

    @property
    def horizon(self) -> float | None:
        """The time at which the risks are judged, if the rows have follow-up."""
        return self.sites[0].evidence.horizon

    @property
    def internal_kind(self) -> str:
        """What a sentence calls one of the sites that are `internal`."""
        fitted = any(site.internal and site.role != "internal test" for site in self.sites)
        return "development site" if fitted else "internal test"

    @cached_property
    def assessed(self) -> list[EvaluatedSite]:
        """The sites that are not internal tests or, if there is none, the internal tests."""
        return [site for site in self.sites if not site.internal] or self.sites

    @property
    def assessed_together(self) -> EvaluatedSite | None:
        """The results of those sites' patients together, if they were computed."""
        if len(self.assessed) == len(self.sites):
            return self.overall
        return next((group for group in self.together if not group.internal), None)

    @cached_property
    def shown(self) -> list[EvaluatedSite]:
        """The sites whose curves and subgroups a report shows, with the internal tests first."""
        found = []
        for internal in (True, False):
            sites = [s for s in self.together if s.internal == internal]
            sites = sites or [s for s in self.sites if s.internal == internal]
            found += sites if len(sites) <= MOST_APART else by_size(sites)[:MOST_APART]
        return found

    @property
    def totals(self) -> list[EvaluatedSite]:
        """All the results of several sites together."""
        return list(dict.fromkeys([self.overall, *self.together])) if self.overall else []

    def key(self, measure: str, outcome: int | None) -> str:
        """Return the key of a measure for one outcome, or for their mean if `outcome` is None."""
        plain = outcome is None or self.outcome.task == "binary"
        return measure if plain else f"{measure}_{self.outcome.names[outcome or 0]}"

    def eligible(self, outcome: int | None = None) -> list[EvaluatedSite]:
        """Return the sites with enough events to pool their estimates, for one outcome or the mean.

        Means over different outcomes are not alike, so a mean needs all that occur at any site.
        """
        found = [s for s in self.sites if not s.internal and s.evidence.counts.has_enough(outcome)]
        if outcome is not None:
            return found
        anywhere = tuple(map(any, zip(*(s.evidence.counts.occurring for s in found), strict=True)))
        return [site for site in found if site.evidence.counts.occurring == anywhere]

    @cached_property
    def tallies(self) -> list[dict[str, Tally]]:
        """The exact tallies of the assessed sites, by outcome and name. They are not published."""
        names = {site.name for site in self.assessed}
        each = {s.name: s.evidence.tallies for s in self.exact or self.sites if s.name in names}
        return [
            completed({name: one for name, own in each.items() if own and (one := own[k])})
            for k in range(len(self.outcome.names))
        ]

    @cached_property
    def small(self) -> list[set[str]]:
        """By outcome, the sites whose count of patients with it, or without it, is small.

        Other sites' counts may be withheld too, but only so that these cannot be subtracted.
        """
        each = {site.name: site.evidence.counts for site in self.exact or self.sites}
        return [
            {
                name
                for name, counts in each.items()
                for events in [counts.patients_with_event[k]]
                if is_small(events, self.limit) or is_small(counts.patients - events, self.limit)
            }
            for k in range(len(self.outcome.names))
        ]

    def counted(self, outcome: int) -> dict[str, Tally]:
        """Return the tallies that enter the meta-analysis, however few their events, by site.

        One or two small counts could be worked out from the results, so those enter only as being
        small. Where the report does not tell even that, the site stays out.
        """
        external = {site.name: site for site in self.sites if not site.internal}
        found = {name: one for name, one in self.tallies[outcome].items() if name in external}
        if len(small := found.keys() & self.small[outcome]) >= FEWEST_SITES:
            return found
        each = (site.evidence.counts for site in external.values())
        shown = [counts for counts in each if not counts.hides_events]
        rows = sum(counts.rows_with_event[outcome] for counts in shown)
        patients = sum(counts.patients_with_event[outcome] for counts in shown)
        exact = {site.name: site.evidence.counts for site in self.exact or self.sites}
        poolable = len(found) >= FEWEST_SITES
        for name in small:
            counts, size = exact[name], external[name].evidence.counts
            few = poolable and is_small(counts.patients_with_event[outcome], self.limit)
            if few and counts.patients >= 2 * self.limit - 1 and not size.hides("rows"):
                rows_per_event = rows / patients if patients else 1
                found[name] = without_count(found[name], counts.rows, self.limit, rows_per_event)
            else:
                del found[name]
        return found

    @cached_property
    def ending_early(self) -> list[EvaluatedSite]:
        """The assessed sites that lack patients at the horizon, rather than events."""
        if self.horizon is None:
            return []
        exact, found = {site.name: site for site in self.exact}, []
        for site in self.assessed:
            counts = exact.get(site.name, site).evidence.counts
            many = counts.patients_with_event[0] >= FEWEST_EVENTS and site.name not in self.small[0]
            few_remain = counts.censored and many and not site.evidence.counts.has_enough()
            if few_remain or site.evidence.measures["auroc"].reason == FEW_REMAIN:
                found.append(site)
        return found

    def ratio_at(self, site: EvaluatedSite, outcome: int) -> Estimate:
        """Return a site's observed/expected as the meta-analysis takes it, if it may be shown."""
        tally = self.tallies[outcome].get(site.name)
        own = site.evidence.measures[self.key("observed_expected", outcome)]
        if not tally or not tally.projected or site.name in self.small[outcome]:
            return own
        found = tally.estimate()
        ends = (found.lower, found.upper) if self.resamples >= FEWEST_RESAMPLES else ()
        return Estimate(*(round(value or 0, 2) for value in (found.value, *ends)))  # type: ignore[arg-type]

    def scale(self, measure: str, outcome: int | None = None, *, paired: bool = False) -> Scale:
        """Return the scale and the prior of a measure, or of its difference between two models."""
        scale = (DIFFERENCE_SCALES if paired else SCALES)[measure]
        if measure not in BY_EVENT_RATE:
            return scale
        chosen = slice(None) if outcome is None else slice(outcome, outcome + 1)
        each = [site.evidence.counts for site in self._unpublished.eligible(outcome)]
        rates = [fmean(c.rows_with_event[chosen]) / c.rows for c in each if not c.hides_events]
        # With one digit, the rate tells nothing of a count that is withheld.
        return scale.with_prior(scale.prior * float(f"{fmean(rates or [0.5]):.1g}"))

    @cached_property
    def across(self) -> dict[str, Pooled]:
        """The meta-analysis of each measure, by its key."""
        wanted: list[tuple[str, int | None]] = [("auroc", None)]
        pooled = [key for key in SCALES if key not in CONCORDANCES or self.horizon is not None]
        wanted += [(measure, k) for k in range(len(self.outcome.names)) for measure in pooled]
        return {self.key(*one): self._pooled(*one) for one in wanted}

    def _pooled(self, measure: str, outcome: int | None) -> Pooled:
        if self.cross_fitted:
            return Pooled(0, reason=CROSS_FITTED)
        key, bounds = self.key(measure, outcome), MEASURES[measure].range
        if measure == "net_benefit" and self.threshold is not None and 0 < self.threshold < 1:
            bounds = -self.threshold / (1 - self.threshold), 1
        scale = self.scale(measure, outcome)
        if not (sites := self.of_any_size(measure, outcome)):
            sites = self._unpublished.eligible(outcome)
            if len(sites) < FEWEST_SITES:
                return Pooled(len(sites), reason=TOO_FEW_SITES)
            each = [site.evidence.measures[key] for site in sites]
            each = _with_fair_weights(each, sites) if measure == "net_benefit" else each
            return _publishable(meta_analysis(each, scale, bounds), measure, self._hides(sites))
        k = outcome or 0
        counted = self.counted(k)
        tallies = [counted[site.name] for site in sites]
        events = sum(site.evidence.counts.patients_with_event[k] for site in sites)
        others = sum(site.evidence.counts.patients for site in sites) - events
        if len(sites) < FEWEST_SITES:
            return Pooled(len(sites), reason=TOO_FEW_TALLIES)
        if not any(s.evidence.counts.has_enough(k) for s in sites) and (
            min(events, others) < max(FEWEST_EVENTS, self.limit)
        ):
            return Pooled(len(sites), reason=TOO_FEW_IN_ALL)
        if measure == "observed_expected":
            found = binomial_meta_analysis(ratio_likelihoods(tallies), scale)
        elif measure == "intercept":
            known = [
                s.evidence.measures[key].value
                if s.evidence.counts.has_enough(k) and not one.under
                else None
                for s, one in zip(sites, tallies, strict=True)
            ]
            found = binomial_meta_analysis(intercept_likelihoods(tallies, known), scale)
        else:
            found = meta_analysis(_with_common_variance(sites, key), scale, bounds)
        return _publishable(found, measure, self._hides(self.assessed))

    def _hides(self, sites: list[EvaluatedSite]) -> bool:
        """Tell whether the events of any of these sites are hidden once they are published."""
        names = {site.name for site in sites}
        return any(s.evidence.counts.hides_events for s in self.sites if s.name in names)

    def pooled_sites(self, measure: str, outcome: int | None = None) -> set[str]:
        """Name the sites that a measure is pooled from, but for any whose presence would tell that
        its hidden count is ten."""
        if sites := self.of_any_size(measure, outcome):
            return {site.name for site in sites}
        key = self.key(measure, outcome)
        return {
            site.name
            for site in self.eligible(outcome)
            if site.evidence.measures[key].lower is not None or site.evidence.counts.hides_events
        }

    def of_any_size(self, measure: str, outcome: int | None) -> list[EvaluatedSite]:
        """Return the exact results of the sites that a measure is pooled from, or an empty list if
        it is pooled only from the `eligible` sites.

        Net benefit rises with the events, so it would be biased without the sites that have few.
        It needs their resamples, which a consortium does not have.
        """
        if measure not in (*FROM_TALLIES, "net_benefit") or self.resamples < FEWEST_RESAMPLES:
            return []
        key, names = self.key(measure, outcome), self.counted(outcome or 0)
        sites = [site for site in self.exact or self.sites if site.name in names]
        if measure in FROM_TALLIES:
            return sites
        each = [
            (site, site.evidence.draws.get(key)) for site in sites if not names[site.name].under
        ]
        sites = [site for site, draws in each if draws and np.isfinite(draws.values[0])]
        few = sum(site.name in self.small[outcome or 0] for site in sites)
        needed = not all(site.evidence.counts.has_enough(outcome) for site in sites)
        return sites if needed and not 0 < few < FEWEST_SITES else []

    @cached_property
    def differences_across(self) -> dict[str, dict[str, Pooled]]:
        """The meta-analysis of the paired differences from each other model, by its name."""
        sites, found = self._unpublished.eligible(), dict[str, dict[str, Pooled]]()
        for name in self.compared[1:]:
            each, found[name] = [site.comparisons[name].difference for site in sites], {}
            shown = {site.name: site.comparisons[name].difference for site in self.sites}
            hidden = each != [shown[site.name] for site in sites]
            for key in () if self.cross_fitted else POOLED_DIFFERENCES:
                span = MEASURES[key].range[1] - MEASURES[key].range[0]
                known = [difference[key] for difference in each if key in difference]
                pooled = meta_analysis(known, self.scale(key, paired=True), (-span, span))
                found[name][key] = _publishable(pooled, key, hidden)
        return found


def _publishable(found: Pooled, measure: str, hidden: bool) -> Pooled:
    """Round a result that rests on any `hidden` figure. In full, it would give so many equations
    for a site's exact estimate, and so for its count."""
    return found.rounded(max(3, MEASURES[measure].decimals)) if hidden else found


def _with_common_variance(sites: list[EvaluatedSite], key: str) -> list[Estimate]:
    """Return the sites' estimates of a mean over patients, with intervals from one variance for
    each patient. A small site's own would be least where it happens to have the fewest events."""
    each = [site.evidence.draws[key].values for site in sites]
    patients = np.array([site.evidence.counts.patients for site in sites])
    squares = [np.var(v[np.isfinite(v)]) for v in each] @ patients**2
    halves = Z * np.sqrt(squares / max((patients - 1).sum(), 1) / patients)
    return [Estimate(v[0], v[0] - half, v[0] + half) for v, half in zip(each, halves, strict=True)]


def _with_fair_weights(each: list[Estimate], sites: list[EvaluatedSite]) -> list[Estimate]:
    """Give the sites' net benefits one variance for each patient, if any has a far smaller one.

    A site with hardly any alarms has a net benefit near 0 and hardly any variance, so it would
    otherwise take all the weight.
    """
    values, variances = on_scale(each, AS_IT_IS)
    patients = np.array([site.evidence.counts.patients for site in sites])
    by_patient = (variances * patients)[np.isfinite(variances)]
    if not len(by_patient) or by_patient.min() > by_patient.mean() / MOST_UNEQUAL:
        return each
    halves = Z * np.sqrt(by_patient.mean() / patients)
    return [Estimate(v, v - half, v + half) for v, half in zip(values, halves, strict=True)]


def by_size(sites: list[EvaluatedSite]) -> list[EvaluatedSite]:
    """Return the sites from the one with the most patients down."""
    return sorted(sites, key=lambda site: (-site.evidence.counts.patients, site.name))
