"""Things that a user should know but that stop nothing.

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
    """Tell the user, once in a run."""
    kept = _kept.get()
    if kept is not None:
        if message in kept:
            return
        kept.append(message)
    if not _quiet.get():
        logger.warning(message)


def status(message: str) -> None:
    """Tell the user how the work goes, or what no report may hold, such as the names of files."""
    logger.warning(message, extra={"aside": True})


@contextmanager
def keep_notices(*, quietly: bool = False) -> Iterator[None]:
    """Collect the notices given inside a block or a function; `quietly`, without logging them."""
    kept, quiet = _kept.set([]), _quiet.set(quietly)
    try:
        yield
    finally:
        _kept.reset(kept)
        _quiet.reset(quiet)


def kept_notices() -> list[str]:
    return list(_kept.get() or [])
