"""`nn.GRU` with its loop over time compiled, for the CPU.

There torch runs a dozen small operations for each step, and their overhead is most of an epoch
(benchmarks/epoch.py). The parameters and results are `nn.GRU`'s, which the tests compare with.
"""

from typing import Any

import numpy as np
import torch
from numba import njit
from torch import Tensor, nn

_kernel = njit(cache=True, fastmath={"contract", "arcp", "nsz"}, error_model="numpy", nogil=True)
f32 = np.float32


def run_gru(gru: nn.GRU, inputs: Tensor) -> Tensor:
    """`gru(inputs)[0]` for one layer: (T, B, input) to (T, B, H)."""
    if inputs.device.type != "cpu" or inputs.dtype != torch.float32 or gru.hidden_size % 4:
        return gru(inputs)[0]
    w_input, w_memory, b_input, b_memory = gru.parameters()
    return _Recurrence.apply(nn.functional.linear(inputs, w_input, b_input), w_memory, b_memory)


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, driven: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        steps, stays, size = len(driven), driven.shape[1], weight.shape[1]
        memory = driven.new_zeros(steps + 1, stays, size)
        gates = driven.new_empty(steps, stays, 4, size)
        _forward(*_arrays(driven, weight.T, bias, memory, gates))
        ctx.save_for_backward(weight, memory, gates)
        return memory[1:]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_memory: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        weight, memory, gates = ctx.saved_tensors
        d_driven, d_recurrent = weight.new_empty(2, *gates.shape[:2], len(weight))
        _backward(*_arrays(d_memory, weight, memory, gates, d_driven, d_recurrent))
        d_recurrent = d_recurrent.flatten(0, 1)
        return d_driven, d_recurrent.T @ memory[:-1].flatten(0, 1), d_recurrent.sum(0)


def _arrays(*tensors: Tensor) -> list[np.ndarray]:
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


@_kernel
def _tanh(x: np.float32) -> np.float32:
    """Lambert's continued fraction for half the angle, doubled. Unlike libm's, it vectorises."""
    u = min(max(x * f32(0.5), f32(-5)), f32(5))
    v = u * u
    p = u * (f32(135135) + v * (f32(17325) + v * (f32(378) + v)))
    q = f32(135135) + v * (f32(62370) + v * (f32(3150) + v * f32(28)))
    return f32(2) * p * q / (p * p + q * q)


@_kernel
def _sigmoid(x: np.float32) -> np.float32:
    return f32(0.5) + f32(0.5) * _tanh(f32(0.5) * x)


@_kernel
def _add_product(out: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
    """out += left @ right, two rows and four terms at a time so that each load is used twice."""
    spare = np.zeros(out.shape[1], f32)
    for i in range(0, len(left), 2):
        paired = i + 1 < len(left)
        a, b = left[i], left[i + paired]
        first, second = out[i], out[i + 1] if paired else spare
        for k in range(0, len(right), 4):
            a0, a1, a2, a3 = a[k], a[k + 1], a[k + 2], a[k + 3]
            b0, b1, b2, b3 = b[k], b[k + 1], b[k + 2], b[k + 3]
            for j in range(len(first)):
                r0, r1, r2, r3 = right[k, j], right[k + 1, j], right[k + 2, j], right[k + 3, j]
                first[j] = first[j] + a0 * r0 + a1 * r1 + a2 * r2 + a3 * r3
                second[j] = second[j] + b0 * r0 + b1 * r1 + b2 * r2 + b3 * r3


@_kernel
def _forward(
    driven: np.ndarray, weight: np.ndarray, bias: np.ndarray, memory: np.ndarray, gates: np.ndarray
) -> None:
    steps, stays, _, size = gates.shape
    recurrent = np.empty((stays, 3 * size), f32)
    for t in range(steps):
        for b in range(stays):
            for j in range(3 * size):
                recurrent[b, j] = bias[j]
        _add_product(recurrent, memory[t], weight)
        for b in range(stays):
            x, u, before, after = driven[t, b], recurrent[b], memory[t, b], memory[t + 1, b]
            reset, keep, new, recalled = (
                gates[t, b, 0],
                gates[t, b, 1],
                gates[t, b, 2],
                gates[t, b, 3],
            )
            x_keep, x_new, u_keep, u_new = x[size:], x[2 * size :], u[size:], u[2 * size :]
            for j in range(size):
                reset[j] = _sigmoid(x[j] + u[j])
            for j in range(size):
                keep[j] = _sigmoid(x_keep[j] + u_keep[j])
            for j in range(size):
                recalled[j] = u_new[j]
                new[j] = _tanh(x_new[j] + reset[j] * u_new[j])
            for j in range(size):
                after[j] = new[j] + keep[j] * (before[j] - new[j])


@_kernel
def _backward(
    d_memory: np.ndarray,
    weight: np.ndarray,
    memory: np.ndarray,
    gates: np.ndarray,
    d_driven: np.ndarray,
    d_recurrent: np.ndarray,
) -> None:
    steps, stays, _, size = gates.shape
    carried, one = np.zeros((stays, size), f32), f32(1)
    for t in range(steps - 1, -1, -1):
        for b in range(stays):
            reset, keep, new, recalled = (
                gates[t, b, 0],
                gates[t, b, 1],
                gates[t, b, 2],
                gates[t, b, 3],
            )
            d, before, arriving = carried[b], memory[t, b], d_memory[t, b]
            dx, du = d_driven[t, b], d_recurrent[t, b]
            d_keep, d_new, d_recalled = dx[size:], dx[2 * size :], du[2 * size :]
            for j in range(size):
                d[j] += arriving[j]
                d_new[j] = d[j] * (one - keep[j]) * (one - new[j] * new[j])
            for j in range(size):
                d_keep[j] = d[j] * (before[j] - new[j]) * keep[j] * (one - keep[j])
            for j in range(size):
                dx[j] = d_new[j] * recalled[j] * reset[j] * (one - reset[j])
            for j in range(size):
                d_recalled[j] = d_new[j] * reset[j]
                d[j] *= keep[j]
            for j in range(2 * size):
                du[j] = dx[j]
        _add_product(carried, d_recurrent[t], weight)
