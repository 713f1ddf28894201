"""The chance in a rollout, drawn beforehand so that two plans can share it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from secondsite.models.twin.network import TwinNetwork


@dataclass(frozen=True)
class PathNoise:
    """For H steps, from O origins, of P paths. Axes of length 1 are shared."""

    values: Tensor  # (H, O, P, M) standard normal
    measuring: Tensor  # (H, O, P, M) uniform
    treating: Tensor  # (H, O, P, A) uniform
    dosing: Tensor  # (H, O, P, A) standard normal
    known: Tensor | None = None  # (H, O, 1, M) true where `values` was inferred from a record


def paired_draws(network: TwinNetwork, steps: int, origins: int) -> PathNoise:
    """For training, from torch's generator: two independent paths, and then both again with
    opposite noise."""
    measured, given = len(network.scaling.measured), len(network.scaling.given)
    shape, device = (steps, origins, 2), network.mask.device
    z, dosing = (torch.randn(*shape, size, device=device) for size in (measured, given))
    measuring, treating = (torch.rand(*shape, size, device=device) for size in (1, given))
    halves = (z, -z), (measuring, measuring), (treating, 1 - treating), (dosing, -dosing)
    return PathNoise(*(torch.cat(pair, dim=2) for pair in halves))


def shared_draws(network: TwinNetwork, steps: int, paths: int, seed: int) -> PathNoise:
    """The same for every origin, so that a forecast does not depend on what else is in the file.
    A step's draws do not depend on the horizon.

    Paths come in pairs with opposite noise, and each variable's noise is made uncorrelated between
    steps. So where the twin is linear, the mean and the spread of the paths have no sampling error.
    One draw decides all that is measured at a step, since labs are ordered in panels.
    """
    pairs, given = (paths + 1) // 2, len(network.scaling.given)
    mixing = _square_root(network.correlation.cpu().double().numpy())
    values = np.empty((steps, pairs, len(mixing)))
    measuring, treating, dosing = [], [], []
    for step in range(steps):
        rng = np.random.default_rng([seed, step])
        z = rng.normal(size=values.shape[1:]) @ mixing
        earlier = values[step - step % pairs : step]
        z -= (earlier * (earlier * z).mean(1, keepdims=True)).sum(0)
        values[step] = z / np.sqrt(np.mean(z**2, axis=0))
        measuring.append(np.tile(_strata(pairs, 1, rng), (2, 1))[:paths])
        treating.append(_strata(paths, given, rng))
        dosing.append(rng.normal(size=(paths, given)))
    arrays = np.concatenate([values, -values], axis=1)[:, :paths], measuring, treating, dosing
    return PathNoise(*(torch.from_numpy(np.array(a)[:, None]).to(network.bounds) for a in arrays))


def _strata(count: int, columns: int, rng: np.random.Generator) -> np.ndarray:
    """Uniform draws, one in each of `count` equal parts of every column."""
    ranks = rng.random((count, columns)).argsort(0)
    return (ranks + rng.random((count, columns))) / count


def _square_root(correlation: np.ndarray) -> np.ndarray:
    """Of the nearest matrix that has one, since each pair was estimated on rows of its own."""
    np.fill_diagonal(correlation, 1)
    sizes, axes = np.linalg.eigh(correlation)
    return (axes * np.sqrt(sizes.clip(0.01))) @ axes.T
