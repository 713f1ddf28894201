"""Keep a head from learning an outcome that too few of a site's patients have.

A linear head's weights for such an outcome would be little more than those patients' features.
"""

from dataclasses import replace

import numpy as np

from secondsite.disclosure import is_small
from secondsite.learners.few_patients import patient_numbers
from secondsite.metrics.outcome import Task
from secondsite.metrics.small_samples import count_patients
from secondsite.sites.photos.photos import Photos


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
