"""Choose a model's device, control its threads and random numbers, and share its training
between the processes that `torchrun` starts. With one process, the sharing does nothing.
"""

import atexit
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from secondsite.errors import InputError
from secondsite.ranks import rank, rank_count


def choose_device(name: str = "auto", *, prefers_mps: bool = True) -> torch.device:
    """Return the named device. "auto" is CUDA if it is present, then MPS, then the CPU.

    Without `prefers_mps`, "auto" takes the CPU before MPS.
    """
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = ["cuda", *present] if torch.cuda.is_available() else []
    mps = ["mps"] if torch.backends.mps.is_available() else []
    present += [*mps, "cpu"] if prefers_mps else ["cpu", *mps]
    if name != "auto" and name not in present:
        raise InputError(f"`device={name}` is not on this machine. Use {' or '.join(present)}.")
    return torch.device(present[0] if name == "auto" else name)


def has_bfloat16(device: torch.device) -> bool:
    """Return whether the device is a processor with instructions for bfloat16, which the user has
    not turned off. Without them, bfloat16 is slower than float32."""
    allowed = device.type == "cpu" and not os.environ.get("SECONDSITE_FLOAT32")
    return (
        allowed and torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()
    )


def half_precision(device: torch.device) -> torch.dtype | None:
    """Return the 16-bit type for training in mixed precision, or None if that gains nothing."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16
    return torch.bfloat16 if has_bfloat16(device) else None


def full_precision(device: torch.device) -> AbstractContextManager[None]:
    """Keep cuDNN from rounding its inputs to TF32, which would give other risks than a CPU does."""
    if device.type != "cuda":
        return nullcontext()
    return torch.backends.cudnn.flags(torch.backends.cudnn.enabled, allow_tf32=False)


def device_of(module: torch.nn.Module) -> torch.device:
    return next(module.parameters()).device


@contextmanager
def seeded(rng: np.random.Generator, device: torch.device, offset: int = 0) -> Iterator[None]:
    """Seed torch from `rng` inside the block, and restore the caller's random state afterwards.

    Torch's draws decide dropout and the initial weights. `offset` is added to the seed, so that
    processes which train together draw different numbers.
    """
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type if accelerators else "cuda"):
        seed = int(rng.integers(2**63)) + offset
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        elif device.type == "mps":
            torch.mps.manual_seed(seed)
        yield


@contextmanager
def one_thread() -> Iterator[None]:
    """Run torch on one thread inside the block.

    This suits networks that consist of many small operations. More threads gain them little, slow
    them badly on a busy machine, and make their results depend on the number of cores.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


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


def rank_share(items: Any) -> Any:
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
