"""The quick forms of the twin's steps, against torch's own operations."""

from dataclasses import replace
from operator import attrgetter

import pytest
import torch

from secondsite.learners.twin.compiled import CompiledSteps
from secondsite.learners.twin.layers import gru_memory
from secondsite.learners.twin.network import TwinNetwork
from secondsite.learners.twin.paths import paired_draws, roll, shared_draws, usual_care
from secondsite.learners.twin.settings import PRESETS
from secondsite.learners.variables import Variable

drawn = attrgetter(
    "expected.mean", "expected.width", "values", "doses", "logit", "twin_state.memory"
)


def test_the_gru_has_torchs_memory_and_gradients():
    torch.manual_seed(0)
    gru, inputs = torch.nn.GRU(3, 5).double(), torch.randn(7, 4, 3).double().requires_grad_()
    ours, theirs = gru_memory(gru, inputs), gru(inputs)[0]
    torch.testing.assert_close(ours, theirs)
    for outer in torch.randn(2, *ours.shape).double():  # the Fisher goes backwards several times
        gradients = (
            torch.autograd.grad(memory, [inputs, *gru.parameters()], outer, retain_graph=True)
            for memory in (ours, theirs)
        )
        torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize(
    ("settings", "treatments"),
    [
        (PRESETS["default"], 0),
        (replace(PRESETS["default"], usual_gap=24.0, risk_reads_memory=False), 2),
        (PRESETS["paper"], 1),
    ],
)
def test_compiled_paths_are_those_of_torch(settings, treatments, shared):
    torch.manual_seed(0)
    known = {"stays": 50, "spread": 1.0, "low": -9, "high": 9}
    variables = [
        Variable("clock", tick=1.0, **known),
        Variable("never measured"),
        *(Variable(f"x{i}", dynamic=True, drift=0.3, frequency=i / 18, **known) for i in range(17)),
        *(Variable(f"a{i}", treatment=True, frequency=0.5, **known) for i in range(treatments)),
    ]
    network = TwinNetwork(variables, settings).requires_grad_(False).eval()
    for weight in network.parameters():
        weight += 0.05 * torch.randn_like(weight)
    network.blend.fill_(0.5)
    network.mask[3] = False
    values = 3 * torch.randn(4, 5, len(variables)) ** 3
    values[torch.rand_like(values) < 0.7] = torch.nan
    origin = network.read(values).map(lambda tensor: tensor[-1])
    draws = shared_draws(network, 4, 10, 0) if shared else paired_draws(network, 4, 5)
    hours, found = 50 * torch.rand(4, 5), []
    for compiled in (True, False):
        with torch.set_grad_enabled(not compiled):
            assert CompiledSteps.can_run(network) == compiled
            steps = roll(network, origin, usual_care(network, 4), draws, hours, risk=True)
            found.append(
                [(*drawn(step), vars(step.twin_state.inputs.map(torch.clone))) for step in steps]
            )
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
