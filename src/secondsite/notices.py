"""Tell the user things that they should know, but that do not stop a run.

Notices go to the `secondsite` logger, and a run keeps them for its report. Since reports are
shared, a notice holds counts and column names, never a patient's id or value. A run also keeps a
count of all that it leaves out, for the report's flow of participants.
"""

import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from secondsite.errors import listed

logger = logging.getLogger("secondsite")
MOST_NAMED = 5  # further sites in one notice
# How most notices about a site or a file begin. More words before the colon are a sentence.
_SOURCE = re.compile(r"([^: ]+(?: [^: ]+){0,4}): ")


Given = tuple[str, str, str, bool]  # the arguments of `notice`


@dataclass(frozen=True)
class Exclusion:
    """How many units of a file or a site were left out for one reason."""

    source: str
    reason: str  # a phrase that follows "Left out:"
    count: int
    unit: str  # "stay", "patient" or "image", or "row" for a line of a file


@dataclass
class _Alike:
    """The notices that say one thing of several sites."""

    minor: bool
    by_site: dict[str, str] = field(default_factory=dict)
    shown: int = 0  # how many of those have been logged

    def text(self, first: int = 0) -> str:
        """Return the notice for one site, with the names of the later ones."""
        (site, message), *others = list(self.by_site.items())[first:]
        if not others:
            return message
        same = all(m.replace(s, "", 1) == message.replace(site, "", 1) for s, m in others)
        names = listed((name for name, _ in others), MOST_NAMED)
        return f"{message} {'The same' if same else 'Much the same'} holds for {names}."


@dataclass
class _Kept:
    """The notices and the exclusions of one run."""

    given: dict[str, Given] = field(default_factory=dict)  # by their messages
    notices: dict[str, _Alike] = field(default_factory=dict)
    exclusions: list[Exclusion] = field(default_factory=list)
    hints: set[str] = field(default_factory=set)

    def ranked(self) -> list[_Alike]:
        return sorted(self.notices.values(), key=lambda alike: alike.minor)


_kept: ContextVar[_Kept | None] = ContextVar("notices", default=None)
_quiet = ContextVar("quiet", default=False)


def notice(message: str, site: str = "", *, kind: str = "", minor: bool = False) -> None:
    """Keep a notice for the log and the report. Outside a run, it is logged at once.

    A run may have hundreds of sites, so notices that differ only in their `site` and their counts,
    or that name the same `kind`, become one. By default the site is what precedes the first colon.
    A `minor` notice, which is unlikely to change a result, comes after the others.
    """
    if (kept := _kept.get()) is None:
        logger.warning(message)
    elif message not in kept.given:
        kept.given[message] = message, site, kind, minor
        site = site or (found[1] if (found := _SOURCE.match(message)) else "")
        kind = (kind or _without_counts(message.replace(site, "", 1))) if site else message
        if site in kept.notices.get(kind, _Alike(minor)).by_site:  # it says something else of it
            kind = message
        kept.notices.setdefault(kind, _Alike(minor)).by_site[site] = message


def _without_counts(message: str) -> str:
    """Drop the numbers that stand alone, and keep those in names such as V2."""
    return re.sub(r"(?<![\w.])\d+([,.]\d+)*(?!\w)", "", message)


def show_notices() -> None:
    """Log the notices that have not been logged yet. A run calls this before any long work."""
    kept = _kept.get()
    for alike in kept.ranked() if kept and not _quiet.get() else ():
        if alike.shown < len(alike.by_site):
            logger.warning(alike.text(alike.shown))
            alike.shown = len(alike.by_site)


def exclude(source: str, reason: str, count: int, unit: str) -> None:
    """Record that some of the data is left out. This gives no notice."""
    if count and (kept := _kept.get()):
        kept.exclusions.append(Exclusion(source, reason, int(count), unit))


def status(message: str) -> None:
    """Log a message that stays out of the report, such as progress or the names of files."""
    logger.warning(message, extra={"aside": True})


def hint(message: str) -> None:
    """Log a `status` that goes with a notice: once in a run, and never where notices are quiet."""
    said = kept.hints if (kept := _kept.get()) else set()
    if not _quiet.get() and message not in said:
        said.add(message)
        status(message)


@contextmanager
def keep_notices(*, quietly: bool = False) -> Iterator[None]:
    """Collect the notices given inside a `with` block or a decorated function.

    They are logged at its end, or not at all with `quietly`.
    """
    kept, quiet = _kept.set(_Kept()), _quiet.set(quietly)
    try:
        yield
    finally:
        show_notices()
        _kept.reset(kept)
        _quiet.reset(quiet)


def kept_notices() -> list[str]:
    """Return the notices that the innermost `keep_notices` has collected so far."""
    return [alike.text() for alike in kept.ranked()] if (kept := _kept.get()) else []


def given_notices() -> list[Given]:
    """Return those notices before they were merged, to be stored for `repeat_notices`."""
    return list(kept.given.values()) if (kept := _kept.get()) else []


def repeat_notices(stored: Iterable[Given]) -> None:
    for message, site, kind, minor in stored:
        notice(message, site, kind=kind, minor=minor)


def kept_exclusions() -> list[Exclusion]:
    """Return the exclusions that the innermost `keep_notices` has collected so far."""
    return list(kept.exclusions) if (kept := _kept.get()) else []
