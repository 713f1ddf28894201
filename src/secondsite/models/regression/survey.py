"""The summaries that a site sends before a regression is fitted, and what they add up to."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from secondsite.data.stays.stays import LEVEL_MARK, Stays, category
from secondsite.models.tabular.model import site_features
from secondsite.models.tabular.summaries import Feature, feature_rows
from secondsite.models.variables import FEW_STAYS

QUANTILES = 20  # each stands for a twentieth of the rows: 2.5%, 7.5%, ... 97.5%
MOST_CELLS = 2**24  # of a larger site, evenly spaced rows are summarised

Count = Annotated[int, Field(ge=0, le=10**12)]


@dataclass(frozen=True)
class FeatureSummary:
    """The distribution of one feature at one site."""

    feature: Feature
    count: Annotated[int, Field(gt=0, le=10**12)]  # of the rows that have a value
    mean: float
    variance: Annotated[float, Field(ge=0)]
    quantiles: Annotated[tuple[float, ...], Field(min_length=QUANTILES, max_length=QUANTILES)]
    measured: Annotated[float, Field(ge=0, le=1)]  # the share of steps that measure its variable
    range: tuple[float, float] = (0.0, 0.0)  # of a time series' variable, rounded outward


@dataclass(frozen=True)
class SiteSummary:
    """The distributions of all the features in a site's labelled training rows."""

    name: str
    rows: Count
    features: tuple[FeatureSummary, ...]


def summarise(name: str, stays: Stays, leaves: bool) -> SiteSummary:
    """Summarise a site's training part.

    The name of a category that very few patients have might identify them, so a summary that
    `leaves` its site does not have it.
    """
    if stays.target.timed:
        variables, features = site_features(stays, name)
        frequency = {variable.name: variable.frequency for variable in variables}
        ranges = {own.name: (own.low, own.high) for own in variables if not own.tick}
    else:
        features, frequency, ranges = [Feature(variable) for variable in stays.variables], {}, {}
    labelled = np.flatnonzero(~np.isnan(stays.labels))
    chosen = np.zeros(len(stays.labels), bool)
    chosen[labelled[:: 1 + len(labelled) * len(features) // MOST_CELLS]] = True
    rows, found = feature_rows(stays, features, chosen), []
    for feature, column in zip(features, rows.T, strict=True):
        values = np.sort(column[~np.isnan(column)]).astype(np.float64)
        level = LEVEL_MARK in feature.variable and not stays.target.timed
        if len(values) and not (level and values.sum() < (FEW_STAYS if leaves else 1)):
            share = len(labelled) / len(rows)
            places = ((np.arange(QUANTILES) + 0.5) * len(values) / QUANTILES).astype(int)
            mean = values.sum() / len(values)
            variance = (values - mean) @ (values - mean) / len(values)
            measured = frequency.get(feature.variable, len(values) / len(rows))
            count, quantiles = round(share * len(values)), tuple(values[places].tolist())
            found.append(
                FeatureSummary(
                    feature,
                    count,
                    mean,
                    variance,
                    quantiles,
                    measured,
                    ranges.get(feature.variable, (0.0, 0.0)),
                )
            )
    return SiteSummary(name, len(labelled), tuple(found))


@dataclass(frozen=True)
class Distribution:
    """The distribution of one feature over all the sites."""

    feature: Feature
    count: int
    mean: float
    sd: float
    points: np.ndarray  # all the sites' quantiles, in ascending order
    weights: np.ndarray  # the share of the rows that each stands for
    measured: float
    incomplete: bool  # whether any row lacks its variable
    range: tuple[float, float]

    def quantiles(self, *shares: float) -> np.ndarray:
        """Return values that a site has reported, at these shares of all the rows."""
        places = np.searchsorted(np.cumsum(self.weights), np.array(shares) - 1e-9)
        return self.points[places.clip(max=len(self.points) - 1)]

    def smooth_quantiles(self, *shares: float) -> np.ndarray:
        return np.interp(shares, np.cumsum(self.weights) - self.weights / 2, self.points)

    def sd_of(self, values: np.ndarray) -> float:
        """Return the standard deviation of a function that has these values at the points."""
        return float(np.sqrt(self.weights @ (values - self.weights @ values) ** 2))


def distributions(sites: Sequence[SiteSummary]) -> list[Distribution]:
    """Mix the sites' summaries by their sizes. The order of the sites changes nothing.

    A summary of the past is kept only if it is made at the sites that have most of the variable's
    values, since a tiny site cannot tell whether a variable changes or is measured often.
    """
    parts, covered, recorded = defaultdict(list), Counter[tuple](), Counter[str]()
    for site in sites:
        for own in site.features:
            parts[own.feature.key].append(own)
            covered[own.feature.key] += site.rows
        last = (own for own in site.features if own.feature.summary == "last")
        for variable, count in {category(own.feature.variable): own.count for own in last}.items():
            recorded[variable] += count
    rows, found = sum(site.rows for site in sites), []
    for key in sorted(parts):
        each = sorted(parts[key], key=lambda own: (own.count, own.mean, own.variance))
        if each[0].feature.summary == "last" or 2 * covered[key] >= covered[*key[:2], 0]:
            found.append(_mixed(each, incomplete=recorded[category(key[0])] < rows))
    return found


def _mixed(each: Sequence[FeatureSummary], incomplete: bool) -> Distribution:
    counts, means, variances, measured = np.array(
        [(own.count, own.mean, own.variance, own.measured) for own in each]
    ).T
    shares = counts / counts.sum()
    mean = means[0] + shares @ (means - means[0])  # exact if all the means are equal
    sd = np.sqrt(shares @ (variances + (means - mean) ** 2))
    points, weights = np.ravel([own.quantiles for own in each]), shares.repeat(QUANTILES)
    order = np.lexsort((weights, points))
    feature = min((own.feature for own in each), key=lambda feature: feature.variable)
    spread = points[order], weights[order] / QUANTILES
    lows, highs = zip(*(own.range for own in each), strict=True)
    return Distribution(
        feature,
        int(counts.sum()),
        mean,
        sd,
        *spread,
        shares @ measured,
        incomplete,
        (min(lows), max(highs)),
    )
