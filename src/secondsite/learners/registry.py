"""The one way to open a model of any kind: from its file, an equation, a fitted learner or a run.

A kind's module is imported only when it is needed, since some need torch or an extra.
"""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, TypeVar

from secondsite.arguments import HoldsModel, ModelSource
from secondsite.errors import InputError, is_out_of_memory
from secondsite.learners.base import Model, Predictor, Trainable
from secondsite.learners.options import LEARNERS, ScikitLearnOptions
from secondsite.storage import run_folder
from secondsite.storage.model_file import ModelFile, damaged, read_model_file

_UNNAMED = {  # the kinds of model that no learner of `LEARNERS` makes
    "head": "secondsite.learners.linear_head:LinearHeadModel",
    "equation": "secondsite.learners.equations.model:EquationModel",
    ScikitLearnOptions.kind: ScikitLearnOptions.model_path,
}

# What a kind raises when it is built from a file that is not sound.
_UNSOUND = ValueError, RuntimeError, LookupError, TypeError, AttributeError, AssertionError
M = TypeVar("M", bound=Model)


class NeedsModules(InputError):
    """A sound model file lacks the user's own code, which has to be given again."""


def device_for(kind: type[Predictor], device: str) -> str:
    """Return the device on which this kind runs when the user asks for `device`."""
    if not kind.uses_torch:
        return "cpu"
    from secondsite.training.devices import choose_device  # it imports torch

    return str(choose_device(device, prefers_mps=kind.prefers_mps))


def name_of(model: ModelSource) -> str:
    """Return what a message calls a model that the user has given."""
    if isinstance(model, HoldsModel):
        return f"The {type(model).__name__}"
    return str(run_folder.model_path(Path(model)))


def is_equation(model: object) -> bool:
    """Return whether a model is given as the path of an equation's TOML file."""
    return isinstance(model, str | PathLike) and Path(name_of(model)).suffix.lower() == ".toml"


def file_of(model: ModelSource, modules: Mapping[str, Any] | None = None) -> ModelFile:
    """Return the content of a model's file, with any of the user's `modules` beside it."""
    if isinstance(model, HoldsModel):
        file = model.model_file()
    elif is_equation(model):
        from secondsite.learners.equations.file import read_equation
        from secondsite.learners.equations.model import EquationModel

        file = EquationModel.of(read_equation(Path(model))).to_file()
    else:
        file = read_model_file(Path(name_of(model)))
    return replace(file, modules=file.modules | dict(modules or {}))


def load(model: ModelSource, device: str, modules: Mapping[str, Any] | None = None) -> Model:
    """Open a model of any kind. It is a copy, so a learner is not changed by what is done to it."""
    file, paths = file_of(model, modules), {k: v.model_path for k, v in LEARNERS.items()} | _UNNAMED
    if file.kind not in paths:
        raise InputError(
            f"{name_of(model)} holds a model of kind {file.kind!r}, which this version does not "
            "know. Upgrade secondsite."
        )
    return from_file(resolve_name(paths[file.kind]), file, name_of(model), device)


def load_as(
    kind: type[M], model: ModelSource, device: str, modules: Mapping[str, Any] | None = None
) -> M:
    """Open a model for a command that only one kind can serve."""
    return from_file(kind, file_of(model, modules), name_of(model), device)


def from_file(kind: type[M], file: ModelFile, source: Path | str, device: str) -> M:
    """Build a model from a file that has been read. Errors name that file as `source`."""
    if file.kind != kind.kind:
        how = f" `secondsite train {kind.kind}` makes one." if issubclass(kind, Trainable) else ""
        raise InputError(
            f"{source} holds a model of kind {file.kind!r}, where {kind.description} is "
            f"needed.{how * (kind.kind in LEARNERS)}"
        )
    device = device_for(kind, device)
    try:
        if not file.is_finite():
            raise ValueError("it holds NaN or infinity")
        return kind.from_file(file, device)
    except NeedsModules as error:
        raise NeedsModules(f"{source} {error}") from None
    except _UNSOUND as error:
        if is_out_of_memory(error):
            raise
        raise damaged(source, error) from None
