"""The GRU's loops over time, forward and backward, compiled by Numba.

The equations and the order of the gates are those of `nn.GRU`. Its update gate is called `keep`
here, and its recurrent term for the new gate, W_hn h + b_hn, is called `recalled`.
"""

from functools import partial

import numpy as np

from secondsite.parallel import compiled

# Unlike `parallel.kernel`, this allows fused multiply-adds and multiplying by a reciprocal.
# Other options may change the last bits of every twin's weights and risks.
_kernel = partial(compiled, fastmath={"contract", "arcp", "nsz"})
f32 = np.float32


@_kernel
def _tanh(x: np.float32) -> np.float32:
    """Approximate tanh with arithmetic that the compiler can vectorise, unlike the C library's.

    It takes Lambert's continued fraction at x / 2, and applies the double-angle formula.
    """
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
    """Add `left @ right` to `out`. The number of rows of `right` must be a multiple of 4.

    It takes two rows and four terms at a time, so that each value loaded is used twice.
    """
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
def forward(
    from_inputs: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,
    memory: np.ndarray,
    gates: np.ndarray,
) -> None:
    """Fill in `memory` (T + 1, B, hidden) from step 1 on, and `gates` (T, B, 4, hidden).

    `weight` is the transposed recurrent weight. The gates are kept for the backward pass.
    """
    steps, stays, _, size = gates.shape
    recurrent = np.empty((stays, 3 * size), f32)
    for t in range(steps):
        for b in range(stays):
            for j in range(3 * size):
                recurrent[b, j] = bias[j]
        _add_product(recurrent, memory[t], weight)
        for b in range(stays):
            x, u, before, after = from_inputs[t, b], recurrent[b], memory[t, b], memory[t + 1, b]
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
def backward(
    d_memory: np.ndarray,
    weight: np.ndarray,
    memory: np.ndarray,
    gates: np.ndarray,
    d_from_inputs: np.ndarray,
    d_recurrent: np.ndarray,
) -> None:
    """Fill in the gradients (T, B, 3 · hidden) of the gates' input terms and recurrent terms.

    `d_memory` (T, B, hidden) is the gradient of the loss with respect to each step's output.
    """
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
            d, before, d_output = carried[b], memory[t, b], d_memory[t, b]
            dx, du = d_from_inputs[t, b], d_recurrent[t, b]
            d_keep, d_new, d_recalled = dx[size:], dx[2 * size :], du[2 * size :]
            for j in range(size):
                d[j] += d_output[j]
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
