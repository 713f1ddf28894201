from dataclasses import replace

import numpy as np
import pytest
import torch
from builders import NAN, make_stays, read_site
from references import exact_fisher, median_error, trainable
from torch.distributions import Bernoulli, Normal

from secondsite.learners.twin import objective
from secondsite.learners.twin.batches import StaySamples
from secondsite.learners.twin.network import TwinNetwork, TwinState
from secondsite.learners.twin.objective import twin_objective
from secondsite.learners.twin.settings import PRESETS
from secondsite.learners.variables import updated_variables
from secondsite.training import signed_fisher

CPU = torch.device("cpu")


def untrained(stays, preset):
    torch.manual_seed(0)
    return TwinNetwork(updated_variables([], stays, "site"), PRESETS[preset]).eval()


def terms(network, stays, indices=None):
    indices = np.arange(len(stays)) if indices is None else np.array(indices)
    return twin_objective(network, StaySamples(stays, network).load(indices, CPU))


@pytest.fixture(scope="module")
def stays(hospitals):
    north = read_site(hospitals[0]).data
    return north.select(np.arange(len(north)) < 10)


def test_the_paper_preset_is_the_published_objective_and_nothing_more(stays):
    network = untrained(stays, "paper")
    batch = StaySamples(stays, network).load(np.array([0]), CPU)
    inputs = network.read(batch.values).inputs
    doses = network.scaling.scale_doses(batch.values[..., network.scaling.given])
    torch.testing.assert_close(inputs.doses[1:], doses[:-1])
    state = network.encoder(inputs.stacked())
    memory = network.gru(torch.cat([state, inputs.doses], -1))[0]
    guess = network.next_state(TwinState(inputs, state, memory[:-1]), doses[:-1])
    density = Normal(guess.mean, guess.log_sd.exp()).log_prob(state[1:]) + np.log(2 * np.pi) / 2
    risk = Bernoulli(logits=network.head(state)[..., 0]).log_prob(batch.labels)
    literal = -density.sum() - 30_000 * risk.sum()
    ours = twin_objective(network.train(), batch)
    torch.testing.assert_close(ours.log_likelihood[:-1], density.sum(-1), rtol=1e-4, atol=1e-4)
    assert ours.loss.item() == pytest.approx(literal.item(), rel=1e-4)
    published = ("encoder", "gru", "transition", "head")
    model = [p for name, p in network.named_parameters() if name.startswith(published)]
    gradients = [torch.autograd.grad(loss, model) for loss in (ours.loss, literal)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=10)


@pytest.mark.parametrize("preset", PRESETS)
def test_padding_adds_nothing(preset, stays):
    network = untrained(stays, preset)
    alone = sum(terms(network, stays, [index]).loss.item() for index in range(len(stays)))
    assert terms(network, stays).loss.item() == pytest.approx(alone, rel=1e-5)


@pytest.mark.parametrize("preset", PRESETS)
def test_the_fisher_is_of_single_steps(preset, stays):
    network = untrained(stays, preset)
    samples, parameters = StaySamples(stays, network), trainable(network)
    fast = signed_fisher(
        network, twin_objective, samples, parameters, 300, np.random.default_rng(0)
    )
    assert median_error(fast, exact_fisher(network, twin_objective, samples)) < 0.1


@pytest.mark.parametrize("preset", PRESETS)
def test_empty_constant_and_extreme_columns_give_finite_gradients(preset):
    stays = make_stays(
        [[NAN, 1, 80], [NAN, 1, 3e38], [NAN, NAN, -3e38]],
        [[NAN, NAN, NAN]],
        variables="abc",
        labels=[0, NAN, 1, 0],
    )
    network = untrained(stays, preset).train()
    for indices in ([0, 1], [1]):
        terms(network, stays, indices).loss.backward()
    used = (p for p in trainable(network).values() if p.numel())
    assert all(parameter.grad.isfinite().all() for parameter in used)


def test_a_new_variable_or_treatment_changes_no_risk_before_training(stays):
    values = stays.values.copy()
    values[:, stays.columns(["Temp"])] = NAN
    kept = [name for name in stays.variables if name not in ("HR", "fluids")]
    before = replace(stays, values=values[:, stays.columns(kept)], variables=tuple(kept))
    network = untrained(before, "default")
    network.ensemble.weight.normal_()
    network.blend.fill_(0.5)

    def logits(stays):
        batch = StaySamples(stays, network).load(np.arange(len(stays)), CPU)
        return network.eval().logit(network.read(batch.values))

    expected = logits(before)
    network.grow(updated_variables(network.variables, stays, "south"))
    assert sorted((v.name, v.treatment) for v in network.variables[-2:]) == [
        ("HR", False),
        ("fluids", True),
    ]
    torch.testing.assert_close(logits(stays), expected)


def test_the_confidence_penalty_reaches_along_the_rollout(stays, monkeypatch):
    monkeypatch.setattr(objective, "ROLLOUT_SHARE", 1.0)
    network = untrained(stays, "default")
    steps = len(terms(network, stays).labels)
    rolled = terms(network.train(), stays)
    origins = np.ceil(steps / 16)
    assert 4 * origins < len(rolled.labels) - steps <= 6 * origins
    # Only a path that was fed back depends on the decoder.
    decoder = network.decoder[0].weight
    forced, free = (
        torch.autograd.grad(part.sum(), decoder, retain_graph=True)[0].abs().sum()
        for part in rolled.logits.split([steps, len(rolled.logits) - steps])
    )
    assert forced == 0 < free
