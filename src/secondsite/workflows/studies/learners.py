"""Train one trial's model, of any kind."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch

from secondsite.data.site import SiteFragment
from secondsite.storage.card import Card
from secondsite.training import Recipe
from secondsite.twin.settings import preset_for
from secondsite.twin.train import new_twin, train_on
from secondsite.workflows.itinerary import recipe_changes
from secondsite.workflows.studies.baselines import fit_baseline
from secondsite.workflows.studies.settings import Scenario
from secondsite.workflows.studies.trials import Trial


class Predictor(Protocol):
    card: Card

    def logits(self, data: Any) -> np.ndarray: ...


def learn(
    trial: Trial,
    scenario: Scenario,
    fragments: Sequence[SiteFragment],
    card: Card,
    device: torch.device,
    after_each: Callable[[Predictor], None],
) -> Predictor:
    """`after_each` is called as a model leaves each fragment."""
    method = trial.method
    if method.kind in ("logistic", "lightgbm"):
        return fit_baseline(method.kind, fragments[0], card)
    changed = recipe_changes(method.fisher, method.cmp, method.cmp_form, method.epochs, trial.seed)
    if method.kind == "images":
        return _images(trial, scenario, fragments, card, device, after_each, changed)
    settings = preset_for(method.preset, fragments[0].train.target)
    settings = replace(settings, recipe=changed(settings.recipe), world_model=method.kind == "twin")
    twin = new_twin(fragments[0], settings, device)
    twin.card = card
    train_on(twin, fragments, method.rounds, lambda: after_each(twin), intervals=False)
    return twin


def _images(
    trial: Trial,
    scenario: Scenario,
    fragments: Sequence[SiteFragment],
    card: Card,
    device: torch.device,
    after_each: Callable[[Predictor], None],
    changed: Callable[[Recipe], Recipe],
) -> Predictor:
    from secondsite.vision import train  # it needs the extra
    from secondsite.vision.creation import Wish, draft

    backbone = scenario.backbone, scenario.weights, scenario.frozen, scenario.size
    wish = Wish(trial.method.preset, *backbone, None, False, trial.seed)
    model = draft(wish).finished(card, (), device)
    settings = model.network.settings
    model.network.settings = replace(settings, recipe=changed(settings.recipe))
    train.train_on(model, fragments, trial.method.rounds, lambda: after_each(model))
    return model
