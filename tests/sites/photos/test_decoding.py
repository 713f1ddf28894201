import struct
import zlib

import numpy as np
import pytest
from builders import write
from pictures import encoded, picture
from PIL import Image
from pydicom import Dataset, pixels, uid
from pydicom.encaps import encapsulate

from secondsite.sites.photos.decoding import Framing, Unusable, decode, quiet_decoders
from secondsite.sites.photos.files import is_image
from secondsite.sites.photos.lesions import lesion_share

RGB = np.asarray(picture())
GREY = RGB[..., 0]


def test_exif_orientation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = write(tmp_path / "a.jpg", encoded(picture(size=(4, 2)), "JPEG", exif=exif))
    assert decode(path).size == (2, 4)


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
@pytest.mark.parametrize(
    "values",
    [GREY, GREY.astype(np.uint16) * 257, np.round(GREY / 255 * 4095).astype(np.uint16)],
    ids=["8 bits", "16 bits", "12 in 16"],
)
def test_grey_of_any_depth_is_the_same_picture(tmp_path, values, kind):
    path = write(tmp_path / "a.png", encoded(Image.fromarray(values), kind))
    assert (np.asarray(decode(path)) == GREY[..., None]).all()


def test_transparency_is_black(tmp_path):
    alpha = np.full_like(GREY, 255)
    alpha[0] = 0
    read = decode(write(tmp_path / "a.png", encoded(Image.fromarray(np.dstack([RGB, alpha])))))
    assert (np.asarray(read) == RGB * (alpha > 0)[..., None]).all()


def png(width, height, depth, rows=b""):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        map(chunk, [header, b"IDAT" + zlib.compress(rows), b"IEND"])
    )


def deep_colour(factor):
    rows = b"".join(b"\0" + (row.astype(int) * factor).astype(">u2").tobytes() for row in RGB)
    return png(12, 8, 16, rows)


def test_colour_with_16_bits(tmp_path):
    assert (np.asarray(decode(write(tmp_path / "a.png", deep_colour(257)))) == RGB).all()


@pytest.mark.parametrize(
    ("values", "kind", "bits", "expected"),
    [
        (RGB, "RGB", 8, RGB),
        (np.round(GREY / 255 * 4095).astype(np.uint16), "MONOCHROME2", 12, GREY[..., None]),
        (255 - GREY, "MONOCHROME1", 8, GREY[..., None]),
    ],
)
def test_dicom(tmp_path, values, kind, bits, expected):
    file, path = Dataset(), tmp_path / "1.2.840.17"
    file.SOPClassUID = uid.OphthalmicPhotography8BitImageStorage
    file.set_pixel_data(values, kind, bits)
    file.save_as(path, enforce_file_format=True)
    assert is_image(path)
    assert (np.asarray(decode(path)) == expected).all()


def deep_dicom(path, values, kind, syntax=None):
    """Write 12-bit samples. A compressed file gets pixel data that no decoder could read."""
    file = Dataset()
    file.SOPClassUID = uid.OphthalmicPhotography16BitImageStorage
    file.set_pixel_data(np.round(values / 255 * 4095).astype(np.uint16), kind, 12)
    if syntax:
        file.file_meta.TransferSyntaxUID, file.PixelData = syntax, encapsulate([b"none"])
    file.save_as(path, enforce_file_format=True)
    return path


@pytest.mark.parametrize(
    ("syntax", "advice"),
    [
        (uid.HTJ2KLossless, "pip install pylibjpeg pylibjpeg-openjpeg"),
        (uid.HTJ2K, "pip install pylibjpeg pylibjpeg-openjpeg"),
        (uid.JPEG2000, "pip install pylibjpeg pylibjpeg-openjpeg"),
        (uid.JPEGExtended12Bit, "pip install pylibjpeg pylibjpeg-libjpeg"),
        (uid.JPEGLosslessSV1, "pip install python-gdcm"),
        (uid.MPEG2MPML, "export it without compression"),
    ],
)
def test_a_dicom_names_the_decoder_that_it_lacks(tmp_path, monkeypatch, syntax, advice):
    installed = property(lambda decoder: tuple({"pillow"} & set(decoder._available)))
    monkeypatch.setattr(pixels.decoders.base.Decoder, "available_plugins", installed)
    with pytest.raises(Unusable, match=advice):
        decode(deep_dicom(tmp_path / "a.dcm", RGB, "RGB", syntax))


def test_a_dicom_of_twelve_bit_luminance_and_chrominance(tmp_path):
    theirs = picture().convert("YCbCr")
    path = deep_dicom(tmp_path / "a.dcm", np.asarray(theirs), "YBR_FULL")
    assert (np.asarray(decode(path)) == np.asarray(theirs.convert("RGB"))).all()


JPEG = encoded(picture(size=(64, 64)), "JPEG")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (JPEG[: len(JPEG) // 2], "cut short"),
        (b"", "not an image"),
        (JPEG.replace(b"\xff\xc0\x00\x11\x08", b"\xff\xc1\x00\x11\x0c"), "a 12-bit JPEG"),
        (png(10_000, 10_000, 8), "over the limit"),
        (png(100_000, 100_000, 8), "over the limit"),
        (deep_colour(1), "lowest 12 bits"),
        (deep_colour(16), "lowest 12 bits"),
        (encoded(picture(), "TIFF", save_all=True, append_images=[picture(1)]), "stack"),
    ],
    ids=["half", "empty", "deep", "large", "absurd", "black", "dim", "stack"],
)
def test_an_unusable_image_gives_its_reason(tmp_path, content, cause):
    with quiet_decoders(), pytest.raises(Unusable, match=cause):
        decode(write(tmp_path / "a.jpg", content), 8)


@pytest.mark.parametrize(("width", "height", "radius"), [(300, 200, 90), (2400, 1600, 200)])
def test_the_retina_fills_the_frame_with_its_rim_whole(tmp_path, width, height, radius):
    y, x = np.indices((height, width))
    disc = np.hypot(x - 0.4 * width, y - height / 2) < radius
    path = write(tmp_path / "a.jpg", encoded(Image.fromarray(disc * np.uint8(200)), "JPEG"))
    framing = Framing(64)
    lit = framing.pixels(path)[..., 0] > 100
    assert (lit == (np.hypot(*(np.indices((64, 64)) - 31.5)) < 32)).mean() > 0.93
    image, box = framing.open(path)
    assert (box[2] - box[0]) * image.width >= 60  # a quick decoding has left enough pixels


@pytest.mark.parametrize(
    ("shape", "size", "resized"),
    [((401, 300), 224, 256), ((90, 133), 32, 36), ((500, 400), 384, 384)],
)
def test_the_centre_crop_is_that_of_retfounds_evaluation(tmp_path, shape, size, resized):
    from torchvision.transforms import functional

    whole = picture(size=(20, 20)).resize(shape)
    theirs = functional.resize(whole, resized, functional.InterpolationMode.BICUBIC)
    ours = Framing(size, "centre").pixels(write(tmp_path / "a.png", encoded(whole)))
    np.testing.assert_allclose(ours, np.int16(functional.center_crop(theirs, size)), atol=1)


def test_floats_may_overshoot_one(tmp_path):
    path = write(
        tmp_path / "a.tif", encoded(Image.fromarray(np.float32([[0.2, 1.02]] * 2)), "TIFF")
    )
    assert np.asarray(decode(path))[0, :, 0].tolist() == [51, 255]


def test_every_kind_in_a_mask_of_indices_is_a_lesion(tmp_path):
    mask = Image.fromarray(np.uint8([[1, 2, 3, 4], [0] * 4]))
    paths = [write(tmp_path / "a.png", encoded(mask))]
    assert lesion_share(paths, mask, Framing(8, "none"), (0, 0, 1, 1)).mean() == 0.5
