"""Check, hold and run the user's own encoder and transition.

`encoder(inputs, state)` returns a module from (N, inputs) to (N, state). `transition(inputs,
memory)` returns one from (B, T, inputs) to (B, T, memory), in which no step reads a later one.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence

from secondsite.errors import InputError, is_out_of_memory, listed, with_article
from secondsite.learners.torch_io import load_if_alike
from secondsite.learners.twin.encoding import CHANNELS

Factories = Mapping[str, Callable[..., Any]]  # the user's functions, by their settings' names

TRIAL_STAYS, TRIAL_STEPS = 3, 16
TOLERANCE = 1e-4  # between two outputs that should be equal, as a share of their size
SIGNATURE_TOLERANCE = 1e-3  # the same, between two machines or two versions of torch
CPU_STEPS, GPU_STEPS = 2**13, 2**17  # of the stays that a transition reads again in one batch


def require_functions(factories: Factories) -> None:
    """Refuse a module in place of the function that makes one."""
    for name, factory in factories.items():
        if isinstance(factory, nn.Module) or not callable(factory):
            size = "state" if name == "encoder" else "memory"
            raise InputError(
                f"`{name}` must be a function that returns a torch module, not a "
                f"{type(factory).__name__}, since the number of inputs depends on the data. Write "
                f"{name}=lambda inputs, {size}: ..."
            )


class UserModule(nn.Module):
    """A user's module, which keeps the inputs that it was made for at the first site.

    The inputs that later sites bring are added to those through the linear map `added`. That starts
    at 0, so they change nothing until it is trained. A variable that the first site lists
    but never measures has the module's untrained weights until a site measures it.
    """

    setting: ClassVar[str]
    blocks: ClassVar[int]  # the inputs come in so many blocks, and each grows at its end
    trial_shape: ClassVar[tuple[int, ...]]

    def __init__(self, factory: Callable[..., Any], inputs: int, outputs: int) -> None:
        super().__init__()
        require_functions({self.setting: factory})
        self.factory, self.inputs, self.outputs = factory, inputs, outputs
        self.module = self._made()
        with torch.random.fork_rng([]), torch.no_grad():
            self._check(self._made())
        self.widen(inputs)

    def widen(self, total: int) -> None:
        """Take `total` inputs from now on."""
        self.total, extra = total, (total - self.inputs) // self.blocks
        self.added = nn.Parameter(torch.zeros(self.inputs, self.blocks, extra))

    @property
    def words(self) -> str:
        """What a report calls the module."""
        count = sum(parameter.numel() for parameter in self.module.parameters())
        return f"the user's {type(self.module).__name__}, with {count:,} parameters"

    def narrowed(self, x: Tensor) -> Tensor:
        """Turn all the inputs (..., total) into those of the module."""
        if not self.added.numel():
            return x
        parts = x.unflatten(-1, (self.blocks, -1)).tensor_split([self.inputs // self.blocks], -1)
        return parts[0].flatten(-2) + parts[1].flatten(-2) @ self.added.flatten(1).T

    def run(self, module: nn.Module, x: Tensor) -> Tensor:
        """Return a module's output, or the first of several as from `nn.GRU`."""
        with self._blamed(f"The module from `{self.setting}` failed on {tuple(x.shape)} inputs"):
            output = module(x)
        output = output[0] if isinstance(output, tuple) else output
        wanted = (*x.shape[:-1], self.outputs)
        if not isinstance(output, Tensor) or output.shape != wanted:
            found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise InputError(
                f"The module from `{self.setting}` must turn the shape {tuple(x.shape)} into "
                f"{wanted}, but it gave {found}."
            )
        return output

    @staticmethod
    @contextmanager
    def _blamed(words: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise InputError(f"{words}: {type(error).__name__}: {error}") from error

    def _made(self) -> nn.Module:
        call = f"`{self.setting}` was called with ({self.inputs}, {self.outputs})"
        with self._blamed(f"{call}, and failed"):
            made = self.factory(self.inputs, self.outputs)
        if not isinstance(made, nn.Module):
            raise InputError(f"{call}, and gave {with_article(type(made))}, not a torch module.")
        with self._blamed(f"The module from `{self.setting}` cannot be copied"):
            module = copy.deepcopy(made).cpu().eval()  # the function may give one module each time
        with torch.no_grad():
            self.run(module, self._trial(0))  # which also gives lazy layers their weights
        for layer in module.modules():
            if isinstance(layer, nn.TransformerEncoderLayer):
                # This turns off torch's fused path for inference, which takes every entry of a
                # float mask that is not 0 to mean "hidden", where training adds it to the scores.
                layer.activation_relu_or_gelu = 0
            # A causal mask holds -inf, which can be neither averaged nor stored. It is made anew.
            for name, buffer in list(layer.named_buffers(recurse=False)):
                if not buffer.isfinite().all():
                    layer.register_buffer(name, buffer, persistent=False)
        return module

    def _trial(self, seed: int) -> Tensor:
        """Return random inputs that are the same on any machine."""
        rng = np.random.RandomState(seed)  # its stream is frozen, unlike a Generator's
        return torch.from_numpy(rng.randn(*self.trial_shape, self.inputs)).float()

    def _check(self, spare: nn.Module) -> None:
        """Refuse a module that would give wrong results in silence, by trying a second one."""
        x, name = self._trial(0), f"The module from `{self.setting}`"
        if not (output := self.run(self.module, x)).isfinite().all():
            raise InputError(f"{name} gave NaN or infinity for ordinary inputs.")
        with torch.enable_grad():
            if _differ(self.run(self.module, x), output):
                raise InputError(
                    f"{name} gives other outputs without gradients than with them, so it would not "
                    "predict as it was trained to."
                )
        with self._blamed(f"`{self.setting}` must make the same layers each time"):
            spare.load_state_dict(self.module.state_dict())
        if _differ(self.run(spare, x), output):
            raise InputError(
                f"{name} depends on random numbers that its state_dict does not hold, so it could "
                "not be loaded again. Register them as a buffer, and drop out only in training."
            )
        for parameter in spare.parameters():  # a gate that starts at 0 would hide what follows
            parameter.add_(0.1 * (parameter == 0) * torch.randn_like(parameter))
        others = torch.cat([self._trial(1)[:1], x[1:2], self._trial(1)[2:]])
        if _differ(self.run(spare, others)[1], self.run(spare, x)[1]):
            raise InputError(
                f"{name} mixes different patients, which lie along the first axis of its input. "
                "A recurrent or attention layer needs batch_first=True."
            )
        self._check_order(spare, x)

    def _check_order(self, spare: nn.Module, x: Tensor) -> None:
        """Refuse a module that reads later steps."""

    def require_same(self, weights: Mapping[str, np.ndarray], signature: list[float]) -> None:
        """Take the stored weights, and refuse to be another module than the one that had them."""
        if other := load_if_alike(self.module, weights):
            fault = f"has other weights than the one that was trained: {listed(sorted(other), 4)}"
        elif _differ(torch.tensor(self.signature()), torch.tensor(signature), SIGNATURE_TOLERANCE):
            fault = "takes the stored weights, but gives other outputs than the trained one"
        else:
            return
        raise InputError(
            f"The module from `{self.setting}` {fault}. Give the function that was given to Twin."
        )

    @torch.no_grad()
    def signature(self) -> list[float]:
        """Return a few outputs for fixed inputs. They differ for a module with the same weights but
        other code, such as another number of attention heads."""
        with torch.random.fork_rng([]):
            module = self._made()  # on the CPU, so that the result does not depend on the device
        module.load_state_dict(self.module.state_dict())
        output = self.run(module, 3 * self._trial(0))
        chosen = output.flatten()[:: max(1, output.numel() // 64) | 1]
        return [float(f"{value:.5g}") for value in chosen.tolist()]


def _differ(one: Tensor, other: Tensor, tolerance: float = TOLERANCE) -> bool:
    return bool((one - other).abs().max() > tolerance * other.abs().max())


class UserEncoder(UserModule):
    """A user's encoder, which is given the steps as rows and so cannot look ahead."""

    setting, blocks, trial_shape = "encoder", CHANNELS, (TRIAL_STEPS,)

    def forward(self, x: Tensor) -> Tensor:
        rows = self.narrowed(x).flatten(0, -2)
        return self.run(self.module, rows).reshape(*x.shape[:-1], self.outputs)


@dataclass(frozen=True)
class Past:
    """The inputs that a user's transition has read on the way to each of many states.

    The states share one `record`, so that a batch does not hold each stay once for every step.
    """

    record: Tensor  # (B, T, inputs) of whole stays
    stay: Tensor  # (...) the state's stay in the record
    steps: Tensor  # (...) how many of that stay's steps it has read
    added: Tensor  # (..., K, inputs) the steps that it has read after those
    hidden: tuple[Tensor, ...] = ()  # (..., layers, size) of a recurrent module, after any `added`

    @classmethod
    def after(cls, record: Tensor) -> Self:
        """Return the past at the end of each stay of a record, which may have no steps yet."""
        stay = torch.arange(len(record), device=record.device)
        return cls(record, stay, torch.full_like(stay, record.shape[1]), record[:, :0])

    def map(self, function: Callable[[Tensor], Tensor]) -> "Past":
        stay, steps, added, *hidden = map(
            function, (self.stay, self.steps, self.added, *self.hidden)
        )
        return Past(self.record, stay, steps, added, tuple(hidden))

    def sequences(self, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """Return what the `chosen` of the flattened states have read, padded at the end, and the
        number of steps of each."""
        stay, steps = self.stay.flatten()[chosen], self.steps.flatten()[chosen]
        added = self.added.flatten(0, -3)[chosen]
        count = added.shape[1]
        padded = nn.functional.pad(self.record[:, : int(steps.max())][stay], (0, 0, 0, count))
        places = steps[:, None] + torch.arange(count, device=steps.device)
        return padded.scatter(1, places[..., None].expand_as(added), added), steps + count


class UserTransition(UserModule):
    """A user's transition. Nothing is known of how it keeps the past, so for each further step it
    reads its whole stay again. Only torch's recurrent layers go on from their hidden state."""

    setting, blocks, trial_shape = "transition", 1, (TRIAL_STAYS, TRIAL_STEPS)

    @property
    def recurrent(self) -> bool:
        return type(self.module) in (nn.RNN, nn.GRU, nn.LSTM)

    def _check_order(self, spare: nn.Module, x: Tensor) -> None:
        def in_training(x: Tensor) -> Tensor:
            torch.default_generator.manual_seed(0)  # for the same dropout each time
            return self.run(spare, x)

        whole, cuts = self.run(spare, x), (1, 2, TRIAL_STEPS // 2, TRIAL_STEPS - 1)
        leaks = any(_differ(self.run(spare, x[:, :cut]), whole[:, :cut]) for cut in cuts)
        spare.train()
        for cut in cuts:
            changed = torch.cat([x[:, :cut], self._trial(1)[:, cut:]], dim=1)
            leaks |= _differ(in_training(changed)[:, :cut], in_training(x)[:, :cut])
        if leaks:
            raise InputError(
                "The module from `transition` looks ahead in time: its output at a step depends on "
                "later steps, so its risks would use the future. Give attention a causal mask, pad "
                "a convolution only on the left, and use no bidirectional layer or batch norm."
            )

    def whole_stays(self, driven: Tensor) -> tuple[Tensor, Past]:
        """Return the memory (T, B, memory) for inputs (T, B, total), and the past at each step."""
        record, (steps, stays, total) = driven.transpose(0, 1).contiguous(), driven.shape
        step, stay = torch.meshgrid(
            *(torch.arange(size, device=driven.device) for size in (steps, stays)), indexing="ij"
        )
        past = Past(record, stay, step + 1, driven.new_empty(steps, stays, 0, total))
        return self.run(self.module, self.narrowed(record)).transpose(0, 1).contiguous(), past

    def step(self, past: Past, driven: Tensor) -> tuple[Tensor, Past]:
        """Return the memory (..., memory) after one more step's inputs, and the past up to it."""
        shape, hidden = driven.shape[:-1], past.hidden
        past = replace(past, added=torch.cat([past.added, driven.unsqueeze(-2)], dim=-2))
        if self.recurrent:
            memory, hidden = self._recur(past, driven)
        else:
            memory = self._reread(past)
        hidden = tuple(part.unflatten(0, shape) for part in hidden)
        return memory.unflatten(0, shape), replace(past, hidden=hidden)

    def _reread(self, past: Past) -> Tensor:
        """Return each state's last output, from batches of stays of similar lengths."""
        lengths, order = (past.steps.flatten() + past.added.shape[-2]).sort(descending=True)
        most, done, outputs = CPU_STEPS if order.is_cpu else GPU_STEPS, 0, []
        while done < len(order):
            chosen = order[done : (done := done + max(1, most // int(lengths[done])))]
            x, steps = past.sequences(chosen)
            outputs.append(self.run(self.module, self.narrowed(x))[range(len(x)), steps - 1])
        return torch.cat(outputs)[order.argsort()]

    def _recur(self, past: Past, driven: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Return the output and the hidden state of a recurrent layer after one more step."""
        before = tuple(part.flatten(0, -3).transpose(0, 1).contiguous() for part in past.hidden)
        if not before and past.record.shape[1]:  # each origin is read once, for all its paths
            places = torch.stack([past.stay.flatten(), past.steps.flatten()])
            (stay, steps), origin = places.unique(dim=1, return_inverse=True)
            x = self.narrowed(past.record)[stay]
            packed = pack_padded_sequence(x, steps.cpu(), batch_first=True, enforce_sorted=False)
            before = tuple(part[:, origin] for part in _as_tuple(self.module(packed)[1]))
        x = self.narrowed(driven).flatten(0, -2)[:, None]
        output, after = self.module(x, before[0] if len(before) == 1 else before or None)
        return output[:, 0], tuple(part.transpose(0, 1) for part in _as_tuple(after))


def _as_tuple(hidden: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return hidden if isinstance(hidden, tuple) else (hidden,)
