"""Tell the user things that they should know, but that do not stop a run.

Notices go to the `secondsite` logger, and a run keeps them for its report. Since reports are
shared, a notice holds counts and column names, never a patient's id or value.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

logger = logging.getLogger("secondsite")
_kept: ContextVar[list[str] | None] = ContextVar("notices", default=None)
_quiet = ContextVar("quiet", default=False)


def notice(message: str) -> None:
    """Log a notice and keep it for the report. Within a run, a repeated notice is dropped."""
    kept = _kept.get()
    if kept is not None:
        if message in kept:
            return
        kept.append(message)
    if not _quiet.get():
        logger.warning(message)


def status(message: str) -> None:
    """Log a message that stays out of the report, such as progress or the names of files."""
    logger.warning(message, extra={"aside": True})


@contextmanager
def keep_notices(*, quietly: bool = False) -> Iterator[None]:
    """Collect the notices given inside a `with` block or a decorated function.

    With `quietly`, they are collected but not logged.
    """
    kept, quiet = _kept.set([]), _quiet.set(quietly)
    try:
        yield
    finally:
        _kept.reset(kept)
        _quiet.reset(quiet)


def kept_notices() -> list[str]:
    """Return the notices that the innermost `keep_notices` has collected so far."""
    return list(_kept.get() or [])
