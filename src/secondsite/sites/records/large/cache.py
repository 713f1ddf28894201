"""Prepare a large site once, and cache it under a hash of its tables and its settings."""

import hashlib
import json
import os
import shutil
import zlib
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import polars as pl
from filelock import FileLock
from pydantic import TypeAdapter

from secondsite.notices import Exclusion, exclude, notice, status
from secondsite.sites.cache_folder import cache_folder, tidy_cache
from secondsite.sites.records.cohort_table import stays_class
from secondsite.sites.records.description import Description
from secondsite.sites.records.large.preparing import ReadShard, UncutSite, prepare
from secondsite.sites.records.large.shards import ROLES
from secondsite.sites.records.mapped import mapped, room_in_cache
from secondsite.sites.records.stays import Clock, Target, offsets_of
from secondsite.sites.site import Site
from secondsite.tables.reading import table_of
from secondsite.version import __version__

_FILES = ("values", "steps.parquet", "stays.parquet", "about.json")
_GROUP = "by "


@dataclass(frozen=True)
class _About:
    """What a cache entry records besides its arrays, including the notices to give again."""

    variables: tuple[str, ...]
    treatments: frozenset[str]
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
    entry = cache_folder() / f"site-{_key(description, settings)}"
    with room_in_cache():
        tidy_cache("site-*")
        entry.mkdir(0o700, exist_ok=True)
        os.utime(entry)
        with FileLock(entry / "lock"):
            if not _is_whole(entry):
                for old in entry.glob("*"):
                    if old.name != "lock":  # another run may have the old files mapped
                        shutil.rmtree(old) if old.is_dir() else old.unlink()
                try:
                    _prepare(description, read, entry)
                finally:
                    shutil.rmtree(entry / "scratch", ignore_errors=True)
            return _load(entry)


def _key(description: Description, settings: object) -> str:
    """Return a hash of the tables' content, the settings and the version of secondsite."""
    own = description.model_dump(exclude=set(ROLES)), sorted(description.model_fields_set)
    digest = hashlib.sha256(json.dumps([__version__, own, settings], default=str).encode())
    for role in ROLES:
        if isinstance(source := getattr(description, role), str | PathLike):
            with Path(source).open("rb") as file:
                digest.update(role.encode() + hashlib.file_digest(file, "sha1").digest())
        elif source is not None:
            digest.update(role.encode() + table_of(source, role).cells.write_csv().encode())
    return digest.hexdigest()[:32]


def _checksums(entry: Path) -> str:
    total = 0
    for name in _FILES:
        with (entry / name).open("rb") as file:
            while block := file.read(2**24):
                total = zlib.crc32(block, total)
    return str(total)


def _is_whole(entry: Path) -> bool:
    """Return whether an entry was written to its end and still matches its checksum."""
    if not (entry / "checksum").exists():
        return False
    if (
        all((entry / n).is_file() for n in _FILES)
        and (entry / "checksum").read_bytes() == _checksums(entry).encode()
    ):
        return True
    status("The cache of a large site was damaged, so the site is prepared again.")
    return False


def _prepare(description: Description, read: ReadShard, entry: Path) -> None:
    """Read the site and write its entry. The checksum comes last, and marks the entry as whole."""
    (scratch := entry / "scratch").mkdir()
    made = prepare(description, read, scratch)
    site, stays = made.site, made.site.data
    with (entry / "values").open("wb") as out:
        out.writelines(block.tobytes() for block in made.values)
    steps = {"time": stays.time, "labels": stays.labels, "follow_up": stays.follow_up}
    pl.DataFrame({k: v for k, v in steps.items() if v is not None}).write_parquet(
        entry / "steps.parquet"
    )
    own = {
        "length": stays.lengths,
        "origin": stays.start_hours,
        "cutoff": stays.cutoffs,
        "too_short": stays.too_short,
    }
    by_stay = made.by_stay.with_columns(pl.DataFrame(own), patient=stays.patients)
    groups = stays.groups.rename(lambda name: _GROUP + name)
    by_stay.with_columns(groups.get_columns()).write_parquet(entry / "stays.parquet")
    kinds = stays.variables, stays.treatments, stays.target, stays.clock, stays.long
    about = _About(*kinds, site.simulated, site.layout, made.notices, made.exclusions)
    (entry / "about.json").write_bytes(TypeAdapter(_About).dump_json(about))
    (entry / "checksum").write_text(_checksums(entry))


def _load(entry: Path) -> UncutSite:
    """Open an entry, and repeat the notices that were given when it was prepared."""
    about = TypeAdapter(_About).validate_json((entry / "about.json").read_bytes())
    steps, stays = (pl.read_parquet(entry / name, glob=False) for name in _FILES[1:3])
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
        about.treatments,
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
