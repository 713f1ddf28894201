"""`federate trial`: a whole consortium on this machine, on loopback."""

import tempfile
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from secondsite.federation import coordinator, keys
from secondsite.federation.hospital import join
from secondsite.federation.processes import free_port
from secondsite.workflows.consortium.job import Job
from secondsite.workflows.consortium.node import Node
from secondsite.workflows.results import Report


def trial(sites: Mapping[str, Path], job: Job, minutes: float, device: str) -> Report:
    stop = threading.Event()
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(len(sites)) as pool:
        folder = Path(name)
        keys.make_keys(folder, list(sites), keys.LOOPBACK, free_port())
        nodes = {n: Node(site, folder / n, n in job.external, device) for n, site in sites.items()}
        joined = [pool.submit(join, node, stop, f"{n}: ") for n, node in nodes.items()]

        def watch() -> None:
            for node in joined:
                if node.done():
                    node.result()

        try:
            return coordinator.run(folder / keys.COORDINATOR, job, minutes, watch)
        finally:
            stop.set()
