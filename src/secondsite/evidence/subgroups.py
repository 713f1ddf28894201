"""Measures by subgroup, with small counts withheld so that no patient can be identified."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np

from secondsite.evidence.estimate import Estimate
from secondsite.evidence.measures import measure
from secondsite.evidence.sample import Grouping, Sample

SMALLEST_COUNT = 11
SMALL, WITHHELD = f"<{SMALLEST_COUNT}", "withheld"
# A fraction such as a sensitivity of 20/37 would reveal a withheld count. Once rounded, these
# measures do not.
_NO_FRACTIONS = ("auroc", "observed_expected", "intercept", "slope")

Count = int | str  # a number, SMALL, or WITHHELD if it would reveal a small count


@dataclass(frozen=True)
class Subgroup:
    """The counts and measures of one subgroup, as they may be published."""

    name: str
    patients: Count
    with_event: Count  # patients with the event, or with the rarest of several outcomes that occurs
    measures: dict[str, Estimate] = field(default_factory=dict)  # none if a count is small


def shown(count: int, total: int | None = None) -> Count:
    """Return a count as it may be published.

    With `total`, the count is also withheld if the remainder is small.
    """
    if 0 < count < SMALLEST_COUNT:
        return SMALL
    return WITHHELD if total is not None and 0 < total - count < SMALLEST_COUNT else count


def patients_with_event(sample: Sample) -> list[int]:
    """Count the patients with the event, for each outcome."""
    events = (sample.labels == 1) & sample.usable
    return [len(np.unique(sample.patient[rows])) for rows in events.T]


def subgroups(sample: Sample, grouping: Grouping, resamples: int) -> list[Subgroup]:
    """Evaluate each subgroup that has rows, except those whose counts are small."""
    found = []
    for index in np.unique(grouping.of_row):
        part = sample.select(grouping.of_row == index)
        patients = int(part.patient.max()) + 1
        events = min(filter(None, patients_with_event(part)), default=0)
        group = Subgroup(grouping.names[index], shown(patients), shown(events, patients))
        if group.patients == SMALL:
            group = replace(group, with_event=SMALL)
        elif isinstance(group.with_event, int):
            draws = measure(part, resamples)
            group = replace(group, measures={key: d.estimate() for key, d in draws.items()})
        found.append(group)
    return _withhold_one_more(_withhold_one_more(found, "patients"), "with_event")


def without_remainders(whole: list[Subgroup], parts: Sequence[list[Subgroup]]) -> list[Subgroup]:
    """Withhold each count of several sites together from which theirs could be subtracted, to
    leave a small count."""
    for column in ("patients", "with_event"):
        visible = Counter[str]()
        for group in chain(*parts):
            if isinstance(count := getattr(group, column), int):
                visible[group.name] += count
        whole = [
            _withheld(group, column)
            if isinstance(count := getattr(group, column), int)
            and 0 < count - visible[group.name] < SMALLEST_COUNT
            else group
            for group in whole
        ]
        whole = _withhold_one_more(whole, column)
    return whole


def one_more_to_withhold(counts: Sequence[Count]) -> int | None:
    """If only one of these counts is hidden, return the place of the next smallest.

    That must be hidden too, or the first could be calculated from their total.
    """
    visible = [(count == 0, count, at) for at, count in enumerate(counts) if isinstance(count, int)]
    return min(visible)[-1] if visible and len(visible) == len(counts) - 1 else None


def _withhold_one_more(groups: list[Subgroup], column: str) -> list[Subgroup]:
    at = one_more_to_withhold([getattr(group, column) for group in groups])
    return [_withheld(group, column) if n == at else group for n, group in enumerate(groups)]


def _withheld(group: Subgroup, column: str) -> Subgroup:
    safe = {k: _rounded(e) for k, e in group.measures.items() if k.startswith(_NO_FRACTIONS)}
    changes: dict[str, Any] = {column: WITHHELD, "measures": safe}
    return replace(group, **changes)


def _rounded(estimate: Estimate) -> Estimate:
    ends = (estimate.value, estimate.lower, estimate.upper)
    value, lower, upper = (None if end is None else round(end, 3) for end in ends)
    return Estimate(value, lower, upper, estimate.reason)
