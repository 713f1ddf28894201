"""Read a path, a data frame or a description into sites of stays, on a grid or by visit."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime
from functools import partial
from itertools import chain, pairwise
from os import PathLike
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

from secondsite.disclosure import Limits
from secondsite.errors import InputError, listed
from secondsite.notices import exclude, notice
from secondsite.sites import splits
from secondsite.sites.photos.description import ImageDescription
from secondsite.sites.records.cohorts import stays_class
from secondsite.sites.records.description import Description, read_description
from secondsite.sites.records.dictionary import RATE, Declared, Entry, how_given, merged_entries
from secondsite.sites.records.grid import Grid, make_grid, with_dates_at_days_end
from secondsite.sites.records.layouts.physionet import CLOCK
from secondsite.sites.records.layouts.recognise import named_tables, read_raw_stays
from secondsite.sites.records.levels import Level, variable_of
from secondsite.sites.records.linked.databases import with_database
from secondsite.sites.records.linked.reading import read_linked
from secondsite.sites.records.outcomes import (
    labels_on,
    prediction_times,
    unstated_time,
    with_horizon,
)
from secondsite.sites.records.rates import fill_rates
from secondsite.sites.records.raw import RawStays
from secondsite.sites.records.shards import Tallied, UncutSite, cached, is_large
from secondsite.sites.records.stays import VISIT, Clock, Stays, Step, Target, offsets_of
from secondsite.sites.records.variables import prepared
from secondsite.sites.records.visit_grid import (
    are_visits,
    make_visit_grid,
    patients_of_eyes,
    photos_on,
    require_dense,
)
from secondsite.sites.records.visits import GAP_VARIABLE, Visits
from secondsite.sites.selection import (
    PERIOD_MARK,
    NothingLeft,
    cut_into_sites,
    description_file,
    matches,
    named_sites,
    note_absent,
    place_name,
    require_site,
    site_names,
)
from secondsite.sites.site import LANDMARK, SIMULATED_ID, START, Site
from secondsite.sites.sources import with_its_sheet
from secondsite.tables.durations import UNITS
from secondsite.tables.reading import require_encoding_applies, require_sheet_applies


@dataclass
class StayReader:
    """Reads the sites of a run one after another, and gives them all the same kind of step."""

    positive: str | None = None
    by: Sequence[str] = ()
    step: Step | None = None  # the model's, or else the first site's
    known: Collection[str] = ()  # the model's variables, and those of the sites so far
    target: Target | None = None  # how the model's training labels were given
    dictionary: Sequence[Entry] = ()  # the model's
    declared: Declared = Declared()  # noqa: RUF009
    published: bool = False  # whether the model is an equation that none of our readers has shaped
    _entries: tuple[Entry, ...] = ()  # of the sites so far
    _treatments: tuple[Entry, ...] = ()  # of the sites so far, renamed ones too
    _timed: bool | None = None  # whether the sites so far follow stays over time
    _followed: Target | None = None  # the model's outcome or the first site's, if it has follow-up
    _read: dict[Path, list[Site[Stays]]] = field(default_factory=dict)

    def __call__(self, source: Any) -> list[Site[Stays]]:
        require_site(source)
        if isinstance(source, ImageDescription):
            raise InputError("This site is one of photographs, where one of stays is needed.")
        if not isinstance(source, str | PathLike):
            given = source if isinstance(source, Description) else Description(data=source)
            return self._sites(given, place_name(given.data), None)
        return named_sites(
            source,
            self._read,
            lambda at: self._sites(with_its_sheet(_described(at), source), place_name(at), str(at)),
        )

    def card_fields(self, development: Sequence[Site[Stays]]) -> dict[str, Any]:
        """Return the step and the kind of outcome, which every development site must share."""
        target = self.target or development[0].data.target
        both = ", with follow_up" if target.horizon else ""
        for site in development:
            at_site = site.data.target
            if at_site.competing and not target.competing and at_site.horizon and target.horizon:
                raise InputError(
                    f"{site.source} has a competing event, but the model has none. Give competing "
                    "in the site.toml of the first site too."
                )
            if (at_site.kind, bool(at_site.horizon)) != (target.kind, bool(target.horizon)):
                raise InputError(
                    f"{site.source} gives {site.data.target.words}, but the model learns "
                    f"{target.words}. Give every site the same kind of outcome{both}."
                )
        entries = merged_entries([*self.dictionary, *_publishable(development)])
        return {
            "step": self.step if target.timed else None,
            "target": target,
            "dictionary": entries,
        }

    def _sites(self, description: Description, name: str, source: str | None) -> list[Site[Stays]]:
        """Read the sites of one description. A large table is read in shards, through a cache."""
        given = how_given(
            () if self.published else self.known, (*self.dictionary, *self._treatments)
        )
        description, name = with_database(description, given), description.name or name
        source, description = source or name, description.with_declared(self.declared)
        if self.target and self.target.horizon:
            self._followed = self.target
        if self.published:
            description = description.for_published()
        if self._followed:
            description = description.following(self._followed)
        self._agree_on_step(VISIT if description.images else description.step, source)
        if self.step == VISIT:
            description = description.model_copy(update={"step": VISIT})
        known_entries = [*self.dictionary, *self._entries]
        description = description.with_positive(self.positive).beside(self.known, known_entries)
        description = description.with_given(given)
        tables = None if description.stays or description.images else named_tables(description)
        named = tables or description
        require_encoding_applies((named.data, named.static, named.outcomes), named.encoding)
        if tables and is_large(tables):
            require_sheet_applies(tables.data, tables.sheet_of("data"))
            settings = [name, self.step, self.by, self._followed]
            settings += [sorted(self.known)] * self.published
            settings += map(
                sorted, filter(None, (self.declared.predictors, self.declared.categorical))
            )
            read = cached(tables, settings, partial(self._shard, name, source))
            self.step = read.site.data.clock.step
        else:
            read = self._whole(name, source, description)
        whole = replace(read.site, name=name, source=source)
        listed_names = {n for name in description.predictors for n in description.names_of(name)}
        rates = frozenset(e.variable.casefold() for e in whole.dictionary if e.given == RATE)
        data = replace(whole.data, limits=description.limits, rates=rates)
        whole = replace(whole, data=data, predictors=frozenset(listed_names))
        whole = replace(whole, unstated_time=unstated_time(source, data, description, self.target))
        self._require_alike(whole)
        if whole.data.target.horizon:
            self._followed = self._followed or whole.data.target
        self.known = {*self.known, *whole.data.measured_variables}
        # A new name is a site's own matter within a run, and is replayed only by a stored model.
        unrenamed = (
            e for e in whole.dictionary if e.variable.casefold() in ("", e.column.casefold())
        )
        self._entries = merged_entries([*self._entries, *unrenamed])
        self._treatments += tuple(entry for entry in whole.dictionary if entry.given)
        return cut_into_sites(whole, read.kept, _site_of_stay(read.cuts, description, name))

    def _agree_on_step(self, asked: Step | None, source: str) -> None:
        """Take on the step that a site asks for, and refuse one that is not the model's."""
        agreed = self.step = self.step or asked
        if not (agreed and asked) or agreed == asked:
            return
        if agreed == VISIT or asked == VISIT or not np.isclose(agreed, asked):
            one, other = ("visits" if s == VISIT else f"{s:g} hours" for s in (asked, agreed))
            raise InputError(
                f"{source} asks for steps of {one}, but the model's are {other}. Give every site "
                "the same step, or none."
            )

    def _grid(self, raw: RawStays, description: Description) -> Grid:
        """Lay out a site's steps. A first site that names none has hours, or visits if sparse."""
        if guessed := self.step is None:
            self.step = VISIT if are_visits(raw, description.length) else 1.0
        if self.step == VISIT:
            if not raw.timed:  # it is refused once it has been read, beside the other sites
                return make_grid(raw, 1.0, None)
            raw.visits = True
            return make_visit_grid(raw, description)
        for text in raw.grid_notices:
            notice(text)
        if not (guessed or description.step or description.length):
            require_dense(raw, self.step)
        return make_grid(raw, self.step, description.length)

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

    def _whole(self, name: str, source: str, description: Description) -> UncutSite:
        """Read all the stays of a description, before any is filtered out."""
        wanted = [*self.by, *description.filter]
        if description.stays:
            step = self.step = self.step or 1.0  # its values are thinned out as they are read
            raw, description = read_linked(description.stays, description, wanted, name, step)
        else:
            raw, description = read_raw_stays(description, wanted, self.known)
        raw.name = name
        description = with_horizon(description, raw)
        description.require_clear_durations(name)
        grid = self._grid(raw, description)
        if raw.visits:
            description = description.model_copy(update={"step": VISIT})
        tallies = [Tallied(r.table, r.name, r.tally, r.type) for r in raw.readings if r.type]
        stays, present = _stays(grid, description, self.by), np.diff(grid.offsets) > 0
        if isinstance(stays, Visits):
            stays = replace(stays, photos=photos_on(grid, description, source))
        kept = chosen_stays(raw, grid.start_hours, present, description)[present]
        split = _given_split(raw, stays, present)
        simulated = description.simulated or stays.ids.str.starts_with(SIMULATED_ID).any()
        whole = Site(name, source, stays, simulated, split, raw.layout, tuple(raw.dictionary))
        lines = None if raw.lines is None else raw.lines[present]
        whole = replace(whole, lines=lines, likely_codes=raw.likely_codes)
        cuts = {"period": _periods(raw, grid.start_hours, description)}
        cuts["site"] = raw.attributes.get("site")
        found = {key: names.filter(present) for key, names in cuts.items() if names is not None}
        return UncutSite(whole, kept, found, tallies)

    def _shard(self, name: str, source: str, description: Description) -> UncutSite:
        """Read one shard, and return only the stays that the filters keep."""
        read = self._whole(name, source, description)
        site, kept = cut_into_sites(read.site, read.kept, None)[0], read.kept
        cuts = {key: names.filter(kept) for key, names in read.cuts.items()}
        return UncutSite(site, kept[kept], cuts, read.tallies)


def _publishable(sites: Sequence[Site[Stays]]) -> list[Entry]:
    """Return the sites' entries, less any level or name from a cell that few patients have."""
    limits = Limits.strictest(site.data.limits for site in sites)
    limit = max(limits.min_patients, limits.min_cell_count)

    def is_common(name: str) -> bool:
        patients = 0
        for stays in (site.data for site in sites):
            if patients < limit and (at := stays.columns([name])[0]) >= 0:
                values = stays.column(at)
                rows = values > 0 if isinstance(name, Level) else ~np.isnan(values)
                stay = np.logical_or.reduceat(rows, stays.offsets[:-1])
                patients += stays.patients.filter(stay).n_unique()
        return patients >= limit

    each = {id(site.dictionary): site.dictionary for site in sites}  # an export's sites share one
    found = []
    for entry in merged_entries(chain(*each.values())):
        levels = {k: v for k, v in entry.levels.items() if is_common(Level(entry.variable, v))}
        named = not entry.long or entry.has_role or entry.given  # by a header or in site.toml
        if named or levels or is_common(entry.variable):
            found.append(replace(entry, levels=levels))
    return found


def _described(path: Path) -> Description:
    file = description_file(path)
    return read_description(file) if file else Description(data=path)


def _stays(grid: Grid, description: Description, by: Sequence[str]) -> Stays:
    """Fill the grid with values and labels, and leave out the stays that have no step."""
    raw, lengths, times = grid.raw, np.diff(grid.offsets), grid.raw.timeline.times
    present = lengths > 0
    (readings, entries), raw.readings = prepared(raw, description), []
    raw.dictionary = list({entry.key: entry for entry in (*raw.dictionary, *entries)}.values())
    for key in () if raw.timed else ("amounts", "rates"):
        if getattr(description, key):
            raise InputError(f"{raw.name} has no times, so it has no use for {key}. Remove that.")
    if not readings and not description.images:
        if description.is_for_published:
            columns = (entry.column for entry in raw.dictionary if not entry.has_role)
            raise InputError(
                f"{raw.name} has none of the equation's variables, but {listed(columns, 10)}. To "
                "give a column the equation's name, use [rename] in site.toml."
            )
        left_out = (f"{e.column} ({e.reason})" for e in entries)
        raise InputError(
            f"{raw.name} has no variables. Add a column for each measurement."
            + f" These are left out: {listed(left_out, 4, 100)}." * bool(entries)
        )
    if not description.stays:  # the dates of linked tables are moved as those are read
        readings = with_dates_at_days_end(raw, readings, description.zone)
    variables, values = grid.values(readings)
    if raw.timed:
        fill_rates(grid, variables, values, description)
    if raw.visits:
        variables, values = _with_gaps(grid, variables, values)
    for column in (values[:, at] for at, name in enumerate(variables) if name.upper() == CLOCK):
        if (np.isnan(column) | (column == grid.time)).all():  # count hours with no row too
            column[:] = grid.time
    labels = labels_on(grid, description)
    stems = {name: variable_of(name) for name in variables}
    given = {description.new_name(name).casefold() for name in description.treatments}
    given |= {entry.variable.casefold() for entry in raw.dictionary if entry.given}
    patients = raw.attributes.get("patient")
    if patients is None:
        patients = patients_of_eyes(raw) if raw.visits else raw.ids
    if unowned := patients.filter(present).null_count():
        notice(f"{raw.name}: {unowned:,} {raw.unit}(s) name no patient, so each counts as its own.")
    groups = {raw.attributes[name].name: raw.attributes[name].filter(present) for name in by}
    if START in by and raw.visits and labels.target.kind == "stay" and labels.target.horizon:
        groups[LANDMARK] = pl.Series(prediction_times(grid, description.at)[0][present])
    step: Step = VISIT if raw.visits else grid.step
    named_unit = description.time_unit if description.has_time_unit else ""
    target = labels.target  # with the word for the event, by which a page or an export names it
    target = target if target.horizon else replace(target, positive=description.positive)
    return stays_class(target, step)(
        raw.ids.filter(present),
        patients.fill_null("stay " + raw.ids).filter(present),
        offsets_of(lengths[present]),
        grid.time,
        labels.values,
        values,
        variables,
        frozenset(name for name in variables if stems[name].casefold() in given),
        pl.DataFrame(groups),
        target,
        Clock(step, times.unit, times.dated, times.zoned, named_unit),
        grid.start_hours[present],
        labels.cutoffs[present],
        long=not raw.one_row_per_time,
        too_short=labels.too_short[present],
        follow_up=labels.follow_up,
    )


def _with_gaps(
    grid: Grid, variables: tuple[str, ...], values: np.ndarray
) -> tuple[tuple[str, ...], np.ndarray]:
    """Add the years since the last visit to the variables, unless the site has them."""
    if GAP_VARIABLE in map(str.casefold, variables):
        return variables, values
    years = np.diff(grid.time, prepend=0) / UNITS["years"]
    years[grid.offsets[:-1][np.diff(grid.offsets) > 0]] = np.nan
    return (*variables, GAP_VARIABLE), np.column_stack([values, years.astype(np.float32)])


def _given_split(raw: RawStays, stays: Stays, present: np.ndarray) -> np.ndarray | None:
    if "split" not in raw.attributes:
        return None
    return splits.given_split(raw.name, stays.patients, raw.attributes["split"].filter(present))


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
    if description.selects_by_date:
        dated = ~np.isnan(_starts(raw, start_hours))
        passes = {"no date of its start": dated} | passes
        if undated := (usable & ~dated).sum():
            notice(f"{raw.name}: {undated:,} {raw.unit}(s) have no start date, and are left out.")
    for name, condition in description.filter.items():
        note_absent(raw.attributes[name], condition, raw.name)
    kept = np.ones(len(raw.ids), bool)
    for reason, passing in passes.items():
        exclude(raw.name, reason, (kept & usable & ~passing).sum(), raw.unit)
        kept &= passing
    if not kept.any():
        raise NothingLeft(f"{raw.name}: the filters leave no {raw.unit}. Widen them in site.toml.")
    if not kept.all():
        notice(f"{raw.name}: the filters leave out {(~kept).sum():,} {raw.unit}(s).", minor=True)
    return kept


def _periods(raw: RawStays, start_hours: np.ndarray, description: Description) -> pl.Series | None:
    """Return the (S,) name of each stay's period, as an Enum in the order of time."""
    if not (cuts := sorted(description.periods, key=lambda cut: _hours(cut, description.zone))):
        return None
    middle = [f"{start} to {end}" for start, end in pairwise(cuts)]
    names = pl.Series([f"before {cuts[0]}", *middle, f"from {cuts[-1]}"]).unique(
        maintain_order=True
    )
    edges = np.unique([_hours(cut, description.zone) for cut in cuts])
    return names.cast(pl.Enum(names)).gather(np.digitize(_starts(raw, start_hours), edges))


def _site_of_stay(
    cuts: dict[str, pl.Series], description: Description, source: str
) -> pl.Series | None:
    """Return the (S,) name of each stay's site, or None if the stays form a single site.

    The names are an Enum, whose order is the order in which the sites are visited.
    """
    sites, periods = (
        site_names(cuts.get("site"), description.columns.site, source),
        cuts.get("period"),
    )
    if sites is None or periods is None:
        return periods if sites is None else sites
    both = pl.DataFrame({"period": periods, "site": sites})
    both = both.with_columns(name=pl.concat_str("site", "period", separator=PERIOD_MARK))
    return both["name"].cast(pl.Enum(both.unique().sort("period", "site")["name"]))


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
