"""What a site tells the closing tour about its tune part: sums, and never a row."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
from pydantic import Field

from secondsite.evidence.recalibration import calibrated
from secondsite.evidence.special import log_softmax
from secondsite.evidence.utility import youden_gains
from secondsite.models.calibration import TuneRows
from secondsite.models.card import Card

BAND = 1 / 16  # the width of a band of logits
LAST_BAND = 1000

Count = Annotated[int, Field(ge=0, le=10**8)]
Finite = Annotated[float, Field(allow_inf_nan=False)]


@dataclass(frozen=True)
class Band:
    """The tune rows whose logit for one outcome is nearest to `place` × BAND."""

    outcome: Count
    place: Annotated[int, Field(ge=-LAST_BAND, le=LAST_BAND)]
    without_event: Count
    with_event: Count
    gain: Finite  # of an alarm at them all


@dataclass(frozen=True)
class TuneSums:
    """One site's sums.

    Counts by band are enough to calibrate an outcome by itself. Classes are calibrated together,
    so they get the log loss instead, with its gradient and Hessian in the slope and the intercepts.
    """

    events: tuple[Count, ...] = ()  # the patients with each outcome
    bands: tuple[Band, ...] = ()
    softmax: tuple[Finite, ...] = ()  # the loss, the gradient and the flattened Hessian

    @classmethod
    def of(cls, rows: TuneRows | None, card: Card) -> Self:
        if rows is None or not len(rows.labels):
            return cls()
        if card.outcome.task == "classes":
            return cls(rows.events_by_outcome, softmax=_softmax_sums(rows, card))
        bands = (band for k in range(rows.labels.shape[1]) for band in _bands(rows, k))
        return cls(rows.events_by_outcome, tuple(bands))

    def fits(self, card: Card) -> bool:
        """Return whether these could be the sums of a model with this card."""
        count, classes = len(card.outcome.names), card.outcome.task == "classes"
        terms = 1 + (count + 1) * (count + 2) if classes and self.events else 0
        known = all(band.outcome < count for band in self.bands)
        return len(self.events) in (0, count) and len(self.softmax) == terms and known


def _bands(rows: TuneRows, outcome: int) -> list[Band]:
    known = ~np.isnan(rows.labels[:, outcome])
    nearest = np.rint(rows.logits[known, outcome] / BAND).clip(-LAST_BAND, LAST_BAND)
    places, band = np.unique(nearest.astype(int), return_inverse=True)
    counts, events = np.bincount(band), np.bincount(band, rows.labels[known, outcome])
    gains = np.bincount(band, np.nan_to_num(rows.gains[known]))
    return [
        Band(outcome, int(place), int(count - event), int(event), float(gain))
        for place, count, event, gain in zip(places, counts, events, gains, strict=True)
    ]


def _softmax_sums(rows: TuneRows, card: Card) -> tuple[float, ...]:
    """Return the sums for a step of Newton's method from the card's calibration."""
    y, z = rows.labels.astype(np.float64), rows.logits
    p = np.exp(log_p := log_softmax(calibrated(z, card.calibration)))
    centred = z - (p * z).sum(1, keepdims=True)
    gradient = np.r_[((p - y) * z).sum(), (p - y).sum(0)]
    mixed = (p * centred).sum(0)
    hessian = np.block(
        [[(p * centred**2).sum(), mixed], [mixed[:, None], np.diag(p.sum(0)) - p.T @ p]]
    )
    return tuple(np.r_[-(y * log_p).sum(), gradient, hessian.ravel()].tolist())


def total(terms: Sequence[Sequence[float]]) -> np.ndarray:
    """Add up the sites' terms. Sorting them first makes even the rounding the same in any order."""
    return np.sort(np.array([own for own in terms if own], float), axis=0).sum(0)


def as_rows(sums: Sequence[TuneSums], outcomes: int, by_utility: bool) -> TuneRows:
    """Return rows, each at the centre of its band, that have the same sums as all these sites.

    The gains of alarms add up if they are utilities. Otherwise they are those of Youden's index
    for all the rows together.
    """
    counts, gains = Counter[tuple[int, int, int]](), dict[int, list[float]]()
    for band in (band for site in sums for band in site.bands):
        counts[band.outcome, band.place, 0] += band.without_event
        counts[band.outcome, band.place, 1] += band.with_event
        gains.setdefault(band.place, []).append(band.gain)
    keys = np.array(sorted(counts), int).reshape(-1, 3)
    outcome, place, label = keys.repeat([counts[key] for key in sorted(counts)], axis=0).T
    own = outcome[:, None] == np.arange(outcomes)
    worth = youden_gains(label)
    if by_utility:
        places, band_of_row, sizes = np.unique(place, return_inverse=True, return_counts=True)
        worth = (np.array([math.fsum(gains[at]) for at in places]) / sizes)[band_of_row]
    events = total([site.events for site in sums] + [(0,) * outcomes]).astype(int).tolist()
    labels, logits = np.where(own, label[:, None], np.nan), own * place[:, None] * BAND
    return TuneRows(labels, logits, worth, tuple(events))
