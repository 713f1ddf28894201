"""A measure's value and interval, or the reason why it has none."""

from dataclasses import dataclass

import numpy as np


class Undefined(ValueError):
    """The error for rows on which a measure is undefined. Its message says why."""


@dataclass(frozen=True)
class Estimate:
    """A value with its 95 % confidence interval, or None with the reason why it is undefined."""

    value: float | None
    lower: float | None = None
    upper: float | None = None
    reason: str | None = None
    skipped: int = 0  # resamples in which the measure was undefined

    def excludes(self, value: float) -> bool:
        """Return whether there is an interval and `value` lies outside it."""
        if self.lower is None or self.upper is None:
            return False
        return not self.lower <= value <= self.upper

    def as_json(self) -> dict[str, object]:
        more: dict[str, object] = {"reason": self.reason, "skipped": self.skipped}
        given = {key: value for key, value in more.items() if value}
        return {"value": self.value, "lower": self.lower, "upper": self.upper, **given}


def why_not_both(labels: np.ndarray) -> str | None:
    """Return the reason why the labels lack one of the two outcomes, or None if they have both."""
    if not len(labels):
        return "no row has both a label and a risk"
    if not labels.any():
        return "no row has the event"
    return "every row has the event" if labels.all() else None


def require_both_outcomes(labels: np.ndarray) -> None:
    if reason := why_not_both(labels):
        raise Undefined(reason)
