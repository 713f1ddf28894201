"""Find the backbone that a user names, and read its file of weights without running its code.

A ViT or DINOv2 of the transformers library is converted to timm's module. One implementation then
serves token pruning, Grad-CAM and ONNX, and a model file does not depend on the names inside
transformers. The tests check that both libraries give the same outputs.
"""

import argparse
import json
import math
import pathlib
import pickle
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
import timm
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
)
from PIL import Image
from safetensors import SafetensorError
from safetensors.torch import load_file
from timm.layers import resample_abs_pos_embed
from timm.models import is_model_in_modules
from torch import Tensor

from secondsite.errors import InputError, listed, suggestion
from secondsite.learners.images.backbones import (
    IMAGENET,
    PLAIN_VIT_MODULES,
    Architecture,
    VitShape,
    build,
    module_name,
    timm_settings,
)
from secondsite.learners.options import LEAST_CROP_PCT, MOST_CROP_PCT
from secondsite.notices import notice
from secondsite.pruning.heads import LinearHead, linear_head
from secondsite.sites.photos.decoding import Crop, Framing, Interpolation
from secondsite.tables.files import require_exists

State = dict[str, Tensor]

_WRAPPERS = ("state_dict", "model_state_dict", "model", "teacher", "net", "network", "module")
# What training scripts save beside the weights. None of these runs code when it is loaded.
_HARMLESS: list[Any] = [
    argparse.Namespace,
    pathlib.PosixPath,
    np.dtype,
    np.ndarray,
    *(type(np.dtype(kind)) for kind in ("f4", "f8", "i4", "i8")),
    *(
        (function, f"numpy.{core}.multiarray.{function.__name__}")
        for function in (np.float64().__reduce__()[0], np.zeros(0).__reduce__()[0])
        if callable(function)
        for core in ("core", "_core")
    ),
]
# Other scripts share some of these names, but give them other defaults.
_TIMM_ARGUMENTS = {"model", "img_size", "crop_pct", "interpolation", "mean", "std"}
# Weights that only pretraining uses, and that are ignored.
_PRETRAINING_ONLY = re.compile(
    r"decoder|mask_token|dino_head|ibot_head|pooler\.|num_batches_tracked"
)

MODEL_TYPES = ("vit", "dinov2")
_NAMES = {
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^embeddings\.": "",
    r"^(encoder\.layer|layers)\.": "blocks.",
    r"^layernorm\.": "norm.",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"attention\.(output\.dense|o_proj)": "attn.proj",
    r"attention\.(?:attention\.)?([qkv])(?:uery|ey|alue|_proj)": r"attn.\1",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
}


@dataclass(frozen=True)
class Checkpoint:
    """The weights in a file, by name."""

    source: str
    state: State
    classes: tuple[str, ...] = ()  # the label of each output, if the file says
    arguments: Mapping[str, Any] = field(default_factory=dict)  # of timm's training script


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a safetensors or PyTorch file, and find the weights inside any wrapping dicts."""
    require_exists(path)
    try:
        with path.open("rb") as file:
            safetensors = file.read(9)[8:] == b"{"
        with torch.serialization.safe_globals(_HARMLESS):
            content = load_file(path) if safetensors else torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        held = re.search(r"GLOBAL (\S+)", str(error))
        raise InputError(
            f"{path} holds {held[1] if held else 'something other than weights'}, which cannot be "
            "loaded safely. Save the weights alone: torch.save(model.state_dict(), path)."
        ) from None
    except (SafetensorError, RuntimeError, EOFError, OSError, LookupError, ValueError):
        raise InputError(
            f"{path} is damaged, or is no PyTorch or safetensors file of weights. Copy it again."
        ) from None
    beside = content if isinstance(content, Mapping) else {}
    while isinstance(content, Mapping) and (
        inner := [content[key] for key in _WRAPPERS if isinstance(content.get(key), Mapping)]
    ):
        content = inner[0]
    entries = content.items() if isinstance(content, Mapping) else ()
    state = {
        re.sub(r"blocks\.\d+\.(?=\d+\.(norm[12]|attn|mlp|ls[12])\.)", "blocks.", str(name)): tensor
        for name, tensor in entries
        if isinstance(tensor, Tensor)
    }  # DINOv2 numbers its blocks within chunks
    if not state:
        raise InputError(f"{path} holds no weights. Save them as model.state_dict().")
    return Checkpoint(str(path), state, _classes(beside), _timm_arguments(beside))


def _timm_arguments(content: Mapping) -> dict[str, Any]:
    """Return the arguments that were given to timm's training script, if that saved the file."""
    saved = content.get("args")
    saved = vars(saved) if isinstance(saved, argparse.Namespace) else saved
    if not (isinstance(saved, Mapping) and saved.keys() >= _TIMM_ARGUMENTS):
        return {}
    return {name: value for name, value in saved.items() if value}


def _classes(content: Mapping) -> tuple[str, ...]:
    """Return the class names that a training script saved beside the weights, if any."""
    if isinstance(places := content.get("class_to_idx"), Mapping):
        return tuple(str(name) for name in sorted(places, key=lambda name: places[name]))
    names = content.get("classes", content.get("class_names"))
    return tuple(map(str, names)) if isinstance(names, list | tuple) else ()


def without_prefix(state: State, *endings: str) -> State:
    """Strip a wrapper's prefix, such as `module.` or `backbone.`, from the weights' names.

    The prefix is whatever comes before one of `endings` in the shortest name that ends so.
    """
    found = [
        name.removesuffix(ending)
        for name in state
        for ending in endings
        if f".{name}".endswith(f".{ending}")
    ]
    prefix = min(found, key=len, default="")
    return {name.removeprefix(prefix): tensor for name, tensor in state.items()}


def load_into(backbone: Any, name: str, checkpoint: Checkpoint) -> State:
    """Load a checkpoint into a backbone, and return the weights that are left over.

    The checkpoint must hold every weight of the backbone. Errors call the backbone `name`.
    """
    needed = {
        key: t for key, t in backbone.state_dict().items() if not _PRETRAINING_ONLY.search(key)
    }
    state = without_prefix(checkpoint.state, next(iter(needed)))
    if "pos_embed" in state and "pos_embed" in needed:
        state["pos_embed"] = _resized(state["pos_embed"].float(), needed["pos_embed"])
    leftover = {
        key: t
        for key, t in state.items()
        if key not in needed and not _PRETRAINING_ONLY.search(key)
    }
    body = {key.partition(".")[0] for key in needed} - {"head"}
    faults = {
        "it lacks": [key for key in needed if key not in state],
        "it has another shape for": [
            k for k in needed if state.get(k, needed[k]).shape != needed[k].shape
        ],
        "it also has": [k for k in leftover if k.partition(".")[0] in body or "token" in k],
    }
    for fault, keys in faults.items():
        if keys:
            raise InputError(
                f"{checkpoint.source} does not fit {name}: {fault} {listed(keys, 3)}. "
                "Give its timm architecture as `backbone`, and the file as `weights`."
            )
    if not all(state[key].isfinite().all() for key in needed):
        raise InputError(f"{checkpoint.source} holds NaN or infinity. Use an earlier checkpoint.")
    backbone.load_state_dict({key: state[key] for key in needed}, strict=False)
    return leftover


def _resized(positions: Tensor, like: Tensor) -> Tensor:
    """Interpolate a ViT's position embedding to the shape of `like`, for another picture size."""
    if positions.shape == like.shape or positions.ndim != 3:
        return positions
    side = math.isqrt(like.shape[1])
    prefix_tokens = like.shape[1] - side**2  # the class token
    if math.isqrt(positions.shape[1]) ** 2 + prefix_tokens != positions.shape[1]:
        return positions
    return resample_abs_pos_embed(positions, [side, side], None, prefix_tokens, antialias=False)


def only_head(leftover: State, width: int) -> LinearHead | None:
    """Return the checkpoint's classifier if the leftover weights are exactly one linear layer.

    The layer must take the backbone's `width` features. With two heads or a hidden layer,
    `head(features(x))` would not equal `model(x)`, so the result is None.
    """
    weights = [key for key in leftover if key.endswith("weight")]
    if len(weights) != 1 or set(leftover) - {weights[0], bias := weights[0][:-6] + "bias"}:
        return None
    weight = leftover[weights[0]]
    if weight.ndim < 2 or weight.shape[1] != width or weight[0].numel() != width:
        return None
    return linear_head(weight.flatten(1), leftover.get(bias), width)


def vit_shape(source: str, config: dict[str, Any]) -> VitShape:
    """Read a ViT's dimensions from the `config.json` of a transformers model."""
    kind = config.get("model_type")
    plain = config.get("hidden_act", "gelu") == "gelu" and not config.get("use_swiglu_ffn")
    if kind not in MODEL_TYPES or not plain:
        activation = "" if plain else " with no GELU"
        raise InputError(
            f"{source} is a transformers model of the kind {kind!r}{activation}. Only its plain "
            "ViT and DINOv2 are supported. Use timm's name for this model."
        )
    width = config.get("hidden_size", 768)
    return VitShape(
        config.get("patch_size", 16 if kind == "vit" else 14),
        width,
        config.get("num_hidden_layers", 12),
        config.get("num_attention_heads", 12),
        config.get("intermediate_size", 3072)
        if kind == "vit"
        else int(width * config.get("mlp_ratio", 4)),
        kind == "dinov2",
        config.get("layer_norm_eps", 1e-12 if kind == "vit" else 1e-6),
    )


def in_timm_names(state: State) -> State:
    """Rename the weights as timm does, and join each block's query, key and value weights."""
    renamed = {}
    for name, tensor in without_prefix(state, "embeddings.cls_token").items():
        for old, new in _NAMES.items():
            name = re.sub(old, new, name)
        renamed[name] = tensor
    for query in [name for name in renamed if ".attn.q." in name]:
        three = [query.replace(".q.", f".{letter}.") for letter in "qkv"]
        if all(name in renamed for name in three):
            renamed[query.replace(".q.", ".qkv.")] = torch.cat([renamed.pop(n) for n in three])
    return renamed


RANDOM = "random"  # the value of `weights` that asks for no pretrained weights
USUAL_SIZE = 224
_FILES = (".pt", ".pth", ".bin", ".ckpt", ".tar", ".safetensors")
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
_TIMM_CROPS: dict[str, Crop] = {"center": "centre", "squash": "none", "border": "border"}
_NO_CHANGE = r"global_pool|img_size|num_classes|in_chans|\w*drop\w*_rate"  # of timm's arguments
# What each of transformers' processors does where its file does not say.
_PROCESSORS: dict[str, dict[str, Any]] = {
    "ViT": {"size": 224, "resample": 2},
    "DeiT": {"size": 256, "resample": 3, "do_center_crop": True},
    "Bit": {"size": 224, "resample": 3, "do_center_crop": True, "default_to_square": False},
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
    published: Framing | None = (
        None  # how its pictures were framed for validation, if that is known
    )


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
        return _with_arguments(_from_checkpoint(read_checkpoint(Path(backbone))))
    elif Path(backbone).is_dir() or name.count("/") == 1:
        source = _from_repository(name, checkpoint, pretrained=weights is None)
    else:
        raise InputError(
            f"`backbone={backbone!r}` is no timm model, repository, folder or file. "
            f"{suggestion(name, timm.list_models())}"
        )
    return _with_arguments(_with_mae_conventions(source)) if checkpoint else source


def _with_timm_settings(
    source: BackboneSource, saved: Mapping[str, Any], img_size: Any = None
) -> BackboneSource:
    """Give a source the input that a `pretrained_cfg` of timm describes.

    timm leaves that as it is when a transformer is made for another `img_size`.
    """
    sides = np.ravel(img_size or saved.get("input_size") or source.size)[-2:].tolist()
    height, size = sides[0], sides[-1]
    mean, std = (tuple(saved.get(name) or getattr(source, name)) for name in ("mean", "std"))
    mean, std = (colours * (3 // len(colours)) for colours in (mean, std))
    crop = _TIMM_CROPS.get(saved.get("crop_mode") or "center") if height == size else None
    interpolation = saved.get("interpolation") or "bicubic"
    published = _published(size, crop, saved.get("crop_pct") or 0.875, interpolation)
    return replace(source, size=size, mean=mean, std=std, published=published)


def _published(size: int, crop: Crop | None, crop_pct: float, method: Any) -> Framing | None:
    """Return a published framing, or None if it is of a kind that we cannot follow."""
    known = method in get_args(Interpolation) and LEAST_CROP_PCT <= crop_pct <= MOST_CROP_PCT
    return Framing(size, crop, crop_pct, method) if crop and known else None


def _with_arguments(source: BackboneSource) -> BackboneSource:
    """Follow the arguments of timm's training script, which override its model's settings."""
    if not (given := source.checkpoint.arguments if source.checkpoint else {}):
        return source
    sized = given.get("input_size") or given.get("img_size")
    try:
        usual = timm_settings(str(given.get("model")))
    except ValueError:  # it began from a repository, whose settings the file does not hold
        found = _with_timm_settings(source, given, sized)
        return found if "crop_pct" in given else replace(found, published=source.published)
    return _with_timm_settings(source, {**usual, **given}, sized)


def module_source(module: object) -> BackboneSource:
    """Return the input that a user's module expects, as far as its `pretrained_cfg` tells."""
    saved = getattr(module, "pretrained_cfg", {})
    fixed = getattr(getattr(module, "patch_embed", None), "img_size", None)
    source = BackboneSource(Architecture(module_name(module), custom=True), USUAL_SIZE, *IMAGENET)
    source = _with_timm_settings(source, saved, fixed)
    return source if saved else replace(source, published=None)


def _from_timm(name: str, checkpoint: Checkpoint | None, pretrained: bool) -> BackboneSource:
    try:
        settings = timm_settings(name)
    except ValueError as error:
        hint = suggestion(name, timm.list_pretrained(f"{name.partition('.')[0]}.*"))
        raise InputError(f"`backbone`: {error}. {hint}") from None
    state = without_prefix(checkpoint.state, "cls_token") if checkpoint else {}
    architecture = Architecture(name, mean_of_patches=_pools_patches(state))
    source = BackboneSource(architecture, USUAL_SIZE, *IMAGENET, checkpoint, pretrained)
    return _with_timm_settings(source, settings)


def _pools_patches(state: State) -> bool:
    """Return whether a ViT averages its patch tokens, as a fine-tuned RETFound does."""
    return "cls_token" in state and "fc_norm.weight" in state and "norm.weight" not in state


def _with_mae_conventions(source: BackboneSource) -> BackboneSource:
    """Adapt a source to a masked autoencoder's (MAE's) weights, such as RETFound's, tuned or not.

    Such a ViT averages its patch tokens and expects ImageNet's scaling at the size that it was
    trained on, whatever is usual for the name of its architecture. Other sources stay as they are.
    """
    architecture, checkpoint = source.architecture, source.checkpoint
    plain = architecture.vit or is_model_in_modules(architecture.name, PLAIN_VIT_MODULES)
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
        source = _from_timm(config["architecture"], checkpoint, False)
        _require_usual_layers(place, source, changes := config.get("model_args") or {})
        saved = config.get("pretrained_cfg", config)  # older files have it at their top level
        return _with_timm_settings(
            source, timm_settings(config["architecture"]) | saved, changes.get("img_size")
        )
    shape = vit_shape(place, config)
    file = optional_file(place, "preprocessor_config.json")
    saved, usual = _json(file) if file else {}, IMAGENET if shape.layer_scale else ((0.5,) * 3,) * 2
    mean, std = tuple(saved.get("image_mean", usual[0])), tuple(saved.get("image_std", usual[1]))
    if not saved.get("do_normalize", True):
        mean, std = (0.0,) * 3, (1.0,) * 3
    if checkpoint:
        labels = sorted(config.get("id2label", {}).items(), key=lambda item: int(item[0]))
        classes = tuple(name for _, name in labels if not name.startswith("LABEL_"))
        checkpoint = Checkpoint(checkpoint.source, in_timm_names(checkpoint.state), classes)
    size = int(np.max(config.get("image_size", USUAL_SIZE)))  # a number or a pair
    if shape.layer_scale:  # DINOv2 states 518 pixels, but is usually run at 224
        size = min(size, USUAL_SIZE)
    name = Path(place).resolve().name if Path(place).is_dir() else place
    published = _processor_framing(saved)
    return BackboneSource(Architecture(name, shape), size, mean, std, checkpoint, False, published)


def _require_usual_layers(place: str, source: BackboneSource, arguments: Mapping[str, Any]) -> None:
    """Refuse the arguments of a timm model if they change its features. timm saves the pooling
    and the size even where they are the usual ones."""
    changed = [name for name in arguments if not re.fullmatch(_NO_CHANGE, name)]
    if pooling := arguments.get("global_pool"):
        with torch.device("meta"):
            layers = list(build(source.architecture, source.size).modules())
        ours = (
            getattr(layer, name, None)
            for name in ("global_pool", "pool_type")
            for layer in layers[::-1]
        )
        if pooling != next((kind for kind in ours if kind and isinstance(kind, str)), None):
            changed.append("global_pool")
    if changed:
        raise InputError(
            f"{place} changes {listed(changed)} of its timm architecture. In Python, make the "
            "module with timm.create_model, and give that as `backbone`."
        )


def _processor_framing(saved: dict[str, Any]) -> Framing | None:
    """Return the framing in a `preprocessor_config.json`, if that makes every picture a square."""
    kind = str(saved.get("image_processor_type") or saved.get("feature_extractor_type"))
    usual = _PROCESSORS.get(re.sub("(ImageProcessor|FeatureExtractor).*", "", kind))
    if not (usual and saved.get("do_resize", True)):
        return None
    saved = usual | {name: value for name, value in saved.items() if value is not None}
    resize, kept = saved["size"], saved.get("crop_size", USUAL_SIZE)
    if isinstance(resize, Mapping):
        by_shorter = bool(resize.get("shortest_edge"))
    else:
        by_shorter = not saved.get("default_to_square", True)
    crops = saved.get("do_center_crop")
    side, size = _one_side(resize), _one_side(kept if crops else resize)
    if not (side and size) or (by_shorter and not crops):
        return None
    share = size / side
    share = share if int(size / share) == side else math.nextafter(share, 0)
    method = {each.value: each.name.lower() for each in Image.Resampling}.get(saved["resample"])
    framing = _published(size, "centre" if by_shorter else "none", share, method)
    return framing and replace(framing, round_down=True)


def _one_side(size: Any) -> int:
    """Return the one length that a processor's size gives, or 0 if it gives several."""
    sides = set(size.values() if isinstance(size, Mapping) else np.ravel(size).tolist()) - {None}
    return int(sides.pop()) if len(sides) == 1 else 0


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
