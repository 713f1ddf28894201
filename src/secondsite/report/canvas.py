"""The style that all figures share, which suits colour blindness and black and white print.

Matplotlib is slow to import, so no module of a report loads it before a figure is drawn.
"""

import io
import logging
import re
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from secondsite.notices import notice
from secondsite.report.page import Figure

if TYPE_CHECKING:
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure as Canvas

# Okabe and Ito's palette. Dashes and markers also differ, so that colour is never the only cue.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
DASHES = ("-", "--", "-.", ":")
MARKERS = "osD^vPX*"
GUIDE: dict[str, Any] = {"color": "#7b8794", "linewidth": 0.8, "zorder": 1}
ROUND_TICKS: dict[str, Any] = {"nbins": 5, "steps": [1, 2, 5, 10]}  # for `locator_params`
PRINT_DPI = 300

_NO_GLYPH = r"Glyph (\d+) .*missing"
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
    """Return a figure, which is drawn when it is needed: as SVG, or as PNG for print.

    `plot` is called with one set of axes for each of the relative heights in `rows`. Whatever it
    labels in the first set goes into a legend underneath. `height` is in inches. A figure with
    several `columns` has a set of axes for each of those instead, and is `wide`: twice as wide.
    """
    wide |= columns > 1
    drawing = plot, height, rows, columns, wide
    return Figure(name, caption, lambda: _svg(*drawing), wide, partial(_png, drawing))


def _svg(*drawing: Any) -> bytes:
    from matplotlib.backends.backend_svg import FigureCanvasSVG

    with _styled():
        warnings.filterwarnings("ignore", _NO_GLYPH)  # the viewer's fonts draw the text
        svg = io.BytesIO()
        # `savefig` would draw the figure twice, the first time only to lay it out.
        FigureCanvasSVG(_canvas(*drawing)).print_svg(svg, metadata={"Date": None, "Creator": None})
    return svg.getvalue()


def _png(drawing: tuple[Any, ...], letter: str, fonts: Sequence[str] = ()) -> bytes:
    """Draw a figure for print. If the usual font lacks characters, other `fonts` are sought."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    style, png = {"figure.dpi": PRINT_DPI, "font.family": ["DejaVu Sans", *fonts]}, io.BytesIO()
    with _styled(style), warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", _NO_GLYPH)
        canvas = _canvas(*drawing)
        if letter:
            canvas.suptitle(letter, x=0.01, ha="left", size=14, weight="bold")
        FigureCanvasAgg(canvas).print_png(png, pil_kwargs={"compress_level": 1})
    lacking = {int(found[1]) for one in caught if (found := re.match(_NO_GLYPH, str(one.message)))}
    if lacking and not fonts and (others := sorted({*filter(None, map(_font_with, lacking))})):
        return _png(drawing, letter, others)
    if lacking:
        notice(
            "No font on this machine has all the characters of your names, so figures in "
            "report.docx show boxes for some. Install one, or take the SVG files in figures/."
        )
    return png.getvalue()


@cache
def _font_with(character: int) -> str | None:
    """Return the name of an installed font that has this character, and sans-serif if possible."""
    from matplotlib.font_manager import findSystemFonts, fontManager, get_font

    for path in sorted(findSystemFonts(), key=lambda path: ("sans" not in path.lower(), path)):
        with suppress(OSError, RuntimeError):  # Matplotlib cannot draw every font
            font = get_font(path)  # the one named Last Resort has a box for every character
            if font.get_char_index(character) and "Resort" not in font.family_name:
                fontManager.addfont(path)  # its list may be older than the font
                logging.getLogger("matplotlib.font_manager").addFilter(_is_not_about_weight)
                return font.family_name
    return None


def _is_not_about_weight(record: logging.LogRecord) -> bool:
    """Matplotlib complains of every size at which a font has no bold face."""
    return "font weight" not in str(record.msg)


@contextmanager
def _styled(*further: dict[str, Any]) -> Iterator[None]:
    import matplotlib.style

    with matplotlib.style.context(["default", _STYLE, *further]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Matplotlib currently does not support")
        yield


def _canvas(
    plot: Callable[..., object], height: float, rows: Sequence[int], columns: int, wide: bool
) -> "Canvas":
    from matplotlib.figure import Figure as Canvas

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
    return canvas
