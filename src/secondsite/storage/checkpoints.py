"""Keep finished work in files, so that an interrupted command resumes where it stopped.

`JobStore` holds the results of any long command. `unfinished_run` gives a run folder one, which
lasts until the run's results are written.
"""

import contextlib
import json
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from secondsite.errors import InputError, listed
from secondsite.notices import status
from secondsite.storage.model_file import ModelFile, read_model_file
from secondsite.storage.run_folder import STATE, UNFINISHED, is_unfinished, locked, require_free
from secondsite.storage.writing import remove_partial_files, write_files

LEAST_SECONDS = 2.0  # between two checkpoints within a visit
MOST_SHARE = 0.05  # writing those checkpoints may take at most this share of the time
_KEPT = ("epoch", "visit-*", "result-*")  # the names in an unfinished run's store


@dataclass(frozen=True)
class JobStore:
    """Results by name, each a file in `folder`. With no folder, nothing is kept."""

    folder: Path | None

    def get(self, name: str) -> ModelFile | None:
        """Return a result, or None if it is absent or damaged, since it can be made again."""
        if not (self.folder and (path := self.folder / f"{name}.safetensors").exists()):
            return None
        try:
            return read_model_file(path)
        except InputError:
            status(f"{path} is damaged, so that work is done again.")
            return None

    def found(self, names: Iterable[str]) -> dict[str, ModelFile]:
        """Return those of these results that are there."""
        return {name: result for name in names if (result := self.get(name))}

    def put(self, name: str, result: ModelFile) -> None:
        if self.folder:
            write_files({self.folder / f"{name}.safetensors": result.to_bytes()})

    def names(self, *patterns: str) -> list[str]:
        if not self.folder:
            return []
        return [path.stem for one in patterns for path in self.folder.glob(f"{one}.safetensors")]

    def remove(self, names: Iterable[str]) -> None:
        if self.folder:
            for name in names:
                (self.folder / f"{name}.safetensors").unlink(missing_ok=True)

    def save_visits(self, count: int, model: ModelFile, record: dict[str, Any]) -> None:
        """Keep a model after its first `count` visits, with what the report needs of them, in place
        of any earlier one. It is an ordinary model file."""
        plain = json.loads(json.dumps(record, default=vars))
        self.put(f"visit-{count}", replace(model, details=model.details | {"record": plain}))
        self.remove(set(self.names("visit-*")) - {f"visit-{count}"})

    def last_visits(self) -> tuple[int, ModelFile | None, dict[str, Any]]:
        """Return what `save_visits` was last given, or else 0 visits with no model."""
        counts = [name.removeprefix("visit-") for name in self.names("visit-*")]
        count = max((int(text) for text in counts if text.isdecimal()), default=0)
        if not (file := self.get(f"visit-{count}")):
            return 0, None, {}
        details = dict(file.details)
        return count, replace(file, details=details), details.pop("record")

    def epoch_file(self, tag: object) -> "EpochFile | None":
        """Return the place for the checkpoints within the visit that `tag` stands for."""
        return EpochFile(self, str(tag)) if self.folder else None


@dataclass
class EpochFile:
    """The latest checkpoint within a visit.

    `tag` identifies the visit and all that it depends on. A checkpoint with another tag is ignored.
    """

    store: JobStore
    tag: str
    _due: float = field(default_factory=lambda: time.monotonic() + LEAST_SECONDS)

    def read(self) -> ModelFile | None:
        """Return the checkpoint, or None if it is absent, damaged or from another visit."""
        file = self.store.get("epoch")
        return file if file and file.details.get("tag") == self.tag else None

    def write_if_due(self, content: Callable[[], ModelFile]) -> None:
        """Write a checkpoint if enough time has passed. Only then is `content` called."""
        if (start := time.monotonic()) >= self._due:
            file = content()
            self.store.put("epoch", replace(file, details=file.details | {"tag": self.tag}))
            self._due = start + max(LEAST_SECONDS, (time.monotonic() - start) / MOST_SHARE)


@contextlib.contextmanager
def claimed(out: Path | None, force: bool) -> Iterator[None]:
    """Hold the lock on any run folder, which must be free or have an unfinished run."""
    if out is None:
        yield
        return
    with locked(out):
        require_free(out, force or is_unfinished(out))
        yield


@contextlib.contextmanager
def unfinished_run(out: Path | None, identity: dict[str, Any], force: bool) -> Iterator[JobStore]:
    """Give the store of the run in the `claimed` folder `out`, and remove it if the block succeeds.

    `identity` holds everything that decides the run's result, by name. Only a run with the same
    identity resumes. Another is refused, unless `force` is set.
    """
    if out is None:
        yield JobStore(None)
        return
    store, state = JobStore(folder := out / UNFINISHED), folder / STATE
    if not _resumes(out, store, json.loads(json.dumps(identity)), force):
        state.unlink(missing_ok=True)
        require_free(out, force)
        store.remove(store.names(*_KEPT))
        write_files({state: json.dumps(identity).encode()})
    try:
        yield store
        state.unlink(missing_ok=True)
        store.remove(store.names(*_KEPT))
    finally:
        if not store.names(*_KEPT):  # which also leaves nothing of a run that failed at its start
            state.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                folder.rmdir()


def _resumes(out: Path, store: JobStore, identity: dict[str, Any], force: bool) -> bool:
    if not is_unfinished(out):
        return False
    for folder in (out, out / UNFINISHED, out / "figures", out / "tables"):
        remove_partial_files(folder)
    try:
        earlier = json.loads((out / UNFINISHED / STATE).read_bytes())
        changed = [key for key, value in identity.items() if earlier.get(key) != value]
    except (ValueError, AttributeError):
        status(f"{store.folder} is damaged, so the run starts again.")
        return False
    if changed and not force and store.names(*_KEPT):
        raise InputError(
            f"{out} holds an unfinished run with other {listed(changed)}. "
            "Give the same again to carry on, or add `force=True` to start afresh."
        )
    if not changed:
        status(f"Carrying on with the unfinished run in {out}.")
    return not changed
