"""Keep a hospital's `Node` in a child process, which lives for one run and ends with its parent.

The node's state is thus apart from that of other nodes and of other runs, and no work of the node
can hold up the heartbeats that its parent sends.
"""

import logging
import multiprocessing
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import TYPE_CHECKING

from secondsite.federation.flower.keys import LOG, LOOPBACK
from secondsite.notices import logger, status
from secondsite.parallel import collect_less_garbage

if TYPE_CHECKING:
    from secondsite.federation.node import Node
    from secondsite.federation.protocol import Payload

# These settings keep Flower from contacting any outside service.
QUIET = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}
STOP_SECONDS = 5


@contextmanager
def node_process(
    node: "Node", prefix: str, watch: Callable[[], None]
) -> Iterator[Callable[["Payload"], "Payload"]]:
    """Start a new node with the settings of `node`, and yield a function that has it answer.

    That function raises `ChildProcessError` if the process has died.

    Args:
        node: The hospital's data, folder and options.
        prefix: What to show before each message that the node logs.
        watch: Called often during an answer. It may raise an error to stop waiting.
    """
    context = multiprocessing.get_context("spawn")
    (pipe, far_end), (lifeline, held) = context.Pipe(), context.Pipe(duplex=False)
    settings = node.site, node.folder, node.validation_only, node.device
    process = context.Process(target=_serve, args=(far_end, lifeline, *settings))
    with far_end, lifeline:
        process.start()

    def answer(payload: "Payload") -> "Payload":
        try:
            pipe.send(payload)
            while True:
                watch()
                if pipe.poll(0.2):
                    if not isinstance(received := pipe.recv(), str):
                        return received
                    status(prefix + received)
        except (EOFError, OSError) as error:
            raise ChildProcessError from error

    try:
        with pipe, held:
            yield answer
    finally:
        process.join(STOP_SECONDS)
        process.kill()
        process.join()


class _ToParent(logging.Handler):
    """Sends the text of each log message through a pipe."""

    def __init__(self, pipe: Connection) -> None:
        super().__init__()
        self.pipe = pipe

    def emit(self, record: logging.LogRecord) -> None:
        self.pipe.send(self.format(record))


def _serve(
    pipe: Connection,
    lifeline: Connection,
    site: Path,
    folder: Path,
    validation_only: bool,
    device: str,
) -> None:
    """Answer each payload that comes through the pipe, in the child process."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent
    collect_less_garbage()
    with (folder / LOG).open("ab") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    (ending := threading.Thread(target=_end_with, args=[lifeline], daemon=True)).start()
    from secondsite.federation.node import Node

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # again, since importing polars undoes it
    logger.addHandler(_ToParent(pipe))
    node = Node(site, folder, validation_only, device)
    try:
        while True:
            pipe.send(node.answer(pipe.recv()))
    except (EOFError, ConnectionError):
        ending.join()


def _end_with(lifeline: Connection) -> None:
    """End this process and its workers once the parent closes the pipe, as it also does by dying.

    The pipe must not be stdin. On Windows, a thread that waits to read stdin blocks the loading
    of native libraries such as NumPy's and SciPy's.
    """
    wait([lifeline])
    for worker in multiprocessing.active_children():
        worker.terminate()
    os._exit(0)


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return probe.getsockname()[1]
