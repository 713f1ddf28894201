"""Read the sites of a run, and make sure that the external ones really are external."""

from collections.abc import Sequence
from itertools import combinations, product
from os import PathLike
from pathlib import Path

import numpy as np

from secondsite.data.overlap import shared_stays
from secondsite.data.site import Site, read_site, with_distinct_names
from secondsite.errors import InputError
from secondsite.notices import notice

Place = str | PathLike[str]
Places = Place | Sequence[Place]


def paths(places: Places) -> list[Path]:
    return [Path(places)] if isinstance(places, str | PathLike) else [Path(p) for p in places]


def read_sites(
    development: Places, external: Places, positive: str | None
) -> tuple[list[Site], list[Site]]:
    """Labelled sites with distinct names, and no stay in both a development and an external one."""
    count = len(paths(development))
    if not count:
        raise InputError("No site was given. Name at least one.")
    read = [read_site(path, positive) for path in paths(development) + paths(external)]
    sites = with_distinct_names(read)
    for site in sites:
        if np.isnan(site.stays.labels).all():
            raise InputError(
                f"{site.path} has no labels. Add the column label (SepsisLabel in PhysioNet "
                "files), or get its risks with `secondsite predict`."
            )
    for inside, outside in product(sites[:count], sites[count:]):
        if len(shared := shared_stays(inside.stays, outside.stays)):
            first, second = (int(index) for index in shared[0])
            raise InputError(
                f"{len(shared):,} stay(s) of the external site {outside.path} have the same "
                f"measurements as stays of {inside.path}: its {outside.stays.ids[second]} is "
                f"{inside.stays.ids[first]} there. Remove them from one of the two."
            )
    for one, other in combinations(sites[:count], 2):
        if len(shared := shared_stays(one.stays, other.stays)):
            notice(
                f"{one.name} and {other.name} share {len(shared):,} stay(s), "
                "so their internal tests may flatter the model."
            )
    return sites[:count], sites[count:]
