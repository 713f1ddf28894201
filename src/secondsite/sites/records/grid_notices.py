"""Tell of what is lost or looks wrong when a site's rows are put on a grid of time steps."""

import json
from typing import TYPE_CHECKING

import numpy as np

from secondsite.notices import exclude, notice
from secondsite.sites.records.raw import RawStays, Readings
from secondsite.sites.records.stays import LEVEL_MARK
from secondsite.tables.times import at_midnight, local_hours, note_midnights

if TYPE_CHECKING:
    from secondsite.sites.records.grid import Grid

LONG_GAP = 1_000  # a gap of more steps than this probably comes from a wrong date


def note_dropped_doses(
    raw: RawStays, readings: list[Readings], cells: np.ndarray, kept: np.ndarray
) -> None:
    """Give a notice if a step keeps only the last of several doses."""
    doses = [one for one in readings if one.dose and not (one.amount or one.static)]
    doses = [one for one in doses if not np.isin(np.nan_to_num(one.values), (0, 1)).all()]
    given = sum(np.count_nonzero(np.nan_to_num(one.values)[cells[one.rows] >= 0]) for one in doses)
    if doses and (dropped := given - np.count_nonzero(np.nan_to_num(kept))) > 0:
        notice(
            f"{raw.name}: {dropped:,} value(s) of {doses[0].name} are dropped, since each "
            "step keeps only its last. If they are amounts and not rates, have them added up: "
            f"amounts = [{json.dumps(doses[0].name, ensure_ascii=False)}] in site.toml."
        )


def note_dates_alone(grid: "Grid", readings: list[Readings], zone: str | None) -> None:
    """Give a notice of the variables whose times seem to have no time of day, in `zone`."""
    raw = grid.raw
    times = raw.timeline.times.as_dates()
    if not times.dated or grid.step >= 24:
        return
    hours = local_hours(times.hours, zone) if zone else times.hours
    if not (hours % 24 == 0).any():
        return
    timed = (one for one in readings if not one.static)
    alone = (o for o in timed if at_midnight(hours[o.rows][~np.isnan(o.values)]))
    note_midnights(raw.name, list(dict.fromkeys(o.name.partition(LEVEL_MARK)[0] for o in alone)))


def note_outside(grid: "Grid", cells: np.ndarray) -> None:
    """Give notices of the rows that lie outside their stays."""
    raw = grid.raw
    name, inside = raw.name, cells[cells >= 0]
    if outside := len(cells) - len(inside):
        notice(
            f"{name}: {outside:,} row(s) lie before the start or after the end of their "
            f"{raw.unit}, and are left out."
        )
        exclude(name, f"a time outside the {raw.unit}", outside, "row")
        stay, count = raw.timeline.stay, len(grid.first)
        kept, lost = (np.bincount(stay[rows], minlength=count) for rows in (cells >= 0, cells < 0))
        if lonely := ((kept == 1) & (lost > 1)).sum():
            notice(
                f"{name}: {lonely:,} {raw.unit}(s) keep one row only. Check whether "
                "the date of that row is wrong."
            )


def note_empty_steps(grid: "Grid", filled: np.ndarray) -> None:
    """Give notices of steps with no row, and of gaps that suggest wrong times."""
    raw, name = grid.raw, grid.raw.name
    if raw.one_row_per_time and not filled.all():
        notice(
            f"{name}: {(~filled).sum():,} time steps have no row, and count as nothing measured."
        )
    if (gaps := (np.diff(np.flatnonzero(filled)) > LONG_GAP).sum()) and np.isinf(
        grid.limits[1]
    ).all():
        notice(
            f"{name}: {gaps:,} gap(s) of over {LONG_GAP:,} steps lie within stays. "
            "Check their dates."
        )
    elif filled.mean() < 0.05 and not raw.timeline.times.dated:
        notice(f"{name}: under 5% of the steps have a row. If time is not in hours, set time_unit.")
