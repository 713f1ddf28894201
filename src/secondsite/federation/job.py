"""What a coordinator is asked to do."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from secondsite.arguments import MAX_RESAMPLES, RESAMPLES
from secondsite.errors import InputError, listed, require_choice, require_range
from secondsite.federation.protocol import Action, Request
from secondsite.learners.abilities import Averageable
from secondsite.learners.options import TrainOptions

Strategy = Literal["relay", "fedavg"]
ROUNDS = {"relay": 1, "fedavg": 10}  # by default


@dataclass(frozen=True)
class Job:
    """A consortium's run: its hospitals by name, its model and its options."""

    sites: tuple[str, ...]  # in the order of their visits
    external: tuple[str, ...]
    out: Path
    options: TrainOptions
    from_model: Path | None = None
    strategy: Strategy = "relay"
    resamples: int = RESAMPLES
    force: bool = False
    by: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require_choice("strategy", self.strategy, ROUNDS)
        require_range("resamples", self.resamples, 0, MAX_RESAMPLES)
        every = (*self.sites, *self.external)
        if twice := sorted({name for name in every if every.count(name) > 1}):
            raise InputError(f"{listed(twice)} is named twice. A hospital takes part once.")
        if not self.sites:
            raise InputError(
                "No hospital is left to train. Name at least one that is not external."
            )
        if getattr(self.options, "fisher", None) is not None and self.strategy == "fedavg":
            raise InputError("FedAvg has no anchor. Leave --fisher out.")
        model_class = self.options.model_class()
        if self.strategy == "fedavg" and not issubclass(model_class, Averageable):
            raise InputError(
                f"FedAvg cannot average {model_class.description}. Leave --strategy out."
            )
        if not self.options.trains:
            raise InputError("--epochs 0 trains nothing, so it needs no consortium.")

    def request(self, step: Action, site: str, options: TrainOptions, **further: Any) -> Request:
        """Return a request to one hospital, which chooses its own device."""
        settings = {name: value for name, value in options.settings.items() if name != "device"}
        return Request(step, site, options.kind, settings, by=self.by, **further)
