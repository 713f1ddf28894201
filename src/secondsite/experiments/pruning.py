"""Prune a model's head by each method on the pooled development sites, and compare the results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from secondsite.calibration.calibrator import calibrated
from secondsite.disclosure import Limits, is_small
from secondsite.errors import InputError, listed
from secondsite.learners.abilities import Prunable
from secondsite.learners.base import Fittable
from secondsite.learners.calibration import (
    MIN_TUNE_EVENTS,
    TuneRows,
    alarm_gains_at,
    calibrate_after_pruning,
    calibrate_like,
    choose_threshold,
    patients_by_label,
    utility_votes,
)
from secondsite.learners.card import Card
from secondsite.learners.censoring import rows_to_learn
from secondsite.learners.development import Split
from secondsite.learners.predictions import predictions_at
from secondsite.learners.record import OUTDATED
from secondsite.metrics.bootstrap import Draws
from secondsite.metrics.estimate import Estimate, Undefined
from secondsite.metrics.measures import mean_where_defined, measure
from secondsite.metrics.publishing import HIDDEN
from secondsite.metrics.sample import Sample, Task
from secondsite.metrics.site import estimates
from secondsite.metrics.validation import Role
from secondsite.notices import notice
from secondsite.pruning import no_loss
from secondsite.pruning.heads import LinearHead, masked_logits
from secondsite.pruning.search import PrefixCurve
from secondsite.pruning.selectors import GreedyFeaturePruner, L1Pruner, MagnitudePruner, Pruner
from secondsite.pruning.separability import Separability, separability
from secondsite.sites.predictions.table import Predictions
from secondsite.sites.site import Data, Site

_SHOWN = ("auroc", "auprc", "log_loss", "ece", "observed_expected", "intercept", "slope")
TOO_FEW = "the tune patients are too few to show that any can be dropped without loss"
NOT_SHOWN = "the tune patients do not show that any can be dropped without loss"

BySite = dict[str, dict[str, Estimate]]


@dataclass(frozen=True)
class MethodResult:
    """The number of features that one method keeps, its tune score and its measures by site."""

    kept: int
    tune_score: float | None  # None if it could reveal a small count
    sites: BySite


@dataclass(frozen=True)
class Search:
    """The grid of the greedy search, as in `GreedyFeaturePruner.grid_`, and the chosen setting."""

    grid: dict[str, np.ndarray]
    curve: PrefixCurve
    min_keep: float
    shows_training: bool  # whether the training scores may be published


@dataclass(frozen=True)
class PruningResult:
    """All that the report shows about pruning. `method` is the one whose model was saved."""

    method: str
    rule: str
    unchanged: str | None  # why the rule "no-loss" left the model as it was, if it did
    # "none" is the unpruned model. With the rule "no-loss", "paper" is greedy by the paper's rule.
    methods: dict[str, MethodResult]
    tune_gain: Estimate
    stages: dict[str, BySite]
    search: Search
    separability: dict[str, Separability] | str  # or why it is not given

    def published(self, publishable: Callable[[BySite], BySite]) -> "PruningResult":
        """Return a copy with each site's measures as `publishable` lets them be shown."""
        methods = {name: replace(m, sites=publishable(m.sites)) for name, m in self.methods.items()}
        stages = {name: publishable(sites) for name, sites in self.stages.items()}
        return replace(self, methods=methods, stages=stages)


@dataclass(frozen=True)
class PooledRows:
    """The labelled rows of one part of every development site, as a pruner takes them."""

    task: Task
    features: np.ndarray  # (N, L)
    labels: np.ndarray  # (N, K)
    site: np.ndarray  # (N,) a number for each site
    patient: np.ndarray  # (N,) a number for each patient
    gains: np.ndarray  # (N,) what an alarm at each row is worth
    model: Prunable
    parts: Sequence[Data]
    known: np.ndarray  # which rows of the parts these are

    @classmethod
    def of(cls, model: Prunable, parts: Sequence[Data], name: str) -> "PooledRows":
        """Join the sites' parts, which an error calls by `name`."""
        labels = np.concatenate([part.label_matrix for part in parts])
        starts = np.cumsum([0, *(len(part.label_matrix) for part in parts)])
        known = np.concatenate([rows_to_learn(part) + starts[at] for at, part in enumerate(parts)])
        known = known[~np.isnan(labels[known]).any(1)]
        if not len(known):
            raise InputError(f"The sites have no labelled {name} rows. Give them more patients.")
        site = np.repeat(np.arange(len(parts)), [len(part.label_matrix) for part in parts])
        patient = np.unique(_patient_numbers(parts)[known], return_inverse=True)[1]
        gains = alarm_gains_at(parts, labels[known])
        features, task = _joined([model.features(p) for p in parts], known), model.card.outcome.task
        return cls(task, features, labels[known], site[known], patient, gains, model, parts, known)

    def logits(self, head: LinearHead, mask: np.ndarray) -> np.ndarray:
        """Return the logits that the model would give with this head and mask."""
        each = (self.model.features_under(part, head, mask) for part in self.parts)
        chosen = [features for features in each if features is not None]
        return masked_logits(head, _joined(chosen, self.known) if chosen else self.features, mask)

    def for_calibration(self, logits: np.ndarray) -> TuneRows:
        """Return these rows with their logits, as a calibration or a threshold takes them."""
        counts, votes = patients_by_label(self.labels, self.patient), utility_votes(self.parts)
        return TuneRows(self.labels, logits, self.gains, self.patient, counts, votes)

    @property
    def y(self) -> np.ndarray:
        """The labels as scikit-learn takes them."""
        return self.labels.argmax(1) if self.task == "classes" else self.labels

    def score(self, card: Card, logits: np.ndarray, resamples: int) -> Draws:
        """Return the pruning criterion, the mean of AUROC and AUPRC, in each resample."""
        draws = measure(
            Sample(card.outcome, self.labels, card.risks(logits), self.patient), resamples
        )
        return mean_where_defined([draws["auroc"], draws["auprc"]])


def _patient_numbers(parts: Sequence[Data]) -> np.ndarray:
    """Number each row's patient, so that no two sites share a number."""
    ranks = (part.keys()["patient"].rank("dense").to_numpy().astype(np.int64) for part in parts)
    return np.concatenate([rank * len(parts) + site for site, rank in enumerate(ranks)])


def _has_small_count(labels: np.ndarray, patient: np.ndarray, limit: int) -> bool:
    """Return whether so few patients have an outcome, or lack it, that a score could tell."""
    return any(is_small(count, limit) for count in patients_by_label(labels, patient).flat)


def _joined(each: list[np.ndarray], known: np.ndarray) -> np.ndarray:
    features = each[0] if len(each) == 1 else np.concatenate(each)
    return features if np.array_equal(known, np.arange(len(features))) else features[known]


@dataclass(frozen=True)
class HeadVariant:
    """One way to turn a model's features into risks."""

    head: LinearHead
    mask: np.ndarray
    card: Card

    def calibrated(
        self, tune: PooledRows, *, refit: bool, like: PooledRows | None = None
    ) -> "HeadVariant":
        """Return a copy with its own threshold and, if `refit`, its own calibration.

        That is fitted to the tune labels or, with `like`, to the model's own risks at those rows.
        A fit to a few labels can make the risks extreme, so with those it is the latter too.
        """
        card, rows = replace(self.card), tune.for_calibration(tune.logits(self.head, self.mask))
        fewest = min((tune.labels == label).sum() for label in (0, 1))
        if refit and not like and tune.task == "binary" and fewest < MIN_TUNE_EVENTS:
            like = tune
            notice(
                f"An outcome has under {MIN_TUNE_EVENTS} tune rows, so the calibration was carried "
                "over from the model, and not fitted to the labels."
            )
        if refit and like:
            unpruned = like.model.head(like.features)
            calibrate_like(card, like.logits(self.head, self.mask), unpruned)
        calibrate_after_pruning(
            card, rows, fit=refit and not like, carried_over=refit and bool(like)
        )
        return replace(self, card=card)


class VariantScorer:
    """Scores variants at the scored sites, whose features it keeps unless they follow the head."""

    def __init__(
        self, model: Prunable, sites: Sequence[Site], roles: Mapping[str, Role], resamples: int
    ) -> None:
        self.model, self.roles, self.resamples = model, dict(roles), resamples
        self.sites = [(site, model.features(site.data)) for site in sites]

    def predictions(self, variant: HeadVariant) -> Predictions:
        parts = []
        for site, features in self.sites:
            chosen = self.model.features_under(site.data, variant.head, variant.mask)
            logits = masked_logits(
                variant.head, features if chosen is None else chosen, variant.mask
            )
            logits[self.model.rejected(site.data)] = np.nan
            parts.append(predictions_at(site, variant.card, logits))
        return Predictions.joined(parts)

    def by_site(self, variant: HeadVariant) -> BySite:
        """Return the chief measures at each site."""
        samples = self.predictions(variant).samples(self.roles)
        found = {n: estimates(measure(s.scorable(), self.resamples)) for n, s in samples.items()}
        return {name: {k: each[k] for k in _SHOWN if k in each} for name, each in found.items()}

    def separability(self, variant: HeadVariant, limit: int) -> dict[str, Separability] | str:
        """Return the separability of the internal tests' features, or why it is not given."""
        inside = [(s, z) for s, z in self.sites if self.roles[s.name] != "external"]
        x = np.concatenate([z for _, z in inside])
        y = np.concatenate([site.data.label_matrix for site, _ in inside])
        known, patient = ~np.isnan(y).any(1), _patient_numbers([site.data for site, _ in inside])
        known &= ~np.concatenate([self.model.rejected(site.data) for site, _ in inside])
        if _has_small_count(y[known], patient[known], limit):
            return str(HIDDEN.reason)
        try:
            return separability(x[known], y[known] == 1, variant.card.outcome.task, variant.mask)
        except Undefined as reason:
            return str(reason)


def _without_loss(
    whole: HeadVariant,
    ranked: np.ndarray,
    tune: PooledRows,
    worst_site: bool,
    limit: int,
) -> HeadVariant | str:
    """Return the variant that the rule "no-loss" chooses, or why it chooses none.

    That is the candidate with the largest gain that the tune patients show, or else the smallest
    for which they show no loss. With `worst_site`, each site's patients must show it.
    """
    weight = whole.head.weight - (whole.head.weight.mean(0) if tune.task == "classes" else 0)
    if not (masks := no_loss.candidates(ranked, whole.mask, weight)):
        return NOT_SHOWN
    unpruned = masked_logits(whole.head, tune.features, whole.mask)

    def log_odds(logits: np.ndarray) -> np.ndarray:
        card = replace(whole.card)
        calibrate_like(card, logits, unpruned)  # with classes, that decides how the rows rank
        z = calibrated(logits, card.calibration)
        if tune.task != "classes":
            return z
        others = [np.logaddexp.reduce(np.delete(z, k, 1), 1) for k in range(z.shape[1])]
        return z - np.column_stack(others)

    before, after = log_odds(unpruned), [log_odds(tune.logits(whole.head, m)) for m in masks]
    dropped, gains = 1 - np.sum(masks, 1) / whole.mask.sum(), np.full(len(masks), np.inf)
    site = tune.site if worst_site else np.zeros_like(tune.site)
    for rows in (site == each for each in np.unique(site)):
        labels, pruned = tune.labels[rows], [z[rows] for z in after]
        shown = no_loss.shown_gains(
            labels, tune.patient[rows], before[rows], pruned, dropped, limit
        )
        if shown is None:
            return TOO_FEW
        gains = np.minimum(gains, shown)
    return replace(whole, mask=masks[gains.argmax()]) if gains.max() >= 0 else NOT_SHOWN


def prune_head(
    model: Prunable,
    splits: Sequence[Split],
    scored: Sequence[Site],
    roles: Mapping[str, Role],
    *,
    greedy: GreedyFeaturePruner,
    method: str,
    rule: str,
    worst_site: bool,
    refit: bool,
    resamples: int,
) -> tuple[PruningResult, Predictions]:
    """Prune by all three methods, and give the model the result of `method` in place.

    Return the comparison at the `scored` sites, and the unpruned model's predictions there.
    """
    limit = Limits.strictest(site.data.limits for site in scored).min_cell_count
    train = PooledRows.of(model, [split.train for split in splits], "training")
    tune = PooledRows.of(model, [split.tune for split in splits], "tune")
    pruners: dict[str, Pruner] = {
        "greedy": greedy,
        "magnitude": MagnitudePruner(model.head, refit=False),
        "l1": L1Pruner(model.head, refit=False),
    }
    whole = HeadVariant(model.head, model.mask, replace(model.card))
    if model.card.alarm_threshold is None:  # an imported head comes with no threshold
        choose_threshold(whole.card, tune.for_calibration(tune.logits(whole.head, whole.mask)))
    variants, unchanged = {"none": whole}, None
    for name, pruner in pruners.items():
        if worst_site:
            pruner.fit(train.features, train.y, (tune.features, tune.y, tune.site), train.site)
        else:
            pruner.fit(train.features, train.y, (tune.features, tune.y))
        head = pruner.head_ if isinstance(pruner.head_, LinearHead) else model.head
        variants[name] = HeadVariant(head, pruner.support_ & model.mask, model.card)
    if rule == "no-loss":
        chosen = _without_loss(whole, greedy.ranked_, tune, worst_site, limit)
        variants["paper"] = variants["greedy"]
        if isinstance(chosen, str):
            variants["greedy"], unchanged = whole, chosen
        else:
            variants["greedy"] = replace(chosen, card=model.card)
    shows_training, shows_tune = (
        not _has_small_count(part.labels, part.patient, limit) for part in (train, tune)
    )
    # A calibration that was cross-fitted is better than the tune part could fit, so it is kept.
    like = train if isinstance(model, Fittable) and not model.fits_calibration else None
    del train
    final = whole if unchanged else variants[method].calibrated(tune, refit=refit, like=like)

    scorer = VariantScorer(model, scored, roles, resamples)
    scores: dict[str, Draws] = {}
    methods: dict[str, MethodResult] = {}
    for name, v in variants.items():
        if v is whole and methods:
            scores[name], methods[name] = scores["none"], methods["none"]
            continue
        scores[name] = tune.score(v.card, tune.logits(v.head, v.mask), resamples)
        score = float(scores[name].values[0]) if shows_tune else None
        methods[name] = MethodResult(int(v.mask.sum()), score, scorer.by_site(v))
    stages = {"before": methods["none"].sites, "after": methods[method].sites}
    if not unchanged and final.card.record.calibration[-1] != OUTDATED:
        stages["refitted"] = scorer.by_site(final)
    gain = (scores[method] - scores["none"]).estimate() if shows_tune else HIDDEN
    search = Search(greedy.grid_, greedy.curve_, greedy.min_keep_, shows_training)
    separation = "no feature was dropped" if unchanged else scorer.separability(final, limit)
    result = PruningResult(method, rule, unchanged, methods, gain, stages, search, separation)
    before = scorer.predictions(whole)

    change = "an attempt to prune, which dropped no feature"
    if not unchanged:
        model.replace_head(final.head, final.mask)
        change = f"{method} pruning to {int(final.mask.sum()):,} features"
    model.card = final.card
    model.card.add_change(change, [split.site for split in splits])
    return result, before


def prune_backbone(
    model: Any, splits: Sequence[Split], method: str, keep: float, epochs: int, *, refit: bool
) -> None:
    """Prune an image model's backbone in place, and fine-tune it on the pooled sites."""
    from secondsite.learners.images.backbone_pruning import prune_and_fine_tune  # it needs timm

    pool = splits[0].site.data.pool
    train = pool([split.train.trainable() for split in splits])
    tune = pool([split.tune.trainable() for split in splits])
    if not (len(train) and len(tune)):
        raise InputError("The sites have no labelled training or tune images. Give them more.")
    prune_and_fine_tune(model, method, keep, epochs, train, tune)
    rows = PooledRows.of(model, [tune], "tune")
    model.card = HeadVariant(model.head, model.mask, model.card).calibrated(rows, refit=refit).card
    model.card.add_change(f"{method} pruning to {keep:g}", [split.site for split in splits])


def require_patients(splits: Sequence[Split], fits_weights: bool) -> None:
    """Refuse sites whose patients, all together, are so few that the pruned model would give them
    away. A method that `fits_weights` also needs enough training patients with each outcome."""
    limit = Limits.strictest(split.site.data.limits for split in splits).min_patients
    names = listed(split.site.name for split in splits)
    parts = {"training": [s.train for s in splits], "tune": [s.tune for s in splits]}
    for name, each in parts.items():
        labelled = (part.patients.filter(~np.isnan(part.unit_labels()).all(1)) for part in each)
        if is_small(sum(patients.n_unique() for patients in labelled), limit):
            raise InputError(
                f"Under {limit} labelled patients of {names} are in the {name} part, and the "
                "pruned model would give them away. Add patients or sites."
            )
    for label in (0, 1) if fits_weights else ():
        counts = [
            [part.patients.filter(column == label).n_unique() for column in part.unit_labels().T]
            for part in parts["training"]
        ]
        if any(is_small(count, limit) for count in np.sum(counts, 0)):
            raise InputError(
                f"Under {limit} training patients of {names} have an outcome or lack it, and "
                "weights that are fitted to them would give them away. Use `method='greedy'`."
            )
