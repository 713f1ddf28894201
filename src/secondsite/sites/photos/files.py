"""Find the image files under a folder, match them to names, and report those that are unusable.

No decoder is loaded here. Names are compared in one form, because a Mac stores an accent apart from
its letter.
"""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path, PurePosixPath

from secondsite.errors import InputError, listed
from secondsite.notices import exclude, notice, status
from secondsite.tables.files import MAX_MEMBERS

LONGEST_PATH = 4096

SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".dcm", ".dicom", ".bmp", ".ppm", ".webp")

MASK_FOLDER = "masks"

MANY_MISSING = 16  # if more images than this are listed and none is found, the folder is wrong


def composed(name: str) -> str:
    """Return a name in Unicode's composed form (NFC), which is that of a table's cells."""
    return unicodedata.normalize("NFC", name)


def folded(name: str) -> str:
    """Return a name in a form that ignores letter case and how accents are stored."""
    return composed(name).casefold()


def entries_of(folder: Path) -> dict[str, Path]:
    """Return what a folder holds by composed name, or nothing if it cannot be listed."""
    try:
        return {composed(path.name): path for path in folder.iterdir()}
    except (OSError, ValueError):
        return {}


def on_disk(path: Path, entries: Callable[[Path], dict[str, Path]] = entries_of) -> Path:
    """Return a path with its accents as the disk stores them. `entries` lists a folder."""
    if str(path).isascii() or os.path.lexists(path) or path.parent == path:
        return path
    folder = on_disk(path.parent, entries)
    return entries(folder).get(composed(path.name), folder / path.name)


def told_apart(paths: Sequence[Path]) -> str:
    """List paths for a message, from the folder where they part, so that no two look alike."""
    whole = [path.absolute() for path in paths]
    shared = os.path.commonpath(whole)
    names = [path.relative_to(shared).as_posix() for path in whole]
    alike = len(set(map(composed, names))) < len(names)
    return listed(map(ascii, names) if alike else names, longest=LONGEST_PATH)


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


def walk(folder: Path) -> Iterator[Path]:
    """Yield every file and folder under this one, following links and skipping hidden names."""

    def fail(error: OSError) -> None:
        raise error

    visited, count = set(), 0
    for place, folders, files in os.walk(folder, onerror=fail, followlinks=True):
        if (real := Path(place).resolve()) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        if (count := count + len(files)) > MAX_MEMBERS:
            raise InputError(
                f"{folder} holds over {MAX_MEMBERS:,} files, the limit. Split it into sites."
            )
        yield from (Path(place, n) for n in [*sorted(files), *folders] if not n.startswith("."))


def images_in(folder: Path) -> list[Path]:
    return [path for path in walk(folder) if is_image(path) and not path.is_dir()]


def _parts(name: str) -> tuple[str, ...]:
    """Split a path into parts that compare equal across systems, without an image's suffix."""
    path = PurePosixPath(folded(name).replace("\\", "/"))
    return (*path.parent.parts, path.stem if path.suffix in SUFFIXES else path.name)


class Finder:
    """Finds the image file that a name in a label file refers to.

    The name may lack the suffix, differ in letter case, or be the file's old path on another
    machine. Of several files that fit equally well, one that shares more folders with the label
    file is taken, because a published set may repeat its photographs in a folder for each task.
    """

    def __init__(self, folders: Sequence[Path]) -> None:
        self.names: dict[Path, str] = {}  # each file's path within its folder
        self._by_stem = defaultdict(list)
        self._entries = cache(entries_of)
        for folder in folders:
            for path in images_in(folder):
                inside = path.relative_to(folder)
                if MASK_FOLDER not in inside.parts and path not in self.names:
                    self.names[path] = composed(inside.as_posix())
                    self._by_stem[_parts(path.name)[0]].append(path)

    def find(self, name: str, beside: Path, where: str) -> Path | None:
        """Return the file with this name, or None.

        `beside` is the label file's folder. An ambiguous name is an error at `where`.
        """
        wanted = _parts(name)
        found = self._by_stem.get(wanted[-1], [])
        if len(found) > 1:
            found = self._closest(name, beside, found)
        if not found or len(wanted) > 1:
            elsewhere = on_disk(beside / name.replace("\\", "/"), self._entries)
            if os.path.isfile(elsewhere):  # noqa: PTH113
                return next((path for path in found if path.samefile(elsewhere)), elsewhere)
        if len(found) > 1:
            raise InputError(
                f"{where}: {name} could be {told_apart(found)}. Give its folder and suffix too, "
                "or name the right folder as images in a site.toml."
            )
        return found[0] if found and self._agrees(wanted, found[0]) else None

    def _closest(self, name: str, beside: Path, found: list[Path]) -> list[Path]:
        """Return those of the files with the right stem that match the name best."""
        wanted, suffix = _parts(name), Path(name).suffix.lower()

        def likeness(path: Path) -> tuple[int, ...]:
            exact = self.names[path] == name.replace("\\", "/")
            whole = _parts(self.names[path]) == wanted
            shared = sum(map(path.is_relative_to, [beside, *beside.parents]))
            return exact, self._agrees(wanted, path), whole, path.suffix.lower() == suffix, shared

        best = max(map(likeness, found))
        return [path for path in found if likeness(path) == best]

    def _agrees(self, wanted: tuple[str, ...], path: Path) -> bool:
        """Return whether two paths end in the same folders: train/1.jpg is not test/1.jpg."""
        pairs = zip(reversed(wanted), reversed(_parts(self.names[path])), strict=False)
        return all(one == other for one, other in pairs)


class UnusableImages(InputError):
    """Some images of a site cannot be used. The message names all of them."""


def report_faults(
    source: str, name: str, names: Sequence[str], faults: dict[int, str], skip: bool
) -> None:
    """Refuse a site that has unusable images or, with `skip`, say which are left out.

    Args:
        source: The site's path, which an error names.
        name: The site's name, which a notice gives.
        names: The id of each image.
        faults: The reason why each unusable image cannot be used, by its index in `names`.
        skip: Whether to go on without those images, provided that some others remain.
    """
    by_cause = defaultdict(list)
    for index, cause in faults.items():
        by_cause[cause].append(names[index])
    named = " ".join(f"{c[0].upper()}{c[1:]}: {', '.join(some)}." for c, some in by_cause.items())
    if len(faults) == len(names) > MANY_MISSING and list(by_cause) == ["missing"]:
        raise UnusableImages(
            f"{source}: all {len(names):,} images are missing, such as {names[0]}. "
            "Name their folder as images in a site.toml."
        )
    if faults and (not skip or len(faults) == len(names)):
        raise UnusableImages(
            f"{source}: {len(faults):,} of {len(names):,} image(s) cannot be used. {named} "
            "Replace or remove them, or set skip_unusable = true in a site.toml."
        )
    if faults:
        counts = "; ".join(f"{len(some):,} {cause}" for cause, some in by_cause.items())
        notice(f"{name}: {len(faults):,} image(s) are left out ({counts}).")
        for cause, some in by_cause.items():
            exclude(name, cause, len(some), "image")
        status(named if len(named) < 2000 else f"{named[:2000]}...")
