"""`demo`."""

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
    again = run_folder.read_metrics(folder).get("simulated") is True and (folder / _DATA).is_dir()
    run_folder.require_free(folder, force=again, fix="Choose another --out.")
    north, south, east = simulate(folder / _DATA, force=again).sites
    return train_twin([north, south], folder, external=east, by="Age", epochs=EPOCHS, force=again)
