"""Export one step of a twin as ONNX, and check it against the twin run over whole stays."""

import json

import numpy as np
import torch

from secondsite.errors import InputError
from secondsite.learners.abilities import OnnxFile
from secondsite.learners.onnx_graph import onnx_bytes
from secondsite.learners.twin.live import LiveStep
from secondsite.learners.twin.model import TwinModel
from secondsite.learners.twin.paths import interval
from secondsite.learners.twin.settings import ASSUMES
from secondsite.sites.records.stays import step_setting

OUTPUTS = ("risk", "next_carried", "mean", "lower", "upper")
TOLERANCE, SPREAD_TOLERANCE = 1e-4, 1e-2
CHECK_STEPS, CHECK_STAYS = 24, 3
_DAYS = (
    " days: float32, (N, 2), the days since the last visit, which are NaN at the first, and the "
    "days until the visit that is forecast."
)


def description(twin: TwinModel) -> dict[str, str]:
    """Return what a user of the file must know, which goes into its metadata."""
    variables, size = twin.network.variables, sum(LiveStep(twin).sizes)
    measured = [variable.name for variable in variables if not variable.treatment]
    given = [variable.name for variable in variables if variable.treatment]
    return {
        "input": f"values: float32, (N, {len(variables)}), one step's row of `variables` in their "
        f"own units, NaN where not measured. carried: float32, (N, {size}), zeros at a stay's "
        f"first step and next_carried from then on.{_DAYS if twin.network.by_visit else ''}",
        "output": "risk: (N, 1), after calibration. next_carried. mean, lower and upper: "
        f"(N, {len(measured)}), the next step of the `forecast` variables, with a 90% interval.",
        "variables": json.dumps([variable.name for variable in variables]),
        "forecast": json.dumps(measured),
        "treatments": json.dumps(given),
        **({"what_if_assumes": ASSUMES} if given else {}),
        **{key: json.dumps(step) for key, step in step_setting(twin.card.step).items()},
        **twin.card.export_metadata(),
    }


def twin_as_onnx(twin: TwinModel) -> OnnxFile:
    """Export the step that `follow` runs: one row in, a risk and the next forecast out."""
    if not twin.timed:
        return _risk_as_onnx(twin)
    if twin.images and twin.images.names:
        raise InputError(
            "A twin that reads photographs cannot be exported. Run it with secondsite.follow, or "
            "train one without them."
        )
    step, values = LiveStep(twin).eval(), _check_values(twin)
    examples = {"values": torch.from_numpy(values[0]), "carried": step.start(CHECK_STAYS)}
    if (days := _check_days(twin)) is not None:
        examples["days"] = days[1]
    with torch.no_grad():
        content = onnx_bytes(step, examples, OUTPUTS, description(twin), "the twin")
        return OnnxFile(content, description(twin), _largest_gap(content, twin, values))


class _Risk(torch.nn.Module):
    """The risk of each row of a cohort table, which is the first step of a stay."""

    def __init__(self, twin: TwinModel) -> None:
        super().__init__()
        self.step = LiveStep(twin)

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return self.step(values, values.new_zeros(values.shape[0], sum(self.step.sizes)))[0]


def _risk_as_onnx(twin: TwinModel) -> OnnxFile:
    from onnxruntime import InferenceSession

    names, values = (
        [own.name for own in twin.network.variables],
        np.vstack(list(_check_values(twin))),
    )
    about = {
        "input": f"values: float32, (N, {len(names)}), a row for each patient. Its columns are "
        "`variables` in their own units, NaN where missing.",
        "output": "risk: (N, 1), after calibration.",
        "variables": json.dumps(names),
        **twin.card.export_metadata(),
    }
    with torch.no_grad():
        rows = torch.from_numpy(values)
        content = onnx_bytes(_Risk(twin).eval(), {"values": rows}, ["risk"], about, "the twin")
        own = twin.calibrated(twin.network.logit(twin.network.read(rows[None]))).sigmoid().numpy()
    session = InferenceSession(content, providers=["CPUExecutionProvider"])
    gap = float(np.abs(session.run(None, {"values": values})[0] - own.T).max())
    return OnnxFile.checked(content, about, gap, TOLERANCE)


def _check_values(twin: TwinModel) -> np.ndarray:
    """Return random stays around the training data's values, with half of them missing."""
    variables, rng = twin.network.variables, np.random.default_rng(0)
    centre, spread = np.array([(v.centre, v.spread) for v in variables]).T
    values = centre + spread * rng.normal(size=(CHECK_STEPS, CHECK_STAYS, len(variables)))
    return np.where(rng.random(values.shape) < 0.5, values, np.nan).astype(np.float32)


def _check_days(twin: TwinModel) -> torch.Tensor | None:
    """Return the (T, B, 2) days before and after each random visit, or None for a grid."""
    if not twin.network.by_visit:
        return None
    ratios = np.random.default_rng(0).lognormal(size=(CHECK_STEPS + 1, CHECK_STAYS))
    ratios[0] = np.nan
    days = torch.from_numpy(ratios * twin.network.settings.usual_gap / 24).float()
    return torch.stack([days[:-1], days[1:]], dim=-1)


def _largest_gap(content: bytes, twin: TwinModel, values: np.ndarray) -> float:
    """Return the largest difference in risk, or refuse a file that disagrees with the twin."""
    from onnxruntime import InferenceSession

    session = InferenceSession(content, providers=["CPUExecutionProvider"])
    network, scaling = twin.network, twin.network.scaling
    rows = torch.from_numpy(values)
    hours = None if (days := _check_days(twin)) is None else 24 * days[..., 1]
    whole = network.read(rows, hours)
    risks = twin.calibrated(network.logit(whole)).sigmoid().numpy()
    expected = network.next_values(whole, scaling.scale_doses(rows[..., scaling.given]), hours)
    carried, gaps = LiveStep(twin).start(CHECK_STAYS).numpy(), []
    for at, row in enumerate(values):
        timing = {} if days is None else {"days": days[at].numpy()}
        risk, carried, *ends = session.run(None, {"values": row, "carried": carried, **timing})
        mean, width, last = expected.mean[at, None], expected.width[at, None], whole.inputs.last[at]
        own = interval(network, mean, width, last, ahead=None if hours is None else hours[at, None])
        spreads = (torch.from_numpy(np.array(ends)) - own[:, 0]) / scaling.spread
        gaps.append((np.abs(risk[:, 0] - risks[at]).max(), float(spreads.abs().max())))
    gap, off = np.max(gaps, axis=0)
    if not (gap <= TOLERANCE and off <= SPREAD_TOLERANCE):
        raise InputError(
            f"ONNX Runtime's risks differ from the model's by up to {gap:.2g}, "
            "and its forecasts by "
            f"{off:.2g} spreads. Nothing was written. Upgrade the extra 'onnx'."
        )
    return float(gap)
