"""A site's training rows, and the sums over them from which a regression is checked and fitted."""

from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np

from secondsite.learners.regression import likelihood
from secondsite.learners.regression.design import LARGEST, Design
from secondsite.learners.regression.expressions import parse
from secondsite.learners.regression.likelihood import Hazards, Rows, Term, add_by_patient
from secondsite.learners.regression.survey import SurveySums, keys_of
from secondsite.learners.tabular.summaries import Feature, feature_chunks, feature_rows
from secondsite.metrics.censoring import CENSORED, COMPETING, EVENT, entries
from secondsite.metrics.small_samples import count_patients
from secondsite.metrics.sums import SortedKeys, summed, summed_values
from secondsite.progress import progress
from secondsite.sites.records.stays import Stays

MOST_KEPT_CELLS = 2**25  # a larger site's columns are made afresh for each pass
GOLDEN = (5**0.5 - 1) / 2  # whose multiples spread evenly between 0 and 1
MOST_LEVERAGE = 0.9  # above this, some combination of the columns is nearly one row's alone


class SiteSums(SurveySums):
    """What one site adds to a regression's totals.

    `later` in a method's arguments asks for only the rows that are followed beyond the horizon.
    """

    def __init__(self, train: Stays, limit: int) -> None:
        super().__init__(train, limit)
        self.rounds = False  # whether its term must be rounded where it counts few patients
        self.last_period = 0.0  # the hour at which the last period that it reaches begins
        self.labels = train.labels.astype(float)
        self.entry: np.ndarray | None = None  # as in `Rows`
        if train.follow_up is not None:
            self.labels = train.follow_up[:, [0, 1, 0]].astype(float)
            if ((entry := entries(train.follow_up)) > 0).any():
                self.entry = np.column_stack([entry, entry])
        self.design = Design(())
        self.hazards: Hazards | None = None
        self.weights: np.ndarray | None = None  # of each row, if only a sample is used
        self._kept: dict[bool, list[Rows]] = {}
        self._pairs: dict[object, np.ndarray] = {}

    @summed
    def sizes(self) -> np.ndarray:
        """Return the stays, the steps, the labelled rows and those of them with the event."""
        events = np.count_nonzero(self.train.labels == 1)
        return np.array([len(self.train), len(self.labelled), self.labelled.sum(), events])

    @summed
    def patients(self, later: bool) -> np.ndarray:
        """Count the patients: all, those with the event by the horizon, and those with a row that
        ends in each way, in the order of `CENSORED`, `EVENT` and `COMPETING`."""
        rows, ending = self.chosen(later), self.labels
        if self.train.follow_up is not None:
            ending = self.labels[:, 1].copy()
            if self.train.target.timed and not later:  # their hazards end at the horizon
                ending[self.chosen(later=True)] = CENSORED
        each = rows, self.train.labels == 1, *(ending == e for e in (CENSORED, EVENT, COMPETING))
        return np.array([self.patients_among(rows & mask) for mask in each])

    @summed
    def endings(self, cuts: np.ndarray) -> np.ndarray:
        """Count the patients whose follow-up ends between each two of these times in hours."""
        rows, count = np.flatnonzero(self.labelled), len(cuts)
        period = np.searchsorted(cuts[1:], self.labels[rows, 0])
        ending = np.zeros((self.patient.max(initial=0) + 1, count), np.int8)
        ending[self.patient[rows], period + 1] = 1
        before, counts = ending.cumsum(1, dtype=np.int16), np.zeros((count, count))
        for start in range(count):
            counts[start] = (before > before[:, start, None]).sum(0)
        return counts

    @cached_property
    def _times(self) -> SortedKeys:
        keys = keys_of(self.labels[self.labelled, 0])
        order = keys.argsort()
        patient = self.patient[self.labelled][order] if self._has_repeats else None
        return SortedKeys(keys[order], patient)

    @summed
    def count_times(self, starts: np.ndarray, width: int) -> np.ndarray:
        """Count the rows and the patients whose follow-up ends in each range of `keys_of`."""
        return self._times.count(starts, width, self.limit)

    @summed
    def events_at(self, keys: np.ndarray) -> np.ndarray:
        """Count the events of any kind at the times that have these keys, and then in all."""
        times = np.sort(keys_of(self.labels[self.labelled & (self.labels[:, 1] != CENSORED), 0]))
        return np.r_[times.searchsorted(keys, "right") - times.searchsorted(keys), len(times)]

    @summed
    def sample(self, every: int) -> np.ndarray:
        """Use only one in `every` of each stay's steps without the event, and at least one.

        They are evenly spaced, and weigh as much as all did. Their number alone decides where they
        begin, so the sample is the same however the stays are divided among sites.
        """
        if every == 1:
            return np.empty(0)
        rows = np.flatnonzero(self.labelled & (self.labels == 0))
        _, first, stay, steps = np.unique(self.train.stay_of_row[rows], True, True, True)
        density = (-(-steps // every) / steps)[stay]
        along = (np.arange(len(rows)) - first[stay]) * density + (steps * GOLDEN % 1)[stay]
        self.weights = np.ones(len(self.labelled))
        self.weights[rows] = 1 / density
        self.labelled[rows] = np.floor(along + density) > np.floor(along)
        return np.empty(0)

    @summed
    def lacking(self, features: list[Feature]) -> np.ndarray:
        """Count the patients who lack each feature, and then the rows that lack each two."""
        blank = np.isnan(feature_rows(self.train, features, self.labelled))
        patients = [count_patients(self.patient[self.labelled][rows]) for rows in blank.T]
        return np.vstack([patients, blank.T @ blank.astype(float)])

    @summed
    def sort_terms(self, texts: list[str]) -> np.ndarray:
        """Sort these expressions' values for a survey. Count the rows in which each has none."""
        rows = feature_rows(self.train, self.design.features, self.labelled)
        columns = self.design.computed(map(parse, texts), rows, self.design.as_fitted(rows))
        usable = [np.where(np.abs(column) <= LARGEST, column, np.nan) for column in columns]
        self._sort(usable, self.patient[self.labelled])
        return np.isnan(usable).sum(1)

    @summed
    def adopt(self, design: Design, hazards: Hazards | None) -> np.ndarray:
        """Take on the design for all further sums."""
        if design != self.design:
            self.forget()
        if hazards and hazards.ties and hazards.ties != (self.hazards and self.hazards.ties):
            times = hazards.on_ties(self.labels[:, ::2] / hazards.horizon)
            tied = np.isin(times, hazards.ties)
            self.labels[:, ::2][tied] = hazards.horizon * times[tied]
            self.forget()
        self.design, self.hazards = design, hazards
        self.last_period = hazards.horizon * hazards.starts[-1] if hazards else 0.0
        return np.empty(0)

    def forget(self) -> None:
        """Make the columns afresh, since the design or the rows have changed."""
        self._kept, self._pairs = {}, {}

    def blur_entries(self, start: float, stop: float, latest: float) -> None:
        """In H, give all who enter between two hours one time, which is no later than `latest`.

        It is their mean or, if they are few, the first hour. The sums of the periods in between
        would otherwise differ by the rows of those few.
        """
        if self.entry is not None:
            hours = self.entry[:, 0]
            inside = self.labelled & (hours > start) & (hours < stop)
            enough = self.patients_among(inside) >= self.limit
            self.entry[inside, 1] = min(hours[inside].mean(), latest) if enough else start

    def chosen(self, later: bool) -> np.ndarray:
        """Return the (R,) mask of the rows to use."""
        if later and self.train.target.horizon:
            return self.labelled & (self.labels[:, 0] > self.train.target.horizon)
        return self.labelled

    @cached_property
    def _clusters(self) -> int:
        return int(self.patient.max(initial=0)) + 1

    @property
    def _has_repeats(self) -> bool:
        return self.patients_among(self.labelled) < self.labelled.sum()

    def chunks(self, later: bool = False) -> Iterator[Rows]:
        """Yield the rows with scaled columns, which are kept only if they are few."""
        chosen, design = self.chosen(later), self.design
        if later in self._kept:
            yield from self._kept[later]
            return
        places, kept = np.flatnonzero(chosen), list[Rows]()
        few = len(places) * len(design.owners) <= MOST_KEPT_CELLS
        with progress("Fitting the regression", 0 if few else len(places)) as advance:
            for values in feature_chunks(self.train, design.features, chosen):
                at, places = np.split(places, [len(values)])
                columns = design.columns(values, design.as_fitted(values))
                if design.shifts.any():
                    columns -= design.shifts
                columns /= design.scales
                entry, weights = (a if a is None else a[at] for a in (self.entry, self.weights))
                rows = Rows(columns, self.labels[at], self.patient[at], entry, weights)
                kept += [rows] if few else []
                yield rows
                advance(len(at))
        self._kept |= {later: kept} if few else {}

    def _groups(self, later: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield rows with the (N, G) groups that each is in: those of the design, and those
        followed into the last period. A site with no rows yields an empty chunk."""
        last, places = self.design.of_indicators, np.flatnonzero(chosen := self.chosen(later))
        each = feature_chunks(self.train, last.features, chosen)
        for values in each if len(places) else [np.empty((0, len(last.features)))]:
            (at, places), groups = np.split(places, [len(values)]), last.groups(values)
            if self.hazards:
                groups = np.c_[groups, self.labels[at, 0] > self.last_period]
            yield at, groups

    @summed
    def pairs(self, later: bool) -> np.ndarray:
        """Count the patients who have a row in each two groups, as an upper triangle."""
        if (key := (later, self.hazards and self.last_period)) not in self._pairs:
            if self._has_repeats:
                counts = _pairs_by_patient((self.patient[at], g) for at, g in self._groups(later))
            else:
                each = (groups.astype(np.float32) for _, groups in self._groups(later))
                counts = sum((block.T @ block for block in each), np.zeros(1))
            self._pairs[key] = counts[np.tri(len(counts), dtype=bool).T]
        return self._pairs[key]

    def patients_in(self, later: bool, cells: np.ndarray) -> np.ndarray:
        """Return the patients who are in any pair of groups that the (G, G) mask marks."""
        pairs, each = cells.astype(np.float32), self._groups(later)
        return np.concatenate([self.patient[at[((g @ pairs) * g).any(1)]] for at, g in each])

    @summed_values
    def products(self, later: bool, columns: list[int]) -> np.ndarray:
        """Return the upper triangle of XᵀX for these columns."""
        total = np.zeros((len(columns),) * 2)
        for rows in self.chunks(later):
            x = rows.only(columns)
            total += x.T @ x
        return total[np.tri(len(total), dtype=bool).T]

    def residuals(
        self, later: bool, columns: list[int], directions: np.ndarray, lengths: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield patients with their partial leverage for each column, and whether any of their rows
        has a leverage near 1. `directions` times `lengths` is the inverse of XᵀX."""
        repeats = self._has_repeats
        sums = np.zeros((self._clusters if repeats else 0, len(columns) + 1))
        for rows in self.chunks(later):
            x = rows.only(columns)
            residuals = x @ directions
            squares, lone = residuals**2, (residuals * x) @ lengths > MOST_LEVERAGE
            if repeats:
                add_by_patient(sums, np.c_[squares, lone].T, rows.patient)
            else:
                yield rows.patient, squares, lone
        yield np.arange(len(sums)), sums[:, :-1], sums[:, -1] > 0

    @summed_values
    def leverages(
        self, later: bool, columns: list[int], directions: np.ndarray, lengths: np.ndarray
    ) -> np.ndarray:
        """Return the patients with a leverage near 1, and then for each column the sum of the
        patients' partial leverages, and the sum of their squares."""
        total = np.zeros(1 + 2 * len(columns))
        for _, partial, lone in self.residuals(later, columns, directions, lengths):
            total += np.r_[lone.sum(), partial.sum(0), (partial**2).sum(0)]
        return total

    @summed_values
    def term(self, beta: np.ndarray) -> np.ndarray:
        """Return the loss at β and then the flat term, for a step of Newton's method."""
        loss, term = self._term_at(beta, 0)
        return np.r_[loss, term.flat(with_variability=False)]

    @summed_values
    def final_term(self, beta: np.ndarray, clustered: bool) -> np.ndarray:
        """Return the flat term that stays in the model. Its variability is by patient wherever one
        has several rows, and everywhere if `clustered` is true."""
        _, term = self._term_at(beta, self._clusters if clustered or self._has_repeats else 0)
        if self.rounds:
            term = term.rounded(weighing_only(self.design, self.hazards), beta)
        return term.flat(with_variability=True)

    def _term_at(self, beta: np.ndarray, clusters: int) -> tuple[float, Term]:
        term_at = self.hazards.term_at if self.hazards else likelihood.term_at
        return term_at(self.chunks(), beta, clusters)


def weighing_only(design: Design, hazards: Hazards | None) -> np.ndarray:
    """Mark the parameters whose sums hold no values: the intercept's, indicators' and periods'."""
    marked = np.isin(np.arange(len(design.owners)), [0, *design.indicators])
    return hazards.spread(marked, True) if hazards else marked


def _pairs_by_patient(chunks: Iterable[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Return the (G, G) counts from the rows' patients and groups. Most rows repeat the last."""
    kept = []
    for patient, groups in chunks:
        new = (np.diff(patient, prepend=-1) != 0) | np.diff(groups, axis=0, prepend=False).any(1)
        kept.append((patient[new], groups[new]))
    patient, groups = map(np.concatenate, zip(*kept, strict=True))
    order = np.argsort(patient, kind="stable")
    patient, groups, counts = patient[order], groups[order], np.zeros((groups.shape[1],) * 2)
    for row, inside in zip(counts, groups.T, strict=True):
        if len(starts := np.flatnonzero(np.diff(patient[inside], prepend=-1))):
            row[:] = np.logical_or.reduceat(groups[inside], starts).sum(0)
    return counts
