import numpy as np
import pytest
import torch
from references import exact_fisher, median_error
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits as bce

from secondsite.training import Anchor, TensorSamples, signed_fisher


def logistic(module, batch):
    return -bce(module(batch[0])[:, 0], batch[1], reduction="none")


def estimate(module, samples, passes, objective=logistic):
    parameters = dict(module.named_parameters())
    return signed_fisher(module, objective, samples, parameters, passes, np.random.default_rng(0))


@pytest.mark.parametrize("batch_size", [1, 2, 64])
def test_opposite_gradients_do_not_cancel(batch_size):
    module = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(module.weight)
    samples = TensorSamples(torch.ones(2, 1), torch.tensor([1.0, 0]), batch_size=batch_size)
    assert estimate(module, samples, 200)["weight"].item() / 2 == pytest.approx(0.25, abs=1e-6)


def test_equal_gradients_in_one_pass_do_not_reinforce():
    # Each gradient is ½. Without signs, a batch of 50 would give 50 times the sum of the squares.
    module = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(module.weight)
    samples = TensorSamples(torch.ones(20_000, 1), torch.ones(20_000), batch_size=50)
    assert estimate(module, samples, 1)["weight"].item() / 20_000 == pytest.approx(0.25, rel=0.2)


def test_it_matches_exact_gradients_with_dropout_and_batch_norm_off():
    torch.manual_seed(0)
    module = nn.Sequential(
        nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(), nn.Linear(8, 1)
    )
    samples = TensorSamples(torch.randn(300, 5), torch.ones(300), batch_size=50)
    fast = estimate(module, samples, 600)
    assert module.training
    assert not module[1].running_mean.any()
    assert median_error(fast, exact_fisher(module.eval(), logistic, samples)) < 0.06


def test_recurrent_dropout_is_off_and_then_restored():
    torch.manual_seed(0)
    gru = nn.GRU(2, 3, num_layers=2, dropout=0.5, batch_first=True)
    samples = TensorSamples(torch.randn(20, 4, 2))

    def each_step(module, batch):
        return -module(batch[0])[0].square().sum(-1)

    fast = estimate(gru, samples, 600, each_step)
    assert gru.dropout == 0.5
    assert median_error(fast, exact_fisher(gru.eval(), each_step, samples)) < 0.08


def test_an_unused_parameter_has_no_information_and_no_graph():
    module = nn.Linear(1, 1)
    module.unused = nn.Parameter(torch.ones(2))
    found = estimate(module, TensorSamples(torch.ones(2, 1), torch.ones(2)), 1)["unused"]
    assert found.tolist() == [0, 0]
    assert not found.requires_grad


def test_a_mean_log_likelihood_is_refused():
    samples = TensorSamples(torch.ones(2, 1), torch.ones(2))
    with pytest.raises(ValueError, match="each sample's"):
        estimate(nn.Linear(1, 1), samples, 1, lambda *arguments: logistic(*arguments).mean())


def test_the_anchor_carries_one_sum_and_follows_growth():
    first = Anchor().add({"weight": torch.tensor([[8.0]])}, decay=0.5)
    anchor = first.add({"weight": torch.tensor([[2.0, 10.0]])}, decay=0.5)
    assert anchor.total["weight"].tolist() == [[6, 10]]
    module = nn.Linear(3, 1)
    at_site = anchor.at_site(module, samples=4)
    with torch.no_grad():
        module.weight += torch.tensor([1.0, 2, 3])
        module.bias += 5
    assert at_site.penalty().item() == pytest.approx((6 * 1 + 10 * 4) / 4 / 2)
