"""Read how far a forecast looks ahead: a number of steps or, for a twin of visits, some times."""

from collections.abc import Sequence
from datetime import timedelta
from numbers import Integral

import numpy as np

from secondsite.errors import InputError, require_range
from secondsite.learners.twin.settings import MAX_HORIZON, TwinSettings
from secondsite.notices import notice
from secondsite.tables.durations import UNITS, duration_words, hours_with_unit

Ahead = str | timedelta | Sequence[str | timedelta] | None
MAX_YEARS_AHEAD = 50


def read_ahead(steps: int | None, ahead: Ahead) -> tuple[int, np.ndarray | None]:
    """Return the number of steps, and the ascending hours of any times that stand in for them."""
    given = [] if ahead is None else np.ravel(np.array(ahead, object)).tolist()
    if (steps is None) == (not given):
        raise InputError(
            "Say how far to look: give either `steps` N or, for a twin of visits, `ahead` 6mo."
        )
    if given:
        if len(hours := np.unique([_hours(time) for time in given])) > MAX_HORIZON:
            raise InputError(f"`ahead` names {len(hours)} times, and the limit is {MAX_HORIZON}.")
        return len(hours), hours
    if not isinstance(steps, Integral):
        raise InputError(f"`steps` must be a whole number, not {steps!r}.")
    require_range("steps", int(steps), 1, MAX_HORIZON)
    return int(steps), None


def _hours(time: object) -> float:
    try:
        if isinstance(time, timedelta):
            hours = time.total_seconds() / 3600
        else:
            hours = hours_with_unit(str(time))
    except ValueError:
        raise InputError(
            f"`ahead={time}` is not a time with a clear unit. Write it as 10d, 6w, 6mo or 2y."
        ) from None
    if not 0 < hours <= MAX_YEARS_AHEAD * UNITS["years"]:
        raise InputError(f"`ahead={time}` must be over 0, and at most {MAX_YEARS_AHEAD} years.")
    return hours


def hours_ahead(settings: TwinSettings, steps: int, hours: np.ndarray | None) -> np.ndarray | None:
    """Return the times that a twin of visits forecasts, or None for a twin on a grid.

    Steps stand for visits at the twin's usual gap.
    """
    if not settings.usual_gap:
        if hours is not None:
            raise InputError("`ahead` is for a twin of visits. This one has a grid: give `steps`.")
        return None
    if hours is None:
        hours = settings.usual_gap * np.arange(1, steps + 1)
    if hours[-1] > settings.longest_record:
        notice(
            f"The longest records that the twin learned from span about "
            f"{duration_words(settings.longest_record, rough=True)}. A forecast beyond that is an "
            "extrapolation, and its interval is not calibrated."
        )
    return hours
