"""Put off errors about missing variables while a large site is read in shards.

A variable that one shard lacks may be in another, so the error counts only if every shard has it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from secondsite.errors import InputError

DeferredErrors = dict[str, InputError]
_deferred: ContextVar[DeferredErrors | None] = ContextVar("deferred", default=None)


class NothingLeft(InputError):
    """A filter kept no row. In one shard of a large site, that is not yet an error."""


def raise_or_defer(name: str, error: InputError) -> None:
    """Raise the error about the variable `name`, or record it if a shard is being read."""
    if (deferred := _deferred.get()) is None:
        raise error
    deferred[name] = error


@contextmanager
def deferring_errors() -> Iterator[DeferredErrors]:
    """Yield a dict that collects the errors of `raise_or_defer`, by the variable's name."""
    deferred: DeferredErrors = {}
    before = _deferred.set(deferred)
    try:
        yield deferred
    finally:
        _deferred.reset(before)
