"""Calibration, which is the agreement between predicted risks and observed outcomes."""

from dataclasses import dataclass

import numpy as np

from secondsite.metrics.bootstrap import Statistic, weighted_sums
from secondsite.metrics.estimate import Undefined, require_both_outcomes, why_not_both
from secondsite.metrics.logistic import curvature, fit_logistic, influence
from secondsite.metrics.special import expit, logit

CLIP = 1e-6  # for logits and log loss, risks are held this far from 0 and 1
ECE_BINS = 15


@dataclass(frozen=True)
class Calibration:
    """A map from logits to risks: risk = sigmoid(intercept + slope · logit)."""

    intercept: float = 0.0
    slope: float = 1.0

    @classmethod
    def fit(cls, labels: np.ndarray, logits: np.ndarray) -> "Calibration":
        """Fit an unpenalised logistic regression of the labels on the logits."""
        require_both_outcomes(labels)
        if np.ptp(logits) < 1e-9:
            raise Undefined("all risks are equal")
        events, others = logits[labels == 1], logits[labels == 0]
        if events.min() >= others.max() or events.max() <= others.min():
            raise Undefined("the risks separate the outcomes perfectly, so the slope is infinite")
        centre, scale = logits.mean(), logits.std()
        design = np.stack([np.ones(len(logits)), (logits - centre) / scale])
        intercept, slope = fit_logistic(labels, design, np.array([logit(labels.mean()), 0.0]))
        return cls(float(intercept - slope * centre / scale), float(slope / scale))

    @classmethod
    def fit_intercept(cls, labels: np.ndarray, logits: np.ndarray) -> "Calibration":
        """Fit the intercept that makes the mean risk equal the event rate, with a slope of 1."""
        require_both_outcomes(labels)
        goal = logit(labels.mean())
        low, high = goal - logits.max(), goal - logits.min()
        shift = np.clip(0.0, low, high)
        while high - low > 1e-12:  # Newton's method, kept inside a shrinking bracket
            p = expit(shift + logits)
            excess = p.sum() - labels.sum()
            step = excess / max(p @ (1 - p), 1e-300)
            if abs(step) < 1e-10:
                break
            low, high = (low, shift) if excess > 0 else (shift, high)
            shift = shift - step if low < shift - step < high else (low + high) / 2
        return cls(float(shift))

    def __call__(self, logits: np.ndarray) -> np.ndarray:
        return expit(self.intercept + self.slope * logits)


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


def calibration_statistic(
    labels: np.ndarray, risks: np.ndarray, patient: np.ndarray, bins: int = ECE_BINS
) -> Statistic:
    """Return the statistic for the measures of calibration and overall performance.

    They are `brier`, `log_loss`, `ece`, `observed_expected`, `intercept` and `slope`. The bins of
    the ECE have equal widths and include their lower ends, and the last also includes 1. In a
    resample, the intercept and the slope are one Newton step from their values on the data.
    """
    p, logits = clipped(risks), logit(clipped(risks))
    reasons: dict[str, str | None] = dict.fromkeys(
        ("brier", "log_loss", "ece"), why_not_both(labels)
    )
    reasons["observed_expected"] = "every risk is 0" if len(risks) else why_not_both(labels)
    values, influences, ones = [], [], np.ones(len(labels))
    for name, fit in {"intercept": Calibration.fit_intercept, "slope": Calibration.fit}.items():
        try:
            fitted = fit(labels, logits)
            design = np.stack([ones, logits - logits.mean()] if name == "slope" else [ones])
            values.append(getattr(fitted, name))
            influences.append(influence(labels, design, fitted(logits))[-1])
            if name == "slope":
                influences[-1] *= _widening(influences[-1], patient, design, fitted(logits))
        except Undefined as reason:
            values.append(np.nan)
            influences.append(0 * ones)
            reasons[name] = str(reason)
    losses = -np.log(np.where(labels == 1, p, 1 - p))
    totals = weighted_sums(
        patient, [ones, labels, risks, (risks - labels) ** 2, losses, *influences]
    )
    gaps = weighted_sums(
        patient, [labels - risks], np.digitize(risks, np.arange(1, bins) / bins), bins
    )

    def compute(counts: np.ndarray) -> dict[str, np.ndarray]:
        rows, events, expected, squares, loss, intercept, slope = totals(counts)[:, 0]
        both = np.where((events > 0) & (events < rows), 0, np.nan)
        return {
            "brier": squares / rows,
            "log_loss": loss / rows,
            "ece": np.abs(gaps(counts)[0]).sum(0) / rows,
            "observed_expected": events / expected,
            "intercept": values[0] + intercept + both,
            "slope": values[1] + slope + both,
        }

    return Statistic(compute, reasons)
