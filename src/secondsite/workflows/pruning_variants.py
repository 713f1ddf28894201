"""A model with other heads, masks and calibrations, and how those compare at the scored sites."""

from dataclasses import dataclass, replace

import numpy as np

from secondsite.data.predictions.table import Predictions
from secondsite.evidence.estimate import Undefined
from secondsite.evidence.measures import measure
from secondsite.evidence.recalibration import refit_after_pruning
from secondsite.evidence.site import estimates
from secondsite.evidence.utility import best_threshold
from secondsite.models.base import Model, predictions_at
from secondsite.models.card import Card
from secondsite.pruning.heads import LinearHead
from secondsite.pruning.inputs import masked_logits
from secondsite.pruning.separability import Separability, separability
from secondsite.report.pruning import BySite
from secondsite.runs.evaluate import Scored
from secondsite.workflows.pooled_rows import PooledRows

_SHOWN = ("auroc", "auprc", "log_loss", "ece", "observed_expected", "intercept", "slope")


@dataclass(frozen=True)
class HeadVariant:
    head: LinearHead
    mask: np.ndarray
    card: Card

    def logits(self, features: np.ndarray) -> np.ndarray:
        return masked_logits(self.head, features, self.mask)

    def refitted(self, tune: PooledRows) -> "HeadVariant":
        logits = self.logits(tune.features)
        fitted = refit_after_pruning(self.card.outcome.task, tune.labels, logits)
        return replace(self, card=replace(self.card, calibration=fitted)) if fitted else self

    def with_threshold(self, tune: PooledRows) -> "HeadVariant":
        if self.card.outcome.task != "binary":
            return self
        threshold = best_threshold(tune.gains, self.card.risks(self.logits(tune.features))[:, 0])
        events = len(np.unique(tune.patient[tune.labels[:, 0] == 1]))
        return replace(self, card=replace(self.card, threshold=threshold, threshold_events=events))


class VariantScorer:
    """Takes the scored sites' features once, for all the variants."""

    def __init__(self, model: Model, scored: Scored, resamples: int) -> None:
        self.scored, self.resamples = scored, resamples
        self.sites = [(site, model.features(site.data)) for site in scored.sites]

    def predictions(self, variant: HeadVariant) -> Predictions:
        parts = [predictions_at(site, variant.card, variant.logits(z)) for site, z in self.sites]
        return Predictions.joined(parts)

    def by_site(self, variant: HeadVariant) -> BySite:
        samples = self.predictions(variant).samples(self.scored.roles)
        found = {n: estimates(measure(s.scorable(), self.resamples)) for n, s in samples.items()}
        return {name: {k: each[k] for k in _SHOWN if k in each} for name, each in found.items()}

    def separability(self, variant: HeadVariant) -> dict[str, Separability] | str:
        """In the internal tests; or why it is undefined."""
        inside = [(s, z) for s, z in self.sites if self.scored.roles[s.name] != "external"]
        x = np.concatenate([z for _, z in inside])
        y = np.concatenate([site.data.label_matrix for site, _ in inside])
        known = ~np.isnan(y).any(1)
        try:
            return separability(x[known], y[known] == 1, variant.card.outcome.task, variant.mask)
        except Undefined as reason:
            return str(reason)
