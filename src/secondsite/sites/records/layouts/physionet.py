"""Read the layouts of the PhysioNet/CinC Challenges, which have a file for each stay.

In that of 2019, a `.psv` file has a row for each hour. In that of 2012, a `.txt` file has a row for
each measurement, and the outcomes are in a file of their own. Its stays last 48 hours, and −1 means
missing. Any fault in a `.psv` file is an error, and no row of one is skipped.
"""

import codecs
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from secondsite.errors import InputError, listed
from secondsite.notices import notice
from secondsite.progress import progress
from secondsite.sites.records.description import ColumnNames, Description
from secondsite.sites.records.grid import require_size
from secondsite.sites.records.raw import RawStays, Readings, Timeline, first_values, refuse_any
from secondsite.sites.records.stays import offsets_of
from secondsite.sites.records.variables import require_known
from secondsite.tables.files import Member, as_utf8
from secondsite.tables.reading import parse_table, read_table
from secondsite.tables.table import Table
from secondsite.tables.times import Times

CLOCK, LABEL = "ICULOS", "SepsisLabel"
MAX_FILE_BYTES = 32 * 2**20
PSV_CHUNK_BYTES = 8 * 2**20

HEADER, DEATH = "time,parameter,value", "In-hospital_death"
RECORD_HOURS, UNKNOWN = 48.0, -1.0


@dataclass(frozen=True)
class _Block:
    """The numbers of consecutive files that have the same header."""

    header: tuple[str, ...]
    lengths: list[int]
    numbers: np.ndarray  # (rows, columns)


def read_physionet2019(path: Path, files: list[Member], wanted: Sequence[str]) -> RawStays:
    """Read the `.psv` `files` in `path`, with each stay's first value of the variables `wanted`."""
    if len(folders := {file.name.rpartition("/")[0] for file in files}) > 1:
        notice(f"{path.name} has stays in {len(folders):,} folders. They count as one site.")
    raw = _read_stays(path, sorted(files, key=stay_id))
    names, timeline = [one.name for one in raw.readings], raw.timeline
    require_known(wanted, names, str(path), "`by` or a setting of site.toml")
    for name in wanted:
        one = next(one for one in raw.readings if one.name.casefold() == name.casefold())
        cells = pl.Series(one.name, one.values, nan_to_null=True)
        raw.attributes[name] = first_values(
            cells, timeline.stay, timeline.times.hours, len(raw.ids)
        )
    return raw


def member_ids(path: Path, files: list[Member]) -> pl.Series:
    """Return the ids of files that are sorted by `stay_id`, and refuse two with the same id."""
    ids = pl.Series([stay_id(file) for file in files])
    if ids.n_unique() < len(ids):
        first = ids.is_duplicated().arg_true()[0]
        raise InputError(
            f"{path}: {files[first].name} and {files[first + 1].name} name the same stay. "
            "Remove one, or give each hospital as a site of its own."
        )
    return ids


def stay_id(file: Member) -> str:
    return file.name.rpartition("/")[2].rpartition(".")[0]


def _read_stays(path: Path, files: list[Member]) -> RawStays:
    """Parse the files in their order, and check their labels and hours."""
    ids = member_ids(path, files)
    # This thread unpacks the next chunk while the other parses the last.
    blocks: list[_Block] = []
    with ThreadPoolExecutor(1) as parser, progress(f"Reading {path.name}", len(files)) as advance:
        pending = None
        for chunk in _chunks(path, files):
            blocks += pending.result() if pending else []
            pending = parser.submit(_parse, path, chunk)
            advance(len(chunk))
        blocks += pending.result() if pending else []

    header = _common_header(path, files, blocks)
    lengths = np.array([length for block in blocks for length in block.lengths])
    variables = tuple(name for name in header if name != LABEL)
    require_size(str(path), lengths.sum(), len(variables))

    def columns(names: tuple[str, ...]) -> np.ndarray:
        return np.concatenate([_select(block, names).T for block in blocks], axis=1)

    stay, starts = np.repeat(np.arange(len(files)), lengths), offsets_of(lengths)

    def where(row: int) -> str:
        return f"{path / files[stay[row]].name}, row {row - starts[stay[row]] + 1} under the header"

    labels = columns((LABEL,))[0] if LABEL in header else np.full(len(stay), np.nan)
    if len(wrong := np.flatnonzero((labels != 0) & (labels != 1) & ~np.isnan(labels))):
        raise InputError(f"{where(wrong[0])}: {LABEL} is {labels[wrong[0]]:g}. Make it 0 or 1.")
    values = columns(variables)
    hours = values[variables.index(CLOCK)].astype(np.float64)
    timeline = Timeline(stay.astype(np.uint32), Times(hours), where, refuse_any)
    _require_hours(timeline)
    readings = [
        Readings(name, column, slice(None)) for name, column in zip(variables, values, strict=True)
    ]
    return RawStays(path.name, "PhysioNet 2019", ids, timeline, readings, True, (timeline, labels))


def _require_hours(timeline: Timeline) -> None:
    """Refuse an hour that is missing, is not a whole number, or is repeated in its stay."""
    hours = timeline.times.hours
    if len(wrong := np.flatnonzero(hours != hours.round())):
        found = "missing" if np.isnan(hours[wrong[0]]) else f"{hours[wrong[0]]:g}"
        raise InputError(f"{timeline.where(wrong[0])}: {CLOCK} is {found}. Make it a whole number.")
    if len(repeats := timeline.repeats()):
        raise InputError(
            f"{timeline.where(repeats[0])}: {CLOCK} {hours[repeats[0]]:g} is repeated in this "
            "stay. Keep one row for each hour."
        )


def _chunks(path: Path, files: list[Member]) -> Iterator[list[tuple[str, bytes]]]:
    """Yield the files' names and contents, in lists of about `PSV_CHUNK_BYTES`."""
    chunk, size = [], 0
    for file in files:
        if file.size > MAX_FILE_BYTES:
            raise InputError(
                f"{path / file.name} is over the limit of {MAX_FILE_BYTES >> 20} MiB for one "
                "stay. Check that it holds a single stay."
            )
        chunk.append((file.name, file.read()))
        size += file.size
        if size >= PSV_CHUNK_BYTES or file is files[-1]:
            yield chunk
            chunk, size = [], 0


def _parse(path: Path, chunk: list[tuple[str, bytes]]) -> list[_Block]:
    """Parse many files as one table, which is quick.

    If that fails, the chunk is halved until the irregular file is alone. The general table reader
    then either reads it or says what is wrong with it.
    """
    if len(chunk) > 1 and (block := _parse_together([content for _, content in chunk])):
        return [block]
    if len(chunk) > 1:
        return _parse(path, chunk[: len(chunk) // 2]) + _parse(path, chunk[len(chunk) // 2 :])
    name, content = chunk[0]
    table = parse_table(str(path / name), content)
    numbers = np.column_stack([table.numbers(column) for column in table.cells.columns])
    return [_Block(_spelled(table.cells.columns), [len(table)], numbers.astype(np.float32))]


def _parse_together(contents: list[bytes]) -> _Block | None:
    """Parse files in one call to polars, or return None if any of them is irregular."""
    headers, bodies = set(), []
    for content in contents:
        first, _, body = content.partition(b"\n")
        if not body or content.endswith(b"|"):
            return None
        headers.add(first)
        bodies.append(body if body.endswith(b"\n") else body + b"\n")
    first = headers.pop().removeprefix(codecs.BOM_UTF8)
    header = _spelled([name.strip() for name in first.decode(errors="replace").split("|")])
    distinct = len({name.casefold() for name in header if name}) == len(header)
    if headers or not first.isascii() or b'"' in first or CLOCK not in header or not distinct:
        return None
    text = b"".join(bodies)
    characters = np.frombuffer(text, np.uint8)
    ends = offsets_of(np.array([len(body) for body in bodies]))
    lengths = np.diff(np.searchsorted(np.flatnonzero(characters == ord("\n")), ends))
    if np.count_nonzero(characters == ord("|")) != lengths.sum() * (len(header) - 1):
        return None
    try:
        schema = dict.fromkeys(header, pl.Float64)
        frame = pl.read_csv(text, has_header=False, separator="|", schema=schema, quote_char=None)
    except pl.exceptions.PolarsError:
        return None
    numbers = frame.cast(pl.Float32).to_numpy(order="fortran")
    if len(numbers) != lengths.sum() or np.isinf(numbers).any():
        return None
    return _Block(header, lengths.tolist(), numbers)


def _spelled(header: list[str]) -> tuple[str, ...]:
    """Give the columns of the hour and the label their standard letter case."""
    known = {CLOCK.casefold(): CLOCK, LABEL.casefold(): LABEL}
    return tuple(known.get(name.casefold(), name) for name in header)


def _select(block: _Block, names: tuple[str, ...]) -> np.ndarray:
    """Return a block's named columns, in that order."""
    if block.header[: len(names)] == names:
        return block.numbers[:, : len(names)]
    place = {name.casefold(): index for index, name in enumerate(block.header)}
    return block.numbers[:, [place[name.casefold()] for name in names]]


def _common_header(path: Path, files: list[Member], blocks: list[_Block]) -> tuple[str, ...]:
    """Return the header that most files have. Others may differ only in order and letter case."""
    votes: Counter[tuple[str, ...]] = Counter()
    for block in blocks:
        votes[block.header] += len(block.lengths)
    header = votes.most_common(1)[0][0]
    usual, index = {name.casefold(): name for name in header}, 0
    for block in blocks:
        here, file = {name.casefold(): name for name in block.header}, path / files[index].name
        if CLOCK not in block.header:
            raise InputError(f"{file} has no column {CLOCK!r}, the hour of the stay. Add it.")
        if odd := sorted(here.keys() ^ usual.keys(), key=lambda key: (key in here, key)):
            fault = "has an extra" if odd[0] in here else "has no"
            raise InputError(
                f"{file} {fault} column {(usual | here)[odd[0]]!r}, unlike the other files. "
                "Give all of a site's files the same columns."
            )
        index += len(block.lengths)
    return header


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
    columns = ColumnNames(**{"label": DEATH} | description.columns.model_dump(exclude_none=True))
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
