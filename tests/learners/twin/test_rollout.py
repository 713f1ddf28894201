from dataclasses import replace

import numpy as np
import pytest
import torch
from builders import NAN, make_stays

from secondsite.forecasting.forecast import ForecastRequest, forecast_stays
from secondsite.learners.card import Card
from secondsite.learners.twin.intervals import calibrate_intervals
from secondsite.learners.twin.layers import Care, Gaussian, Values
from secondsite.learners.twin.model import TwinModel
from secondsite.learners.twin.network import TwinNetwork
from secondsite.learners.twin.paths import shared_draws
from secondsite.learners.twin.settings import PRESETS
from secondsite.learners.variables import Variable


def linear_twin(keep):
    """x' = keep · x + a noise of 0.05, always measured. So small, its scale is linear."""
    known = {"stays": 50, "frequency": 1.0, "spread": 1.0}
    variables = [
        Variable("clock", tick=1.0, **known),
        *(Variable(name, dynamic=True, drift=0.05, low=-9, high=9, **known) for name in "xy"),
    ]
    network = TwinNetwork(variables, PRESETS["default"]).requires_grad_(False)
    network.decoder[2].weight.zero_()
    network.decoder[2].bias.zero_()[2] = (keep - 1) / 0.05
    network.measuring.bias.fill_(30)
    return TwinModel(network, Card(0))


def forecast(twin, stays, rows, steps, paths=100):
    request = ForecastRequest(np.empty((steps, len(rows), 0)), None, paths, 0)
    return [frame for frame, _ in forecast_stays(twin, stays, np.array(rows), request)]


def test_an_autoregression_has_its_known_mean_and_spread_and_a_clock_runs_on():
    stays = make_stays([[30, 0.0, NAN], [31, 0.2, NAN]], variables=("clock", "x", "y"))
    (found,) = forecast(linear_twin(0.8), stays, [1], 12)
    x, steps = found.filter(variable="x"), np.arange(1, 13)
    np.testing.assert_allclose(x["mean"], 0.2 * 0.8**steps, atol=1e-3)
    sd = 0.05 * np.sqrt((1 - 0.64**steps) / (1 - 0.64))
    np.testing.assert_allclose(x["upper"] - x["lower"], 2 * 1.645 * sd, rtol=0.02)
    np.testing.assert_allclose(found.filter(variable="clock")["mean"], 31 + steps, atol=2e-3)


def test_calibration_finds_a_noise_that_is_wider_skewed_and_correlated():
    rng, twin = np.random.default_rng(0), linear_twin(0.0)
    x = 0.1 * (rng.exponential(size=(300, 30)) - 1)
    y = x + 0.1 * rng.normal(size=x.shape)
    stays = make_stays(*np.stack([x, y], axis=-1), variables="xy")
    assert twin.uncalibrated == ["x", "y"]
    calibrate_intervals(twin, stays)
    assert not twin.uncalibrated
    assert twin.network.correlation[1, 2].item() == pytest.approx(0.62, abs=0.06)
    found = forecast(twin, stays, [5], 48)[0].filter(variable="x")
    ends = 0.1 * (-np.log([0.95, 0.05]) - 1)
    np.testing.assert_allclose(found.select("lower", "upper"), [ends] * 48, rtol=0.2)

    before = twin.network.bounds.clone()
    calibrate_intervals(twin, replace(stays, values=stays.values * np.float32([3, NAN])))
    assert (twin.network.bounds[..., 1].abs() > 2 * before[..., 1].abs()).all()
    assert torch.equal(twin.network.bounds[..., 2], before[..., 2])


def test_draws_are_balanced_and_do_not_depend_on_the_horizon():
    network = linear_twin(1.0).network
    network.correlation[1, 2] = network.correlation[2, 1] = 0.8
    z = shared_draws(network, 12, 400, 3).values[:, 0]
    torch.testing.assert_close(z[..., 1] @ z[..., 1].T / 400, torch.eye(12), atol=1e-5, rtol=0)
    assert z.mean(1).abs().max() < 1e-6
    assert (z[..., 1] * z[..., 2]).mean().item() == pytest.approx(0.8, abs=0.05)
    assert torch.equal(shared_draws(network, 5, 400, 3).values[:, 0], z[:5])
    assert shared_draws(network, 48, 3, 0).values.isfinite().all()


def test_noise_is_recovered_from_the_value_that_it_made():
    values = Values(torch.tensor([-3.0, 40]), torch.tensor([1.8, 20]), torch.tensor([0.3, 2]))
    z = torch.tensor([-1.7, 0.4])
    torch.testing.assert_close(values.noise(values.value(z)), z)
    assert ((values.value(z) + values.value(-z)) / 2).tolist() == pytest.approx([-3, 40])


def test_the_chance_of_a_dose():
    one = torch.ones(1)
    care = Care(
        torch.tensor([0.25]).logit(), Gaussian(one, (one / 10).log()), one / 2, 1.3 * one, one[None]
    )
    chances = care.chance(torch.tensor([[0], [1], [1.196], [1.31]]))[:, 0]
    assert chances.tolist() == pytest.approx([0.75, 0.25, 0.25 * 0.05, 0], abs=1e-4)


def test_one_level_of_a_category_is_given_and_its_draw_is_recovered():
    one, rivals = torch.ones(3), torch.tensor([[1.0, 0, 1], [0, 1, 0], [1, 0, 1]])
    care = Care(torch.tensor([0.9, 0.5, 0.3]).logit(), Gaussian(one, one), one, one, rivals)
    u = torch.rand(4000, 3, generator=torch.Generator().manual_seed(0))
    doses = care.doses(u, u)
    assert (doses[:, 0] + doses[:, 2] == 1).all()
    assert doses.mean(0).tolist() == pytest.approx([0.75, 0.5, 0.25], abs=0.03)
    start, length = care.span_of(doses)
    assert torch.equal(care.doses(start + length * u.flip(0), u), doses)
