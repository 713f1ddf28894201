"""The confidence misalignment penalty (CMP), which discourages confident wrong predictions."""

import torch
from torch import Tensor

from secondsite.training.recipe import CmpForm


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
        raise ValueError(f"The form of the penalty must be 'ratio' or 'excess', not {form!r}.")
    return penalty.mean(-1) if penalty.ndim == 2 else penalty
