"""Keep prepared data between runs, and work with values that stay in a file.

The data is about patients, so only its owner may read the folder, and old entries are removed. Of
values that are mapped from a file, the system loads only what is in use.
"""

import mmap
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TypeVar

import numpy as np
from filelock import FileLock

from secondsite.errors import InputError
from secondsite.notices import status

UNUSED_SECONDS = 30 * 24 * 3600  # an entry that goes unused for this long is removed

BLOCK_CELLS = 2**23
SCRATCH = "scratch"

T = TypeVar("T")


def cache_folder() -> Path:
    if named := os.environ.get("SECONDSITE_CACHE"):
        return Path(named)
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "secondsite"
    except RuntimeError:
        raise InputError(
            "This account has no home folder for the cache. Set SECONDSITE_CACHE to a folder."
        ) from None


def tidy_cache(entries: str) -> None:
    """Create the cache folder, and remove long-unused entries that match the pattern `entries`."""
    cache_folder().mkdir(0o700, parents=True, exist_ok=True)
    for old in cache_folder().glob(entries):
        if time.time() - old.stat().st_mtime > UNUSED_SECONDS:
            shutil.rmtree(old) if old.is_dir() else old.unlink(missing_ok=True)


def cache_entry(kind: str, key: str, write: Callable[[Path], None], load: Callable[[Path], T]) -> T:
    """Return what `load` reads from an entry's folder, which `write` fills if it is absent or
    damaged. `write` may keep temporary files in the subfolder `SCRATCH`."""
    entry = cache_folder() / f"{kind}-{key}"
    with room_in_cache():
        tidy_cache(f"{kind}-*")
        entry.mkdir(0o700, exist_ok=True)
        os.utime(entry)
        with FileLock(entry / "lock"):
            if not _is_whole(entry):
                for old in entry.glob("*"):
                    if old.name != "lock":  # another run may have the old files mapped
                        shutil.rmtree(old) if old.is_dir() else old.unlink()
                (entry / SCRATCH).mkdir()
                try:
                    write(entry)
                finally:
                    shutil.rmtree(entry / SCRATCH, ignore_errors=True)
                (entry / "checksum").write_text(_checksum(entry))  # which marks it as whole
            return load(entry)


def _checksum(entry: Path) -> str:
    total = 0
    for path in sorted(entry.iterdir()):
        if path.name not in ("lock", "checksum") and path.is_file():
            with path.open("rb") as file:
                total = zlib.crc32(path.name.encode(), total)
                while block := file.read(2**24):
                    total = zlib.crc32(block, total)
    return str(total)


def _is_whole(entry: Path) -> bool:
    """Return whether an entry was written to its end and still matches its checksum."""
    if not (entry / "checksum").exists():
        return False
    if (entry / "checksum").read_bytes() == _checksum(entry).encode():
        return True
    status("The cache of a large site was damaged, so the site is prepared again.")
    return False


def mapped(file: IO[bytes], width: int) -> np.ndarray:
    """Map a whole file of float32 rows into memory, read-only."""
    if not (size := os.fstat(file.fileno()).st_size):
        return np.empty((0, width), np.float32)
    pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return np.ndarray((size // (4 * width), width), np.float32, pages)


def blocks(values: np.ndarray) -> Iterator[slice]:
    """Yield slices that cover the rows. The memory of each is released once it has been used."""
    rows = max(1, BLOCK_CELLS // max(1, values.shape[1]))
    for start in range(0, max(1, len(values)), rows):
        yield slice(start, start + rows)
        release(values)


def release(values: np.ndarray) -> None:
    """Tell the system that it may drop the loaded pages of a mapped array."""
    if isinstance(values.base, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        values.base.madvise(mmap.MADV_DONTNEED)


def column_of(values: np.ndarray, index: int) -> np.ndarray:
    """Return a copy of one column, without holding all the values in memory at once."""
    if values.size <= BLOCK_CELLS:
        return values[:, index].copy()
    return np.concatenate([values[rows, index].copy() for rows in blocks(values)])


def stacked(chunks: Iterable[np.ndarray], width: int, sources: Sequence[np.ndarray]) -> np.ndarray:
    """Join chunks of rows, in a temporary file if any of their `sources` is mapped from a file."""
    if not any(isinstance(source.base, mmap.mmap) for source in sources):
        return np.concatenate(list(chunks))
    with room_in_cache(), tempfile.TemporaryFile(dir=cache_folder()) as file:
        file.writelines(chunk.tobytes() for chunk in chunks)
        file.flush()
        return mapped(file, width)


@contextmanager
def room_in_cache() -> Iterator[None]:
    """Turn a failure to write into advice on where to put the cache."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"A large site needs room in {cache_folder()}: {error.strerror or error}. "
            "Set SECONDSITE_CACHE to a folder that has it."
        ) from None
