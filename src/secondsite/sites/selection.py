"""Find the sites that a source names, filter their rows, and cut one export into sites."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from secondsite.errors import InputError, listed, suggestion
from secondsite.notices import exclude, notice
from secondsite.sites.settings import DESCRIPTION_FILE, Bounds, SiteSettings
from secondsite.sites.site import MAX_SITES, D, Site, site_name
from secondsite.tables.labels import canonical
from secondsite.tables.names import in_one_case, normalised, stray_spellings
from secondsite.tables.reading import is_frame
from secondsite.tables.table import Table

PART_MARK = "#"  # region.toml#north names one of the sites that region.toml is cut into
PERIOD_MARK = ", "  # between a site's name and its period, where an export is cut by both
NOT_NAMED = "at a site that was not named"

SITE_KINDS = "a path, a pandas or polars data frame, or the result of describe_site"
NO_SITE = "unknown"


def require_site(source: Any) -> None:
    """Refuse a value that is no path, data frame or description."""
    if not (isinstance(source, str | PathLike | SiteSettings | Table) or is_frame(source)):
        raise not_a_site(source)


def not_a_site(source: Any, kinds: str = SITE_KINDS) -> InputError:
    """Return the error for a value of the wrong type. `kinds` says what a site may be."""
    found = "None" if source is None else f"a value of type {type(source).__name__}"
    fix = "Give several sites as a list, or as a dict by name."
    if isinstance(source, pl.LazyFrame):
        fix = "Call its collect() first."
    elif isinstance(source, list | tuple | Mapping) or hasattr(source, "shape"):
        fix += " If these are a table's rows or columns, make a data frame of them."
    return InputError(f"A site is {kinds}, not {found}. {fix}")


def split_site_path(source: str | PathLike[str]) -> tuple[Path, str | None]:
    """Split `region.toml#north` into the path and the site's name, which is None if absent."""
    if Path(source).exists() or PART_MARK not in str(source):
        return Path(source), None
    whole, _, part = str(source).rpartition(PART_MARK)
    return Path(whole), normalised(part)


def named_sites(
    source: str | PathLike[str],
    known: dict[Path, list[Site[D]]],
    read: Callable[[Path], list[Site[D]]],
) -> list[Site[D]]:
    """Return the sites that a path names. Each file is read once, and then kept in `known`.

    After the mark comes one site's name or, if no site has that name, a pattern such as `r1*`.
    Of sites that are cut by period too, a period or a hospital alone names all that have it.
    """
    path, part = split_site_path(source)
    if path not in known:
        known[path] = read(path)
    sites = [s for s in known[path] if part is None or s.name.casefold() == part.casefold()]
    for pattern in (f"{part}", f"*{PERIOD_MARK}{part}", f"{part}{PERIOD_MARK}*"):
        sites = sites or [
            s for s in known[path] if fnmatchcase(s.name.casefold(), pattern.casefold())
        ]
    if not sites:
        hint = suggestion(str(part), (site.name for site in known[path]))
        raise InputError(f"{path} has no site {part!r}. {hint}")
    named = {site.name for site in sites}
    for site in (site for site in known[path] if site.name not in named):
        exclude(site.source, NOT_NAMED, len(site.data), site.data.unit)  # unless named later
    return sites


def description_file(path: Path) -> Path | None:
    """Return the TOML file that a path is or holds, or None if there is none."""
    if (path / DESCRIPTION_FILE).is_file():
        return path / DESCRIPTION_FILE
    return path if path.suffix.lower() == ".toml" else None


def place_name(data: object) -> str:
    """Return the name that a site has by default, which comes from its file or folder."""
    if not isinstance(data, str | PathLike):
        return "site"
    path = Path(data)
    return site_name(path.parent if path.name in (DESCRIPTION_FILE, "labels.csv") else path)


class NothingLeft(InputError):
    """A filter kept no row. In one shard of a large site, that is not yet an error."""


def matches(cells: pl.Series, condition: Bounds | tuple[str, ...], source: str) -> np.ndarray:
    """Return a mask of the cells that pass a filter. It is an error if none does."""
    values = cells.drop_nulls().unique().sort()
    if not isinstance(condition, Bounds):
        wanted = set(map(canonical, condition))
        kept = cells.is_in([value for value in values if canonical(str(value)) in wanted])
    elif cells.dtype.is_numeric():
        kept = cells.is_between(condition.min, condition.max)
    else:
        raise InputError(
            f"{source}: the filter on {cells.name} has bounds, but it holds text. List its values."
        )
    if not kept.any():
        raise NothingLeft(
            f"{source}: the filter on {cells.name} leaves nothing. It holds {listed(values)}."
        )
    return kept.fill_null(False).to_numpy()


def note_absent(cells: pl.Series, condition: Bounds | tuple[str, ...], source: str) -> None:
    """Give a notice of the values that a filter lists and no cell has, which may be misspelled."""
    found = {canonical(str(value)) for value in cells.drop_nulls().unique()}
    wanted = () if isinstance(condition, Bounds) else condition
    if absent := [value for value in wanted if canonical(value) not in found]:
        notice(
            f"{source}: the filter on {cells.name} lists {listed(absent)}, which nobody has. Check "
            "the spelling."
        )


def site_names(sites: pl.Series | None, column: str | None, source: str) -> pl.Series | None:
    """Turn a column of sites into an Enum of their names, or None if they form a single site.

    Names that differ only in letter case, or by a stray full stop, are one site. `column` is
    the name that the description gives for the column, if it gives one.
    """
    if sites is None or (sites.n_unique() == 1 and not column):
        return None
    sites = in_one_case(sites)
    if strays := stray_spellings(
        dict(sites.drop_nulls().rename("site").value_counts().iter_rows())
    ):
        sites = sites.replace(strays)
    names = sites.fill_null(NO_SITE).unique().sort()
    if len(names) > MAX_SITES:
        raise InputError(
            f"{source} has {len(names):,} sites; the limit is {MAX_SITES}. Check the site column."
        )
    return sites.fill_null(NO_SITE).cast(pl.Enum(names))


def cut_into_sites(whole: Site[D], kept: np.ndarray, parts: pl.Series | None) -> list[Site[D]]:
    """Return the units that are `kept`, as one site or as one for each name in `parts`."""
    if parts is None:
        return [_part(whole, kept)]
    found = [
        replace(site, name=name, source=f"{whole.source}{PART_MARK}{name}")
        for name, site in _halved(_part(whole, kept), parts.filter(kept))
    ]
    names = listed(site.name for site in found)
    notice(f"{whole.name} is cut into {len(found)} site(s): {names}.", minor=True)
    patients = pl.concat([s.data.patients.unique() for s in found])
    if crossing := patients.filter(patients.is_duplicated()).n_unique():
        notice(f"{whole.name}: {crossing:,} patient(s) are at more than one of those sites.")
    return found


def _halved(whole: Site[D], parts: pl.Series) -> Iterator[tuple[str, Site[D]]]:
    """Yield each name in `parts` with its units. Halving spares a pass over them all for each."""
    names = parts.unique().sort()
    if len(names) == 1:
        yield names[0], whole
        return
    first = parts.is_in(names[: len(names) // 2].implode()).to_numpy()
    for half in (first, ~first):
        yield from _halved(_part(whole, half), parts.filter(half))


def _part(whole: Site[D], chosen: np.ndarray) -> Site[D]:
    data = whole.data if chosen.all() else whole.data.select(chosen)
    split = None if whole.given_split is None else whole.given_split[chosen]
    lines = None if whole.lines is None else whole.lines[chosen]
    return replace(whole, data=data, given_split=split, lines=lines)
