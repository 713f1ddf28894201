"""The fragments that a model visits, and its scores on the way."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic

import numpy as np

from secondsite.data import splits
from secondsite.data.site import D, Site, SiteFragment
from secondsite.errors import InputError
from secondsite.evidence.estimate import Estimate
from secondsite.evidence.measures import measure
from secondsite.models.base import Model, predictions_at
from secondsite.report.training import VisitScores
from secondsite.runs.cohort import Split


@dataclass
class Itinerary(Generic[D]):
    """The fragments in the order of their visits, and the internal tests of each one's sites."""

    fragments: list[SiteFragment[D]]
    tests: list[list[Site[D]]]
    history: list[VisitScores] = field(default_factory=list)

    @classmethod
    def of(cls, parts: Sequence[Split[D]], seed: int, count: int, pooled: bool) -> "Itinerary[D]":
        """`count` fragments for each site; or if `pooled`, one for all."""
        unit, pool = parts[0].train.unit, parts[0].train.pool
        plan = cls([], [])
        for part in parts:
            site, train, tune = part.site, part.train.trainable(), part.tune.trainable()
            if not len(train):
                raise InputError(
                    f"None of the {len(site.data)} {unit}(s) of {site.source} is in the training "
                    f"part. Add {unit}s, or leave the site out."
                )
            whole = SiteFragment(site.name, site.digest, train, tune)
            pieces = [whole] if count == 1 or pooled else _cut(whole, site.source, seed, count)
            plan.fragments += pieces
            plan.tests += [[part.test]] * len(pieces)
        if not pooled or len(parts) == 1:
            return plan
        train, tune = (
            pool([f.train for f in plan.fragments]),
            pool([f.tune for f in plan.fragments]),
        )
        key = "+".join(part.site.digest for part in parts)
        return cls([SiteFragment("all sites pooled", key, train, tune)], [[p.test for p in parts]])

    def record(self, model: Model, rounds: int) -> None:
        """Score the sites visited so far, on leaving a fragment."""
        done = len(self.history)
        lap, place = divmod(done, len(self.fragments))
        visited = {test.name: test for tests in self.tests[: done + 1] for test in tests}
        after = self.fragments[place].name + f", round {lap + 1}" * (rounds > 1)
        self.history.append(VisitScores(after, {n: _glance(model, t) for n, t in visited.items()}))


def _cut(whole: SiteFragment[D], source: str, seed: int, count: int) -> list[SiteFragment[D]]:
    piece = splits.fragment(whole.train.patients, seed, count)
    if len(np.unique(piece)) < count:
        raise InputError(
            f"{source} has {whole.train.patients.n_unique():,} training patients, too few to "
            f"fill {count} fragments. Lower --fragments."
        )
    return [
        SiteFragment(
            f"{whole.name} {index + 1}/{count}",
            f"{whole.key}:{index + 1}/{count}",
            whole.train.select(piece == index),
            whole.tune,
        )
        for index in range(count)
    ]


def _glance(model: Model, test: Site) -> dict[str, Estimate]:
    predictions = predictions_at(test, model.card, model.logits(test.data))
    draws = measure(predictions.samples([test.name])[test.name].scorable(), resamples=0)
    return {key: draws[key].estimate() for key in ("auroc", "observed_expected") if key in draws}
