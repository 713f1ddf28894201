"""Read the tables that a description lists into raw stays."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np

from secondsite.errors import InputError, listed
from secondsite.notices import notice
from secondsite.sites.records.description import Description
from secondsite.sites.records.linked.collecting import Collector
from secondsite.sites.records.linked.measurements import MeasurementReader, Spans
from secondsite.sites.records.linked.settings import StayTable
from secondsite.sites.records.linked.tables import Folder, StayTables
from secondsite.sites.records.raw import RawStays, Timeline, refuse_any
from secondsite.sites.records.stays import Step
from secondsite.sites.records.units import declared_conversion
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
    stays, collector = StayTables(folder, table, description), Collector(description, step)
    layout = description.published or "several tables"
    raw = RawStays(name, layout, stays.ids, stays.main.timeline(), [])
    stays.read_roles(raw)
    raw.stay_times = {role: times.as_dates() for role, times in raw.stay_times.items()}
    raw.stay_labels = stays.stay_labels()
    raw.attributes |= {column: stays.attribute(column) for column in wanted}
    static = stays.with_age(stays.static_readings())

    spans = _spans(raw, description)
    sources = []
    for measured in description.measurements:  # a misspelled table is refused before any is read
        lost = f", which would give {listed(measured.variables, 8)}" if measured.variables else ""
        sources.append(folder.source(measured.file, optional=measured.optional, lost=lost))
        for variable in filter(description.uses, measured.variables):
            collector.number(variable)
    readers = [
        MeasurementReader(folder, source, measured, stays, spans, collector)
        for measured, source in zip(description.measurements, sources, strict=True)
        if source is not None
    ]
    for reader in readers:
        reader.read()
    _add_measurements(raw, collector, stays.clock.unit)
    raw.readings += static
    return raw, description


def _with_units(description: Description, source: str) -> Description:
    """Give each variable whose items have units the first of those, unless it has its own."""
    units = dict(description.units)
    for table in description.measurements:
        for _, variable, unit in table.listed_items():
            if not unit or not description.uses(variable):
                continue
            declared = description.setting(units, variable) or units.setdefault(variable, unit)
            try:
                declared_conversion(
                    variable, f"{unit} to {declared_conversion(variable, declared).new}"
                )
            except ValueError:
                raise InputError(
                    f"{source}: {variable} cannot be converted from {unit} to {declared}. Make "
                    "those items a variable of their own, give it a factor under [units], and "
                    "merge the two under [rename]."
                ) from None
    return description.model_copy(update={"units": units})


def _spans(raw: RawStays, description: Description) -> Spans:
    count = len(raw.ids)
    spans = Spans(raw.stay_times.get("start"), np.full(count, np.inf), description.length or np.inf)
    if end := raw.stay_times.get("end"):
        hours = spans.since_start(end, slice(None), "The stays' end")
        spans = replace(spans, end=np.where(np.isnan(hours), np.inf, hours))
    return spans


def _add_measurements(raw: RawStays, collector: Collector, unit: float) -> None:
    """Give the stays their readings, with all times on the clock of their start."""
    stay, hours, rows = [np.empty(0, np.uint32)], [np.empty(0)], 0
    for readings, its_stays, its_hours in collector.readings(raw.name):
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
