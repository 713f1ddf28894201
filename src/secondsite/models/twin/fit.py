"""Train a twin at one site."""

from dataclasses import replace

import numpy as np
import torch
from scipy.special import logit

from secondsite.data.site import SiteFragment
from secondsite.data.stays.stays import Stays
from secondsite.data.stays.visits import Visits
from secondsite.data.tables.durations import UNITS
from secondsite.errors import InputError
from secondsite.models.abilities import PhotoEncoder
from secondsite.models.base import PlannedVisit
from secondsite.models.calibration import (
    MIN_TUNE_PATIENTS,
    note_small_tune_part,
)
from secondsite.models.censoring import rows_to_learn
from secondsite.models.registry import photo_encoder_class
from secondsite.models.site_checks import note_differences, shares_enough
from secondsite.models.twin.batches import StaySamples
from secondsite.models.twin.linear_start import start_from_regression
from secondsite.models.twin.model import Twin
from secondsite.models.twin.network import TwinNetwork
from secondsite.models.twin.objective import twin_objective
from secondsite.models.twin.photographs import FEWEST_PHOTOGRAPHS, photograph_count
from secondsite.models.twin.settings import TwinSettings
from secondsite.models.twin.static_ensemble_fit import choose_blend_weight, fit_static_ensemble
from secondsite.models.variables import updated_variables
from secondsite.notices import notice
from secondsite.storage.checkpoints import EpochFile
from secondsite.training import Fragment, tour
from secondsite.training.devices import device_of, one_thread, seeded

UNTRAINED_RISK = 0.01  # what a twin predicts until it has trained on an event


def new_network(first: SiteFragment[Stays], settings: TwinSettings) -> TwinNetwork:
    """Return an untrained network with the first fragment's variables."""
    variables = updated_variables([], first.train, first.name)
    if not any(variable.stays and not variable.treatment for variable in variables):
        raise InputError(f"{first.name} has no measurement to train on. Check its columns.")
    with seeded(np.random.default_rng(settings.recipe.seed), torch.device("cpu")):
        network = TwinNetwork(variables, settings)
    if network.by_visit:
        start_from_regression(network, first.train)
    torch.nn.init.zeros_(network.head.weight)
    torch.nn.init.constant_(network.head.bias, logit(UNTRAINED_RISK))
    return network


@one_thread()
def fit_twin(twin: Twin, visit: PlannedVisit, checkpoint: EpochFile | None) -> None:
    """Train the world model and then the static ensemble at one fragment, and blend them.

    The forecasts' intervals are slow to calibrate, so only a site's final visit does that.
    """
    network, fragment = twin.network, readable(twin, visit.fragment)
    partial = twin.knows_outcome and not shares_enough(twin.table_variables, fragment.train)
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
        twin.calibrate_intervals(fragment.tune, fragment.train)


def photo_encoder(
    images: PhotoEncoder | None, fragment: SiteFragment[Stays], device: str
) -> PhotoEncoder | None:
    """Return the twin's reader of photographs, after choosing its state if this fragment is the
    first with enough of them."""
    train = fragment.train
    if (images and images.names) or not isinstance(train, Visits) or train.photos is None:
        return images
    if photograph_count(train) < FEWEST_PHOTOGRAPHS:
        notice(
            f"{fragment.name} has under {FEWEST_PHOTOGRAPHS} photographs to train on, so the twin "
            "does not learn from them.",
            fragment.name,
        )
        return images
    images = images or photo_encoder_class().create(None, device)
    images.fit(train.photographs())
    return images


def readable(twin: Twin, fragment: SiteFragment[Stays]) -> SiteFragment[Stays]:
    """Return the fragment as the twin reads it, and teach the twin to read any photographs."""
    twin.images = photo_encoder(twin.images, fragment, str(device_of(twin.network)))
    return replace(fragment, train=twin.readable(fragment.train), tune=twin.readable(fragment.tune))


def adopt_variables(twin: Twin, fragment: SiteFragment[Stays]) -> None:
    """Add a fragment's new variables to the network. At the first fragment that has both outcomes,
    start the risk at its event rate."""
    network, train = twin.network, fragment.train
    note_differences(twin.table_variables, train, fragment.name)
    network.grow(updated_variables(network.variables, train, fragment.name))
    if isinstance(train, Visits):  # in whole usual gaps, so that it is no patient's own span
        own = network.settings
        gaps = np.ceil(train.years.max() * UNITS["years"] / own.usual_gap)
        network.settings = replace(
            own, longest_record=max(own.longest_record, gaps * own.usual_gap)
        )
    if _has_both_outcomes(train) and not twin.knows_outcome:
        torch.nn.init.constant_(network.head.bias, logit(_event_rate(train)))
        twin.knows_outcome = True


def _event_rate(stays: Stays) -> float:
    rate = np.nanmean(
        stays.labels if stays.follow_up is None else stays.labels[rows_to_learn(stays)]
    )
    return float(rate) if rate < 1 else 1 - UNTRAINED_RISK  # all the others may have been lost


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
