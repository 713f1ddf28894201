"""Crop and resize a photograph to the square that a network takes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from secondsite.errors import InputError
from secondsite.sites.photos.decoding import Unusable, decode

Crop = Literal["retina", "centre", "none"]
Box = tuple[float, float, float, float]  # left, top, right and bottom, as shares of the picture

SURVEY_SIDE = 256  # the retina is looked for in a copy that is about this large
DARK, DARK_SHARE, LIT_SHARE = 10, 0.1, 0.02  # `Framing.words` explains these thresholds
CENTRE_SIZE, CENTRE_RESIZE = 224, 256  # RETFound resizes to 256 pixels and keeps the middle 224


@dataclass(frozen=True)
class Framing:
    """How a photograph becomes a square of `size` pixels.

    It is cropped to the retina, or to its centre as RETFound's evaluation does, or stretched.
    """

    size: int
    crop: Crop = "retina"

    @property
    def words(self) -> str:
        """Describe the framing exactly, for someone who must repeat it outside this package."""
        if self.crop == "none":
            return f"Resize the whole upright RGB picture to {self.size} × {self.size} (bicubic)."
        if self.crop == "centre":
            return (
                f"Resize the shorter side of the upright RGB picture to {self._shorter_side} "
                f"(bicubic), and crop to the {self.size} × {self.size} pixels in its centre."
            )
        return (
            f"In the upright RGB picture, a pixel is lit if its brightest channel is over {DARK} "
            f"and over {DARK_SHARE} of the 90th percentile of those values. Crop to the span of "
            f"the rows and columns in which over {LIT_SHARE:.0%} of the pixels are lit. Resize "
            f"the longer side to {self.size} (bicubic), and centre it on a black square."
        )

    @property
    def _shorter_side(self) -> int:
        """The side before a centre crop. Like RETFound, it has no margin above the usual size."""
        return self.size * CENTRE_RESIZE // CENTRE_SIZE if self.size <= CENTRE_SIZE else self.size

    def pixels(self, path: Path) -> np.ndarray:
        """Return the framed photograph as a (size, size, 3) uint8 array."""
        return np.asarray(self.place(*self.open(path)))

    def open(self, path: Path) -> tuple[Image.Image, Box]:
        """Decode a photograph with enough pixels for the square, and return it and its box."""
        try:
            image = decode(path, self.size)
            box = self.box(image)
            longer = max(box[2] - box[0], (box[3] - box[1]) * image.height / image.width)
            if longer * image.width < self.size <= min(image.size):  # the crop is too small
                image = decode(path, int(self.size / longer) + 1)
        except Unusable as cause:
            raise InputError(f"{path} has changed since it was read: it is {cause}.") from None
        return image, box

    def box(self, image: Image.Image) -> Box:
        if self.crop == "centre":
            width, height = (side * self._shorter_side // min(image.size) for side in image.size)
            left, top = round((width - self.size) / 2), round((height - self.size) / 2)
            right, bottom = left + self.size, top + self.size
            return left / width, top / height, right / width, bottom / height
        return retina_box(image) if self.crop == "retina" else (0, 0, 1, 1)

    def place(
        self, image: Image.Image, box: Box, resample: Image.Resampling = Image.Resampling.BICUBIC
    ) -> Image.Image:
        """Crop a picture to `box` and resize it onto the square.

        The box is in shares of the picture, so it also fits a mask of another resolution.
        """
        left, top, right, bottom = (np.array(box) * (image.size * 2)).tolist()
        square = (self.size, self.size)
        if self.crop != "retina":
            return image.resize(square, resample, (left, top, right, bottom))
        scale = self.size / max(right - left, bottom - top)
        width, height = (max(1, round(side * scale)) for side in (right - left, bottom - top))
        framed = Image.new(image.mode, square)
        corner = (self.size - width) // 2, (self.size - height) // 2
        framed.paste(image.resize((width, height), resample, (left, top, right, bottom)), corner)
        return framed


def retina_box(image: Image.Image) -> Box:
    """Return the box around the lit part of a picture.

    A picture that has no dark border, or in which nothing is lit, is kept whole.
    """
    red, green, blue = np.asarray(image.reduce(max(1, max(image.size) // SURVEY_SIDE))).T
    brightest = np.maximum(np.maximum(red, green), blue).T
    bright = np.bincount(brightest.ravel()).cumsum().searchsorted(0.9 * brightest.size)
    lit = brightest > max(DARK, DARK_SHARE * bright)
    columns, rows = (np.flatnonzero(lit.mean(axis) > LIT_SHARE) for axis in (0, 1))
    if not (len(rows) and len(columns)):
        return 0, 0, 1, 1
    height, width = lit.shape
    return columns[0] / width, rows[0] / height, (columns[-1] + 1) / width, (rows[-1] + 1) / height
