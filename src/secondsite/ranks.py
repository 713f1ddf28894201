"""The place of this process among those that `torchrun` starts. Asking does not import torch."""

import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from secondsite.errors import InputError

T = TypeVar("T")


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def _distributed() -> Any:
    """Return `torch.distributed` if a process group exists. Without that import, none can."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_available() and dist.is_initialized() else None


def rank_count() -> int:
    """Return the number of processes that train together."""
    return dist.get_world_size() if (dist := _distributed()) else 1


def rank() -> int:
    """Return this process's number, from 0."""
    return dist.get_rank() if (dist := _distributed()) else 0


def on_first_rank(work: Callable[[], T]) -> T:
    """Do the work in the first process alone. All processes get its result or its `InputError`."""
    if rank_count() == 1:
        return work()
    outcome: list[Any] = [None]
    if rank() == 0:
        try:
            outcome = [work()]
        except InputError as error:
            outcome = [error]
    _distributed().broadcast_object_list(outcome, 0)
    if isinstance(outcome[0], InputError):
        raise outcome[0]
    return outcome[0]
