"""Figures that show patients' photographs. They never go into report.html."""

import io
import textwrap
from collections.abc import Sequence

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy.ndimage import binary_dilation

GAP, LINE, SHEET_COLUMNS, PANEL_SIDE = 4, 15, 8, 224
OUTLINE = 0, 255, 255


def sheet(tiles: Sequence[tuple[np.ndarray, str]], columns: int, side: int) -> bytes:
    """Return a JPEG of pictures in rows, each above its caption and `side` pixels wide."""
    captions = [
        [part for line in text.split("\n") for part in textwrap.wrap(line, side // 7)[:2]]
        for _, text in tiles
    ]
    columns, height = min(columns, len(tiles)), side + LINE * max(map(len, captions)) + 2 * GAP
    size = columns * (side + GAP) - GAP, height * -(-len(tiles) // columns)
    page = Image.new("RGB", size, "white")
    font = ImageFont.truetype(f"{matplotlib.get_data_path()}/fonts/ttf/DejaVuSans.ttf", 11)
    for index, ((pixels, _), lines) in enumerate(zip(tiles, captions, strict=True)):
        left, top = index % columns * (side + GAP), index // columns * height
        page.paste(Image.fromarray(pixels).resize((side, side)), (left, top))
        for number, line in enumerate(lines):
            ImageDraw.Draw(page).text((left, top + side + 2 + number * LINE), line, "black", font)
    content = io.BytesIO()
    page.save(content, "JPEG", quality=88, subsampling=0)
    return content.getvalue()


def with_heat_map(pixels: np.ndarray, saliency: np.ndarray) -> np.ndarray:
    """Return the picture in grey under a heat map of the saliency, scaled to its own maximum."""
    heat = saliency / max(float(saliency.max()), 1e-30)
    grey = pixels.mean(2, keepdims=True)
    colour = 255 * matplotlib.colormaps["inferno"](heat)[..., :3]
    cover = 0.75 * np.sqrt(heat)[..., None]
    return ((1 - cover) * grey + cover * colour).astype(np.uint8)


def outlined(pixels: np.ndarray, lesions: np.ndarray) -> np.ndarray:
    """Return the picture with an outline drawn around its lesions."""
    inside = lesions > 0.25
    return np.where(
        (binary_dilation(inside) & ~inside)[..., None], np.array(OUTLINE, np.uint8), pixels
    )
