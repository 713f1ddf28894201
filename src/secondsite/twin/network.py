"""The network: encoder, GRU transition, measurement decoder and risk head."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from secondsite.training.devices import device_of
from secondsite.training.fisher import grown
from secondsite.twin.encoding import CHANNELS, Inputs, Scaling
from secondsite.twin.recurrence import run_gru
from secondsite.twin.settings import Settings
from secondsite.twin.variables import Variable

LOG_SD_RANGE = 2.5  # a predicted standard deviation stays within e to ± this
DECODED = 3  # for each variable: a shift, a pull on its last value, and a standard deviation


@dataclass(frozen=True)
class Gaussian:
    mean: Tensor
    log_sd: Tensor

    @classmethod
    def bounded(cls, mean: Tensor, raw: Tensor) -> "Gaussian":
        """The bound keeps the loss finite where a value can be predicted exactly."""
        return cls(mean, LOG_SD_RANGE * (2 * raw.sigmoid() - 1))

    def log_density(self, value: Tensor) -> Tensor:
        """Element by element, less its constant."""
        return -0.5 * ((value - self.mean) * (-self.log_sd).exp()).square() - self.log_sd


class Blocks(nn.Module):
    """A linear layer with several entries for each variable. They have an axis of their own, so
    that a new variable extends each block at its end."""

    def __init__(self, outputs: tuple[int, ...], inputs: tuple[int, ...]) -> None:
        super().__init__()
        flat = nn.Linear(math.prod(inputs), math.prod(outputs))
        self.weight = nn.Parameter(flat.weight.detach().view(*outputs, *inputs))
        self.bias = nn.Parameter(flat.bias.detach().view(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight.view(self.bias.numel(), -1), self.bias.flatten())


class Network(nn.Module):
    """s_t = E(x_t);  h_t = GRU([s_t, a_t], h_{t−1});  p(s_{t+1} | h_t);  risk = head(features)."""

    mask: Tensor  # the features that the risk head reads; pruning clears some

    def __init__(self, variables: Sequence[Variable], settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self._build(variables)
        self._silence_unused()

    def _build(self, variables: Sequence[Variable]) -> None:
        self.variables = tuple(variables)
        self.scaling = Scaling(variables)
        measured, given = len(self.scaling.measured), len(self.scaling.given)
        width, state, memory = self.settings.width, self.settings.state, self.settings.memory
        self.encoder = nn.Sequential(
            Blocks((width,), (CHANNELS, measured)), nn.ReLU(), nn.Linear(width, state), nn.Tanh()
        )
        self.gru = nn.GRU(state + given, memory)
        self.transition = nn.Linear(memory, 2 * state)
        self.decoder = Blocks((DECODED, measured), (state + memory,))
        self.head = nn.Linear(state + memory * self.settings.risk_reads_memory, 1)
        self.register_buffer("mask", torch.ones(self.head.in_features, dtype=torch.bool))

    @torch.no_grad()
    def _silence_unused(self) -> None:
        """Zero the weights from inputs that training will never move off 0."""
        scaling = self.scaling
        live = torch.stack([scaling.spread.isfinite(), scaling.in_use, scaling.in_use])
        self.get_parameter("encoder.0.weight").mul_(live)
        self.get_parameter("gru.weight_ih_l0")[:, self.settings.state :] *= scaling.dose.isfinite()

    def grow(self, variables: Sequence[Variable]) -> None:
        """Take on new variables and scales. Their weights start at 0, so no risk changes yet."""
        old, device = self.state_dict(), device_of(self)
        with torch.random.fork_rng([]):  # the fresh weights are overwritten
            self._build(variables)
        self.to(device)
        self.load_state_dict({k: grown(old[k], new) for k, new in self.state_dict().items()})

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """The states (T, B, state) and the GRU's memory after each (T, B, memory)."""
        state = self.encoder(inputs.stacked())
        return state, run_gru(self.gru, torch.cat([state, inputs.actions], dim=-1))

    def features(self, state: Tensor, memory: Tensor) -> Tensor:
        """What the linear risk head reads."""
        reads = torch.cat([state, memory], dim=-1) if self.settings.risk_reads_memory else state
        return reads * self.mask

    def next_state(self, memory: Tensor) -> Gaussian:
        return Gaussian.bounded(*self.transition(memory).chunk(2, dim=-1))

    def next_measurements(self, state: Tensor, memory: Tensor, last: Tensor) -> Gaussian:
        """Over the scaled values (T, B, M) of the next step, as a change from the last ones."""
        shift, pull, sd = self.decoder(torch.cat([state, memory], dim=-1)).chunk(DECODED, dim=-1)
        return Gaussian.bounded(last * (1 + pull) + shift, sd)
