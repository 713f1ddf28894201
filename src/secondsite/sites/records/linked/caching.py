"""Keep the values of a large table of measurements in the cache, so that it is read only once."""

import hashlib
import json
from os import PathLike
from pathlib import Path
from typing import Any

import polars as pl
from pydantic import TypeAdapter

from secondsite.errors import InputError
from secondsite.notices import status
from secondsite.sites.cache import cache_entry
from secondsite.sites.records.linked import tables
from secondsite.sites.records.linked.collecting import Account, Collected
from secondsite.sites.records.linked.measurements import MeasurementReader
from secondsite.tables.chunks import cell_count
from secondsite.version import __version__

LARGE_BYTES = 2**23  # of a file whose cells cannot be counted, such as a workbook

# Every other setting of the site is in the key. These act before the stays' keys and times are
# made, which are in it, or after the values have been collected.
_NOT_IN_KEY = {"data", "name", "simulated", "published", "stays", "joins", "measurements"}
_NOT_IN_KEY |= {"positive", "at", "horizon", "competing", "step", "min_patients", "min_cell_count"}
_NOT_IN_KEY |= {"filter", "since", "before", "periods"}


def collected(reader: MeasurementReader) -> Collected:
    """Return what the reader reads, through the cache if its table is a large file."""
    if not (isinstance(reader.source, str | PathLike) and _is_large(path := Path(reader.source))):
        return reader.read()
    state, found, reading = _state(path), list[Collected](), False

    def write(entry: Path) -> None:
        nonlocal reading
        reading = True
        table = reader.read()
        if _state(path) != state:
            raise InputError(f"{path} changed while it was being read. Run the command again.")
        reading = False
        found.append(table)
        for at, values in enumerate(table.values):
            (entry / f"{at}.arrow").write_bytes(
                values.write_ipc(None, compression="lz4").getvalue()
            )
        (entry / "about.json").write_bytes(TypeAdapter(Account).dump_json(table.account))

    key = _key(reader, path)
    try:
        return cache_entry("table", key, write, lambda entry: found[0] if found else _load(entry))
    except InputError as error:
        if reading:
            raise
        status(f"{path.name} is not kept in the cache, so each command reads it. {error}")
        return found[0] if found else reader.read()


def _is_large(path: Path) -> bool:
    return path.stat().st_size > LARGE_BYTES or cell_count(path) > tables.WHOLE_CELLS


def _state(path: Path) -> tuple[int, int]:
    return (found := path.stat()).st_size, found.st_mtime_ns


def _key(reader: MeasurementReader, path: Path) -> str:
    """Return a hash of the file's content, and of all else that its values depend on."""
    table, spans, description = reader.settings, reader.placer.spans, reader.description
    has_all_columns = not (table.item or table.variables)  # but for those with a role
    # Of all that a model knows, only a new name that it gives a variable can change what is kept.
    replayed: list[Any] = [] if description.rename else description.replayed()
    renamed = {old: description.new_name(old).casefold() for old, _ in replayed}
    start = spans.start and (spans.start.dated, spans.start.zoned)
    settings = [
        __version__,
        (reader.name, table.is_shipped, table.model_dump(exclude={"file", "dictionary"})),
        description.model_dump(exclude=_NOT_IN_KEY | (set() if has_all_columns else {"columns"})),
        {old: new for old, new in renamed.items() if old != new},
        (reader.collector.step, reader.clock.day_first, description.has_time_unit),
        (reader.items.dictionary, description.known_treatments()),
        (reader.keys.to_list(), reader.placer.shared, spans.length, start),
    ]
    digest = hashlib.sha256(json.dumps(settings, default=repr).encode())
    digest.update(spans.end.tobytes() + (spans.start.hours.tobytes() if spans.start else b""))
    digest.update(reader.weights.of_stays.tobytes())
    for part in (path, *sorted(path.parent.glob("*.sas7bcat"))):  # which hold SAS's value labels
        with part.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha1").digest())
    return digest.hexdigest()[:32]


def _load(entry: Path) -> Collected:
    account = TypeAdapter(Account).validate_json((entry / "about.json").read_bytes())
    files = (entry / f"{at}.arrow" for at in range(len(account.tallies)))
    return Collected([pl.read_ipc(file.read_bytes()) for file in files], account)
