"""What one shard lacks, another may have. So such a fault counts only if every shard has it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from secondsite.errors import InputError

Doubts = dict[str, InputError]
_doubts: ContextVar[Doubts | None] = ContextVar("doubts", default=None)


class NothingLeft(InputError):
    """A filter that keeps no row."""


def lacks(name: str, error: InputError) -> None:
    """Raise the error, unless only a shard is being read."""
    if (doubts := _doubts.get()) is None:
        raise error
    doubts[name] = error


@contextmanager
def in_a_shard() -> Iterator[Doubts]:
    doubts: Doubts = {}
    before = _doubts.set(doubts)
    try:
        yield doubts
    finally:
        _doubts.reset(before)
