"""`predict`."""

from collections.abc import Sequence
from pathlib import Path

from secondsite.data.predictions.table import Predictions
from secondsite.data.site import with_distinct_names
from secondsite.models.base import load_model, predictions_at
from secondsite.notices import keep_notices, notice
from secondsite.runs.results import PredictionFile
from secondsite.runs.sources import Place, Sources, read_each, subgroup_columns
from secondsite.storage import run_folder
from secondsite.storage.atomic import require_replaceable, write_files
from secondsite.storage.spreadsheet import csv_pieces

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
        of_a_run = path.name == run_folder.PREDICTIONS and run_folder.read_metrics(path.parent)
        require_replaceable(path, None if of_a_run else _HEADER, force)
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
        write_files({path: csv_pieces(frame)})
    return PredictionFile(path, frame)
