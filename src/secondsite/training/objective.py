"""What the training loop needs to know about a model: its log-likelihood, and the confidence
misalignment penalty (CMP), which discourages confident wrong predictions.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from secondsite.errors import InputError, with_article

CmpForm = Literal["ratio", "excess"]


@dataclass(frozen=True)
class Terms:
    """What an objective computes for one batch.

    Args:
        log_likelihood: One value for each sample, in any shape. The Fisher information comes from
            the gradients of these.
        loss: The quantity to minimise, summed over the batch. By default it is minus the sum of the
            log-likelihoods.
        logits: The model's outputs, in a shape that `confidence_penalty` takes. They are needed
            only if the recipe uses that penalty.
        labels: The true outcomes that go with `logits`.
    """

    log_likelihood: Tensor
    loss: Tensor | None = None
    logits: Tensor | None = None
    labels: Tensor | None = None


# An objective takes a module and a batch, and returns Terms or just the samples' log-likelihoods.
Objective = Callable[[Any, Any], Terms | Tensor]


def terms_of(objective: Objective, module: torch.nn.Module, batch: object) -> Terms:
    """Run an objective on a batch, and return its result as checked `Terms`."""
    result = objective(module, batch)
    terms = result if isinstance(result, Terms) else Terms(result)
    if not isinstance(terms.log_likelihood, Tensor):
        raise InputError(
            "The objective must return each sample's log-likelihood, as a tensor or in Terms, but "
            f"it gave {with_article(type(terms.log_likelihood))}."
        )
    if terms.log_likelihood.ndim == 0:
        raise InputError(
            "The objective gave one number for a batch. The Fisher needs each sample's "
            "log-likelihood: use reduction='none'."
        )
    return terms


def confidence_penalty(logits: Tensor, labels: Tensor, form: CmpForm) -> Tensor:
    """Return how far the model prefers wrong classes to the true one, for each sample.

    Let y be the true class, p the predicted probabilities, and W the classes that the model rates
    above y. The penalty is 0 when W is empty.

    Args:
        logits: The model's outputs, with shape (N,) for a binary outcome, or (N, C) for C classes
            or C separate labels.
        labels: The true outcomes. Give 0 or 1 in the shape of `logits` for a binary outcome or for
            separate labels, and the class numbers, with shape (N,), for classes.
        form: "ratio" gives p_y / Σ_W p_j, and "excess" gives Σ_W (p_j − p_y).

    Returns:
        N penalties between 0 and 1. With separate labels, each is the mean over the labels.
    """
    if logits.ndim == 2 and logits.shape[1] == 1:
        logits, labels = logits[:, 0], labels.reshape(-1)
    binary = logits.shape == labels.shape
    if binary:
        logits = torch.stack([torch.zeros_like(logits), logits], dim=-1)
    p = logits.softmax(-1)
    p_y = p.gather(-1, labels.long().unsqueeze(-1))
    wrong = p > p_y
    if form == "excess":
        penalty = ((p - p_y) * wrong).sum(-1)
    elif form == "ratio":
        mistaken = wrong.any(-1)
        penalty = mistaken * p_y.squeeze(-1) / ((p * wrong).sum(-1) + ~mistaken)
    else:
        raise InputError(f"The form of the penalty must be 'ratio' or 'excess', not {form!r}.")
    return penalty.mean(-1) if penalty.ndim == 2 else penalty
