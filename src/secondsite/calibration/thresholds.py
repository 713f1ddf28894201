"""Choose the threshold of an alarm from totals over narrow bands of the logit.

A threshold halfway between two patients' risks would tell which two rows have just those risks. So
it lies between two bands, with enough patients between it and each other candidate.
"""

from dataclasses import dataclass

import numpy as np
import scipy

from secondsite.calibration.calibrator import DECIMALS, Calibrations, calibrated
from secondsite.metrics.sums import SortedKeys, Totals, histogram, summed

BAND = 1 / 256  # the width of a band
BITS = 14  # of the number of a band
FINEST_SHARE = 1 / 256  # of the rows; bands with fewer are not divided


@dataclass
class Bands:
    """What one site adds to the choice of a threshold."""

    labels: np.ndarray  # (N, 1)
    logits: np.ndarray  # (N, 1) before calibration
    gains: np.ndarray  # (N,) what an alarm at each row is worth
    patient: np.ndarray  # (N,) a number for each row's patient
    limit: int  # up to which the patients in a range of bands are counted

    @summed
    def sort_into_bands(self, calibration: Calibrations) -> np.ndarray:
        bands = np.rint(calibrated(self.logits, calibration)[:, 0] / BAND) + 2 ** (BITS - 1)
        self._bands = bands.clip(0, 2**BITS - 1).astype(np.int64)
        order = np.argsort(self._bands)
        self._sorted = SortedKeys(self._bands[order], self.patient[order])
        return np.empty(0)

    @summed
    def count(self, starts: np.ndarray, width: int) -> np.ndarray:
        return self._sorted.count(starts, width, self.limit)

    @summed
    def between(self, cuts: np.ndarray) -> np.ndarray:
        """Return the rows without the event, those with it, and the gain of alarms at them all."""
        place, labels = np.digitize(self._bands, cuts), self.labels[:, 0]
        each = 1 - labels, labels, np.nan_to_num(self.gains)
        return np.array([np.bincount(place, weights, len(cuts) + 1) for weights in each])


def best_threshold(
    totals: Totals, calibration: Calibrations, limit: int, *, youden: bool
) -> float | None:
    """Return the threshold that gains most, or None if none has `limit` patients on either side.

    `totals` adds up the sites' `Bands`. With `youden`, the gain is Youden's index of all the rows.
    """
    totals(Bands.sort_into_bands, calibration)

    def count(starts: np.ndarray, width: int) -> np.ndarray:
        return totals(Bands.count, starts, width)

    if not len(cuts := histogram(count, 1, BITS, limit, FINEST_SHARE).cuts):
        return None
    others, events, gains = totals(Bands.between, cuts)
    if youden:
        gains = events / max(events.sum(), 1) - others / max(others.sum(), 1)
    best = cuts[::-1][gains[:0:-1].cumsum().round(DECIMALS).argmax()]
    return float(scipy.special.expit((best - 0.5 - 2 ** (BITS - 1)) * BAND))


def rounded_threshold(threshold: float) -> float:
    """Move a threshold that may be halfway between two patients' risks to the nearest band."""
    return float(scipy.special.expit(BAND * np.rint(scipy.special.logit(threshold) / BAND)))
