"""Threads, and compiled loops that let go of the interpreter so that threads help."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from numba import njit

MAX_THREADS = 8  # the loops are bound by memory beyond this, and each thread has its buffers

A = TypeVar("A")
B = TypeVar("B")

# Strict IEEE arithmetic, so that ties are the same ties on every machine.
kernel = njit(cache=True, nogil=True, error_model="numpy")


def thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, MAX_THREADS)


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
