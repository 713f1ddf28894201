"""List the image files under a folder, and match them to the names in a label file."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path, PurePosixPath

from secondsite.errors import InputError
from secondsite.sites.photos.file_types import SUFFIXES, is_image
from secondsite.sites.photos.spelling import composed, entries_of, folded, on_disk, told_apart
from secondsite.tables.files import MAX_MEMBERS

MASK_FOLDER = "masks"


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
