"""A model with other heads, masks and calibrations, and how those compare at the scored sites."""

from dataclasses import dataclass, replace

import numpy as np

from secondsite.commands.pooled_rows import PooledRows
from secondsite.learners.abilities import Prunable
from secondsite.learners.calibration import MIN_TUNE_EVENTS, calibrate_after_pruning, calibrate_like
from secondsite.learners.card import Card
from secondsite.learners.predictions import predictions_at
from secondsite.metrics.estimate import Undefined
from secondsite.metrics.measures import measure
from secondsite.metrics.site import estimates
from secondsite.notices import notice
from secondsite.pruning.heads import LinearHead
from secondsite.pruning.inputs import masked_logits
from secondsite.pruning.separability import Separability, separability
from secondsite.report.pruning import BySite
from secondsite.report.writer import ScoredSites
from secondsite.sites.predictions.table import Predictions

_SHOWN = ("auroc", "auprc", "log_loss", "ece", "observed_expected", "intercept", "slope")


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
        card, rows = replace(self.card), tune.with_logits(tune.logits(self.head, self.mask))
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
        calibrate_after_pruning(card, rows, fit=refit and not like)
        return replace(self, card=card)


class VariantScorer:
    """Scores variants at the scored sites, whose features it keeps unless they follow the head."""

    def __init__(self, model: Prunable, scored: ScoredSites, resamples: int) -> None:
        self.model, self.scored, self.resamples = model, scored, resamples
        self.sites = [(site, model.features(site.data)) for site in scored.sites]

    def predictions(self, variant: HeadVariant) -> Predictions:
        parts = []
        for site, features in self.sites:
            own = self.model.features_under(site.data, variant.head, variant.mask)
            logits = masked_logits(variant.head, features if own is None else own, variant.mask)
            parts.append(predictions_at(site, variant.card, logits))
        return Predictions.joined(parts)

    def by_site(self, variant: HeadVariant) -> BySite:
        """Return the chief measures at each site."""
        samples = self.predictions(variant).samples(self.scored.roles)
        found = {n: estimates(measure(s.scorable(), self.resamples)) for n, s in samples.items()}
        return {name: {k: each[k] for k in _SHOWN if k in each} for name, each in found.items()}

    def separability(self, variant: HeadVariant) -> dict[str, Separability] | str:
        """Return the separability of the internal tests' features, or why it is undefined."""
        inside = [(s, z) for s, z in self.sites if self.scored.roles[s.name] != "external"]
        x = np.concatenate([z for _, z in inside])
        y = np.concatenate([site.data.label_matrix for site, _ in inside])
        known = ~np.isnan(y).any(1)
        try:
            return separability(x[known], y[known] == 1, variant.card.outcome.task, variant.mask)
        except Undefined as reason:
            return str(reason)
