"""Find the architecture and the weights of the backbone that a user names, and fetch them."""

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import timm
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
)
from timm.models import is_model_in_modules

from secondsite.errors import InputError, suggestion
from secondsite.learners.images.backbones import (
    IMAGENET,
    Architecture,
    VitShape,
    module_name,
    timm_settings,
)
from secondsite.learners.images.checkpoints import (
    Checkpoint,
    State,
    in_timm_names,
    read_checkpoint,
    vit_shape,
    without_prefix,
)
from secondsite.notices import notice

RANDOM = "random"  # the value of `weights` that asks for no pretrained weights
USUAL_SIZE = 224
_FILES = (".pt", ".pth", ".bin", ".ckpt", ".tar", ".safetensors")
_PLAIN_VIT_MODULES = ("vision_transformer", "deit")  # where timm defines its plain ViTs
_VIT_WEIGHTS = {"cls_token", "pos_embed", "patch_embed.proj.weight", "blocks.0.mlp.fc1.bias"}
# A ViT's number of attention heads, by its width. At any other width, each head is 64 wide.
_HEADS = {1280: 16, 1408: 16, 1664: 16}
# A ResNet's name, by whether its blocks are bottlenecks and by how many its third stage has.
_RESNETS = {
    (False, 2): "resnet18",
    (False, 6): "resnet34",
    (True, 6): "resnet50",
    (True, 23): "resnet101",
    (True, 36): "resnet152",
}


@dataclass(frozen=True)
class BackboneSource:
    """A backbone's architecture, the input that it expects, and where its weights are."""

    architecture: Architecture
    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    checkpoint: Checkpoint | None = None
    pretrained: bool = False  # timm fetches the weights


def find_source(backbone: str, weights: str | None) -> BackboneSource:
    """Resolve the options `backbone` and `weights`.

    Args:
        backbone: A timm name, a Hugging Face repository, a saved folder or a file of weights.
        weights: A file of weights, "random", or None for the backbone's own pretrained weights.
    """
    name = backbone.removeprefix("hf-hub:").removeprefix("hf_hub:").removeprefix("timm/")
    checkpoint = read_checkpoint(Path(weights)) if weights not in (None, RANDOM) else None
    if ":" not in name and timm.is_model(name):
        source = _from_timm(name, checkpoint, pretrained=weights is None)
    elif Path(backbone).is_file() or backbone.lower().endswith(_FILES):
        if weights:
            raise InputError("`backbone` is a file, and so is `weights`. Give `backbone` a name.")
        return _from_checkpoint(read_checkpoint(Path(backbone)))
    elif Path(backbone).is_dir() or name.count("/") == 1:
        source = _from_repository(name, checkpoint, pretrained=weights is None)
    else:
        raise InputError(
            f"`backbone={backbone!r}` is no timm model, repository, folder or file. "
            f"{suggestion(name, timm.list_models())}"
        )
    return _with_mae_conventions(source) if checkpoint else source


def module_source(module: object) -> BackboneSource:
    """Return the input that a user's module expects, as far as its `pretrained_cfg` tells."""
    saved = getattr(module, "pretrained_cfg", {})
    # timm leaves `input_size` as it is when a transformer is made for another `img_size`.
    fixed = getattr(getattr(module, "patch_embed", None), "img_size", None)
    size = int(np.max(fixed or saved.get("input_size", [USUAL_SIZE])[-1]))
    mean, std = tuple(saved.get("mean", IMAGENET[0])), tuple(saved.get("std", IMAGENET[1]))
    return BackboneSource(Architecture(module_name(module), custom=True), size, mean, std)


def _from_timm(name: str, checkpoint: Checkpoint | None, pretrained: bool) -> BackboneSource:
    try:
        settings = timm_settings(name)
    except ValueError as error:
        hint = suggestion(name, timm.list_pretrained(f"{name.partition('.')[0]}.*"))
        raise InputError(f"`backbone`: {error}. {hint}") from None
    state = without_prefix(checkpoint.state, "cls_token") if checkpoint else {}
    architecture = Architecture(name, mean_of_patches=_pools_patches(state))
    size = settings["input_size"][-1]
    return BackboneSource(
        architecture, size, settings["mean"], settings["std"], checkpoint, pretrained
    )


def _pools_patches(state: State) -> bool:
    """Return whether a ViT averages its patch tokens, as a fine-tuned RETFound does."""
    return "cls_token" in state and "fc_norm.weight" in state and "norm.weight" not in state


def _with_mae_conventions(source: BackboneSource) -> BackboneSource:
    """Adapt a source to a masked autoencoder's (MAE's) weights, such as RETFound's, tuned or not.

    Such a ViT averages its patch tokens and expects ImageNet's scaling at the size that it was
    trained on, whatever is usual for the name of its architecture. Other sources stay as they are.
    """
    architecture, checkpoint = source.architecture, source.checkpoint
    plain = architecture.vit or is_model_in_modules(architecture.name, _PLAIN_VIT_MODULES)
    if not (checkpoint and plain):
        return source
    state = without_prefix(checkpoint.state, "cls_token")
    if "decoder_embed.weight" in state:  # pretraining never trained the class token
        state = {f"fc_{key}" if key.startswith("norm.") else key: t for key, t in state.items()}
    if not (_pools_patches(state) and set(state) >= _VIT_WEIGHTS):
        return source
    architecture = replace(architecture, mean_of_patches=True)
    checkpoint = replace(checkpoint, state=state)
    return BackboneSource(architecture, _trained_size(state), *IMAGENET, checkpoint)


def _trained_size(state: State) -> int:
    """Return the side in pixels of the pictures that a ViT's position embedding covers."""
    return math.isqrt(state["pos_embed"].shape[1]) * state["patch_embed.proj.weight"].shape[-1]


def _from_checkpoint(checkpoint: Checkpoint) -> BackboneSource:
    """Infer the architecture from the weights' shapes, for a plain ViT or a ResNet only."""
    state = without_prefix(checkpoint.state, "cls_token", "conv1.weight")
    name, size = Path(checkpoint.source).name, USUAL_SIZE
    stage = {key.split(".")[1] for key in state if key.startswith("layer3.")}
    if set(state) >= _VIT_WEIGHTS:
        width, *_, patch = state["patch_embed.proj.weight"].shape
        depth = len({key.split(".")[1] for key in state if key.startswith("blocks.")})
        heads, hidden = _HEADS.get(width, max(1, width // 64)), len(state["blocks.0.mlp.fc1.bias"])
        shape = VitShape(patch, width, depth, heads, hidden, "blocks.0.ls1.gamma" in state, 1e-6)
        architecture, size = Architecture(name, shape), _trained_size(state)
        words = f"a ViT of {depth} blocks with {heads} head(s)"
    elif words := _RESNETS.get(("layer1.0.conv3.weight" in state, len(stage)), ""):
        architecture = Architecture(words)
    else:
        raise InputError(
            f"The architecture of {checkpoint.source} cannot be told from its weights. "
            "Give its timm name as `backbone`, and the file as `weights`."
        )
    notice(f"{name} is taken as {words}.")
    source = BackboneSource(architecture, size, *IMAGENET, replace(checkpoint, state=state))
    return _with_mae_conventions(source)


def _from_repository(place: str, checkpoint: Checkpoint | None, pretrained: bool) -> BackboneSource:
    """Read a local folder or a repository, as timm or transformers saves it.

    RETFound's repositories hold a plain checkpoint instead, which is named after the repository.
    """
    if pretrained:
        plain = f"{Path(place).resolve().name}.pth"
        weights = required_file(place, "model.safetensors", "pytorch_model.bin", plain)
        checkpoint = read_checkpoint(weights)
        if weights.name == plain:
            return _from_checkpoint(checkpoint)
    config = _json(required_file(place, "config.json"))
    if "architecture" in config:
        if config.get("model_args"):
            raise InputError(f"{place} changes its timm architecture, which is not supported.")
        source = _from_timm(config["architecture"], checkpoint, False)
        saved = config.get("pretrained_cfg", {})
        size = saved.get("input_size", [source.size])[-1]
        mean, std = saved.get("mean", source.mean), saved.get("std", source.std)
        return replace(source, size=size, mean=tuple(mean), std=tuple(std))
    shape = vit_shape(place, config)
    file = optional_file(place, "preprocessor_config.json")
    saved, usual = _json(file) if file else {}, IMAGENET if shape.layer_scale else ((0.5,) * 3,) * 2
    mean, std = tuple(saved.get("image_mean", usual[0])), tuple(saved.get("image_std", usual[1]))
    if checkpoint:
        labels = sorted(config.get("id2label", {}).items(), key=lambda item: int(item[0]))
        classes = tuple(name for _, name in labels if not name.startswith("LABEL_"))
        checkpoint = Checkpoint(checkpoint.source, in_timm_names(checkpoint.state), classes)
    size = int(np.max(config.get("image_size", USUAL_SIZE)))  # a number or a pair
    if shape.layer_scale:  # DINOv2 states 518 pixels, but is usually run at 224
        size = min(size, USUAL_SIZE)
    name = Path(place).resolve().name if Path(place).is_dir() else place
    return BackboneSource(Architecture(name, shape), size, mean, std, checkpoint)


def _json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise InputError(f"{path} is not valid JSON. Copy it again.") from None


def optional_file(place: str, *names: str) -> Path | None:
    """Return the first of these files that a folder or a repository has, or None."""
    if Path(place).is_dir():
        return next((path for name in names if (path := Path(place, name)).is_file()), None)
    offline = False  # after one failure to connect, only the client's cache is searched
    for name in names:
        try:
            return Path(hf_hub_download(place, name, local_files_only=offline))
        except EntryNotFoundError as error:
            offline |= isinstance(error, LocalEntryNotFoundError)
        except (HfHubHTTPError, HFValidationError) as error:
            raise unavailable(place, error) from None
    return None


def required_file(place: str, *names: str) -> Path:
    """Return the first of these files that a folder or a repository has, or refuse it."""
    if path := optional_file(place, *names):
        return path
    if Path(place).is_dir():
        raise InputError(f"{place} holds no {names[0]}. Name the file of weights itself.")
    raise unavailable(place)


def unavailable(name: str, cause: Exception | None = None) -> InputError:
    """Return the error for weights that could not be downloaded, with advice that fits `cause`."""
    if isinstance(cause, GatedRepoError):
        return InputError(
            f"{name} is a gated repository. Accept its terms on its Hugging Face page, and then "
            "log in with `hf auth login` or set HF_TOKEN to your access token."
        )
    return InputError(
        f"The pretrained weights of {name} could not be fetched. Check the name and the network, "
        "or download them elsewhere and give their folder as `backbone` or their file as `weights`."
    )
