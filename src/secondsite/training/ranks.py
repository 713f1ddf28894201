"""Several processes that train one model, as under `torchrun`. With one, all this does nothing."""

import atexit
import os
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from secondsite.errors import InputError

T = TypeVar("T")
PATIENCE = timedelta(days=1)  # the others wait while the first scores the model


def join_ranks(device: torch.device) -> torch.device:
    """Meet the other processes of `torchrun`, if any. On CUDA, each takes a GPU of its own."""
    if "TORCHELASTIC_RUN_ID" not in os.environ and rank_count() == 1:
        return device
    if device.type == "mps":
        raise InputError("Several processes cannot share an MPS device. Add --device cpu.")
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        if device.index >= torch.cuda.device_count():
            raise InputError("There are more processes than GPUs. Lower --nproc-per-node.")
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=PATIENCE)
        atexit.register(dist.destroy_process_group)
    return device


def rank_count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if rank_count() > 1 else 0


def own_part(items: Any) -> Any:
    """This process's share of a list or an array. It may be empty."""
    return items[rank() :: rank_count()]


def all_reduce(tensors: Iterable[Tensor]) -> None:
    """Replace each by its sum over the processes."""
    if rank_count() > 1:
        for tensor in tensors:
            dist.all_reduce(tensor)


def broadcast(tensors: Iterable[Tensor]) -> None:
    """Replace each by the first process's."""
    if rank_count() > 1:
        for tensor in tensors:
            dist.broadcast(tensor, 0)


def on_first_rank(work: Callable[[], T]) -> T:
    """Only the first process does the work. All get its result, or its `InputError`."""
    if rank_count() == 1:
        return work()
    outcome: list[Any] = [None]
    if rank() == 0:
        try:
            outcome = [work()]
        except InputError as error:
            outcome = [error]
    dist.broadcast_object_list(outcome, 0)
    if isinstance(outcome[0], InputError):
        raise outcome[0]
    return outcome[0]


def in_parallel(module: nn.Module, loss: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`loss`, with its gradient for `module` averaged over the processes."""
    if rank_count() == 1:
        return loss
    return nn.parallel.DistributedDataParallel(_Loss(module, loss), find_unused_parameters=True)


class _Loss(nn.Module):
    """DDP sees only what happens inside a `forward`."""

    def __init__(self, module: nn.Module, loss: Callable[..., Tensor]) -> None:
        super().__init__()
        self.module, self.loss = module, loss

    def forward(self, *arguments: Any) -> Tensor:
        return self.loss(*arguments)
