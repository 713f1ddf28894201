"""Read a table of any model's predictions."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from secondsite.errors import InputError, listed, suggestion
from secondsite.metrics.censoring import known_by
from secondsite.metrics.sample import Outcome, Task
from secondsite.notices import notice
from secondsite.sites.predictions.columns import Columns
from secondsite.sites.predictions.follow_up import (
    follow_up_by,
    read_follow_up,
    with_usual_follow_up,
)
from secondsite.sites.predictions.table import (
    FLAG_COLUMN,
    FLAG_NAMES,
    KEYS,
    UNFAMILIAR,
    YEARS_COLUMN,
    Predictions,
    all_rejected,
    note_flags,
)
from secondsite.sites.records.visit_grid import SPARSE_HOURS
from secondsite.tables.durations import HOUR_MS, UNITS
from secondsite.tables.labels import (
    binary_labels,
    canonical,
    require_direction,
    require_positive,
    without_codes,
    without_label_codes,
)
from secondsite.tables.missingness import LEAST_KEPT, require_both_outcomes, unequal_blanks
from secondsite.tables.names import PATIENT_NAMES, in_one_case, normalised
from secondsite.tables.numbers import USUAL_CODES, likely_codes
from secondsite.tables.table import Table
from secondsite.tables.times import (
    TimeReader,
    are_serial_dates,
    not_a_time,
    serial_hours,
    timestamps,
)

ONE_SITE = "all"
MAX_OUTCOMES = 100
LEAST_KEPT_STEPS = 0.5  # the steps of a stay are alike, and its first ones often have no risk
SUM_TOLERANCE = 0.02  # for the risks of classes, which may have been rounded


def read_predictions(table: Table, columns: Columns, threshold: float | None) -> Predictions:
    """Read and check the labels, risks and keys of a table.

    Without a `threshold`, a column named `alarm` says which rows have an alarm.
    """
    risk_columns, risks = _read_risks(table, columns)
    table = without_codes(table, [table.require(name) for name in columns.by], columns.missing)
    columns = with_usual_follow_up(table, columns)
    if columns.follow_up:
        time, ending, entry = read_follow_up(table, columns, len(risk_columns))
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
        follow_up = follow_up_by(horizon, table, columns, time, ending, entry, keys["site"])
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


def read_any_predictions(table: Table, columns: Columns, outcome: Outcome | None) -> Predictions:
    """Read predictions from a table whose labels may be absent or empty, without any alarms.

    Its risks must be those of the `outcome`, if that is known from a labelled table.
    """
    label = (columns.label or "label").casefold()
    label_columns = [
        c
        for c in table.cells.columns
        if c.casefold() == label or c.casefold().startswith(f"{label}_")
    ]
    if columns.label and not (outcome or label_columns):
        table.require(columns.label, "Name the column of outcomes with `label`.")
    if any(table.categories(column).count() for column in label_columns):
        found = replace(read_predictions(table, columns, None), alarms=None)
    else:
        risk_columns, risks = _read_risks(table, columns)
        names = tuple(risk_columns)
        task = outcome.task if outcome else _likely_task(risks)
        if outcome and task == "binary" and outcome.names[0] in names:
            names, risks = outcome.names, risks[:, [names.index(outcome.names[0])]]
        keys, unknown = _keys(table, columns), np.full(risks.shape, np.nan)
        found = Predictions(Outcome(task, names), keys, unknown, risks, flags=_image_flags(table))
    if outcome and found.outcome.names != outcome.names:
        raise InputError(
            f"{table.source} has risks of {listed(found.outcome.names)}, but the other table has "
            f"those of {listed(outcome.names)}. Give both the same columns, in the same order."
        )
    return found


def rows_of_sites(found: Predictions, names: Sequence[object], source: str) -> np.ndarray:
    """Return the mask of the rows of the sites that the user names, or of all if none is named."""
    sites = found.keys["site"]
    wanted, known = [normalised(str(name)) for name in names], sites.unique().sort().to_list()
    for name in wanted:
        if name not in known:
            raise InputError(
                f"{source} has no site {name[:60]!r}. {suggestion(name[:60], known)} After "
                "predictions, give names of their sites, or nothing."
            )
    return sites.is_in(wanted or known).to_numpy()


def rows_of_one_site(found: Predictions, names: Sequence[object], source: str) -> np.ndarray:
    """Do the same, and refuse several sites."""
    rows = rows_of_sites(found, names, source)
    if len(sites := found.keys["site"].filter(rows).unique().sort()) > 1:
        raise InputError(f"This is done at one site. After {source}, name one of {listed(sites)}.")
    return rows


def _likely_task(risks: np.ndarray) -> Task:
    if risks.shape[1] == 1:
        return "binary"
    return "labels" if (abs(risks.sum(1) - 1) > SUM_TOLERANCE).any() else "classes"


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
