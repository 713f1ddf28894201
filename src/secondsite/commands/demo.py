"""Run the demonstration on simulated data."""

from pathlib import Path

from secondsite.arguments import Place, checked
from secondsite.commands.datasets import simulate
from secondsite.commands.demo_photos import image_demo
from secondsite.commands.demo_visits import visit_demo
from secondsite.commands.train import train_twin
from secondsite.errors import InputError
from secondsite.report.results import Run
from secondsite.storage import run_folder

EPOCHS = 8
_DATA, _FUNDI, _EYES = "simulated", "simulated-fundi", "simulated-eyes"


@checked
def demo(out: Place = "demo", *, images: bool = False, visits: bool = False) -> Run:
    """Train a model on two simulated hospitals, and validate it on a third.

    The data is generated on this machine, and nothing is downloaded.

    Args:
        out: The folder for the simulated data, the model and the report. An earlier demo there is
            replaced, but any other run is refused.
        images: Whether to train a classifier on drawn fundus photographs instead of a twin on
            stays. The classifier is then also pruned, explained with Grad-CAM and, if the extra
            `onnx` is installed, exported. This needs the extra `images`.
        visits: Whether to train a twin on eyes that worsen over irregular visits, with and without
            their drawn photographs, and to chart one eye. This needs the extra `images` too.

    Returns:
        The finished run, with its metrics and the paths of its model and report. With `images`, it
        is the run of the pruned model.
    """
    folder = Path(out)
    if images and visits:
        raise InputError("`images` and `visits` are two demos. Give one.")
    has_demo_data = any((folder / name).is_dir() for name in (_DATA, _FUNDI, _EYES))
    is_rerun = has_demo_data and run_folder.read_metrics(folder).get("simulated") is True
    run_folder.require_free(folder, force=is_rerun, fix="Choose another `out`.")
    if images:
        return image_demo(folder, folder / _FUNDI, force=is_rerun)
    if visits:
        return visit_demo(folder, folder / _EYES, force=is_rerun)
    north, south, east = simulate(folder / _DATA, force=is_rerun).sites
    return train_twin(
        [north, south], folder, external=east, by="Age", epochs=EPOCHS, force=is_rerun
    )
