"""One calibration curve for several sites, with a band for the average site and one for a new site.

It is a logistic regression on a spline of the logit of the risk, in which each site has a random
level and a random slope. All the sites are fitted at once, so that one with few events or none
counts for what it holds. The two SDs between sites and their correlation are integrated over.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from secondsite.metrics import special
from secondsite.metrics.bootstrap import LEVEL
from secondsite.metrics.calibration import MANY_EVENTS, clipped, spline_basis

PRIOR_SCALES = 0.5, 0.25  # of the half-t priors, with 3 degrees of freedom, on the two SDs
PRIOR_SD = 10.0  # of each coefficient of the average curve, which only keeps it finite
POINTS = 41  # at which the curve is given
UNDRAWN_TAIL = 0.01  # the share of the rows at each end over which it is not
_NODES = np.array([14, 10, 5])  # of the grid, along the roots of the two SDs and the correlation
_WIDEST = np.array([[0.0, 0.0, -1.0], [2.4, 1.6, 1.0]])
_HERMITE = (-(3**0.5), 1 / 6), (0.0, 2 / 3), (3**0.5, 1 / 6)  # a normal distribution in 3 points
_PAIRS = (0, 0), (0, 1), (1, 0), (1, 1)


class Bands(NamedTuple):
    """The rows of S sites in bands of risk, as (S, bands) arrays. An empty band has the size 0."""

    risk: np.ndarray  # the mean
    size: np.ndarray  # how many independent rows the band is worth
    observed: np.ndarray  # the share with the event


@dataclass(frozen=True)
class PooledCurve:
    """The observed proportion at each predicted risk, at the average site and at a new one."""

    sites: int
    risk: np.ndarray
    observed: np.ndarray
    lower: np.ndarray  # of the average site's pointwise 95 % band
    upper: np.ndarray
    prediction_lower: np.ndarray  # of the pointwise 95 % band for a new site's true curve
    prediction_upper: np.ndarray

    def as_json(self) -> dict[str, object]:
        return {
            name: [float(f"{x:.4g}") for x in value] if isinstance(value, np.ndarray) else value
            for name, value in vars(self).items()
        }


def pooled_curve(bands: Bands) -> PooledCurve | None:
    """Fit the curve. There is none if the risks hardly vary, or if the fit does not converge."""
    logits, events = special.logit(clipped(bands.risk)), bands.size * bands.observed
    others = bands.size - events
    low, high = _quantiles(logits, bands.size, [UNDRAWN_TAIL, 1 - UNDRAWN_TAIL])
    if high - low < 1e-3:
        return None
    # As for one site, the knots lie halfway between the quantiles of the two outcomes.
    many = min(events.sum(), others.sum()) >= MANY_EVENTS
    places = [0.5, *([0.05, 0.35, 0.65, 0.95] if many else [0.1, 0.5, 0.9])]
    centre, *inner = (_quantiles(logits, events, places) + _quantiles(logits, others, places)) / 2
    knots = np.unique(np.array(inner) - centre)
    if len(np.unique(logits[bands.size > 0].round(6))) <= 2 * len(knots):
        knots = knots[:0]
    design = spline_basis(logits.ravel() - centre, knots).T.reshape(*logits.shape, -1)
    if (fit := _fit(design, bands.size, events)) is None:
        return None
    risk = np.linspace(special.expit(low), special.expit(high), POINTS)
    drawn = spline_basis(special.logit(risk) - centre, knots)
    kept = fit.weight > 1e-4 * fit.weight.max()
    weight, mean = fit.weight[kept] / fit.weight[kept].sum(), fit.mean[kept] @ drawn
    unsure = (drawn * (fit.covariance[kept] @ drawn)).sum(1)
    between = (drawn[:2] * (fit.between[kept] @ drawn[:2])).sum(1)
    ends = (
        _mixture_quantile(weight, mean, np.sqrt(variance), share)
        for variance in (unsure, unsure + between)
        for share in ((1 - LEVEL) / 2, (1 + LEVEL) / 2)
    )
    return PooledCurve(len(logits), risk, *map(special.expit, (weight @ mean, *ends)))


def _quantiles(values: np.ndarray, weights: np.ndarray, shares: list[float]) -> np.ndarray:
    order = np.argsort(values, axis=None)
    below = weights.ravel()[order].cumsum()
    return values.ravel()[order][np.searchsorted(below, below[-1] * np.array(shares))]


class _Posterior(NamedTuple):
    """What is known at each of G nodes of the grid, about K coefficients and S sites."""

    weight: np.ndarray  # (G,) adds up to 1
    between: np.ndarray  # (G, 2, 2) the covariance of level and slope between sites
    mean: np.ndarray  # (G, K) of the average curve's coefficients
    covariance: np.ndarray  # (G, K, K)
    site_mean: np.ndarray  # (S, K) of each site's coefficients, over all the nodes
    site_covariance: np.ndarray  # (S, 2, 2) of its level and slope


def _fit(design: np.ndarray, size: np.ndarray, events: np.ndarray) -> _Posterior | None:
    """Fit the model to an (S, bands, K) design, whose first two columns vary between sites.

    Each pass replaces every site's log likelihood by a quadratic. That is averaged over what is
    known of the site, since one taken at the mode biases small sites (Ormerod and Wand, J Comput
    Graph Stat 2012;21:2). The grid then closes in on the SDs that are likely.
    """
    sites, _, terms = design.shape
    coefficients, unsure, box = np.zeros((sites, terms)), np.zeros((sites, 2, 2)), _WIDEST
    coefficients[:, 0] = special.logit(events.sum() / size.sum())
    varying, across = design[..., :2], design.transpose(0, 2, 1)
    for passes in range(200):
        late = passes > 40  # the passes may be going round in a circle, so they are damped
        logits = (design @ coefficients[..., None])[..., 0]
        sd = np.sqrt((varying @ unsure * varying).sum(2).clip(min=0))
        risks = [(special.expit(logits + node * sd), share) for node, share in _HERMITE]
        expected = size * sum(share * p for p, share in risks)
        curvature = size * sum(share * p * (1 - p) for p, share in risks)
        information = across * curvature[:, None] @ design
        linear = (across @ (events - expected + curvature * logits)[..., None])[..., 0]

        step = (box[1] - box[0]) / _NODES
        nodes = box[0] + step * (np.indices(_NODES.tolist()).reshape(3, -1).T + 0.5)
        found = _posterior(information, linear, nodes)
        middle = found.weight @ nodes
        reach = 4 * np.sqrt(found.weight @ (nodes - middle) ** 2 + step**2 / 12)
        closer = np.clip([middle - reach, middle + reach], *_WIDEST)
        settled = late or (np.abs(closer - box) < step).all()
        box = box if settled else closer

        change = found.site_mean - coefficients
        moves = (design @ change[..., None])[..., 0]
        moved = np.sqrt((curvature * moves**2).sum(1) / (curvature.sum(1) + 1e-12))
        if settled and moved.max() < 3e-3:
            return found
        coefficients += change / np.maximum(moved, 1)[:, None] / (1 + late)
        unsure += (found.site_covariance - unsure) / (1 + late)
    return None


def _posterior(information: np.ndarray, linear: np.ndarray, nodes: np.ndarray) -> _Posterior:
    """Solve a linear mixed model at each of the (G, 3) nodes.

    A site's log likelihood is linear·b − b·information·b / 2, in its coefficients b.
    """
    sites, terms = linear.shape
    level, slope = (nodes[:, :2] ** 2).T
    both = nodes[:, 2] * level * slope
    between = np.stack([level**2, both, both, slope**2], 1).reshape(-1, 2, 2)
    # The (G, S) entries of each site's covariance, (between⁻¹ + its information)⁻¹.
    own, size = information[:, :2, :2], np.linalg.det(between)[:, None]
    scale = 1 + between.reshape(-1, 4) @ own.reshape(-1, 4).T + size * np.linalg.det(own)
    entries = {
        (a, b): (between[:, a, b, None] + size * (-1) ** (a + b) * own[:, 1 - b, 1 - a]) / scale
        for a, b in _PAIRS
    }
    # Integrating out the sites takes this from the information, and from the linear term beside it.
    rows = np.concatenate([information[:, :2], linear[:, :2, None]], 2)
    taken = np.sum(
        [
            entry @ (rows[:, a, :, None] * rows[:, b, None]).reshape(sites, -1)
            for (a, b), entry in entries.items()
        ],
        0,
    ).reshape(-1, terms + 1, terms + 1)
    precision = information.sum(0) + np.eye(terms) / PRIOR_SD**2 - taken[:, :-1, :-1]
    left, covariance = linear.sum(0) - taken[:, :-1, -1], np.linalg.inv(precision)
    mean = (covariance @ left[..., None])[..., 0]
    fit = taken[:, -1, -1] + (left * mean).sum(1)
    likelihood = (fit - np.log(scale).sum(1) - np.linalg.slogdet(precision)[1]) / 2
    roots = nodes[:, :2]
    prior = (np.log(roots) - 2 * np.log1p((roots**2 / PRIOR_SCALES) ** 2 / 3)).sum(1)
    weight = special.softmax(likelihood + prior)

    site_mean, site_covariance = np.tile(weight @ mean, (sites, 1)), np.empty((sites, 2, 2))
    for (a, b), entry in entries.items():
        site_covariance[:, a, b] = weight @ entry
        explained = (entry.T @ (weight[:, None] * mean) * information[:, b]).sum(1)
        site_mean[:, a] += site_covariance[:, a, b] * linear[:, b] - explained
    return _Posterior(weight, between, mean, covariance, site_mean, site_covariance)


def _mixture_quantile(
    weight: np.ndarray, mean: np.ndarray, sd: np.ndarray, share: float
) -> np.ndarray:
    """Return a quantile at each point, of a mixture of normals with (G, points) means and SDs."""
    each = mean + special.ndtri(share) * sd
    low, high = each.min(0), each.max(0)
    for _ in range(14):
        middle = (low + high) / 2
        below = weight @ special.ndtr((middle - mean) / sd) < share
        low, high = np.where(below, middle, low), np.where(below, high, middle)
    return (low + high) / 2
