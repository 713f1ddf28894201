"""Measure what a network costs: its number of weights, its FLOPs and its time."""

import json
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from secondsite.learners.images.feature_cache import FeatureCache
from secondsite.learners.images.features import backbone_key
from secondsite.learners.images.network import ImageNetwork
from secondsite.sites.photos.decoding import quiet_decoders
from secondsite.sites.photos.photos import Photos
from secondsite.training.devices import device_of, one_thread

IMAGES, REPEATS = 8, 3


@dataclass(frozen=True)
class Cost:
    """The measured size and speed of a network."""

    weights: int
    nonzero_weights: int
    flops: float  # for one image; a multiplication and its addition count as two
    milliseconds: float


def costs(before: ImageNetwork, after: ImageNetwork, photos: Photos) -> tuple[Cost, Cost]:
    """Measure two networks on the first few photographs, one image at a time.

    The networks are timed in turn, so that other load on the machine slows both alike. The result
    is kept in the cache of features.
    """
    device = device_of(after)
    name = f"cost {backbone_key(before)} {device} {photos.digest()}".encode()
    with FeatureCache(backbone_key(after)) as cache:
        if not (kept := cache.get(name)):
            with quiet_decoders():
                framed = map(after.settings.framing.pixels, map(Path, photos.paths[:IMAGES]))
                pictures = [torch.tensor(pixels[None], device=device) for pixels in framed]
            kept = json.dumps([vars(c) for c in _measure([before, after], pictures)]).encode()
            cache.put(name, kept)
    first, second = (Cost(**cost) for cost in json.loads(kept))
    return first, second


@torch.no_grad()
@one_thread()
def _measure(networks: list[ImageNetwork], pictures: list[Tensor]) -> list[Cost]:
    flops = [_flops(network.eval(), pictures) for network in networks]
    times = [[_seconds(network, picture) for network in networks] for picture in pictures * REPEATS]
    return [
        Cost(
            sum(parameter.numel() for parameter in network.parameters()),
            sum(int(parameter.count_nonzero()) for parameter in network.parameters()),
            count,
            1000 * float(seconds),
        )
        for network, count, seconds in zip(networks, flops, np.median(times, 0), strict=True)
    ]


def _flops(network: ImageNetwork, pictures: list[Tensor]) -> float:
    """Return the mean number of floating-point operations for one picture.

    Attention is computed unfused, since the counter does not see a CPU's fused kernel.
    """
    trained = [parameter.requires_grad for parameter in network.parameters()]
    network.requires_grad_(False)  # or the counter's hooks would expect an autograd graph
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        for picture in pictures:
            network(picture)
    for parameter, flag in zip(network.parameters(), trained, strict=True):
        parameter.requires_grad_(flag)
    return counter.get_total_flops() / len(pictures)


def _seconds(network: ImageNetwork, picture: Tensor) -> float:
    start = time.perf_counter()
    network(picture).cpu()
    return time.perf_counter() - start
