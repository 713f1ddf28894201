"""The command `federate join`, which runs a SuperNode for one run after another."""

import tempfile
import threading
from dataclasses import asdict, replace
from pathlib import Path

from pydantic_core import to_json

from secondsite.data.files import require_exists
from secondsite.data.places import PART_MARK
from secondsite.errors import InputError
from secondsite.federation.flower import keys
from secondsite.federation.flower.ipc import Events
from secondsite.federation.flower.processes import free_port, running
from secondsite.federation.node import Node
from secondsite.notices import status
from secondsite.storage.folder_lock import locked
from secondsite.training.devices import choose_device

NODE, LOG = "node.json", "flower.log"
_ADMITTED = b"SuperNode ID"


def join(node: Node, stop: threading.Event, prefix: str = "") -> None:
    """Serve the coordinator until `stop` is set, with `prefix` before each line of output.

    `node.folder` holds the hospital's keys. A SuperNode ends with the SuperLink that it knew, so
    another is started for the next run.
    """
    consortium, log = keys.read_keys(node.folder, coordinator=False), node.folder / LOG
    if PART_MARK not in str(node.site):
        require_exists(node.site)
    choose_device(node.device)
    node = replace(node, site=node.site.absolute(), folder=node.folder.resolve())
    address = f"{consortium.host}:{consortium.port}"
    flags: dict[str, object] = {"superlink": address}
    flags["root-certificates"] = node.folder / keys.AUTHORITY
    flags["auth-supernode-private-key"] = node.folder / keys.KEY
    with locked(node.folder), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        scratch = Path(name)
        (scratch / NODE).write_bytes(to_json(asdict(node)))
        events = Events(scratch, prefix)
        status(f"{prefix}Waiting for the coordinator at {address}. Ctrl-C ends this.")
        while not stop.is_set():
            before = log.stat().st_size if log.exists() else 0
            with running("node", flags | {"port": free_port()}, scratch, log) as process:
                while process.poll() is None and not stop.wait(1):
                    events.show_new()
            events.show_new()
            if not stop.is_set() and _ADMITTED not in log.read_bytes()[before:]:
                raise InputError(
                    f"{prefix}Turned away at {address}, or unable to trust it; see {log}. "
                    "Check this machine's clock and the coordinator's, because Flower refuses a "
                    "node whose clock is 5 seconds ahead, or 5 minutes behind. "
                    "Both also need keys from the same `federate keys`. "
                    "After a crash, wait a minute before you join again."
                )
