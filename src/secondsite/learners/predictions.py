"""A model's risks at a site, as the rows of predictions.csv and as a sample to measure."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import Any, cast

import numpy as np
import polars as pl

from secondsite.arguments import Sources
from secondsite.errors import InputError, listed
from secondsite.learners.base import Model, Predictor
from secondsite.learners.card import Card
from secondsite.learners.development import Split
from secondsite.metrics.sample import Sample
from secondsite.notices import exclude, notice
from secondsite.sites.photos.photos import Photos
from secondsite.sites.predictions.table import REJECTED, Predictions, all_rejected, note_flags
from secondsite.sites.site import D, Site, with_distinct_names
from secondsite.sites.sources import read_each, subgroup_columns

MOST_LINES = 2**40  # more than any table has


def checked_sites(model: Model, sites: Sources, by: str | Sequence[str] = ()) -> Iterator[Site]:
    """Read some sites, which need not have labels, and yield each once the model has checked it."""
    reader, lines_before = model.reader(subgroup_columns(by)), count(0, MOST_LINES)

    def read(source: Any) -> list[Site]:  # as if the sources were one table, in the order given
        start = next(lines_before)
        return [
            replace(s, lines=start + (np.arange(len(s.data)) if s.lines is None else s.lines))
            for s in reader(source)
        ]

    if not (found := with_distinct_names(read_each(read, sites))):
        raise InputError("No site was given. Name at least one.")
    for site in found:
        model.check_site(site)
        yield site


def table_order(sites: Sequence[Site]) -> np.ndarray:
    """Return the indices that put the rows of `checked_sites` in the order of the user's tables.

    Whoever then puts the risks beside a cohort table gives each patient their own.
    """
    lines = [np.repeat(cast(np.ndarray, site.lines), site.data.lengths) for site in sites]
    return np.argsort(np.concatenate(lines), kind="stable")


def predictions_for(
    model: Model, sites: Iterable[Site], check: Callable[[Site], None] = lambda _: None
) -> Predictions:
    """Return the model's predictions at some `checked_sites`, any of which `check` may refuse."""
    parts = []
    if model.card.threshold is not None and model.card.alarm_threshold is None:
        notice("No alarm threshold has been chosen for this model, so it gives only risks.")
    for site in sites:
        check(site)
        if site.simulated or model.card.simulated:
            notice("These risks rest on simulated data.")
        if model.card.has_seen(site.public_digest):
            notice(
                f"The model has learned from {site.name}, so these risks are no validation.",
                site.name,
            )
        parts.append(predictions_of(model, site, measured=False))
    return Predictions.joined(parts)


def predictions_of(model: Predictor, site: Site, *, measured: bool = True) -> Predictions:
    """Return a model's predictions at a site, and give a notice of the rows that it flags.

    Those that will be `measured` have the risks in any imputations too.
    """
    predictions = predictions_at(site, model.card, model.accepted_logits(site.data))
    if (flags := model.flags(site.data)) is not None:
        note_flags(site.name, flags)
    if measured and (logits := model.imputed_logits(site.data)) is not None:
        risks = model.card.risks(logits.reshape(-1, logits.shape[2]))
        predictions = replace(predictions, imputed=risks.reshape(logits.shape))
    return replace(predictions, flags=flags)


def predictions_at(site: Site, card: Card, logits: np.ndarray) -> Predictions:
    """Return the site's rows with the risks and alarms that the card makes of these logits."""
    return with_risks(site, card, card.risks(logits))


def with_risks(site: Site, card: Card, risks: np.ndarray) -> Predictions:
    """Return the site's rows with these risks, and with the card's outcome and threshold."""
    keys = site.data.keys().select(pl.lit(site.name).alias("site"), pl.all())
    labels = site.data.label_matrix
    found = Predictions(
        card.outcome,
        keys,
        labels,
        risks,
        threshold=card.alarm_threshold,
        hours=site.data.hours,
        years=site.data.years,
    )
    followed = site.data.followed()
    unit = card.target.time_unit if card.target else ""
    return found.with_follow_up(followed[0], followed[1], unit) if followed else found


def sample_at(site: Site, card: Card, logits: np.ndarray) -> Sample:
    """Return those of the same rows that have a label and a risk, as the measures take them.

    The patients of rejected photographs are still resampled, so that two models which reject
    different ones share their resamples.
    """
    sample = predictions_at(site, card, logits).samples([site.name])[site.name]
    scorable = sample.scorable()
    if not (isinstance(site.data, Photos) and np.isnan(logits).any() and len(scorable.patient)):
        return scorable
    labelled = sample.select(~np.isnan(sample.labels).all(1))
    patient = labelled.patient[labelled.usable.any(1)]
    return replace(scorable, patient=patient, drawn_from=labelled.patient_count)


def accepted_parts(
    model: Predictor, sites: Sequence[Site], parts: Sequence[D], use: str
) -> list[D]:
    """Return a part of each site without the photographs that the model rejects, and count those.

    `use` says what the parts are for, such as "pruning".
    """
    rejected = [model.rejected(part) for part in parts]
    if not any(out.any() for out in rejected):
        return list(parts)
    counts = Counter[str]()
    for site, part, out in zip(sites, parts, rejected, strict=True):
        counts[site.name] += int((out & ~np.isnan(part.label_matrix).all(1)).sum())
    if all(out.all() for out in rejected):
        raise InputError(all_rejected(listed(counts)))
    for name, lost in (+counts).items():
        exclude(f"For {use}", REJECTED, lost, "image")
        notice(f"{name}: {lost:,} photograph(s) are left out of {use}, since they are {REJECTED}.")
    return [part.select(~out) for part, out in zip(parts, rejected, strict=True)]


def accepted_splits(model: Predictor, splits: Sequence[Split], use: str) -> list[Split]:
    """Return the splits with `accepted_parts` for their training and tune parts."""
    parts = [part for split in splits for part in (split.train, split.tune)]
    kept = iter(accepted_parts(model, [s.site for s in splits for _ in range(2)], parts, use))
    return [replace(split, train=next(kept), tune=next(kept)) for split in splits]
