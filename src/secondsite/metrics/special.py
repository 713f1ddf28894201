"""SciPy's special functions, imported on their first call.

SciPy is slow to import, and a command such as `inspect` needs this package's names without ever
computing a risk. Formulas in NumPy would differ from SciPy's in the last bit, and so would change
stored models.
"""

from importlib import import_module
from typing import Any

import numpy as np


def _special() -> Any:
    return import_module("scipy.special")


def expit(logits: np.ndarray) -> np.ndarray:
    return _special().expit(logits)


def log_expit(logits: np.ndarray) -> np.ndarray:
    return _special().log_expit(logits)


def logit(risks: np.ndarray) -> np.ndarray:
    return _special().logit(risks)


def softmax(logits: np.ndarray) -> np.ndarray:
    """Return the softmax of each row of (N, K) logits."""
    return _special().softmax(logits, axis=1)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Return the logarithm of the softmax of each row of (N, K) logits."""
    return _special().log_softmax(logits, axis=1)


def normal_quantile(share: float) -> float:
    return float(_special().ndtri(share))


def t_quantile(share: float, freedom: float) -> float:
    return float(_special().stdtrit(freedom, share))


def gamma_quantile(share: float, shape: float) -> float:
    return float(_special().gammaincinv(shape, share))
