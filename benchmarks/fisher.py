"""Measure the Fisher estimate on hospital A: its error, and its share of the training time.

The exact gradient of every step would take hours. The estimate is therefore compared with exact
gradients on a small subset. On a whole fragment, a third of the hospital, it is compared with an
unbiased reference that has 15 times as many passes.
"""

from unittest.mock import patch

import numpy as np
import torch
from common import physionet, read_site, seconds
from references import exact_fisher, median_error, trainable

from secondsite.learners.base import PlannedVisit
from secondsite.learners.card import Card
from secondsite.learners.options import TwinOptions
from secondsite.learners.twin.batches import StaySamples
from secondsite.learners.twin.model import TwinModel
from secondsite.learners.twin.objective import twin_objective
from secondsite.learners.twin.settings import PRESETS
from secondsite.sites import splits
from secondsite.sites.site import SiteFragment
from secondsite.training import loop, signed_fisher

torch.set_num_threads(1)
train, tune, _ = read_site(physionet("A.zip")).parts(0)
third, settings, spent = splits.fragment(train.patients, 0, 3), PRESETS["default"], []
fragments = [SiteFragment(f"A {i + 1}/3", str(i), train.select(third == i), tune) for i in range(3)]


def timed_fisher(*arguments):
    result = {}
    spent.append(seconds(lambda: result.update(signed_fisher(*arguments))))
    return result


def estimate(stays, passes, seed):
    samples, parameters = StaySamples(stays, twin.network), trainable(twin.network)
    rng = np.random.default_rng(seed)
    return signed_fisher(twin.network, twin_objective, samples, parameters, passes, rng)


twin = TwinModel.create(fragments[0], Card(0), TwinOptions(), "cpu")
visits = [PlannedVisit(one, final=one is fragments[-1]) for one in fragments]
with patch.object(loop, "signed_fisher", timed_fisher):
    total = seconds(lambda: [twin.fit_site(visit, None) for visit in visits])
print(f"Fisher {sum(spent):.0f} s of {total:.0f} s of training: {sum(spent) / total:.0%}")

passes, whole = settings.recipe.fisher_passes, fragments[0].train
subset = whole.select(whole.offsets[1:] <= 6000)
exact = exact_fisher(twin.network, twin_objective, StaySamples(subset, twin.network))
error = median_error(estimate(subset, passes, 0), exact)
print(f"median error on {len(subset.time):,} steps, against exact gradients: {error:.1%}")
error = median_error(estimate(whole, passes, 0), estimate(whole, 15 * passes, 1))
print(f"median error on {len(whole.time):,} steps, against the long reference: {error:.1%}")
