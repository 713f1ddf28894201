"""Chart the forecasts of single stays. The page shows patients, so it is never part of a report."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from secondsite.learners.twin.photographs import is_image_state
from secondsite.report.canvas import COLOURS, GUIDE, draw, label
from secondsite.report.page import Figure, Page, Section
from secondsite.sites.records.stays import VISIT, Stays
from secondsite.sites.records.visits import Visits
from secondsite.tables.durations import UNITS

MAX_CHARTS, MAX_CHARTED_VARIABLES = 20, 9
PAST_STEPS = 24
BLUE, RED = COLOURS[:2]


def fan_charts(
    kind: str,
    stays: Stays,
    forecast: pl.DataFrame,
    ids: Sequence[str],
    assumptions: str | None,
    simulated: bool,
) -> Page:
    """Return a page with a section of charts for each origin of the stays in `ids`.

    `forecast` has the columns of forecast.csv, and `kind` begins each section's title.
    """
    opening = [
        "This page shows individual patients' data. Share it only as you would their records."
    ]
    if assumptions:
        opening.append(assumptions)
    sections = [Section("About this page", opening)]
    for name in ids:
        stay = stays.select((stays.ids == name).to_numpy())
        for (time,), rows in forecast.filter(id=name).group_by("time", maintain_order=True):
            origin = stay.keys()["time"].to_list().index(time)
            figures = [_fan(stay, origin, rows, variable) for variable in _shown(stay, rows)]
            if isinstance(stay, Visits) and stay.photographed.any():
                from secondsite.report.visit_chart import time_line  # it loads SciPy

                figures.insert(0, time_line(stay, origin))
            text = []
            if "rare" in rows and len(rare := rows.filter(rare=1)):
                text = [
                    f"From step {rare['step'][0]}, patients like this one rarely had this care."
                ]
            sections.append(Section(f"{kind} for {name}, from {time}", text, figures=figures))
    return Page("Fan charts", sections, simulated)


def _shown(stay: Stays, rows: pl.DataFrame) -> list[str]:
    """Choose what to chart: the risk, and the forecast variables that this stay measured most."""
    varying = rows.filter(pl.col("upper") > pl.col("lower"))["variable"].unique(maintain_order=True)
    left_out = {"risk", *stay.treatments}
    names = [name for name in varying if name not in left_out and not is_image_state(name)]
    counts = (~np.isnan(stay.aligned(names, np.arange(len(stay.time))))).sum(0)
    most = np.argsort(-counts, kind="stable")[:MAX_CHARTED_VARIABLES]
    return ["risk", *(names[at] for at in most if counts[at])]


def _fan(stay: Stays, origin: int, forecast: pl.DataFrame, variable: str) -> Figure:
    """Draw one variable's forecast and interval, with the values that were really measured."""
    rows, step = forecast.filter(variable=variable), stay.clock.step
    if step == VISIT:
        unit, since = "Years", (stay.time - stay.time[origin]) / UNITS["years"]
        ahead = rows["ahead"].to_numpy() * stay.clock.duration_unit / UNITS["years"]
    else:
        unit, since = "Hours", stay.time - stay.time[origin]
        ahead = rows["step"].to_numpy() * step
    end = np.searchsorted(since, ahead[-1] * (1 + 1e-6), side="right")
    near = np.arange(max(origin - PAST_STEPS, 0), end)
    seen = stay.aligned([variable], near)[:, 0]

    def plot(axes: Axes) -> None:
        axes.axvline(0, **GUIDE)
        band = ahead, rows["lower"], rows["upper"]
        edge = 8 if len(rows) == 1 else 0  # a band of one step is visible only by its edge
        axes.fill_between(*band, color=BLUE, alpha=0.2, linewidth=edge, label="90% interval")
        axes.plot(ahead, rows["mean"], ".-", color=BLUE, label="Mean")
        if "difference" in rows:
            other = rows["mean"] - rows["difference"]
            axes.plot(ahead, other, ".--", color=RED, label="Mean of the comparison")
        before, after = near <= origin, near > origin
        for part, fill, name in (
            (before, "k", "Seen by the model"),
            (after, "w", "Measured later"),
        ):
            if variable != "risk" and not np.isnan(seen[part]).all():
                at = since[near[part]]
                axes.plot(at, seen[part], "o", color="k", mfc=fill, markersize=3.5, label=name)
        axes.set(xlabel=f"{unit} from the origin", ylabel=label(variable, 24))
        axes.xaxis.set_major_locator(MaxNLocator(7, integer=step != VISIT and step >= 1))

    return draw(variable, "The outcome's risk" if variable == "risk" else variable, plot, 2.4)
