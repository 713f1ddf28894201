"""Train one model in several processes, as under `torchrun`. With one, all this does nothing."""

import atexit
import os
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from secondsite.errors import InputError
from secondsite.ranks import rank, rank_count

TIMEOUT = timedelta(days=1)  # the others wait while the first scores the model


def join_ranks(name: str) -> str:
    """Join the other processes of `torchrun` on the device `name`, and return this one's device.

    On CUDA, each process takes a GPU of its own.
    """
    device = torch.device(name)
    if device.type == "mps":
        raise InputError("Several processes cannot share an MPS device. Add `device='cpu'`.")
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        if device.index >= torch.cuda.device_count():
            raise InputError("There are more processes than GPUs. Lower `nproc_per_node`.")
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=TIMEOUT)
        atexit.register(dist.destroy_process_group)
    return str(device)


def own_part(items: Any) -> Any:
    """Return this process's share of a list or an array, which may be empty."""
    return items[rank() :: rank_count()]


def all_reduce(tensors: Iterable[Tensor]) -> None:
    """Replace each tensor by its sum over the processes."""
    if rank_count() > 1:
        for tensor in tensors:
            dist.all_reduce(tensor)


def broadcast(tensors: Iterable[Tensor]) -> None:
    """Replace each tensor by the first process's."""
    if rank_count() > 1:
        for tensor in tensors:
            dist.broadcast(tensor, 0)


def in_parallel(module: nn.Module, loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wrap `loss`, so that its gradient for `module` is averaged over the processes."""
    if rank_count() == 1:
        return loss
    return nn.parallel.DistributedDataParallel(_Loss(module, loss), find_unused_parameters=True)


class _Loss(nn.Module):
    """A loss as a module, since DDP sees only what happens inside a `forward`."""

    def __init__(self, module: nn.Module, loss: Callable[..., Tensor]) -> None:
        super().__init__()
        self.module, self.loss = module, loss

    def forward(self, *arguments: Any) -> Tensor:
        return self.loss(*arguments)
