"""Read a large site shard by shard, and join what was read."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl

from secondsite.notices import Exclusion, exclude, keep_notices, kept_exclusions, kept_notices
from secondsite.progress import progress
from secondsite.sites import splits
from secondsite.sites.records.description import Description
from secondsite.sites.records.large.deferred_errors import (
    DeferredErrors,
    NothingLeft,
    deferring_errors,
)
from secondsite.sites.records.large.merging import merged
from secondsite.sites.records.large.shards import shard_count, shards
from secondsite.sites.records.mapped import mapped
from secondsite.sites.records.stays import Stays
from secondsite.sites.selection import site_names
from secondsite.sites.site import Site

# A site, and for each stay the name of the site that it is cut into, if any.
UncutSite = tuple[Site[Stays], pl.Series | None]
ReadShard = Callable[[Description], UncutSite]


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
            splits.own_split(source, stays.patients, pl.Series(splits.PARTS)[by_stay["split"]])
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
    given = ({"id": site.data.ids, "split": site.own_split, "site": parts} for site, parts in found)
    every = pl.concat(
        pl.DataFrame({k: v for k, v in own.items() if v is not None}) for own in given
    )
    every = every.with_row_index().sort("id", maintain_order=True)
    if description.periods or "site" not in every.columns:
        return every
    named = site_names(every["site"], description.columns.site, str(description.data))
    return every.drop("site") if named is None else every.with_columns(site=named)
