"""Train a twin at one site."""

from dataclasses import replace

import numpy as np
import torch
from scipy.special import logit

from secondsite.data.site import SiteFragment
from secondsite.data.stays.stays import Stays
from secondsite.errors import InputError
from secondsite.models.base import PlannedVisit
from secondsite.models.calibration import (
    MIN_TUNE_PATIENTS,
    note_small_tune_part,
)
from secondsite.models.site_checks import note_differences, shares_enough
from secondsite.models.twin.batches import StaySamples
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

UNTRAINED_RISK = 0.01  # what a twin predicts until it has trained on an event


def new_network(first: SiteFragment[Stays], settings: TwinSettings) -> TwinNetwork:
    """Return an untrained network with the first fragment's variables."""
    variables = updated_variables([], first.train, first.name)
    if not any(variable.stays and not variable.treatment for variable in variables):
        raise InputError(f"{first.name} has no measurement to train on. Check its columns.")
    with seeded(np.random.default_rng(settings.recipe.seed), torch.device("cpu")):
        network = TwinNetwork(variables, settings)
    torch.nn.init.zeros_(network.head.weight)
    torch.nn.init.constant_(network.head.bias, logit(UNTRAINED_RISK))
    return network


@one_thread()
def fit_twin(twin: Twin, visit: PlannedVisit, checkpoint: EpochFile | None) -> None:
    """Train the world model and then the static ensemble at one fragment, and blend them.

    The forecasts' intervals are slow to calibrate, so only a site's final visit does that.
    """
    network, fragment = twin.network, visit.fragment
    partial = twin.knows_outcome and not shares_enough(network.variables, fragment.train)
    samples = _as_samples(fragment, twin, partial)
    adopt_variables(twin, fragment)
    recipe = twin.recipe if visit.fisher_needed else replace(twin.recipe, anchored=())
    twin.journey = tour(
        network, twin_objective, [samples], recipe, journey=twin.journey, checkpoint=checkpoint
    )
    if not partial:
        fit_static_ensemble(twin, samples.train.stays, recipe, fragment.name, fragment.key)
        choose_blend_weight(twin, samples.tune.stays)
    if visit.final:
        twin.calibrate_intervals(fragment.tune)


def adopt_variables(twin: Twin, fragment: SiteFragment[Stays]) -> None:
    """Add a fragment's new variables to the network. At the first fragment that has both outcomes,
    start the risk at its event rate."""
    network, train = twin.network, fragment.train
    note_differences(network.variables, train, fragment.name)
    network.grow(updated_variables(network.variables, train, fragment.name))
    if _has_both_outcomes(train) and not twin.knows_outcome:
        torch.nn.init.constant_(network.head.bias, logit(float(np.nanmean(train.labels))))
        twin.knows_outcome = True


def _has_both_outcomes(stays: Stays) -> bool:
    return bool((stays.labels == 0).any() and (stays.labels == 1).any())


def _as_samples(fragment: SiteFragment[Stays], twin: Twin, partial: bool) -> Fragment[StaySamples]:
    """Return the fragment as the training loop takes it, without labels that would mislead.

    A `partial` site lacks most of the variables that the twin knows.
    """
    train, tune, name = fragment.train, fragment.tune, fragment.name
    # One outcome alone would pull every risk to 0 or 1, in training and in early stopping alike.
    if not _has_both_outcomes(train):
        notice(
            f"{name} has no event to train on, or nothing but events. "
            + ("It teaches the twin to forecast, and its" if train.target.timed else "Its")
            + " labels are not used.",
            name,
        )
        train, tune = _unlabelled(train), _unlabelled(tune)
    elif not _has_both_outcomes(tune):
        tune = _unlabelled(tune)
    unchecked = twin.knows_outcome and (
        tune.patients.n_unique() < MIN_TUNE_PATIENTS or not _has_both_outcomes(tune)
    )
    if partial:
        notice(
            f"{name} measures too little of what the twin knows to check its risks. It moves the "
            "model only by its share of all the data so far, and has no part in its calibration.",
            name,
        )
    elif unchecked:
        note_small_tune_part(name)
    samples = StaySamples(train, twin.network), StaySamples(tune, twin.network)
    return Fragment(name, *samples, fragment.key, partial or unchecked)


def _unlabelled(stays: Stays) -> Stays:
    return replace(stays, labels=np.full_like(stays.labels, np.nan))
