"""The parts of the network that are not torch's: a linear layer that grows with new variables,
the static ensemble, the features of the time between two visits, and the predicted distributions.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from secondsite.learners.twin.encoding import Inputs, compress, expand
from secondsite.learners.twin.settings import MAX_HORIZON


class Blocks(nn.Module):
    """A linear layer whose inputs or outputs come in blocks, each with one entry for each variable.

    The weight keeps the variables on an axis of their own, so a new variable extends every block at
    its end. `outputs` and `inputs` are the shapes before flattening, and `gain` scales the initial
    weights.
    """

    def __init__(self, outputs: tuple[int, ...], inputs: tuple[int, ...], gain: float = 1) -> None:
        super().__init__()
        bound = gain / math.sqrt(math.prod(inputs))
        self.weight = nn.Parameter(torch.empty(*outputs, *inputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(outputs).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        if not self.bias.numel():  # on an Apple GPU, an empty layer's gradient can be garbage
            return x.new_zeros(*x.shape[:-1], 0)
        weight = self.weight.view(self.bias.numel(), x.shape[-1])
        return nn.functional.linear(x, weight, self.bias.flatten())


def gru_memory(gru: nn.GRU, inputs: Tensor) -> Tensor:
    """Return the GRU's memory after each of the steps `inputs` (T, B, ·)."""
    if not (inputs.is_cpu and inputs.requires_grad):
        return gru(inputs)[0]
    from_inputs, from_memory, input_bias, memory_bias = gru.parameters()
    driven = nn.functional.linear(inputs, from_inputs, input_bias)
    return _Recurrence.apply(driven, from_memory, memory_bias)


class _Recurrence(torch.autograd.Function):
    """A GRU's loop over time with its own derivative, which is faster than torch's on a CPU.

    Autograd would record a dozen small operations at each step. Here all that does not depend on
    the later steps' gradient is computed for every step at once.
    """

    @staticmethod
    def forward(ctx: Any, driven: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        size, turned = weight.shape[1], weight.T.contiguous()
        memory = driven.new_zeros(len(driven) + 1, driven.shape[1], size)
        gates, new = driven[..., : 2 * size] + bias[: 2 * size], torch.empty_like(memory[1:])
        recalled = bias[2 * size :].expand_as(new).clone()
        (reset, kept), (to_gates, to_new) = gates.chunk(2, -1), turned.split(2 * size, 1)
        before = memory[0]
        each = gates, reset, kept, recalled, driven[..., 2 * size :], new, memory[1:]
        for both, r, z, hidden, x, n, after in zip(*each, strict=True):
            both.addmm_(before, to_gates).sigmoid_()
            torch.addcmul(x, r, hidden.addmm_(before, to_new), out=n).tanh_()
            before = torch.lerp(n, before, z, out=after)
        ctx.save_for_backward(reset, kept, recalled, new, memory, weight)
        return memory[1:]

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, ...]:
        reset, kept, recalled, new, memory, weight = ctx.saved_tensors
        before, of_new = memory[:-1], (1 - kept) * (1 - new * new)
        of_recalled, of_kept = of_new * reset, (memory[1:] - new) * (1 - kept)
        slopes = torch.stack([of_recalled * recalled * (1 - reset), of_kept, of_recalled], dim=2)
        total = torch.cat([torch.zeros_like(outer[:1]), outer])
        each = slopes, slopes.flatten(2), kept, total[1:], total[1:, :, None], total[:-1]
        for slope, flat, z, later, spread, earlier in reversed(list(zip(*each, strict=True))):
            slope.mul_(spread)
            earlier.addcmul_(later, z).addmm_(flat, weight)
        hidden = slopes.flatten(2).flatten(0, 1)
        of_weight, of_bias = hidden.T @ before.flatten(0, 1), hidden.sum(0)
        slopes[:, :, 2] = of_new * total[1:]
        return slopes.flatten(2), of_weight, of_bias


KNOTS = (-4.0, -2.0, -1.0, 0.0, 1.0, 2.0, 4.0)  # in scaled units
# The last value and the running mean have a feature for each span between knots. Recency has one.
FEATURES_PER_VARIABLE = 2 * (len(KNOTS) - 1) + 1
MEMBER_WIDTH = 32
DROPOUT = 0.4


def ensemble_inputs(inputs: Inputs) -> Tensor:
    """Return each variable's last value, middle running mean and recency, as (..., 3, M)."""
    running = inputs.sums[..., 1, :] / inputs.counts[..., 1, :].clamp(min=1)
    return torch.stack([inputs.last, running, inputs.recency], dim=-2)


class StaticEnsemble(nn.Module):
    """A few small networks that predict the risk without the transition's memory.

    They read each variable through a piecewise linear encoding with fixed knots, which lets them
    learn thresholds as a decision tree does. They are frozen except in their own training.
    """

    def __init__(self, members: int, measured: int) -> None:
        super().__init__()
        self.hidden = Blocks((members, MEMBER_WIDTH), (FEATURES_PER_VARIABLE, measured))
        self.weight = nn.Parameter(torch.zeros(members, MEMBER_WIDTH))
        self.bias = nn.Parameter(torch.zeros(members))
        self.requires_grad_(False)

    def forward(self, inputs: Tensor) -> Tensor:
        """Return each member's logit (..., members), for the result of `ensemble_inputs`."""
        hidden = self.hidden(piecewise_linear(inputs)).relu().unflatten(-1, self.weight.shape)
        hidden = nn.functional.dropout(hidden, DROPOUT, self.training)
        return (hidden * self.weight).sum(-1) + self.bias


def piecewise_linear(inputs: Tensor) -> Tensor:
    """Return the piecewise linear encoding of the inputs, as (..., FEATURES_PER_VARIABLE · M).

    For each span between two knots, a feature is the signed share of that span which lies between 0
    and the value. Recency is passed on as it is.
    """
    values, parts = inputs[..., :2, :].flatten(-2), []
    for low, high in pairwise(KNOTS):
        start = min(low, high, key=abs)
        parts.append(values.clamp(low, high).sub_(start).mul_(1 / (high - low)))
    return torch.cat([*parts, inputs[..., 2, :]], dim=-1)


GAP_FEATURES = 2
SHORTEST, LONGEST = 1 / 16, 64.0  # in usual gaps; times beyond these count as these
MOST_SIMULATED_VISITS = 12  # on the way to one time ahead, so that a far one costs little more


def gap_ratio(hours: Tensor | None, usual: float, like: Tensor) -> Tensor:
    """Return (..., 1) gaps in multiples of the usual one, which a missing gap is taken to be."""
    if hours is None:
        return like.new_ones(*like.shape[:-1], 1)
    ratio = (hours.to(like) / usual).nan_to_num(1.0).clamp(max=LONGEST)
    return ratio[..., None].expand(*like.shape[:-1], 1)


def gap_features(ratio: Tensor) -> Tensor:
    """Return (..., GAP_FEATURES) inputs that are 0 at the usual gap."""
    return torch.cat([ratio.clamp(min=SHORTEST).log(), compress(ratio - 1)], dim=-1)


def gap_band(ratio: Tensor) -> Tensor:
    """Return which of MAX_HORIZON bands, of equal width on a log scale, each time ahead is in."""
    place = (ratio.nan_to_num(1.0).clamp(SHORTEST, LONGEST) / SHORTEST).log() / math.log(
        LONGEST / SHORTEST
    )
    return (place * (MAX_HORIZON - 1)).round().long()


def band_logs() -> np.ndarray:
    """Return the logarithm of the time ahead in the middle of each band."""
    return np.linspace(math.log(SHORTEST), math.log(LONGEST), MAX_HORIZON)


def visits_on_the_way(hours: np.ndarray, usual: float) -> np.ndarray:
    """Return the number of equal steps in which a path covers these times.

    Each step is at least the usual gap long, unless the whole time is shorter.
    """
    return np.clip(np.floor(hours / usual + 1e-6), 1, MOST_SIMULATED_VISITS).astype(np.int64)


LOG_SD_RANGE = 2.5  # the log of a predicted standard deviation stays within ± this


def bounded_log_sd(raw: Tensor) -> Tensor:
    """Return a log standard deviation that is bounded, to keep the loss finite.

    Without the bound, a value that can be predicted exactly would drive the loss to minus infinity.
    """
    return LOG_SD_RANGE * (2 * raw.sigmoid() - 1)


def bernoulli(logits: Tensor, happened: Tensor) -> Tensor:
    """Return the log-likelihood of each binary outcome."""
    return -binary_cross_entropy_with_logits(logits, happened.to(logits.dtype), reduction="none")


@dataclass(frozen=True)
class Gaussian:
    """A normal distribution for each element of a tensor."""

    mean: Tensor
    log_sd: Tensor

    def log_density(self, value: Tensor) -> Tensor:
        """Return the log density of each element, without its constant term."""
        return -0.5 * ((value - self.mean) * (-self.log_sd).exp()).square() - self.log_sd


@dataclass(frozen=True)
class Values:
    """The distribution of the next standard values (..., M).

    A value is `mean + stretch · expand(sd · z)` for a standard normal z. The noise is symmetric in
    a variable's own units, so `mean` is also the mean in those units. Its tails are heavy, so that
    an outlier does not dominate the loss.
    """

    mean: Tensor
    stretch: Tensor  # larger where the last value is extreme; 0 for a variable that is not forecast
    sd: Tensor
    known_width: Tensor | None = None  # if it was computed with the rest

    def value(self, z: Tensor) -> Tensor:
        """Return the value that the standard normal draw z gives."""
        return self.mean + self.stretch * expand(self.sd * z)

    def noise(self, value: Tensor) -> Tensor:
        """Return the z that gives this value."""
        return compress((value - self.mean) / self.stretch.clamp(min=1)) / self.sd

    def log_density(self, value: Tensor) -> Tensor:
        """Return the log density of the compressed error, without its constant term."""
        return -0.5 * self.noise(value).square() - self.sd.log()

    @property
    def width(self) -> Tensor:
        """The distance from the mean to the value at z = 1, about one standard deviation."""
        return self.stretch * expand(self.sd) if self.known_width is None else self.known_width


@dataclass(frozen=True)
class Care:
    """The distribution of usual care: whether each treatment (..., A) is given, and how much.

    Treatments that exclude each other, such as the levels of one category, are called rivals. They
    share one uniform draw, and each is given if the draw falls in its own span of (0, 1).
    """

    logit: Tensor
    dose: Gaussian
    lowest: Tensor  # (A,) the lowest dose in training; 0 for a treatment that was never given
    highest: Tensor  # (A,) the highest dose in training; also 0 if it was never given
    rivals: Tensor  # (A, A) 1 on the diagonal, and for two treatments that exclude each other
    running: Tensor | None = None  # any rate that is running, which may go on outside that range

    def log_density(self, doses: Tensor) -> Tensor:
        """Return the log-likelihood of the scaled doses, including the choice to give none."""
        given, varies = doses != 0, self.highest > self.lowest
        return bernoulli(self.logit, given) + self.dose.log_density(doses) * (given & varies)

    def doses(self, u: Tensor, z: Tensor) -> Tensor:
        """Return the doses for the uniform draws `u` and the standard normal draws `z`.

        A group of rivals uses the uniform draw of its first member.
        """
        start, share = self._spans()
        u, dose = u @ self._first_rivals(), self.dose.mean + self.dose.log_sd.exp() * z
        kept = dose.clamp(self.lowest, self.highest)
        if (running := self.running) is not None:
            wider = dose.clamp(running.minimum(self.lowest), running.maximum(self.highest))
            kept = torch.where(running != 0, wider, kept)
        return kept * ((start <= u) & (u < start + share))

    def span_of(self, doses: Tensor) -> tuple[Tensor, Tensor]:
        """Return the start and length of the span of draws that gives these treatments."""
        start, share = self._spans()
        given, any_given = (doses != 0).to(share), share @ self.rivals
        none = (given @ self.rivals) == 0
        return (
            torch.where(none, any_given, (given * start) @ self.rivals),
            torch.where(none, 1 - any_given, (given * share) @ self.rivals),
        )

    def _spans(self) -> tuple[Tensor, Tensor]:
        """Return the start and length of each treatment's span. No two rivals' overlap."""
        chance = self.logit.sigmoid()
        share = chance / (chance @ self.rivals).clamp(min=1)
        return share @ self.rivals.triu(1), share

    def _first_rivals(self) -> Tensor:
        """Return the matrix (A, A) that selects, for each treatment, the first of its rivals."""
        return self.rivals * (self.rivals.cumsum(0) == 1)

    def chance(self, doses: Tensor) -> Tensor:
        """Return the probability that usual care does something like this, for each treatment.

        For no dose, that is the probability of giving none. Otherwise it is the probability of a
        dose at least as far from the expected one, and 0 outside the range of training.
        """
        given = self.logit.sigmoid() * (self.highest != 0)
        z = (doses - self.dose.mean).abs() * (-self.dose.log_sd).exp()
        as_extreme = torch.where(self.highest > self.lowest, torch.erfc(z / 2**0.5), 1)
        seen = (doses - doses.clamp(self.lowest, self.highest)).abs() < 1e-4
        return torch.where(doses == 0, 1 - given, given * as_extreme * seen)
