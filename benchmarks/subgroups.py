"""Pooled subgroups: the coverage of their differences, and how often the summary names a group.

subgroups.py [REPEATS]

All the data is simulated.
"""

import sys
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from secondsite.metrics.measures import measure
from secondsite.metrics.pooled_subgroups import WITHIN_SITES, PooledSubgroups, pooled_groups
from secondsite.metrics.sample import Grouping, Outcome, Sample
from secondsite.metrics.validation import Validation
from secondsite.report.subgroups import subgroup_cautions

RESAMPLES, LIMIT, SITES = 400, 11, 4
SHARES = np.array([0.12, 0.2, 0.7, 0.75])  # of each site's patients who are in the group "yes"


class Case(NamedTuple):
    """Each shift is that of the true risk's logit."""

    name: str
    patients: int
    everyone: float = 0.0
    by_site: float = 0.0  # at the two sites where the group is common
    shift: float = 0.0  # in the group
    tilt: float = 0.0  # added to the true slope in the group
    rows: int = 1  # of each patient; they may lie in different bands of age


CASES = [
    Case("no fault", 800),
    Case("no fault", 4000),
    Case("no fault, three rows each", 800, rows=3),
    Case("all risks too low", 4000, everyone=0.5),
    Case("risks too low at two sites", 4000, by_site=0.7),
    Case("risks too low in the group", 800, shift=0.7),
    Case("risks too low in the group", 4000, shift=0.7),
    Case("ranks worse in the group", 4000, tilt=-0.5),
]


def cohort(rng, case, size):
    patient = np.arange(size).repeat(case.rows)
    site = rng.integers(SITES, size=size)[patient]
    group = rng.random(size)[patient] < SHARES[site]
    z = rng.normal(0, 1, size)[patient] + rng.normal(0, 0.3, len(patient))
    shift = case.everyone + case.by_site * (site > 1) + group * (case.shift + case.tilt * z)
    label = rng.random(size)[patient] < expit(z - 2 + shift)
    groups = {
        "group": Grouping(("no", "yes"), group * 1),
        "sex": Grouping(("f", "m"), rng.integers(2, size=size)[patient]),
        "age": Grouping(tuple("abcd"), rng.integers(4, size=len(patient))),
    }
    risks, seed = expit(z - 2)[:, None], int(rng.integers(2**32))
    return Sample(Outcome(), label[:, None] * 1.0, risks, patient, groups=groups, seed=seed), site


def true_differences(rng, case):
    """Return "yes" against "no" in two million patients."""
    sample, _ = cohort(rng, case._replace(rows=1), 2_000_000)
    no, yes = (measure(sample.select(sample.groups["group"].of_row == k), 0) for k in (0, 1))
    auroc, ratio, slope = ((yes[key].values[0], no[key].values[0]) for key in WITHIN_SITES)
    return np.array([np.subtract(*auroc), np.divide(*ratio), np.subtract(*slope)])


def main(repeats=200):
    print(f"Coverage of {WITHIN_SITES}, pooled and within sites; named, and without a doubt")
    for case in CASES:
        rng, covered, named = np.random.default_rng(0), [], []
        truth = true_differences(rng, case)
        within = truth if case.shift or case.tilt else [0, 1, 0]
        for _ in range(repeats):
            sample, site = cohort(rng, case, case.patients)
            by = {c: pooled_groups(sample, site, c, {}, RESAMPLES, LIMIT) for c in sample.groups}
            # The truth is that of "yes" against "no". Bands of age never differ.
            group, wanted = by["group"][1], [*truth, *within]
            if case.rows > 1:
                group, wanted = next(g for g in by["age"] if g.reference), [0, 1, 0] * 2
            if group.reference:
                found = [
                    each[k] for each in (group.difference, group.within_sites) for k in WITHIN_SITES
                ]
                pairs = zip(found, wanted, strict=True)
                covered.append([np.nan if e.lower is None else not e.excludes(x) for e, x in pairs])
            pool = PooledSubgroups(tuple("wxyz"), False, by)
            said = subgroup_cautions(Validation(Outcome(), [], None, 0, pooled_subgroups=[pool]))
            named.append([bool(said), any("between sites" not in text for text in said)])
        shares = (100 * np.nanmean(each, 0) for each in (covered, named))
        print(case.name, case.patients, *(one.round(1) for one in shares), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
