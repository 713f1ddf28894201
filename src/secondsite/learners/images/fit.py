"""Train a classifier of photographs at one site."""

from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from secondsite.disclosure import rounded_down
from secondsite.errors import listed
from secondsite.learners.base import PlannedVisit
from secondsite.learners.calibration import MIN_TUNE_PATIENTS, folded, note_small_tune_part
from secondsite.learners.few_patients import note_skipped
from secondsite.learners.images.committee import Member, key_of, label_counts, merge, weights_of
from secondsite.learners.images.features import pooled_features
from secondsite.learners.images.flags import TrainingSites
from secondsite.learners.images.member import fit_member
from secondsite.learners.images.model import ImageModel
from secondsite.learners.images.network import ImageNetwork
from secondsite.learners.images.rare_labels import learnable, without_rare_labels
from secondsite.learners.images.samples import PixelSamples, terms
from secondsite.learners.torch_io import rounded_visits
from secondsite.metrics.calibration import Calibration
from secondsite.notices import notice
from secondsite.sites.photos.photos import Photos
from secondsite.sites.site import SiteFragment, digests_in
from secondsite.storage.checkpoints import EpochFile
from secondsite.training import Fragment, TensorSamples, Terms, Visit, tour
from secondsite.training.objective import Objective


def fit_classifier(model: ImageModel, visit: PlannedVisit, checkpoint: EpochFile | None) -> None:
    """Train the head of a frozen backbone, or else the whole network."""
    if not (fragment := usable(model, visit.fragment)):
        return
    network, settings = model.network, model.network.settings
    if settings.committee:
        _add_member(model, fragment)
        return
    prepare_for(model, fragment)
    if not settings.frozen:
        model.set_training_sites(TrainingSites())
    with ExitStack() as files:
        if settings.frozen:
            samples = _on_features(model, fragment)
        else:
            train, tune = (
                files.enter_context(PixelSamples(part, settings.framing, settings.batch_size))
                for part in (fragment.train, fragment.tune)
            )
            cautious = bool(model.journey.visits) and _too_little_tune(fragment)
            samples = Fragment(fragment.name, train, tune, fragment.key, cautious)
        journey = tour(
            nn.ModuleDict({"head": network.head}) if settings.frozen else network,
            _head_objective(model) if settings.frozen else pixel_objective(model),
            [samples],
            model.recipe if visit.fisher_needed else replace(model.recipe, anchored=()),
            journey=model.journey,
            checkpoint=checkpoint,
        )
    visits = rounded_visits(journey.visits, fragment.train.limits.min_patients, first=-1)
    model.journey = replace(journey, visits=visits)


def usable(model: ImageModel, fragment: SiteFragment[Photos]) -> SiteFragment[Photos] | None:
    """Return the fragment without its rare labels, or None if that leaves nothing to learn."""
    train = without_rare_labels(fragment.train, model.card.outcome.task)
    if not learnable(train).any():
        note_skipped(fragment, " with an outcome or without it")
        return None
    if not np.array_equal(train.labels, fragment.train.labels, equal_nan=True):
        rare = np.array(model.card.outcome.names)[~learnable(train)]
        notice(
            f"{fragment.name} has under {train.limits.min_patients} training patients with or "
            f"without {listed(rare)}, so the model does not learn that there.",
            fragment.name,
            kind="rare labels",
        )
    return replace(fragment, train=train)


def _add_member(model: ImageModel, fragment: SiteFragment[Photos]) -> None:
    """Fit a head to this fragment alone, and merge it into the model's, unless it is in there."""
    card, task, train = model.card, model.card.outcome.task, fragment.train
    limit = train.limits.min_patients
    member = Member(fragment.name, key_of(train), weights_of(task, train.labels, limit))
    if any(earlier.key == member.key for earlier in model.members):
        return
    seen = {site.digest for site in card.sites if site.trained} & digests_in(fragment.key)
    if seen or any(earlier.name == member.name for earlier in model.members):
        notice(
            f"The model already has a member from {member.name}, with other photographs, labels, "
            "masks or fragments. That one stays, so the site counts twice. To replace it, train "
            "the model afresh.",
            member.name,
        )
    fit = fit_member(model.network, task, train)
    # The present risks are what is averaged, with any calibration after pruning or at a new site.
    model.set_head(folded(model.head, card.calibration))
    card.calibration = (Calibration(),) * len(card.calibration)
    total = np.sum([own.weights for own in (*model.members, member)], 0)
    merge(model.network, fit, member.weights / total, first=not model.members)
    if model.network.settings.top_patches and len(model.training_sites.radii) == len(model.members):
        model.set_training_sites(model.training_sites.plus(fit.wholes))
    model.members, model.unpruned = (*model.members, member), None
    visit = Visit(fragment.name, fragment.key, rounded_down(len(train), limit), 0, 0)
    model.journey = replace(model.journey, visits=(*model.journey.visits, visit))


def prepare_for(model: ImageModel, fragment: SiteFragment[Photos]) -> None:
    """Initialise a new model at its first fragment, and drop the records of pruning that further
    training would make untrue."""
    network = model.network
    if not (model.has_learned or network.head.bias.any() or network.centre.any()):
        _initialise(model, fragment.train)
    model.unpruned = None
    zeroed = [change for change in model.card.changes if change.startswith("backbone-")]
    if zeroed and not network.settings.frozen:
        notice("Training lets the backbone's zeroed weights grow back. `frozen` would keep them.")
        model.card.changes = tuple(c for c in model.card.changes if c not in zeroed)


def pixel_objective(model: ImageModel) -> Objective:
    """Return the objective that trains the whole network on pixels."""

    def objective(network: ImageNetwork, batch: tuple[Tensor, Tensor]) -> Terms:
        return terms(model.card.outcome.task, network(batch[0]), batch[1])

    return objective


def _head_objective(model: ImageModel) -> Objective:
    """Return the objective that trains the head alone on features, with a ridge prior.

    The weights of any detectors stay as they are, since they have chosen the features' patches.
    """
    network = model.network
    width = network.term_width
    ridge = network.settings.ridge * width

    def objective(parts: nn.ModuleDict, batch: tuple[Tensor, Tensor, Tensor]) -> Terms:
        (features, labels, share), weight = batch, network.head.weight
        logits = parts["head"](nn.functional.pad(features[:, :width], (0, weight.shape[1] - width)))
        logits = logits + features[:, width:] @ weight[:, width:].detach().T
        found = terms(model.card.outcome.task, logits, labels)
        prior = ridge * share.sum() * (weight[:, :width] ** 2).sum()
        return replace(found, loss=prior - found.log_likelihood.sum())

    return objective


def _on_features(model: ImageModel, fragment: SiteFragment[Photos]) -> Fragment:
    train = fragment.train
    features, labels = torch.from_numpy(model.features(train)), torch.from_numpy(train.labels)
    share = torch.full((len(train),), 1 / len(train))  # each image's share of the prior
    samples = TensorSamples(features, labels, share, batch_size=model.network.settings.batch_size)
    return Fragment(fragment.name, samples, TensorSamples(torch.empty(0)), fragment.key)


def _too_little_tune(fragment: SiteFragment[Photos]) -> bool:
    if little := fragment.tune.patients.n_unique() < MIN_TUNE_PATIENTS:
        note_small_tune_part(fragment.name)
    return little


@torch.no_grad()
def _initialise(model: ImageModel, train: Photos) -> None:
    """Start the risks at the outcomes' rates, and learn a frozen backbone's feature scales."""
    network = model.network
    ill, well = label_counts(train.labels, train.limits.min_patients)
    rate = (ill + 0.5) / (ill + well + 1)
    odds = rate if model.card.outcome.task == "classes" else rate / (1 - rate)
    network.head.bias.copy_(torch.from_numpy(np.log(odds)))
    if network.settings.frozen:
        pooled = torch.from_numpy(pooled_features(network, train))
        spread = pooled.std(0, correction=0)
        network.centre.copy_(pooled.mean(0))
        # A feature that is nearly dead here must not be blown up at the next site.
        network.spread.copy_(spread.clamp(min=max(0.1 * float(spread.mean()), 1e-12)))
