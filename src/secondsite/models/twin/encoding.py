"""From raw, gappy measurements to the network's inputs. A step sees only itself and its past."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from secondsite.data.stays.stays import category
from secondsite.models.twin.carry_forward import carry
from secondsite.models.variables import LINEAR_RANGE, MAX_SPREADS, Variable

CHANNELS = 4  # for each variable: its last value, whether it is fresh, how recent, its last change
RECENCY_STEPS = 12.0
DECAYS = (0.5, 0.85, 0.98)  # for each step, of the running means
_MAX_EXPONENT = math.asinh(MAX_SPREADS / LINEAR_RANGE)


@dataclass(frozen=True)
class Inputs:
    """Of M measured variables and A treatments. A step's inputs are all that the next step's need
    of the past. Before a variable's first value, all its entries are 0."""

    last: Tensor  # (..., M) the latest value, scaled
    fresh: Tensor  # (..., M) 1 where it was measured at this step
    recency: Tensor  # (..., M) falls from 1 with the steps since
    change: Tensor  # (..., M) from the value before it, in usual changes
    sums: Tensor  # (..., K, M) of `last` over the steps so far, fading at each of the K DECAYS
    counts: Tensor  # (..., K, M) likewise of the steps
    doses: Tensor  # (..., A) given since the step before, scaled; 0 where not given

    def stacked(self) -> Tensor:
        """(..., CHANNELS · M), for the encoder."""
        return torch.cat([self.last, self.fresh, self.recency, self.change], dim=-1)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Inputs":
        return Inputs(**{name: function(tensor) for name, tensor in vars(self).items()})


class Scaling(nn.Module):
    """The scales of a twin's variables, as tensors. They are stored with the variables.

    A value is *standard* once it is in spreads from its centre, and *scaled* once compressed too.
    """

    measured: Tensor
    given: Tensor
    centre: Tensor
    spread: Tensor
    in_use: Tensor
    dynamic: Tensor
    sparse: Tensor
    steady: Tensor
    drift: Tensor
    tick: Tensor
    frequency: Tensor
    range: Tensor
    dose: Tensor
    dose_range: Tensor
    dose_rate: Tensor
    rivals: Tensor  # (A, A) 1 where two treatments are one, or levels of one category
    decays: Tensor

    def __init__(self, variables: Sequence[Variable]) -> None:
        super().__init__()
        measured = [v for v in variables if not v.treatment]
        given = [v for v in variables if v.treatment]
        choices = np.unique([category(v.name) for v in given], return_inverse=True)[1]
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
            "range": ([[v.low for v in measured], [v.high for v in measured]], torch.float32),
            "dose": ([v.spread or torch.inf for v in given], torch.float32),
            "dose_range": ([[v.low for v in given], [v.high for v in given]], torch.float32),
            "dose_rate": ([v.frequency for v in given], torch.float32),
            "rivals": (np.equal.outer(choices, choices), torch.float32),
            "decays": ([[decay] for decay in DECAYS], torch.float32),
        }
        for name, (content, dtype) in buffers.items():
            self.register_buffer(name, torch.tensor(content, dtype=dtype), persistent=False)

    def standard(self, raw: Tensor) -> Tensor:
        """Measurements (..., M) in their own units, as spreads from the centre; 0 where missing."""
        return _bounded((raw - self.centre) / self.spread)

    def scale(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Raw (..., V) to scaled measurements, 0 where missing, and their mask: (..., M)."""
        raw = values if not len(self.given) else values[..., self.measured]
        return compress(self.standard(raw)), ~raw.isnan() & self.in_use

    @property
    def unit(self) -> Tensor:
        """(M,) one spread in each variable's own units; 0 for one that never varied."""
        return self.spread.nan_to_num(posinf=0.0)

    def in_units(self, standard: Tensor) -> Tensor:
        return self.centre + self.unit * standard

    def scale_doses(self, doses: Tensor) -> Tensor:
        """(..., A) in their own units. A missing dose was not given."""
        return compress(_bounded(doses / self.dose))

    def scale_plan(self, doses: Tensor) -> Tensor:
        """The same where a missing dose stands for usual care, and stays missing."""
        return torch.where(doses.isnan(), doses, self.scale_doses(doses))

    def doses_in_units(self, scaled: Tensor) -> Tensor:
        return expand(scaled) * self.dose.nan_to_num(posinf=0.0)

    def inputs(self, scaled: Tensor, seen: Tensor, doses: Tensor) -> Inputs:
        """For T steps of B stays: carry forward those of the scaled measurements that are `seen`.
        A row's `doses` act after it."""
        given = scaled, seen, self.steady, self.dynamic / self.drift, self.decays[:, 0]
        carried = carry(RECENCY_STEPS, *(tensor.cpu().contiguous().numpy() for tensor in given))
        (last, fresh, recency, change), (sums, counts) = (
            torch.from_numpy(array).to(scaled.device) for array in carried
        )
        before = torch.cat([torch.zeros_like(doses[:1]), doses[:-1]])
        return Inputs(last, fresh, recency, change, sums, counts, before)

    def following(self, before: Inputs, doses: Tensor, scaled: Tensor, seen: Tensor) -> Inputs:
        """The same for one more step, after `doses` were given."""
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
    """Linear near 0 and like a logarithm far from it: asinh, in operations that are vectorised."""
    return _Compress.apply(spreads) if spreads.requires_grad else _Compress.forward(spreads)


class _Compress(torch.autograd.Function):
    """Its own derivative is cheaper than autograd's, and right at 0."""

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
    """The inverse of `compress`."""
    grown = (scaled / LINEAR_RANGE).clamp(-_MAX_EXPONENT, _MAX_EXPONENT).exp()
    return (grown - grown.reciprocal()) * (LINEAR_RANGE / 2)


def stretch(spreads: Tensor) -> Tensor:
    """The spreads in one scaled unit, at this standard value."""
    return torch.sqrt(1 + (spreads / LINEAR_RANGE).square())
