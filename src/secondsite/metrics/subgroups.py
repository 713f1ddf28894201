"""Evaluate a site's predictions within subgroups of its patients."""

from dataclasses import dataclass, field

import numpy as np

from secondsite.disclosure import Count, shown
from secondsite.metrics.counts import patients_with_event
from secondsite.metrics.estimate import Estimate
from secondsite.metrics.measures import measure
from secondsite.metrics.sample import Grouping, Sample


@dataclass(frozen=True)
class Subgroup:
    """The counts and measures of one subgroup. Its counts are exact until it is published."""

    name: str
    patients: Count
    with_event: Count  # patients with the event, or with the rarest of several outcomes that occurs
    measures: dict[str, Estimate] = field(default_factory=dict)  # none if a count is small


def subgroups(sample: Sample, grouping: Grouping, resamples: int, limit: int) -> list[Subgroup]:
    """Count each subgroup that has rows, and evaluate those that have no small count."""
    found = []
    for index in np.unique(grouping.of_row):
        part = sample.select(grouping.of_row == index)
        patients, each = part.patient_count, patients_with_event(part)
        events, measures = min(filter(None, each), default=0), {}
        if all(isinstance(shown(count, limit, patients), int) for count in each):
            measures = {key: d.estimate() for key, d in measure(part, resamples).items()}
        found.append(Subgroup(grouping.names[index], patients, events, measures))
    return found
