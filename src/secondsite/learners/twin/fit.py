"""Train a twin at one site."""

from dataclasses import replace

import numpy as np
import torch
from scipy.special import logit

from secondsite.errors import InputError
from secondsite.learners.abilities import PhotoEncoder
from secondsite.learners.base import PlannedVisit
from secondsite.learners.calibration import (
    MIN_TUNE_PATIENTS,
    note_small_tune_part,
)
from secondsite.learners.censoring import rows_to_learn
from secondsite.learners.few_patients import (
    has_enough_patients,
    note_skipped,
    patient_numbers,
    reached_by,
    rough,
)
from secondsite.learners.registry import photo_encoder_class
from secondsite.learners.site_checks import note_differences, shares_enough
from secondsite.learners.torch_io import rounded_visits
from secondsite.learners.twin.batches import StaySamples
from secondsite.learners.twin.linear_start import start_from_regression
from secondsite.learners.twin.model import TwinModel
from secondsite.learners.twin.network import TwinNetwork
from secondsite.learners.twin.objective import twin_objective
from secondsite.learners.twin.photographs import FEWEST_PHOTOGRAPHS, has_enough_photographs
from secondsite.learners.twin.settings import TwinSettings, with_usual_gap
from secondsite.learners.twin.static_ensemble_fit import choose_blend_weight, fit_static_ensemble
from secondsite.learners.variables import Variable, updated_variables, without_rare_values
from secondsite.metrics.small_samples import count_patients
from secondsite.notices import notice
from secondsite.sites.records.stays import Stays
from secondsite.sites.records.visits import Visits
from secondsite.sites.site import SiteFragment
from secondsite.storage.checkpoints import EpochFile
from secondsite.tables.durations import UNITS
from secondsite.training import Fragment, tour
from secondsite.training.devices import device_of, one_thread, seeded

UNTRAINED_RISK = 0.01  # what a twin predicts until it has trained on an event


def new_network(first: SiteFragment[Stays], settings: TwinSettings) -> TwinNetwork:
    """Return an untrained network with the first fragment's variables.

    If that fragment is too small to learn from, the network knows no variable, and is replaced at
    the first one that is not.
    """
    variables: tuple[Variable, ...] = (Variable(""),)
    if enough := has_enough_patients(first.train):
        variables = updated_variables([], first.train, first.name)
        if not any(variable.stays and not variable.treatment for variable in variables):
            raise InputError(
                f"{first.name} has no measurement to train on, or none that "
                f"{first.train.limits.min_patients} training patients have. Check its columns."
            )
    with seeded(np.random.default_rng(settings.recipe.seed), torch.device("cpu")):
        network = TwinNetwork(variables, settings)
    if network.by_visit and enough:
        start_from_regression(network, first.train)
    torch.nn.init.zeros_(network.head.weight)
    torch.nn.init.constant_(network.head.bias, logit(UNTRAINED_RISK))
    return network


@one_thread()
def fit_twin(twin: TwinModel, visit: PlannedVisit, checkpoint: EpochFile | None) -> None:
    """Train the world model and then the static ensemble at one fragment, and blend them.

    The forecasts' intervals are slow to calibrate, so only a site's final visit does that.
    """
    if not (fragment := readable(twin, visit.fragment)):
        return
    network, limit = twin.network, fragment.train.limits.min_patients
    partial = twin.knows_outcome and not shares_enough(twin.table_variables, fragment.train)
    merged = replace(fragment, train=without_rare_values(fragment.train))
    samples = _as_samples(merged, twin, partial)
    adopt_variables(twin, fragment)
    recipe = twin.recipe if visit.fisher_needed else replace(twin.recipe, anchored=())
    journey = tour(
        network, twin_objective, [samples], recipe, journey=twin.journey, checkpoint=checkpoint
    )
    twin.journey = replace(journey, visits=rounded_visits(journey.visits, limit, first=-1))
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
    if not has_enough_photographs(train):
        notice(
            f"{fragment.name} has under {FEWEST_PHOTOGRAPHS} photographs to train on, or has "
            f"them of under {train.limits.min_patients} patients, so the twin does not learn from "
            "them.",
            fragment.name,
        )
        return images
    images = images or photo_encoder_class().create(None, device)
    images.fit(train.photographs())
    return images


def readable(twin: TwinModel, fragment: SiteFragment[Stays]) -> SiteFragment[Stays] | None:
    """Return the fragment as the twin reads it, and teach the twin to read any photographs.

    Return None, with a notice, if the fragment is too small to learn from.
    """
    if not has_enough_patients(fragment.train):
        note_skipped(fragment)
        return None
    device, settings = device_of(twin.network), twin.network.settings
    twin.images = photo_encoder(twin.images, fragment, str(device))
    train, tune = twin.readable(fragment.train), twin.readable(fragment.tune)
    fragment = replace(fragment, train=train, tune=tune)
    if not twin.variables_in_use:
        if isinstance(train, Visits):
            settings = with_usual_gap(settings, train, fragment.name)
        twin.network = new_network(fragment, settings).to(device)
    return fragment


def adopt_variables(twin: TwinModel, fragment: SiteFragment[Stays]) -> None:
    """Add a fragment's new variables to the network. At the first fragment that has both outcomes,
    start the risk at its event rate."""
    network, train = twin.network, fragment.train
    note_differences(twin.table_variables, train, fragment.name)
    network.grow(updated_variables(network.variables, train, fragment.name))
    limit = train.limits.min_patients
    if isinstance(train, Visits):  # in whole usual gaps, so that it is no patient's exact span
        settings, patient = network.settings, patient_numbers(train)[train.stay_of_row]
        hours = reached_by(limit, train.years, patient) * UNITS["years"]
        longest = np.ceil(hours / settings.usual_gap) * settings.usual_gap
        network.settings = replace(settings, longest_record=max(settings.longest_record, longest))
    if _with_rarer_outcome(train) >= limit and not twin.knows_outcome:
        odds = logit(_event_rate(train))
        torch.nn.init.constant_(network.head.bias, rough(odds, train.patients.n_unique(), limit))
        twin.knows_outcome = True


def _event_rate(stays: Stays) -> float:
    rate = np.nanmean(
        stays.labels if stays.follow_up is None else stays.labels[rows_to_learn(stays)]
    )
    return float(rate) if rate < 1 else 1 - UNTRAINED_RISK  # all the others may have been lost


def _with_rarer_outcome(stays: Stays) -> int:
    """Count the patients with the event or those with a step without it, whichever are fewer."""
    patient = patient_numbers(stays)[stays.stay_of_row]
    return min(count_patients(patient[stays.labels == label]) for label in (0, 1))


def _as_samples(
    fragment: SiteFragment[Stays], twin: TwinModel, partial: bool
) -> Fragment[StaySamples]:
    """Return the fragment as the training loop takes it, without labels that would mislead.

    A `partial` site lacks most of the variables that the twin knows.
    """
    train, tune, name = fragment.train, fragment.tune, fragment.name
    # One outcome alone would pull every risk to 0 or 1, in training and in early stopping alike.
    # The risk would also single out the patients with an outcome that very few have.
    if _with_rarer_outcome(train) < (limit := train.limits.min_patients):
        notice(
            f"{name} has under {limit} training patients with the event or without it. "
            + ("It teaches the twin to forecast, and its" if train.target.timed else "Its")
            + " labels are not used.",
            name,
        )
        train, tune = _unlabelled(train), _unlabelled(tune)
    elif not _with_rarer_outcome(tune):
        tune = _unlabelled(tune)
    unchecked = twin.knows_outcome and (
        tune.patients.n_unique() < MIN_TUNE_PATIENTS or not _with_rarer_outcome(tune)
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
