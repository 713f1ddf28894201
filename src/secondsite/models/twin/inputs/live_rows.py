"""One patient's rows as they arrive, each a mapping from names to values."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from numbers import Real
from typing import Any

import numpy as np
import polars as pl

from secondsite.data.stays.layouts.roles import USUAL_NAMES
from secondsite.data.stays.stays import LEVEL_MARK
from secondsite.data.tables.numbers import MISSING, NO_NUMBER, parse_numbers
from secondsite.data.tables.reading import frame_table
from secondsite.data.tables.times import TimeReader
from secondsite.errors import InputError, listed, suggestion
from secondsite.notices import notice

MAX_GAP = 10_000  # steps between two rows
_NO_VARIABLES = {name for names in USUAL_NAMES.values() for name in names}


@dataclass
class RowReader:
    variables: Sequence[str]
    step: float  # hours
    id: Any = None
    hours: float | None = None
    _ignored: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._places = {name.casefold(): at for at, name in enumerate(self.variables)}
        self._levels: dict[str, list[int]] = {}
        for name, at in self._places.items():
            if LEVEL_MARK in name:
                self._levels.setdefault(name.partition(LEVEL_MARK)[0], []).append(at)

    def __call__(self, row: Mapping[str, Any]) -> np.ndarray:
        """(T, V) this row, after an empty one for each step that its `time` has passed over.
        A row that is refused changes nothing."""
        if not hasattr(row, "items"):
            raise InputError(f"A row maps names to values, as a dict does. This is a {type(row)}.")
        cells = {str(name).strip().casefold(): value for name, value in row.items()}
        if len(cells) < len(row):
            raise InputError("The row gives one name twice, in different letter case. Keep one.")
        stay, time = (_role(cells, role) for role in ("id", "time"))
        if None not in (stay, self.id) and stay != self.id:
            raise InputError(
                f"This row is of {stay}, and the earlier ones of {self.id}. "
                "Call follow() once for each stay."
            )
        hours = None if time is None else _hours(time)
        values = np.full((self._steps(hours, time), len(self.variables)), np.nan, np.float32)
        for name, value in cells.items():
            if _is_missing(value, word=name in self._levels):
                continue
            if name in self._places:
                at = self._places[name]
                values[-1, at] = _number(self.variables[at], value)
            elif name in self._levels:
                values[-1, self._levels[name]] = np.equal(
                    self._levels[name], self._level(name, value)
                )
        self._tell_of_unknown(row)
        self.id, self.hours = self.id if stay is None else stay, hours
        return values

    def _steps(self, hours: float | None, time: Any) -> int:
        if hours is None or self.hours is None:
            return 1
        steps = (hours - self.hours) / self.step
        if 0.5 < steps <= MAX_GAP and math.isclose(steps, round(steps), abs_tol=1e-4):
            return round(steps)
        raise InputError(
            f"The time {time} does not follow the last by 1 to {MAX_GAP:,} whole steps of "
            f"{self.step:g} hour(s). Give hours or datetimes, and one row for each step."
        )

    def _level(self, name: str, word: Any) -> int:
        level = f"{name}{LEVEL_MARK}{str(word).strip().casefold()}"
        if level not in self._places and level not in self._ignored:
            self._ignored.add(level)
            known = listed(self.variables[at] for at in self._levels[name])
            notice(f"The model never saw this {name}, so it counts as none of {known}.")
        return self._places.get(level, -1)

    def _tell_of_unknown(self, row: Mapping[str, Any]) -> None:
        known = {*self._places, *self._levels, *_NO_VARIABLES, *self._ignored}
        if new := [str(n) for n, _ in row.items() if str(n).strip().casefold() not in known]:
            self._ignored.update(name.strip().casefold() for name in new)
            notice(f"The model ignores {listed(new)}. {suggestion(new[0], self.variables)}")


def _is_missing(value: Any, word: bool) -> bool:
    text = str(value).strip().casefold()
    return value is None or text in (MISSING if word else NO_NUMBER)


def _role(cells: Mapping[str, Any], role: str) -> Any:
    value = next((cells[name] for name in USUAL_NAMES[role] if name in cells), None)
    return None if _is_missing(value, word=True) else value


def _hours(time: Any) -> float:
    if isinstance(time, Real):
        return float(time)
    if isinstance(time, datetime):
        return (time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp() / 3600
    table = frame_table(pl.DataFrame({"time": [str(time)]}), "The row")
    if math.isnan(
        hours := TimeReader(fix="Give it as year-month-day.").read(table, "time")[0].hours[0]
    ):
        raise InputError(f"The time {time!r} is not a time. Give hours or a datetime.")
    return float(hours)


def _number(name: str, value: Any) -> float:
    """Text is read as in a table."""
    try:
        if isinstance(value, str):
            read = parse_numbers(pl.Series([value.strip()]), Counter, measured=True)
            number = math.nan if len(read.unsure) else float(read.values[0])
        else:
            number = float(value)
        if abs(number) <= float(np.finfo(np.float32).max):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(f"{name} is {value!r}, which is not a finite number. Give one, or None.")
