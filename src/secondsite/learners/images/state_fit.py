"""Choose the image state from one site's training photographs.

It has up to six numbers: two scores for lesions, three principal components of the whole picture,
and a score for the outcome if cross-validation shows that the photographs predict it.
"""

from dataclasses import dataclass

import numpy as np
import torch
from sklearn.cluster import KMeans

from secondsite.learners.few_patients import patient_numbers
from secondsite.learners.images.detectors import Survey, learn_detectors, precision_of, survey
from secondsite.learners.images.features import DescribedPhotos
from secondsite.learners.images.member import FOLDS, floored, folds_of
from secondsite.learners.images.model import ImageModel
from secondsite.learners.images.patches import ON_RETINA
from secondsite.learners.images.rare_labels import learnable
from secondsite.learners.images.ridge import ridge_head
from secondsite.metrics.small_samples import count_patients
from secondsite.pruning.heads import LinearHead

LESION_SCORES, COMPONENTS = 2, 3  # in the state
CANDIDATE_COMPONENTS = 16  # that the outcome's score may draw on
CLUSTERS = 8  # of the unusual dark patches, and as many of the bright ones
CLUSTERED_PHOTOS = 300
RIDGES = (10.0, 100.0, 1000.0)


@dataclass(frozen=True)
class StateMap:
    """What turns the pooled features of a photograph into its K numbers."""

    names: tuple[str, ...]
    detectors: np.ndarray  # (M, D) float32; they choose the patches that are pooled
    head: LinearHead  # its weight is (K, (1 + M) · D)


def fit_state(model: ImageModel, site: DescribedPhotos) -> StateMap:
    """A trained `model` brings its own detectors and scores. For a bare backbone they are learned.

    Every number is linear in the pooled features, so each is built up as a row of weights on them.
    """
    network, seen = model.network, survey(site)
    if model.head.weight.any():
        detectors, weight, own = _of_model(model)
    else:
        detectors, weight, own = _learned(site, seen)
    scores, tensor = np.empty((len(site.photos), len(weight))), torch.from_numpy(detectors)
    for row, photo in zip(scores, site, strict=True):
        row[:] = weight @ photo.patches.pooled(tensor, network.settings.top_patches)[0].numpy()

    scale = model.mask[: network.term_width] / floored(seen.wholes.std(0))
    axes = _principal_axes(seen.wholes * scale, CANDIDATE_COMPONENTS) * scale
    weight = np.vstack([weight, np.pad(axes, ((0, 0), (0, detectors.size)))])
    candidates = np.hstack([scores, seen.wholes @ axes.T])
    centre, spread = candidates.mean(0), candidates.std(0).clip(1e-9)
    x, each = (candidates - centre) / spread, np.eye(len(weight))

    count = scores.shape[1]
    chosen = dict(zip(own, each, strict=False))
    if not own:
        lesions = _principal_axes(x[:, :count], LESION_SCORES) @ each[:count]
        chosen = {f"score {at}": axis for at, axis in enumerate(lesions, 1)}
    chosen |= {f"component {at}": axis for at, axis in enumerate(each[count:][:COMPONENTS], 1)}
    if (outcome := _outcome_score(x, site)) is not None:
        chosen = {"outcome score": outcome} | chosen
    mixing = np.array(list(chosen.values())).reshape(len(chosen), len(weight))
    mixing /= (x @ mixing.T).std(0).clip(1e-9)[:, None] * spread
    return StateMap(tuple(chosen), detectors, LinearHead(mixing @ weight, -mixing @ centre))


@torch.no_grad()
def _of_model(model: ImageModel) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Return a model's detectors, the weights of its logits, and their names if they are few."""
    network = model.network
    masked, detectors = network.head.weight * network.mask, torch.empty(0, network.term_width)
    if network.settings.top_patches:
        detectors = network.detectors(masked)
    names = ["image model"] if len(masked) == 1 else []
    return detectors.cpu().numpy(), (masked / network.spread).cpu().double().numpy(), names


def _learned(site: DescribedPhotos, seen: Survey) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Return detectors, the weights of their scores, and the names of the first if labels taught
    them. Each score is the mean over the few patches that its detector ranks highest."""
    taught = learn_detectors(site, seen, np.ones((1, len(site.photos)), bool)).weights[0]
    detectors = np.vstack([taught, _unusual_patches(site, seen)]).astype(np.float32)
    count, width = detectors.shape
    weight = np.zeros((count, 1 + count, width))
    weight[np.arange(count), 1 + np.arange(count)] = detectors
    names = ["dark patches", "bright patches"] if len(taught) == LESION_SCORES else []
    return detectors, weight.reshape(count, (1 + count) * width), names


def _unusual_patches(site: DescribedPhotos, seen: Survey) -> np.ndarray:
    """Return a detector for each cluster of the patches that are least like the ordinary one.

    This needs no labels, so it also serves a site whose outcomes are too few to teach a detector.
    A cluster of too few patients' patches gives none.
    """
    width, count = seen.means.shape[1], site.network.settings.top_patches
    if not seen.covariance.any():
        return np.empty((0, width))
    whitening = np.linalg.cholesky(precision_of(seen.covariance)).astype(np.float32)
    ordinary, stride = seen.means.mean(0), -(-len(site.photos) // CLUSTERED_PHOTOS)
    found: dict[bool, list[np.ndarray]] = {False: [], True: []}
    owners: dict[bool, list[int]] = {False: [], True: []}  # the patient of each patch
    patient, limit = patient_numbers(site.photos), site.photos.limits.min_patients
    for index, photo in enumerate(site):
        if index % stride:
            continue
        inside = photo.patches.lit[0].numpy() > ON_RETINA
        white = (photo.patches.values[0].numpy() - ordinary).astype(np.float32) @ whitening
        for bright, patches in found.items():
            own = white[inside & (photo.bright == bright)]
            patches.append(own[np.argsort(np.square(own).sum(1))[-count:]])
            owners[bright] += [patient[index]] * len(patches[-1])
    centres = [np.empty((0, width))]
    for bright, patches in found.items():
        if len(np.unique((unusual := np.vstack(patches))[:, 0])) >= CLUSTERS:
            fit, whose = KMeans(CLUSTERS, random_state=0).fit(unusual), np.array(owners[bright])
            shared = [count_patients(whose[fit.labels_ == at]) >= limit for at in range(CLUSTERS)]
            centres.append(fit.cluster_centers_[shared])
    return np.vstack(centres) @ whitening.T


def _principal_axes(x: np.ndarray, most: int) -> np.ndarray:
    """Return up to `most` principal axes of the rows of `x`, along each of which they vary."""
    if not x.size:
        return np.empty((0, x.shape[1]))
    _, sizes, axes = np.linalg.svd(x - x.mean(0), full_matrices=False)
    return axes[sizes > 1e-4 * sizes[0]][:most]


def _outcome_score(x: np.ndarray, site: DescribedPhotos) -> np.ndarray | None:
    """Return the weights of a ridge regression of the label on `x`, or None if it predicts
    held-out patients no better than their event rate does."""
    labels, fold = site.photos.labels, folds_of(site.photos.patients)
    if not learnable(site.photos).all():
        return None

    def held_out_loss(inputs: np.ndarray, ridge: float) -> float:
        logits = np.empty(labels.shape)
        for out in (fold == index for index in range(FOLDS)):
            logits[out] = ridge_head("binary", inputs[~out], labels[~out], ridge)(inputs[out])
        return float(np.nansum(np.logaddexp(0, logits) - labels * logits))

    loss, ridge = min((held_out_loss(x, ridge), ridge) for ridge in RIDGES)
    if loss >= held_out_loss(x[:, :0], 1.0):
        return None
    return ridge_head("binary", x, labels, ridge).weight[0]
