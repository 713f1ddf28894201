"""From trials' results to findings: each variant's measures, and their paired differences.

The intervals allow for both the seed of training and the sampling of patients.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import scipy

from secondsite.disclosure import Limits, shown
from secondsite.errors import listed
from secondsite.experiments.trials import Entry, Measures
from secondsite.learners.development import RunSites
from secondsite.metrics.bootstrap import LEVEL, Draws
from secondsite.metrics.estimate import Estimate
from secondsite.metrics.measures import MEASURES
from secondsite.metrics.publishing import HIDDEN, beside_small, beside_withheld
from secondsite.notices import notice
from secondsite.sites.splits import TEST

RELATIVE = ("latent_mse", "ece", "vital_mse")  # their change is also given as a share
_BOUNDS = {"forgetting": (-1.0, 1.0)}  # a model's own measures are errors, which are never negative
UNBOUNDED = -np.inf, np.inf


@dataclass(frozen=True)
class Finding:
    """One measure of one variant of a study."""

    scenario: str
    scored: str
    unseen: bool
    variant: str
    measure: str
    value: Estimate
    difference: Estimate | None  # from the scenario's first variant
    change: Estimate | None  # the difference as a share of that variant's value


def report_limit(cohort: RunSites) -> int:
    """Return the count under which the findings at these sites hide patients."""
    sites = *cohort.development, *cohort.external
    return Limits.strictest(site.data.limits for site in sites).min_cell_count


def findings(
    entries: Sequence[Entry], results: Mapping[str, Measures], cohort: RunSites
) -> Iterator[Finding]:
    """Yield the findings of one scenario, in which each variant is compared with the first.

    Within a seed, the orders and the sites are averaged. A site at which any variant or seed lacks
    a measure is left out of that measure's average, so that all are averaged over the same sites.
    """
    found: dict[tuple[str, bool], dict[tuple[str, str], dict[int, list[tuple[str, Draws]]]]]
    found = {
        heading: defaultdict(lambda: defaultdict(list)) for heading in _headings(entries, cohort)
    }
    for entry in entries:
        for site, measures in results[entry.key].items():
            for heading in _headings_of(site, entry, cohort):
                for key, draws in measures.items():
                    found[heading][entry.variant, key][entry.trial.seed].append((site, draws))
    limit = report_limit(cohort)
    sizes = _small_sites(entries, cohort, limit)
    variants = list(dict.fromkeys(entry.variant for entry in entries))
    for (scored, unseen), cells in found.items():
        lacking = _sites_to_leave_out(cells, scored)
        means = {
            cell: [
                _mean([d for site, d in of_seed if site not in lacking[cell[1]]])
                for of_seed in seeds.values()
            ]
            for cell, seeds in cells.items()
        }
        for variant, key in sorted(means, key=lambda cell: variants.index(cell[0])):
            reference = None if variant == variants[0] else means.get((variants[0], key))
            where = entries[0].trial.scenario, scored, unseen, variant, key
            bounds = MEASURES[key].range if key in MEASURES else _BOUNDS.get(key, (0, np.inf))
            each = compare_over_seeds(
                means[variant, key], reference, relative=key in RELATIVE, bounds=bounds
            )
            names = {site for scores in cells[variant, key].values() for site, _ in scores}
            few = [sizes[site, unseen] for site in names if (site, unseen) in sizes]
            value, difference, change = (
                _publishable(key, estimate, few, len(names), limit)
                if estimate and few
                else estimate
                for estimate in each
            )
            yield Finding(*where, value or each[0], difference, change)


def _small_sites(
    entries: Sequence[Entry], cohort: RunSites, limit: int
) -> dict[tuple[str, bool], int]:
    """Return the patients of each site that has a small count with any seed, by its name and by
    whether it is scored whole, as an unseen site is."""
    found: dict[tuple[str, bool], int] = {}
    seeds = {entry.trial.seed for entry in entries}
    for site in (*cohort.development, *cohort.external):
        labels, patients = site.data.unit_labels(), site.data.patients
        labelled = ~np.isnan(labels).all(1)
        parts = [(False, labelled & (site.part_of_units(seed) == TEST)) for seed in seeds]
        for whole, units in [(True, labelled), *parts]:
            size = patients.filter(units).n_unique()
            events = (patients.filter(units & (column == 1)).n_unique() for column in labels.T)
            if any(isinstance(shown(count, limit, size), str) for count in events):
                found[site.name, whole] = min(size, found.get((site.name, whole), size))
    return found


def _publishable(key: str, estimate: Estimate, few: list[int], sites: int, limit: int) -> Estimate:
    """Return a mean over `sites`, of which some have a small count and the patients in `few`."""
    if key not in MEASURES and key != "forgetting":  # an error of forecasts, which counts no event
        return estimate if sum(few) >= limit or len(few) < sites - 1 else HIDDEN
    if sites > 1:
        return beside_withheld(key, estimate, len(few) < sites)
    return beside_small(estimate, few[0] if key == "auroc" else 0, limit)


def _sites_to_leave_out(
    cells: Mapping[tuple[str, str], Mapping[int, list[tuple[str, Draws]]]], heading: str
) -> dict[str, set[str]]:
    """Return, by measure, the sites that lack it in any trial, unless that leaves a trial none."""
    scores = defaultdict[str, list[list[tuple[str, Draws]]]](list)
    for (_, key), seeds in cells.items():
        scores[key] += seeds.values()
    found = {}
    for key, each in scores.items():
        lacking = {site for of_seed in each for site, draws in of_seed if np.isnan(draws.values[0])}
        found[key] = (
            lacking if all({site for site, _ in of_seed} - lacking for of_seed in each) else set()
        )
    if short := [key for key, sites in found.items() if sites]:
        notice(
            f"For {heading}, {listed(short, 12)} could not be measured at some of "
            f"{listed(sorted(set().union(*found.values())))}. Each is averaged over the others."
        )
    return found


def _headings(entries: Sequence[Entry], cohort: RunSites) -> list[tuple[str, bool]]:
    """Return the table's headings, with unseen sites first and each mean before its parts."""
    each = (
        heading
        for entry in entries
        for site in (*(s.name for s in cohort.external), entry.trial.left_out, *entry.trial.order)
        if site
        for heading in _headings_of(site, entry, cohort)
    )
    return sorted(dict.fromkeys(each), key=lambda heading: not heading[1])


def _headings_of(site: str, entry: Entry, cohort: RunSites) -> list[tuple[str, bool]]:
    """Return the headings under which a site's score counts, each with whether it was unseen."""
    if site == entry.trial.left_out:
        return [("the sites left out, on average", True), (f"{site}, left out", True)]
    if site not in entry.trial.order:
        return [(f"{site}, external", True)]
    internal = (f"{site}, internal test", False)
    return (
        [("the internal tests, on average", False), internal]
        if len(cohort.development) > 1
        else [internal]
    )


def _mean(each: Sequence[Draws]) -> Draws:
    if len(each) == 1:
        return each[0]
    undefined = (draws.reason for draws in each if np.isnan(draws.values[0]))
    values, few = np.mean([draws.values for draws in each], axis=0), all(d.unreliable for d in each)
    return Draws(values, next(undefined, None), few)


def compare_over_seeds(
    seeds: Sequence[Draws],
    reference: Sequence[Draws] | None,
    *,
    relative: bool,
    bounds: tuple[float, float] = UNBOUNDED,
) -> tuple[Estimate, Estimate | None, Estimate | None]:
    """Return a measure's mean over seeds, and its difference and relative change from a reference.

    The reference has the same seeds and resamples. Without one, the last two are None, and the
    change is also None unless `relative` is true. `bounds` is the measure's range.
    """
    if reference is None:
        return over_seeds(seeds, bounds), None, None
    pairs = list(zip(seeds, reference, strict=True))
    change = None
    if relative:
        with np.errstate(divide="ignore", invalid="ignore"):
            logs = [replace(a - b, values=np.log(a.values / b.values)) for a, b in pairs]
        ratio = over_seeds(logs)
        ends = (
            None if x is None else float(np.expm1(x))
            for x in (ratio.value, ratio.lower, ratio.upper)
        )
        change = Estimate(next(ends), next(ends), next(ends), ratio.reason)
    span = bounds[1] - bounds[0]
    return over_seeds(seeds, bounds), over_seeds([a - b for a, b in pairs], (-span, span)), change


def over_seeds(seeds: Sequence[Draws], bounds: tuple[float, float] = UNBOUNDED) -> Estimate:
    """Return the mean over seeds, with a Student's t interval.

    Its variance is the variance of the mean over resamples of patients, plus the variance between
    seeds divided by their number. The degrees of freedom are Satterthwaite's, because a few seeds
    estimate the second part poorly. The interval is cut off at the `bounds`.

    With few events, it spans the seeds' exact or score intervals, if they all have one.
    """
    values = np.array([draws.values for draws in seeds])
    if len(undefined := np.flatnonzero(~np.isfinite(values[:, 0]))):
        return Estimate(None, reason=seeds[undefined[0]].reason or "it is undefined for a seed")
    means = Draws(values.mean(0), unreliable=any(draws.unreliable for draws in seeds))
    value, skipped = float(means.values[0]), means.estimate().skipped
    if len(exact := [draws.limits for draws in seeds if draws.limits]) == len(seeds):
        return Estimate(value, float(np.min(exact)), float(np.max(exact)))
    if not len(means.resampled):
        return Estimate(value, skipped=skipped)
    patients = means.resampled.var(ddof=1)
    between = values[:, 0].var(ddof=1) / len(values) if len(values) > 1 else 0.0
    freedom = (len(values) - 1) * ((patients + between) / between) ** 2 if between else np.inf
    half = float(scipy.stats.t.ppf((1 + LEVEL) / 2, freedom) * np.sqrt(patients + between))
    if value and half < 1e-12 * abs(value):
        return Estimate(value, skipped=skipped)
    lower, upper = np.clip([value - half, value + half], *bounds).tolist()
    return Estimate(value, lower, upper, skipped=skipped)
