"""Name the 0/1 variable that stands for one level of a categorical variable."""

from typing import Self


class Level(str):
    """A name that is shown as `sex=f`, and that keeps its two parts.

    Only its type says that a name is a level's. A plain `str` is the name of a number, whatever
    signs it has, so no code looks inside a name.
    """

    variable: str
    level: str

    def __new__(cls, variable: str, level: str) -> Self:
        name = super().__new__(cls, f"{variable}={level}")
        name.variable, name.level = variable, level
        return name

    def __getnewargs__(self) -> tuple[str, str]:  # type: ignore[override]
        return self.variable, self.level


def variable_of(name: str) -> str:
    """Return the categorical variable behind a level, and any other name as it is."""
    return name.variable if isinstance(name, Level) else name
