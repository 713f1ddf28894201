"""Decode an image file to upright 8-bit RGB, and frame it as the square that a network takes."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
from PIL import Image, ImageOps, JpegImagePlugin, UnidentifiedImageError

from secondsite.errors import InputError, require_extra
from secondsite.sites.photos.files import is_dicom
from secondsite.sites.photos.landmarks import (
    LIT_SHARE,
    MARGIN,
    UNLIT,
    UNLIT_SHARE,
    Box,
    disc_box,
    retina_box,
)

MAX_PIXELS, MAX_FILE_BYTES = 80_000_000, 2**29
SMALLEST_SIDE = 2

_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "PPM", "WEBP")
_TOO_LARGE = f"over the limit of {MAX_PIXELS // 10**6} megapixels or {MAX_FILE_BYTES >> 20} MiB"

Crop = Literal["retina", "centre", "none", "border", "disc"]
LANDMARKS = {"retina": retina_box, "disc": disc_box}  # the crops that must first be found
Interpolation = Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]

CENTRE_SIZE, CENTRE_RESIZE = 224, 256  # RETFound resizes to 256 pixels and keeps the middle 224


class Unusable(Exception):
    """An image cannot be used.

    The message gives only the reason, and no file name, so that images can be grouped by it.
    """


@contextmanager
def quiet_decoders() -> Iterator[None]:
    """Silence the decoders' warnings about odd tags, and about sizes that we check ourselves.

    Warning filters cannot safely be changed in a thread, so put this around all the threads that
    decode.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.|pydicom\.")
        yield


def decode(path: Path, at_least: int | None = None) -> Image.Image:
    """Return the whole picture as upright RGB, or raise `Unusable`.

    If `at_least` is given, a JPEG may be decoded at a fraction of its size, which is far quicker.
    Both sides then keep at least that many pixels.
    """
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise Unusable(_TOO_LARGE)
        return _decode_dicom(path) if is_dicom(path) else _decode_with_pillow(path, at_least)
    except (Unusable, InputError):
        raise
    except FileNotFoundError:
        raise Unusable("missing") from None
    except PermissionError:
        raise Unusable("not permitted to be read") from None
    except Image.DecompressionBombError:
        raise Unusable(_TOO_LARGE) from None
    except Exception:  # on a damaged file, decoders raise errors of every type
        raise Unusable("damaged, cut short or not an image") from None


def _require_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise Unusable(_TOO_LARGE)
    if min(width, height) < SMALLEST_SIDE:
        raise Unusable("a single row or column of pixels")


def _opened(file: IO[bytes]) -> Image.Image:
    """Open an image, and tell a JPEG that is too deep for Pillow from a damaged file."""
    try:
        return Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError:
        file.seek(0)
        try:
            return JpegImagePlugin.JpegImageFile(file)  # unlike `open`, this gives its reason
        except SyntaxError as reason:
            if "12-bit" in str(reason):
                raise Unusable("a 12-bit JPEG (save it as PNG or TIFF)") from None
            raise


def _decode_with_pillow(path: Path, at_least: int | None) -> Image.Image:
    """Decode any format but DICOM, with transparent pixels made black."""
    with path.open("rb") as file:
        image = _opened(file)
        _require_size(*image.size)
        if image.format == "TIFF" and getattr(image, "is_animated", False):
            first = image.size
            image.seek(1)
            if image.size[0] >= first[0]:  # a smaller page is a preview
                raise Unusable("a stack of several pictures")
            image.seek(0)
        is_16_bit = any(";16" in str(tile.args) for tile in getattr(image, "tile", ()))
        if at_least:
            image.draft("RGB", (at_least, at_least))
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "F" or image.mode.startswith("I"):
        return _eight_bit(np.asarray(image))
    if image.has_transparency_data:
        black = Image.new("RGBA", image.size, "black")
        image = Image.alpha_composite(black, image.convert("RGBA"))
    image = image if image.mode == "RGB" else image.convert("RGB")
    if is_16_bit and np.asarray(image).max() < 16:  # Pillow keeps only the high byte of colour
        raise Unusable("16-bit colour that uses only the lowest 12 bits (save it at full range)")
    return image


def _eight_bit(values: np.ndarray, bits: int = 16) -> Image.Image:
    """Scale pixel values of any depth to an 8-bit RGB image.

    Cameras often store 8, 10 or 12 bits in 16. Unless the file states a depth under 16 as `bits`,
    the smallest depth that holds every value is assumed.
    """
    values = np.nan_to_num(values)
    if values.dtype.kind == "f" and values.max() < 2:  # from 0 to 1, with some overshoot
        values = values.clip(0, 1) * 255
    depths = [2**b - 1 for b in (8, 10, 12)]
    if bits < 16:  # the file states its depth
        depths = [2**bits - 1]
    white = next((d for d in (*depths, 2**bits - 1) if values.max() <= d), values.max())
    scaled = (values * np.float32(255 / white)).round().clip(0, 255).astype(np.uint8)
    return Image.fromarray(scaled).convert("RGB")


def _decode_dicom(path: Path) -> Image.Image:
    require_extra("images", "pydicom")
    from pydicom import dcmread, pixels

    header = dcmread(path, stop_before_pixels=True)
    _require_size(header.Columns, header.Rows)
    if int(header.get("NumberOfFrames") or 1) > 1:
        raise Unusable("a stack of several pictures")
    _require_decoder(header)
    if header.PhotometricInterpretation.startswith("YBR_FULL") and header.BitsAllocated > 8:
        # pydicom converts only 8-bit samples to RGB.
        scaled = _eight_bit(pixels.pixel_array(dcmread(path), as_rgb=False), header.BitsStored)
        return Image.merge("YCbCr", scaled.split()).convert("RGB")
    values = dcmread(path).pixel_array
    if header.PhotometricInterpretation == "PALETTE COLOR":
        values = pixels.apply_color_lut(values, header)
        return _eight_bit(values, 8 * values.itemsize)
    image = _eight_bit(values, header.BitsStored)
    return ImageOps.invert(image) if header.PhotometricInterpretation == "MONOCHROME1" else image


def _require_decoder(header: Any) -> None:
    """Refuse a DICOM file that no installed decoder can read, and name the packages that can."""
    from pydicom import pixels, uid

    syntax = header.file_meta.TransferSyntaxUID
    try:
        able = set(pixels.get_decoder(syntax).available_plugins)
    except NotImplementedError:
        raise Unusable(f"stored as {syntax.name} (export it without compression)") from None
    # Some decoders offer a kind of compression, but not at every depth.
    deep, packages = header.BitsStored > 8, "python-gdcm"
    if syntax == uid.JPEGExtended12Bit and deep:
        able, packages = able - {"pillow", "gdcm"}, "pylibjpeg pylibjpeg-libjpeg"
    elif syntax in uid.JPEG2000TransferSyntaxes:
        packages = "pylibjpeg pylibjpeg-openjpeg"
        if deep and header.SamplesPerPixel > 1:
            able -= {"pillow"}
    if syntax.is_compressed and not able:
        raise Unusable(f"compressed as {syntax.name}, which needs `pip install {packages}`")


@dataclass(frozen=True)
class Framing:
    """How a photograph becomes a square of `size` pixels.

    It is cropped to the retina or the optic disc, or resized and cropped to its centre. That
    resizing brings the shorter side ("centre"), both sides ("none") or the longer side ("border")
    to `size / crop_pct`, as timm's crop modes center, squash and border do.
    """

    size: int
    crop: Crop = "retina"
    crop_pct: float | None = None  # with one, the pixels must equal those of another library
    interpolation: Interpolation = "bicubic"
    fill: tuple[int, int, int] = (0, 0, 0)  # the colour of what a centre crop has of no picture
    round_down: bool = False  # whether an odd margin is halved as in transformers, and not in timm

    @property
    def words(self) -> str:
        """Describe the framing exactly, for someone who must repeat it outside this package."""
        side, square = self._resized_side, f"{self.size} × {self.size}"
        if self.crop == "disc":
            return (
                "Crop the upright RGB picture to a square around the centre of the optic disc, "
                f"{MARGIN} times as wide as the disc. Resize it to {square} ({self.interpolation})."
            )
        if self.crop != "retina":
            which = {"centre": "the shorter side of the", "border": "the longer side of the"}
            to = f"{side} × {side}" if self.crop == "none" else side
            steps = [
                f"Resize {which.get(self.crop, 'the whole')} upright RGB picture to {to} "
                f"({self.interpolation})"
            ]
            if self.crop == "border" or side < self.size:
                steps.append(f"pad it evenly with the colour {self.fill}")
            if self.crop != "none" or side != self.size:
                steps.append(f"and crop to the {square} pixels in its centre")
            return f"{', '.join(steps)}."
        return (
            f"In the upright RGB picture, a pixel is lit if its brightest channel is over {UNLIT} "
            f"and over {UNLIT_SHARE} of the 90th percentile of those values. Crop to the span of "
            f"the rows and columns in which over {LIT_SHARE:.0%} of the pixels are lit. Resize "
            f"the longer side to {self.size} ({self.interpolation}), and centre it on a black "
            "square."
        )

    @property
    def usual_crop_pct(self) -> float:
        """The share that `crop` keeps by itself. RETFound has no margin above its usual size."""
        return (
            CENTRE_SIZE / CENTRE_RESIZE
            if self.crop == "centre" and self.size <= CENTRE_SIZE
            else 1.0
        )

    @property
    def _resized_side(self) -> int:
        return int(self.size / (self.crop_pct or self.usual_crop_pct))

    def pixels(self, path: Path) -> np.ndarray:
        """Return the framed photograph as a (size, size, 3) uint8 array."""
        return np.asarray(self.place(*self.open(path)))

    def open(self, path: Path) -> tuple[Image.Image, Box]:
        """Decode a photograph with enough pixels for the square, and return it and its box.

        With `crop_pct` it is decoded in full, as it was where a checkpoint was trained.
        """
        try:
            if self.crop_pct:
                return (image := decode(path)), self.box(image)
            image = decode(path, self.size)
            box = self.box(image)
            longer = max(box[2] - box[0], (box[3] - box[1]) * image.height / image.width)
            if longer * image.width < self.size <= min(image.size):  # the crop is too small
                image = decode(path, int(self.size / longer) + 1)
        except Unusable as cause:
            raise InputError(f"{path} has changed since it was read: it is {cause}.") from None
        return image, box

    def box(self, image: Image.Image) -> Box:
        """Return the part of a picture that the square shows. A padded one reaches beyond it."""
        if self.crop in LANDMARKS:
            return LANDMARKS[self.crop](image)
        width = height = side = self._resized_side
        if self.crop == "centre":
            width, height = (length * side // min(image.size) for length in image.size)
        elif self.crop == "border":
            shrink = max(image.size) / side
            width, height = (max(1, round(length / shrink)) for length in image.size)
        left, top = (
            int(margin) if margin < 0 or self.round_down else round(margin)
            for margin in ((width - self.size) / 2, (height - self.size) / 2)
        )
        return left / width, top / height, (left + self.size) / width, (top + self.size) / height

    def place(
        self, image: Image.Image, box: Box, resample: Image.Resampling | None = None
    ) -> Image.Image:
        """Crop a picture to `box` and resize it onto the square.

        The box is in shares of the picture, so it also fits a mask of another resolution.
        """
        if resample is None:
            resample = Image.Resampling[self.interpolation.upper()]
        framed = Image.new(image.mode, (self.size,) * 2, self.fill if image.mode == "RGB" else 0)
        width, height = (round(self.size / (box[end] - box[end - 2])) for end in (2, 3))
        if self.crop_pct and width * height <= MAX_PIXELS:  # resizing a part would round otherwise
            corner = -round(box[0] * width), -round(box[1] * height)
            framed.paste(image.resize((width, height), resample), corner)
            return framed
        left, top, right, bottom = (np.clip(box, 0, 1) * (image.size * 2)).tolist()
        if self.crop != "retina":
            return image.resize(framed.size, resample, (left, top, right, bottom))
        scale = self.size / max(right - left, bottom - top)
        width, height = (max(1, round(side * scale)) for side in (right - left, bottom - top))
        corner = (self.size - width) // 2, (self.size - height) // 2
        framed.paste(image.resize((width, height), resample, (left, top, right, bottom)), corner)
        return framed
