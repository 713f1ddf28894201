"""Write and read `model.safetensors`, which holds tensors, and JSON in its metadata.

It holds no pickle, no code and no patient's row. Each kind of model stores some of these tensors:

- `weights.*`: a network, its head's mask of features, and the calibration of a twin's forecasts.
- `fisher.*`: the Fisher information, summed over the sites so far.
- `correction.*`: a twin's correction of effects.
- `images.*`: the image model through which a twin reads photographs, and its map to the state.
- `unpruned.*`: an image model's head before pruning, which `explain` uses.
- `sites.*`: each training site's mean features and their median distance, given 20 pictures.
- `probe`: the features that a user's backbone gives two fixed pictures, by which it is recognised.
- `weight`, `bias`, `mask`: a bare head.
- `parameters`, `covariance`: a regression's. Without its sums, the covariance between variables is
  approximate.
- `precision`, `information`, `variability`, `prior`, `left_at`: those sums, a chosen penalty's part
  of the precision, and the coefficients at which each site made its term.
- `N.feature`, `N.threshold` and the like: the trees of a committee's member N, node by node.
"""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load, save

from secondsite.errors import InputError
from secondsite.sites.records.levels import with_earlier_levels
from secondsite.tables.files import require_exists
from secondsite.tables.names import normalised
from secondsite.version import __version__

FORMAT_VERSION = 2
_LEVELS_IN_PARTS = "levels_in_parts"  # a file without this has each level as one text


@dataclass(frozen=True)
class ModelFile:
    """The content of a model file, for any kind of model."""

    kind: str
    tensors: dict[str, np.ndarray]
    details: dict[str, Any]  # anything that JSON can hold
    # The user's own code, by the name of its setting. It goes with the model only in memory.
    modules: dict[str, Any] = field(default_factory=dict, compare=False)
    why_not_stored: str = ""  # if the model itself is among those, and no file is to be written

    def to_bytes(self) -> bytes:
        """Return the file's bytes, which are always the same for the same model."""
        fields = {"format_version": FORMAT_VERSION, "secondsite": __version__, "kind": self.kind}
        fields |= {"details": self.details, "checksum": self.checksum(), _LEVELS_IN_PARTS: True}
        metadata = {key: json.dumps(value, allow_nan=False) for key, value in fields.items()}
        content = save({k: np.ascontiguousarray(v) for k, v in self.tensors.items()}, metadata)
        # The library writes its header in a random order.
        header = json.dumps(header_of(content), sort_keys=True, separators=(",", ":"))
        padded = header.encode() + b" " * (-len(header) % 8)
        return (
            len(padded).to_bytes(8, "little") + padded + memoryview(content)[_header_end(content) :]
        )

    def group(self, name: str) -> dict[str, np.ndarray]:
        """Return the tensors whose names start with `name.`, without that prefix."""
        inside = {key: value for key, value in self.tensors.items() if key.startswith(f"{name}.")}
        return {key.removeprefix(f"{name}."): tensor for key, tensor in inside.items()}

    def is_finite(self) -> bool:
        try:
            json.dumps(self.details, allow_nan=False)
        except ValueError:
            return False
        return all(np.isfinite(tensor).all() for tensor in self.tensors.values())

    def checksum(self) -> str:
        digest = hashlib.sha256(json.dumps([self.kind, self.details], sort_keys=True).encode())
        for name, tensor in sorted(self.tensors.items()):
            digest.update(json.dumps([name, tensor.dtype.name, tensor.shape or [1]]).encode())
            digest.update(tensor.tobytes())
        return digest.hexdigest()


def read_model_file(path: Path) -> ModelFile:
    """Read a model file, and refuse one that is damaged or of a later format."""
    require_exists(path)
    with _errors_as_damage(path), safe_open(path, framework="numpy") as file:
        metadata = file.metadata() or {}
        _require_known_format(path, metadata)
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        return _verified(metadata, tensors)


def parse_model_file(content: bytes, source: str) -> ModelFile:
    """Read a model file that came in a message. Errors name it as `source`."""
    with _errors_as_damage(source):
        tensors, metadata = load(content), header_of(content).get("__metadata__") or {}
        _require_known_format(source, metadata)
        return _verified(metadata, tensors)


def header_of(content: bytes) -> dict[str, Any]:
    """Return the header of a safetensors file: its metadata, and each tensor's type and shape."""
    return json.loads(content[8 : _header_end(content)])


def _header_end(content: bytes) -> int:
    return 8 + int.from_bytes(content[:8], "little")


def _verified(metadata: dict[str, str], tensors: dict[str, np.ndarray]) -> ModelFile:
    model = ModelFile(json.loads(metadata["kind"]), tensors, json.loads(metadata["details"]))
    if model.checksum() != json.loads(metadata["checksum"]):
        raise ValueError("its checksum does not match")
    if not isinstance(model.kind, str) or not isinstance(model.details, dict):
        raise ValueError("it does not say what it holds")
    details = normalised(model.details)  # as the names in any data are read
    is_current = _LEVELS_IN_PARTS in metadata
    return replace(model, details=details if is_current else with_earlier_levels(details))


@contextmanager
def _errors_as_damage(source: Path | str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (SafetensorError, OSError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise damaged(source, error) from None


def is_model_file(path: Path) -> bool:
    """Return whether a file's metadata says that secondsite wrote it."""
    require_exists(path)
    try:
        with safe_open(path, framework="numpy") as file:
            return "format_version" in (file.metadata() or {})
    except (SafetensorError, OSError):
        return False


def damaged(path: Path | str, error: object) -> InputError:
    """Return the error for a model file that cannot be used, with `error` as its cause."""
    cause = " ".join(str(error).split())
    return InputError(
        f"{path} is damaged, or is not a model file ({cause[:120]}). "
        "Copy model.safetensors from its run folder again."
    )


def _require_known_format(path: Path | str, metadata: dict[str, str]) -> None:
    if "format_version" not in metadata:
        raise InputError(
            f"{path} was not written by secondsite: it has no format_version. "
            "Name the model.safetensors of a run folder."
        )
    if (version := int(metadata["format_version"])) > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, which is newer than the {FORMAT_VERSION} that "
            f"secondsite {__version__} reads. Upgrade secondsite."
        )
    if version < 1:
        raise damaged(path, f"there is no format version {version}")
