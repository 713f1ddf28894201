"""The style that all figures share, which suits colour blindness and black and white print.

Matplotlib is slow to import, so no module of a report loads it before a figure is drawn.
"""

import io
import re
import textwrap
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from secondsite.report.page import Figure

if TYPE_CHECKING:
    from matplotlib.axis import Axis

# Okabe and Ito's palette. Dashes and markers also differ, so that colour is never the only cue.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
DASHES = ("-", "--", "-.", ":")
MARKERS = "osD^vPX*"
GUIDE: dict[str, Any] = {"color": "#7b8794", "linewidth": 0.8, "zorder": 1}
ROUND_TICKS: dict[str, Any] = {"nbins": 5, "steps": [1, 2, 5, 10]}  # for `locator_params`

_STYLE: dict[Any, Any] = {
    "font.size": 10,
    "font.sans-serif": ["DejaVu Sans"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "text.parse_math": False,  # a $ in a user's text must not start a formula
    "svg.fonttype": "none",
    "svg.hashsalt": "secondsite",
}


def line_style(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "linestyle": DASHES[index % len(DASHES)]}


def point_style(index: int) -> dict[str, Any]:
    return {**line_style(index), "marker": MARKERS[index % len(MARKERS)], "markersize": 4}


def as_percent(axis: "Axis") -> None:
    """Label an axis of shares in per cent."""
    axis.set_major_formatter(lambda share, _: f"{round(100 * share, 6):zg}%".replace("-", "−"))


def label(text: str, width: int = 40) -> str:
    """Return a user's text on at most two lines, without the characters that XML forbids."""
    text = re.sub(r"[\x00-\x1f\ufffe\uffff]", " ", text)
    lines = textwrap.wrap(text[: 3 * width], width)
    text = "\n".join(lines[:2]) + ("…" if len(lines) > 2 else "")
    return "\u200b" + text if text.startswith("_") else text  # a legend hides names with _


def draw(
    name: str,
    caption: str,
    plot: Callable[..., object],
    height: float = 3.6,
    rows: Sequence[int] = (1,),
    columns: int = 1,
    wide: bool = False,
) -> Figure:
    """Return a figure, which is drawn as SVG when it is first needed.

    `plot` is called with one set of axes for each of the relative heights in `rows`. Whatever it
    labels in the first set goes into a legend underneath. `height` is in inches. A figure with
    several `columns` has a set of axes for each of those instead, and is `wide`: twice as wide.
    """
    wide |= columns > 1
    return Figure(name, caption, lambda: _svg(plot, height, rows, columns, wide), wide)


def _svg(
    plot: Callable[..., object], height: float, rows: Sequence[int], columns: int, wide: bool
) -> bytes:
    import matplotlib.style
    from matplotlib.backends.backend_svg import FigureCanvasSVG
    from matplotlib.figure import Figure as Canvas

    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the viewer's fonts draw the text
        warnings.filterwarnings("ignore", "Matplotlib currently does not support")
        canvas = Canvas(figsize=(9.2 if wide else 4.6, height), layout="constrained")
        axes = canvas.subplots(
            len(rows), columns, sharex="col", squeeze=False, height_ratios=rows
        ).ravel()
        if columns > 1:
            canvas.set_layout_engine("constrained", wspace=0.06)
        plot(*axes)
        if entries := axes[0].get_legend_handles_labels()[1]:
            across = 1 if max(map(len, entries)) > 22 else 2
            lines = sum(entry.count("\n") + 1 for entry in entries)
            canvas.set_figheight(height + 0.2 * -(-lines // across))
            canvas.legend(loc="outside lower center", ncols=across)
        svg = io.BytesIO()
        # `savefig` would draw the figure twice, the first time only to lay it out.
        FigureCanvasSVG(canvas).print_svg(svg, metadata={"Date": None, "Creator": None})
    return svg.getvalue()
