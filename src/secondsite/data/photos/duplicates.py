"""Find copies of a photograph, also after it was resized, compressed or saved in another format.

All fundi look alike from afar, so the usual perceptual hashes match different eyes. A fingerprint
here is the sign of the fine detail, mostly vessels, on a grid over the middle of the retina.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import polars as pl
from PIL import Image
from scipy.ndimage import gaussian_filter
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from secondsite.data import splits
from secondsite.data.photos.framing import retina_box
from secondsite.data.site import Site
from secondsite.errors import listed
from secondsite.notices import notice, status

if TYPE_CHECKING:
    from secondsite.data.photos.photos import Photos

GRID = 32
FINGERPRINT_BYTES = GRID * GRID // 8
MOST_DIFFERENT = 0.17  # of the bits; unrelated pictures differ in about half
FAINT = 0.25  # grey levels of detail, under which the signs are noise
BANDS, BAND_BITS, NEIGHBOURS = 128, 20, 4


def fingerprint(image: Image.Image) -> np.ndarray:
    """(FINGERPRINT_BYTES,) uint8; all zero for a picture with too little detail to tell."""
    left, top, right, bottom = np.array(retina_box(image)) * (image.size * 2)
    across, down = 0.17 * (right - left), 0.17 * (bottom - top)
    middle = left + across, top + down, right - across, bottom - down
    green = image.getchannel("G").convert("F")
    small = np.asarray(green.resize((GRID, GRID), Image.Resampling.BILINEAR, middle))
    detail = small - gaussian_filter(small, 1.5)
    return np.packbits((detail > 0) & (np.median(np.abs(detail)) >= FAINT))


def copy_groups(contents: np.ndarray, fingerprints: np.ndarray) -> np.ndarray:
    """(N,) a number that the copies of one photograph share. `contents` are the files' hashes.

    Only pictures that agree in a whole band of bits are compared, so the time is nearly linear.
    """
    _, first, same = np.unique(contents, return_index=True, return_inverse=True)
    pairs = [np.stack([np.arange(len(contents)), first[same]])]
    telling = first[fingerprints[first].any(1)]
    prints, rng = fingerprints[telling], np.random.default_rng(0)
    for _ in range(BANDS):
        byte, bit = np.divmod(rng.choice(GRID * GRID, BAND_BITS, replace=False), 8)
        keys = (prints[:, byte] >> bit & 1) @ (1 << np.arange(BAND_BITS))
        order = np.argsort(keys, kind="stable")
        for lag in range(1, NEIGHBOURS + 1):
            pair = np.stack([order[:-lag], order[lag:]])
            pair = pair[:, keys[pair[0]] == keys[pair[1]]]
            different = np.bitwise_count(prints[pair[0]] ^ prints[pair[1]]).sum(1)
            pairs.append(telling[pair[:, different <= MOST_DIFFERENT * GRID * GRID]])
    edges = np.concatenate(pairs, axis=1)
    graph = coo_array((np.ones(edges.shape[1], bool), tuple(edges)), shape=(len(contents),) * 2)
    return connected_components(graph, directed=False)[1]


MOST_NAMED = 100


def report_copies(sites: Sequence[Site["Photos"]]) -> None:
    """Between sites."""
    place = np.repeat(np.arange(len(sites)), [len(site.data) for site in sites])
    for (one, other), pairs in _crossing([site.data for site in sites], place).items():
        first, second = sites[one].name, sites[other].name
        notice(
            f"{len(pairs):,} photograph(s) of {second} look like copies of ones at {first}. "
            "Scores there may flatter the model."
        )
        status(f"Copies at {first} and {second}: {listed(pairs, MOST_NAMED, longest=200)}.")


def report_split_copies(photos: "Photos", site: str, part: np.ndarray) -> None:
    """Between the parts of a development site."""
    for (one, other), pairs in _crossing([photos], part).items():
        first, second = splits.PARTS[one], splits.PARTS[other]
        notice(
            f"{site}: {len(pairs):,} photograph(s) in the {second} part look like "
            "copies of ones in "
            f"the {first} part. Remove them, or give the copies one patient."
        )
        status(f"Copies in {first} and {second}: {listed(pairs, MOST_NAMED, longest=200)}.")


def groups_of(parts: Sequence["Photos"]) -> np.ndarray:
    """For the photographs of all these in turn, a number that copies share."""
    contents = np.concatenate([part.contents for part in parts])
    return copy_groups(contents, np.concatenate([part.fingerprints for part in parts]))


def _crossing(parts: Sequence["Photos"], place: np.ndarray) -> dict[tuple[int, int], list[str]]:
    """For each two places, the later one's copies, each beside its first original."""
    group, ids = groups_of(parts), pl.concat([part.ids for part in parts])
    order = np.lexsort((place, group))
    original = order[np.searchsorted(group[order], group)]
    found: dict[tuple[int, int], list[str]] = {}
    for copy in np.flatnonzero(place[original] != place).tolist():
        places = int(place[original[copy]]), int(place[copy])
        found.setdefault(places, []).append(f"{ids[int(original[copy])]} = {ids[copy]}")
    return found
