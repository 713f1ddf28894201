"""Read a classifier's head, features and labels in any of the forms in which users have them.

Nothing here imports torch. Features are checked a slice of rows at a time, so that a memory map is
never copied.
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, overload

import numpy as np

from secondsite.errors import InputError, listed, with_article
from secondsite.metrics.sample import Outcome
from secondsite.notices import notice


@dataclass(frozen=True)
class LinearHead:
    """A linear layer from L features to C logits."""

    weight: np.ndarray  # (C, L) float64
    bias: np.ndarray  # (C,)

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return features @ self.weight.T + self.bias


Head = Callable[[np.ndarray], np.ndarray]  # features (N, L) to logits (N, C), in float64


def as_array(value: Any) -> np.ndarray:
    """Convert a value to a NumPy array. It may be a tensor on any device."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if "bfloat16" in str(value.dtype) else value
        return value.numpy()
    return np.asarray(value)


def linear_head(weight: Any, bias: Any, width: int | None = None) -> LinearHead:
    """Check a weight (C, L) and a bias (C,) against each other, and against `width` features."""
    try:
        weight = np.atleast_2d(as_array(weight).astype(np.float64))
        bias = np.zeros(len(weight)) if bias is None else as_array(bias).astype(np.float64).ravel()
    except (TypeError, ValueError):
        raise InputError("The head's weight and bias must be arrays of numbers.") from None
    if weight.ndim != 2 or not weight.size:
        raise InputError(
            f"The head's weight has shape {weight.shape}. Give it as (classes, features)."
        )
    outputs, inputs = weight.shape
    if inputs != outputs and (width == outputs or (width is None and len(bias) == inputs)):
        raise InputError(
            f"The head's weight has shape {weight.shape}, and looks transposed. "
            "Give it as (classes, features), as torch.nn.Linear does."
        )
    if width not in (None, inputs):
        raise InputError(
            f"The head takes {inputs:,} features, but the data has {width:,}. "
            "Use the features of the layer just before the head."
        )
    if len(bias) != outputs:
        raise InputError(f"The head has {outputs} output(s) but {len(bias)} biases. Check both.")
    if not (np.isfinite(weight).all() and np.isfinite(bias).all()):
        raise InputError(
            "The head's weight or bias holds NaN or infinity. Check the trained model."
        )
    return LinearHead(weight, bias)


def read_head(head: Any, width: int) -> Head:
    """Read `(weight, bias)`, a `torch.nn.Linear`, a scikit-learn linear model or a function.

    `width` is the number of features in the data.
    """
    torch = sys.modules.get("torch")  # a torch head implies that torch is already imported
    if isinstance(head, LinearHead) or (torch and type(head) is torch.nn.Linear):
        return linear_head(head.weight, head.bias, width)
    if isinstance(head, tuple | list) and len(head) == 2:
        return linear_head(head[0], head[1], width)
    if hasattr(head, "coef_"):
        if hasattr(head, "decision_function_shape") and len(head.classes_) > 2:
            raise InputError("This head compares classes in pairs. Pass its decision_function.")
        weight = np.atleast_2d(head.coef_)
        return linear_head(weight, np.broadcast_to(head.intercept_, len(weight)), width)
    if hasattr(head, "fit") and not callable(head):
        raise InputError(
            "The head has no coef_. If it is not linear, pass a function from features to logits, "
            "such as its decision_function."
        )
    if not callable(head):
        raise InputError(
            f"The head is {with_article(type(head))}. Give (weight, bias), a torch.nn.Linear, "
            "a scikit-learn linear classifier, or a function from features to logits."
        )
    return _checked(_without_torch(head) if torch and isinstance(head, torch.nn.Module) else head)


@overload
def with_one_output(head: LinearHead) -> LinearHead: ...
@overload
def with_one_output(head: Head) -> Head: ...
def with_one_output(head: Head) -> Head:
    """Turn a head with two classes into one whose only logit is the second minus the first."""
    if isinstance(head, LinearHead):
        return LinearHead(np.diff(head.weight, axis=0), np.diff(head.bias))
    return lambda features: np.diff(head(features), axis=1)


def _without_torch(module: Any) -> Callable[[np.ndarray], Any]:
    """Wrap a torch module as a function of arrays, which runs it in evaluation mode."""
    torch = sys.modules["torch"]
    like = next(module.parameters(), torch.zeros(0, dtype=torch.float64))

    def call(features: np.ndarray) -> Any:
        modes = {layer: layer.training for layer in module.modules()}
        try:
            with torch.no_grad():
                return module.eval()(torch.tensor(features).to(like))
        finally:
            for layer, training in modes.items():
                layer.training = training

    return call


def _checked(function: Callable[[np.ndarray], Any]) -> Head:
    """Wrap a user's function so that it must return a row of finite logits for each row."""

    def call(features: np.ndarray) -> np.ndarray:
        logits = as_array(function(features)).astype(np.float64)
        if logits.ndim not in (1, 2) or len(logits) != len(features):
            raise InputError(
                f"The head gave shape {logits.shape} for {len(features):,} rows. "
                "It must give a row of logits for each."
            )
        if not np.isfinite(logits).all():
            raise InputError(
                "The head gave NaN or infinity. It must give finite logits for zeros too."
            )
        return logits.reshape(len(features), -1)

    return call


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
