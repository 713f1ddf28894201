"""Tell which files are images, without loading any decoder."""

from pathlib import Path

SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".dcm", ".dicom", ".bmp", ".ppm", ".webp")


def is_image(path: Path) -> bool:
    """Return whether a file is an image, going by its suffix.

    DICOM files often have no suffix, or end in digits of their id, so such a file is opened.
    """
    suffix = path.suffix.lower()
    return suffix in SUFFIXES or (
        (not suffix or suffix[1:].isdigit()) and path.name != "DICOMDIR" and is_dicom(path)
    )


def is_dicom(path: Path) -> bool:
    """Return whether a file has the DICOM signature, which follows a preamble of 128 bytes."""
    try:
        with path.open("rb") as file:
            return file.read(132)[128:] == b"DICM"
    except OSError:
        return False
