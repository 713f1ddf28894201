"""One epoch on a third of hospital A, against the same network on random, padded batches."""

from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
import torch
from common import physionet, read_site, seconds

from secondsite.data import splits
from secondsite.data.site import SiteFragment
from secondsite.models.twin.batches import StaySamples
from secondsite.models.twin.fit import new_twin
from secondsite.models.twin.objective import twin_objective
from secondsite.models.twin.settings import PRESETS
from secondsite.training.devices import one_thread
from secondsite.training.fisher import AnchorPenalty
from secondsite.training.fit import SiteFit


class RandomBatches(StaySamples):
    """As many batches as ours, of stays drawn at random."""

    def batches(self, rng):
        return np.array_split(rng.permutation(len(self.stays)), len(super().batches(rng)))


train, tune, _ = read_site(physionet("A.zip")).parts(0)
train = train.select(splits.fragment(train.patients, 0, 3) == 0)
settings = PRESETS["default"]
network = new_twin(SiteFragment("A", "", train, tune), settings, torch.device("cpu")).network
fit = SiteFit("A", network, twin_objective, settings.recipe, AnchorPenalty([]))
optimiser, rng = fit.optimiser(), np.random.default_rng(0)
stock_gru = patch("secondsite.models.twin.network.run_gru", lambda gru, inputs: gru(inputs)[0])


def epoch(samples):
    return lambda: fit.epoch(samples(train, network), optimiser, {}, rng, lambda done: None)


def timed(samples, gru, threads):
    with gru, threads():
        return seconds(epoch(samples))


PEERS = {
    "random batches, one thread": (RandomBatches, nullcontext(), one_thread),
    "random batches, all threads": (RandomBatches, nullcontext(), nullcontext),
    "random batches and nn.GRU, all threads": (RandomBatches, stock_gru, nullcontext),
    "batches by length and nn.GRU, all threads": (StaySamples, stock_gru, nullcontext),
}
epoch(StaySamples)()  # compiles
variants = [(StaySamples, nullcontext(), one_thread), *PEERS.values()]
ours, *peers = np.median([[timed(*variant) for variant in variants] for _ in range(3)], axis=0)
print(f"batches by length and the compiled GRU, one thread: {ours:.2f} s")
for name, peer in zip(PEERS, peers, strict=True):
    print(f"{name}: {peer / ours:.1f}× as long")
