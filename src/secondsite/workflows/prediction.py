"""`predict`."""

from pathlib import Path

from secondsite.data.site import read_site
from secondsite.errors import InputError
from secondsite.notices import notice
from secondsite.storage import run_folder
from secondsite.storage.atomic import require_writable, write_files
from secondsite.storage.spreadsheet import csv_bytes
from secondsite.training.devices import choose_device
from secondsite.twin.model import load_twin, meet_site
from secondsite.workflows.results import Predictions, prediction_frame
from secondsite.workflows.sites import Place

_HEADER = b"site,patient,id,time,label,risk"


def predict(
    model: Place,
    site: Place,
    out: Place,
    *,
    positive: str | None = None,
    device: str = "auto",
    force: bool = False,
) -> Predictions:
    """Write a model's risk for each time step of a site, labelled or not, to the CSV file `out`."""
    path = Path(out)
    _require_replaceable(path, force)
    twin = load_twin(run_folder.model_path(Path(model)), choose_device(device))
    read = read_site(Path(site), twin.positive if positive is None else positive)
    meet_site(twin, read.stays, read.name)
    if read.simulated or any(seen.simulated for seen in twin.sites):
        notice("These risks rest on simulated data.")
    if any(seen.digest == read.digest for seen in twin.sites):
        notice(f"The model has learned from {read.name}, so these risks are no validation.")
    frame = prediction_frame(read.name, read.stays, twin.risks(read.stays), twin.alarm.threshold)
    write_files({path: csv_bytes(frame)})
    return Predictions(path, frame)


def _require_replaceable(path: Path, force: bool) -> None:
    """Earlier output of `predict` may be replaced. Anything else needs `force`."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give --out a file name, such as predictions.csv.")
    require_writable(path.parent)
    if path.exists() and not force:
        with path.open("rb") as file:
            ours = file.read(len(_HEADER)) == _HEADER
        of_a_run = (
            path.name == run_folder.PREDICTIONS and path.with_name(run_folder.METRICS).exists()
        )
        if of_a_run or not ours:
            raise InputError(
                f"{path} exists. Choose another --out, or add --force to overwrite it."
            )
