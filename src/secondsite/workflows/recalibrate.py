"""The command `recalibrate`."""

import copy
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from secondsite.data.splits import TEST
from secondsite.errors import InputError, listed, require_range
from secondsite.evidence.calibration import Calibration
from secondsite.evidence.estimate import Undefined
from secondsite.evidence.recalibration import Calibrations
from secondsite.evidence.validation import Role
from secondsite.models.abilities import Forecaster
from secondsite.models.base import Learner, Model
from secondsite.models.calibration import TuneRows, update_calibration
from secondsite.models.card import Card
from secondsite.models.closing_tour import closing_tour, fit_classes, summed_rows
from secondsite.models.tune_sums import TuneSums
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
from secondsite.runs.sources import Place, Sources, subgroup_columns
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
    """Refit a model's intercept and slope at one site or several, and write a run folder.

    At a new site the fit uses the train and tune patients, and the report compares the model before
    and after on the others. A twin's forecast intervals are calibrated again too. Several sites add
    up their sums, and those that the model has learned from use only their tune parts. After a
    chain of `from_model`, that gives the calibration of one run over them all.

    Args:
        model: A model's file or run folder, or somebody else's linear head.
        site: A path, a data frame or the result of `describe_site`. Give several as a list, or as
            a dict by name.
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
    splits = [Split.of(read, card.split_seed) for read in sites]
    trained_here = len(sites) > 1 and all(card.has_seen(read.digest) for read in sites)
    role: Role = "internal test" if trained_here else "recalibrated here"
    scored = ScoredSites.of([split.test for split in splits], [], role)
    before = scored.predictions(loaded)
    original = copy.deepcopy(loaded) if isinstance(loaded, Forecaster) else None

    fitted = dict(zip(card.outcome.names, _fit(loaded, splits, not intercept_only), strict=True))
    extras = Extras(
        "Recalibration report", [], [_section(fitted)], metrics={"recalibration": fitted}
    )
    if original and isinstance(loaded, Forecaster) and len(sites) == 1:
        (split,), (read,) = splits, sites
        # Errors on patients that the model was trained on would make its intervals too narrow.
        parts = [split.tune] if card.has_seen(read.digest) else [split.train, split.tune]
        loaded.calibrate_intervals(read.data.pool([part.trainable() for part in parts]))
        extras.add(loaded.compare_intervals(original, split.test, resamples))
    card.add_change(f"recalibrated at {listed(read.name for read in sites)}", sites)
    evaluation = evaluate(loaded, scored, resamples, before, ("Recalibrated", "Original"))
    return write_run(Path(out), evaluation, extras, force)


def _fit(model: Model, splits: Sequence[Split], slope: bool) -> Calibrations:
    """Update the model's calibration, and return the correction of each outcome."""
    card, several, each = model.card, len(splits) > 1, []
    for split in splits:
        data = split.site.data
        if card.has_seen(split.site.digest) and (several or model.memorises):
            known = split.tune.trainable()
        else:
            known = data.select(split.site.part_of_units(card.split_seed) != TEST)
        each.append(TuneRows.of(known, model.logits(known)))
    trained_here = several and all(card.has_seen(split.site.digest) for split in splits)
    if trained_here and isinstance(model, Learner) and not model.fits_calibration:
        notice("Training fits no calibration for this model, so only its threshold is chosen.")
        closing_tour(card, lambda: [TuneSums.of(rows, card) for rows in each], fit=False)
        return (Calibration(),) * len(card.calibration)
    try:
        fitted = (
            _fit_to_sums(card, each, slope)
            if several
            else update_calibration(card, each[0], slope=slope)
        )
    except Undefined as reason:
        fix = "Give it more patients, or try --intercept-only" if slope else "Give it more patients"
        where = f"The {len(splits)} sites" if several else splits[0].site.source
        raise InputError(f"{where} cannot recalibrate the model: {reason}. {fix}.") from None
    if slope and np.sum([rows.events_by_outcome for rows in each], 0).min() < MIN_VALIDATION_EVENTS:
        notice(
            f"Under {MIN_VALIDATION_EVENTS} of the fitted patients have the event, so the slope is "
            "rough. --intercept-only may hold up better at other sites."
        )
    return fitted


def _fit_to_sums(card: Card, sites: Sequence[TuneRows], slope: bool) -> Calibrations:
    """Do as the closing tour of training does."""

    def gather() -> list[TuneSums]:
        return [TuneSums.of(rows, card) for rows in sites]

    if card.outcome.task != "classes":
        return update_calibration(card, summed_rows(card, gather()), slope=slope)
    before = card.calibration
    fit_classes(card, gather, slope=slope)
    return tuple(
        Calibration(new.intercept - old.intercept * new.slope / old.slope, new.slope / old.slope)
        for old, new in zip(before, card.calibration, strict=True)
    )


def _section(fitted: dict[str, Calibration]) -> Section:
    text = (
        "New logit = intercept + slope × old logit, fitted on patients outside the internal test. "
        "An alarm threshold is chosen on them too, unless they have too few events."
    )
    rows: list[Row] = [
        [name, f"{c.intercept:z.3f}", f"{c.slope:.3f}"] for name, c in fitted.items()
    ]
    table = ReportTable("recalibration", "What was fitted", ["Outcome", "Intercept", "Slope"], rows)
    return Section("Recalibration", [text], tables=[table])
