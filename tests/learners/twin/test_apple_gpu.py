"""What an Apple GPU needs of the twin, checked on a CPU."""

import threading

import numpy as np
import pytest
import torch
from builders import make_stays
from torch.utils._python_dispatch import TorchDispatchMode

from secondsite.learners.options import LEARNERS
from secondsite.learners.registry import device_for
from secondsite.learners.twin import objective, paths
from secondsite.learners.twin.batches import StaySamples, load_batch
from secondsite.learners.twin.network import TwinNetwork
from secondsite.learners.twin.settings import PRESETS
from secondsite.learners.variables import updated_variables

CPU = torch.device("cpu")
STAYS = make_stays(*np.random.default_rng(0).normal(size=(12, 8, 2)), variables="xy")


def untreated(preset):
    return TwinNetwork(updated_variables([], STAYS, "site"), PRESETS[preset])


def test_on_a_gpu_only_the_calling_thread_runs_the_network(monkeypatch):
    monkeypatch.setattr(paths, "device_of", lambda _: torch.device("mps"))
    monkeypatch.setattr(paths, "load_batch", lambda *given: load_batch(*given[:-1], CPU))
    network, rows = untreated("default"), np.arange(20)
    threads = paths.each_chunk(lambda _: threading.get_ident(), network, STAYS, rows, 2**16, "")
    assert list(threads) == [threading.get_ident()] * 20


class Products(TorchDispatchMode):
    """Records the size of the smallest operand of each matrix product."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket.__name__.endswith(("mm", "linear_backward")):
            self.sizes.append(min(t.numel() for t in args if torch.is_tensor(t)))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("preset", PRESETS)
def test_with_no_treatments_no_empty_layer_is_in_a_gradient(preset, monkeypatch):
    monkeypatch.setattr(objective, "ROLLOUT_SHARE", 1)
    network = untreated(preset)
    terms = objective.twin_objective(network, StaySamples(STAYS, network).load(np.arange(4), CPU))
    with Products() as products:
        (terms.loss + terms.log_likelihood.sum()).backward()
    assert min(products.sizes) > 0
    assert [p.grad for p in network.parameters() if not p.numel()] == [None] * 3


@pytest.mark.parametrize(
    ("kind", "asked", "cuda", "chosen"),
    [
        ("twin", "auto", False, "cpu"),
        ("twin", "mps", False, "mps"),
        ("twin", "auto", True, "cuda"),
        ("images", "auto", False, "mps"),
    ],
)
def test_auto_keeps_only_the_twin_off_an_apple_gpu(kind, asked, cuda, chosen, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert device_for(LEARNERS[kind].model_class(), asked) == chosen
