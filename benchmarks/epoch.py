"""One epoch on a third of hospital A, against the same network on random, padded batches."""

from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
import torch
from common import physionet, seconds

from secondsite.data import splits
from secondsite.data.site import read_site
from secondsite.training.devices import one_thread
from secondsite.training.fisher import Spring
from secondsite.training.fit import SiteFit
from secondsite.twin.batches import StaySamples
from secondsite.twin.objective import twin_objective
from secondsite.twin.settings import PRESETS
from secondsite.twin.train import StayFragment, new_twin


class RandomBatches(StaySamples):
    """As many batches as ours, of stays drawn at random."""

    def batches(self, rng):
        return np.array_split(rng.permutation(len(self.stays)), len(super().batches(rng)))


train, tune, _ = read_site(physionet("A.zip")).parts(0)
train = train.select(splits.fragment(train.patients, 0, 3) == 0)
settings = PRESETS["default"]
network = new_twin(StayFragment("A", "", train, tune), settings, torch.device("cpu")).network
fit = SiteFit("A", network, twin_objective, settings.recipe, Spring([]))
optimiser, rng = fit.optimiser(), np.random.default_rng(0)
stock_gru = patch("secondsite.twin.network.run_gru", lambda gru, inputs: gru(inputs)[0])


def epoch(samples):
    return lambda: fit.epoch(samples(train, network), optimiser, {}, rng, lambda done: None)


epoch(StaySamples)()  # compiles
with one_thread():
    ours = seconds(epoch(StaySamples), 3)
print(f"batches by length, compiled GRU, one thread: {ours:.2f} s")
for name, samples, gru in [
    ("random batches, compiled GRU", RandomBatches, nullcontext()),
    ("random batches, nn.GRU", RandomBatches, stock_gru),
    ("batches by length, nn.GRU", StaySamples, stock_gru),
]:
    with gru:
        every = seconds(epoch(samples))
        with one_thread():
            one = seconds(epoch(samples))
    print(f"{name}: {one / ours:.1f}× as long on one thread, {every / ours:.1f}× on all")
