"""Train one trial's model, of any kind."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch

from secondsite.data.site import SiteFragment
from secondsite.models.card import Card
from secondsite.models.options import TrainOptions
from secondsite.models.tabular import fit_baseline
from secondsite.models.twin.fit import new_twin, visit
from secondsite.models.twin.model import Twin
from secondsite.models.twin.settings import preset_for
from secondsite.studies.design import Trial
from secondsite.studies.settings import OF_IMAGES, Scenario
from secondsite.training import Recipe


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
    begun: dict[Trial, Twin],
) -> Predictor:
    """`after_each` is called as a model leaves each fragment. `begun` keeps twins as they left
    their first, for other trials with the same start."""
    method = trial.method
    if method.kind in ("logistic", "lightgbm"):
        return fit_baseline(method.kind, fragments[0], card)
    changed = TrainOptions(
        fisher=method.fisher,
        cmp=method.cmp,
        cmp_form=method.cmp_form,
        epochs=method.epochs,
        seed=trial.seed,
    ).changed
    if method.kind == "images":
        return _images(trial, scenario, fragments, card, device, after_each, changed)
    settings = preset_for(method.preset, fragments[0].train.target)
    settings = replace(settings, recipe=changed(settings.recipe))
    if method.kind == "gru":
        settings = replace(settings, world_model=False, panel=0)
    visits = list(fragments) * method.rounds

    def train(twin: Twin, fragment: SiteFragment, *, fisher_is_used: bool) -> Twin:
        recipe = settings.recipe if fisher_is_used else replace(settings.recipe, anchored=())
        twin.network.settings = replace(settings, recipe=recipe)
        visit(twin, fragment, last=False)
        return twin

    if (start := trial.start) not in begun:
        begun[start] = replace(new_twin(visits[0], settings, device), card=card)
        train(begun[start], visits[0], fisher_is_used=len(visits) > 1)
    after_each(twin := copy.deepcopy(begun[start]))
    for left, fragment in zip(reversed(range(len(visits) - 1)), visits[1:], strict=True):
        after_each(train(twin, fragment, fisher_is_used=bool(method.fisher and left)))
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
    from secondsite.models.images import fit as train  # it needs the extra
    from secondsite.models.images.build import Wish, draft

    shape = scenario.model_dump(include=OF_IMAGES)
    wish = Wish(trial.method.preset, trial.seed, **shape)
    model = draft(wish).finished(card, (), device)
    settings = model.network.settings
    model.network.settings = replace(settings, recipe=changed(settings.recipe))
    for fragment in list(fragments) * trial.method.rounds:
        train.visit(model, fragment)
        after_each(model)
    return model
