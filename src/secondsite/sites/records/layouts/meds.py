"""Read a MEDS folder, of the current version or of 0.3.

Each labelled prediction time becomes a stay, which is the window of events that ends at that time.
"""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
import polars as pl

from secondsite.errors import InputError, listed
from secondsite.notices import exclude, keep_notices, notice
from secondsite.sites.records.description import Description
from secondsite.sites.records.dictionary import RATE
from secondsite.sites.records.rates import given_as
from secondsite.sites.records.stays import offsets_of
from secondsite.tables.durations import HOUR_MS
from secondsite.tables.files import read_bytes, require_bytes
from secondsite.tables.reading import (
    UNREADABLE_PARQUET,
    parquet_rows,
    parquet_table,
    read_table,
    require_decodable,
)
from secondsite.tables.table import Table
from secondsite.tables.times import REST_OF_DAY, TimeReader, are_dates_alone, note_midnights

WINDOW_HOURS = 48.0  # before a prediction time, unless the description gives a length
MOST_CODES = 200  # the commonest are kept, and any that the model knows
EVENT_BYTES = 40  # what an event in a window counts for against the limit on size
BIRTH, YEAR_MS = "MEDS_BIRTH", 365.25 * 24 * HOUR_MS
_SUBJECT = ("subject_id", "patient_id")  # the second in early 0.3
_SPLITS = {"train": "train", "tuning": "tune", "held_out": "test"}
_SHARD_WORDS = ("shard", "part", "chunk", "of", "data", "test", "val", "valid", "validation")
_LABEL_FOLDERS = ("labels", "tasks", "task_labels")
SEEN = " (seen)"  # ends the name of a code that has no number
_MIDNIGHT = pl.col("at") % (24 * HOUR_MS) == 0
_START = r"(^|//|_)START(//|$)"  # a code that has END in this place ends what this one starts
_RATES = {"code": pl.String, "lasts": pl.Float64}
PAIRED = 0.9  # with so many ends for each start, every change of a rate is a start and an end


def is_meds(path: Path) -> bool:
    return (path / "data").is_dir() and bool(_parquet_files(path / "data"))


def _parquet_files(folder: Path) -> list[Path]:
    """Return the Parquet files at any depth, except hidden ones."""
    files = sorted(file for file in folder.rglob("*.parquet") if file.is_file())
    return [f for f in files if not any(p.startswith(".") for p in f.relative_to(folder).parts)]


def _with_rows(files: list[Path]) -> list[Path]:
    """Return the shards that are not empty."""
    require_decodable(*files)
    return [file for file in files if parquet_rows(file)]


def read_meds(
    path: Path, labels: Table | None, description: Description, known: Collection[str]
) -> tuple[Table, Table, Description]:
    """Return the windows' events as a long table, a table of the windows, and their description."""
    length = description.length or WINDOW_HOURS
    if not (shards := _with_rows(_parquet_files(path / "data"))):
        raise InputError(f"{path} has no event in any shard. Export it again.")
    windows = _windows([labels] if labels else _label_tables(path), shards)
    parts, present, size, alone = [], [], 0, _codes_with_dates_alone(shards)
    late = (pl.col("code").is_in(alone.implode()) & _MIDNIGHT) * round(REST_OF_DAY * HOUR_MS)
    for shard in shards:
        events = _events(shard).with_columns(pl.col("at") + late)
        here = windows.filter(pl.col("subject").is_in(events["subject"].unique().implode()))
        rates = _rates(events, description)
        events = pl.concat(
            [events.with_columns(seen=pl.col("value").is_null()), *_stops(events, rates)]
        )
        parts.append(_within(path, events, here, length, size, rates))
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

    events = _commonest(
        path, pl.concat(parts), [*known, *description.treatments, *description.rates]
    )
    used = events["variable"].unique().str.strip_suffix(SEEN).implode()
    note_midnights(path.name, alone.filter(alone.is_in(used)).sort().to_list())
    marks = kept.select("id", time=pl.lit(0.0), variable=pl.lit(BIRTH), value=pl.lit(1.0))
    events = pl.concat(
        [events, marks], how="diagonal"
    )  # so that a window with no event is a stay too
    start = (pl.col("end") - round(length * HOUR_MS)).cast(pl.Datetime("ms"))
    stays = kept.select("id", "label", patient="subject", start=start).with_columns(
        _split(path, kept["subject"])
    )
    update = {"length": length, "time_unit": "hours", "ignore": (*description.ignore, BIRTH)}
    tables = (Table(str(path), frame, np.arange(1, len(frame) + 1)) for frame in (events, stays))
    return next(tables), next(tables), description.model_copy(update=update)


def _codes_with_dates_alone(shards: list[Path]) -> pl.Series:
    """Return the codes whose midnights stand for dates, unless no code has a time of day."""
    each, full_hour = [], (pl.col("at") % HOUR_MS == 0) & ~_MIDNIGHT
    counts = {"midnights": _MIDNIGHT.sum(), "full": full_hour.sum(), "timed": (~_MIDNIGHT).sum()}
    for shard in shards:
        with keep_notices(quietly=True):  # the shard is read again
            events = _events(shard).drop_nulls("at").filter(pl.col("code") != BIRTH)
        each.append(events.group_by("code").agg(**counts))
    codes = pl.concat(each).group_by("code").sum()
    alone = are_dates_alone(pl.col("midnights"), pl.col("full"))
    return codes.filter(alone, pl.sum("timed") > 0)["code"]


def _subjects(table: Table) -> pl.Series:
    return table.filled(table.ids(table.find(*_SUBJECT) or table.require(_SUBJECT[0])))


def _milliseconds(table: Table, column: str) -> pl.Series:
    """Read a column of timestamps as milliseconds since 1970."""
    times, wrong = TimeReader(fix="Give it as year-month-day.").read(table, table.require(column))
    if len(wrong) or not (times.dated or np.isnan(times.hours).all()):
        raise InputError(f"{table.source}: {column} must hold timestamps, as MEDS requires.")
    return pl.Series((times.hours * HOUR_MS).round(), nan_to_null=True).cast(pl.Int64)


def _events(shard: Path) -> pl.DataFrame:
    """Read one shard's events, each with its subject, time, code and value."""
    table = parquet_table(
        shard, read_bytes(shard), (*_SUBJECT, "time", "code", "numeric_value", "unit")
    )
    value = table.find("numeric_value")
    values = table.numbers(value) if value else np.full(len(table), np.nan)
    return pl.DataFrame(
        {
            "subject": _subjects(table),
            "at": _milliseconds(table, "time"),
            "code": table.filled(table.text(table.require("code"))).str.replace(
                f"^{BIRTH}//.*", BIRTH
            ),
            "value": pl.Series(values, nan_to_null=True),
            "unit": table.text("unit")
            if table.find("unit")
            else pl.Series([None], dtype=pl.String).new_from_index(0, len(table)),
        }
    )


def _rates(events: pl.DataFrame, description: Description) -> dict[str, float]:
    """Return the codes that are rates, each with the hours for which a value stays in force."""
    if not (description.treatments or description.rates or description.known_treatments()):
        return {}
    codes = events.group_by("code").agg(pl.col("unit").drop_nulls().unique(), pl.count("value"))
    found = {}
    for code, units, numbers in codes.rows():
        name = code if numbers else code + SEEN
        if given_as(name, description, units) == RATE:
            known = description.known_given(name)
            found[code] = description.lasting(name) or (known and known.lasts) or np.inf
    return found


def _stops(events: pl.DataFrame, rates: Collection[str]) -> Iterator[pl.DataFrame]:
    """Yield a rate of 0 for each END of a rate's code, unless another bag of it is running."""
    for code in (code for code in rates if re.search(_START, code)):
        starts = pl.col("code") == code
        both = events.filter(starts | (pl.col("code") == re.sub(_START, r"\1END\2", code)))
        both = both.drop_nulls("at").with_columns(change=pl.when(starts).then(1).otherwise(-1))
        times = both.group_by("subject", "at").agg(pl.sum("change"), ends=(~starts).any())
        if len(both.filter(~starts)) >= PAIRED * len(both.filter(starts)):
            total = pl.col("change").cum_sum()  # an end with no start cancels no later start
            running = total - total.cum_min().clip(upper_bound=0)
            times = times.sort("at").filter(running.over("subject") == 0)
        yield times.filter("ends").select(
            "subject",
            "at",
            code=pl.lit(code),
            value=pl.lit(0.0),
            unit=pl.lit(None, pl.String),
            seen=pl.lit(not events.filter(starts)["value"].count()),
        )


def _label_tables(path: Path) -> list[Table]:
    """Read the files of labels outside data/ and metadata/, which must be those of one task."""
    outside = {f: f.relative_to(path).with_suffix("").parts for f in _parquet_files(path)}
    files = [f for f, parts in outside.items() if parts[0] not in ("data", "metadata")]
    files = [f for f in files if outside[f][0] in _LABEL_FOLDERS] or files
    files = [f for f in files if _holds_labels(f, expected=outside[f][0] in _LABEL_FOLDERS)]
    if len(tasks := {"/".join(filter(None, map(_task_name, outside[f]))) for f in files}) > 1:
        raise InputError(
            f"{path} has labels for several tasks: {listed(sorted(tasks))}. "
            "Name one as outcomes in a site.toml."
        )
    return [read_table(file) for file in _with_rows(files)]


def _holds_labels(file: Path, expected: bool) -> bool:
    """Tell from its columns alone. A damaged file matters only where labels are `expected`."""
    try:
        columns = pl.scan_parquet(file, glob=False).collect_schema().names()
    except UNREADABLE_PARQUET:
        return expected
    labelled = any(name.endswith("_value") for name in columns)
    predicted = any(name.startswith("predicted_") for name in columns)
    return "prediction_time" in columns and labelled and not predicted


def _task_name(part: str) -> str:
    """Return a file's or a folder's name without the words that tell a task's shards apart."""
    part = re.sub(r"^part-\d+.*", "", part)  # as Spark names them
    words = re.findall(r"[^\W\d_]+|\d+", re.sub("|".join(_SPLITS), " ", part))
    words = [word for word in words if word.lower() not in _SHARD_WORDS]
    return "" if all(word.isdigit() for word in words) else "_".join(words)


def label_folder(path: Path) -> Table:
    """Read the shards of one task's labels as one table."""
    shards = [read_table(file).cells for file in _with_rows(_parquet_files(path))]
    if not shards:
        raise InputError(f"{path} holds no Parquet file with labels. Check the path.")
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
    path: Path,
    events: pl.DataFrame,
    windows: pl.DataFrame,
    length: float,
    size: int,
    rates: dict[str, float],
) -> pl.DataFrame:
    """Return the events of each window, timed in hours from its start.

    Static events, the age and any of the `rates` that is in force by then are put at hour 0. `size`
    is the bytes that earlier shards have used of the limit.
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
        code=pl.lit("Age"),
        value=(pl.col("end") - pl.col("at")) / YEAR_MS,
        at="start",
        seen=False,
    )
    charted = timed.filter(pl.col("code").is_in(list(rates))).sort("at", "value")
    each = pl.DataFrame({"code": list(rates), "lasts": list(rates.values())}, _RATES)
    running = (
        windows.sort("start")
        .join(each, how="cross", maintain_order="left")
        .join_asof(
            charted, left_on="start", right_on="at", by=["subject", "code"], check_sortedness=False
        )
    )
    running = running.filter(pl.col("start") - pl.col("at") <= pl.col("lasts") * HOUR_MS)
    running = running.filter(pl.col("at") < pl.col("start"), pl.col("value").ne_missing(0))
    columns = {
        "time": (pl.col("at") - pl.col("start")) / HOUR_MS,
        "variable": pl.when("seen").then(pl.col("code") + SEEN).otherwise("code"),
        "value": pl.col("value").fill_null(1.0),
        "unit": pl.col("unit"),
    }
    parts = inside, static, ages, running.with_columns(at="start")
    return pl.concat([part.select("id", **columns) for part in parts])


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
