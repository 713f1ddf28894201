"""The files of a run."""

from collections.abc import Mapping
from pathlib import Path

from secondsite.errors import InputError
from secondsite.storage.atomic import require_writable, write_files

MODEL, PREDICTIONS = "model.safetensors", "predictions.csv"
METRICS, REPORT = "metrics.json", "report.html"


def require_free(
    folder: Path, force: bool, fix: str = "Choose another --out, or add --force to overwrite it."
) -> None:
    """Refuse a folder that cannot be written, or whose results would be overwritten."""
    require_writable(folder)
    taken = [name for name in (MODEL, PREDICTIONS, METRICS, REPORT) if (folder / name).exists()]
    if taken and not force:
        raise InputError(f"{folder} already holds a run ({taken[0]}). {fix}")


def write_run(folder: Path, files: Mapping[str, bytes], force: bool) -> None:
    require_free(folder, force)  # again, since another run may have ended meanwhile
    write_files({folder / name: content for name, content in files.items()})


def model_path(path: Path) -> Path:
    """A model is named by its file or by its run folder."""
    return path / MODEL if path.is_dir() else path
