"""Run work in threads, and compile the inner loops so that threads can run them together."""

import atexit
import gc
import multiprocessing
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import repeat
from threading import Lock, Thread
from typing import Any, Generic, ParamSpec, TypeVar

MAX_THREADS = 8  # beyond this, memory limits the speed, and each thread needs its own buffers
_most_threads = ContextVar("threads", default=MAX_THREADS)
_importing_numba = Lock()

A = TypeVar("A")
B = TypeVar("B")
P = ParamSpec("P")


class Kernel(Generic[P, B]):
    """A loop that Numba compiles, or loads from its cache on disk, when it is first called.

    `options` are further arguments of Numba's `njit`.
    """

    def __init__(self, function: Callable[P, B], **options: Any) -> None:
        self.uncompiled, self._options = function, options
        self._compiled: Any = None

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> B:
        return (self._compiled or self._wrap())(*args, **kwargs)

    @property
    def _numba_type_(self) -> object:
        """Numba asks for this attribute when it compiles another kernel that calls this one."""
        return self._wrap()._numba_type_

    def _wrap(self) -> Any:
        with _importing_numba:
            if self._compiled is None:
                # By default there is no fast-math, so that scores which tie do so on every machine.
                self._compiled = compiled(self.uncompiled, **self._options)
        return self._compiled


def compiled(function: Callable[P, B], **options: Any) -> Callable[P, B]:
    """Hand a function to Numba, which keeps its machine code on disk if it has a folder for that.

    `options` are further arguments of Numba's `njit`.
    """
    from numba import njit  # slow to import, and many commands call no kernel

    jit = partial(njit, nogil=True, error_model="numpy", **options)
    try:
        return jit(cache=True)(function)
    except RuntimeError:  # no folder is writable, and Numba has no setting to go on without one
        return jit()(function)


def kernel(function: Callable[P, B]) -> Kernel[P, B]:
    """Mark a function to be compiled by Numba. It runs without Python's interpreter lock."""
    return Kernel(function)


def thread_count() -> int:
    """`joblib.cpu_count` would also read a container's quota, but takes 0.1 s to import."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _most_threads.get())


def collect_less_garbage() -> None:
    """Make full collections of garbage rare in a process that is ours, and skip the last ones.

    Each visits every object of the imported libraries, which took a fifth of a small command's
    time. Young objects are collected as often as ever.
    """
    gc.set_threshold(*gc.get_threshold()[:2], 200)
    atexit.register(gc.freeze)


def start_worker(parent: int) -> None:
    """Prepare a worker, which ends as soon as the process `parent` has, even if that was killed."""

    def watch() -> None:
        if sys.platform == "win32":  # where an orphan keeps its parent's id
            multiprocessing.parent_process().join()
        while sys.platform != "win32" and os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    collect_less_garbage()
    Thread(target=watch, daemon=True).start()


@contextmanager
def single_threaded() -> Iterator[None]:
    """Use one thread inside the block, for a worker process that has one core to itself."""
    before = _most_threads.set(1)
    try:
        yield
    finally:
        _most_threads.reset(before)


def in_threads(work: Callable[[A], B], items: Iterable[A]) -> list[B]:
    """Return `[work(item) for item in items]`, computed on every core."""
    pool = ThreadPoolExecutor(thread_count())
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(cancel_futures=True)


def ahead(work: Callable[[A], B], items: Iterable[A], threads: int | None = None) -> Iterator[B]:
    """Yield `work(item)` for each item in order, while threads work on the next few.

    Only a few results wait at any time, so the memory that they take stays bounded. With one
    thread, the caller's own does the work, so nothing overlaps with making or using the items. An
    Apple GPU needs that, because two threads that use it at once end the process.
    """
    if (threads := threads or thread_count()) == 1:
        yield from map(work, items)
        return
    pool = ThreadPoolExecutor(threads)
    try:
        yield from ahead_in(pool, threads, work, items)
    finally:
        pool.shutdown(cancel_futures=True)


def ahead_in(
    pool: Executor, workers: int, work: Callable[[A], B], items: Iterable[A]
) -> Iterator[B]:
    """Yield `work(item)` for each item in order, while a pool's `workers` do the next few."""
    waiting = deque[Future[B]]()
    for item in items:
        waiting.append(pool.submit(work, item))
        if len(waiting) > 2 * workers:
            yield waiting.popleft().result()
    while waiting:
        yield waiting.popleft().result()


def in_background(items: Iterator[A]) -> Generator[A, None, None]:
    """Yield the items, none of which is None, while a thread makes the next few."""
    with ThreadPoolExecutor(1) as pool:
        for item in ahead_in(pool, 1, lambda _: next(items, None), repeat(None)):
            if item is None:
                return
            yield item
