"""Estimate the diagonal Fisher information, and turn it into a penalty on moving the weights."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from secondsite.progress import progress
from secondsite.training.devices import all_reduce, device_of, rank_share
from secondsite.training.objective import Objective, terms_of
from secondsite.training.samples import Data, as_samples, loaded


def signed_fisher(
    module: nn.Module,
    objective: Objective,
    samples: Data,
    parameters: Mapping[str, Tensor],
    passes: int,
    rng: np.random.Generator,
) -> dict[str, Tensor]:
    """Estimate the diagonal Fisher information Σ_i g_i², summed over the samples.

    Here g_i is the gradient of sample i's log-likelihood. With random signs ε_i, E[(Σ ε_i g_i)²] =
    Σ g_i², so one ordinary backward pass serves many samples. If there are more passes than
    batches, each batch is split into groups, with one pass for each group. Neighbouring samples,
    whose gradients are most alike, go into different groups. The estimate is exact once every group
    holds a single sample.

    Args:
        module: The model. Dropout is off during the estimate, and batch statistics are fixed.
        objective: A function of the module and a batch that returns each sample's log-likelihood,
            as a tensor or as `Terms`.
        samples: The data to sum over, in any form that a `Fragment` takes.
        parameters: The module's parameters whose information is wanted, by name.
        passes: How many backward passes to aim for in all. Each batch gets the same number, rounded
            up, but no more than it has samples. More passes give a smaller error.
        rng: The generator that draws the batches and the signs.

    Returns:
        A tensor for each name in `parameters`, in the shape of that parameter.
    """
    total = {name: torch.zeros_like(parameter) for name, parameter in parameters.items()}
    samples = as_samples(samples)
    batches = samples.batches(rng)
    groups = math.ceil(passes / len(batches))
    streams = rank_share(rng.spawn(len(batches)))
    with _independent_samples(module), progress("Fisher information", len(streams)) as advance:
        each = loaded(samples, rank_share(batches), device_of(module))
        for batch, stream in zip(each, streams, strict=True):
            likelihood = terms_of(objective, module, batch).log_likelihood
            signs = stream.choice([-1, 1], likelihood.shape)
            group = np.arange(signs.size).reshape(signs.shape, order="F") % groups
            for chosen in (used := np.unique(group)):
                gradients = torch.autograd.grad(
                    likelihood,
                    list(parameters.values()),
                    torch.from_numpy(signs * (group == chosen)).to(likelihood),
                    retain_graph=bool(chosen < group.max()),
                    materialize_grads=True,
                )
                with torch.no_grad():  # in torch 2.9, an unused parameter's zeros require grad
                    for square, gradient in zip(total.values(), gradients, strict=True):
                        square.addcmul_(gradient, gradient)
                advance(1 / len(used))
    all_reduce(total.values())  # processes add up their squares, and not their gradients
    return total


@contextmanager
def _independent_samples(module: nn.Module) -> Iterator[None]:
    """Make each sample's output deterministic, and independent of the rest of its batch.

    This turns off dropout and the use of batch statistics. Recurrent layers stay in training mode,
    with their dropout set to 0, because cuDNN refuses their backward pass in `eval()` mode.
    """
    was_training = module.training
    module.eval()
    recurrent = {rnn: rnn.dropout for rnn in module.modules() if isinstance(rnn, nn.RNNBase)}
    for rnn in recurrent:
        rnn.train().dropout = 0.0
    try:
        yield
    finally:
        for rnn, dropout in recurrent.items():
            rnn.dropout = dropout
        module.train(was_training)


@dataclass(frozen=True)
class Anchor:
    """What the earlier sites have taught about each parameter, as summed Fisher information.

    At the next site, a penalty holds the parameters near the values θ̂ with which they came, and
    most firmly where the information is largest. The module itself carries θ̂, so the anchor does
    not store it.

    Args:
        total: T = Σ_k N_k F_k for each anchored parameter, by name. Site k has N_k samples, and F_k
            is its Fisher information per sample. It is empty before the first site.
    """

    total: Mapping[str, Tensor] = field(default_factory=dict)

    def add(self, information: Mapping[str, Tensor], decay: float) -> "Anchor":
        """Return the anchor after one more site: T ← γT + N_k F_k.

        A parameter that is missing from `information`, because it was frozen, keeps γT.

        Args:
            information: The site's N_k F_k for each parameter, as `signed_fisher` returns it.
            decay: γ, the share of the earlier sites' information that is kept.

        Returns:
            A new anchor. This one is left unchanged.
        """
        total = {name: decay * old for name, old in self.total.items()}
        for name, new in information.items():
            total[name] = new + grown(total[name], new) if name in total else new
        return Anchor(total)

    def at_site(self, module: nn.Module, samples: int) -> "AnchorPenalty":
        """Return the penalty that holds a module near its present weights at one site.

        Args:
            module: The model, whose present weights become the centre θ̂.
            samples: N, the number of training samples at the site.

        Returns:
            The penalty, with F = T / N so that it is on the scale of a mean loss per sample.
        """
        held = [(theta, name) for name, theta in module.named_parameters() if name in self.total]
        return AnchorPenalty(
            [
                (theta, theta.detach().clone(), grown(self.total[name], theta) / samples)
                for theta, name in held
            ]
        )


@dataclass(frozen=True)
class AnchorPenalty:
    """The Fisher penalty at one site."""

    terms: list[tuple[Tensor, Tensor, Tensor]]  # θ, θ̂ and F

    def penalty(self) -> Tensor | float:
        """Return ½ Σ_j F_j (θ_j − θ̂_j)²."""
        return sum((F * (theta - centre) ** 2).sum() for theta, centre, F in self.terms) / 2


def grown(old: Tensor, like: Tensor) -> Tensor:
    """Return `old`, padded with zeros at the end of each axis to the shape and device of `like`."""
    new = torch.zeros_like(like)
    new[tuple(slice(size) for size in old.shape)] = old.detach().to(like)
    return new
