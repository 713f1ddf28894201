"""Chart one record of visits along time: its photographs, its measurements and their forecasts."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.offsetbox import AnnotationBbox, OffsetImage

from secondsite.report.canvas import COLOURS, GUIDE, draw
from secondsite.report.page import Figure
from secondsite.sites.photos.decoding import quiet_decoders
from secondsite.sites.photos.framing import Framing
from secondsite.sites.records.visits import Visits

MOST_PHOTOGRAPHS = 8  # on one time line
THUMBNAIL, THUMBNAIL_POINTS = 256, 74  # its side in pixels, and on the page


def time_line(record: Visits, origin: int) -> Figure:
    """Draw the photographs in a row, each joined to its visit on a line of years."""
    assert record.photos is not None
    years, rows = record.years - record.years[origin], np.flatnonzero(record.photographed)
    shown = rows[np.unique(np.linspace(0, len(rows) - 1, MOST_PHOTOGRAPHS).round().astype(int))]
    with quiet_decoders():
        framing, paths = Framing(THUMBNAIL, "retina"), record.photos["path"].gather(shown)
        pictures = [framing.pixels(Path(path)) for path in paths]

    def plot(axes: Axes) -> None:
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
