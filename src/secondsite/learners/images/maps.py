"""The maps that `explain` draws of a photograph.

A network that chooses patches or reads rings has its logit split among the patches exactly.
Any other gets Grad-CAM (Selvaraju et al., 2017), which serves convolutional networks and
transformers.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from secondsite.errors import InputError
from secondsite.learners.calibration import folded
from secondsite.learners.images.bfloat16 import for_inference
from secondsite.learners.images.model import ImageModel
from secondsite.learners.images.network import ImageNetwork, Patches
from secondsite.notices import notice
from secondsite.pruning.heads import LinearHead
from secondsite.training.devices import device_of


@dataclass(frozen=True)
class PatchScores:
    """What each patch of one picture adds to one logit. With `baseline`, they add up to it."""

    chosen: np.ndarray  # (G, G) as one of the patches that a detector chose; 0 for any other
    whole: np.ndarray  # (G, G) as a part of the mean of the whole picture
    baseline: float  # the logit at the mean features of the training pictures

    @property
    def logit(self) -> float:
        return float(self.baseline + self.chosen.sum() + self.whole.sum())


@torch.no_grad()
def patch_scores(
    network: ImageNetwork, pixels: np.ndarray, heads: Sequence[tuple[np.ndarray, LinearHead]]
) -> list[PatchScores]:
    """Return one picture's scores for each of `heads`, from one pass of the backbone.

    Each is the (K, L) masked weight that chooses the patches, and the head of the logit to split.
    """
    if reducer := network.eval().reducer:
        reducer.compact = False
    device, grid = device_of(network), (network.patches_across,) * 2
    x, lit = network.intake(torch.tensor(pixels[None], device=device))
    found, tokens = for_inference(network).patches(x, lit)
    patches = Patches(found.values.half().float(), found.lit, found.whole)  # as the cache has them
    values, deep, regions = (
        tensor[0].cpu().double().numpy()
        for tensor in (patches.values, tokens, network.regions(found.lit))
    )
    centre, spread = (
        tensor.cpu().double().numpy().reshape(-1, deep.shape[1])
        for tensor in (network.centre, network.spread)
    )
    scores = []
    for weight, logit in heads:
        raw = logit.weight.reshape(spread.shape) / spread
        shares, each, count = regions, raw[: len(regions)] @ deep.T, network.settings.top_patches
        if count:
            detectors = network.detectors(torch.tensor(weight).float().to(device))
            shares = np.r_[
                shares, patches.shares(patches.highest(detectors, count))[0].cpu().numpy()
            ]
            each = np.r_[each, raw[1:] @ values.T]
        at_centre = (raw * centre).sum(1)
        terms = shares * (each - at_centre[:, None])
        whole, chosen = terms[: len(regions)].sum(0), terms[len(regions) :].sum(0)
        # Each row of shares adds up to 1, unless the picture is black and has no patches at all.
        baseline = logit.bias[0] - (1 - shares.sum(1)) @ at_centre
        scores.append(PatchScores(chosen.reshape(grid), whole.reshape(grid), float(baseline)))
    return scores


@dataclass(frozen=True)
class Stage:
    """A model with a masked head: as it is, or as it was before pruning."""

    model: ImageModel
    head: LinearHead

    def logit(self, output: int) -> LinearHead:
        """Return the head of one output's calibrated logit.

        A softmax sees only how a class's logit differs from the others, so their mean is taken off.
        """
        card = self.model.card
        head = folded(self.head, card.calibration)
        both = np.c_[head.weight, head.bias]
        row = both[[output]] - (both.mean(0) if card.outcome.task == "classes" else 0)
        return LinearHead(row[:, :-1], row[:, -1])


@dataclass(frozen=True)
class Maps:
    """The (S, S) maps of one picture by their keys, with the last stage's patch scores."""

    heat: dict[str, np.ndarray]
    scores: PatchScores | None


def stages_of(model: ImageModel, against: ImageModel | None) -> dict[str, Stage]:
    """Return the model before and after pruning, or the model alone if only that is known."""

    def masked(one: ImageModel) -> Stage:
        return Stage(one, LinearHead(one.head.weight * one.mask, one.head.bias))

    if against:
        settings = against.network.settings, model.network.settings
        before, after = ((each.framing, each.top_patches) for each in settings)
        if against.card.outcome != model.card.outcome or before != after:
            raise InputError(
                "`against` has another outcome, framing or pooling. Name the unpruned model."
            )
        return {"before": masked(against), "after": masked(model)}
    if model.unpruned:
        return {"before": Stage(model, model.unpruned), "after": masked(model)}
    if any("pruning" in change for change in model.card.changes):
        notice(
            "Pruning changed the backbone. To see before and after, give the unpruned model as "
            "`against`."
        )
    return {"model": masked(model)}


def maps_of(stages: dict[str, Stage], pixels: np.ndarray, output: int) -> Maps:
    """Return each stage's map. Stages that share a backbone share its pass.

    With patch scores, that is the map of the chosen patches, and the last stage also gets those of
    the whole picture's term and of both terms. A model with no detectors has only that term.
    """
    shared: dict[ImageNetwork, dict[str, Stage]] = defaultdict(dict)
    for name, stage in stages.items():
        shared[stage.model.network][name] = stage
    heat: dict[str, np.ndarray] = {}
    scores = None
    for network, named in shared.items():
        if not network.settings.reads_patches:
            rows = [stage.logit(output).weight[0] for stage in named.values()]
            heat |= dict(zip(named, grad_cam(network, pixels, rows), strict=True))
            continue
        heads = [(stage.head.weight, stage.logit(output)) for stage in named.values()]
        for name, scores in zip(named, patch_scores(network, pixels, heads), strict=True):
            heat[name] = _on_pixels(
                scores.chosen if network.detector_count else scores.whole, network
            )
    if scores and network.detector_count:
        heat["whole"] = _on_pixels(scores.whole, network)
        heat["both"] = _on_pixels(scores.chosen + scores.whole, network)
    return Maps(heat, scores)


def _on_pixels(scores: np.ndarray, network: ImageNetwork) -> np.ndarray:
    """Spread each positive score over its patch. A margin that no patch covers stays empty."""
    large = np.kron(scores.clip(0), np.ones(network.backbone.patch_embed.patch_size))
    return np.pad(large, (0, network.settings.framing.size - len(large)))


def grad_cam(
    network: ImageNetwork, pixels: np.ndarray, rows: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """Return an (S, S) saliency map of one picture for each of `rows`.

    Each row holds (L,) weights on the unmasked features, and so defines a logit. Its map is
    ReLU(Σ_c α_c A_c), where A_c is channel c of the activations and α_c is the mean gradient of the
    logit over that channel.
    """
    network.eval().requires_grad_(False)
    if network.reducer:
        network.reducer.compact = False
    batch = torch.tensor(pixels[None], device=device_of(network))
    pooled, layers = _activations(network, batch)
    features = (pooled[0] - network.centre) / network.spread
    values = [_as_grid(network, layer.detach()) for layer in layers]
    if sum(map(len, values)) == len(features) and not _reads_class_token(network):
        # The head reads these channels after subtracting their training mean, so do the same.
        centres = network.centre.split([len(value) for value in values])
        values = [value - c[:, None, None] for value, c in zip(values, centres, strict=True)]
    maps = []
    for row in rows:
        logit = features @ torch.from_numpy(row).float().to(features.device)
        heat = torch.zeros(values[0].shape[1:], device=features.device)
        gradients = torch.autograd.grad(logit, layers, retain_graph=True)
        for value, gradient in zip(values, gradients, strict=True):
            grid = _as_grid(network, gradient)
            # Dropped tokens, and those outside the retina, have no gradient and get no heat.
            contributes = grid.abs().sum(0) > 0
            heat += (grid.mean((1, 2), keepdim=True) * value).sum(0) * contributes
        size = pixels.shape[:2]
        large = nn.functional.interpolate(heat.relu()[None, None], size, mode="bilinear")
        maps.append(large[0, 0].cpu().numpy())
    return maps


def _reads_class_token(network: ImageNetwork) -> bool:
    backbone = network.backbone
    is_vit = isinstance(backbone, VisionTransformer) or hasattr(backbone, "cls_token")
    return is_vit and not network.settings.taps


def _activations(network: ImageNetwork, batch: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Run the network, and return its pooled features and the activations to draw maps from."""
    backbone, layers = network.backbone, []

    def keep(module: Any, inputs: Any, output: Tensor) -> Tensor:
        layers.append(output.detach().requires_grad_())
        return layers[-1]

    if network.settings.taps:
        watched: Any = network.token_norm
    elif _reads_class_token(network):  # after the last attention, patches no longer matter
        watched = getattr(getattr(backbone, "blocks", [None])[-1], "norm1", None)
        if watched is None:
            raise _unsupported(network)
    else:
        maps = keep(None, None, backbone.forward_features(network.intake(batch)[0]))
        return backbone.forward_head(maps, pre_logits=True).flatten(1), layers
    with watched.register_forward_hook(keep):
        return network.pooled(batch), layers


def _as_grid(network: ImageNetwork, layer: Tensor) -> Tensor:
    """Return one picture's activations as (C, H, W), from any of timm's layouts."""
    if layer.ndim == 4:
        last = getattr(network.backbone, "output_fmt", "") == "NHWC"
        return layer[0].permute(2, 0, 1) if last else layer[0]
    if layer.ndim != 3:
        raise _unsupported(network)
    side = math.isqrt(layer.shape[1])
    return layer[0, -(side**2) :].T.unflatten(1, (side, side))


def _unsupported(network: ImageNetwork) -> InputError:
    return InputError(f"{network.architecture.name} has no map of features for Grad-CAM to use.")
