from dataclasses import replace

import pytest
import torch
import truth
from torch import nn

from secondsite import Twin, load
from secondsite.learners.options import TwinOptions
from secondsite.learners.twin.layers import Blocks
from secondsite.learners.twin.settings import PRESETS
from secondsite.storage.checkpoints import EpochFile, JobStore
from secondsite.training import Fragment, Recipe, TensorSamples, tour
from secondsite.training.fit import recipe_for
from secondsite.training.muon import Muon

RECIPE = Recipe(epochs=15, learning_rate=0.002, large=200, muon="0", anchored=())


def network():
    torch.manual_seed(0)
    return nn.Sequential(Blocks((2, 4), (3, 2)), nn.Tanh(), nn.Linear(8, 1))


def squared_error(module, batch):
    return -((module(batch[0])[:, 0] - batch[0].sum(1)) ** 2)


def site(rows):
    samples = TensorSamples(torch.randn(rows, 6, generator=torch.Generator().manual_seed(0)))
    return Fragment("north", samples, samples)


@pytest.mark.parametrize(
    ("samples", "first", "later"), [(199, 15, 15), (200, 5, 3), (400, 3, 2), (10**6, 3, 2)]
)
def test_only_a_large_fragment_gets_fewer_epochs_unless_the_user_gave_them(samples, first, later):
    left_out, given = (TwinOptions(epochs=epochs).applied_to(RECIPE) for epochs in (None, 15))
    for trained, epochs in enumerate((first, later)):
        assert recipe_for(left_out, samples, trained=trained).epochs == epochs
        assert recipe_for(given, samples, trained=trained) == replace(RECIPE, large=0)


def test_the_rate_falls_to_zero_and_the_visit_does_not_count_as_cut_short(monkeypatch):
    rates, step = [], Muon.step
    monkeypatch.setattr(Muon, "step", lambda o: rates.append(o.param_groups[0]["lr"]) or step(o))
    (visit,) = tour(network(), squared_error, [site(200)], RECIPE).visits
    assert rates == pytest.approx([0.006] * 8 + [0.006 * left / 12 for left in range(12, 0, -1)])
    assert (visit.kept_epoch, visit.still_improving) == (5, False)
    assert visit.applied == ("short schedule",)
    (small,) = tour(network(), squared_error, [site(199)], RECIPE).visits
    assert (len(rates), small.still_improving, small.applied) == (20, True, ("early stopping",))


def test_muon_moves_a_hidden_layer_as_torch_does_and_the_rest_as_adamw_does():
    ours, theirs = network(), nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1))
    start = nn.utils.parameters_to_vector(ours.parameters()).detach()
    nn.utils.vector_to_parameters(start.clone(), theirs.parameters())
    hidden, *rest = theirs.parameters()
    optimisers = (
        Muon(ours, ("0",), lr=0.01, weight_decay=0.3),
        torch.optim.AdamW(rest, lr=0.01, weight_decay=0.3),
        torch.optim.Muon(  # its updates have a root mean square of 0.2, where ours have 0.3
            [hidden], lr=0.015, weight_decay=0.2, momentum=0.9, adjust_lr_fn="match_rms_adamw"
        ),
    )
    for _ in range(4):
        for one, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            one.grad = torch.randn_like(one)
            other.grad = one.grad.view_as(other).clone()
        for optimiser in optimisers:
            optimiser.step()
    moves = [nn.utils.parameters_to_vector(each.parameters()) - start for each in (ours, theirs)]
    assert (moves[0] - moves[1])[:48].norm() < 0.03 * moves[1][:48].norm()  # torch has 16 bits
    torch.testing.assert_close(moves[0][48:], moves[1][48:])


def test_it_resumes_exactly(tmp_path, monkeypatch):
    def write_the_second(self, content):
        if (file := content()).details["epoch"] == 2:
            self.store.put("epoch", replace(file, details=file.details | {"tag": self.tag}))

    monkeypatch.setattr(EpochFile, "write_if_due", write_the_second)
    whole, resumed, checkpoint = network(), network(), EpochFile(JobStore(tmp_path), "north")
    tour(whole, squared_error, [site(200)], RECIPE, checkpoint=checkpoint)
    torch.nn.init.zeros_(resumed[2].weight)
    tour(resumed, squared_error, [site(200)], RECIPE, checkpoint=checkpoint)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_the_default_twin_follows_it(tmp_path, monkeypatch, few_paths, large_batches):
    default = PRESETS["default"]
    monkeypatch.setitem(
        PRESETS, "default", replace(default, recipe=replace(default.recipe, large=1))
    )
    site = truth.site(truth.cohort(truth.NORTH, 60, 0)[1])
    twin = Twin(width=8, state=4, memory=4, decoding=4).fit(site)
    assert twin.history_["epoch"].to_list() == [1, 2, 3]
    twin.save(tmp_path / "twin.safetensors")
    assert load(tmp_path / "twin.safetensors").get_params()["epochs"] is None
