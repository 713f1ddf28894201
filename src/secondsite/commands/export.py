"""The command `export`."""

from dataclasses import dataclass
from pathlib import Path

from secondsite.arguments import ModelSource, Place, checked
from secondsite.errors import ONNX_MODULES, InputError, require_extra
from secondsite.learners.abilities import Exportable
from secondsite.learners.equations.file import equation_as_toml
from secondsite.learners.equations.from_model import equation_of
from secondsite.learners.registry import load, name_of
from secondsite.notices import keep_notices
from secondsite.report.calculator import calculator, risk_of
from secondsite.storage.writing import (
    HTML,
    ONNX,
    TOML,
    require_named,
    require_replaceable,
    write_files,
)


@dataclass(frozen=True)
class Export:
    """A file that `export` has written.

    Attributes:
        path: Where the file is.
        description: Its input and its output. For ONNX, that is the file's metadata.
        largest_gap: The largest difference between ONNX Runtime's risks and the model's. It is 0
            for a calculator or an equation, which holds the model's own numbers.
    """

    path: Path
    description: dict[str, str]
    largest_gap: float


@checked
@keep_notices()
def export(model: ModelSource, out: Place, *, force: bool = False) -> Export:
    """Write a model as a calculator, as an equation or as ONNX.

    A calculator is one offline page, and an equation is a TOML file that every command takes as a
    model. Both are for a regression on a cohort, or for an equation. ONNX goes from raw values to
    calibrated risks, and for a twin of stays it computes one time step. It is written only if ONNX
    Runtime gives the same risks as the model.

    Args:
        model: The model's file or its run folder. In Python it may be a fitted learner or a run.
        out: The file to write, whose name ends in .html for a calculator, in .toml for an equation,
            or in .onnx.
        force: Whether to overwrite a file that exists.

    Returns:
        The file's path and description, and how closely it agrees with the model.
    """
    require_named(path := Path(out), ONNX, others=(HTML, TOML))
    if (suffix := path.suffix.lower()) not in (HTML, TOML):
        require_extra("onnx", *ONNX_MODULES)
    require_replaceable(path, None, force)
    loaded = load(model, "cpu").shareable()
    if suffix in (HTML, TOML):
        equation = equation_of(loaded)
        content = calculator(equation) if suffix == HTML else equation_as_toml(equation).encode()
        write_files({path: content})
        description = {"input": ", ".join(equation.variables), "output": risk_of(equation)}
        return Export(path, description, 0.0)
    if not isinstance(loaded, Exportable):
        raise InputError(
            f"{name_of(model)} is {loaded.description}, which cannot be exported as ONNX. "
            "A regression, trees, a twin or an image model can."
        )
    file = loaded.to_onnx()
    write_files({path: file.content})
    return Export(path, file.description, file.largest_gap)
