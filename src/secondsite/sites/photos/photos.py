"""The photographs of a site. Their pixels stay on disk."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl

from secondsite.disclosure import Limits
from secondsite.sites.photos import duplicates
from secondsite.sites.single_rows import SingleRows
from secondsite.sites.site import Site


@dataclass(frozen=True)
class Photos(SingleRows):
    """N photographs with K labels each, held as paths and hashes."""

    unit = "image"
    content = "content"
    guide = "docs/guides/images.md"

    ids: pl.Series  # (N,) text, as are the next two
    patients: pl.Series
    paths: pl.Series
    contents: np.ndarray  # (N,) SHA-256 of each file, in hexadecimal bytes
    fingerprints: np.ndarray  # (N, bytes)
    labels: np.ndarray  # (N, K) NaN where unknown
    groups: pl.DataFrame  # (N, columns for subgroups), or empty
    masks: pl.Series  # (N,) a list of the `kind` and the `path` of each of its lesion masks
    limits: Limits = Limits()  # noqa: RUF009

    @classmethod
    def of_files(
        cls, paths: pl.Series, contents: np.ndarray, patients: pl.Series, labels: np.ndarray
    ) -> Self:
        """Return photographs that have been checked elsewhere, with no fingerprints or masks."""
        masks = pl.Series([[]], dtype=pl.List(pl.Null)).new_from_index(0, len(paths))
        no_prints = np.zeros((len(paths), 0), np.uint8)
        return cls(paths, patients, paths, contents, no_prints, labels, pl.DataFrame(), masks)

    def digest(self) -> str:
        """Return a hash of the image files alone.

        Names and labels are left out, since a model has seen a picture whatever it is called.
        """
        return hashlib.sha256(np.sort(self.contents).tobytes()).hexdigest()

    def beyond_digest(self) -> bytes:
        """Return what else training depends on: the images' order, labels and masks."""
        return self.contents.tobytes() + self.labels.tobytes() + self.mask_hashes()

    def mask_hashes(self) -> bytes:
        """Return the hashes of the lesion masks' files, in an order of their own."""
        paths = (Path(mask["path"]) for own in self.masks.to_list() for mask in own)
        return b"".join(sorted(hashlib.sha256(path.read_bytes()).digest() for path in paths))

    def shared_with(self, other: Self) -> np.ndarray:
        """Return the (P, 2) indices of the files that are the same, byte for byte."""
        _, *indices = np.intersect1d(self.contents, other.contents, return_indices=True)
        return np.column_stack(indices)

    @classmethod
    def warn_of_overlap(cls, development: Sequence[Site], external: Sequence[Site]) -> None:
        """Give a notice of copies between any two sites, even if resized or compressed."""
        duplicates.report_copies([*development, *external])

    def warn_of_split_copies(self, site: str, part: np.ndarray) -> None:
        duplicates.report_split_copies(self, site, part)
