"""An image model's settings, and the presets that choose them."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path
from typing import Literal

from torch import nn

from secondsite.learners.images.backbones import IMAGENET
from secondsite.learners.options import ImageOptions
from secondsite.sites.photos.decoding import Framing
from secondsite.training import Recipe

TokenMethod = Literal["tram", "ltmp"]

DEFAULT_BACKBONE = "facebook/dinov2-small"
PAPER_BACKBONE = "efficientnetv2_rw_m"
SIZES = {None: 336, "disc": 168}  # the side of a frozen ViT's pictures, by their crop
WHOLE_DEPTHS, PATCH_DEPTHS = (7 / 12, 9 / 12), (5 / 12, 7 / 12)  # of the blocks that are read
RINGS = 0.25, 0.45  # about the cup and the rim of a disc, whose radius is 0.4 of the side
TOP_SHARE = 16 / 576  # of a picture's patches, which each detector chooses


class Training(Enum):
    """The three ways in which an image model learns."""

    COMMITTEE = auto()  # the backbone is frozen; each site fits a head, and they are averaged
    ANCHORED_HEAD = auto()  # the backbone is frozen; one head is trained on from site to site
    FINE_TUNING = auto()  # the whole network is trained on from site to site

    @classmethod
    def of(cls, options: ImageOptions) -> "Training":
        """Choose for a new model. A committee has no use for penalties, so naming one asks for
        the anchored head."""
        usually_frozen = options.backbone is None and options.preset != "paper"
        if not (usually_frozen if options.frozen is None else options.frozen):
            return cls.FINE_TUNING
        penalties = options.fisher, options.cmp, options.cmp_form
        penalised = any(penalty is not None for penalty in penalties)
        return cls.ANCHORED_HEAD if penalised or not options.trains else cls.COMMITTEE

    @property
    def frozen(self) -> bool:
        return self is not Training.FINE_TUNING


@dataclass(frozen=True)
class ImageSettings:
    """The settings that an image model's file stores."""

    preset: str
    recipe: Recipe
    framing: Framing
    frozen: bool = False
    batch_size: int = 16
    ridge: float = 0.0  # the summed loss gains ridge · L · ‖w‖², for a head w on L features
    taps: tuple[int, ...] = ()  # the ViT blocks, counted from 1, whose mean patch is the features
    local_contrast: bool = False
    mean: tuple[float, ...] = IMAGENET[0]
    std: tuple[float, ...] = IMAGENET[1]
    tokens: TokenMethod | None = None
    token_share: float = 1.0  # the share kept, of patches at each cut (TRAM) or of FLOPs (LTMP)
    committee: bool = False  # whether each site fits a head of its own, and they are averaged
    top_patches: int = 0  # how many patches each detector chooses; with 0 there are no detectors
    patch_taps: tuple[int, ...] = ()  # the blocks whose patches they read, as many as `taps`
    green_contrast: bool = False  # whether only the green channel's standardised detail is read
    rings: tuple[float, ...] = ()  # the outer radii of rings that take the retina's place in `taps`

    @property
    def reads_patches(self) -> bool:
        """Whether its logit is a sum over patches, and its features tell what it cannot judge."""
        return bool(self.top_patches or self.rings)

    @property
    def training(self) -> Training:
        if self.committee:
            return Training.COMMITTEE
        return Training.ANCHORED_HEAD if self.frozen else Training.FINE_TUNING


# A frozen head is a convex problem with a prior, so it runs to its end with no early stop.
# Its features are standardised, and an anchor of 1 hardly holds it (docs/evidence/penalties.md).
_FROZEN = Recipe(fisher=100.0, epochs=300, patience=300, learning_rate=3e-3, averaging=10.0)
_TUNED = Recipe(epochs=15, patience=4, fisher_passes=64, mixed_precision=True)


def is_default(name: str) -> bool:
    """Return whether this is the default backbone's name, or that of a folder which holds it."""
    return Path(name).name == Path(DEFAULT_BACKBONE).name


def base_recipe(frozen: bool) -> Recipe:
    """Return the recipe that the presets start from, for a frozen or a fine-tuned backbone."""
    return _FROZEN if frozen else _TUNED


def has_attention(backbone: nn.Module) -> bool:
    return any("Attention" in type(module).__name__ for module in backbone.modules())


def with_frozen(settings: ImageSettings, frozen: bool | None, backbone: nn.Module) -> ImageSettings:
    """Return an incoming model's settings for a site that freezes or unfreezes its backbone.

    The penalties that the user chose are kept, and the rest of the recipe is the preset's.
    """
    if frozen is None or frozen == settings.frozen:
        return settings
    usual = preset_for(settings.preset, settings.framing, frozen, has_attention(backbone))
    old = settings.recipe
    chosen = old.fisher != base_recipe(settings.frozen).fisher
    fisher = old.fisher if chosen else usual.recipe.fisher
    recipe = replace(usual.recipe, fisher=fisher, cmp=old.cmp, cmp_form=old.cmp_form)
    return replace(
        settings,
        frozen=frozen,
        committee=frozen and settings.reads_patches,
        recipe=replace(recipe, seed=old.seed),
        batch_size=usual.batch_size,
        ridge=usual.ridge,
    )


def preset_for(preset: str, framing: Framing, frozen: bool, attention: bool) -> ImageSettings:
    """Return a preset's settings. `attention` is true for a transformer or a hybrid."""
    if frozen:
        ridge = 0.05 if framing.crop == "disc" else 0.005  # a site's discs are too easy to separate
        return ImageSettings(preset, _FROZEN, framing, frozen=True, batch_size=128, ridge=ridge)
    rate, decay = (1e-5, 0.01) if attention else (1e-4, 0.0)  # AdamW with no decay is Adam
    recipe = replace(_TUNED, learning_rate=rate, weight_decay=decay)
    if preset == "paper":
        return ImageSettings(preset, replace(recipe, epochs=50, patience=50), framing, batch_size=8)
    # A small tune part's loss is noisy, and would otherwise stop training before it has got going.
    steadied = replace(recipe, averaging=1.0, min_epochs=10)
    rate = 2e-5 if attention else 1e-3
    return ImageSettings(preset, replace(steadied, learning_rate=rate, weight_decay=0.01), framing)


def with_cross_camera_defaults(settings: ImageSettings, depth: int, patches: int) -> ImageSettings:
    """Add the settings that help a frozen ViT with another camera.

    `depth` is the number of its blocks, and `patches` their number in a picture.

    A model would take the disc's size, colour and exposure for signs of disease, though they tell
    more of the hospital. What lies outside the disc travels badly too, so only its rings are read.
    """
    taps, patch_taps = (
        tuple(max(1, round(share * depth)) for share in shares)
        for shares in (WHOLE_DEPTHS, PATCH_DEPTHS)
    )
    if settings.framing.crop == "disc":
        return replace(settings, taps=taps, green_contrast=True, rings=RINGS)
    settings = replace(settings, taps=taps, local_contrast=True)
    if not settings.committee:
        return settings
    return replace(settings, patch_taps=patch_taps, top_patches=max(1, round(TOP_SHARE * patches)))
