"""The maps that `explain` draws of one photograph: the patch scores, or else Grad-CAM."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from secondsite.learners.calibration import folded
from secondsite.learners.images.grad_cam import grad_cam
from secondsite.learners.images.model import ImageModel
from secondsite.learners.images.network import ImageNetwork
from secondsite.learners.images.patch_scores import PatchScores, patch_scores
from secondsite.pruning.heads import LinearHead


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
        own = both[[output]] - (both.mean(0) if card.outcome.task == "classes" else 0)
        return LinearHead(own[:, :-1], own[:, -1])


@dataclass(frozen=True)
class Maps:
    """The (S, S) maps of one picture by their keys, with the last stage's patch scores."""

    heat: dict[str, np.ndarray]
    scores: PatchScores | None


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
        if not network.settings.top_patches:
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
