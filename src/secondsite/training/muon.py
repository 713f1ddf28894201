"""The Muon optimiser (Jordan et al. 2024), which needs far fewer updates than AdamW alone does.

`torch.optim.Muon` takes only matrices, and computes in bfloat16, which is slow on most CPUs.
"""

from typing import Any

import torch
from torch import Tensor, nn

MOMENTUM = 0.9
STEP = 0.3  # the root mean square of an update, in multiples of the learning rate
POLYNOMIAL, ITERATIONS = (3.4445, -4.775, 2.0315), 5


class Muon(torch.optim.AdamW):
    """AdamW, but the weights of the named `layers` move by their orthogonalised momentum."""

    def __init__(self, module: nn.Module, layers: tuple[str, ...], **settings: Any) -> None:
        super().__init__([p for p in module.parameters() if p.requires_grad], **settings)
        self.outputs: dict[Tensor, int] = {}  # the rows of each such weight, as a matrix
        for name, weight in module.named_parameters():
            if name.startswith(layers) and weight.ndim > 1 and not name.endswith("bias"):
                bias = getattr(module.get_submodule(name.rpartition(".")[0]), "bias", None)
                self.outputs[weight] = bias.numel() if isinstance(bias, Tensor) else len(weight)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        rate, decay = (self.param_groups[0][name] for name in ("lr", "weight_decay"))
        for weight, outputs in self.outputs.items():
            if (gradient := weight.grad) is None:
                continue
            if not (state := self.state[weight]):  # AdamW loads no state that lacks a step
                state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
            ahead = gradient.lerp(state["momentum"].lerp_(gradient, 1 - MOMENTUM), MOMENTUM)
            update = orthogonalised(ahead.reshape(outputs, -1))
            size = rate * STEP * max(update.shape) ** 0.5
            weight.mul_(1 - rate * decay).sub_(update.reshape(weight.shape), alpha=size)
            weight.grad = None  # so that AdamW leaves it alone
        return super().step(closure)


def orthogonalised(matrix: Tensor) -> Tensor:
    """Bring a matrix's singular values near to 1, by the Newton–Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    x, (a, b, c) = matrix / (matrix.norm() + 1e-7), POLYNOMIAL
    for _ in range(ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
