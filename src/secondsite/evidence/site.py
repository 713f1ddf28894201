"""Every measure of one site's risks."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from secondsite.evidence import calibration as cal
from secondsite.evidence.estimate import Estimate
from secondsite.evidence.ranking import Ranking
from secondsite.evidence.utility import alarm_gains, utility

CURVE_POINTS = 300

Curve = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class SiteEvidence:
    counts: dict[str, int]
    measures: dict[str, Estimate]
    roc: Curve | None
    calibration: Curve | None


def judge_site(
    labels: np.ndarray, risks: np.ndarray, stay: np.ndarray, time: np.ndarray, threshold: float
) -> SiteEvidence:
    """All arrays are (N,). Rows with no label are counted and left out."""
    known = ~np.isnan(labels)
    counts = {"stays": len(np.unique(stay)), "rows": len(labels), "unlabelled": int((~known).sum())}
    y, p, stay, time = labels[known].astype(np.float64), risks[known], stay[known], time[known]
    counts |= {"events": int(y.sum()), "stays_with_event": len(np.unique(stay[y == 1]))}
    ranking, logits = cache(lambda: Ranking.of(y, p)), cal.logits_of(p)
    measures = {
        "auroc": Estimate.of(lambda: ranking().auroc()),
        "auprc": Estimate.of(lambda: ranking().auprc()),
        "brier": Estimate.of(lambda: cal.brier(y, p)),
        "ece": Estimate.of(lambda: cal.ece(y, p)),
        "observed_expected": Estimate.of(lambda: cal.observed_expected(y, p)),
        "intercept": Estimate.of(lambda: cal.calibration_intercept(y, logits)),
        "slope": Estimate.of(lambda: cal.Calibration.fit(y, logits).slope),
        "utility": Estimate.of(lambda: utility(alarm_gains(y, stay, time), p >= threshold)),
    }
    if measures["auroc"].value is None:
        return SiteEvidence(counts, measures, None, None)
    x, height = np.r_[0, ranking().false_positive_rate], np.r_[0, ranking().sensitivity]
    kept = np.unique(np.searchsorted(x + height, np.linspace(0, 2, CURVE_POINTS)))
    return SiteEvidence(counts, measures, (x[kept], height[kept]), cal.grouped_curve(y, p))
