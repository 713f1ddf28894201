"""Single stays' forecasts, drawn. This page shows patients, so it is never part of a report."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from secondsite.data.stays.stays import Stays
from secondsite.report.canvas import COLOURS, GUIDE, draw, label
from secondsite.report.page import Figure, Page, Section

MAX_CHARTS, MAX_VARIABLES = 20, 9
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
    """`forecast` has the columns of forecast.csv."""
    opening = ["This page shows single patients' data. Share it only as you would their records."]
    sections = [Section("About this page", opening + [assumptions or ""] * bool(assumptions))]
    for name in ids:
        stay = stays.select((stays.ids == name).to_numpy())
        for (time,), rows in forecast.filter(id=name).group_by("time", maintain_order=True):
            origin = stay.keys()["time"].to_list().index(time)
            figures = [_fan(stay, origin, rows, variable) for variable in _shown(stay, rows)]
            text = []
            if "rare" in rows and len(rare := rows.filter(rare=1)):
                text = [
                    f"From step {rare['step'][0]}, patients like this one rarely had this care."
                ]
            sections.append(Section(f"{kind} for {name}, from {time}", text, figures=figures))
    return Page("Fan charts", sections, simulated)


def _shown(stay: Stays, rows: pl.DataFrame) -> list[str]:
    """The risk, and the variables with an interval that the stay measured most often."""
    varying = rows.filter(pl.col("upper") > pl.col("lower"))["variable"].unique(maintain_order=True)
    names = [name for name in varying if name != "risk" and name not in stay.treatments]
    counts = (~np.isnan(stay.aligned(names, np.arange(len(stay.time))))).sum(0)
    most = np.argsort(-counts, kind="stable")[:MAX_VARIABLES]
    return ["risk", *(names[at] for at in most if counts[at])]


def _fan(stay: Stays, origin: int, forecast: pl.DataFrame, variable: str) -> Figure:
    rows, step = forecast.filter(variable=variable), stay.clock.step
    hours = rows["step"].to_numpy() * step
    near = np.arange(max(origin - PAST_STEPS, 0), min(origin + len(rows) + 1, len(stay.time)))
    seen = stay.aligned([variable], near)[:, 0]

    def plot(axes: Axes) -> None:
        axes.axvline(0, **GUIDE)
        band, edge = (hours, rows["lower"], rows["upper"]), 8 * (len(rows) == 1)
        axes.fill_between(*band, color=BLUE, alpha=0.2, linewidth=edge, label="90% interval")
        axes.plot(hours, rows["mean"], ".-", color=BLUE, label="Mean")
        if "difference" in rows:
            other = rows["mean"] - rows["difference"]
            axes.plot(hours, other, ".--", color=RED, label="Mean of the comparison")
        for part, fill, name in ((near <= origin, "k", "Seen"), (near > origin, "w", "Followed")):
            if variable != "risk" and not np.isnan(seen[part]).all():
                at = (near[part] - origin) * step
                axes.plot(at, seen[part], "o", color="k", mfc=fill, markersize=3.5, label=name)
        axes.set(xlabel="Hours from the origin", ylabel=label(variable, 24))
        axes.xaxis.set_major_locator(MaxNLocator(7, integer=step >= 1))

    return draw(variable, "The outcome's risk" if variable == "risk" else variable, plot, 2.4)
