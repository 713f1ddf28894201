"""Whether risks can be taken at their word."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, log_expit, logit

from secondsite.evidence.estimate import Undefined, require_both_outcomes, require_rows

CLIP = 1e-6  # for logits and log loss, risks are held this far from 0 and 1
ECE_BINS = 15


@dataclass(frozen=True)
class Calibration:
    """risk = sigmoid(intercept + slope · logit)."""

    intercept: float = 0.0
    slope: float = 1.0

    @classmethod
    def fit(cls, labels: np.ndarray, logits: np.ndarray) -> "Calibration":
        """The unpenalised logistic fit of the labels on the logits."""
        require_both_outcomes(labels)
        if np.ptp(logits) < 1e-9:
            raise Undefined("all risks are equal")
        events, others = logits[labels == 1], logits[labels == 0]
        if events.min() >= others.max() or events.max() <= others.min():
            raise Undefined("the risks separate the outcomes perfectly, so the slope is infinite")
        centre, scale = logits.mean(), logits.std()
        design = np.stack([np.ones(len(logits)), (logits - centre) / scale])
        intercept, slope = _logistic(labels, design, 0.0, np.array([logit(labels.mean()), 0.0]))
        return cls(float(intercept - slope * centre / scale), float(slope / scale))

    def __call__(self, logits: np.ndarray) -> np.ndarray:
        return expit(self.intercept + self.slope * logits.astype(np.float64))


def logits_of(risks: np.ndarray) -> np.ndarray:
    return logit(np.clip(risks, CLIP, 1 - CLIP))


def calibration_intercept(labels: np.ndarray, logits: np.ndarray) -> float:
    """The shift of the logits that makes the mean risk right: the slope is held at 1."""
    require_both_outcomes(labels)
    start = np.array([logit(labels.mean()) - logits.mean()])
    return float(_logistic(labels, np.ones((1, len(labels))), logits, start)[0])


def observed_expected(labels: np.ndarray, risks: np.ndarray) -> float:
    require_rows(labels)
    if not risks.any():
        raise Undefined("every risk is 0")
    return float(labels.sum() / risks.sum())


def brier(labels: np.ndarray, risks: np.ndarray) -> float:
    require_rows(labels)
    return float(np.mean((risks - labels) ** 2))


def ece(labels: np.ndarray, risks: np.ndarray, bins: int = ECE_BINS) -> float:
    """Expected calibration error of the event's risk, given as (N,), (N, 1) or (N, 2)."""
    require_rows(labels)
    risks = risks.reshape(len(labels), -1)[:, -1]
    gaps = np.bincount(ece_bins(risks, bins), labels - risks)
    return float(np.abs(gaps).sum() / len(labels))


def ece_bins(risks: np.ndarray, bins: int = ECE_BINS) -> np.ndarray:
    """Bins of equal width, each closed below, and the last above as well."""
    return np.searchsorted(np.arange(1, bins) / bins, risks, side="right")


def grouped_curve(labels: np.ndarray, risks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Mean risk and share of events in up to ten groups of about equal size."""
    group = np.searchsorted(np.quantile(risks, np.arange(1, 10) / 10), risks)
    size = np.bincount(group)
    risk, share = (np.bincount(group, column)[size > 0] for column in (risks, labels))
    return risk / size[size > 0], share / size[size > 0]


def _logistic(
    labels: np.ndarray, design: np.ndarray, offset: np.ndarray | float, start: np.ndarray
) -> np.ndarray:
    """Newton's method on a (K, N) design, halving any step that lowers the likelihood."""
    sign = 2.0 * labels - 1

    def likelihood(beta: np.ndarray) -> float:
        return log_expit(sign * (offset + beta @ design)).sum()

    beta, best = start, likelihood(start)
    for _ in range(200):
        p = expit(offset + beta @ design)
        curvature = (design * (p * (1 - p))) @ design.T
        step = np.linalg.lstsq(curvature, design @ (labels - p))[0]
        while np.abs(step).max() > 1e-7 and (trial := likelihood(beta + step)) < best:
            step /= 2
        beta = beta + step
        if np.abs(step).max() <= 1e-7:
            return beta
        best = trial
    raise Undefined("the logistic fit does not converge")
