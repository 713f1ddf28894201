"""Read the sites of a run, and make sure that the external ones really are external."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product
from os import PathLike
from pathlib import Path
from typing import Generic

import numpy as np

from secondsite.data.overlap import shared_rows, shared_stays
from secondsite.data.site import D, Site, with_distinct_names
from secondsite.data.stays import Stays
from secondsite.errors import InputError, listed
from secondsite.notices import notice
from secondsite.storage.card import SeenSite

Place = str | PathLike[str]
Places = Place | Sequence[Place]


def paths(places: Places) -> list[Path]:
    return [Path(places)] if isinstance(places, str | PathLike) else [Path(p) for p in places]


def names(given: str | Sequence[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def subgroup_columns(by: str | Sequence[str]) -> list[str]:
    """The columns of `--by`, which go into predictions.csv beside its own."""
    for name in names(by):
        if re.fullmatch(r"site|patient|id|time|alarm|(label|risk)(_.*)?", name.casefold()):
            raise InputError(f"--by {name} has the name of a column of predictions.csv. Rename it.")
    return names(by)


@dataclass(frozen=True)
class Split(Generic[D]):
    """A development site, in its parts."""

    site: Site[D]
    train: D
    tune: D
    test: Site[D]

    @classmethod
    def of(cls, site: Site[D], seed: int) -> "Split[D]":
        train, tune, test = site.parts(seed)
        if not len(test):
            notice(f"{site.name} has no patient in its test part, so it has no internal test.")
        return cls(site, train, tune, replace(site, data=test, own_split=None))


def read_sites(
    read: Callable[[Path], Site[D]],
    development: Places,
    external: Places,
    seen: Sequence[SeenSite],
    meet: Callable[[Site[D]], None] = lambda site: None,
) -> tuple[list[Site[D]], list[Site[D]]]:
    """Labelled sites with distinct names. `seen` are those that the model has learned from."""
    count = len(paths(development))
    if not count:
        raise InputError("No site was given. Name at least one.")
    sites = with_distinct_names([read(path) for path in paths(development) + paths(external)])
    for site in sites:
        meet(site)
        if np.isnan(site.data.label_matrix).all():
            raise InputError(
                f"{site.path} has no labels. Add them as label (SepsisLabel in PhysioNet files), "
                "or get its risks with `secondsite predict`."
            )
    inside, outside = sites[:count], sites[count:]
    _require_apart(inside, outside)
    _require_unseen(inside, outside, seen)
    return inside, outside


def _require_apart(development: list[Site], external: list[Site]) -> None:
    shared, unit = (
        (shared_stays, "stay") if isinstance(development[0].data, Stays) else (shared_rows, "row")
    )
    for inside, outside in product(development, external):
        if len(pairs := shared(inside.data, outside.data)):
            first, second = (int(index) for index in pairs[0])
            raise InputError(
                f"{len(pairs):,} {unit}(s) of the external site {outside.path} have the same "
                f"measurements as {unit}s of {inside.path}: its {outside.data.ids[second]} is "
                f"{inside.data.ids[first]} there. Remove them from one of the two."
            )
    for one, other in combinations(development, 2):
        if len(pairs := shared(one.data, other.data)):
            notice(
                f"{one.name} and {other.name} share {len(pairs):,} {unit}(s), "
                "so their internal tests may flatter the model."
            )


def _require_unseen(
    development: list[Site], external: list[Site], seen: Sequence[SeenSite]
) -> None:
    known = {site.digest: site.name for site in seen}
    for site in external:
        if site.digest in known:
            raise InputError(
                f"{site.path} is not external: the model has learned from it, as "
                f"{known[site.digest]!r}. Leave it out of --external."
            )
    at_hand = {site.digest for site in development}
    if external and (away := [name for digest, name in known.items() if digest not in at_hand]):
        notice(
            f"The model also learned from {listed(away)}. That data is not here, "
            "so it could not be checked for patients that an external site shares."
        )
