"""The panel: a few small networks that judge the risk from the present values, with no memory.

They read each variable cut at fixed knots, which gives them a tree's thresholds.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn

from secondsite.models.twin.blocks import Blocks
from secondsite.models.twin.encoding import Inputs

KNOTS = (-4.0, -2.0, -1.0, 0.0, 1.0, 2.0, 4.0)  # in scaled units
READINGS = 2 * (len(KNOTS) - 1) + 1  # for each variable: the pieces of two values, and how recent
MEMBER_WIDTH = 32
DROPOUT = 0.4


def ensemble_inputs(inputs: Inputs) -> Tensor:
    """(..., 3, M) each variable's last value, its middle running mean, and how recent it is."""
    running = inputs.sums[..., 1, :] / inputs.counts[..., 1, :].clamp(min=1)
    return torch.stack([inputs.last, running, inputs.recency], dim=-2)


class StaticEnsemble(nn.Module):
    """Its weights are frozen except during its own training."""

    def __init__(self, members: int, measured: int) -> None:
        super().__init__()
        self.hidden = Blocks((members, MEMBER_WIDTH), (READINGS, measured))
        self.weight = nn.Parameter(torch.zeros(members, MEMBER_WIDTH))
        self.bias = nn.Parameter(torch.zeros(members))
        self.requires_grad_(False)

    def forward(self, view: Tensor) -> Tensor:
        """(..., members) their logits."""
        hidden = self.hidden(pieces(view)).relu().unflatten(-1, self.weight.shape)
        hidden = nn.functional.dropout(hidden, DROPOUT, self.training)
        return (hidden * self.weight).sum(-1) + self.bias


def pieces(view: Tensor) -> Tensor:
    """(..., READINGS · M) how far each value has come from 0 through each span between knots."""
    values, parts = view[..., :2, :].flatten(-2), []
    for low, high in pairwise(KNOTS):
        start = min(low, high, key=abs)
        parts.append(values.clamp(low, high).sub_(start).mul_(1 / (high - low)))
    return torch.cat([*parts, view[..., 2, :]], dim=-1)
