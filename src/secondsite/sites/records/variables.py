"""Turn a site's readings into variables, by applying its names, units, ranges and categories."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace

import numpy as np
import polars as pl

from secondsite.errors import InputError, listed, suggestion
from secondsite.notices import keep_notices, notice
from secondsite.sites.records.description import LARGEST, Description
from secondsite.sites.records.levels import Level, as_written, level_of, variable_of
from secondsite.sites.records.raw import Readings
from secondsite.sites.records.units import (
    by_unit_column,
    declared_conversion,
    impossible_values,
    is_unit,
    mixed_units,
    plain_unit,
)
from secondsite.tables.names import normalised, toml_key
from secondsite.tables.times import looks_dated

MAX_LEVELS = 30  # text with more different values is free text, and is left out
FEWEST_NAMES = 10
_AMOUNT = r"^(urine|fluids?|intake|bolus)([ _]?(output|volume|ml))?$"

DeferredErrors = dict[str, InputError]
_deferred: ContextVar[DeferredErrors | None] = ContextVar("deferred", default=None)


def prepared(readings: list[Readings], description: Description, source: str) -> list[Readings]:
    """Return the readings as numbers, under their final names.

    Readings that end up with the same name are one variable.
    """
    rename = {old.casefold(): new for old, new in description.rename.items()}

    def renamed(name: str) -> str:
        return rename.get(normalised(name).casefold(), normalised(name))

    known = [name for r in readings for name in (r.name, renamed(r.name))]
    for setting in ("predictors", "units", "ranges", "categorical", "amounts"):
        require_known(getattr(description, setting), known, source, setting)
    columns = {name.casefold() for name in known}
    of_levels = {old: new for old, new in rename.items() if old not in columns}
    starts = tuple(Level(name, "") for name in columns)
    unmatched = (old for old in description.rename if not old.casefold().startswith(starts))
    stems = (
        old if old.casefold() in columns else variable_of(as_written(old)) for old in unmatched
    )
    require_known(stems, known, source, "rename")

    found, free_text = [], []
    for raw in readings:
        names, one = (raw.name, renamed(raw.name)), replace(raw, name=renamed(raw.name))
        if isinstance(one.values, np.ndarray):
            one = replace(one, values=_cleaned(one.values, one.units, names, description, source))
            if not description.is_categorical(raw.name) or np.isnan(one.values).all():
                found.append(_with_role(one, names, description))
                continue
        levels = list(_levels(one, of_levels, description.is_categorical(raw.name)))
        found += levels
        if not levels:
            free_text.append(one.name)
    _note_several_units(found, description, source)
    if free_text:
        notice(
            f"{source}: these are left out, as dates or as text that never repeats or has over "
            f"{MAX_LEVELS} values: {listed(free_text)}."
        )
    if rename:
        notice(f"{source}: renamed {listed(f'{a} to {b}' for a, b in description.rename.items())}.")
    return found


def _with_role(one: Readings, names: tuple[str, str], description: Description) -> Readings:
    """Mark a variable that is declared as an amount, or that may well be one."""
    amount, treatment = (
        bool(description.setting(dict.fromkeys(declared, True), names[0]))
        for declared in (description.amounts, description.treatments)
    )
    return replace(
        one, amount=amount, dose=treatment or bool(re.search(_AMOUNT, one.name.casefold()))
    )


def _note_several_units(readings: list[Readings], description: Description, source: str) -> None:
    """Give a notice of each variable that has several units in a column, and none declared."""
    declared = {name.casefold() for name in description.units}
    declared |= {
        new.casefold() for old, new in description.rename.items() if old.casefold() in declared
    }
    found = defaultdict[str, dict[str, str]](dict)
    for one in readings:
        if one.units is not None and one.name.casefold() not in declared:
            used = one.units.filter(~np.isnan(one.values)).drop_nulls().rename("unit")
            commonest = used.value_counts().sort("count", "unit", descending=True)["unit"]
            found[one.name] |= {plain_unit(unit): unit for unit in commonest}
    for name, units in found.items():
        if len(units) > 1 and any(map(is_unit, units)):
            notice(
                f"{source}: {name} is given in several units, {listed(units.values())}, which are "
                "not converted. To convert them by the column of units, name the one wanted under "
                f'[units] in site.toml: {toml_key(name)} = "{next(iter(units.values()))[:20]}".'
            )


def require_known(wanted: Iterable[str], known: list[str], source: str, setting: str) -> None:
    """Refuse a setting that names a variable which the site does not have."""
    present = {name.casefold() for name in known}
    for name in wanted:
        if name.casefold() not in present:
            cause = f"{source}: {setting} names {name!r}, which is not one of its variables."
            raise_or_defer(name, InputError(f"{cause} {suggestion(name, known)}"))


def is_dose(name: str, description: Description) -> bool:
    """Return whether each of a variable's values in a step may matter, and not only the last."""
    names = description.names_of(name)
    one = _with_role(Readings(names[-1], np.empty(0), slice(0)), (name, names[-1]), description)
    return one.amount or one.dose


def usable_values(
    name: str, values: np.ndarray, units: pl.Series | None, description: Description
) -> np.ndarray:
    """Return the mask of a variable's numbers that `prepared` would not make missing."""
    with keep_notices(quietly=True):
        names = name, description.names_of(name)[-1]
        return ~np.isnan(_cleaned(values, units, names, description, "site.toml"))


def _cleaned(
    values: np.ndarray,
    units: pl.Series | None,
    names: tuple[str, str],
    description: Description,
    source: str,
) -> np.ndarray:
    """Remove the codes for missing values, convert the unit, and drop values outside the range."""
    name, unit = names[1], None
    if description.missing:
        values = np.where(description.is_code(values), np.nan, values)
    if isinstance(declared := description.setting(description.units, names[0]), str | float):
        try:
            conversion = declared_conversion(name, declared)
        except ValueError as error:
            raise InputError(f"{source}: units: {error}.") from None
        with np.errstate(over="ignore", invalid="ignore"):
            converted, unit = conversion(values), conversion.old
            if units is not None and conversion.new:
                converted, unknown = by_unit_column(name, values, units, conversion)
                if unknown:
                    notice(
                        f"{source}: {unknown:,} value(s) of {name} are in a unit that cannot be "
                        f"converted to {conversion.new}, and are taken to be in {unit}."
                    )
        if not (np.abs(converted) <= LARGEST)[~np.isnan(values)].all():
            raise InputError(f"{source}: units: {declared} makes {name} too large. Check it.")
        values = converted
        values_before = conversion.inverse()(values)
    else:
        values_before = values
    several = (
        units is not None and sum(map(is_unit, units.drop_nulls().unique())) > 1 and not declared
    )
    if not several and (mixed := mixed_units(name, values_before, unit)):
        notice(f"{source}: {mixed}. They are not converted; a range in site.toml would drop them.")
    if isinstance(bounds := description.setting(description.ranges, names[0]), tuple):
        low, high = np.clip(bounds, -LARGEST, LARGEST).astype(np.float32)
        rounded = values.astype(np.float32)  # so that a value on a bound is inside
        if dropped := int((outside := (rounded < low) | (rounded > high)).sum()):
            notice(
                f"{source}: {dropped:,} value(s) of {name} are outside {low:g} to {high:g}, "
                "and count as missing."
            )
        values = np.where(outside, np.nan, values)
    elif not description.is_categorical(names[0]) and (odd := impossible_values(name, values)):
        notice(f"{source}: {odd}")
    return values


def _levels(one: Readings, rename: dict[str, str], expected: bool) -> Iterator[Readings]:
    """Yield a 0/1 variable `name=level` for each level, or nothing for dates and free text.

    Text that never repeats, such as the names in a small table, is free text too, unless it is
    `expected` to be categorical.
    """
    if isinstance(one.values, np.ndarray):
        text = pl.Series(one.values, nan_to_null=True).cast(pl.String).str.strip_suffix(".0")
    else:
        text = one.values.str.to_lowercase()
    levels = text.drop_nulls().unique().sort()
    names = not expected and len(levels) == text.count() >= FEWEST_NAMES
    if names or len(levels) > MAX_LEVELS or (len(levels) and looks_dated(levels)):
        return
    members: dict[str, list[str]] = {}
    for level in levels:
        members.setdefault(renamed_level(one.name, level, rename), []).append(level)
    for level, spellings in members.items():
        values = text.is_in(spellings).cast(pl.Float32).to_numpy()
        yield replace(one, name=Level(one.name, level), values=values)


def renamed_level(variable: str, level: str, rename: dict[str, str]) -> str:
    """Return a level in lower case, after any entry such as `"sex=f" = "sex=female"` or `"sex=f" =
    "female"`. The keys of `rename` are in lower case."""
    level, start = normalised(level).casefold(), str(Level(variable, "")).casefold()
    if (new := rename.get(start + level)) is None:
        return level
    new = new.casefold()
    return new.removeprefix(start) if new.startswith(start) else level_of(as_written(new)) or new


def raise_or_defer(name: str, error: InputError) -> None:
    """Raise the error about the variable `name`, or record it if a shard is being read."""
    if (deferred := _deferred.get()) is None:
        raise error
    deferred[name] = error


@contextmanager
def deferring_errors() -> Iterator[DeferredErrors]:
    """Yield a dict that collects the errors of `raise_or_defer`, by the variable's name."""
    deferred: DeferredErrors = {}
    before = _deferred.set(deferred)
    try:
        yield deferred
    finally:
        _deferred.reset(before)
