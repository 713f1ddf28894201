"""Run a twin on one row at a time, at a cost that does not grow with the length of the stay."""

import torch
from torch import Tensor, nn

from secondsite.learners.twin.encoding import DECAYS, Inputs
from secondsite.learners.twin.model import TwinModel
from secondsite.learners.twin.network import TwinState
from secondsite.learners.twin.paths import interval


class LiveStep(nn.Module):
    """One step of a twin, for N patients at once.

    Everything that it needs from the past is in one vector for each patient, called `carried`.
    """

    def __init__(self, twin: TwinModel) -> None:
        super().__init__()
        self.network, self.calibrated = twin.network, twin.calibrated
        measured, given = len(self.network.scaling.measured), len(self.network.scaling.given)
        fading = len(DECAYS) * measured
        self.sizes = [*[measured] * 3, fading, fading, self.network.settings.memory, given]

    def start(self, patients: int) -> Tensor:
        """Return `carried` for patients who have no rows yet. It is all zeros."""
        return self.network.bounds.new_zeros(patients, sum(self.sizes))

    def take(
        self, values: Tensor, carried: Tensor, hours: Tensor | None = None
    ) -> tuple[TwinState, Tensor, Tensor]:
        """Read one row of raw values (N, V) for each patient, `hours` (N,) after any last visit.

        Return the twin's state at this row, the row's scaled doses, and the next `carried`.
        """
        scaling = self.network.scaling
        last, recency, change, sums, counts, memory, before = carried.split(self.sizes, dim=1)
        sums, counts = (flat.unflatten(1, (len(DECAYS), -1)) for flat in (sums, counts))
        # `advance` ignores the earlier `state` and `fresh`, so other tensors stand in for them.
        past = TwinState(
            Inputs(last, recency, recency, change, sums, counts, before), memory, memory
        )
        twin_state = self.network.advance(past, before, *scaling.scale(values), hours)
        now, doses = twin_state.inputs, scaling.scale_doses(values[:, scaling.given])
        kept = now.last, now.recency, now.change, now.sums, now.counts, twin_state.memory, doses
        return twin_state, doses, torch.cat([tensor.flatten(1) for tensor in kept], dim=1)

    def forward(
        self, values: Tensor, carried: Tensor, days: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """Return the risk (N, 1), the next `carried`, and the next step's forecast.

        The forecast is three tensors of shape (N, M): the mean, the lower and the upper bound.
        For a twin of visits, `days` (N, 2) has the time since the last visit and until the next.
        """
        since, until = (None, None) if days is None else (24 * days).unbind(1)
        twin_state, doses, carried = self.take(values, carried, since)
        risk = self.calibrated(self.network.logit(twin_state)).sigmoid()
        expected = self.network.next_values(twin_state, doses, until)
        last, ahead = twin_state.inputs.last, None if until is None else until[None]
        bounds = interval(
            self.network, expected.mean[None], expected.width[None], last, ahead=ahead
        )
        return risk[:, None], carried, *bounds[:, 0].unbind(0)
