"""The simulated visits by which a twin of visits reaches a time ahead, or a real later visit."""

from dataclasses import dataclass, fields
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from secondsite.learners.twin.encoding import expand
from secondsite.learners.twin.layers import (
    MOST_SIMULATED_VISITS,
    visits_on_the_way,
)
from secondsite.learners.twin.network import TwinNetwork
from secondsite.learners.twin.paths import (
    Origins,
    PathNoise,
    Paths,
    each_chunk,
    interval,
    observed_future,
    run_paths,
    shared_draws,
    usual_care,
)
from secondsite.sites.records.stays import Stays

PAIR_PATHS = 24  # a mean and a width need fewer paths than the quantiles of a risk do


@dataclass(frozen=True)
class Route:
    """The simulated visits by which a path reaches one time ahead."""

    hours: np.ndarray  # (N,) from each visit to the next
    plan_step: np.ndarray  # (N,) the step of the plan whose doses hold meanwhile


def routes_to(
    ahead: np.ndarray, plans: list[np.ndarray], usual: float, gaps: np.ndarray | None = None
) -> list[Route]:
    """Return a route to each of H ascending times ahead, under plans (H, O, A).

    Step i of a plan holds from the time before it to time i. A route has a visit wherever a plan
    changes, and otherwise does not depend on the other times that were asked for. Its visits are
    about the `usual` hours apart, or come as near as they can to successive `gaps` of those.
    """
    doses = [np.nan_to_num(plan, nan=np.inf) for plan in plans]
    changes = np.flatnonzero(np.any([(d[1:] != d[:-1]).any((1, 2)) for d in doses], axis=0))
    gaps, rounding = (np.ones(1), 0.0) if gaps is None else (gaps, 0.5)
    # The hours at which so many visits are due. The last gap repeats for longer than anyone lives.
    visits = np.r_[np.arange(len(gaps) + 1), len(gaps) + 1e9]
    due = usual * np.r_[0, gaps, 1e9 * gaps[-1]].cumsum()
    routes = []
    for last in range(len(ahead)):
        steps = np.r_[changes[changes < last], last]
        legs = np.diff(np.interp(ahead[steps], due, visits), prepend=0)
        counts = visits_on_the_way(legs + rounding, 1.0)
        times = np.interp((legs / counts).repeat(counts).cumsum(), visits, due)
        routes.append(Route(np.diff(times, prepend=0), steps.repeat(counts)))
    return routes


def paths_along(
    network: TwinNetwork, origins: Origins, plan: Tensor, routes: list[Route], draws: PathNoise
) -> Paths:
    """Return where the paths stand at the end of each route, under a scaled plan (H, O, A)."""
    ends = []
    for route in routes:
        hours = torch.from_numpy(route.hours[:, None]).to(plan)
        paths = run_paths(network, origins, plan[route.plan_step], draws, hours)
        end = {field.name: getattr(paths, field.name)[-1] for field in fields(Paths)}
        ends.append(end | {"chance": paths.chance.amin(0)})
    return Paths(**{name: torch.stack([end[name] for end in ends]) for name in ends[0]})


@dataclass(frozen=True)
class PairForecasts:
    """Forecasts of N real visits from earlier ones, under usual care, in the variables' units."""

    hours: np.ndarray  # (N,) from the origin to the visit
    truth: np.ndarray  # (N, M) NaN where it was not measured
    carried: np.ndarray  # (N, M) the last value at the origin, or NaN if there is none
    forecast: np.ndarray  # (3, N, M) the mean, the lower and the upper bound
    error: np.ndarray  # (N, M) the truth less the mean, in multiples of the paths' width


def visit_pairs(stays: Stays, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Draw up to `most` pairs of a visit and a later one of the same record, as two arrays of rows.

    All the pairs are equally likely, and they are in ascending order of the first row.
    """
    later = stays.steps_after(np.arange(len(stays.time)))
    ends = later.cumsum()
    total = int(later.sum())
    drawn = np.sort(np.random.default_rng(0).choice(total, min(most, total), replace=False))
    rows = np.searchsorted(ends, drawn, side="right")
    return rows, rows + ends[rows] - drawn


def forecast_pairs(
    network: TwinNetwork, stays: Stays, rows: np.ndarray, targets: np.ndarray, label: str
) -> PairForecasts:
    """Forecast the visits `targets` from the ascending `rows`, as `forecast --ahead` would."""
    scaling, hours = network.scaling, stays.time[targets] - stays.time[rows]
    counts = visits_on_the_way(hours, network.settings.usual_gap)
    draws = shared_draws(network, MOST_SIMULATED_VISITS, PAIR_PATHS, 0)

    def work(chunk: Origins) -> np.ndarray:
        found = np.empty((6, len(chunk.index), len(scaling.measured)), np.float32)
        for count in np.unique(counts[chunk.index]).tolist():
            (places,) = np.nonzero(counts[chunk.index] == count)
            index, state = chunk.index[places], chunk.twin_state.map(itemgetter(places))
            ahead, last = torch.from_numpy(hours[index][None]).to(state.memory), state.inputs.last
            origins, plan = Origins(index, state, chunk.doses[places]), usual_care(network, count)
            gaps = (ahead / count).expand(count, -1)
            paths = run_paths(network, origins, plan, draws, gaps, risk=False)
            mean, width = paths.mean[-1:], paths.width[-1:]
            visit = observed_future(network, stays, targets[index] - 1, 1)
            truth = torch.where(visit.measured & scaling.dynamic, visit.standard, torch.nan)
            carried = torch.where(state.inputs.recency > 0, expand(last), torch.nan)
            each = [
                scaling.in_units(torch.cat([truth, carried[None]])),
                interval(network, mean, width, last, ahead=ahead)[:, 0],
                (truth - mean) / width,
            ]
            found[:, places] = torch.cat(each).cpu().numpy()
        return found

    empty = np.empty((6, 0, len(scaling.measured)))
    found = np.concatenate(
        [empty, *each_chunk(work, network, stays, rows, PAIR_PATHS, label)], axis=1
    )
    return PairForecasts(hours, found[0], found[1], found[2:5], found[5])
