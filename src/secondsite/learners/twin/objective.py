"""The twin's loss on a batch, and each step's log-likelihood for the Fisher information."""

import math

import torch
from torch import Tensor
from torch.nn.functional import dropout, pad

from secondsite.learners.twin.batches import Batch
from secondsite.learners.twin.encoding import compress, expand, stretch
from secondsite.learners.twin.layers import bernoulli
from secondsite.learners.twin.network import TwinNetwork, TwinState
from secondsite.learners.twin.paths import as_recorded, paired_draws, roll, usual_care
from secondsite.training import Terms

ROLLOUT_SHARE = 1 / 4  # the share of batches with a rollout, which costs more than all the rest
ORIGIN_SHARE = 1 / 16  # the share of such a batch's steps from which paths start
THINNING = 4  # so many times fewer start if each step of a path reads its whole stay again


def twin_objective(network: TwinNetwork, batch: Batch) -> Terms:
    """Return the loss and the log-likelihoods of a batch.

    Each step is one sample, which consists of its label, its doses and the transition to the next
    step.
    """
    settings, scaling = network.settings, network.scaling
    scaled, measured = scaling.scale(batch.values)
    doses = scaling.scale_doses(batch.values[..., scaling.given])
    shown = scaling.dynamic.expand_as(measured[0])
    seen, measured = measured, measured & scaling.dynamic
    if network.training and settings.lab_dropout:
        hidden = hidden_labs(scaling.sparse, batch.real.shape[1], settings.lab_dropout)
        seen, shown = seen & ~hidden, shown & ~hidden
    twin_state = network(scaling.inputs(scaled, seen, doses), batch.hours)
    truth, detached = expand(scaled), twin_state.map(Tensor.detach)

    features = network.head_features(twin_state)
    if network.training and settings.dropout:  # one mask for all of a stay's steps
        features = features * dropout(torch.ones_like(features[0]), settings.dropout)
    logits, labels = network.head(features).squeeze(-1), batch.labels
    risk = bernoulli(logits, labels.nan_to_num(0.0)) * ~labels.isnan()
    if batch.weights is not None:
        risk = risk * batch.weights
    if not settings.world_model:
        known, weight = ~labels.isnan(), settings.risk_weight
        return Terms(math.sqrt(weight) * risk, -weight * risk.sum(), logits[known], labels[known])

    def next_state(target: Tensor) -> Tensor:
        density = (
            network.next_state(twin_state, doses, batch.hours).log_density(_next(target)).sum(-1)
        )
        return settings.latent_weight * density * _next(batch.real)

    def next_row(twin_state: TwinState) -> Tensor:
        expected = network.next_values(twin_state, doses, batch.hours)
        values = expected.log_density(_next(truth)) * _next(measured)
        care = network.usual_doses(twin_state).log_density(doses).sum(-1) * batch.real
        return values.sum(-1) + care

    def next_measuring() -> Tensor:
        """Return the log-likelihood of which variables are measured next.

        That depends on a hospital's routine, so it must not shape the patient's state.
        """
        density = bernoulli(network.usual_measuring(detached), _next(measured)) * shown
        return density.sum(-1) * _next(batch.real)

    # The auxiliary terms read a detached state, so they train only their own layers. They add
    # their gradient to the loss, but not their value.
    auxiliary = torch.zeros_like(risk)
    if settings.decoder_trains_state:
        # The measurements train the state, and the transition only learns to predict it.
        world = next_state(twin_state.state.detach()) + next_row(twin_state)
        auxiliary = next_measuring() if torch.is_grad_enabled() else auxiliary
        # A term of weight w in the loss has w times the curvature, hence √w on its gradient.
        likelihood = world + auxiliary + math.sqrt(settings.risk_weight) * risk
    else:
        likelihood = world = next_state(twin_state.state)
        auxiliary = next_measuring() + next_row(detached) if network.training else auxiliary
    loss = -(world + (auxiliary - auxiliary.detach()) + settings.risk_weight * risk).sum()

    if network.training and settings.rollout_steps and torch.rand(()) < ROLLOUT_SHARE:
        error, ahead, later = _rollout(network, twin_state, doses, truth, measured, batch)
        loss = loss + settings.rollout_weight * error
        logits, labels = torch.cat([logits.flatten(), ahead]), torch.cat([labels.flatten(), later])
    labelled = ~labels.isnan()
    return Terms(likelihood, loss, logits[labelled], labels[labelled])


def _next(steps: Tensor) -> Tensor:
    """Shift a tensor one step back in time, so that each step holds the next. The last gets 0."""
    return torch.cat([steps[1:], torch.zeros_like(steps[:1])])


def hidden_labs(sparse: Tensor, stays: int, most: float) -> Tensor:
    """Choose the laboratory tests (B, M) to hide in each stay, as if its hospital ordered fewer.

    Each stay loses a random share of the `sparse` variables, up to `most`.
    """
    share = most * torch.rand(stays, 1, device=sparse.device)
    return sparse & (torch.rand(stays, len(sparse), device=sparse.device) < share)


def _rollout(
    network: TwinNetwork,
    twin_state: TwinState,
    doses: Tensor,
    truth: Tensor,
    measured: Tensor,
    batch: Batch,
) -> tuple[Tensor, Tensor, Tensor]:
    """Run free paths from a sample of the batch's steps, and score them on what followed.

    Return the squared error of the paths' mean, the logits of their risks, and the matching labels.

    The paths follow usual care. The doses that were really given would reveal how the patient went
    on to fare, and so teach the twin that treatment does harm.

    The squared error is estimated as the product of two independent errors, because the square of a
    single one would reward paths for varying too little. Each of the two errors is the mean of a
    pair of paths with opposite noise.
    """
    steps, real = network.settings.rollout_steps, batch.real.nonzero()
    thinning = THINNING if network.rereads else 1
    count = math.ceil(ORIGIN_SHARE / thinning * len(real))
    chosen = torch.randperm(len(real), device=real.device)[:count]
    at, stay = real[chosen].T
    origin = twin_state.map(lambda tensor: tensor[at, stay])
    plan = as_recorded(usual_care(network, steps), doses[at, stay])
    ahead, hours = torch.arange(1, steps + 1, device=at.device)[:, None], batch.hours
    if hours is not None:
        hours = pad(hours, (0, 0, 0, steps), value=torch.nan)[at + ahead - 1, stay]
    paths = list(roll(network, origin, plan, paired_draws(network, steps, len(at)), hours))

    truth, measured = (pad(t, (0, 0, 0, 0, 0, steps))[at + ahead, stay] for t in (truth, measured))
    labels = pad(batch.labels, (0, 0, 0, steps), value=torch.nan)[at + ahead, stay]
    start = origin.inputs
    unit = stretch(expand(start.last)) * (1 + start.recency.sign() * (network.scaling.drift - 1))
    means = torch.stack([step.expected.mean for step in paths]).unflatten(2, (2, 2)).mean(2)
    one, other = compress((means - truth[:, :, None]) / unit[:, None]).unbind(2)
    error = thinning * (one * other * measured / ahead[..., None].sqrt()).sum()
    features = torch.stack([network.head_features(step.twin_state)[:, 0] for step in paths])
    return error, network.head(features).flatten(), labels.flatten()
