"""Judge a cohort's regression that was fitted to all its patients, by fitting it again in folds.

The folds leave out sites where there are enough, and otherwise patients.
"""

from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

import numpy as np
import polars as pl

from secondsite.errors import InputError
from secondsite.experiments.cross_validation import (
    BY_ROW,
    Folds,
    folds_of,
    labelled_patients,
)
from secondsite.learners.development import RunSites
from secondsite.learners.options import TrainOptions
from secondsite.learners.predictions import predictions_of, with_risks
from secondsite.learners.record import Record
from secondsite.metrics.measures import mean_where_defined, measure
from secondsite.metrics.meta_analysis import FEWEST_SITES, TRUSTED_SITES
from secondsite.metrics.small_samples import FEWEST_EVENTS
from secondsite.metrics.validation import Role
from secondsite.sites import splits
from secondsite.sites.predictions.table import Predictions
from secondsite.sites.selection import PART_MARK
from secondsite.sites.site import Site
from secondsite.storage.checkpoints import JobStore

if TYPE_CHECKING:
    from secondsite.learners.regression.model import RegressionModel

FOLDS = 10
WIDE, FOLDS_IF_WIDE = 250, 5  # columns; the time of a fit grows with their square or more
MOST_ALONE = 20  # sites; more are left out in `FOLDS` groups
MOST_LEFT_OUT = 2 / 3  # of the patients; a fit to the rest would say little of the whole model

# Whole fits without some sites, or without some patients; the saved model without some patients'
# part of its sums; or the saved model itself.
By = Literal["sites", "patients", "sums", "nothing"]


@dataclass(frozen=True)
class HeldOut:
    """The risks by which a model is judged at the sites that it was fitted to."""

    by: By
    sites: list[Site]  # as they are scored
    predictions: Predictions
    folds: Sequence[Sequence[str]] = ()  # the sites that each fold left out, if it left any out
    records: tuple[Record, ...] = ()  # of the folds' models, if they are whole fits
    fold_of_row: np.ndarray | None = None  # (N,) in folds of patients

    @property
    def role(self) -> Role:
        roles: dict[By, Role] = {"sites": "left out", "nothing": "apparent"}
        return roles.get(self.by, "cross-validated")

    @property
    def count(self) -> int:
        """How many folds there are."""
        return len(self.folds) if self.fold_of_row is None else int(self.fold_of_row.max()) + 1

    def auroc_within_folds(self) -> float | None:
        """Return the mean of the AUROCs in folds of patients.

        The AUROC of all their risks together compares the risks of different models. A fold whose
        own patients go against the others' has the boldest model, which biases that downwards.
        """
        if self.fold_of_row is None:
            return None
        keys = self.predictions.keys.select(
            site=pl.Series(self.fold_of_row).cast(pl.String),
            patient=pl.struct("site", "patient").rank("dense").cast(pl.String),
            id="id",
            time="time",
        )
        samples = replace(self.predictions, keys=keys).samples().values()
        each = [measure(sample.scorable(), 0)["auroc"] for sample in samples]
        return mean_where_defined(each).estimate().value


def held_out(
    model: "RegressionModel", options: TrainOptions, read: RunSites, store: JobStore, cores: int
) -> HeldOut:
    """Score each patient of the development sites by a fit without them, as far as that can be.

    A model to which these sites were added cannot be fitted again, since its others are not here.
    """
    sites = read.development
    if not all(contributor.joint for contributor in model.contributors):
        return held_out_by_sums(model, sites)
    limit, wide = model.card.min_patients, len(model.design.owners) > WIDE
    count = FOLDS_IF_WIDE if wide else FOLDS
    if groups := _folds_of_sites(
        read, limit, count if wide or len(sites) > MOST_ALONE else MOST_ALONE
    ):
        folds = Folds("result", options, read, groups, read.scored, final=model)
        risks, records = folds.run(store, cores)
        names = [[sites[at].name for at in group] for group in groups]
        found = HeldOut("sites", list(read.held_out.values()), risks, names, records)
    elif (fold := folds_of_patients(sites, model.card.split_seed, limit, count)).any():
        parts = dict(enumerate(_as_sites(sites, fold)))
        folds = Folds("result", options, read, [[at] for at in parts], parts, model, fold)
        risks, records = folds.run(store, cores)
        risks = _at_sites(risks, sites, fold, model)
        found = HeldOut("patients", sites, risks, (), records, fold)
    else:
        return _apparent(model, sites)
    return _apparent(model, sites) if np.isnan(risks.risks).all() else found


def held_out_by_sums(model: "RegressionModel", sites: list[Site]) -> HeldOut:
    """Score folds of patients by the model without their part of its sums.

    That is one step of Newton's method from the whole fit, and needs no other site. The terms, the
    imputation and the penalties stay as they are.
    """
    fold = folds_of_patients(sites, model.card.split_seed, 0)
    if model.total is not None and fold.any():
        with suppress(np.linalg.LinAlgError):  # with no penalty, a fold may alone decide a term
            each = [predictions_of(_without(model, one), one) for one in _as_sites(sites, fold)]
            risks = _at_sites(Predictions.joined(each), sites, fold, model)
            return HeldOut("sums", sites, risks, fold_of_row=fold)
    return _apparent(model, sites)


def _without(model: "RegressionModel", part: Site) -> "RegressionModel":
    from secondsite.learners.regression.likelihood import Term
    from secondsite.learners.regression.rows import SiteSums

    assert model.total is not None
    sums, beta = SiteSums(part.data, model.card.min_patients), model.total.mean()
    sums.adopt(model.design, model.hazards)
    rest = model.total.plus(Term.from_flat(sums.final_term(beta, False), len(beta)), -1)
    smaller = copy(model)
    smaller.set_fit(rest.mean())
    return smaller


def _apparent(model: "RegressionModel", sites: list[Site]) -> HeldOut:
    return HeldOut("nothing", sites, Predictions.joined([predictions_of(model, s) for s in sites]))


def _folds_of_sites(read: RunSites, limit: int, most: int) -> list[list[int]]:
    """Return the sites that each fold leaves out, or nothing if there are not enough."""
    if len(sites := read.development) < FEWEST_SITES:
        return []
    sizes = np.array([labelled_patients(site) for site in sites])
    events = np.array([site.data.patients_with_event for site in sites])
    counts = np.column_stack([events, sizes - events])
    if len(sites) < TRUSTED_SITES and (counts.min(1) >= FEWEST_EVENTS).sum() < FEWEST_SITES:
        return []
    folds = folds_of(sizes.tolist(), most)
    left = np.array([counts[fold].sum(0) for fold in folds])
    fewest = (counts.sum(0) - left).min()
    if left.sum(1).max() > MOST_LEFT_OUT * sizes.sum() or fewest < max(FEWEST_EVENTS, limit):
        return []
    try:
        return folds if read.held_out else []
    except InputError:  # one site is partly a copy of another, which a notice has said
        return []


def folds_of_patients(
    sites: Sequence[Site], seed: int, fewest: int, most: int = FOLDS
) -> np.ndarray:
    """Deal the patients into folds, by outcome and then by site, and return each row's fold.

    Each fold has both outcomes if it can, so there may be under `most`. All the rows are in fold 0
    if some fold would leave under `fewest` patients with an outcome. An id means one patient at
    all the sites of an export.
    """
    exports = [site.source.rpartition(PART_MARK)[0] or at for at, site in enumerate(sites)]
    ids = [
        f"{exports.index(one)}/" + s.data.patients for one, s in zip(exports, sites, strict=True)
    ]
    draws = splits.uniform_hash(pl.concat(ids), seed, "fold")
    _, first, patient = np.unique(draws, return_index=True, return_inverse=True)
    labels = np.concatenate([site.data.labels for site in sites])
    outcome = np.full(len(first), -1.0)
    np.fmax.at(outcome, patient, labels)
    rarer = min(int((outcome == label).sum()) for label in (0, 1))
    count = min(most, rarer if fewest else int((outcome >= 0).sum()))
    if count < 2 or rarer - np.ceil(rarer / count) < fewest:
        return np.zeros(len(labels), np.int64)
    site = np.repeat(np.arange(len(sites)), [len(one) for one in ids])[first]
    return (np.lexsort((site, -outcome)).argsort() % count)[patient]


def _as_sites(sites: Sequence[Site], fold: np.ndarray) -> list[Site]:
    """Make a site of each fold's patients, so that it can be left out like any other."""
    everyone = sites[0].data.pool([site.data for site in sites])
    names = (f"fold {at + 1}" for at in range(fold.max() + 1))
    return [Site(name, name, everyone.select(fold == at)) for at, name in enumerate(names)]


def _at_sites(
    by_fold: Predictions, sites: Sequence[Site], fold: np.ndarray, model: "RegressionModel"
) -> Predictions:
    """Put the predictions of one fold after another back at the rows of their sites."""
    each = [with_risks(site, model.card, site.data.label_matrix) for site in sites]
    place = np.argsort(fold, kind="stable").argsort()
    found = {key: rows[place] for key in BY_ROW if (rows := vars(by_fold)[key]) is not None}
    return replace(Predictions.joined(each), **found)
