"""Start a twin of visits from a linear regression of each variable on its own past.

A small site gives so few updates before early stopping that the network would not get there itself.
It learns only a correction, which weight decay shrinks towards the regression.
"""

import numpy as np
import torch

from secondsite.learners.twin.batches import fitting, load_batch, pack
from secondsite.learners.twin.gaps import gap_ratio
from secondsite.learners.twin.network import DECODED, TwinNetwork
from secondsite.sites.records.stays import Stays

RIDGE = 1.0  # on each coefficient, in the errors' own variances
BATCH_STEPS = 8192


@torch.no_grad()
def start_from_regression(network: TwinNetwork, stays: Stays) -> None:
    """Set what the decoder adds to, by least squares: each variable's trend, its pull towards the
    centre, and its pull towards each running mean. `TwinNetwork.next_values` has those terms."""
    scaling, names = network.scaling, [variable.name for variable in network.variables]
    terms = DECODED - 1  # all but the standard deviation
    products = torch.zeros(len(scaling.measured), terms + 1, terms + 1, dtype=torch.float64)
    for indices in pack(np.arange(len(stays)), stays.lengths, fitting(BATCH_STEPS, network)):
        batch = load_batch(stays, indices, names, scaling.centre.device)
        inputs, (scaled, seen) = network.inputs(batch.values), scaling.scale(batch.values)
        last, ratio = inputs.last, gap_ratio(batch.hours, network.settings.usual_gap, scaled)
        gaps = inputs.sums / inputs.counts.clamp(min=1) - last.unsqueeze(-2)
        moves = torch.cat([gaps, (scaled.roll(-1, 0) - last).unsqueeze(-2)], dim=-2) / scaling.drift
        rows = torch.cat([torch.stack([ratio.expand_as(last), last], dim=-2), moves], dim=-2)
        usable = seen[1:] & (inputs.recency[:-1] > 0) & scaling.dynamic
        rows = (rows[:-1] * usable.unsqueeze(-2)).flatten(0, 1).cpu().double()
        products += torch.einsum("nim,njm->mij", rows, rows)
    curvature = products[:, :terms, :terms] + RIDGE * torch.eye(terms)
    found = torch.linalg.solve(curvature, products[:, :terms, terms]).T
    network.regression[[0, *range(2, DECODED)]] = found.to(network.regression)
