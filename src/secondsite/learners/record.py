"""The record, in a model's card, of how its calibration and its alarm threshold were really set.

Reports take their sentences from it, and never from the settings, since training does less than
its settings ask for where patients are few.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from secondsite.disclosure import Limits, rounded_down

Count = Annotated[int, Field(ge=0, le=10**12)]

How = Literal[
    # A calibration was fitted: both its numbers, or one of them.
    "fitted",
    "intercept",
    "temperature",
    # None was fitted: the learner fits none, the events were too few, or no fit existed.
    "not asked",
    "few events",
    "no fit",
    # A recalibration corrected the risks. After pruning, they were matched to the earlier ones.
    "updated",
    "intercept updated",
    "carried over",
    # They were updated as outcomes arrived, or to match a hospital's count of events.
    "monitored",
    "counted",
    # A threshold is the user's, was chosen by one of two criteria, or moved with the risks.
    "given",
    "youden",
    "utility",
    "moved",
    # The model changed afterwards, and this was left as it was.
    "outdated",
    # The model's file is from before there was a record.
    "unknown",
]
# Tune patients; those and the training patients, by fits that left them out; the patients that the
# model was fitted to; or the patients outside the test part at a site of recalibration.
Among = Literal["tune", "cross-fitted", "training", "recalibration"]


@dataclass(frozen=True)
class Step:
    """One thing that was done to a calibration or a threshold, and the patients that it used."""

    how: How
    among: Among | None = None
    patients: Count | None = None
    events: Count | None = None  # those with the event, or with the rarest of several outcomes
    rounded_to: Count = 1  # both counts are rounded down to a multiple of this

    @classmethod
    def on(cls, how: How, among: Among, patients: int, events: int, limits: Limits) -> "Step":
        """Round the counts so that none tells a small number. The card has other counts in
        multiples of `min_patients`, which would narrow down a multiple of anything else.

        The training patients are counted in the card's development, and not a second time here.
        """
        if among in ("cross-fitted", "training"):
            return cls(how, among)
        size = limits.min_patients * math.ceil(limits.min_cell_count / limits.min_patients)
        return cls(how, among, rounded_down(patients, size), rounded_down(events, size), size)


Steps = tuple[Step, ...]  # in their order, since the last one that started afresh
UNKNOWN: Steps = (Step("unknown"),)
GIVEN: Steps = (Step("given"),)
OUTDATED, MONITORED = Step("outdated"), Step("monitored")


@dataclass(frozen=True)
class Record:
    """How a model's calibration and threshold came about. A threshold with no step is a
    placeholder, and a calibration with none is that of a model that was trained elsewhere."""

    calibration: Steps = ()
    threshold: Steps = ()
    folds: tuple["Record", ...] = ()  # of the models of its cross-validation, with no counts

    @property
    def state(self) -> How | None:
        """The last step that decided whether the risks are calibrated."""
        return next((s.how for s in reversed(self.calibration) if s.how != "carried over"), None)

    def without_counts(self) -> "Record":
        """The counts of two folds' models would give those of a site, by subtraction."""
        calibration, threshold = (
            tuple(Step(step.how, step.among) for step in steps)
            for steps in (self.calibration, self.threshold)
        )
        return Record(calibration, threshold)


UNRECORDED = Record(UNKNOWN, UNKNOWN)


def outdated(steps: Steps) -> Steps:
    """Return the steps after the model has changed and they were not taken again."""
    return steps if steps[-1:] == (OUTDATED,) else (*steps, OUTDATED)
