"""Read a classifier's head in any of the forms in which users have it, without importing torch."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, overload

import numpy as np

from secondsite.errors import InputError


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
            f"The head is a {type(head).__name__}. Give (weight, bias), a torch.nn.Linear, "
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
