"""An image model's settings, and the presets that choose them."""

from dataclasses import dataclass, replace
from typing import Literal

from torch import nn

from secondsite.data.photos.framing import Framing
from secondsite.models.images.architecture import IMAGENET
from secondsite.training import Recipe

TokenMethod = Literal["tram", "ltmp"]

DEFAULT_BACKBONE = "facebook/dinov2-small"
PAPER_BACKBONE = "efficientnetv2_rw_m"
CROSS_CAMERA_SIZE = 336
SMALLEST_SIZE, LARGEST_SIZE = 32, 1024


@dataclass(frozen=True)
class ImageSettings:
    preset: str
    recipe: Recipe
    framing: Framing
    frozen: bool = False
    batch_size: int = 16
    ridge: float = 0.0  # the summed loss gains ridge · L · ‖w‖², for a head w on L features
    taps: tuple[int, ...] = ()  # ViT blocks whose mean patch is the features, from 1
    local_contrast: bool = False
    mean: tuple[float, ...] = IMAGENET[0]
    std: tuple[float, ...] = IMAGENET[1]
    tokens: TokenMethod | None = None
    token_share: float = 1.0  # TRAM: of patches at each cut. LTMP: of FLOPs.


# A frozen head is a convex problem with a prior, so it runs to its end with no early stop.
# Its features are standardised, and an anchor of 1 hardly holds it; see docs/results.md.
_FROZEN = Recipe(fisher=100.0, epochs=300, patience=300, learning_rate=3e-3, averaging=10.0)
_TUNED = Recipe(epochs=15, patience=4, fisher_passes=64, mixed_precision=True)


def is_frozen(preset: str, backbone: str | None, asked: bool | None) -> bool:
    return backbone is None and preset == "default" if asked is None else asked


def usual_penalties(frozen: bool) -> Recipe:
    return _FROZEN if frozen else _TUNED


def has_attention(backbone: nn.Module) -> bool:
    return any("Attention" in type(module).__name__ for module in backbone.modules())


def with_frozen(settings: ImageSettings, frozen: bool | None, backbone: nn.Module) -> ImageSettings:
    """A travelling model's settings, at a site that wants it frozen or not."""
    if frozen is None or frozen == settings.frozen:
        return settings
    usual = preset_for(settings.preset, settings.framing, frozen, has_attention(backbone))
    old = settings.recipe
    chosen = old.fisher != usual_penalties(settings.frozen).fisher
    fisher = old.fisher if chosen else usual.recipe.fisher
    recipe = replace(usual.recipe, fisher=fisher, cmp=old.cmp, cmp_form=old.cmp_form)
    return replace(
        settings,
        frozen=frozen,
        recipe=replace(recipe, seed=old.seed),
        batch_size=usual.batch_size,
        ridge=usual.ridge,
    )


def preset_for(preset: str, framing: Framing, frozen: bool, attention: bool) -> ImageSettings:
    """`attention` says that the backbone is a transformer or a hybrid."""
    if frozen:
        return ImageSettings(preset, _FROZEN, framing, frozen=True, batch_size=128, ridge=0.005)
    rate, decay = (1e-5, 0.01) if attention else (1e-4, 0.0)  # AdamW with no decay is Adam
    recipe = replace(_TUNED, learning_rate=rate, weight_decay=decay)
    if preset == "paper":
        return ImageSettings(preset, replace(recipe, epochs=50, patience=50), framing, batch_size=8)
    rate = 2e-5 if attention else 1e-3
    return ImageSettings(preset, replace(recipe, learning_rate=rate, weight_decay=0.01), framing)


def with_cross_camera_defaults(settings: ImageSettings) -> ImageSettings:
    """What makes the default backbone hold up under another camera; see docs/results.md."""
    return replace(settings, taps=(7, 9), local_contrast=True)
