"""Forecast in the variables' own units: under usual care, under a plan, or as a counterfactual."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl
import torch
from torch import Tensor

from secondsite.learners.twin.counterfactual import inferred_draws
from secondsite.learners.twin.draws import PathNoise, shared_draws
from secondsite.learners.twin.model import TwinModel
from secondsite.learners.twin.network import TwinNetwork
from secondsite.learners.twin.origins import Origins, each_chunk, observed_future
from secondsite.learners.twin.paths import (
    RARE,
    Paths,
    around_mean,
    interval,
    over_paths,
    run_paths,
    within_range,
)
from secondsite.learners.twin.settings import ASSUMES
from secondsite.learners.twin.visit_paths import Route, paths_along, routes_to
from secondsite.sites.records.stays import Stays

RISK = "risk"
EXTRA_DIGITS = 4  # a forecast keeps this many digits after the first of its spread
NUMBER_COLUMNS = ("mean", "lower", "upper", "difference", "difference_lower", "difference_upper")


@dataclass(frozen=True)
class ForecastRequest:
    """What to forecast from O origins.

    A plan has shape (H, O, A). It holds doses in their own units, and NaN for usual care.
    """

    plan: np.ndarray
    against: np.ndarray | None  # the plan to compare with, or None for a plain forecast
    paths: int
    seed: int
    counterfactual: bool = False
    ahead: np.ndarray | None = None  # (H,) the hours that a twin of visits looks ahead
    time_unit: float = 1.0  # the hours in the unit in which those are written

    def routes(self, network: TwinNetwork) -> list[Route] | None:
        """Return the simulated visits that lead to each time ahead, if any are simulated."""
        if self.ahead is None or self.counterfactual:
            return None
        plans = [self.plan] if self.against is None else [self.plan, self.against]
        return routes_to(self.ahead, plans, network.settings.usual_gap)

    def draws(self, network: TwinNetwork) -> PathNoise:
        lengths = [len(route.hours) for route in self.routes(network) or ()]
        return shared_draws(network, max(lengths, default=len(self.plan)), self.paths, self.seed)


def forecast_stays(
    twin: TwinModel, stays: Stays, rows: np.ndarray, request: ForecastRequest
) -> Iterator[pl.DataFrame]:
    """Yield the forecast from these rows of the stays, in chunks.

    `rows` must be in ascending order. The column `origin` gives positions in `rows`.
    """
    network, steps = twin.network, len(request.plan)
    shared, routes = request.draws(network), request.routes(network)

    def work(origins: Origins) -> pl.DataFrame:
        if not request.counterfactual:
            return forecast_origins(twin, origins, request, shared, routes)
        future = observed_future(network, stays, rows[origins.index], steps)
        draws = inferred_draws(network, origins.twin_state, future, shared)
        return forecast_origins(twin, origins, request, draws, recorded=future.hours)

    return each_chunk(work, network, stays, rows, request.paths, "Forecasting")


def forecast_origins(
    twin: TwinModel,
    origins: Origins,
    request: ForecastRequest,
    draws: PathNoise,
    routes: list[Route] | None = None,
    recorded: Tensor | None = None,
) -> pl.DataFrame:
    """Return the forecast as a table with a row for each origin, step and variable.

    When two plans are compared, both use the same random draws, so only the treatment differs.
    A twin of visits follows either the request's `routes`, or the `recorded` hours (H, O) between
    the real visits.
    """
    network, last = twin.network, origins.twin_state.inputs.last
    ahead = None if request.ahead is None else torch.from_numpy(request.ahead[:, None])
    if recorded is not None:
        ahead = recorded.cpu().double().nan_to_num(network.settings.usual_gap).cumsum(0)

    def run(plan: np.ndarray) -> tuple[Paths, Tensor]:
        doses = network.scaling.scale_plan(torch.from_numpy(plan[:, origins.index]).to(last))
        if routes:
            paths = paths_along(network, origins, doses, routes, draws)
        else:
            paths = run_paths(network, origins, doses, draws, recorded)
        values = interval(network, paths.mean, paths.width, last, not request.counterfactual, ahead)
        return paths, torch.cat([values, over_paths(_doses_and_risk(twin, paths))], dim=-1)

    paths, numbers = run(request.plan)
    times = None if ahead is None else ahead.numpy() / request.time_unit
    if request.against is None:
        return _frame(twin, origins, [numbers], times)
    other, other_numbers = run(request.against)
    one, two = (
        torch.cat([within_range(network, p.values, last[:, None]), _doses_and_risk(twin, p)], -1)
        for p in (paths, other)
    )
    difference = torch.cat([numbers[:1] - other_numbers[:1], over_paths(one - two)[1:]])
    rare = (torch.minimum(paths.chance, other.chance) < RARE).any(-1).cumsum(0) > 0
    return _frame(twin, origins, [numbers, difference], times, rare)


def _doses_and_risk(twin: TwinModel, paths: Paths) -> Tensor:
    """Return each path's doses in their own units and then its risk, as (H, O, P, A + 1)."""
    doses = twin.network.scaling.doses_in_units(paths.doses)
    return torch.cat([doses, twin.calibrated(paths.logits).sigmoid()[..., None]], dim=-1)


def _frame(
    twin: TwinModel,
    origins: Origins,
    triples: list[Tensor],
    ahead: np.ndarray | None,
    rare: Tensor | None = None,
) -> pl.DataFrame:
    """Round the forecast and lay it out as a table.

    Each of `triples` has shape (3, H, O, M + A + 1), and holds a mean with its lower and upper
    bound. `rare` (H, O) marks the steps at and after a choice that usual care seldom makes.
    `ahead` (H, O or 1) has the times of the steps of a twin of visits.
    """
    variables = sorted(twin.network.variables, key=lambda variable: variable.treatment)
    # A variable that does not change within stays is left out until this stay has a value for it.
    known = (origins.twin_state.inputs.recency > 0) | twin.network.scaling.dynamic
    shown = np.tile([v.stays > 0 for v in variables] + [True], (len(known), 1))
    shown[:, : known.shape[1]] &= known.cpu().numpy()
    origin, step, variable = np.nonzero(np.repeat(shown[:, None], triples[0].shape[1], axis=1))

    numbers = torch.cat([around_mean(triple) for triple in triples]).cpu().double().numpy()
    spreads = np.array([v.spread or 1.0 for v in variables] + [1e-4])
    factor = 10.0 ** (EXTRA_DIGITS - np.floor(np.log10(spreads)))
    numbers = ((numbers * factor).round() / factor + 0.0)[:, step, origin, variable]
    names = [f"{v.name} (measured)" if v.name.casefold() == RISK else v.name for v in variables]
    frame = pl.DataFrame(
        {
            "origin": origins.index[origin],
            "step": (step + 1).astype(np.int32),
            "variable": pl.Series([*names, RISK]).gather(variable),
            **dict(zip(NUMBER_COLUMNS, numbers, strict=False)),
        }
    )
    if rare is not None:
        flags = rare.cpu().numpy()[step, origin].astype(np.int8)
        frame = frame.with_columns(rare=flags, assumes=pl.lit(ASSUMES))
    if ahead is None:
        return frame
    times = np.broadcast_to(ahead, (len(ahead), len(known)))[step, origin]
    return frame.with_columns(ahead=pl.Series(times).round_sig_figs(6))
