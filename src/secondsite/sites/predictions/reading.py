"""Read a table of any model's predictions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import polars as pl

from secondsite.errors import InputError, listed
from secondsite.metrics.censoring import CENSORED, COMPETING, known_by
from secondsite.metrics.sample import Outcome
from secondsite.notices import notice
from secondsite.sites.predictions.table import (
    ENTRY_COLUMN,
    FLAG_COLUMN,
    FLAG_NAMES,
    FOLLOW_UP_COLUMNS,
    KEYS,
    UNFAMILIAR,
    UNIT_COLUMN,
    YEARS_COLUMN,
    Predictions,
    all_rejected,
    note_flags,
)
from secondsite.sites.records.layouts.role_columns import MOST_LATER
from secondsite.sites.records.layouts.roles import (
    continuing_column,
    holds_dates,
    likely_entry,
    repeating_records,
    require_whole_follow_ups,
)
from secondsite.sites.records.visit_grid import SPARSE_HOURS
from secondsite.tables.durations import HOUR_MS, UNITS, Duration, horizon_in, stated_hours
from secondsite.tables.labels import (
    at_horizon,
    binary_labels,
    canonical,
    checked_follow_up,
    endings,
    labels_found,
    require_direction,
    require_followed,
    require_positive,
    without_codes,
    without_label_codes,
    without_time_codes,
)
from secondsite.tables.missingness import (
    LEAST_KEPT,
    Endings,
    first_filled,
    require_both_outcomes,
    require_no_code,
    unequal_blanks,
)
from secondsite.tables.names import PATIENT_NAMES, in_one_case
from secondsite.tables.numbers import USUAL_CODES, likely_codes
from secondsite.tables.table import Table
from secondsite.tables.times import (
    TimeReader,
    Times,
    are_serial_dates,
    looks_dated,
    not_a_time,
    serial_hours,
    timestamps,
)

ONE_SITE = "all"
MAX_OUTCOMES = 100
LEAST_KEPT_STEPS = 0.5  # the steps of a stay are alike, and its first ones often have no risk
SUM_TOLERANCE = 0.02  # for the risks of classes, which may have been rounded


@dataclass(frozen=True)
class Columns:
    """The user's names for the columns. None stands for the usual name."""

    label: str | None = None
    risk: str | None = None
    patient: str | None = None
    site: str | None = None
    id: str | None = None
    time: str | None = None
    positive: str | None = None
    by: Sequence[str] = ()
    is_score: bool = False  # the column `risk` holds the points of a score
    missing: Sequence[str] = ()  # codes for a missing value
    follow_up: Sequence[str] = ()  # the first that is filled; the label says how it ended
    entry: str | None = None  # when each row begins to be at risk
    start: str | None = None  # the time 0, on the clock of the follow-up
    horizon: float | None = None
    time_unit: str = ""  # of the follow-up and the horizon, if it is known
    competing: Sequence[str] = ()  # the labels of a competing event
    matched: bool = False  # its rows are matched to those of another table, which has the patients


def read_predictions(table: Table, columns: Columns, threshold: float | None) -> Predictions:
    """Read and check the labels, risks and keys of a table.

    Without a `threshold`, a column named `alarm` says which rows have an alarm.
    """
    risk_columns, risks = _read_risks(table, columns)
    table = without_codes(table, [table.require(name) for name in columns.by], columns.missing)
    columns = _with_usual_follow_up(table, columns)
    if columns.follow_up:
        time, ending, entry = _read_follow_up(table, columns, len(risk_columns))
        outcome, labels = Outcome(), ending[:, None]
    else:
        outcome, labels = _labels(table, columns, list(risk_columns))
    if outcome.task == "classes" or (outcome.task == "binary" and risks.shape[1] == 2):
        _require_sum_of_one(table, risks)
    if outcome.task == "binary" and risks.shape[1] == 2:
        risks = risks[:, [list(risk_columns).index(outcome.names[0])]]
    flags = _image_flags(table)
    if np.isnan(labels + risks).all():
        if flags is not None and (flags == UNFAMILIAR).all():
            raise InputError(all_rejected(table.source))
        raise InputError(
            f"{table.source} has no row with both a label and a risk. Check its columns."
        )
    keys = _keys(table, columns)
    alarm = table.find("alarm") if threshold is None else None
    if alarm and columns.risk and table.find("risk") not in (None, table.find(columns.risk)):
        alarm = None  # it belongs to the column named risk
    alarms = _alarms(table, alarm, risks) if alarm and outcome.task == "binary" else None
    found = Predictions(outcome, keys, labels, risks, alarms, threshold, is_score=columns.is_score)
    found = replace(found, flags=flags)
    for site in () if columns.matched else keys["site"].filter(found.rejected).unique().sort():
        note_flags(site, UNFAMILIAR * found.rejected[(keys["site"] == site).to_numpy()])
    if horizon := columns.horizon:
        if not _is_ours(table, columns):
            _require_no_intervals(table, columns, time, ending)
        time, entry = _from_start(table, columns, time, entry)
        follow_up = checked_follow_up(
            time, ending, entry, horizon, table.name, table.where, keys["site"]
        )
        follow_up = at_horizon(follow_up, horizon, columns.time_unit, table.name)
        require_followed(follow_up, horizon)
        found = found.with_follow_up(follow_up, horizon, columns.time_unit)
    elif outcome.task == "binary":
        require_both_outcomes(labels[:, 0], table.source)
    _require_random_blanks(found, table.source)
    if visits := table.find(YEARS_COLUMN):
        years = table.filled(pl.Series(visits, table.numbers(visits), nan_to_null=True))
        return replace(found, years=years.to_numpy())
    return replace(found, years=_years_of_dated_visits(keys))


def _image_flags(table: Table) -> np.ndarray | None:
    """Return the flags of photographs, if the table has them as our own predictions.csv does."""
    if not (column := table.find(FLAG_COLUMN)):
        return None
    codes = {str(FLAG_NAMES[code]): code for code in range(1, UNFAMILIAR + 1)}
    return table.text(column).replace_strict(codes, default=0, return_dtype=pl.UInt8).to_numpy()


def require_usable_options(table: Table, columns: Columns, found: Predictions) -> None:
    """Refuse an option that was given for this table, and that reading it has passed by."""
    label = table.find(columns.label or "label")
    if columns.positive is not None and found.outcome.task == "classes":
        raise InputError(
            "`positive` is for one event, but these are several classes. Leave it out."
        )
    if label:
        require_positive(
            without_label_codes(table, label, columns.missing), label, columns.positive
        )
    if columns.time and found.keys["time"].has_nulls():
        raise InputError(
            f"`time='{columns.time}'` orders the rows of a stay, so it needs `id` or `patient`, "
            "and cannot be the follow-up. If it says how long each patient was followed, give it "
            "as `follow_up` alone, with `horizon`."
        )


def _require_random_blanks(found: Predictions, source: str) -> None:
    """Refuse blank risks that depend on the outcome, by stay and then by row. A rejected
    photograph has its reason."""
    if not np.isnan(found.risks).any():
        return
    keys, labels = found.keys, np.where(found.rejected[:, None], np.nan, found.labels)
    if found.follow_up is not None and found.horizon:
        labels = np.where(known_by(found.follow_up, found.horizon)[:, None] == 1, labels, np.nan)
    stay = pl.int_range(pl.len()) if keys["time"].has_nulls() else pl.col("id")
    for name, label, risk in zip(found.outcome.names, labels.T, found.risks.T, strict=True):
        rows = keys.select("site", stay=stay, event=label == 1, blank=np.isnan(risk))
        rows = rows.filter(~np.isnan(label))
        stays = rows.group_by("site", "stay").agg(pl.col("event").any(), pl.col("blank").all())
        for each, least in ((stays, LEAST_KEPT), (rows, LEAST_KEPT_STEPS)):
            blank, event = (each[column].to_numpy() for column in ("blank", "event"))
            if counts := unequal_blanks(blank, event, each["site"], least):
                who = f"with {name}" if len(found.outcome.names) > 1 else "with the event"
                raise InputError(
                    f"{source}: the risk is blank for {counts.format(who)}. Leaving them out would "
                    "bias the measures. Give each a risk, imputing its predictors if need be. To "
                    "judge the model only where it gives one, remove those rows from the table."
                )


def _years_of_dated_visits(keys: pl.DataFrame) -> np.ndarray | None:
    """Return each row's years since the first visit, if the dates are so far apart that the rows
    are visits."""
    if not keys["time"].dtype.is_temporal():
        return None
    hours = pl.col("time").dt.epoch("ms") / HOUR_MS
    usual = keys.select(hours.sort().diff().over("site", "id").median()).item()
    if not usual or usual <= SPARSE_HOURS:
        return None
    return (
        keys.select((hours - hours.min().over("site", "id")) / UNITS["years"])
        .to_series()
        .to_numpy()
    )


def read_unlabelled(table: Table, columns: Columns, outcome: Outcome) -> Predictions:
    """Read predictions of a known outcome, from a table whose labels may be absent or empty."""
    label = (columns.label or "label").casefold()
    label_columns = [
        c
        for c in table.cells.columns
        if c.casefold() == label or c.casefold().startswith(f"{label}_")
    ]
    if any(table.categories(column).count() for column in label_columns):
        found = replace(read_predictions(table, columns, None), alarms=None)
        names, risks = list(found.outcome.names), found.risks
    else:
        found, (risk_columns, risks) = None, _read_risks(table, columns)
        names = list(risk_columns)
        if outcome.task == "binary" and outcome.names[0] in names:
            names, risks = [outcome.names[0]], risks[:, [names.index(outcome.names[0])]]
    if tuple(names) != outcome.names:
        raise InputError(
            f"{table.source} has risks of {listed(names)}, but the labelled table has those of "
            f"{listed(outcome.names)}. Give both the same columns, in the same order."
        )
    if found:
        return found
    unknown = np.full(risks.shape, np.nan)
    return Predictions(outcome, _keys(table, columns), unknown, risks, flags=_image_flags(table))


def _read_risks(table: Table, columns: Columns) -> tuple[dict[str, str], np.ndarray]:
    """Return the column of each outcome's risks, or of a score, and their (N, K) values."""
    if columns.is_score:
        column = table.require(str(columns.risk), "Name the column of points with `score`.")
        points = _points(without_codes(table, [column], columns.missing), column)
        return {"event": column}, points[:, None]
    found = _risk_columns(table, columns.risk or "risk")
    table = without_codes(table, list(found.values()), columns.missing)
    return found, np.column_stack([_risks(table, column) for column in found.values()])


def _points(table: Table, column: str) -> np.ndarray:
    """Read a score, and give a notice of a value that looks like a code for a missing one."""
    points = table.numbers(column)
    for code, count in likely_codes(points, points=True).items():
        notice(
            f"{table.name}: {column} is {code:g} in {count:,} row(s), which are scored as they "
            f"are. If it is a code for missing, add `missing={code:g}`."
        )
    return points


def _risk_columns(table: Table, name: str) -> dict[str, str]:
    """Return each outcome's column of risks: the one column `name`, or several `name_OUTCOME`."""
    prefix = f"{name}_".casefold()
    several = {c[len(prefix) :]: c for c in table.cells.columns if c.casefold().startswith(prefix)}
    if table.find(name) or len(several) < 2:
        return {"event": table.require(name, "Name the column of risks with `risk`.")}
    if len(several) > MAX_OUTCOMES:
        raise InputError(
            f"{table.source} has {len(several):,} outcomes; the limit is {MAX_OUTCOMES}."
        )
    return several


def _risks(table: Table, column: str) -> np.ndarray:
    """Read a column of probabilities, or of percentages written with a % sign."""
    cells = table.categories(column) if table.cells[column].dtype == pl.String else pl.Series([""])
    if cells.count() and cells.str.ends_with("%").all():
        bare = table.cells.with_columns(cells.str.strip_chars_end("% "))
        risks = replace(table, cells=bare).numbers(column) / 100
    else:
        risks = table.numbers(column)
    if len(outside := np.flatnonzero((risks < 0) | (risks > 1))):
        low, high = np.nanmin(risks), np.nanmax(risks)
        codes = np.unique(risks[outside])
        if np.isin(codes, USUAL_CODES).all() or codes.tolist() == [min(round(low), -1)]:
            fix = (
                f"If that is a code for a missing value, add "
                f"{' and '.join(f'`missing={code:g}`' for code in codes)}. Otherwise correct the "
                f"{len(outside):,} row(s) like it."
            )
        elif len(outside) < 0.1 * len(risks) or (low > -0.001 and high < 1.001):
            fix = "Correct it, remove a row of totals, or empty the cell for a missing value."
        elif low < 0:
            fix = "They look like logits: turn them into risks with 1 / (1 + exp(−x))."
        elif high <= 100:
            fix = "They look like percentages: divide them by 100. If they are points, use `score`."
        else:
            fix = "Give probabilities, or name a column of points with `score`."
        raise InputError(
            f"{table.where(outside[0])}: {column} is {risks[outside[0]]:.10g}, outside 0 to 1. "
            f"The column runs from {low:.4g} to {high:.4g}. {fix}"
        )
    return risks


def _labels(table: Table, columns: Columns, names: list[str]) -> tuple[Outcome, np.ndarray]:
    """Return the outcome and its (N, K) labels.

    `names` are the outcomes that have a column of risks.
    """
    label, positive = columns.label or "label", columns.positive

    def has_third_value(column: str) -> bool:  # so that `missing=0` for a score spares the labels
        return len(set(map(canonical, table.categories(column).drop_nulls().unique()))) > 2

    if len(names) > 1 and table.find(f"{label}_{names[0]}"):
        found = [table.require(f"{label}_{name}") for name in names]
        table = without_codes(table, list(filter(has_third_value, found)), columns.missing)
        each = [binary_labels(table, column, positive) for column in found]
        return Outcome("labels", tuple(names)), np.column_stack(each)
    column = table.require(label, "Name the column of outcomes with `label`.")
    if len(names) > 1 or has_third_value(column):
        table = without_codes(table, [column], columns.missing)
    if len(names) == 1:
        require_direction(table, column, positive, followed=False)
        return Outcome(), binary_labels(table, column, positive)[:, None]

    cells, classes = table.categories(column), [canonical(name) for name in names]
    codes = {text: canonical(text) for text in cells.drop_nulls().unique(maintain_order=True)}
    if stray := next((text for text, code in codes.items() if code not in classes), None):
        raise InputError(
            f"{table.where((cells == stray).arg_true()[0])}: {column} is {stray[:40]!r}, but there "
            f"are risks only for {listed(names)}. Add its column or, if those are models, "
            "name one with `risk`."
        )
    places = {text: float(classes.index(code)) for text, code in codes.items()}
    truth = cells.replace_strict(places, default=None, return_dtype=pl.Float64).to_numpy()[:, None]
    labels = np.where(np.isnan(truth), np.nan, truth == np.arange(len(names)))
    if len(names) > 2:
        return Outcome("classes", tuple(names)), labels
    both = replace(table, cells=pl.DataFrame({column: names}), lines=table.lines[[0, 0]])
    event = int(binary_labels(both, column, positive).argmax())
    return Outcome("binary", (names[event],)), labels[:, [event]]


def _require_sum_of_one(table: Table, risks: np.ndarray) -> None:
    totals = risks.sum(1)
    if len(wrong := np.flatnonzero(abs(totals - 1) > SUM_TOLERANCE + 0.005 * risks.shape[1])):
        raise InputError(
            f"{table.where(wrong[0])}: the risks of the classes add up to {totals[wrong[0]]:.3g}, "
            "not 1. Give every class its column or, for several labels, a column label_NAME each."
        )


def _alarms(table: Table, column: str, risks: np.ndarray) -> np.ndarray:
    alarms = binary_labels(table, column, None)[:, None]
    if len(empty := np.flatnonzero(np.isnan(alarms) & ~np.isnan(risks))):
        raise InputError(
            f"{table.where(empty[0])}: {column} is empty. Fill it in, or give `threshold`."
        )
    return alarms == 1


def _keys(table: Table, columns: Columns) -> pl.DataFrame:
    """Read each row's site, patient, id and time, followed by the columns for subgroups."""

    def find(given: str | None, *usual: str) -> str | None:
        if given:
            return table.require(given)
        return next((c for c in map(table.find, usual) if c and table.cells[c].count()), None)

    site, time = find(columns.site, "site"), find(columns.time, "time")
    if time in map(table.find, (*columns.follow_up, *filter(None, [columns.entry]))):
        time = None
    patient, stay = find(columns.patient, *PATIENT_NAMES), find(columns.id, "id")
    if stay and stay == patient and not time and not columns.id:
        stay = None  # the column id names the patient, whose rows are then no duplicates
    if not (patient or stay or columns.matched):
        notice(
            f"{table.name} has no patient or id column, so each row counts as a patient.",
            minor=True,
        )
    elif not (patient or columns.matched):
        notice(
            f"{table.name} has no patient column, so each {stay} counts as a patient.", minor=True
        )
    stay = stay or (patient if time else None)
    empty = pl.repeat(None, len(table), dtype=pl.String, eager=True)
    keys = pl.DataFrame(
        {
            "site": in_one_case(table.filled(table.text(site)))
            if site
            else empty.fill_null(ONE_SITE),
            "patient": table.filled(table.ids(patient)) if patient else empty,
            "id": table.filled(table.ids(stay)) if stay else empty,
            "time": _times(table, time) if time and stay else empty.cast(pl.Float64),
        }
    )
    if stay and patient:
        owner = keys.select(pl.col("patient") != pl.col("patient").first().over("site", "id"))
        if len(shared := owner.to_series().arg_true()):
            raise InputError(
                f"{table.where(shared[0])}: this {stay} also belongs to another {patient}. "
                "Give each stay or image an id of its own within its site."
            )
    if stay:
        require_distinct(
            table,
            keys.select("site", "id", "time"),
            "Give each row its own id or time; name a column that groups rows with `patient`.",
        )
    for name in dict.fromkeys(table.require(name) for name in columns.by):
        keys = keys.with_columns(table.groups(name).alias(f"{name} " if name in KEYS else name))
    return keys


def _times(table: Table, column: str) -> pl.Series:
    times, _ = TimeReader(fix="Give it as year-month-day.").read(table, column)
    if len(unread := np.flatnonzero(np.isnan(times.hours))):
        raise not_a_time(table, column, unread[0])
    if are_serial_dates(times):
        notice(f"{table.name}: {column} is read as a spreadsheet's dates, which count days.")
        return timestamps(serial_hours(times.hours), zoned=False)
    return timestamps(times.hours, zoned=False) if times.dated else pl.Series(times.hours)


def require_distinct(table: Table, keys: pl.DataFrame, fix: str) -> None:
    """Refuse a table in which two rows have the same keys. `fix` ends the error message."""
    is_first = keys.select(pl.struct(pl.all()).is_first_distinct()).to_series()
    if len(repeats := (~is_first).arg_true()):
        raise InputError(
            f"{table.where(repeats[0])} repeats the key of an earlier row "
            f"({described(keys, repeats[0])}); {len(repeats):,} row(s) do. {fix}"
        )


def described(keys: pl.DataFrame, row: int) -> str:
    """Return one row's keys as text for a message."""
    return listed(f"{k} {v}" for k, v in keys.row(row, named=True).items() if v is not None)


def stated_horizon(table: Table) -> float | None:
    """Return the horizon of a table that has it in every row, beside the follow-up."""
    time, horizon = map(table.find, FOLLOW_UP_COLUMNS)
    if not (time and horizon) or table.text(horizon).n_unique() != 1:
        return None
    value = table.text(horizon).head(1).str.replace(",", ".").cast(pl.Float64, strict=False)[0]
    return value if value and 0 < value < np.inf else None


def with_horizon(table: Table, columns: Columns, horizon: Duration | None) -> Columns:
    """Add the `horizon` in the unit of follow-up, which our own predictions.csv names."""
    unit, column = columns.time_unit, table.find(UNIT_COLUMN)
    if column and len(stated := table.text(column).unique()) == 1 and stated[0] in UNITS:
        ours = [table.find(name) for name in columns.follow_up] in ([], [table.find("follow_up")])
        if ours and unit not in ("", stated[0]):
            raise InputError(
                f"{table.source} has its follow-up in {stated[0]}. Leave `time_unit` out."
            )
        unit = stated[0] if ours else unit
    if horizon is not None and not unit and stated_hours(horizon, "horizon"):
        raise InputError(
            f"`horizon={horizon}` has a unit, but that of the follow-up is not known. Give it too, "
            "as in `time_unit='days'`."
        )
    number = None if horizon is None else horizon_in(horizon, unit)
    return replace(columns, horizon=number, time_unit=unit)


def _with_usual_follow_up(table: Table, columns: Columns) -> Columns:
    """Complete the user's options from the columns that our own predictions.csv has."""
    time, stated = table.find(FOLLOW_UP_COLUMNS[0]), stated_horizon(table)
    label = table.find(columns.label or "label")
    named = [table.find(name) for name in columns.follow_up]
    usual = named in ([], [time]) and label == table.find("label")
    if stated and label and usual:
        if columns.horizon and not np.isclose(columns.horizon, stated):
            notice(f"The risks are for a horizon of {stated:g}, but judged at {columns.horizon:g}.")
        competing, coded = columns.competing, labels_found(table, label)
        if canonical(columns.positive or "1") == "1" and coded >= {str(CENSORED), str(COMPETING)}:
            competing = competing or [str(COMPETING)]
        entry, horizon = columns.entry or table.find(ENTRY_COLUMN), columns.horizon or stated
        return replace(
            columns, follow_up=[str(time)], entry=entry, horizon=horizon, competing=competing
        )
    if time and not (columns.follow_up or columns.horizon):
        notice(
            f"{table.name}: {time} is not used, so a censored patient counts as free of the "
            f"event. To allow for that, give `follow_up='{time}'` and `horizon=T`."
        )
    if bool(columns.follow_up) != bool(columns.horizon) or (
        (columns.competing or columns.entry or columns.start) and not columns.horizon
    ):
        raise InputError(
            "For censored data, give both `follow_up=COL` and `horizon=T`, in that column's unit."
        )
    return columns


def _read_follow_up(
    table: Table, columns: Columns, outcomes: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Return the (N,) length of each row's follow-up, how it ended, and any delayed entry."""
    if outcomes > 1:
        raise InputError("`follow_up` is for one event. Name its column of risks with `risk`.")
    ending, time = _endings(table, columns), _ends(table, columns)
    entry = _durations(table, columns.entry, "entry", columns) if columns.entry else None
    return time, ending, entry


def _endings(table: Table, columns: Columns) -> np.ndarray:
    label = table.require(columns.label or "label", "Name the column of outcomes with `label`.")
    labelled = without_label_codes(table, label, columns.missing)
    return endings(labelled, label, columns.positive, columns.competing)


def _ends(table: Table, columns: Columns) -> np.ndarray:
    """Return each row's time from the first column of follow-up in which it has one."""
    ended = partial(_endings, table, columns)
    times = {n: _durations(table, n, "follow_up", columns, ended) for n in columns.follow_up}
    return first_filled(times, table.source, ended)


def _durations(
    table: Table, name: str, option: str, columns: Columns, ended: Endings = lambda: None
) -> np.ndarray:
    column = table.require(name, f"Name its column with `{option}`.")
    if table.cells[column].dtype.is_temporal() or looks_dated(table.text(column)):
        raise InputError(
            f"{table.source}: {column} must be a number, such as the days since the prediction."
        )
    values = without_time_codes(table, column, columns.missing).numbers(column)
    require_no_code(Times(values), table.source, column, "`missing={}`", ended)
    return values


def _is_ours(table: Table, columns: Columns) -> bool:
    """Return whether the follow-up is that of our own predictions.csv."""
    stop = table.require(columns.follow_up[0])
    return table.find(FOLLOW_UP_COLUMNS[0]) == stop and bool(stated_horizon(table))


def start_column(table: Table, columns: Columns) -> str | None:
    """Return the column from which follow-up counts. As in a site, one that is only named start
    must hold numbers on the clock of the follow-up."""
    if columns.start:
        return table.require(columns.start, "Name its column with `start`.")
    others = map(table.find, filter(None, (*columns.follow_up, columns.entry, columns.time)))
    start = table.find("start")
    if not (start and columns.follow_up) or start in others or _is_ours(table, columns):
        return None
    found = without_time_codes(table, start, columns.missing).parsed(start)
    if holds_dates(table.cells[start]) or len(found.wrong) or not (found.values > 0).any():
        return None
    return start if (found.values > _ends(table, columns)).mean() <= MOST_LATER else None


def _from_start(
    table: Table, columns: Columns, time: np.ndarray, entry: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray | None]:
    """Count the follow-up and any entry from the start, or give a notice of a likely one."""
    stop = table.require(columns.follow_up[0])
    if not (column := start_column(table, columns)):
        if not (columns.entry or _is_ours(table, columns)) and (found := likely_entry(table, stop)):
            notice(
                f"{table.name}: everyone counts as followed from the time 0. If follow-up begins "
                f"at {found}, give `start='{found}'` for risks from then, or `entry='{found}'` for "
                "risks from the time 0."
            )
        return time, entry
    if columns.entry and table.find(columns.entry) == column:
        raise InputError(
            f"{column} is both `start` and `entry`. As start, the risks count from it. As entry, "
            "they count from the time 0 before it. Keep one."
        )
    start = _durations(table, column, "start", columns)
    if len(later := np.flatnonzero(start > time)):
        raise InputError(
            f"{table.where(later[0])}: {column} is after the end of follow-up, as it is in "
            f"{len(later):,} row(s). If {stop} already counts from it, remove that column."
        )
    if not (columns.start or columns.entry):
        notice(
            f"{table.name}: follow-up and the horizon count from each row's {column}. For risks "
            f"from the time 0 before it, with delayed entry, give `entry='{column}'`."
        )
    return (time - start).round(9), None if entry is None else (entry - start).round(9)


def _require_no_intervals(
    table: Table, columns: Columns, time: np.ndarray, ending: np.ndarray
) -> None:
    """Refuse rows that are successive intervals of one follow-up."""
    stop, label = table.require(columns.follow_up[0]), table.find(columns.label or "label")
    patient = table.find(*filter(None, [columns.patient, *PATIENT_NAMES]))
    known = list(filter(None, [patient, table.find(columns.id or "id")]))
    within = list(filter(None, [table.find(columns.site or "site")]))
    taken = (stop, label, table.find(columns.risk or "risk"))
    free = [] if patient else [c for c in table.cells.columns if c not in taken]
    day = UNITS["days"]  # any unit will do for numbers, and this one suits a start that is a date
    ends, clock = Times(time * day, unit=day), TimeReader(day)
    for key, record in repeating_records(table, known, within, free):
        if start := continuing_column(table, record, stop, ends, clock, guessed=key not in known):
            raise InputError(
                f"{table.source}: the rows of a {key} are intervals from {start} to {stop}, and "
                f"not each a whole follow-up. Give every row the time from its {start} to the end "
                "of that patient's last interval, and the label of that one."
            )
        require_whole_follow_ups(table, key, record, stop, ends, ending > 0, clock)
