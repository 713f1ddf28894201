"""Find copies of a photograph, also after it was resized, compressed or saved in another format.

The search compares the hashes and fingerprints that `scanning.py` makes, and opens no file.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from secondsite.errors import listed
from secondsite.notices import notice, status
from secondsite.sites import splits
from secondsite.sites.site import Site

if TYPE_CHECKING:
    from secondsite.sites.photos.photos import Photos

FINGERPRINT_SIDE = 32  # a fingerprint has one bit for each cell of a square grid
FINGERPRINT_BITS = FINGERPRINT_SIDE**2
FINGERPRINT_BYTES = FINGERPRINT_BITS // 8
MAX_DIFFERENT_BITS = 0.17 * FINGERPRINT_BITS  # unrelated pictures differ in about half their bits
BANDS, BAND_BITS, NEIGHBOURS = 128, 20, 4
MOST_NAMED = 100  # pairs of copies that one message lists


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


def report_copies(sites: Sequence[Site["Photos"]]) -> None:
    """Give a notice for each two sites that hold copies of the same photographs."""
    place = np.repeat(np.arange(len(sites)), [len(site.data) for site in sites])
    for (one, other), pairs in _copies_across([site.data for site in sites], place).items():
        first, second = sites[one].name, sites[other].name
        notice(
            f"{len(pairs):,} photograph(s) of {second} look like copies of ones at {first}. "
            "Scores there may flatter the model."
        )
        status(f"Copies at {first} and {second}: {listed(pairs, MOST_NAMED, longest=200)}.")


def report_split_copies(photos: "Photos", site: str, part: np.ndarray) -> None:
    """Give a notice if two parts of a site's split hold copies of the same photographs.

    `part` holds each photograph's part of the split, as an index into `splits.PARTS`.
    """
    for (one, other), pairs in _copies_across([photos], part).items():
        first, second = splits.PARTS[one], splits.PARTS[other]
        notice(
            f"{site}: {len(pairs):,} photograph(s) in the {second} part look like "
            f"copies of ones in the {first} part. Remove them, or give the copies one patient."
        )
        status(f"Copies in {first} and {second}: {listed(pairs, MOST_NAMED, longest=200)}.")


def copy_groups_of(parts: Sequence["Photos"]) -> np.ndarray:
    """Return `copy_groups` for several sets of photographs, joined end to end."""
    contents = np.concatenate([part.contents for part in parts])
    return copy_groups(contents, np.concatenate([part.fingerprints for part in parts]))


def _copies_across(
    parts: Sequence["Photos"], place: np.ndarray
) -> dict[tuple[int, int], list[str]]:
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
