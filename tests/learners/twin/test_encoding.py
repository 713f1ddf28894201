from dataclasses import replace

import numpy as np
import pytest
import torch
from builders import NAN, make_stays

from secondsite.learners.twin.batches import load_batch, pack
from secondsite.learners.twin.encoding import DECAYS, Scaling, compress, expand
from secondsite.learners.variables import Variable, updated_variables

CPU = torch.device("cpu")


def by_name(known, stays, site):
    return sorted(updated_variables(known, stays, site), key=lambda variable: variable.name)


def test_each_stay_starts_as_not_yet_measured():
    scaling = Scaling([Variable("HR", centre=70, spread=10, stays=2, dynamic=True)])
    batch = load_batch(make_stays([80, NAN, NAN], [NAN, 90]), np.arange(2), ["hr"], CPU)
    inputs = scaling.inputs(*scaling.scale(batch.values), batch.values[..., :0])
    assert inputs.fresh[..., 0][batch.real].tolist() == [1, 0, 0, 1, 0]
    assert inputs.recency[:, 0, 0].tolist() == pytest.approx([1, 12 / 13, 12 / 14])
    assert inputs.recency[:2, 1, 0].tolist() == [0, 1]
    assert inputs.last[:2, 1, 0].tolist() == pytest.approx([0, 2 * np.arcsinh(1)])
    assert scaling.in_units(expand(inputs.last))[:, 0, 0].tolist() == pytest.approx([80] * 3)


def test_a_variable_is_scaled_at_the_first_site_that_measures_it():
    def site(hr, gas):
        stays = [[[hr + i, gas + i, 1], [hr - i, gas - i, 1]] for i in range(30)]
        return make_stays(*stays, variables=("HR", "EtCO2", "Unit"))

    first = by_name([], site(80, NAN), "north")
    assert [(v.name, v.centre, v.stays) for v in first] == [
        ("EtCO2", 0, 0),
        ("HR", 80, 30),
        ("Unit", 1, 30),
    ]
    assert [v.centre for v in by_name(first, site(120, 35), "south")] == [35, 80, 1]


def test_a_scale_from_a_few_stays_is_replaced_by_one_from_more():
    few = by_name([], make_stays(*[[80, 81]] * 5), "tiny")
    assert few[0].spread == 0.5
    assert by_name(few, make_stays(*[[60, 100, 140]] * 25), "large")[0].spread == 40


def test_static_variables_and_clocks_are_not_forecast():
    pair = [[50, 1, 80], [50, 2, 85], [50, 3, 81]], [[70, 1, 90]]
    stays = make_stays(*pair * 5, variables="abc")
    assert [variable.dynamic for variable in by_name([], stays, "north")] == [
        False,
        False,
        True,
    ]
    assert [v.tick * v.spread for v in by_name([], stays, "north")] == pytest.approx([0, 1, 0])


def test_the_range_of_values_and_of_doses_widens_at_each_site():
    def site(*rows):
        return make_stays(*[rows] * 30, variables=("a", "drug"), treatments=["drug"])

    first = by_name([], site([80, 0], [90, 0]), "north")
    second = by_name(first, site([85, 0], [120, 5], [NAN, 2]), "south")
    assert [(v.low, v.high) for v in (*first, *second)] == [(80, 90), (0, 0), (80, 120), (2, 5)]


def test_running_means_and_changes_are_the_literal_ones():
    scaling = Scaling([Variable("HR", spread=1, stays=2, dynamic=True, drift=0.5)])
    rng = np.random.default_rng(0)
    values, seen = rng.normal(size=(70, 1, 1)), rng.random((70, 1, 1)) < 0.3
    seen[:3] = False
    inputs = scaling.inputs(torch.tensor(values).float(), torch.tensor(seen), torch.zeros(70, 1, 0))
    carried = inputs.last.flatten().numpy()[seen.argmax() :]
    means = [np.average(carried, weights=d ** np.arange(len(carried))[::-1]) for d in DECAYS]
    assert (inputs.sums / inputs.counts)[-1].flatten().tolist() == pytest.approx(means, abs=1e-5)
    assert inputs.change[-1].item() == pytest.approx(np.diff(values[seen])[-1] / 0.5, abs=1e-5)


def test_compressing_is_asinh_with_its_derivative_and_its_inverse():
    x = torch.tensor([-900, -3, 0, 1e-3, 40], dtype=torch.float64, requires_grad=True)
    torch.testing.assert_close(compress(x), 2 * torch.asinh(x / 2))
    torch.testing.assert_close(expand(compress(x)), x)
    assert torch.autograd.gradcheck(compress, x)


def test_batches_hold_every_stay_once_within_their_size():
    lengths = np.random.default_rng(0).integers(1, 300, 500)
    batches = pack(np.argsort(lengths), lengths, 256)
    assert sorted(np.concatenate(batches)) == list(range(500))
    assert all(len(b) == 1 or len(b) * lengths[b].max() <= 256 for b in batches)


def test_one_patient_s_name_or_dose_is_not_written_into_a_model():
    usual = [[[80 + stay, NAN, 0], [90, NAN, 0]] for stay in range(30)]
    stays = make_stays(
        *usual, [[81, 5, 98765.43]], variables=("HR", "p-7351", "drug"), treatments=["drug"]
    )
    (rate,) = by_name([], replace(stays, long=True), "site")
    assert (rate.name, rate.stays) == ("HR", 30)
    assert 80 < rate.low < 90 < rate.high < 105  # 105 is the fifth highest


def test_a_range_is_widened_for_forecasts_except_at_the_end_of_a_scale():
    saturation = np.minimum(100, np.random.default_rng(0).normal(97, 3, 200))
    (variable,) = by_name([], make_stays(*saturation[:, None]), "site")
    assert (saturation <= variable.low).sum() in range(5, 11)
    assert variable.plausible[0] < np.sort(saturation)[1]
    assert variable.plausible[1] == 100
