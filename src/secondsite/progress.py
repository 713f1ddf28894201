"""Show progress on stderr, as a bar on a terminal or in a notebook, and as lines in a log."""

import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from threading import Event, Lock, Thread
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

QUIET_SECONDS = 0.5  # work that ends sooner shows no bar
FIRST_LOG_SECONDS, LOG_SECONDS = 3.0, 10.0  # before the first line in a log, and between lines
_hidden = ContextVar("hidden", default=False)
_one_bar = Lock()  # a bar takes over stdout and stderr, so only one shows at a time

T = TypeVar("T")


@contextmanager
def hide_progress() -> Iterator[None]:
    """Hide progress inside the block, for the parts of a larger job that shows its own."""
    before = _hidden.set(True)
    try:
        yield
    finally:
        _hidden.reset(before)


@contextmanager
def progress(label: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yield a function to call with each amount of work done, out of `total`.

    A thread shows the progress, so that it appears even during one long piece of the work.
    """
    if _hidden.get():
        yield lambda amount: None
        return
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        TextColumn("left"),
        console=(console := Console(stderr=True)),
        transient=True,
    )
    task, ended = bar.add_task(label, total=total), Event()
    show = _show_bar if console.is_terminal or console.is_jupyter else _log_lines
    (thread := Thread(target=show, args=(bar, ended), daemon=True)).start()
    try:
        yield lambda amount: bar.advance(task, amount)
    finally:
        ended.set()
        thread.join()


def tracked(label: str, items: Collection[T]) -> Iterator[T]:
    """Yield the items, and show the progress through them."""
    with progress(label, len(items)) as advance:
        for item in items:
            yield item
            advance(1)


def _show_bar(bar: Progress, ended: Event) -> None:
    if not ended.wait(QUIET_SECONDS) and _one_bar.acquire(blocking=False):
        try:
            with bar:
                ended.wait()
        finally:
            _one_bar.release()


def _log_lines(bar: Progress, ended: Event) -> None:
    (task,), began, pause = bar.tasks, time.monotonic(), FIRST_LOG_SECONDS
    while not ended.wait(pause):
        line, pause = f"{task.description}: {task.percentage:.0f}%", LOG_SECONDS
        if share := task.percentage / 100:
            line += f", about {(time.monotonic() - began) * (1 / share - 1):.0f} s left"
        bar.console.out(line, highlight=False)
