"""The parts of the network that are not torch's: a linear layer that grows with new variables,
the static ensemble, and the features of the time between two visits.
"""

import math
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from secondsite.learners.twin.encoding import Inputs, compress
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
