"""The command `recalibrate`, and what its report says was fitted, and how that was shrunk."""

import copy
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import polars as pl

from secondsite.arguments import MAX_SEED, RESAMPLES, HoldsModel, Label, Place, Sources, checked
from secondsite.calibration.calibrator import Calibrations, Spread
from secondsite.commands.event_count import EventCount
from secondsite.commands.predict import open_model
from secondsite.commands.validate import EQUATION, codes, equation_file, report_limit
from secondsite.errors import InputError, listed, require_range
from secondsite.experiments.validation import simulated_sites, validate_predictions
from secondsite.learners.abilities import Forecaster
from secondsite.learners.base import Model
from secondsite.learners.card import Card
from secondsite.learners.development import Split, read_sites
from secondsite.learners.predictions import checked_sites, predictions_of
from secondsite.learners.recalibration import (
    FOLDS,
    Update,
    spreads_of_table,
    trained_at_all,
    update_intervals,
    update_model,
    update_table,
    updated_frame,
    with_risks_beside,
)
from secondsite.learners.record import Step
from secondsite.metrics.calibration import Calibration
from secondsite.metrics.sample import Outcome
from secondsite.metrics.validation import Role, Validation
from secondsite.notices import keep_notices, notice
from secondsite.report.development import with_threshold_of
from secondsite.report.page import MOST_SITE_ROWS, Content, ReportTable, Row, Section
from secondsite.report.participants import participants_at, participants_in
from secondsite.report.results import Run
from secondsite.report.validation import Extras
from secondsite.report.writer import (
    ScoredSites,
    add_model,
    evaluate,
    require_folder_for_docx,
    write_report,
    write_run,
)
from secondsite.sites.predictions.columns import Columns
from secondsite.sites.predictions.reading import (
    read_any_predictions,
    read_predictions,
    rows_of_one_site,
    rows_of_sites,
)
from secondsite.sites.predictions.table import Predictions
from secondsite.sites.site import Site
from secondsite.sites.sources import in_sheet, names, only_site, sources, subgroup_columns
from secondsite.storage import run_folder
from secondsite.storage.model_file import is_model_file
from secondsite.storage.writing import csv_chunks
from secondsite.tables.reading import TABLE_SUFFIXES, require_encoding_applies, table_of

if TYPE_CHECKING:
    from secondsite.learners.equations.model import EquationModel

COMPARED = "Recalibrated", "Original"
FOR_ALL, FOR_EACH = "One update for all sites", "Each site's own update"
MOST_BYTES = 2**30  # of the files of the sites' own models together
_HEADING = "Sites of recalibration"
_CROSS_VALIDATED = (
    f"To judge it fairly, this report uses {FOLDS}-fold cross-validation by patient. That mixes "
    "several formulas, so the AUROC may seem to fall, although one formula cannot change it."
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
    docx: bool = False,
    min_cell_count: int | None = None,
    sheet: str | None = None,
    events: int | None = None,
    patients: int | None = None,
) -> Run:
    """Update a model's risks, or a table's, at new sites.

    The update is a new intercept and slope for the logit. It is shrunk towards no change, so that
    it does no harm on average even with few patients. For a model, it is fitted on a site's
    training and tune patients, and the report compares the risks before and after on the others.
    A twin's forecast intervals are calibrated again too. If the model has learned from all of
    several sites, it gets the calibration of one run over them all, which is not shrunk.

    An equation is updated on every patient, and a Cox equation on the scale of its log cumulative
    hazard. Several sites get one update between them, and each gets its own too.

    A site with no labels can give its own count of `events` among some `patients` instead, such as
    last year's. The intercept is then moved until the site's mean risk suits that count.

    Args:
        model: A model's file or run folder, an equation, somebody else's linear head, or a table of
            anybody's predictions. In Python it may be a fitted learner, a run or a data frame.
        site: The site to recalibrate at, or several. After a table of predictions, it is the names
            of the sites to update (by default, all of them), or a second table that has the
            labelled rows.
        out: The run folder to write.
        intercept_only: Whether to keep the slope, and update only the intercept.
        shrink: Whether to shrink the update. If not, it is the maximum likelihood fit.
        label: The column of outcomes in a table of predictions, if it is not named "label".
        risk: The column of risks in such a table, if it is not named "risk".
        patient: The column of patient ids in such a table, if it does not have a usual name.
        site_column: The column of sites in such a table, if it is not named "site".
        missing: One or more codes, such as -1, that stand for a missing value in such a table.
        encoding: The encoding of such a table, if it is a text file that is not UTF-8.
        positive: The label that stands for the event, if the labels are not 0 and 1.
        by: One or more columns that form subgroups.
        resamples: The number of resamples of patients, from which the intervals come.
        seed: The seed of the split, for an equation or somebody else's head or table. A model's
            file has its own.
        device: Where to compute: "cpu", "cuda", "mps", or "auto" for a GPU if there is one.
        force: Whether to overwrite earlier results.
        docx: Whether to write report.docx too, which is the report as a manuscript for Word.
        min_cell_count: For a table of predictions, the count under which the report hides
            patients. It is 11 by default, and 1 shows everything.
        sheet: The sheet to read in each Excel workbook, if there are several.
        events: How many of `patients` had the event, in place of labels.
        patients: The number of the hospital's patients among whom `events` were counted. They must
            be like those of the site.

    Returns:
        The run, with its model, its predictions, its metrics and its report. For a table of
        predictions, it has the updated risks and no model.
    """
    require_folder_for_docx(out, docx, force)
    model, site = in_sheet(sheet, model, site)
    require_range("seed", seed, 0, MAX_SEED)
    folder, slope = run_folder.free_folder(out, force), not intercept_only
    columns = Columns(label, risk, patient, site_column, missing=codes(missing))

    if (events is None) != (patients is None) or not 0 <= (events or 0) <= (patients or 0):
        raise InputError("Give both `events` and `patients`, with no more events than patients.")
    if events is not None and patients is not None:
        if docx or names(by):
            raise InputError(
                "With a count of events, nothing is validated. Leave out `docx` and `by`."
            )
        counted = EventCount(events, patients, shrink, folder, force)
        if is_table(model):
            require_encoding_applies([model], encoding)
            table = table_of(model, "the predictions", encoding=encoding)
            rows = read_any_predictions(table, columns, None)
            rows = rows.select(rows_of_one_site(rows, sources(site), table.source))
            return counted.table(rows, report_limit(min_cell_count, model))

    if is_table(model):
        limit = report_limit(min_cell_count, model)
        event = None if positive is None else str(positive)
        columns = replace(columns, positive=event, by=subgroup_columns(by))
        whole, labelled, wanted = _read_tables(model, sources(site), columns, encoding)
        spreads = spreads_of_table(whole) if shrink else ()
        update, own, joint = update_table(labelled, spreads, seed or 0, slope=slope)
        simulated, other = simulated_sites(labelled), {FOR_ALL: joint} if update.together else {}
        validation = _judged(own, labelled, other, update, simulated, resamples, limit)
        frame = updated_frame(wanted, update)
        extras = replace(_table_extras(update, validation), docx=docx)
        extras.participants = participants_in(labelled, validation)
        extras.settings["seed"] = seed or 0
        extras.files[run_folder.PREDICTIONS] = csv_chunks(frame)
        return Run(**vars(write_report(folder, validation, extras, force)), predictions=frame)

    if encoding or min_cell_count is not None or columns != Columns(missing=[]):
        raise InputError(
            "Names of columns, `missing`, `encoding` and `min_cell_count` are for a table of "
            "predictions. For a model's site, give them in a site.toml."
        )
    if not sources(site):
        raise InputError("A model holds no data. After it, name the site to recalibrate it at.")
    loaded = open_model(model, site, positive, device, seed).shareable()
    if events is not None:
        return counted.model(loaded, only_site(list(checked_sites(loaded, site)), "A count is"))
    card, reader = loaded.card, loaded.reader(subgroup_columns(by))
    sites, _ = read_sites(reader, site, (), card.sites, loaded.check_site)
    if 0 < len(plain := [one.name for one in sites if not one.data.followed()]) < len(sites):
        raise InputError(
            f"Some of the sites have follow-up, but not {listed(plain)}. Give follow_up at all of "
            "them, or recalibrate at each kind on its own."
        )
    if loaded.kind == "equation":
        equation = cast("EquationModel", loaded)
        validation, extras, frame = _update_equation(
            equation, sites, seed or 0, resamples, slope, shrink
        )
        extras.files[run_folder.PREDICTIONS] = frame
        report = write_report(folder, validation, replace(extras, docx=docx), force)
        return Run(**vars(report), predictions=frame, file=extras.model)
    splits = [Split.of(one, card.split_seed) for one in sites]
    role: Role = "internal test" if trained_at_all(card, sites) else "recalibrated here"
    scored = ScoredSites.of([split.test for split in splits], [], role)
    before, seen = scored.predictions(loaded), card.has_seen(sites[0].public_digest)
    original = copy.deepcopy(loaded) if isinstance(loaded, Forecaster) else None
    update, cards = update_model(loaded, splits, slope=slope, shrink=shrink)
    if isinstance(loaded, Forecaster):
        loaded.correct_effects_at([split.whole() for split in splits])
    whom = "all the patients" if sites[0].fitted_whole else "patients outside the test part"
    how = f"It was fitted on {whom}. The Methods say on how many."
    files = _site_models(loaded, cards) if folder else {}
    extras = _model_extras(card.outcome, update, how, sites, files, ".safetensors")
    if isinstance(loaded, Forecaster) and len(sites) == 1:
        update_intervals(loaded, splits[0], seen=seen)
        if loaded.forecasts:
            from secondsite.report.twin import interval_supplement  # it imports torch

            extras.add(interval_supplement(original, loaded, splits[0].test, resamples))  # type: ignore[arg-type]
    evaluation = evaluate(loaded, scored, resamples, [before], COMPARED)
    extras.participants = participants_at(
        sites, [], card.split_seed, evaluation.validation, _HEADING
    )
    return write_run(folder, evaluation, replace(extras, docx=docx), force)


def is_table(source: Any) -> bool:
    """Return whether the source is a frame or a table's file, and so is no model."""
    if not isinstance(source, str | PathLike):
        return not isinstance(source, HoldsModel)
    return Path(source).suffix.lower() in TABLE_SUFFIXES and not is_model_file(Path(source))


def _read_tables(
    source: Any, sites: Sequence[Any], columns: Columns, encoding: str | None
) -> tuple[Predictions, ...]:
    """Return the rows that show the spread between sites, those to fit, and those to update.

    `sites` are names of sites in the table, or one further table of labelled rows.
    """
    further = len(sites) == 1 and not isinstance(sites[0], int) and is_table(sites[0])
    require_encoding_applies([source, *sites] if further else [source], encoding)
    table = table_of(source, "the predictions", encoding=encoding)
    if further:
        other = table_of(sites[0], "the site", encoding=encoding)
        named = replace(columns, site=columns.site and other.find(columns.site))
        labelled = replace(read_predictions(other, named, None), alarms=None)
        if labelled.keys["site"].n_unique() > 1:
            raise InputError(
                f"{other.source} has several sites. Give it alone, as the predictions."
            )
        given = read_any_predictions(table, columns, labelled.outcome)
        if given.keys["site"].n_unique() == 1:
            return labelled, labelled, given
        if np.isnan(given.labels).all():
            raise InputError(
                f"{table.source} has several sites and no labels, but an update is for one site. "
                "Give only the rows of the site that the labelled table comes from."
            )
        notice(f"{table.name} only shows how sites differ. The risks of {other.name} are updated.")
        return given, labelled, labelled
    whole = replace(read_predictions(table, columns, None), alarms=None)
    chosen = whole.select(rows_of_sites(whole, sites, table.source))
    return whole, chosen, chosen


def _judged(
    held_out: Predictions,
    original: Predictions,
    other: Mapping[str, Predictions],
    update: Update,
    simulated: Sequence[str],
    resamples: int,
    limit: int,
) -> Validation:
    """Compare cross-validated risks with the original ones and, at several sites, with those of the
    `other` way to update them."""
    other = other if len(update.by_site) > 1 else {}
    roles: dict[str, Role] = dict.fromkeys(update.by_site, "recalibrated here")
    against, names = [original, *other.values()], (*COMPARED, *other)
    found = validate_predictions(held_out, roles, simulated, resamples, limit, against, names)
    return replace(found, cross_fitted=True)


def _update_equation(
    model: "EquationModel",
    sites: Sequence[Site],
    seed: int,
    resamples: int,
    slope: bool,
    shrink: bool,
) -> tuple[Validation, Extras, pl.DataFrame]:
    """An equation has no test part, so it is updated on every patient, as a table of risks is."""
    card, scored = model.card, ScoredSites.of(sites, [])
    card.adopt_limits(sites)
    before = scored.predictions(model)
    spreads = spreads_of_table(before) if shrink else ()
    update, own, joint = update_table(
        before, spreads, seed, slope=slope, of_hazard=model.of_hazard, fewest=card.min_patients
    )
    if not update.together:
        raise InputError("No one update fits all these sites. Recalibrate at each by itself.")
    simulated = [site.name for site in sites if site.simulated]
    validation = _judged(joint, before, {FOR_EACH: own}, update, simulated, resamples, scored.limit)
    counts = {site.name: site.evidence.counts for site in validation.sites}

    def updated(fitted: Calibrations, at: Sequence[Site]) -> "EquationModel":
        new = model.updated(fitted)
        new.card.add_change(f"recalibrated at {listed(site.name for site in at)}", at)
        steps = (Step("updated" if slope else "intercept updated", "recalibration"),)
        new.card.record = replace(card.record, calibration=card.record.calibration + steps)
        return new

    each = {
        site.name: updated(fitted, [site])
        for site in (sites if len(sites) > 1 else ())
        if (fitted := update.by_site[site.name]) != (Calibration(),)
        and counts[site.name].patients >= scored.limit
    }
    after = updated(update.together, sites)
    files = {name: equation_file(one) for name, one in each.items()}
    if len(sites) > 1:
        update = replace(update, by_site={name: update.by_site[name] for name in each})
    how = f"It was fitted to every labelled patient, and {EQUATION} has it. {_CROSS_VALIDATED}"
    extras = _model_extras(card.outcome, update, how, sites, files, ".toml")
    add_model(extras, after, {}, validation := with_threshold_of(card, validation))
    extras.files[EQUATION] = equation_file(after)
    extras.settings["seed"] = seed
    extras.participants = participants_at(sites, [], None, validation, _HEADING)
    beside = {"original_": before.risks}
    if len(sites) > 1:
        theirs = (predictions_of(each.get(site.name, model), site).risks for site in sites)
        beside["own_site_"] = np.concatenate(list(theirs))
    return validation, extras, with_risks_beside(scored.predictions(after), beside)


def _site_models(model: Model, cards: Mapping[str, Card]) -> dict[str, Content]:
    """Return the model's file with each site's own card, unless those would fill the disk."""
    files: dict[str, Content] = {}
    for name, card in cards.items():
        (own := copy.copy(model)).card = card
        files[name] = file = own.to_file()
        size = len(cards) * sum(tensor.nbytes for tensor in file.tensors.values())
        if file.why_not_stored or size > MOST_BYTES:
            notice("For a file with a site's own update, recalibrate at that site alone.")
            return {}
    return files


def _model_extras(
    outcome: Outcome,
    update: Update,
    how: str,
    sites: Sequence[Site],
    files: Mapping[str, Content],
    suffix: str,
) -> Extras:
    """Return what the report on a recalibrated model has beside its validation, with the `files` of
    the sites that have their own update."""
    paths: dict[str, str] = {}
    for name in files:
        stem = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")[:60] or "site"
        taken = {path.casefold() for path in paths.values()}
        tried = (f"sites/{stem}{f'_{n}' * (n > 1)}{suffix}" for n in count(1))
        paths[name] = next(path for path in tried if path.casefold() not in taken)
    if len(sites) > 1:
        how += " The model has the update for all the sites."
        how += " Each site's own update is a model in the folder sites." * bool(files)
        if few := [site.name for site in sites if site.name not in update.by_site]:
            notice(f"These sites have too few patients for an update of their own: {listed(few)}.")
    extras = _extras(outcome, update, how, paths, several=len(sites) > 1)
    extras.files |= {paths[name]: file for name, file in files.items()}
    return extras


def _table_extras(update: Update, validation: Validation) -> Extras:
    """Return the same for a table. An update that rests on few patients is not published, and nor
    is the one for all the sites if only a few patients set it apart from the others."""
    how = "It was fitted to all the labelled rows, and predictions.csv has the risks that it gives."
    outcome, limit, several = validation.outcome, validation.limit, len(update.by_site) > 1
    sizes = {site.name: site.evidence.counts.patients for site in validation.sites}
    if few := [name for name, size in sizes.items() if size < limit]:
        notice(
            f"The update at {listed(few)} rests on under {limit} patients, so only "
            "predictions.csv has it."
        )
    shown = {site: fitted for site, fitted in update.by_site.items() if site not in few}
    hidden = bool(few) and sum(sizes[name] for name in few) < limit
    update = replace(update, by_site=shown, together=None if hidden else update.together)
    extras = _extras(outcome, update, f"{how} {_CROSS_VALIDATED}", {}, several=several)
    opening = "The sites were updated one by one, as tables/recalibration.csv gives."
    if update.together:
        formula = _formula(outcome, update.together, update.of_hazard)
        for_all = f"{opening} One update for them all is: {formula}."
        opening = for_all if several else f"The formula is: {formula}."
    extras.opening.append(opening)
    return extras


def _extras(
    outcome: Outcome, update: Update, how: str, paths: Mapping[str, str], *, several: bool
) -> Extras:
    score = "log cumulative hazard" if update.of_hazard else "logit"
    text = [f"New {score} = intercept + slope × old {score}. {how}", _shrinkage(update.spreads)]
    each = update.by_site.items()
    metrics: dict[str, object] = {
        "recalibration_by_site": {site: _by_outcome(outcome, fitted) for site, fitted in each},
        "formulas": {site: _formula(outcome, fitted, update.of_hazard) for site, fitted in each},
        "recalibration_scale": score,
        "spread": update.spreads,
        **({"site_files": paths} if paths else {}),
    }
    lines = [(site, fitted, paths.get(site, "")) for site, fitted in each]
    if update.together:
        metrics["recalibration"] = _by_outcome(outcome, update.together)
        metrics["formula"] = formula = _formula(outcome, update.together, update.of_hazard)
        text.append(f"As a formula{' for all the sites' * several}: {formula}.")
        lines[:0] = [("All the sites together", update.together, run_folder.MODEL)] * several
    rows: list[Row] = [
        [site, name, f"{line.intercept:z.4f}", f"{line.slope:.4f}", *[path] * bool(paths)]
        for site, fitted, path in lines
        for name, line in _by_outcome(outcome, fitted).items()
    ]
    header = ["Fitted at", "Outcome", "Intercept", "Slope", *["File"] * bool(paths)]
    table = ReportTable("recalibration", "What was fitted", header, rows, most_rows=MOST_SITE_ROWS)
    return Extras(
        title="Recalibration report",
        sections=[Section("Recalibration", text, tables=[table])],
        metrics=metrics,
        settings={"shrink": bool(update.spreads), "intercept_only": not update.slope},
    )


def _by_outcome(outcome: Outcome, fitted: Calibrations) -> dict[str, Calibration]:
    return dict(zip(outcome.names, fitted, strict=True))


def _formula(outcome: Outcome, fitted: Calibrations, of_hazard: bool) -> str:
    """Return the updated risks as a formula of the original ones."""
    lines = {
        "risk" if outcome.task == "binary" else f"risk_{name}": (
            f"{line.intercept:z.6g} + {line.slope:.6g}"
        )
        for name, line in _by_outcome(outcome, fitted).items()
    }
    if of_hazard:
        return f"updated risk = 1 - exp(-exp({lines['risk']} * ln(-ln(1 - risk))))"
    if outcome.task == "classes":
        terms = (f"exp({line} * ln({risk}))" for risk, line in lines.items())
        return f"updated risks = {', '.join(terms)}, each divided by their sum"
    return "; ".join(
        f"updated {risk} = 1 / (1 + exp(-({line} * ln({risk} / (1 - {risk})))))"
        for risk, line in lines.items()
    )


def _shrinkage(spreads: Sequence[Spread]) -> str:
    if not spreads:
        return "The update is the maximum likelihood fit, with no shrinkage."
    sites = max(spread.sites for spread in spreads)
    source = (
        f"as measured at {sites:,} sites" if sites else "which is assumed, as it was not measured"
    )
    text = (
        "The update is shrunk towards no change, the more so the fewer patients there are. It is "
        f"weighed against how far a model is off at a new site, {source}"
    )
    if len(spreads) > 1:
        return f"{text}."
    (prior,) = spreads
    return f"{text}: {prior.intercept:.2f} in the intercept, and {prior.slope:.2f} in the slope."
