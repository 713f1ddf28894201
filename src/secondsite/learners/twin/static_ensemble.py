"""The static ensemble: a few small networks that predict the risk without the GRU's memory.

They read each variable through a piecewise linear encoding with fixed knots, which lets them learn
thresholds as a decision tree does.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn

from secondsite.learners.twin.blocks import Blocks
from secondsite.learners.twin.encoding import Inputs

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
    """Several networks with one hidden layer each. They are frozen except in their own training."""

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
