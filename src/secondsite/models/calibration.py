"""The rows on which a calibration and an alarm threshold are chosen."""

import contextlib
from dataclasses import dataclass

import numpy as np

from secondsite.data.site import Data
from secondsite.evidence.estimate import Undefined
from secondsite.evidence.recalibration import refit
from secondsite.evidence.utility import best_threshold
from secondsite.models.card import Card
from secondsite.notices import notice

MIN_TUNE_EVENTS = 20  # patients with the event, to replace a calibration or a threshold


@dataclass(frozen=True)
class TuneRows:
    labels: np.ndarray  # (N, K), as are the logits
    logits: np.ndarray
    gains: np.ndarray  # (N,) of an alarm
    events: int  # patients with the event, or with the rarest of several outcomes

    @classmethod
    def of(cls, tune: Data, logits: np.ndarray) -> "TuneRows":
        """The rows that have a label."""
        labels, patients = tune.label_matrix, tune.keys()["patient"]
        known = ~np.isnan(labels).all(1)
        events = min(patients.filter(column == 1).n_unique() for column in labels.T)
        gains = tune.pooled_alarm_gains([tune])
        return cls(labels[known], logits[known], gains, events)


MIN_TUNE_PATIENTS = 20  # in a tune part, for early stopping to be trusted


def choose_on_tune(card: Card, tune: TuneRows, name: str, *, recalibrate: bool) -> None:
    """Unless an earlier site had more to go on."""
    if recalibrate and tune.events >= MIN_TUNE_EVENTS:
        with contextlib.suppress(Undefined):  # separable tune data: the risks stay as they are
            card.calibration = refit(card.outcome.task, tune.labels, tune.logits)
    if card.outcome.task != "binary":
        return
    if tune.events < MIN_TUNE_EVENTS:
        replaces = tune.events >= max(card.threshold_events, 1)
        kept = "is unchanged" if card.threshold_events else f"is a placeholder, {card.threshold}"
        notice(
            f"{name} has under {MIN_TUNE_EVENTS} tune patients with the event, "
            f"so the alarm threshold {'is rough' if replaces else kept}."
        )
        if not replaces:
            return
    card.threshold = best_threshold(tune.gains, card.risks(tune.logits)[:, 0])
    card.threshold_events = tune.events


def note_small_tune_part(name: str) -> None:
    notice(
        f"{name} has too little tune data to check its training, "
        "so it moves the model only by its share of all the data so far."
    )
