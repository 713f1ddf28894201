"""The options that say how to read a table of predictions."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Columns:
    """The user's names for the columns. None stands for the usual name."""

    label: str | None = None
    risk: str | None = None
    patient: str | None = None
    site: str | None = None
    id: str | None = None
    time: str | None = None
    positive: str | None = None
    by: Sequence[str] = ()
    is_score: bool = False  # the column `risk` holds the points of a score
    missing: Sequence[str] = ()  # codes for a missing value
    follow_up: Sequence[str] = ()  # the first that is filled; the label says how it ended
    entry: str | None = None  # when each row begins to be at risk
    start: str | None = None  # the time 0, on the clock of the follow-up
    horizon: float | None = None
    time_unit: str = ""  # of the follow-up and the horizon, if it is known
    competing: Sequence[str] = ()  # the labels of a competing event
    ongoing: bool = False  # its patients are still being followed, and may all be recent
    matched: bool = False  # its rows are matched to those of another table, which has the patients
