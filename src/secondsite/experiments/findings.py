"""From trials' results to findings: each variant's measures, and their paired differences."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from secondsite.disclosure import Limits, shown
from secondsite.errors import listed
from secondsite.experiments.trials import Entry, Measures
from secondsite.learners.development import RunSites
from secondsite.metrics.bootstrap import Draws
from secondsite.metrics.estimate import Estimate
from secondsite.metrics.measures import MEASURES
from secondsite.metrics.publishing import HIDDEN, beside_small, beside_withheld
from secondsite.metrics.replicates import Finding, compare_over_seeds
from secondsite.notices import notice
from secondsite.sites.splits import TEST

RELATIVE = ("latent_mse", "ece", "vital_mse")  # their change is also given as a share
_BOUNDS = {"forgetting": (-1.0, 1.0)}  # a model's own measures are errors, which are never negative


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
