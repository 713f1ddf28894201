"""Show progress on stderr, as a bar on a terminal or in a notebook, and as lines in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

QUIET_SECONDS = 0.5  # work that ends sooner shows nothing
LOG_SECONDS = 10.0
_hidden = ContextVar("hidden", default=False)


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
    """Yield a function to call with each amount of work done, out of `total`."""
    console = Console(stderr=True, quiet=_hidden.get())
    live = (console.is_terminal or console.is_jupyter) and not console.quiet
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        TextColumn("left"),
        console=console,
        transient=True,
    )
    task = bar.add_task(label, total=total)
    began = logged = time.monotonic()
    done = 0.0

    def advance(amount: float) -> None:
        nonlocal done, logged
        done += amount
        now = time.monotonic()
        if live:
            bar.advance(task, amount)
            if now - began > QUIET_SECONDS:
                bar.start()
        elif now - logged > LOG_SECONDS and done > 0:
            logged = now
            left = (now - began) * max(total - done, 0) / done
            console.out(f"{label}: {done / total:.0%}, about {left:.0f} s left", highlight=False)

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()
