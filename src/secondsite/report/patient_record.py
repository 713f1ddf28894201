"""One stay up to the origin of a forecast, in a clinician's units and words, and its charts."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from secondsite.learners.twin.model import TwinModel
from secondsite.learners.variables import Variable, decimals_for
from secondsite.report.canvas import COLOURS, GUIDE, as_percent, draw, label
from secondsite.report.page import Figure
from secondsite.report.words import joined
from secondsite.sites.records.dictionary import RATE, how_given, spelling
from secondsite.sites.records.levels import Level, category, level_of, variable_of
from secondsite.sites.records.stays import VISIT, Stays
from secondsite.sites.records.visits import Visits
from secondsite.tables.durations import UNITS, duration_words, unit_name

if TYPE_CHECKING:
    from matplotlib.axes import Axes

PAST_STEPS = 8  # that the chart of a forecast shows, unless it looks further ahead
MOST_PANELS = 4  # of a record, in a figure that has no other beside it
MOST_PHOTOGRAPHS, THUMBNAIL = 8, 256
BLUE, RED, GREEN, _, AMBER = COLOURS[:5]
SHADED: dict[str, Any] = {"color": AMBER, "alpha": 0.15, "linewidth": 0, "zorder": 0}
SIGNS = {"percent": "%", "C": "°C", "F": "°F", "10^9/L": "10⁹/L"}

# A number, or all the levels of a category.
Columns = Sequence[Variable]


def number(value: float, decimals: int | None = None) -> str:
    """Write a value to these decimals, or else to four digits and at least to the unit."""
    if decimals is None and abs(value) < 1000:
        return f"{float(f'{value:.4g}'):z.12g}".replace("-", "−")
    return f"{value:z,.{max(decimals or 0, 0)}f}".replace("-", "−")


def with_unit(text: str, unit: str) -> str:
    between = "" if unit[:1] in "%/" else " ×" if unit.startswith("10") else " "
    return f"{text}{between}{unit}"


def decimals_of(variable: Variable) -> int:
    """Return the decimals to which a forecast of this variable is written."""
    return decimals_for(variable.spread or 1.0)


@dataclass
class PatientRecord:
    """A single stay, as the twin has read it up to the row `origin`."""

    twin: TwinModel
    stay: Stays
    origin: int
    risks: np.ndarray  # at each row of the stay
    units: dict[str, str]  # that its site states, by the variable's name in lower case

    @cached_property
    def variables(self) -> list[Columns]:
        """What the twin reads of the table, in the order of the names."""
        found: dict[str, list[Variable]] = {}
        for variable in sorted(self.twin.variables, key=lambda v: v.name.casefold()):
            if variable.stays:
                found.setdefault(category(variable.name), []).append(variable)
        return list(found.values())

    def values(self, columns: Columns) -> np.ndarray:
        """Return a number at each row, or the place of a category's level, or NaN for no value."""
        values = self.stay.aligned([v.name for v in columns], np.arange(len(self.stay.time)))
        if not isinstance(columns[0].name, Level):
            return values[:, 0]
        return np.where((values > 0).any(1), (values > 0).argmax(1), np.nan)

    def seen(self, columns: Columns) -> np.ndarray:
        """Return the rows up to the origin that have a value, which for a dose is not 0."""
        values, first = self.values(columns)[: self.origin + 1], columns[0]
        dosed = first.treatment and not isinstance(first.name, Level)
        return np.flatnonzero(np.nan_to_num(values) if dosed else ~np.isnan(values))

    def unit(self, name: str) -> str:
        unit = self.units.get(name.casefold()) or self.twin.card.unit_of(name)
        return SIGNS.get(unit, unit)

    def titled(self, name: str) -> str:
        """Name a variable with its unit, if that is known."""
        return f"{name} ({unit})" if (unit := self.unit(name)) else variable_of(name)

    def amount(self, name: str, value: float, decimals: int | None = None) -> str:
        return with_unit(number(value, decimals), self.unit(name))

    def given(self, name: str) -> str:
        """Return how a treatment is given, as the dictionary has it."""
        return how_given([name], self.twin.card.dictionary)[name.casefold()].given

    def dose(self, name: str, value: float, decimals: int | None = None) -> str:
        """Write a dose. The unit of a rate, or of a ventilator's setting, says what it is."""
        amount = self.amount(name, value, decimals)
        if self.given(name) != RATE:
            return f"a dose of {amount}"
        return amount if self.unit(name) else f"a rate of {amount}"

    def stated(self, columns: Columns, value: float) -> str:
        """Write one of `values`, with its unit or as its word."""
        if isinstance(name := columns[0].name, Level):
            return level_of(spelling(self.twin.card.dictionary)(columns[int(value)].name))
        return self.dose(name, value) if columns[0].treatment else self.amount(name, value)

    @property
    def gap(self) -> float:
        """The usual hours between two rows."""
        step = self.stay.clock.step
        return self.twin.network.settings.usual_gap if step == VISIT else float(step)

    @cached_property
    def time_unit(self) -> str:
        """The data's own unit if that is a day or longer, and otherwise one that suits the gaps."""
        if not (clock := self.stay.clock).dated and clock.unit >= UNITS["days"]:
            return unit_name(clock.unit)
        fitting = (u for u in ("years", "months", "days") if UNITS[u] <= 3 * self.gap)
        return "hours" if self.gap < UNITS["days"] else next(fitting)

    def moment(self, row: int) -> str:
        """Write the time of a row as a date, or as the time into the stay, such as "hour 13"."""
        if self.stay.clock.dated:
            stamp = self.stay.keys()["time"][int(row)]
            if self.gap >= UNITS["days"] and not self.stay.clock.zoned:
                return f"{stamp:%Y-%m-%d %H:%M}".removesuffix(" 00:00")
            return f"{stamp:%Y-%m-%d %H:%M %Z}".strip()
        time = round(float(self.stay.time[row]) / UNITS[self.time_unit], 2)
        return f"{self.time_unit.removesuffix('s')} {number(time)}"

    def duration(self, hours: float) -> str:
        if self.time_unit == "hours" and hours >= 1:
            return f"{hours:.4g} hour{'' if hours == 1 else 's'}"
        if hours < 1:
            return f"{60 * hours:.3g} minutes"
        exact, rough = duration_words(hours), duration_words(hours, rough=True)
        return exact if exact == rough or "." not in exact else f"about {rough}"

    def place(self, hours: np.ndarray | float) -> Any:
        """Return where these hours of the stay lie on an axis of time. Dates count days."""
        start = 0 if self.stay.start_hours is None else self.stay.start_hours[0]
        return (hours + start) / 24 if self.stay.clock.dated else hours / UNITS[self.time_unit]

    def _label_times(self, axes: "Axes") -> None:
        if not self.stay.clock.dated:
            axes.set_xlabel(f"{self.time_unit.capitalize()} into the {self.stay.unit}")
            axes.locator_params("x", nbins=6, steps=[1, 2, 5, 10], integer=self.gap == 1)
            return
        from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

        axes.xaxis.set_major_locator(locator := AutoDateLocator(minticks=3, maxticks=7))
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
        axes.set_xlabel("Time (UTC)" if self.stay.clock.zoned else "Time")

    def _span(self, axes: "Axes") -> None:
        """Show the record so far, with the step after the origin, for which its doses are."""
        ends = self.stay.time[[0, self.origin]] + self.gap * np.array([-0.5, 1])
        axes.set_xlim(*self.place(ends))
        self._label_times(axes)

    def course(self, shown: Sequence[Columns]) -> list[Figure]:
        """Draw variables one above another up to the origin, in two figures if they are many."""
        half = len(shown) if len(shown) <= MOST_PANELS else -(-len(shown) // 2)
        return [
            draw(
                "record",
                f"The record of {joined([variable_of(columns[0].name) for columns in part])}.",
                partial(self._plot_course, part),
                0.6 + 0.95 * len(part),
                [1] * len(part),
            )
            for part in (shown[:half], shown[half:])
            if part
        ]

    def _plot_course(self, shown: Sequence[Columns], *panels: "Axes") -> None:
        hours = self.stay.time[: self.origin + 1]
        edges = self.place(np.r_[hours, hours[-1] + self.gap])
        for columns, axes in zip(shown, panels, strict=True):
            first, values = columns[0], self.values(columns)[: len(hours)]
            known, colour = ~np.isnan(values), GREEN if first.treatment else "k"
            axes.locator_params("y", nbins=3)
            if worded := isinstance(first.name, Level):
                had, values[known] = np.unique(values[known], return_inverse=True)
                words = [label(self.stated(columns, at), 14) for at in had]
                axes.set(yticks=range(len(had)), yticklabels=words, ylim=(-0.5, len(had) - 0.5))
            if not first.treatment:
                axes.plot(edges[:-1][known], values[known], ".-", color=colour, linewidth=0.8)
            elif worded:
                axes.hlines(values[known], edges[:-1][known], edges[1:][known], colour, linewidth=7)
            else:  # a row's dose is for the time until the next row
                axes.stairs(np.nan_to_num(values), edges, fill=True, color=colour)
            title = label(self.titled(first.name), 36) + " given" * first.treatment
            axes.set_title(title, loc="left", size=9, color=colour, pad=3)
        self._span(panels[-1])

    def _plot_risks(self, axes: "Axes", rows: np.ndarray) -> None:
        times = self.place(self.stay.time[rows])
        axes.plot(times, self.risks[rows], ".-", color="k", linewidth=0.8, label="Risk so far")
        if (threshold := self.twin.card.alarm_threshold) is not None:
            axes.axhline(threshold, color=AMBER, linestyle=":", label="Alarm threshold")
        as_percent(axes.yaxis)
        axes.set(ylabel="Risk", ylim=(0, min(1.02, 1.1 * axes.get_ylim()[1])))

    def risk_figure(self, caption: str) -> Figure:
        def plot(axes: "Axes") -> None:
            self._plot_risks(axes, np.arange(self.origin + 1))
            self._span(axes)

        return draw("risk", caption, plot, 2.3)

    def forecast_figure(
        self,
        caption: str,
        variable: Variable | None,
        rows: pl.DataFrame,
        ahead: np.ndarray,
        plans: Sequence[str],
    ) -> Figure:
        """Draw the forecast of a variable, or of the risk, at the hours `ahead` under one or two
        named plans. Any difference between them gets a panel of its own."""
        hours = self.stay.time
        end = np.searchsorted(hours - hours[self.origin], ahead[-1] * (1 + 1e-6), side="right")
        near = np.arange(max(self.origin - max(PAST_STEPS, len(rows)), 0), end)
        now, times = self.place(hours[self.origin]), self.place(hours[self.origin] + ahead)
        edge = 8 if len(rows) == 1 else 0  # a band of one step is visible only by its edge
        band: dict[str, Any] = {"alpha": 0.2, "linewidth": edge}

        def plot(axes: "Axes", below: "Axes | None" = None) -> None:
            axes.axvline(now, **GUIDE)
            axes.update_datalim([(self.place(hours[near[0]]), 0)], updatey=False)
            axes.plot(times, rows["mean"], ".-", color=BLUE, label=label(plans[0], 22))
            ends = rows["lower"], rows["upper"]
            axes.fill_between(times, *ends, color=BLUE, label="Its 90% interval", **band)
            if below:
                other = rows["mean"] - rows["difference"]
                axes.plot(times, other, "x--", color=RED, markersize=4, label=label(plans[1], 22))
                below.axhline(0, **GUIDE)
                below.plot(times, rows["difference"], ".-", color="k")
                ends = rows["difference_lower"], rows["difference_upper"]
                below.fill_between(times, *ends, color="k", **band)
                if (rare := rows["rare"].to_numpy() > 0).any():
                    since = np.r_[now, times][rare.argmax()]
                    axes.axvspan(since, times[-1], label="Rare care", **SHADED)
                    below.axvspan(since, times[-1], **SHADED)
                below.locator_params("y", nbins=3)
                below.set_ylabel("Difference" if variable else "Difference\n(points)", size=9)
                if not variable:
                    below.yaxis.set_major_formatter(lambda d, _: number(round(100 * d, 9)))
            self._label_times(below or axes)
            if not variable:
                self._plot_risks(axes, near[near <= self.origin])
                return
            values, later = self.values([variable])[near], near > self.origin
            for part, fill, name in ((~later, "k", "Measured"), (later, "w", "Measured later")):
                if not np.isnan(values[part]).all():
                    at = self.place(hours[near[part]])
                    axes.plot(at, values[part], "o", color="k", mfc=fill, ms=3.5, label=name)
            axes.set_ylabel(label(self.titled(variable.name), 22))

        both = len(plans) > 1
        return draw("forecast", caption, plot, 3.1 if both else 2.3, (7, 3) if both else (1,))

    def photographs(self) -> tuple[list[Figure], int]:
        """Return some of the visits' photographs, spread over the record, and how many it has."""
        if not (isinstance(stay := self.stay, Visits) and stay.photographed.any()):
            return [], 0
        # These load Pillow and SciPy, which a twin without photographs should not wait for.
        from PIL import Image

        from secondsite.sites.photos.decoding import Framing, quiet_decoders

        assert stay.photos is not None
        rows, figures = np.flatnonzero(stay.photographed), []
        shown = rows[np.linspace(0, len(rows) - 1, MOST_PHOTOGRAPHS).round().astype(int)]
        for row in sorted({*shown.tolist(), *rows[rows <= self.origin][-1:].tolist()}):
            with quiet_decoders():
                pixels = Framing(THUMBNAIL, "retina").pixels(Path(stay.photos["path"][row]))
            Image.fromarray(pixels).save(jpeg := io.BytesIO(), "JPEG", quality=88)
            unseen = ", which the model has not seen" * (row > self.origin)
            figures.append(Figure("photograph", f"At {self.moment(row)}{unseen}", jpeg.getvalue()))
        return figures, len(rows)
