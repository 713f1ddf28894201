"""Run a twin on one patient as new rows arrive, each as a mapping from names to values."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl
import torch

from secondsite.arguments import PATHS, Ahead
from secondsite.errors import InputError, listed, suggestion, with_article
from secondsite.forecasting.forecast import ASSUMPTIONS, ForecastRequest, forecast_origins
from secondsite.forecasting.inputs import forecast_options
from secondsite.learners.twin.effects import planned_in
from secondsite.learners.twin.live import LiveStep
from secondsite.learners.twin.model import TwinModel
from secondsite.learners.twin.paths import Origins
from secondsite.learners.twin.predictor import is_image_state, state_names
from secondsite.notices import notice
from secondsite.progress import hide_progress
from secondsite.sites.records.description import USUAL_NAMES
from secondsite.sites.records.levels import Level
from secondsite.sites.records.stays import VISIT, Step
from secondsite.sites.records.units import possible_range
from secondsite.sites.records.visit_grid import NO_PHOTOGRAPH
from secondsite.tables.durations import stated_hours
from secondsite.tables.names import normalised
from secondsite.tables.numbers import MISSING, NO_NUMBER, parse_numbers
from secondsite.tables.reading import frame_table
from secondsite.tables.times import RUN_TOGETHER, TimeReader
from secondsite.training.devices import one_thread

if TYPE_CHECKING:
    from secondsite.learners.images.state import ImageState

IMAGE = "image"
MAX_GAP = 10_000  # the most steps that may lie between two rows
# Names such as id and time, which a row may hold although they are not variables.
_ROLE_NAMES = {name for role, names in USUAL_NAMES.items() if role != "unit" for name in names}


class LivePatient:
    """One stay, taken a row at a time. It gives the same numbers as `predict` and `forecast`."""

    def __init__(self, twin: TwinModel) -> None:
        self._twin, self._step = twin, LiveStep(twin).eval()
        names, unit = twin.network.names, twin.network.settings.time_unit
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
            row: The values by the model's names for them, and in its units. With a `time`, such as
                `"13h"`, a number of hours or a datetime, steps that have no row may be left out. A
                visit must have a `time`: a date, a time such as `"6mo"`, or a number in the unit of
                the training data's times. It may have the path of its photograph as `image`.
                A row without one of the model's rates keeps it running, as a table does, and 0
                stops it.

        Returns:
            The risk after this step.
        """
        read, gap = self._read(row)
        self._note_odd_values(read[-1])
        hours = torch.tensor([gap], dtype=torch.float32)
        for values in torch.from_numpy(read):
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
        network = self._twin.network
        options = forecast_options(steps, ahead, None, plan, against, paths=paths, seed=seed)
        hours = options.hours_ahead(network.settings)
        if self._now is None:
            raise InputError("There is nothing to forecast from yet. Call update() with a row.")
        one, other = (each.doses for each in options.plans(self._twin))
        for argument, doses in (("`plan`", one), ("`against`", other)):
            if doses.shape[1] > 1:
                raise InputError(f"{argument} has the plans of several stays. Keep this patient's.")
        if options.causal:
            notice(ASSUMPTIONS)
            self._twin.note_uncorrected(planned_in(one, other))
        request = ForecastRequest(
            one,
            other if options.causal else None,
            paths,
            seed,
            ahead=hours,
            time_unit=network.settings.time_unit,
        )
        return forecast_origins(self._twin, self._now, request).drop("origin")


@dataclass
class RowReader:
    """Turns the successive rows of one stay into arrays, in the order of `variables`."""

    variables: Sequence[str]
    step: Step
    time_unit: float = 1.0  # the hours in a time that is a plain number
    images: "ImageState | None" = None
    id: Any = None  # the stay's id, once a row has given it
    hours: float | None = None  # the time of the last row, if it had one
    _dated: bool | None = None  # whether the times of visits are dates, once a row has shown it
    _ignored: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        # A row may also give a level by itself, as it is shown: {"sex=f": 1}.
        self._positions = {str(name).casefold(): at for at, name in enumerate(self.variables)}
        self._levels: dict[str, list[int]] = {}
        for at, name in enumerate(self.variables):
            if isinstance(name, Level):
                self._levels.setdefault(name.variable.casefold(), []).append(at)

    def __call__(self, row: Mapping[str, Any]) -> tuple[np.ndarray, float]:
        """Return this row as the last of (T, V), after an empty row for each step that it skips,
        and the hours since the row before, which are NaN if they are not known.

        A row that is refused leaves the reader as it was.
        """
        if not hasattr(row, "items"):
            raise InputError(
                f"A row maps names to values, as a dict does. This is {with_article(type(row))}."
            )
        cells = {normalised(str(name)).strip().casefold(): value for name, value in row.items()}
        if len(cells) < len(row):
            raise InputError("The row gives one name twice, in different letter case. Keep one.")
        stay, time = (_role(cells, role) for role in ("id", "time"))
        if None not in (stay, self.id) and stay != self.id:
            raise InputError(
                f"This row belongs to {stay}, but the earlier ones belong to {self.id}. "
                "Call follow() once for each stay."
            )
        hours, dated = (None, None) if time is None else _hours(time, self.time_unit)
        if self.step == VISIT and self._dated not in (None, dated) and time is not None:
            raise InputError("The visits' times mix dates and numbers. Give all in one form.")
        values = np.full((self._steps(hours, time), len(self.variables)), np.nan, np.float32)
        for name, value in cells.items():
            if _is_missing(value, word=name in self._levels):
                continue
            if name in self._positions:
                at = self._positions[name]
                values[-1, at] = _number(self.variables[at], value)
            elif name in self._levels:
                values[-1, self._levels[name]] = np.equal(
                    self._levels[name], self._level(name, value)
                )
        self._add_photograph(values[-1], cells.get(IMAGE))
        self._note_unknown_names(row)
        gap = math.nan if hours is None or self.hours is None else hours - self.hours
        self.id, self.hours, self._dated = self.id if stay is None else stay, hours, dated
        return values, gap

    def _add_photograph(self, values: np.ndarray, path: Any) -> None:
        """Write the image state of any photograph into a row's (V,) values."""
        if not (self.images and self.images.names) or _is_missing(path, word=False):
            return
        if re.match(NO_PHOTOGRAPH, str(path)):
            return
        # These load Pillow and SciPy, which a twin without photographs should not wait for.
        from secondsite.sites.photos.photos import Photos
        from secondsite.sites.photos.scanning import scan_images

        with hide_progress():
            contents, _, faults = scan_images([str(path) if Path(path).is_file() else None])
            if faults:
                raise InputError(f"The photograph {path} is {faults[0]}. Give its path, or None.")
            paths = pl.Series([str(path)])
            (state,) = self.images.encode(Photos.of_files(paths, contents, paths, np.zeros((1, 1))))
        values[[self._positions[name] for name in state_names(self.images)]] = state

    def _steps(self, hours: float | None, time: Any) -> int:
        """Return the steps since the previous row, or 1 if either row has no time."""
        if self.step == VISIT:
            if hours is None or (self.hours is not None and hours <= self.hours):
                raise InputError(
                    "A visit needs a time, which is later than that of the one before."
                )
            return 1
        if hours is None or self.hours is None:
            return 1
        steps = (hours - self.hours) / self.step
        if 0.5 < steps <= MAX_GAP and math.isclose(steps, round(steps), abs_tol=1e-4):
            return round(steps)
        raise InputError(
            f"The time {time} does not follow the previous row's by 1 to {MAX_GAP:,} whole steps "
            f"of {self.step:g} hour(s). Give hours or datetimes, and one row for each step."
        )

    def _level(self, name: str, word: Any) -> int:
        """Return the position of this level of a category, or -1 if the model does not know it."""
        level = Level(name, normalised(str(word)).strip()).casefold()
        places = {self.variables[at].casefold(): at for at in self._levels[name]}
        if level not in places and level not in self._ignored:
            self._ignored.add(level)
            known = listed(self.variables[at] for at in self._levels[name])
            notice(f"The model never saw this {name}, so it counts as none of {known}.")
        return places.get(level, -1)

    def _note_unknown_names(self, row: Mapping[str, Any]) -> None:
        """Give notice, once for each, of the names that the model does not use."""
        known = {*self._positions, *self._levels, *_ROLE_NAMES, *self._ignored}
        known |= {IMAGE} if self.images else set()
        if new := [
            str(n) for n, _ in row.items() if normalised(str(n)).strip().casefold() not in known
        ]:
            self._ignored.update(name.strip().casefold() for name in new)
            notice(f"The model ignores {listed(new)}. {suggestion(new[0], self.variables)}")


def _is_missing(value: Any, word: bool) -> bool:
    """Tell whether a cell is empty. `word` says that it should hold text and not a number."""
    text = str(value).strip().casefold()
    return value is None or text in (MISSING if word else NO_NUMBER)


def _role(cells: Mapping[str, Any], role: str) -> Any:
    """Return the row's value for a role such as "id" or "time", or None if it has none."""
    value = next((cells[name] for name in USUAL_NAMES[role] if name in cells), None)
    return None if _is_missing(value, word=True) else value


def _hours(time: Any, unit: float) -> tuple[float, bool]:
    """Convert a number of this `unit`, a date or a text to hours, and tell whether it is a date."""
    if isinstance(time, Real) and (unit < 1 or float(time) < RUN_TOGETHER[0]):
        return float(time) * unit, False
    if (stated := stated_hours(time, "time")) is not None:
        return stated, False
    if isinstance(time, datetime):
        return (time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp() / 3600, True
    table = frame_table(pl.DataFrame({"time": [str(time)]}), "The row")
    reader = TimeReader(unit, fix="Give it as year-month-day.")
    read, _ = reader.read(table, "time", whole_days=unit >= 24)
    if not math.isfinite(read.hours[0]):
        raise InputError(f"The time {time!r} is not a time. Give one such as 13h, or a datetime.")
    return float(read.hours[0]), read.dated


def _number(name: str, value: Any) -> float:
    """Convert a value to a finite number. Text is read as it would be in a table."""
    try:
        if isinstance(value, str):
            read = parse_numbers(pl.Series([value.strip()]), Counter, measured=True)
            number = math.nan if len(read.unsure) else float(read.values[0])
        else:
            number = float(value)
        if abs(number) <= float(np.finfo(np.float32).max):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(f"{name} is {value!r}, which is not a finite number. Give one, or None.")
