"""The data dictionary, which says how each column of a site was read, and why."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Entry:
    """How one column, or one variable of a long table, was read."""

    column: str
