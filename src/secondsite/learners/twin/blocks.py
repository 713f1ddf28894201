"""A linear layer that can grow when a site brings new variables."""

import math

import torch
from torch import Tensor, nn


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
