"""Train a twin at one site: the world model, then the static ensemble, and then their blend."""

import contextlib
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from scipy.special import logit
from torch import Tensor, nn

from secondsite.errors import InputError
from secondsite.learners.base import PlannedVisit
from secondsite.learners.calibration import (
    MIN_TUNE_EVENTS,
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
from secondsite.learners.site_checks import note_differences, shares_enough
from secondsite.learners.torch_io import rounded_visits
from secondsite.learners.twin.batches import (
    PREDICTION_STEPS,
    StaySamples,
    fitting,
    load_batch,
    pack,
)
from secondsite.learners.twin.intervals import calibrate_intervals
from secondsite.learners.twin.layers import bernoulli, ensemble_inputs, gap_ratio
from secondsite.learners.twin.modules import Factories
from secondsite.learners.twin.network import DECODED, TwinNetwork
from secondsite.learners.twin.objective import hidden_labs, twin_objective
from secondsite.learners.twin.predictor import (
    FEWEST_PHOTOGRAPHS,
    TwinPredictor,
    has_enough_photographs,
    image_state_class,
)
from secondsite.learners.twin.settings import TwinSettings, with_usual_gap
from secondsite.learners.variables import Variable, updated_variables, without_rare_values
from secondsite.metrics.calibration import Calibration
from secondsite.metrics.estimate import Undefined
from secondsite.metrics.small_samples import count_patients
from secondsite.notices import notice
from secondsite.sites.records.stays import Stays
from secondsite.sites.records.visits import Visits
from secondsite.sites.site import SiteFragment
from secondsite.storage.checkpoints import EpochFile
from secondsite.tables.durations import UNITS
from secondsite.training import Fragment, Journey, Recipe, Samples, TensorSamples, Terms, tour
from secondsite.training.devices import device_of, one_thread, seeded

if TYPE_CHECKING:
    from secondsite.learners.images.state import ImageState

UNTRAINED_RISK = 0.01  # what a twin predicts until it has trained on an event


def new_network(
    first: SiteFragment[Stays], settings: TwinSettings, factories: Factories | None = None
) -> TwinNetwork:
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
    settings = replace(settings, encoder_inputs=0, transition_inputs=0)  # the network sets them
    with seeded(np.random.default_rng(settings.recipe.seed), torch.device("cpu")):
        network = TwinNetwork(variables, settings, factories)
    if network.by_visit and enough:
        start_from_regression(network, first.train)
    torch.nn.init.zeros_(network.head.weight)
    torch.nn.init.constant_(network.head.bias, logit(UNTRAINED_RISK))
    return network


@one_thread()
def fit_twin(twin: TwinPredictor, visit: PlannedVisit, checkpoint: EpochFile | None) -> None:
    """Train the world model and then the static ensemble at one fragment, and blend them.

    The forecasts' intervals are slow to calibrate, so only a site's final visit does that.
    """
    if not (fragment := readable(twin, visit.fragment)):
        return
    network, limit = twin.network, fragment.train.limits.min_patients
    lacking = twin.knows_outcome and not shares_enough(twin.variables, fragment.train)
    merged = replace(fragment, train=without_rare_values(fragment.train))
    samples = _as_samples(merged, twin, lacking)
    adopt_variables(twin, fragment)
    recipe = twin.recipe if visit.fisher_needed else replace(twin.recipe, anchored=())
    if network.factories:  # the short schedule was chosen for the built-in layers
        recipe = replace(recipe, large=0)
    journey = tour(
        network, twin_objective, [samples], recipe, journey=twin.journey, checkpoint=checkpoint
    )
    visits = rounded_visits(journey.visits, limit, -1, fragment.tune.patients.n_unique())
    twin.journey = replace(journey, visits=visits)
    if not lacking:
        fit_static_ensemble(twin, samples.train.stays, recipe, fragment.name, fragment.key)
        choose_blend_weight(twin, cast(StaySamples, samples.tune).stays)
    if visit.final:
        calibrate_intervals(twin, fragment.tune, fragment.train)


def photo_encoder(
    images: "ImageState | None", fragment: SiteFragment[Stays], device: str
) -> "ImageState | None":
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
    images = images or image_state_class().create(None, device)
    images.fit(train.photographs())
    return images


def readable(twin: TwinPredictor, fragment: SiteFragment[Stays]) -> SiteFragment[Stays] | None:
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
        twin.network = new_network(fragment, settings, twin.network.factories).to(device)
    return fragment


def adopt_variables(twin: TwinPredictor, fragment: SiteFragment[Stays]) -> None:
    """Add a fragment's new variables to the network. At the first fragment that has both outcomes,
    start the risk at its event rate."""
    network, train = twin.network, fragment.train
    note_differences(twin.variables, train, fragment.name)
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
    fragment: SiteFragment[Stays], twin: TwinPredictor, lacking: bool
) -> Fragment[StaySamples]:
    """Return the fragment as the training loop takes it, without labels that would mislead.

    A `lacking` site lacks most of the variables that the twin knows.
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
    if lacking:
        notice(
            f"{name} measures too little of what the twin knows to check its risks. It moves the "
            "model only by its share of all the data so far, and has no part in its calibration.",
            name,
        )
    elif unchecked:
        note_small_tune_part(name)
    samples = StaySamples(train, twin.network), StaySamples(tune, twin.network)
    return Fragment(name, *samples, fragment.key, lacking or unchecked)


def _unlabelled(stays: Stays) -> Stays:
    return replace(stays, labels=np.full_like(stays.labels, np.nan))


RIDGE = 1.0  # on each coefficient, in the errors' own variances


@torch.no_grad()
def start_from_regression(network: TwinNetwork, stays: Stays) -> None:
    """Set what the decoder adds to, by least squares: each variable's trend, its pull towards the
    centre, and its pull towards each running mean. `TwinNetwork.next_values` has those terms.

    A twin of visits starts so, because a small site gives so few updates that the network would not
    get there itself. It learns only a correction, which weight decay shrinks towards this fit.
    """
    scaling, names = network.scaling, network.names
    terms = DECODED - 1  # all but the standard deviation
    products = torch.zeros(len(scaling.measured), terms + 1, terms + 1, dtype=torch.float64)
    for indices in pack(np.arange(len(stays)), stays.lengths, fitting(PREDICTION_STEPS, network)):
        batch = load_batch(stays, indices, names, scaling.centre.device)
        inputs, (scaled, seen) = network.inputs(batch.values), scaling.scale(batch.values)
        last, ratio = inputs.last, gap_ratio(batch.hours, network.settings.usual_gap, scaled)
        gaps = inputs.sums / inputs.counts.clamp(min=1) - last.unsqueeze(-2)
        moves = torch.cat([gaps, (scaled.roll(-1, 0) - last).unsqueeze(-2)], dim=-2) / scaling.drift
        rows = torch.cat([torch.stack([ratio.expand_as(last), last], dim=-2), moves], dim=-2)
        usable = seen[1:] & (inputs.recency[:-1] > 0) & scaling.dynamic
        rows = (rows[:-1] * usable.unsqueeze(-2)).flatten(0, 1).cpu().double()
        products += torch.einsum("nim,njm->mij", rows, rows)
    curvature = products[:, :terms, :terms] + RIDGE * torch.eye(terms)
    found = torch.linalg.solve(curvature, products[:, :terms, terms]).T
    network.regression[[0, *range(2, DECODED)]] = found.to(network.regression)


ENSEMBLE_EPOCHS, ENSEMBLE_PASSES = 8, 100
MOST_SAMPLED = 200_000, 50_000  # steps without and with the event that are held in memory
RATIO = 6  # the most steps without the event in an epoch, for each step with it
BATCH, MIN_BATCHES = 256, 64
DEVICE_OFFSET = 0.2  # the SD, in scaled units, of noise that imitates another site's devices
BLEND_WEIGHTS = (0.0, 0.25, 0.5, 0.75)


@dataclass(frozen=True)
class _Steps:
    """A sample of a site's steps, in which the event is far less rare."""

    inputs: Tensor  # (N, 3, M)
    labels: np.ndarray
    counts: tuple[int, int]  # of the whole site's steps without and with the event

    def __len__(self) -> int:
        return sum(self.counts)

    @property
    def drawn(self) -> tuple[int, int]:
        """The number of steps without and with the event in an epoch."""
        without, events = np.bincount(self.labels).tolist()
        return min(without, RATIO * events), events

    def batches(self, rng: np.random.Generator) -> list[np.ndarray]:
        kinds = (np.flatnonzero(self.labels == label) for label in (0, 1))
        parts = [rng.choice(rows, n, False) for rows, n in zip(kinds, self.drawn, strict=True)]
        order = rng.permutation(np.concatenate(parts))
        return np.array_split(order, min(len(order), max(MIN_BATCHES, len(order) // BATCH)))

    def load(self, indices: np.ndarray, device: torch.device) -> tuple[Tensor, Tensor]:
        return self.inputs[indices].to(device), torch.from_numpy(self.labels[indices]).to(device)


def fit_static_ensemble(
    twin: TwinPredictor, stays: Stays, recipe: Recipe, name: str, key: str
) -> None:
    """Train the ensemble in place on the stays of the fragment `name`, whose key is `key`.

    It has too few epochs to need early stopping. Each site moves it by its share of all the steps
    so far, which came nearer to pooled training than the anchor alone. With one label for each
    stay, its ridge penalty and the hiding of variables did not help, so the preset has them off.
    """
    network = twin.network
    if network.ensemble is None or stays.patients_with_event < MIN_TUNE_EVENTS:
        return
    steps = _sampled_steps(
        twin, stays, np.random.default_rng([recipe.seed, len(twin.ensemble_visits), 1])
    )
    if not all(steps.counts):
        return
    if not network.ensemble.weight.any():
        network.ensemble.bias.fill_(math.log(steps.counts[1] / steps.counts[0]))
    enriched = np.diff(np.log(steps.drawn) - np.log(steps.counts)).item()
    epochs = min(ENSEMBLE_EPOCHS, recipe.epochs)
    recipe = replace(recipe, epochs=epochs, fisher_passes=ENSEMBLE_PASSES, large=0)
    journey = tour(
        nn.ModuleDict({"ensemble": network.ensemble.requires_grad_()}),
        partial(_ensemble_objective, network, enriched),
        [Fragment[Samples](name, steps, TensorSamples(torch.empty(0)), key, cautious=True)],
        replace(recipe, decay=1.0),  # the visit of the rest of the twin has applied it
        journey=Journey(twin.journey.anchor, twin.ensemble_visits),
    )
    network.ensemble.requires_grad_(False)
    twin.journey = replace(twin.journey, anchor=journey.anchor)
    last, undersampled = (
        journey.visits[-1],
        steps.drawn[0] * steps.counts[1] < steps.drawn[1] * steps.counts[0],
    )
    applied = (*(last.applied or ()), *["undersampling"] * undersampled)
    visits = (
        *twin.ensemble_visits,
        replace(last, losses=(), applied=applied),
    )  # no report has losses
    twin.ensemble_visits = rounded_visits(visits, stays.limits.min_patients, first=-1)


def _sampled_steps(twin: TwinPredictor, stays: Stays, rng: np.random.Generator) -> _Steps:
    known = rows_to_learn(stays)
    kinds = [known[stays.labels[known] == label] for label in (0, 1)]
    chosen = np.zeros(len(stays.labels), np.int64)  # how often each step is drawn
    for rows, most in zip(kinds, MOST_SAMPLED, strict=True):
        np.add.at(chosen, rng.choice(rows, min(most, len(rows)), replace=False), 1)
    inputs, labels = [], []
    for batch in twin.batches(stays):
        kept = np.repeat(np.arange(len(batch.rows)), chosen[batch.rows])
        inputs.append(ensemble_inputs(twin.network.inputs(batch.values))[batch.real].cpu()[kept])
        labels.append(stays.labels[batch.rows[kept]].astype(np.int64))
    return _Steps(torch.cat(inputs), np.concatenate(labels), (len(kinds[0]), len(kinds[1])))


def _ensemble_objective(
    network: TwinNetwork, enriched: float, parts: nn.ModuleDict, batch: tuple[Tensor, Tensor]
) -> Terms:
    """Score each member on the label by itself, so that their mean evens out their errors.

    `enriched` is the log odds by which the sample has more events than the site.

    Adam takes steps of the same size for a rare input as for a common one, and weight decay does
    not stop it. Without the ridge penalty, a rare laboratory test gets a large weight from a few
    stays, which misleads the risk at a hospital that orders the test differently.
    """
    (inputs, labels), scaling, settings = batch, network.scaling, network.settings
    if parts.training:
        hidden = hidden_labs(scaling.sparse, len(inputs), settings.lab_dropout)
        if settings.ensemble_dropout:
            hidden |= scaling.dynamic & (torch.rand_like(inputs[:, 0]) < settings.ensemble_dropout)
        offset = (
            DEVICE_OFFSET * torch.randn_like(inputs[:, 0]) * inputs[:, 2].sign() * scaling.dynamic
        )
        inputs = (
            torch.cat([inputs[:, :2] + offset[:, None], inputs[:, 2:]], dim=1) * ~hidden[:, None]
        )
    logits = parts["ensemble"](inputs)
    likelihood = bernoulli(logits + enriched, labels[:, None].expand_as(logits)).sum(-1)
    weights = (parts.get_parameter(f"ensemble.{name}") for name in ("hidden.weight", "weight"))
    squares = torch.stack([weight.square().sum() for weight in weights]).sum()
    loss = settings.ensemble_ridge * len(labels) / 2 * squares - likelihood.sum()
    return Terms(likelihood, loss, logits.mean(-1), labels)


def choose_blend_weight(twin: TwinPredictor, tune: Stays) -> None:
    """Set the ensemble's share of the logit to that with the least log loss once recalibrated."""
    ensemble = twin.network.ensemble
    fewest = max(MIN_TUNE_EVENTS, tune.limits.min_patients)
    if ensemble is None or not ensemble.weight.any() or tune.patients_with_event < fewest:
        return
    known, losses = rows_to_learn(tune), {}
    labels, components = tune.labels[known].astype(np.float64), twin.component_logits(tune)[known]
    for weight in BLEND_WEIGHTS:
        logits = components @ [1 - weight, weight]
        with contextlib.suppress(Undefined):
            fit = Calibration.fit(labels, logits)
            odds = fit.intercept + fit.slope * logits
            losses[weight] = np.logaddexp(0, (1 - 2 * labels) * odds).sum()
    if losses:
        weight = min(losses, key=losses.__getitem__)
        twin.network.blend.copy_(torch.tensor([1 - weight, weight]))
