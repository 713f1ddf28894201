"""Train a module at one site, with averaged weights and early stopping."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from secondsite.errors import InputError
from secondsite.progress import progress
from secondsite.ranks import on_first_rank, rank, rank_count
from secondsite.storage.checkpoints import EpochFile
from secondsite.training.confidence import confidence_penalty
from secondsite.training.devices import device_of, half_precision, seeded
from secondsite.training.epoch_state import EpochState, StateDict, state_of
from secondsite.training.fisher import AnchorPenalty
from secondsite.training.objective import Objective, Samples, terms_of
from secondsite.training.ranks import all_reduce, broadcast, in_parallel, own_part
from secondsite.training.recipe import Recipe


@dataclass(frozen=True)
class SiteFit:
    """The training of one module at one site, whose name appears in messages."""

    name: str
    module: nn.Module
    objective: Objective
    recipe: Recipe
    anchor: AnchorPenalty

    def run(
        self,
        train: Samples,
        tune: Samples,
        rng: np.random.Generator,
        *,
        keep_incoming: bool,
        checkpoint: EpochFile | None = None,
    ) -> tuple[int, int]:
        """Train the module, and leave it with the weights of its best epoch.

        Return the number of epochs that ran, and the epoch that was kept. Without early stopping,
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
                    self.epoch(train, state.optimiser, state.average, stream, advance)
                # Batch statistics are all that differs between processes.
                broadcast([*module.state_dict().values(), *state.average.values()])
                current = state_of(module)
                module.load_state_dict(state.average)
                loss = self._tune_loss(tune) if early_stopping else -state.epoch
                if loss < state.lowest:
                    state.best, state.kept, state.lowest = state_of(module), state.epoch, loss
                module.load_state_dict(current)
                del current  # or this copy would stay in memory for the whole next epoch
                if checkpoint and rank() == 0:
                    checkpoint.write_if_due(state.to_file)
        module.load_state_dict(state.best)
        module.zero_grad()
        module.eval()
        return state.epoch, state.kept

    def optimiser(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(
            [parameter for parameter in self.module.parameters() if parameter.requires_grad],
            lr=self.recipe.learning_rate,
            weight_decay=self.recipe.weight_decay,
            fused=True,
        )

    def epoch(
        self,
        train: Samples,
        optimiser: torch.optim.Optimizer,
        average: StateDict,
        rng: np.random.Generator,
        advance: Callable[[float], None],
    ) -> None:
        """Make one pass over the training samples, and move `average` towards the weights.

        `advance` is told of each share of the epoch that is done.
        """
        self.module.train()
        batches, weights = train.batches(rng), self.module.state_dict()
        rate = 1 / max(1.0, self.recipe.averaging * len(batches))
        for indices in batches:
            # Dividing by the mean batch size gives each sample the same weight in any batch.
            loss = self._batch_loss(train, indices, len(batches) / len(train))
            self.require_finite(loss)
            optimiser.zero_grad()
            self._scaler.scale(loss).backward()
            self._scaler.step(optimiser)
            self._scaler.update()
            for name, mean in average.items():
                if mean.is_floating_point():
                    mean.lerp_(weights[name], rate)
                else:
                    mean.copy_(weights[name])
            advance(1 / len(batches))
        self.require_finite(*self.module.parameters())

    def require_finite(self, *tensors: Tensor) -> None:
        """Stop every process if any of them has a value that is not finite."""
        not_finite = torch.stack([~tensor.isfinite().all() for tensor in tensors]).sum()
        all_reduce([not_finite])
        if not_finite:
            raise InputError(
                f"The loss or its gradient is not finite at {self.name}, so training stopped. "
                "Look for extreme values there, or lower the weights `fisher` and `cmp`."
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
        """The function that gives this process's loss on a batch.

        The processes split each batch, so that their mean gradient equals that of a single process.
        One with no samples still runs the model, with a weight of 0, because the others wait for
        its gradient.
        """

        def loss(train: Samples, indices: np.ndarray, weight: float) -> Tensor:
            if not len(own := own_part(indices)):
                own, weight = indices[:1], 0.0
            return self._data_loss(train, own) * (weight * rank_count()) + self._penalty()

        return in_parallel(self.module, loss)

    def _data_loss(self, samples: Samples, indices: np.ndarray) -> Tensor:
        """Return the loss and the confidence penalty, summed over these samples."""
        device = device_of(self.module)
        with torch.autocast(device.type, self._half) if self._half else nullcontext():
            terms = terms_of(self.objective, self.module, samples.load(indices, device))
        loss = -terms.log_likelihood.sum() if terms.loss is None else terms.loss
        if not self.recipe.cmp:
            return loss
        if terms.logits is None or terms.labels is None:
            raise ValueError("The confidence penalty needs Terms with logits and labels.")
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
        for indices in own_part(batches):
            total += self._data_loss(tune, indices).cpu()
        all_reduce([loss := (total / len(tune)).float().to(device_of(self.module))])
        loss = loss + self._penalty()
        self.require_finite(loss)
        return float(loss)
