"""Train the static ensemble at a site, on single steps, and choose its weight in the risk."""

import contextlib
import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from secondsite.learners.calibration import MIN_TUNE_EVENTS
from secondsite.learners.censoring import rows_to_learn
from secondsite.learners.torch_io import rounded_visits
from secondsite.learners.twin.distributions import bernoulli
from secondsite.learners.twin.model import TwinModel
from secondsite.learners.twin.network import TwinNetwork
from secondsite.learners.twin.objective import hidden_labs
from secondsite.learners.twin.static_ensemble import ensemble_inputs
from secondsite.metrics.calibration import Calibration
from secondsite.metrics.estimate import Undefined
from secondsite.sites.records.stays import Stays
from secondsite.training import Fragment, Journey, Recipe, Samples, TensorSamples, Terms, tour

EPOCHS, FISHER_PASSES = 8, 100
MOST_SAMPLED = 200_000, 50_000  # steps without and with the event that are held in memory
RATIO = 6  # the most steps without the event in an epoch, for each step with it
BATCH, MIN_BATCHES = 256, 64
DEVICE_OFFSET = 0.2  # the SD, in scaled units, of noise that imitates another site's devices
BLEND_WEIGHTS = (0.0, 0.25, 0.5, 0.75)
UNDERSAMPLING = (
    f"The twin's static ensemble was trained with undersampling: each epoch drew at most {RATIO} "
    "steps without the event for each step with it. Its logit was then shifted back to the site's "
    "own event rate, and the twin was calibrated on tune data that was not resampled. The rest of "
    "the twin learned from all the steps."
)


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


def fit_static_ensemble(twin: TwinModel, stays: Stays, recipe: Recipe, name: str, key: str) -> None:
    """Train the ensemble in place on the stays of the fragment `name`, whose key is `key`.

    It has too few epochs to need early stopping. Each site moves it by its share of all the steps
    so far, which came nearer to pooled training than the anchor alone.
    """
    network = twin.network
    if network.panel is None or stays.patients_with_event < MIN_TUNE_EVENTS:
        return
    steps = _sampled_steps(
        twin, stays, np.random.default_rng([recipe.seed, len(twin.panel_visits), 1])
    )
    if not all(steps.counts):
        return
    if not network.panel.weight.any():
        network.panel.bias.fill_(math.log(steps.counts[1] / steps.counts[0]))
    enriched = np.diff(np.log(steps.drawn) - np.log(steps.counts)).item()
    recipe = replace(recipe, epochs=min(EPOCHS, recipe.epochs), fisher_passes=FISHER_PASSES)
    journey = tour(
        nn.ModuleDict({"panel": network.panel.requires_grad_()}),
        partial(_objective, network, enriched),
        [Fragment[Samples](name, steps, TensorSamples(torch.empty(0)), key, cautious=True)],
        replace(recipe, decay=1.0),  # the visit of the rest of the twin has applied it
        journey=Journey(twin.journey.anchor, twin.panel_visits),
    )
    network.panel.requires_grad_(False)
    twin.journey = replace(twin.journey, anchor=journey.anchor)
    twin.panel_visits = rounded_visits(journey.visits, stays.limits.min_patients, first=-1)


def _sampled_steps(twin: TwinModel, stays: Stays, rng: np.random.Generator) -> _Steps:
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


def _objective(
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
    logits = parts["panel"](inputs)
    likelihood = bernoulli(logits + enriched, labels[:, None].expand_as(logits)).sum(-1)
    weights = (parts.get_parameter(f"panel.{name}") for name in ("hidden.weight", "weight"))
    squares = torch.stack([weight.square().sum() for weight in weights]).sum()
    loss = settings.ensemble_ridge * len(labels) / 2 * squares - likelihood.sum()
    return Terms(likelihood, loss, logits.mean(-1), labels)


def choose_blend_weight(twin: TwinModel, tune: Stays) -> None:
    """Set the ensemble's share of the logit to that with the least log loss once recalibrated."""
    ensemble = twin.network.panel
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
        twin.network.say.copy_(torch.tensor([1 - weight, weight]))
