"""The network: encoder, GRU transition, decoder, the heads of usual care, and the risk head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from secondsite.models.twin.blocks import Blocks
from secondsite.models.twin.distributions import Care, Gaussian, Values, bounded_log_sd
from secondsite.models.twin.encoding import CHANNELS, DECAYS, Inputs, Scaling, expand, stretch
from secondsite.models.twin.gru_kernel import run_gru
from secondsite.models.twin.settings import MAX_STEPS, TwinSettings
from secondsite.models.twin.static_ensemble import READINGS, StaticEnsemble, ensemble_inputs
from secondsite.models.variables import Variable
from secondsite.training.devices import device_of
from secondsite.training.fisher import grown

# For each variable: a shift, a standard deviation, and a pull to its centre and each running mean.
DECODED = 3 + len(DECAYS)


@dataclass(frozen=True)
class TwinState:
    """A twin that has seen a step's measurements, and not yet the doses that follow them."""

    inputs: Inputs
    state: Tensor  # (..., state)
    memory: Tensor  # (..., memory)

    def map(self, function: Callable[[Tensor], Tensor]) -> "TwinState":
        return TwinState(self.inputs.map(function), function(self.state), function(self.memory))


class TwinNetwork(nn.Module):
    """s_t = E(x_t);  h_t = GRU([s_t, a_{t−1}], h_{t−1});  p(s_{t+1}, x_{t+1} | s_t, h_t, a_t)."""

    mask: Tensor  # the features that the risk head reads; pruning clears some
    say: Tensor  # (2,) the weights of the head's logit and the panel's in the risk
    correlation: Tensor  # (M, M) of the variables' noise; all 0 until it is calibrated
    bounds: Tensor  # (2, MAX_STEPS, M) of the intervals, in widths from the mean; likewise

    def __init__(self, variables: Sequence[Variable], settings: TwinSettings) -> None:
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
        self.transition = nn.Linear(memory + given, 2 * state)
        self.decoder = nn.Sequential(
            nn.Linear(state + memory + given, self.settings.decoding),
            nn.ReLU(),
            Blocks((DECODED, measured), (self.settings.decoding,), gain=0.1),
        )
        self.effects = nn.Parameter(torch.zeros(2, given, measured))  # of this dose and the last
        self.staleness = nn.Parameter(torch.zeros(measured))  # widens a value that is not recent
        self.treating = Blocks((3, given), (state + memory + given,), gain=0.1)
        self.measuring = Blocks((measured,), (state + memory,), gain=0.1)
        self.habits = nn.Parameter(torch.zeros(3, measured))  # of measuring again
        self.head = nn.Linear(state + memory * self.settings.risk_reads_memory, 1)
        self.panel = StaticEnsemble(self.settings.panel, measured) if self.settings.panel else None
        features = self.head.in_features + bool(self.settings.panel)
        self.register_buffer("mask", torch.ones(features, dtype=torch.bool))
        self.register_buffer("say", torch.tensor([1.0, 0.0]))
        self.register_buffer("correlation", torch.zeros(measured, measured))
        self.register_buffer("bounds", torch.zeros(2, MAX_STEPS, measured))

    @torch.no_grad()
    def _silence_unused(self) -> None:
        """Zero the weights from inputs that training will never move off 0."""
        scaling = self.scaling
        varies, used = scaling.spread.isfinite(), scaling.in_use
        self.get_parameter("encoder.0.weight").mul_(
            torch.stack([varies, used, used, scaling.dynamic])
        )
        if self.panel is not None:
            self.panel.hidden.weight.mul_(torch.stack([*[varies] * (READINGS - 1), used]))
        for name in (
            "gru.weight_ih_l0",
            "transition.weight",
            "decoder.0.weight",
            "treating.weight",
        ):
            weight = self.get_parameter(name)
            weight[..., weight.shape[-1] - len(scaling.dose) :] *= scaling.dose.isfinite()

    def grow(self, variables: Sequence[Variable]) -> None:
        """Take on new variables and scales. Their weights start at 0, so no risk changes yet."""
        old, device = self.state_dict(), device_of(self)
        with torch.random.fork_rng([]):  # the fresh weights are overwritten
            self._build(variables)
        self.to(device)
        self.load_state_dict({k: grown(old[k], new) for k, new in self.state_dict().items()})

    def forward(self, inputs: Inputs) -> TwinState:
        """At each of T steps of B stays."""
        state = self.encoder(inputs.stacked())
        return TwinState(inputs, state, run_gru(self.gru, torch.cat([state, inputs.doses], dim=-1)))

    def inputs(self, values: Tensor) -> Inputs:
        """From raw values (T, B, V)."""
        doses = self.scaling.scale_doses(values[..., self.scaling.given])
        return self.scaling.inputs(*self.scaling.scale(values), doses)

    def read(self, values: Tensor) -> TwinState:
        return self(self.inputs(values))

    def advance(self, moment: TwinState, doses: Tensor, scaled: Tensor, seen: Tensor) -> TwinState:
        """One step on: `doses` were given, and then the `seen` values measured."""
        inputs = self.scaling.following(moment.inputs, doses, scaled, seen)
        state = self.encoder(inputs.stacked())
        driven, before = torch.cat([state, doses], dim=-1), moment.memory
        memory = torch.gru_cell(
            driven.flatten(0, -2), before.flatten(0, -2), *self.gru.parameters()
        )
        return TwinState(inputs, state, memory.view(before.shape))

    def own_features(self, moment: TwinState) -> Tensor:
        """What the head reads."""
        own = _reading(moment) if self.settings.risk_reads_memory else moment.state
        return own * self.mask[: self.head.in_features]

    def features(self, moment: TwinState) -> Tensor:
        """Those, and the panel's logit. The risk's logit is linear in them."""
        if self.panel is None:
            return self.own_features(moment)
        vote = self.panel(ensemble_inputs(moment.inputs)).mean(-1, keepdim=True) * self.mask[-1]
        return torch.cat([self.own_features(moment), vote], dim=-1)

    def risk_layer(self) -> tuple[Tensor, Tensor]:
        """The weight (1, features) and the bias that give that logit."""
        weight = torch.cat([self.say[0] * self.head.weight, self.say[None, 1:]], dim=1)
        return weight[:, : len(self.mask)], self.say[0] * self.head.bias

    def logit(self, moment: TwinState) -> Tensor:
        """(...) of the risk, before calibration."""
        return nn.functional.linear(self.features(moment), *self.risk_layer()).squeeze(-1)

    def next_state(self, moment: TwinState, doses: Tensor) -> Gaussian:
        mean, raw = self.transition(torch.cat([moment.memory, doses], dim=-1)).chunk(2, dim=-1)
        return Gaussian(mean, bounded_log_sd(raw))

    def next_values(self, moment: TwinState, doses: Tensor) -> Values:
        """What each variable would be at the next step, if it were measured."""
        scaling, inputs = self.scaling, moment.inputs
        shift, raw, pull, *pulls = self.decoder(_reading(moment, doses)).chunk(DECODED, dim=-1)
        last, ever = inputs.last, inputs.recency.sign()
        unit = 1 + ever * (scaling.drift - 1)  # a first value may lie anywhere
        dosed = torch.cat([doses, inputs.doses], dim=-1) @ self.effects.flatten(0, 1)
        step = unit * (shift + dosed + pull * last)
        gaps = inputs.sums / inputs.counts.clamp(min=1) - last.unsqueeze(-2)
        for weight, gap in zip(pulls, gaps.unbind(-2), strict=True):
            step = torch.addcmul(step, weight, gap)
        return Values(
            mean=expand(last + step * scaling.dynamic) + scaling.tick,
            stretch=stretch(expand(last.detach())) * scaling.dynamic,
            sd=unit * bounded_log_sd(raw + self.staleness * (1 - inputs.recency)).exp(),
        )

    def usual_doses(self, moment: TwinState) -> Care:
        """What patients like this one were given next."""
        before = moment.inputs.doses
        logit, mean, raw = self.treating(_reading(moment, before)).unflatten(-1, (3, -1)).unbind(-2)
        lowest, highest = self.scaling.scale_doses(self.scaling.dose_range)
        usual = torch.where(before == 0, 1, before)
        logit, dose = (
            logit + self.scaling.dose_rate.logit(1e-3),
            Gaussian(usual + mean, bounded_log_sd(raw)),
        )
        return Care(logit, dose, lowest, highest, self.scaling.rivals)

    def usual_measuring(self, moment: TwinState) -> Tensor:
        """(..., M) the logit that each variable is measured at the next step."""
        inputs, (fresh, recent, ever) = moment.inputs, self.habits
        own = fresh * inputs.fresh + recent * inputs.recency + ever * inputs.recency.sign()
        return self.measuring(_reading(moment)) + own + self.scaling.frequency.logit(1e-3)


def _reading(moment: TwinState, *doses: Tensor) -> Tensor:
    return torch.cat([moment.state, moment.memory, *doses], dim=-1)
