"""Train a module at one site, with averaged weights and early stopping."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import zip_longest
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor, nn

from secondsite.arguments import require_type
from secondsite.errors import InputError, require_choice, require_range
from secondsite.progress import progress
from secondsite.ranks import on_first_rank, rank, rank_count
from secondsite.storage.checkpoints import EpochFile
from secondsite.storage.model_file import ModelFile
from secondsite.training.devices import (
    all_reduce,
    broadcast,
    device_of,
    half_precision,
    in_parallel,
    rank_share,
    seeded,
)
from secondsite.training.fisher import AnchorPenalty
from secondsite.training.muon import Muon
from secondsite.training.objective import CmpForm, Objective, confidence_penalty, terms_of
from secondsite.training.samples import Samples, loaded

# The short schedule, for a new model and for a trained one: its epochs at a fragment that is only
# just large and at the largest, and its learning rate in multiples of the recipe's.
FIRST_VISIT, LATER_VISIT = (5, 3, 3.0), (3, 2, 2.0)
ANNEALING = 0.6  # the last share of that schedule, over which the rate falls to 0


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
        mixed_precision: Whether to compute in 16 bits. It takes effect on a CUDA device, and on a
            processor with instructions for bfloat16.
        seed: The seed for the order of the batches, for dropout and for the Fisher estimate.
        min_epochs: A visit does not end early before it has run this many epochs.
        large: A fragment with this many samples or more gets a short schedule of 2 to 5 epochs,
            the fewer the larger it is, and the last is kept. The learning rate falls to 0 from two
            or three times its value, and the Fisher takes one pass a batch. With 0, none does.
        muon: In that schedule, the Muon optimiser trains the weights whose names start with one of
            these. It suits hidden layers.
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
    large: int = 0
    muon: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require_choice("cmp_form", self.cmp_form, get_args(CmpForm))
        for name in ("anchored", "muon"):
            require_type(name, given := getattr(self, name), str | Sequence[str])
            object.__setattr__(self, name, (given,) if isinstance(given, str) else tuple(given))
        for setting in fields(self):
            if setting.type in (int, float, bool):
                require_type(setting.name, value := getattr(self, setting.name), setting.type)
                require_range(setting.name, value, 0)


def recipe_for(recipe: Recipe, samples: int, *, trained: bool) -> Recipe:
    """Return the recipe for a fragment of so many samples. It keeps `large` only if they are."""
    if not 0 < recipe.large <= samples:
        return replace(recipe, large=0)
    most, fewest, factor = LATER_VISIT if trained else FIRST_VISIT
    epochs = max(fewest, math.ceil(most * recipe.large / samples))
    epochs, rate = min(epochs, recipe.epochs), factor * recipe.learning_rate
    # So few epochs of so much data do not overfit, and only the last ends at a low rate.
    return replace(
        recipe, epochs=epochs, learning_rate=rate, patience=0, averaging=0, fisher_passes=1
    )


StateDict = dict[str, Tensor]
Losses = tuple[float, float | None]  # of one epoch, on the training data and on any tune data


def state_of(module: nn.Module) -> StateDict:
    """Return a copy of the module's parameters and buffers."""
    return {name: tensor.clone() for name, tensor in module.state_dict().items()}


def named_arrays(groups: Mapping[str, Mapping[str, Tensor]]) -> dict[str, np.ndarray]:
    """Return groups of tensors as a file holds them, each under the name `group.name`."""
    return {
        f"{group}.{name}": tensor.cpu().numpy()
        for group, named in groups.items()
        for name, tensor in named.items()
    }


@dataclass
class EpochState:
    """Everything that changes from one epoch to the next.

    Each epoch has its own random generator, so no random state needs to be stored.
    """

    module: nn.Module
    optimiser: torch.optim.Optimizer
    scaler: torch.GradScaler
    average: StateDict  # the running average of the weights
    best: StateDict  # the averaged weights with the lowest tune loss so far
    lowest: float  # the tune loss of `best`
    kept: int = 0  # the epoch that gave `best`
    epoch: int = 0  # the number of epochs that have run
    train_losses: list[float] = field(default_factory=list)
    tune_losses: list[float] = field(default_factory=list)  # empty if there is no tune data

    @property
    def losses(self) -> tuple[Losses, ...]:
        return tuple(zip_longest(self.train_losses, self.tune_losses))

    def to_file(self) -> ModelFile:
        """Return this state as the content of a checkpoint.

        The average and the best leave out what equals the weights, as all that is frozen does.
        """
        moments, weights = self.optimiser.state_dict()["state"], self.module.state_dict()
        groups = {
            group: {k: v for k, v in state.items() if group == "weights" or not v.equal(weights[k])}
            for group, state in self._states().items()
        }
        groups |= {f"optimiser.{index}": moment for index, moment in moments.items()}
        details: dict[str, Any] = {"lowest": self.lowest, "kept": self.kept, "epoch": self.epoch}
        details |= {"scaler": self.scaler.state_dict(), "moved": list(moments)}
        details |= {"train_losses": list(self.train_losses), "tune_losses": list(self.tune_losses)}
        return ModelFile("epoch", named_arrays(groups), details)

    def restore(self, file: ModelFile) -> None:
        """Load a checkpoint into this state, and into its module, optimiser and scaler."""
        details = file.details
        for group, state in self._states().items():
            for name, tensor in (file.group("weights") | file.group(group)).items():
                state[name].copy_(torch.from_numpy(tensor).view(state[name].shape))
        parameters, moments = self.optimiser.param_groups[0]["params"], {}
        for index in details["moved"]:
            moments[index] = {  # a file holds a scalar as one element
                name: torch.from_numpy(t).view(() if name == "step" else parameters[index].shape)
                for name, t in file.group(f"optimiser.{index}").items()
            }
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": moments})
        self.scaler.load_state_dict(details["scaler"])
        self.lowest, self.kept, self.epoch = details["lowest"], details["kept"], details["epoch"]
        self.train_losses, self.tune_losses = details["train_losses"], details["tune_losses"]

    def _states(self) -> dict[str, StateDict]:
        return {"weights": self.module.state_dict(), "average": self.average, "best": self.best}


@dataclass(frozen=True)
class SiteFit:
    """The training of one module at one site, whose name appears in messages."""

    name: str
    module: nn.Module
    objective: Objective
    recipe: Recipe  # from `recipe_for`
    anchor: AnchorPenalty

    def run(
        self,
        train: Samples,
        tune: Samples,
        rng: np.random.Generator,
        *,
        keep_incoming: bool,
        checkpoint: EpochFile | None = None,
    ) -> EpochState:
        """Train the module, and leave it with the weights of its best epoch.

        Return the state after the last epoch, which has the losses. Without early stopping,
        the last is kept. With `keep_incoming`, the incoming weights compete as epoch 0, so a
        site with little to teach leaves the module unchanged.
        """
        recipe, module, streams = self.recipe, self.module, rng.spawn(self.recipe.epochs)
        broadcast(module.state_dict().values())
        early_stopping = bool(len(tune) and recipe.patience)
        state = EpochState(
            module, self.optimiser(), self._scaler, state_of(module), state_of(module), math.inf
        )
        if checkpoint and (file := on_first_rank(checkpoint.read)):
            state.restore(file)
        elif keep_incoming and early_stopping:
            state.lowest = self._tune_loss(tune)
        with progress(f"Training at {self.name}", recipe.epochs - state.epoch) as advance:
            while state.epoch < min(
                recipe.epochs, max(recipe.min_epochs, state.kept + max(1, recipe.patience))
            ):
                stream, state.epoch = streams[state.epoch], state.epoch + 1
                with seeded(stream, device_of(module), rank()):
                    self.epoch(train, state, stream, advance)
                # Batch statistics are all that differs between processes.
                broadcast([*module.state_dict().values(), *state.average.values()])
                current = state_of(module)
                module.load_state_dict(state.average)
                if len(tune):
                    state.tune_losses.append(self._tune_loss(tune))
                loss = state.tune_losses[-1] if early_stopping else -state.epoch
                if loss < state.lowest:
                    state.best, state.kept, state.lowest = state_of(module), state.epoch, loss
                module.load_state_dict(current)
                del current  # or this copy would stay in memory for the whole next epoch
                if checkpoint and rank() == 0:
                    checkpoint.write_if_due(state.to_file)
        module.load_state_dict(state.best)
        module.zero_grad()
        module.eval()
        return state

    def optimiser(self) -> torch.optim.Optimizer:
        recipe = self.recipe
        settings: dict[str, Any] = {"lr": recipe.learning_rate, "weight_decay": recipe.weight_decay}
        if recipe.large and recipe.muon:  # if it were fused, it would get float16's scaled gradient
            return Muon(self.module, recipe.muon, **settings)
        trained = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        return torch.optim.AdamW(trained, fused=True, **settings)

    def epoch(
        self,
        train: Samples,
        state: EpochState,
        rng: np.random.Generator,
        advance: Callable[[float], None],
    ) -> None:
        """Make one pass over the training samples, and add its loss to `state`, whose average
        moves towards the weights.

        `advance` is told of each share of the epoch that is done.
        """
        self.module.train()
        batches, weights = train.batches(rng), self.module.state_dict()
        rate = 1 / max(1.0, self.recipe.averaging * len(batches))
        optimiser, device = state.optimiser, device_of(self.module)
        # The processes split each batch, so that their mean gradient equals that of a single
        # process. One with no samples still runs the model, with a weight of 0, because the others
        # wait for its gradient.
        shares = [rank_share(indices) for indices in batches]
        run = [s if len(s) else indices[:1] for s, indices in zip(shares, batches, strict=True)]
        total = torch.zeros((), device=device)
        for at, (share, batch) in enumerate(zip(shares, loaded(train, run, device), strict=True)):
            if self.recipe.large:
                left = 1 - (state.epoch - 1 + at / len(batches)) / self.recipe.epochs
                falling = min(1.0, left / ANNEALING)
                optimiser.param_groups[0]["lr"] = falling * self.recipe.learning_rate
            # Dividing by the mean batch size gives each sample the same weight in any batch.
            weight = len(batches) / len(train) * rank_count() if len(share) else 0.0
            loss = self._batch_loss(batch, weight)
            total += loss.detach()
            self.require_finite(loss)
            optimiser.zero_grad()
            self._scaler.scale(loss).backward()
            self._scaler.step(optimiser)
            self._scaler.update()
            for name, mean in state.average.items():
                if mean.is_floating_point():
                    mean.lerp_(weights[name], rate)
                else:
                    mean.copy_(weights[name])
            advance(1 / len(batches))
        self.require_finite(*self.module.parameters())
        all_reduce([total])
        state.train_losses.append(float(total) / (len(batches) * rank_count()))

    def require_finite(self, *tensors: Tensor) -> None:
        """Stop every process if any of them has a value that is not finite."""
        not_finite = torch.stack([~tensor.isfinite().all() for tensor in tensors]).sum()
        all_reduce([not_finite])
        if not_finite:
            raise InputError(
                f"The loss or its gradient is not finite at {self.name}, so training stopped. "
                "Look for extreme values there, or lower `learning_rate`, `fisher` or `cmp`."
            )

    @cached_property
    def _half(self) -> torch.dtype | None:
        return half_precision(device_of(self.module)) if self.recipe.mixed_precision else None

    @cached_property
    def _scaler(self) -> torch.GradScaler:
        """The scaler that enlarges the loss in float16, where small gradients would vanish."""
        return torch.GradScaler(device_of(self.module).type, enabled=self._half == torch.float16)

    @cached_property
    def _batch_loss(self) -> Callable[..., Tensor]:
        """The function that gives this process's loss on a batch, with a weight for its samples."""
        return in_parallel(
            self.module, lambda batch, weight: self._data_loss(batch) * weight + self._penalty()
        )

    def _data_loss(self, batch: object) -> Tensor:
        """Return the loss and the confidence penalty, summed over a batch."""
        device = device_of(self.module)
        with torch.autocast(device.type, self._half) if self._half else nullcontext():
            terms = terms_of(self.objective, self.module, batch)
        loss = -terms.log_likelihood.sum() if terms.loss is None else terms.loss
        if not self.recipe.cmp:
            return loss
        if terms.logits is None or terms.labels is None:
            raise InputError("The confidence penalty needs Terms with logits and labels.")
        penalty = confidence_penalty(terms.logits, terms.labels, self.recipe.cmp_form)
        return loss + self.recipe.cmp * penalty.sum()

    def _penalty(self) -> Tensor | float:
        return self.recipe.fisher * self.anchor.penalty() if self.recipe.fisher else 0.0

    @torch.no_grad()
    def _tune_loss(self, tune: Samples) -> float:
        """Return the mean loss on the tune data, plus the Fisher penalty.

        The penalty stands in for the loss at the earlier sites, whose data is not here.
        """
        self.module.eval()
        batches = tune.batches(np.random.default_rng(0))
        total = torch.zeros((), dtype=torch.float64)
        # Anything random in loading is the same in each epoch, so that the losses can be compared.
        with seeded(np.random.default_rng(0), device := device_of(self.module)):
            for batch in loaded(tune, rank_share(batches), device):
                total += self._data_loss(batch).cpu()
        all_reduce([loss := (total / len(tune)).float().to(device)])
        loss = loss + self._penalty()
        self.require_finite(loss)
        return float(loss)
