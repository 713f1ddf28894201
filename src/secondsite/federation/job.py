"""What a coordinator is asked to do."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from secondsite.errors import InputError, listed, require_choice, require_range
from secondsite.models.options import BackboneOptions, TrainOptions
from secondsite.runs.evaluate import MAX_RESAMPLES, RESAMPLES

Strategy = Literal["relay", "fedavg"]
ROUNDS = {"relay": 1, "fedavg": 10}  # by default


@dataclass(frozen=True)
class Job:
    sites: tuple[str, ...]  # in the order of their visits
    external: tuple[str, ...]
    out: Path
    options: TrainOptions
    images: bool = False
    backbone: BackboneOptions = field(default_factory=BackboneOptions)
    from_model: Path | None = None
    strategy: Strategy = "relay"
    resamples: int = RESAMPLES
    force: bool = False

    def __post_init__(self) -> None:
        require_choice("--strategy", self.strategy, ROUNDS)
        require_range("--resamples", self.resamples, 0, MAX_RESAMPLES)
        every = (*self.sites, *self.external)
        if twice := sorted({name for name in every if every.count(name) > 1}):
            raise InputError(f"{listed(twice)} is named twice. A hospital takes part once.")
        if not self.sites:
            raise InputError(
                "No hospital is left to train. Name at least one that is not external."
            )
        if self.options.fisher is not None and self.strategy == "fedavg":
            raise InputError("FedAvg has no anchor. Leave --fisher out.")
        if self.backbone != BackboneOptions() and not self.images:
            raise InputError("A backbone's options are for photographs. Add --images.")
