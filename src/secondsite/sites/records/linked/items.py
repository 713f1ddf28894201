"""Say what the items of a long table mean, and of what kind each row's specimen is."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import polars as pl

from secondsite.errors import InputError, listed
from secondsite.notices import notice
from secondsite.sites.records.description import Description
from secondsite.sites.records.linked.settings import Dictionary, Measurements, Specimen
from secondsite.sites.records.linked.tables import Folder, has_column
from secondsite.tables.labels import canonical
from secondsite.tables.names import bare_word, normalised
from secondsite.tables.table import Table


@dataclass(frozen=True)
class Meaning:
    variable: str
    unit: str | None = None


@lru_cache(2**16)
def plain_code(code: str) -> str:
    """Return one spelling for an item, so that 211.0 equals 211 and FIO2 equals FiO2."""
    code = normalised(code).strip().casefold()
    return code[:-2] if code.endswith(".0") and code[:-2].isdigit() else code


class Items:
    """The meanings of a long table's items.

    Listed variables name their items, by code or by the dictionary's name. If none is listed, each
    item is a variable, under the dictionary's name for it if there is a dictionary.
    """

    def __init__(self, folder: Folder, table: Measurements, description: Description) -> None:
        self._uses, self._table = description.uses, table
        self.dictionary = _dictionary(folder, table.dictionary) if table.dictionary else None
        if (
            table.dictionary
            and self.dictionary is None
            and (table.dictionary.unit or not table.variables)
        ):
            notice(f"There is no table {table.dictionary.file}, so items have only their codes.")
        self._listed: dict[str, Meaning] = {}
        for item, variable, unit in table.listed_items():
            meaning = Meaning(variable, unit)
            if self._listed.setdefault(plain_code(item), meaning) != meaning:
                raise InputError(
                    f"The item {item} is listed twice in site.toml, the second time for "
                    f"{variable}. Give each item one variable and one unit."
                )
        self._codes = {*self._listed, *(self.dictionary or ())}
        self._usual = {bare_word(code): code for code in sorted(self._codes, reverse=True)}

    def _code(self, item: str) -> str:
        """Return an item's code, or the known code of which it is a stray spelling."""
        code = plain_code(item)
        return code if code in self._codes else self._usual.get(bare_word(code), code)

    def meaning(self, item: str) -> Meaning | None:
        """Return what an item is, or None if it is not wanted."""
        code = self._code(item)
        known = self.dictionary.get(code) if self.dictionary else None
        if self._listed:
            found = self._listed.get(code) or (
                known and self._listed.get(plain_code(known.variable))
            )
            if found and known and not found.unit:
                found = Meaning(found.variable, known.unit)
        else:
            found = known if self.dictionary else Meaning(item)
        return found if found and code and self._uses(found.variable) else None

    def name(self, item: str) -> str:
        """Return an item's code with the dictionary's name for it."""
        known = self.dictionary.get(self._code(item)) if self.dictionary else None
        return f"{item} ({known.variable})" if known else item

    def spellings(self, item: str) -> set[str]:
        """Return the ways in which a setting may name an item: by its code or its name."""
        code = self._code(item)
        known = self.dictionary.get(code) if self.dictionary else None
        return {code, plain_code(known.variable)} if known else {code}

    def note_absent(self, source: str, items: Iterable[str]) -> None:
        """Give a notice of what the settings list, and a table with these items does not have.

        An item that is surely no misspelling is named only if its variable has no other.
        """
        table, items = self._table, list(items)
        seen = {spelling for item in items for spelling in self.spellings(item)}
        found = {meaning.variable for item in items if (meaning := self.meaning(item))}
        real = {name for code in self.dictionary or () for name in self.spellings(code)}
        absent = dict.fromkeys(
            f"{item} of {variable}" if variable in found else variable
            for item, variable, _ in table.listed_items()
            if self._uses(variable) and plain_code(item) not in seen
            if variable not in found or not (table.is_shipped or plain_code(item) in real)
        )
        if absent:
            notice(f"{source} has no row for these listed items: {listed(absent, 8)}.")
        if self.dictionary and not any(self._code(item) in self.dictionary for item in items):
            notice(f"{source}: none of its items is in its dictionary. Check that one's item.")


def _dictionary(folder: Folder, settings: Dictionary) -> dict[str, Meaning] | None:
    """Read a dictionary, and refuse one that gives a code two meanings."""
    if (source := folder.source(settings, optional=settings.optional)) is None:
        return None
    table, found = folder.whole(source, "the dictionary"), dict[str, Meaning]()
    codes, names = (
        table.text(table.require(column)) for column in (settings.item, settings.variable)
    )
    units = table.categories(table.require(settings.unit)) if settings.unit else [None] * len(table)
    for row, (code, name, unit) in enumerate(zip(codes, names, units, strict=True)):
        meaning = Meaning(name, unit)
        if code and name and found.setdefault(plain_code(code), meaning) != meaning:
            raise InputError(
                f"{table.where(row)}: the item {code} is repeated with another meaning. Keep one."
            )
    return found


class Specimens:
    """The kind of each specimen of a long table, which may be in another chunk than its values."""

    def __init__(self, settings: Specimen, columns: list[str], value: str) -> None:
        """The rows of one specimen are alike in `columns`, and its kind is in `value`."""
        self.settings, self._columns, self._value = settings, columns, value
        self._variables = {name.casefold() for name in settings.variables}
        self._kinds = [pl.DataFrame(schema={"specimen": pl.String, "kind": pl.String})]

    @classmethod
    def of(cls, settings: Measurements, table: Table) -> "Specimens | None":
        """Return None if the settings have no `specimen`, or if the table lacks its column."""
        if not (specimen := settings.specimen):
            return None
        value = specimen.value or settings.value or ""
        if not has_column(settings, table.name, table.find, value):
            return None
        columns = [settings.key, settings.time, *filter(None, [settings.date])]
        if specimen.key and has_column(settings, table.name, table.find, specimen.key):
            columns = [specimen.key]
        return cls(specimen, list(map(table.require, columns)), table.require(value))

    def limits(self, variable: str) -> bool:
        return variable.casefold() in self._variables

    def keys(self, table: Table) -> pl.Series:
        """Return each row's specimen, which is null if the row names none."""
        cells = pl.DataFrame([table.categories(column) for column in self._columns])
        return cells.select(specimen=pl.concat_str(pl.all(), separator="\0")).to_series()

    def add(self, table: Table) -> None:
        """Take in rows that each give a specimen's kind."""
        kinds = {"specimen": self.keys(table), "kind": table.categories(self._value)}
        self._kinds.append(pl.DataFrame(kinds).drop_nulls())

    def judged(self, keys: pl.Series) -> tuple[np.ndarray, np.ndarray]:
        """Return the masks of the specimens that have a kind, and that have only kinds to keep."""
        kinds, keep = pl.concat(self._kinds), set(map(canonical, self.settings.keep))
        others = [kind for kind in kinds["kind"].unique() if canonical(kind) not in keep]
        typed, refused = (
            keys.is_in(rows["specimen"].implode()).fill_null(False).to_numpy()
            for rows in (kinds, kinds.filter(pl.col("kind").is_in(others)))
        )
        return typed, typed & ~refused
