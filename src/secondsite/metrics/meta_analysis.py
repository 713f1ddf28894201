"""Random-effects meta-analysis of a measure across sites (Debray et al., BMJ 2017;356:i6460).

It needs only each site's estimate and interval, so a consortium gets the same result as one table.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from secondsite.metrics import special
from secondsite.metrics.bootstrap import LEVEL, Z
from secondsite.metrics.estimate import Estimate

FEWEST_SITES = 3
TRUSTED_SITES = 10  # with fewer, the spread between sites is little more than a guess


class Scale(NamedTuple):
    """The scale on which a measure is taken to be normal across sites."""

    name: str
    forward: Callable[[np.ndarray], np.ndarray]
    back: Callable[[np.ndarray], np.ndarray]


_EDGE = 1e-3  # an AUROC of 1 has no logit, so it counts as this much less
LOGIT = Scale(
    "logit",
    lambda x: special.logit(np.clip(x, _EDGE, 1 - _EDGE)),
    lambda x: special.expit(x),
)
LOG = Scale("log", lambda x: np.log(np.maximum(x, 1e-12)), lambda x: np.exp(np.minimum(x, 700)))
AS_IT_IS = Scale("own", np.asarray, np.asarray)
SCALES = {
    "auroc": LOGIT,
    "harrell_c": LOGIT,
    "uno_c": LOGIT,
    "observed_expected": LOG,
    "intercept": AS_IT_IS,
    "slope": AS_IT_IS,
    "net_benefit": AS_IT_IS,
}


@dataclass(frozen=True)
class Pooled:
    """A measure across sites, or the reason why there is no result.

    Attributes:
        sites: How many sites it rests on.
        value: The measure at an average site.
        lower: The lower end of that average's 95 % confidence interval.
        upper: Its upper end.
        prediction_lower: The lower end of the 95 % prediction interval for a new site's true value.
        prediction_upper: Its upper end.
        tau: The SD of the true values between sites, on the scale of the analysis.
        i2: The share of the variation between the sites' estimates that is not chance.
        reason: Why there is no result.
    """

    sites: int
    value: float | None = None
    lower: float | None = None
    upper: float | None = None
    prediction_lower: float | None = None
    prediction_upper: float | None = None
    tau: float | None = None
    i2: float | None = None
    reason: str | None = None

    @property
    def mean(self) -> Estimate:
        return Estimate(self.value, self.lower, self.upper, self.reason)

    @property
    def prediction(self) -> Estimate:
        return Estimate(self.value, self.prediction_lower, self.prediction_upper, self.reason)

    def as_json(self) -> dict[str, object]:
        return {key: value for key, value in vars(self).items() if key != "reason" or value}


def on_scale(estimates: Sequence[Estimate], scale: Scale) -> tuple[np.ndarray, np.ndarray]:
    """Return the values on a scale, and the variances that the widths of their intervals imply.

    A variance is NaN where there is no interval, or one of no width.
    """
    ends = np.array([[e.value, e.lower, e.upper] for e in estimates], float).reshape(-1, 3)
    value, lower, upper = scale.forward(ends).T
    return value, np.where(upper > lower, ((upper - lower) / (2 * Z)) ** 2, np.nan)


def meta_analysis(
    estimates: Sequence[Estimate],
    scale: Scale = AS_IT_IS,
    bounds: tuple[float, float] = (-np.inf, np.inf),
) -> Pooled:
    """Pool the estimates that have an interval. No result leaves the `bounds`.

    The mean's interval is Hartung and Knapp's. Where the sites happen to agree very closely that
    would have almost no width, so it is never narrower than the normal interval.
    """
    y, v = on_scale(estimates, scale)
    y, v = y[~np.isnan(v)], v[~np.isnan(v)]
    if (k := len(y)) < FEWEST_SITES:
        shared = {e.reason for e in estimates} if len(estimates) >= FEWEST_SITES else set()
        reason = shared.pop() if len(shared) == 1 else None
        return Pooled(k, reason=reason or f"it needs an interval at {FEWEST_SITES} sites or more")
    tau2 = reml(y, v)
    w = 1 / (v + tau2)
    mean, share = w @ y / w.sum(), (1 + LEVEL) / 2
    hartung_knapp = special.stdtrit(k - 1, share) * np.sqrt(w @ (y - mean) ** 2 / (k - 1) / w.sum())
    half = max(hartung_knapp, Z / np.sqrt(w.sum()))
    reach = max(special.stdtrit(k - 2, share) * np.sqrt(tau2 + 1 / w.sum()), half)
    typical = (k - 1) * (1 / v).sum() / ((1 / v).sum() ** 2 - (1 / v**2).sum())
    ends = scale.back(mean + np.array([0, -half, half, -reach, reach])).clip(*bounds)
    return Pooled(k, *ends.tolist(), tau=tau2**0.5, i2=float(tau2 / (tau2 + typical)))  # type: ignore[misc]


def reml(y: np.ndarray, v: np.ndarray) -> float:
    """Return the variance between sites that has the highest restricted likelihood.

    That may have several peaks, so a grid finds the highest, and finer grids then close in on it.
    """
    grid = np.r_[0, np.geomspace(1e-6 * v.min(), 2 * np.ptp(y) ** 2 + v.max(), 200)]
    for _ in range(6):
        w = 1 / (v + grid[:, None])
        squares = w * (y - (w @ y / w.sum(1))[:, None]) ** 2
        best = int(np.argmax(np.log(w).sum(1) - np.log(w.sum(1)) - squares.sum(1)))
        found = float(grid[best])
        grid = np.linspace(grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)], 21)
    return found if found > 1e-6 * v.min() else 0.0
