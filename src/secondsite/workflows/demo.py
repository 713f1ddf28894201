"""Run the demonstration on simulated data."""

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
    """Train a model on two simulated hospitals, and validate it on a third.

    The data is generated on this machine, and nothing is downloaded.

    Args:
        out: The folder for the simulated data, the model and the report. An earlier demo there is
            replaced, but any other run is refused.
        images: Whether to train a classifier on drawn fundus photographs instead of a twin on
            stays. The classifier is then also pruned, explained with Grad-CAM and, if the extra
            `onnx` is installed, exported. This needs the extra `images`.

    Returns:
        The finished run, with its metrics and the paths of its model and report. With `images`, it
        is the run of the pruned model.
    """
    folder = Path(out)
    has_demo_data = (folder / _DATA).is_dir() or (folder / _FUNDI).is_dir()
    is_rerun = has_demo_data and run_folder.read_metrics(folder).get("simulated") is True
    run_folder.require_free(folder, force=is_rerun, fix="Choose another --out.")
    if images:
        return image_demo(folder, folder / _FUNDI, force=is_rerun)
    north, south, east = simulate(folder / _DATA, force=is_rerun).sites
    return train_twin(
        [north, south], folder, external=east, by="Age", epochs=EPOCHS, force=is_rerun
    )
