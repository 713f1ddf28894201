"""From a path, a frame or a description to sites of stays on their grid."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from secondsite.data import splits
from secondsite.data.description import DESCRIPTION_FILE, Description, read_description
from secondsite.data.export import Export
from secondsite.data.grid import Grid, lay_grid
from secondsite.data.layouts.physionet2019 import CLOCK
from secondsite.data.layouts.recognise import read_export
from secondsite.data.outcomes import labels_on
from secondsite.data.selection import chosen_stays, site_of_stay
from secondsite.data.simulator import ID_PREFIX
from secondsite.data.site import Site, site_name
from secondsite.data.stays import LEVEL_MARK, Clock, Stays, offsets_of
from secondsite.data.variables import prepared, require_known
from secondsite.errors import InputError, listed, suggestion
from secondsite.notices import notice

PART_MARK = "#"  # export.toml#north is one of the sites that an export is cut into


@dataclass
class StayReader:
    """Reads a run's sites one after another, all on one step."""

    positive: str | None = None
    by: Sequence[str] = ()
    step: float | None = None  # the model's, or else the first site's
    known: Collection[str] = ()  # the model's variables, and those of the sites so far
    _read: dict[Path, list[Site[Stays]]] = field(default_factory=dict)

    def __call__(self, source: Any) -> list[Site[Stays]]:
        if not isinstance(source, str | PathLike):
            given = source if isinstance(source, Description) else Description(data=source)
            on_disk = isinstance(given.data, str | PathLike)
            return self._sites(given, site_name(Path(given.data)) if on_disk else "site", None)
        path, part = Path(source), None
        if not path.exists() and PART_MARK in str(source):
            whole, _, part = str(source).rpartition(PART_MARK)
            path = Path(whole)
        if path not in self._read:
            self._read[path] = self._sites(*_described(path), str(path))
        sites = self._read[path]
        if part is not None and not (
            sites := [s for s in sites if s.name.casefold() == part.casefold()]
        ):
            hint = suggestion(part, (site.name for site in self._read[path]))
            raise InputError(f"{path} has no site {part!r}. {hint}")
        return sites

    def _sites(self, description: Description, name: str, source: str | None) -> list[Site[Stays]]:
        name = description.name or name
        source = source or name
        if description.step and self.step and not np.isclose(description.step, self.step):
            raise InputError(
                f"{source} asks for steps of {description.step:g} hours, but the model's are "
                f"{self.step:g}. Give every site the same step, or none."
            )
        step = self.step = self.step or description.step or 1.0
        if self.positive is not None and description.positive is None:
            description = description.model_copy(update={"positive": self.positive})
        export, description = read_export(description, [*self.by, *description.filter], self.known)
        export.name = name
        grid = lay_grid(export, step, description.length)
        stays, present = _stays(grid, description, self.by), np.diff(grid.offsets) > 0
        self.known = {*self.known, *stays.variables}

        kept = chosen_stays(export, grid.origins, description)[present]
        own_split = _own_split(export, stays, present)
        simulated = description.simulated or stays.ids.str.starts_with(ID_PREFIX).any()

        def site(name: str, source: str, chosen: np.ndarray) -> Site[Stays]:
            data = stays if chosen.all() else stays.select(chosen)
            split = None if own_split is None else own_split[chosen]
            return Site(name, source, data, simulated, split, export.layout)

        if (parts := site_of_stay(export, grid.origins, description)) is None:
            return [site(name, source, kept)]
        parts = parts.filter(present)
        found = [
            site(part, f"{source}{PART_MARK}{part}", kept & (parts == part).to_numpy())
            for part in parts.filter(kept).unique().sort()
        ]
        notice(f"{name} is cut into {len(found)} site(s): {listed(s.name for s in found)}.")
        if (
            crossing := pl.concat([s.data.patients.unique() for s in found])
            .value_counts(name="\0")["\0"]
            .gt(1)
            .sum()
        ):
            notice(f"{name}: {crossing:,} patient(s) have stays at more than one of those sites.")
        return found


def _described(path: Path) -> tuple[Description, str]:
    """How to read a path, and the name of its site unless the description gives one."""
    if (path / DESCRIPTION_FILE).is_file():
        return read_description(path / DESCRIPTION_FILE), site_name(path)
    if path.suffix.lower() == ".toml":
        return read_description(path), site_name(
            path.parent if path.name == DESCRIPTION_FILE else path
        )
    return Description(data=path), site_name(path)


def _stays(grid: Grid, description: Description, by: Sequence[str]) -> Stays:
    export, lengths, times = grid.export, np.diff(grid.offsets), grid.export.timeline.times
    present = lengths > 0
    readings, export.readings = prepared(export.readings, description, export.name), []
    if not readings:
        raise InputError(f"{export.name} has no variables. Add a column for each measurement.")
    variables, values = grid.values(readings)
    for column in (values[:, at] for at, name in enumerate(variables) if name.upper() == CLOCK):
        if (np.isnan(column) | (column == grid.time)).all():  # it runs on where a row is absent
            column[:] = grid.time
    labels = labels_on(grid, description)
    stems = {name: name.partition(LEVEL_MARK)[0] for name in variables}
    require_known(description.treatments, list(stems.values()), export.name, "treatments")
    given = {name.casefold() for name in description.treatments}
    patients = export.facts.get("patient", export.ids)
    if unowned := patients.filter(present).null_count():
        notice(f"{export.name}: {unowned:,} stay(s) name no patient, so each counts as one.")
    groups = {export.facts[name].name: export.facts[name].filter(present) for name in by}
    return Stays(
        export.ids.filter(present),
        patients.fill_null("stay " + export.ids).filter(present),
        offsets_of(lengths[present]),
        grid.time,
        labels.values,
        values,
        variables,
        frozenset(name for name in variables if stems[name].casefold() in given),
        pl.DataFrame(groups),
        labels.target,
        Clock(grid.step, times.unit, times.dated, times.zoned),
        grid.origins[present],
        labels.cutoffs[present],
    )


def _own_split(export: Export, stays: Stays, present: np.ndarray) -> np.ndarray | None:
    if "split" not in export.facts:
        return None
    return splits.own_split(export.name, stays.patients, export.facts["split"].filter(present))
