"""Define a site, which is one hospital's data, and what training needs of every kind of data."""

import hashlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

import numpy as np
import polars as pl

from secondsite.disclosure import MIN_PATIENTS, Limits
from secondsite.errors import InputError, listed
from secondsite.metrics.stays import youden_gains
from secondsite.notices import notice, status
from secondsite.sites import splits
from secondsite.sites.records.dictionary import Entry
from secondsite.sites.records.profile import Profile
from secondsite.tables.names import normalised

MAX_SITES = 2000  # in one export or one table of predictions
SIMULATED_ID = "simulated-"  # starts their ids, so that any file made from such stays says so

# Among a reader's columns for subgroups, this name asks for the date at which each unit starts. The
# records of visits that are followed from a prediction time then have its hour in a column too.
START, LANDMARK = "\0start", "\0landmark"

MOST_NAMED = 100  # pairs of copies that one message lists
MIN_DISTINCT_VALUES = 8  # a stay or a row with fewer could equal another by chance


class Data(ABC):
    """A site's units, such as stays or images. Each belongs to a patient, and gives one or more of
    the N rows that a model predicts."""

    unit: ClassVar[str]  # what messages call one unit
    content: ClassVar[str] = "measurements"  # what messages say that two copies have in common
    guide: ClassVar[str] = "docs/guides/your-data.md"  # the page that says how labels are given

    ids: pl.Series
    patients: pl.Series
    groups: pl.DataFrame  # a row for each unit and a column for each `by`, or else empty
    treatments: frozenset[str] = frozenset()  # the variables that are given, and not measured
    limits: Limits = Limits()  # on what may be released of it

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def is_tiny(self) -> bool:
        """Whether it has so few patients that no limit allows anything to rest on them."""
        return self.patients.n_unique() < MIN_PATIENTS

    @property
    @abstractmethod
    def label_matrix(self) -> np.ndarray:
        """The (N, K) labels, with NaN where one is unknown."""

    @property
    def lengths(self) -> np.ndarray:
        """How many of the N rows each unit gives."""
        return np.ones(len(self), np.int64)

    @property
    def hours(self) -> np.ndarray | None:
        """The (N,) hour of the stay at each row, or None for data that is not on a grid."""
        return None

    @property
    def years(self) -> np.ndarray | None:
        """The (N,) years since the first visit at each row, or None if the rows are not visits."""
        return None

    def followed(self) -> tuple[np.ndarray, float] | None:
        """Return the (N, 2) length and ending of each row's follow-up and the horizon, in the unit
        in which a user reads them, or None if the labels are complete."""
        return None

    @abstractmethod
    def keys(self) -> pl.DataFrame:
        """Return each row's patient, id and time, and any columns for subgroups."""

    @abstractmethod
    def select(self, chosen: np.ndarray) -> Self:
        """Return the units at which the mask `chosen` is true."""

    @abstractmethod
    def trainable(self) -> Self:
        """Return the part of the data that a model may learn from."""

    @classmethod
    @abstractmethod
    def pool(cls, parts: Sequence[Self]) -> Self:
        """Join several sites' data. Patients of different sites stay distinct."""

    @classmethod
    def pooled_alarm_gains(cls, parts: Sequence[Self]) -> np.ndarray:
        """Return what an alarm is worth at each labelled row of `parts`, in their order."""
        labels = np.concatenate([part.label_matrix for part in parts])
        return youden_gains(labels[~np.isnan(labels).all(1), 0])

    @abstractmethod
    def digest(self) -> str:
        """Return a SHA-256 by which a model knows data that it has learned from."""

    def beyond_digest(self) -> bytes:
        """Return anything that training depends on and that `digest` leaves out."""
        return b""

    @abstractmethod
    def shared_with(self, other: Self) -> np.ndarray:
        """Return the (P, 2) indices of the pairs of units that are the same here and in `other`."""

    @classmethod
    def warn_of_overlap(cls, development: Sequence["Site"], external: Sequence["Site"]) -> None:
        """Give a notice of units at several sites that are alike, if not the same."""

    def copies(self) -> np.ndarray:
        """Return the (P, 2) indices of units that hold the same photograph."""
        return np.empty((0, 2), np.int64)

    def unjudged(self) -> dict[str, np.ndarray]:
        """Return the masks of the units that cannot be judged whatever their outcome, by reason."""
        return {}

    @abstractmethod
    def unit_labels(self) -> np.ndarray:
        """Return (units, K) labels: 1 if any row of the unit has the outcome, or NaN if unknown."""

    def lost_units(self) -> np.ndarray:
        """Return the mask of the units that were censored before any outcome was known."""
        return np.zeros(len(self), bool)

    @classmethod
    @abstractmethod
    def characteristics(cls, parts: Sequence[Self]) -> pl.DataFrame:
        """Return what a manuscript's Table 1 describes, with a row for each unit of `parts`."""

    def with_limit(self, min_cell_count: int) -> Self:
        """Return the same data, for a report that has this limit on its counts."""
        limits = replace(self.limits, min_cell_count=min_cell_count)
        return self if limits == self.limits else replace(self, limits=limits)  # type: ignore[type-var]

    def profiles(self) -> dict[str, Profile]:
        """Return the distribution of each named variable, to show the shift between sites."""
        return {}


D = TypeVar("D", bound=Data)


@dataclass(frozen=True)
class Site(Generic[D]):
    """One hospital's data, with its name and the place that it was read from."""

    name: str
    source: str  # where it came from, for messages
    data: D
    simulated: bool = False
    given_split: np.ndarray | None = None  # the part of each unit, if the data names it
    layout: str = ""
    dictionary: tuple[Entry, ...] = ()  # how each of its columns was read
    predictors: frozenset[str] = frozenset()  # the variables that the user lists, in lower case
    drawn: bool = True  # whether parts are drawn at random; if not, all but its own test is fitted
    lines: np.ndarray | None = None  # each unit's first line in its table, if they were sorted
    # The user must settle these: the time of prediction, and each variable's likely codes.
    unstated_time: str = ""
    likely_codes: Mapping[str, str] = field(default_factory=dict)
    test_of: str = ""  # if it is an internal test, the `public_digest` of the whole site

    @cached_property
    def digest(self) -> str:
        return self.data.digest()

    @cached_property
    def public_digest(self) -> str:
        """The digest by which model files, messages and reports know the site."""
        return nominal_digest(self.name) if self.data.is_tiny else self.digest

    @property
    def fitted_whole(self) -> bool:
        """Whether it keeps no patient out of the fit."""
        return not (self.drawn or (self.part_of_units(0) == splits.TEST).any())

    def part_of_units(self, seed: int) -> np.ndarray:
        """Return TRAIN, TUNE or TEST for each unit.

        Patients who share a photograph all go to the earliest of their parts, so that the model is
        never scored on a picture that it has learned from.
        """
        part = self._part_by_patient(seed)
        if not len(self._copies):
            return part
        from scipy.sparse import coo_array, csgraph  # which commands on stays must not wait for

        patient = self.data.patients.rank("dense").to_numpy() - 1
        count, ends = int(patient.max()) + 1, tuple(patient[self._copies].T)
        graph = coo_array((np.ones(len(self._copies), bool), ends), shape=(count, count))
        group = csgraph.connected_components(graph, directed=False)[1][patient]
        earliest = np.full(count, splits.TEST)
        np.minimum.at(earliest, group, part)
        return earliest[group]

    def note_split_copies(self, seed: int) -> None:
        """Give a notice of the units that `part_of_units` moves."""
        if not len(self._copies):
            return
        own, ids = self._part_by_patient(seed), self.data.ids
        if moved := int((self.part_of_units(seed) != own).sum()):
            notice(
                f"{self.name}: patients in different parts of the split have copies of one "
                f"photograph, so {moved:,} {self.data.unit}(s) move to the earlier part.",
                self.name,
            )
            pairs = (f"{ids[a]} = {ids[b]}" for a, b in self._copies.tolist() if own[a] != own[b])
            status(f"Copies at {self.name}: {listed(pairs, MOST_NAMED, longest=200)}.")

    @cached_property
    def _copies(self) -> np.ndarray:
        return self.data.copies()

    def _part_by_patient(self, seed: int) -> np.ndarray:
        if self.drawn:
            return splits.split(self.data.patients, seed, self.given_split)
        tested = np.zeros(len(self.data), bool) | (self.given_split == splits.TEST)
        return np.where(tested, splits.TEST, splits.TRAIN)

    def require_no_codes(self, used: Collection[str] | None) -> None:
        """Refuse likely codes in the variables that are `used`, in lower case, or else in any."""
        if found := [
            text for key, text in self.likely_codes.items() if used is None or key in used
        ]:
            raise InputError(
                f"{self.source} has values that look like codes for missing, and "
                "that a model would take for measurements. These lines of site.toml, or "
                "`describe_site(..., ranges=...)`, make them missing. If the values are real, give "
                "a range that includes them.\n  [ranges]\n  " + "\n  ".join(found)
            )

    def as_test(self, data: D) -> Self:
        """Return the site with only this data, which is its internal test."""
        return replace(self, data=data, given_split=None, lines=None, test_of=self.public_digest)

    def parts(self, seed: int) -> tuple[D, D, D]:
        """Return the train part, the tune part and the internal test.

        If they are not `drawn`, the train part serves as the tune part too.
        """
        part = self.part_of_units(seed)
        train, tune, test = (self.data.select(part == p) for p in range(len(splits.PARTS)))
        return train, tune if self.drawn else train, test


def nominal_digest(name: str) -> str:
    """Return what stands in for a tiny site's digest, from which its rows could be guessed."""
    return hashlib.sha256(name.encode()).hexdigest()


class Reader(Protocol[D]):
    """Reads the sites of one run, one source after another."""

    def __call__(self, source: Any) -> list[Site[D]]:
        """Return the sites in a path, a data frame or a description."""


class TrainingReader(Reader[D], Protocol):
    """A reader for training, where the data decides part of what the model predicts."""

    def card_fields(self, development: Sequence[Site[D]]) -> dict[str, Any]:
        """Return the fields of the model's card that reading these sites has decided."""


@dataclass(frozen=True)
class SiteFragment(Generic[D]):
    """The training data that is in one place, with its site's tune part."""

    name: str
    key: str  # the same whenever a model visits this fragment
    train: D
    tune: D

    @cached_property
    def public_digest(self) -> str:
        """The digest of the training rows, as a model file or a message may hold it."""
        return nominal_digest(self.name) if self.train.is_tiny else self.train.digest()

    @classmethod
    def pooled(cls, fragments: Sequence[Self]) -> Self:
        pool, key = fragments[0].train.pool, "+".join(fragment.key for fragment in fragments)
        train, tune = pool([f.train for f in fragments]), pool([f.tune for f in fragments])
        return cls("all sites pooled", key, train, tune)


def digests_in(key: str) -> set[str]:
    """Return the digests of the sites whose rows are in the fragment with this key."""
    return {part.partition(":")[0] for part in key.split("+")}


def with_distinct_names(sites: list[Site[D]]) -> list[Site[D]]:
    """Rename sites that share a name, by adding their folders or else a number."""
    names = [site.name for site in sites]
    folders = [Path(site.source).parent.name for site in sites]
    uses = Counter(names)
    names = [f"{f}/{n}" if f and uses[n] > 1 else n for f, n in zip(folders, names, strict=True)]
    uses = Counter(names)
    return [
        replace(site, name=f"{name} ({index + 1})" if uses[name] > 1 else name)
        for index, (site, name) in enumerate(zip(sites, names, strict=True))
    ]


def site_name(path: Path) -> str:
    """Return a folder's name, or a file's name without its suffixes."""
    if path.is_dir():
        return normalised(path.resolve().name)
    return normalised(Path(path.name.removesuffix(".gz")).stem)


class SingleRows(Data):
    """The base of a dataclass in which every field but the limits has an entry for each row."""

    labels: np.ndarray

    @property
    def label_matrix(self) -> np.ndarray:
        return self.labels

    def keys(self) -> pl.DataFrame:
        keys = pl.DataFrame({"patient": self.patients, "id": self.ids})
        return keys.with_columns(pl.lit(None, pl.Int64).alias("time"), *self.groups)

    def unit_labels(self) -> np.ndarray:
        return self.labels

    @classmethod
    def characteristics(cls, parts: Sequence[Self]) -> pl.DataFrame:
        """Only the columns for subgroups describe these rows."""
        names = parts[0].groups.columns  # sites may spell them in another case
        each = (p.groups.rename(dict(zip(p.groups.columns, names, strict=True))) for p in parts)
        return pl.concat(each, how="vertical_relaxed")

    def select(self, chosen: np.ndarray) -> Self:
        return type(self)(**{name: _rows(field, chosen) for name, field in vars(self).items()})

    def trainable(self) -> Self:
        return self.select(~np.isnan(self.labels).all(1))

    @classmethod
    def pool(cls, parts: Sequence[Self]) -> Self:
        fields = {name: [vars(part)[name] for part in parts] for name in vars(parts[0])}
        for name in ("ids", "patients"):
            fields[name] = [f"{index}/" + column for index, column in enumerate(fields[name])]
        fields["groups"] = [pl.DataFrame()]
        return cls(**{name: _joined(each) for name, each in fields.items()})


def _rows(field: np.ndarray | pl.Series | pl.DataFrame | Limits, chosen: np.ndarray) -> object:
    if isinstance(field, Limits):
        return field
    if isinstance(field, np.ndarray):
        return field[chosen]
    return field.filter(chosen) if len(field) else field  # a frame with no columns has no rows


def _joined(fields: list[Any]) -> object:
    if isinstance(fields[0], Limits):
        return Limits.strictest(fields)
    return np.concatenate(fields) if isinstance(fields[0], np.ndarray) else pl.concat(fields)


def value_hashes(places: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of each float32 value together with its place."""
    keys = places << np.uint64(32) | (values + np.float32(0)).view(np.uint32)  # −0 becomes 0
    for _ in range(3):
        keys = (keys + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ over the golden ratio
        keys ^= keys >> np.uint64(29)
    return keys


def repeats(keys: np.ndarray) -> np.ndarray:
    """Return the (P, 2) indices of the first place and of each later place of a key."""
    _, first, same = np.unique(keys, return_index=True, return_inverse=True)
    later = np.flatnonzero(first[same] != np.arange(len(keys)))
    return np.column_stack([first[same][later], later])


def equal_pairs(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return (P, 2) indices of equal keys, in which each key that both sides have is in a pair.

    A key that repeats is paired only with its first place on the other side, so P stays linear.
    """
    common, *firsts = np.intersect1d(left, right, return_indices=True)
    each = []
    for keys, partners in zip((left, right), firsts[::-1], strict=True):
        at = np.flatnonzero(np.isin(keys, common))
        each.append(np.column_stack([at, partners[np.searchsorted(common, keys[at])]]))
    return np.unique(np.concatenate([each[0], each[1][:, ::-1]]), axis=0)
