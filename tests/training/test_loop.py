from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import (
    ChainDataset,
    DataLoader,
    SubsetRandomSampler,
    TensorDataset,
    default_collate,
    get_worker_info,
)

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


def test_the_losses_are_the_means_of_each_epoch_and_tell_if_training_was_cut_short():
    north, module = replace(site("north", 1), tune=site("north", 1, 200).train), line()

    def literal(samples):
        return -regression(module, samples.tensors).mean().item()

    (still,) = tour(module, regression, [north], Recipe(epochs=1, learning_rate=0)).visits
    assert still.losses[0] == pytest.approx((literal(north.train), literal(north.tune)))
    (short,) = tour(module, regression, [north], Recipe(epochs=3, patience=0)).visits
    assert short.losses[-1][1] == pytest.approx(literal(north.tune))
    (done,) = tour(module, regression, [north], replace(RECIPE, epochs=99)).visits
    assert (short.still_improving, done.still_improving) == (True, False)
    assert len(done.losses) == done.epochs < 99
    (untuned,) = tour(module, regression, [site("north", 1)], Recipe(epochs=1)).visits
    assert (untuned.losses[0][1], untuned.still_improving) == (None, False)


def loader(samples, **options):
    return DataLoader(TensorDataset(*samples.tensors), **options)


@pytest.mark.parametrize(
    "form",
    [
        lambda samples: loader(samples, batch_size=50, shuffle=True),
        lambda samples: loader(samples, batch_size=64, shuffle=True, drop_last=True),
        lambda samples: TensorDataset(*samples.tensors),
    ],
)
def test_a_data_loader_gives_the_exact_fisher_and_tune_loss_and_follows_the_seed(form):
    train, tune = site("north", 1, 150).train, site("north", 1, 70).train
    fragment, (x, y) = Fragment("north", form(train), form(tune)), train.tensors
    modules, state = [line(), line(), line()], torch.get_rng_state()
    for module, seed in zip(modules, (0, 0, 1), strict=True):
        recipe = replace(RECIPE, epochs=4, fisher_passes=999, seed=seed)
        journey = tour(module, regression, [fragment], recipe)
    assert torch.equal(torch.get_rng_state(), state)
    assert modules[0].weight == modules[1].weight != module.weight
    (visit,), slope = journey.visits, module.weight.item()
    exact = ((y - slope * x[:, 0]) * x[:, 0]).square().sum().item()
    assert (visit.samples, journey.anchor.total["weight"].item()) == (150, pytest.approx(exact))
    lowest = -regression(module, tune.tensors).mean().item()
    assert visit.losses[visit.kept_epoch - 1][1] == pytest.approx(lowest)


def test_a_data_loader_keeps_its_sampler_its_workers_and_its_collation():
    def collate(rows):
        x, y = default_collate(rows)
        return {0: x, 1: y, "worker": get_worker_info() is not None}

    def objective(module, batch):
        assert batch["worker"]
        return regression(module, batch)

    options = {"batch_size": 8, "collate_fn": collate, "num_workers": 1}
    train = loader(site("north", 1).train, sampler=SubsetRandomSampler(range(20)), **options)
    train.multiprocessing_context = "fork"
    (visit,) = tour(line(), objective, [Fragment("north", train, None)], Recipe(epochs=1)).visits
    assert visit.samples == 20


@pytest.mark.parametrize("data", [DataLoader(ChainDataset([]), 4), torch.zeros(5, 1)])
def test_data_that_cannot_be_counted_or_batched_is_refused(data):
    with pytest.raises(InputError, match="DataLoader"):
        tour(line(), regression, [Fragment("north", data, None)], RECIPE)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Recipe(epochs="3"), "`epochs` must be a whole number"),
        (lambda: Recipe(fisher=-1), "`fisher` must be a number from 0 up"),
        (lambda: Recipe(cmp_form="other"), "`cmp_form` must be ratio or excess"),
        (lambda: tour(line, regression, [site("a", 1)], RECIPE), "`module` must be a Module"),
        (lambda: tour(line(), regression, site("a", 1), RECIPE), "`fragments` must be a list"),
        (lambda: tour(line(), regression, [site("a", 1)], {}), "`recipe` must be a Recipe"),
        (lambda: tour(line(), regression, [site("a", 1)], RECIPE, round=2), "mean 'rounds'"),
        (lambda: tour(line(), lambda m, b: None, [site("a", 1)], RECIPE), "gave a NoneType"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()
