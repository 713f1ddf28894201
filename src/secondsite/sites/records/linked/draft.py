"""Guess what the tables of an unknown folder are, and write a `site.toml` to start from."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import polars as pl

from secondsite.errors import InputError, listed
from secondsite.notices import keep_notices
from secondsite.sites.records.layouts.roles import holds_dates, positive_line
from secondsite.sites.records.linked.tables import Folder, table_name
from secondsite.tables.chunks import cell_count, chunks
from secondsite.tables.names import toml_key, toml_value
from secondsite.tables.table import Table

SAMPLE_CELLS = 15_000_000  # of one table
MOST_TABLES = 100

# Patterns for a column's name, in lower case and without spaces or underscores.
KEY = r"(id|nr|no|key|number|nummer|mrn|csn)$"
KEY += r"|^(stay|patient|subject|admission|encounter|case|fall|visit)$"
ROW_ID = r"^row(id|nr|no|number)$"
STAY, ADMISSION = r"stay|icu", r"adm|enc|visit|case|episode|fall|csn"
PATIENT = r"^(unique|pseudo)?(pat|patient|subject|person|p)(id|nr|no|key|number)?$|mrn"
TIME = r"time$|date|offset|^(hours?|minutes?|days?|when|zeit)|(taken|recorded|measured|charted)"
KNOWN_TIME = r"store|revised|resulted|result(time|date)|report|verif|releas|befund"
LATE_TIME = rf"{KNOWN_TIME}|entry|entered|updated"  # a row may be entered long after it was known
DEATH = r"death|died|deceased|^dod|todes|sterbe"
START, END = r"^in|admit|admission|start|begin|aufnahme", r"^out|disch|end|stop|entlass"
ITEM = r"item|code|variable|param|test|analyte|label|name|concept"
VALUE = r"valuenum|^value|value$|result$|wert|rate$|amount"
UNIT, NAME = r"uom$|^units?$|unitname|einheit", r"label|name|descr|title|meaning|variable|text"
OUTCOME = r"death|died|dead|expire|mortal|outcome|dischargestatus|^label$"

MOST_VARIABLES, MOST_UNMAPPED = 20, 10  # of one table: those that are listed, and those offered
_EVENT = r"(?i)dead|died|death|expired|deceased"


@dataclass
class Sample:
    """The first rows of one of the folder's tables."""

    name: str  # as site.toml can give it
    table: Table
    whole: bool
    _unique: dict[str, bool] = field(default_factory=dict)

    def named(self, pattern: str, among: Iterable[str] | None = None) -> list[str]:
        """Return the columns whose names fit, those that fit an earlier alternative first."""
        columns = list(self.table.cells.columns if among is None else among)
        alternatives = re.split(r"\|(?![^()]*\))", pattern)
        fitting = (c for choice in alternatives for c in columns if re.search(choice, plain(c)))
        return list(dict.fromkeys(fitting))

    def is_unique(self, column: str) -> bool:
        if column not in self._unique:
            cells = self.table.cells[column].drop_nulls()
            self._unique[column] = len(cells) > 0 and cells.n_unique() == len(cells)
        return self._unique[column]

    def numeric_share(self, column: str) -> float:
        """Return the share of a column's filled cells that are numbers."""
        text = self.table.text(column).drop_nulls()
        text = text.gather_every(1 + len(text) // 5000).str.replace(",", ".", literal=True)
        return text.cast(pl.Float64, strict=False).count() / max(len(text), 1)

    def is_dated(self, column: str) -> bool:
        cells = self.table.cells[column]
        return holds_dates(cells) and cells.dtype not in (pl.Time, pl.Duration)

    @cached_property
    def keys(self) -> list[str]:
        return [column for column in self.named(KEY) if not re.search(ROW_ID, plain(column))]

    @cached_property
    def times(self) -> list[str]:
        """The columns of dates, and then those of numbers that are named like times. The times at
        which rows were entered come last."""
        dated = [column for column in self.table.cells.columns if self.is_dated(column)]
        counted = [c for c in self.named(TIME) if c not in dated and self.numeric_share(c) > 0.9]
        return sorted(dated + counted, key=lambda column: bool(re.search(LATE_TIME, plain(column))))

    def values(self, column: str) -> pl.Series:
        return self.table.text(column).drop_nulls().unique()


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def samples_of(folder: Folder) -> list[Sample]:
    """Read the start of each table. A file that is no table, such as a licence, is skipped."""
    names, found = [table_name(path) for path in folder.files], []
    for path, name in list(zip(folder.files, names, strict=True))[:MOST_TABLES]:
        name = name if names.count(name) == 1 else path.relative_to(folder.path).as_posix()
        with suppress(InputError):
            found.append(Sample(name, *_start_of(folder, path)))
    return found


def _start_of(folder: Folder, path: Path) -> tuple[Table, bool]:
    if cell_count(path) <= SAMPLE_CELLS:
        return folder.whole(path, path.name), True
    return next(chunks(path, folder.encoding)), False


def matching(sample: Sample, others: Iterable[Sample]) -> list[tuple[str, Sample, str]]:
    """Return each key of a table that matches a key of another, with that table and its key.

    Keys match by name or, if no name does, where nearly all the values of one are the other's.
    """
    pairs = [
        (column, other, key) for other in others for key in other.keys for column in sample.keys
    ]
    alike = [pair for pair in pairs if plain(pair[0]) == plain(pair[2])]
    return alike or [
        (column, other, key)
        for column, other, key in pairs
        if len(values := sample.values(column)) > 1
        and values.is_in(other.values(key).implode()).sum() >= 0.9 * len(values)
    ]


def stay_table(samples: list[Sample]) -> tuple[Sample, str] | None:
    """Return the table with a row for each stay, and its id.

    Another table must refer to that id, unless it is named like a stay's and its table has times.
    """

    def rank(pair: tuple[Sample, str]) -> tuple[bool, bool, bool, int]:
        sample, key = pair
        kinds = (bool(re.search(pattern, plain(key))) for pattern in (STAY, ADMISSION))
        return next(kinds), next(kinds), bool(sample.times), len(sample.table.cells[key])

    candidates = [
        (sample, key)
        for sample in samples
        for key in sample.keys
        if sample.is_unique(key)
        and not sample.named(ITEM, [key])
        and any(
            theirs == key
            for other in samples
            if other is not sample and other.times
            for _, _, theirs in matching(other, [sample])
        )
    ]
    candidates += [
        (sample, key)
        for sample in samples
        for key in sample.named(f"{STAY}|{ADMISSION}", sample.keys)
        if sample.times and sample.is_unique(key)
    ]
    return max(candidates, key=rank, default=None)


def dictionary_for(
    sample: Sample, item: str, others: list[Sample]
) -> tuple[Sample, str, str] | None:
    """Return the table that explains most of an item column's codes, with its codes and names."""
    codes, found = sample.values(item), []
    for other in (other for other in others if not other.times):
        for column in filter(other.is_unique, other.named(f"{ITEM}|{KEY}")):
            names = [c for c in other.named(NAME) if c != column and other.numeric_share(c) < 0.5]
            covered = codes.is_in(other.values(column).implode()).sum()
            if names and 2 * covered > len(codes):
                found.append(((plain(column) == plain(item), covered), (other, column, names[0])))
    return max(found, key=lambda pair: pair[0])[1] if found else None


@keep_notices(quietly=True)
def draft(path: Path, encoding: str | None) -> str | None:
    """Return a description with a guess for each table, or None if no table looks like stays."""
    samples = samples_of(folder := Folder(path, encoding))
    if not (found := stay_table(samples)):
        return None
    stays, stay_id = found
    joined, rest, joins = [stays], [s for s in samples if s is not stays], []
    for sample in sorted(rest, key=lambda s: -len(s.table)):
        pairs = [pair for pair in matching(sample, joined) if sample.is_unique(pair[0])]
        if pairs and not (sample.times and sample.named(VALUE)):
            joins += ["", "[[joins]]", *_keyed(sample, pairs[0]), *_static(sample)]
            joined.append(sample)
    rest = [sample for sample in rest if all(sample is not other for other in joined)]
    measurements, used = [], list[str]()
    for sample in rest:
        if sample.times and (pairs := matching(sample, joined)):
            pair = min(
                pairs,
                key=lambda pair: (pair[2] != stay_id, sample.table.cells[pair[0]].null_count()),
            )
            measurements += _measurements(sample, pair, rest, used)
    if not measurements:
        return None
    unused = [s.name for s in rest if s.name not in used]
    read = {s.table.source for s in samples}
    unused += [f"{file.name} (unreadable)" for file in folder.files if str(file) not in read]
    roles, settings = _roles(joined, stay_id)
    return "\n".join(
        [
            "# A starting site.toml: check each guess. See docs/guides/raw-tables.md.",
            *([f"# These tables are not used: {_comment(listed(unused, 30))}"] if unused else []),
            f"data = {toml_value(path.resolve().as_posix())}",
            'at = "24h"   # the hour at which the outcome is judged',
            *settings,
            "",
            "[columns]",
            *roles,
            "",
            "[stays]",
            f"file = {toml_value(stays.name)}",
            *_until(joined, roles),
            *_static(stays),
            *joins,
            *measurements,
        ]
    )


def _roles(joined: list[Sample], stay_id: str) -> tuple[list[str], list[str]]:
    """Return the lines of [columns], and the settings that they call for."""
    stays, found, settings = joined[0], {"id": stay_id}, []

    def first(role: str, columns: list[str]) -> None:
        if columns := [column for column in columns if column not in found.values()]:
            found[role] = columns[0]

    first("patient", [c for s in joined for c in s.named(PATIENT)])
    dated = [column for column in stays.times if stays.is_dated(column)]
    dated.sort(key=stays.table.cells.columns.index)
    first("start", stays.named(START, dated) or dated)
    ends = stays.named(END, stays.times)
    first("end", stays.named("icu|unit", ends) or ends or dated)
    if "start" in found:
        first(
            "birth",
            [c for s in joined for c in s.named("birth|born|dob|geburt") if s.is_dated(c)],
        )
    if "end" in found and not stays.is_dated(found["end"]):
        settings.append(_time_unit(found["end"]))
    outcomes = [(o, c) for o in joined for c in o.named(OUTCOME) if len(o.values(c)) == 2]
    if outcomes := sorted(outcomes, key=lambda pair: "hosp" not in pair[1].casefold()):
        sample, found["label"] = outcomes[0]
        events = [label for label in sample.values(found["label"]) if re.search(_EVENT, label)]
        line = positive_line(sample.table, found["label"])
        if len(events) == 1:
            line = line.replace('# positive = ""', f"positive = {toml_value(events[0])}", 1)
        settings.append(line)
    roles = ("id", "patient", "start", "end", "birth", "label")
    return [
        f"{r} = {toml_value(found[r])}" if r in found else f'# {r} = ""' for r in roles
    ], settings


def _until(joined: list[Sample], roles: list[str]) -> list[str]:
    """End the stays at a time of death. A date alone would end them too early."""
    deaths = [
        column
        for sample in joined
        for column in sample.named(DEATH, filter(sample.is_dated, sample.times))
        if sample.values(column).str.contains(r"\d:\d\d").any()
        and not sample.values(column).str.contains("00:00:00", literal=True).all()
    ]
    ends = deaths and any(line.startswith("end = ") for line in roles)
    return [f"until = {toml_value(deaths[0])}   # nobody is scored after dying"] if ends else []


def _static(sample: Sample) -> list[str]:
    """List only the age and the sex, since other columns may be known only after the outcome."""
    patterns = {"Age": "^(anchor)?age$|^alter$", "Sex": "^(sex|gender|geschlecht)$"}
    pairs = [
        f"{n} = {toml_value(c)}"
        for n, pattern in patterns.items()
        for c in sample.named(pattern)[:1]
    ]
    columns = f"   # of {_comment(listed(sample.table.cells.columns, 12))}"
    return [
        f"variables = {{ {', '.join(pairs)} }}{columns}" if pairs else f"# variables = []{columns}"
    ]


def _keyed(sample: Sample, pair: tuple[str, Sample, str]) -> list[str]:
    key, _, theirs = pair
    on = [f"on = {toml_value(theirs)}"] if key.casefold() != theirs.casefold() else []
    return [f"file = {toml_value(sample.name)}", f"key = {toml_value(key)}", *on]


def _measurements(
    sample: Sample, pair: tuple[str, Sample, str], others: list[Sample], used: list[str]
) -> list[str]:
    """Describe a table of measurements, and add its name and its dictionary's to `used`."""
    time = sample.times[0]
    lines = ["", "[[measurements]]", *_keyed(sample, pair), f"time = {toml_value(time)}"]
    lines += [] if sample.is_dated(time) else [_time_unit(time)]
    later = [c for c in sample.times[1:] if sample.is_dated(c) == sample.is_dated(time)]
    for column in sample.named(LATE_TIME, later)[:1]:
        mark = "" if sample.named(KNOWN_TIME, [column]) else "# "
        lines.append(f"{mark}known = {toml_value(column)}   # a value counts from this time on")
    free = [c for c in sample.table.cells.columns if c not in (*sample.times, pair[0])]
    repeated = [column for column in free if not sample.is_unique(column)]
    items = sample.named(ITEM, repeated)
    values = [c for c in sample.named(VALUE, free) if sample.numeric_share(c) > 0.3]
    values = [column for column in values if column not in items[:1]]
    if not (items and values):
        columns = [c for c in free if c not in sample.named(KEY) and sample.numeric_share(c) > 0.9]
        used += [sample.name] if columns else []
        return [*lines, f"variables = {toml_value(columns)}"] if columns else []
    used.append(sample.name)
    item, value, names = items[0], values[0], {}
    lines += [f"item = {toml_value(item)}", f"value = {toml_value(value)}"]
    lines += [f"unit = {toml_value(column)}" for column in sample.named(UNIT, free)[:1]]
    if found := dictionary_for(sample, item, [s for s in others if s is not sample]):
        dictionary, code, name = found
        used.append(dictionary.name)
        names = dict(zip(dictionary.table.text(code), dictionary.table.text(name), strict=True))
        settings = {"file": dictionary.name, "item": code, "variable": name}
        lines.append(
            f"dictionary = {{ {', '.join(f'{k} = {toml_value(v)}' for k, v in settings.items())} }}"
        )
    return [*lines, "", *_variables(sample, item, value, names)]


def _variables(sample: Sample, item: str, value: str, names: dict[str, str]) -> list[str]:
    """List the commonest items that hold numbers, and offer the next ones in comments."""
    table = sample.table
    number = table.text(value).str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    rows = pl.DataFrame({"item": table.text(item), "number": number}).drop_nulls("item")
    each = rows.group_by("item").agg(
        pl.len(), numbers=pl.count("number"), median=pl.median("number")
    )
    variables: dict[str, list[tuple[str, int, float]]] = {}
    spelled: dict[str, str] = {}
    for code, count, numbers, median in each.sort("len", "item", descending=True).rows():
        if 2 * numbers > count:
            name = names.get(code) or code
            variables.setdefault(spelled.setdefault(name.casefold(), name), []).append(
                (code, count, median)
            )
    ordered = sorted(variables.items(), key=lambda pair: -sum(rows for _, rows, _ in pair[1]))
    where = "" if sample.whole else f" of the first {len(table):,} rows"
    lines = [f"[measurements.variables]   # the commonest of {len(ordered):,} numeric items{where}"]
    for place, (name, items) in enumerate(ordered[: MOST_VARIABLES + MOST_UNMAPPED]):
        codes = toml_value([code for code, _, _ in items])
        medians = listed(f"{median:g}" for _, _, median in items)
        counts = f"{sum(rows for _, rows, _ in items):,} rows, median {medians}"
        mark = "# " if place >= MOST_VARIABLES else ""
        lines.append(f"{mark}{toml_key(name)} = {codes}   # {counts}")
    return lines


def _time_unit(column: str) -> str:
    units = {"sec": "seconds", "min|offset": "minutes", "day": "days"}
    unit = next(
        (unit for pattern, unit in units.items() if re.search(pattern, column.casefold())), "hours"
    )
    return f'time_unit = "{unit}"   # a guess from the name {_comment(column)}'


def _comment(text: str) -> str:
    """Keep a user's text within the one line of a comment."""
    return re.sub(r"[\x00-\x1f\x7f]", " ", text)
