"""What the SuperLink runs: the coordinator, with Flower as its post."""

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
from secondsite.federation.flower.processes import FOLDER
from secondsite.federation.flower.records import from_records, to_records
from secondsite.federation.protocol import Payload
from secondsite.notices import logger, status
from secondsite.storage.atomic import write_files
from secondsite.storage.folder_lock import locked

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    scratch = Path(os.environ[FOLDER])
    write_events(scratch)
    brief = TypeAdapter(AppConfig).validate_json((scratch / CONFIG).read_bytes())
    with locked(scratch / ALIVE):
        (scratch / STARTED).touch()
        write_files({scratch / OUTCOME: TypeAdapter(AppResult).dump_json(_ending(grid, brief))})


def _ending(grid: Grid, brief: AppConfig) -> AppResult:
    try:
        return AppResult(report=coordinate(brief.job, partial(post, grid, brief), fedavg))
    except InputError as error:
        return AppResult(error=str(error))
    except Exception:
        logger.exception("Stopped by a fault:")
        return AppResult(error=f"The coordinator met the fault above. {CARRY_ON}")


def post(grid: Grid, brief: AppConfig, parcels: Mapping[str, Payload]) -> dict[str, Payload]:
    """Flower raises nothing for a node that is silent, and gives fewer replies."""
    nodes, seconds = {name: brief.nodes[name] for name in parcels}, 60 * brief.minutes
    _await(grid, nodes, time.monotonic() + seconds)
    messages = [
        Message(to_records(parcel), nodes[name], "train", ttl=2 * seconds + 60)
        for name, parcel in parcels.items()
    ]
    names = dict(zip(grid.push_messages(messages), parcels, strict=True))
    back, deadline = {}, time.monotonic() + seconds
    while names:
        for reply in grid.pull_messages(list(names)):
            name = names.pop(reply.metadata.reply_to_message_id)
            if reply.has_error():  # its text is the node's own, and is not shown
                raise InputError(
                    f"{name} stopped before it answered. Have it join again. {CARRY_ON}"
                )
            back[name] = from_records(reply.content)
        if names and time.monotonic() > deadline:
            raise InputError(
                f"{listed(names.values())} gave no answer in {brief.minutes:g} minutes. "
                f"Have it checked, or raise --timeout. {CARRY_ON}"
            )
        time.sleep(bool(names))
    return back


def _await(grid: Grid, nodes: Mapping[str, int], deadline: float) -> None:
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
