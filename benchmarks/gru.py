"""Time the compiled GRU against `nn.GRU`, with the same weights, batches and threads.

The batches are those of one epoch on a third of hospital A. In the whole epoch, the GRU is the
only thing that changes. Each figure is the median over several rounds, in which the two take turns.
Wall time is what a user waits for. CPU time is steadier on a busy machine, but with two threads it
adds up both, and includes the time that one spends waiting for the other.
"""

import copy
import time
from unittest.mock import patch

import numpy as np
import torch
from common import physionet, read_site

from secondsite.learners.twin.batches import StaySamples
from secondsite.learners.twin.fit import new_network
from secondsite.learners.twin.gru_kernel import run_gru
from secondsite.learners.twin.objective import twin_objective
from secondsite.learners.twin.settings import PRESETS
from secondsite.sites import splits
from secondsite.sites.site import SiteFragment
from secondsite.training.fisher import AnchorPenalty
from secondsite.training.fit import SiteFit

ROUNDS = 3
CPU, SETTINGS = torch.device("cpu"), PRESETS["default"]

torch.set_num_threads(1)
train, tune, _ = read_site(physionet("A.zip")).parts(0)
train = train.select(splits.fragment(train.patients, 0, 3) == 0)
network = new_network(SiteFragment("A", "", train, tune), SETTINGS)
samples = StaySamples(train, network)


def torch_gru(gru, inputs):
    return gru(inputs)[0]


@torch.no_grad()
def gru_input(indices):
    """Return what the GRU receives for one batch, and a gradient for its output."""
    state = network.read(samples.load(indices, CPU).values)
    inputs = torch.cat([state.state, state.inputs.doses], dim=-1)
    return inputs.requires_grad_(), torch.randn_like(state.memory)


batches = [gru_input(indices) for indices in samples.batches(np.random.default_rng(0))]


@torch.no_grad()
def forward(gru):
    for inputs, _ in batches:
        gru(network.gru, inputs)


def forward_and_backward(gru):
    for inputs, gradient in batches:
        torch.autograd.grad(gru(network.gru, inputs), [inputs, *network.gru.parameters()], gradient)


def whole_epoch(gru):
    """Train one epoch, always from the same weights and with the same random draws."""
    own = copy.deepcopy(network)
    fit = SiteFit("A", own, twin_objective, SETTINGS.recipe, AnchorPenalty([]))
    average, rng = copy.deepcopy(own.state_dict()), np.random.default_rng(0)
    torch.manual_seed(0)
    with patch("secondsite.learners.twin.network.run_gru", gru):
        fit.epoch(StaySamples(train, own), fit.optimiser(), average, rng, lambda done: None)


def cpu_and_wall_seconds(work, gru):
    cpu, wall = time.process_time(), time.perf_counter()
    work(gru)
    return time.process_time() - cpu, time.perf_counter() - wall


steps, stays = np.median([inputs.shape[:2] for inputs, _ in batches], axis=0)
print(f"{len(batches)} batches, with a median of {steps:.0f} steps and {stays:.0f} stays")
for warmed in (run_gru, torch_gru):  # the first call compiles or loads code
    whole_epoch(warmed)
for threads in (1, 2):
    torch.set_num_threads(threads)
    cpu_seconds = {}
    for work in (forward, forward_and_backward, whole_epoch):
        rounds = [
            [cpu_and_wall_seconds(work, gru) for gru in (run_gru, torch_gru)] for _ in range(ROUNDS)
        ]
        ours, theirs = np.median(rounds, axis=0)
        cpu_seconds[work], (cpu, wall) = np.array([ours[0], theirs[0]]), theirs / ours
        print(
            f"{threads} thread(s), {work.__name__.replace('_', ' ')}: {ours[0]:.2f} s of CPU; "
            f"nn.GRU takes {cpu:.2f}× the CPU time and {wall:.2f}× the wall time",
            flush=True,
        )
    ours, theirs = cpu_seconds[forward_and_backward] / cpu_seconds[whole_epoch]
    print(f"The GRU is {ours:.0%} of an epoch's CPU time when compiled, and {theirs:.0%} as nn.GRU")
