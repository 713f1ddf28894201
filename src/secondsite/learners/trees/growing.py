"""Grow one site's member of the committee."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from secondsite.learners.censoring import label_weights
from secondsite.learners.few_patients import patient_numbers
from secondsite.learners.tabular.summaries import Feature, feature_rows
from secondsite.learners.trees.forest import Forest
from secondsite.learners.trees.lightgbm_process import Growing, grown
from secondsite.learners.trees.refit import refitted
from secondsite.learners.variables import Variable
from secondsite.progress import progress
from secondsite.sites.records.stays import Stays

BAGS = 2
OTHERS_PER_EVENT, FEWEST_OTHERS = 4, 10_000  # how many rows without the event a bag draws
MOST_CELLS = 2**25  # in a bag
LAB_DROPOUT = 0.3  # the largest share of a stay's seldom measured variables that is hidden
MAX_BINS = 31
WIDE_FEATURES = 20_000  # with more, LightGBM takes so much memory that the bags grow in turn


@dataclass(frozen=True)
class Boosting:
    """LightGBM's settings."""

    trees: int
    learning_rate: float
    num_leaves: int
    min_data_in_leaf: int
    lambda_l2: float
    feature_fraction: float


# Where each step has a label, the rows of a stay largely repeat each other, so a leaf needs more.
BY_STEP = Boosting(170, 0.08, 12, 150, 100.0, 0.15)
BY_PATIENT = Boosting(200, 0.08, 4, 10, 10.0, 0.3)


def boosting_for(kind: str) -> Boosting:
    """Return the settings for a kind of outcome."""
    return BY_STEP if kind in ("step", "event") else BY_PATIENT


def grow(
    name: str,
    stays: Stays,
    variables: Sequence[Variable],
    features: Sequence[Feature],
    rng: np.random.Generator,
) -> Forest:
    """Return the mean of several bags of boosted trees, each grown on its own draw of the rows."""
    settings = vars(boosting_for(stays.target.kind)) | {"max_bin": MAX_BINS}
    trees, weights = settings.pop("trees"), label_weights(stays)
    labels, started = _known_labels(stays, weights), list[tuple[Growing, np.ndarray, float]]()

    def jobs() -> Iterator[Growing]:
        for _ in range(BAGS):
            chosen, shift = _drawn_rows(labels, len(features), rng)
            rows = feature_rows(stays, features, chosen)
            _hide_labs(rows, stays.stay_of_row[chosen], variables, features, rng)
            seeded = settings | {"seed": int(rng.integers(2**31))}
            of_rows = None if weights is None else weights[chosen]
            job = Growing((rows, stays.labels[chosen]), seeded, trees, None, of_rows)
            started.append((job, patient_numbers(stays)[stays.stay_of_row[chosen]], shift))
            yield job

    bags: list[Forest] = []
    with progress(f"Growing trees at {name}", BAGS) as advance:
        for bag in grown(jobs(), 1 if len(features) > WIDE_FEATURES else BAGS):
            job, patient, shift = started.pop(0)
            bags.append(refitted(bag, job, patient, stays.limits.min_patients).shifted(shift))
            advance(1)
    return Forest.weighted_sum(bags, [1 / BAGS] * BAGS, [np.arange(len(features))] * BAGS)


def _known_labels(stays: Stays, weights: np.ndarray | None) -> np.ndarray:
    return stays.labels if weights is None else np.where(weights > 0, stays.labels, np.nan)


def _others_wanted(others: int, events: int) -> int:
    return min(others, max(OTHERS_PER_EVENT * events, FEWEST_OTHERS))


def is_undersampled(stays: Stays) -> bool:
    """Return whether a bag takes a smaller share of the rows without the event than of the rest."""
    if np.count_nonzero(stays.labels == 0) <= FEWEST_OTHERS:
        return False
    labels = _known_labels(stays, label_weights(stays))
    others, events = (int(np.count_nonzero(labels == label)) for label in (0, 1))
    return _others_wanted(others, events) < others


def _drawn_rows(
    labels: np.ndarray, features: int, rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    """Draw the rows with the event, and some of the others, as far as they fit in memory.

    Return their mask, and the change in log odds that takes their event rate back to the site's.
    """
    others, events = (np.flatnonzero(labels == label) for label in (0, 1))
    wanted = np.array([_others_wanted(len(others), len(events)), len(events)])
    counts = np.ceil(wanted * min(1, MOST_CELLS / features / wanted.sum())).astype(int)
    chosen = np.zeros(len(labels), bool)
    for rows, count in zip((others, events), counts, strict=True):
        chosen[rng.choice(rows, count, replace=False)] = True
    return chosen, math.log(len(events) / len(others) * counts[0] / counts[1])


def _hide_labs(
    rows: np.ndarray,
    stay: np.ndarray,
    variables: Sequence[Variable],
    features: Sequence[Feature],
    rng: np.random.Generator,
) -> None:
    """Hide some laboratory tests in each stay, as if its hospital ordered fewer."""
    labs = [variable.name for variable in variables if variable.dynamic and not variable.vital]
    stay = np.unique(stay, return_inverse=True)[1]
    share = LAB_DROPOUT * rng.random(stay.max() + 1)
    hidden = {name: np.flatnonzero((rng.random(len(share)) < share)[stay]) for name in labs}
    for at, feature in enumerate(features):
        if feature.variable in hidden:
            rows[hidden[feature.variable], at] = 0 if feature.summary == "count" else np.nan
