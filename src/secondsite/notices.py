"""Tell the user things that they should know, but that do not stop a run.

Notices go to the `secondsite` logger, and a run keeps them for its report. Since reports are
shared, a notice holds counts and column names, never a patient's id or value. A run also keeps a
count of all that it leaves out, for the report's flow of participants.
"""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

logger = logging.getLogger("secondsite")
MOST_ALIKE = 5  # notices that differ only in their site and their counts


@dataclass(frozen=True)
class Exclusion:
    """How many units of a file or a site were left out for one reason."""

    source: str
    reason: str  # a phrase that follows "Left out:"
    count: int
    unit: str  # "stay", "patient" or "image", or "row" for a line of a file


@dataclass
class _Kept:
    """The notices and the exclusions of one run."""

    messages: dict[str, None] = field(default_factory=dict)
    alike: Counter[str] = field(default_factory=Counter)
    exclusions: list[Exclusion] = field(default_factory=list)


_kept: ContextVar[_Kept | None] = ContextVar("notices", default=None)
_quiet = ContextVar("quiet", default=False)


def notice(message: str, site: str = "", *, kind: str = "") -> None:
    """Log a notice and keep it for the report. Within a run, a repeated notice is dropped.

    A notice that any site might get names its `site`. A run may have hundreds of sites, so such a
    notice is given for the first few only, and the last of those says that there are more.
    Notices are alike if they differ only in their site and counts, or if they name the same `kind`.
    """
    kept = _kept.get()
    if kept is not None:
        if message in kept.messages:
            return
        if site:
            kind = kind or re.sub(r"\d[\d,.]*", "", message.replace(site, "", 1))
            kept.alike[kind] += 1
            if kept.alike[kind] > MOST_ALIKE + 1:
                return
            if kept.alike[kind] > MOST_ALIKE:
                message += " Any further sites like this are not listed."
        kept.messages[message] = None
    if not _quiet.get():
        logger.warning(message)


def exclude(source: str, reason: str, count: int, unit: str) -> None:
    """Record that some of the data is left out. This gives no notice."""
    if count and (kept := _kept.get()):
        kept.exclusions.append(Exclusion(source, reason, int(count), unit))


def status(message: str) -> None:
    """Log a message that stays out of the report, such as progress or the names of files."""
    logger.warning(message, extra={"aside": True})


@contextmanager
def keep_notices(*, quietly: bool = False) -> Iterator[None]:
    """Collect the notices given inside a `with` block or a decorated function.

    With `quietly`, they are collected but not logged.
    """
    kept, quiet = _kept.set(_Kept()), _quiet.set(quietly)
    try:
        yield
    finally:
        _kept.reset(kept)
        _quiet.reset(quiet)


def kept_notices() -> list[str]:
    """Return the notices that the innermost `keep_notices` has collected so far."""
    return list(kept.messages) if (kept := _kept.get()) else []


def kept_exclusions() -> list[Exclusion]:
    """Return the exclusions that the innermost `keep_notices` has collected so far."""
    return list(kept.exclusions) if (kept := _kept.get()) else []
