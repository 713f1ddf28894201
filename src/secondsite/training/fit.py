"""Fit a module at one site: epochs, averaged weights and early stopping."""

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
from secondsite.storage.checkpoints import EpochFile
from secondsite.training.confidence import confidence_penalty
from secondsite.training.devices import device_of, half_precision, seeded
from secondsite.training.epoch_state import EpochState, State, state_of
from secondsite.training.fisher import AnchorPenalty
from secondsite.training.objective import Objective, Samples, terms_of
from secondsite.training.ranks import (
    all_reduce,
    broadcast,
    in_parallel,
    on_first_rank,
    own_part,
    rank,
    rank_count,
)
from secondsite.training.recipe import Recipe


@dataclass(frozen=True)
class SiteFit:
    name: str
    module: nn.Module
    objective: Objective
    recipe: Recipe
    spring: AnchorPenalty

    def run(
        self,
        train: Samples,
        tune: Samples,
        rng: np.random.Generator,
        *,
        may_stay: bool,
        checkpoint: EpochFile | None = None,
    ) -> tuple[int, int]:
        """Leave the module at its best epoch. Return the epochs run and the one kept.

        With `may_stay`, the incoming weights compete as epoch 0, so that a site with little to
        teach changes nothing.
        """
        recipe, module, streams = self.recipe, self.module, rng.spawn(self.recipe.epochs)
        broadcast(module.state_dict().values())
        judged = bool(len(tune) and recipe.patience)
        now = EpochState(
            module, self.optimiser(), self._scaler, state_of(module), state_of(module), math.inf
        )
        if checkpoint and (file := on_first_rank(checkpoint.read)):
            now.restore(file)
        elif may_stay and judged:
            now.lowest = self._tune_loss(tune)
        with progress(f"Training at {self.name}", recipe.epochs - now.epoch) as advance:
            while now.epoch < recipe.epochs and now.epoch - now.kept < max(1, recipe.patience):
                stream, now.epoch = streams[now.epoch], now.epoch + 1
                with seeded(stream, device_of(module), rank()):
                    self.epoch(train, now.optimiser, now.average, stream, advance)
                # Batch statistics are all that differs between processes.
                broadcast([*module.state_dict().values(), *now.average.values()])
                current = state_of(module)
                module.load_state_dict(now.average)
                loss = self._tune_loss(tune) if judged else -now.epoch
                if loss < now.lowest:
                    now.best, now.kept, now.lowest = state_of(module), now.epoch, loss
                module.load_state_dict(current)
                if checkpoint and rank() == 0:
                    checkpoint.write_if_due(now.to_file)
        module.load_state_dict(now.best)
        module.zero_grad()
        module.eval()
        return now.epoch, now.kept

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
        average: State,
        rng: np.random.Generator,
        advance: Callable[[float], None],
    ) -> None:
        """One pass over the training samples, which also moves `average` towards the weights."""
        self.module.train()
        batches, weights = train.batches(rng), self.module.state_dict()
        pull = 1 / max(1.0, self.recipe.averaging * len(batches))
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
                    mean.lerp_(weights[name], pull)
                else:
                    mean.copy_(weights[name])
            advance(1 / len(batches))
        self.require_finite(*self.module.parameters())

    def require_finite(self, *tensors: Tensor) -> None:
        """All processes stop together."""
        faults = torch.stack([~tensor.isfinite().all() for tensor in tensors]).sum()
        all_reduce([faults])
        if faults:
            raise InputError(
                f"The loss or its gradient is not finite at {self.name}, so training stopped. "
                "Look for extreme values there, or lower the weights --fisher and --cmp."
            )

    @cached_property
    def _half(self) -> torch.dtype | None:
        return half_precision(device_of(self.module)) if self.recipe.mixed_precision else None

    @cached_property
    def _scaler(self) -> torch.GradScaler:
        """Small gradients vanish in float16 unless the loss is scaled up."""
        return torch.GradScaler(device_of(self.module).type, enabled=self._half == torch.float16)

    @cached_property
    def _batch_loss(self) -> Callable[..., Tensor]:
        """Processes share out each batch, so that their mean gradient is that of one process."""

        def loss(train: Samples, indices: np.ndarray, weight: float) -> Tensor:
            if not len(own := own_part(indices)):
                own, weight = indices[:1], 0.0
            return self._data_loss(train, own) * (weight * rank_count()) + self._penalty()

        return in_parallel(self.module, loss)

    def _data_loss(self, samples: Samples, indices: np.ndarray) -> Tensor:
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
        return self.recipe.fisher * self.spring.penalty() if self.recipe.fisher else 0.0

    @torch.no_grad()
    def _tune_loss(self, tune: Samples) -> float:
        """The training objective on tune data. Its anchor term speaks for the earlier sites."""
        self.module.eval()
        batches = tune.batches(np.random.default_rng(0))
        total = torch.zeros((), dtype=torch.float64)
        for indices in own_part(batches):
            total += self._data_loss(tune, indices).cpu()
        all_reduce([loss := (total / len(tune)).float().to(device_of(self.module))])
        loss = loss + self._penalty()
        self.require_finite(loss)
        return float(loss)
