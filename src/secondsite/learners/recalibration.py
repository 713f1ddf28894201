"""Update a model, or a table of somebody else's risks, from labelled patients at new sites."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import polars as pl
import scipy

from secondsite.arguments import RESAMPLES
from secondsite.calibration.calibrator import (
    Calibrations,
    Spread,
    calibrated,
    refit,
    risks_of,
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
    set_threshold,
    update_calibration,
)
from secondsite.learners.card import Card
from secondsite.learners.development import Split
from secondsite.metrics.calibration import Calibration, clipped
from secondsite.metrics.censoring import FollowUp, repeated_rows
from secondsite.metrics.estimate import Undefined
from secondsite.metrics.meta_analysis import FEWEST_SITES
from secondsite.metrics.site import evaluate_site
from secondsite.metrics.validation import EvaluatedSite, Validation
from secondsite.notices import notice
from secondsite.sites.predictions.table import Predictions
from secondsite.sites.site import Site
from secondsite.sites.splits import TEST, fragment

EVENTS_FOR_A_SLOPE = 100  # with fewer, a slope that is not shrunk is rough
FOLDS = 5  # of the patients, by which the update of a table is judged


@dataclass(frozen=True)
class Update:
    """How risks were recalibrated."""

    fitted: dict[str, Calibrations]  # the correction of each outcome, by where it was fitted
    spreads: tuple[Spread, ...]  # the prior of each outcome; none if the update was not shrunk
    slope: bool  # whether the slope was fitted too


def trained_at_all(card: Card, sites: Sequence[Site]) -> bool:
    """Return whether these are several sites that the model has learned from.

    Calibrating it there is the end of its training, so it is done from totals and is not shrunk.
    """
    return len(sites) > 1 and all(card.has_seen(site.public_digest) for site in sites)


def update_model(model: Model, splits: Sequence[Split], *, slope: bool, shrink: bool) -> Update:
    """Update a model's calibration and threshold in place, on patients outside the test parts."""
    card, sites = model.card, [split.site for split in splits]
    card.adopt_limits(sites)
    tunes = [split.tune.trainable() for split in splits]
    parts = [
        tuned
        if card.has_seen(split.site.public_digest) and (len(sites) > 1 or model.memorises)
        else split.site.data.select(split.site.part_of_units(card.split_seed) != TEST)
        for split, tuned in zip(splits, tunes, strict=True)
    ]
    logits, from_totals = [model.logits(part) for part in parts], trained_at_all(card, sites)
    shrink = shrink and not from_totals
    tune: Tune
    if from_totals:
        rows_at = list(map(TuneRows.of, parts, logits))
        tune = SummedTune.of(rows_at, card, _cross_fits(model, splits)).cross_fitted_if_few()
    else:
        pooled = parts[0].pool(parts) if len(parts) > 1 else parts[0]
        only_tune = all(part is tuned for part, tuned in zip(parts, tunes, strict=True))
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
    names = listed(site.name for site in sites)
    card.add_change(f"recalibrated at {names}", sites)
    return Update({names: fitted}, card.spreads if shrink else (), slope)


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
    predictions: Predictions, spreads: tuple[Spread, ...], seed: int, *, slope: bool
) -> tuple[Update, Predictions]:
    """Return each site's update, and each row's risks under one that was fitted without it."""
    task, patient = predictions.outcome.task, predictions.patients()
    fold, held_out = fragment(pl.Series(patient), seed, FOLDS), predictions.risks.copy()
    lacking = np.isnan(predictions.risks)
    if task == "classes":
        lacking = lacking.any(1, keepdims=True)
    labels = np.where(lacking, np.nan, predictions.labels)

    def fitted_to(rows: np.ndarray) -> Calibrations:
        if predictions.follow_up is not None and predictions.horizon:
            rows = rows[~np.isnan(labels[rows, 0])]
            weights = FollowUp.of(predictions.follow_up[rows], predictions.horizon).weights
            rows = rows[repeated_rows(labels[rows, 0], weights)]
        numbers = np.unique(patient[rows], return_inverse=True)[1]
        return refit(task, labels[rows], _logits(predictions, rows), numbers, spreads, slope=slope)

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
                held_out[rows[left]] = _risks(predictions, rows[left], fitted_to(rows[~left]))
    if len(failed) == len(fitted):
        why = next(iter(failed.values()))
        raise InputError(f"The risks cannot be recalibrated: {why}. Give more labelled patients.")
    if failed:
        notice(f"No update could be fitted at {listed(failed)}, so their risks are unchanged.")
    return Update(fitted, spreads, slope), replace(predictions, risks=held_out)


def updated_frame(predictions: Predictions, update: Update) -> pl.DataFrame:
    """Return the updated risks beside the original ones. A lone update applies to every row."""
    risks, (first, *others) = predictions.risks.copy(), update.fitted.values()
    for name, rows in _rows_by_site(predictions).items():
        risks[rows] = _risks(predictions, rows, update.fitted[name] if others else first)
    original = predictions.frame().select(pl.col("^risk(_.*)?$").name.prefix("original_"))
    return replace(predictions, risks=risks).frame().with_columns(original)


def _rows_by_site(predictions: Predictions) -> dict[str, np.ndarray]:
    sites = predictions.keys.select("site").with_row_index().group_by("site", maintain_order=True)
    return {name: rows["index"].to_numpy() for (name,), rows in sites}


def _logits(predictions: Predictions, rows: np.ndarray) -> np.ndarray:
    risks = clipped(predictions.risks[rows])
    return np.log(risks) if predictions.outcome.task == "classes" else scipy.special.logit(risks)


def _risks(predictions: Predictions, rows: np.ndarray, fitted: Calibrations) -> np.ndarray:
    return risks_of(predictions.outcome.task, calibrated(_logits(predictions, rows), fitted))
