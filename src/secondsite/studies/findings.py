"""From trials' results to findings: each variant's measures, and their paired differences."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from secondsite.evidence.bootstrap import Draws
from secondsite.evidence.replicates import Finding, compare_over_seeds
from secondsite.runs.cohort import Cohort
from secondsite.studies.design import Entry
from secondsite.studies.trial_results import TrialResult

RELATIVE = ("latent_mse", "ece", "vital_mse")  # their change is also given as a share


def findings(
    entries: Sequence[Entry], results: Mapping[str, TrialResult], cohort: Cohort
) -> Iterator[Finding]:
    """Yield the findings of one scenario, in which each variant is compared with the first.

    Within a seed, the orders and the sites are averaged.
    """
    found: dict[tuple[str, bool], dict[tuple[str, str], dict[int, list[Draws]]]]
    found = {
        heading: defaultdict(lambda: defaultdict(list)) for heading in _headings(entries, cohort)
    }
    for entry in entries:
        for site, measures in results[entry.key].sites.items():
            for heading in _headings_of(site, entry, cohort):
                for key, draws in measures.items():
                    found[heading][entry.variant, key][entry.trial.seed].append(draws)
    variants = list(dict.fromkeys(entry.variant for entry in entries))
    for (scored, unseen), cells in found.items():
        means = {cell: [_mean(one) for one in seeds.values()] for cell, seeds in cells.items()}
        for variant, key in sorted(means, key=lambda cell: variants.index(cell[0])):
            reference = None if variant == variants[0] else means.get((variants[0], key))
            where = entries[0].trial.scenario, scored, unseen, variant, key
            yield Finding(
                *where,
                *compare_over_seeds(means[variant, key], reference, relative=key in RELATIVE),
            )


def _headings(entries: Sequence[Entry], cohort: Cohort) -> list[tuple[str, bool]]:
    """Return the table's headings, with unseen sites first and each mean before its parts."""
    each = (
        heading
        for entry in entries
        for site in (*(s.name for s in cohort.external), entry.trial.left_out, *entry.trial.order)
        if site
        for heading in _headings_of(site, entry, cohort)
    )
    return sorted(dict.fromkeys(each), key=lambda heading: not heading[1])


def _headings_of(site: str, entry: Entry, cohort: Cohort) -> list[tuple[str, bool]]:
    """Return the headings under which a site's score counts, each with whether it was unseen."""
    if site == entry.trial.left_out:
        return [("the sites left out, on average", True), (f"{site}, left out", True)]
    if site not in entry.trial.order:
        return [(f"{site}, external", True)]
    own = (f"{site}, internal test", False)
    return (
        [("the internal tests, on average", False), own] if len(cohort.development) > 1 else [own]
    )


def _mean(each: Sequence[Draws]) -> Draws:
    undefined = (draws.reason for draws in each if np.isnan(draws.values[0]))
    return Draws(np.mean([draws.values for draws in each], axis=0), next(undefined, None))
