"""Keep checkpoints in a run folder's `unfinished/`, so that an interrupted command can resume."""

import contextlib
import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from secondsite.errors import InputError, listed
from secondsite.notices import status
from secondsite.storage.atomic import remove_partial_files, write_files
from secondsite.storage.model_file import ModelFile, read_model_file
from secondsite.storage.run_folder import STATE, UNFINISHED, is_unfinished, require_free

EPOCH, VISITS = "epoch.safetensors", "visit-*.safetensors"
RESULTS = "result-*.safetensors"  # of the separate training runs of a cross-validation
LEAST_SECONDS = 2.0  # between two checkpoints within a visit
MOST_SHARE = 0.05  # writing those checkpoints may take at most this share of the time


@dataclass
class EpochFile:
    """The file that holds the latest checkpoint within a visit.

    `tag` identifies the visit and all that it depends on. A checkpoint with another tag is ignored.
    """

    path: Path
    tag: str
    _due: float = field(default_factory=lambda: time.monotonic() + LEAST_SECONDS)

    def read(self) -> ModelFile | None:
        """Return the checkpoint, or None if it is absent, damaged or from another visit."""
        if not self.path.exists():
            return None
        try:
            file = read_model_file(self.path)
        except InputError:
            status(f"{self.path} is damaged, so its visit starts again.")
            return None
        return file if file.details.get("tag") == self.tag else None

    def write_if_due(self, content: Callable[[], ModelFile]) -> None:
        """Write a checkpoint if enough time has passed. Only then is `content` called."""
        if (start := time.monotonic()) >= self._due:
            file = content()
            tagged = replace(file, details=file.details | {"tag": self.tag})
            write_files({self.path: tagged.to_bytes()})
            self._due = start + max(LEAST_SECONDS, (time.monotonic() - start) / MOST_SHARE)


@dataclass(frozen=True)
class VisitCheckpoint:
    """The state of a run after a finished visit."""

    visits: int  # done so far
    model: ModelFile
    record: dict[str, Any]  # what the report needs of those visits


@dataclass(frozen=True)
class Checkpoints:
    """The checkpoints of one run, whose folder is `out`.

    `identity` holds everything that decides the run's result, by name. A run resumes only from
    checkpoints that were written with the same identity.
    """

    out: Path
    identity: dict[str, Any]

    @property
    def folder(self) -> Path:
        return self.out / UNFINISHED

    def resume_or_start(self, force: bool) -> VisitCheckpoint | None:
        """Return the last finished visit of the same run, or None if it must start from scratch.

        A different run in the folder is refused, unless `force` is set. The caller must hold the
        lock on `out`.
        """
        if is_unfinished(self.out):
            for folder in (self.out, self.folder, self.out / "figures", self.out / "tables"):
                remove_partial_files(folder)
            try:
                changed, done = self._read()
            except (ValueError, LookupError, TypeError, AttributeError):
                status(f"{self.folder} is damaged, so the run starts again.")
            else:
                if not changed:
                    status(f"Carrying on with the unfinished run in {self.out}.")
                    return done
                if not force and self._checkpoints():
                    raise InputError(
                        f"{self.out} holds an unfinished run with other {listed(changed)}. "
                        "Give the same again to carry on, or add --force to start afresh."
                    )
        (self.folder / STATE).unlink(missing_ok=True)
        require_free(self.out, force)
        for path in self._checkpoints():
            path.unlink()
        write_files({self.folder / STATE: self._state(0, {})})
        return None

    def _read(self) -> tuple[list[str], VisitCheckpoint | None]:
        """Return the keys of `identity` that have changed and, if none has, the last checkpoint."""
        state, ours = json.loads((self.folder / STATE).read_bytes()), json.loads(self._state(0, {}))
        changed = [
            key for key, own in ours["identity"].items() if state["identity"].get(key) != own
        ]
        if changed or not (visits := state["visits"]):
            return changed, None
        return [], VisitCheckpoint(visits, read_model_file(self._model(visits)), state["record"])

    def epoch_file(self, visit: int) -> EpochFile:
        """Return the file for the checkpoints within one visit."""
        return EpochFile(self.folder / EPOCH, str(visit))

    def result_file(self, name: str) -> Path:
        """Return the file for the result of one among several training runs."""
        return self.folder / RESULTS.replace("*", name)

    def save_visit(self, done: VisitCheckpoint) -> None:
        """Save the checkpoint of a finished visit, and remove any earlier one."""
        model, state = done.model.to_bytes(), self._state(done.visits, done.record)
        write_files({self._model(done.visits): model, self.folder / STATE: state})
        for path in set(self.folder.glob(VISITS)) - {self._model(done.visits)}:
            path.unlink()

    def remove(self) -> None:
        """Remove every checkpoint, once the run's results are written."""
        for path in (self.folder / STATE, *self._checkpoints()):
            path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self.folder.rmdir()

    def remove_if_empty(self) -> None:
        """Remove `unfinished/` if the run failed before its first checkpoint."""
        if not self._checkpoints():
            self.remove()

    def _checkpoints(self) -> list[Path]:
        return [path for kind in (EPOCH, VISITS, RESULTS) for path in self.folder.glob(kind)]

    def _model(self, visits: int) -> Path:
        return self.folder / f"visit-{visits}.safetensors"

    def _state(self, visits: int, record: dict[str, Any]) -> bytes:
        state = {"identity": self.identity, "visits": visits, "record": record}
        return json.dumps(state, default=vars).encode()
