"""The twin's network, which predicts the next measurements, the usual care and the risk."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from secondsite.learners.twin.encoding import CHANNELS, DECAYS, Inputs, Scaling, expand, stretch
from secondsite.learners.twin.layers import (
    FEATURES_PER_VARIABLE,
    GAP_FEATURES,
    Blocks,
    Care,
    Gaussian,
    StaticEnsemble,
    Values,
    bounded_log_sd,
    ensemble_inputs,
    gap_features,
    gap_ratio,
    gru_memory,
)
from secondsite.learners.twin.modules import (
    Factories,
    Past,
    UserEncoder,
    UserModule,
    UserTransition,
)
from secondsite.learners.twin.settings import MAX_HORIZON, TwinSettings
from secondsite.learners.variables import Variable
from secondsite.training.devices import device_of
from secondsite.training.fisher import grown

# The decoder gives each variable a shift, a standard deviation, and a pull towards its centre and
# towards each of its running means.
DECODED = 3 + len(DECAYS)
WIDENING = 0.2  # at first, a forecast's width grows with the fourth root of the gap
# The layer that each of the user's functions makes. A recipe anchors layers by these names.
USER_LAYERS = {"encoder": "encoder", "transition": "transition_module"}


@dataclass(frozen=True)
class TwinState:
    """The twin after it has seen a step's measurements, but not yet the doses that follow them."""

    inputs: Inputs
    state: Tensor  # (..., state) the encoder's output, s_t
    memory: Tensor  # (..., memory) the GRU's hidden state, h_t
    past: Past | None = None  # what a user's transition needs to go on from here

    def map(self, function: Callable[[Tensor], Tensor]) -> "TwinState":
        """Return this state with `function` applied to each tensor."""
        state, memory = function(self.state), function(self.memory)
        past = self.past and self.past.map(function)
        return TwinState(self.inputs.map(function), state, memory, past)


class TwinNetwork(nn.Module):
    """An encoder, a GRU, and the layers that predict from them.

    The encoder turns a step's inputs x_t into a state, s_t = E(x_t). The GRU adds that state and
    the doses a to its memory, h_t = GRU([s_t, a_{t−1}], h_{t−1}). The other layers give the risk,
    the usual care, and p(s_{t+1}, x_{t+1} | s_t, h_t, a_t). The user's `factories` may make an
    encoder, and a transition in the GRU's place.

    In a twin of visits, the `hours` from one visit to the next go wherever the doses between them
    do. They are NaN or None where they are unknown, and then count as the usual gap.
    """

    encoder: nn.Module
    transition_module: UserTransition | None
    # Model files store the names of these buffers, and those of the layers in `_build`.
    mask: Tensor  # the features that the risk is computed from; pruning clears some
    blend: Tensor  # (2,) the weights of the head's logit and the static ensemble's in the risk
    correlation: Tensor  # (M, M) the correlation of the variables' noise; 0 until calibrated
    bounds: Tensor  # (2, MAX_HORIZON, M) the intervals, in widths from the mean; 0 at first
    regression: Tensor  # (DECODED, M) what the decoder of a twin of visits adds its outputs to

    def __init__(
        self,
        variables: Sequence[Variable],
        settings: TwinSettings,
        factories: Factories | None = None,
    ) -> None:
        super().__init__()
        self.settings, self.factories = settings, dict(factories or {})
        self._build(variables)
        self._zero_unused_weights()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy's weights lie apart, and cuDNN needs those of a recurrent layer in one block."""
        super().__setstate__(state)
        for layer in self.modules():
            if isinstance(layer, nn.RNNBase):
                layer.flatten_parameters()

    @property
    def names(self) -> list[str]:
        """The names of its variables, in the order of a batch's columns."""
        return [variable.name for variable in self.variables]

    @property
    def measurements(self) -> list[Variable]:
        """The M variables that are not treatments."""
        return [variable for variable in self.variables if not variable.treatment]

    @property
    def user_modules(self) -> dict[str, UserModule]:
        """The layers that hold the user's modules, by the names of their settings."""
        return {name: getattr(self, USER_LAYERS[name]) for name in self.factories}

    @property
    def rereads(self) -> bool:
        """Whether each step of a path runs the transition over the whole stay again."""
        return self.transition_module is not None and not self.transition_module.recurrent

    @property
    def by_visit(self) -> bool:
        """Whether its steps are visits, and not those of a regular grid."""
        return self.settings.usual_gap > 0

    def between(self, doses: Tensor, hours: Tensor | None) -> Tensor:
        """Return what lies between two steps: any gap's features, and then the doses."""
        if not self.by_visit:
            return doses
        ratio = gap_ratio(hours, self.settings.usual_gap, doses)
        return torch.cat([gap_features(ratio), doses], dim=-1)

    def _build(self, variables: Sequence[Variable]) -> None:
        """Create the layers for these variables, with random weights."""
        self.variables = tuple(variables)
        self.scaling = Scaling(variables)
        measured, given = len(self.scaling.measured), len(self.scaling.given)
        width, state, memory = self.settings.width, self.settings.state, self.settings.memory
        between = given + (GAP_FEATURES if self.by_visit else 0)
        if "encoder" in self.factories:
            self._build_user_module("encoder", UserEncoder, CHANNELS * measured, state)
        else:
            first = Blocks((width,), (CHANNELS, measured))
            self.encoder = nn.Sequential(first, nn.ReLU(True), nn.Linear(width, state), nn.Tanh())
        if "transition" in self.factories:
            self._build_user_module("transition", UserTransition, state + between, memory)
        else:
            self.gru, self.transition_module = nn.GRU(state + between, memory), None
        self.transition = nn.Linear(memory + between, 2 * state)
        self.decoder = nn.Sequential(
            nn.Linear(state + memory + between, self.settings.decoding),
            nn.ReLU(True),
            Blocks((DECODED, measured), (self.settings.decoding,), gain=0.1),
        )
        # The direct effects of this step's doses, and of the previous step's, on each variable.
        self.effects = nn.Parameter(torch.zeros(2, given, measured))
        # How much wider a variable's forecast becomes when its last value is old.
        self.staleness = nn.Parameter(torch.zeros(measured))
        if self.by_visit:  # how much wider it becomes with the logarithm of the gap
            self.widening = nn.Parameter(torch.zeros(measured))
            self.register_buffer("regression", torch.zeros(DECODED, measured))
        self.treating = Blocks((3, given), (state + memory + given,), gain=0.1)
        self.measuring = Blocks((measured,), (state + memory,), gain=0.1)
        # How having been measured just now, recently or ever changes the odds of being measured.
        self.habits = nn.Parameter(torch.zeros(3, measured))
        self.head = nn.Linear(state + memory if self.settings.risk_reads_memory else state, 1)
        members = self.settings.ensemble
        self.ensemble = StaticEnsemble(members, measured) if members else None
        features = self.head.in_features + (1 if members else 0)
        self.register_buffer("mask", torch.ones(features, dtype=torch.bool))
        self.register_buffer("blend", torch.tensor([1.0, 0.0]))
        self.register_buffer("correlation", torch.zeros(measured, measured))
        self.register_buffer("bounds", torch.zeros(2, MAX_HORIZON, measured))

    def _build_user_module(
        self, name: str, kind: type[UserModule], total: int, outputs: int
    ) -> None:
        """Make the user's module for the first site's inputs, or widen the one that was made."""
        if not hasattr(self, layer := USER_LAYERS[name]):
            inputs = getattr(self.settings, f"{name}_inputs") or total
            self.settings = replace(self.settings, **{f"{name}_inputs": inputs})  # type: ignore[arg-type]
            setattr(self, layer, kind(self.factories[name], inputs, outputs))
        getattr(self, layer).widen(total)

    @torch.no_grad()
    def _zero_unused_weights(self) -> None:
        """Zero the weights of inputs that are always 0 here, since training cannot correct them."""
        scaling = self.scaling
        varies, used = scaling.spread.isfinite(), scaling.in_use
        if "encoder" not in self.factories:
            channels = torch.stack([varies, used, used, scaling.dynamic])
            self.get_parameter("encoder.0.weight").mul_(channels)
        if self.ensemble is not None:
            self.ensemble.hidden.weight.mul_(
                torch.stack([*[varies] * (FEATURES_PER_VARIABLE - 1), used])
            )
        recurrent = () if self.transition_module else ("gru.weight_ih_l0",)
        for name in (*recurrent, "transition.weight", "decoder.0.weight", "treating.weight"):
            weight = self.get_parameter(name)
            weight[..., weight.shape[-1] - len(scaling.dose) :] *= scaling.dose.isfinite()

    def grow(self, variables: Sequence[Variable]) -> None:
        """Adopt new variables and scales. New weights start at 0, so they change no risk yet."""
        old, device = self.state_dict(), device_of(self)
        with torch.random.fork_rng([]):  # the random initial weights are overwritten below
            self._build(variables)
        self.to(device)
        self.load_state_dict({k: grown(old[k], new) for k, new in self.state_dict().items()})

    def drop(self, names: Collection[str], fisher: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Remove these variables with their weights, and return the Fisher without them.

        The measurements, or the treatments, lie at the end of every axis that has them.
        """
        weights, device = self.state_dict(), device_of(self)
        fisher = {name: grown(tensor, weights[name]) for name, tensor in fisher.items()}
        for treatment in (False, True):
            alike = [v.name not in names for v in self.variables if v.treatment == treatment]
            with torch.random.fork_rng([]):
                self._build(
                    [v for v in self.variables if v.treatment != treatment or v.name not in names]
                )
            for name, new in self.state_dict().items():
                for axis, size in enumerate(weights[name].shape):
                    if size != new.shape[axis]:
                        kept = torch.tensor([True] * (size - len(alike)) + alike, device=device)
                        for tensors in (weights, fisher) if name in fisher else (weights,):
                            tensors[name] = tensors[name].index_select(axis, kept.nonzero()[:, 0])
        self.to(device).load_state_dict(weights)
        return fisher

    def forward(self, inputs: Inputs, hours: Tensor | None = None) -> TwinState:
        """Return the twin's state at each of T steps of B stays. `hours` (T, B) follow each."""
        state = self.encoder(inputs.stacked())
        since = None if hours is None else torch.cat([hours[:1] * torch.nan, hours[:-1]])
        driven = torch.cat([state, self.between(inputs.doses, since)], dim=-1)
        if self.transition_module:
            return TwinState(inputs, state, *self.transition_module.whole_stays(driven))
        return TwinState(inputs, state, gru_memory(self.gru, driven))

    def inputs(self, values: Tensor) -> Inputs:
        """Return the network's inputs for raw values (T, B, V)."""
        doses = self.scaling.scale_doses(values[..., self.scaling.given])
        return self.scaling.inputs(*self.scaling.scale(values), doses)

    def read(self, values: Tensor, hours: Tensor | None = None) -> TwinState:
        """Return the twin's state at each step of raw values (T, B, V)."""
        return self(self.inputs(values), hours)

    def advance(
        self,
        twin_state: TwinState,
        doses: Tensor,
        scaled: Tensor,
        seen: Tensor,
        hours: Tensor | None = None,
    ) -> TwinState:
        """Return the next step's state, once `doses` were given and the `seen` values taken."""
        inputs = self.scaling.following(twin_state.inputs, doses, scaled, seen)
        state = self.encoder(inputs.stacked())
        driven, before = torch.cat([state, self.between(doses, hours)], dim=-1), twin_state.memory
        if self.transition_module and twin_state.past:
            return TwinState(inputs, state, *self.transition_module.step(twin_state.past, driven))
        memory = torch.gru_cell(
            driven.flatten(0, -2), before.flatten(0, -2), *self.gru.parameters()
        )
        return TwinState(inputs, state, memory.view(before.shape))

    def head_features(self, twin_state: TwinState) -> Tensor:
        """Return the features that the risk head reads, with the pruned ones set to 0."""
        both = self.settings.risk_reads_memory
        features = _state_and_memory(twin_state) if both else twin_state.state
        return features * self.mask[: self.head.in_features]

    def features(self, twin_state: TwinState) -> Tensor:
        """Return the head's features, followed by the static ensemble's logit if there is one.

        The logit of the risk is a linear function of these.
        """
        if self.ensemble is None:
            return self.head_features(twin_state)
        members = self.ensemble(ensemble_inputs(twin_state.inputs))
        ensemble_logit = members.mean(-1, keepdim=True) * self.mask[-1]
        return torch.cat([self.head_features(twin_state), ensemble_logit], dim=-1)

    def risk_layer(self) -> tuple[Tensor, Tensor]:
        """Return the weight (1, features) and the bias that give the risk's logit."""
        weight = torch.cat([self.blend[0] * self.head.weight, self.blend[None, 1:]], dim=1)
        return weight[:, : len(self.mask)], self.blend[0] * self.head.bias

    def logit(self, twin_state: TwinState) -> Tensor:
        """Return the logit of the risk before calibration, with one value for each state."""
        return nn.functional.linear(self.features(twin_state), *self.risk_layer()).squeeze(-1)

    def next_state(
        self, twin_state: TwinState, doses: Tensor, hours: Tensor | None = None
    ) -> Gaussian:
        """Return the distribution of the encoder's state at the next step."""
        driven = torch.cat([twin_state.memory, self.between(doses, hours)], dim=-1)
        mean, raw = self.transition(driven).chunk(2, dim=-1)
        return Gaussian(mean, bounded_log_sd(raw))

    def decoded(self, twin_state: TwinState, doses: Tensor, hours: Tensor | None) -> Tensor:
        """Return the decoder's outputs (..., DECODED · M), with what the doses and the gap add."""
        decoded = self.decoder(_state_and_memory(twin_state, self.between(doses, hours)))
        if self.by_visit:
            decoded = decoded + self.regression.flatten()
        elif not len(self.scaling.given):
            return decoded
        shift, raw, *pulls = decoded.chunk(DECODED, dim=-1)
        if len(self.scaling.given):  # on an Apple GPU, a product of empty matrices can be garbage
            recent = torch.cat([doses, twin_state.inputs.doses], dim=-1)
            shift = shift + recent @ self.effects.flatten(0, 1)
        if self.by_visit:  # a trend and a treatment act for as long as the gap lasts
            ratio = gap_ratio(hours, self.settings.usual_gap, doses)
            shift = shift * ratio
            raw = raw + (WIDENING + self.widening) * gap_features(ratio)[..., :1]
        return torch.cat([shift, raw, *pulls], dim=-1)

    def next_values(
        self, twin_state: TwinState, doses: Tensor, hours: Tensor | None = None
    ) -> Values:
        """Return the distribution of each variable at the next step, if it were measured."""
        scaling, inputs = self.scaling, twin_state.inputs
        shift, raw, pull, *pulls = self.decoded(twin_state, doses, hours).chunk(DECODED, dim=-1)
        last, ever = inputs.last, inputs.recency.sign()
        unit = 1 + ever * (scaling.drift - 1)  # wider if there is no earlier value to start from
        step = unit * (shift + pull * last)
        gaps = inputs.sums / inputs.counts.clamp(min=1) - last.unsqueeze(-2)
        for weight, gap in zip(pulls, gaps.unbind(-2), strict=True):
            step = torch.addcmul(step, weight, gap)
        return Values(
            mean=expand(last + step * scaling.dynamic) + scaling.tick,
            stretch=stretch(expand(last.detach())) * scaling.dynamic,
            sd=unit * bounded_log_sd(raw + self.staleness * (1 - inputs.recency)).exp(),
        )

    def usual_doses(self, twin_state: TwinState) -> Care:
        """Return the distribution of the doses that patients like this one were given next.

        The network corrects a first guess, in which a rate that is running goes on as it is.
        """
        before, scaling = twin_state.inputs.doses, self.scaling
        outputs = self.treating(_state_and_memory(twin_state, before))
        logit, mean, raw = outputs.unflatten(-1, (3, -1)).unbind(-2)
        lowest, highest = scaling.scale_doses(scaling.dose_range)
        usual, running = torch.where(before == 0, 1, before), scaling.runs & (before != 0)
        rate, stops = scaling.dose_rate, scaling.dose_stops
        starts = torch.where(scaling.runs, stops * rate / (1 - rate).clamp(min=1e-3), rate)
        logit = logit + torch.where(running, 1 - stops, starts).logit(1e-3)
        unit = torch.where(running, scaling.dose_drift, 1)
        dose = Gaussian(usual + unit * mean, bounded_log_sd(raw) + unit.log())
        return Care(logit, dose, lowest, highest, scaling.rivals, before * running)

    def usual_measuring(self, twin_state: TwinState) -> Tensor:
        """Return the logit (..., M) that each variable is measured at the next step."""
        inputs, (fresh, recent, ever) = twin_state.inputs, self.habits
        habit = fresh * inputs.fresh + recent * inputs.recency + ever * inputs.recency.sign()
        from_state = self.measuring(_state_and_memory(twin_state))
        return from_state + habit + self.scaling.frequency.logit(1e-3)


def _state_and_memory(twin_state: TwinState, *doses: Tensor) -> Tensor:
    return torch.cat([twin_state.state, twin_state.memory, *doses], dim=-1)
