"""The head of a frozen backbone as a committee: its logit is the weighted mean of the sites'.

A mean of linear heads is a linear head, so the members are merged as they join. They share the
whole picture's features, and each adds those of its own detectors.
"""

import hashlib
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from pydantic import Field

from secondsite.disclosure import rounded_down
from secondsite.learners.images.member import MemberFit
from secondsite.learners.images.network import ImageNetwork
from secondsite.metrics.outcome import Task
from secondsite.pruning.heads import LinearHead, linear_head
from secondsite.sites.photos.photos import Photos

Weight = Annotated[float, Field(gt=0, le=1e12)]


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


def label_counts(labels: np.ndarray, limit: int) -> np.ndarray:
    """Return the (2, K) photographs with each outcome and without it, rounded down."""
    counts = ((labels == label).sum(0) for label in (1, 0))
    return np.array([[rounded_down(count, limit) for count in each] for each in counts])


def weights_of(task: Task, labels: np.ndarray, limit: int) -> tuple[float, ...]:
    """Return n·p·(1 − p) for each outcome, to which the information in the labels is proportional.

    Classes share one weight, since only the differences of their logits mean anything.
    """
    ill, well = label_counts(labels, limit)
    each = ill * well / (ill + well).clip(1) + 1e-3
    return tuple((np.full(len(each), each.sum()) if task == "classes" else each).tolist())


@torch.no_grad()
def merge(network: ImageNetwork, fit: MemberFit, share: np.ndarray, *, first: bool) -> None:
    """Give a new member the (K,) `share` of each logit, and the present head the rest."""
    width, device = fit.wholes.shape[1], network.mask.device
    old = linear_head(network.head.weight, network.head.bias)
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
    weight = (1 - share[:, None]) * np.pad(old.weight, [(0, 0), (0, added)])
    tensors = {
        "head.weight": weight + share[:, None] * new.weight,
        "head.bias": (1 - share) * old.bias + share * new.bias,
        "centre": centre,
        "spread": spread,
        "mask": np.r_[mask, np.ones(added, bool)],
    }
    if network.settings.top_patches:
        tensors["loadings"] = np.c_[network.loadings.cpu().numpy(), fit.loadings]
    with torch.random.fork_rng([]):
        network.add_head(len(centre), len(share), len(centre) // width - 1)
    network.load_state_dict({k: torch.from_numpy(v) for k, v in tensors.items()}, strict=False)
    network.to(device).eval()
