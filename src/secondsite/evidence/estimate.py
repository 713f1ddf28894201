"""A measure's value, or the reason why it has none."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


class Undefined(ValueError):
    """These rows do not define the measure. The message says why."""


@dataclass(frozen=True)
class Estimate:
    value: float | None
    lower: float | None = None
    upper: float | None = None
    reason: str | None = None

    @classmethod
    def of(cls, measure: Callable[[], float]) -> "Estimate":
        try:
            return cls(float(measure()))
        except Undefined as reason:
            return cls(None, reason=str(reason))

    def as_json(self) -> dict[str, float | str | None]:
        fields = {"value": self.value, "lower": self.lower, "upper": self.upper}
        return {**fields, "reason": self.reason} if self.reason else dict(fields)


def require_rows(labels: np.ndarray) -> None:
    if not len(labels):
        raise Undefined("no row has a label")


def require_both_outcomes(labels: np.ndarray) -> None:
    require_rows(labels)
    if not labels.any():
        raise Undefined("no row has the event")
    if labels.all():
        raise Undefined("every row has the event")
