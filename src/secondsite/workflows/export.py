"""`export`."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from secondsite.errors import InputError
from secondsite.extras import require_extra
from secondsite.models.base import load_model
from secondsite.notices import keep_notices
from secondsite.runs.sources import Place
from secondsite.storage import run_folder
from secondsite.storage.atomic import require_replaceable, write_files
from secondsite.storage.model_file import IMAGES, TWIN, read_model_file

ONNX_MODULES = ("onnx", "onnxscript", "onnxruntime")


@dataclass(frozen=True)
class Export:
    path: Path
    description: dict[str, str]  # its input, preprocessing and output, as in the file's metadata
    largest_gap: float  # between ONNX Runtime's risks and the model's


@keep_notices()
def export(model: Place, out: Place, *, force: bool = False) -> Export:
    """Write an image model, or a twin's live step, as ONNX. ONNX Runtime must agree with it."""
    require_extra("onnx", *ONNX_MODULES)
    path, source = Path(out), run_folder.model_path(Path(model))
    require_replaceable(path, None, force)
    kind = read_model_file(source).kind
    if kind not in (IMAGES, TWIN):
        raise InputError(f"{source} is a bare head. Only twins and image models are exported.")
    exporter = import_module(f"secondsite.models.{'images' if kind == IMAGES else 'twin'}.export")
    loaded = load_model(source, (), None, "cpu")
    content, gap = exporter.to_onnx(loaded)
    write_files({path: content})
    return Export(path, exporter.description(loaded), gap)
