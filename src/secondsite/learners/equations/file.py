"""Read an equation from its TOML file, and write it as one. Nothing in a file is evaluated."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from secondsite.errors import InputError, listed, suggestion
from secondsite.learners.equations import equation as parts
from secondsite.learners.equations.equation import Equation
from secondsite.tables.files import as_utf8, require_exists
from secondsite.tables.names import normalised, toml_key, toml_value

MOST_BYTES = 2**25
_GUIDE = "See docs/guides/equations.md."
# The class of each table that has keys of its own, by the last word of its heading.
_TABLES: dict[str, type[BaseModel]] = {
    "predictors": parts.Predictor,
    "hazards": parts.PeriodHazards,
    "competing": parts.CompetingHazard,
    "calibration": parts.Recalibration,
    "imputation": parts.Imputation,
}
# The time that tomllib takes grows with the square of a dotted key's parts.
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){50}""")
_OF_A_SITE = {"data", "columns", "images", "stays", "published"}


def read_equation(path: Path) -> Equation:
    """Read an equation's TOML file."""
    require_exists(path)
    if not path.is_file() or path.stat().st_size > MOST_BYTES:
        raise InputError(f"{path} is not a file of at most {MOST_BYTES >> 20} MiB. Check the path.")
    return equation_from_toml(as_utf8(str(path), path.read_bytes()).decode(), str(path))


def equation_from_toml(text: str, source: str = "The equation") -> Equation:
    """Return the equation in the text of a TOML file. Errors name that file as `source`."""
    if _DEEP_KEY.search(text):
        raise InputError(f"{source} has a key with too many dots. {_GUIDE}")
    try:
        given = normalised(tomllib.loads(text))
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{source} is not valid TOML: {error}. Correct that line. A term that is more than a "
            'name goes in quotes, as in "log(pulse)" = 0.2.'
        ) from None
    if "terms" not in given:
        what = "describes a site" if given.keys() & _OF_A_SITE else "has no [terms]"
        raise InputError(f"{source} {what}, where a model or an equation is needed. {_GUIDE}")
    try:
        return Equation.model_validate(given)
    except ValidationError as error:
        faults = error.errors(include_url=False)
        fault = min(faults, key=lambda f: (f["type"] != "extra_forbidden", -len(f["loc"])))
        raise InputError(f"{source}: {_in_words(fault)} {_GUIDE}") from None


def _in_words(fault: Mapping[str, Any]) -> str:
    """Say in a sentence what pydantic has found wrong."""
    # After the keys comes the member of a union, such as "constrained-float" or "tuple[...]".
    place = [
        str(key) for key in fault["loc"] if not re.search(r"^(constrained|function)-|\[", str(key))
    ]
    if fault["type"] == "extra_forbidden":
        *heading, key = map(str, fault["loc"])
        table = heading[0] if heading[:1] != ["hazards"] and heading else "".join(heading[-1:])
        hint = suggestion(key, _TABLES.get(table, Equation).model_fields)
        if heading and key in Equation.model_fields:
            hint = "It belongs above the first [heading]."
        return f"{listed(['.'.join([*heading, key])])!r} is not a key of an equation. {hint}"
    cause = fault["msg"].replace("tuple", "list").removeprefix("Value error, ").rstrip(".")
    if place[:1] == ["terms"] and len(place) == 2 and isinstance(fault["input"], dict):
        cause = "put a name that has a dot in quotes"
    if place:
        cause = f"{listed(['.'.join(place)])}: {cause[0].lower()}{cause[1:]}"
    return cause + "." * (not cause.endswith("?"))


def equation_as_toml(equation: Equation) -> str:
    """Return the text of an equation's file, from which the very same numbers are read back."""
    return "\n".join(_lines(equation.model_dump(exclude_defaults=True), ())).lstrip() + "\n"


def _lines(table: dict[str, Any], heading: tuple[str, ...], brackets: int = 1) -> Iterator[str]:
    """Write a table's own values, and then its tables. For a large matrix, tomlkit is too slow."""

    def inner(value: Any) -> list[Any]:
        each = value if isinstance(value, list | tuple) else [value]
        return [one for one in each if isinstance(one, dict)]

    plain = {key: value for key, value in table.items() if value is not None and not inner(value)}
    if heading and (plain or brackets > 1 or not table):
        yield f"\n{'[' * brackets}{'.'.join(map(toml_key, heading))}{']' * brackets}"
    yield from (f"{toml_key(key)} = {_value(value)}" for key, value in plain.items())
    for key, value in table.items():
        for one in inner(value):
            yield from _lines(one, (*heading, key), 1 if one is value else 2)


def _value(value: Any) -> str:
    if not isinstance(value, list | tuple):
        return toml_value(value) if isinstance(value, str) else repr(value).lower()
    if value and isinstance(value[0], list | tuple):
        return "[\n" + "".join(f"    {_value(row)},\n" for row in value) + "]"
    return f"[{', '.join(map(_value, value))}]"
