"""`demo`."""

import json
from pathlib import Path

from secondsite.storage import run_folder
from secondsite.workflows.datasets import simulate
from secondsite.workflows.results import Run
from secondsite.workflows.sites import Place
from secondsite.workflows.training import train_twin

EPOCHS = 8
_DATA = "simulated"


def demo(out: Place = "demo") -> Run:
    """Train on two simulated hospitals and score a third. It replaces only an earlier demo."""
    folder = Path(out)
    again = _holds_demo(folder)
    run_folder.require_free(folder, force=again, fix="Choose another --out.")
    north, south, east = simulate(folder / _DATA, force=again).sites
    return train_twin([north, south], folder, external=east, epochs=EPOCHS, force=again)


def _holds_demo(folder: Path) -> bool:
    try:
        metrics = json.loads((folder / run_folder.METRICS).read_bytes())
        return metrics["simulated"] is True and (folder / _DATA).is_dir()
    except (OSError, ValueError, KeyError, TypeError):
        return False
