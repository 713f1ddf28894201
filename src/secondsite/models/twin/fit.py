"""Take a twin through the site-by-site loop: what happens on arrival at a site, and on leaving."""

from dataclasses import replace

import numpy as np
import torch
from scipy.special import logit

from secondsite.data.site import SiteFragment
from secondsite.data.stays.stays import Stays
from secondsite.errors import InputError
from secondsite.models.calibration import (
    MIN_TUNE_PATIENTS,
    TuneRows,
    choose_on_tune,
    note_small_tune_part,
)
from secondsite.models.card import Card
from secondsite.models.site_checks import note_differences, shares_enough
from secondsite.models.twin.batches import StaySamples
from secondsite.models.twin.intervals import calibrate_intervals
from secondsite.models.twin.model import Twin
from secondsite.models.twin.network import TwinNetwork
from secondsite.models.twin.objective import twin_objective
from secondsite.models.twin.settings import TwinSettings
from secondsite.models.twin.static_ensemble_fit import choose_blend_weight, fit_static_ensemble
from secondsite.models.variables import updated_variables
from secondsite.notices import notice
from secondsite.storage.checkpoints import EpochFile
from secondsite.training import Fragment, tour
from secondsite.training.devices import one_thread, seeded

UNTRAINED_RISK = 0.01  # what a twin says until it has met an event


def new_twin(first: SiteFragment[Stays], settings: TwinSettings, device: torch.device) -> Twin:
    """An untrained twin with the first fragment's variables."""
    variables = updated_variables([], first.train, first.name)
    if not any(variable.stays and not variable.treatment for variable in variables):
        raise InputError(f"{first.name} has no measurement to train on. Check its columns.")
    with seeded(np.random.default_rng(settings.recipe.seed), torch.device("cpu")):
        network = TwinNetwork(variables, settings)
    torch.nn.init.zeros_(network.head.weight)
    torch.nn.init.constant_(network.head.bias, logit(UNTRAINED_RISK))
    return Twin(network.to(device), Card(split_seed=settings.recipe.seed))


@one_thread()
def visit(
    twin: Twin, fragment: SiteFragment[Stays], *, last: bool = True, epochs: EpochFile | None = None
) -> None:
    """Train the twin in place. Only the `last` visit with a tune part calibrates the forecasts."""
    network = twin.network
    partial = twin.knows_outcome and not shares_enough(network.variables, fragment.train)
    stop = _as_samples(fragment, twin, partial)
    arrive(twin, fragment)
    recipe = network.settings.recipe
    twin.journey = tour(
        network, twin_objective, [stop], recipe, journey=twin.journey, checkpoint=epochs
    )
    if not partial:
        fit_static_ensemble(twin, stop.train.stays, stop.name, stop.key)
        _choose_on_tune(twin, stop.tune.stays, stop.name)
    if last:
        calibrate_intervals(twin, fragment.tune)


def arrive(twin: Twin, fragment: SiteFragment[Stays]) -> None:
    network, train = twin.network, fragment.train
    note_differences(network.variables, train, fragment.name)
    network.grow(updated_variables(network.variables, train, fragment.name))
    if _has_both_outcomes(train) and not twin.knows_outcome:
        torch.nn.init.constant_(network.head.bias, logit(float(np.nanmean(train.labels))))
        twin.knows_outcome = True


@one_thread()
def settle(twin: Twin, fragment: SiteFragment[Stays]) -> None:
    _choose_on_tune(twin, fragment.tune, fragment.name)
    calibrate_intervals(twin, fragment.tune)


def _has_both_outcomes(stays: Stays) -> bool:
    return bool((stays.labels == 0).any() and (stays.labels == 1).any())


def _as_samples(fragment: SiteFragment[Stays], twin: Twin, partial: bool) -> Fragment[StaySamples]:
    """A `partial` site lacks most of what the twin knows."""
    train, tune, name = fragment.train, fragment.tune, fragment.name
    # One outcome alone would pull every risk to 0 or 1, in training and in early stopping alike.
    if not _has_both_outcomes(train):
        notice(
            f"{name} has no event to train on, or nothing but events. "
            "It teaches the twin to forecast, and its labels are not used."
        )
        train, tune = _unlabelled(train), _unlabelled(tune)
    elif not _has_both_outcomes(tune):
        tune = _unlabelled(tune)
    unchecked = twin.knows_outcome and (
        tune.patients.n_unique() < MIN_TUNE_PATIENTS or not _has_both_outcomes(tune)
    )
    if partial:
        notice(
            f"{name} measures too little of what the twin knows to judge its risks. It moves the "
            "model only by its share of all the data so far, and leaves its calibration as it is."
        )
    elif unchecked:
        note_small_tune_part(name)
    samples = StaySamples(train, twin.network), StaySamples(tune, twin.network)
    return Fragment(name, *samples, fragment.key, partial or unchecked)


def _unlabelled(stays: Stays) -> Stays:
    return replace(stays, labels=np.full_like(stays.labels, np.nan))


def _choose_on_tune(twin: Twin, tune: Stays, name: str) -> None:
    choose_blend_weight(twin, tune)
    rows = TuneRows.of(tune, twin.logits(tune))
    choose_on_tune(twin.card, rows, name, recalibrate=twin.network.settings.recalibrate)
