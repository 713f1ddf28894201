"""Forecasts in the variables' own units: under usual care, under a plan, or as a counterfactual."""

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
DIGITS = 4  # of a variable's spread, to which its forecast is rounded
FIGURES = ("mean", "lower", "upper", "difference", "difference_lower", "difference_upper")


@dataclass(frozen=True)
class ForecastRequest:
    """What is asked of O origins. A plan is (H, O, A) doses in own units, NaN for usual care."""

    plan: np.ndarray
    against: np.ndarray | None  # to compare with; None for a plain forecast
    paths: int
    seed: int
    counterfactual: bool = False


def forecast_stays(
    twin: Twin, stays: Stays, rows: np.ndarray, question: ForecastRequest
) -> Iterator[pl.DataFrame]:
    """Pieces of the forecast from the ascending `rows`. The column `origin` indexes those."""
    network, steps = twin.network, len(question.plan)
    shared = shared_draws(network, steps, question.paths, question.seed)

    def work(origins: Origins) -> pl.DataFrame:
        draws = shared
        if question.counterfactual:
            facts = observed_future(network, stays, rows[origins.index], steps)
            draws = inferred_draws(network, origins.moment, facts, shared)
        return forecast_origins(twin, origins, question, draws)

    return each_chunk(work, network, stays, rows, question.paths, "Forecasting")


def forecast_origins(
    twin: Twin, origins: Origins, question: ForecastRequest, draws: PathNoise
) -> pl.DataFrame:
    """A row for each origin, step and variable."""
    network, last = twin.network, origins.moment.inputs.last

    def run(plan: np.ndarray) -> tuple[Paths, Tensor]:
        doses = torch.from_numpy(plan[:, origins.index]).to(last)
        paths = run_paths(network, origins, network.scaling.scale_plan(doses), draws)
        values = interval(network, paths.mean, paths.width, last, not question.counterfactual)
        return paths, torch.cat([values, over_paths(_doses_and_risk(twin, paths))], dim=-1)

    paths, figures = run(question.plan)
    if question.against is None:
        return _frame(twin, origins, [figures])
    other, theirs = run(question.against)
    one, two = (
        torch.cat([within_range(network, p.values, last[:, None]), _doses_and_risk(twin, p)], -1)
        for p in (paths, other)
    )
    difference = torch.cat([figures[:1] - theirs[:1], over_paths(one - two)[1:]])
    rare = (torch.minimum(paths.chance, other.chance) < RARE).any(-1).cumsum(0) > 0
    return _frame(twin, origins, [figures, difference], rare)


def _doses_and_risk(twin: Twin, paths: Paths) -> Tensor:
    """(H, O, P, A + 1)."""
    doses = twin.network.scaling.doses_in_units(paths.doses)
    return torch.cat([doses, twin.calibrated(paths.logits).sigmoid()[..., None]], dim=-1)


def _frame(
    twin: Twin, origins: Origins, triples: list[Tensor], rare: Tensor | None = None
) -> pl.DataFrame:
    """Each of `triples` is (3, H, O, M + A + 1): a mean and its bounds."""
    variables = sorted(twin.network.variables, key=lambda variable: variable.treatment)
    # Nothing can be said of a variable that never changes, until the stay has given it.
    known = (origins.moment.inputs.recency > 0) | twin.network.scaling.dynamic
    shown = np.tile([v.stays > 0 for v in variables] + [True], (len(known), 1))
    shown[:, : known.shape[1]] &= known.cpu().numpy()
    origin, step, variable = np.nonzero(np.repeat(shown[:, None], triples[0].shape[1], axis=1))

    figures = torch.cat([around_mean(triple) for triple in triples]).cpu().double().numpy()
    spreads = np.array([v.spread or 1.0 for v in variables] + [1e-4])
    factor = 10.0 ** (DIGITS - np.floor(np.log10(spreads)))
    figures = ((figures * factor).round() / factor + 0.0)[:, step, origin, variable]
    names = [f"{v.name} (measured)" if v.name.casefold() == RISK else v.name for v in variables]
    frame = pl.DataFrame(
        {
            "origin": origins.index[origin],
            "step": (step + 1).astype(np.int32),
            "variable": pl.Series([*names, RISK]).gather(variable),
            **dict(zip(FIGURES, figures, strict=False)),
        }
    )
    if rare is None:
        return frame
    flags = rare.cpu().numpy()[step, origin].astype(np.int8)
    return frame.with_columns(rare=flags, assumes=pl.lit(ASSUMES))
