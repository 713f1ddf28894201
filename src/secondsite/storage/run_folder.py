"""Name, write and read the files in a run's folder, and allow one run at a time in it."""

import contextlib
import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from secondsite.arguments import Place
from secondsite.errors import InputError
from secondsite.notices import notice
from secondsite.storage.writing import require_writable, write_files

MODEL, PREDICTIONS = "model.safetensors", "predictions.csv"
METRICS, REPORT, MANUSCRIPT = "metrics.json", "report.html", "report.docx"
AGAINST = "against.csv"  # the predictions of a second learner
HISTORY = "history.parquet"  # the rows that `monitor` has been given
UNFINISHED = "unfinished"  # the folder of an unfinished run's checkpoints
STATE = "state.json"  # the file in that folder that says how far the run has come
# The files that metrics.json may list for the next run to remove. No other name in it is obeyed.
ATTACHMENT = re.compile(
    r"figures/\w+\.svg|(tables/\w+|contributions|against(_\d\w*)?|patch-scores)\.csv|patients\.html"
    r"|equation\.toml|sites/\w+\.(toml|safetensors)"
)

LOCK = ".secondsite.lock"
_SEAL = 64  # bytes of a SHA-256 in hexadecimal
_held: ContextVar[frozenset[Path]] = ContextVar("held", default=frozenset())


def is_unfinished(folder: Path) -> bool:
    return (folder / UNFINISHED / STATE).exists()


def require_free(
    folder: Path,
    force: bool,
    fix: str = "Choose another `out`, or add `force=True` to overwrite it.",
    also: tuple[str, ...] = (),
) -> None:
    """Refuse a folder that cannot be written, or whose results would be overwritten.

    Args:
        folder: The run folder, which need not exist yet.
        force: Whether a finished or unfinished run there may be overwritten.
        fix: The sentence of advice that ends the error.
        also: Further file names that show that the folder holds a run.
    """
    require_writable(folder)
    taken = [
        name for name in (MODEL, PREDICTIONS, METRICS, REPORT, *also) if (folder / name).exists()
    ]
    if taken and not force:
        raise InputError(f"{folder} already holds a run ({taken[0]}). {fix}")
    if is_unfinished(folder) and not force:
        raise InputError(f"{folder} holds an unfinished training run. {fix}")


def free_folder(out: Place | None, force: bool, also: tuple[str, ...] = ()) -> Path | None:
    """Return the folder that a command was given, if any, once `require_free` has passed it."""
    if out is None:
        return None
    require_free(Path(out), force, also=also)
    return Path(out)


def write_run(
    folder: Path,
    files: Mapping[str, bytes | Iterable[bytes]],
    force: bool,
    supersedes: Iterable[str] = (),
) -> None:
    """Write a run's files in order, then remove what an earlier run has left.

    That is its attachments, its manuscript and the files in `supersedes`, unless they were just
    replaced. A manuscript that the user has written or edited is never lost.
    """
    with locked(folder):
        require_free(folder, force)  # again, since another run may have ended meanwhile
        if not force and (taken := [name for name in files if (folder / name).exists()]):
            raise InputError(
                f"{folder / taken[0]} exists. Choose another `out`, or add `force=True`."
            )
        earlier = map(str, read_metrics(folder).get("attachments", []))
        stale = {*filter(ATTACHMENT.fullmatch, earlier), *supersedes} - set(files)
        kept, remark, manuscript = {}, "", folder / MANUSCRIPT
        if manuscript.is_file():
            content = manuscript.read_bytes()
            if force and _is_sealed(content):
                stale |= {MANUSCRIPT} - set(files)
            elif MANUSCRIPT in files:
                names = (f"report-edited-{number}.docx" for number in itertools.count(1))
                copy = next(name for name in names if not (folder / name).exists())
                kept, remark = {copy: content}, f"had been edited, so it is kept as {copy}"
            else:
                remark = "is left as it was, and does not describe this run"
        write_files({folder / name: content for name, content in {**kept, **files}.items()})
        for name in stale:
            (folder / name).unlink(missing_ok=True)
        if remark:
            notice(f"The folder's {MANUSCRIPT} {remark}.")


def sealed(archive: bytes) -> bytes:
    """Return a ZIP archive with its own SHA-256 as its comment, by which an edit can be told."""
    body = archive[:-2] + _SEAL.to_bytes(2, "little")  # it ends with the length of its comment
    return body + hashlib.sha256(body).hexdigest().encode()


def _is_sealed(content: bytes) -> bool:
    return content == sealed(content[:-_SEAL])


def read_metrics(folder: Path) -> dict[str, Any]:
    """Return a finished run's metrics, or an empty dict if the folder has none to read."""
    try:
        metrics = json.loads((folder / METRICS).read_bytes())
    except (OSError, ValueError):
        return {}
    return metrics if isinstance(metrics, dict) and "format_version" in metrics else {}


def model_path(path: Path) -> Path:
    """Return the model's file, given either that file or its run folder."""
    return path / MODEL if path.is_dir() else path


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder's lock for a `with` block, or raise `InputError` if another run holds it.

    The operating system frees a killed process's lock. Calls for the same folder may be nested. A
    folder that had to be made for the lock is removed afterwards if it is still empty.
    """
    if (place := folder.resolve()) in _held.get():
        yield
        return
    from filelock import FileLock, Timeout  # slow to import, and only writing needs it

    require_writable(folder)
    made, lock = [p for p in (place, *place.parents) if not p.exists()], FileLock(place / LOCK)
    place.mkdir(parents=True, exist_ok=True)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"Another run is writing to {folder}. Wait for it to end, or choose another `out`."
        ) from None
    before = _held.set(_held.get() | {place})
    try:
        yield
    finally:
        _held.reset(before)
        with contextlib.suppress(OSError):
            (place / LOCK).unlink()
        lock.release()
        for path in made:
            with contextlib.suppress(OSError):
                path.rmdir()
