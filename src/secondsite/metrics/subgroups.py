"""Evaluate a site's predictions within subgroups of its patients."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from secondsite.disclosure import Count, shown
from secondsite.metrics.bootstrap import Draws
from secondsite.metrics.counts import patients_with_event
from secondsite.metrics.estimate import Estimate
from secondsite.metrics.measures import measure
from secondsite.metrics.sample import Grouping, Sample
from secondsite.metrics.small_samples import count_patients

SMALL_GROUP = "a small group"


@dataclass(frozen=True)
class Subgroup:
    """The counts and measures of one subgroup. Its counts are exact until it is published."""

    name: str
    patients: Count
    with_event: Count  # patients with the event, or with the rarest of several outcomes that occurs
    measures: dict[str, Estimate] = field(default_factory=dict)  # none if a count is small


def subgroups(sample: Sample, grouping: Grouping, resamples: int, limit: int) -> list[Subgroup]:
    """Count each subgroup that has rows, and evaluate those that have no small count."""
    return [
        evaluate_group(grouping.names[index], part, resamples, limit)[0]
        for index, part in parts(sample, grouping)
    ]


def parts(sample: Sample, grouping: Grouping) -> Iterator[tuple[int, Sample]]:
    """Yield the number and the rows of each subgroup that has any.

    Their resamples can be subtracted from each other. If some patient has rows in two subgroups,
    all the patients are drawn together. Otherwise each subgroup's are drawn among themselves.
    """
    last = np.zeros(sample.patient_count, grouping.of_row.dtype)
    last[sample.patient] = grouping.of_row
    shared = (last[sample.patient] != grouping.of_row).any()
    for index in np.unique(grouping.of_row).tolist():
        part = sample.select(rows := grouping.of_row == index)
        if shared:
            yield index, replace(part, patient=sample.patient[rows], drawn_from=len(last))
        else:
            yield index, replace(part, seed=zlib.crc32(grouping.names[index].encode(), part.seed))


def evaluate_group(
    name: str, part: Sample, resamples: int, limit: int
) -> tuple[Subgroup, dict[str, Draws]]:
    """Return a subgroup's results, and the resampled values behind them."""
    draws = {} if has_small_count(part, limit) else measure(part, resamples)
    events = min(filter(None, patients_with_event(part)), default=0)
    measures = {key: each.estimate() for key, each in draws.items()}
    return Subgroup(name, count_patients(part.patient), events, measures), draws


def has_small_count(part: Sample, limit: int) -> bool:
    """Tell whether the patients, those with an outcome or those without it are too few to show."""
    patients = count_patients(part.patient)
    return any(isinstance(shown(n, limit, patients), str) for n in patients_with_event(part))
