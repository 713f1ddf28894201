"""Read a path, a data frame or a description into sites of stays on a grid of time steps."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from secondsite.data import splits
from secondsite.data.examples.simulated_stays import ID_PREFIX
from secondsite.data.photos.description import ImageDescription
from secondsite.data.places import description_file, named_sites, place_name
from secondsite.data.selection import chosen_stays, cut_into_sites, site_of_stay
from secondsite.data.site import Site
from secondsite.data.stays.cohort_table import stays_class
from secondsite.data.stays.description import Description, read_description
from secondsite.data.stays.grid import Grid, make_grid
from secondsite.data.stays.grid_notices import note_dates_alone
from secondsite.data.stays.large.cache import cached
from secondsite.data.stays.large.preparing import UncutSite
from secondsite.data.stays.large.shards import is_large
from secondsite.data.stays.layouts.physionet2019 import CLOCK
from secondsite.data.stays.layouts.recognise import named_tables, read_raw_stays
from secondsite.data.stays.linked.databases import with_database
from secondsite.data.stays.linked.reading import read_linked
from secondsite.data.stays.outcomes import labels_on
from secondsite.data.stays.raw import RawStays
from secondsite.data.stays.stays import LEVEL_MARK, Clock, Stays, Target, offsets_of
from secondsite.data.stays.variables import prepared, require_known
from secondsite.errors import InputError
from secondsite.notices import notice


@dataclass
class StayReader:
    """Reads the sites of a run one after another, and gives them all the same length of step."""

    positive: str | None = None
    by: Sequence[str] = ()
    step: float | None = None  # the model's, or else the first site's
    known: Collection[str] = ()  # the model's variables, and those of the sites so far
    target: Target | None = None  # how the model's training labels were given
    _timed: bool | None = None  # whether the sites so far follow stays over time
    _read: dict[Path, list[Site[Stays]]] = field(default_factory=dict)

    def __call__(self, source: Any) -> list[Site[Stays]]:
        if isinstance(source, ImageDescription):
            raise InputError("This site is one of photographs, where one of stays is needed.")
        if not isinstance(source, str | PathLike):
            given = source if isinstance(source, Description) else Description(data=source)
            return self._sites(given, place_name(given.data), None)
        return named_sites(
            source, self._read, lambda at: self._sites(_described(at), place_name(at), str(at))
        )

    def card_fields(self, development: Sequence[Site[Stays]]) -> dict[str, Any]:
        """Return the step and the kind of outcome, which every development site must share."""
        target = self.target or development[0].data.target
        for site in development:
            if site.data.target.kind != target.kind:
                raise InputError(
                    f"{site.source} gives {site.data.target.words}, but the model learns "
                    f"{target.words}. Give every site the same kind of outcome."
                )
        return {"step": self.step if target.timed else None, "target": target}

    def _sites(self, description: Description, name: str, source: str | None) -> list[Site[Stays]]:
        """Read the sites of one description. A large table is read in shards, through a cache."""
        description, name = with_database(description), description.name or name
        source = source or name
        if description.step and self.step and not np.isclose(description.step, self.step):
            raise InputError(
                f"{source} asks for steps of {description.step:g} hours, but the model's are "
                f"{self.step:g}. Give every site the same step, or none."
            )
        description.note_bare_durations(name)
        step = self.step = self.step or description.step or 1.0
        if self.positive is not None and description.positive is None:
            description = description.model_copy(update={"positive": self.positive})
        description = description.beside(self.known)
        if not description.stays and is_large(tables := named_tables(description)):
            levels = sorted(own for own in self.known if LEVEL_MARK in own)
            whole, parts = cached(
                tables, [name, step, self.by, levels], partial(self._shard, name, source, step)
            )
            whole, kept = replace(whole, name=name, source=source), np.ones(len(whole.data), bool)
        else:
            whole, kept, parts, _ = self._whole(name, source, step, description)
        self._require_alike(whole)
        self.known = {*self.known, *whole.data.measured_variables}
        return cut_into_sites(whole, kept, parts)

    def _require_alike(self, site: Site[Stays]) -> None:
        """Refuse a cohort table among time series, and a time series among cohort tables."""
        timed = site.data.target.timed
        wanted = self.target.timed if self.target else self._timed
        others = "the model learned from" if self.target else "the sites before it are"
        if wanted and not timed:
            raise InputError(
                f"{site.source} has no column 'time', but {others} stays over time. Name its time "
                "in a site.toml, as time under [columns]."
            )
        if timed and wanted is False:
            raise InputError(
                f"{site.source} follows stays over time, but {others} cohort tables. Give it a "
                "row for each patient, and list any time under ignore in site.toml."
            )
        self._timed = timed

    def _whole(
        self, name: str, source: str, step: float, description: Description
    ) -> tuple[Site[Stays], np.ndarray, pl.Series | None, pl.Series | None]:
        """Read all the stays of a description, before any is filtered out.

        The result also has the mask of the stays that the filters keep, the name of each stay's
        site, and the data's own column of sites.
        """
        wanted = [*self.by, *description.filter]
        if description.stays:
            raw, description = read_linked(description.stays, description, wanted, name, step)
        else:
            raw, description = read_raw_stays(description, wanted, self.known)
        raw.name = name
        grid = make_grid(raw, step, description.length, chosen=bool(description.step))
        stays, present = _stays(grid, description, self.by), np.diff(grid.offsets) > 0
        kept = chosen_stays(raw, grid.start_hours, present, description)[present]
        own_split = _own_split(raw, stays, present)
        simulated = description.simulated or stays.ids.str.starts_with(ID_PREFIX).any()
        whole = Site(name, source, stays, simulated, own_split, raw.layout)
        both = site_of_stay(raw, grid.start_hours, description), raw.attributes.get("site")
        parts, column = (None if own is None else own.filter(present) for own in both)
        return whole, kept, parts, column

    def _shard(self, name: str, source: str, step: float, description: Description) -> UncutSite:
        """Read one shard, and return the stays that the filters keep, with each one's site."""
        whole, kept, parts, column = self._whole(name, source, step, description)
        sites = parts if description.periods else column
        return cut_into_sites(whole, kept, None)[0], None if sites is None else sites.filter(kept)


def _described(path: Path) -> Description:
    file = description_file(path)
    return read_description(file) if file else Description(data=path)


def _stays(grid: Grid, description: Description, by: Sequence[str]) -> Stays:
    """Fill the grid with values and labels, and leave out the stays that have no step."""
    raw, lengths, times = grid.raw, np.diff(grid.offsets), grid.raw.timeline.times
    present = lengths > 0
    readings, raw.readings = prepared(raw.readings, description, raw.name), []
    if not readings:
        raise InputError(f"{raw.name} has no variables. Add a column for each measurement.")
    variables, values = grid.values(readings)
    note_dates_alone(grid, readings, description.zone)
    for column in (values[:, at] for at, name in enumerate(variables) if name.upper() == CLOCK):
        if (np.isnan(column) | (column == grid.time)).all():  # count hours with no row too
            column[:] = grid.time
    labels = labels_on(grid, description)
    stems = {name: name.partition(LEVEL_MARK)[0] for name in variables}
    require_known(description.treatments, list(stems.values()), raw.name, "treatments")
    given = {name.casefold() for name in description.treatments}
    patients = raw.attributes.get("patient", raw.ids)
    if unowned := patients.filter(present).null_count():
        notice(f"{raw.name}: {unowned:,} stay(s) name no patient, so each counts as its own.")
    groups = {raw.attributes[name].name: raw.attributes[name].filter(present) for name in by}
    return stays_class(labels.target)(
        raw.ids.filter(present),
        patients.fill_null("stay " + raw.ids).filter(present),
        offsets_of(lengths[present]),
        grid.time,
        labels.values,
        values,
        variables,
        frozenset(name for name in variables if stems[name].casefold() in given),
        pl.DataFrame(groups),
        labels.target,
        Clock(grid.step, times.unit, times.dated, times.zoned),
        grid.start_hours[present],
        labels.cutoffs[present],
        long=not raw.one_row_per_time,
        too_short=labels.too_short[present],
    )


def _own_split(raw: RawStays, stays: Stays, present: np.ndarray) -> np.ndarray | None:
    if "split" not in raw.attributes:
        return None
    return splits.own_split(raw.name, stays.patients, raw.attributes["split"].filter(present))
