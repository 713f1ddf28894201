"""Run an `nn.GRU` on the CPU with a compiled loop over time.

On the CPU, torch runs a dozen small operations for each step, and at the twin's sizes their
overhead makes `nn.GRU` the slower of the two. benchmarks/gru.py compares them with the same
weights, batches and threads, and docs/evidence/speed.md gives the figures. The parameters are
`nn.GRU`'s own, and the tests check that the outputs and gradients agree with it.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


def run_gru(gru: nn.GRU, inputs: Tensor) -> Tensor:
    """Return `gru(inputs)[0]` for a GRU of one layer, from (T, B, input) to (T, B, hidden).

    The compiled loop needs float32 on the CPU, and a hidden size that is a multiple of 4. In any
    other case `nn.GRU` does the work.
    """
    if inputs.device.type != "cpu" or inputs.dtype != torch.float32 or gru.hidden_size % 4:
        return gru(inputs)[0]
    w_input, w_memory, b_input, b_memory = gru.parameters()
    return _Recurrence.apply(nn.functional.linear(inputs, w_input, b_input), w_memory, b_memory)


class _Recurrence(torch.autograd.Function):
    """The recurrent part of the GRU, given the inputs' term for each gate as (T, B, 3 · hidden)."""

    @staticmethod
    def forward(ctx: Any, from_inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        from secondsite.learners.twin import gru_loops  # it imports Numba, which is slow to load

        steps, stays, size = len(from_inputs), from_inputs.shape[1], weight.shape[1]
        memory = from_inputs.new_zeros(steps + 1, stays, size)
        gates = from_inputs.new_empty(steps, stays, 4, size)
        gru_loops.forward(*_arrays(from_inputs, weight.T, bias, memory, gates))
        ctx.save_for_backward(weight, memory, gates)
        return memory[1:]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_memory: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        from secondsite.learners.twin import gru_loops

        weight, memory, gates = ctx.saved_tensors
        d_from_inputs, d_recurrent = weight.new_empty(2, *gates.shape[:2], len(weight))
        gru_loops.backward(*_arrays(d_memory, weight, memory, gates, d_from_inputs, d_recurrent))
        d_recurrent = d_recurrent.flatten(0, 1)
        return d_from_inputs, d_recurrent.T @ memory[:-1].flatten(0, 1), d_recurrent.sum(0)


def _arrays(*tensors: Tensor) -> list[np.ndarray]:
    return [tensor.detach().contiguous().numpy() for tensor in tensors]
