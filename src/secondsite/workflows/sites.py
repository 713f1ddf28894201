"""Read the sites of a run, and make sure that the external ones really are external."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product
from os import PathLike
from typing import Any, Generic, cast

import numpy as np

from secondsite.data.checks.overlap import shared_rows, shared_stays
from secondsite.data.description import Description, stay_description
from secondsite.data.features import FeatureRows
from secondsite.data.images.checking import UnusableImages
from secondsite.data.images.description import ImageDescription, describes_images, image_description
from secondsite.data.images.leaks import report_copies, report_split_copies
from secondsite.data.images.photos import Photos, shared_files
from secondsite.data.images.recognise import holds_images
from secondsite.data.places import PART_MARK
from secondsite.data.site import D, Site, with_distinct_names
from secondsite.data.stays import Stays
from secondsite.errors import InputError, listed
from secondsite.notices import notice
from secondsite.storage.card import SeenSite

Place = str | PathLike[str]
Sources = Any  # a path, a data frame or a description; or a list of them, or a dict by name


def describe_site(data: Any, **settings: Any) -> Description | ImageDescription:
    """A site from Python: the settings of `site.toml`, with data frames or paths for its tables."""
    images = describes_images(settings) or holds_images(data)
    describe = image_description if images else stay_description
    return describe("describe_site", {"data": data, **settings})


def sources(given: Sources) -> list[Any]:
    """The sources in order. A dict's keys become their names."""
    if isinstance(given, Mapping):
        return [_Named(str(name), source) for name, source in given.items()]
    return list(given) if isinstance(given, list | tuple) else [given]


@dataclass(frozen=True)
class _Named:
    name: str
    source: Any


def first_source(given: Sources) -> Any:
    first = next(iter(sources(given)), None)
    return first.source if isinstance(first, _Named) else first


def read_each(read: Callable[[Any], list[Site[D]]], given: Sources) -> list[Site[D]]:
    found = []
    for source in sources(given):
        sites = read(source.source if isinstance(source, _Named) else source)
        if isinstance(source, _Named) and len(sites) == 1:
            sites = [replace(sites[0], name=source.name)]
        found += sites
    return found


def only_site(sites: Sequence[Site[D]], what: str) -> Site[D]:
    if len(sites) != 1:
        example = f", such as {sites[0].source}" if sites else ""
        raise InputError(f"{what} at one site. Name one{example}.")
    return sites[0]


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
        if isinstance(site.data, Photos):
            report_split_copies(cast(Site[Photos], site), seed)
        if not len(test):
            notice(f"{site.name} has no patient in its test part, so it has no internal test.")
        return cls(site, train, tune, replace(site, data=test, own_split=None))


def read_sites(
    read: Callable[[Any], list[Site[D]]],
    development: Sources,
    external: Sources,
    seen: Sequence[SeenSite],
    meet: Callable[[Site[D]], None] = lambda site: None,
) -> tuple[list[Site[D]], list[Site[D]]]:
    """Labelled sites with distinct names. `seen` are those that the model has learned from.

    Of an export that is cut into sites, those named as external are no development sites.
    """
    faults = []

    def read_on(source: Any) -> list[Site[D]]:  # so that one run names every site's bad images
        try:
            return read(source)
        except UnusableImages as fault:
            faults.append(str(fault))
            return []

    inside, outside = read_each(read_on, development), read_each(read_on, external)
    if faults:
        raise InputError(" ".join(faults))
    inside = [
        s
        for s in inside
        if PART_MARK not in s.source or s.source not in (o.source for o in outside)
    ]
    if not (count := len(inside)):
        raise InputError("No development site was given. Name at least one that is not external.")
    sites = with_distinct_names(inside + outside)
    for site in sites:
        meet(site)
        if np.isnan(site.data.label_matrix).all():
            raise InputError(
                f"{site.source} has no labels. Give it a column or file of labels "
                f"(docs/{'images' if isinstance(site.data, Photos) else 'your-data'}.md), or get "
                "its risks with `secondsite predict`."
            )
    inside, outside = sites[:count], sites[count:]
    _require_apart(inside, outside)
    _require_unseen(inside, outside, seen)
    return inside, outside


_SHARED: dict[type, tuple[Callable[[Any, Any], np.ndarray], str, str]] = {
    Stays: (shared_stays, "stay", "measurements"),
    FeatureRows: (shared_rows, "row", "measurements"),
    Photos: (shared_files, "image", "content"),
}


def _require_apart(development: list[Site], external: list[Site]) -> None:
    shared, unit, content = _SHARED[type(development[0].data)]
    for inside, outside in product(development, external):
        if len(pairs := shared(inside.data, outside.data)):
            first, second = (int(index) for index in pairs[0])
            raise InputError(
                f"{len(pairs):,} {unit}(s) of the external site {outside.source} have the same "
                f"{content} as {unit}s of {inside.source}: its {outside.data.ids[second]} is a "
                f"copy of {inside.data.ids[first]} there. Remove them from one of the two."
            )
    if isinstance(development[0].data, Photos):
        report_copies([*development, *external])
        return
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
                f"{site.source} is not external: the model has learned from it, as "
                f"{known[site.digest]!r}. Leave it out of --external."
            )
    at_hand = {site.digest for site in development}
    if external and (away := [name for digest, name in known.items() if digest not in at_hand]):
        notice(
            f"The model also learned from {listed(away)}. That data is not here, "
            "so it could not be checked for patients that an external site shares."
        )
