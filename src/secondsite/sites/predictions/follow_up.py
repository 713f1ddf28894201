"""Find and read the follow-up in a table of predictions."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from secondsite.errors import InputError
from secondsite.metrics.censoring import CENSORED, COMPETING
from secondsite.notices import notice
from secondsite.sites.predictions.table import FOLLOW_UP_COLUMNS
from secondsite.tables.endings import checked_follow_up, codes_of_follow_up, endings
from secondsite.tables.labels import canonical, labels_found, without_codes
from secondsite.tables.table import Table
from secondsite.tables.times import looks_dated

if TYPE_CHECKING:
    from secondsite.sites.predictions.reading import Columns


def own_horizon(table: Table) -> float | None:
    """Return the horizon of a table that has it in every row, beside the follow-up."""
    time, horizon = map(table.find, FOLLOW_UP_COLUMNS)
    if not (time and horizon) or table.text(horizon).n_unique() != 1:
        return None
    own = table.text(horizon).head(1).str.replace(",", ".").cast(pl.Float64, strict=False)[0]
    return own if own and 0 < own < np.inf else None


def with_own_follow_up(table: Table, columns: "Columns") -> "Columns":
    """Complete the user's options from the columns that our own predictions.csv has."""
    time, own = table.find(FOLLOW_UP_COLUMNS[0]), own_horizon(table)
    label = table.find(columns.label or "label")
    usual = table.find(columns.follow_up or str(time)) == time and label == table.find("label")
    if own and label and usual:
        if columns.horizon and not np.isclose(columns.horizon, own):
            notice(f"The risks are for a horizon of {own:g}, but judged at {columns.horizon:g}.")
        competing, coded = columns.competing, labels_found(table, label)
        if canonical(columns.positive or "1") == "1" and coded >= {str(CENSORED), str(COMPETING)}:
            competing = competing or [str(COMPETING)]
        return replace(columns, follow_up=time, horizon=columns.horizon or own, competing=competing)
    if time and not (columns.follow_up or columns.horizon):
        notice(
            f"{table.name}: {time} is not used, so a patient who was lost counts as free of the "
            f"event. To allow for that, give `follow_up={time}` and `horizon=T`."
        )
    if bool(columns.follow_up) != bool(columns.horizon) or (
        columns.competing and not columns.horizon
    ):
        raise InputError(
            "For censored data, give both `follow_up=COL` and `horizon=T`, in that column's unit."
        )
    return columns


def read_follow_up(table: Table, columns: "Columns", outcomes: int) -> np.ndarray:
    """Return the (N, 2) length of each row's follow-up, and how it ended."""
    if outcomes > 1:
        raise InputError("`follow_up` is for one event. Name its column of risks with `risk`.")
    label = table.require(columns.label or "label", "Name the column of outcomes with `label`.")
    time = table.require(str(columns.follow_up), "Name its column with `follow_up`.")
    if table.cells[time].dtype.is_temporal() or looks_dated(table.text(time)):
        raise InputError(
            f"{table.source}: {time} must be a number, such as the days since the prediction."
        )
    table = without_codes(table, [time, label], codes_of_follow_up(columns.missing))
    ending = endings(table, label, columns.positive, columns.competing)
    return checked_follow_up(table.numbers(time), ending, table.name, table.where)
