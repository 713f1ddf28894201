"""A linear layer that can take on new variables."""

import math

import torch
from torch import Tensor, nn


class Blocks(nn.Module):
    """A linear layer with several entries for each variable. They have an axis of their own, so
    that a new variable extends each block at its end."""

    def __init__(self, outputs: tuple[int, ...], inputs: tuple[int, ...], gain: float = 1) -> None:
        super().__init__()
        bound = gain / math.sqrt(math.prod(inputs))
        self.weight = nn.Parameter(torch.empty(*outputs, *inputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(outputs).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.view(self.bias.numel(), x.shape[-1])
        return nn.functional.linear(x, weight, self.bias.flatten())
