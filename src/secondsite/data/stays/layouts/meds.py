"""Read a MEDS folder, of the current version or of 0.3.

Each labelled prediction time becomes a stay, which is the window of events that ends at that time.
"""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import polars as pl

from secondsite.data.files import read_bytes, require_bytes
from secondsite.data.stays.description import Description
from secondsite.data.stays.stays import offsets_of
from secondsite.data.tables.parquet_check import require_decodable
from secondsite.data.tables.reading import parquet_table, read_table
from secondsite.data.tables.table import Table
from secondsite.data.tables.times import HOUR_MS, TimeReader
from secondsite.errors import InputError, listed
from secondsite.notices import exclude, notice

WINDOW_HOURS = 48.0  # before a prediction time, unless the description gives a length
MOST_CODES = 200  # the commonest are kept, and any that the model knows
EVENT_BYTES = 40  # what an event in a window counts for against the limit on size
BIRTH, YEAR_MS = "MEDS_BIRTH", 365.25 * 24 * HOUR_MS
_SUBJECT = ("subject_id", "patient_id")  # the second in early 0.3
_SPLITS = {"train": "train", "tuning": "tune", "held_out": "test"}


def is_meds(path: Path) -> bool:
    shard = next((path / "data").rglob("*.parquet"), None) if (path / "data").is_dir() else None
    return shard is not None


def read_meds(
    path: Path, labels: Table | None, description: Description, known: Collection[str]
) -> tuple[Table, Table, Description]:
    """Return the windows' events as a long table, a table of the windows, and their description."""
    length = description.length or WINDOW_HOURS
    shards = sorted((path / "data").rglob("*.parquet"))
    require_decodable(*shards)
    windows = _windows([labels] if labels else _label_tables(path), shards)
    parts, present, size = [], [], 0
    for shard in shards:
        events = _events(shard)
        here = windows.filter(pl.col("subject").is_in(events["subject"].unique().implode()))
        parts.append(_within(path, events, here, length, size))
        present.append(here)
        size += len(parts[-1]) * EVENT_BYTES
    kept = pl.concat(present).unique("id")
    if kept.is_empty():
        raise InputError(f"{path}: none of the labelled subjects has events. Check the label file.")
    if len(kept) < len(windows):
        notice(
            f"{path.name}: {len(windows) - len(kept):,} label(s) are for subjects with no events."
        )
        exclude(path.name, "no measurements", len(windows) - len(kept), "stay")

    events = _commonest(path, pl.concat(parts), known)
    marks = kept.select("id", time=pl.lit(0.0), variable=pl.lit(BIRTH), value=pl.lit(1.0))
    events = pl.concat([events, marks])  # so that a window with no event is a stay too
    start = (pl.col("end") - round(length * HOUR_MS)).cast(pl.Datetime("ms"))
    stays = kept.select("id", "label", patient="subject", start=start).with_columns(
        _split(path, kept["subject"])
    )
    update = {"length": length, "time_unit": "hours", "ignore": (*description.ignore, BIRTH)}
    tables = (Table(str(path), frame, np.arange(1, len(frame) + 1)) for frame in (events, stays))
    return next(tables), next(tables), description.model_copy(update=update)


def _subjects(table: Table) -> pl.Series:
    return table.filled(table.text(table.find(*_SUBJECT) or table.require(_SUBJECT[0])))


def _milliseconds(table: Table, column: str) -> pl.Series:
    """Read a column of timestamps as milliseconds since 1970."""
    times, wrong = TimeReader(fix="Give it as year-month-day.").read(table, table.require(column))
    if len(wrong) or not (times.dated or np.isnan(times.hours).all()):
        raise InputError(f"{table.source}: {column} must hold timestamps, as MEDS requires.")
    return pl.Series((times.hours * HOUR_MS).round(), nan_to_null=True).cast(pl.Int64)


def _events(shard: Path) -> pl.DataFrame:
    """Read one shard's events, each with its subject, time, code and value."""
    table = parquet_table(shard, read_bytes(shard), (*_SUBJECT, "time", "code", "numeric_value"))
    value = table.find("numeric_value")
    values = table.numbers(value) if value else np.full(len(table), np.nan)
    return pl.DataFrame(
        {
            "subject": _subjects(table),
            "at": _milliseconds(table, "time"),
            "code": table.filled(table.text(table.require("code"))),
            "value": pl.Series(values, nan_to_null=True),
        }
    )


def _label_tables(path: Path) -> list[Table]:
    """Read the Parquet files outside data/ and metadata/, which must be the labels of one task."""
    files = [
        f
        for f in sorted(path.rglob("*.parquet"))
        if f.relative_to(path).parts[0] not in ("data", "metadata")
    ]
    require_decodable(*files)
    tables = {file: table for file in files if (table := read_table(file)).find("prediction_time")}
    tasks = {
        tuple(
            p
            for p in f.relative_to(path).with_suffix("").parts
            if p not in _SPLITS and not p.isdigit()
        )
        for f in tables
    }
    if len(tasks) > 1:
        raise InputError(
            f"{path} has labels for several tasks: {listed(sorted(map('/'.join, tasks)))}. "
            "Name one as outcomes in a site.toml."
        )
    return list(tables.values())


def label_folder(path: Path) -> Table:
    """Read the shards of one task's labels as one table."""
    require_decodable(*(files := sorted(path.rglob("*.parquet"))))
    shards = [read_table(file).cells for file in files]
    if not shards:
        raise InputError(f"{path} holds no Parquet file of labels. Check the path.")
    cells = pl.concat(shards, how="diagonal_relaxed")
    return Table(str(path), cells, np.arange(1, len(cells) + 1))


def _windows(labels: list[Table], shards: list[Path]) -> pl.DataFrame:
    """Return each window's id, subject, end and label.

    Without labels, each subject has one window, which ends at its last event.
    """
    frames = []
    for table in labels:
        fix = "Only boolean labels are supported."
        column = table.require("boolean_value", fix)
        if not table.cells[column].count():
            raise InputError(f"{table.source} has no boolean_value. {fix}")
        ends = table.filled(_milliseconds(table, "prediction_time").alias("prediction_time"))
        frames.append(
            pl.DataFrame({"subject": _subjects(table), "end": ends, "label": table.text(column)})
        )
    if not labels:
        for shard in shards:
            last = _events(shard).group_by("subject").agg(end=pl.col("at").max()).drop_nulls()
            frames.append(last.with_columns(label=pl.lit(None, pl.String)))
    stamp = pl.col("end").cast(pl.Datetime("ms")).dt.to_string("%Y-%m-%dT%H:%M:%S%.f")
    windows = pl.concat(frames).unique().with_columns(id=pl.col("subject") + "@" + stamp)
    if len(twice := windows.filter(pl.col("id").is_duplicated())):
        raise InputError(
            f"{labels[0].source}: {twice['id'][0]} has two different labels. Keep one."
        )
    return windows


def _within(
    path: Path, events: pl.DataFrame, windows: pl.DataFrame, length: float, size: int
) -> pl.DataFrame:
    """Return the events of each window, timed in hours from its start.

    Static events and the age are put at hour 0. `size` is the bytes that earlier shards have used
    of the limit.
    """
    timed = events.filter(pl.col("at").is_not_null(), pl.col("code") != BIRTH).sort("subject", "at")
    windows = windows.with_columns(start=pl.col("end") - round(length * HOUR_MS))
    keys = timed.select(pl.struct("subject", "at")).to_series()
    starts, ends = (
        windows.select(pl.struct("subject", at=e)).to_series() for e in ("start", "end")
    )
    low = keys.search_sorted(starts, "left").to_numpy().astype(np.int64)
    high = keys.search_sorted(ends, "right").to_numpy().astype(np.int64)
    counts = high - low
    require_bytes(path, size + int(counts.sum()) * EVENT_BYTES)
    rows = np.arange(counts.sum()) + np.repeat(low - offsets_of(counts)[:-1], counts)
    inside = timed[rows].drop("subject").hstack(windows[np.repeat(np.arange(len(windows)), counts)])
    static = windows.join(events.filter(pl.col("at").is_null()), on="subject").with_columns(
        at="start"
    )
    ages = windows.join(events.filter(code=BIRTH), on="subject").filter(
        pl.col("at") <= pl.col("end")
    )
    ages = ages.with_columns(
        code=pl.lit("Age"), value=(pl.col("end") - pl.col("at")) / YEAR_MS, at="start"
    )
    columns = {
        "time": (pl.col("at") - pl.col("start")) / HOUR_MS,
        "variable": pl.when(pl.col("value").is_null())
        .then(pl.col("code") + " (seen)")
        .otherwise("code"),
        "value": pl.col("value").fill_null(1.0),
    }
    return pl.concat([part.select("id", **columns) for part in (inside, static, ages)])


def _commonest(path: Path, events: pl.DataFrame, known: Collection[str]) -> pl.DataFrame:
    """Keep the events whose codes occur in the most windows, or are `known` to the model."""
    codes = (
        events.group_by("variable")
        .agg(pl.col("id").n_unique())
        .sort("id", "variable", descending=[True, False])
    )
    wanted = {name.casefold() for name in known}
    kept = [
        code
        for rank, code in enumerate(codes["variable"])
        if rank < MOST_CODES or code.casefold() in wanted
    ]
    if len(kept) < len(codes):
        notice(
            f"{path.name}: of {len(codes):,} codes, the {len(kept):,} commonest or "
            "known ones are kept."
        )
    return events.filter(pl.col("variable").is_in(kept))


def _split(path: Path, subjects: pl.Series) -> list[pl.Series]:
    """Return the data set's own split as a list of one column, or an empty list if unusable."""
    files = [path / "metadata" / f"{who}_splits.parquet" for who in ("subject", "patient")]
    for table in (read_table(file) for file in files if file.is_file()):
        names = table.text(table.require("split")).replace_strict(_SPLITS, default=None)
        parts = dict(zip(_subjects(table), names, strict=True))
        split = pl.Series("split", [parts.get(subject) for subject in subjects], pl.String)
        if "train" in split and not split.has_nulls():
            return [split]
        notice(
            f"{path.name}: its own split has no training subject with events, or misses some, "
            "so it is not used."
        )
    return []
