"""`demo`."""

from pathlib import Path

from secondsite.runs.results import Run
from secondsite.runs.sources import Place
from secondsite.storage import run_folder
from secondsite.workflows.datasets import simulate
from secondsite.workflows.demo_photos import image_demo
from secondsite.workflows.train import train_twin

EPOCHS = 8
_DATA, _FUNDI = "simulated", "simulated-fundi"


def demo(out: Place = "demo", *, images: bool = False) -> Run:
    """Train on two simulated hospitals and score a third. It replaces only an earlier demo.

    With `images`, do so on drawn fundi, and prune, explain and export too.
    """
    folder = Path(out)
    ours = (folder / _DATA).is_dir() or (folder / _FUNDI).is_dir()
    again = ours and run_folder.read_metrics(folder).get("simulated") is True
    run_folder.require_free(folder, force=again, fix="Choose another --out.")
    if images:
        return image_demo(folder, folder / _FUNDI, force=again)
    north, south, east = simulate(folder / _DATA, force=again).sites
    return train_twin([north, south], folder, external=east, by="Age", epochs=EPOCHS, force=again)
