"""What a model chooses on a site's tune part as it leaves: calibration and the alarm threshold."""

import contextlib

from secondsite.data.tune_rows import ENOUGH_EVENTS, TuneRows
from secondsite.evidence.estimate import Undefined
from secondsite.evidence.recalibration import refit
from secondsite.evidence.utility import best_threshold
from secondsite.notices import notice
from secondsite.storage.card import Card

ENOUGH_PATIENTS = 20  # in a tune part, for early stopping to be trusted


def choose_on_tune(card: Card, tune: TuneRows, name: str, *, recalibrate: bool) -> None:
    """Unless an earlier site had more to go on."""
    if recalibrate and tune.events >= ENOUGH_EVENTS:
        with contextlib.suppress(Undefined):  # separable tune data: the risks stay as they are
            card.calibration = refit(card.outcome.task, tune.labels, tune.logits)
    if card.outcome.task != "binary":
        return
    if tune.events < ENOUGH_EVENTS:
        replaces = tune.events >= max(card.threshold_events, 1)
        kept = "is unchanged" if card.threshold_events else f"is a placeholder, {card.threshold}"
        notice(
            f"{name} has under {ENOUGH_EVENTS} tune patients with the event, "
            f"so the alarm threshold {'is rough' if replaces else kept}."
        )
        if not replaces:
            return
    card.threshold = best_threshold(tune.gains, card.risks(tune.logits)[:, 0])
    card.threshold_events = tune.events


def note_caution(name: str) -> None:
    notice(
        f"{name} has too little tune data to check its training, "
        "so it moves the model only by its share of all the data so far."
    )
