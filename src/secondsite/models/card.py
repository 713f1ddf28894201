"""The card: what every kind of model stores beside its weights."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Self

import numpy as np
from pydantic import AfterValidator, Field, TypeAdapter

from secondsite.data.site import Site
from secondsite.data.splits import TEST
from secondsite.data.stays.stays import Step, Target
from secondsite.data.tables.durations import UNITS
from secondsite.disclosure import Limits
from secondsite.evidence.calibration import Calibration
from secondsite.evidence.outcome import Outcome
from secondsite.evidence.recalibration import Calibrations, calibrated, risks_of
from secondsite.evidence.shrinkage import Spread
from secondsite.version import __version__

PLACEHOLDER_THRESHOLD = 0.5  # until one is chosen on tune data

Count = Annotated[int, Field(ge=0, le=10**12)]


@dataclass(frozen=True)
class SeenSite:
    """A site whose rows shaped the model, so that it can never count as external."""

    name: str
    digest: str
    simulated: bool
    # The labelled patients that training could use, and those of them with each outcome. The count
    # is 0 for a site of pruning or recalibration, and None in a file that did not record it.
    patients: Count | None = None
    events: tuple[Count, ...] = ()
    whole: bool = False  # whether training used its test part too

    @classmethod
    def trained_at(cls, site: Site, seed: int, whole: bool) -> Self:
        labels, used = site.data.unit_labels(), whole | (site.part_of_units(seed) != TEST)
        patients, *events = (
            site.data.patients.filter(used & chosen).n_unique()
            for chosen in (~np.isnan(labels).all(1), *(labels == 1).T)
        )
        return cls(site.name, site.digest, site.simulated, patients, tuple(events), whole)


@dataclass
class Card:
    """What a model predicts, how its logits become risks and alarms, and what it learned from."""

    split_seed: int  # of the split of each development site into train, tune and test
    outcome: Outcome = field(default_factory=Outcome)
    calibration: Calibrations = (Calibration(),)
    threshold: float | None = PLACEHOLDER_THRESHOLD  # None for several classes or labels
    threshold_events: int = 0  # the tune patients with the event on whom it was chosen
    positive: str | None = None  # the word for the event, where labels are words
    step: Step | None = None  # the hours between the steps of a stay, or "visit"
    target: Target | None = None  # how its training labels were given
    sites: tuple[SeenSite, ...] = ()
    changes: tuple[str, ...] = ()  # pruning and recalibration since training, in words
    spread: tuple[
        Spread, ...
    ] = ()  # of each outcome's calibration, if cross-validation measured it
    # The strictest of its sites' limits. A file of format version 1 has none: it kept no such rule.
    limits: Limits | None = None

    @property
    def simulated(self) -> bool:
        """Whether the model has learned from simulated data."""
        return any(site.simulated for site in self.sites)

    @property
    def spreads(self) -> tuple[Spread, ...]:
        """How far each outcome's calibration is off at a new site: as measured, or as is usual."""
        return self.spread or (Spread(),) * len(self.outcome.names)

    def risks(self, logits: np.ndarray) -> np.ndarray:
        """Return the calibrated (N, K) risks for the model's (N, K) logits."""
        return risks_of(self.outcome.task, calibrated(logits, self.calibration))

    def reset_calibration(self) -> None:
        """Give each outcome a calibration that changes nothing. Only a binary one has alarms."""
        self.calibration = (Calibration(),) * len(self.outcome.names)
        self.threshold = PLACEHOLDER_THRESHOLD if self.outcome.task == "binary" else None

    def adopt_limits(self, sites: Sequence[Site]) -> None:
        """Keep the strictest of its own limits and those of these sites, which it learns from."""
        earlier = [self.limits] if self.limits else []
        self.limits = Limits.strictest([*earlier, *(site.data.limits for site in sites)])

    def add_sites(self, sites: Sequence[Site], *, whole: bool = False) -> None:
        """Record that the model was trained at these sites, on their test parts too if `whole`."""
        known = {(seen.name, seen.digest): seen for seen in self.sites}
        for site in sites:
            before = known.get((site.name, site.digest))
            if not (before and before.whole):
                known[site.name, site.digest] = SeenSite.trained_at(site, self.split_seed, whole)
        self.sites = tuple(known.values())

    def add_change(self, change: str, sites: Sequence[Site]) -> None:
        """Record, in words, a change since training that was fitted on these sites."""
        self.changes += (change,)
        self.adopt_limits(sites)
        known = {(seen.name, seen.digest) for seen in self.sites}
        new = (site for site in sites if (site.name, site.digest) not in known)
        self.sites += tuple(SeenSite(site.name, site.digest, site.simulated, 0) for site in new)

    def export_metadata(self) -> dict[str, str]:
        """Return the metadata that an exported model of any kind carries."""
        return {
            "outcome": json.dumps({**vars(self.outcome), "positive": self.positive}),
            **({"risk_of": self.target.words} if self.target and self.target.horizon else {}),
            "threshold": json.dumps(self.threshold),
            "simulated": json.dumps(self.simulated),
            "made_by": f"secondsite {__version__}. Research software, not a medical device.",
        }

    def has_seen(self, digest: str) -> bool:
        """Return whether the model has learned from the site whose data has this digest."""
        return any(site.digest == digest for site in self.sites)


def _checked(card: Card) -> Card:
    """Raise `ValueError` for a stored card that no training could have made."""
    count, binary = len(card.outcome.names), card.outcome.task == "binary"
    if len(card.calibration) != count or (count != 1 if binary else count < 2):
        raise ValueError("its outcomes and their calibration do not match")
    if len(card.spread) not in (0, count) or any(
        len(s.events) not in (0, count) for s in card.sites
    ):
        raise ValueError("its outcomes and their counts or spreads do not match")
    if (card.threshold is None) == binary or not 0 <= (card.threshold or 0) <= 1:
        raise ValueError(f"its threshold is {card.threshold}")
    if isinstance(card.step, float) and card.step <= 0:
        raise ValueError(f"its step is {card.step}")
    if (target := card.target) and (
        target.time_unit not in ("", *UNITS) or (target.horizon or 1) <= 0
    ):
        raise ValueError("its horizon is not a time")
    return card


StoredCard = Annotated[Card, AfterValidator(_checked)]  # a card that is checked as it is read


def stored_card(details: object) -> Card:
    """Return the card in a model file's JSON, or raise `ValueError` if it is not sound."""
    return TypeAdapter(StoredCard).validate_python(details)
