"""`follow`: a twin at the bedside of one patient."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import torch

from secondsite.errors import InputError
from secondsite.models.twin.draws import shared_draws
from secondsite.models.twin.forecast import ForecastRequest, forecast_origins
from secondsite.models.twin.inputs.live_rows import RowReader
from secondsite.models.twin.inputs.plans import read_plan, usual_plan
from secondsite.models.twin.live import LiveStep
from secondsite.models.twin.model import Twin
from secondsite.models.twin.origins import Origins
from secondsite.models.twin.paths import PATHS
from secondsite.notices import notice
from secondsite.runs.sources import Place
from secondsite.training.devices import one_thread
from secondsite.workflows.forecast import ASSUMPTIONS, open_twin, require_rollout


class LivePatient:
    """One stay, a row at a time. Its risks and forecasts are those of `predict` and `forecast`."""

    def __init__(self, twin: Twin) -> None:
        self._twin, self._step = twin, LiveStep(twin).eval()
        self._read = RowReader([v.name for v in twin.network.variables], twin.card.step or 1.0)
        self._carried = self._step.start(1)
        self._now: Origins | None = None

    @property
    def threshold(self) -> float | None:
        """The risk at or over which the model alarms."""
        return self._twin.card.threshold

    @torch.no_grad()
    @one_thread()
    def update(self, row: Mapping[str, Any]) -> float:
        """Take the next step's values and doses, by the model's names and in its units. Return the
        risk. With a `time`, in hours or as a datetime, steps that have no row may be left out."""
        for values in torch.from_numpy(self._read(row)).to(self._carried):
            moment, doses, self._carried = self._step.take(values[None], self._carried)
        self._now = Origins(np.zeros(1, int), moment, doses)
        return float(self._twin.calibrated(self._twin.network.logit(moment).double()).sigmoid())

    @torch.no_grad()
    @one_thread()
    def forecast(
        self,
        steps: int,
        *,
        plan: Any = None,
        against: Any = None,
        paths: int = PATHS,
        seed: int = 0,
    ) -> pl.DataFrame:
        """From the latest row: the columns of forecast.csv, without `id` and `time`."""
        require_rollout(steps, paths, seed, plan, against)
        if self._now is None:
            raise InputError("There is nothing to forecast from yet. Call update() with a row.")
        one, other = self._doses(plan, "plan", steps), self._doses(against, "against", steps)
        if plan is not None:
            notice(ASSUMPTIONS)
        question = ForecastRequest(one, None if plan is None else other, paths, seed)
        draws = shared_draws(self._twin.network, steps, paths, seed)
        return forecast_origins(self._twin, self._now, question, draws).drop("origin")

    def _doses(self, source: Any, option: str, steps: int) -> np.ndarray:
        treatments = self._twin.treatments
        if source is None:
            return usual_plan(len(treatments), steps).doses
        if (doses := read_plan(source, option, treatments, steps).doses).shape[1] > 1:
            raise InputError(f"{option} holds the plans of several stays. Keep this patient's.")
        return doses


def follow(model: Place) -> LivePatient:
    """Begin a new stay with a twin. It runs on the CPU."""
    twin = open_twin(Path(model), "cpu")
    if twin.card.simulated:
        notice("This twin has learned from simulated data.")
    return LivePatient(twin)
