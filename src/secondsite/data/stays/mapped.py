"""Values (R, V) that stay in a file. The system holds in memory what it has room for."""

import mmap
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import IO

import numpy as np

from secondsite.data.cache_folder import cache_folder
from secondsite.errors import InputError

BLOCK_CELLS = 2**23


def mapped(file: IO[bytes], width: int) -> np.ndarray:
    """A whole file of float32 rows, read-only."""
    if not (size := os.fstat(file.fileno()).st_size):
        return np.empty((0, width), np.float32)
    pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return np.ndarray((size // (4 * width), width), np.float32, pages)


def blocks(values: np.ndarray) -> Iterator[slice]:
    """Slices of its rows. The pages of each are let go once it has been used."""
    rows = max(1, BLOCK_CELLS // max(1, values.shape[1]))
    for start in range(0, max(1, len(values)), rows):
        yield slice(start, start + rows)
        release(values)


def release(values: np.ndarray) -> None:
    if isinstance(values.base, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        values.base.madvise(mmap.MADV_DONTNEED)


def column_of(values: np.ndarray, index: int) -> np.ndarray:
    return np.concatenate([values[rows, index].copy() for rows in blocks(values)])


def stacked(pieces: Iterable[np.ndarray], width: int, sources: Sequence[np.ndarray]) -> np.ndarray:
    """One under another: in a nameless file if any of their `sources` is in a file."""
    if not any(isinstance(source.base, mmap.mmap) for source in sources):
        return np.concatenate(list(pieces))
    with room_in_cache(), tempfile.TemporaryFile(dir=cache_folder()) as file:
        file.writelines(piece.tobytes() for piece in pieces)
        file.flush()
        return mapped(file, width)


@contextmanager
def room_in_cache() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"A large site needs room in {cache_folder()}: {error.strerror or error}. "
            "Set SECONDSITE_CACHE to a folder that has it."
        ) from None
