"""Find which column of a table has each role, such as the id, the time or the label.

For a table whose columns have unknown names, write a `site.toml` of guesses to start from.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import polars as pl

from secondsite.errors import InputError
from secondsite.sites.records.description import USUAL_NAMES, Description
from secondsite.tables.labels import PLAIN, canonical, may_mark_no_event, words_of
from secondsite.tables.names import toml_value
from secondsite.tables.table import Table
from secondsite.tables.times import TimeReader, Times, looks_dated

ENTRY = "entry"
STAY_TIME_ROLES = ("start", "end", "event_time", "prediction_time")

# Patterns for a column's name, in lower case and with single spaces between its words.
_NUMBER = "( ?(id|no|nr|number))?"
_NAMES = {
    "patient": rf"^(patient|subject|person|mrn){_NUMBER}$",
    "id": rf"^(icu ?)?(stay|encounter|admission|visit|case|episode){_NUMBER}$",
    "label": r"\b(label|outcome|sepsis|death|died|mortal|event|target)",
    "time": r"\b(time|hour|date|offset|when)",
}
_UNIT = "(day|week|month|year)s?"
_ENDPOINT = "os|pfs|dfs|rfs|dss|efs"
_STATUS = rf"\b(status|dead|deceased|fustat|delta)\b|^({_ENDPOINT})$"
_FOLLOW_UP = rf"follow ?up( time| {_UNIT})?|fu ?time"
_SURVIVAL = rf"^({_ENDPOINT}|fu|surv|(overall )?survival|follow ?up) ?(time|{_UNIT})\b"
_DURATION = (  # which is a follow-up only where each patient has one row
    rf"\b(time|{_UNIT}) (to|until)\b|{_SURVIVAL}|^event ?(time|{_UNIT})\b"
    rf"|^(time( {_UNIT})?|{_UNIT}|survival|duration|tte|aval|(t ?)?stop|exit|time ?2)$"
)
_NO_PREDICTOR = rf"{_SURVIVAL}|^(tte|survival)$|\b(to|until) (death|event|last (follow|contact))"
_KEY = r"id$|(\b|pt|pat|subj)(no|nr|num|number|key)$|^(pt|pat|subj|participant)$"
_TO_EVENT = "death|event|surv|^os"
_ENTRY = rf"(t ?)?(start|begin|entry|enter)( time| {_UNIT})?|(time|{_UNIT}) (at |of |to )?entry|t0"
FEWEST_LINKS = 5  # between intervals, to know their start by its values alone
MOST_COMPARED = 1000  # such links
MOST_INTERVALS = 50  # of the average patient, in a table that names none
CHANCE = 0.001  # a pattern that is less likely than this is no accident
MOST_LISTED = 100  # variables


class UnknownLayout(InputError):
    """The columns of a table were not recognised. `template` is a `site.toml` to start from."""

    def __init__(self, message: str, template: str) -> None:
        super().__init__(message)
        self.template = template


def find_role(table: Table, description: Description, role: str) -> str | None:
    """Return the column that the description names for a role, or else one with a usual name."""
    names = description.columns
    named = next(iter(names.follow_ups), None) if role == "follow_up" else getattr(names, role)
    if named or role == ENTRY:  # delayed entry changes what a risk means, so it is never guessed
        return table.find(named) if named else None
    ends = role == "end" and "end" in map(str.casefold, names.follow_ups)  # it may be both
    return table.find(*(["end"] if ends else description.names_for(role)))


def likely_entry(table: Table, follow_up: str, others: Collection[str] = ()) -> str | None:
    """Return a column, but none of the `others`, that by its name and its values may be the time at
    which each row's follow-up begins."""
    for name in table.cells.columns:
        if name not in (follow_up, *others) and re.fullmatch(_ENTRY, words_of(name)):
            entry, end = (table.parsed(column).values for column in (name, follow_up))
            if (entry > 0).any() and not (entry > end).any():
                return name
    return None


def record_numbers(table: Table, keys: Sequence[str]) -> np.ndarray:
    """Number the rows from 0 by their keys. A row with no first key is a record by itself."""
    cells = pl.DataFrame({str(at): table.categories(key) for at, key in enumerate(keys)})
    alone = pl.when(pl.col("0").is_null()).then(pl.int_range(pl.len())).alias("row")
    return (
        cells.select(pl.struct(pl.all(), alone).rank("dense") - 1)
        .to_series()
        .to_numpy()
        .astype(int)
    )


def repeating_records(
    table: Table, known: Sequence[str], within: Sequence[str], free: Sequence[str]
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each column that may be the key of a patient's rows, with their record numbers.

    That is the first of the `known` keys that repeats. If none does, it is any of the `free`
    columns that is named like a key or, with no known key, is among the table's first two.
    """
    for key in known:
        if (record := record_numbers(table, [key, *within])).max() + 1 < len(table):
            yield key, record
            return
    leading = [] if known else table.cells.columns[:2]
    likely = [c for c in free if c in leading or re.search(_KEY, words_of(c))]
    for key in [c for c in likely if c not in (*known, *within)][:5]:
        cells = table.cells[key]
        if not cells.dtype.is_nested() and 1 < len(table) / cells.n_unique() <= MOST_INTERVALS:
            yield key, record_numbers(table, [key, *within])


def successive_rows(record: np.ndarray, *times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row that has a later one in its record, and that row. The last `times` rank
    first."""
    order = np.lexsort((*times, record))
    same = np.diff(record[order]) == 0
    return order[:-1][same], order[1:][same]


def require_whole_follow_ups(
    table: Table,
    key: str,
    record: np.ndarray,
    stop: str,
    ends: Times,
    ended: np.ndarray,
    clock: TimeReader,
) -> None:
    """Refuse rows that are pieces of one follow-up, although no column continues `stop`.

    Such rows have an event, which `ended` marks, only in the last of a record. They are in the
    order of `stop`, or of a start from which `stop` counts.
    """
    evidence = np.log(np.bincount(record)[record[ended]]).sum()  # against each being last by chance
    if evidence < -np.log(CHANCE) or np.bincount(record, ended).max() > 1:
        return
    earlier, later = successive_rows(record, ends.hours)
    if not ended[earlier].any() and (ends.hours[later] > ends.hours[earlier]).mean() > 0.9:
        raise InputError(
            f"{table.source}: {stop} rises within each {key}, and only the last row has an event, "
            "so the rows are intervals of one follow-up. Give each its start in a column, with no "
            f"gaps between them, or keep one row for each {key} with the whole follow-up."
        )
    names = [c for c in table.cells.columns if c != stop and not table.cells[c].dtype.is_nested()]
    likely = (c for c in names if re.fullmatch(_ENTRY, words_of(c)))
    for start in dict.fromkeys([*likely, *names[:5]]):
        try:
            begins = clock.read(table, start, whole_days=True)[0].hours
        except InputError:  # its cells are no times
            continue
        earlier, later = successive_rows(record, begins)
        steps = begins[later] - begins[earlier]
        gaps = (steps - ends.hours[earlier]) / ends.unit
        joined = (steps > 0) & np.isin(gaps.round(1), (0, 1))
        if not ended[earlier].any() and joined.mean() > 0.9:
            raise InputError(
                f"{table.source}: the rows of a {key} are intervals that begin at {start} and last "
                f"for {stop}, and not each a whole follow-up. Give the end of each, which is "
                f"{start} plus {stop}, as follow_up."
            )


def continuing_column(
    table: Table,
    record: np.ndarray,
    stop: str,
    ends: Times,
    clock: TimeReader,
    named: Sequence[str] = (),
    *,
    guessed: bool = False,
) -> str | None:
    """Return the column at which most of a record's rows begin where the one before has ended.

    `ends` are the times in the column `stop`. A row may also begin one day or one unit later. If a
    column of numbers is not `named` for a role but has a name like a start, it may leave any gap,
    unless the records themselves are `guessed`.
    """
    earlier, later = successive_rows(record, ends.hours)
    names = [c for c in table.cells.columns if c != stop and not table.cells[c].dtype.is_nested()]
    likely = [c for c in (*named, *names) if c in named or re.fullmatch(_ENTRY, words_of(c))]
    before, after = (
        table.take(rows[:: 1 + len(rows) // MOST_COMPARED]) for rows in (earlier, later)
    )

    def is_equal(column: str) -> bool:
        ours, theirs = (
            t.str.replace(r"[.,]0+$", "") for t in (after.text(column), before.text(stop))
        )
        return len(later) >= FEWEST_LINKS and 2 * (ours == theirs).sum() > len(after)

    for column in chain(likely, filter(is_equal, names)) if len(later) else ():
        with suppress(InputError):  # its cells are no times
            begins = clock.read(table, column, whole_days=True)[0].hours
            gaps, lengths = begins[later] - ends.hours[earlier], ends.hours - begins
            any_gap = column in likely and column not in named and not guessed
            longest = 24 if ends.dated else np.inf if any_gap else ends.unit
            joined = (gaps > -1e-6) & (gaps <= longest)
            if joined.mean() > 0.5 and (lengths > 0).mean() > 0.5 and (lengths < 0).mean() < 0.05:
                return column
    return None


def require_role(table: Table, description: Description, role: str) -> str:
    """Return the column that has a role, or raise an error that carries a starting `site.toml`."""
    if column := find_role(table, description, role):
        return column
    if named := getattr(description.columns, role):
        return table.require(named)
    fix = "Name it in a site.toml; `secondsite inspect` prints one to start from."
    if role == "id" and (time := find_role(table, description, "time")):
        fix += (
            f" If each row is a patient, list {time} under ignore there or, if it says how long "
            "each was followed, name it as follow_up."
        )
    try:
        return table.require(role, fix)
    except InputError as error:
        raise UnknownLayout(str(error), template(table)) from None


def template(table: Table) -> str:
    """Return the text of a `site.toml` with a guess for each role, which the user must check."""
    roles, follow_up = _guesses(table)
    columns = [
        f"{role} = {toml_value(roles[role])}" if role in roles else f'# {role} = ""'
        for role in ("id", "time", "label", "patient")
    ]
    horizon = []
    if follow_up:
        columns.append(f"follow_up = {toml_value(follow_up if follow_up[1:] else follow_up[0])}")
        if start := roles.get("start"):
            columns.append(f"start = {toml_value(start)}   # or name it as entry, if it is delayed")
        horizon = [
            *_horizon(table, follow_up),
            "# competing = []   # the labels of a competing event",
        ]
    left = [name for name in table.cells.columns if name not in (*roles.values(), *follow_up)]
    return "\n".join(
        [
            "# A starting site.toml: save it beside the data, as any .toml, and check each guess.",
            f"data = {toml_value(Path(table.source).name)}",
            positive_line(table, roles.get("label")),
            *horizon,
            '# step = "1h"',
            "# predictors = []   # the variables to keep; by default, all",
            "# treatments = []   # variables that are given, not measured",
            "# rates = []   # treatments that run on until they are changed, such as infusions",
            "",
            "[columns]",
            *columns,
            '# variable = ""   # these two for a table with a row for each measurement',
            '# value = ""',
            "",
            "[rename]   # to the names that the other sites use",
            *(f'# {toml_value(name)} = ""' for name in left[:MOST_LISTED]),
            "",
            "[units]",
            '# Temp = "F to C"',
        ]
    )


def _guesses(table: Table) -> tuple[dict[str, str], list[str]]:
    """Guess the column of each role from its name or, failing that, from its content. The columns
    of the follow-up come second."""
    found = {role: column for role in _NAMES if (column := table.find(*USUAL_NAMES[role]))}
    cells, names = table.cells, table.cells.columns

    def guess(role: str, likely: Iterable[str]) -> None:
        if role not in found and (
            column := next((c for c in likely if c not in found.values()), "")
        ):
            found[role] = column

    named = partial(named_like, table)
    guess("follow_up", (c for c in names if re.fullmatch(_FOLLOW_UP, words_of(c))))
    guess("patient", named("patient"))
    guess("id", named("id"))
    if "id" not in found and "patient" in found:
        found["id"] = found.pop("patient")
    times = [*named("time"), *(name for name in names if holds_dates(cells[name]))]
    first = (c for c in names[:1] if c != table.find("site") and c not in times)
    guess("id", (c for c in first if _identifies(table, c, [*times, *names[1:5]])))
    labels = _likely_labels(table)
    guess("label", (c for c, count in labels.items() if count <= 2))
    stay = found.get("id")
    repeats = stay and cells[stay].n_unique() < len(cells)
    durations = [
        c
        for c in names
        if re.search(_DURATION, words_of(c))
        and c not in (stay, found.get("label"))
        and _lasts(table, c)
    ]
    if stay and repeats:
        record, clock = record_numbers(table, [stay]), TimeReader()
        for stop in durations:
            if start := continuing_column(table, record, stop, clock.read(table, stop)[0], clock):
                found.pop("time", None)
                return found | {"start": start, "follow_up": stop}, [stop]
        fixed = (c for c in durations if cells[[stay, c]].n_unique() == record.max() + 1)
        guess("follow_up", (c for c in fixed if re.search(_TO_EVENT, words_of(c))))
        pairs = {c: cells[[stay, c]].n_unique() for c in (*times, *names[:5]) if c != stay}
        times = [c for c in times if pairs.get(c, 0) > record.max() + 1]  # it changes within a stay
        times += [c for c, count in pairs.items() if count == len(cells)]
    elif durations or "follow_up" in found:
        guess("label", (c for c, count in labels.items() if count == 3))
        if "label" in found and (follow_up := _follow_up(table, found, durations)):
            found.pop("time", None)
            guess("start", filter(None, [likely_entry(table, follow_up[0])]))
            return found, follow_up
    guess("time", times)
    return found, [found["follow_up"]] if "follow_up" in found else []


def _likely_labels(table: Table) -> dict[str, int]:
    """Return the columns that are named like a label or a status, with their numbers of values."""
    names = table.cells.columns
    statuses = (c for c in names if re.search(_STATUS, words_of(c)) or may_mark_no_event(c))
    likely = (*named_like(table, "label"), *statuses)
    return {c: table.categories(c).drop_nulls().n_unique() for c in likely}


def likely_statuses(table: Table) -> list[str]:
    """Return the columns that by their names and their values may say how a follow-up ended."""
    return [column for column, count in _likely_labels(table).items() if 1 <= count <= 3]


def likely_follow_ups(table: Table, columns: Iterable[str]) -> list[str]:
    """Return those of the columns that may say how long each row was followed, likeliest first."""
    named = (c for c in columns if re.search(f"{_DURATION}|^({_FOLLOW_UP})$", words_of(c)))
    found = (c for c in named if not holds_dates(table.cells[c]) and _lasts(table, c))
    return sorted(found, key=lambda column: not is_survival_time(column))


def is_survival_time(column: str) -> bool:
    """Return whether a duration's name shows that it is not known at the time of prediction."""
    return bool(re.search(_NO_PREDICTOR, words_of(column)))


def _identifies(table: Table, column: str, clocks: list[str]) -> bool:
    """Return whether a column could be the id: it is named like one, or holds codes, or numbers the
    rows, or comes in runs within which one of the `clocks` rises."""
    text, numbers = table.text(column), table.parsed(column)
    if text.has_nulls() or (numbers.values % 1 > 0).any():
        return False
    if re.search(r"(\b|[a-z]{3})id$|\b(no|nr|key|code)$", words_of(column)):
        return True
    if text.is_unique().all():
        return (
            len(numbers.wrong) > 0
            or len(table) > MOST_LISTED
            or text.cast(float, strict=False).is_sorted()
        )
    if text.str.contains(r"^\pL+[\W_]?\d+$").all():
        return True
    same = (text == text.shift()).fill_null(False)

    def rises(clock: str) -> bool:
        values = (
            table.text(clock)
            if holds_dates(table.cells[clock])
            else pl.Series(table.parsed(clock).values, nan_to_null=True)
        )
        steps = values.filter(same), values.shift().filter(same)
        return holds_dates(values) or bool(
            (steps[0] >= steps[1]).all() and (steps[0] > steps[1]).any()
        )

    return text.n_unique() == (~same).sum() and any(map(rises, clocks))


def _lasts(table: Table, column: str) -> bool:
    """Return whether a column holds numbers that could be durations."""
    found = table.parsed(column)
    return not len(found.wrong) and len(np.unique(found.values[found.values >= 0])) > 2


def _follow_up(table: Table, found: dict[str, str], durations: list[str]) -> list[str]:
    """Return the column of a cohort's follow-up, and any that fills most of its blanks."""
    first = found.get("follow_up") or min(
        durations, key=lambda c: not re.search(_TO_EVENT, words_of(c))
    )
    blank = table.categories(first).is_null()
    filling = (c for c in durations if 2 * table.categories(c).filter(blank).count() > blank.sum())
    return [first, *list(filling)[:1]]


def _horizon(table: Table, follow_up: list[str]) -> list[str]:
    """Return the lines for the unit of a follow-up, and for a horizon that most of it reaches."""
    why = "# the time by which the risk is wanted"
    unit = re.search(_UNIT, words_of(follow_up[0]))
    lines = [f'time_unit = "{unit[1]}s"' if unit else '# time_unit = "days"   # of the follow-up']
    times = np.concatenate([table.parsed(column).values for column in follow_up])
    if not len(times := times[times > 0]):
        return [*lines, f'horizon = "1y"   {why}']
    usual = (1, 2, 3, 5, 10, 12, 24, 30, 60, 90, 180, 365, 730, 1095, 1825, 3650)
    horizon = max((n for n in usual if n <= np.median(times)), default=f"{np.median(times):.1g}")
    return [*lines, f"horizon = {horizon}   {why}, in the unit of the follow-up"]


def named_like(table: Table, role: str) -> list[str]:
    """Return the columns whose names suggest this role."""
    return [name for name in table.cells.columns if re.search(_NAMES[role], words_of(name))]


def holds_dates(cells: pl.Series) -> bool:
    return cells.dtype.is_temporal() or (cells.dtype == pl.String and looks_dated(cells))


def positive_line(table: Table, label: str | None) -> str:
    """Return the line for `positive`, which lists the labels if they are not 0 and 1."""
    values = table.categories(label).drop_nulls().unique().sort().to_list() if label else []
    plain = {canonical(value) for value in values} <= set(PLAIN)
    if len(values) in (2, 3) and (not plain or may_mark_no_event(str(label))):
        return f'# positive = ""   # the label of the event: {" or ".join(map(toml_value, values))}'
    return '# positive = "yes"   # the label of the event, if labels are not 0 and 1'
