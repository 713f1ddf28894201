"""Fit one site's member of the committee that a frozen backbone's head is.

The member has a ridge regression on the whole picture's features and, if the network chooses
patches, detectors of lesions. A small regression weighs their scores. That is fitted to scores of
patients whom the parts had not seen (cross-fitting), so it also sets the calibration.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl
import torch

from secondsite.learners.images.detectors import MASKS, Detectors, learn_detectors, survey
from secondsite.learners.images.features import DescribedPhotos, described
from secondsite.learners.images.network import ImageNetwork
from secondsite.learners.images.ridge import ridge_head
from secondsite.metrics.outcome import Task
from secondsite.pruning.heads import LinearHead
from secondsite.sites.photos.photos import Photos
from secondsite.sites.splits import uniform_hash

FOLDS = 5
SCORE_RIDGE = 2.0  # on the weights of the scores, each of which has a standard deviation of 1
LEAST_WEIGHT = 0.01  # of the whole picture's score, so that even a tiny site orders its pictures


@dataclass(frozen=True)
class MemberFit:
    """A head on features that are not standardised: the whole picture's, then M detectors'."""

    head: LinearHead  # its weight is (K, (1 + M) · D)
    loadings: np.ndarray  # (K, M) the weight of each detector's score in each logit
    centre: np.ndarray  # ((1 + M) · D,) the features' mean at the site
    spread: np.ndarray  # and their standard deviation
    wholes: np.ndarray  # (N, D) the features of the site's whole pictures


def fit_member(network: ImageNetwork, task: Task, train: Photos) -> MemberFit:
    fold = folds_of(train.patients)
    used = np.arange(FOLDS + 1)[:, None] != fold
    with described(network, train, several_passes=True) as site:
        seen = survey(site)
        detectors = learn_detectors(site, seen, used)
        scores, centres, spreads = _detector_scores(site, detectors, fold)
    wholes, width, labels = seen.wholes, seen.wholes.shape[1], train.labels
    centre, spread = wholes.mean(0), floored(wholes.std(0))
    scale = network.mask[:width].cpu().numpy() / spread
    x, ridge = (wholes - centre) * scale, 2 * network.settings.ridge * width
    *held_out, whole = (ridge_head(task, x[rows], labels[rows], ridge) for rows in used)
    logits = np.empty(labels.shape)
    for index, head in enumerate(held_out):
        logits[fold == index] = head(x[fold == index])

    weighing = _weighing(task, logits, scores, detectors.source, labels)
    slopes, loadings = np.split(weighing.weight, [labels.shape[1]], 1)
    on_whole, own = slopes @ whole.weight * scale, detectors.weights[-1]
    bias = weighing.bias + slopes @ whole.bias - on_whole @ centre
    bias -= loadings @ (own * detectors.ordinary[-1]).sum(1)
    kept = loadings.any(0)
    on_patches = (loadings[:, kept, None] * own[kept]).reshape(len(bias), -1)
    return MemberFit(
        LinearHead(np.c_[on_whole, on_patches], bias),
        loadings[:, kept],
        np.r_[centre, centres[kept].ravel()],
        np.r_[spread, floored(spreads[kept]).ravel()],
        wholes,
    )


def folds_of(patients: pl.Series) -> np.ndarray:
    """Deal the patients into folds of equal size, whatever the order of the rows."""
    return np.unique(uniform_hash(patients, 0, "fold"), return_inverse=True)[1] % FOLDS


def floored(spread: np.ndarray) -> np.ndarray:
    """A feature that is nearly dead here must not be blown up at the next site."""
    return np.maximum(spread, 0.1 * spread.mean(-1, keepdims=True)).clip(1e-12)


def _detector_scores(
    site: DescribedPhotos, detectors: Detectors, fold: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each photograph's (N, M) scores from the fit that left it out, and the (M, D) mean and
    standard deviation of the features of the last fit."""
    weights, count = detectors.weights, site.network.settings.top_patches
    scores, sums = np.empty((len(fold), weights.shape[1])), np.zeros((2, *weights.shape[1:]))
    tensor = torch.from_numpy(weights).float()
    for index, photo in enumerate(site if scores.size else ()):
        own, patches = fold[index], photo.patches
        unseen, final = (
            patches.mean_of(patches.highest(tensor[fit], count))[0].double().numpy()
            for fit in (own, -1)
        )
        scores[index] = ((unseen - detectors.ordinary[own]) * weights[own]).sum(1)
        sums += final, final**2
    mean, square = sums / len(fold)
    return scores, mean, np.sqrt((square - mean**2).clip(0))


def _weighing(
    task: Task, logits: np.ndarray, scores: np.ndarray, source: np.ndarray, labels: np.ndarray
) -> LinearHead:
    """Return the head from the whole picture's K logits and the M scores to the member's logits.

    The detectors of one source count equally, because the one that tells most at this site need not
    at the next. An event or a label reads its own detectors and those of masks, and never against
    their sign. Classes share their lesions, as grades do, so each reads all the detectors.
    """
    count, sources = labels.shape[1], np.unique(source)
    joining = np.zeros((count + len(sources), count + len(source)))
    joining[:count, :count] = np.eye(count)
    joining[count:, count:] = (sources[:, None] == source) / scores.std(0).clip(1e-6)
    each = np.c_[logits, scores]
    joining /= (each @ joining.T).std(0).clip(1e-6)[:, None]
    centre = each.mean(0)

    own = np.eye(count, dtype=bool)
    reads = (task == "classes") | (sources == MASKS) | (sources == np.arange(count)[:, None])
    least = np.c_[LEAST_WEIGHT * own, np.full(reads.shape, -np.inf if task == "classes" else 0)]
    limits = least, np.where(np.c_[own, reads], np.inf, 0)
    head = ridge_head(task, (each - centre) @ joining.T, labels, SCORE_RIDGE, limits)
    weight = head.weight @ joining
    return LinearHead(weight, head.bias - weight @ centre)
