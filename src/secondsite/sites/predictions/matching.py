"""Match another model's predictions to the first's, by key and never by position."""

from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from secondsite.errors import InputError, listed
from secondsite.metrics.sample import Outcome
from secondsite.sites.predictions.columns import Columns
from secondsite.sites.predictions.follow_up import start_column, stated_horizon
from secondsite.sites.predictions.reading import (
    ONE_SITE,
    described,
    read_predictions,
    require_distinct,
)
from secondsite.sites.predictions.table import KEYS, Predictions
from secondsite.tables.table import Table

_NO_LABEL = "\0label"


def read_beside(
    table: Table, columns: Columns, risk: str, threshold: float | None, first: Predictions
) -> Predictions:
    """Read a second model's predictions from another column of the same table."""
    _require_risks(table, risk)
    second = read_predictions(table, replace(columns, risk=risk), threshold)
    _require_alike(first, table, second, table)
    for what, values in (("the first model's risks", first.risks), ("the labels", first.labels)):
        if np.array_equal(second.risks, values, equal_nan=True):
            raise InputError(f"`against_risk='{risk}'` holds {what}. Name another column.")
    second = _without_borrowed_alarms(second, table, columns.risk, risk)
    return _in_place_of(first, second, np.arange(len(table)), threshold)


def read_against(
    table: Table,
    columns: Columns,
    risk: str | None,
    threshold: float | None,
    first: Predictions,
    first_table: Table,
) -> Predictions:
    """Read a second model's predictions from their own table, in the row order of `first`."""
    named = {key: getattr(columns, key) for key in ("label", "risk", *KEYS)}
    here: dict[str, Any] = {key: name for key, name in named.items() if name and _has(table, name)}
    here["risk"] = risk = risk or here.get("risk", "risk")
    _require_risks(table, risk)
    theirs = Columns(
        **here,
        positive=columns.positive,
        is_score=columns.is_score,
        missing=columns.missing,
        matched=True,
    )
    has_label = _has(table, theirs.label or "label")
    start = start_column(first_table, columns)
    if columns.follow_up and all(map(table.find, filter(None, (*columns.follow_up, start)))):
        theirs = replace(
            theirs,
            follow_up=columns.follow_up,
            entry=columns.entry and table.find(columns.entry),
            start=start,
            horizon=first.horizon,
            time_unit=first.time_unit,
            competing=columns.competing,
        )
    elif first.horizon and not stated_horizon(table):
        has_label = False  # without its times, a label that says how follow-up ended is no use
    if first.outcome.task == "binary" and not has_label:
        second = _read_unlabelled(table, theirs, threshold, first)
    else:
        second = read_predictions(table, theirs, threshold)
    second = _without_borrowed_alarms(second, table, columns.risk, risk)
    _require_alike(first, first_table, second, table)
    if second.horizon and not np.isclose(second.horizon, first.horizon or 0):
        raise InputError(
            f"{table.source} has risks by a horizon of {second.horizon:g}, and "
            f"{first_table.source} does not. Give both the same horizon."
        )
    rows = _matching_rows(first, first_table, second, table)
    labels = second.labels[rows][:, _outcome_order(first, second)]
    if len(differing := np.flatnonzero((labels + first.labels == 1).any(1))):
        raise InputError(
            f"{table.where(rows[differing[0]])} has another label than "
            f"{first_table.where(differing[0])}; {len(differing):,} row(s) do. "
            f"Use the same outcome{', with follow-up in the same unit' if first.horizon else ''}."
        )
    return _in_place_of(first, second, rows, threshold)


def _read_unlabelled(
    table: Table, columns: Columns, threshold: float | None, first: Predictions
) -> Predictions:
    """Read a second model's risks from a table that has no labels.

    If there is a column for each of two classes, that of the first model's event is used.
    """
    named = first.outcome != Outcome()
    event = first.outcome.names[0] if named else columns.positive or "1"
    fix = "Name the column of the event's risks with `against_risk`."
    risk = table.find(str(columns.risk)) or table.require(f"{columns.risk}_{event}", fix)
    table = replace(table, cells=table.cells.with_columns(pl.lit(0).alias(_NO_LABEL)))
    plain = replace(columns, label=_NO_LABEL, risk=risk, positive=None, competing=())
    second = read_predictions(table, plain, threshold)
    return replace(second, labels=np.full_like(second.labels, np.nan))


def _without_borrowed_alarms(
    second: Predictions, table: Table, first: str | None, risk: str
) -> Predictions:
    """Drop the second model's alarms if they belong to the first model.

    In a table that holds both models, the alarms are the first model's unless the second's column
    is named `risk`.
    """
    shared = first and first.casefold() != risk.casefold() and _has(table, first)
    return replace(second, alarms=None) if shared and risk.casefold() != "risk" else second


def _require_risks(table: Table, name: str) -> None:
    if not _has(table, name):
        table.require(name, "Name the second model's column of risks with `against_risk`.")


def _require_alike(first: Predictions, ours: Table, second: Predictions, theirs: Table) -> None:
    """Refuse two models that predict different outcomes."""
    if first.outcome.task != second.outcome.task or (
        first.outcome.task != "binary" and set(first.outcome.names) != set(second.outcome.names)
    ):
        raise InputError(
            f"{theirs.source} predicts {listed(second.outcome.names)}, but {ours.source} "
            f"predicts {listed(first.outcome.names)}. Give both the same outcomes."
        )


def _outcome_order(first: Predictions, second: Predictions) -> list[int]:
    """Return the position of each of the first model's outcomes among the second's."""
    binary = first.outcome.task == "binary"
    return [0] if binary else [second.outcome.names.index(name) for name in first.outcome.names]


def _in_place_of(
    first: Predictions, second: Predictions, rows: np.ndarray, threshold: float | None
) -> Predictions:
    """Return `first` with the risks and alarms of these rows of `second`."""
    risks = second.risks[rows][:, _outcome_order(first, second)]
    alarms = None if second.alarms is None else second.alarms[rows]
    return replace(first, risks=risks, alarms=alarms, threshold=threshold, imputed=None)


def _has(table: Table, name: str) -> bool:
    """Return whether the table has the column `name`, or several columns `name_OUTCOME`."""
    prefix = f"{name}_".casefold()
    return (
        bool(table.find(name))
        or sum(c.casefold().startswith(prefix) for c in table.cells.columns) > 1
    )


def _matching_rows(
    first: Predictions, ours: Table, second: Predictions, theirs: Table
) -> np.ndarray:
    """Return, for each row of `first`, the row of `second` that has the same keys."""
    known = [
        key for key in KEYS if not (first.keys[key].has_nulls() or second.keys[key].has_nulls())
    ]
    if "id" not in known and "patient" not in known:
        raise InputError(
            f"{ours.source} and {theirs.source} share no id column, and rows are never matched "
            "by position. Add one to both, or name it with `id`."
        )
    if "id" in known and "patient" in known:
        known.remove("patient")
    if any((one.keys["site"] == ONE_SITE).all() for one in (first, second)):
        known.remove("site")  # the other keys must then tell the rows apart
    folded = [pl.col(key).str.to_lowercase() if key == "site" else key for key in known]
    left, right = first.keys.select(folded), second.keys.select(folded)
    if "time" in known and left["time"].dtype != right["time"].dtype:
        raise InputError(
            f"{ours.source} and {theirs.source} must both give time as numbers, or as dates."
        )
    for table, keys in ((ours, left), (theirs, right)):
        require_distinct(table, keys, "To be compared, both files need the same key columns.")
    rows = left.join(right.with_row_index("row"), on=known, how="left", maintain_order="left")[
        "row"
    ]
    if rows.has_nulls() or len(right) != len(left):
        lacking, extra = rows.null_count(), len(right) - rows.count()
        if lacking:
            example = described(left, rows.is_null().arg_true()[0])
        else:
            example = described(right, int(np.setdiff1d(np.arange(len(right)), rows)[0]))
        raise InputError(
            f"{theirs.source} has other rows than {ours.source}: it lacks {lacking:,} and adds "
            f"{extra:,}, such as {example}. Score both models on the same rows."
        )
    return rows.to_numpy()
