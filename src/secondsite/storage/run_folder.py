"""The files of a run."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from secondsite.errors import InputError
from secondsite.storage.atomic import require_writable, write_files

MODEL, PREDICTIONS = "model.safetensors", "predictions.csv"
METRICS, REPORT = "metrics.json", "report.html"
UNFINISHED, STATE = (
    "unfinished",
    "state.json",
)  # a folder of checkpoints, and the file that lists them


def is_unfinished(folder: Path) -> bool:
    return (folder / UNFINISHED / STATE).exists()


def require_free(
    folder: Path,
    force: bool,
    fix: str = "Choose another --out, or add --force to overwrite it.",
    also: tuple[str, ...] = (),
) -> None:
    """Refuse a folder that cannot be written, or whose results would be overwritten."""
    require_writable(folder)
    taken = [
        name for name in (MODEL, PREDICTIONS, METRICS, REPORT, *also) if (folder / name).exists()
    ]
    if taken and not force:
        raise InputError(f"{folder} already holds a run ({taken[0]}). {fix}")
    if is_unfinished(folder) and not force:
        raise InputError(f"{folder} holds an unfinished training run. {fix}")


def write_run(folder: Path, files: Mapping[str, bytes | Iterable[bytes]], force: bool) -> None:
    """Write the files in order, then remove the figures and tables of a run that they replace."""
    # filelock is slow to import, and commands that only read a run do not need it.
    from secondsite.storage.folder_lock import locked

    with locked(folder):
        require_free(folder, force)  # again, since another run may have ended meanwhile
        if not force and (taken := [name for name in files if (folder / name).exists()]):
            raise InputError(f"{folder / taken[0]} exists. Choose another --out, or add --force.")
        earlier = map(str, read_metrics(folder).get("attachments", []))
        stale = [name for name in earlier if name not in files]
        write_files({folder / name: content for name, content in files.items()})
        for name in stale:
            if re.fullmatch(r"figures/\w+\.svg|tables/\w+\.csv", name):
                (folder / name).unlink(missing_ok=True)


def read_metrics(folder: Path) -> dict[str, Any]:
    """A finished run's metrics, or nothing if the folder holds none that can be read."""
    try:
        metrics = json.loads((folder / METRICS).read_bytes())
    except (OSError, ValueError):
        return {}
    return metrics if isinstance(metrics, dict) and "format_version" in metrics else {}


def model_path(path: Path) -> Path:
    """A model is named by its file or by its run folder."""
    return path / MODEL if path.is_dir() else path
