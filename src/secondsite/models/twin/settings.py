"""The twin's settings and its two presets."""

from dataclasses import dataclass, replace

from secondsite.data.stays.stays import Target
from secondsite.training import Recipe

MAX_STEPS = 48  # of a forecast


@dataclass(frozen=True)
class TwinSettings:
    preset: str
    recipe: Recipe
    width: int = 128  # of the encoder's hidden layer
    state: int = 32
    memory: int = 64
    decoding: int = 64  # the width of the decoder's hidden layer
    dropout: float = 0.0
    world_model: bool = True  # if not, it is a plain classifier
    decoder_trains_state: bool = False  # if not, the decoder only reads the state out
    risk_reads_memory: bool = False
    panel: int = 0  # its members
    risk_weight: float = 1.0
    latent_weight: float = 1.0
    rollout_steps: int = 0  # of the free-running paths in training
    rollout_weight: float = 1.0
    lab_dropout: float = 0.0  # the most of a stay's sparse variables that is hidden in training
    recalibrate: bool = False  # fit the risks' intercept and slope on tune data
    batch_steps: int = 2048


PRESETS = {
    "paper": TwinSettings(
        "paper",
        Recipe(
            fisher=1.0,
            cmp=3000.0,
            cmp_form="ratio",
            anchored=("encoder", "gru", "transition"),
            epochs=5,
            patience=0,
        ),
        risk_weight=30_000.0,  # at a tenth of this the state collapses, and all risks are alike
    ),
    "default": TwinSettings(
        "default",
        Recipe(fisher=0.1, epochs=15, learning_rate=2e-3, averaging=1.0, weight_decay=0.05),
        dropout=0.1,
        decoder_trains_state=True,
        risk_reads_memory=True,
        panel=3,
        risk_weight=10.0,
        latent_weight=0.01,
        rollout_steps=6,
        lab_dropout=0.5,
        recalibrate=True,
    ),
}


def preset_for(name: str, target: Target) -> TwinSettings:
    """A stay's one label is repeated at all its steps, so the default weighs it far less, and
    needs more epochs."""
    settings = PRESETS[name]
    if name != "default" or target.kind != "stay":
        return settings
    return replace(settings, risk_weight=0.5, recipe=replace(settings.recipe, epochs=30))
