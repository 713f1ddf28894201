"""Hold the photographs of a site, whose pixels stay on disk, and find the copies among them.

A copy is found even if it was resized, compressed or saved in another format. The search compares
the hashes and fingerprints that `scanning.py` makes, and opens no file.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl

from secondsite.disclosure import Limits
from secondsite.errors import listed
from secondsite.notices import notice, status
from secondsite.sites.site import MOST_NAMED, SingleRows, Site, equal_pairs, repeats

FINGERPRINT_SIDE = 32  # a fingerprint has one bit for each cell of a square grid
FINGERPRINT_BITS = FINGERPRINT_SIDE**2
FINGERPRINT_BYTES = FINGERPRINT_BITS // 8
MAX_DIFFERENT_BITS = 0.17 * FINGERPRINT_BITS  # unrelated pictures differ in about half their bits
BANDS, BAND_BITS, NEIGHBOURS = 128, 20, 4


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
        paths = (Path(mask["path"]) for masks in self.masks.to_list() for mask in masks)
        return b"".join(sorted(hashlib.sha256(path.read_bytes()).digest() for path in paths))

    def shared_with(self, other: Self) -> np.ndarray:
        """Return the (P, 2) indices of the copies, even if they were resized or compressed."""
        return equal_pairs(*np.split(copy_groups_of([self, other]), [len(self)]))

    @classmethod
    def warn_of_overlap(cls, development: Sequence[Site], external: Sequence[Site]) -> None:
        """Give a notice of copies between any two sites, even if resized or compressed."""
        report_copies([*development, *external])

    def copies(self) -> np.ndarray:
        return repeats(copy_groups_of([self])) if len(self) else super().copies()


def copy_groups(contents: np.ndarray, fingerprints: np.ndarray) -> np.ndarray:
    """Return an (N,) group number for each photograph, which its copies share.

    Two photographs are copies if their files' hashes, `contents`, are equal, or if their
    fingerprints differ in few bits. The search uses locality-sensitive hashing: it compares only
    fingerprints that agree in a whole band of randomly chosen bits, so its time is nearly linear in
    N.
    """
    # Commands on stays import this module too, and must not wait for SciPy.
    from scipy.sparse import coo_array, csgraph

    _, first, same = np.unique(contents, return_index=True, return_inverse=True)
    pairs = [np.stack([np.arange(len(contents)), first[same]])]
    detailed = first[fingerprints[first].any(1)]
    prints, rng = fingerprints[detailed], np.random.default_rng(0)
    for _ in range(BANDS):
        byte, bit = np.divmod(rng.choice(FINGERPRINT_BITS, BAND_BITS, replace=False), 8)
        keys = (prints[:, byte] >> bit & 1) @ (1 << np.arange(BAND_BITS))
        order = np.argsort(keys, kind="stable")
        for lag in range(1, NEIGHBOURS + 1):
            pair = np.stack([order[:-lag], order[lag:]])
            pair = pair[:, keys[pair[0]] == keys[pair[1]]]
            different = np.bitwise_count(prints[pair[0]] ^ prints[pair[1]]).sum(1)
            pairs.append(detailed[pair[:, different <= MAX_DIFFERENT_BITS]])
    edges = np.concatenate(pairs, axis=1)
    graph = coo_array((np.ones(edges.shape[1], bool), tuple(edges)), shape=(len(contents),) * 2)
    return csgraph.connected_components(graph, directed=False)[1]


def report_copies(sites: Sequence[Site[Photos]]) -> None:
    """Give a notice for each two sites that hold copies of the same photographs."""
    place = np.repeat(np.arange(len(sites)), [len(site.data) for site in sites])
    for (one, other), pairs in _copies_across([site.data for site in sites], place).items():
        first, second = sites[one].name, sites[other].name
        notice(
            f"{len(pairs):,} photograph(s) of {second} look like copies of ones at {first}. "
            "Scores there may flatter the model."
        )
        status(f"Copies at {first} and {second}: {listed(pairs, MOST_NAMED, longest=200)}.")


def copy_groups_of(parts: Sequence[Photos]) -> np.ndarray:
    """Return `copy_groups` for several sets of photographs, joined end to end."""
    contents = np.concatenate([part.contents for part in parts])
    return copy_groups(contents, np.concatenate([part.fingerprints for part in parts]))


def _copies_across(parts: Sequence[Photos], place: np.ndarray) -> dict[tuple[int, int], list[str]]:
    """Find the copies that lie in two different places, such as two sites.

    `place` numbers the place of each photograph. The result maps (earlier place, later place) to
    texts of the form "original's id = copy's id". The original is the group's first photograph in
    its earliest place.
    """
    group, ids = copy_groups_of(parts), pl.concat([part.ids for part in parts])
    order = np.lexsort((place, group))
    original = order[np.searchsorted(group[order], group)]
    found: dict[tuple[int, int], list[str]] = {}
    for copy in np.flatnonzero(place[original] != place).tolist():
        places = int(place[original[copy]]), int(place[copy])
        found.setdefault(places, []).append(f"{ids[int(original[copy])]} = {ids[copy]}")
    return found
