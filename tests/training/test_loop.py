from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from secondsite import InputError
from secondsite.training import Fragment, Recipe, TensorSamples, Terms, tour
from secondsite.training.devices import choose_device

RECIPE = Recipe(epochs=12, learning_rate=0.02, averaging=1.0, fisher_passes=60)


def regression(module, batch):
    return -0.5 * (module(batch[0])[:, 0] - batch[1]) ** 2


def site(name, slope, rows=1000):
    generator = torch.Generator().manual_seed(rows)
    x = torch.randn(rows, 1, generator=generator)
    y = slope * x[:, 0] + torch.randn(rows, generator=generator)
    return Fragment(name, TensorSamples(x, y), TensorSamples(x[:0], y[:0]))


def line():
    torch.manual_seed(0)
    return nn.Linear(1, 1, bias=False)


@pytest.mark.parametrize(("fisher", "slope"), [(0, -1), (1, 0.5), (1 / 3, 0)])
def test_the_anchor_gives_what_pooling_would(fisher, slope):
    # With unit noise the Laplace approximation is exact: (3000 λ − 1000) / (3000 λ + 1000).
    module, sites = line(), [site("north", 1, 3000), site("south", -1)]
    tour(module, regression, sites, replace(RECIPE, fisher=fisher, fisher_passes=600, epochs=20))
    assert module.weight.item() == pytest.approx(slope, abs=0.08)


def test_a_site_counts_once_however_often_it_is_visited():
    sites = [site("north", 1), site("south", -1)]
    once, thrice = (tour(line(), regression, sites, RECIPE, rounds=n) for n in (1, 3))
    assert [visit.name for visit in thrice.visits] == ["north", "south"] * 3
    assert thrice.anchor.total["weight"] == once.anchor.total["weight"]


def test_a_tour_continues_exactly_and_leaves_global_randomness_alone():
    def network():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(1, 8), nn.Dropout(), nn.Linear(8, 1))

    north, south, whole, parts = site("north", 1), site("south", -1), network(), network()
    state = torch.get_rng_state()
    tour(whole, regression, [north, south], RECIPE)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(99)
    tour(parts, regression, [south], RECIPE, journey=tour(parts, regression, [north], RECIPE))
    torch.testing.assert_close(parts.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_early_stopping_keeps_the_incoming_model_if_tune_data_prefers_it():
    module, north = line(), site("north", 1)
    journey = tour(module, regression, [north], RECIPE)
    before = module.weight.item()
    misleading = replace(site("south", -1), tune=north.train)
    visit = tour(module, regression, [misleading], RECIPE, journey=journey).visits[-1]
    assert (visit.epochs, visit.kept_epoch) == (RECIPE.patience, 0)
    assert module.weight.item() == before
    every_epoch = replace(RECIPE, patience=0, fisher=0)
    visit = tour(module, regression, [misleading], every_epoch, journey=journey).visits[-1]
    assert (visit.epochs, visit.kept_epoch) == (RECIPE.epochs, RECIPE.epochs)
    assert module.weight.item() == pytest.approx(-1, abs=0.1)


def test_the_confidence_penalty_reaches_the_loss():
    def classify(module, batch):
        logits = module(batch[0])
        return Terms(-cross_entropy(logits, batch[1], reduction="none"), None, logits, batch[1])

    # With 30 % events, cross-entropy + λ · excess is least where (p − 0.3) / (p (1 − p)) = 0.6 λ.
    samples = TensorSamples(torch.zeros(1000, 1), (torch.arange(1000) < 300).long())
    module = nn.Linear(1, 2)
    recipe = replace(RECIPE, cmp=0.5, epochs=25, patience=25, averaging=4.0)
    tour(module, classify, [replace(site("north", 0), train=samples)], recipe)
    assert module.bias.softmax(0)[1].item() == pytest.approx(0.37, abs=0.01)


def test_a_loss_that_is_not_finite_names_the_site():
    with pytest.raises(InputError, match="not finite at south"):
        tour(line(), regression, [site("north", 1), site("south", float("inf"))], RECIPE)


@pytest.mark.parametrize(("cuda", "mps", "chosen"), [(1, 1, "cuda"), (0, 1, "mps"), (0, 0, "cpu")])
def test_auto_takes_the_best_device_present(cuda, mps, chosen, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(cuda))
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: bool(mps))
    assert choose_device("auto").type == chosen
    with pytest.raises(InputError, match="not on this machine"):
        choose_device("cuda:99")


@pytest.mark.parametrize(("least", "epochs"), [(0, 3), (7, 7), (99, 12)])
def test_a_tune_loss_that_never_falls_ends_a_visit_only_after_its_least_epochs(least, epochs):
    fragment = replace(site("north", 1, 100), tune=site("north", -9, 100).train)
    recipe = replace(RECIPE, patience=2, min_epochs=least, anchored=())
    (visit,) = tour(line(), regression, [fragment], recipe).visits
    assert (visit.epochs, visit.kept_epoch) == (epochs, 1)
