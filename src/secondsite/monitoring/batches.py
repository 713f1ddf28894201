"""Cut a site's rows into batches of whole days, in the order in which they became known.

A batch depends only on the rows up to its last day. So later rows never change an earlier update or
alarm, and a run that is continued gives the same as one run over all.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from secondsite.disclosure import MIN_PATIENTS
from secondsite.metrics.censoring import CENSORED, OUTLASTED, FollowUp

SHARE, LARGEST = 1 / 500, 100  # a batch has this share of the patients so far, up to so many


@dataclass(frozen=True)
class Batches:
    """B batches. Batch b has `rows[bounds[b]:bounds[b + 1]]`."""

    rows: np.ndarray  # numbers of the site's rows, less those that fill no batch yet
    bounds: np.ndarray  # (B + 1,)
    days: np.ndarray  # (B,) the last day of each
    weights: np.ndarray  # for each of `rows`, how much of an independent patient it is worth

    def __len__(self) -> int:
        return len(self.days)

    @classmethod
    def of(
        cls,
        rows: np.ndarray,
        day: np.ndarray,
        patient: np.ndarray,
        fewest: int,
        follow_up: FollowUp | None = None,
    ) -> Self:
        """Put the `rows` in order of their `day`, into batches of at least `fewest` patients.

        The other arrays have an entry for every row of the site. A batch in which some were lost to
        follow-up waits for a few who were not, since the weights let those stand in for them.
        """
        rows = rows[np.argsort(day[rows], kind="stable")]
        days, patients = day[rows], patient[rows]
        ends = np.flatnonzero(np.diff(days, append=np.inf)) + 1
        seen = np.cumsum(is_first(patients))
        fillers = np.flatnonzero(is_first(patients * len(rows) + np.searchsorted(days, days)))
        status = np.full(len(rows), OUTLASTED) if follow_up is None else follow_up.status[rows]
        lost, outlasted = (np.r_[0, np.cumsum(status == end)] for end in (CENSORED, OUTLASTED))
        bounds, weights = [0], np.ones(len(rows))
        while (start := bounds[-1]) < len(rows):
            size = max(fewest, min(int(SHARE * seen[start]), LARGEST))
            if (last := fillers.searchsorted(start) + size - 1) >= len(fillers):
                break
            for end in ends[ends.searchsorted(fillers[last] + 1) :]:
                stand_ins = outlasted[end] - outlasted[start] >= MIN_PATIENTS
                is_complete = lost[end] == lost[start]
                if (is_complete or stand_ins) and len(set(patients[start:end].tolist())) >= fewest:
                    break
            else:
                break
            if follow_up is not None and (not is_complete or follow_up.is_delayed):
                known = 1 - lost[end] / end  # weights add up to more patients than are known
                weights[start:end] = known * follow_up.select(rows[start:end]).weights
            bounds.append(int(end))
        edges = np.array(bounds)
        return cls(rows[: edges[-1]], edges, days[edges[1:] - 1], weights[: edges[-1]])

    @property
    def batch_of_row(self) -> np.ndarray:
        return np.repeat(np.arange(len(self)), np.diff(self.bounds))

    def totals(self, values: np.ndarray) -> np.ndarray:
        """Add up a value for each of `rows` over the first 0 to B batches."""
        return np.r_[0.0, np.cumsum(values)][self.bounds]

    def histograms(self, bins: np.ndarray, count: int, weights: np.ndarray | None) -> np.ndarray:
        """Return (B + 1, count) `totals` of the rows that fall into each bin."""
        each = np.bincount((self.batch_of_row + 1) * count + bins, weights, (len(self) + 1) * count)
        return each.reshape(-1, count).cumsum(0)

    def by_patient(self, events: np.ndarray, patient: np.ndarray) -> Self:
        """Scale the weights so that all a patient's rows with the event count as one event.

        Until there is an event, all a patient's rows count as one. Both arrays are for `rows`.
        """
        first_event = np.zeros(len(events), bool)
        first_event[events] = is_first(patient[events])
        counted, rows = self.totals(first_event)[1:], self.totals(events)[1:]
        of_all = self.totals(is_first(patient))[1:] / self.bounds[1:]
        worth = np.where(rows > 0, counted / rows.clip(min=1), of_all)
        return type(self)(
            self.rows, self.bounds, self.days, self.weights * worth[self.batch_of_row]
        )


def is_first(values: np.ndarray) -> np.ndarray:
    """Mark the first place of each value."""
    found = np.zeros(len(values), bool)
    found[np.unique(values, return_index=True)[1]] = True
    return found
