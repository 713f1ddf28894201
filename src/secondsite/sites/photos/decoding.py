"""Decode an image file of any supported type to upright 8-bit RGB."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps, JpegImagePlugin, UnidentifiedImageError

from secondsite.errors import InputError
from secondsite.extras import require_extra
from secondsite.sites.photos.file_types import is_dicom

MAX_PIXELS, MAX_FILE_BYTES = 80_000_000, 2**29
SMALLEST_SIDE = 2

_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "PPM", "WEBP")
_TOO_LARGE = f"over the limit of {MAX_PIXELS // 10**6} megapixels or {MAX_FILE_BYTES >> 20} MiB"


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
