"""Turn a site's readings into variables, by applying its names, units, ranges and categories."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace

import numpy as np
import polars as pl

from secondsite.errors import InputError, listed, suggestion
from secondsite.notices import keep_notices, notice
from secondsite.sites.records.column_types import MAX_LEVELS, Tally, column_type
from secondsite.sites.records.description import LARGEST, OF_VARIABLES, Description
from secondsite.sites.records.dictionary import (
    CATEGORY,
    FREE_TEXT,
    IDENTIFIER,
    RATE,
    VARIABLES,
    Entry,
)
from secondsite.sites.records.grid import require_size
from secondsite.sites.records.levels import Level, as_written, level_of, variable_of
from secondsite.sites.records.rates import given_as, with_given
from secondsite.sites.records.raw import RawStays, Readings
from secondsite.sites.records.units import (
    by_unit_column,
    declared_conversion,
    impossible_values,
    is_unit,
    mixed_units,
    plain_unit,
    range_without_codes,
)
from secondsite.tables.names import normalised, stray_spellings, toml_key
from secondsite.tables.table import MAX_SKIPPED_SHARE

_FEWEST_QUOTED = 10  # a rarer cell may be a patient's own text
_AMOUNT = r"^(urine|fluids?|intake|bolus)([ _]?(output|volume|ml))?$"

DeferredErrors = dict[str, InputError]
_deferred: ContextVar[DeferredErrors | None] = ContextVar("deferred", default=None)


def prepared(stays: RawStays, description: Description) -> tuple[list[Readings], list[Entry]]:
    """Return the variables' readings as numbers under their final names, and everyone's entry.

    Readings that end up with the same name are one variable.
    Values that look like codes are noted in `stays`.
    """
    readings, source = stays.readings, stays.name
    _require_applicable(readings, description, source)
    found, entries, outside = [], [], Counter[str]()
    for raw in readings:
        kind = raw.type or column_type(raw.name, Tally({"numbers": 1}), description, source)
        entry = Entry(raw.name, raw.table, kind.type, kind.reason, long=raw.long)
        if kind.type not in VARIABLES:
            entries.append(entry)
            continue
        one = replace(raw, name=description.new_name(raw.name))
        names, entry = (raw.name, one.name), replace(entry, variable=one.name)
        if isinstance(one.values, np.ndarray):
            entry = _with_unit_and_codes(entry, one.values, one.units, description)
        entry = with_given(entry, one.units, description, source)
        if one.until is not None and entry.given != RATE:
            raise InputError(
                f"{source}: {one.name} comes from a table with an end, which is for rates. List it "
                "under rates in site.toml, or describe its table again without end."
            )
        if isinstance(one.values, np.ndarray):
            given, values = (
                one.values,
                _converted(one.values, one.units, names, description, source),
            )
            one = replace(one, values=_within_range(raw.name, values, description))
            if one.values is not values:
                outside[one.name] += int(np.isnan(one.values).sum() - np.isnan(values).sum())
            unbounded = not description.setting(description.ranges, raw.name)
            if kind.type != CATEGORY and unbounded:
                if line := range_without_codes(one.name, given, values):
                    stays.likely_codes[one.name.casefold()] = line
                if odd := impossible_values(one.name, values):
                    notice(f"{source}: {odd}")
            if kind.type != CATEGORY or np.isnan(one.values).all():
                dose = entry.given != RATE and is_dose(raw.name, description)
                amount = "amounts" in description.declaring(raw.name)
                found.append(replace(one, amount=amount, dose=dose))
                entries.append(entry)
                continue
        levels, spellings = _levels(one, raw.name, description, source)
        found += levels
        if not levels:
            why = f"it has over {MAX_LEVELS} different values, and none is known"
            why = why if raw.tally.filled else "it is empty"
            entry = replace(entry, type=FREE_TEXT, reason=why, variable="")
        entries.append(replace(entry, levels=spellings))
    _note_several_units(found, description, source)
    _note_left_out(readings, entries, source)
    if outside := +outside:
        counts = listed((f"{count:,} of {name}" for name, count in outside.most_common()), 20)
        most = any(2 * outside[one.name] > np.isfinite(one.values).sum() for one in found)
        text = f"{source}: these values are outside their ranges, and count as missing: {counts}."
        notice(text, kind="outside the range" * (not most), minor=not most)
    return found, entries


def _require_applicable(readings: list[Readings], description: Description, source: str) -> None:
    """Refuse a setting about a variable that the site does not have, or that it cannot apply to."""
    usable = [one for one in readings if not one.type or one.type.type in VARIABLES]
    known = [name for one in usable for name in (one.name, description.new_name(one.name))]
    for setting in OF_VARIABLES:
        _require_used(getattr(description, setting), description, source, setting)
        require_known(getattr(description, setting), known, source, setting)
    _require_used(description.rename, description, source, "rename")
    columns = {name.casefold() for name in known}
    starts = tuple(Level(name, "") for name in columns)
    unmatched = (old for old in description.rename if not old.casefold().startswith(starts))
    stems = (o if o.casefold() in columns else variable_of(as_written(o)) for o in unmatched)
    require_known(stems, known, source, "rename")
    if description.published:
        return
    if description.oldest and "age" not in columns:
        raise InputError(
            f"{source}: oldest is for the variable Age, which it does not have. Give its age that "
            "name under [rename]."
        )
    for one in usable:
        if one.static and "amounts" in description.declaring(one.name):
            raise InputError(
                f"{source}: amounts names {one.name}, which has one value for each stay, so there "
                "is nothing to add up. Remove it there."
            )
        is_number = one.tally.filled and one.type and one.type.type != CATEGORY
        if is_number and (levels := _renamed_levels(one.name, description, columns)):
            raise InputError(
                f"{source}: rename names the level {next(iter(levels))!r} of {one.name}, which is "
                "read as numbers. List it under categorical, or remove that line."
            )


def _require_used(
    names: Iterable[str], description: Description, source: str, setting: str
) -> None:
    ignored = {name.casefold() for name in description.ignore}
    renamed = {new.casefold() for new in description.rename.values()}
    if both := [name for name in names if name.casefold() in ignored - renamed]:
        raise InputError(
            f"{source}: {setting} names {both[0]!r}, which is listed under ignore. Remove it from "
            "one of the two."
        )


def _renamed_levels(
    variable: str, description: Description, columns: Collection[str] = ()
) -> dict[str, str]:
    """Return the entries of `rename` such as `"sex=f" = "sex=female"` for a variable, as the old
    level and the new one. A key that is the name of one of `columns` is no such entry."""
    found = {}
    for name in description.names_of(variable):
        start = str(Level(name, ""))
        for old, new in ((a.casefold(), b.casefold()) for a, b in description.rename.items()):
            if old.startswith(start) and old not in columns:
                plain = new.removeprefix(start) if new.startswith(start) else None
                found[old.removeprefix(start)] = plain or level_of(as_written(new)) or new
    return found


def _with_unit_and_codes(
    entry: Entry, values: np.ndarray, units: pl.Series | None, description: Description
) -> Entry:
    """Add what another site needs in order to read the numbers of a column in the same way."""
    declared = _wanted_unit(entry.column, units, description)
    if isinstance(declared, str):
        old, *new = re.split(r"\s+to\s+|\s*->\s*", declared)
        entry = replace(entry, unit=[old, *new][-1], converted=declared * bool(new))
    elif declared:
        entry = replace(entry, converted=f"times {declared:g}")
    elif units is not None and len(used := units.drop_nulls().unique()) == 1:
        often = units.count() >= description.min_cell_count
        entry = replace(entry, unit=used[0] if often and is_unit(used[0]) else "")
    known = description.known_entry(entry.variable)
    if known and known.unit and entry.unit and plain_unit(known.unit) != plain_unit(entry.unit):
        notice(
            f"{entry.table}: {entry.variable} is in {entry.unit}, but is known in {known.unit}. If "
            "those differ, convert it under [units] in site.toml."
        )
    if (coded := _is_code(entry.column, values, description)).any() and not entry.converted:
        rest = values[~coded & ~np.isnan(values)]
        codes, counts = np.unique(values[coded], return_counts=True)
        apart = (codes < rest.min(initial=np.inf)) | (codes > rest.max(initial=-np.inf))
        common = counts >= description.min_patients
        entry = replace(entry, missing=tuple(codes[apart & common].tolist()) * bool(len(rest)))
    return entry


def _note_left_out(readings: list[Readings], entries: list[Entry], source: str) -> None:
    """Give a notice of the columns that are left out for their content, which may be a surprise."""
    for kind, what in {IDENTIFIER: "identifiers", FREE_TEXT: "free text"}.items():
        names = [
            entry.column
            for one, entry in zip(readings, entries, strict=True)
            if entry.type == kind
            and one.tally.filled
            and not one.long  # whose name may be one patient's
            and not (one.tally.named_as_id and one.tally.has_many_levels)
            and "known as" not in entry.reason
        ]
        if names:
            notice(
                f"{source}: these are left out, as {what}: {listed(names)}. To use one, list it "
                "under predictors in site.toml.",
                minor=kind == FREE_TEXT,
            )


def _note_several_units(readings: list[Readings], description: Description, source: str) -> None:
    """Give a notice of each variable that has several units in a column, and none declared."""
    declared = {name.casefold() for name in description.units}
    declared |= {
        new.casefold() for old, new in description.rename.items() if old.casefold() in declared
    }
    found = defaultdict[str, dict[str, str]](dict)
    for one in readings:
        wanted = one.name.casefold() in declared or _wanted_unit(one.name, one.units, description)
        if one.units is not None and not wanted:
            used = one.units.filter(~np.isnan(one.values)).drop_nulls().rename("unit")
            commonest = used.value_counts().sort("count", "unit", descending=True)
            found[one.name] |= {
                plain_unit(unit): unit if is_unit(unit) or count >= _FEWEST_QUOTED else "a rare one"
                for unit, count in commonest.iter_rows()
            }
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
    named = re.search(_AMOUNT, description.names_of(name)[-1])
    return bool(named or description.giving(name) or given_as(name, description))


def usable_values(
    name: str, values: np.ndarray, units: pl.Series | None, description: Description
) -> np.ndarray:
    """Return the mask of a variable's numbers that `prepared` would not make missing."""
    description = description.beside(())  # what a model knows must not change what is cached
    with keep_notices(quietly=True):
        names = name, description.new_name(name)
        values = _converted(values, units, names, description, "site.toml")
    return ~np.isnan(_within_range(name, values, description))


def _is_code(name: str, values: np.ndarray, description: Description) -> np.ndarray:
    """Mark the codes for a missing value. A site that declares none takes the known ones."""
    if description.missing:
        return description.is_code(values)
    if (entry := description.known_entry(name)) and entry.missing:
        return np.isin(values, np.array(entry.missing, values.dtype))
    return np.zeros(len(values), bool)


def _wanted_unit(
    name: str, units: pl.Series | None, description: Description
) -> str | float | None:
    """Return a variable's line under `[units]` or, if a column has its units, the known unit."""
    entry = description.known_entry(description.new_name(name))
    known = entry.unit if entry and units is not None and units.count() else None
    return description.setting(description.units, name) or known or None


def _converted(
    values: np.ndarray,
    units: pl.Series | None,
    names: tuple[str, str],
    description: Description,
    source: str,
) -> np.ndarray:
    """Remove the codes for missing values, and convert the unit."""
    name, unit = names[1], None
    if (coded := _is_code(names[0], values, description)).any():
        if not description.missing:
            notice(
                f"{source}: {coded.sum():,} value(s) of {name} count as missing, since they are "
                "the code that an earlier site had for that."
            )
        values = np.where(coded, np.nan, values)
    if declared := _wanted_unit(names[0], units, description):
        try:
            conversion = declared_conversion(name, declared)
        except ValueError as error:
            raise InputError(f"{source}: units: {error}.") from None
        with np.errstate(over="ignore", invalid="ignore"):
            converted, unit = conversion(values), conversion.old
            if units is not None and conversion.new:
                converted, unknown = by_unit_column(name, values, units, conversion)
                is_rate = given_as(names[0], description, [conversion.new]) == RATE
                if is_rate and unknown > MAX_SKIPPED_SHARE * np.count_nonzero(~np.isnan(values)):
                    used = filter(is_unit, units.drop_nulls().unique().cast(pl.String).sort())
                    raise InputError(
                        f"{source}: {unknown:,} value(s) of {name} cannot be converted to "
                        f"{conversion.new}, and its units are {listed(used)}. Convert them in the "
                        "table, or name its weight as docs/guides/raw-tables.md explains."
                    )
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
    if description.oldest and name.casefold() == "age":
        values = np.minimum(values, description.oldest)
    several = (
        units is not None and sum(map(is_unit, units.drop_nulls().unique())) > 1 and not declared
    )
    if not several and (mixed := mixed_units(name, values_before, unit)):
        notice(f"{source}: {mixed}. They are not converted; a range in site.toml would drop them.")
    return values


def _within_range(name: str, values: np.ndarray, description: Description) -> np.ndarray:
    """Return the values with NaN for each that is outside the variable's declared range."""
    if not (bounds := description.setting(description.ranges, name)):
        return values
    low, high = np.clip(bounds, -LARGEST, LARGEST).astype(np.float32)
    rounded = values.astype(np.float32)  # so that a value on a bound is inside
    return np.where((rounded < low) | (rounded > high), np.nan, values)


def _levels(
    one: Readings, column: str, description: Description, source: str
) -> tuple[list[Readings], dict[str, str]]:
    """Return a 0/1 variable for each level, and each level's commonest spelling with its name."""
    if isinstance(one.values, np.ndarray):
        text = pl.Series(one.values, nan_to_null=True).cast(pl.String).str.strip_suffix(".0")
    else:
        codes = [f"{code:g}" for code in description.missing if not isinstance(code, str)]
        text = one.values.cast(pl.String).replace(codes, None)
    counted = text.drop_nulls().rename("text").value_counts()
    spellings = counted.sort("count", "text", descending=[True, False])["text"]
    rename, known = _renamed_levels(column, description), description.known_levels(column)
    if not rename and (entry := description.known_entry(column)):
        rename = {k.casefold(): v for k, v in entry.levels.items() if k.casefold() not in known}
    else:
        _require_levels(rename, spellings, known, description, f"{source}: rename", one.name)
    members: dict[str, list[str]] = {}
    typed: dict[str, tuple[str, str]] = {}
    counts = Counter[str]()
    for spelling, count in counted.iter_rows():
        counts[normalised(spelling).casefold()] += count
    strays = stray_spellings(counts, {*known, *rename})
    strays |= _same_numbers(set(counts) - known - set(rename), known)
    for spelling in spellings:
        key = strays.get(key := normalised(spelling).casefold(), key)
        members.setdefault(level := rename.get(key, key), []).append(spelling)
        typed.setdefault(key, (spelling, level))
    if len(members) > MAX_LEVELS and not description.declaring(column) - {"rename"}:
        members = {level: each for level, each in members.items() if level in known}
    require_size(f"{source}, with a variable for each value of {column},", len(text), len(members))
    levels = [
        replace(
            one,
            name=Level(one.name, level),
            values=text.is_in(members[level]).cast(pl.Float32).to_numpy(),
        )
        for level in sorted(members)
    ]
    return levels, {text: level for _, (text, level) in sorted(typed.items()) if level in members}


def _same_numbers(new: set[str], known: set[str]) -> dict[str, str]:
    """Match each new level to the one known level that is the same number, as 389 is to 0389."""
    names = pl.Series(sorted(new | known), dtype=pl.String)
    alike = defaultdict[float, list[str]](list)
    for name, number in zip(names, names.cast(pl.Float64, strict=False), strict=True):
        alike[number].append(name)
    each = (group for number, group in alike.items() if number is not None and len(group) == 2)
    return {a: b for group in each for a, b in (group, group[::-1]) if a in new and b in known}


def _require_levels(
    rename: dict[str, str],
    spellings: pl.Series,
    known: set[str],
    description: Description,
    setting: str,
    variable: str,
) -> None:
    """Refuse to rename a level that does not occur, unless the levels are known already."""
    found = {normalised(spelling).casefold() for spelling in spellings}
    absent = [old for old, new in rename.items() if old not in found and new not in known]
    explained = description.published or (known and found - set(rename) <= known)
    for wrong in () if explained else absent:
        cause = f"{setting} names the level {wrong!r}, which {variable} does not have."
        raise_or_defer(Level(variable, wrong), InputError(f"{cause} {suggestion(wrong, found)}"))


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
