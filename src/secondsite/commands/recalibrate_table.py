"""Recalibrate a table of somebody else's predictions, for which there is no model."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from secondsite.arguments import RESAMPLES, HoldsModel
from secondsite.calibration.recalibration import Calibrations, calibrated, refit, risks_of
from secondsite.calibration.shrinkage import Spread, shrunk_refit, spreads_in
from secondsite.commands.validate import simulated_sites
from secondsite.errors import InputError, listed, suggestion
from secondsite.experiments.validation import validate_predictions
from secondsite.metrics.calibration import Calibration, clipped
from secondsite.metrics.censoring import FollowUp, repeated_rows
from secondsite.metrics.estimate import Undefined
from secondsite.metrics.meta_analysis import FEWEST_SITES
from secondsite.metrics.site import evaluate_site
from secondsite.metrics.special import logit
from secondsite.metrics.validation import EvaluatedSite, Role, Validation
from secondsite.notices import notice
from secondsite.report.participants import participants_in
from secondsite.report.recalibration import formula, recalibration_section
from secondsite.report.results import Run
from secondsite.report.writer import Extras, write_report
from secondsite.sites import splits
from secondsite.sites.predictions.reading import Columns, read_predictions, read_unlabelled
from secondsite.sites.predictions.table import Predictions
from secondsite.storage import run_folder
from secondsite.storage.model_file import is_model_file
from secondsite.storage.spreadsheet import csv_chunks
from secondsite.tables.names import normalised
from secondsite.tables.reading import TABLE_SUFFIXES, table_of

FOLDS = 5
_HOW = (
    "It was fitted to all the labelled rows, and predictions.csv has the risks that it gives. To "
    f"judge it fairly, this report uses {FOLDS}-fold cross-validation by patient. That mixes "
    "several formulas, so the AUROC may seem to fall, although one formula cannot change it."
)

Fit = Callable[[np.ndarray, np.ndarray, np.ndarray], Calibrations]  # of labels, logits and patients


def is_table(source: Any) -> bool:
    """Return whether the source is a frame or a table's file, and so is no model."""
    if not isinstance(source, str | PathLike):
        return not isinstance(source, HoldsModel)
    return Path(source).suffix.lower() in TABLE_SUFFIXES and not is_model_file(Path(source))


def recalibrate_table(
    source: Any,
    sites: Sequence[Any],
    out: Path,
    columns: Columns,
    *,
    encoding: str | None,
    slope: bool,
    shrink: bool,
    seed: int,
    resamples: int,
    force: bool,
    limit: int,
) -> Run:
    """Fit an update at each site, and write the updated risks with a report on them."""
    whole, labelled, wanted = _read(source, sites, columns, encoding)
    spreads = _spreads(whole) if shrink else ()

    def fit(labels: np.ndarray, logits: np.ndarray, patient: np.ndarray) -> Calibrations:
        if shrink:
            return shrunk_refit(whole.outcome.task, labels, logits, patient, spreads, slope=slope)
        return refit(whole.outcome.task, labels, logits, slope=slope)

    fitted, held_out = _fit_each(labelled, fit, seed)
    risks = wanted.risks.copy()
    for name, rows in _rows_by_site(wanted).items():
        own = fitted[name] if wanted is labelled else next(iter(fitted.values()))
        risks[rows] = _updated(wanted, rows, own)
    frame = replace(wanted, risks=risks).frame()
    before = wanted.frame().select(pl.col("^risk(_.*)?$").name.prefix("original_"))
    frame = frame.with_columns(before)

    roles: dict[str, Role] = dict.fromkeys(fitted, "recalibrated here")
    updated, names = replace(labelled, risks=held_out), ("Recalibrated", "Original")
    validation = validate_predictions(
        updated, roles, simulated_sites(labelled), resamples, limit, labelled, names
    )
    validation = replace(validation, cross_fitted=True)
    if few := [s.name for s in validation.sites if s.evidence.counts.patients < limit]:
        notice(
            f"The update at {listed(few)} rests on under {limit} patients, so only "
            "predictions.csv has it."
        )
        fitted = {name: update for name, update in fitted.items() if name not in few}
    formulas = {name: formula(whole.outcome, own) for name, own in fitted.items()}
    by_site = {
        name: dict(zip(whole.outcome.names, own, strict=True)) for name, own in fitted.items()
    }
    metrics: dict[str, Any] = {"recalibration_by_site": by_site, "formulas": formulas}
    opening = ["The sites were updated one by one, as tables/recalibration.csv gives."]
    if len(fitted) == len(roles) == 1:
        metrics["recalibration"] = next(iter(by_site.values()))
        opening = [f"The formula is: {next(iter(formulas.values()))}."]
    extras = Extras(
        "Recalibration report",
        opening,
        [recalibration_section(whole.outcome, fitted, spreads, _HOW)],
        participants_in(labelled, validation),
        metrics=metrics | {"spread": spreads},
        settings={"shrink": shrink, "intercept_only": not slope, "seed": seed},
        files={run_folder.PREDICTIONS: csv_chunks(frame)},
    )
    return Run(**vars(write_report(out, validation, extras, force)), predictions=frame)


def _read(
    source: Any, sites: Sequence[Any], columns: Columns, encoding: str | None
) -> tuple[Predictions, ...]:
    """Return the rows that show the spread between sites, those to fit, and those to update.

    `sites` are names of sites in the table, or one further table of labelled rows.
    """
    table = table_of(source, "the predictions", encoding=encoding)
    if len(sites) == 1 and not isinstance(sites[0], int) and is_table(sites[0]):
        other = table_of(sites[0], "the site", encoding=encoding)
        own = replace(columns, site=columns.site and other.find(columns.site))
        labelled = replace(read_predictions(other, own, None), alarms=None)
        if labelled.keys["site"].n_unique() > 1:
            raise InputError(
                f"{other.source} has several sites. Give it alone, as the predictions."
            )
        given = read_unlabelled(table, columns, labelled.outcome)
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
    names, known = (
        [normalised(str(site)) for site in sites],
        whole.keys["site"].unique().sort().to_list(),
    )
    for name in names:
        if name not in known:
            raise InputError(
                f"{table.source} has no site {name!r}. {suggestion(name, known)} After "
                "predictions, give names of their sites, or one table of labelled rows, or nothing."
            )
    chosen = whole.select(whole.keys["site"].is_in(names).to_numpy()) if names else whole
    return whole, chosen, chosen


def _spreads(predictions: Predictions) -> tuple[Spread, ...]:
    """Measure how far the calibration is off at the table's sites, if it has enough of them."""
    if predictions.keys["site"].n_unique() < FEWEST_SITES:
        return (Spread(),) * len(predictions.outcome.names)
    sites = [
        EvaluatedSite(
            name, None, False, evaluate_site(replace(own, groups={}), RESAMPLES, curves=False)
        )
        for name, own in predictions.samples().items()
    ]
    return spreads_in(Validation(predictions.outcome, sites, None, RESAMPLES))


def _rows_by_site(predictions: Predictions) -> dict[str, np.ndarray]:
    rows = predictions.keys.select("site").with_row_index().group_by("site", maintain_order=True)
    return {name: own["index"].to_numpy() for (name,), own in rows}


def _logits(predictions: Predictions, rows: np.ndarray) -> np.ndarray:
    risks = clipped(predictions.risks[rows])
    return np.log(risks) if predictions.outcome.task == "classes" else logit(risks)


def _updated(predictions: Predictions, rows: np.ndarray, fitted: Calibrations) -> np.ndarray:
    return risks_of(predictions.outcome.task, calibrated(_logits(predictions, rows), fitted))


def _fit_each(
    predictions: Predictions, fit: Fit, seed: int
) -> tuple[dict[str, Calibrations], np.ndarray]:
    """Return each site's update, and each row's risks under one that was fitted without it."""
    patient, held_out = predictions.patients(), predictions.risks.copy()
    fold = splits.fragment(pl.Series(patient), seed, FOLDS)
    lacking = np.isnan(predictions.risks)
    if predictions.outcome.task == "classes":
        lacking = lacking.any(1, keepdims=True)
    labels = np.where(lacking, np.nan, predictions.labels)

    def fitted_to(rows: np.ndarray) -> Calibrations:
        if predictions.follow_up is not None and predictions.horizon:
            rows = rows[~np.isnan(labels[rows, 0])]
            weights = FollowUp.of(predictions.follow_up[rows], predictions.horizon).weights
            rows = rows[repeated_rows(labels[rows, 0], weights)]
        own = np.unique(patient[rows], return_inverse=True)[1]
        return fit(labels[rows], _logits(predictions, rows), own)

    fitted, failed = {}, {}
    for name, rows in _rows_by_site(predictions).items():
        try:
            fitted[name] = fitted_to(rows)
        except Undefined as reason:
            fitted[name], failed[name] = (Calibration(),) * labels.shape[1], reason
            continue
        for at in np.unique(fold[rows]):
            left = fold[rows] == at
            with suppress(Undefined):  # then these rows keep their original risks
                held_out[rows[left]] = _updated(predictions, rows[left], fitted_to(rows[~left]))
    if len(failed) == len(fitted):
        why = next(iter(failed.values()))
        raise InputError(f"The risks cannot be recalibrated: {why}. Give more labelled patients.")
    if failed:
        notice(f"No update could be fitted at {listed(failed)}, so their risks are unchanged.")
    return fitted, held_out
