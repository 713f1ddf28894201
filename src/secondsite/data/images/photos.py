"""The photographs of a site. Their pixels stay on disk."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl


@dataclass(frozen=True)
class Photos:
    ids: pl.Series  # (N,) text, as are the next two
    patients: pl.Series
    paths: pl.Series
    contents: np.ndarray  # (N,) SHA-256 of each file, in hexadecimal bytes
    fingerprints: np.ndarray  # (N, bytes)
    labels: np.ndarray  # (N, K) NaN where unknown
    groups: pl.DataFrame  # (N, columns for subgroups), or empty

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def label_matrix(self) -> np.ndarray:
        return self.labels

    @property
    def hours(self) -> None:
        return None

    def select(self, chosen: np.ndarray) -> "Photos":
        return Photos(
            self.ids.filter(chosen),
            self.patients.filter(chosen),
            self.paths.filter(chosen),
            self.contents[chosen],
            self.fingerprints[chosen],
            self.labels[chosen],
            self.groups.filter(chosen) if self.groups.width else self.groups,
        )

    def labelled(self) -> "Photos":
        return self.select(~np.isnan(self.labels).all(1))

    def keys(self) -> pl.DataFrame:
        keys = pl.DataFrame({"patient": self.patients, "id": self.ids})
        return keys.with_columns(pl.lit(None, pl.Int64).alias("time"), *self.groups)

    def digest(self) -> str:
        """Of the pictures alone: a model has seen them, whatever they are called or labelled."""
        return hashlib.sha256(np.sort(self.contents).tobytes()).hexdigest()


def pool(parts: Sequence[Photos]) -> Photos:
    """Join several sites' photographs. Patients stay distinct between sites."""
    return Photos(
        pl.concat([f"{index}/" + part.ids for index, part in enumerate(parts)]),
        pl.concat([f"{index}/" + part.patients for index, part in enumerate(parts)]),
        pl.concat([part.paths for part in parts]),
        np.concatenate([part.contents for part in parts]),
        np.concatenate([part.fingerprints for part in parts]),
        np.concatenate([part.labels for part in parts]),
        pl.DataFrame(),
    )


def shared_files(first: Photos, second: Photos) -> np.ndarray:
    """(K, 2) indices of the files that are the same, byte for byte."""
    return np.column_stack(np.intersect1d(first.contents, second.contents, return_indices=True)[1:])
