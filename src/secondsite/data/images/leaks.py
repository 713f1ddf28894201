"""Tell of photographs that stand on both sides of a split, or at two sites."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from secondsite.data import splits
from secondsite.data.images.copies import copy_groups
from secondsite.data.images.photos import Photos
from secondsite.data.site import Site
from secondsite.errors import listed
from secondsite.notices import aside, notice

MOST_NAMED = 100


def report_copies(sites: Sequence[Site[Photos]]) -> None:
    """Between sites."""
    place = np.repeat(np.arange(len(sites)), [len(site.data) for site in sites])
    for (one, other), pairs in _crossing([site.data for site in sites], place).items():
        first, second = sites[one].name, sites[other].name
        notice(
            f"{len(pairs):,} photograph(s) of {second} look like copies of ones at {first}. "
            "Scores there may flatter the model."
        )
        aside(f"Copies at {first} and {second}: {listed(pairs, MOST_NAMED, longest=200)}.")


def report_split_copies(site: Site[Photos], seed: int) -> None:
    """Between the parts of a development site."""
    part = splits.split(site.data.patients, seed, site.own_split)
    for (one, other), pairs in _crossing([site.data], part).items():
        first, second = splits.PARTS[one], splits.PARTS[other]
        notice(
            f"{site.name}: {len(pairs):,} photograph(s) in the {second} part look like "
            "copies of ones in "
            f"the {first} part. Remove them, or give the copies one patient."
        )
        aside(f"Copies in {first} and {second}: {listed(pairs, MOST_NAMED, longest=200)}.")


def groups_of(parts: Sequence[Photos]) -> np.ndarray:
    """For the photographs of all these in turn, a number that copies share."""
    contents = np.concatenate([part.contents for part in parts])
    return copy_groups(contents, np.concatenate([part.fingerprints for part in parts]))


def _crossing(parts: Sequence[Photos], place: np.ndarray) -> dict[tuple[int, int], list[str]]:
    """For each two places, the later one's copies, each beside its first original."""
    group, ids = groups_of(parts), pl.concat([part.ids for part in parts])
    order = np.lexsort((place, group))
    original = order[np.searchsorted(group[order], group)]
    found: dict[tuple[int, int], list[str]] = {}
    for copy in np.flatnonzero(place[original] != place).tolist():
        places = int(place[original[copy]]), int(place[copy])
        found.setdefault(places, []).append(f"{ids[int(original[copy])]} = {ids[copy]}")
    return found
