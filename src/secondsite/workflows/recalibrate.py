"""The command `recalibrate`."""

import copy
from collections.abc import Sequence
from pathlib import Path

from secondsite.errors import InputError, require_range
from secondsite.evidence.calibration import Calibration
from secondsite.evidence.estimate import Undefined
from secondsite.evidence.recalibration import Calibrations
from secondsite.models.abilities import Forecaster
from secondsite.models.base import Model
from secondsite.models.calibration import TuneRows, update_calibration
from secondsite.notices import keep_notices, notice
from secondsite.report.page import ReportTable, Row, Section
from secondsite.report.summary import MIN_VALIDATION_EVENTS
from secondsite.runs.cohort import Split, read_sites
from secondsite.runs.evaluate import (
    MAX_RESAMPLES,
    RESAMPLES,
    Extras,
    ScoredSites,
    evaluate,
    write_run,
)
from secondsite.runs.results import Run
from secondsite.runs.sources import Place, Sources, only_site, subgroup_columns
from secondsite.storage import run_folder
from secondsite.workflows.loading import open_model


@keep_notices()
def recalibrate(
    model: Place,
    site: Sources,
    out: Place,
    *,
    intercept_only: bool = False,
    positive: str | None = None,
    by: str | Sequence[str] = (),
    resamples: int = RESAMPLES,
    seed: int | None = None,
    device: str = "auto",
    force: bool = False,
) -> Run:
    """Refit a model's intercept and slope at a site, and write a run folder.

    The fit uses the site's train and tune patients, and the report compares the model before and
    after on its other patients. A twin's forecast intervals are calibrated again too.

    Args:
        model: A model's file or run folder, or somebody else's linear head.
        site: A path, a data frame or the result of `describe_site`.
        out: The run folder to write.
        intercept_only: Whether to keep the slope, which is safer when the site has few events.
        positive: The label that stands for the event, if the labels are not 0 and 1.
        by: A column that forms subgroups, or a list of them.
        resamples: The number of resamples of patients, from which the intervals come.
        seed: The seed of the split, for somebody else's head. A model file has its own.
        device: `"auto"`, `"cpu"`, `"cuda"` or `"mps"`.
        force: Whether to overwrite earlier results.

    Returns:
        The run, with its model's path, its predictions, its metrics and its report.
    """
    require_range("--resamples", resamples, 0, MAX_RESAMPLES)
    run_folder.require_free(Path(out), force)
    loaded = open_model(Path(model), site, positive, device, seed)
    card, reader = loaded.card, loaded.reader(subgroup_columns(by))
    sites, _ = read_sites(reader, site, (), card.sites, loaded.check_site)
    read = only_site(sites, "A model is recalibrated")
    split = Split.of(read, card.split_seed)
    scored = ScoredSites.of([split.test], [], "recalibrated here")
    before = scored.predictions(loaded)
    original = copy.deepcopy(loaded) if isinstance(loaded, Forecaster) else None

    fitted = dict(zip(card.outcome.names, _fit(loaded, split, not intercept_only), strict=True))
    extras = Extras(
        "Recalibration report", [], [_section(fitted)], metrics={"recalibration": fitted}
    )
    if original and isinstance(loaded, Forecaster):
        # Errors on patients that the model was trained on would make its intervals too narrow.
        parts = [split.tune] if card.has_seen(read.digest) else [split.train, split.tune]
        loaded.calibrate_intervals(read.data.pool([part.trainable() for part in parts]))
        extras.add(loaded.compare_intervals(original, split.test, resamples))
    card.add_change(f"recalibrated at {read.name}", [read])
    evaluation = evaluate(loaded, scored, resamples, before, ("Recalibrated", "Original"))
    return write_run(Path(out), evaluation, extras, force)


def _fit(model: Model, split: Split, slope: bool) -> Calibrations:
    """Update the model's calibration on all of a site but its internal test."""
    data = split.site.data
    known = data.select(~data.ids.is_in(split.test.data.ids.implode()).to_numpy())
    rows = TuneRows.of(known, model.logits(known))
    try:
        fitted = update_calibration(model.card, rows, slope=slope)
    except Undefined as reason:
        fix = "Give it more patients, or try --intercept-only" if slope else "Give it more patients"
        raise InputError(
            f"{split.site.source} cannot recalibrate the model: {reason}. {fix}."
        ) from None
    if slope and rows.events < MIN_VALIDATION_EVENTS:
        notice(
            f"Under {MIN_VALIDATION_EVENTS} of the fitted patients have the event, so the slope is "
            "rough. --intercept-only may hold up better at other sites."
        )
    return fitted


def _section(fitted: dict[str, Calibration]) -> Section:
    text = (
        "New logit = intercept + slope × old logit, fitted on the site's train and tune patients. "
        "An alarm threshold is chosen on them too, unless they have too few events."
    )
    rows: list[Row] = [
        [name, f"{c.intercept:z.3f}", f"{c.slope:.3f}"] for name, c in fitted.items()
    ]
    table = ReportTable("recalibration", "What was fitted", ["Outcome", "Intercept", "Slope"], rows)
    return Section("Recalibration", [text], tables=[table])
