"""Encoders and transitions as a user would write them."""

import torch
from torch import nn


def mlp(inputs, state):
    return nn.Sequential(nn.Linear(inputs, 16), nn.Dropout(0.1), nn.GELU(), nn.Linear(16, state))


def lstm(inputs, memory):
    return nn.LSTM(inputs, memory, num_layers=2, batch_first=True)


class Transformer(nn.Module):
    """It has a scalar parameter, and a buffer that holds -inf."""

    def __init__(self, inputs, memory, heads=2, causal=True, gate=1.0):
        super().__init__()
        self.embed, self.gate = nn.Linear(inputs, memory), nn.Parameter(torch.tensor(gate))
        self.layer = nn.TransformerEncoderLayer(memory, heads, memory, batch_first=True)
        mask = nn.Transformer.generate_square_subsequent_mask(500)
        self.register_buffer("mask", mask if causal else torch.zeros_like(mask))

    def forward(self, x):
        steps, x = x.shape[1], self.embed(x)
        return x + self.gate * self.layer(x, self.mask[:steps, :steps])
