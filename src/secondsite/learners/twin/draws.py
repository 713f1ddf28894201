"""The random numbers of a rollout. They are drawn beforehand, so that two plans can share them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from secondsite.learners.twin.network import TwinNetwork


@dataclass(frozen=True)
class PathNoise:
    """The draws for H steps, from O origins, along P paths. An axis of length 1 is shared."""

    values: Tensor  # (H, O, P, M) standard normal, for the next values
    measuring: Tensor  # (H, O, P, M) uniform, for whether each is measured
    treating: Tensor  # (H, O, P, A) uniform, for whether each treatment is given
    dosing: Tensor  # (H, O, P, A) standard normal, for its dose
    known: Tensor | None = None  # (H, O, 1, M) true where `values` was inferred from a record


def paired_draws(network: TwinNetwork, steps: int, origins: int) -> PathNoise:
    """Return the draws for training, which come from torch's generator.

    Each origin gets four paths: two independent ones, and then both again with the opposite noise.
    """
    measured, given = len(network.scaling.measured), len(network.scaling.given)
    shape, device = (steps, origins, 2), network.mask.device
    z, dosing = (torch.randn(*shape, size, device=device) for size in (measured, given))
    measuring, treating = (torch.rand(*shape, size, device=device) for size in (1, given))
    halves = (z, -z), (measuring, measuring), (treating, 1 - treating), (dosing, -dosing)
    return PathNoise(*(torch.cat(pair, dim=2) for pair in halves))


def shared_draws(network: TwinNetwork, steps: int, paths: int, seed: int) -> PathNoise:
    """Return draws that all origins share, so that no forecast depends on the other stays.

    A step's draws do not depend on the horizon either. Paths come in pairs with opposite noise, and
    each variable's noise is made uncorrelated between steps. Where the twin is linear, the mean and
    the spread of the paths therefore have no sampling error. A single draw decides everything that
    is measured at a step, because laboratory tests are ordered together.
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
        measuring.append(np.tile(_stratified(pairs, 1, rng), (2, 1))[:paths])
        treating.append(_stratified(paths, given, rng))
        dosing.append(rng.normal(size=(paths, given)))
    arrays = np.concatenate([values, -values], axis=1)[:, :paths], measuring, treating, dosing
    return PathNoise(*(torch.from_numpy(np.array(a)[:, None]).to(network.bounds) for a in arrays))


def _stratified(count: int, columns: int, rng: np.random.Generator) -> np.ndarray:
    """Return uniform draws, with one in each of `count` equal parts of (0, 1) in every column."""
    ranks = rng.random((count, columns)).argsort(0)
    return (ranks + rng.random((count, columns))) / count


def _square_root(correlation: np.ndarray) -> np.ndarray:
    """Return the square root of a correlation matrix, after raising eigenvalues that are too low.

    Each pair of variables was estimated on different rows, so the matrix may not be positive
    definite.
    """
    np.fill_diagonal(correlation, 1)
    if np.count_nonzero(correlation) == len(correlation):  # it is the identity until calibrated
        return correlation
    sizes, axes = np.linalg.eigh(correlation)
    return (axes * np.sqrt(sizes.clip(0.01))) @ axes.T
