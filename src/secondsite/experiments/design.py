"""A study's single training runs, and which of them make up each variant."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import product

from secondsite.experiments.cohorts import arrangements
from secondsite.experiments.settings import (
    BACKBONE_SETTINGS,
    CalibrationKind,
    Method,
    Scenario,
    variant_of,
)
from secondsite.learners.development import Cohort
from secondsite.sites.site import Site
from secondsite.version import __version__


@dataclass(frozen=True)
class Trial:
    """One training run of a study."""

    scenario: str
    method: Method
    order: tuple[str, ...]
    left_out: str | None
    seed: int
    alone: int | None  # the index of the only fragment that it trains on, if it has only one

    @property
    def start(self) -> "Trial":
        """What trials have in common whose first visit is the same. That visit has no anchor."""
        return replace(self, method=replace(self.method, fisher=self.method.fisher and 0.0))


@dataclass(frozen=True)
class Entry:
    """One trial's part in a variant."""

    variant: str
    trial: Trial
    calibration: CalibrationKind
    key: str  # a hash of all that its result depends on


def entries(name: str, scenario: Scenario, cohort: Cohort) -> Iterator[Entry]:
    """Yield a scenario's entries seed by seed, so that an unfinished study has whole seeds."""
    variants = [variant_of(scenario, variant) for variant in scenario.variants]
    shaping = {"model", "fragments", "resamples", *BACKBONE_SETTINGS}
    data = [sorted(map(_identity, sites)) for sites in (cohort.development, cohort.external)]
    shared = json.dumps([__version__, sorted(scenario.model_dump(include=shaping).items()), data])
    for seed, plan, variant in product(scenario.seeds, arrangements(scenario, cohort), variants):
        order = tuple(sorted(plan.order)) if variant.alone or variant.method.pooled else plan.order
        for alone in range(len(order) * scenario.fragments) if variant.alone else [None]:
            trial = Trial(name, variant.method, order, plan.left_out, seed, alone)
            own = json.dumps([asdict(trial) | {"scenario": shared}, variant.calibration])
            key = hashlib.sha256(own.encode()).hexdigest()[:24]
            yield Entry(variant.name, trial, variant.calibration, key)


def _identity(site: Site) -> tuple[str, str, str]:
    """Return a site's name, its digest, and a hash of its split and its variables' roles."""
    roles = sorted(site.data.treatments)
    split = None if site.own_split is None else site.own_split.tolist()
    rest = hashlib.sha256(json.dumps([site.data.patients.to_list(), split, roles]).encode())
    rest.update(site.data.beyond_digest())
    return site.name, site.digest, rest.hexdigest()
