"""The command `export`."""

from dataclasses import dataclass
from pathlib import Path

from secondsite.arguments import ModelSource, Place, checked
from secondsite.errors import ONNX_MODULES, InputError, require_extra
from secondsite.learners.abilities import Exportable
from secondsite.learners.registry import load, name_of
from secondsite.notices import keep_notices
from secondsite.storage.writing import ONNX, require_named, require_replaceable, write_files


@dataclass(frozen=True)
class Export:
    """An ONNX file that has been written and checked.

    Attributes:
        path: Where the file is.
        description: Its input, preprocessing and output, as in the file's metadata.
        largest_gap: The largest difference between ONNX Runtime's risks and the model's.
    """

    path: Path
    description: dict[str, str]
    largest_gap: float


@checked
@keep_notices()
def export(model: ModelSource, out: Place, *, force: bool = False) -> Export:
    """Write a model as ONNX.

    The file goes from raw values to calibrated risks. For a twin of stays, it computes one time
    step. Nothing is written unless ONNX Runtime gives the same risks as the model.

    Args:
        model: The model's file or its run folder. In Python it may be a fitted learner or a run.
        out: The file to write, whose name ends in .onnx.
        force: Whether to overwrite a file that exists.

    Returns:
        The file's path and description, and how closely it agrees with the model.
    """
    require_named(path := Path(out), ONNX)
    require_extra("onnx", *ONNX_MODULES)
    require_replaceable(path, None, force)
    loaded = load(model, "cpu").shareable()
    if not isinstance(loaded, Exportable):
        raise InputError(
            f"{name_of(model)} is {loaded.description}, which cannot be exported. "
            "A regression, trees, a twin or an image model can."
        )
    file = loaded.to_onnx()
    write_files({path: file.content})
    return Export(path, file.description, file.largest_gap)
