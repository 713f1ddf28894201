"""The labelled rows of one part of every development site, as a pruner takes them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from secondsite.errors import InputError
from secondsite.learners.abilities import Prunable
from secondsite.learners.calibration import TuneRows, alarm_gains_at, patients_by_label
from secondsite.learners.card import Card
from secondsite.learners.censoring import rows_to_learn
from secondsite.metrics.bootstrap import Draws
from secondsite.metrics.measures import mean_where_defined, measure
from secondsite.metrics.outcome import Task
from secondsite.metrics.sample import Sample
from secondsite.pruning.heads import LinearHead
from secondsite.pruning.inputs import masked_logits
from secondsite.sites.site import Data


@dataclass(frozen=True)
class PooledRows:
    """The features and labels of those rows, with the site and the patient of each."""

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
        ranks = np.concatenate([part.keys()["patient"].rank("dense").to_numpy() for part in parts])
        patient = np.unique(
            (ranks.astype(np.int64) * len(parts) + site)[known], return_inverse=True
        )[1]
        gains = alarm_gains_at(parts, labels[known])
        features, task = _joined([model.features(p) for p in parts], known), model.card.outcome.task
        return cls(task, features, labels[known], site[known], patient, gains, model, parts, known)

    def logits(self, head: LinearHead, mask: np.ndarray) -> np.ndarray:
        """Return the logits that the model would give with this head and mask."""
        each = (self.model.features_under(part, head, mask) for part in self.parts)
        own = [features for features in each if features is not None]
        return masked_logits(head, _joined(own, self.known) if own else self.features, mask)

    @property
    def y(self) -> np.ndarray:
        """The labels as scikit-learn takes them."""
        return self.labels.argmax(1) if self.task == "classes" else self.labels

    def with_logits(self, logits: np.ndarray) -> TuneRows:
        """Return the rows as calibration takes them."""
        counts = patients_by_label(self.labels, self.patient)
        return TuneRows(self.labels, logits, self.gains, self.patient, counts)

    def score(self, card: Card, logits: np.ndarray, resamples: int) -> Draws:
        """Return the pruning criterion, the mean of AUROC and AUPRC, in each resample."""
        draws = measure(
            Sample(card.outcome, self.labels, card.risks(logits), self.patient), resamples
        )
        return mean_where_defined([draws["auroc"], draws["auprc"]])


def _joined(each: list[np.ndarray], known: np.ndarray) -> np.ndarray:
    features = each[0] if len(each) == 1 else np.concatenate(each)
    return features if np.array_equal(known, np.arange(len(features))) else features[known]
