"""Say which variable each item code of a long table belongs to, and in which unit it is."""

from collections import Counter
from dataclasses import dataclass
from functools import lru_cache

from secondsite.errors import InputError, listed
from secondsite.notices import notice
from secondsite.sites.records.description import Description
from secondsite.sites.records.linked.settings import Dictionary, Measurements
from secondsite.sites.records.linked.tables import Folder
from secondsite.tables.names import normalised

MOST_NAMED = 5
FEWEST_ROWS = 20  # a rarer item may be a patient's own text, so no notice quotes it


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
        self._uses = description.uses
        self.dictionary = _dictionary(folder, table.dictionary) if table.dictionary else None
        self._listed: dict[str, Meaning] = {}
        for item, variable, unit in table.listed_items():
            meaning = Meaning(variable, unit)
            if self._listed.setdefault(plain_code(item), meaning) != meaning:
                raise InputError(
                    f"The item {item} is listed twice in site.toml, the second time for "
                    f"{variable}. Give each item one variable and one unit."
                )

    def meaning(self, item: str) -> Meaning | None:
        """Return what an item is, or None if it is not wanted."""
        code = plain_code(item)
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
        known = self.dictionary.get(plain_code(item)) if self.dictionary else None
        return f"{item} ({known.variable})" if known else item

    def note_unmapped(self, source: str, rows: Counter[str]) -> None:
        commonest = sorted(rows, key=lambda item: (-rows[item], item))[:MOST_NAMED]
        named = [f"{self.name(i)} in {rows[i]:,} rows" for i in commonest if rows[i] >= FEWEST_ROWS]
        if named:
            notice(
                f"{source}: the commonest items that are no variable are {listed(named, 5, 90)}."
            )


def _dictionary(folder: Folder, settings: Dictionary) -> dict[str, Meaning] | None:
    """Read a dictionary, and refuse one that gives a code two meanings."""
    lost = ", so items are known only by their codes"
    if (source := folder.source(settings.file, optional=settings.optional, lost=lost)) is None:
        return None
    table, found = folder.whole(source, "the dictionary"), dict[str, Meaning]()
    codes, names = (table.text(table.require(own)) for own in (settings.item, settings.variable))
    units = table.categories(table.require(settings.unit)) if settings.unit else [None] * len(table)
    for row, (code, name, unit) in enumerate(zip(codes, names, units, strict=True)):
        meaning = Meaning(name, unit)
        if code and name and found.setdefault(plain_code(code), meaning) != meaning:
            raise InputError(
                f"{table.where(row)}: the item {code} is repeated with another meaning. Keep one."
            )
    return found
