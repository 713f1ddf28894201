"""Read a site that is too large for memory in shards, and keep the result in a cache.

The tables are divided by stay, so that each shard can be read like a small site. The shards are
then joined into what reading the whole table would give, and stored under a hash of the tables and
the settings.
"""

import hashlib
import json
import math
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from pydantic import TypeAdapter

from secondsite.errors import InputError
from secondsite.notices import (
    Exclusion,
    Given,
    exclude,
    given_notices,
    keep_notices,
    kept_exclusions,
    notice,
    repeat_notices,
)
from secondsite.progress import progress, tracked
from secondsite.sites import splits
from secondsite.sites.cache import (
    BLOCK_CELLS,
    SCRATCH,
    cache_entry,
    mapped,
    release,
)
from secondsite.sites.records.cohorts import stays_class
from secondsite.sites.records.column_types import Tally, typed
from secondsite.sites.records.description import Description
from secondsite.sites.records.dictionary import (
    NUMBER,
    VARIABLES,
    YES_OR_NO,
    ColumnType,
    Entry,
    merged_entries,
)
from secondsite.sites.records.layouts.roles import find_role, require_role
from secondsite.sites.records.layouts.untimed import ROW_NUMBER, cohort_id, is_untimed, numbered
from secondsite.sites.records.levels import Level, Name, told_apart, variable_of
from secondsite.sites.records.stays import Clock, Stays, Target, offsets_of
from secondsite.sites.records.variables import DeferredErrors, deferring_errors
from secondsite.sites.selection import NothingLeft
from secondsite.sites.site import Site
from secondsite.tables.chunks import cell_count, chunks
from secondsite.tables.reading import table_of
from secondsite.tables.table import Table
from secondsite.version import __version__

LARGE_CELLS = 100_000_000  # of a site's main table; a smaller one is read whole
SHARD_CELLS = 20_000_000
MAX_TABLE_CELLS = 20_000_000_000
ROLES = ("data", "static", "outcomes")
_LINE = "\0line"


@dataclass(frozen=True)
class Tallied:
    """What the cells of a table's variable hold, and the type that it was read as."""

    table: str
    name: str
    tally: Tally
    type: ColumnType

    def is_read_as(self, other: ColumnType) -> bool:
        """Tell whether reading it as that type would give the same."""
        same = (self.type.type, self.type.from_text) == (other.type, other.from_text)
        numbers = {self.type.type, other.type} <= {NUMBER, YES_OR_NO}
        return same or numbers or (other.type in VARIABLES and not self.tally.filled)


@dataclass(frozen=True)
class UncutSite:
    """All the S stays of a description, with what is needed to cut them into sites."""

    site: Site[Stays]
    kept: np.ndarray  # (S,) whether each passes the filters
    cuts: dict[str, pl.Series]  # each stay's "period" and "site", where the data has them
    tallies: list[Tallied]


ReadShard = Callable[[Description], UncutSite]

_GROUP = "by "


def cells_of(source: Any) -> int:
    """Estimate the cells of a table that can be read in chunks. Any other source has 0."""
    path = Path(source) if isinstance(source, str | PathLike) else None
    return cell_count(path) if path and path.is_file() and path.suffix.lower() != ".psv" else 0


def is_large(description: Description) -> bool:
    """Return whether a site must be read in shards, and refuse one that is too large even so."""
    if (cells := cells_of(description.data)) > MAX_TABLE_CELLS:
        raise InputError(
            f"{description.data} has about {cells:,} cells; the limit is {MAX_TABLE_CELLS:,}. "
            "Split it into several sites."
        )
    return cells > LARGE_CELLS


def shard_count(description: Description) -> int:
    return math.ceil(cells_of(description.data) / SHARD_CELLS)


def sorted_by_stay(description: Description, scratch: Path) -> Callable[[int], Description | None]:
    """Divide the tables into shards, each with all the rows of its stays in their order.

    Return a function that gives the description of a shard, or None if that is empty.
    """
    count, forms, key, rows = shard_count(description), {}, None, 0
    for role in ROLES:
        if (source := getattr(description, role)) is None:
            continue
        cells = cells_of(source)
        tables = (
            chunks(Path(source), description.encoding)
            if cells > SHARD_CELLS
            else [
                table_of(
                    source,
                    role,
                    lenient=True,
                    encoding=description.encoding,
                    sheet=description.sheet_of(role),
                )
            ]
        )
        with progress("Sorting a large table by stay", cells) as advance:
            for at, table in enumerate(tables):
                if role == "data" and _needs_row_numbers(table, description):
                    table, key, rows = numbered(table, rows), ROW_NUMBER, rows + len(table)
                column = (key and table.find(key)) or require_role(table, description, "id")
                key, forms[role] = key or column, replace(table, cells=table.cells.clear())
                keys = table.text(_kept_together(table, description) or column)
                place = keys.hash(0) % count
                lined = table.cells.with_columns(pl.Series(_LINE, table.lines))
                for index in range(count):
                    part = lined.filter(place == index)
                    part.write_ipc(scratch / f"{role}-{index}-{at:06}.arrow", compression="lz4")
                advance(len(table) * table.cells.width)

    def shard(index: int) -> Description | None:
        found = {
            role: _gathered(form, scratch, f"{role}-{index}-*") for role, form in forms.items()
        }
        update = {role: table or None for role, table in found.items()}
        return description.model_copy(update=update) if found["data"] else None

    return shard


def _kept_together(table: Table, description: Description) -> str | None:
    """Return the patients' column if their rows may be intervals of one follow-up."""
    alone = description.static is None and description.outcomes is None
    intervals = alone and description.columns.follow_up and is_untimed(table, description)
    return find_role(table, description, "patient") if intervals else None


def _needs_row_numbers(table: Table, description: Description) -> bool:
    """Return whether this is a cohort table with no id, whose rows are counted across shards."""
    return is_untimed(table, description) and not cohort_id(table, description)


def _gathered(form: Table, scratch: Path, pattern: str) -> Table:
    """Join one shard's temporary files into a table like `form`."""
    files = sorted(scratch.glob(pattern))
    cells = pl.concat([pl.read_ipc(file.read_bytes()) for file in files], rechunk=True)
    return replace(form, cells=cells.drop(_LINE), lines=cells[_LINE].to_numpy())


@dataclass(frozen=True)
class _Shard:
    """What reading one shard has given. Its values are mapped from a file."""

    read: UncutSite | NothingLeft
    lacking: DeferredErrors
    notices: list[Given]
    exclusions: list[Exclusion]


def _read_shard(description: Description, read: ReadShard, file: Path) -> _Shard:
    with keep_notices(quietly=True), deferring_errors() as deferred:
        try:
            found = read(description)
        except NothingLeft as error:
            return _Shard(error, {}, [], kept_exclusions())
        stays = found.site.data
        with file.open("w+b") as out:
            out.write(stays.values.tobytes())
            out.flush()
            stays = replace(stays, values=mapped(out, len(stays.variables)))
        found = replace(found, site=replace(found.site, data=stays))
        return _Shard(found, deferred, given_notices(), kept_exclusions())


def _read_shards(
    description: Description, read: ReadShard, scratch: Path
) -> tuple[list[UncutSite], list[Tallied]]:
    """Read each shard, and give one notice of each kind. Return the whole table's tallies too.

    Those decide the variables' types, and a shard that has guessed otherwise is read again.
    """
    shard, count = sorted_by_stay(description, scratch), shard_count(description)
    done: dict[int, _Shard] = {}
    for index in tracked("Preparing a large site", range(count)):
        if part := shard(index):
            done[index] = _read_shard(part, read, scratch / str(index))
    found = {at: one.read for at, one in done.items() if isinstance(one.read, UncutSite)}
    if not found:
        raise next(one.read for one in done.values() if isinstance(one.read, NothingLeft))
    tallies = _added_up([one for site in found.values() for one in site.tallies], description)
    types = {(one.table, one.name.casefold()): one.type for one in tallies}
    for index, site in found.items():
        agrees = all(t.is_read_as(types[t.table, t.name.casefold()]) for t in site.tallies)
        if not agrees and (part := shard(index)):
            done[index] = _read_shard(part.with_types(types), read, scratch / f"{index}-again")
    for name, fault in done[next(iter(found))].lacking.items():
        if all(name in done[index].lacking for index in found):
            raise fault
    kinds: dict[str, tuple[str, bool]] = {}
    for one in done.values():
        for message, _, _, minor in one.notices:
            kinds.setdefault(re.sub(r"[\d, ]+", " ", message), (message, minor))
        for exclusion in one.exclusions:
            exclude(**vars(exclusion))
    for message, minor in kinds.values():
        notice(f"In one of {count} shards: {message}", minor=minor)
    return [one.read for one in done.values() if isinstance(one.read, UncutSite)], tallies


def _added_up(each: list[Tallied], description: Description) -> list[Tallied]:
    """Return each variable's tally over all the shards, with the type that it decides."""
    totals: dict[tuple[str, str], Tallied] = {}
    for one in each:
        before = totals.get(key := (one.table, one.name.casefold()))
        totals[key] = replace(before, tally=before.tally + one.tally) if before else one
    with keep_notices(quietly=True):
        return [
            replace(t, type=typed(t.table, t.name, t.tally, description)) for t in totals.values()
        ]


def _dictionary(found: list[UncutSite], tallies: list[Tallied]) -> tuple[Entry, ...]:
    """Return one entry for each column, with the levels of every shard."""
    types = {(one.table, one.name.casefold()): one.type for one in tallies}
    entries: dict[object, Entry] = {}
    for entry in merged_entries(e for read in found for e in read.site.dictionary):
        kind = types.get(entry.key[:2])
        if kind and kind.type == entry.type:
            entries[entry.key] = replace(entry, reason=kind.reason)
        elif entry.has_role:
            entries[entry.key] = entry
        else:
            entries.setdefault(entry.key, entry)
    return tuple(entries.values())


def merged(
    shards: Sequence[Stays], order: np.ndarray, source: str
) -> tuple[Stays, Iterator[np.ndarray]]:
    """Return the shards' stays in this `order`, and their values separately, block by block.

    The stays themselves hold no values, so that those never have to be in memory all at once.
    """
    first, variables = shards[0], _common_variables(shards)
    if any((s.clock, s.target) != (first.clock, first.target) for s in shards):
        raise InputError(f"{source} writes its times in several formats. Export it with just one.")
    lengths = np.concatenate([shard.lengths for shard in shards])
    starts, offsets = offsets_of(lengths)[order], offsets_of(lengths[order])

    def rows_of(stays: slice) -> np.ndarray:
        ends = offsets[stays.start : stays.stop + 1]
        return np.repeat(starts[stays] - ends[:-1], np.diff(ends)) + np.arange(ends[0], ends[-1])

    def values() -> Iterator[np.ndarray]:
        bounds = offsets_of(np.array([len(shard.time) for shard in shards]))
        step = max(1, BLOCK_CELLS * len(order) // (int(offsets[-1]) * len(variables)))
        for start in range(0, len(order), step):
            rows = rows_of(slice(start, start + step))
            block, owner = (
                np.empty((len(rows), len(variables)), np.float32),
                np.digitize(rows, bounds),
            )
            for index, shard in enumerate(shards):
                here = np.flatnonzero(owner == index + 1)
                block[here] = shard.aligned(variables, rows[here] - bounds[index])
                release(shard.values)
            yield block

    def each(name: str) -> list:
        return [getattr(shard, name) for shard in shards]

    every = rows_of(slice(0, len(order)))
    stays = replace(
        first,
        **{name: pl.concat(each(name)).gather(order) for name in ("ids", "patients")},
        **{name: np.concatenate(each(name))[every] for name in ("time", "labels")},
        **{
            name: np.concatenate(each(name))[order]
            for name in ("start_hours", "cutoffs", "too_short")
        },
        follow_up=None if first.follow_up is None else np.concatenate(each("follow_up"))[every],
        offsets=offsets,
        values=np.empty((0, len(variables)), np.float32),
        variables=variables,
        treatments=frozenset().union(*each("treatments")),
        groups=pl.concat(each("groups"), how="vertical_relaxed")[order]
        if first.groups.width
        else first.groups,
    )
    return stays, values()


def _common_variables(shards: Sequence[Stays]) -> tuple[str, ...]:
    """Return every shard's variables. A category that is empty in one has no levels there."""
    names = {name.casefold(): name for shard in reversed(shards) for name in shard.variables}
    categories = {variable_of(key) for key in names if isinstance(key, Level)}
    kept = (key for key in sorted(names) if isinstance(key, Level) or key not in categories)
    return told_apart([names[key] for key in kept])


@dataclass(frozen=True)
class _About:
    """What a cache entry records besides its arrays, including the notices to give again."""

    variables: tuple[Name, ...]
    treatments: tuple[Name, ...]
    target: Target
    clock: Clock
    long: bool
    simulated: bool
    layout: str
    likely_codes: dict[str, str]
    dictionary: tuple[Entry, ...]
    tallies: list[Tallied]
    notices: list[Given]
    exclusions: list[Exclusion]


def cached(description: Description, settings: object, read: ReadShard) -> UncutSite:
    """Return a large site from the cache, and prepare it first if it is absent or damaged.

    `read` reads one shard. `settings` holds whatever else changes the result of `read`, and is part
    of the key. The caller must fill in the site's name and source.
    """
    write = partial(_write_entry, description, read)
    key = _key(description, [settings, description.replayed(), description.known_treatments()])
    found = cache_entry("site", key, write, _load)
    # A model or an earlier site may know a variable as another type than the entry has.
    tallies = _added_up(found[0].tallies, description)
    if not all(
        old.is_read_as(new.type) for old, new in zip(found[0].tallies, tallies, strict=True)
    ):
        types = repr([one.type for one in tallies]).encode()
        found = cache_entry("site", f"{key}-{zlib.crc32(types)}", write, _load)
    repeat_notices(found[1].notices)
    for exclusion in found[1].exclusions:
        exclude(**vars(exclusion))
    return found[0]


def _key(description: Description, settings: object) -> str:
    """Return a hash of the tables' content, the settings and the version of secondsite."""
    described = description.model_dump(exclude=set(ROLES)), sorted(description.model_fields_set)
    digest = hashlib.sha256(json.dumps([__version__, described, settings], default=str).encode())
    for role in ROLES:
        if isinstance(source := getattr(description, role), str | PathLike):
            with Path(source).open("rb") as file:
                digest.update(role.encode() + hashlib.file_digest(file, "sha1").digest())
        elif source is not None:
            digest.update(role.encode() + table_of(source, role).cells.write_csv().encode())
    return digest.hexdigest()[:32]


def _write_entry(description: Description, read: ReadShard, entry: Path) -> None:
    """Read the site and write its entry."""
    with keep_notices(quietly=True):
        found, tallies = _read_shards(description, read, entry / SCRATCH)
        notices, exclusions = given_notices(), kept_exclusions()
    sites = [one.site for one in found]
    given = (
        {"id": site.data.ids, "split": site.given_split, "line": site.lines, **one.cuts}
        for site, one in zip(sites, found, strict=True)
    )
    by_stay = pl.concat(pl.DataFrame({k: v for k, v in g.items() if v is not None}) for g in given)
    by_stay, source = by_stay.with_row_index().sort("id", maintain_order=True), sites[0].source
    stays, values = merged([site.data for site in sites], by_stay["index"].to_numpy(), source)
    if "split" in by_stay.columns:  # a patient's stays may lie in several shards
        splits.given_split(source, stays.patients, pl.Series(splits.PARTS)[by_stay["split"]])
    with (entry / "values").open("wb") as out:
        out.writelines(block.tobytes() for block in values)
    steps = {"time": stays.time, "labels": stays.labels, "follow_up": stays.follow_up}
    pl.DataFrame({k: v for k, v in steps.items() if v is not None}).write_parquet(
        entry / "steps.parquet"
    )
    of_stays = {
        "length": stays.lengths,
        "origin": stays.start_hours,
        "cutoff": stays.cutoffs,
        "too_short": stays.too_short,
    }
    by_stay = by_stay.with_columns(pl.DataFrame(of_stays), patient=stays.patients)
    groups = stays.groups.rename(lambda name: _GROUP + name)
    by_stay.with_columns(groups.get_columns()).write_parquet(entry / "stays.parquet")
    kinds = stays.variables, tuple(stays.treatments), stays.target, stays.clock, stays.long
    origin = any(site.simulated for site in sites), sites[0].layout
    codes = {key: line for site in sites for key, line in site.likely_codes.items()}
    about = _About(
        *kinds, *origin, codes, _dictionary(found, tallies), tallies, notices, exclusions
    )
    (entry / "about.json").write_bytes(TypeAdapter(_About).dump_json(about))


def _load(entry: Path) -> tuple[UncutSite, _About]:
    about = TypeAdapter(_About).validate_json((entry / "about.json").read_bytes())
    steps, stays = (pl.read_parquet(entry / f"{n}.parquet", glob=False) for n in ("steps", "stays"))
    with (entry / "values").open("rb") as file:
        values = mapped(file, len(about.variables))
    data = stays_class(about.target, about.clock.step)(
        stays["id"],
        stays["patient"],
        offsets_of(stays["length"].to_numpy()),
        steps["time"].to_numpy(writable=True),
        steps["labels"].to_numpy(writable=True),
        values,
        about.variables,
        frozenset(about.treatments),
        pl.DataFrame({c.name.removeprefix(_GROUP): c for c in stays if c.name.startswith(_GROUP)}),
        about.target,
        about.clock,
        stays["origin"].to_numpy(),
        stays["cutoff"].to_numpy(),
        about.long,
        stays["too_short"].to_numpy(),
        steps["follow_up"].to_numpy() if "follow_up" in steps.columns else None,
    )
    split, lines = (stays[key].to_numpy() if key in stays else None for key in ("split", "line"))
    site = Site("", "", data, about.simulated, split, about.layout, about.dictionary)
    site = replace(site, lines=lines, likely_codes=about.likely_codes)
    cuts: dict[str, pl.Series] = {
        key: stays[key] for key in ("period", "site") if key in stays.columns
    }
    return UncutSite(site, np.ones(len(data), bool), cuts, about.tallies), about
