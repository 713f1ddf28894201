"""`model.safetensors`: tensors, and JSON in the metadata. No pickle, no code, no patient rows."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from secondsite.data.files import require_exists
from secondsite.errors import InputError
from secondsite.version import __version__

FORMAT_VERSION = 1
IMAGES, TWIN = "images", "twin"  # kinds of model


@dataclass(frozen=True)
class ModelFile:
    kind: str
    tensors: dict[str, np.ndarray]
    details: dict[str, Any]  # anything that JSON can hold

    def to_bytes(self) -> bytes:
        """The same model gives the same bytes."""
        fields = {"format_version": FORMAT_VERSION, "secondsite": __version__, "kind": self.kind}
        fields |= {"details": self.details, "checksum": self.checksum()}
        metadata = {key: json.dumps(value, allow_nan=False) for key, value in fields.items()}
        content = save({k: np.ascontiguousarray(v) for k, v in self.tensors.items()}, metadata)
        end = 8 + int.from_bytes(content[:8], "little")
        # The library writes its header in a random order.
        header = json.dumps(json.loads(content[8:end]), sort_keys=True, separators=(",", ":"))
        padded = header.encode() + b" " * (-len(header) % 8)
        return len(padded).to_bytes(8, "little") + padded + content[end:]

    def group(self, name: str) -> dict[str, np.ndarray]:
        """The tensors `name.*`, under the rest of their names."""
        inside = {key: own for key, own in self.tensors.items() if key.startswith(f"{name}.")}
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
    require_exists(path)
    try:
        with safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            _require_known_format(path, metadata)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        model = ModelFile(json.loads(metadata["kind"]), tensors, json.loads(metadata["details"]))
        whole = model.checksum() == json.loads(metadata["checksum"])
    except InputError:
        raise
    except (SafetensorError, OSError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise damaged(path, error) from None
    if not whole:
        raise damaged(path, "its checksum does not match")
    if not isinstance(model.kind, str) or not isinstance(model.details, dict):
        raise damaged(path, "it does not say what it holds")
    return model


def is_model_file(path: Path) -> bool:
    """Whether a file says that it is one of ours."""
    require_exists(path)
    try:
        with safe_open(path, framework="numpy") as file:
            return "format_version" in (file.metadata() or {})
    except (SafetensorError, OSError):
        return False


def damaged(path: Path, error: object) -> InputError:
    cause = " ".join(str(error).split())
    return InputError(
        f"{path} is damaged, or is not a model file ({cause[:120]}). "
        "Copy model.safetensors from its run folder again."
    )


def _require_known_format(path: Path, metadata: dict[str, str]) -> None:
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
