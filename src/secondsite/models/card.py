"""What every kind of model carries beside its weights."""

from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
from pydantic import AfterValidator

from secondsite.data.stays.stays import Target
from secondsite.evidence.calibration import Calibration
from secondsite.evidence.outcome import Outcome
from secondsite.evidence.recalibration import Calibrations, calibrated, risks_of


@dataclass(frozen=True)
class SeenSite:
    """A site whose rows shaped the model, so that it can never count as external."""

    name: str
    digest: str
    simulated: bool


@dataclass
class Card:
    split_seed: int
    outcome: Outcome = field(default_factory=Outcome)
    calibration: Calibrations = (Calibration(),)
    threshold: float | None = 0.5  # None for several classes or labels
    threshold_events: int = 0  # the tune patients with the event on whom it was chosen
    positive: str | None = None  # the word for the event, where labels are words
    step: float | None = None  # the hours between a twin's steps
    target: Target | None = None  # how its training labels were given
    sites: tuple[SeenSite, ...] = ()
    changes: tuple[str, ...] = ()  # pruning and recalibration since training, in words

    @property
    def simulated(self) -> bool:
        """Whether the model has learned from simulated data."""
        return any(site.simulated for site in self.sites)

    def risks(self, logits: np.ndarray) -> np.ndarray:
        """(N, K), from the head's logits (N, K)."""
        return risks_of(self.outcome.task, calibrated(logits, self.calibration))


def _sound(card: Card) -> Card:
    count, binary = len(card.outcome.names), card.outcome.task == "binary"
    if len(card.calibration) != count or (count != 1 if binary else count < 2):
        raise ValueError("its outcomes and their calibration do not match")
    if (card.threshold is None) == binary or not 0 <= (card.threshold or 0) <= 1:
        raise ValueError(f"its threshold is {card.threshold}")
    if card.step is not None and card.step <= 0:
        raise ValueError(f"its step is {card.step}")
    return card


StoredCard = Annotated[Card, AfterValidator(_sound)]  # as it is read from a model file
