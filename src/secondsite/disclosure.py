"""The rule for all that is meant to be shared. docs/privacy.md explains it to a hospital.

No sum, count, quantile, range, term or leaf in a model file or a message rests on fewer than
`min_patients` patients, alone or as the difference of two things that are released. A report, its
metrics.json and its tables show no count under `min_cell_count`, nor anything that gives one away.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Self

from pydantic import Field

MIN_PATIENTS, MIN_CELL_COUNT = 5, 11
LARGEST_LIMIT = 1000

MinPatients = Annotated[int, Field(ge=MIN_PATIENTS, le=LARGEST_LIMIT, strict=True)]
MinCellCount = Annotated[int, Field(ge=1, le=LARGEST_LIMIT, strict=True)]


@dataclass(frozen=True)
class Limits:
    """A hospital's two limits. Its site.toml can raise either, and lower only the report's."""

    min_patients: MinPatients = MIN_PATIENTS
    min_cell_count: MinCellCount = MIN_CELL_COUNT

    @classmethod
    def strictest(cls, each: Iterable[Self]) -> Self:
        """Return the limits for what several hospitals' data go into."""
        patients, cells = zip(
            *((one.min_patients, one.min_cell_count) for one in each), strict=True
        )
        return cls(max(patients), max(cells))


def is_small(count: int, limit: int) -> bool:
    """Tell whether a count of patients is too small to be released. A count of 0 is not."""
    return 0 < count < limit


def rounded_down(count: int, limit: int) -> int:
    """Round a count down to a multiple of the limit, so that no small difference from another
    count can be told from it."""
    return count - count % limit
