"""One run at a time in a folder. The system frees the claim of a process that was killed."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

from filelock import FileLock, Timeout

from secondsite.errors import InputError
from secondsite.storage.atomic import require_writable

LOCK = ".secondsite.lock"
_held: ContextVar[frozenset[Path]] = ContextVar("held", default=frozenset())


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """A folder that is made for the claim, and stays empty, goes with it."""
    if (place := folder.resolve()) in _held.get():
        yield
        return
    require_writable(folder)
    made, lock = [p for p in (place, *place.parents) if not p.exists()], FileLock(place / LOCK)
    place.mkdir(parents=True, exist_ok=True)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"Another run is writing to {folder}. Wait for it to end, or choose another --out."
        ) from None
    before = _held.set(_held.get() | {place})
    try:
        yield
    finally:
        _held.reset(before)
        with contextlib.suppress(OSError):
            (place / LOCK).unlink()
        lock.release()
        for path in made:
            with contextlib.suppress(OSError):
                path.rmdir()
