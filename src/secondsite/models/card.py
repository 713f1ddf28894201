"""The card: what every kind of model stores beside its weights."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
from pydantic import AfterValidator, TypeAdapter

from secondsite.data.site import Site
from secondsite.data.stays.stays import Target
from secondsite.evidence.calibration import Calibration
from secondsite.evidence.outcome import Outcome
from secondsite.evidence.recalibration import Calibrations, calibrated, risks_of
from secondsite.version import __version__

PLACEHOLDER_THRESHOLD = 0.5  # until one is chosen on tune data


@dataclass(frozen=True)
class SeenSite:
    """A site whose rows shaped the model, so that it can never count as external."""

    name: str
    digest: str
    simulated: bool


@dataclass
class Card:
    """What a model predicts, how its logits become risks and alarms, and what it learned from."""

    split_seed: int  # of the split of each development site into train, tune and test
    outcome: Outcome = field(default_factory=Outcome)
    calibration: Calibrations = (Calibration(),)
    threshold: float | None = PLACEHOLDER_THRESHOLD  # None for several classes or labels
    threshold_events: int = 0  # the tune patients with the event on whom it was chosen
    positive: str | None = None  # the word for the event, where labels are words
    step: float | None = None  # the hours between the steps of a stay
    target: Target | None = None  # how its training labels were given
    sites: tuple[SeenSite, ...] = ()
    changes: tuple[str, ...] = ()  # pruning and recalibration since training, in words

    @property
    def simulated(self) -> bool:
        """Whether the model has learned from simulated data."""
        return any(site.simulated for site in self.sites)

    def risks(self, logits: np.ndarray) -> np.ndarray:
        """Return the calibrated (N, K) risks for the model's (N, K) logits."""
        return risks_of(self.outcome.task, calibrated(logits, self.calibration))

    def reset_calibration(self) -> None:
        """Give each outcome a calibration that changes nothing. Only a binary one has alarms."""
        self.calibration = (Calibration(),) * len(self.outcome.names)
        self.threshold = PLACEHOLDER_THRESHOLD if self.outcome.task == "binary" else None

    def add_sites(self, sites: Sequence[Site]) -> None:
        """Record that these sites' rows have shaped the model."""
        seen = [SeenSite(site.name, site.digest, site.simulated) for site in sites]
        self.sites = tuple(dict.fromkeys([*self.sites, *seen]))

    def add_change(self, change: str, sites: Sequence[Site]) -> None:
        """Record, in words, a change since training that was fitted on these sites."""
        self.changes += (change,)
        self.add_sites(sites)

    def export_metadata(self) -> dict[str, str]:
        """Return the metadata that an exported model of any kind carries."""
        return {
            "outcome": json.dumps({**vars(self.outcome), "positive": self.positive}),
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
    if (card.threshold is None) == binary or not 0 <= (card.threshold or 0) <= 1:
        raise ValueError(f"its threshold is {card.threshold}")
    if card.step is not None and card.step <= 0:
        raise ValueError(f"its step is {card.step}")
    return card


StoredCard = Annotated[Card, AfterValidator(_checked)]  # a card that is checked as it is read


def stored_card(details: object) -> Card:
    """Return the card in a model file's JSON, or raise `ValueError` if it is not sound."""
    return TypeAdapter(StoredCard).validate_python(details)
