"""What a coordinator is asked to do."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from secondsite.errors import InputError, listed, require_choice, require_range
from secondsite.experiments.validation import MAX_RESAMPLES, RESAMPLES
from secondsite.learners.abilities import Averageable
from secondsite.learners.options import TrainOptions
from secondsite.learners.registry import trainable_class

Strategy = Literal["relay", "fedavg"]
ROUNDS = {"relay": 1, "fedavg": 10}  # by default


@dataclass(frozen=True)
class Job:
    """A consortium's run: its hospitals by name, its model and its options."""

    sites: tuple[str, ...]  # in the order of their visits
    external: tuple[str, ...]
    out: Path
    options: TrainOptions
    kind: str = "twin"  # of model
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
        model_class = trainable_class(self.kind)
        if self.strategy == "fedavg" and not issubclass(model_class, Averageable):
            raise InputError(
                f"FedAvg cannot average {model_class.description}. Leave --strategy out."
            )
        if not model_class.uses_torch:  # the others build a network, which the hospitals do
            model_class.check_options(self.options)
