"""Allow one run at a time in a folder. The operating system frees a killed process's lock."""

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
    """Hold the folder's lock for a `with` block, or raise `InputError` if another run holds it.

    Calls for the same folder may be nested. A folder that had to be made for the lock is removed
    afterwards if it is still empty.
    """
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
            f"Another run is writing to {folder}. Wait for it to end, or choose another `out`."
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
