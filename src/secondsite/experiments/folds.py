"""The folds of a cross-validation, each of which leaves out one site or a group of small ones."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import polars as pl

from secondsite.errors import InputError
from secondsite.sites.places import PART_MARK
from secondsite.sites.site import Site, shared_units

MOST_FOLDS = 40
SMALL_SITE = 100  # patients


def folds_of(sizes: Sequence[int], most: int) -> list[list[int]]:
    """Return the indices of the sites in each fold, from their numbers of patients alone.

    A site is small if it has under `SMALL_SITE` patients, and under its share of `most` folds. Each
    other site has a fold to itself. If that makes too many, all the sites are grouped.
    """
    share, order = sum(sizes) / most, sorted(range(len(sizes)), key=lambda at: -sizes[at])
    large = [at for at in order if sizes[at] >= min(SMALL_SITE, share)]
    small = order[len(large) :]
    groups = min(len(small), max(1, round(sum(sizes[at] for at in small) / share)))
    if len(large) + groups > most:
        large, small, groups = [], order, most
    folds, totals = [list[int]() for _ in range(groups)], np.zeros(groups)
    for at in small:  # each goes to the fold that is smallest so far
        folds[smallest := int(totals.argmin())].append(at)
        totals[smallest] += sizes[at]
    return [[at] for at in large] + folds


def require_apart(folds: Sequence[Sequence[Site]]) -> None:
    """Refuse folds that share units, since a model would be scored on what it has learned from."""
    if len(folds) < 2:
        return
    halves = folds[: len(folds) // 2], folds[len(folds) // 2 :]
    for one, other, pairs in shared_units(*([s for fold in half for s in fold] for half in halves)):
        unit, content = one.data.unit, one.data.content
        raise InputError(
            f"{len(pairs):,} {unit}(s) of {other.source} have the same {content} as {unit}s of "
            f"{one.source}, so neither would be new to the model that scores it. Remove them from "
            "one of the two."
        )
    for half in halves:
        require_apart(half)


def crossing_patients(sites: Sequence[Site]) -> int:
    """Count the patients' ids that several sites of one export have. Other files have other ids."""
    exports = defaultdict(list)
    for site in (site for site in sites if PART_MARK in site.source):
        exports[site.source.rpartition(PART_MARK)[0]].append(site.data.patients.unique())
    ids = map(pl.concat, exports.values())
    return sum(own.filter(own.is_duplicated()).n_unique() for own in ids)
