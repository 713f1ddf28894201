"""Summarise the past of each step of a stay as a row of features. No step sees a later one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from secondsite.learners.variables import Variable
from secondsite.parallel import kernel
from secondsite.sites.cache import release
from secondsite.sites.records.levels import Level, Name
from secondsite.sites.records.stays import Stays

WINDOWS = (6, 24)  # steps
# Model files store these names, and `_summarise` computes them in this order.
Summary = Literal[
    "last", "change", "since", "count", "deviation",
    "min6", "max6", "mean6", "sd6", "min24", "max24", "mean24", "sd24",
]  # fmt: skip
SUMMARIES: tuple[Summary, ...] = get_args(Summary)
FIRST_WINDOWED, PER_WINDOW = 5, 4
CHUNK_CELLS = 2**21  # of the features that are made at once
CHUNK_ROWS = 8192  # with more, what is computed from a chunk no longer fits in the cache

_STATISTICS = {"min": "lowest", "max": "highest", "mean": "mean", "sd": "SD"}
_WORDS = {
    "change": "last change",
    "since": "steps since measured",
    "count": "times measured",
    "deviation": "last value less running mean",
    **{f"{k}{n}": f"{word} in {n} steps" for k, word in _STATISTICS.items() for n in WINDOWS},
}


@dataclass(frozen=True)
class Feature:
    """One summary of one variable. In a cohort table, the last value is the only one."""

    variable: Name
    summary: Summary = "last"
    treatment: bool = False  # if so, a step with no value has a dose of 0

    @property
    def key(self) -> tuple[str, bool, int]:
        """What identifies and orders it, whichever letter case a site uses."""
        return self.variable.casefold(), self.treatment, SUMMARIES.index(self.summary)

    @property
    def name(self) -> str:
        """What a report calls it."""
        name, words = self.variable, _WORDS.get(self.summary)
        if words and isinstance(name, Level):
            return Level(name.variable, f"{name.level} ({words})", name.mark)
        return f"{name} ({words})" if words else name


def features_of(variables: Sequence[Variable], timed: bool) -> list[Feature]:
    """Return the features of a site's variables.

    Each gives its last value. One that changes within stays also gives its last change, the steps
    since it was measured, and its count. A vital sign also gives its distance from its running
    mean. A vital sign or a treatment gives its least, greatest, mean and SD in each window.
    """
    features = []
    for variable in variables:
        summaries = list(SUMMARIES[: 4 if variable.dynamic else 1])
        if variable.vital:
            summaries.append("deviation")
        if timed and (variable.vital or variable.treatment):
            summaries += SUMMARIES[FIRST_WINDOWED:]
        features += [Feature(variable.name, one, timed and variable.treatment) for one in summaries]
    return features


def feature_chunks(
    stays: Stays, features: Sequence[Feature], chosen: np.ndarray | None = None
) -> Iterator[np.ndarray]:
    """Yield the (N, L) features of the rows in the (R,) mask `chosen`, a few stays at a time."""
    rows = min(CHUNK_ROWS, max(1, CHUNK_CELLS // max(1, len(features))))
    cuts = np.searchsorted(stays.offsets, np.arange(0, len(stays.time), rows))
    chosen = np.ones(len(stays.time), bool) if chosen is None else chosen
    for first, last in zip(cuts, [*cuts[1:], len(stays)], strict=False):
        if last > first:
            offsets = stays.offsets[first : last + 1]
            yield _chunk(stays, offsets, features, chosen[offsets[0] : offsets[-1]])
            release(stays.values)


def feature_rows(
    stays: Stays, features: Sequence[Feature], chosen: np.ndarray | None = None
) -> np.ndarray:
    """Return all of what `feature_chunks` yields as one array."""
    count = len(stays.time) if chosen is None else np.count_nonzero(chosen)
    rows, start = np.empty((count, len(features)), np.float32), 0
    for chunk in feature_chunks(stays, features, chosen):
        rows[start : start + len(chunk)], start = chunk, start + len(chunk)
    return rows


def input_columns(features: Sequence[Feature]) -> tuple[list[Feature], np.ndarray]:
    """Return the V different variables that the features read, and each feature's place in them."""
    inputs = {f.key[:2]: Feature(f.variable, "last", f.treatment) for f in features}
    place = {key: at for at, key in enumerate(inputs)}
    return list(inputs.values()), np.array([place[f.key[:2]] for f in features], np.int64)


def _chunk(
    stays: Stays, offsets: np.ndarray, features: Sequence[Feature], chosen: np.ndarray
) -> np.ndarray:
    inputs, column = input_columns(features)
    values = stays.aligned([one.variable for one in inputs], np.arange(offsets[0], offsets[-1]))
    if not stays.target.timed:
        return values[chosen][:, column]
    doses = np.array([one.treatment for one in inputs], bool)
    values[:, doses] = np.nan_to_num(values[:, doses])
    slots = np.full((len(inputs), len(SUMMARIES)), -1, np.int64)
    for at, feature in enumerate(features):
        slots[column[at], SUMMARIES.index(feature.summary)] = at
    out = np.full((np.count_nonzero(chosen), len(features)), np.nan, np.float32)
    _summarise(np.ascontiguousarray(values), offsets - offsets[0], chosen, slots, out)
    return out


@kernel
def _summarise(
    values: np.ndarray, offsets: np.ndarray, chosen: np.ndarray, slots: np.ndarray, out: np.ndarray
) -> None:
    """Fill a row of `out` for each chosen step. `slots[v, s]` is the column for summary s of
    variable v, or −1 if that is not wanted."""
    found, done = np.empty(slots.shape[1]), 0
    for stay in range(len(offsets) - 1):
        start, end = offsets[stay], offsets[stay + 1]
        for v in range(len(slots)):
            wanted = slots.shape[1] if slots[v, FIRST_WINDOWED:].max() >= 0 else FIRST_WINDOWED
            last, change, since, count, total, row = np.nan, np.nan, np.nan, 0.0, 0.0, done
            for step in range(start, end):
                value, since = np.float64(values[step, v]), since + 1
                if not np.isnan(value):
                    last, change, since = value, value - last, 0.0
                    count, total = count + 1, total + value
                if not chosen[step]:
                    continue
                found[0], found[1], found[2], found[3] = last, change, since, count
                found[4] = last - total / count
                if wanted > FIRST_WINDOWED:
                    _windows(values, v, start, step, found)
                for s in range(wanted):
                    if slots[v, s] >= 0:
                        out[row, slots[v, s]] = found[s]
                row += 1
        done += chosen[start:end].sum()


@kernel
def _windows(values: np.ndarray, v: int, start: int, step: int, found: np.ndarray) -> None:
    """Write the least, greatest, mean and SD in each window that ends at `step` into `found`.

    The sums are of distances from the last value, so that equal values have an SD of exactly 0.
    """
    low, high, count, total, squares, back = np.inf, -np.inf, 0.0, 0.0, 0.0, 0
    for index in range(len(WINDOWS)):
        while back < min(WINDOWS[index], step - start + 1):
            value, back = np.float64(values[step - back, v]), back + 1
            if not np.isnan(value):
                low, high, gap = min(low, value), max(high, value), value - found[0]
                count, total, squares = count + 1, total + gap, squares + gap * gap
        at = FIRST_WINDOWED + PER_WINDOW * index
        found[at], found[at + 1] = (low, high) if count else (np.nan, np.nan)
        found[at + 2] = found[0] + total / count
        found[at + 3] = np.sqrt(max(squares - total * total / count, 0.0) / (count - 1))
        if count < 2:
            found[at + 3] = np.nan
