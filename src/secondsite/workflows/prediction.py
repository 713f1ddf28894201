"""`predict`."""

from collections.abc import Sequence
from pathlib import Path

from secondsite.data.predictions import Predictions
from secondsite.data.site import with_distinct_names
from secondsite.errors import InputError
from secondsite.notices import keep_notices, notice
from secondsite.storage import run_folder
from secondsite.storage.atomic import require_writable, write_files
from secondsite.storage.spreadsheet import csv_bytes
from secondsite.workflows.models import load_model, predictions_at
from secondsite.workflows.results import PredictionFile
from secondsite.workflows.sites import Place, Sources, read_each, subgroup_columns

_HEADER = b"site,patient,id,time,label"


@keep_notices()
def predict(
    model: Place,
    site: Sources,
    out: Place | None = None,
    *,
    positive: str | None = None,
    by: str | Sequence[str] = (),
    device: str = "auto",
    force: bool = False,
) -> PredictionFile:
    """A model's risks for a site, labelled or not. With `out`, they go to that CSV file too."""
    path = None if out is None else Path(out)
    if path:
        _require_replaceable(path, force)
    loaded = load_model(Path(model), site, positive, device)
    sites, parts = read_each(loaded.reader(subgroup_columns(by)), site), []
    for read in with_distinct_names(sites):
        loaded.meet(read)
        if read.simulated or loaded.card.simulated:
            notice("These risks rest on simulated data.")
        if any(earlier.digest == read.digest for earlier in loaded.card.sites):
            notice(f"The model has learned from {read.name}, so these risks are no validation.")
        parts.append(predictions_at(read, loaded.card, loaded.logits(read.data)))
    frame = Predictions.joined(parts).frame()
    if path:
        write_files({path: csv_bytes(frame)})
    return PredictionFile(path, frame)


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
