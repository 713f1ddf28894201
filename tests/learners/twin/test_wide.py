"""A twin of many variables works in smaller batches. benchmarks/wide.py measures what it saves."""

import numpy as np
import pytest
from builders import make_stays

from secondsite.learners.card import Card
from secondsite.learners.twin.batches import StaySamples
from secondsite.learners.twin.model import TwinModel
from secondsite.learners.twin.network import TwinNetwork
from secondsite.learners.twin.paths import each_chunk
from secondsite.learners.twin.settings import PRESETS
from secondsite.learners.variables import Variable


@pytest.mark.parametrize(
    ("variables", "training", "predicting", "origins"),
    [(2, 256, 800, 40), (128, 256, 800, 40), (512, 256, 800, 10), (2000, 64, 520, 2)],
)
def test_batches_shrink_only_for_many_variables(variables, training, predicting, origins):
    stays = make_stays(*np.zeros((100, 8, 1)), variables=["0"])
    network = TwinNetwork([Variable(str(at)) for at in range(variables)], PRESETS["paper"])
    batches = StaySamples(stays, network).batches(np.random.default_rng(0))
    assert 8 * max(map(len, batches)) == training
    assert len(next(TwinModel(network, Card(0)).passes(stays))[0].rows) == predicting
    assert (
        max(each_chunk(lambda o: len(o.index), network, stays, np.arange(40), 100, "")) == origins
    )
