"""Clinical utility: the measures at an alarm threshold, and the decision curve."""

from dataclasses import dataclass

import numpy as np

from secondsite.metrics.bootstrap import FEWEST_RESAMPLES, LEVEL, Draws, Statistic, Z, weighted_sums
from secondsite.metrics.estimate import why_not_both

# The thresholds are closer together at low risks, where decisions about a rare outcome are made.
THRESHOLDS = np.r_[np.arange(1, 20) / 1000, np.arange(4, 20) / 200, np.arange(10, 100) / 100]
AT_THRESHOLD = ("sensitivity", "specificity", "ppv", "npv", "net_benefit")
NO_THRESHOLD = "no threshold was given"
CURVE, ADVANTAGE, SCORE = "decision_curve", "advantage_curve", "score_curve"
ROUNDING = 1e-3  # a score statistic under this is a tie, since weights have single precision


def alarm_statistic(
    labels: np.ndarray, alarms: np.ndarray | None, patient: np.ndarray, threshold: float | None
) -> Statistic:
    """Return the statistic for `AT_THRESHOLD`. Net benefit also needs the threshold's value."""
    if alarms is None:
        return Statistic(
            lambda counts: {key: np.full(counts.shape[1], np.nan) for key in AT_THRESHOLD},
            dict.fromkeys(AT_THRESHOLD, NO_THRESHOLD),
        )
    cells = weighted_sums(patient, [np.ones(len(labels))], 2 * (labels == 1) + alarms, 4)
    odds = np.nan if threshold is None or threshold == 1 else threshold / (1 - threshold)

    def compute(counts: np.ndarray) -> dict[str, np.ndarray]:
        tn, fp, fn, tp = cells(counts)[0]
        return {
            "sensitivity": tp / (tp + fn),
            "specificity": tn / (tn + fp),
            "ppv": tp / (tp + fp),
            "npv": tn / (tn + fn),
            "net_benefit": (tp - fp * odds) / (tn + fp + fn + tp),
        }

    reasons = {
        "ppv": "no row has an alarm",
        "npv": "every row has an alarm",
        "net_benefit": "it needs a threshold under 1",
    }
    either = dict.fromkeys(AT_THRESHOLD, why_not_both(labels))
    return Statistic(compute, either | reasons if len(labels) else either)


def decision_statistic(labels: np.ndarray, risks: np.ndarray, patient: np.ndarray) -> Statistic:
    """Return the statistic for net benefit, TP/N − FP/N · t/(1−t), at each of `THRESHOLDS`.

    It also gives the model's advantage over the better of an alarm for all and an alarm for none.
    There is one if the risk is over t among the rows with an alarm, and under t among the others.
    `SCORE` is the smaller of the two score statistics for that. Resamples alone would be sure of an
    advantage wherever the few rows on one side all happen to have the same outcome.
    """
    passed = np.digitize(risks, THRESHOLDS)
    cells = weighted_sums(patient, [labels, 1 - labels], passed, len(THRESHOLDS) + 1)
    odds = (THRESHOLDS / (1 - THRESHOLDS))[:, None]

    def compute(counts: np.ndarray) -> dict[str, np.ndarray]:
        each = cells(counts)
        above, below = each[:, ::-1].cumsum(1)[:, ::-1][:, 1:], each.cumsum(1)[:, :-1]
        # Each is exactly 0 where no row is on its side of the threshold.
        over_none, over_all = above[0] - above[1] * odds, below[1] * odds - below[0]
        scores = (
            gain / np.sqrt(odds * np.maximum(side.sum(0), 1))
            for gain, side in ((over_none, above), (over_all, below))
        )
        rows = each.sum((0, 1))
        return {
            CURVE: over_none / rows,
            ADVANTAGE: np.minimum(over_none, over_all) / rows,
            SCORE: np.minimum(*scores),
        }

    return Statistic(compute)


@dataclass(frozen=True)
class DecisionCurve:
    """The net benefit at each of `THRESHOLDS`, and the range in which the model is useful."""

    model: np.ndarray
    band: np.ndarray | None  # (2, thresholds)
    everyone: np.ndarray  # of an alarm for all
    useful: tuple[float, float] | None  # the thresholds at which it beats both default strategies
    clearly_useful: tuple[float, float] | None  # the part of them that the interval confirms

    @classmethod
    def of(cls, draws: dict[str, Draws], prevalence: float) -> "DecisionCurve":
        """Build the curve from the resampled values of `decision_statistic`."""
        curve, lead = draws[CURVE].values, draws[ADVANTAGE].values
        defined = np.flatnonzero(np.isfinite(curve[0]))[1:]
        score, band = draws[SCORE].values[:, 0], None
        ahead, sure = (lead[:, 0] > 0) & (score > ROUNDING), np.zeros(len(THRESHOLDS), bool)
        if len(defined) >= FEWEST_RESAMPLES and not draws[CURVE].unreliable:
            band = np.quantile(curve[:, defined], [(1 - LEVEL) / 2, (1 + LEVEL) / 2], axis=1)
            least = np.quantile(lead[:, defined], (1 - LEVEL) / 2, axis=1)
            sure = ahead & (least > 0) & (score > Z)
        everyone = prevalence - (1 - prevalence) * THRESHOLDS / (1 - THRESHOLDS)
        clearly = max(_runs(sure), key=len, default=None)
        around = (run for run in _runs(ahead) if not clearly or clearly[0] in run)
        useful = max(around, key=len, default=None)
        return cls(curve[:, 0], band, everyone, _span(useful), _span(clearly))


def _runs(holds: np.ndarray) -> list[range]:
    """Return the ranges of consecutive positions at which `holds` is true."""
    edges = np.flatnonzero(np.diff(np.r_[False, holds, False])).reshape(-1, 2)
    return [range(start, end) for start, end in edges]


def _span(run: range | None) -> tuple[float, float] | None:
    return (float(THRESHOLDS[run[0]]), float(THRESHOLDS[run[-1]])) if run else None
