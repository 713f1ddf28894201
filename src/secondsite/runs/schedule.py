"""Which fragments a model visits, and in which order."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic

import numpy as np

from secondsite.data import splits
from secondsite.data.site import D, Site, SiteFragment
from secondsite.errors import InputError
from secondsite.models.base import PlannedVisit
from secondsite.models.options import TrainOptions
from secondsite.runs.cohort import Split


@dataclass(frozen=True)
class Schedule(Generic[D]):
    """The development sites in their parts, and the fragments that are visited in each round."""

    splits: list[Split[D]]
    fragments: list[SiteFragment[D]]
    tests: list[list[Site[D]]]  # for each fragment, the internal tests of the sites in it
    rounds: int

    def visits(self) -> list[PlannedVisit]:
        """Return every visit in order. A site's final visit is the last with its tune part."""
        following = [*(fragment.tune for fragment in self.fragments[1:]), None]
        last_round = [
            PlannedVisit(fragment, final=fragment.tune is not tune)
            for fragment, tune in zip(self.fragments, following, strict=True)
        ]
        earlier = [PlannedVisit(fragment, final=False) for fragment in self.fragments]
        return earlier * (self.rounds - 1) + last_round


def schedule(sites: Sequence[Site[D]], seed: int, options: TrainOptions) -> Schedule[D]:
    """Split each site with `seed`, and cut its training part into fragments or pool them all."""
    parts, count = [Split.of(site, seed) for site in sites], options.fragments
    fragments: list[SiteFragment[D]] = []
    tests: list[list[Site[D]]] = []
    for part in parts:
        whole = _whole(part)
        own = (
            [whole] if count == 1 or options.pooled else _cut(whole, part.site.source, seed, count)
        )
        fragments += own
        tests += [[part.test]] * len(own)
    if options.pooled and len(parts) > 1:
        fragments, tests = [_pooled(fragments)], [[part.test for part in parts]]
    return Schedule(parts, fragments, tests, options.rounds)


def _whole(part: Split[D]) -> SiteFragment[D]:
    site, train, unit = part.site, part.train.trainable(), part.train.unit
    if not len(train):
        raise InputError(
            f"None of the {len(site.data)} {unit}(s) of {site.source} is in the training "
            f"part. Add {unit}s, or leave the site out."
        )
    return SiteFragment(site.name, site.digest, train, part.tune.trainable())


def _cut(whole: SiteFragment[D], source: str, seed: int, count: int) -> list[SiteFragment[D]]:
    """Cut the training part by patient. The fragments share the site's tune part."""
    place = splits.fragment(whole.train.patients, seed, count)
    if len(np.unique(place)) < count:
        raise InputError(
            f"{source} has {whole.train.patients.n_unique():,} training patients, too few to "
            f"fill {count} fragments. Lower --fragments."
        )
    return [
        SiteFragment(
            f"{whole.name} {index + 1}/{count}",
            f"{whole.key}:{index + 1}/{count}",
            whole.train.select(place == index),
            whole.tune,
        )
        for index in range(count)
    ]


def _pooled(fragments: Sequence[SiteFragment[D]]) -> SiteFragment[D]:
    pool, key = fragments[0].train.pool, "+".join(fragment.key for fragment in fragments)
    train, tune = pool([f.train for f in fragments]), pool([f.tune for f in fragments])
    return SiteFragment("all sites pooled", key, train, tune)
