"""Which fragments a model visits, and in which order."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, Self

import numpy as np

from secondsite.errors import InputError, listed
from secondsite.learners.abilities import Summable
from secondsite.learners.base import Learner, PlannedVisit
from secondsite.learners.development import Split
from secondsite.learners.options import TrainOptions
from secondsite.notices import notice
from secondsite.sites import splits
from secondsite.sites.site import D, Site, SiteFragment


@dataclass(frozen=True)
class Schedule(Generic[D]):
    """The development sites in their parts, and the fragments that are visited in each round."""

    splits: list[Split[D]]
    sites: list[SiteFragment[D]]  # each site whole, even one with nothing to train on
    fragments: list[SiteFragment[D]]
    tests: list[list[Site[D]]]  # for each fragment, the internal tests of the sites in it
    rounds: int
    at_once: bool  # whether one visit takes in all the fragments

    def require_training(self) -> Self:
        """Tell of the sites that have nothing to train on, and refuse a run that has no other."""
        pairs = zip(self.splits, self.sites, strict=True)
        if idle := [part.site for part, whole in pairs if not len(whole.train)]:
            unit, names = idle[0].data.unit, listed(site.name for site in idle)
            if len(idle) == len(self.sites):
                raise InputError(
                    f"None of the {len(idle[0].data)} {unit}(s) of {idle[0].source} is in the "
                    f"training part. Add {unit}s, or leave the site out."
                )
            notice(f"These sites have no {unit} in their training part: {names}.")
        return self

    def visits(self) -> list[PlannedVisit]:
        """Return every visit in order. A site's final visit is the last with its tune part."""
        if self.at_once:
            return [PlannedVisit(self.fragments[0], others=self.fragments[1:])]
        following = [*(fragment.tune for fragment in self.fragments[1:]), None]
        last_round = [
            PlannedVisit(fragment, final=fragment.tune is not tune)
            for fragment, tune in zip(self.fragments, following, strict=True)
        ]
        earlier = [PlannedVisit(fragment, final=False) for fragment in self.fragments]
        return earlier * (self.rounds - 1) + last_round


def rounds_for(kind: type[Learner], options: TrainOptions) -> int:
    """Return the rounds that a model of this kind makes."""
    return options.rounds if kind.forgets else 1


def schedule(
    kind: type[Learner], sites: Sequence[Site[D]], seed: int, options: TrainOptions
) -> Schedule[D]:
    """Split each site with `seed`, and cut its training part into fragments or pool them all."""
    return schedule_of(
        kind, [Split.of(site, seed) for site in sites], seed, options
    ).require_training()


def schedule_of(
    kind: type[Learner], parts: list[Split[D]], seed: int, options: TrainOptions
) -> Schedule[D]:
    """Do as `schedule` does, for sites that are split already and may all be idle."""
    count = options.fragments
    wholes = [
        SiteFragment(p.site.name, p.site.digest, p.train.trainable(), p.tune.trainable())
        for p in parts
    ]
    fragments: list[SiteFragment[D]] = []
    tests: list[list[Site[D]]] = []
    for part, whole in zip(parts, wholes, strict=True):
        if not len(whole.train):
            continue
        own = (
            [whole] if count == 1 or options.pooled else _cut(whole, part.site.source, seed, count)
        )
        fragments += own
        tests += [[part.test]] * len(own)
    if options.pooled and len(parts) > 1:
        fragments, tests = [SiteFragment.pooled(wholes)], [[part.test for part in parts]]
    return Schedule(
        parts, wholes, fragments, tests, rounds_for(kind, options), issubclass(kind, Summable)
    )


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
