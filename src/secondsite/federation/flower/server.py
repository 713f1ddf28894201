"""The Flower app that the SuperLink runs: the coordinator, with Flower carrying its messages."""

import os
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from flwr.app import Context, Message
from flwr.serverapp import Grid, ServerApp
from pydantic import TypeAdapter

from secondsite.errors import InputError, listed
from secondsite.federation.coordinator import coordinate
from secondsite.federation.exchange import CARRY_ON
from secondsite.federation.flower.averaging import fedavg
from secondsite.federation.flower.ipc import (
    ALIVE,
    CONFIG,
    OUTCOME,
    STARTED,
    AppConfig,
    AppResult,
    write_events,
)
from secondsite.federation.flower.processes import FOLDER_VARIABLE
from secondsite.federation.flower.records import from_records, to_records
from secondsite.federation.protocol import Payload
from secondsite.notices import logger, status
from secondsite.storage.atomic import write_files
from secondsite.storage.folder_lock import locked

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Run the job that the command left in the shared folder, and write the result there."""
    scratch = Path(os.environ[FOLDER_VARIABLE])
    write_events(scratch)
    config = TypeAdapter(AppConfig).validate_json((scratch / CONFIG).read_bytes())
    with locked(scratch / ALIVE):
        (scratch / STARTED).touch()
        write_files({scratch / OUTCOME: TypeAdapter(AppResult).dump_json(_run_job(grid, config))})


def _run_job(grid: Grid, config: AppConfig) -> AppResult:
    """Coordinate the run, and turn any error into a result that the command can show."""
    try:
        return AppResult(report=coordinate(config.job, partial(post, grid, config), fedavg))
    except InputError as error:
        return AppResult(error=str(error))
    except Exception:
        logger.exception("An unexpected error stopped the coordinator:")
        return AppResult(error=f"The coordinator stopped with the error above. {CARRY_ON}")


def post(grid: Grid, config: AppConfig, payloads: Mapping[str, Payload]) -> dict[str, Payload]:
    """Send each hospital its payload, and return every hospital's reply.

    Flower raises no error for a silent node, so the deadline is enforced here.
    """
    nodes, seconds = {name: config.nodes[name] for name in payloads}, 60 * config.minutes
    _wait_for_nodes(grid, nodes, time.monotonic() + seconds)
    messages = [
        Message(to_records(payload), nodes[name], "train", ttl=2 * seconds + 60)
        for name, payload in payloads.items()
    ]
    names = dict(zip(grid.push_messages(messages), payloads, strict=True))
    replies, deadline = {}, time.monotonic() + seconds
    while names:
        for reply in grid.pull_messages(list(names)):
            name = names.pop(reply.metadata.reply_to_message_id)
            if reply.has_error():  # its text may hold the hospital's data, so it is not shown
                raise InputError(
                    f"{name} stopped before it answered. Have it join again. {CARRY_ON}"
                )
            replies[name] = from_records(reply.content)
        if names and time.monotonic() > deadline:
            raise InputError(
                f"{listed(names.values())} gave no answer in {config.minutes:g} minutes. "
                f"Have it checked, or raise --timeout. {CARRY_ON}"
            )
        if names:
            time.sleep(1)
    return replies


def _wait_for_nodes(grid: Grid, nodes: Mapping[str, int], deadline: float) -> None:
    """Wait until all these nodes have joined, or raise an error at the deadline."""
    told = False
    while True:
        present = set(grid.get_node_ids())
        if not (absent := [name for name, node in nodes.items() if node not in present]):
            return
        if time.monotonic() > deadline:
            raise InputError(f"{listed(absent)} has not joined. Have it join. {CARRY_ON}")
        if not told:
            status(f"Waiting for {listed(absent)} to join.")
        told = True
        time.sleep(1)
