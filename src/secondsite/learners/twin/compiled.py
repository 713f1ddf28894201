"""The steps of simulated paths as compiled loops, for a CPU and where no gradient is needed.

They equal `paths.TorchSteps` up to rounding, which makes a pass over memory for each of a hundred
operations. The inner loops have no branch and call no library, so that the compiler can work on
eight numbers at once. Their constants are float32 for the same reason.
"""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from secondsite.learners.twin.encoding import DECAYS, MAX_EXPONENT, RECENCY_STEPS, Inputs
from secondsite.learners.twin.layers import KNOTS, LOG_SD_RANGE, Values, piecewise_linear
from secondsite.learners.twin.network import DECODED, TwinNetwork, TwinState
from secondsite.learners.variables import LINEAR_RANGE
from secondsite.parallel import Kernel

F = np.float32
Array = np.ndarray


class CompiledSteps:
    """One run of paths from the states `start` (O, P, ·), within `limits` (2, O, 1, M).

    The inputs in `twin_state` are views of two arrays, which each step overwrites.
    """

    def __init__(self, network: TwinNetwork, start: TwinState, limits: Tensor) -> None:
        self.network, self.twin_state, self.limits = network, start, limits
        scaling, inputs = network.scaling, start.inputs
        past = [inputs.last, inputs.fresh, inputs.recency, inputs.change]
        self.channels = torch.stack(past, dim=2)
        self.fading = torch.stack([inputs.sums, inputs.counts], dim=2)
        self.joined = torch.cat([start.state, start.memory], dim=-1)
        scales = scaling.dynamic, scaling.steady, scaling.drift, scaling.tick, network.staleness
        usual_odds = scaling.frequency.logit(1e-3) + network.measuring.bias
        self.scales, self.habits = torch.stack(scales), torch.stack([*network.habits, usual_odds])
        self.layers: list[Tensor] = []  # of the risk, once that is asked for

    @staticmethod
    def can_run(network: TwinNetwork) -> bool:
        plain = network.bounds.is_cpu and network.bounds.dtype == torch.float32
        return plain and not (torch.is_grad_enabled() or network.transition_module)

    def next_values(self, doses: Tensor, hours: Tensor | None) -> Values:
        network, shape = self.network, self.twin_state.inputs.last.shape
        if network.by_visit or doses.numel():
            paths, decoded = shape[1], network.decoded(self.twin_state, doses, hours)
        else:  # until its first step, every path from an origin is the same
            paths = 1 if self.twin_state.state.stride(1) == 0 else shape[1]
            decoded = network.decoder(self.joined[:, :paths])
        found = decoded.new_empty(4, shape[0], paths, shape[2])
        past = self.channels[:, :paths], self.fading[:, :paths]
        _next_values(*_arrays(found, decoded.unflatten(-1, (DECODED, -1)), *past, self.scales))
        return Values(*found.expand(4, *shape))

    def advance(
        self, doses: Tensor, hours: Tensor | None, expected: Values, z: Tensor, u: Tensor
    ) -> Tensor:
        network, values = self.network, expected.sd.new_empty(expected.sd.shape)
        odds = self.joined @ network.measuring.weight.T
        z, least = (draws.expand(-1, *odds.shape[1:]) for draws in (z, u.logit()))
        _values(*_arrays(values, expected.mean, expected.stretch, expected.sd, z, self.limits))
        given = values, odds, least, self.scales, self.habits
        _following(*_arrays(self.channels, self.fading, *given))

        state, between = network.encoder(self.channels.flatten(2)), network.between(doses, hours)
        from_inputs, from_memory, *biases = network.gru.parameters()
        driven = (torch.cat([state, between], -1) if between.numel() else state) @ from_inputs.T
        recalled, joined = self.twin_state.memory @ from_memory.T, torch.empty_like(self.joined)
        _gru(*_arrays(joined, self.joined, state, driven, recalled, *biases))
        (last, fresh, recency, change), fading = self.channels.unbind(2), self.fading.unbind(2)
        inputs = Inputs(last, fresh, recency, change, fading[0], fading[1], doses)
        self.joined, (state, memory) = joined, joined.tensor_split([state.shape[-1]], dim=-1)
        self.twin_state = TwinState(inputs, state, memory)
        return values

    def logit(self) -> Tensor:
        network, ensemble = self.network, self.network.ensemble
        if ensemble is None:
            return network.logit(self.twin_state)
        if not self.layers:
            # The table has what each variable adds to each hidden unit: by its value at each knot,
            # by its mean at each knot, and by its recency.
            probes = torch.block_diag(*[torch.tensor(KNOTS)[:, None]] * 2, torch.ones(1, 1))
            weights = ensemble.hidden.weight.flatten(0, 1).permute(2, 1, 0).contiguous()
            table = (piecewise_linear(probes[..., None]) @ weights).contiguous()
            (weight,), bias = network.risk_layer()
            head, share = (weight * network.mask).tensor_split([-1])
            outputs = share / len(ensemble.bias) * ensemble.weight.flatten()
            bias = bias + share * ensemble.bias.mean()
            self.layers = [head, bias, table, ensemble.hidden.bias.flatten(), outputs]
        (head, bias, *rest), summed = self.layers, self.joined.new_empty(self.joined.shape[:2])
        _ensemble(*_arrays(summed, self.channels, self.fading, *rest))
        return self.joined[..., : len(head)] @ head + summed + bias


def _arrays(*tensors: Tensor) -> list[Array]:
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


# A kernel fills the arrays that it takes first.
kernel = partial(Kernel, fastmath={"contract", "reassoc", "nsz"})

ZERO, HALF, ONE, TWO, LOG_2, LARGEST = map(F, (0, 0.5, 1, 2, math.log(2), 80))
LINEAR, SPAN, SD_RANGE, FURTHEST = map(F, (LINEAR_RANGE, RECENCY_STEPS, LOG_SD_RANGE, MAX_EXPONENT))
FADING, CUTS = np.array(DECAYS, F), np.array(KNOTS, F)
TOP = F(len(KNOTS) - 2)  # the last span between knots
LAST, FRESH, RECENCY, CHANGE = range(4)  # the channels
DYNAMIC, STEADY, DRIFT, TICK, STALENESS = range(5)  # the scales
# Taylor series from their highest power: of e^x, and of 2 atanh(x) / x in x².
EXP_SERIES = np.array([1 / math.factorial(power) for power in range(6, -1, -1)], F)
LOG_SERIES = np.array([2 / power for power in range(9, 0, -2)], F)
ROOT_OF_HALF = F(0.5**0.5).view(np.int32)  # its bits, of which the last 23 are the mantissa


@kernel
def _exp(x: F) -> F:
    x = min(max(x, -LARGEST), LARGEST)
    twos, total = np.floor(x * (ONE / LOG_2) + HALF), ZERO
    for at in range(len(EXP_SERIES)):
        total = total * (x - twos * LOG_2) + EXP_SERIES[at]
    return total * np.int32(np.int32(twos + F(127)) << 23).view(F)


@kernel
def _sigmoid(x: F) -> F:
    return ONE / (ONE + _exp(-x))


@kernel
def _expand(scaled: F) -> F:
    grown = _exp(min(max(scaled / LINEAR, -FURTHEST), FURTHEST))
    return (grown - ONE / grown) * (LINEAR / TWO)


@kernel
def _compress(spreads: F) -> F:
    size = abs(spreads) / LINEAR
    bits = F(size + np.sqrt(size * size + ONE)).view(np.int32)
    twos = np.int32(bits - ROOT_OF_HALF) >> 23
    rest = np.int32(bits - (twos << 23)).view(F)
    ratio, total = (rest - ONE) / (rest + ONE), ZERO
    for at in range(len(LOG_SERIES)):
        total = total * (ratio * ratio) + LOG_SERIES[at]
    return np.copysign(LINEAR * (F(np.int32(twos)) * LOG_2 + total * ratio), spreads)


@kernel
def _next_values(found: Array, decoded: Array, now: Array, fading: Array, scales: Array) -> None:
    """`TwinNetwork.next_values`: the mean, the stretch, the standard deviation and the width."""
    size = now.shape[3]
    for o in range(now.shape[0]):
        for p in range(now.shape[1]):
            for j in range(size):
                last, recency = now[o, p, LAST, j], now[o, p, RECENCY, j]
                unit = ONE + F(recency > ZERO) * (scales[DRIFT, j] - ONE)
                step = unit * (decoded[o, p, 0, j] + decoded[o, p, 2, j] * last)
                for k in range(len(FADING)):
                    gap = fading[o, p, 0, k, j] / max(fading[o, p, 1, k, j], ONE) - last
                    step += decoded[o, p, 3 + k, j] * gap
                found[0, o, p, j] = last + step * scales[DYNAMIC, j]
                raw = decoded[o, p, 1, j] + scales[STALENESS, j] * (ONE - recency)
                found[2, o, p, j] = unit * _exp(SD_RANGE * (TWO * _sigmoid(raw) - ONE))
            for j in range(size):
                found[0, o, p, j] = _expand(found[0, o, p, j]) + scales[TICK, j]
                grown = _exp(min(abs(now[o, p, LAST, j]) / LINEAR, FURTHEST))
                found[1, o, p, j] = stretch = (grown + ONE / grown) * HALF * scales[DYNAMIC, j]
                found[3, o, p, j] = stretch * _expand(found[2, o, p, j])


@kernel
def _values(found: Array, mean: Array, stretch: Array, sd: Array, z: Array, limits: Array) -> None:
    """`Values.value`, within the limits."""
    for o in range(mean.shape[0]):
        drawn = o % len(z)
        for p in range(mean.shape[1]):
            for j in range(mean.shape[2]):
                value = mean[o, p, j] + stretch[o, p, j] * _expand(sd[o, p, j] * z[drawn, p, j])
                found[o, p, j] = min(max(value, limits[0, o, 0, j]), limits[1, o, 0, j])


@kernel
def _following(
    now: Array,
    fading: Array,
    values: Array,
    odds: Array,
    least: Array,
    scales: Array,
    habits: Array,
) -> None:
    """`Scaling.following`, where a value is seen if its log odds of that exceed the `least`."""
    size = now.shape[3]
    scaled = np.empty(size, F)
    for path in range(now.shape[0] * now.shape[1]):
        o, p = divmod(path, now.shape[1])  # with a loop for each, one below is not vectorised
        drawn = o % len(least)
        for j in range(size):
            scaled[j] = _compress(values[o, p, j])
        for j in range(size):
            fresh, recency = now[o, p, FRESH, j], now[o, p, RECENCY, j]
            last, earlier = now[o, p, LAST, j], F(recency > ZERO)
            habit = habits[0, j] * fresh + habits[1, j] * recency + habits[2, j] * earlier
            measured = F(least[drawn, p, j] < odds[o, p, j] + habit + habits[3, j])
            seen = fresh + scales[DYNAMIC, j] * (measured - fresh)
            moved = seen * (scaled[j] - last)
            change = moved * earlier * scales[DYNAMIC, j] / scales[DRIFT, j]
            now[o, p, LAST, j] = last + moved
            now[o, p, CHANGE, j] = now[o, p, CHANGE, j] * (ONE - seen) + change
            now[o, p, FRESH, j] = renewed = max(seen, earlier * scales[STEADY, j])
            now[o, p, RECENCY, j] = max(SPAN * recency / (SPAN + recency), renewed)
        for j in range(size):
            last, ever = now[o, p, LAST, j], F(now[o, p, RECENCY, j] > ZERO)
            for k in range(len(FADING)):
                fading[o, p, 0, k, j] = last + FADING[k] * fading[o, p, 0, k, j]
                fading[o, p, 1, k, j] = ever + FADING[k] * fading[o, p, 1, k, j]


@kernel
def _gru(
    joined: Array, before: Array, state: Array, x: Array, h: Array, x_bias: Array, h_bias: Array
) -> None:
    """`torch.gru_cell`, from the products of its weights with the inputs and with the memory."""
    size, first = np.uint64(len(x_bias) // 3), np.uint64(state.shape[2])
    for o in range(joined.shape[0]):
        for p in range(joined.shape[1]):
            for j in range(first):
                joined[o, p, j] = state[o, p, j]
            for j in range(size + size):
                x[o, p, j] = _sigmoid(x[o, p, j] + x_bias[j] + h[o, p, j] + h_bias[j])
            for j in range(size):
                reset, kept, at = x[o, p, j], x[o, p, size + j], size + size + j
                new = x[o, p, at] + x_bias[at] + reset * (h[o, p, at] + h_bias[at])
                new = TWO * _sigmoid(TWO * new) - ONE  # its tanh
                joined[o, p, first + j] = new + kept * (before[o, p, first + j] - new)


@kernel
def _ensemble(
    summed: Array, now: Array, fading: Array, table: Array, bias: Array, weight: Array
) -> None:
    """`StaticEnsemble`, summed over its members and without their biases.

    A variable is the same in all the paths from an origin that have not measured it. So a path adds
    up only the variables in which it differs from the paths with the oldest measurement.
    """
    (paths, _, size), units = now.shape[1:], len(bias)
    places, hidden = np.empty((3, paths, size), F), np.empty((paths, units), F)
    common, usual, others = np.empty(units, F), np.empty(units, F), np.empty(paths, np.uint32)
    for o in range(now.shape[0]):
        for p in range(paths):
            for j in range(size):
                mean = fading[o, p, 0, 1, j] / max(fading[o, p, 1, 1, j], ONE)
                places[0, p, j], places[1, p, j] = _place(now[o, p, LAST, j]), _place(mean)
                places[2, p, j] = now[o, p, RECENCY, j]
        hidden.fill(0)
        common.fill(0)
        for j in range(size):
            base, count = (ZERO, ZERO, TWO), 0
            for p in range(paths):
                if places[2, p, j] < base[2]:
                    base = places[0, p, j], places[1, p, j], places[2, p, j]
            for p in range(paths):
                others[count] = p
                moved = (places[0, p, j] != base[0]) | (places[1, p, j] != base[1])
                count += moved | (places[2, p, j] != base[2])
            for unit in range(units):
                usual[unit] = _added(table, j, unit, base)
                common[unit] += usual[unit]
            for at in range(count):
                path = others[at]
                own = places[0, path, j], places[1, path, j], places[2, path, j]
                for unit in range(units):
                    hidden[path, unit] += _added(table, j, unit, own) - usual[unit]
        for p in range(paths):
            total = ZERO
            for unit in range(units):
                total += max(hidden[p, unit] + common[unit] + bias[unit], ZERO) * weight[unit]
            summed[o, p] = total


@kernel
def _place(value: F) -> F:
    """Return the number of spans between knots that lie below a value, with its share of one."""
    total = ZERO
    for at in range(len(CUTS) - 1):
        total += min(max((value - CUTS[at]) * (ONE / (CUTS[at + 1] - CUTS[at])), ZERO), ONE)
    return total


@kernel
def _added(table: Array, j: int, unit: int, places: tuple[F, F, F]) -> F:
    """Return what variable j adds to a hidden unit, by interpolating between its knots."""
    total = places[2] * table[j, 2 * len(CUTS), unit]
    for block in range(2):
        below = np.floor(places[block]) if places[block] < TOP else TOP  # also if it is NaN
        row, share = np.uint32(below + F(block * len(CUTS))), places[block] - below
        total += (ONE - share) * table[j, row, unit] + share * table[j, row + np.uint32(1), unit]
    return total
