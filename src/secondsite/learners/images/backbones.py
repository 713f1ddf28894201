"""Build a backbone from its stored description, or from the module that a user gives."""

import copy
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import numpy as np
import timm
import torch
from pydantic import Field
from timm.layers import PatchEmbed
from timm.models import EfficientNet, Eva, MobileNetV3, is_model_in_modules
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from secondsite.errors import InputError, is_out_of_memory

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
PLAIN_VIT_MODULES = ("vision_transformer", "deit")  # where timm defines its plain ViTs
_TIMM_METHODS = ("forward_features", "forward_head", "get_classifier")
# The attributes of a layer that `_layout` covers in another way, or that change no feature.
_NOT_LAYOUT = (
    *("_parameters", "_buffers", "_modules", "_is_full_backward_hook"),
    *("training", "num_classes", "pretrained_cfg", "default_cfg", "_model_args"),
)


@dataclass(frozen=True)
class VitShape:
    """The dimensions of a plain vision transformer (ViT) for which timm has no name."""

    patch: Annotated[int, Field(ge=2, le=64)]
    width: Annotated[int, Field(ge=1, le=2048)]
    depth: Annotated[int, Field(ge=1, le=64)]
    heads: Annotated[int, Field(ge=1, le=64)]
    hidden: Annotated[int, Field(ge=1, le=8192)]  # the width of a block's MLP
    layer_scale: bool
    epsilon: float


@dataclass(frozen=True)
class Architecture:
    """Everything but the weights that is needed to rebuild a backbone."""

    name: str  # timm's name; with `vit` its file or repository; with `custom` only for messages
    vit: VitShape | None = None
    mean_of_patches: bool = False  # whether a ViT gives this mean in place of its class token
    channels: int | None = None  # how many channels pruning has left in the last convolution
    blocks: Annotated[int, Field(ge=1)] | None = None  # how many a ViT keeps, if not all
    custom: bool = False  # whether it is the user's own module, which no name can rebuild


def build(architecture: Architecture, size: int, pretrained: bool = False) -> Any:
    """Build the backbone, without a classifier, for square pictures of this size."""
    options: dict[str, Any] = {"global_pool": "avg"} if architecture.mean_of_patches else {}
    if vit := architecture.vit:
        backbone: Any = VisionTransformer(
            size,
            vit.patch,
            num_classes=0,
            embed_dim=vit.width,
            depth=vit.depth,
            num_heads=vit.heads,
            mlp_ratio=(vit.hidden + 0.5) / vit.width,  # timm rounds the product down
            init_values=1.0 if vit.layer_scale else None,
            norm_layer=partial(nn.LayerNorm, eps=vit.epsilon),
            **options,
        )
    else:
        if timm_settings(architecture.name).get("fixed_input_size"):
            options["img_size"] = size
        backbone = timm.create_model(architecture.name, pretrained, num_classes=0, **options)
    keep_blocks(backbone, architecture.blocks)
    if architecture.channels:
        keep_channels(backbone, torch.arange(architecture.channels))
    return backbone


def timm_settings(name: str) -> dict[str, Any]:
    """Return timm's settings for an architecture, such as its input size, mean and std.

    Only a name in timm's own list is accepted, and never a path or a repository, so that opening a
    model file cannot cause a download.
    """
    if ":" in name or not timm.is_model(name):
        raise ValueError(f"timm {timm.__version__} has no architecture {name!r}")
    try:
        settings = timm.get_pretrained_cfg(name)
    except RuntimeError:
        raise ValueError(f"timm {timm.__version__} has no weights tagged as {name!r}") from None
    return (settings or timm.models.PretrainedCfg()).to_dict()


def is_vit(backbone: Any) -> bool:
    """Return whether it is a ViT that keeps one grid of patches from block to block."""
    return isinstance(backbone, VisionTransformer | Eva) and (
        type(backbone.patch_embed) is PatchEmbed
    )


def patch_side(architecture: Architecture, size: int, given: Any) -> int | None:
    """Return the side of a ViT's patches in pixels, or None for any other backbone.

    `given` is the user's module, or the name that `architecture` was found by.
    """
    modules = *PLAIN_VIT_MODULES, "eva"  # which has DINOv3
    if not architecture.custom and (
        architecture.vit or is_model_in_modules(architecture.name, modules)
    ):
        with torch.device("meta"):  # its layers, with no weights
            given = build(architecture, size)
    return given.patch_embed.patch_size[0] if is_vit(given) else None


def keep_blocks(backbone: Any, count: int | None) -> None:
    """Drop a ViT's blocks after the first `count`, in place."""
    if count and is_vit(backbone):
        backbone.blocks = backbone.blocks[:count]


def last_layers(backbone: Any) -> list[nn.Module]:
    """Return the last convolution, and its batch norm if it has one.

    The list is empty if channels cannot be removed there, because later layers mix them or a
    residual connection adds to them.
    """
    if not isinstance(backbone, EfficientNet | MobileNetV3):
        return []
    norm = backbone.bn2 if isinstance(backbone, EfficientNet) else backbone.norm_head
    if not isinstance(backbone.conv_head, nn.Conv2d):
        return []
    if isinstance(norm, nn.Identity):
        return [backbone.conv_head]
    return [backbone.conv_head, norm] if isinstance(norm, nn.BatchNorm2d) else []


@torch.no_grad()
def keep_channels(backbone: Any, kept: Tensor) -> None:
    """Shrink the last layers, in place, to the channels whose indices are `kept`."""
    for layer in last_layers(backbone):
        keep_rows(layer, kept, "weight", "bias", "running_mean", "running_var")
        setattr(
            layer, "out_channels" if isinstance(layer, nn.Conv2d) else "num_features", len(kept)
        )


def keep_rows(module: nn.Module, kept: Tensor, *names: str) -> None:
    """Keep only the rows `kept` of each named parameter or buffer that the module has."""
    for name in names:
        if (old := getattr(module, name, None)) is not None:
            new = old.detach()[kept.to(old.device)]
            is_parameter = isinstance(old, nn.Parameter)
            setattr(module, name, nn.Parameter(new, old.requires_grad) if is_parameter else new)


class PlainModule(nn.Module):
    """Gives timm's two methods to a module that maps pictures to features, or to maps of them."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward_features(self, x: Tensor) -> Tensor:
        found = self.module(x)
        if not (isinstance(found, Tensor) and found.ndim in (2, 4) and len(found) == len(x)):
            what = getattr(found, "shape", type(found).__name__)
            raise InputError(
                f"For {len(x)} pictures, the module in `backbone` gives {what}. It must give one "
                "tensor, of shape (pictures, features) or (pictures, channels, height, width)."
            )
        return found

    def forward_head(self, maps: Tensor, pre_logits: bool = True) -> Tensor:
        return maps.mean((2, 3)) if maps.ndim == 4 else maps

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(x))


def features_of(backbone: Any, x: Tensor) -> Tensor:
    """Return the (B, L) features of scaled pictures (B, 3, S, S)."""
    return backbone.forward_head(backbone.forward_features(x), pre_logits=True).flatten(1)


@torch.no_grad()
def probe(backbone: Any, size: int) -> Tensor:
    """Return the features of two fixed pictures of noise.

    Of two modules with the same weights, they tell whether the code is the same too.
    """
    modes = {layer: layer.training for layer in backbone.modules()}
    device = next((tensor.device for tensor in backbone.state_dict().values()), "cpu")
    found = features_of(backbone.eval(), _noise(size).to(device)).cpu()
    for layer, training in modes.items():
        layer.training = training
    return found


def _noise(size: int) -> Tensor:
    """The legacy generator is the one whose numbers NumPy promises never to change."""
    return torch.from_numpy(np.random.RandomState(0).standard_normal((2, 3, size, size))).float()


def agree(first: Tensor, second: Tensor) -> bool:
    """Return whether two results differ by no more than those of two devices may."""
    return first.shape == second.shape and bool((first - second).norm() <= 5e-3 * second.norm())


def module_name(module: object) -> str:
    """Return timm's name for a module's architecture, or else the name of its class."""
    return str(getattr(module, "pretrained_cfg", {}).get("architecture", type(module).__name__))


def from_module(module: object, size: int) -> tuple[Any, dict[str, Tensor]]:
    """Return a copy of a user's module without its classifier, and that classifier's weights.

    There are no such weights unless the module is timm's, and ends in one linear layer.
    """
    if not isinstance(module, nn.Module):
        raise InputError(
            "`backbone` must be a torch module here, such as the result of timm.create_model; "
            f"not {repr(module)[:60]}."
        )
    try:
        backbone: Any = copy.deepcopy(module).cpu().float().eval()
        if not all(hasattr(backbone, method) for method in _TIMM_METHODS):
            backbone = PlainModule(backbone)
        with torch.no_grad():
            output, features = backbone(_noise(size)), probe(backbone, size)
            in_steps = backbone.forward_head(backbone.forward_features(_noise(size)))
    except Exception as error:  # the user's code may raise anything
        if isinstance(error, InputError) or is_out_of_memory(error):
            raise
        raise InputError(
            f"The module in `backbone` cannot be copied and run on pictures of shape (3, {size}, "
            f"{size}): {' '.join(str(error).split())[:200].rstrip('.')}. Check it and `size`."
        ) from error
    if not all(t.isfinite().all() for t in (features, *backbone.state_dict().values())):
        raise InputError("The module in `backbone` holds or gives NaN or infinity.")
    if not agree(probe(backbone, size), features):
        raise InputError("The module in `backbone` gives random features even after its eval().")
    if isinstance(backbone, PlainModule):
        return backbone, {}
    if not (isinstance(output, Tensor) and agree(output, in_steps)):
        raise InputError(
            "The module in `backbone` does more than its forward_features and forward_head, which "
            "are all that is run of a timm module. To take its whole output as the features, give "
            "torch.nn.Sequential(module)."
        )
    return backbone, _remove_classifier(backbone, features, output)


def _remove_classifier(backbone: Any, features: Tensor, output: Tensor) -> dict[str, Tensor]:
    """timm's `reset_classifier` would reset the pooling too, which the user may have chosen."""
    found = backbone.get_classifier()
    classifiers = found if isinstance(found, tuple) else (found,)
    for name, layer in list(backbone.named_modules()):
        if any(layer is classifier for classifier in classifiers):
            backbone.set_submodule(name, nn.Identity())
    weights = [tensor.detach() for layer in classifiers for tensor in layer.parameters()]
    if len(weights) not in (1, 2) or weights[0][0].numel() != features.shape[1]:
        return {}
    logits = nn.functional.linear(features, weights[0].flatten(1), *weights[1:])
    return dict(zip(("weight", "bias"), weights, strict=False)) if agree(logits, output) else {}


def architecture_of(backbone: Any, name: str, size: int) -> Architecture:
    """Describe the result of `from_module`. It is `custom` unless timm builds the very same
    layers under that name, and those give the same features."""
    if not isinstance(backbone, PlainModule) and ":" not in name and timm.is_model(name):
        pools = isinstance(backbone, VisionTransformer) and backbone.global_pool == "avg"
        named = Architecture(name, mean_of_patches=pools)
        rebuilt = build(named, size)
        if _layout(rebuilt) == _layout(backbone):
            rebuilt.load_state_dict(backbone.state_dict())
            if torch.equal(probe(rebuilt, size), probe(backbone, size)):
                return named
    return Architecture(name, custom=True)


def _layout(backbone: nn.Module) -> list[object]:
    """Return each layer's class, settings and hooks, and what tensors it has and trains."""
    layers = [
        (name, type(layer), {k: repr(v) for k, v in vars(layer).items() if k not in _NOT_LAYOUT})
        for name, layer in backbone.named_modules()
    ]
    tensors = *backbone.named_parameters(), *backbone.named_buffers()
    return [*layers, *((name, tensor.shape, tensor.requires_grad) for name, tensor in tensors)]
