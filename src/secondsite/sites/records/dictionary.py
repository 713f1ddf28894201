"""The data dictionary, which says how each column of a site was read, and why."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from secondsite.sites.records.levels import Level, variable_of

NUMBER, YES_OR_NO, CATEGORY = "number", "yes or no", "category"
IDENTIFIER, DATES, FREE_TEXT, UNUSED = "identifier", "dates", "free text", "not used"
VARIABLES = (NUMBER, YES_OR_NO, CATEGORY)
LEFT_OUT = (IDENTIFIER, DATES, FREE_TEXT, UNUSED)
# How a treatment is given. It is `EITHER` while no site has had a blank that depends on that.
RATE, DOSE, EITHER = "rate", "single doses", "either"
UNTIL_CHANGED = "until changed"
BY_NAME = "its name says so"  # the reason for a role that nobody has declared
NOT_IN_EQUATION = "the equation has no use for it"
HIDDEN = "\0"  # is in the name of each column that we have added to a user's table


@dataclass(frozen=True)
class Declared:
    """What a regression's formula says of the columns, whose names are in lower case here."""

    predictors: frozenset[str] = frozenset()
    categorical: frozenset[str] = frozenset()
    only: bool = False  # whether no other column is used

    def __or__(self, other: "Declared") -> "Declared":
        both = self.predictors | other.predictors, self.categorical | other.categorical
        return Declared(*both, self.only and other.only)


@dataclass(frozen=True)
class ColumnType:
    """What a variable is read as, and why."""

    type: str = NUMBER  # one of VARIABLES or LEFT_OUT
    reason: str = "it holds numbers"
    from_text: bool = False  # a category's levels are its cells' text, and not their numbers
    placeholders: bool = False  # a number's words stand for missing values, and are no faults


@dataclass(frozen=True)
class Entry:
    """How one column, or one variable of a long table, was read.

    Attributes:
        column: Its name, as the table spells it.
        table: The name of its file.
        type: One of `VARIABLES`, one of `LEFT_OUT`, or a role such as "label".
        reason: Why it was read so, as a clause.
        variable: The name by which a model knows it, if it is a variable.
        levels: A category's levels as they were typed, each with the model's name for it.
        unit: Its unit, after any conversion, if that is known.
        converted: The conversion that was declared for it, if any.
        missing: The declared codes for a missing value that it often has, and that cannot be
            mistaken for its values.
        long: Whether its name comes from a table's cells, and not from the header.
        given: For a treatment, "rate", "single doses" or "either".
        lasts: The hours for which a rate stays in force unless it is charted again, if they are
            limited.
    """

    column: str
    table: str
    type: str
    reason: str
    variable: str = ""
    levels: dict[str, str] = field(default_factory=dict)
    unit: str = ""
    converted: str = ""
    missing: tuple[float, ...] = ()
    long: bool = False
    given: str = ""
    lasts: float | None = None

    @property
    def key(self) -> tuple[str, str, bool]:
        """What tells it from the site's other entries."""
        return self.table, self.column.casefold(), self.long

    @property
    def has_role(self) -> bool:
        return self.type not in VARIABLES + LEFT_OUT


def merged_entries(entries: Iterable[Entry]) -> tuple[Entry, ...]:
    """Return one entry for each column and type among several sites', with all their levels."""
    found: dict[tuple[str, ...], Entry] = {}
    for entry in entries:
        key = entry.column.casefold(), entry.type, entry.variable.casefold()
        first = found.setdefault(key, entry)
        if first.given == EITHER and entry.given:
            found[key] = first = replace(first, given=entry.given, lasts=entry.lasts)
        known = set(map(str.casefold, first.levels))
        if new := {k: v for k, v in entry.levels.items() if k.casefold() not in known}:
            levels = sorted((first.levels | new).items(), key=lambda pair: pair[0].casefold())
            found[key] = replace(first, levels=dict(levels))
    return tuple(found.values())


def how_given(known: Iterable[str], entries: Iterable[Entry]) -> dict[str, Entry]:
    """Return the entry that says how each treatment is given, by its name in lower case. Any other
    of the `known` variables has an empty one."""
    found = dict.fromkeys((variable_of(name).casefold() for name in known), Entry("", "", "", ""))
    for entry in (entry for entry in entries if entry.given):
        key = entry.variable.casefold()
        if key not in found or found[key].given in ("", EITHER):
            found[key] = entry
    return found


def spelling(entries: Iterable[Entry]) -> Callable[[str], str]:
    """Return a function that spells a level as the sites did, and leaves other names alone."""
    typed = {
        Level(entry.variable, level).casefold(): text.strip()
        for entry in entries
        for text, level in entry.levels.items()
        if text.strip().casefold() == level.casefold()
    }

    def spelled(name: str) -> str:
        if isinstance(name, Level) and name.casefold() in typed:
            return Level(name.variable, typed[name.casefold()], name.mark)
        return name

    return spelled
