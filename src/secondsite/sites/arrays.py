"""Read named arrays from an `.npz` or `.safetensors` file. Nothing is ever unpickled."""

import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from secondsite.errors import InputError, listed
from secondsite.tables.files import members, require_bytes, require_exists


@dataclass(frozen=True)
class Arrays:
    """The arrays in an open file. Each is loaded when it is asked for by name."""

    path: Path
    names: Sequence[str]
    _load: Callable[[str], np.ndarray]

    def find(self, *wanted: str) -> str | None:
        """Return the first of these names that the file has, in any letter case."""
        present = {name.casefold(): name for name in self.names}
        return next((present[w.casefold()] for w in wanted if w.casefold() in present), None)

    def require(self, *wanted: str) -> str:
        """Return the first of these names that the file has, and refuse a file with none."""
        if (name := self.find(*wanted)) is None:
            raise InputError(
                f"{self.path} has no array named {' or '.join(wanted[:3])}; it has "
                f"{listed(self.names) or 'none'}. Save it under that name."
            )
        return name

    def __getitem__(self, name: str) -> np.ndarray:
        try:
            return np.asarray(self._load(name))
        except (
            ValueError,
            TypeError,
            EOFError,
            MemoryError,
            zipfile.BadZipFile,
            zlib.error,
        ) as error:
            if "pickle" in str(error):
                raise InputError(
                    f"{self.path}: {name} holds Python objects, which need pickle and are never "
                    "loaded. Save it as numbers or text, for example with .astype(str)."
                ) from None
            raise InputError(
                f"{self.path}: {name} cannot be read ({str(error)[:100]}). Save it as float32."
            ) from None


@contextmanager
def open_arrays(path: Path) -> Iterator[Arrays]:
    """Open a file of arrays. Its content decides the format, whatever its suffix."""
    require_exists(path)
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give an .npz or .safetensors file of arrays.")
    with path.open("rb") as file:
        zipped = file.read(2) == b"PK"
    if zipped:
        with members(path, suffix="") as inside:
            if not all(member.name.endswith(".npy") for member in inside):
                raise _not_arrays(path)
        with np.load(path, allow_pickle=False) as archive:
            yield Arrays(path, archive.files, archive.__getitem__)
        return
    require_bytes(path, path.stat().st_size)
    try:
        tensors = safe_open(path, framework="numpy")
    except SafetensorError:
        raise _not_arrays(path) from None
    with tensors:
        yield Arrays(path, tensors.keys(), tensors.get_tensor)


def _not_arrays(path: Path) -> InputError:
    return InputError(
        f"{path} is damaged, or is not an .npz or .safetensors file. "
        "Copy it again, or save the arrays with numpy.savez."
    )
