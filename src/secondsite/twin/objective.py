"""The twin's loss on a batch, and each step's log-likelihood for the Fisher."""

import math

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, dropout, pad

from secondsite.training import Terms
from secondsite.twin.batches import Batch
from secondsite.twin.network import Network


def twin_objective(network: Network, batch: Batch) -> Terms:
    """A step's sample is its label and its transition to the next step."""
    settings, scaling = network.settings, network.scaling
    scaled, measured = scaling.scale(batch.values)
    seen = measured
    if network.training and settings.lab_dropout:
        seen = measured & ~_hidden(scaling.sparse, batch.real.shape[1], settings.lab_dropout)
    inputs = scaling.inputs(batch.values, scaled, seen)
    state, memory = network(inputs)

    features = network.features(state, memory)
    if network.training and settings.dropout:  # one mask for all of a stay's steps
        features = features * dropout(torch.ones_like(features[0]), settings.dropout)
    labelled = ~batch.labels.isnan()
    logits, labels = network.head(features).squeeze(-1), batch.labels.nan_to_num(0.0)
    risk = -binary_cross_entropy_with_logits(logits, labels, reduction="none") * labelled

    def next_state(target: Tensor) -> Tensor:
        density = network.next_state(memory[:-1]).log_density(target[1:]).sum(-1)
        return settings.latent_weight * density * batch.real[1:]

    def next_measurements(state: Tensor, memory: Tensor) -> Tensor:
        forecast = network.next_measurements(state[:-1], memory[:-1], inputs.last[:-1])
        return (forecast.log_density(scaled[1:]) * (measured[1:] & scaling.dynamic)).sum(-1)

    if settings.decoder_trains_state:
        # The data shapes the state, and the transition has only to follow it.
        world = next_state(state.detach()) + next_measurements(state, memory)
        # A term of weight w in the loss has w times the curvature, hence √w on its gradient.
        likelihood = pad(world, (0, 0, 0, 1)) + math.sqrt(settings.risk_weight) * risk
        loss = -world.sum()
    else:
        # The decoder learns as an onlooker: it moves no other weight and adds 0 to the loss.
        likelihood = next_state(state)
        onlooker = next_measurements(state.detach(), memory.detach()).sum()
        loss = -likelihood.sum() - (onlooker - onlooker.detach())
    loss = loss - settings.risk_weight * risk.sum()
    return Terms(likelihood, loss, logits[labelled], labels[labelled])


def _hidden(sparse: Tensor, stays: int, most: float) -> Tensor:
    """(B, M): the labs that each stay goes without, as at a hospital that orders fewer."""
    share = most * torch.rand(stays, 1, device=sparse.device)
    return sparse & (torch.rand(stays, len(sparse), device=sparse.device) < share)
