"""Find the items of a table whose times are only dates, which count from the end of their day."""

from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import polars as pl

from secondsite.tables.times import Times, are_dates_alone, on_the_clock, rest_of_day


class DatesAlone:
    """Watches a table's times while it is read. If `settle` then finds items that have only dates,
    the table must be read again, and their times are moved."""

    def __init__(self, zone: str | None) -> None:
        self.zone = zone
        self.found: dict[str, set[str]] = {}  # the items, by the role of their column of times
        self._midnights = defaultdict[str, Counter[str]](Counter)
        self._full_hours = defaultdict[str, Counter[str]](Counter)

    def moved(self, role: str, items: pl.Series, times: Times) -> Times:
        """Return these rows' times as they count. The end of a rate moves with its start."""
        midnight, full_hour = on_the_clock(times, self.zone)
        if not self.found:
            for counts, rows in ((self._midnights, midnight), (self._full_hours, full_hour)):
                counts[role].update(dict(items.filter(rows).alias("item").value_counts().rows()))
            return times
        late = items.is_in(list(self.found.get("time" if role == "end" else role, ())))
        rest = np.where(midnight & late.to_numpy(), rest_of_day(times, self.zone), 0)
        return replace(times, hours=times.hours + rest)

    def settle(self) -> bool:
        """Decide which items have only dates, and return whether any has."""
        for role in ("time", "known"):
            midnights, others = self._midnights[role].items(), self._full_hours[role]
            if items := {item for item, n in midnights if are_dates_alone(n, others[item])}:
                self.found[role] = items
        return bool(self.found)
