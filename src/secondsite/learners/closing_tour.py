"""Calibrate a model and choose its threshold from totals over several sites' tune parts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from secondsite.calibration.recalibration import Calibrations, calibrated, fit_each
from secondsite.learners.calibration import DECIMALS, Bands, Tune, TuneRows, best_cut, too_few
from secondsite.learners.card import Card
from secondsite.learners.sums import (
    FEWEST_MASKED,
    Totals,
    newton,
    summed,
    totals_of,
)
from secondsite.metrics.calibration import Calibration
from secondsite.metrics.estimate import Undefined
from secondsite.metrics.special import log_softmax

MOST_PASSES, TOLERANCE = 30, 1e-7


class TuneSums(Bands):
    """What one site adds to the closing tour.

    If its part can be told from the totals (`alone`), a site with too few patients adds nothing,
    and one with too few of an outcome adds nothing to that outcome's calibration.
    """

    def __init__(self, rows: TuneRows | None, card: Card, *, alone: bool) -> None:
        limit, outcomes = card.min_patients, len(card.outcome.names)
        if rows is None or (alone and len(np.unique(rows.patient)) < limit):
            nothing = np.empty((0, outcomes))
            rows = TuneRows(
                nothing, nothing, np.empty(0), np.empty(0, int), np.zeros((2, outcomes))
            )
        super().__init__(rows, limit)
        few = alone & ((rows.patients > 0) & (rows.patients < self.limit)).any(0)
        self.labels = np.where(few, np.nan, rows.labels.astype(np.float64))

    @summed
    def patients(self) -> np.ndarray:
        return self.rows.patients

    @summed
    def log_loss(self, base: Calibrations, outcome: int | None, beta: np.ndarray) -> np.ndarray:
        """Return the loss, its gradient and its Hessian, for a slope and the classes' intercepts.

        One `outcome` by itself is taken as two classes.
        """
        y, z = self.labels, calibrated(self.rows.logits, base)
        if outcome is not None:
            y, z = np.c_[1 - y[:, outcome], y[:, outcome]], np.outer(z[:, outcome], [0, 1])
        known = ~np.isnan(y).any(1)
        y, z = y[known], z[known]
        p = np.exp(log_p := log_softmax(beta[1:] + beta[0] * z))
        centred = z - (p * z).sum(1, keepdims=True)
        gradient, mixed = np.r_[((p - y) * z).sum(), (p - y).sum(0)], (p * centred).sum(0)
        hessian = np.block(
            [[(p * centred**2).sum(), mixed], [mixed[:, None], np.diag(p.sum(0)) - p.T @ p]]
        )
        return np.r_[-(y * log_p).sum(), gradient, hessian.ravel()]


@dataclass
class SummedTune(Tune):
    """The tune parts of several sites, of which only totals are known."""

    totals: Totals

    @classmethod
    def of(cls, sites: Sequence[TuneRows | None], card: Card) -> Self:
        """Do on one machine just what a consortium of these sites does."""
        alone = len(sites) < FEWEST_MASKED
        return cls(totals_of([TuneSums(rows, card, alone=alone) for rows in sites]))

    @cached_property
    def patients(self) -> np.ndarray:  # type: ignore[override]
        return self.totals(TuneSums.patients)

    def refit(self, card: Card, base: Calibrations, *, slope: bool) -> Calibrations:
        def fit(outcome: int | None) -> Calibrations:
            if self.patients[:, slice(None) if outcome is None else outcome].min() < limit:
                raise Undefined(too_few(card))
            shared, *intercepts = self._fit(base, outcome, slope).tolist()
            if shared <= 0:
                raise Undefined("higher risks go with fewer events")
            if outcome is not None:
                intercepts = [intercepts[1] - intercepts[0]]
            return tuple(
                Calibration(round(a, DECIMALS), round(shared, DECIMALS)) for a in intercepts
            )

        limit = card.min_patients
        if card.outcome.task == "classes":
            return fit(None)
        return fit_each(lambda outcome: fit(outcome)[0], len(base))

    def _fit(self, base: Calibrations, outcome: int | None, slope: bool) -> np.ndarray:
        classes, free = len(base) if outcome is None else 2, slice(0 if slope else 1, None)

        def derivatives(beta: np.ndarray) -> tuple[float, np.ndarray]:
            sums = self.totals(TuneSums.log_loss, base, outcome, beta)
            (loss,), gradient, hessian = np.split(sums, [1, classes + 2])
            step, curvature = np.zeros(len(beta)), hessian.reshape(len(beta), -1)[free, free]
            step[free], _, rank, _ = np.linalg.lstsq(curvature, -gradient[free], rcond=1e-10)
            if rank < len(curvature) - 1:  # only the differences of the intercepts matter
                raise Undefined("the risks are all equal, or they separate the outcomes perfectly")
            return loss, step

        start = np.r_[float(not slope), np.zeros(classes)]
        beta, converged = newton(derivatives, start, TOLERANCE, MOST_PASSES)
        if not converged:
            raise Undefined("the fit does not converge")
        return beta

    def best_threshold(self, card: Card) -> float | None:
        return best_cut(self.totals, card)
