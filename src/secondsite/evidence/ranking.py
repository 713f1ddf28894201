"""How well scores put events above other rows: AUROC, AUPRC and their curves."""

from dataclasses import dataclass

import numpy as np

from secondsite.evidence.estimate import require_both_outcomes


@dataclass(frozen=True)
class Ranking:
    """The alarms at each distinct score, from the highest down. One sort gives every measure."""

    true: np.ndarray  # (K,) events at or over the score
    false: np.ndarray  # (K,) other rows at or over it

    @classmethod
    def of(cls, labels: np.ndarray, scores: np.ndarray) -> "Ranking":
        require_both_outcomes(labels)
        order, ends = descending(scores)
        true = np.cumsum(labels[order], dtype=np.float64)[ends]
        return cls(true, ends + 1 - true)

    @property
    def sensitivity(self) -> np.ndarray:
        return self.true / self.true[-1]

    @property
    def false_positive_rate(self) -> np.ndarray:
        return self.false / self.false[-1]

    @property
    def precision(self) -> np.ndarray:
        return self.true / (self.true + self.false)

    def auroc(self) -> float:
        """Tied scores count half."""
        return float(np.trapezoid(np.r_[0, self.sensitivity], np.r_[0, self.false_positive_rate]))

    def auprc(self) -> float:
        """Step-wise average precision."""
        return float(np.diff(self.sensitivity, prepend=0) @ self.precision)


def descending(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The order of the rows from the highest score down, and the last place of each tie in it."""
    order = np.argsort(scores)[::-1]
    ordered = scores[order]
    return order, np.flatnonzero(np.r_[ordered[1:] != ordered[:-1], True])
