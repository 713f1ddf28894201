"""The photographs of a site. Their pixels stay on disk."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from secondsite.data.single_rows import SingleRows


@dataclass(frozen=True)
class Photos(SingleRows):
    ids: pl.Series  # (N,) text, as are the next two
    patients: pl.Series
    paths: pl.Series
    contents: np.ndarray  # (N,) SHA-256 of each file, in hexadecimal bytes
    fingerprints: np.ndarray  # (N, bytes)
    labels: np.ndarray  # (N, K) NaN where unknown
    groups: pl.DataFrame  # (N, columns for subgroups), or empty

    def labelled(self) -> "Photos":
        return self.select(~np.isnan(self.labels).all(1))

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
