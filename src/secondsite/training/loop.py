"""Train a module on one fragment of data after another. This works for any model and any data."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np
from torch import Tensor, nn

from secondsite.arguments import checked
from secondsite.errors import InputError, require_range
from secondsite.storage.checkpoints import EpochFile
from secondsite.training.devices import device_of, seeded
from secondsite.training.fisher import Anchor, signed_fisher
from secondsite.training.fit import Losses, Recipe, SiteFit, recipe_for
from secondsite.training.objective import Objective
from secondsite.training.samples import Data, as_samples

S = TypeVar("S", bound=Data)


@dataclass(frozen=True)
class Fragment(Generic[S]):
    """Data that is held in one place, such as one hospital's, one scanner's or one period's.

    Args:
        name: What messages and the record of visits call the fragment.
        train: The samples to train on, as a `DataLoader`, a `Dataset`, `TensorSamples` or any
            other `Samples`. A `Dataset` is shuffled into batches of 64. A loader keeps its sampler,
            its `collate_fn` and its workers, and shuffles by the recipe's seed unless it has a
            generator. Its `drop_last` applies only to training.
        tune: The samples that decide when to stop early, in the same forms. If it is empty or None,
            every epoch runs.
        key: What identifies the fragment when it is visited again, so that the anchor counts it
            only once. By default this is its name.
        cautious: Whether to shrink the change in the weights to this fragment's share of all the
            samples so far. Use it when the tune data is too small to show whether training helped.
            The anchor alone is too weak for that, because it ignores how parameters act together.
    """

    name: str
    train: S
    tune: S | None = None
    key: str = ""
    cautious: bool = False


@dataclass(frozen=True)
class Visit:
    """The record of training once on one fragment.

    Args:
        name: The fragment's name.
        key: The fragment's key, or its name if it has no key.
        samples: The number of its training samples.
        epochs: The number of epochs that ran.
        kept_epoch: The epoch whose weights were kept, or 0 if none improved on the incoming model.
        losses: For each epoch, the mean loss on the training data and that on the tune data, both
            with the penalties. The latter is None if there is no tune data.
        still_improving: Whether training ended at its limit of epochs, with its lowest tune loss.
            The short schedule is meant to end so, and does not count.
        applied: Those of "early stopping", "short schedule", "Fisher anchor", "confidence penalty",
            "shortened step" and "undersampling" that acted in this visit, or None if an old file
            does not say.
    """

    name: str
    key: str
    samples: int
    epochs: int
    kept_epoch: int
    losses: tuple[Losses, ...] = ()
    still_improving: bool = False
    applied: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Journey:
    """Everything that goes from one site to the next, apart from the module itself.

    Args:
        anchor: The Fisher information of the fragments so far.
        visits: The visits so far, in their order.
    """

    anchor: Anchor = field(default_factory=Anchor)
    visits: tuple[Visit, ...] = ()


@checked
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
    """Train a module on each fragment in turn, without ever pooling their data.

    A visit depends only on the module, the journey, the recipe and its own fragment. Passing the
    result back as `journey` therefore continues the training exactly as if it had been one call.
    Between two calls, a parameter may grow at the end of any axis, and its new entries start with
    no anchor. In a `torch.distributed` process group, every process must call this with the same
    arguments.

    Args:
        module: The model, which is trained in place.
        objective: A function of the module and a batch that returns each sample's log-likelihood,
            as a tensor or as `Terms`.
        fragments: The data, in the order in which to visit it.
        recipe: The settings of the training.
        rounds: How many times to go through all the fragments.
        journey: The result of an earlier call, to continue from. By default there is no anchor yet.
        checkpoint: A file in which progress is saved between epochs, and from which an interrupted
            call resumes. Use it only for a call that makes a single visit.

    Returns:
        The journey so far, with the updated anchor and a record of every visit.
    """
    require_range("rounds", rounds, 1)
    journey = journey or Journey()
    for _ in range(rounds):
        for fragment in fragments:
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
    """Train on one fragment, and return the journey with that visit added."""
    rng = np.random.default_rng([recipe.seed, len(journey.visits)])
    train, whole = as_samples(fragment.train, whole=False), as_samples(fragment.train)
    if not len(train):
        raise InputError(f"{fragment.name} has nothing to train on. Give it more data.")
    key, anchor, samples = fragment.key or fragment.name, journey.anchor, len(whole)
    recipe = recipe_for(recipe, samples, trained=bool(journey.visits))
    incoming = copy.deepcopy(module.state_dict()) if fragment.cautious else {}
    with seeded(rng, device_of(module)):
        fit = SiteFit(fragment.name, module, objective, recipe, anchor.at_site(module, samples))
        state = fit.run(
            train,
            as_samples(fragment.tune),
            rng,
            keep_incoming=bool(journey.visits),
            checkpoint=checkpoint,
        )
        tuned = state.tune_losses
        improving = (
            state.kept == recipe.epochs
            and not recipe.large
            and bool(tuned)
            and tuned[-1] < min(tuned[:-1], default=math.inf)
        )
        others = sum({v.key: v.samples for v in journey.visits if v.key != key}.values())
        acted = {
            "early stopping": tuned and recipe.patience,
            "short schedule": recipe.large,
            "Fisher anchor": recipe.fisher
            and any(theta.requires_grad for theta, *_ in fit.anchor.terms),
            "confidence penalty": recipe.cmp,
            "shortened step": fragment.cautious and others,
        }
        applied = tuple(name for name, did in acted.items() if did)
        visit = Visit(
            fragment.name, key, samples, state.epoch, state.kept, state.losses, improving, applied
        )
        del state  # its copies of the weights need not stay in memory during the Fisher's passes
        if fragment.cautious:
            _shorten_step(module, incoming, samples / (samples + others))
        anchored = {
            name: parameter
            for name, parameter in module.named_parameters()
            if parameter.requires_grad and name.startswith(recipe.anchored)
        }
        # A fragment adds its information to the anchor on its first visit only.
        if anchored and all(earlier.key != key for earlier in journey.visits):
            information = signed_fisher(
                module, objective, whole, anchored, recipe.fisher_passes, rng
            )
            fit.require_finite(*information.values())
            anchor = anchor.add(information, recipe.decay)
    return Journey(anchor, (*journey.visits, visit))


def _shorten_step(module: nn.Module, start: dict[str, Tensor], share: float) -> None:
    """Keep only this share of the change that the module has made since `start`."""
    module.load_state_dict(
        {
            name: tensor.lerp(start[name], 1 - share) if tensor.is_floating_point() else tensor
            for name, tensor in module.state_dict().items()
        }
    )
