"""The command `recalibrate`."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from secondsite.arguments import MAX_RESAMPLES, MAX_SEED, RESAMPLES, Label, Place, Sources, checked
from secondsite.calibration.recalibration import Calibrations
from secondsite.commands.loading import open_model
from secondsite.commands.recalibrate_table import is_table, recalibrate_table
from secondsite.commands.validate import codes, report_limit
from secondsite.errors import InputError, listed, require_range
from secondsite.learners.abilities import Forecaster
from secondsite.learners.base import Fittable, Model
from secondsite.learners.calibration import (
    Tune,
    TuneRows,
    calibrate_after_training,
    update_calibration,
)
from secondsite.learners.closing_tour import SummedTune
from secondsite.learners.development import Split, read_sites
from secondsite.metrics.calibration import Calibration
from secondsite.metrics.estimate import Undefined
from secondsite.metrics.validation import Role
from secondsite.notices import keep_notices, notice
from secondsite.report.participants import participants_at
from secondsite.report.recalibration import recalibration_section
from secondsite.report.results import Run
from secondsite.report.writer import Extras, ScoredSites, evaluate, write_run
from secondsite.sites.predictions.reading import Columns
from secondsite.sites.sources import sources, subgroup_columns
from secondsite.sites.splits import TEST
from secondsite.storage import run_folder

EVENTS_FOR_A_SLOPE = 100  # with fewer, a slope that is not shrunk is rough
_HOW = (
    "It was fitted on patients outside the test part. An alarm threshold is chosen on them too, "
    "unless they have too few events."
)


@checked
@keep_notices()
def recalibrate(
    model: Any,
    site: Sources = (),
    out: Place | None = None,
    *,
    intercept_only: bool = False,
    shrink: bool = True,
    label: str | None = None,
    risk: str | None = None,
    patient: str | None = None,
    site_column: str | None = None,
    missing: str | float | Sequence[str | float] = (),
    encoding: str | None = None,
    positive: Label | None = None,
    by: str | Sequence[str] = (),
    resamples: int = RESAMPLES,
    seed: int | None = None,
    device: str = "auto",
    force: bool = False,
    min_cell_count: int | None = None,
) -> Run:
    """Refit a model's intercept and slope at one site or several, and write a run folder.

    The update is shrunk towards no change, so that it does no harm on average even with few
    patients. At a new site the fit uses the train and tune patients, and the report compares the
    model before and after on the others. A twin's forecast intervals are calibrated again too. Of
    several sites, those that the model has learned from use only their tune parts. After a chain of
    `from_model`, that gives the calibration of one run over them all, which is not shrunk.

    Args:
        model: A model's file or run folder, somebody else's linear head, or a table of anybody's
            predictions as a path or a data frame.
        site: A path, a data frame or the result of `describe_site`. Give several as a list, or as
            a dict by name. For a table of predictions, it is the names of the sites to update (by
            default, all of them), or a second table that has the labelled rows.
        out: The run folder to write.
        intercept_only: Whether to keep the slope, and update only the intercept.
        shrink: Whether to shrink the update. If not, it is the maximum likelihood fit.
        label: For a table of predictions, the column of outcomes, if it is not named `label`.
        risk: Its column of risks, if that is not named `risk`.
        patient: Its column of patient ids, if that does not have a usual name.
        site_column: Its column of sites, if not named `site`. The command calls it `--site`.
        missing: One or more codes, such as -1, that stand for a missing value in it.
        encoding: Its encoding, if it is a text file that is not UTF-8.
        positive: The label that stands for the event, if the labels are not 0 and 1.
        by: A column that forms subgroups, or a list of them.
        resamples: The number of resamples of patients, from which the intervals come.
        seed: The seed of the split, for a foreign head or table. A model file has its own.
        device: `"auto"`, `"cpu"`, `"cuda"` or `"mps"`.
        force: Whether to overwrite earlier results.
        min_cell_count: For a table of predictions, the count under which the report hides
            patients. It is 11 by default, and 1 shows everything.

    Returns:
        The run, with its model's path, its predictions, its metrics and its report. For a table
        of predictions, it has the updated risks and no model.
    """
    require_range("resamples", resamples, 0, MAX_RESAMPLES)
    if out is None:
        raise InputError("recalibrate writes a run folder. Name it as `out`.")
    run_folder.require_free(Path(out), force)
    columns = Columns(label, risk, patient, site_column, missing=codes(missing))
    if is_table(model):
        require_range("seed", seed, 0, MAX_SEED)
        event = None if positive is None else str(positive)
        return recalibrate_table(
            model,
            sources(site),
            Path(out),
            replace(columns, positive=event, by=subgroup_columns(by)),
            encoding=encoding,
            slope=not intercept_only,
            shrink=shrink,
            seed=seed or 0,
            resamples=resamples,
            force=force,
            limit=report_limit(min_cell_count, model),
        )
    if encoding or min_cell_count is not None or columns != Columns(missing=[]):
        raise InputError(
            "`label`, `risk`, `patient`, `site`, `missing`, `encoding` and `min_cell_count` are "
            "for a table of predictions. For a model's site, give them in a site.toml."
        )
    if not sources(site):
        raise InputError(f"{model} holds no data. Name the site to recalibrate it at after it.")
    loaded = open_model(model, site, positive, device, seed).shareable()
    card, reader = loaded.card, loaded.reader(subgroup_columns(by))
    sites, _ = read_sites(reader, site, (), card.sites, loaded.check_site)
    if 0 < len(plain := [read.name for read in sites if not read.data.followed()]) < len(sites):
        raise InputError(
            f"Some of the sites have follow-up, but not {listed(plain)}. Give follow_up at all of "
            "them, or recalibrate at each kind on its own."
        )
    splits = [Split.of(read, card.split_seed) for read in sites]
    trained_here = len(sites) > 1 and all(card.has_seen(read.public_digest) for read in sites)
    role: Role = "internal test" if trained_here else "recalibrated here"
    scored = ScoredSites.of([split.test for split in splits], [], role)
    before = scored.predictions(loaded)
    original = copy.deepcopy(loaded) if isinstance(loaded, Forecaster) else None

    shrink = shrink and not trained_here  # the end of a chain is part of its training
    fitted, spreads = (
        _fit(loaded, splits, not intercept_only, shrink),
        card.spreads if shrink else (),
    )
    names = listed(read.name for read in sites)
    extras = Extras(
        "Recalibration report",
        sections=[recalibration_section(card.outcome, {names: fitted}, spreads, _HOW)],
        metrics={
            "recalibration": dict(zip(card.outcome.names, fitted, strict=True)),
            "spread": spreads,
        },
        settings={"shrink": shrink, "intercept_only": intercept_only},
    )
    if original and isinstance(loaded, Forecaster) and len(sites) == 1:
        (split,), (read,) = splits, sites
        # Errors on patients that the model was trained on would make its intervals too narrow.
        parts = [split.tune] if card.has_seen(read.public_digest) else [split.train, split.tune]
        loaded.calibrate_intervals(read.data.pool([part.trainable() for part in parts]))
        if loaded.forecasts:
            from secondsite.report.twin import interval_supplement  # it imports torch

            extras.add(interval_supplement(original, loaded, split.test, resamples))  # type: ignore[arg-type]
    card.add_change(f"recalibrated at {names}", sites)
    evaluation = evaluate(loaded, scored, resamples, before, ("Recalibrated", "Original"))
    extras.participants = participants_at(
        sites, [], card.split_seed, evaluation.validation, "Sites of recalibration"
    )
    return write_run(Path(out), evaluation, extras, force)


def _fit(model: Model, splits: Sequence[Split], slope: bool, shrink: bool) -> Calibrations:
    """Update the model's calibration, and return the correction of each outcome."""
    card, several, each = model.card, len(splits) > 1, []
    card.adopt_limits([split.site for split in splits])
    parts, logits = [], []
    for split in splits:
        data = split.site.data
        if card.has_seen(split.site.public_digest) and (several or model.memorises):
            known = split.tune.trainable()
        else:
            known = data.select(split.site.part_of_units(card.split_seed) != TEST)
        parts.append(known)
        logits.append(model.logits(known))
        each.append(TuneRows.of(known, logits[-1]))
    trained_here = several and all(card.has_seen(split.site.public_digest) for split in splits)
    tune: Tune = SummedTune.of(each, card) if trained_here else each[0]
    if trained_here and isinstance(model, Fittable) and not model.fits_calibration:
        notice("Training fits no calibration for this model, so only its threshold is chosen.")
        calibrate_after_training(card, tune, None, fit=False)
        return (Calibration(),) * len(card.calibration)
    if several and not trained_here:
        tune = TuneRows.of(parts[0].pool(parts), np.concatenate(logits))
    try:
        fitted = update_calibration(card, tune, slope=slope, shrink=shrink)
    except Undefined as reason:
        fix = "Give it more patients" + (
            "" if shrink or trained_here else ", or leave `shrink=False` out"
        )
        where = f"The {len(splits)} sites" if several else splits[0].site.source
        raise InputError(f"{where} cannot recalibrate the model: {reason}. {fix}.") from None
    if slope and not shrink and tune.events < EVENTS_FOR_A_SLOPE:
        notice(
            f"Under {EVENTS_FOR_A_SLOPE} of the fitted patients have the event, so the slope is "
            "rough. `intercept_only=True` may hold up better at other sites."
        )
    return fitted
