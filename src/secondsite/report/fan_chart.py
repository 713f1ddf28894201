"""Chart the forecasts of single stays. The page shows patients, so it is never part of a report."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from secondsite.errors import InputError, suggestion
from secondsite.forecasting.forecast import ASSUMPTIONS, SiteForecast
from secondsite.learners.twin.predictor import is_image_state
from secondsite.report.canvas import COLOURS, GUIDE, draw, label
from secondsite.report.page import Figure, Page, Section
from secondsite.sites.records.stays import VISIT, Stays
from secondsite.sites.records.visits import Visits
from secondsite.tables.durations import UNITS

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_CHARTS, MAX_CHARTED_VARIABLES = 20, 9
PAST_STEPS = 24
BLUE, RED = COLOURS[:2]
MOST_PHOTOGRAPHS = 8  # on one time line
THUMBNAIL, THUMBNAIL_POINTS = 256, 74  # its side in pixels, and on the page


def require_chartable(charted: Sequence[str], ids: pl.Series) -> None:
    """Refuse to chart a stay that has none of the origins' `ids`, or too many origins."""
    if not charted:
        return
    known = ids.unique(maintain_order=True)
    if absent := [name for name in charted if name not in known]:
        hint = suggestion(absent[0], known.head(2000))
        raise InputError(f"`chart='{absent[0]}'` is not among the stays that are forecast. {hint}")
    if (charts := ids.is_in(charted).sum()) > MAX_CHARTS:
        raise InputError(
            f"`chart` would draw {charts:,} origins, and the limit is {MAX_CHARTS}. "
            "Name fewer stays or times."
        )


def fan_charts(prepared: SiteForecast, forecast: pl.DataFrame, ids: Sequence[str]) -> Page:
    """Return a page with a section of charts for each origin of the stays in `ids`.

    `forecast` has the columns of forecast.csv.
    """
    stays, causal = prepared.stays, prepared.request.against is not None
    kind = (
        "Counterfactual" if prepared.request.counterfactual else "What-if" if causal else "Forecast"
    )
    opening = "This page shows individual patients' data. Share it only as you would their records."
    sections = [Section("About this page", [opening, ASSUMPTIONS] if causal else [opening])]
    for name in ids:
        stay = stays.select((stays.ids == name).to_numpy())
        for (time,), rows in forecast.filter(id=name).group_by("time", maintain_order=True):
            origin = stay.keys()["time"].to_list().index(time)
            figures = [_fan(stay, origin, rows, variable) for variable in _shown(stay, rows)]
            if isinstance(stay, Visits) and stay.photographed.any():
                figures.insert(0, _time_line(stay, origin))
            text = []
            if "rare" in rows and len(rare := rows.filter(rare=1)):
                text = [
                    f"From step {rare['step'][0]}, patients like this one rarely had this care."
                ]
            title = f"{kind} for {name}, from {stay.clock.moment(time)}"
            sections.append(Section(title, text, figures=figures))
    return Page("Fan charts", sections, prepared.simulated)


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

    def plot(axes: "Axes") -> None:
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
        axes.locator_params("x", nbins=7, steps=None, integer=step != VISIT and step >= 1)

    return draw(variable, "The outcome's risk" if variable == "risk" else variable, plot, 2.4)


def _time_line(record: Visits, origin: int) -> Figure:
    """Draw the photographs in a row, each joined to its visit on a line of years."""
    # These load Pillow and SciPy, which a twin without photographs should not wait for.
    from matplotlib.offsetbox import AnnotationBbox, OffsetImage

    from secondsite.sites.photos.decoding import Framing, quiet_decoders

    assert record.photos is not None
    years, rows = record.years - record.years[origin], np.flatnonzero(record.photographed)
    shown = rows[np.unique(np.linspace(0, len(rows) - 1, MOST_PHOTOGRAPHS).round().astype(int))]
    with quiet_decoders():
        framing, paths = Framing(THUMBNAIL, "retina"), record.photos["path"].gather(shown)
        pictures = [framing.pixels(Path(path)) for path in paths]

    def plot(axes: "Axes") -> None:
        axes.axvline(0, ymax=0.25, **GUIDE)
        seen = np.arange(len(years)) <= origin
        for part, fill, name in ((seen, "k", "Seen by the model"), (~seen, "w", "A later visit")):
            if part.any():
                axes.plot(years[part], 0 * years[part], "o", color="k", mfc=fill, label=name)
        for place, (row, picture) in enumerate(zip(shown, pictures, strict=True)):
            box = AnnotationBbox(
                OffsetImage(picture, zoom=THUMBNAIL_POINTS / THUMBNAIL, interpolation="none"),
                (years[row], 0),
                ((place + 0.5) / len(shown), 0.68),
                boxcoords="axes fraction",
                pad=0.1,
                arrowprops={"arrowstyle": "-", "color": GUIDE["color"], "relpos": (0.5, 0)},
                bboxprops={"edgecolor": COLOURS[0] if seen[row] else "none"},
            )
            axes.add_artist(box)
        axes.set(xlabel="Years from the origin", ylim=(-0.1, 1), yticks=[])
        axes.spines["left"].set_visible(False)

    caption = "The visits and their photographs. Those that the model saw have a frame."
    if len(shown) < len(rows):
        caption += f" These are {len(shown)} of the {len(rows)} photographs."
    return draw("photographs", caption, plot, 2.4, wide=True)
