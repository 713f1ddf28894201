"""Read the tables that a description lists into raw stays."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np

from secondsite.errors import InputError, listed
from secondsite.notices import exclude, notice
from secondsite.sites.records.description import Description
from secondsite.sites.records.layouts.role_columns import AGE
from secondsite.sites.records.linked.caching import collected
from secondsite.sites.records.linked.collecting import gathered
from secondsite.sites.records.linked.measurements import MeasurementReader
from secondsite.sites.records.linked.placing import Spans, require_unit
from secondsite.sites.records.linked.settings import StayTable
from secondsite.sites.records.linked.tables import Folder, StayTables
from secondsite.sites.records.raw import RawStays, Readings, Timeline, refuse_any
from secondsite.sites.records.stays import Step
from secondsite.sites.records.units import declared_conversion, needs_weight
from secondsite.sites.records.variables import require_known
from secondsite.tables.reading import require_encoding_applies
from secondsite.tables.times import Times


def read_linked(
    table: StayTable, description: Description, wanted: Sequence[str], name: str, step: Step
) -> tuple[RawStays, Description]:
    """Return the stays, and the description with each variable's unit added.

    `wanted` are the columns of the stays' tables that subgroups and filters need.
    """
    if not isinstance(description.data, str | PathLike) or not Path(description.data).is_dir():
        raise InputError(f"{name} lists its tables, so data must be the folder that holds them.")
    description = _with_units(description, name)
    folder = Folder(Path(description.data), description.encoding)
    stays = StayTables(folder, table, description)
    dictionaries = (one.dictionary for one in description.measurements if one.dictionary)
    files = (table, *description.joins, *description.measurements, *dictionaries)
    require_encoding_applies((folder.source(f, optional=True) for f in files), folder.encoding)
    layout = description.published or "several tables"
    raw = RawStays(name, layout, stays.ids, stays.main.timeline(), [])
    raw.lines = stays.main.first_lines(len(stays.ids))
    stays.read_roles(raw)
    for role, times in () if description.has_time_unit else raw.stay_times.items():
        if role in ("start", "end"):
            require_unit(times, f"{name}: the stays' {role}")
    raw.stay_times = {role: times.as_dates() for role, times in raw.stay_times.items()}
    for setting in () if any(t.dated for t in raw.stay_times.values()) else ("zone", "day_first"):
        if getattr(description, setting) is not None:
            raise InputError(f"{name} has {setting}, but its stays have no dates. Remove it.")
    raw.stay_labels = stays.stay_labels()
    raw.attributes |= {column: stays.attribute(column) for column in wanted}
    static = stays.with_age(stays.static_readings())

    spans, readers = _spans(raw, stays, table), []
    for measured in description.measurements:  # a misspelled table is refused before any is read
        if (source := folder.source(measured, optional=measured.optional)) is None:
            stays.absent.append(measured)
        else:
            readers.append(MeasurementReader(folder, source, measured, stays, spans, step))
    _note_absent(name, stays)
    found = [collected(reader) for reader in readers]
    raw.dictionary = stays.entries()
    for account in (one.account for one in found):
        raw.dictionary += account.entries
        for message in account.notices:
            notice(message)
        for exclusion in account.exclusions:
            exclude(**vars(exclusion))
    known = [AGE, *table.variables, *(v for join in description.joins for v in join.variables)]
    known += (measured_names := [v for one in description.measurements for v in one.variables])
    known += [entry.column for entry in raw.dictionary if not entry.long]
    known += [ignored for one in found for ignored in one.account.ignored]
    require_known(description.ignore, known, name, "ignore")
    names = filter(description.uses, measured_names)
    _add_measurements(raw, gathered(names, found, description, step, name), stays.clock.unit)
    raw.readings += static
    return raw, description


def _with_units(description: Description, source: str) -> Description:
    """Give each variable whose items have units the first of those, unless it has its own."""
    units = dict(description.units)
    for table in description.measurements:
        fractions = {variable.casefold(): variable for variable in table.fractions}
        given = [(v, u) for _, v, u in table.listed_items() if v.casefold() not in fractions]
        for variable in fractions.values():  # a factor under [units] applies to the percentage
            if not isinstance(description.setting(units, variable), float):
                given.append((variable, "percent"))
        for variable, unit in given:
            if not unit or not description.uses(variable):
                continue
            declared = description.setting(units, variable) or units.setdefault(variable, unit)
            try:
                wanted = declared_conversion(variable, declared).new
                weighed = "/kg" * bool(table.weight and needs_weight(unit, wanted))
                declared_conversion(variable, f"{unit}{weighed} to {wanted}")
            except ValueError:
                if needs_weight(unit, str(declared)):
                    raise InputError(
                        f"{source}: {variable} needs each patient's weight to go from {unit} to "
                        f"{declared}. Name its column as weight, among its table's settings."
                    ) from None
                raise InputError(
                    f"{source}: {variable} cannot be converted from {unit} to {declared}. Make "
                    "those items a variable of their own, give it a factor under [units], and "
                    "merge the two under [rename]."
                ) from None
    return description.model_copy(update={"units": units})


def _spans(raw: RawStays, stays: StayTables, table: StayTable) -> Spans:
    """Return when the stays take place, and bring their ends forward to any time under `until`."""
    count, length = len(raw.ids), stays.description.length or np.inf
    spans = Spans(raw.stay_times.get("start"), np.full(count, np.inf), length)
    if not (end := raw.stay_times.get("end")):
        if table.until:  # or else only those who died would be known to have stayed so long
            raise InputError(f"{raw.name}: until needs the stays' end. Name it under [columns].")
        return spans
    hours = spans.since_start(end, slice(None), "The stays' end")
    for column, times in stays.early_ends(table):
        if np.isnan(times.hours).all():
            continue
        earlier = spans.since_start(times, slice(None), column)
        is_earlier = earlier < np.nan_to_num(hours, nan=np.inf)
        hours = np.where(is_earlier, earlier, hours)
        origin = spans.start.hours if spans.start and spans.start.dated == end.dated else 0
        end = replace(end, hours=np.where(is_earlier, origin + earlier, end.hours))
    raw.stay_times["end"] = end
    return replace(spans, end=np.where(np.isnan(hours), np.inf, hours))


def _note_absent(source: str, stays: StayTables) -> None:
    """Give one notice of the optional tables that are absent, and that would give variables."""
    uses = stays.description.uses
    lacking = [t for t in stays.absent if any(map(uses, t.variables)) or not t.is_shipped]
    names = dict.fromkeys(name for table in lacking for name in table.variables if uses(name))
    if lacking:
        lost = f", which would give {listed(names, 8)}" if names else ""
        notice(f"{source} has no table {listed(Path(t.file).name for t in lacking)}{lost}.")


def _add_measurements(
    raw: RawStays, variables: Iterable[tuple[Readings, np.ndarray, np.ndarray]], unit: float
) -> None:
    """Give the stays their readings, with all times on the clock of their start."""
    stay, hours, rows = [np.empty(0, np.uint32)], [np.empty(0)], 0
    for readings, its_stays, its_hours in variables:
        raw.readings.append(replace(readings, rows=slice(rows, rows := rows + len(its_stays))))
        stay.append(its_stays)
        hours.append(its_hours)
    if not rows:
        raise InputError(
            f"{raw.name} has no measurement within any stay. Check the tables under "
            "[[measurements]] in site.toml, with their items, times and time_unit."
        )
    owner = np.concatenate(stay)
    start = raw.stay_times.setdefault("start", Times(np.zeros(len(raw.ids)), unit=unit))
    times = replace(start, hours=np.concatenate(hours) + start.hours[owner])
    raw.timeline = Timeline(
        owner, times, lambda row: f"{raw.name}, stay {raw.ids[int(owner[row])]}", refuse_any
    )
    if empty := int((np.bincount(owner, minlength=len(raw.ids)) == 0).sum()):
        notice(
            f"{raw.name}: {empty:,} of {len(raw.ids):,} stay(s) have no measurement. Those whose "
            "end or length is known are kept, with their static values."
        )
