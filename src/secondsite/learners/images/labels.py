"""What a head learns from a site's labels: which outcomes, and their ridge regression.

A linear head's weights for an outcome that few patients have would be little more than those
patients' features, so it is not learned at that site.
"""

from dataclasses import replace

import numpy as np
from scipy.optimize import Bounds, minimize
from scipy.special import expit, log_softmax

from secondsite.disclosure import is_small, rounded_down
from secondsite.errors import listed
from secondsite.learners.few_patients import note_skipped, patient_numbers
from secondsite.metrics.sample import Outcome, Task
from secondsite.metrics.small_samples import count_patients
from secondsite.notices import notice
from secondsite.pruning.heads import LinearHead
from secondsite.sites.photos.photos import Photos
from secondsite.sites.site import SiteFragment

INTERCEPT_RIDGE = 0.1  # it keeps the intercept of an outcome that the site lacks finite


def patients_with(photos: Photos, marked: np.ndarray) -> np.ndarray:
    """Count the patients with a marked photograph, in each column of `marked` (N, K)."""
    patient = patient_numbers(photos)
    return np.array([count_patients(patient[rows]) for rows in marked.T], int)


def learnable(photos: Photos) -> np.ndarray:
    """Mark the (K,) outcomes for which enough patients have the outcome, and enough lack it."""
    ill, well = (patients_with(photos, photos.labels == label) for label in (1, 0))
    return np.minimum(ill, well) >= photos.limits.min_patients


def without_rare_labels(photos: Photos, task: Task) -> Photos:
    """Leave out the photographs of a class that too few patients have. For any other outcome that
    cannot be learned here, give the few the label of the many.

    To make their labels unknown would set them apart just as well.
    """
    limit, labels = photos.limits.min_patients, photos.labels.copy()
    ill, well, unknown = (
        patients_with(photos, marked) for marked in (labels == 1, labels == 0, np.isnan(labels))
    )
    if task == "classes":
        return photos.select(~(labels[:, ill < limit] == 1).any(1))
    for at in np.flatnonzero(~learnable(photos)):
        rows = ~np.isnan(labels[:, at]) | is_small(unknown[at], limit)
        labels[rows, at] = ill[at] > well[at] if max(ill[at], well[at]) >= limit else np.nan
    return replace(photos, labels=labels)


def usable(outcome: Outcome, fragment: SiteFragment[Photos]) -> SiteFragment[Photos] | None:
    """Return the fragment without its rare labels, or None if that leaves nothing to learn."""
    train = without_rare_labels(fragment.train, outcome.task)
    if not learnable(train).any():
        note_skipped(fragment, " with an outcome or without it")
        return None
    if not np.array_equal(train.labels, fragment.train.labels, equal_nan=True):
        rare = np.array(outcome.names)[~learnable(train)]
        notice(
            f"{fragment.name} has under {train.limits.min_patients} training patients with or "
            f"without {listed(rare)}, so the model does not learn that there.",
            fragment.name,
            kind="rare labels",
        )
    return replace(fragment, train=train)


def label_counts(labels: np.ndarray, limit: int) -> np.ndarray:
    """Return the (2, K) photographs with each outcome and without it, rounded down."""
    counts = ((labels == label).sum(0) for label in (1, 0))
    return np.array([[rounded_down(count, limit) for count in each] for each in counts])


def ridge_head(
    task: Task,
    x: np.ndarray,
    labels: np.ndarray,
    ridge: float,
    limits: tuple[np.ndarray, np.ndarray] | None = None,
) -> LinearHead:
    """Minimise the summed log loss plus ridge · ‖w‖² / 2, for features (N, L) and labels (N, K).

    A label that is NaN is unknown. `limits` are the least and the most that each of the (K, L)
    weights may be.
    """
    known, y = ~np.isnan(labels), np.nan_to_num(labels).astype(np.float64)
    x, shape = np.column_stack([x, np.ones(len(x))]), (labels.shape[1], x.shape[1] + 1)
    penalty = np.r_[np.full(shape[1] - 1, ridge), INTERCEPT_RIDGE]

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        logits = x @ (w := flat.reshape(shape)).T
        if task == "classes":
            log_p = log_softmax(logits, axis=1)
            each, risks = -y * log_p, np.exp(log_p)
        else:
            each, risks = np.logaddexp(0, logits) - y * logits, expit(logits)
        gradient = ((risks - y) * known).T @ x + penalty * w
        return (each * known).sum() + (penalty * w**2).sum() / 2, gradient.ravel()

    free = np.full((shape[0], 1), np.inf)
    bounds = limits and Bounds(np.c_[limits[0], -free].ravel(), np.c_[limits[1], free].ravel())
    start = np.zeros(shape).ravel()
    w = minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds).x.reshape(shape)
    return LinearHead(w[:, :-1], w[:, -1])
