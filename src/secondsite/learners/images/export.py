"""Export a classifier as ONNX, and check that ONNX Runtime gives the same risks."""

import copy

import numpy as np
import torch
from torch import Tensor, nn

from secondsite.calibration.calibrator import calibrated
from secondsite.datasets.drawn_fundi import CAMERAS, draw_fundus
from secondsite.errors import InputError
from secondsite.learners.abilities import OnnxFile, agreeing, onnx_runner
from secondsite.learners.calibration import folded
from secondsite.learners.card import Card
from secondsite.learners.images.network import ImageNetwork
from secondsite.learners.images.token_pruning import Ltmp
from secondsite.learners.torch_io import onnx_bytes
from secondsite.notices import notice

TOLERANCE, LOGIT_TOLERANCE = 1e-4, 1e-2
CHECKS = 6
MAX_ONNX_BYTES = 2 * 10**9  # of one ONNX file


class _Folded(nn.Module):
    """The classifier with its scales, mask, head and calibration folded into one linear layer."""

    def __init__(self, network: ImageNetwork, card: Card) -> None:
        super().__init__()
        self.network = copy.deepcopy(network).cpu()
        self.classes = card.outcome.task == "classes"
        head = folded(network.linear_head(), card.calibration)
        weight = head.weight * self.network.mask.numpy() / self.network.spread.numpy()
        self.weight = nn.Parameter(torch.from_numpy(weight).float())
        self.bias = nn.Parameter(torch.from_numpy(head.bias).float())

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        centred = self.network.pooled(image) - self.network.centre
        logit = nn.functional.linear(centred, self.weight, self.bias)
        return logit.softmax(1) if self.classes else logit.sigmoid(), logit


def description(network: ImageNetwork, card: Card) -> dict[str, str]:
    """Return what a user of the file must know, which goes into its metadata."""
    framing = network.settings.framing
    return {
        "input": f"image: uint8, (N, {framing.size}, {framing.size}, 3), RGB from 0 to 255",
        "preprocessing": f"{framing.words} All scaling of the values is inside the model.",
        "output": f"risk and logit: float32, (N, {len(card.outcome.names)}), after calibration",
        **card.export_metadata(),
    }


def classifier_as_onnx(network: ImageNetwork, card: Card) -> OnnxFile:
    """Export the whole model, from framed pixels to calibrated risks."""
    folded, pixels = _Folded(network, card).eval(), _check_pixels(network)
    if 4 * sum(parameter.numel() for parameter in folded.parameters()) > MAX_ONNX_BYTES:
        raise InputError("The model is over the 2 GB that one ONNX file can hold.")
    if isinstance(reducer := folded.network.reducer, Ltmp):
        reducer.compact = False
        notice("In ONNX, LTMP masks its tokens and does not remove them, so it saves no time.")
    example, name = {"image": torch.from_numpy(pixels[:2])}, network.architecture.name
    content = onnx_bytes(folded, example, ("risk", "logit"), description(network, card), name)
    return OnnxFile(
        content, description(network, card), _largest_gap(content, network, card, pixels)
    )


def _check_pixels(network: ImageNetwork) -> np.ndarray:
    framing, rng = network.settings.framing, np.random.default_rng(0)
    drawn = [draw_fundus(CAMERAS[n % len(CAMERAS)], 2 * n, rng)[0] for n in range(CHECKS)]
    return np.stack([np.asarray(framing.place(image, framing.box(image))) for image in drawn])


@torch.no_grad()
def _largest_gap(content: bytes, network: ImageNetwork, card: Card, pixels: np.ndarray) -> float:
    """Return the largest difference from the original model's risks, in batches of two sizes.

    Logits are compared too, since risks near 0 or 1 would agree whatever went wrong.
    """
    outputs = map(onnx_runner(content), ({"image": pixels[:1]}, {"image": pixels[1:]}))
    risks, logits = (np.concatenate(parts) for parts in zip(*outputs, strict=True))
    raw = network.eval()(torch.from_numpy(pixels)).double().numpy()
    expected = calibrated(raw, card.calibration)
    gap = float(np.abs(risks - card.risks(raw)).max())
    alike = np.allclose(logits, expected, 1e-3, LOGIT_TOLERANCE)
    off = "" if alike else f"its logits by {np.abs(logits - expected).max():.2g}"
    return agreeing(gap, TOLERANCE, off)
