from dataclasses import replace

import numpy as np
import pytest
import torch
import truth
from builders import make_stays, read_site
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from secondsite.learners.card import Card
from secondsite.learners.options import TwinOptions
from secondsite.learners.registry import load
from secondsite.learners.twin import fit
from secondsite.learners.twin.fit import choose_blend_weight, fit_static_ensemble
from secondsite.learners.twin.layers import KNOTS, piecewise_linear
from secondsite.learners.twin.model import TwinModel
from secondsite.sites.site import SiteFragment


def feverish(count, seed):
    """Stays of ten steps whose risk rises at both ends of a temperature, and that risk."""
    rng = np.random.default_rng(seed)
    temperature = rng.normal(37, 1, (count, 10))
    risk = expit(-5 + 4 * (np.abs(temperature - 37) - 1).clip(0, 1)).ravel()
    return make_stays(*temperature, variables=["Temp"], labels=rng.random(len(risk)) < risk), risk


def twin_for(stays):
    fragment = SiteFragment("a", "a", stays, stays)
    return TwinModel.create(fragment, Card(0), TwinOptions(), "cpu")


def test_the_pieces_add_up_to_the_value_between_the_outer_knots():
    values = torch.linspace(-6, 6, 49)
    view = torch.stack([values, -values, torch.ones(49)], dim=1)[..., None]
    found = piecewise_linear(view)
    each = found[:, :-1].unflatten(1, (-1, 2))
    total = (each * torch.tensor(KNOTS).diff()[:, None]).sum(1)
    torch.testing.assert_close(total, torch.stack([values, -values], dim=1).clamp(-4, 4))
    assert each.abs().max() == 1
    assert not each[24].any()  # at 0, which is also what a missing value reads


@pytest.mark.parametrize("held", [fit.MOST_SAMPLED, (3000, 600)])
def test_it_learns_a_threshold_and_undoes_its_sampling(held, monkeypatch):
    monkeypatch.setattr(fit, "MOST_SAMPLED", held)
    (train, _), (test, risk) = feverish(4000, 0), feverish(2000, 1)
    twin = twin_for(train)
    fit_static_ensemble(twin, train, twin.recipe, "a", "a")
    choose_blend_weight(twin, test)
    found = expit(twin.component_logits(test)[:, 1])
    assert roc_auc_score(test.labels, found) > roc_auc_score(test.labels, risk) - 0.02
    assert found.mean() == pytest.approx(risk.mean(), rel=0.15)
    assert twin.network.blend[1] > 0


def test_a_site_with_few_events_neither_trains_it_nor_gives_it_weight():
    train, _ = feverish(30, 0)
    twin = twin_for(train)
    fit_static_ensemble(twin, train, twin.recipe, "a", "a")
    choose_blend_weight(twin, feverish(2000, 1)[0])
    assert (twin.ensemble_visits, twin.network.blend.tolist()) == ((), [1, 0])


def test_an_ensemble_that_knows_nothing_gets_no_weight(skilled):
    twin = load(skilled, "cpu")
    tune = read_site(truth.site(truth.cohort(truth.NORTH, 1000, 1)[1])).data
    twin.network.ensemble.weight.normal_(0, 3, generator=torch.Generator().manual_seed(0))
    twin.network.blend.fill_(0.5)
    choose_blend_weight(twin, tune)
    assert twin.network.blend.tolist() == [1, 0]


def test_a_small_later_site_moves_it_by_its_share():
    (large, _), (small, _) = feverish(4000, 0), feverish(200, 1)
    twin = twin_for(large)
    fit_static_ensemble(twin, large, twin.recipe, "a", "a")
    fit_static_ensemble(
        twin, replace(small, labels=np.roll(small.labels, 5)), twin.recipe, "b", "b"
    )
    assert len(twin.ensemble_visits) == 2
    assert roc_auc_score(large.labels, twin.component_logits(large)[:, 1]) > 0.85
