"""Recognise a site's layout from its path, and read it. A new layout is added to `LAYOUTS`."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import polars as pl

from secondsite.errors import InputError, listed
from secondsite.sites.records.description import Description
from secondsite.sites.records.dictionary import UNUSED, Entry
from secondsite.sites.records.layouts import meds
from secondsite.sites.records.layouts.intervals import as_visits, with_known_start
from secondsite.sites.records.layouts.joined import JoinedTables, by_eye
from secondsite.sites.records.layouts.physionet import (
    read_physionet2012,
    read_physionet2019,
    stay_files,
)
from secondsite.sites.records.layouts.roles import UnknownLayout
from secondsite.sites.records.raw import RawStays
from secondsite.sites.records.variables import require_known
from secondsite.sites.records.visit_grid import INTERVALS
from secondsite.sites.site import START
from secondsite.tables.files import Member, members, require_exists
from secondsite.tables.reading import TABLE_SUFFIXES, table_of
from secondsite.tables.table import Table

# The names of a folder's tables, without their suffixes. The short ones are YAIB's.
_STEMS = {
    "data": ("events", "measurements", "stays", "dynamic", "dyn"),
    "static": ("static", "sta"),
    "outcomes": ("outcomes", "labels", "outc"),
}
_FIXED_BY_PSV = {"static", "outcomes", "sheet", "at", "horizon", "competing", "time_unit", "zone"}


@dataclass
class Candidate:
    """A path whose layout is not yet known, with what is needed to read it."""

    path: Path
    description: Description
    wanted: Sequence[str]  # the columns or variables whose first value in each stay is needed
    known: Collection[str]  # the model's variables
    _open: ExitStack

    def files(self, suffix: str) -> list[Member]:
        """Return the files with this suffix at any depth of the folder or zip."""
        return self._open.enter_context(members(self.path, suffix)) if self.holds_files else []

    @property
    def holds_files(self) -> bool:
        return self.path.is_dir() or self.path.suffix.lower() == ".zip"


# The stays, and the description with the layout's own settings added.
LayoutResult = tuple[RawStays, Description]


def read_raw_stays(
    description: Description, wanted: Sequence[str], known: Collection[str]
) -> LayoutResult:
    """Read a site in whichever layout it has. The arguments are those of `Candidate`."""
    if isinstance(description.data, str | PathLike):
        require_exists(path := Path(description.data))
        with ExitStack() as stack:
            source = Candidate(path, description, wanted, known, stack)
            for layout in LAYOUTS:
                if found := layout(source):
                    return found
    return joined(description, wanted, None)


def joined(
    description: Description, wanted: Sequence[str], layout: str | None, **tables: Any
) -> LayoutResult:
    """Read a site from its tables `data`, `static` and `outcomes`. Any `tables` replace them."""
    given = vars(description) | {role: table for role, table in tables.items() if table is not None}
    static, outcomes = (_table(given[role], role, description) for role in ("static", "outcomes"))
    main = table_of(
        given["data"],
        "the data",
        lenient=True,
        encoding=description.encoding,
        sheet=description.sheet_of("data"),
    )
    description = with_known_start(main, list(filter(None, (static, outcomes))), description)
    visits = as_visits(main, description)
    main, as_read = visits or (main, description)
    raw = JoinedTables(*by_eye(main, static, outcomes, as_read)).read(wanted)
    raw.layout = INTERVALS if visits else layout or raw.layout
    return raw, description


def _meds(source: Candidate) -> LayoutResult | None:
    if not meds.is_meds(source.path):
        return None
    given = source.description.outcomes
    labels = (
        meds.label_folder(Path(given))
        if _is_folder(given)
        else _table(given, "outcomes", source.description)
    )
    events, outcomes, description = meds.read_meds(
        source.path, labels, source.description, source.known
    )
    return joined(description, source.wanted, "MEDS", data=events, outcomes=outcomes)


def _physionet2019(source: Candidate) -> LayoutResult | None:
    path, description, files = source.path, source.description, source.files(".psv")
    if path.suffix.lower() == ".psv" and path.is_file():
        path, files = path.parent, [Member(path.name, path.stat().st_size, path.read_bytes)]
    if not files:
        return None
    site = description.columns.site
    fixed = description.model_fields_set & _FIXED_BY_PSV
    fixed |= {"positive"} if description.has_positive else set()
    if fixed := fixed | set(description.columns.model_dump(exclude_none=True)) - {"site"}:
        raise InputError(
            f"{path}: PhysioNet 2019 files fix their own {listed(sorted(fixed))}. "
            "Remove that setting."
        )
    wanted = [name for name in (*source.wanted, site) if name and name != START]
    raw = read_physionet2019(path, files, wanted)
    raw.attributes[START] = pl.Series(START, dtype=pl.Datetime).clear(
        len(raw.ids)
    )  # it has no dates
    if site:
        raw.attributes["site"] = raw.attributes[site].cast(str).str.strip_suffix(".0")
    names = [one.name for one in raw.readings]
    require_known(description.ignore, [*names, "SepsisLabel"], str(path), "ignore")
    raw.readings = [one for one in raw.readings if description.uses(one.name)]
    unused = (name for name in names if not description.uses(name))
    raw.dictionary += [Entry(name, "", UNUSED, "site.toml leaves it out") for name in unused]
    raw.dictionary.append(Entry("SepsisLabel", "", "label", "its name says so"))
    return raw, description


def _physionet2012(source: Candidate) -> LayoutResult | None:
    if not stay_files(texts := source.files(".txt")):
        return None
    events, outcomes, description = read_physionet2012(source.path, texts, source.description)
    return joined(description, source.wanted, "PhysioNet 2012", data=events, outcomes=outcomes)


def _folder_of_tables(source: Candidate) -> LayoutResult | None:
    if not source.holds_files:
        return None
    names = _names_in(source.path) if source.path.is_dir() else [f.name for f in source.files("")]
    named = _named_tables(source.path, names)
    layout = "YAIB" if named["data"].name == "dyn.parquet" else None
    return joined(source.description, source.wanted, layout, **_unnamed(source.description, named))


# These are tried in order. Each returns None for a source that is not in its layout.
LAYOUTS = (_meds, _physionet2019, _physionet2012, _folder_of_tables)


def named_tables(description: Description) -> Description:
    """If a description names a folder of tables, return one that names the tables themselves."""
    folder = description.data
    if not _is_folder(folder) or meds.is_meds(Path(folder)):
        return description
    try:
        found = _named_tables(Path(folder), _names_in(Path(folder)))
    except InputError:
        return description
    return description.model_copy(update=_unnamed(description, found))


def _unnamed(description: Description, found: dict[str, Path]) -> dict[str, Path]:
    """Return a folder's tables, except those for which the description names another file."""
    return {r: path for r, path in found.items() if r == "data" or getattr(description, r) is None}


def _named_tables(path: Path, files: list[str]) -> dict[str, Path]:
    """Work out from their names which of a folder's files is which table."""
    tables = [name for name in files if "/" not in name and name.lower().endswith(TABLE_SUFFIXES)]
    found = {}
    for role, stems in _STEMS.items():
        names = [name for name in tables if name.lower().partition(".")[0] in stems]
        if len(names) > 1:
            raise InputError(
                f"{path} holds both {listed(names)}. Name the one to use in a site.toml."
            )
        if names:
            found[role] = path / names[0]
    visits = [name for name in tables if name.lower().partition(".")[0] == "visits"]
    if "data" not in found and len(only := visits or tables) == 1:
        found["data"] = path / only[0]
    if "data" not in found or not path.is_dir():
        lines = [f'# {role} = ""' for role in _STEMS]
        raise UnknownLayout(
            f"{path} holds no .psv file, nor any other known layout. Unpack it if it is a zip of "
            "tables, and name them in a site.toml; `secondsite inspect` prints one to start from.",
            "\n".join(
                [
                    f"# A starting site.toml. The tables there: {listed(tables, 20) or 'none'}",
                    *lines,
                ]
            ),
        )
    return found


def _names_in(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))


def _is_folder(source: Any) -> bool:
    return isinstance(source, str | PathLike) and Path(source).is_dir()


def _table(source: Any, name: str, description: Description) -> Table | None:
    if source is None:
        return None
    sheet = description.sheet_of(name)
    return table_of(source, name, lenient=True, encoding=description.encoding, sheet=sheet)
