"""Threads, and compiled loops that let go of the interpreter so that threads help."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from numba import njit

MAX_THREADS = 8  # the loops are bound by memory beyond this, and each thread has its buffers
_most_threads = ContextVar("threads", default=MAX_THREADS)

A = TypeVar("A")
B = TypeVar("B")

# Strict IEEE arithmetic, so that ties are the same ties on every machine.
kernel = njit(cache=True, nogil=True, error_model="numpy")


def core_count() -> int:
    return (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    ) or 1


def thread_count() -> int:
    return min(core_count(), _most_threads.get())


@contextmanager
def single_threaded() -> Iterator[None]:
    """For work that has one core, since the others have work of their own."""
    before = _most_threads.set(1)
    try:
        yield
    finally:
        _most_threads.reset(before)


def in_threads(work: Callable[[A], B], items: Iterable[A]) -> list[B]:
    """`[work(item) for item in items]`, on every core."""
    pool = ThreadPoolExecutor(thread_count())
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)


def ahead(work: Callable[[A], B], items: Iterable[A], threads: int | None = None) -> Iterator[B]:
    """The same one by one, with only a few results waiting, so that memory stays bounded."""
    threads = threads or thread_count()
    pool, waiting = ThreadPoolExecutor(threads), deque[Future[B]]()
    try:
        for item in items:
            waiting.append(pool.submit(work, item))
            if len(waiting) > 2 * threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
