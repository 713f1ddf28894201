"""Read a site from an `.npz` or `.safetensors` file of features, with a row for each image or
patient. Nothing is ever unpickled."""

import hashlib
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl
from safetensors import SafetensorError, safe_open

from secondsite.errors import InputError, listed
from secondsite.metrics.sample import Outcome
from secondsite.pruning.heads import feature_array, label_matrix, row_slices
from secondsite.sites import splits
from secondsite.sites.site import MIN_DISTINCT_VALUES, START, SingleRows, equal_pairs, value_hashes
from secondsite.tables.files import members, require_bytes, require_exists
from secondsite.tables.names import PATIENT_NAMES
from secondsite.tables.table import Table

FEATURE_NAMES = ("features", "Z", "X", "embeddings")
LABEL_NAMES = ("labels", "label", "y")


@dataclass(frozen=True)
class Arrays:
    """The arrays in an open file. Each is loaded when it is asked for by name."""

    path: Path
    names: Sequence[str]
    _load: Callable[[str], np.ndarray]

    def find(self, *wanted: str) -> str | None:
        """Return the first of these names that the file has, in any letter case."""
        present = {name.casefold(): name for name in self.names}
        return next((present[w.casefold()] for w in wanted if w.casefold() in present), None)

    def require(self, *wanted: str) -> str:
        """Return the first of these names that the file has, and refuse a file with none."""
        if (name := self.find(*wanted)) is None:
            raise InputError(
                f"{self.path} has no array named {' or '.join(wanted[:3])}; it has "
                f"{listed(self.names) or 'none'}. Save it under that name."
            )
        return name

    def __getitem__(self, name: str) -> np.ndarray:
        try:
            return np.asarray(self._load(name))
        except (
            ValueError,
            TypeError,
            EOFError,
            MemoryError,
            zipfile.BadZipFile,
            zlib.error,
        ) as error:
            if "pickle" in str(error):
                raise InputError(
                    f"{self.path}: {name} holds Python objects, which need pickle and are never "
                    "loaded. Save it as numbers or text, for example with .astype(str)."
                ) from None
            raise InputError(
                f"{self.path}: {name} cannot be read ({str(error)[:100]}). Save it as float32."
            ) from None


@contextmanager
def open_arrays(path: Path) -> Iterator[Arrays]:
    """Open a file of arrays. Its content decides the format, whatever its suffix."""
    require_exists(path)
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give an .npz or .safetensors file of arrays.")
    with path.open("rb") as file:
        zipped = file.read(2) == b"PK"
    if zipped:
        with members(path, suffix="") as inside:
            if not all(member.name.endswith(".npy") for member in inside):
                raise _not_arrays(path)
        with np.load(path, allow_pickle=False) as archive:
            yield Arrays(path, archive.files, archive.__getitem__)
        return
    require_bytes(path, path.stat().st_size)
    try:
        tensors = safe_open(path, framework="numpy")
    except SafetensorError:
        raise _not_arrays(path) from None
    with tensors:
        yield Arrays(path, tensors.keys(), tensors.get_tensor)


def _not_arrays(path: Path) -> InputError:
    return InputError(
        f"{path} is damaged, or is not an .npz or .safetensors file. "
        "Copy it again, or save the arrays with numpy.savez."
    )


@dataclass(frozen=True)
class FeatureRows(SingleRows):
    """N rows of L features, which any backbone may have produced, with their K labels."""

    unit = "row"

    ids: pl.Series  # (N,) text
    patients: pl.Series  # (N,) text
    features: np.ndarray  # (N, L)
    labels: np.ndarray  # (N, K) NaN if the site has none
    groups: pl.DataFrame  # (N, columns for subgroups), or empty

    def digest(self) -> str:
        digest = hashlib.sha256(np.nan_to_num(self.labels, nan=-1).astype("i1").tobytes())
        digest.update(np.ascontiguousarray(self.features, "<f4").data)
        return digest.hexdigest()

    def shared_with(self, other: Self) -> np.ndarray:
        pairs = equal_pairs(self._hashes(), other._hashes())
        varied = [len(np.unique(self.features[row])) >= MIN_DISTINCT_VALUES for row in pairs[:, 0]]
        return pairs[np.array(varied, bool)]

    def _hashes(self) -> np.ndarray:
        places = np.arange(self.features.shape[1], dtype=np.uint64)
        blocks = (self.features[rows].astype(np.float32) for rows in row_slices(self.features))
        return np.concatenate([value_hashes(places, block).sum(1) for block in blocks])


def features_path(source: object) -> Path:
    """Return the path of a file of features, and refuse a source that is not a path."""
    if not isinstance(source, str | PathLike):
        raise InputError(
            "A model that is a bare head takes .npz or .safetensors files as its sites. "
            f"Give the path of one, not a value of type {type(source).__name__}."
        )
    return Path(source)


def has_several_labels(source: object) -> bool:
    """Return whether the file's labels have several columns.

    This tells a head with independent labels from one that chooses a single class.
    """
    with open_arrays(features_path(source)) as arrays:
        name = arrays.find(*(n + suffix for suffix in _suffixes(arrays) for n in LABEL_NAMES))
        return name is not None and arrays[name].shape[1:] > (1,)


def read_features(
    path: Path, outcome: Outcome, classes: np.ndarray, by: Sequence[str]
) -> tuple[FeatureRows, np.ndarray | None]:
    """Read a file of features, and return its rows with the file's own split, if it has one.

    A file gives its split as an array `split`, or in names such as `Z_train` and `Z_test`. `by`
    names the arrays that form subgroups.
    """
    with open_arrays(path) as arrays:
        suffixes = _suffixes(arrays)
        parts = [arrays[arrays.require(*(n + s for n in FEATURE_NAMES))] for s in suffixes]
        if len({part.shape[1:] for part in parts}) > 1:
            raise InputError(f"{path}: the parts have features of different widths. Check them.")
        features = feature_array(parts[0] if len(parts) == 1 else np.concatenate(parts), path.name)

        def column(*names: str, needed: bool = False) -> np.ndarray | None:
            """Return the array with one of these names, joined over the parts of the split."""
            if not (needed or any(arrays.find(n + s) for n in names for s in suffixes)):
                return None
            found = [arrays.require(*(name + suffix for name in names)) for suffix in suffixes]
            chunks = [arrays[name] for name in found]
            for name, chunk, part in zip(found, chunks, parts, strict=True):
                if chunk.shape[:1] != part.shape[:1] or chunk.shape[1:] != chunks[0].shape[1:]:
                    raise InputError(
                        f"{path}: {name} has shape {chunk.shape}, but there are {len(part):,} rows "
                        "of features. Give it one entry for each."
                    )
            return np.concatenate(chunks)

        raw, ids, patients = (
            column(*LABEL_NAMES),
            column("id", "ids"),
            column("patients", *PATIENT_NAMES),
        )
        split, groups = column("split"), {n: column(n, needed=True) for n in by if n != START}
        if START in by:
            start = column("start")
            start = np.full(len(features), np.nan) if start is None else start
            groups[START] = np.datetime_as_string(start) if start.dtype.kind == "M" else start

    labels = np.full((len(features), len(outcome.names)), np.nan, np.float32)
    if raw is not None:
        labels[:] = label_matrix(raw, len(features), outcome, classes, path.name)
    id_text = _text(path, "id", np.arange(len(features)) if ids is None else ids)
    if id_text.n_unique() < len(id_text):
        raise InputError(
            f"{path}: an id is repeated. Give each row its own; `patient` groups rows."
        )
    patient_text = id_text if patients is None else _text(path, "patient", patients)
    by_frame = pl.DataFrame({name: _flat(path, name, values) for name, values in groups.items()})
    rows = FeatureRows(id_text, patient_text, features, labels, by_frame.fill_nan(None))
    if suffixes != [""]:
        split = np.repeat([suffix[1:] for suffix in suffixes], [len(part) for part in parts])
    if split is None:
        return rows, None
    return rows, splits.given_split(str(path), patient_text, _text(path, "split", split))


def _suffixes(arrays: Arrays) -> list[str]:
    """Return the endings of the arrays' names, such as `_train` and `_test`, or one empty one."""
    found = [
        f"_{p}" for p in splits.PART_NAMES if arrays.find(*(f"{n}_{p}" for n in FEATURE_NAMES))
    ]
    if found and arrays.find(*FEATURE_NAMES):
        raise InputError(
            f"{arrays.path} has features both with and without a part in their name. "
            "Add _train to the names of the training arrays."
        )
    return found or [""]


def _flat(path: Path, name: str, values: np.ndarray | None) -> pl.Series:
    """Return an array with one value for each row as a column."""
    if values is None or values.size != len(values) or values.dtype.kind not in "fiubUS":
        raise InputError(f"{path}: {name} must hold one number or text for each row.")
    values = values.ravel()
    return pl.Series(name, values.astype(str) if values.dtype.kind == "S" else values)


def _text(path: Path, name: str, values: np.ndarray) -> pl.Series:
    """Return ids or names as text, in which the number 7.0 becomes "7"."""
    if values.dtype.kind == "f" and np.isnan(values).any():
        raise InputError(f"{path}: {name} holds NaN. Fill it in or remove those rows.")
    cells = _flat(path, name, values).alias(name)
    if name in ("id", "patient"):  # which are refused if they were rounded
        Table(str(path), cells.to_frame(), np.arange(len(cells))).ids(name)
    text = cells.cast(pl.String)
    return text.str.strip_suffix(".0") if values.dtype.kind == "f" else text
