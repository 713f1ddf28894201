"""Run a backbone on framed pictures by the quickest means. docs/evidence/speed.md compares them."""

import copy
from collections.abc import Callable, Sequence
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor, nn

from secondsite.extras import ONNX_MODULES
from secondsite.learners.images.network import ImageNetwork
from secondsite.learners.onnx_graph import onnx_bytes
from secondsite.training.devices import device_of

WORTH_CONVERTING = 400  # pictures for each thread, on which ONNX Runtime wins back the conversion

# From uint8 pixels (B, S, S, 3) to what `Describer` gives.
Backbone = Callable[[np.ndarray], Sequence[np.ndarray]]


class Describer(nn.Module):
    """The part of a network whose results are cached, because no head affects them.

    It gives the fields of `Patches`, and whether each patch is bright. A network that chooses no
    patches has none.
    """

    def __init__(self, network: ImageNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        network = self.network
        if not network.settings.top_patches:
            whole = network.pooled(pixels)
            return whole[:, None][:, :0], whole[:, :0], whole, whole[:, :0] > 0
        x, lit = network.intake(pixels)
        patches, _ = network.patches(x, lit)
        # A small spot skews its patch's contrast towards its own side. Lesions show best in green.
        contrast = x[:, 1:2] * network.intake.std[1] + network.intake.mean[1] - 0.5
        skew = nn.functional.avg_pool2d(contrast**3, network.backbone.patch_embed.patch_size)
        return *patches, skew.flatten(1) > 0


def fastest_backbone(network: ImageNetwork, pictures: float) -> Backbone:
    """Return the quickest way to run about this many pictures on each thread."""
    settings = network.settings
    suits = settings.top_patches and not settings.tokens and device_of(network).type == "cpu"
    if suits and pictures >= WORTH_CONVERTING and all(map(find_spec, ONNX_MODULES)):
        return in_onnx_runtime(network)
    return in_torch(network)


def in_torch(network: ImageNetwork) -> Backbone:
    describer, device = Describer(network), device_of(network)

    @torch.inference_mode()
    def run(pixels: np.ndarray) -> list[np.ndarray]:
        return [part.cpu().numpy() for part in describer(torch.from_numpy(pixels).to(device))]

    return run


def in_onnx_runtime(network: ImageNetwork) -> Backbone:
    from onnxruntime import InferenceSession, SessionOptions

    options = SessionOptions()
    options.intra_op_num_threads = 1
    session = InferenceSession(as_onnx(network), options, providers=["CPUExecutionProvider"])
    return lambda pixels: session.run(None, {"image": pixels})


def as_onnx(network: ImageNetwork) -> bytes:
    size = network.settings.framing.size
    example = {"image": torch.zeros(2, size, size, 3, dtype=torch.uint8)}
    describer, name = Describer(copy.deepcopy(network)).eval(), network.architecture.name
    return onnx_bytes(describer, example, ("values", "lit", "whole", "bright"), {}, name)
