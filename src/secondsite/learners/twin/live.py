"""Run a twin on one row at a time, in Python or as an ONNX file.

With the built-in GRU, the cost of a row does not grow with the length of the stay.
"""

import json
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from secondsite.errors import InputError
from secondsite.learners.abilities import OnnxFile, agreeing, onnx_runner
from secondsite.learners.torch_io import onnx_bytes
from secondsite.learners.twin.encoding import DECAYS, Inputs
from secondsite.learners.twin.layers import Values
from secondsite.learners.twin.modules import Past
from secondsite.learners.twin.network import TwinState
from secondsite.learners.twin.paths import expected_doses, interval
from secondsite.learners.twin.predictor import TwinPredictor
from secondsite.learners.twin.settings import ASSUMES
from secondsite.sites.records.rates import LEEWAY, held_stay, rates_in, rates_metadata
from secondsite.sites.records.stays import step_setting


class LiveStep(nn.Module):
    """One step of a twin, for N patients at once.

    Everything that it needs from the past is in one vector for each patient, called `carried`.
    With a user's transition, that vector ends in the transition's inputs so far, and so grows.
    """

    lasts: Tensor  # (A,) the hours for which each treatment stays in force; 0 if it is no rate
    correction: Tensor | None  # (A, M) of the doses' effects on the next step

    def __init__(self, twin: TwinPredictor, correction: Tensor | None = None) -> None:
        super().__init__()
        self.register_buffer("correction", correction, persistent=False)
        self.network, self.calibrated = twin.network, twin.calibrated
        measured, given = len(self.network.scaling.measured), len(self.network.scaling.given)
        fading = len(DECAYS) * measured
        lasts = rates_in(twin.card.dictionary, list(twin.treatments))
        self.register_buffer("lasts", self.network.bounds.new_tensor(lasts), persistent=False)
        self.step_hours = None if self.network.by_visit else twin.card.step or 1.0
        self.sizes = [*[measured] * 3, fading, fading, self.network.settings.memory, given]
        self.sizes += [given] if lasts.any() else []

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
        earlier = None
        if transition := self.network.transition_module:
            carried, record = carried.tensor_split([sum(self.sizes)], dim=1)
            record = record.view(len(record), record.shape[1] // transition.total, transition.total)
            earlier = Past.after(record)
        last, recency, change, sums, counts, memory, before, *ages = carried.split(self.sizes, 1)
        sums, counts = (flat.unflatten(1, (len(DECAYS), -1)) for flat in (sums, counts))
        # `advance` ignores the earlier `state` and `fresh`, so other tensors stand in for them.
        past = TwinState(
            Inputs(last, recency, recency, change, sums, counts, before), memory, memory, earlier
        )
        twin_state = self.network.advance(past, before, *scaling.scale(values), hours)
        now, doses = twin_state.inputs, scaling.scale_doses(values[:, scaling.given])
        if ages:  # the hours since each rate was charted
            blank = values[:, scaling.given].isnan()
            gap = self.step_hours or (0.0 if hours is None else hours[:, None].nan_to_num(0.0))
            ages = [torch.where(blank, ages[0] + gap, 0.0)]
            running = blank & (self.lasts > 0) & (ages[0] <= self.lasts * LEEWAY)
            doses = torch.where(running, before, doses)
        kept = [now.last, now.recency, now.change, now.sums, now.counts, twin_state.memory, doses]
        kept += ages
        if twin_state.past:
            kept += [twin_state.past.record, twin_state.past.added]
        return twin_state, doses, torch.cat([tensor.flatten(1) for tensor in kept], dim=1)

    def next_values(self, twin_state: TwinState, doses: Tensor, hours: Tensor | None) -> Values:
        """Return the forecast of the next step, corrected as the first step of a path is."""
        expected = self.network.next_values(twin_state, doses, hours)
        if self.correction is None:
            return expected
        shift = (doses - expected_doses(self.network.usual_doses(twin_state))) @ self.correction
        return replace(expected, mean=expected.mean + expected.width * shift)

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
        expected = self.next_values(twin_state, doses, until)
        last, ahead = twin_state.inputs.last, None if until is None else until[None]
        bounds = interval(
            self.network, expected.mean[None], expected.width[None], last, ahead=ahead
        )
        return risk[:, None], carried, *bounds[:, 0].unbind(0)


OUTPUTS = ("risk", "next_carried", "mean", "lower", "upper")
TOLERANCE, SPREAD_TOLERANCE = 1e-4, 1e-2
CHECK_STEPS, CHECK_STAYS = 24, 3
_DAYS = (
    " days: float32, (N, 2), the days since the last visit, which are NaN at the first, and the "
    "days until the visit that is forecast."
)


def _metadata(twin: TwinPredictor) -> dict[str, str]:
    return twin.card.export_metadata({v.name: (v.low, v.high) for v in twin.network.variables})


def _description(twin: TwinPredictor) -> dict[str, str]:
    """Return what a user of the file must know, which goes into its metadata."""
    variables, size = twin.network.names, sum(LiveStep(twin).sizes)
    measured, given = [v.name for v in twin.network.measurements], list(twin.treatments)
    return {
        "input": f"values: float32, (N, {len(variables)}), one step's row of `variables` in their "
        f"own units, NaN where not measured. carried: float32, (N, {size}), zeros at a stay's "
        f"first step and next_carried from then on.{_DAYS if twin.network.by_visit else ''}",
        "output": "risk: (N, 1), after calibration. next_carried. mean, lower and upper: "
        f"(N, {len(measured)}), the next step of the `forecast` variables, with a 90% interval.",
        "forecast": json.dumps(measured),
        "treatments": json.dumps(given),
        **({"what_if_assumes": ASSUMES} if given else {}),
        **rates_metadata(twin.card.dictionary, given),
        **{key: json.dumps(step) for key, step in step_setting(twin.card.step).items()},
        **_metadata(twin),
    }


def twin_as_onnx(twin: TwinPredictor, correction: Tensor | None) -> OnnxFile:
    """Export the step that `follow` runs: one row in, a risk and the next forecast out."""
    if twin.network.transition_module:
        raise InputError(
            "A twin with your own `transition` cannot be exported, since that module reads the "
            "whole stay and the ONNX file takes one row at a time. Run it with secondsite.follow."
        )
    if not twin.timed:
        return _risk_as_onnx(twin)
    if twin.images and twin.images.names:
        raise InputError(
            "A twin that reads photographs cannot be exported. Run it with secondsite.follow, or "
            "train one without them."
        )
    step, values = LiveStep(twin, correction).eval(), _check_values(twin)
    examples = {"values": torch.from_numpy(values[0]), "carried": step.start(CHECK_STAYS)}
    if (days := _check_days(twin)) is not None:
        examples["days"] = days[1]
    with torch.no_grad():
        content = onnx_bytes(step, examples, OUTPUTS, _description(twin), "the twin")
        gap, spreads = _largest_gaps(content, twin, step, values)
    off = "" if spreads <= SPREAD_TOLERANCE else f"its forecasts by {spreads:.2g} spreads"
    return OnnxFile(content, _description(twin), agreeing(gap, TOLERANCE, off))


class _Risk(torch.nn.Module):
    """The risk of each row of a cohort table, which is the first step of a stay."""

    def __init__(self, twin: TwinPredictor) -> None:
        super().__init__()
        self.step = LiveStep(twin)

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return self.step(values, values.new_zeros(values.shape[0], sum(self.step.sizes)))[0]


def _risk_as_onnx(twin: TwinPredictor) -> OnnxFile:
    names, values = twin.network.names, np.vstack(list(_check_values(twin)))
    about = {
        "input": f"values: float32, (N, {len(names)}), a row for each patient. Its columns are "
        "`variables` in their own units, NaN where missing.",
        "output": "risk: (N, 1), after calibration.",
        **_metadata(twin),
    }
    with torch.no_grad():
        rows = torch.from_numpy(values)
        content = onnx_bytes(_Risk(twin).eval(), {"values": rows}, ["risk"], about, "the twin")
        risks = twin.calibrated(twin.network.logit(twin.network.read(rows[None]))).sigmoid().numpy()
    gap = float(np.abs(onnx_runner(content)({"values": values})[0] - risks.T).max())
    return OnnxFile(content, about, agreeing(gap, TOLERANCE))


def _check_values(twin: TwinPredictor) -> np.ndarray:
    """Return random stays around the training data's values, with half of them missing."""
    variables, rng = twin.network.variables, np.random.default_rng(0)
    centre, spread = np.array([(v.centre, v.spread) for v in variables]).T
    values = centre + spread * rng.normal(size=(CHECK_STEPS, CHECK_STAYS, len(variables)))
    return np.where(rng.random(values.shape) < 0.5, values, np.nan).astype(np.float32)


def _check_days(twin: TwinPredictor) -> torch.Tensor | None:
    """Return the (T, B, 2) days before and after each random visit, or None for a grid."""
    if not twin.network.by_visit:
        return None
    ratios = np.random.default_rng(0).lognormal(size=(CHECK_STEPS + 1, CHECK_STAYS))
    ratios[0] = np.nan
    days = torch.from_numpy(ratios * twin.network.settings.usual_gap / 24).float()
    return torch.stack([days[:-1], days[1:]], dim=-1)


def _largest_gaps(
    content: bytes, twin: TwinPredictor, step: LiveStep, values: np.ndarray
) -> list[float]:
    """Return how far the file is from the twin at most: in risk, and in its forecasts' spreads."""
    network, scaling = twin.network, twin.network.scaling
    hours = None if (days := _check_days(twin)) is None else 24 * days[..., 1]
    since = (
        np.full(values.shape[:2], twin.card.step or 1.0)
        if days is None
        else 24 * days[..., 0].numpy()
    )
    lasts, times = rates_in(twin.card.dictionary, network.names), np.nancumsum(since, 0)
    held = [held_stay(values[:, at], times[:, at], lasts) for at in range(CHECK_STAYS)]
    rows, run = torch.from_numpy(np.stack(held, 1)), onnx_runner(content)
    whole = network.read(rows, hours)
    risks = twin.calibrated(network.logit(whole)).sigmoid().numpy()
    expected = step.next_values(whole, scaling.scale_doses(rows[..., scaling.given]), hours)
    carried, gaps = step.start(CHECK_STAYS).numpy(), []
    for at, row in enumerate(values):
        timing = {} if days is None else {"days": days[at].numpy()}
        risk, carried, *ends = run({"values": row, "carried": carried, **timing})
        mean, width, last = expected.mean[at, None], expected.width[at, None], whole.inputs.last[at]
        bounds = interval(
            network, mean, width, last, ahead=None if hours is None else hours[at, None]
        )
        spreads = (torch.from_numpy(np.array(ends)) - bounds[:, 0]) / scaling.spread
        gaps.append((np.abs(risk[:, 0] - risks[at]).max(), float(spreads.abs().max())))
    return np.max(gaps, axis=0).tolist()
