"""`export`."""

from dataclasses import dataclass
from pathlib import Path

from secondsite.errors import InputError
from secondsite.extras import require_extra
from secondsite.notices import keep_notices
from secondsite.storage.atomic import require_writable, write_files
from secondsite.workflows.models import load_classifier
from secondsite.workflows.sites import Place

ONNX_MODULES = ("onnx", "onnxscript", "onnxruntime")


@dataclass(frozen=True)
class Export:
    path: Path
    description: dict[str, str]  # its input, preprocessing and output, as in the file's metadata
    largest_gap: float  # between ONNX Runtime's risks and the model's


@keep_notices()
def export(model: Place, out: Place, *, force: bool = False) -> Export:
    """Write an image model as ONNX, once ONNX Runtime has given the same risks."""
    require_extra("onnx", *ONNX_MODULES)
    path = Path(out)
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give --out a file name, such as model.onnx.")
    require_writable(path.parent)
    if path.exists() and not force:
        raise InputError(f"{path} exists. Choose another --out, or add --force to overwrite it.")
    loaded = load_classifier(Path(model), "cpu")
    from secondsite.vision.export import description, to_onnx

    content, gap = to_onnx(loaded)
    write_files({path: content})
    return Export(path, description(loaded), gap)
