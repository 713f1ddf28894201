"""The command `predict`, and the opening of a model: one of ours, or somebody else's head."""

import math
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from pathlib import Path

from secondsite.arguments import MAX_SEED, HoldsModel, Label, ModelSource, Place, Sources, checked
from secondsite.errors import InputError, require_range
from secondsite.learners.abilities import AnyHorizon
from secondsite.learners.base import Model
from secondsite.learners.linear_head import imported_head
from secondsite.learners.predictions import checked_sites, predictions_for
from secondsite.learners.registry import is_equation, load, name_of
from secondsite.notices import keep_notices, notice
from secondsite.report.results import PredictionFile
from secondsite.sites.features import has_several_labels, open_arrays
from secondsite.sites.records.stays import Stays
from secondsite.sites.site import Site
from secondsite.sites.sources import first_source, in_sheet
from secondsite.storage import run_folder
from secondsite.storage.model_file import is_model_file
from secondsite.storage.writing import (
    CSV,
    csv_chunks,
    require_named,
    require_replaceable,
    write_files,
)
from secondsite.tables.durations import Duration, bare_number, horizon_in, two_meanings

_HEADER = b"site,patient,id,time,label"
_TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin")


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
    horizon: float | str | timedelta | None = None,
    sheet: str | None = None,
) -> PredictionFile:
    """Give a model's predicted risks at a site.

    Args:
        model: A model's file or run folder, an equation as .toml, or a linear head from other
            software as .npz or .safetensors. In Python it may be a fitted learner or a run.
        site: The site's data, which need not have labels. In Python it may be a data frame or the
            result of `describe_site`, or several sites.
        out: The CSV file to write the predictions to.
        positive: The label that stands for the event, if the labels are not 0 and 1.
        by: One or more columns to copy into the predictions.
        device: Where to compute: "cpu", "cuda", "mps", or "auto" for a GPU if there is one.
        force: Whether to overwrite a file that is not an earlier result of `predict`.
        horizon: For a regression that has learned from follow-up, or an equation with several
            times, the time by which the risk is wanted: a number in the model's unit, or a text
            such as `"90d"`.
        sheet: The sheet to read in each Excel workbook, if there are several.

    Returns:
        The predictions as a data frame, and the path of their file if one was written.
    """
    (site,) = in_sheet(sheet, site)
    path = None if out is None else Path(out)
    if path:
        require_named(path, CSV)
        of_a_run = path.name == run_folder.PREDICTIONS and run_folder.read_metrics(path.parent)
        require_replaceable(path, None if of_a_run else _HEADER, force)
    loaded = open_model(model, site, positive, device)
    if horizon is not None:
        set_horizon(loaded, horizon)
    check = partial(require_one_meaning, loaded, horizon)
    frame = predictions_for(loaded, checked_sites(loaded, site, by), check).frame()
    if path:
        write_files({path: csv_chunks(frame)})
    return PredictionFile(path, frame)


def set_horizon(model: Model, given: Duration) -> None:
    """Make a model give the risk by this time."""
    if not ((target := model.card.target) and target.horizon):
        raise InputError("`horizon` needs a model that has learned from follow_up. Leave it out.")
    hours = horizon_in(given, target.time_unit) * target.unit
    if math.isclose(hours, target.horizon):
        return
    if not isinstance(model, AnyHorizon):
        raise InputError(
            f"{model.description.capitalize()} gives only the risk of {target.words}. For other "
            "horizons, train it again or train a regression."
        )
    model.set_horizon(hours)
    notice(f"Any alarm threshold and calibration are those for {target.words}.")


def require_one_meaning(model: Model, horizon: Duration | None, site: Site) -> None:
    """Refuse a bare horizon at a site whose times are in another unit than the model's."""
    if (number := bare_number(horizon)) and model.card.target and isinstance(site.data, Stays):
        ours, theirs = model.card.target.time_unit, site.data.clock.named_unit
        if ours and theirs and ours != theirs:
            raise InputError(f"`horizon={horizon}` {two_meanings(number, ours, theirs)}")


def is_ours(given: ModelSource) -> bool:
    """Return whether a model is a fitted learner, a run, an equation or our own file."""
    return (
        isinstance(given, HoldsModel) or is_equation(given) or is_model_file(Path(name_of(given)))
    )


def open_model(
    given: ModelSource, sites: Sources, positive: Label | None, device: str, seed: int | None = None
) -> Model:
    """Load a model file, or import a head from a file of arrays.

    For such a head, the first of `sites` shows whether its outputs are classes or labels, and
    `seed` sets the split. A model file has both already.
    """
    require_range("seed", seed, 0, MAX_SEED)
    positive = None if positive is None else str(positive)
    if not is_ours(given):
        path = Path(name_of(given))
        if path.suffix.lower() in _TORCH_SUFFIXES:
            raise InputError(
                f"{path} is a PyTorch checkpoint. Make a model of it first: "
                f"secondsite train images SITE --backbone {path} --epochs 0 --out DIR"
            )
        with open_arrays(path) as arrays:
            several_labels = partial(has_several_labels, first_source(sites))
            return imported_head(arrays, several_labels, positive, seed or 0)
    model = load(given, device)
    if positive is not None:
        model.set_positive(positive)
    if seed not in (None, model.card.split_seed) and model.kind != "equation":
        raise InputError("The model file fixes the split that it was made on. Leave `seed` out.")
    return model
