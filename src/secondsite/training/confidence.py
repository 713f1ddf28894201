"""The confidence misalignment penalty (CMP)."""

import torch
from torch import Tensor

from secondsite.training.recipe import CmpForm


def confidence_penalty(logits: Tensor, labels: Tensor, form: CmpForm) -> Tensor:
    """(N,) penalties in [0, 1], over the classes W that are rated above the true class y.

    `ratio` is p_y / Σ_W p_j and `excess` is Σ_W (p_j − p_y). Both are 0 when W is empty.

    Binary: logits and labels (N,). Several classes: logits (N, C), labels (N,) class numbers.
    Several labels: logits and labels (N, C), and the penalty is the mean over labels.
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
        raise ValueError(f"The form of the penalty is 'ratio' or 'excess', not {form!r}.")
    return penalty.mean(-1) if penalty.ndim == 2 else penalty
