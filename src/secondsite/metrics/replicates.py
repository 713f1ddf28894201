"""Confidence intervals that allow for both the seed of training and the sampling of patients."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import scipy

from secondsite.metrics.bootstrap import LEVEL, Draws
from secondsite.metrics.estimate import Estimate

UNBOUNDED = -np.inf, np.inf


@dataclass(frozen=True)
class Finding:
    """One measure of one variant of a study."""

    scenario: str
    scored: str
    unseen: bool
    variant: str
    measure: str
    value: Estimate
    difference: Estimate | None  # from the scenario's first variant
    change: Estimate | None  # the difference as a share of that variant's value


def compare_over_seeds(
    seeds: Sequence[Draws],
    reference: Sequence[Draws] | None,
    *,
    relative: bool,
    bounds: tuple[float, float] = UNBOUNDED,
) -> tuple[Estimate, Estimate | None, Estimate | None]:
    """Return a measure's mean over seeds, and its difference and relative change from a reference.

    The reference has the same seeds and resamples. Without one, the last two are None, and the
    change is also None unless `relative` is true. `bounds` is the measure's range.
    """
    if reference is None:
        return over_seeds(seeds, bounds), None, None
    pairs = list(zip(seeds, reference, strict=True))
    change = None
    if relative:
        with np.errstate(divide="ignore", invalid="ignore"):
            logs = [replace(a - b, values=np.log(a.values / b.values)) for a, b in pairs]
        ratio = over_seeds(logs)
        ends = (
            None if x is None else float(np.expm1(x))
            for x in (ratio.value, ratio.lower, ratio.upper)
        )
        change = Estimate(next(ends), next(ends), next(ends), ratio.reason)
    span = bounds[1] - bounds[0]
    return over_seeds(seeds, bounds), over_seeds([a - b for a, b in pairs], (-span, span)), change


def over_seeds(seeds: Sequence[Draws], bounds: tuple[float, float] = UNBOUNDED) -> Estimate:
    """Return the mean over seeds, with a Student's t interval.

    Its variance is the variance of the mean over resamples of patients, plus the variance between
    seeds divided by their number. The degrees of freedom are Satterthwaite's, because a few seeds
    estimate the second part poorly. The interval is cut off at the `bounds`.

    With few events, it spans the seeds' exact or score intervals, if they all have one.
    """
    values = np.array([draws.values for draws in seeds])
    if len(undefined := np.flatnonzero(~np.isfinite(values[:, 0]))):
        return Estimate(None, reason=seeds[undefined[0]].reason or "it is undefined for a seed")
    means = Draws(values.mean(0), unreliable=any(draws.unreliable for draws in seeds))
    value, skipped = float(means.values[0]), means.estimate().skipped
    if len(exact := [draws.limits for draws in seeds if draws.limits]) == len(seeds):
        return Estimate(value, float(np.min(exact)), float(np.max(exact)))
    if not len(means.resampled):
        return Estimate(value, skipped=skipped)
    patients = means.resampled.var(ddof=1)
    between = values[:, 0].var(ddof=1) / len(values) if len(values) > 1 else 0.0
    freedom = (len(values) - 1) * ((patients + between) / between) ** 2 if between else np.inf
    half = float(scipy.stats.t.ppf((1 + LEVEL) / 2, freedom) * np.sqrt(patients + between))
    if value and half < 1e-12 * abs(value):
        return Estimate(value, skipped=skipped)
    lower, upper = np.clip([value - half, value + half], *bounds).tolist()
    return Estimate(value, lower, upper, skipped=skipped)
