"""The rule for all that is meant to be shared. docs/guides/privacy.md explains it to a hospital.

No sum, count, quantile, range, term or leaf in a model file or a message rests on fewer than
`min_patients` patients, alone or as the difference of two things that are released. A report, its
metrics.json and its tables show no count under `min_cell_count`, nor anything that gives one away.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Generic, Self, TypeVar

from pydantic import Field

MIN_PATIENTS, MIN_CELL_COUNT = 5, 11
LARGEST_LIMIT = 1000
WITHHELD = "withheld"

Count = int | str  # a number, such as "<11" if it is small, or WITHHELD if it would reveal one
Place = TypeVar("Place", bound=Hashable)  # of a count in a table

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


def small(limit: int) -> str:
    """Return what stands in the place of a small count."""
    return f"<{limit}"


def shown(count: int, limit: int, total: int | None = None) -> Count:
    """Return a count as it may be published.

    With `total`, the count is also withheld if the remainder is small. If the total is under twice
    the limit, to say which of the two is small would come near to saying how small.
    """
    if total is None or is_small(total, limit):
        return small(limit) if is_small(count if total is None else total, limit) else count
    if is_small(count, limit):
        return small(limit) if total >= 2 * limit - 1 else WITHHELD
    return WITHHELD if is_small(total - count, limit) else count


def rough_share(share: float, size: int, limit: int) -> float | None:
    """Round a share of `size` patients so far that twice the limit of them fit into one step, or
    return None if they are too few for that."""
    steps = next((n for n in (100, 50, 20, 10, 5) if size >= 2 * limit * n), None)
    return None if steps is None else round(share * steps) / steps


@dataclass(frozen=True)
class Sum(Generic[Place]):
    """Counts that add up to another. `spare` is the one to withhold first, if one must be."""

    total: Place
    terms: Sequence[Place]
    spare: Place | None = None


def withhold_further(
    cells: dict[Place, Count],
    exact: Mapping[Place, int],
    sums: Sequence[Sum[Place]],
    limit: int,
    ties: Sequence[tuple[Place, Place]] = (),
) -> None:
    """Withhold more of the `cells`, until no sum gives a hidden count away.

    This is complementary suppression. Of each pair in `ties`, the second is withheld whenever the
    first is hidden.
    """
    tied = defaultdict[Place, list[Place]](list)
    for cause, effect in ties:
        tied[cause].append(effect)

    def withhold(place: Place) -> None:
        if isinstance(cells[place], int):
            cells[place] = WITHHELD
            for effect in tied[place]:
                withhold(effect)

    for cause, effect in ties:
        if isinstance(cells[cause], str):
            withhold(effect)
    changed = True
    while changed:
        changed = False
        for line in sums:
            if (place := _one_more_to_withhold(cells, exact, line, limit)) is not None:
                withhold(place)
                changed = True


def _one_more_to_withhold(
    cells: Mapping[Place, Count], exact: Mapping[Place, int], line: Sum[Place], limit: int
) -> Place | None:
    hidden = [place for place in line.terms if isinstance(cells[place], str)]
    if isinstance(cells[line.total], str):
        if hidden:
            return None
    else:
        # What the shown terms leave of the total must be no small count, and must leave room for
        # more than one value of each hidden term.
        left, few = sum(exact[p] for p in hidden), sum(exact[p] < limit for p in hidden)
        least, most = few + (len(hidden) - few) * limit, len(hidden) * (limit - 1)
        pinned = len(hidden) == 1 or left == least or (few == len(hidden) and left == most)
        if not hidden or not exact[line.total] or not (pinned or left < limit):
            return None
    visible = [p for p in line.terms if isinstance(cells[p], int) and exact[p]]
    visible.sort(key=exact.__getitem__)
    visible += [line.total] if isinstance(cells[line.total], int) else []
    return line.spare if line.spare in visible else next(iter(visible), None)
