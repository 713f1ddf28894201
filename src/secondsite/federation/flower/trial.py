"""Run a whole consortium on this machine, over the loopback address, for `federate trial`."""

import re
import shutil
import tempfile
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from secondsite.federation.coordinator import Job
from secondsite.federation.flower import keys, superlink
from secondsite.federation.flower.processes import free_port
from secondsite.federation.flower.supernode import join
from secondsite.federation.node import PARTNERS, Node
from secondsite.report.results import Report
from secondsite.sites.selection import place_name, split_site_path
from secondsite.storage import run_folder
from secondsite.storage.run_folder import locked

TRIAL_FOLDER = "trial"  # in the run folder, for everybody's keys, logs and checkpoints


def names_of(paths: Sequence[Path]) -> list[str]:
    """Name each site as `train` does, but so that the names are distinct and can name folders."""
    plain = (part or place_name(whole) for whole, part in map(split_site_path, paths))
    names = [re.sub(r"^\W+|[^\w .-]", "_", name)[:60] for name in plain]
    taken = [keys.COORDINATOR, *(name.casefold() for name in names)]
    return [f"{n} {at}" if taken.count(n.casefold()) > 1 else n for at, n in enumerate(names, 1)]


def trial(sites: Mapping[str, Path], job: Job, minutes: float, device: str) -> Report:
    """Make keys, start a node for each site, and coordinate the job among them."""
    stop, folder = threading.Event(), job.out / TRIAL_FOLDER
    with locked(job.out), tempfile.TemporaryDirectory() as fresh:
        run_folder.require_free(job.out, job.force or run_folder.is_unfinished(job.out))
        keys.make_keys(Path(fresh), list(sites), keys.LOOPBACK, free_port())
        shutil.copytree(fresh, folder, dirs_exist_ok=True)
        for earlier in folder.glob(f"*/{PARTNERS}"):  # all these sites' data are here anyway
            earlier.unlink()
    with ThreadPoolExecutor(len(sites)) as pool:
        nodes = {n: Node(site, folder / n, n in job.external, device) for n, site in sites.items()}
        joined = [pool.submit(join, node, stop, f"{n}: ") for n, node in nodes.items()]

        def watch() -> None:
            for node in joined:
                if node.done():
                    node.result()

        try:
            return superlink.run(folder / keys.COORDINATOR, job, minutes, watch)
        finally:
            stop.set()
