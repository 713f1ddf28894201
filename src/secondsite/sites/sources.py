"""Accept the ways in which a user names sites: paths, data frames and descriptions."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

from secondsite.arguments import Sources
from secondsite.errors import InputError
from secondsite.sites.photos.description import (
    ImageDescription,
    describes_images,
    describes_visits,
    holds_images,
    image_description,
)
from secondsite.sites.records.description import Description, stay_description
from secondsite.sites.selection import PART_MARK, description_file, not_a_site, split_site_path
from secondsite.sites.settings import S, read_toml
from secondsite.sites.site import D, Site
from secondsite.tables.names import normalised
from secondsite.tables.reading import InSheet, is_frame, is_workbook

_WORKBOOK_NAME = "*.[xX][lL][sS]*"


def describe_site(data: Any, **settings: Any) -> Description | ImageDescription:
    """Describe a site in Python, as a `site.toml` does in a file.

    Args:
        data: The site's data. For stays, this is a polars or pandas data frame, or the path of a
            table or a folder. For photographs, it is the path of their folder.
        **settings: Any other settings of `site.toml`, such as `treatments=["fluids"]` or
            `columns={"id": "Stay"}`. A setting that names a table, such as `static` or `outcomes`,
            may be a data frame too. docs/guides/your-data.md lists the settings for stays, and
            docs/guides/images.md those for photographs.

    Returns:
        A description, which can be given wherever a function takes a site. The settings are checked
        at once, and the data is read when the description is used.
    """
    if not (isinstance(data, str | PathLike) or is_frame(data)):
        raise not_a_site(data, "described by a path, or a pandas or polars data frame")
    images = describes_images(settings) or holds_images(data)
    images &= not describes_visits(data, settings)
    describe = image_description if images else stay_description
    return describe("describe_site", {"data": data, **settings})


def sources(given: Sources) -> list[Any]:
    """Return the sources as a list. If they are given as a dict, its keys become their names."""
    if isinstance(given, Mapping):
        return [_Named(str(name), source) for name, source in given.items()]
    return list(given) if isinstance(given, list | tuple) else [given]


@dataclass(frozen=True)
class _Named:
    name: str
    source: Any


def in_sheet(sheet: str | None, *arguments: Sources) -> tuple[Sources, ...]:
    """Return a command's arguments that name tables, with `sheet` chosen in each workbook.

    A description that has a sheet keeps it. A sheet that applies to nothing is refused.
    """
    applied = []

    def chosen(given: Any) -> Any:
        if isinstance(given, Mapping):
            return {name: chosen(source) for name, source in given.items()}
        if isinstance(given, list | tuple):
            return [chosen(source) for source in given]
        if not _takes_sheet(given):
            return given
        applied.append(given)
        if isinstance(given, str | PathLike):
            return InSheet(given, str(sheet))
        return given.model_copy(update={"sheet": sheet})

    if sheet is None:
        return arguments
    arguments = tuple(map(chosen, arguments))
    if not applied:
        raise InputError(
            f"`sheet={sheet!r}` applies to nothing: no table is an Excel workbook whose sheet is "
            "still to be chosen. Leave it out."
        )
    return arguments


def _takes_sheet(source: Any) -> bool:
    """Return whether a source is a workbook, or holds or describes one and names no sheet."""
    if isinstance(source, Description | ImageDescription):
        return source.sheet is None and _takes_sheet(source.data)
    if not isinstance(source, str | PathLike):
        return False
    if file := description_file(path := split_site_path(source)[0]):
        if "sheet" in (settings := read_toml(file, ("data",))):
            return False
        path = settings.get("data", file.parent)
    named = path.glob(_WORKBOOK_NAME) if path.is_dir() else [path]
    return any(file.match(_WORKBOOK_NAME) or is_workbook(file) for file in named)


def with_its_sheet(description: S, source: Any) -> S:
    """Give the description of a path the sheet that `in_sheet` chose for that path."""
    chosen = isinstance(source, InSheet)
    return description.model_copy(update={"sheet": source.sheet}) if chosen else description


def first_source(given: Sources) -> Any:
    """Return the first source without any name given to it, or None if there is no source."""
    first = next(iter(sources(given)), None)
    return first.source if isinstance(first, _Named) else first


def read_each(read: Callable[[Any], list[Site[D]]], given: Sources) -> list[Site[D]]:
    """Read every source in order. A dict's key renames a source that holds a single site, and
    messages call a data frame by it."""
    found = []
    for source in sources(given):
        sites = read(source.source if isinstance(source, _Named) else source)
        if isinstance(source, _Named) and len(sites) == 1:
            has_place = isinstance(source.source, str | PathLike) or PART_MARK in source.name
            place = (
                sites[0].source if has_place or sites[0].source != sites[0].name else source.name
            )
            sites = [replace(sites[0], name=source.name, source=place)]
        found += sites
    return found


def only_site(sites: Sequence[Site[D]], what: str) -> Site[D]:
    """Return the one site, or refuse any other number in a message that starts with `what`."""
    if len(sites) != 1:
        example = f", such as {sites[0].source}" if sites else ""
        raise InputError(f"{what} at one site. Name one{example}.")
    return sites[0]


def names(given: str | Sequence[str]) -> list[str]:
    return normalised([given] if isinstance(given, str) else list(given))


def subgroup_columns(by: str | Sequence[str]) -> list[str]:
    """Return the columns of `by`, and refuse a name that predictions.csv already uses."""
    for name in names(by):
        if re.fullmatch(r"site|patient|id|time|alarm|(label|risk)(_.*)?", name.casefold()):
            raise InputError(f"`by={name!r}` names a column of predictions.csv. Rename it.")
    return names(by)
