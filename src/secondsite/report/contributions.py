"""The sections that show how far each variable moves a model's risks."""

import math
from collections.abc import Mapping
from functools import partial

from matplotlib.axes import Axes

from secondsite.errors import listed
from secondsite.report.canvas import COLOURS, GUIDE, draw, label
from secondsite.report.page import Figure, ReportTable, Row, Section
from secondsite.report.words import percent

MOST_BARS = 15
CAUTION = (
    "This describes the model, and not what causes the event. Variables that are correlated share "
    "their part, and changing a variable need not change a patient's real risk."
)


def importance_sections(importance: Mapping[str, float], rows: int, meaning: str) -> list[Section]:
    """Return the summary, and the section on the variables, of which the first matters most."""
    leading = [name for name, size in importance.items() if size > 0][:3]
    verdict = f"These variables move the risk most: {listed(leading)}."
    text = (
        f"{meaning} A variable's importance is the mean distance of its contribution from its "
        f"average contribution, in {rows:,} rows of these data. It is on the scale of the logit."
    )
    cells: list[Row] = [[name, f"{size:.3f}"] for name, size in importance.items()]
    table = ReportTable("importance", "Importance", ["Variable", "Importance"], cells)
    figure = _bars("importance", "The most important variables.", importance, "Importance")
    return [
        Section("Summary", [verdict if leading else "No variable moves the risk here.", CAUTION]),
        Section("Importance of the variables", [text], tables=[table], figures=[figure]),
    ]


def patient_section(
    title: str,
    time: object,
    risk: float,
    base: float | None,
    parts: Mapping[str, tuple[str, float]],
) -> Section:
    """Show one row's contributions. `parts` has each variable's value and its contribution."""
    ordered = sorted(parts.items(), key=lambda part: -abs(part[1][1]))
    when = "The risk is" if time is None else f"The risk is highest at time {time}, where it is"
    text = f"{when} {percent(risk)}."
    rows: list[Row] = [[name, value, f"{size:+z.3f}"] for name, (value, size) in ordered]
    if base is not None:
        logit = math.fsum([base, *(size for _, size in parts.values())])
        text += f" Its logit, {logit:z.3f}, is the baseline plus the contributions."
        rows = [["Baseline", "", f"{base:+z.3f}"], *rows, ["Logit", "", f"{logit:+z.3f}"]]
    header = ["Variable", "Value" if time is None else "Last value", "Contribution"]
    sizes = {f"{name}: {value}": size for name, (value, size) in ordered}
    caption = "The largest contributions. Those to the right raise the risk."
    figure = _bars("", caption, sizes, "Contribution to the logit")
    return Section(title, [text], tables=[ReportTable("", "", header, rows)], figures=[figure])


def _bars(name: str, caption: str, sizes: Mapping[str, float], axis: str) -> Figure:
    shown = dict(list(sizes.items())[:MOST_BARS])
    return draw(name, caption, partial(_plot_bars, shown, axis), height=0.8 + 0.26 * len(shown))


def _plot_bars(sizes: Mapping[str, float], axis: str, axes: Axes) -> None:
    signed = min(sizes.values(), default=0) < 0
    colours = [COLOURS[1 if signed and size > 0 else 0] for size in sizes.values()]
    axes.axvline(0, **GUIDE)
    axes.barh(range(len(sizes)), list(sizes.values()), color=colours)
    axes.set_yticks(range(len(sizes)), [label(name, 28) for name in sizes], fontsize=9)
    axes.set(xlabel=axis, ylim=(max(1, len(sizes)) - 0.4, -0.6))
    axes.tick_params(left=False)
