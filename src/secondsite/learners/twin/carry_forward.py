"""Carry each variable's past forward through whole stays, in one compiled loop.

The result equals that of `Scaling.following` applied step by step. It needs no gradient.
"""

import numpy as np

from secondsite.parallel import kernel


@kernel
def carry(
    recency_steps: float,
    scaled: np.ndarray,
    seen: np.ndarray,
    steady: np.ndarray,
    per_change: np.ndarray,
    decays: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the network's inputs, from the `scaled` values (T, B, M) where they were `seen`.

    The first array (4, T, B, M) holds the last value, freshness, recency and change. The second (2,
    T, B, K, M) holds the sums and counts of the running means, for each of the K `decays`. `steady`
    (M,) is 1 for a variable such as age, which does not go stale, and `per_change` (M,) converts a
    change to multiples of the variable's usual change.
    """
    steps, stays, size = scaled.shape
    channels = np.empty((4, steps, stays, size), scaled.dtype)
    fading = np.empty((2, steps, stays, len(decays), size), scaled.dtype)
    zero, one, span = np.array([0, 1, recency_steps], scaled.dtype)
    for b in range(stays):
        last, ever, since, change = np.zeros((4, size), scaled.dtype)
        sums, counts = np.zeros((2, len(decays), size), scaled.dtype)
        for t in range(steps):
            for j in range(size):
                if seen[t, b, j]:
                    change[j] = (scaled[t, b, j] - last[j]) * ever[j] * per_change[j]
                    last[j], ever[j], since[j] = scaled[t, b, j], one, zero
            for j in range(size):
                # A steady variable stays fresh, whether or not the data repeats it in every row.
                since[j] *= one - steady[j]
                channels[0, t, b, j] = last[j]
                channels[1, t, b, j] = ever[j] if since[j] == zero else zero
                channels[2, t, b, j] = ever[j] * span / (span + since[j])
                channels[3, t, b, j] = change[j]
                since[j] += one
            for k, decay in enumerate(decays):
                for j in range(size):
                    fading[0, t, b, k, j] = sums[k, j] = last[j] + decay * sums[k, j]
                    fading[1, t, b, k, j] = counts[k, j] = ever[j] + decay * counts[k, j]
    return channels, fading
