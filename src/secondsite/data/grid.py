"""Put the rows of stays in time order, one for each step."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import polars as pl

from secondsite.data.stays import Stays, offsets_of
from secondsite.errors import InputError
from secondsite.notices import notice

MAX_STEPS = 20_000  # in one stay: over two years of hours
MAX_VARIABLES = 2_000
MAX_CELLS = 1_000_000_000  # steps × variables in one site: 4 GB
MAX_TIME = 1e15  # whole numbers beyond this are not exact in floating point


@dataclass(frozen=True)
class Rows:
    """R rows as a reader found them, in any order."""

    stay: np.ndarray  # (R,) an index into the stays' ids
    time: np.ndarray  # (R,)
    labels: np.ndarray  # (R,)
    values: np.ndarray  # (R, V)
    variables: tuple[str, ...]
    clock: str  # the name of the time column
    where: Callable[[int], str]  # the file and line of a row, for messages


def require_size(source: str, steps: int, variables: int) -> None:
    """Refuse a site past the limits, before its arrays are made."""
    if variables > MAX_VARIABLES:
        raise InputError(
            f"{source} has {variables:,} variables; the limit is {MAX_VARIABLES:,}. "
            "Keep only those that the model needs."
        )
    if steps * variables > MAX_CELLS:
        raise InputError(
            f"{source} has {steps:,} steps of {variables:,} variables; the limit is "
            f"{MAX_CELLS:,} values. Split it into several sites."
        )


def to_grid(source: str, ids: pl.Series, patients: pl.Series, rows: Rows) -> Stays:
    """Sort the rows. A step with no row becomes one where nothing was measured or labelled."""
    _require_whole_times(rows)
    order = np.lexsort((rows.time, rows.stay))
    stay, time = rows.stay[order], rows.time[order].astype(np.int64)
    repeated = np.flatnonzero((np.diff(stay) == 0) & (np.diff(time) == 0)) + 1
    if len(repeated):
        raise InputError(
            f"{rows.where(order[repeated[0]])}: {rows.clock} {time[repeated[0]]} is repeated in "
            "this stay. Keep one row for each stay and time."
        )
    bounds = np.searchsorted(stay, np.arange(len(ids) + 1))
    first, last = time[bounds[:-1]], time[bounds[1:] - 1]
    lengths = last - first + 1
    if lengths[longest := lengths.argmax()] > MAX_STEPS:
        raise InputError(
            f"{rows.where(order[bounds[longest + 1] - 1])}: {rows.clock} runs from "
            f"{first[longest]} to {last[longest]} in this stay; the limit is {MAX_STEPS:,} steps. "
            "Correct the time, or count it in longer steps."
        )
    offsets = offsets_of(lengths)
    require_size(source, offsets[-1], len(rows.variables))
    if skipped := offsets[-1] - len(time):
        notice(f"{source}: {skipped:,} time steps have no row, and count as nothing measured.")

    place = np.empty(len(order), np.int64)
    place[order] = offsets[stay] + time - first[stay]

    def on_grid(column: np.ndarray) -> np.ndarray:
        if not skipped and np.array_equal(place, np.arange(len(place))):
            return column.astype(np.float32, copy=False)
        filled = np.full((offsets[-1], *column.shape[1:]), np.nan, np.float32)
        filled[place] = column
        return filled

    clock = np.arange(offsets[-1]) + np.repeat(first - offsets[:-1], lengths)
    values = on_grid(rows.values)
    if rows.clock in rows.variables:
        values[:, rows.variables.index(rows.clock)] = clock
    return Stays(ids, patients, offsets, clock, on_grid(rows.labels), values, rows.variables)


def _require_whole_times(rows: Rows) -> None:
    wrong = np.flatnonzero((rows.time != np.round(rows.time)) | (np.abs(rows.time) > MAX_TIME))
    if len(wrong):
        value = rows.time[wrong[0]]
        found = "is missing" if np.isnan(value) else f"is {value:g}"
        raise InputError(
            f"{rows.where(wrong[0])}: {rows.clock} {found}. "
            "Give each row its time as a whole number of steps, such as hours."
        )
