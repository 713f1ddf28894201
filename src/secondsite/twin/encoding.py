"""From raw, gappy measurements to the network's inputs. A step sees only itself and its past."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from secondsite.twin.variables import Variable

CHANNELS = 3  # for each variable: its last value, whether it is fresh, how recent it is
RECENCY_STEPS = 12.0
LINEAR_RANGE = 2.0  # in spreads from the centre; beyond it, values are compressed like a logarithm
MAX_SPREADS = 100.0


@dataclass(frozen=True)
class Inputs:
    """T steps of B stays, with M measured variables and A treatments."""

    last: Tensor  # (T, B, M) the latest value, scaled; 0 before the first
    fresh: Tensor  # (T, B, M) 1 where it was measured at this step
    recency: Tensor  # (T, B, M) falls from 1 with the steps since; 0 before the first
    actions: Tensor  # (T, B, A) doses, scaled; 0 where not given

    def stacked(self) -> Tensor:
        """(T, B, CHANNELS · M)."""
        return torch.cat([self.last, self.fresh, self.recency], dim=-1)


class Scaling(nn.Module):
    """The scales of a twin's variables, as tensors. They are stored with the variables."""

    measured: Tensor
    given: Tensor
    centre: Tensor
    spread: Tensor
    in_use: Tensor
    dynamic: Tensor
    sparse: Tensor
    steady: Tensor
    dose: Tensor

    def __init__(self, variables: Sequence[Variable]) -> None:
        super().__init__()
        measured = [v for v in variables if not v.treatment]
        buffers = {
            "measured": ([i for i, v in enumerate(variables) if not v.treatment], torch.int64),
            "given": ([i for i, v in enumerate(variables) if v.treatment], torch.int64),
            "centre": ([v.centre for v in measured], torch.float32),
            "spread": ([v.spread or torch.inf for v in measured], torch.float32),
            "in_use": ([v.stays > 0 for v in measured], torch.bool),
            "dynamic": ([v.dynamic for v in measured], torch.bool),
            "sparse": ([v.dynamic and not v.vital for v in measured], torch.bool),
            "steady": ([v.spread > 0 and not v.dynamic for v in measured], torch.float32),
            "dose": ([v.spread or torch.inf for v in variables if v.treatment], torch.float32),
        }
        for name, (content, dtype) in buffers.items():
            self.register_buffer(name, torch.tensor(content, dtype=dtype), persistent=False)

    def scale(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Raw (T, B, V) to scaled measurements, 0 where missing, and their mask: (T, B, M)."""
        raw = values if not len(self.given) else values[..., self.measured]
        return _compress((raw - self.centre) / self.spread), ~raw.isnan() & self.in_use

    def unscale(self, scaled: Tensor) -> Tensor:
        """Scaled measurements (..., M) back to their own units."""
        spreads = LINEAR_RANGE * torch.sinh(scaled / LINEAR_RANGE)
        return self.centre + self.spread.nan_to_num(posinf=0.0) * spreads

    def inputs(self, values: Tensor, scaled: Tensor, seen: Tensor) -> Inputs:
        """Carry forward those of the scaled measurements that are `seen`."""
        step = torch.arange(1, len(values) + 1).to(scaled).view(-1, 1, 1)
        fresh = seen.to(scaled.dtype)
        latest, row = (step * fresh).cummax(0)  # counted from 1; 0 before the first
        ever = latest.clamp(max=1)
        # An age is as fresh an hour later, so it matters not whether a file repeats it.
        lasting = ever * self.steady
        return Inputs(
            last=scaled.gather(0, row) * ever,
            fresh=torch.maximum(fresh, lasting),
            recency=torch.maximum(
                ever * (RECENCY_STEPS / (RECENCY_STEPS + (step - latest))), lasting
            ),
            actions=_compress(values[..., self.given] / self.dose),
        )


def _compress(spreads: Tensor) -> Tensor:
    bounded = spreads.nan_to_num(0.0).clamp(-MAX_SPREADS, MAX_SPREADS) / LINEAR_RANGE
    # asinh, in operations that are vectorised on every processor
    size = bounded.abs()
    return LINEAR_RANGE * torch.log(size + torch.sqrt(size * size + 1)).copysign(bounded)
