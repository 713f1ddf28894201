"""The command `predict`."""

from collections.abc import Sequence
from pathlib import Path

from secondsite.data.predictions.table import Predictions
from secondsite.data.site import with_distinct_names
from secondsite.notices import keep_notices, notice
from secondsite.runs.predictions import predictions_of
from secondsite.runs.results import PredictionFile
from secondsite.runs.sources import Place, Sources, read_each, subgroup_columns
from secondsite.storage import run_folder
from secondsite.storage.atomic import require_replaceable, write_files
from secondsite.storage.spreadsheet import csv_chunks
from secondsite.workflows.loading import open_model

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
    """Give a model's risks at a site, which need not have labels.

    Args:
        model: A model's file or run folder, or somebody else's linear head as `.npz` or
            `.safetensors`.
        site: A path, a data frame or the result of `describe_site`.
        out: A CSV file to write the predictions to.
        positive: The label that stands for the event, if the labels are not 0 and 1.
        by: A column to copy into the predictions, or a list of them.
        device: `"auto"`, `"cpu"`, `"cuda"` or `"mps"`.
        force: Whether to overwrite a file that is not an earlier result of `predict`.

    Returns:
        The predictions as a data frame, and the path of their file if one was written.
    """
    path = None if out is None else Path(out)
    if path:
        of_a_run = path.name == run_folder.PREDICTIONS and run_folder.read_metrics(path.parent)
        require_replaceable(path, None if of_a_run else _HEADER, force)
    loaded = open_model(Path(model), site, positive, device)
    sites, parts = read_each(loaded.reader(subgroup_columns(by)), site), []
    for read in with_distinct_names(sites):
        loaded.check_site(read)
        if read.simulated or loaded.card.simulated:
            notice("These risks rest on simulated data.")
        if loaded.card.has_seen(read.digest):
            notice(
                f"The model has learned from {read.name}, so these risks are no validation.",
                read.name,
            )
        parts.append(predictions_of(loaded, read))
    frame = Predictions.joined(parts).frame()
    if path:
        write_files({path: csv_chunks(frame)})
    return PredictionFile(path, frame)
