"""The command `predict`."""

import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from secondsite.arguments import Label, ModelSource, Place, Sources, checked
from secondsite.commands.loading import open_model
from secondsite.errors import InputError
from secondsite.learners.abilities import AnyHorizon
from secondsite.learners.base import Model
from secondsite.learners.predictions import predictions_for
from secondsite.notices import keep_notices, notice
from secondsite.report.results import PredictionFile
from secondsite.storage import run_folder
from secondsite.storage.writing import csv_chunks, require_replaceable, write_files
from secondsite.tables.durations import hours_with_unit

_HEADER = b"site,patient,id,time,label"


@checked
@keep_notices()
def predict(
    model: ModelSource,
    site: Sources,
    out: Place | None = None,
    *,
    positive: Label | None = None,
    by: str | Sequence[str] = (),
    device: str = "auto",
    force: bool = False,
    horizon: float | str | None = None,
) -> PredictionFile:
    """Give a model's predicted risks at a site.

    Args:
        model: A model's file or run folder, or a linear head from other software as .npz or
            .safetensors. In Python it may be a fitted learner or a run.
        site: The site's data, which need not have labels. In Python it may be a data frame or the
            result of `describe_site`, or several sites.
        out: The CSV file to write the predictions to.
        positive: The label that stands for the event, if the labels are not 0 and 1.
        by: One or more columns to copy into the predictions.
        device: Where to compute: "cpu", "cuda", "mps", or "auto" for a GPU if there is one.
        force: Whether to overwrite a file that is not an earlier result of `predict`.
        horizon: For a regression that has learned from follow-up, the time by which the risk is
            wanted: a number in the unit of that follow-up, or a text such as `"90d"`.

    Returns:
        The predictions as a data frame, and the path of their file if one was written.
    """
    path = None if out is None else Path(out)
    if path:
        of_a_run = path.name == run_folder.PREDICTIONS and run_folder.read_metrics(path.parent)
        require_replaceable(path, None if of_a_run else _HEADER, force)
    loaded = open_model(model, site, positive, device)
    if horizon is not None:
        _set_horizon(loaded, str(horizon))
    frame = predictions_for(loaded, site, by).frame()
    if path:
        write_files({path: csv_chunks(frame)})
    return PredictionFile(path, frame)


def _set_horizon(model: Model, given: str) -> None:
    if not ((target := model.card.target) and target.horizon):
        raise InputError("`horizon` needs a model that has learned from follow_up. Leave it out.")
    hours = math.nan
    with suppress(ValueError):
        hours = float(given) * target.unit
    if target.time_unit:
        with suppress(ValueError):
            hours = hours_with_unit(given)
    if not 0 < hours < math.inf:
        forms = (
            f"{target.time_unit}, or a time such as 90d or 6mo"
            if target.time_unit
            else "the unit of follow-up"
        )
        raise InputError(f"`horizon={given}` is not a time. Give a positive number in {forms}.")
    if math.isclose(hours, target.horizon):
        return
    if not isinstance(model, AnyHorizon):
        raise InputError(
            f"{model.description.capitalize()} gives only the risk of {target.words}. For other "
            "horizons, train it again or train a regression."
        )
    model.set_horizon(hours)
    notice(f"The alarm threshold, and any calibration, were chosen for {target.words}.")
