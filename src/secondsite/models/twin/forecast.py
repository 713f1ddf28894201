"""Forecast in the variables' own units: under usual care, under a plan, or as a counterfactual."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl
import torch
from torch import Tensor

from secondsite.data.stays.stays import Stays
from secondsite.models.twin.counterfactual import inferred_draws
from secondsite.models.twin.draws import PathNoise, shared_draws
from secondsite.models.twin.model import Twin
from secondsite.models.twin.origins import Origins, each_chunk, observed_future
from secondsite.models.twin.paths import (
    RARE,
    Paths,
    around_mean,
    interval,
    over_paths,
    run_paths,
    within_range,
)

RISK = "risk"
ASSUMES = "no hidden confounding; overlap"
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


def forecast_stays(
    twin: Twin, stays: Stays, rows: np.ndarray, request: ForecastRequest
) -> Iterator[pl.DataFrame]:
    """Yield the forecast from these rows of the stays, in chunks.

    `rows` must be in ascending order. The column `origin` gives positions in `rows`.
    """
    network, steps = twin.network, len(request.plan)
    shared = shared_draws(network, steps, request.paths, request.seed)

    def work(origins: Origins) -> pl.DataFrame:
        draws = shared
        if request.counterfactual:
            future = observed_future(network, stays, rows[origins.index], steps)
            draws = inferred_draws(network, origins.twin_state, future, shared)
        return forecast_origins(twin, origins, request, draws)

    return each_chunk(work, network, stays, rows, request.paths, "Forecasting")


def forecast_origins(
    twin: Twin, origins: Origins, request: ForecastRequest, draws: PathNoise
) -> pl.DataFrame:
    """Return the forecast as a table with a row for each origin, step and variable.

    When two plans are compared, both use the same random draws, so only the treatment differs.
    """
    network, last = twin.network, origins.twin_state.inputs.last

    def run(plan: np.ndarray) -> tuple[Paths, Tensor]:
        doses = torch.from_numpy(plan[:, origins.index]).to(last)
        paths = run_paths(network, origins, network.scaling.scale_plan(doses), draws)
        values = interval(network, paths.mean, paths.width, last, not request.counterfactual)
        return paths, torch.cat([values, over_paths(_doses_and_risk(twin, paths))], dim=-1)

    paths, numbers = run(request.plan)
    if request.against is None:
        return _frame(twin, origins, [numbers])
    other, other_numbers = run(request.against)
    one, two = (
        torch.cat([within_range(network, p.values, last[:, None]), _doses_and_risk(twin, p)], -1)
        for p in (paths, other)
    )
    difference = torch.cat([numbers[:1] - other_numbers[:1], over_paths(one - two)[1:]])
    rare = (torch.minimum(paths.chance, other.chance) < RARE).any(-1).cumsum(0) > 0
    return _frame(twin, origins, [numbers, difference], rare)


def _doses_and_risk(twin: Twin, paths: Paths) -> Tensor:
    """Return each path's doses in their own units and then its risk, as (H, O, P, A + 1)."""
    doses = twin.network.scaling.doses_in_units(paths.doses)
    return torch.cat([doses, twin.calibrated(paths.logits).sigmoid()[..., None]], dim=-1)


def _frame(
    twin: Twin, origins: Origins, triples: list[Tensor], rare: Tensor | None = None
) -> pl.DataFrame:
    """Round the forecast and lay it out as a table.

    Each of `triples` has shape (3, H, O, M + A + 1), and holds a mean with its lower and upper
    bound. `rare` (H, O) marks the steps at and after a choice that usual care seldom makes.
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
    if rare is None:
        return frame
    flags = rare.cpu().numpy()[step, origin].astype(np.int8)
    return frame.with_columns(rare=flags, assumes=pl.lit(ASSUMES))
