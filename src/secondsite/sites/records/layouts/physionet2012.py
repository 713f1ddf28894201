"""Read the PhysioNet/CinC Challenge 2012 layout: a file for each stay, and one of outcomes."""

from pathlib import Path

import numpy as np
import polars as pl

from secondsite.errors import InputError, listed
from secondsite.sites.records.description import ColumnNames, Description
from secondsite.sites.records.layouts.physionet2019 import member_ids, stay_id
from secondsite.tables.decoding import as_utf8
from secondsite.tables.files import Member
from secondsite.tables.reading import parse_table, read_table
from secondsite.tables.table import Table

HEADER, LABEL = "time,parameter,value", "In-hospital_death"
RECORD_HOURS, UNKNOWN = 48.0, -1.0


def stay_files(files: list[Member]) -> list[Member]:
    """Return those of a site's `.txt` files that are named by a record's number."""
    return sorted((file for file in files if stay_id(file).isdigit()), key=stay_id)


def read_physionet2012(
    path: Path, files: list[Member], description: Description
) -> tuple[Table, Table | None, Description]:
    """Return the events as one long table, the outcomes if they are found, and a description."""
    stays = stay_files(files)
    ids, lines = member_ids(path, stays), []
    for file in stays:
        text = as_utf8(str(path / file.name), file.read(), description.encoding).decode()
        first, *rest = text.splitlines() or [""]
        if first.replace(" ", "").casefold() != HEADER:
            raise InputError(
                f"{path / file.name} does not start with Time,Parameter,Value. Copy it again."
            )
        lines.append([f"00:00,RecordID,{stay_id(file)}", *rest])  # so that an empty stay has a row
    rows = pl.DataFrame({"id": ids, "line": lines}).explode("line")
    starts = np.cumsum([0, *map(len, lines)])

    def locate(line: int) -> str:
        stay = np.searchsorted(starts, line, "right") - 1
        return f"{path / stays[stay].name}, line {line - starts[stay] + 1}"

    fields = (
        rows["line"]
        .str.splitn(",", 3)
        .struct.rename_fields(["time", "variable", "value"])
        .struct.unnest()
    )
    cells = fields.select(rows["id"], pl.all().str.strip_chars().replace("", None))
    events = Table(str(path), cells, np.arange(len(cells)), "line", locate)
    events = events.take((rows["line"].str.strip_chars() != "").to_numpy())
    if len(cut := events.cells["value"].is_null().arg_true()):
        raise InputError(
            f"{events.where(cut[0])} has no value. The file may be cut short; copy it again."
        )

    coded = ("ICUType",) if (events.cells["variable"] == "ICUType").any() else ()
    columns = ColumnNames(**{"label": LABEL} | description.columns.model_dump(exclude_none=True))
    outcomes = None if description.outcomes is not None else _outcomes(path, files, ids)
    if outcomes is None and description.outcomes is None:
        columns = description.columns
    settings = {
        "columns": columns,
        "length": description.length or RECORD_HOURS,
        "missing": (*description.missing, UNKNOWN),
        "categorical": (*description.categorical, *coded),
        "ignore": (*description.ignore, "RecordID"),
    }
    return events, outcomes, description.model_copy(update=settings)


def _outcomes(path: Path, files: list[Member], ids: pl.Series) -> Table | None:
    """Find the `Outcomes*.txt` that has the site's stays, inside the site's folder or beside it."""
    inside = [file for file in files if stay_id(file).casefold().startswith("outcomes")]
    beside = [
        f
        for f in sorted(path.absolute().parent.iterdir())
        if f.name.casefold().startswith("outcomes") and f.suffix in (".txt", ".csv")
    ]
    tables = [parse_table(str(path / file.name), file.read()) for file in inside] or list(
        map(read_table, beside)
    )
    fitting = [
        t for t in tables if (c := t.find("RecordID")) and t.text(c).is_in(ids.implode()).any()
    ]
    if len(fitting) > 1:
        raise InputError(
            f"{path} has outcomes in several files: {listed(t.name for t in fitting)}. "
            "Name one as outcomes in a site.toml."
        )
    return fitting[0] if fitting else None
