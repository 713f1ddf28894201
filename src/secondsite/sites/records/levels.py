"""Name the 0/1 variable that stands for one level of a categorical variable.

Only its type says that a name is a level's. A plain `str` is the name of a number, whatever signs
it has, so no code looks inside a name. Names are matched by their `casefold()`, which keeps a level
apart from a number that is written alike.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from typing import Annotated, Any, Self

import numpy as np
from pydantic import PlainSerializer, PlainValidator

# The text before the first "=" that is neither within brackets nor part of a sign such as ">=".
_WRITTEN = re.compile(r"((?:[^=(\[]|\([^)]*\)|\[[^\]]*\]|[<>!]=)+?)(?<![<>!])=(.+)", re.DOTALL)


class Level(str):
    """A name that is shown as `sex=f`, and that keeps its two parts."""

    variable: str
    level: str
    mark: str

    def __new__(cls, variable: str, level: str, mark: str = "=") -> Self:
        name = super().__new__(cls, f"{variable}{mark}{level}")
        name.variable, name.level, name.mark = variable, level, mark
        return name

    def __getnewargs__(self) -> tuple[str, str, str]:  # type: ignore[override]
        return self.variable, self.level, self.mark

    def casefold(self) -> "Level":
        """Return the key by which it is matched, which equals only that of the same level."""
        return self._folded

    @cached_property
    def _folded(self) -> "Level":
        return _key(self.variable.casefold(), self.level.casefold())

    def __getstate__(self) -> None:
        """`__new__` sets all its parts, and its key has a key of its own."""


class _Key(Level):
    """It is ordered as its text is, and after a number with the same text."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Level) and _order(self) == _order(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __lt__(self, other: str) -> bool:
        return _order(self) < _order(other)

    def __gt__(self, other: str) -> bool:
        return _order(self) > _order(other)

    __hash__ = str.__hash__


_key = lru_cache(2**16)(_Key)  # a dict finds the same object without comparing it


def _order(name: str) -> tuple[str, int]:
    return str(name), len(name.variable) if isinstance(name, Level) else -1


def variable_of(name: str) -> str:
    """Return the categorical variable behind a level, and any other name as it is."""
    return name.variable if isinstance(name, Level) else name


def level_of(name: str) -> str:
    """Return the level alone, which is empty for a number."""
    return name.level if isinstance(name, Level) else ""


def category(name: str) -> str:
    """Return a key that the levels of one categorical variable share, and no other variable has."""
    return _key(name.variable.casefold(), "") if isinstance(name, Level) else name.casefold()


def category_numbers(names: Iterable[str]) -> np.ndarray:
    """Number the names from 0, with one number for all the levels of a categorical variable."""
    numbers: dict[str, int] = {}
    return np.array([numbers.setdefault(category(n), len(numbers)) for n in names], np.int64)


def told_apart(names: Sequence[str]) -> tuple[str, ...]:
    """Return these different names. A level that would be shown as another is, gets `==`."""
    taken = {name.casefold() for name in names if not isinstance(name, Level)}
    shown: dict[str, str] = {}
    for name in sorted((name for name in names if isinstance(name, Level)), key=Level.casefold):
        while str(name).casefold() in taken:
            name = Level(name.variable, name.level, name.mark + "=")
        taken.add(str(name).casefold())
        shown[name.casefold()] = name
    return tuple(shown.get(name.casefold(), name) for name in names)


def as_written(text: str) -> str:
    """Read text that may stand for a level as `sex=f`, where no variable is at hand to match."""
    return Level(*found.groups()) if (found := _WRITTEN.fullmatch(text)) else text


def with_parts(value: Any) -> Any:
    """Return a name, or lists and dicts with names in them, in the form that JSON keeps whole."""
    if isinstance(value, Level):
        return [value.variable, value.level, value.mark]
    if isinstance(value, dict):
        return {key: with_parts(item) for key, item in value.items()}
    return type(value)(map(with_parts, value)) if type(value) in (list, tuple) else value


def _from_parts(value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, list | tuple) and [type(part) for part in value] == [str] * 3:
        return Level(*value)
    raise ValueError("a name is text, or the parts of a level")


# The name of a number or of a level, which pydantic dumps and loads without loss.
Name = Annotated[str, PlainValidator(_from_parts), PlainSerializer(with_parts)]


def with_earlier_levels(details: dict[str, Any]) -> dict[str, Any]:
    """Translate the JSON of a model file from the time when a level was stored as `sex=f`.

    Such a name is a number's if its values go beyond 0 and 1, or if they vary although no other
    level of its variable is known.
    """
    accounts: list[dict[str, Any]] = []

    def collect(value: Any) -> None:
        if isinstance(value, dict) and {"name", "centre", "spread"} <= value.keys():
            accounts.append(value)
        elif isinstance(value, dict | list):
            for item in value.values() if isinstance(value, dict) else value:
                collect(item)

    collect(details)
    names = {one["name"]: as_written(one["name"]) for one in accounts}
    siblings = Counter(map(category, {name.casefold() for name in names.values()}))
    for one in accounts:
        is_alone = siblings[category(names[one["name"]])] == 1 and not one.get("treatment")
        values = (one.get(key, 0) for key in ("low", "centre", "high"))
        if (is_alone and one["spread"]) or not all(0 <= value <= 1 for value in values):
            names[one["name"]] = one["name"]

    def translated(value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            is_named = "summary" in value or "spread" in value
            return {k: translated(v, k * (is_named or k != "name")) for k, v in value.items()}
        if isinstance(value, list):
            return [translated(item, key) for item in value]
        is_name = key in ("name", "variable", "commonest") and isinstance(value, str)
        return with_parts(names.get(value, value)) if is_name else value

    return translated(details)
