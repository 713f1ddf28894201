"""How the time between two visits enters the network. A twin on a grid has no use for this."""

import math

import numpy as np
import torch
from torch import Tensor

from secondsite.learners.twin.encoding import compress
from secondsite.learners.twin.settings import MAX_HORIZON

GAP_FEATURES = 2
SHORTEST, LONGEST = 1 / 16, 64.0  # in usual gaps; times beyond these count as these
MOST_SIMULATED_VISITS = 12  # on the way to one time ahead, so that a far one costs little more


def gap_ratio(hours: Tensor | None, usual: float, like: Tensor) -> Tensor:
    """Return (..., 1) gaps in multiples of the usual one, which a missing gap is taken to be."""
    if hours is None:
        return like.new_ones(*like.shape[:-1], 1)
    ratio = (hours.to(like) / usual).nan_to_num(1.0).clamp(max=LONGEST)
    return ratio[..., None].expand(*like.shape[:-1], 1)


def gap_features(ratio: Tensor) -> Tensor:
    """Return (..., GAP_FEATURES) inputs that are 0 at the usual gap."""
    return torch.cat([ratio.clamp(min=SHORTEST).log(), compress(ratio - 1)], dim=-1)


def gap_band(ratio: Tensor) -> Tensor:
    """Return which of MAX_HORIZON bands, of equal width on a log scale, each time ahead is in."""
    place = (ratio.nan_to_num(1.0).clamp(SHORTEST, LONGEST) / SHORTEST).log() / math.log(
        LONGEST / SHORTEST
    )
    return (place * (MAX_HORIZON - 1)).round().long()


def band_logs() -> np.ndarray:
    """Return the logarithm of the time ahead in the middle of each band."""
    return np.linspace(math.log(SHORTEST), math.log(LONGEST), MAX_HORIZON)


def visits_on_the_way(hours: np.ndarray, usual: float) -> np.ndarray:
    """Return the number of equal steps in which a path covers these times.

    Each step is at least the usual gap long, unless the whole time is shorter.
    """
    return np.clip(np.floor(hours / usual + 1e-6), 1, MOST_SIMULATED_VISITS).astype(np.int64)
