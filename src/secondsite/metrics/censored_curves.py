"""What a report draws of censored data: calibration at the horizon, and risk groups over time."""

from dataclasses import dataclass, replace

import numpy as np

from secondsite.disclosure import Count, shown
from secondsite.metrics.calibration_curve import GROUPS, CalibrationPlot, calibration_plot
from secondsite.metrics.censoring import FollowUp

RISK_GROUPS, FEWEST_IN_GROUP = 4, 25
DRAWN_TIMES, COUNTED_TIMES = 61, 5  # evenly spaced from 0 to the horizon


@dataclass(frozen=True)
class RiskGroup:
    """The rows whose predicted risks lie between two quantiles."""

    mean_risk: float
    observed: np.ndarray  # (DRAWN_TIMES,) the observed risk by each time
    at_risk: list[Count]  # (COUNTED_TIMES,) the rows still followed then, as they may be published


def _quantile_groups(risks: np.ndarray, count: int) -> list[np.ndarray]:
    """Return the masks of up to `count` groups of rising risk. Equal risks stay together."""
    group = np.searchsorted(np.quantile(risks, np.arange(1, count) / count), risks)
    return [group == at for at in np.unique(group)]


def risk_groups(follow_up: FollowUp, risks: np.ndarray, limit: int) -> list[RiskGroup]:
    """Return the quarters of the rows by their risk, or fewer groups if there are few rows."""
    found, count = [], int(np.clip(len(risks) // max(FEWEST_IN_GROUP, limit), 1, RISK_GROUPS))
    drawn, counted = (np.linspace(0, follow_up.horizon, n) for n in (DRAWN_TIMES, COUNTED_TIMES))
    for rows in _quantile_groups(risks, count):
        own = follow_up.select(rows)
        at_risk = [shown(int((own.time >= time).sum()), limit) for time in counted]
        found.append(RiskGroup(float(risks[rows].mean()), own.observed_by(drawn), at_risk))
    return found


def calibration_at_horizon(
    follow_up: FollowUp,
    risks: np.ndarray,
    patient: np.ndarray,
    labels: np.ndarray,
    rows: np.ndarray,
) -> CalibrationPlot:
    """The smooth curve is fitted to the known `rows`, which are repeated by their weights. Each
    tenth of the risks has its own estimate of the observed risk."""
    tenths = _quantile_groups(risks, GROUPS)
    predicted, observed = np.array([(risks[t].mean(), follow_up.observed_in(t)) for t in tenths]).T
    plot = calibration_plot(labels[rows], risks[rows], patient[rows])
    return replace(plot, groups=(predicted, observed))
