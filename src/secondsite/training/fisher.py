"""The diagonal Fisher information, and the anchor that it weighs."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from secondsite.progress import progress
from secondsite.training.devices import device_of
from secondsite.training.objective import Objective, Samples, terms_of
from secondsite.training.ranks import all_reduce, own_part


def signed_fisher(
    module: nn.Module,
    objective: Objective,
    samples: Samples,
    parameters: Mapping[str, Tensor],
    passes: int,
    rng: np.random.Generator,
) -> dict[str, Tensor]:
    """Estimate Σ_i g_i², where g_i is the gradient of sample i's log-likelihood.

    With random signs ε_i, E[(Σ ε_i g_i)²] = Σ g_i², so one ordinary backward pass serves many
    samples. To make `passes` passes in all, a batch's samples are dealt out over several. That
    keeps neighbours apart, whose gradients are most alike, and is exact once each is alone.
    """
    total = {name: torch.zeros_like(parameter) for name, parameter in parameters.items()}
    batches = samples.batches(rng)
    hands = math.ceil(passes / len(batches))
    own = own_part(list(zip(batches, rng.spawn(len(batches)), strict=True)))
    with _samples_apart(module), progress("Fisher information", len(own)) as advance:
        for indices, stream in own:
            batch = samples.load(indices, device_of(module))
            likelihood = terms_of(objective, module, batch).log_likelihood
            signs = stream.choice([-1, 1], likelihood.shape)
            hand = np.arange(signs.size).reshape(signs.shape, order="F") % hands
            for dealt in np.unique(hand):
                gradients = torch.autograd.grad(
                    likelihood,
                    list(parameters.values()),
                    torch.from_numpy(signs * (hand == dealt)).to(likelihood),
                    retain_graph=bool(dealt < hand.max()),
                    materialize_grads=True,
                )
                with torch.no_grad():  # in torch 2.9, an unused parameter's zeros require grad
                    for square, gradient in zip(total.values(), gradients, strict=True):
                        square.addcmul_(gradient, gradient)
            advance(1)
    all_reduce(total.values())  # the squares, never the gradients
    return total


@contextmanager
def _samples_apart(module: nn.Module) -> Iterator[None]:
    """Turn dropout and batch statistics off, but keep recurrent layers differentiable.

    cuDNN refuses their backward pass in `eval()` mode.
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
    """T = Σ_k N_k F_k: the Fisher information of the sites so far, for each anchored parameter.

    Its centre θ̂ is the parameters on arrival at a site, so it needs no storing.
    """

    total: Mapping[str, Tensor] = field(default_factory=dict)

    def add(self, information: Mapping[str, Tensor], decay: float) -> "Anchor":
        """T ← γT + N_k F_k. A parameter that is frozen at this site keeps its γT."""
        total = {name: decay * old for name, old in self.total.items()}
        for name, new in information.items():
            total[name] = new + grown(total[name], new) if name in total else new
        return Anchor(total)

    def spring(self, module: nn.Module, samples: int) -> "AnchorPenalty":
        """Tie the module to where it stands, with F = T / N at a site of N samples."""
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
        """½ Σ_j F_j (θ_j − θ̂_j)²."""
        return sum((F * (theta - centre) ** 2).sum() for theta, centre, F in self.terms) / 2


def grown(old: Tensor, like: Tensor) -> Tensor:
    """`old` with zeros appended along each axis, to the shape and device of `like`."""
    new = torch.zeros_like(like)
    new[tuple(slice(size) for size in old.shape)] = old.detach().to(like)
    return new
