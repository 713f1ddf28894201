"""The function `follow`, which runs a twin on one patient as new rows arrive."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl
import torch

from secondsite.arguments import ModelSource, checked
from secondsite.commands.forecast import ASSUMPTIONS, require_rollout
from secondsite.errors import InputError
from secondsite.forecasting.forecast import ForecastRequest, forecast_origins
from secondsite.forecasting.inputs.ahead import Ahead, hours_ahead, read_ahead
from secondsite.forecasting.inputs.live_rows import RowReader
from secondsite.forecasting.inputs.plans import read_plan, usual_plan
from secondsite.learners.twin.live import LiveStep
from secondsite.learners.twin.model import TwinModel, load_forecaster
from secondsite.learners.twin.origins import Origins
from secondsite.learners.twin.paths import PATHS
from secondsite.learners.twin.photographs import is_image_state
from secondsite.notices import notice
from secondsite.sites.records.plausible import possible_range
from secondsite.training.devices import one_thread


class LivePatient:
    """One stay, taken a row at a time. It gives the same numbers as `predict` and `forecast`."""

    def __init__(self, twin: TwinModel) -> None:
        self._twin, self._step = twin, LiveStep(twin).eval()
        names, unit = [v.name for v in twin.network.variables], twin.network.settings.time_unit
        self._read = RowReader(names, twin.card.step or 1.0, unit, twin.images)
        self._carried = self._step.start(1)
        self._now: Origins | None = None
        self._odd = Counter[str]()

    @property
    def threshold(self) -> float | None:
        """The risk at or over which the model alarms."""
        return self._twin.card.threshold

    @torch.no_grad()
    @one_thread()
    def update(self, row: Mapping[str, Any]) -> float:
        """Take the next time step's values and doses.

        Args:
            row: The values by the model's names for them, and in its units. With a `time`, in hours
                or as a datetime, steps that have no row may be left out. A visit must have a
                `time`, as a date or in the unit of the training data's times, and may have the path
                of its photograph as `image`.

        Returns:
            The risk after this step.
        """
        read, gap = self._read(row)
        self._note_odd_values(read[-1])
        hours = torch.tensor([gap]).to(self._carried)
        for values in torch.from_numpy(read).to(self._carried):
            state, doses, self._carried = self._step.take(values[None], self._carried, hours)
        self._now = Origins(np.zeros(1, int), state, doses)
        return float(self._twin.calibrated(self._twin.network.logit(state).double()).sigmoid())

    def _note_odd_values(self, values: np.ndarray) -> None:
        """Give a notice of a variable's first odd value, and again at its tenth and so on."""
        for variable, value in zip(self._twin.network.variables, values, strict=True):
            if variable.treatment or np.isnan(value) or is_image_state(variable.name):
                continue
            low, high = possible_range(variable.name) or (-np.inf, np.inf)
            learned = variable.low <= value <= variable.high
            if variable.is_far(value) or not (learned or low <= value <= high):
                self._odd[variable.name] += 1
                if str(count := self._odd[variable.name]).rstrip("0") == "1":
                    notice(
                        f"{count:,} value(s) of {variable.name} so far are impossible, or far "
                        f"outside the {variable.low:g} to {variable.high:g} that the model learned "
                        "from. They are used as they are, so give None for a missing value."
                    )

    @torch.no_grad()
    @one_thread()
    def forecast(
        self,
        steps: int | None = None,
        *,
        ahead: Ahead = None,
        plan: Any = None,
        against: Any = None,
        paths: int = PATHS,
        seed: int = 0,
    ) -> pl.DataFrame:
        """Forecast from the latest row.

        Args:
            steps: How many time steps to look ahead.
            ahead: For a twin of visits, in place of `steps`: a time such as `"6mo"`, or a list.
            plan: The doses of a what-if, as a file or a data frame. By default, care goes on as
                usual.
            against: A second plan to compare the first with. By default it is usual care.
            paths: The number of simulated paths from each origin.
            seed: The seed of the paths' random draws.

        Returns:
            The columns of forecast.csv, without `id` and `time`.
        """
        network, (steps, hours) = self._twin.network, read_ahead(steps, ahead)
        require_rollout(paths, seed, plan, against)
        hours = hours_ahead(network.settings, steps, hours)
        if self._now is None:
            raise InputError("There is nothing to forecast from yet. Call update() with a row.")
        one, other = self._doses(plan, "plan", steps), self._doses(against, "against", steps)
        if plan is not None:
            notice(ASSUMPTIONS)
        request = ForecastRequest(
            one,
            None if plan is None else other,
            paths,
            seed,
            False,
            hours,
            network.settings.time_unit,
        )
        draws, routes = request.draws(network), request.routes(network)
        return forecast_origins(self._twin, self._now, request, draws, routes).drop("origin")

    def _doses(self, source: Any, option: str, steps: int) -> np.ndarray:
        treatments = self._twin.treatments
        if source is None:
            return usual_plan(len(treatments), steps).doses
        if (doses := read_plan(source, option, treatments, steps).doses).shape[1] > 1:
            raise InputError(f"{option} holds the plans of several stays. Keep this patient's.")
        return doses


@checked
def follow(model: ModelSource) -> LivePatient:
    """Begin to follow a new stay with a twin, which runs on the CPU.

    Args:
        model: A twin's file or its run folder.

    Returns:
        A live patient, to be given each new row with `update`.
    """
    twin = load_forecaster(model, "cpu")
    if twin.card.simulated:
        notice("This twin has learned from simulated data.")
    return LivePatient(twin)
