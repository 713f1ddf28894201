"""Read a site that is too large for memory in shards, and keep the result in a cache.

The tables are divided by stay, so that each shard can be read like a small site. The shards are
then joined into what reading the whole table would give, and stored under a hash of the tables and
the settings.
"""

import hashlib
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from pydantic import TypeAdapter

from secondsite.errors import InputError, listed
from secondsite.notices import (
    Exclusion,
    exclude,
    keep_notices,
    kept_exclusions,
    kept_notices,
    notice,
)
from secondsite.progress import progress
from secondsite.sites import splits
from secondsite.sites.cache import (
    BLOCK_CELLS,
    SCRATCH,
    cache_entry,
    mapped,
    release,
)
from secondsite.sites.records.cohorts import stays_class
from secondsite.sites.records.description import Description
from secondsite.sites.records.layouts.roles import require_role
from secondsite.sites.records.layouts.untimed import ROW_NUMBER, cohort_id, is_untimed, numbered
from secondsite.sites.records.levels import Level, Name, category, told_apart, variable_of
from secondsite.sites.records.stays import Clock, Stays, Target, offsets_of
from secondsite.sites.records.variables import MAX_LEVELS, DeferredErrors, deferring_errors
from secondsite.sites.selection import NothingLeft, site_names
from secondsite.sites.site import Site
from secondsite.tables.chunks import cell_count, chunks
from secondsite.tables.reading import table_of
from secondsite.tables.table import MAX_SKIPPED_SHARE, Table
from secondsite.version import __version__

LARGE_CELLS = 100_000_000  # of a site's main table; a smaller one is read whole
SHARD_CELLS = 20_000_000
MAX_TABLE_CELLS = 20_000_000_000
ROLES = ("data", "static", "outcomes")
_LINE = "\0line"

# A site, and for each stay the name of the site that it is cut into, if any.
UncutSite = tuple[Site[Stays], pl.Series | None]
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


def shards(description: Description, scratch: Path) -> Iterator[Description]:
    """Yield a description of each shard, which has all the rows of its stays in their order."""
    count, forms, key, rows = shard_count(description), {}, None, 0
    for role in ROLES:
        if (source := getattr(description, role)) is None:
            continue
        cells = cells_of(source)
        tables = (
            chunks(Path(source), description.encoding)
            if cells > SHARD_CELLS
            else [table_of(source, role, lenient=True, encoding=description.encoding)]
        )
        with progress("Sorting a large table by stay", cells) as advance:
            for at, table in enumerate(tables):
                if role == "data" and _needs_row_numbers(table, description):
                    table, key, rows = numbered(table, rows), ROW_NUMBER, rows + len(table)
                column = (key and table.find(key)) or require_role(table, description, "id")
                key, forms[role] = key or column, replace(table, cells=table.cells.clear())
                shard = table.text(column).hash(0) % count
                lined = table.cells.with_columns(pl.Series(_LINE, table.lines))
                for index in range(count):
                    part = lined.filter(shard == index)
                    part.write_ipc(scratch / f"{role}-{index}-{at:06}.arrow", compression="lz4")
                advance(len(table) * table.cells.width)
    for index in range(count):
        found = {
            role: _gathered(form, scratch, f"{role}-{index}-*") for role, form in forms.items()
        }
        if found["data"]:
            yield description.model_copy(update={role: t or None for role, t in found.items()})


def _needs_row_numbers(table: Table, description: Description) -> bool:
    """Return whether this is a cohort table with no id, whose rows are counted across shards."""
    return is_untimed(table, description) and not cohort_id(table, description)


def _gathered(form: Table, scratch: Path, pattern: str) -> Table:
    """Join one shard's temporary files into a table like `form`, and delete them."""
    files = sorted(scratch.glob(pattern))
    cells = pl.concat([pl.read_ipc(file.read_bytes()) for file in files], rechunk=True)
    for file in files:
        file.unlink()
    return replace(form, cells=cells.drop(_LINE), lines=cells[_LINE].to_numpy())


@dataclass(frozen=True)
class Prepared:
    """A large site that has been read, and is ready to be written into the cache."""

    site: Site[Stays]  # with no values, and no split
    values: Iterator[np.ndarray]  # block by block
    by_stay: pl.DataFrame  # id, and any split and site
    notices: list[str]
    exclusions: list[Exclusion]


def prepare(description: Description, read: ReadShard, scratch: Path) -> Prepared:
    """Read every shard and join the results. Temporary files go into `scratch`."""
    with keep_notices(quietly=True):
        found, shard_notices = _read_shards(description, read, scratch)
        sites, by_stay = [site for site, _ in found], _by_stay(found, description)
        source, order = sites[0].source, by_stay["index"].to_numpy()
        stays, values = merged([site.data for site in sites], order, source)
        if "split" in by_stay.columns:  # a patient's stays may lie in several shards
            splits.given_split(source, stays.patients, pl.Series(splits.PARTS)[by_stay["split"]])
        whole = replace(sites[0], data=stays, simulated=any(site.simulated for site in sites))
        return Prepared(
            whole, values, by_stay, [*kept_notices(), *shard_notices], kept_exclusions()
        )


def _read_shards(
    description: Description, read: ReadShard, scratch: Path
) -> tuple[list[UncutSite], list[str]]:
    """Read each shard, move its values to a file, and keep one notice of each kind."""
    found: list[UncutSite] = []
    lacking: list[DeferredErrors] = []
    exclusions: list[Exclusion] = []
    shard_notices, count = dict[str, str](), shard_count(description)
    with progress("Preparing a large site", count) as advance:
        for index, shard in enumerate(shards(description, scratch)):
            advance(1)
            with keep_notices(quietly=True), deferring_errors() as deferred:
                try:
                    site, parts = read(shard)
                except NothingLeft as error:
                    nothing = error
                    continue
                finally:
                    exclusions += kept_exclusions()
                for message in kept_notices():
                    kind = re.sub(r"[\d, ]+", " ", message)
                    shard_notices.setdefault(kind, f"In one of {count} shards: {message}")
            with (scratch / str(index)).open("w+b") as file:
                file.write(site.data.values.tobytes())
                file.flush()
                values = mapped(file, len(site.data.variables))
            found.append((replace(site, data=replace(site.data, values=values)), parts))
            lacking.append(deferred)
    if not found:
        raise nothing
    for name, fault in lacking[0].items():
        if all(name in deferred for deferred in lacking):
            raise fault
    for exclusion in exclusions:
        exclude(**vars(exclusion))
    return found, list(shard_notices.values())


def _by_stay(found: list[UncutSite], description: Description) -> pl.DataFrame:
    """Return each stay's id, split and site, sorted by id.

    The sites that a column names can be listed only now that every shard has been read.
    """
    given = (
        {"id": site.data.ids, "split": site.given_split, "site": parts} for site, parts in found
    )
    every = pl.concat(
        pl.DataFrame({k: v for k, v in columns.items() if v is not None}) for columns in given
    )
    every = every.with_row_index().sort("id", maintain_order=True)
    if description.periods or "site" not in every.columns:
        return every
    named = site_names(every["site"], description.columns.site, str(description.data))
    return every.drop("site") if named is None else every.with_columns(site=named)


def merged(
    shards: Sequence[Stays], order: np.ndarray, source: str
) -> tuple[Stays, Iterator[np.ndarray]]:
    """Return the shards' stays in this `order`, and their values separately, block by block.

    The stays themselves hold no values, so that those never have to be in memory all at once.
    """
    first, variables = shards[0], _common_variables(shards, source)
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


def _common_variables(shards: Sequence[Stays], source: str) -> tuple[str, ...]:
    """Decide the whole site's variables, and return their names.

    A sparse column may hold numbers in one shard and words in another, and free text may have few
    enough values in each shard to pass for categories.
    """
    names = {name.casefold(): name for shard in reversed(shards) for name in shard.variables}
    numbers = {category(name) for shard in shards for name in shard.measured_variables}
    levels = [category(name) for name in names if isinstance(name, Level)]
    mixed = {kind for kind in levels if variable_of(kind) in numbers}
    for kind in mixed:
        words, figures = _rows_with(shards, kind), _rows_with(shards, variable_of(kind))
        if words > MAX_SKIPPED_SHARE * sum(len(shard.time) for shard in shards) or words > figures:
            raise InputError(
                f"{source}: {variable_of(kind)} holds both numbers and words. "
                "Correct it, or list it under ignore in site.toml."
            )
        notice(f"{words:,} value(s) of {variable_of(kind)} are not numbers, and count as missing.")
    levels = [kind for kind in levels if kind not in mixed]
    if free := {kind for kind in levels if levels.count(kind) > MAX_LEVELS}:
        columns = listed(sorted(variable_of(kind) for kind in free))
        notice(f"These columns are left out, as text with over {MAX_LEVELS} values: {columns}.")
    kept = (
        key
        for key in sorted(names)
        if isinstance(key, Level) or category(Level(key, "")) not in levels
    )
    return told_apart([names[key] for key in kept if category(key) not in free | mixed])


def _rows_with(shards: Sequence[Stays], kind: str) -> int:
    """Count the rows that have a value of this variable, or of any of its levels."""
    count = 0
    for shard in shards:
        if columns := [at for at, name in enumerate(shard.variables) if category(name) == kind]:
            count += int(np.count_nonzero(~np.isnan(shard.column(columns[0]))))
    return count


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
    notices: list[str]
    exclusions: list[Exclusion]


def cached(description: Description, settings: object, read: ReadShard) -> UncutSite:
    """Return a large site from the cache, and prepare it first if it is absent or damaged.

    `read` reads one shard. `settings` holds whatever else changes the result of `read`, and is part
    of the key. The caller must fill in the site's name and source.
    """
    write = partial(_write_entry, description, read)
    return cache_entry("site", _key(description, settings), write, _load)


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
    made = prepare(description, read, entry / SCRATCH)
    site, stays = made.site, made.site.data
    with (entry / "values").open("wb") as out:
        out.writelines(block.tobytes() for block in made.values)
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
    by_stay = made.by_stay.with_columns(pl.DataFrame(of_stays), patient=stays.patients)
    groups = stays.groups.rename(lambda name: _GROUP + name)
    by_stay.with_columns(groups.get_columns()).write_parquet(entry / "stays.parquet")
    kinds = stays.variables, tuple(stays.treatments), stays.target, stays.clock, stays.long
    about = _About(*kinds, site.simulated, site.layout, made.notices, made.exclusions)
    (entry / "about.json").write_bytes(TypeAdapter(_About).dump_json(about))


def _load(entry: Path) -> UncutSite:
    """Open an entry, and repeat the notices that were given when it was prepared."""
    about = TypeAdapter(_About).validate_json((entry / "about.json").read_bytes())
    steps, stays = (pl.read_parquet(entry / f"{n}.parquet", glob=False) for n in ("steps", "stays"))
    with (entry / "values").open("rb") as file:
        values = mapped(file, len(about.variables))
    for message in about.notices:
        notice(message)
    for exclusion in about.exclusions:
        exclude(**vars(exclusion))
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
    split = stays["split"].to_numpy() if "split" in stays.columns else None
    return Site("", "", data, about.simulated, split, about.layout), stays.get_column(
        "site", default=None
    )
