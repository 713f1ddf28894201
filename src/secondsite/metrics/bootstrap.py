"""The bootstrap over patients, which computes many resamples at a time.

A resample is a count for each patient, so the rows are sorted once and then only reweighted. The
resamples that are computed together are called lanes. The counts depend only on the number of
patients and the site's seed, so two models on the same rows get the same resamples, and two sites
get independent ones.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from secondsite.metrics.estimate import Estimate
from secondsite.parallel import in_threads, kernel
from secondsite.progress import progress

LANES = 64  # resamples in one pass over the rows; a patient's counts fill one cache line
FEW_PATIENTS = 1024  # up to here, a pass is quicker than handing it to a thread
LEVEL = 0.95  # of every confidence interval
Z = 1.959963984540054  # the normal quantile for that level
FEWEST_RESAMPLES = 20  # with fewer, no interval is given


@dataclass(frozen=True)
class Statistic:
    """One or more measures that can be computed for any resample of the patients.

    `compute` maps counts (patients, lanes) to named arrays (..., lanes), which hold NaN where a
    measure is undefined.
    """

    compute: Callable[[np.ndarray], Mapping[str, np.ndarray]]
    reasons: Mapping[str, str | None] = field(default_factory=dict)  # why each may be undefined


StatisticOf = Callable[[np.ndarray, np.ndarray, np.ndarray], Statistic]  # labels, risks, patients


@dataclass(frozen=True)
class Draws:
    """A measure's values along the last axis: first on the data, and then in each resample."""

    values: np.ndarray
    reason: str | None = None
    unreliable: bool = False  # there are too few events for the resamples to give an interval
    limits: tuple[float, float] | None = None  # an exact or score interval that replaces theirs

    def __sub__(self, other: "Draws") -> "Draws":
        reason = self.reason if np.isnan(self.values[..., 0]).any() else other.reason
        return Draws(self.values - other.values, reason, self.unreliable or other.unreliable)

    @property
    def resampled(self) -> np.ndarray:
        """The values in the resamples that define the measure, if they can give an interval.

        They cannot if there are few, or if the measure is undefined in half of them or more.
        """
        others = self.values[1:]
        defined = others[np.isfinite(others)]
        enough = len(defined) >= FEWEST_RESAMPLES and 2 * len(defined) > len(others)
        return defined if enough and not self.unreliable else defined[:0]

    def estimate(self) -> Estimate:
        """Return the value with its percentile interval, or with the one that replaces that.

        An interval of no width is given only for 0, as between two models that are the same.
        """
        value, skipped = float(self.values[0]), np.count_nonzero(np.isnan(self.values[1:]))
        if not np.isfinite(value):
            return Estimate(None, reason=self.reason or "it has no rows", skipped=int(skipped))
        ends = self.limits
        if len(ordered := np.sort(self.resampled)):
            places = np.array([1 - LEVEL, 1 + LEVEL]) / 2 * (len(ordered) - 1)
            lower, upper = np.interp(places, np.arange(len(ordered)), ordered).tolist()
            ends = (lower, upper) if lower < upper or not value else None
        low, high = ends or (None, None)
        return Estimate(value, low, high, skipped=int(skipped))


def resample(
    statistics: Sequence[Statistic], patients: int, resamples: int, seed: int = 0
) -> dict[str, Draws]:
    """Compute every measure of these statistics on the data and in each resample.

    With only one patient, the resampled values are undefined.
    """
    lanes = resamples + 1

    def block(start: int, size: int) -> dict[str, np.ndarray]:
        counts = patient_counts(patients, start, min(size, lanes - start), seed)
        with np.errstate(divide="ignore", invalid="ignore"):
            return {k: v for statistic in statistics for k, v in statistic.compute(counts).items()}

    def announced(start: int) -> dict[str, np.ndarray]:
        found = block(start, LANES)
        advance(1)
        return found

    if patients <= FEW_PATIENTS or lanes <= LANES:
        blocks = [block(start, 16 * LANES) for start in range(0, lanes, 16 * LANES)]
    else:
        starts = range(0, lanes, LANES)
        with progress("Resampling patients", len(starts)) as advance:
            blocks = in_threads(announced, starts)
    reasons = {key: why for statistic in statistics for key, why in statistic.reasons.items()}
    draws = {}
    for key in blocks[0]:
        values = np.concatenate([found[key] for found in blocks], axis=-1)
        values[np.isinf(values)] = np.nan  # from a division by zero
        if patients < 2:
            values[..., 1:] = np.nan
        draws[key] = Draws(values, reasons.get(key))
    return draws


def seed_after(seed: int, resamples: int) -> int:
    """Return the seed whose resamples are those that follow the first `resamples` of this one."""
    return seed + (resamples << 40)


@kernel
def patient_counts(patients: int, first: int, lanes: int, seed: int) -> np.ndarray:
    """Return how often each patient is drawn in each resample, as (patients, lanes).

    The resamples are numbered from `first`, and resample 0 is the data itself. The random generator
    is SplitMix64, started from the resample's number and a 32-bit seed.
    """
    u = np.uint64
    drawn = np.zeros((lanes, patients), np.uint8)
    for lane in range(lanes):
        row, state = drawn[lane], (u(first + lane) << u(40)) + u(seed)
        if first + lane == 0:
            row[:] = 1
            continue
        for _ in range(patients):
            state += u(0x9E3779B97F4A7C15)
            z = (state ^ (state >> u(30))) * u(0xBF58476D1CE4E5B9)
            z = (z ^ (z >> u(27))) * u(0x94D049BB133111EB)
            row[((z >> u(32)) * u(patients)) >> u(32)] += 1
    counts = np.empty((patients, lanes), np.uint8)
    for start in range(0, patients, 256):  # in tiles, which stay in the cache
        for lane in range(lanes):
            source, target = drawn[lane, start : start + 256], counts[start : start + 256, lane]
            for index in range(len(source)):
                target[index] = source[index]
    return counts


def weighted_sums(
    patient: np.ndarray,
    columns: Sequence[np.ndarray],
    bins: np.ndarray | None = None,
    size: int = 1,
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that sums each column over the rows of each resample.

    It maps counts (patients, lanes) to sums (columns, bins, lanes). `bins` puts each row into one
    of `size` bins.
    """
    cell = patient.astype(np.int64) * size + (0 if bins is None else bins)
    if size == 1:  # patients are numbered from 0, so they need no sorting
        cells, of_row = np.arange(cell.max(initial=-1) + 1), cell
    else:
        cells, of_row = np.unique(cell, return_inverse=True)
    totals = np.empty((len(cells), len(columns)))
    for index, column in enumerate(columns):
        totals[:, index] = np.bincount(of_row, column, len(cells))
    owner, place = (part.astype(np.uint32) for part in np.divmod(cells, size))
    return lambda counts: _sums(owner, place, totals, size, counts).transpose(1, 0, 2)


@kernel
def _sums(
    owner: np.ndarray, place: np.ndarray, totals: np.ndarray, size: int, counts: np.ndarray
) -> np.ndarray:
    """Add each row of `totals` to the bin `place`, weighted by the count of the patient `owner`."""
    lanes = counts.shape[1]
    sums, weights = np.zeros((size, totals.shape[1], lanes)), np.empty(lanes)
    for cell in range(len(owner)):
        who, where = owner[cell], place[cell]
        for lane in range(lanes):
            weights[lane] = counts[who, lane]
        for column in range(totals.shape[1]):
            total = totals[cell, column]
            if total != 0:
                for lane in range(lanes):
                    sums[where, column, lane] += total * weights[lane]
    return sums
