"""Read a treatment plan: a table with `step`, a column for each treatment, and optionally `id`."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from secondsite.errors import InputError, listed, suggestion
from secondsite.notices import notice
from secondsite.sites.predictions.reading import require_distinct
from secondsite.sites.records.stays import LEVEL_MARK, category
from secondsite.tables.reading import table_of
from secondsite.tables.table import Table

USUAL_CELL = "usual"  # a cell with this word leaves the dose to usual care
_OWN_COLUMNS = ("id", "step", "rare", "assumes")


@dataclass(frozen=True)
class Plan:
    """The doses of A treatments over H steps, in their own units."""

    source: str  # what messages call it
    ids: pl.Series | None  # (S,) the stays that it is for, or None if it is for every stay
    doses: np.ndarray  # (H, S or 1, A) the doses just before each step; NaN for usual care

    def covers(self, ids: pl.Series) -> np.ndarray:
        """Tell, for each of these stays, whether the plan has doses for it."""
        return (
            np.full(len(ids), True)
            if self.ids is None
            else ids.is_in(self.ids.implode()).to_numpy()
        )

    def for_stays(self, ids: pl.Series) -> np.ndarray:
        """Return the doses (H, len(ids), A) for these stays, all of which the plan must cover."""
        if self.ids is None:
            return np.broadcast_to(self.doses, (len(self.doses), len(ids), self.doses.shape[2]))
        return self.doses[:, ids.replace_strict(self.ids, range(len(self.ids))).to_numpy()]


def usual_plan(treatments: int, steps: int) -> Plan:
    """Return the plan that leaves every dose to usual care."""
    return Plan("usual care", None, np.full((steps, 1, treatments), np.nan, np.float32))


def require_treatments(treatments: Collection[str], what: str) -> None:
    """Refuse a model that knows no treatments. `what` is the option that needs them."""
    if not treatments:
        raise InputError(
            f"{what} needs a model that knows treatments, and this one was trained without any, so "
            "it cannot tell what they do. Name their columns under `treatments` in site.toml, and "
            "train again."
        )


def read_plan(source: Any, option: str, usual: Mapping[str, float], steps: int) -> Plan:
    """Read and check a plan from a file or a data frame. Rows beyond `steps` are not used.

    `usual` gives each treatment's usual dose, which is 0 if it was never given in training.
    `option` names the plan in messages.
    """
    treatments = list(dict.fromkeys(name.partition(LEVEL_MARK)[0] for name in usual))
    require_treatments(treatments, option)
    table = table_of(source, option)
    known = {name.casefold() for name in (*treatments, *_OWN_COLUMNS)}
    step = _steps(table)
    if unknown := [name for name in table.cells.columns if name.casefold() not in known]:
        raise InputError(
            f"{table.source}: {unknown[0]!r} is not one of the model's treatments. "
            f"{suggestion(unknown[0], treatments)}"
        )
    columns = [table.find(name) for name in treatments]
    if not any(columns):
        raise InputError(f"{table.source} names no treatment. Add a column: {listed(treatments)}.")
    if absent := [name for name, column in zip(treatments, columns, strict=True) if not column]:
        notice(f"{table.name} has no column for {listed(absent)}, which follow(s) usual care.")

    named = table.find("id")
    of_row = _ids(table, named) if named else pl.repeat("", len(table), eager=True)
    keys = pl.DataFrame({"id": of_row, "step": step} if named else {"step": step})
    require_distinct(
        table, keys, "Give each step once." if named else "Keep one, or add a column id."
    )
    stay, used = of_row.rank("dense").to_numpy() - 1, step <= steps
    ids = of_row.unique().sort()
    if len(short := np.flatnonzero(np.bincount(stay[used], minlength=len(ids)) < steps)):
        first = np.setdiff1d(np.arange(1, steps + 1), step[stay == short[0]])[0]
        whose = f" for {ids[int(short[0])]}" if named else ""
        raise InputError(
            f"{table.source} is shorter than the horizon of {steps} step(s): it has no step {first}"
            f"{whose}. Add its row, or lower `steps`."
        )
    doses, rows = np.full((steps, len(ids), len(usual)), np.nan, np.float32), table.take(used)
    for at, (name, amount) in enumerate(usual.items()):
        if column := table.find(name.partition(LEVEL_MARK)[0]):
            given = (
                _level(rows, column, name, usual) if LEVEL_MARK in name else _doses(rows, column)
            )
            if not amount and len(never_given := np.flatnonzero(np.nan_to_num(given))):
                raise InputError(
                    f"{rows.where(never_given[0])}: {name} was never given in training, so the "
                    "model cannot tell what it does. Leave it out of the plan."
                )
            doses[step[used] - 1, stay[used], at] = given
    return Plan(table.source, ids if named else None, doses)


def _ids(table: Table, column: str) -> pl.Series:
    """Read the ids, without the apostrophe that our files put before formula-like text."""
    return table.filled(table.ids(column)).str.replace(r"^'('*[=+\-@])", "$1")


def _steps(table: Table) -> np.ndarray:
    """Read the column `step`, which must hold whole numbers from 1 upwards."""
    column = table.require("step", "A plan has a row for each step.")
    step = table.numbers(column)
    if len(wrong := np.flatnonzero(~((step >= 1) & (step == step.round())))):
        if np.isnan(step[wrong[0]]):
            raise table.empty(column, wrong[0])
        raise InputError(
            f"{table.where(wrong[0])}: {column} is {step[wrong[0]]:g}. Count 1, 2, 3: step 1 holds "
            "what is given between the origin and the first forecast."
        )
    return step.clip(max=2**62).astype(np.int64)


def _doses(table: Table, column: str) -> np.ndarray:
    """Read a column of doses, with NaN where the plan says to follow usual care."""
    fixed = (table.text(column).str.to_lowercase() != USUAL_CELL).fill_null(True).to_numpy()
    doses, given = np.full(len(table), np.nan), table.take(fixed)
    doses[fixed] = given.numbers(column)
    if len(empty := np.flatnonzero(np.isnan(doses[fixed]))):
        raise InputError(
            f"{given.where(empty[0])}: {column} is empty. Write 0 for no dose, or {USUAL_CELL} for "
            "usual care."
        )
    return doses


def _level(table: Table, column: str, level: str, names: Iterable[str]) -> np.ndarray:
    """Read the doses of one level, `name=word`, of a treatment that is given as a category.

    The dose is 1 where the column names this level, 0 where it names another, and NaN for usual
    care.
    """
    chosen = table.filled(table.text(column)).str.to_lowercase()
    words = {n.partition(LEVEL_MARK)[2].lower() for n in names if category(n) == category(level)}
    if len(wrong := (~chosen.is_in([*words, USUAL_CELL])).arg_true()):
        raise InputError(
            f"{table.where(wrong[0])}: {column} is {chosen[wrong[0]][:40]!r}. "
            f"Write one of {listed([*sorted(words), USUAL_CELL], 20)}."
        )
    left = (chosen == USUAL_CELL).to_numpy() & (USUAL_CELL not in words)
    return np.where(left, np.nan, chosen == level.partition(LEVEL_MARK)[2].lower())
