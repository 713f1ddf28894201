"""The settings for training site by site."""

from dataclasses import dataclass
from typing import Literal

CmpForm = Literal["ratio", "excess"]


@dataclass(frozen=True)
class Recipe:
    """How a module is trained at each visit.

    Args:
        fisher: λ1, the weight of the Fisher penalty, which holds on to what the earlier sites
            taught. 0 turns it off.
        cmp: λ2, the weight of the confidence misalignment penalty. 0 turns it off.
        cmp_form: The form of that penalty, "ratio" or "excess". See `confidence_penalty`.
        decay: γ, the share of the earlier sites' Fisher information that is kept when a new site's
            is added.
        anchored: The Fisher penalty applies to the parameters whose names start with one of these.
            The default matches them all.
        fisher_passes: How many backward passes to aim for when estimating the Fisher information.
            See `signed_fisher`.
        epochs: The largest number of epochs at one visit.
        patience: A visit ends after this many epochs without a lower tune loss. With 0, every epoch
            runs and the last is kept.
        learning_rate: The learning rate of the AdamW optimiser.
        weight_decay: The weight decay of the AdamW optimiser.
        averaging: The model keeps a moving average of its weights over about this many epochs. With
            0, it keeps the weights as they are.
        mixed_precision: Whether to compute in 16 bits. It takes effect only on a CUDA device.
        seed: The seed for the order of the batches, for dropout and for the Fisher estimate.
        min_epochs: A visit does not end early before it has run this many epochs.
    """

    fisher: float = 1.0
    cmp: float = 0.0
    cmp_form: CmpForm = "excess"
    decay: float = 1.0
    anchored: tuple[str, ...] = ("",)
    fisher_passes: int = 400
    epochs: int = 20
    patience: int = 3
    learning_rate: float = 1e-3
    weight_decay: float = 0.0
    averaging: float = 0.0
    mixed_precision: bool = False
    seed: int = 0
    min_epochs: int = 0
