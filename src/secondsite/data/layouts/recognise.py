"""Tell a site's layout from its path, and read it."""

from collections.abc import Collection, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from secondsite.data.description import Description
from secondsite.data.export import Export
from secondsite.data.files import Member, members, require_exists
from secondsite.data.layouts import meds, physionet2012
from secondsite.data.layouts.joined import JoinedTables
from secondsite.data.layouts.physionet2019 import read_physionet2019
from secondsite.data.layouts.roles import UnknownLayout
from secondsite.data.table_files import TABLE_SUFFIXES, table_of
from secondsite.data.tables import Table
from secondsite.errors import InputError, listed

# The names of a folder's tables, less their suffixes. The short ones are YAIB's.
_STEMS = {
    "data": ("events", "measurements", "stays", "dynamic", "dyn"),
    "static": ("static", "sta"),
    "outcomes": ("outcomes", "labels", "outc"),
}


def read_export(
    description: Description, wanted: Sequence[str], known: Collection[str]
) -> tuple[Export, Description]:
    """The export, and its description with the layout's own settings added.

    `wanted` names facts to find for each stay, and `known` the model's variables.
    """
    main, static, outcomes = description.data, description.static, description.outcomes
    layout = None
    if isinstance(main, str | PathLike):
        path = Path(main)
        require_exists(path)
        if path.suffix.lower() == ".psv" and path.is_file():
            one = Member(path.name, path.stat().st_size, path.read_bytes)
            return _physionet2019(path.parent, [one], description, wanted)
        if meds.is_meds(path):
            labels = (
                meds.label_folder(Path(outcomes))
                if _is_folder(outcomes)
                else _table(outcomes, "outcomes")
            )
            main, outcomes, description = meds.read_meds(path, labels, description, known)
            layout = "MEDS"
        elif path.is_dir() or path.suffix.lower() == ".zip":
            with members(path, suffix="") as files:
                if stays := [file for file in files if file.name.lower().endswith(".psv")]:
                    return _physionet2019(path, stays, description, wanted)
                if physionet2012.stay_files(
                    texts := [f for f in files if f.name.lower().endswith(".txt")]
                ):
                    main, found, description = physionet2012.read_physionet2012(
                        path, texts, description
                    )
                    outcomes, layout = found or outcomes, "PhysioNet 2012"
                else:
                    named = _named_tables(path, [file.name for file in files])
                    main = named["data"]
                    static = named.get("static") if static is None else static
                    outcomes = named.get("outcomes") if outcomes is None else outcomes
                    layout = "YAIB" if Path(main).name == "dyn.parquet" else None
    tables = _table(static, "static"), _table(outcomes, "outcomes")
    export = JoinedTables(table_of(main, "the data", lenient=True), *tables, description).export(
        wanted
    )
    export.layout = layout or export.layout
    return export, description


def named_tables(description: Description) -> Description:
    """With the files in place of a folder of tables. Any other stays as it is."""
    folder = description.data
    if not _is_folder(folder) or meds.is_meds(Path(folder)):
        return description
    names = [path.name for path in Path(folder).iterdir() if not path.name.startswith(".")]
    try:
        found = _named_tables(Path(folder), names)
    except InputError:
        return description
    given = {role: path for role, path in found.items() if getattr(description, role) is None}
    return description.model_copy(update=given | {"data": found["data"]})


def _physionet2019(
    path: Path, files: list[Member], description: Description, wanted: Sequence[str]
) -> tuple[Export, Description]:
    site = description.columns.site
    fixed = {"static", "outcomes", "at", "horizon", "time_unit"} & description.model_fields_set
    if fixed := fixed | set(description.columns.model_dump(exclude_none=True)) - {"site"}:
        raise InputError(
            f"{path}: PhysioNet 2019 files fix their own {listed(sorted(fixed))}. "
            "Remove that setting."
        )
    export = read_physionet2019(path, files, [*wanted, site] if site else wanted)
    if site:
        export.facts["site"] = export.facts[site].cast(str).str.strip_suffix(".0")
    ignored = {name.casefold() for name in description.ignore}
    export.readings = [one for one in export.readings if one.name.casefold() not in ignored]
    return export, description


def _named_tables(path: Path, files: list[str]) -> dict[str, Path]:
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
    if "data" not in found and len(tables) == 1:
        found["data"] = path / tables[0]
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


def _is_folder(source: Any) -> bool:
    return isinstance(source, str | PathLike) and Path(source).is_dir()


def _table(source: Any, name: str) -> Table | None:
    return None if source is None else table_of(source, name, lenient=True)
