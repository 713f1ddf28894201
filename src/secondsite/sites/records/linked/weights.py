"""Divide rates such as mcg/min by the patient's weight, where mcg/kg/min is wanted."""

import numpy as np
import polars as pl

from secondsite.errors import InputError
from secondsite.notices import notice
from secondsite.sites.records.linked.settings import Measurements
from secondsite.sites.records.linked.tables import StayTables, has_column
from secondsite.sites.records.units import needs_weight
from secondsite.tables.durations import bare_number
from secondsite.tables.table import Table

LIGHTEST, HEAVIEST = 0.2, 1000  # kg; any other weight is a code or an error


class Weights:
    """Each row's weight, from its own columns, else from its stay's, and else from a number."""

    def __init__(self, source: str, settings: Measurements, stays: StayTables) -> None:
        self._source, self._settings, self._description = source, settings, stays.description
        self._columns = [name for name in settings.weight if bare_number(name) is None]
        self._usual = next(filter(None, map(bare_number, settings.weight)), np.nan)
        self._among_stays, self._lacking = list(filter(stays.has, self._columns)), 0
        self.of_stays = np.full(len(stays.ids), np.nan)
        for name in self._among_stays:
            if not (cells := stays.attribute(name)).dtype.is_numeric() and cells.count():
                raise InputError(f"{source}: weight names {name}, which holds text and not kg.")
            self.of_stays = _filled(self.of_stays, cells.cast(pl.Float64).to_numpy())

    def require_columns(self, table: Table) -> None:
        for name in self._columns:
            if name not in self._among_stays and has_column(
                self._settings, self._source, table.find, name
            ):
                table.require(name)

    def divided(
        self, values: pl.DataFrame, table: Table, variables: list[str], at: np.ndarray
    ) -> pl.DataFrame:
        """Return the table's values, by weight where that is wanted. Row i is of
        `variables[at[i]]`."""
        description, numbers = self._description, values["value"].to_numpy()
        rows, units = np.zeros(len(values), bool), values["unit"].cast(pl.String)
        for place, unit in pl.DataFrame({"at": at, "unit": units}).drop_nulls().unique().rows():
            if needs_weight(unit, str(description.setting(description.units, variables[place]))):
                rows |= (at == place) & units.eq_missing(unit).to_numpy()
        weight = np.full(len(values), np.nan)
        for column in filter(None, map(table.find, self._columns)):
            weight = _filled(weight, table.parsed(column).values)
        weight = _filled(weight, self.of_stays[values["stay"].to_numpy()])
        given = rows & (np.nan_to_num(numbers) != 0) & ~description.is_code(numbers)
        self._lacking += int((given & np.isnan(weight)).sum())
        return values.with_columns(
            value=np.where(given, numbers / np.nan_to_num(weight, nan=self._usual), numbers),
            unit=(units + "/kg").zip_with(pl.Series(rows), units).cast(pl.Categorical),
        )

    def note_lacking(self) -> None:
        if self._lacking:
            usual = self._usual
            result = "count as missing" if np.isnan(usual) else f"are divided by {usual:g} kg"
            notice(f"{self._source}: {self._lacking:,} rate(s) have no weight, so they {result}.")


def _filled(weights: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.where(
        np.isnan(weights) & (others >= LIGHTEST) & (others <= HEAVIEST), others, weights
    )
