"""Patients' stays on a regular grid of time steps, held as flat arrays."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl


@dataclass(frozen=True)
class Stays:
    """S stays with R steps in all and V variables. Stay i is rows `offsets[i]:offsets[i + 1]`."""

    ids: pl.Series  # (S,) text
    patients: pl.Series  # (S,) text
    offsets: np.ndarray  # (S + 1,)
    time: np.ndarray  # (R,) on the data's own clock
    labels: np.ndarray  # (R,) 0, 1, or NaN where unknown
    values: np.ndarray  # (R, V) float32, NaN where not measured
    variables: tuple[str, ...]
    treatments: frozenset[str] = frozenset()  # those of `variables` that are given, not measured
    groups: pl.DataFrame = field(default_factory=pl.DataFrame)  # (S, columns for subgroups)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def lengths(self) -> np.ndarray:
        """(S,) steps in each stay."""
        return np.diff(self.offsets)

    @property
    def stay_of_row(self) -> np.ndarray:
        """(R,) the stay that each row belongs to."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @property
    def step_of_row(self) -> np.ndarray:
        """(R,) each row's place in its stay, from 0."""
        return np.arange(len(self.time)) - np.repeat(self.offsets[:-1], self.lengths)

    @property
    def measured_variables(self) -> list[str]:
        """The variables with at least one value."""
        empty = np.isnan(self.values).all(axis=0)
        return [name for name, absent in zip(self.variables, empty, strict=True) if not absent]

    @property
    def patients_with_event(self) -> int:
        return self.patients.gather(np.unique(self.stay_of_row[self.labels == 1])).n_unique()

    def lacking(self, variables: Sequence[str]) -> list[str]:
        """Those of the named variables that have no value here."""
        measured = {name.casefold() for name in self.measured_variables}
        return [name for name in variables if name.casefold() not in measured]

    def select(self, chosen: np.ndarray) -> "Stays":
        """The stays where the (S,) mask is true."""
        rows = np.repeat(chosen, self.lengths)
        return replace(
            self,
            ids=self.ids.filter(chosen),
            patients=self.patients.filter(chosen),
            offsets=offsets_of(self.lengths[chosen]),
            time=self.time[rows],
            labels=self.labels[rows],
            values=self.values[rows],
            groups=self.groups.filter(chosen) if self.groups.width else self.groups,
        )

    @property
    def label_matrix(self) -> np.ndarray:
        return self.labels[:, None]

    def keys(self) -> pl.DataFrame:
        """(R, ·) each row's patient, id and time, and its stay's subgroups."""
        by_stay = pl.DataFrame({"patient": self.patients, "id": self.ids}).with_columns(self.groups)
        return by_stay[self.stay_of_row].insert_column(2, pl.Series("time", self.time))

    def with_groups(self, columns: pl.DataFrame, stay: np.ndarray) -> "Stays":
        """Put each stay into subgroups by its first value of each column, in this row order."""
        if not columns.width:
            return self
        firsts = columns.group_by(pl.Series("\0", stay)).agg(pl.all().drop_nulls().first())
        return replace(self, groups=firsts.sort("\0").drop("\0"))

    def columns(self, variables: Sequence[str]) -> np.ndarray:
        """Where each named variable is in `values`, in any letter case; -1 if it is absent."""
        place = {name.casefold(): index for index, name in enumerate(self.variables)}
        return np.array([place.get(name.casefold(), -1) for name in variables], dtype=np.int64)

    def digest(self) -> str:
        """SHA-256 of the content, whatever the layout, names and column order of the files."""
        digest = hashlib.sha256(self.offsets.astype("<i8").tobytes())
        digest.update(self.time.astype("<i8").tobytes())
        names = sorted(name.casefold() for name in self.variables)
        digest.update("\0".join(names).encode())
        for column in (self.labels, *(self.values[:, index] for index in self.columns(names))):
            digest.update(np.where(np.isnan(column), np.inf, column).astype("<f4").tobytes())
        return digest.hexdigest()


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """(S + 1,) where runs of these lengths start, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)


def pool(parts: Sequence[Stays]) -> Stays:
    """Join several sites' stays over all their variables. Patients stay distinct between sites."""
    names = {name.casefold(): name for part in reversed(parts) for name in part.variables}
    variables = tuple(names[key] for key in sorted(names))
    starts = offsets_of(np.array([len(part.time) for part in parts]))
    values = np.full((starts[-1], len(variables)), np.nan, np.float32)
    for part, start in zip(parts, starts, strict=False):
        columns = part.columns(variables)
        values[start : start + len(part.time), columns >= 0] = part.values[:, columns[columns >= 0]]
    return Stays(
        ids=pl.concat([f"{index}/" + part.ids for index, part in enumerate(parts)]),
        patients=pl.concat([f"{index}/" + part.patients for index, part in enumerate(parts)]),
        offsets=offsets_of(np.concatenate([part.lengths for part in parts])),
        time=np.concatenate([part.time for part in parts]),
        labels=np.concatenate([part.labels for part in parts]),
        values=values,
        variables=variables,
        treatments=frozenset(names[name.casefold()] for part in parts for name in part.treatments),
    )
