"""The head of a frozen backbone as a committee: its logit is the weighted mean of the sites'.

Each site's member has a ridge regression on the whole picture's features and, if the network
chooses patches, detectors of lesions. A small regression weighs their scores. That is fitted to
scores of patients whom the parts had not seen (cross-fitting), so it also sets the calibration.

A mean of linear heads is a linear head, so the members are merged as they join. They share the
whole picture's features, and each adds those of its own detectors.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import polars as pl
import torch
from pydantic import Field

from secondsite.learners.images.detectors import MASKS, Detectors, learn_detectors, survey
from secondsite.learners.images.features import DescribedPhotos, described
from secondsite.learners.images.labels import label_counts, ridge_head
from secondsite.learners.images.network import ImageNetwork
from secondsite.metrics.sample import Task
from secondsite.pruning.heads import LinearHead
from secondsite.sites.photos.photos import Photos
from secondsite.sites.splits import uniform_hash

FOLDS = 5
SCORE_RIDGE = 2.0  # on the weights of the scores, each of which has a standard deviation of 1
# With more features than the default's, the whole picture's score learns more of its own site. It
# is then scaled down beside the detectors' scores, so that its weight costs more.
USUAL_WIDTH, WIDE_SCALE = 768, 0.4
LEAST_WEIGHT = 0.01  # of the whole picture's score, so that even a tiny site orders its pictures
LACKING = 1e-3  # the weight of an outcome that a site lacks, which counts only if all do
Weight = Annotated[float, Field(gt=0, le=1e12)]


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
    wholes, width, labels = seen.wholes, network.term_width, train.labels
    centre, spread = wholes.mean(0), floored(wholes.std(0))
    scale = network.mask[:width].cpu().numpy() / spread
    x, ridge = (wholes - centre) * scale, 2 * network.settings.ridge * width
    *held_out, whole = (ridge_head(task, x[rows], labels[rows], ridge) for rows in used)
    logits = np.empty(labels.shape)
    for index, head in enumerate(held_out):
        logits[fold == index] = head(x[fold == index])

    wide = width > USUAL_WIDTH and scores.size > 0
    weighing = _weighing(task, logits, scores, detectors.source, labels, WIDE_SCALE if wide else 1)
    slopes, loadings = np.split(weighing.weight, [labels.shape[1]], 1)
    on_whole, final = slopes @ whole.weight * scale, detectors.weights[-1]
    bias = weighing.bias + slopes @ whole.bias - on_whole @ centre
    bias -= loadings @ (final * detectors.ordinary[-1]).sum(1)
    kept = loadings.any(0)
    on_patches = (loadings[:, kept, None] * final[kept]).reshape(len(bias), -1)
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
        held_out, patches = fold[index], photo.patches
        unseen, final = (
            patches.mean_of(patches.highest(tensor[fit], count))[0].double().numpy()
            for fit in (held_out, -1)
        )
        scores[index] = ((unseen - detectors.ordinary[held_out]) * weights[held_out]).sum(1)
        sums += final, final**2
    mean, square = sums / len(fold)
    return scores, mean, np.sqrt((square - mean**2).clip(0))


def _weighing(
    task: Task,
    logits: np.ndarray,
    scores: np.ndarray,
    source: np.ndarray,
    labels: np.ndarray,
    scale: float,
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
    joining[:count] *= scale
    centre = each.mean(0)

    diagonal = np.eye(count, dtype=bool)
    reads = (task == "classes") | (sources == MASKS) | (sources == np.arange(count)[:, None])
    least = np.c_[
        LEAST_WEIGHT * diagonal, np.full(reads.shape, -np.inf if task == "classes" else 0)
    ]
    limits = least, np.where(np.c_[diagonal, reads], np.inf, 0)
    head = ridge_head(task, (each - centre) @ joining.T, labels, SCORE_RIDGE, limits)
    weight = head.weight @ joining
    return LinearHead(weight, head.bias - weight @ centre)


@dataclass(frozen=True)
class Member:
    """What is known of one fragment's member."""

    name: str
    key: str  # a hash of its training photographs, labels and masks
    weights: tuple[Weight, ...]  # in the mean, for each outcome


def key_of(train: Photos) -> str:
    order = np.argsort(train.contents, kind="stable")
    content = train.digest().encode() + train.labels[order].tobytes() + train.mask_hashes()
    return hashlib.sha256(content).hexdigest()


def weights_of(task: Task, labels: np.ndarray, limit: int) -> tuple[float, ...]:
    """Return n·p·(1 − p) for each outcome, to which the information in the labels is proportional.

    The classes that a site has share one weight, since only the differences of their logits mean
    anything.
    """
    ill, well = label_counts(labels, limit)
    each = ill * well / (ill + well).clip(1) + LACKING
    return tuple((np.where(ill > 0, each.sum(), LACKING) if task == "classes" else each).tolist())


def share_of(task: Task, members: Sequence[Member]) -> np.ndarray:
    """Return the (K, K) matrix S by which the last member joins: z = (I − S) z_before + S z_last.

    That makes z the weighted least-squares fit to all the members' logits. With classes, a member
    speaks only to the differences between those that it has, and leaves the others to other sites.
    """

    def precision(member: Member) -> np.ndarray:
        w = np.array(member.weights)
        return np.diag(w + LACKING) - np.outer(w, w) / w.sum() if task == "classes" else np.diag(w)

    return np.linalg.solve(sum(map(precision, members)), precision(members[-1]))


@torch.no_grad()
def merge(network: ImageNetwork, fit: MemberFit, share: np.ndarray, *, first: bool) -> None:
    """Give a new member the `share_of` the logits, and the present head the rest."""
    width, device = network.term_width, network.mask.device
    old = network.linear_head()
    centre, spread, mask = (
        getattr(network, name).cpu().numpy() for name in ("centre", "spread", "mask")
    )
    if first:
        centre, spread = fit.centre[:width], fit.spread[:width]
    added, earlier = len(fit.centre) - width, len(mask) - width
    centre = np.r_[centre, fit.centre[width:]].astype(np.float32)
    spread = np.r_[spread, fit.spread[width:]].astype(np.float32)
    raw = np.insert(fit.head.weight, [width] * earlier, 0, axis=1)
    new = LinearHead(raw * spread, fit.head.bias + raw @ centre)
    rest = np.eye(len(share)) - share
    tensors = {
        "head.weight": rest @ np.pad(old.weight, [(0, 0), (0, added)]) + share @ new.weight,
        "head.bias": rest @ old.bias + share @ new.bias,
        "centre": centre,
        "spread": spread,
        "mask": np.r_[mask, np.ones(added, bool)],
    }
    if network.settings.top_patches:
        loadings = np.c_[rest @ network.loadings.cpu().numpy(), share @ fit.loadings]
        tensors["loadings"] = loadings / np.abs(loadings).max(0).clip(1e-30)
    with torch.random.fork_rng([]):
        network.add_head(len(centre), len(share), len(centre) // width - 1)
    network.load_state_dict({k: torch.from_numpy(v) for k, v in tensors.items()}, strict=False)
    network.to(device).eval()
