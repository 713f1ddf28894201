"""Join the shards' stays into the result that reading the whole table at once would give."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from secondsite.errors import InputError, listed
from secondsite.notices import notice
from secondsite.sites.records.mapped import BLOCK_CELLS, release
from secondsite.sites.records.stays import LEVEL_MARK, Stays, category, offsets_of
from secondsite.sites.records.variables import MAX_LEVELS
from secondsite.tables.table import MAX_SKIPPED_SHARE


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
                own = np.flatnonzero(owner == index + 1)
                block[own] = shard.aligned(variables, rows[own] - bounds[index])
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
    levels = [category(name) for name in names if LEVEL_MARK in name]
    mixed = {kind for kind in levels if kind[:-1] in numbers}
    for kind in mixed:
        words, figures = (_rows_with(shards, own) for own in (kind, kind[:-1]))
        if words > MAX_SKIPPED_SHARE * sum(len(shard.time) for shard in shards) or words > figures:
            raise InputError(
                f"{source}: {kind[:-1]} holds both numbers and words. "
                "Correct it, or list it under ignore in site.toml."
            )
        notice(f"{words:,} value(s) of {kind[:-1]} are not numbers, and count as missing.")
    levels = [kind for kind in levels if kind not in mixed]
    if free := {kind for kind in levels if levels.count(kind) > MAX_LEVELS}:
        columns = listed(sorted(kind[:-1] for kind in free))
        notice(f"These columns are left out, as text with over {MAX_LEVELS} values: {columns}.")
    kept = (key for key in sorted(names) if key + LEVEL_MARK not in levels)
    return tuple(names[key] for key in kept if category(key) not in free | mixed)


def _rows_with(shards: Sequence[Stays], kind: str) -> int:
    """Count the rows that have a value of this variable, or of any of its levels."""
    count = 0
    for shard in shards:
        if own := [at for at, name in enumerate(shard.variables) if category(name) == kind]:
            count += int(np.count_nonzero(~np.isnan(shard.column(own[0]))))
    return count
