"""Prune a backbone's weights or tokens and train it briefly, and measure what that saves."""

import json
import re
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import prune
from torch.utils.flop_counter import FlopCounterMode

from secondsite.errors import InputError
from secondsite.learners.images.feature_cache import FeatureCache
from secondsite.learners.images.features import TrainingSites, backbone_key
from secondsite.learners.images.fit import PixelSamples, pixel_objective, terms
from secondsite.learners.images.model import ImageModel
from secondsite.learners.images.network import ImageNetwork
from secondsite.learners.images.settings import TokenMethod, has_attention, preset_for
from secondsite.learners.images.token_pruning import REDUCERS, Ltmp, is_plain_vit
from secondsite.progress import progress
from secondsite.sites.photos.decoding import quiet_decoders
from secondsite.sites.photos.photos import Photos
from secondsite.training.devices import device_of, half_precision, one_thread, seeded
from secondsite.training.fisher import AnchorPenalty
from secondsite.training.fit import SiteFit

FLOPS_WEIGHT, MERGE_RATE, PRUNE_RATE = 10.0, 5e-3, 5e-6
IMAGES, REPEATS = 8, 3


def require_method_applies(model: ImageModel, method: str) -> None:
    """Refuse a pruning method that cannot be used on this model."""
    network = model.network
    if method in REDUCERS and not is_plain_vit(network.backbone):
        raise InputError(
            f"`method={method!r}` drops the tokens of a plain ViT, which "
            f"{network.architecture.name} is not. Use backbone-magnitude or backbone-l1."
        )
    if method in REDUCERS and network.settings.rings:
        raise InputError(
            f"`method={method!r}` moves the patches, and a model of the disc reads each by its "
            "place. Use backbone-magnitude or backbone-l1."
        )
    if network.reducer:
        raise InputError("This model's tokens are already pruned. Start from the unpruned one.")


def prune_and_fine_tune(
    model: ImageModel, method: str, keep: float, epochs: int, train: Photos, tune: Photos
) -> None:
    """Prune the model's backbone in place, and train it for up to `epochs` epochs.

    `keep` is the share that the method keeps. Training follows the `paper` preset without its
    penalties, except that LTMP learns only its thresholds.
    """
    network, model.unpruned = model.network, None
    settings = network.settings
    model.set_training_sites(TrainingSites())
    paper = preset_for("paper", settings.framing, False, has_attention(network.backbone))
    recipe = replace(paper.recipe, fisher=0.0, epochs=epochs)
    zeroed = []
    if method in REDUCERS:
        network.settings = replace(settings, tokens=cast(TokenMethod, method), token_share=keep)
        network.add_reducer()
    else:
        zeroed = _zero_weights(network, method, keep)
    rng = np.random.default_rng(settings.recipe.seed)
    with (
        PixelSamples(train, settings.framing, paper.batch_size) as samples,
        PixelSamples(tune, settings.framing, paper.batch_size) as tune_samples,
        seeded(rng, device_of(network)),
    ):
        if isinstance(network.reducer, Ltmp):
            _learn_thresholds(model, network.reducer, samples, epochs, rng)
        else:
            objective = pixel_objective(model.card.outcome.task)
            fit = SiteFit("the pooled sites", network, objective, recipe, AnchorPenalty([]))
            fit.run(samples, tune_samples, rng, keep_incoming=True)
    for layer in zeroed:
        prune.remove(layer, "weight")
    network.eval()


def _zero_weights(network: ImageNetwork, method: str, keep: float) -> list[nn.Module]:
    """Mask the smallest weights or filters, and return the layers that now have masks.

    The first layer is spared, as is usual, because it is small and every other layer depends on it.
    """
    kinds = nn.Conv2d, nn.Linear
    named = network.backbone.named_modules()
    # timm reads the weights of the layers that encode positions without calling them, and so does
    # PyTorch's own attention those of its projection. That would bypass the mask.
    skipped = re.compile("rel_pos|cpb|out_proj")
    layers = [m for name, m in named if isinstance(m, kinds) and not skipped.search(name)][1:]
    if not layers:
        raise InputError("The backbone has no convolution or linear layer after its first.")
    if method == "backbone-magnitude":
        weights = [(layer, "weight") for layer in layers]
        prune.global_unstructured(weights, prune.L1Unstructured, amount=1.0 - keep)
    else:
        for layer in layers:
            prune.ln_structured(layer, "weight", amount=1.0 - keep, n=1, dim=0)
    return list(layers)


def _learn_thresholds(
    model: ImageModel, ltmp: Ltmp, train: PixelSamples, epochs: int, rng: np.random.Generator
) -> None:
    """Train LTMP's thresholds alone, to fit the labels at the target share of the work."""
    network, task = model.network.eval().requires_grad_(False), model.card.outcome.task
    ltmp.requires_grad_(True)
    half = half_precision(device := device_of(network))  # float16 would need its gradients scaled
    optimiser = torch.optim.SGD(
        [{"params": [ltmp.merge], "lr": MERGE_RATE}, {"params": [ltmp.prune], "lr": PRUNE_RATE}]
    )
    batches = [batch for _ in range(epochs) for batch in train.batches(rng)]
    with progress("Learning the thresholds", len(batches)) as advance:
        for indices in batches:
            pixels, labels = train.load(indices, device)
            with torch.autocast(device.type, half, enabled=half is torch.bfloat16):
                pooled, tokens = network.by_tokens(pixels)
            fit = terms(task, network.head(network.features(pooled)), labels).log_likelihood
            share = tokens.work.mean() / ltmp.full_work
            optimiser.zero_grad()
            (FLOPS_WEIGHT * (share - ltmp.share) ** 2 - fit.mean()).backward()
            optimiser.step()
            advance(1)
    network.requires_grad_(True)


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
