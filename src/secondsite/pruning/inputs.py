"""Check features and labels, a slice of rows at a time, so that a memory map is never copied."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from secondsite.errors import InputError, listed
from secondsite.metrics.sample import Outcome
from secondsite.notices import notice
from secondsite.pruning.heads import Head, as_array

SLICE_CELLS = 2**21


@dataclass(frozen=True)
class LabelledFeatures:
    """Features with their labels and, optionally, their sites.

    `name` says in messages which data they are, such as "training" or "tune".
    """

    name: str
    features: np.ndarray  # (N, L) of any number type
    labels: np.ndarray  # (N, K) bool
    sites: np.ndarray | None = None  # (N,)


def row_slices(features: np.ndarray, cells: int = SLICE_CELLS) -> Iterator[slice]:
    """Yield slices of the rows that each hold about `cells` values."""
    rows = max(1, cells // features.shape[1])
    return (slice(start, start + rows) for start in range(0, max(len(features), 1), rows))


def masked_logits(head: Head, features: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the head's (N, K) logits, with the features outside `mask` set to zero."""
    return np.concatenate([head(features[rows] * mask) for rows in row_slices(features)])


def feature_array(features: Any, name: str) -> np.ndarray:
    """Return the features as an (N, L) array of finite numbers, without copying an array."""
    array = as_array(features)
    if array.dtype.kind not in "fiub":
        try:
            array = array.astype(np.float64)
        except (TypeError, ValueError):
            raise InputError(f"The {name} features are not a dense table of numbers.") from None
    if array.ndim != 2 or not array.size:
        raise InputError(f"The {name} features have shape {array.shape}. Give (rows, features).")
    for rows in row_slices(array):
        if not (finite := np.isfinite(array[rows])).all():
            row, column = np.argwhere(~finite)[0]
            raise InputError(
                f"The {name} features hold {array[rows][row, column]} at row {rows.start + row}, "
                f"column {column} (from 0). Remove or fill NaN and infinite values."
            )
    return array


def outcome_of(several_labels: bool, outputs: int, names: list[str]) -> Outcome:
    """Return the kind of outcome that a head with this many outputs predicts."""
    if several_labels and outputs > 1:
        return Outcome("labels", tuple(names))
    return Outcome("classes", tuple(names)) if outputs > 2 else Outcome("binary", (names[-1],))


def label_matrix(
    labels: np.ndarray, rows: int, outcome: Outcome, classes: np.ndarray, name: str
) -> np.ndarray:
    """Return the labels as an (N, K) boolean array.

    They are given as one of `classes` for each row or, with several labels, as a 0 or 1 for each
    row and label.
    """
    several = outcome.task == "labels"
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    wanted = (rows, len(outcome.names)) if several else (rows,)
    if labels.shape != wanted:
        raise InputError(
            f"The {name} labels have shape {labels.shape}, where these features and this head "
            f"need {wanted}."
        )
    allowed = np.arange(2) if several else classes
    if labels.dtype.kind in "fiub" and allowed.dtype.kind in "fiub":
        matches = labels[..., None] == allowed
    else:  # compare as text, so that True, 1 and 1.0 agree and a missing value matches nothing
        spell = np.vectorize(_spelled, [str])
        matches = spell(labels)[..., None] == spell(allowed)
    if not (known := matches.any(-1)).all():
        strays = listed(dict.fromkeys(map(str, labels[~known][:1000])))
        raise InputError(
            f"The {name} labels hold {strays}, outside the head's classes ({listed(allowed)}). "
            "Code each label as the number of its output, and leave out rows with none."
        )
    if several and (matches[..., 1].sum(1) == 1).all():
        notice(f"Each {name} row has exactly one label. If these are classes, give their numbers.")
    return matches[..., 1] if several else matches[:, -len(outcome.names) :]


def _spelled(label: object) -> str:
    """Return a label as text, in which True, 1 and 1.0 are the same."""
    if isinstance(label, bool | int | float | np.bool_ | np.number):
        return f"{float(label):.15g}"
    return label.decode(errors="replace") if isinstance(label, bytes) else str(label)
