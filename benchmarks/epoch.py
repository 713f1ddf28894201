"""Time an epoch on a third of hospital A, with stays batched by length and at random.

Each comparison uses the same network, number of batches and threads.
"""

import copy
from dataclasses import replace

import numpy as np
import torch
from common import physionet, read_site, seconds

from secondsite.learners.twin.batches import StaySamples
from secondsite.learners.twin.fit import new_network
from secondsite.learners.twin.objective import twin_objective
from secondsite.learners.twin.settings import PRESETS
from secondsite.sites import splits
from secondsite.sites.site import SiteFragment
from secondsite.training.fisher import AnchorPenalty
from secondsite.training.fit import EpochState, SiteFit, state_of


class RandomBatches(StaySamples):
    """The same number of batches as `StaySamples` makes, but of stays drawn at random."""

    def batches(self, rng):
        return np.array_split(rng.permutation(len(self.stays)), len(super().batches(rng)))


train, tune, _ = read_site(physionet("A.zip")).parts(0)
train = train.select(splits.fragment(train.patients, 0, 3) == 0)
settings = PRESETS["default"]
network = new_network(SiteFragment("A", "", train, tune), settings)


def timed_epoch(samples, threads):
    """Time one epoch, always from the same weights and with the same seeds."""
    fresh = copy.deepcopy(network)
    fit = SiteFit("A", fresh, twin_objective, replace(settings.recipe, large=0), AnchorPenalty([]))
    scaler = torch.GradScaler(enabled=False)
    state = EpochState(fresh, fit.optimiser(), scaler, state_of(fresh), {}, np.inf)
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    torch.set_num_threads(threads)
    return seconds(lambda: fit.epoch(samples(train, fresh), state, rng, lambda _: None))


timed_epoch(StaySamples, 1)  # the first call compiles or loads code
for threads in (1, 2):
    rounds = [
        [timed_epoch(kind, threads) for kind in (StaySamples, RandomBatches)] for _ in range(3)
    ]
    ours, peer = np.median(rounds, axis=0)
    print(f"{threads} thread(s): {ours:.2f} s; random batches take {peer / ours:.1f}× as long")
