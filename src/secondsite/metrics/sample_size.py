"""Riley's sample sizes, for validating a model and for developing a regression.

They come from Stat Med 2021;40:4230 and BMJ 2020;368:m441, and assume one row for each patient.
"""

import math
from collections.abc import Mapping

import numpy as np

from secondsite.metrics import special
from secondsite.metrics.bootstrap import Z
from secondsite.metrics.small_samples import auroc_variance

# The widths of the 95 % intervals that Riley et al. suggest aiming for.
PRECISION = {"auroc": 0.1, "observed_expected": 0.2, "slope": 0.2}
AUROC_RANGE = 0.51, 0.99  # beyond it, the size that the slope needs grows without limit
SHRINKAGE, OPTIMISM, MARGIN = 0.9, 0.05, 0.05  # the three targets of development
EXPLAINED = 0.15  # Nagelkerke's R² that is assumed when nothing better is known
_NODES = np.linspace(-8, 8, 161)  # at which a normal density is summed
_WEIGHTS = np.exp(-(_NODES**2) / 2)


def validation_size(prevalence: float, auroc: float, widths: Mapping[str, float]) -> dict[str, int]:
    """Return how many patients each measure needs for a 95 % interval of the width wanted.

    The risks are assumed to be well calibrated, and their logits normal within each outcome.
    """
    auroc = float(np.clip(max(auroc, 1 - auroc), *AUROC_RANGE))
    needed = {"auroc": _for_auroc, "observed_expected": _for_ratio, "slope": _for_slope}
    return {key: math.ceil(needed[key](prevalence, auroc, width)) for key, width in widths.items()}


def _for_auroc(prevalence: float, auroc: float, width: float) -> float:
    low, high = 1.0, 1e15
    while high - low > 1e-9 * high:
        size = math.sqrt(low * high)
        variance = auroc_variance(auroc, size * prevalence, size * (1 - prevalence))
        low, high = (size, high) if variance > (width / (2 * Z)) ** 2 else (low, size)
    return high


def _for_ratio(prevalence: float, auroc: float, width: float) -> float:
    """The interval is symmetric in the logarithm, around a ratio of 1."""
    return (1 - prevalence) / (prevalence * (math.asinh(width / 2) / Z) ** 2)


def _for_slope(prevalence: float, auroc: float, width: float) -> float:
    """The slope's variance is the inverse of its Fisher information, given the intercept."""
    gap = math.sqrt(2) * special.ndtri(auroc)
    logits = special.logit(np.array(prevalence)) + gap * np.r_[_NODES - gap / 2, _NODES + gap / 2]
    shares = np.r_[(1 - prevalence) * _WEIGHTS, prevalence * _WEIGHTS] / _WEIGHTS.sum()
    w = shares * special.expit(logits) * special.expit(-logits)
    information = w @ logits**2 - (w @ logits) ** 2 / w.sum()
    return 1 / (information * (width / (2 * Z)) ** 2)


def development_size(parameters: int, prevalence: float, explained: float = EXPLAINED) -> int:
    """Return how many patients a logistic regression needs, with this Nagelkerke's R².

    That is enough for little shrinkage of its coefficients, for little optimism in its R², and for
    a precise overall risk. The `parameters` do not include the intercept.
    """
    most = 1 - (prevalence**prevalence * (1 - prevalence) ** (1 - prevalence)) ** 2
    cox_snell = explained * most
    factors = SHRINKAGE, cox_snell / (cox_snell + OPTIMISM * most)
    sizes = [parameters / ((factor - 1) * math.log(1 - cox_snell / factor)) for factor in factors]
    return math.ceil(max(*sizes, (Z / MARGIN) ** 2 * prevalence * (1 - prevalence)))
