"""Work out whether a user's path names data, a description, or one of several sites in a table."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from os import PathLike
from pathlib import Path

from secondsite.errors import InputError, suggestion
from secondsite.notices import exclude
from secondsite.sites.records.description import DESCRIPTION_FILE
from secondsite.sites.site import D, Site, site_name
from secondsite.tables.names import normalised

PART_MARK = "#"  # region.toml#north names one of the sites that region.toml is cut into
NOT_NAMED = "at a site that was not named"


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
    """
    path, part = split_site_path(source)
    if path not in known:
        known[path] = read(path)
    sites = [s for s in known[path] if part is None or s.name.casefold() == part.casefold()]
    sites = sites or [
        s for s in known[path] if fnmatchcase(s.name.casefold(), f"{part}".casefold())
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
