"""The site-by-site loop. It knows modules and samples, and nothing of what they stand for."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np
from torch import Tensor, nn

from secondsite.errors import InputError
from secondsite.storage.checkpoints import EpochFile
from secondsite.training.devices import device_of, seeded
from secondsite.training.fisher import Anchor, signed_fisher
from secondsite.training.fit import SiteFit
from secondsite.training.objective import Objective, Samples
from secondsite.training.recipe import Recipe

S = TypeVar("S", bound=Samples)


@dataclass(frozen=True)
class Fragment(Generic[S]):
    """The data that is in one place: a hospital, a scanner, a period."""

    name: str
    train: S
    tune: S  # for early stopping; with none, every epoch runs
    key: str = ""  # tells a fragment that is met again; by default its name
    # If its tune data cannot judge the training, a fragment moves the weights only by its share
    # of all the samples so far. The anchor alone is too weak for that, being diagonal.
    cautious: bool = False


@dataclass(frozen=True)
class Visit:
    name: str
    key: str
    samples: int
    epochs: int
    kept_epoch: int  # 0 if no epoch improved on the incoming model


@dataclass(frozen=True)
class Journey:
    """All that travels between sites beside the module."""

    anchor: Anchor = field(default_factory=Anchor)
    visits: tuple[Visit, ...] = ()


def tour(
    module: nn.Module,
    objective: Objective,
    fragments: Sequence[Fragment[S]],
    recipe: Recipe,
    *,
    rounds: int = 1,
    journey: Journey | None = None,
    checkpoint: EpochFile | None = None,
) -> Journey:
    """Train `module` in place at each fragment in turn, and return the journey so far.

    A visit depends on the module, the journey, the recipe and its own fragment alone. So passing
    the result on as `journey` continues a tour exactly. In between, parameters may grow by
    appending along any axis; the new entries start unanchored. A `checkpoint` serves a tour of
    one visit. In a process group, each process must call this with the same arguments.
    """
    journey = journey or Journey()
    for _ in range(rounds):
        for fragment in fragments:
            if not len(fragment.train):
                raise InputError(f"{fragment.name} has nothing to train on. Give it more data.")
            journey = _visit(module, objective, fragment, recipe, journey, checkpoint)
    return journey


def _visit(
    module: nn.Module,
    objective: Objective,
    fragment: Fragment,
    recipe: Recipe,
    journey: Journey,
    checkpoint: EpochFile | None,
) -> Journey:
    rng = np.random.default_rng([recipe.seed, len(journey.visits)])
    key, anchor, samples = fragment.key or fragment.name, journey.anchor, len(fragment.train)
    arrived = copy.deepcopy(module.state_dict()) if fragment.cautious else {}
    with seeded(rng, device_of(module)):
        fit = SiteFit(fragment.name, module, objective, recipe, anchor.spring(module, samples))
        epochs, kept = fit.run(
            fragment.train, fragment.tune, rng, may_stay=bool(journey.visits), checkpoint=checkpoint
        )
        if fragment.cautious:
            elsewhere = {visit.key: visit.samples for visit in journey.visits if visit.key != key}
            _shorten_step(module, arrived, samples / (samples + sum(elsewhere.values())))
        anchored = {
            name: parameter
            for name, parameter in module.named_parameters()
            if parameter.requires_grad and name.startswith(recipe.anchored)
        }
        if anchored and all(visit.key != key for visit in journey.visits):  # a fragment counts once
            information = signed_fisher(
                module, objective, fragment.train, anchored, recipe.fisher_passes, rng
            )
            fit.require_finite(*information.values())
            anchor = anchor.add(information, recipe.decay)
    return Journey(anchor, (*journey.visits, Visit(fragment.name, key, samples, epochs, kept)))


def _shorten_step(module: nn.Module, start: dict[str, Tensor], share: float) -> None:
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            tensor.lerp_(start[name], 1 - share)
