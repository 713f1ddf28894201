"""Turn raw measurements with gaps into the network's inputs. No step sees anything from later."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from secondsite.learners.variables import LINEAR_RANGE, MAX_SPREADS, Variable
from secondsite.parallel import kernel
from secondsite.sites.records.levels import category_numbers

CHANNELS = 4  # for each variable: its last value, whether it is fresh, how recent, its last change
RECENCY_STEPS = 12.0  # a value's recency falls to one half after this many steps
DECAYS = (0.5, 0.85, 0.98)  # the share of its past that each running mean keeps at a step
MAX_EXPONENT = math.asinh(MAX_SPREADS / LINEAR_RANGE)


@dataclass(frozen=True)
class Inputs:
    """What the network reads at a step, for M measured variables and A treatments.

    They hold all of the past that is needed to compute the next step's inputs. Until a variable has
    its first value, all its entries are 0.
    """

    last: Tensor  # (..., M) the latest value, scaled
    fresh: Tensor  # (..., M) 1 where it was measured at this step
    recency: Tensor  # (..., M) 1 when it is fresh, falling towards 0 as it ages
    change: Tensor  # (..., M) its change from the value before, in multiples of its usual change
    sums: Tensor  # (..., K, M) the sum of `last` over the steps so far, under each of the K DECAYS
    counts: Tensor  # (..., K, M) the number of those steps, under the same decay
    doses: Tensor  # (..., A) given since the step before, scaled; 0 where not given

    def stacked(self) -> Tensor:
        """Return the inputs of the encoder, with shape (..., CHANNELS · M)."""
        return torch.cat([self.last, self.fresh, self.recency, self.change], dim=-1)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Inputs":
        """Return these inputs with `function` applied to each tensor."""
        return Inputs(**{name: function(tensor) for name, tensor in vars(self).items()})


class Scaling(nn.Module):
    """The fields of a twin's variables as tensors, and the conversions that use them.

    A tensor has shape (M,) unless it is marked otherwise, and `Variable` explains those that share
    its names. They are rebuilt from the variables, and are not stored with the weights.
    """

    measured: Tensor  # (M,) the positions of the measurements among all the variables
    given: Tensor  # (A,) the positions of the treatments
    centre: Tensor
    spread: Tensor  # infinite for a variable that never varied, so that its standard value is 0
    in_use: Tensor  # whether any training stay has measured it
    dynamic: Tensor
    sparse: Tensor  # whether it changes but is seldom measured, like most laboratory tests
    steady: Tensor  # 1 for a variable that is fixed within a stay, or runs like a clock
    drift: Tensor
    tick: Tensor
    frequency: Tensor
    range: Tensor  # (2, M) the lowest and the highest plausible value
    dose: Tensor  # (A,) the usual dose; infinite for a treatment that was never given
    dose_range: Tensor  # (2, A) the lowest and the highest dose in training
    dose_rate: Tensor  # (A,) the share of the steps at which it was given
    runs: Tensor  # (A,) whether it runs on from step to step, as an infusion does
    dose_stops: Tensor  # (A,) the share of the steps after which one that runs is stopped
    dose_drift: Tensor  # (A,) the usual change in the scaled dose of one that runs
    rivals: Tensor  # (A, A) 1 on the diagonal, and for two levels of the same category
    decays: Tensor  # (K, 1)

    def __init__(self, variables: Sequence[Variable]) -> None:
        super().__init__()
        measured = [v for v in variables if not v.treatment]
        given = [v for v in variables if v.treatment]
        choices = category_numbers(v.name for v in given)
        buffers = {
            "measured": ([i for i, v in enumerate(variables) if not v.treatment], torch.int64),
            "given": ([i for i, v in enumerate(variables) if v.treatment], torch.int64),
            "centre": ([v.centre for v in measured], torch.float32),
            "spread": ([v.spread or torch.inf for v in measured], torch.float32),
            "in_use": ([v.stays > 0 for v in measured], torch.bool),
            "dynamic": ([v.dynamic for v in measured], torch.bool),
            "sparse": ([v.dynamic and not v.vital for v in measured], torch.bool),
            "steady": ([v.spread > 0 and not v.dynamic for v in measured], torch.float32),
            "drift": ([v.drift for v in measured], torch.float32),
            "tick": ([v.tick for v in measured], torch.float32),
            "frequency": ([v.frequency for v in measured], torch.float32),
            "range": ([[v.plausible[end] for v in measured] for end in (0, 1)], torch.float32),
            "dose": ([v.spread or torch.inf for v in given], torch.float32),
            "dose_range": ([[v.low for v in given], [v.high for v in given]], torch.float32),
            "dose_rate": ([v.frequency for v in given], torch.float32),
            "runs": ([v.stops is not None for v in given], torch.bool),
            "dose_stops": ([v.stops or 0.0 for v in given], torch.float32),
            "dose_drift": ([v.drift for v in given], torch.float32),
            "rivals": (np.equal.outer(choices, choices), torch.float32),
            "decays": ([[decay] for decay in DECAYS], torch.float32),
        }
        for name, (content, dtype) in buffers.items():
            self.register_buffer(name, torch.tensor(content, dtype=dtype), persistent=False)

    def standard(self, raw: Tensor) -> Tensor:
        """Convert measurements (..., M) to spreads from the centre. A missing one becomes 0."""
        return _bounded((raw - self.centre) / self.spread)

    def scale(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scaled measurements in raw rows (..., V), and which of them are present.

        Both have shape (..., M). A missing measurement is 0.
        """
        raw = values if not len(self.given) else values[..., self.measured]
        return compress(self.standard(raw)), ~raw.isnan() & self.in_use

    @property
    def unit(self) -> Tensor:
        """The size (M,) of one spread in each variable's own units, or 0 if it never varied."""
        return self.spread.nan_to_num(posinf=0.0)

    def in_units(self, standard: Tensor) -> Tensor:
        """Convert standard values (..., M) back to their own units."""
        return self.centre + self.unit * standard

    def scale_doses(self, doses: Tensor) -> Tensor:
        """Scale doses (..., A) that are in their own units. A missing dose counts as not given."""
        return compress(_bounded(doses / self.dose))

    def scale_plan(self, doses: Tensor) -> Tensor:
        """Scale a plan's doses. Here a missing dose stands for usual care, so it stays missing."""
        return torch.where(doses.isnan(), doses, self.scale_doses(doses))

    def doses_in_units(self, scaled: Tensor) -> Tensor:
        """Convert scaled doses (..., A) back to their own units."""
        return expand(scaled) * self.dose.nan_to_num(posinf=0.0)

    def inputs(self, scaled: Tensor, seen: Tensor, doses: Tensor) -> Inputs:
        """Return the inputs for T steps of B stays, carrying forward the values that are `seen`.

        The doses in a row act after that row, so they are part of the next step's inputs.
        """
        given = scaled, seen, self.steady, self.dynamic / self.drift, self.decays[:, 0]
        carried = carry(RECENCY_STEPS, *(tensor.cpu().contiguous().numpy() for tensor in given))
        (last, fresh, recency, change), (sums, counts) = (
            torch.from_numpy(array).to(scaled.device) for array in carried
        )
        before = torch.cat([torch.zeros_like(doses[:1]), doses[:-1]])
        return Inputs(last, fresh, recency, change, sums, counts, before)

    def following(self, before: Inputs, doses: Tensor, scaled: Tensor, seen: Tensor) -> Inputs:
        """Return the inputs one step after `before`, once `doses` were given and values `seen`."""
        fresh, earlier = seen.to(scaled.dtype), before.recency.sign()
        ever = torch.maximum(fresh, earlier)
        last = before.last + fresh * (scaled - before.last)
        change = (last - before.last) * earlier * (self.dynamic / self.drift)
        renewed = torch.maximum(fresh, ever * self.steady)
        aged = RECENCY_STEPS * before.recency / (RECENCY_STEPS + before.recency)
        return Inputs(
            last=last,
            fresh=renewed,
            recency=torch.maximum(aged, renewed),
            change=before.change + fresh * (change - before.change),
            sums=torch.addcmul(last.unsqueeze(-2), self.decays, before.sums),
            counts=torch.addcmul(ever.unsqueeze(-2), self.decays, before.counts),
            doses=doses,
        )


def _bounded(spreads: Tensor) -> Tensor:
    return spreads.nan_to_num(0.0).clamp(-MAX_SPREADS, MAX_SPREADS)


def compress(spreads: Tensor) -> Tensor:
    """Apply a scaled asinh, which is linear near 0 and like a logarithm far from it.

    It is written out in operations that torch vectorises.
    """
    return _Compress.apply(spreads) if spreads.requires_grad else _Compress.forward(spreads)


class _Compress(torch.autograd.Function):
    """`compress` with its own derivative, which is cheaper than autograd's and right at 0."""

    @staticmethod
    def forward(spreads: Tensor) -> Tensor:
        size = spreads.abs() / LINEAR_RANGE
        return LINEAR_RANGE * torch.log(size + torch.sqrt(size * size + 1)) * spreads.sign()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient / stretch(*ctx.saved_tensors)


def expand(scaled: Tensor) -> Tensor:
    """Undo `compress`."""
    grown = (scaled / LINEAR_RANGE).clamp(-MAX_EXPONENT, MAX_EXPONENT).exp()
    return (grown - grown.reciprocal()) * (LINEAR_RANGE / 2)


def stretch(spreads: Tensor) -> Tensor:
    """Return the slope of `expand` at this standard value: the spreads in one scaled unit."""
    return torch.sqrt(1 + (spreads / LINEAR_RANGE).square())


@kernel
def carry(
    recency_steps: float,
    scaled: np.ndarray,
    seen: np.ndarray,
    steady: np.ndarray,
    per_change: np.ndarray,
    decays: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the network's inputs, from the `scaled` values (T, B, M) where they were `seen`.

    This compiled loop equals `Scaling.following` applied step by step. It needs no gradient.

    The first array (4, T, B, M) holds the last value, freshness, recency and change. The second (2,
    T, B, K, M) holds the sums and counts of the running means, for each of the K `decays`. `steady`
    (M,) is 1 for a variable such as age, which does not go stale, and `per_change` (M,) converts a
    change to multiples of the variable's usual change.
    """
    steps, stays, size = scaled.shape
    channels = np.empty((4, steps, stays, size), scaled.dtype)
    fading = np.empty((2, steps, stays, len(decays), size), scaled.dtype)
    zero, one, span = np.array([0, 1, recency_steps], scaled.dtype)
    for b in range(stays):
        last, ever, since, change = np.zeros((4, size), scaled.dtype)
        sums, counts = np.zeros((2, len(decays), size), scaled.dtype)
        for t in range(steps):
            for j in range(size):
                if seen[t, b, j]:
                    change[j] = (scaled[t, b, j] - last[j]) * ever[j] * per_change[j]
                    last[j], ever[j], since[j] = scaled[t, b, j], one, zero
            for j in range(size):
                # A steady variable stays fresh, whether or not the data repeats it in every row.
                since[j] *= one - steady[j]
                channels[0, t, b, j] = last[j]
                channels[1, t, b, j] = ever[j] if since[j] == zero else zero
                channels[2, t, b, j] = ever[j] * span / (span + since[j])
                channels[3, t, b, j] = change[j]
                since[j] += one
            for k, decay in enumerate(decays):
                for j in range(size):
                    fading[0, t, b, k, j] = sums[k, j] = last[j] + decay * sums[k, j]
                    fading[1, t, b, k, j] = counts[k, j] = ever[j] + decay * counts[k, j]
    return channels, fading
