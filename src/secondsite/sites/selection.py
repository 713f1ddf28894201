"""Filter a hospital's stays, and cut them into sites by a column or by period."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, date, datetime
from itertools import pairwise
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

from secondsite.errors import InputError, listed
from secondsite.notices import exclude, notice
from secondsite.sites.places import PART_MARK
from secondsite.sites.records.description import Description
from secondsite.sites.records.large.deferred_errors import NothingLeft
from secondsite.sites.records.raw import RawStays
from secondsite.sites.records.settings import Bounds
from secondsite.sites.site import MAX_SITES, D, Site
from secondsite.tables.labels import canonical
from secondsite.tables.names import in_one_case

NO_SITE = "unknown"


def matches(cells: pl.Series, condition: Bounds | tuple[str, ...], source: str) -> np.ndarray:
    """Return a mask of the cells that pass a filter. It is an error if none does."""
    values = cells.drop_nulls().unique().sort()
    if not isinstance(condition, Bounds):
        wanted = set(map(canonical, condition))
        kept = cells.is_in([value for value in values if canonical(str(value)) in wanted])
    elif cells.dtype.is_numeric():
        kept = cells.is_between(condition.min, condition.max)
    else:
        raise InputError(
            f"{source}: the filter on {cells.name} has bounds, but it holds text. List its values."
        )
    if not kept.any():
        raise NothingLeft(
            f"{source}: the filter on {cells.name} leaves nothing. It holds {listed(values)}."
        )
    return kept.fill_null(False).to_numpy()


def chosen_stays(
    raw: RawStays, start_hours: np.ndarray, usable: np.ndarray, description: Description
) -> np.ndarray:
    """Return the (S,) mask of the stays that pass the description's filters and dates.

    A stay that is not `usable` has been counted as left out already.
    """
    passes = {
        f"the filter on {name}": matches(raw.attributes[name], condition, raw.name)
        for name, condition in description.filter.items()
    }
    if since := description.since:
        passes[f"before {since}"] = _starts(raw, start_hours) >= _hours(since, description.zone)
    if end := description.before:
        passes[f"on or after {end}"] = _starts(raw, start_hours) < _hours(end, description.zone)
    kept = np.ones(len(raw.ids), bool)
    for reason, passing in passes.items():
        exclude(raw.name, reason, (kept & usable & ~passing).sum(), raw.unit)
        kept &= passing
    if not kept.any():
        raise NothingLeft(f"{raw.name}: the filters leave no {raw.unit}. Widen them in site.toml.")
    if not kept.all():
        notice(f"{raw.name}: the filters leave out {(~kept).sum():,} {raw.unit}(s).")
    return kept


def site_of_stay(
    raw: RawStays, start_hours: np.ndarray, description: Description
) -> pl.Series | None:
    """Return the (S,) name of each stay's site, or None if the stays form a single site.

    The names are an Enum, whose order is the order in which the sites are visited.
    """
    if cuts := sorted(description.periods, key=lambda cut: _hours(cut, description.zone)):
        middle = [f"{start} to {end}" for start, end in pairwise(cuts)]
        names = pl.Series([f"before {cuts[0]}", *middle, f"from {cuts[-1]}"]).unique(
            maintain_order=True
        )
        edges = np.unique([_hours(cut, description.zone) for cut in cuts])
        return names.cast(pl.Enum(names)).gather(np.digitize(_starts(raw, start_hours), edges))
    return site_names(raw.attributes.get("site"), description.columns.site, raw.name)


def site_names(sites: pl.Series | None, column: str | None, source: str) -> pl.Series | None:
    """Turn a column of sites into an Enum of their names, or None if they form a single site.

    Names that differ only in letter case are one site. `column` is the name that the description
    gives for the column, if it gives one.
    """
    if sites is None or (sites.n_unique() == 1 and not column):
        return None
    sites = in_one_case(sites)
    names = sites.fill_null(NO_SITE).unique().sort()
    if len(names) > MAX_SITES:
        raise InputError(
            f"{source} has {len(names):,} sites; the limit is {MAX_SITES}. Check the site column."
        )
    return sites.fill_null(NO_SITE).cast(pl.Enum(names))


def cut_into_sites(whole: Site[D], kept: np.ndarray, parts: pl.Series | None) -> list[Site[D]]:
    """Return the units that are `kept`, as one site or as one for each name in `parts`."""
    if parts is None:
        return [_part(whole, kept)]
    found = [
        replace(site, name=name, source=f"{whole.source}{PART_MARK}{name}")
        for name, site in _halved(_part(whole, kept), parts.filter(kept))
    ]
    notice(f"{whole.name} is cut into {len(found)} site(s): {listed(s.name for s in found)}.")
    patients = pl.concat([s.data.patients.unique() for s in found])
    if crossing := patients.filter(patients.is_duplicated()).n_unique():
        notice(f"{whole.name}: {crossing:,} patient(s) are at more than one of those sites.")
    return found


def _halved(whole: Site[D], parts: pl.Series) -> Iterator[tuple[str, Site[D]]]:
    """Yield each name in `parts` with its units. Halving spares a pass over them all for each."""
    names = parts.unique().sort()
    if len(names) == 1:
        yield names[0], whole
        return
    first = parts.is_in(names[: len(names) // 2].implode()).to_numpy()
    for half in (first, ~first):
        yield from _halved(_part(whole, half), parts.filter(half))


def _part(whole: Site[D], chosen: np.ndarray) -> Site[D]:
    data = whole.data if chosen.all() else whole.data.select(chosen)
    split = None if whole.own_split is None else whole.own_split[chosen]
    return replace(whole, data=data, own_split=split)


def _starts(raw: RawStays, start_hours: np.ndarray) -> np.ndarray:
    """Return the (S,) date at which each stay begins, in hours since 1970."""
    start = raw.stay_times.get("start")
    if not (raw.timeline.times.dated or (start and start.dated)):
        raise InputError(
            f"{raw.name} has no dates for since, before or periods to use. "
            "Name the date at which each stay begins, as start under [columns]."
        )
    return start.hours if start else start_hours


def _hours(when: date, zone: str | None) -> float:
    """Return a date in hours since 1970. One without a zone is taken to be in `zone`, or in UTC."""
    stamp = when if isinstance(when, datetime) else datetime(when.year, when.month, when.day)
    return (
        stamp.replace(tzinfo=stamp.tzinfo or (ZoneInfo(zone) if zone else UTC)).timestamp() / 3600
    )
