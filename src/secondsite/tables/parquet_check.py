"""Try Parquet files in a child process, since a damaged one can make polars end its process."""

import subprocess
import sys
from pathlib import Path

import polars as pl

from secondsite.errors import InputError
from secondsite.tables.files import MAX_BYTES

_DECODE_EACH = """
import gzip, os, sys
import polars as pl

for name in map(os.fsdecode, sys.stdin.buffer.read().split(b"\\0")):
    print(flush=True)
    with open(name, "rb") as file:
        source = gzip.open(name).read(int(sys.argv[1])) if file.read(2) == b"\\x1f\\x8b" else name
    with open(os.devnull, "wb") as nowhere:
        pl.scan_parquet(source, glob=False).sink_ipc(nowhere)
"""
_passed: set[tuple[Path, int, int]] = set()


def damaged_parquet(path: Path) -> InputError:
    return InputError(
        f"{path} is a damaged Parquet file, or too much for the memory. Export it again."
    )


def parquet_rows(path: Path) -> int:
    try:
        return pl.scan_parquet(path, glob=False).select(pl.len()).collect().item()
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError):
        raise damaged_parquet(path) from None


def require_decodable(*paths: Path) -> None:
    """Refuse a Parquet file that polars cannot decode.

    A file is tried only once unless it changes. Pass many at a time, because a process is slow to
    start.
    """
    states = {path: (path.resolve(), (s := path.stat()).st_size, s.st_ctime_ns) for path in paths}
    if untried := [path for path in paths if states[path] not in _passed]:
        names = b"\0".join(bytes(path.absolute()) for path in untried)
        trial = subprocess.run(
            [sys.executable, "-P", "-c", _DECODE_EACH, str(MAX_BYTES)],
            input=names,
            capture_output=True,
        )
        if trial.returncode and (begun := trial.stdout.count(b"\n")):
            raise damaged_parquet(untried[begun - 1])
        _passed.update(states.values())
