"""The twin's loss on a batch, and each step's log-likelihood for the Fisher."""

import math

import torch
from torch import Tensor
from torch.nn.functional import dropout, pad

from secondsite.models.twin.batches import Batch
from secondsite.models.twin.distributions import bernoulli
from secondsite.models.twin.draws import paired_draws
from secondsite.models.twin.encoding import compress, expand, stretch
from secondsite.models.twin.network import TwinNetwork, TwinState
from secondsite.models.twin.rollout import as_recorded, roll, usual_care
from secondsite.training import Terms

ROLLED_SHARE = 1 / 4  # of the batches; a rollout costs more than the rest of a batch
ORIGIN_SHARE = 1 / 16  # of such a batch's steps, from which paths run


def twin_objective(network: TwinNetwork, batch: Batch) -> Terms:
    """A step's sample is its label, its doses and its transition to the next step."""
    settings, scaling = network.settings, network.scaling
    scaled, measured = scaling.scale(batch.values)
    doses = scaling.scale_doses(batch.values[..., scaling.given])
    shown = scaling.dynamic.expand_as(measured[0])
    seen, measured = measured, measured & scaling.dynamic
    if network.training and settings.lab_dropout:
        hidden = hidden_labs(scaling.sparse, batch.real.shape[1], settings.lab_dropout)
        seen, shown = seen & ~hidden, shown & ~hidden
    moment = network(scaling.inputs(scaled, seen, doses))
    truth, onlooker = expand(scaled), moment.map(Tensor.detach)

    features = network.own_features(moment)
    if network.training and settings.dropout:  # one mask for all of a stay's steps
        features = features * dropout(torch.ones_like(features[0]), settings.dropout)
    logits, labels = network.head(features).squeeze(-1), batch.labels
    risk = bernoulli(logits, labels.nan_to_num(0.0)) * ~labels.isnan()
    if not settings.world_model:
        known, weight = ~labels.isnan(), settings.risk_weight
        return Terms(math.sqrt(weight) * risk, -weight * risk.sum(), logits[known], labels[known])

    def next_state(target: Tensor) -> Tensor:
        density = network.next_state(moment, doses).log_density(_next(target)).sum(-1)
        return settings.latent_weight * density * _next(batch.real)

    def next_row(moment: TwinState) -> Tensor:
        values = network.next_values(moment, doses).log_density(_next(truth)) * _next(measured)
        care = network.usual_doses(moment).log_density(doses).sum(-1) * batch.real
        return values.sum(-1) + care

    def habit() -> Tensor:
        """What gets measured is a hospital's habit, which should not shape the state."""
        density = bernoulli(network.usual_measuring(onlooker), _next(measured)) * shown
        return density.sum(-1) * _next(batch.real)

    # What learns as an onlooker moves no other weight, and adds 0 to the loss.
    aside = torch.zeros_like(risk)
    if settings.decoder_trains_state:
        # The data shapes the state, and the transition has only to follow it.
        world = next_state(moment.state.detach()) + next_row(moment)
        aside = habit() if torch.is_grad_enabled() else aside
        # A term of weight w in the loss has w times the curvature, hence √w on its gradient.
        likelihood = world + aside + math.sqrt(settings.risk_weight) * risk
    else:
        likelihood = world = next_state(moment.state)
        aside = habit() + next_row(onlooker) if network.training else aside
    loss = -(world + (aside - aside.detach()) + settings.risk_weight * risk).sum()

    if network.training and settings.rollout_steps and torch.rand(()) < ROLLED_SHARE:
        error, ahead, later = _rollout(network, moment, doses, truth, measured, batch)
        loss = loss + settings.rollout_weight * error
        logits, labels = torch.cat([logits.flatten(), ahead]), torch.cat([labels.flatten(), later])
    labelled = ~labels.isnan()
    return Terms(likelihood, loss, logits[labelled], labels[labelled])


def _next(steps: Tensor) -> Tensor:
    """Each step's successor, and 0 at the end."""
    return torch.cat([steps[1:], torch.zeros_like(steps[:1])])


def hidden_labs(sparse: Tensor, stays: int, most: float) -> Tensor:
    """(B, M): the labs that each stay goes without, as at a hospital that orders fewer."""
    share = most * torch.rand(stays, 1, device=sparse.device)
    return sparse & (torch.rand(stays, len(sparse), device=sparse.device) < share)


def _rollout(
    network: TwinNetwork,
    moment: TwinState,
    doses: Tensor,
    truth: Tensor,
    measured: Tensor,
    batch: Batch,
) -> tuple[Tensor, Tensor, Tensor]:
    """The squared error of the mean of free-running paths; and their logits, with the labels.

    The paths follow usual care. The doses that were really given would tell them how the patient
    went on to fare, and so teach the twin that treatment harms. The square is the product of two
    independent errors, since that of one would reward paths for varying too little. Each error is
    the mean of a pair of paths with opposite noise.
    """
    steps, real = network.settings.rollout_steps, batch.real.nonzero()
    chosen = torch.randperm(len(real), device=real.device)[: math.ceil(ORIGIN_SHARE * len(real))]
    at, stay = real[chosen].T
    origin = moment.map(lambda tensor: tensor[at, stay])
    plan = as_recorded(usual_care(network, steps), doses[at, stay])
    paths = list(roll(network, origin, plan, paired_draws(network, steps, len(at))))

    ahead = torch.arange(1, steps + 1, device=at.device)[:, None]
    truth, measured = (pad(t, (0, 0, 0, 0, 0, steps))[at + ahead, stay] for t in (truth, measured))
    labels = pad(batch.labels, (0, 0, 0, steps), value=torch.nan)[at + ahead, stay]
    start = origin.inputs
    unit = stretch(expand(start.last)) * (1 + start.recency.sign() * (network.scaling.drift - 1))
    means = torch.stack([step.expected.mean for step in paths]).unflatten(2, (2, 2)).mean(2)
    one, other = compress((means - truth[:, :, None]) / unit[:, None]).unbind(2)
    error = (one * other * measured / ahead[..., None].sqrt()).sum()
    features = torch.stack([network.own_features(step.moment)[:, 0] for step in paths])
    return error, network.head(features).flatten(), labels.flatten()
