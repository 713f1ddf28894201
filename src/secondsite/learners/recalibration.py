"""Update a model, or a table of somebody else's risks, from labelled patients at new sites."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import polars as pl

from secondsite.arguments import RESAMPLES
from secondsite.calibration.calibrator import (
    Calibrations,
    Spread,
    calibrated,
    log_log_loss,
    log_loss,
    refit,
    risks_of,
    scores_of,
    spreads_in,
)
from secondsite.errors import InputError, listed
from secondsite.learners.abilities import Forecaster
from secondsite.learners.base import Fittable, Model
from secondsite.learners.calibration import (
    CrossFit,
    SummedTune,
    Tune,
    TuneRows,
    patients_by_label,
    set_threshold,
    update_calibration,
)
from secondsite.learners.card import Card
from secondsite.learners.development import Split
from secondsite.learners.predictions import accepted_parts
from secondsite.metrics.calibration import Calibration
from secondsite.metrics.censoring import FollowUp, repeated_rows
from secondsite.metrics.estimate import Undefined
from secondsite.metrics.meta_analysis import FEWEST_SITES
from secondsite.metrics.sample import Task
from secondsite.metrics.site import evaluate_site
from secondsite.metrics.validation import EvaluatedSite, Validation
from secondsite.notices import keep_notices, notice
from secondsite.sites.predictions.table import Predictions
from secondsite.sites.site import Site
from secondsite.sites.splits import TEST, fragment

EVENTS_FOR_A_SLOPE = 100  # with fewer, a slope that is not shrunk is rough
FOLDS = 5  # of the patients, by which the update of a table is judged


@dataclass(frozen=True)
class Update:
    """How risks were recalibrated."""

    together: Calibrations | None  # the correction of each outcome at all the sites, if one fits
    by_site: dict[str, Calibrations]  # and at each site by itself
    spreads: tuple[Spread, ...]  # the prior of each outcome; none if the update was not shrunk
    slope: bool  # whether the slope was fitted too
    of_hazard: bool = False  # whether it corrects the log cumulative hazard, and not the logit


def trained_at_all(card: Card, sites: Sequence[Site]) -> bool:
    """Return whether these are several sites that the model has learned from.

    Calibrating it there is the end of its training, so it is done from totals and is not shrunk.
    """
    return len(sites) > 1 and all(card.has_seen(site.public_digest) for site in sites)


def update_model(
    model: Model, splits: Sequence[Split], *, slope: bool, shrink: bool
) -> tuple[Update, dict[str, Card]]:
    """Update a model's calibration and threshold in place, on patients outside the test parts.

    With several sites, also return the card that each site's own update gives, where one fits.
    """
    card, sites = model.card, [split.site for split in splits]
    card.adopt_limits(sites)
    tunes = [split.tune.trainable() for split in splits]
    parts = [
        tuned
        if card.has_seen(split.site.public_digest) and (len(sites) > 1 or model.memorises)
        else split.site.data.select(split.site.part_of_units(card.split_seed) != TEST)
        for split, tuned in zip(splits, tunes, strict=True)
    ]
    only_tune = all(part is tuned for part, tuned in zip(parts, tunes, strict=True))
    parts = accepted_parts(model, sites, parts, "recalibration")
    logits, from_totals = [model.logits(part) for part in parts], trained_at_all(card, sites)
    by_site, cards = {}, {}
    for site, part, scores in zip(sites, parts, logits, strict=True) if len(sites) > 1 else ():
        own, rows = replace(card), replace(TuneRows.of(part, scores), among="recalibration")
        if rows.size >= max(card.min_patients, card.min_cell_count):
            with suppress(Undefined), keep_notices(quietly=True):
                by_site[site.name] = update_calibration(own, rows, slope=slope, shrink=shrink)
                own.add_change(f"recalibrated at {site.name}", [site])
                cards[site.name] = own
    shrink = shrink and not from_totals
    tune: Tune
    if from_totals:
        rows_at = list(map(TuneRows.of, parts, logits))
        tune = SummedTune.of(rows_at, card, _cross_fits(model, splits)).cross_fitted_if_few()
    else:
        pooled = parts[0].pool(parts) if len(parts) > 1 else parts[0]
        rows = TuneRows.of(pooled, np.concatenate(logits))
        tune = rows if only_tune else replace(rows, among="recalibration")
    if from_totals and isinstance(model, Fittable) and not model.fits_calibration:
        notice("Training fits no calibration for this model, so only its threshold is chosen.")
        set_threshold(card, tune, None)
        fitted = (Calibration(),) * len(card.calibration)
    else:
        try:
            fitted = update_calibration(card, tune, slope=slope, shrink=shrink)
        except Undefined as reason:
            where = f"The {len(sites)} sites" if len(sites) > 1 else sites[0].source
            other = "" if shrink or from_totals else ", or leave `shrink=False` out"
            raise InputError(
                f"{where} cannot recalibrate the model: {reason}. Give more patients{other}."
            ) from None
        if slope and not shrink and tune.events < EVENTS_FOR_A_SLOPE:
            notice(
                f"Under {EVENTS_FOR_A_SLOPE} of the fitted patients have the event, so the slope "
                "is rough. `intercept_only=True` may hold up better at other sites."
            )
    card.add_change(f"recalibrated at {listed(site.name for site in sites)}", sites)
    by_site = by_site if len(sites) > 1 else {sites[0].name: fitted}
    return Update(fitted, by_site, card.spreads if shrink else (), slope), cards


def _cross_fits(model: Model, splits: Sequence[Split]) -> list[CrossFit]:
    """Return what cross-fits the model at each of its own sites, as the end of training does."""
    if not isinstance(model, Fittable):
        return []
    wholes = (split.whole() for split in splits)
    return [partial(model.cross_fitted_rows, whole, [whole]) for whole in wholes]


def update_intervals(model: Forecaster, split: Split, *, seen: bool) -> None:
    """Calibrate the intervals of a model's forecasts again, at a site that it may have `seen`.

    Errors on patients that the model was trained on would make its intervals too narrow.
    """
    parts = [split.tune] if seen else [split.train, split.tune]
    model.calibrate_intervals(split.site.data.pool([part.trainable() for part in parts]))


def spreads_of_table(predictions: Predictions) -> tuple[Spread, ...]:
    """Measure how far the calibration is off at the table's sites, if it has enough of them."""
    if predictions.keys["site"].n_unique() < FEWEST_SITES:
        return (Spread(),) * len(predictions.outcome.names)
    sites = []
    for name, sample in predictions.samples().items():
        evidence = evaluate_site(replace(sample, groups={}), RESAMPLES, curves=False)
        sites.append(EvaluatedSite(name, None, False, evidence))
    return spreads_in(Validation(predictions.outcome, sites, None, RESAMPLES))


def update_table(
    predictions: Predictions,
    spreads: tuple[Spread, ...],
    seed: int,
    *,
    slope: bool,
    of_hazard: bool = False,
    fewest: int = 0,
) -> tuple[Update, Predictions, Predictions]:
    """Return the update, and each row's risks under one that was fitted without it: first under
    its own site's, and then under the one for all the sites. None rests on under `fewest` patients.
    """
    task, patient = predictions.outcome.task, predictions.patients()
    fold, sites = fragment(pl.Series(patient), seed, FOLDS), _rows_by_site(predictions)
    lacking = np.isnan(predictions.risks)
    if task == "classes":
        lacking = lacking.any(1, keepdims=True)
    labels = np.where(lacking, np.nan, predictions.labels)
    scores, loss = (
        scores_of(task, predictions.risks, of_hazard),
        log_log_loss if of_hazard else log_loss,
    )
    for at, rows in enumerate(sites.values()):  # two sites' patients may have the same number
        patient[rows] = patient[rows] * len(sites) + at

    def to_learn(rows: np.ndarray) -> np.ndarray:
        """Each site's own losses to follow-up weigh its rows."""
        rows = rows[~np.isnan(labels[rows]).all(1)]
        if predictions.follow_up is None or not predictions.horizon or not len(rows):
            return rows
        weights = FollowUp.of(predictions.follow_up[rows], predictions.horizon).weights
        return rows[repeated_rows(labels[rows, 0], weights)]

    def fitted_to(parts: Sequence[np.ndarray]) -> Calibrations:
        rows = np.concatenate([to_learn(part) for part in parts])
        distinct, numbers = np.unique(patient[rows], return_inverse=True)
        if len(distinct) < fewest:
            raise Undefined(f"under {fewest} patients are left to fit it to")
        if fewest and not spreads and patients_by_label(labels[rows], numbers).min() < fewest:
            raise Undefined(f"under {fewest} patients have an outcome, or lack it")
        return refit(task, labels[rows], scores[rows], numbers, spreads, slope=slope, loss=loss)

    def cross_fitted(parts: Sequence[np.ndarray], risks: np.ndarray) -> Calibrations:
        fitted, rows = fitted_to(parts), np.concatenate(parts)
        for at in np.unique(fold[rows]):
            left, rest = rows[fold[rows] == at], [part[fold[part] != at] for part in parts]
            with suppress(Undefined):  # then these rows keep their original risks
                risks[left] = _risks(task, scores[left], fitted_to(rest), of_hazard)
        return fitted

    own, by_site, failed = predictions.risks.copy(), {}, {}
    for name, rows in sites.items():
        try:
            by_site[name] = cross_fitted([rows], own)
        except Undefined as reason:
            by_site[name], failed[name] = (Calibration(),) * labels.shape[1], reason
    joint, together = own, None if failed else next(iter(by_site.values()))
    if len(sites) > 1:
        joint, together = predictions.risks.copy(), None
        with suppress(Undefined):
            together = cross_fitted(list(sites.values()), joint)
    if len(failed) == len(sites) and not together:
        why = next(iter(failed.values()))
        raise InputError(f"The risks cannot be recalibrated: {why}. Give more labelled patients.")
    if failed:
        notice(
            f"No update of their own could be fitted at {listed(failed)}, so theirs is no change."
        )
    update = Update(together, by_site, spreads, slope, of_hazard)
    return update, replace(predictions, risks=own), replace(predictions, risks=joint)


def updated_frame(predictions: Predictions, update: Update) -> pl.DataFrame:
    """Return each site's updated risks beside the original ones, and beside those of any update for
    all the sites. A lone update applies to every row."""
    task = predictions.outcome.task
    scores = scores_of(task, predictions.risks, update.of_hazard)
    risks, (first, *others) = predictions.risks.copy(), update.by_site.values()
    for name, rows in _rows_by_site(predictions).items():
        fitted = update.by_site[name] if others else first
        risks[rows] = _risks(task, scores[rows], fitted, update.of_hazard)
    beside = {"original_": predictions.risks}
    if others and update.together:
        beside["all_sites_"] = _risks(task, scores, update.together, update.of_hazard)
    return with_risks_beside(replace(predictions, risks=risks), beside)


def with_risks_beside(predictions: Predictions, others: dict[str, np.ndarray]) -> pl.DataFrame:
    """Return the frame of predictions.csv with further risks, whose columns have these prefixes."""
    frame = predictions.frame()
    for prefix, risks in others.items():
        other = replace(predictions, risks=risks).frame()
        frame = frame.with_columns(other.select(pl.col("^risk(_.*)?$").name.prefix(prefix)))
    return frame


def _rows_by_site(predictions: Predictions) -> dict[str, np.ndarray]:
    sites = predictions.keys.select("site").with_row_index().group_by("site", maintain_order=True)
    return {name: rows["index"].to_numpy() for (name,), rows in sites}


def _risks(task: Task, scores: np.ndarray, fitted: Calibrations, of_hazard: bool) -> np.ndarray:
    return risks_of(task, calibrated(scores, fitted), of_hazard)
