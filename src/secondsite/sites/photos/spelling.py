"""Compare and show the names of files, whose accents a Mac stores apart from their letters."""

import os
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path

from secondsite.errors import listed

LONGEST_PATH = 4096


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
