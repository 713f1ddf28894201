"""The data of a calibration plot: a smooth curve with its band, and a histogram of the risks."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from secondsite.metrics.bootstrap import Z
from secondsite.metrics.calibration import Calibration, clipped
from secondsite.metrics.estimate import Undefined
from secondsite.metrics.logistic import fit_logistic, influence
from secondsite.metrics.small_samples import FEWEST_EVENTS, rarer_count
from secondsite.metrics.special import expit, logit

POINTS, GROUPS, HISTOGRAM_BINS = 100, 10, 40
UNDRAWN_TAIL = 0.005  # the share of the rows at each end over which the curve is not drawn
MANY_EVENTS = 100  # the spline gets a fourth knot if the rarer outcome has this many rows


@dataclass(frozen=True)
class SmoothCurve:
    """The observed proportion of events at each predicted risk, with its 95 % band."""

    risk: np.ndarray
    observed: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


@dataclass(frozen=True)
class CalibrationPlot:
    """All that is drawn in one calibration plot."""

    smooth: SmoothCurve | None  # None with few events, separable outcomes or equal risks
    groups: tuple[np.ndarray, np.ndarray]  # mean risk and share of events, by tenth of risk
    edges: np.ndarray  # of the histogram's bins; the last also takes all higher risks
    spread: np.ndarray  # (2, bins) the shares of the rows without and with the event


def calibration_plot(labels: np.ndarray, risks: np.ndarray, patient: np.ndarray) -> CalibrationPlot:
    """Compute a calibration plot. The labels must include both outcomes."""
    group = np.searchsorted(np.quantile(risks, np.arange(1, GROUPS) / GROUPS), risks)
    size = np.bincount(group)
    risk, share = (
        np.bincount(group, column)[size > 0] / size[size > 0] for column in (risks, labels)
    )
    top = min(1.0, 1.05 * max(np.quantile(risks, 1 - UNDRAWN_TAIL), share.max()))
    edges = np.linspace(0, top, HISTOGRAM_BINS + 1)
    spread = np.array([np.histogram(risks[labels == y].clip(max=top), edges)[0] for y in (0, 1)])
    smooth = None
    if rarer_count(labels, patient) >= FEWEST_EVENTS:
        with suppress(Undefined):
            smooth = smooth_curve(labels, risks, patient)
    return CalibrationPlot(smooth, (risk, share), edges, spread / spread.sum(1, keepdims=True))


def smooth_curve(labels: np.ndarray, risks: np.ndarray, patient: np.ndarray) -> SmoothCurve:
    """Fit a logistic regression on a restricted cubic spline of the logit of the risk.

    The pointwise 95 % band allows for clustering by patient. If a spline cannot be fitted, a
    straight line in the logit is used.
    """
    logits = logit(clipped(risks))
    line = Calibration.fit(labels, logits)
    events, others = logits[labels == 1], logits[labels == 0]
    places = (
        [0.05, 0.35, 0.65, 0.95]
        if min(len(events), len(others)) >= MANY_EVENTS
        else [0.1, 0.5, 0.9]
    )
    # The knots lie halfway between the quantiles of the events and those of the other rows.
    # Quantiles of all rows would put them where a rare event hardly occurs.
    knots = np.unique((np.quantile(events, places) + np.quantile(others, places)) / 2)
    low, high = np.quantile(risks, [UNDRAWN_TAIL, 1 - UNDRAWN_TAIL])
    grid = logit(clipped(np.linspace(low, high, POINTS)))

    def fitted(knots: np.ndarray) -> SmoothCurve:
        design, drawn = spline_basis(logits, knots), spline_basis(grid, knots)
        start = np.r_[line.intercept, line.slope, np.zeros(len(design) - 2)]
        beta = fit_logistic(labels, design, start)
        influences = influence(labels, design, expit(beta @ design))
        by_patient = np.array([np.bincount(patient, row) for row in influences])
        variance = (drawn * (by_patient @ by_patient.T @ drawn)).sum(0)
        centre, margin = beta @ drawn, Z * np.sqrt(variance.clip(min=0))
        return SmoothCurve(
            expit(grid), expit(centre), expit(centre - margin), expit(centre + margin)
        )

    try:
        return fitted(knots if len(np.unique(logits[:100_000])) > 2 * len(knots) else knots[:0])
    except Undefined:
        return fitted(knots[:0])


def spline_basis(x: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Return the (K, N) basis of a spline that is cubic between K knots and linear outside them.

    With fewer than three knots, it is the basis of a straight line.
    """
    columns = [np.ones(len(x)), x]
    if len(knots) >= 3:
        cubes = [np.maximum(x - knot, 0) ** 3 for knot in knots]
        slopes = [
            (cube - cubes[-1]) / (knots[-1] - k) for cube, k in zip(cubes, knots[:-1], strict=False)
        ]
        columns += [(slope - slopes[-1]) / (knots[-1] - knots[0]) for slope in slopes[:-1]]
    return np.stack(columns)
