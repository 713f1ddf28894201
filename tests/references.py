"""Slow, literal versions of what the package computes quickly. Benchmarks use them too."""

import numpy as np
import torch

from secondsite.training.objective import terms_of


def trainable(module):
    return {name: weight for name, weight in module.named_parameters() if weight.requires_grad}


def exact_fisher(module, objective, samples):
    """Return the sum of squared gradients, from one backward pass for each sample."""
    parameters = trainable(module)
    total = {name: torch.zeros_like(parameter) for name, parameter in parameters.items()}
    for index in np.concatenate(samples.batches(np.random.default_rng(0))):
        batch = samples.load(np.array([index]), torch.device("cpu"))
        for sample in terms_of(objective, module, batch).log_likelihood.flatten():
            gradients = torch.autograd.grad(
                sample, list(parameters.values()), retain_graph=True, materialize_grads=True
            )
            for name, gradient in zip(parameters, gradients, strict=True):
                total[name] += gradient**2
    return total


def median_error(estimate, exact):
    """Return the median relative error over the parameters that have any Fisher information."""
    fast, true = (torch.cat([f[name].flatten() for name in estimate]) for f in (estimate, exact))
    return ((fast - true).abs() / true)[true > 0].median().item()
