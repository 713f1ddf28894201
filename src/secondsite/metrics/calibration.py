"""Calibration, which is the agreement between predicted risks and observed outcomes.

The logistic fit comes first, then the measures, and then the data of a calibration plot.
"""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from secondsite.metrics import special
from secondsite.metrics.bootstrap import Statistic, Z, weighted_sums
from secondsite.metrics.estimate import Undefined, require_both_outcomes, why_not_both
from secondsite.metrics.newton import TOLERANCE, newton
from secondsite.metrics.small_samples import FEWEST_EVENTS, rarer_count

CLIP = 1e-6  # for logits and log loss, risks are held this far from 0 and 1
ECE_BINS = 15
EXACT = 1e-9  # the tolerance of a fitted intercept or slope
POINTS, GROUPS, HISTOGRAM_BINS = 100, 10, 40
UNDRAWN_TAIL = 0.005  # the share of the rows at each end over which the curve is not drawn
MANY_EVENTS = 100  # the spline gets a fourth knot if the rarer outcome has this many rows


def logistic_loss(labels: np.ndarray, logits: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the summed log loss, and the risks. Neither overflows, however large the logits."""
    odds, high = np.exp(-np.abs(logits)), logits > 0
    loss = np.log1p(odds).sum() + np.vdot(high - labels, logits)
    return loss, np.maximum(odds, high) / (1 + odds)


def fit_logistic(
    labels: np.ndarray, design: np.ndarray, start: np.ndarray, tolerance: float = TOLERANCE
) -> np.ndarray:
    """Return the coefficients of an unpenalised logistic regression on a (K, N) design."""

    def derivatives(beta: np.ndarray) -> tuple[float, np.ndarray]:
        loss, p = logistic_loss(labels, beta @ design)
        return loss, np.linalg.lstsq(curvature(design, p), design @ (labels - p))[0]

    beta, converged = newton(derivatives, start, tolerance)
    if not converged:
        raise Undefined("the logistic fit does not converge")
    return beta


def influence(labels: np.ndarray, design: np.ndarray, fitted: np.ndarray) -> np.ndarray:
    """Return how far one more unit of weight on each row moves each coefficient, as (K, N).

    The change is that of one Newton step.
    """
    return np.linalg.pinv(curvature(design, fitted)) @ (design * (labels - fitted))


def curvature(design: np.ndarray, p: np.ndarray) -> np.ndarray:
    return (design * (p * (1 - p))) @ design.T


@dataclass(frozen=True)
class Calibration:
    """A map from logits to risks: risk = sigmoid(intercept + slope · logit)."""

    intercept: float = 0.0
    slope: float = 1.0

    @classmethod
    def fit(cls, labels: np.ndarray, logits: np.ndarray) -> "Calibration":
        """Fit an unpenalised logistic regression of the labels on the logits."""
        require_slope(labels, logits)
        centre, scale = logits.mean(), logits.std()
        design = np.stack([np.ones(len(logits)), (logits - centre) / scale])
        start = np.array([special.logit(labels.mean()), 0.0])
        intercept, slope = fit_logistic(labels, design, start, EXACT)
        return cls(float(intercept - slope * centre / scale), float(slope / scale))

    @classmethod
    def fit_intercept(cls, labels: np.ndarray, logits: np.ndarray) -> "Calibration":
        """Fit the intercept that makes the mean risk equal the event rate, with a slope of 1."""
        require_both_outcomes(labels)
        goal = special.logit(labels.mean())
        labels = labels.astype(np.float64, copy=False)

        def derivatives(shift: np.ndarray) -> tuple[float, np.ndarray]:
            loss, p = logistic_loss(labels, shift + logits)
            step = (labels - p).sum() / max(p @ (1 - p), 1e-300)
            return loss, np.clip(shift + step, low, high) - shift

        low, high = goal - logits.max(), goal - logits.min()  # the intercept lies between them
        shift, _ = newton(derivatives, np.clip([0.0], low, high), EXACT)
        return cls(float(shift[0]))

    def __call__(self, logits: np.ndarray) -> np.ndarray:
        return special.expit(self.intercept + self.slope * logits)


def require_slope(labels: np.ndarray, logits: np.ndarray) -> None:
    """Raise `Undefined` unless these rows have one finite calibration slope."""
    require_both_outcomes(labels)
    if np.ptp(logits) < 1e-9:
        raise Undefined("all risks are equal")
    events, others = logits[labels == 1], logits[labels == 0]
    if events.min() >= others.max() or events.max() <= others.min():
        raise Undefined("the risks separate the outcomes perfectly, so the slope is infinite")


def clipped(risks: np.ndarray) -> np.ndarray:
    return np.clip(risks, CLIP, 1 - CLIP)


def _widening(
    influences: np.ndarray, patient: np.ndarray, design: np.ndarray, fitted: np.ndarray
) -> float:
    """Return the factor that gives a slope's resamples at least Wald's variance.

    One Newton step gives the sandwich variance, which is often too small with few events.
    """
    sandwich = (np.bincount(patient, influences) ** 2).sum()
    wald = np.linalg.pinv(curvature(design, fitted))[-1, -1]
    return float(np.sqrt(wald / sandwich)) if 0 < sandwich < wald else 1.0


def error_statistic(
    labels: np.ndarray, risks: np.ndarray, patient: np.ndarray, bins: int = ECE_BINS
) -> Statistic:
    """Return the statistic for `brier`, `log_loss` and `ece`.

    The bins of the ECE have equal widths and include their lower ends, and the last includes 1.
    """
    p = clipped(risks)
    losses = -np.log(np.where(labels == 1, p, 1 - p))
    totals = weighted_sums(patient, [np.ones(len(labels)), (risks - labels) ** 2, losses])
    gaps = weighted_sums(
        patient, [labels - risks], np.digitize(risks, np.arange(1, bins) / bins), bins
    )

    def compute(counts: np.ndarray) -> dict[str, np.ndarray]:
        rows, squares, loss = totals(counts)[:, 0]
        return {
            "brier": squares / rows,
            "log_loss": loss / rows,
            "ece": np.abs(gaps(counts)[0]).sum(0) / rows,
        }

    return Statistic(compute, dict.fromkeys(("brier", "log_loss", "ece"), why_not_both(labels)))


def calibration_statistic(labels: np.ndarray, risks: np.ndarray, patient: np.ndarray) -> Statistic:
    """Return the statistic for `observed_expected`, `intercept` and `slope`.

    In a resample, the intercept and the slope are one Newton step from their values on the data.
    """
    logits = special.logit(clipped(risks))
    reasons = {"observed_expected": "every risk is 0" if len(risks) else why_not_both(labels)}
    values, influences, ones = [], [], np.ones(len(labels))
    for name, fit in {"intercept": Calibration.fit_intercept, "slope": Calibration.fit}.items():
        try:
            fitted = fit(labels, logits)
            design = np.stack([ones, logits - logits.mean()] if name == "slope" else [ones])
            values.append(getattr(fitted, name))
            influences.append(influence(labels, design, p := fitted(logits))[-1])
            if name == "slope":
                influences[-1] *= _widening(influences[-1], patient, design, p)
        except Undefined as reason:
            values.append(np.nan)
            influences.append(0 * ones)
            reasons[name] = str(reason)
    totals = weighted_sums(patient, [1 - labels, labels, risks, *influences])

    def compute(counts: np.ndarray) -> dict[str, np.ndarray]:
        others, events, expected, intercept, slope = totals(counts)[:, 0]
        both = np.where((events > 0) & (others > 0), 0, np.nan)
        return {
            "observed_expected": events / expected,
            "intercept": values[0] + intercept + both,
            "slope": values[1] + slope + both,
        }

    return Statistic(compute, reasons)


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
    # From a hospital of a consortium: how many independent rows each of the groups is worth.
    sizes: np.ndarray | None = None


@dataclass(frozen=True)
class SmallPlot:
    """What is drawn for one site among several."""

    smooth: SmoothCurve
    groups: tuple[np.ndarray, np.ndarray]  # mean risk and share of events; none has a small count
    quartiles: np.ndarray | None = None  # of the risks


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
    logits = special.logit(clipped(risks))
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
    grid = special.logit(clipped(np.linspace(low, high, POINTS)))

    def fitted(knots: np.ndarray) -> SmoothCurve:
        design, drawn = spline_basis(logits, knots), spline_basis(grid, knots)
        start = np.r_[line.intercept, line.slope, np.zeros(len(design) - 2)]
        beta = fit_logistic(labels, design, start)
        influences = influence(labels, design, special.expit(beta @ design))
        by_patient = np.array([np.bincount(patient, row) for row in influences])
        variance = (drawn * (by_patient @ by_patient.T @ drawn)).sum(0)
        centre, margin = beta @ drawn, Z * np.sqrt(variance.clip(min=0))
        return SmoothCurve(
            special.expit(grid),
            special.expit(centre),
            special.expit(centre - margin),
            special.expit(centre + margin),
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


def design_effect(
    labels: np.ndarray, risks: np.ndarray, patient: np.ndarray, weights: np.ndarray
) -> float:
    """Return how many rows are worth one independent row, where a patient has several, or where
    the rows are weighted for censoring. The labels must include both outcomes."""
    logits = special.logit(clipped(risks))
    errors = labels - Calibration.fit_intercept(labels, logits)(logits)
    return max(1.0, (np.bincount(patient, weights * errors) ** 2).sum() / (weights @ errors**2))
