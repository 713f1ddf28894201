import numpy as np
import pytest
import torch
from builders import NAN, make_stays

from secondsite.twin.batches import load_batch, pack
from secondsite.twin.encoding import Scaling
from secondsite.twin.variables import Variable, admit

CPU = torch.device("cpu")


def test_each_stay_starts_as_not_yet_measured():
    scaling = Scaling([Variable("HR", centre=70, spread=10, stays=2, dynamic=True)])
    batch = load_batch(make_stays([80, NAN, NAN], [NAN, 90]), np.arange(2), ["hr"], CPU)
    inputs = scaling.inputs(batch.values, *scaling.scale(batch.values))
    assert inputs.fresh[..., 0][batch.real].tolist() == [1, 0, 0, 1, 0]
    assert inputs.recency[:, 0, 0].tolist() == pytest.approx([1, 12 / 13, 12 / 14])
    assert inputs.recency[:2, 1, 0].tolist() == [0, 1]
    assert inputs.last[:2, 1, 0].tolist() == pytest.approx([0, 2 * np.arcsinh(1)])
    assert scaling.unscale(inputs.last)[:, 0, 0].tolist() == pytest.approx([80] * 3)


def test_a_variable_is_scaled_at_the_first_site_that_measures_it(caplog):
    def site(hr, gas):
        stays = [[[hr + i, gas + i, 1], [hr - i, gas - i, 1]] for i in range(30)]
        return make_stays(*stays, variables=("HR", "EtCO2", "Unit"))

    first = admit([], site(80, NAN), "north")
    assert [(v.name, v.centre, v.stays) for v in first] == [
        ("EtCO2", 0, 0),
        ("HR", 80, 30),
        ("Unit", 1, 30),
    ]
    assert "ignored until a site does: EtCO2" in caplog.text
    assert "ignored until it varies: Unit" in caplog.text
    assert [v.centre for v in admit(first, site(120, 35), "south")] == [35, 80, 1]


def test_a_scale_from_a_few_stays_gives_way():
    few = admit([], make_stays([80, 81]), "tiny")
    assert admit(few, make_stays(*[[60, 100, 140]] * 25), "large")[0].spread == 40


def test_static_variables_and_clocks_are_not_forecast():
    stays = make_stays([[50, 1, 80], [50, 2, 85], [50, 3, 81]], [[70, 1, 90]], variables="abc")
    assert [variable.dynamic for variable in admit([], stays, "north")] == [False, False, True]


def test_batches_hold_every_stay_once_within_their_size():
    lengths = np.random.default_rng(0).integers(1, 300, 500)
    batches = pack(np.argsort(lengths), lengths, 256)
    assert sorted(np.concatenate(batches)) == list(range(500))
    assert all(len(b) == 1 or len(b) * lengths[b].max() <= 256 for b in batches)
