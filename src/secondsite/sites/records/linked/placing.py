"""Find the stay that each row of a table of measurements belongs to, and its hour in that stay."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from secondsite.errors import InputError
from secondsite.notices import notice
from secondsite.sites.records.grid import SLACK, since_start
from secondsite.tables.durations import UNITS
from secondsite.tables.times import Times


def require_unit(times: Times, source: str) -> None:
    """Refuse times that have been given no unit, and that look like a spreadsheet's dates."""
    if replace(times, hours=times.hours * UNITS["days"], unit=UNITS["days"]).on_calendar:
        raise InputError(
            f"{source} is too late for hours, and looks like a spreadsheet's serial dates. Export "
            'it as dates, or set time_unit in site.toml: "days" for such dates, or its true unit.'
        )


@dataclass(frozen=True)
class Spans:
    """When each of S stays takes place."""

    start: Times | None
    end: np.ndarray  # (S,) in hours since the start; infinite if it is unknown
    length: float  # the hours after which no row is wanted

    def since_start(self, times: Times, stay: np.ndarray | slice, source: str) -> np.ndarray:
        """Convert times to hours of the stay. Beside a start that is a date, a number is such."""
        start = self.start
        if times.dated and not (start and start.dated):
            raise InputError(
                f"{source} has dates, but the stays have no date at which they begin. Name its "
                "column as start under [columns] in site.toml."
            )
        return since_start(times, start, start, stay, source) if start else times.hours

    def reach(self, stay: np.ndarray, hours: np.ndarray) -> np.ndarray:
        """Return the mask of the hours that are after neither their stay's end nor the length."""
        return hours <= np.minimum(self.end, self.length)[stay] + SLACK


class Placer:
    """Finds the stay of each row of one table, by its key and, if stays share keys, its time."""

    def __init__(
        self, source: str, keys: pl.Series, spans: Spans, lookback: float, shared: bool
    ) -> None:
        """`shared` says that a stay which is left out may have the key of a kept one."""
        self.source, self.spans, self.lookback = source, spans, lookback
        stays = pl.DataFrame({"key": keys}).with_row_index("stay").drop_nulls()
        self._keys = stays["key"].unique(maintain_order=True)
        self.shared = shared or len(self._keys) < len(stays)
        self._stays = stays.with_columns(key=self.numbers(stays["key"]))
        if self.shared:
            self._order_by_start(keys.name)

    def _order_by_start(self, key: str) -> None:
        start, end = self.spans.start, self.spans.end
        if not (start and np.isfinite(end).any()):
            raise InputError(
                f"Several stays may have the same {key}, so the rows of {self.source} are placed "
                "by their time. Name each stay's start and end under [columns] in site.toml."
            )
        stay = self._stays["stay"].to_numpy()
        stays = self._stays.with_columns(start=start.hours[stay], end=(start.hours + end)[stay])
        self._stays = stays.filter(pl.col("start").is_not_nan()).sort("start", "stay")
        # A row after the end of a stay may lie within an earlier one that outlasts it.
        end_known = pl.when(pl.col("end").is_finite()).then("end").otherwise("start")
        longest = pl.when(end_known == end_known.cum_max()).then("stay").forward_fill()
        self._stays = self._stays.with_columns(
            outer=longest.over("key"), following=pl.col("stay").shift(-1).over("key")
        )
        if endless := int(np.isinf(end[stay]).sum()):
            notice(
                f"{endless:,} stay(s) have no end, so they take the rows of {self.source} with "
                f"their {key} until the next stay begins."
            )
        earlier = pl.col("end").shift().over("key")
        if count := len(self._stays.filter(pl.col("start") < earlier - SLACK, earlier.is_finite())):
            notice(
                f"{count:,} stay(s) begin before the last one with the same {key} has ended. A "
                "measurement in both goes to the one that began later."
            )

    def numbers(self, keys: pl.Series) -> pl.Series:
        """Return a number for each key, which is null if no stay has that key."""
        known = pl.DataFrame({"key": self._keys}).with_row_index("number")
        joined = keys.to_frame("key").join(known, on="key", how="left", maintain_order="left")
        return joined["number"]

    def nearly_matching(self, keys: pl.Series) -> int:
        """Count the keys that differ from a stay's only in leading zeros or letter case."""
        theirs, ours = (k.str.to_lowercase().str.strip_chars_start("0") for k in (keys, self._keys))
        return int(theirs.is_in(ours.implode()).sum())

    def place(self, key: np.ndarray, times: Times) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the rows that lie within a stay, that stay, and the hour in it.

        `key` has the `numbers` of the rows' keys. A row may be within one stay and within the
        lookback of later ones, and is then returned for each.
        """
        rows, stay = self._candidates(key, times)
        hours = self.spans.since_start(times[rows], stay, self.source)
        inside = (hours >= -self.lookback - SLACK) & (hours <= self.spans.end[stay] + SLACK)
        return rows[inside], stay[inside], hours[inside]

    def _candidates(self, key: np.ndarray, times: Times) -> tuple[np.ndarray, np.ndarray]:
        if not self.shared:
            return np.arange(len(key)), self._stays["stay"].to_numpy()[key]
        if self.spans.start and self.spans.start.dated and not times.dated:
            raise InputError(
                f"The times of {self.source} count from the start of a stay, but its key does not "
                "say of which. Join it by the stay's id, or give it dates."
            )
        rows = pl.DataFrame({"key": key, "time": times.hours}).with_row_index("row").sort("time")
        on: dict[str, Any] = {"left_on": "time", "right_on": "start", "by": "key"}
        nearest = partial(rows.join_asof, self._stays, check_sortedness=False, **on)
        stay = pl.when(pl.col("time") > pl.col("end") + SLACK).then("outer").otherwise("stay")
        found = [nearest().select("row", stay.alias("stay"))]
        later = nearest(strategy="forward", allow_exact_matches=False) if self.lookback else None
        within = pl.col("start") - pl.col("time") <= self.lookback + SLACK
        while later is not None and len(later := later.filter(within)):
            found.append(later.select("row", "stay"))
            later = later.select("row", "time", stay="following").join(
                self._stays, on="stay", maintain_order="left"
            )
        pairs = pl.concat(found).drop_nulls("stay")
        return pairs["row"].to_numpy(), pairs["stay"].to_numpy()
