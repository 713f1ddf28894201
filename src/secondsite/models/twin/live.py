"""A twin that takes one row at a time, at a cost that does not grow with the stay."""

import torch
from torch import Tensor, nn

from secondsite.models.twin.encoding import DECAYS, Inputs
from secondsite.models.twin.model import Twin
from secondsite.models.twin.network import TwinState
from secondsite.models.twin.paths import interval


class LiveStep(nn.Module):
    """All that it needs of the past is one vector, `carried`, which starts as zeros."""

    def __init__(self, twin: Twin) -> None:
        super().__init__()
        self.network, self.calibrated = twin.network, twin.calibrated
        measured, given = len(self.network.scaling.measured), len(self.network.scaling.given)
        fading = len(DECAYS) * measured
        self.sizes = [*[measured] * 3, fading, fading, self.network.settings.memory, given]

    def start(self, patients: int) -> Tensor:
        return self.network.bounds.new_zeros(patients, sum(self.sizes))

    def take(self, values: Tensor, carried: Tensor) -> tuple[TwinState, Tensor, Tensor]:
        """From raw values (N, V): the twin at this row, the row's doses, and what to carry on."""
        scaling = self.network.scaling
        last, recency, change, sums, counts, memory, before = carried.split(self.sizes, dim=1)
        sums, counts = (flat.unflatten(1, (len(DECAYS), -1)) for flat in (sums, counts))
        # Advancing reads neither the earlier step's state nor which of its values were fresh.
        past = TwinState(
            Inputs(last, recency, recency, change, sums, counts, before), memory, memory
        )
        moment = self.network.advance(past, before, *scaling.scale(values))
        now, doses = moment.inputs, scaling.scale_doses(values[:, scaling.given])
        kept = now.last, now.recency, now.change, now.sums, now.counts, moment.memory, doses
        return moment, doses, torch.cat([tensor.flatten(1) for tensor in kept], dim=1)

    def forward(self, values: Tensor, carried: Tensor) -> tuple[Tensor, ...]:
        """The risk (N, 1), what to carry on, and the next step's mean, lower and upper (N, M)."""
        moment, doses, carried = self.take(values, carried)
        risk = self.calibrated(self.network.logit(moment)).sigmoid()
        expected = self.network.next_values(moment, doses)
        bounds = interval(
            self.network, expected.mean[None], expected.width[None], moment.inputs.last
        )
        return risk[:, None], carried, *bounds[:, 0].unbind(0)
