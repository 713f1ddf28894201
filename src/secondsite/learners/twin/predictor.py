"""What a twin reads of whole stays, and what it predicts for them.

It reads each photograph of a visit as a few more variables, the image state. The network treats
them as it does measurements: it carries them forward over visits with no photograph, and predicts
them at the next visit.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pkgutil import resolve_name
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from secondsite.errors import InputError
from secondsite.learners.card import Card
from secondsite.learners.few_patients import has_enough_patients
from secondsite.learners.twin.batches import PREDICTION_STEPS, Batch, fitting, load_batch, pack
from secondsite.learners.twin.network import TwinNetwork, TwinState
from secondsite.learners.variables import Variable
from secondsite.notices import notice
from secondsite.progress import progress
from secondsite.sites.records.stays import Stays
from secondsite.sites.records.visits import GAP_VARIABLE, PHOTOGRAPH, Visits
from secondsite.training import Journey, Recipe, Visit
from secondsite.training.devices import device_of, one_thread

if TYPE_CHECKING:
    from secondsite.learners.images.state import ImageState


FEWEST_PHOTOGRAPHS = 20  # in a site's training part, to choose the image state there


def image_state_class() -> type["ImageState"]:
    """Import the class that reads photographs, which needs the extra for images."""
    return resolve_name("secondsite.learners.images.state:ImageState")


class _StateName(str):
    """The name of a number that comes from a photograph, and not from a column."""


def is_image_state(name: str) -> bool:
    return isinstance(name, _StateName)


def state_names(images: "ImageState") -> list[str]:
    return [_StateName(f"{PHOTOGRAPH}: {name}") for name in images.names]


def photograph_count(stays: Stays) -> int:
    return int(stays.photographed.sum()) if isinstance(stays, Visits) else 0


def has_enough_photographs(stays: Stays) -> bool:
    """Tell whether the image state can be chosen from these stays' photographs."""
    return (
        isinstance(stays, Visits)
        and photograph_count(stays) >= FEWEST_PHOTOGRAPHS
        and has_enough_patients(stays.photographs())
    )


def table_of(stays: Stays) -> Stays:
    """Return the stays without the gap between visits as a variable, since the twin reads that
    from their times, and without any image state."""
    kept = [name != GAP_VARIABLE and not is_image_state(name) for name in stays.variables]
    if all(kept):
        return stays
    names = tuple(name for name, keep in zip(stays.variables, kept, strict=True) if keep)
    return replace(stays, values=stays.values[:, kept], variables=names)


def with_image_state(stays: Stays, images: "ImageState | None") -> Stays:
    """Return the stays as a twin reads them. Stays that are like that already are left alone."""
    if GAP_VARIABLE not in stays.variables:
        return stays
    table = table_of(stays)
    if not (images and images.names and isinstance(stays, Visits) and stays.photographed.any()):
        return table
    state = np.full((len(stays.time), len(images.names)), np.nan, np.float32)
    state[stays.photographed] = images.encode(stays.photographs())
    values, names = np.hstack([table.values, state]), (*table.variables, *state_names(images))
    return replace(table, values=values, variables=names)


def note_photographs(stays: Stays, site: str, images: "ImageState | None") -> None:
    """Give a notice if only one of the site and the twin has photographs."""
    reads, has = bool(images and images.names), photograph_count(stays) > 0
    if reads and not has:
        notice(
            f"The twin learned from photographs, but {site} has none, so its risks may be off. "
            "Name their folder as images in site.toml.",
            site,
        )
    elif has and not reads:
        notice(f"The twin learned from no photographs, and ignores those of {site}.", site)


@dataclass
class TwinPredictor:
    """All that a twin has learned. Training, calibration and export work on this class."""

    network: TwinNetwork
    card: Card
    journey: Journey = field(default_factory=Journey)
    knows_outcome: bool = False  # whether it has trained on stays with and without the event
    ensemble_visits: tuple[Visit, ...] = ()  # those of the static ensemble
    images: "ImageState | None" = None  # what reads the photographs of visits

    @property
    def timed(self) -> bool:
        """Whether it learned from stays over time. From a cohort table it learns only a risk."""
        return self.card.target is None or self.card.target.timed

    def require_time(self, name: str = "This twin") -> None:
        """Refuse a twin that cannot look ahead. The error calls it `name`."""
        if not self.timed:
            raise InputError(
                f"{name} has learned from a cohort table, which has no time and so no forecasts. "
                "Train a twin on stays with a time column."
            )

    @property
    def forecasts(self) -> bool:
        return self.timed and self.network.settings.world_model

    @property
    def variables_in_use(self) -> list[str]:
        """The names of the variables that training has seen measured."""
        return [variable.name for variable in self.network.variables if variable.stays]

    @property
    def variables(self) -> list[Variable]:
        """The variables that come from a site's table, and not from its photographs."""
        return [v for v in self.network.variables if not is_image_state(v.name)]

    def readable(self, stays: Stays) -> Stays:
        """Return the stays with the variables that the network reads, and any image state."""
        return with_image_state(stays, self.images)

    @property
    def treatments(self) -> dict[str, float]:
        """The usual dose of each treatment, which is 0 for one that was never given."""
        return {v.name: v.spread for v in self.network.variables if v.treatment}

    @property
    def uncalibrated(self) -> list[str]:
        """The forecast variables whose intervals are still the network's own."""
        measured, done = self.network.measurements, self.network.bounds.any(0).any(0).tolist()
        return [v.name for v, has in zip(measured, done, strict=True) if v.dynamic and not has]

    def calibrated(self, logits: Tensor) -> Tensor:
        """Return the logits after calibration."""
        (calibration,) = self.card.calibration
        return calibration.intercept + calibration.slope * logits

    def batches(self, stays: Stays, steps: int = PREDICTION_STEPS) -> Iterator[Batch]:
        """Yield the stays in batches of similar lengths, with about `steps` steps in each."""
        network, stays, lengths = self.network, self.readable(stays), stays.lengths
        for indices in pack(np.argsort(lengths, kind="stable"), lengths, steps):
            yield load_batch(stays, indices, network.names, device_of(network))

    @torch.no_grad()
    def passes(self, stays: Stays) -> Iterator[tuple[Batch, TwinState]]:
        """Run over stays, and yield each batch with the twin's state at each of its steps."""
        network = self.network.eval()
        with one_thread(), progress("Predicting", len(stays.time)) as advance:
            for batch in self.batches(stays, fitting(PREDICTION_STEPS, network)):
                yield batch, network.read(batch.values, batch.hours)
                advance(len(batch.rows))

    @property
    def recipe(self) -> Recipe:
        return self.network.settings.recipe

    def features(self, data: Stays) -> np.ndarray:
        return self.by_row(data, self.network.features, len(self.network.mask))

    def logits(self, data: Stays) -> np.ndarray:
        logit = self.network.logit
        return self.by_row(data, lambda state: logit(state)[..., None], 1).astype(np.float64)

    def component_logits(self, stays: Stays) -> np.ndarray:
        """Return the (R, 2) logits of the risk head and of the static ensemble, unblended."""

        def both(state: TwinState) -> Tensor:
            features = self.network.features(state)
            return torch.cat([self.network.head(features[..., :-1]), features[..., -1:]], dim=-1)

        return self.by_row(stays, both, 2).astype(np.float64)

    def risks(self, stays: Stays) -> np.ndarray:
        """Return the (R,) calibrated risk at each step."""
        return self.card.risks(self.logits(stays))[:, 0]

    @torch.no_grad()
    def by_row(self, stays: Stays, read: Callable[[TwinState], Tensor], width: int) -> np.ndarray:
        rows = np.empty((len(stays.time), width), np.float32)
        for batch, state in self.passes(stays):
            rows[batch.rows] = read(state)[batch.real].cpu().numpy()
        return rows

    def states(self, stays: Stays) -> np.ndarray:
        """Return the (R, state) output of the encoder at each step, s_t."""
        return self.by_row(stays, lambda found: found.state, self.network.settings.state)
