"""Random-effects meta-analysis of a measure across sites (Debray et al., BMJ 2017;356:i6460).

A site gives either an estimate with an interval, or a binomial likelihood, which holds for any
number of events. The prediction interval allows for what is not known about τ, the SD between
sites, by integrating over it (Higgins et al., J R Stat Soc A 2009;172:137).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from secondsite.metrics import special
from secondsite.metrics.bootstrap import LEVEL, Z
from secondsite.metrics.estimate import Estimate

FEWEST_SITES = 3
TRUSTED_SITES = 10  # with fewer, the spread between sites is little more than a guess
PRIOR_FREEDOM = 3  # the degrees of freedom of the half-t prior of τ
# Sites' true values are never quite normal, so a new one's has Student's slightly heavier tails.
NEW_SITE_FREEDOM = 30
LARGEST_TAU = 5.0  # of a binomial model, whose τ has no bound where sites have all events or none


class Scale(NamedTuple):
    """The scale on which a measure is taken to be normal across sites."""

    name: str
    forward: Callable[[np.ndarray], np.ndarray]
    back: Callable[[np.ndarray], np.ndarray]
    prior: float = 0.5  # the scale of the half-t prior of τ, which is about a usual τ

    def with_prior(self, prior: float) -> "Scale":
        return self._replace(prior=prior)


_EDGE = 1e-3  # an AUROC of 1 has no logit, so it counts as this much less
LOGIT = Scale(
    "logit",
    lambda x: special.logit(np.clip(x, _EDGE, 1 - _EDGE)),
    lambda x: special.expit(x),
)
LOG = Scale("log", lambda x: np.log(np.maximum(x, 1e-12)), lambda x: np.exp(np.minimum(x, 700)))
AS_IT_IS = Scale("own", np.asarray, np.asarray)
# An AUROC's SD between validations is about 0.055 (van Leeuwen et al., Stat Med 2025), or 0.3 as a
# logit.
_CONCORDANCE = LOGIT.with_prior(0.3)
SCALES = {
    "auroc": _CONCORDANCE,
    "harrell_c": _CONCORDANCE,
    "uno_c": _CONCORDANCE,
    "observed_expected": LOG.with_prior(0.4),
    "intercept": AS_IT_IS.with_prior(0.5),
    "slope": AS_IT_IS.with_prior(0.3),
    "net_benefit": AS_IT_IS.with_prior(0.4),
}
DIFFERENCE_SCALES = {  # of the paired differences between two models
    "auroc": AS_IT_IS.with_prior(0.03),
    "brier": AS_IT_IS.with_prior(0.05),
    "log_loss": AS_IT_IS.with_prior(0.15),
    "net_benefit": AS_IT_IS.with_prior(0.1),
}
# These measures shrink as the event gets rarer, so their priors are multiplied by its rate.
BY_EVENT_RATE = ("net_benefit", "brier", "log_loss")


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

    def rounded(self, decimals: int) -> "Pooled":
        """Round the figures, and I² to a whole percentage."""
        figures: dict[str, Any] = {
            key: round(value, 2 if key == "i2" else decimals)
            for key, value in vars(self).items()
            if isinstance(value, float)
        }
        return replace(self, **figures)

    def as_json(self) -> dict[str, object]:
        return {key: value for key, value in vars(self).items() if key != "reason" or value}


def on_scale(estimates: Sequence[Estimate], scale: Scale) -> tuple[np.ndarray, np.ndarray]:
    """Return the values on a scale, and the variances that the widths of their intervals imply.

    A variance is NaN where there is no interval, or one of no width.
    """
    ends = np.array([[e.value, e.lower, e.upper] for e in estimates], float).reshape(-1, 3)
    value, lower, upper = scale.forward(ends).T
    return value, np.where(upper > lower, ((upper - lower) / (2 * Z)) ** 2, np.nan)


class _Fits(NamedTuple):
    """The model's fit at each of T values of τ, to K sites."""

    mean: np.ndarray  # (T,)
    log_likelihood: np.ndarray  # (T,) at that mean
    weights: np.ndarray  # (T, K) each site's information on the mean
    precisions: np.ndarray  # (T, K) and on its own true value
    scatter: np.ndarray  # (T,) Hartung and Knapp's factor for the variance of the mean

    @property
    def restricted(self) -> np.ndarray:
        """The logarithm of the restricted likelihood, from which the mean is integrated out."""
        return self.log_likelihood - np.log(self.weights.sum(1)) / 2


def meta_analysis(
    estimates: Sequence[Estimate],
    scale: Scale = AS_IT_IS,
    bounds: tuple[float, float] = (-np.inf, np.inf),
) -> Pooled:
    """Pool the estimates that have an interval. No result leaves the `bounds`."""
    y, v = on_scale(estimates, scale)
    y, v = y[~np.isnan(v)], v[~np.isnan(v)]
    if (k := len(y)) < FEWEST_SITES:
        shared = {e.reason for e in estimates} if len(estimates) >= FEWEST_SITES else set()
        reason = shared.pop() if len(shared) == 1 else None
        return Pooled(k, reason=reason or f"it needs an interval at {FEWEST_SITES} sites or more")

    def fit(taus: np.ndarray) -> _Fits:
        w = 1 / (v + taus[:, None] ** 2)
        mean = w @ y / w.sum(1)
        squares = (w * (y - mean[:, None]) ** 2).sum(1)
        precisions = np.broadcast_to(1 / v, w.shape)
        return _Fits(mean, (np.log(w).sum(1) - squares) / 2, w, precisions, squares / (k - 1))

    return _pooled(fit, y, v, scale, bounds)


class Binomials(NamedTuple):
    """The likelihoods of K sites' true values θ. Each field but `sharpness` is a (K,) array.

    A site has `events` and `others`, which need not be whole numbers. With x = exp(offset +
    gradient · θ), the chance of an event is x / (1 + xˢ)^(1/s), where s is the `sharpness`. That is
    the logit link if s is 1. If s is large it is the log link, rounded off where it reaches 1.
    Where `under` is not 0, a site's events are known only to be at least 1 and fewer than that.
    """

    events: np.ndarray
    others: np.ndarray
    offset: np.ndarray
    gradient: np.ndarray
    sharpness: float
    under: np.ndarray = np.zeros(0)

    def log_likelihood(self, theta: np.ndarray) -> np.ndarray:
        """Return it for an array of values whose last axis is that of the sites."""
        power = (self.sharpness * (self.offset + self.gradient * theta)).clip(max=600)
        log_chance = -np.logaddexp(0, -power) / self.sharpness
        log_rest = np.log(-np.expm1(log_chance))
        found = self.events * log_chance + self.others * log_rest
        for at in np.flatnonzero(self.under):
            trials = self.events[at] + self.others[at]
            events = np.arange(1, min(self.under[at], trials))
            ways = np.log((trials - events + 1) / events).cumsum()
            each = events * log_chance[..., at, None] + (trials - events) * log_rest[..., at, None]
            found[..., at] = np.logaddexp.reduce(ways + each, -1)
        return found

    def roughly(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the means and variances of normal likelihoods that are near these."""
        events, others = self.events + 0.5, self.others + 0.5
        share = events / (events + others)
        bend = 1 - share**self.sharpness
        link = np.log(share) - np.log(bend) / self.sharpness
        variance = (1 - share) / events / (bend * self.gradient) ** 2
        return (link - self.offset) / self.gradient, variance


_NODES, _NODE_WEIGHTS = (a[:, None, None] for a in np.polynomial.hermite_e.hermegauss(11))


def binomial_meta_analysis(sites: Binomials, scale: Scale) -> Pooled:
    """Pool by a generalised linear mixed model (Stijnen et al., Stat Med 2010;29:3046).

    Some site must have an event, and some site a row without one. Where every site has many of
    both, the result is that of `meta_analysis`.
    """
    y, v = sites.roughly()

    def fit(taus: np.ndarray) -> _Fits:
        """Take Newton's steps in the mean. Each site's true value is integrated out by Gauss and
        Hermite's rule, around its posterior mean and variance from the step before."""
        tau2 = taus[:, None] ** 2
        w = 1 / (v + tau2)
        mean = (w @ y / w.sum(1))[:, None]
        centre, variance = mean + tau2 * w * (y - mean), tau2 * w * v
        for _ in range(30):
            away = np.sqrt(variance) * _NODES
            logs = sites.log_likelihood(centre + away) + _NODES**2 / 2
            logs -= (centre + away - mean) ** 2 / (2 * tau2)
            mass = _NODE_WEIGHTS * np.exp(logs - (top := logs.max(0)))
            total = mass.sum(0)
            log_likelihood = (top + np.log(total * np.sqrt(variance / tau2))).sum(1)
            moved = (mass * away).sum(0) / total
            found = (mass * (away - moved) ** 2).sum(0) / total
            variance = np.clip(found, variance / 9, tau2 * (1 - 1e-12))
            scores, w = (centre + moved - mean) / tau2, (1 - variance / tau2) / tau2
            step = (scores.sum(1) / w.sum(1)).clip(-0.5, 0.5)[:, None]
            mean, centre = mean + step, centre + moved + step * variance / tau2
            log_likelihood += step[:, 0] * (scores - w * step / 2).sum(1)
            unsettled = np.maximum(step**2 * w.sum(1)[:, None], moved**2 / variance).max(1)
            if unsettled[log_likelihood > log_likelihood.max() - 50].max() < 1e-3:
                break
        # A site with hardly any information must not make up most of the scatter.
        scatter = ((scores - w * step) ** 2 / (w + 1)).sum(1) / (w / (w + 1)).sum(1)
        precisions = w * tau2 / variance
        return _Fits(mean[:, 0], log_likelihood, w, precisions, scatter * len(y) / (len(y) - 1))

    found = _pooled(fit, y, v, scale, (-np.inf, np.inf))
    if (found.tau or 0) > LARGEST_TAU:
        return Pooled(len(y), reason="the sites differ too much for an average to mean anything")
    return found


def _pooled(
    fit: Callable[[np.ndarray], _Fits],
    y: np.ndarray,
    v: np.ndarray,
    scale: Scale,
    bounds: tuple[float, float],
) -> Pooled:
    """Summarise a model of sites whose estimates are about `y`, with variances of about `v`.

    The mean's interval is Hartung and Knapp's. Where the sites happen to agree very closely that
    would have almost no width, so it is never narrower than the normal interval. The prediction
    interval is never narrower than the mean's.
    """
    least = min(float((1 / v).sum() ** -0.5), scale.prior) / 50
    taus = np.geomspace(least, 30 * max(np.ptp(y), scale.prior), 48)
    restricted = fit(taus).restricted
    tau = _reml(fit, taus, restricted)
    tau *= tau > 2 * least
    mean, _, weights, precisions, scatter = (row[0] for row in fit(np.array([tau or least / 30])))
    k, error = len(y), weights.sum() ** -0.5
    half = error * max(special.stdtrit(k - 1, (1 + LEVEL) / 2) * np.sqrt(scatter), Z)
    low, high = _prediction(fit, taus, restricted, scale.prior)
    typical = (k - 1) * precisions.sum() / (precisions.sum() ** 2 - precisions @ precisions)
    ends = [mean, mean - half, mean + half, min(low, mean - half), max(high, mean + half)]
    found = scale.back(np.array(ends)).clip(*bounds).tolist()
    return Pooled(k, *found, tau=tau, i2=float(tau**2 / (tau**2 + typical)))  # type: ignore[misc]


def _reml(fit: Callable[[np.ndarray], _Fits], taus: np.ndarray, restricted: np.ndarray) -> float:
    """Return the τ that has the highest restricted likelihood.

    That may have several peaks, so a grid finds the highest, and finer grids then close in on it.
    """
    for _ in range(4):
        best = int(np.argmax(restricted))
        taus = np.linspace(taus[max(best - 1, 0)], taus[min(best + 1, len(taus) - 1)], 11)
        restricted = fit(taus).restricted
    return float(taus[np.argmax(restricted)])


def _prediction(
    fit: Callable[[np.ndarray], _Fits], taus: np.ndarray, restricted: np.ndarray, prior: float
) -> list[float]:
    """Return the central interval of a new site's true value, over the posterior of τ."""

    def posterior(taus: np.ndarray, restricted: np.ndarray) -> np.ndarray:
        """The grid is geometric, so each point stands for a stretch in proportion to its τ."""
        log_prior = -(PRIOR_FREEDOM + 1) / 2 * np.log1p((taus / prior) ** 2 / PRIOR_FREEDOM)
        return special.softmax(restricted + log_prior + np.log(taus))

    likely = np.flatnonzero(posterior(taus, restricted) > 1e-6)
    taus = np.geomspace(taus[max(likely[0] - 1, 0)], taus[min(likely[-1] + 1, len(taus) - 1)], 40)
    fits = fit(taus)
    mass, sd = posterior(taus, fits.restricted), np.sqrt(taus**2 + 1 / fits.weights.sum(1))
    tails = np.array([1 - LEVEL, 1 + LEVEL]) / 2
    each = fits.mean + np.outer(special.stdtrit(NEW_SITE_FREEDOM, tails), sd)
    low, high = each.min(1), each.max(1)  # the mixture's quantiles lie among those of its parts
    for _ in range(24):
        middle = (low + high) / 2
        under = special.stdtr(NEW_SITE_FREEDOM, (middle[:, None] - fits.mean) / sd) @ mass < tails
        low, high = np.where(under, middle, low), np.where(under, high, middle)
    return list(middle)
