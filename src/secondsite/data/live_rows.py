"""One patient's rows as they arrive, each a mapping from names to values."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import numpy as np

from secondsite.data.numbers import MISSING, NO_NUMBER
from secondsite.data.stays import LEVEL_MARK
from secondsite.errors import InputError, listed, suggestion
from secondsite.notices import notice

MAX_GAP = 10_000  # steps between two rows
_NO_VARIABLES = ("id", "time", "patient", "site", "label", "sepsislabel", "split")


@dataclass
class RowReader:
    variables: Sequence[str]
    step: float  # hours
    id: Any = None
    time: Any = None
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
        if self.id is not None and cells.get("id", self.id) != self.id:
            raise InputError(
                f"This row is of {cells['id']}, and the earlier ones of {self.id}. "
                "Call follow() once for each stay."
            )
        values = np.full((self._steps(cells.get("time")), len(self.variables)), np.nan, np.float32)
        for name, value in cells.items():
            if _is_missing(value, word=name in self._levels):
                continue
            if name in self._places:
                at = self._places[name]
                values[-1, at] = _number(self.variables[at], value)
            elif name in self._levels:
                level = self._places.get(f"{name}{LEVEL_MARK}{str(value).strip().casefold()}", -1)
                values[-1, self._levels[name]] = np.equal(self._levels[name], level)
        self._tell_of_unknown(row)
        self.id, self.time = cells.get("id", self.id), cells.get("time")
        return values

    def _steps(self, time: Any) -> int:
        if time is None or self.time is None:
            return 1
        try:
            passed = time - self.time
            steps = (passed / timedelta(hours=1) if hasattr(passed, "days") else passed) / self.step
            if 1 <= round(steps) <= MAX_GAP and math.isclose(steps, round(steps), abs_tol=1e-4):
                return round(steps)
        except (TypeError, ValueError, OverflowError):
            pass
        raise InputError(
            f"The time {time} does not follow {self.time} by 1 to {MAX_GAP:,} whole steps of "
            f"{self.step:g} hour(s). Give hours or datetimes, and one row for each step."
        )

    def _tell_of_unknown(self, row: Mapping[str, Any]) -> None:
        known = {*self._places, *self._levels, *_NO_VARIABLES, *self._ignored}
        if new := [str(n) for n, _ in row.items() if str(n).strip().casefold() not in known]:
            self._ignored.update(name.strip().casefold() for name in new)
            notice(f"The model ignores {listed(new)}. {suggestion(new[0], self.variables)}")


def _is_missing(value: Any, word: bool) -> bool:
    text = str(value).strip().casefold()
    return value is None or text in (MISSING if word else NO_NUMBER)


def _number(name: str, value: Any) -> float:
    try:
        if abs(number := float(value)) <= float(np.finfo(np.float32).max):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(f"{name} is {value!r}, which is not a finite number. Give one, or None.")
