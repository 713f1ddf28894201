"""Find the variables and their distributions from counts over all the sites.

No site sends a name or a value by itself. A name is spelled out only once enough patients are known
to have it, and a distribution is a histogram with enough patients in each bin.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from pydantic import TypeAdapter

from secondsite.errors import InputError, listed
from secondsite.learners.content import row_hashes
from secondsite.learners.few_patients import patient_numbers
from secondsite.learners.tabular.summaries import Feature, feature_rows, features_of
from secondsite.learners.variables import Variable
from secondsite.metrics.small_samples import count_patients
from secondsite.metrics.sums import SortedKeys, Totals, histogram, summed
from secondsite.notices import notice
from secondsite.sites.cache import blocks
from secondsite.sites.records.levels import (
    Level,
    Name,
    category,
    told_apart,
    variable_of,
    with_parts,
)
from secondsite.sites.records.stays import Stays

NAME_BYTES, SPELLING_BYTES = 4, 2  # of the hashes of a name in lower case, and as it is spelled
BITS, SIGN = 32, 2**31  # of a value
FINEST_SHARE = 1 / 64  # of the rows; a bin with fewer is not divided
SHARES = (np.arange(20) + 0.5) / 20  # the quantiles that stand for a distribution
LOTS = 251  # the different hashes of a row
MOST_CELLS = 2**24  # of more, evenly spaced rows are surveyed
MOST_CELLS_OF_STAYS = 2**22  # whose steps largely repeat each other

_NAMES = TypeAdapter(list[Name])


class SurveySums:
    """What one site adds to the survey."""

    def __init__(self, train: Stays, limit: int) -> None:
        self.train, self.limit = train, limit
        self.labelled = ~np.isnan(train.labels)

    @cached_property
    def patient(self) -> np.ndarray:
        """The (R,) number of each row's patient."""
        return patient_numbers(self.train).astype(np.int32)[self.train.stay_of_row]

    def patients_among(self, rows: np.ndarray) -> int:
        return count_patients(self.patient[rows])

    @cached_property
    def _counts(self) -> dict[str, np.ndarray]:
        """For each variable: the patients who have it, the rows that do, the patients in whom it
        changes, and whether it is a treatment. To have a category is to be in it."""
        found, stay = {}, self.train.stay_of_row
        for at, name in enumerate(self.train.variables):
            values, treatment = self.train.column(at), name in self.train.treatments
            rows = np.flatnonzero(~np.isnan(values))
            changes = rows[1:][(np.diff(values[rows]) != 0) & (np.diff(stay[rows]) == 0)]
            given = rows[values[rows] != 0]
            patients = self.patients_among(given if treatment or isinstance(name, Level) else rows)
            counts = len(given if treatment else rows), self.patients_among(changes), treatment
            found[name] = np.array([patients, *counts])
        return found

    @cached_property
    def _hashes(self) -> dict[int, str]:
        return {
            _hash_of(*with_parts(n)) if isinstance(n, Level) else _hash_of(n): n
            for n, counts in self._counts.items()
            if counts[0]
        }

    @summed
    def next_bytes(self, prefixes: list[int], known: int) -> np.ndarray:
        """Count patients by the next byte of their names' hashes, whose `known` first bytes are one
        of the `prefixes`."""
        place, counts = {p: at for at, p in enumerate(prefixes)}, np.zeros((len(prefixes), 256))
        for key, name in self._hashes.items():
            prefix, following = divmod(key >> 8 * (NAME_BYTES + SPELLING_BYTES - known - 1), 256)
            if prefix in place:
                counts[place[prefix], following] += min(self._counts[name][0], self.limit)
        return counts

    @summed
    def spell(self, hashes: list[int], length: int) -> np.ndarray:
        """Return for each name that is here a 1, its length, and its first characters."""
        found = np.zeros((len(hashes), 2 + length))
        for row, key in zip(found, hashes, strict=True):
            if key in self._hashes:
                text = _as_text(self._hashes[key])
                row[:] = 1, len(text), *map(ord, text[:length].ljust(length))
        return found

    @summed
    def read_as_numbers(self, names: list[Name]) -> np.ndarray:
        """Count the variables that are numbers here, although these names have their categories."""
        kinds = {category(name) for name in names}
        numbers = (name for name in self._hashes.values() if not isinstance(name, Level))
        return np.array([sum(category(Level(name, "")) in kinds for name in numbers)])

    @summed
    def describe(self, names: list[Name]) -> np.ndarray:
        """Return each variable's `_counts`, and tell the site of those that are left out."""
        wanted = {name.casefold() for name in names}
        rare = [name for name in self._hashes.values() if name.casefold() not in wanted]
        few, levels = (
            f"under {self.limit} training patients",
            [n for n in rare if isinstance(n, Level)],
        )
        for stem, count in Counter(map(variable_of, levels)).items():
            notice(f"{count:,} value(s) of {stem} have {few} each, and get no term of their own.")
        if numbers := [name for name in rare if name not in levels]:
            which = "" if self.train.long else f": {listed(numbers)}"  # a cell may name a patient
            notice(f"Some variables have a value for {few}, and are left out{which}.")
        counts = {name.casefold(): counts for name, counts in self._counts.items()}
        # A category that nobody here is in was still recorded wherever its variable was.
        siblings = {category(n): counts * [0, 1, 0, 0] for n, counts in self._counts.items()}
        each = (counts.get(n.casefold(), siblings.get(category(n), np.zeros(4))) for n in names)
        return np.array(list(each)).reshape(-1, 4)

    @summed
    def lots(self, levels: list[Name]) -> np.ndarray:
        """Add up a hash of the rows in each level, to choose among equally common ones."""
        train, total = self.train, np.zeros(len(levels))
        for rows in blocks(train.values):
            hashes = row_hashes(train.values[rows], train.labels[rows]) % np.uint64(LOTS)
            inside = train.aligned(levels, np.arange(*rows.indices(len(train.time)))) == 1
            total += hashes.astype(float) @ inside
        return total

    @summed
    def sort_values(self, features: list[Feature], stride: int) -> np.ndarray:
        """Sort each feature's values, and then the times of follow-up. Return the rows used."""
        chosen = np.zeros(len(self.labelled), bool)
        chosen[np.flatnonzero(self.labelled)[::stride]] = True
        columns = list(np.ascontiguousarray(feature_rows(self.train, features, chosen).T))
        if self.train.follow_up is not None:
            columns.append(self.train.follow_up[chosen, 0])
        return self._sort(columns, self.patient[chosen])

    def _sort(self, columns: Sequence[np.ndarray], patient: np.ndarray) -> np.ndarray:
        several, keys, owners = count_patients(patient) < len(patient), [], []
        for group, column in enumerate(columns):
            known = ~np.isnan(column)
            if several:
                owners.append(patient[known][column[known].argsort()])
            keys.append(keys_of(np.sort(column[known])) + (group << BITS))
        self._sorted = SortedKeys(
            np.concatenate([np.empty(0, np.int64), *keys]),
            np.concatenate(owners) if owners else None,
        )
        return np.array([len(patient)])

    @summed
    def count(self, starts: np.ndarray, width: int) -> np.ndarray:
        return self._sorted.count(starts, width, self.limit)


@lru_cache(2**14)
def _hash_of(*parts: str) -> int:
    """Return the hash of a name in lower case, followed by that of its spelling."""
    name = Level(*parts) if len(parts) > 1 else parts[0]
    each = (name.casefold(), NAME_BYTES), (name, SPELLING_BYTES)
    digests = (hashlib.blake2b(_as_text(n).encode(), digest_size=size) for n, size in each)
    return int.from_bytes(b"".join(digest.digest() for digest in digests))


def _as_text(name: str) -> str:
    """Return a name as JSON, which has the parts of a level."""
    return json.dumps(with_parts(name), ensure_ascii=False)


def keys_of(values: np.ndarray) -> np.ndarray:
    """Return whole numbers that are in the order of these values.

    Every 0 is taken as −0, so that the first halving parts it from the positive values.
    """
    bits = (-(np.float32(0) - values.astype(np.float32))).view(np.int32)
    return (bits ^ (bits >> 31 | -SIGN)).view(np.uint32).astype(np.int64)


def values_of(keys: np.ndarray) -> np.ndarray:
    bits = np.where(keys < SIGN, 2 * SIGN - 1 - keys, keys - SIGN)
    return bits.astype(np.uint32).view(np.float32).astype(np.float64) + 0.0


def common_names(totals: Totals, limit: int) -> list[str]:
    """Return the variables and categories that `limit` patients have at all the sites together.

    Their hashes are found byte by byte, and only a prefix with enough patients is followed. Of
    several spellings, the commonest is taken.
    """
    hashes = [0]
    for known in range(NAME_BYTES + SPELLING_BYTES):
        counts = totals(SurveySums.next_bytes, hashes, known)
        if known < NAME_BYTES:
            hashes = [256 * hashes[at] + byte for at, byte in np.argwhere(counts >= limit).tolist()]
        else:
            hashes = [
                256 * key + int(row.argmax()) for key, row in zip(hashes, counts, strict=True)
            ]
        if not hashes:
            return []
    sites, lengths = totals(SurveySums.spell, hashes, 0).T
    spelled = totals(SurveySums.spell, hashes, int((lengths / sites).max())) / sites[:, None]
    if (spelled % 1).any():
        raise InputError("Two variables' names have the same hash. Rename one in site.toml.")
    texts = ("".join(map(chr, row[2 : 2 + row[1]])) for row in spelled.astype(int))
    names: list[str] = _NAMES.validate_json(f"[{','.join(texts)}]")
    return list(told_apart(sorted(names, key=lambda name: name.casefold())))


@dataclass(frozen=True, eq=False)
class Distribution:
    """The distribution of one feature over all the sites."""

    feature: Feature
    variable: Variable  # that it summarises, with its patients and its share of the steps
    points: np.ndarray  # a value for each bin of its histogram, in ascending order
    weights: np.ndarray  # the share of the rows in each bin
    incomplete: bool  # whether any row lacks it

    def quantiles(self, *shares: float) -> np.ndarray:
        return self.points[self._below.searchsorted(shares)]

    @cached_property
    def _below(self) -> np.ndarray:
        return self.weights[:-1].cumsum() + 1e-9

    @cached_property
    def spread(self) -> float:
        """A standard deviation that the outermost values have no part in."""
        return float(self.usual.std()) * (self.different > 1)

    @cached_property
    def different(self) -> int:
        """How many different values are `usual`."""
        return len(set(self.usual.tolist()))

    @cached_property
    def usual(self) -> np.ndarray:
        """Its quantiles at the `SHARES`."""
        return self.quantiles(*SHARES.tolist())

    def smooth_quantiles(self, *shares: float) -> np.ndarray:
        return np.interp(shares, SHARES, self.usual)

    def sd_of(self, values: np.ndarray) -> float:
        """Return the standard deviation of a function that has these values at the points."""
        return float(np.sqrt(self.weights @ (values - self.weights @ values) ** 2))


def histograms(totals: Totals, count: int, limit: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return a value and the rows for each bin, for each column that the sites sorted last."""

    def counted(starts: np.ndarray, width: int) -> np.ndarray:
        return totals(SurveySums.count, starts, width)

    bins = histogram(counted, count, BITS, limit, FINEST_SHARE)
    ends = np.searchsorted(bins.middles, np.arange(1, count) << BITS)
    values = values_of(bins.middles % 2**BITS)
    return list(zip(np.split(values, ends), np.split(bins.rows, ends), strict=True))


def survey(
    totals: Totals, names: Sequence[str], steps: int, rows: int, timed: bool, limit: int
) -> tuple[list[Distribution], float]:
    """Return each feature's distribution, and a time of follow-up that `limit` patients reach.

    The sites have `steps` steps in all, of which `rows` have a label.
    """
    variables = {
        name: Variable(
            name,
            bool(treatment),
            stays=int(patients),
            frequency=measured / steps,
            dynamic=bool(changing >= limit and not treatment),
        )
        for name, (patients, measured, changing, treatment) in zip(
            names, totals(SurveySums.describe, list(names)).tolist(), strict=True
        )
    }
    features = features_of(list(variables.values()), timed)
    stride = 1 + rows * len(features) // (MOST_CELLS_OF_STAYS if timed else MOST_CELLS)
    (used,), found = totals(SurveySums.sort_values, features, stride), []
    *each, (times, _) = histograms(totals, len(features) + 1, limit)
    for feature, (values, sizes) in zip(features, each, strict=True):
        if total := sizes.sum():
            variable = variables[feature.variable]
            found.append(Distribution(feature, variable, values, sizes / total, bool(total < used)))
    # The past of a variable that runs like a clock says no more than its last value.
    changing = {d.variable for d in found if d.feature.summary == "change" and len(d.points) > 1}
    kept = [
        d
        for d in found
        if d.feature.summary == "last" or d.variable in changing or d.feature.treatment
    ]
    return kept, float(times.max(initial=0))
