"""The settings of the site-by-site loop."""

from dataclasses import dataclass
from typing import Literal

CmpForm = Literal["ratio", "excess"]


@dataclass(frozen=True)
class Recipe:
    fisher: float = 1.0  # λ1, the weight of the Fisher anchor
    cmp: float = 0.0  # λ2, the weight of the confidence misalignment penalty
    cmp_form: CmpForm = "excess"
    decay: float = 1.0  # γ, the share of the earlier sites' Fisher that is carried on
    anchored: tuple[str, ...] = ("",)  # prefixes of the anchored parameters' names
    fisher_passes: int = 400  # the least number of signed backward passes
    epochs: int = 20  # the most at one visit
    patience: int = 3  # epochs without a better tune loss that end a visit; 0 runs them all
    learning_rate: float = 1e-3
    weight_decay: float = 0.0
    averaging: float = 0.0  # epochs over which the weights are averaged; 0 for none
    mixed_precision: bool = False  # on a CUDA device
    seed: int = 0
