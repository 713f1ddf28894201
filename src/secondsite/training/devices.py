"""Choose the device on which a model runs, and control its threads and random numbers."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from secondsite.errors import InputError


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


def half_precision(device: torch.device) -> torch.dtype | None:
    """Return the 16-bit type for mixed precision on a CUDA device, and None on any other."""
    if device.type != "cuda":
        return None
    return torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16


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
