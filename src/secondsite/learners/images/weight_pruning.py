"""The baseline methods that prune a backbone's weights or tokens, and then train it briefly."""

import re
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import nn
from torch.nn.utils import prune

from secondsite.errors import InputError
from secondsite.learners.images.fit import pixel_objective
from secondsite.learners.images.flags import TrainingSites
from secondsite.learners.images.model import ImageModel
from secondsite.learners.images.network import ImageNetwork
from secondsite.learners.images.samples import PixelSamples, terms
from secondsite.learners.images.settings import TokenMethod, has_attention, preset_for
from secondsite.learners.images.token_pruning import REDUCERS, Ltmp, is_plain_vit
from secondsite.progress import progress
from secondsite.sites.photos.photos import Photos
from secondsite.training.devices import device_of, seeded
from secondsite.training.fisher import AnchorPenalty
from secondsite.training.fit import SiteFit

FLOPS_WEIGHT, MERGE_RATE, PRUNE_RATE = 10.0, 5e-3, 5e-6


def require_method_applies(model: ImageModel, method: str) -> None:
    """Refuse a pruning method that cannot be used on this model."""
    network = model.network
    if method in REDUCERS and not is_plain_vit(network.backbone):
        raise InputError(
            f"`method={method}` drops the tokens of a plain ViT, which {network.architecture.name} "
            "is not. Use backbone-magnitude or backbone-l1."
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
    own = network.settings
    model.set_training_sites(TrainingSites())
    paper = preset_for("paper", own.framing, False, has_attention(network.backbone))
    recipe = replace(paper.recipe, fisher=0.0, epochs=epochs)
    zeroed = []
    if method in REDUCERS:
        network.settings = replace(own, tokens=cast(TokenMethod, method), token_share=keep)
        network.add_reducer()
    else:
        zeroed = _zero_weights(network, method, keep)
    rng = np.random.default_rng(own.recipe.seed)
    with (
        PixelSamples(train, own.framing, paper.batch_size) as samples,
        PixelSamples(tune, own.framing, paper.batch_size) as tune_samples,
        seeded(rng, device_of(network)),
    ):
        if isinstance(network.reducer, Ltmp):
            _learn_thresholds(model, network.reducer, samples, epochs, rng)
        else:
            fit = SiteFit(
                "the pooled sites", network, pixel_objective(model), recipe, AnchorPenalty([])
            )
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
    # Layers that encode positions are skipped. They are not filters, and timm reads their weights
    # without calling them, which would bypass the mask.
    layers = [m for n, m in named if isinstance(m, kinds) and not re.search("rel_pos|cpb", n)][1:]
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
    optimiser = torch.optim.SGD(
        [{"params": [ltmp.merge], "lr": MERGE_RATE}, {"params": [ltmp.prune], "lr": PRUNE_RATE}]
    )
    batches = [batch for _ in range(epochs) for batch in train.batches(rng)]
    with progress("Learning the thresholds", len(batches)) as advance:
        for indices in batches:
            pixels, labels = train.load(indices, device_of(network))
            pooled, tokens = network.by_tokens(pixels)
            fit = terms(task, network.head(network.features(pooled)), labels).log_likelihood
            share = tokens.work.mean() / ltmp.full_work
            optimiser.zero_grad()
            (FLOPS_WEIGHT * (share - ltmp.share) ** 2 - fit.mean()).backward()
            optimiser.step()
            advance(1)
    network.requires_grad_(True)
