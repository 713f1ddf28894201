"""The kinds of model, and the one way to load any of them.

A kind's module is imported only when it is needed, since some need torch or an extra.
"""

from pathlib import Path
from pkgutil import resolve_name
from typing import TypeVar

from secondsite.errors import InputError, listed
from secondsite.learners.abilities import PhotoEncoder
from secondsite.learners.base import Model, Predictor, Trainable
from secondsite.storage import run_folder
from secondsite.storage.model_file import ModelFile, damaged, read_model_file

KINDS = {
    "twin": "secondsite.learners.twin.model:Twin",
    "regression": "secondsite.learners.regression.model:Regression",
    "trees": "secondsite.learners.trees.model:Committee",
    "images": "secondsite.learners.images.model:Classifier",
    "head": "secondsite.learners.linear_head:LinearHeadModel",
}
PHOTO_ENCODER = "secondsite.learners.images.state:ImageState"

M = TypeVar("M", bound=Model)


def model_class(kind: str) -> type[Model]:
    """Import and return the class of a kind of model."""
    if kind not in KINDS:
        raise InputError(f"There is no model of kind {kind!r}. The kinds are {listed(KINDS)}.")
    return resolve_name(KINDS[kind])


def trainable_class(kind: str) -> type[Trainable]:
    """Return the class of a kind of model that can be trained."""
    if not issubclass(found := model_class(kind), Trainable):
        raise InputError(f"A model of kind {kind!r} cannot be trained. Choose another kind.")
    return found


def photo_encoder_class() -> type[PhotoEncoder]:
    """Import and return the class through which a model of visits reads photographs."""
    return resolve_name(PHOTO_ENCODER)


def device_for(kind: type[Predictor], device: str) -> str:
    """Return the device on which this kind runs when the user asks for `device`."""
    if not kind.uses_torch:
        return "cpu"
    from secondsite.training.devices import choose_device  # it imports torch

    return str(choose_device(device, prefers_mps=kind.prefers_mps))


def load(path: Path, device: str) -> Model:
    """Load a model of any kind from its file or its run folder."""
    file = read_model_file(path := run_folder.model_path(path))
    if file.kind not in KINDS:
        raise InputError(
            f"{path} holds a model of kind {file.kind!r}, which this version does not know. "
            "Upgrade secondsite."
        )
    return from_file(model_class(file.kind), file, path, device)


def load_as(kind: type[M], path: Path, device: str) -> M:
    """Load a model for a command that only one kind can serve."""
    path = run_folder.model_path(path)
    return from_file(kind, read_model_file(path), path, device)


def from_file(kind: type[M], file: ModelFile, source: Path | str, device: str) -> M:
    """Build a model from a file that has been read. Errors name that file as `source`."""
    if file.kind != kind.kind:
        how = f" `secondsite train {kind.kind}` makes one." if issubclass(kind, Trainable) else ""
        raise InputError(
            f"{source} holds a model of kind {file.kind!r}, where {kind.description} is "
            f"needed.{how}"
        )
    device = device_for(kind, device)
    try:
        if not file.is_finite():
            raise ValueError("it holds NaN or infinity")
        return kind.from_file(file, device)
    except (
        ValueError,
        RuntimeError,
        LookupError,
        TypeError,
        AttributeError,
        AssertionError,
    ) as error:
        raise damaged(source, error) from None
