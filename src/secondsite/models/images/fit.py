"""Take a classifier through the site-by-site loop."""

from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from secondsite.data.photos.photos import Photos
from secondsite.data.site import SiteFragment
from secondsite.errors import InputError
from secondsite.models.calibration import (
    MIN_TUNE_PATIENTS,
    TuneRows,
    choose_on_tune,
    note_small_tune_part,
)
from secondsite.models.images.features import pooled_features
from secondsite.models.images.model import Classifier
from secondsite.models.images.network import ImageNetwork
from secondsite.models.images.samples import PixelSamples, terms
from secondsite.notices import notice
from secondsite.storage.checkpoints import EpochFile
from secondsite.training import Fragment, TensorSamples, Terms, tour
from secondsite.training.objective import Objective


def visit(
    model: Classifier,
    fragment: SiteFragment[Photos],
    *,
    last: bool = True,
    epochs: EpochFile | None = None,
) -> None:
    """Train the classifier in place. Its `last` visit is like any other."""
    network, settings = model.network, model.network.settings
    arrive(model, fragment)
    with ExitStack() as files:
        if settings.frozen:
            stop = _on_features(model, fragment)
        else:
            train, tune = (
                files.enter_context(PixelSamples(part, settings.framing, settings.batch_size))
                for part in (fragment.train, fragment.tune)
            )
            cautious = bool(model.journey.visits) and _too_little_tune(fragment)
            stop = Fragment(fragment.name, train, tune, fragment.key, cautious)
        model.journey = tour(
            nn.ModuleDict({"head": network.head}) if settings.frozen else network,
            _head_objective(model) if settings.frozen else pixel_objective(model),
            [stop],
            settings.recipe,
            journey=model.journey,
            checkpoint=epochs,
        )
    settle(model, fragment)


def arrive(model: Classifier, fragment: SiteFragment[Photos]) -> None:
    require_contrast(fragment)
    network = model.network
    if not (model.journey.visits or network.head.weight.any() or model.card.sites):
        _start(model, fragment.train)
    model.unpruned = None
    zeroed = [change for change in model.card.changes if change.startswith("backbone-")]
    if zeroed and not network.settings.frozen:
        notice("Training lets the backbone's zeroed weights grow back. --frozen would keep them.")
        model.card.changes = tuple(c for c in model.card.changes if c not in zeroed)


def settle(model: Classifier, fragment: SiteFragment[Photos]) -> None:
    choose_at(model, fragment.tune, fragment.name, recalibrate=True)


def pixel_objective(model: Classifier) -> Objective:
    def objective(network: ImageNetwork, batch: tuple[Tensor, Tensor]) -> Terms:
        return terms(model.card.outcome.task, network(batch[0]), batch[1])

    return objective


def _head_objective(model: Classifier) -> Objective:
    ridge = model.network.settings.ridge * len(model.mask)

    def objective(parts: nn.ModuleDict, batch: tuple[Tensor, Tensor, Tensor]) -> Terms:
        features, labels, share = batch
        found = terms(model.card.outcome.task, parts["head"](features), labels)
        prior = ridge * share.sum() * (model.network.head.weight**2).sum()
        return replace(found, loss=prior - found.log_likelihood.sum())

    return objective


def _on_features(model: Classifier, fragment: SiteFragment[Photos]) -> Fragment:
    train = fragment.train
    features, labels = torch.from_numpy(model.features(train)), torch.from_numpy(train.labels)
    share = torch.full((len(train),), 1 / len(train))  # of the prior
    samples = TensorSamples(features, labels, share, batch_size=model.network.settings.batch_size)
    return Fragment(fragment.name, samples, TensorSamples(torch.empty(0)), fragment.key)


def require_contrast(fragment: SiteFragment[Photos]) -> None:
    labels = fragment.train.labels
    if not ((labels == 1).any(0) & (labels == 0).any(0)).any():
        raise InputError(
            f"The {len(labels):,} training image(s) of {fragment.name} all have the same label, so "
            "there is nothing to learn. Check the labels and --positive, or leave the site out."
        )


def _too_little_tune(fragment: SiteFragment[Photos]) -> bool:
    if little := fragment.tune.patients.n_unique() < MIN_TUNE_PATIENTS:
        note_small_tune_part(fragment.name)
    return little


@torch.no_grad()
def _start(model: Classifier, train: Photos) -> None:
    """At the first site: begin at the outcomes' rates, and learn a frozen backbone's scales."""
    network = model.network
    rate = (np.nansum(train.labels, 0) + 0.5) / (np.isfinite(train.labels).sum(0) + 1)
    odds = rate if model.card.outcome.task == "classes" else rate / (1 - rate)
    network.head.bias.copy_(torch.from_numpy(np.log(odds)))
    if network.settings.frozen:
        pooled = torch.from_numpy(pooled_features(network, train))
        spread = pooled.std(0, correction=0)
        network.centre.copy_(pooled.mean(0))
        # A feature that is nearly dead here must not be blown up at the next site.
        network.spread.copy_(spread.clamp(min=max(0.1 * float(spread.mean()), 1e-12)))


def choose_at(model: Classifier, tune: Photos, name: str, *, recalibrate: bool) -> None:
    """Set the calibration and the alarm threshold on a site's tune part."""
    rows = TuneRows.of(tune, model.logits(tune))
    choose_on_tune(model.card, rows, name, recalibrate=recalibrate)
