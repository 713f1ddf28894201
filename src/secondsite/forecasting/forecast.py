"""Forecast in the variables' units: under usual care, under a plan, or as a counterfactual.

`forecast_frame` summarises a twin's simulated paths, and `single_paths` gives the paths themselves.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import polars as pl
import torch
from torch import Tensor

from secondsite.arguments import PATHS, Ahead, Sources, Times, checked
from secondsite.errors import InputError, listed
from secondsite.forecasting.average import RISK, average_effects
from secondsite.forecasting.inputs import (
    ForecastOptions,
    Plan,
    forecast_options,
    origin_rows,
    read_stays,
)
from secondsite.learners.twin.effects import ERROR_DRAWS, errors, planned_in
from secondsite.learners.twin.model import TwinModel
from secondsite.learners.twin.network import TwinNetwork
from secondsite.learners.twin.paths import (
    NORMAL_BOUND,
    RARE,
    Origins,
    PathNoise,
    Paths,
    around_mean,
    each_chunk,
    inferred_draws,
    interval,
    observed_future,
    over_paths,
    plausible,
    run_paths,
    shared_draws,
    within_range,
)
from secondsite.learners.twin.routes import Route, paths_along, routes_to
from secondsite.learners.twin.settings import ASSUMES
from secondsite.metrics.bootstrap import Z
from secondsite.notices import keep_notices, notice
from secondsite.sites.records.dictionary import Entry
from secondsite.sites.records.stays import Stays
from secondsite.sites.site import Site

MAX_ROWS = 50_000_000  # of a frame, which then takes about 3 GB
DIFFERENCE_TAIL = 0.025  # a difference has a 95% interval
EXTRA_DIGITS = 4  # a forecast keeps this many digits after the first of its spread
NUMBER_COLUMNS = ("mean", "lower", "upper", "difference", "difference_lower", "difference_upper")
ASSUMPTIONS = (
    "This rests on two assumptions that data cannot check. No hidden confounding: the model's "
    "variables hold all that drove both treatment and outcome. Overlap: patients like these "
    "sometimes got such doses."
)


@checked
@keep_notices()
def forecast_frame(twin: TwinModel, site: Sources, **arguments: Any) -> pl.DataFrame:
    """Return a frame with the columns of forecast.csv. The arguments are those of `forecast`."""
    return SiteForecast.of(twin, site, forecast_options(**arguments)).summary()[0]


@checked
@keep_notices()
def single_paths(
    twin: TwinModel,
    site: Sources,
    *,
    steps: int | None = None,
    ahead: Ahead = None,
    at: Times = None,
    plan: Any = None,
    paths: int = PATHS,
    seed: int = 0,
) -> pl.DataFrame:
    """Return the very paths that `forecast` summarises when it is given the same arguments.

    The frame has the columns `id`, `time`, `path`, `step`, `variable` and `value`. A plan adds
    `rare` and `assumes`, and a twin of visits adds `ahead`.

    The mean of the paths' risks and doses is the forecast's. That of a measurement differs by a
    little sampling error, since the forecast averages out the last step's noise by formula. The
    paths are neither calibrated nor clipped to a plausible range, so their quantiles are not the
    bounds of a measurement's interval.
    """
    options = forecast_options(steps, ahead, at, plan, paths=paths, seed=seed)
    return SiteForecast.of(twin, site, options).paths()


@dataclass(frozen=True)
class ForecastRequest:
    """What to forecast from O origins.

    A plan has shape (H, O, A). It holds doses in their units, and NaN for usual care.
    """

    plan: np.ndarray
    against: np.ndarray | None  # the plan to compare with, or None for a plain forecast
    paths: int
    seed: int
    counterfactual: bool = False
    ahead: np.ndarray | None = None  # (H,) the hours that a twin of visits looks ahead
    time_unit: float = 1.0  # the hours in the unit in which those are written

    def routes(self, twin: TwinModel) -> list[Route] | None:
        """Return the simulated visits that lead to each time ahead, if any are simulated."""
        if self.ahead is None or self.counterfactual:
            return None
        plans = [self.plan] if self.against is None else [self.plan, self.against]
        gaps = twin.correction_in_use.gaps(planned_in(*plans))
        return routes_to(self.ahead, plans, twin.network.settings.usual_gap, gaps)

    def draws(self, twin: TwinModel) -> list[PathNoise]:
        """Return the paths' draws and, if plans are compared, those that show the model's error."""
        steps = max((len(route.hours) for route in self.routes(twin) or ()), default=len(self.plan))
        draws = shared_draws(twin.network, steps, self.paths, self.seed)
        if twin.correction:
            draws = twin.correction.applied(twin.network, draws)
        if self.against is None:
            return [draws]
        return [draws, twin.correction_in_use.varied(twin.network, draws)]


@dataclass(frozen=True)
class SiteForecast:
    """A forecast at one site that has been read and checked, and is ready to be simulated."""

    twin: TwinModel
    stays: Stays  # those that the plans cover
    simulated: bool  # whether the site or the twin's training data is
    rows: np.ndarray  # (O,) the origins
    keys: pl.DataFrame  # their ids and times
    request: ForecastRequest
    dictionary: tuple[Entry, ...]  # how the site's columns were read

    @classmethod
    def of(cls, twin: TwinModel, site: Sources, options: ForecastOptions) -> Self:
        twin.require_time()
        hours, plans = options.hours_ahead(twin.network.settings), options.plans(twin)
        read = read_stays(twin, site, causal=options.causal)
        stays = _planned(read, plans)
        rows = origin_rows(stays, options.at, read.name)
        twin.note_uncorrected(planned_in(*(each.doses for each in plans)))
        keys = stays.keys().select("id", "time")[rows]
        _require_size(twin, len(rows) * options.steps, "steps, times or stays")
        plan, against = (each.for_stays(keys["id"]) for each in plans)
        request = ForecastRequest(
            plan,
            against if options.causal else None,
            options.paths,
            options.seed,
            options.counterfactual,
            hours,
            stays.clock.duration_unit,
        )
        simulated = read.simulated or twin.card.simulated
        return cls(twin, stays, simulated, rows, keys, request, read.dictionary)

    def summary(self) -> tuple[pl.DataFrame, pl.DataFrame | None]:
        """Return the mean and the interval of each variable, at each step after each origin, and
        the average difference if two plans are compared."""
        steps = len(self.request.plan)
        if self.request.counterfactual:
            if ending := (self.stays.steps_after(self.rows) < steps).sum():
                notice(
                    f"The record ends within {steps} step(s) of {ending:,} origin(s). "
                    "From there on, the counterfactual is a what-if."
                )
        elif rough := self.twin.uncalibrated:
            notice(
                f"The intervals of {listed(rough)} are not calibrated, since too few tune patients "
                "had them measured. `secondsite recalibrate` can do that at a site."
            )
        frames, shared = [], torch.zeros(())
        for frame, summed in forecast_stays(self.twin, self.stays, self.rows, self.request):
            frames.append(frame)
            shared = shared + summed.cpu().double()
        frame = self._joined(frames)
        return frame, None if self.request.against is None else self._average(frame, shared)

    def _average(self, frame: pl.DataFrame, shared: Tensor) -> pl.DataFrame:
        """Return the average effects, given the `shared` errors that `_forecast` describes."""
        variance, names = (shared / len(self.rows)).square().sum(1), _names(self.twin)
        step, variable = np.indices(variance.shape).reshape(2, -1)
        variances = pl.DataFrame(
            {
                "step": (step + 1).astype(np.int32),
                "variable": pl.Series(names).gather(variable),
                "variance": variance.flatten().numpy(),
            }
        )
        measurements = zip(names, self.twin.network.measurements, strict=False)
        spreads = {str(name): v.spread for name, v in measurements if v.dynamic}
        patient = pl.col("id").replace_strict(self.stays.ids, self.stays.patients)
        return average_effects(frame.with_columns(patient=patient), variances, spreads)

    def paths(self) -> pl.DataFrame:
        """Return the value of each variable, at each step of each path from each origin."""
        twin, network, request = self.twin, self.twin.network, self.request
        count = len(self.rows) * len(request.plan) * request.paths
        _require_size(twin, count, "paths, steps, times or stays")
        draws, routes = request.draws(twin)[0], request.routes(twin)
        ahead = None if request.ahead is None else request.ahead[:, None] / request.time_unit

        def work(origins: Origins) -> pl.DataFrame:
            paths = _simulate(network, origins, request.plan, draws, routes)
            # Unlike a forecast's bounds, these are not clipped, since that would shift their mean.
            measured = network.scaling.in_units(paths.values)
            values = {"value": torch.cat([measured, _doses_and_risk(twin, paths)], dim=-1)}
            rare = None if request.against is None else _rare(paths.chance)
            return _frame(twin, origins, values, ahead, rare)

        label = "Simulating paths"
        return self._joined(each_chunk(work, network, self.stays, self.rows, request.paths, label))

    def _joined(self, chunks: Iterable[pl.DataFrame]) -> pl.DataFrame:
        """Join the chunks, with each origin's id and time in place of its position."""
        frame = pl.concat(self.keys[c["origin"]].hstack(c.drop("origin")) for c in chunks)
        if "rare" in frame and (rare := frame["id"].filter(frame["rare"] == 1).n_unique()):
            notice(
                f"For {rare:,} of {self.keys['id'].n_unique():,} {self.stays.unit}(s), a plan "
                f"holds a choice that under {RARE:.0%} of patients like them received. Those rows "
                "have rare = 1: distrust them."
            )
        return frame


def _planned(site: Site[Stays], plans: Sequence[Plan]) -> Stays:
    """Return the stays that both plans cover."""
    stays = site.data
    for plan in plans:
        if plan.ids is None:
            continue
        covered = plan.covers(stays.ids)
        if not covered.any():
            raise InputError(
                f"No id of {plan.source}, such as {plan.ids[0]}, is one of {site.source}, such as "
                f"{stays.ids[0]}. Write them alike, or leave the column out to plan for all stays."
            )
        if unknown := (~plan.ids.is_in(site.data.ids.implode())).sum():
            notice(f"{unknown:,} id(s) of the plan are not at {site.name}.")
        if not covered.all():
            notice(f"{site.name}: {(~covered).sum():,} stay(s) have no plan, and are skipped.")
        stays = stays.select(covered)
    return stays


def _require_size(twin: TwinModel, rows_of_a_variable: int, causes: str) -> None:
    if (size := rows_of_a_variable * (len(twin.variables_in_use) + 1)) > MAX_ROWS:
        raise InputError(
            f"The result would have {size:,} rows, and the limit is {MAX_ROWS:,}. "
            f"Ask for fewer {causes}."
        )


def forecast_stays(
    twin: TwinModel, stays: Stays, rows: np.ndarray, request: ForecastRequest
) -> Iterator[tuple[pl.DataFrame, Tensor]]:
    """Yield the forecast from these rows of the stays in chunks, as `_forecast` gives them.

    `rows` must be in ascending order. The column `origin` gives positions in `rows`.
    """
    network, steps = twin.network, len(request.plan)
    shared, routes = request.draws(twin), request.routes(twin)

    def work(origins: Origins) -> tuple[pl.DataFrame, Tensor]:
        if not request.counterfactual:
            return _forecast(twin, origins, request, shared, routes)
        future = observed_future(network, stays, rows[origins.index], steps)
        draws = [inferred_draws(network, origins.twin_state, future, each) for each in shared]
        return _forecast(twin, origins, request, draws, recorded=future.hours)

    return each_chunk(work, network, stays, rows, request.paths, "Forecasting")


def forecast_origins(twin: TwinModel, origins: Origins, request: ForecastRequest) -> pl.DataFrame:
    """Return the forecast from origins that have no record after them."""
    return _forecast(twin, origins, request, request.draws(twin), request.routes(twin))[0]


def _forecast(
    twin: TwinModel,
    origins: Origins,
    request: ForecastRequest,
    draws: Sequence[PathNoise],
    routes: list[Route] | None = None,
    recorded: Tensor | None = None,
) -> tuple[pl.DataFrame, Tensor]:
    """Return the forecast as a table with a row for each origin, step and variable.

    When two plans are compared, both use the same random draws, so only the treatment differs.
    A twin of visits follows either the request's `routes`, or the `recorded` hours (H, O) between
    the real visits.

    The tensor (H, ·, M + A + 1) holds the errors of the differences that do not average out over
    origins: the model's own, and that of using few paths. They are summed over the origins, and
    scaled so that their squares add up to a variance.
    """
    network, last = twin.network, origins.twin_state.inputs.last
    ahead = None if request.ahead is None else torch.from_numpy(request.ahead[:, None])
    if recorded is not None:
        ahead = recorded.cpu().double().nan_to_num(network.settings.usual_gap).cumsum(0)
    times = None if ahead is None else ahead.numpy() / request.time_unit

    def run(plan: np.ndarray) -> tuple[Paths, Tensor]:
        paths = _simulate(network, origins, plan, draws[0], routes, recorded)
        values = interval(network, paths.mean, paths.width, last, not request.counterfactual, ahead)
        return paths, torch.cat([values, over_paths(_doses_and_risk(twin, paths))], dim=-1)

    def results(paths: Paths) -> Tensor:
        measured = within_range(network, paths.values, last[:, None])
        return torch.cat([measured, _doses_and_risk(twin, paths)], dim=-1)

    def varied(plan: np.ndarray) -> Tensor:
        found = results(_simulate(network, origins, plan, draws[1], routes, recorded))
        found[..., last.shape[-1] : -1] = 0  # the doses are no estimates of an effect
        return found

    paths, triple = run(request.plan)
    triples, rare, shared = [around_mean(triple)], None, torch.zeros(())
    if request.against is not None:
        other, other_triple = run(request.against)
        each = results(paths) - results(other)
        spread = over_paths(each, DIFFERENCE_TAIL)[1:]
        difference = around_mean(torch.cat([triple[:1] - other_triple[:1], spread]))
        under_plan = varied(request.plan)
        at_site, for_patient = errors(under_plan - varied(request.against))
        if planned_in(request.plan).any():  # under usual care, the interval is calibrated
            level = _widened(triples[0], NORMAL_BOUND * errors(under_plan)[1])
            triples = [_possible(network, level, last)]
        triples.append(_widened(difference, Z * for_patient))
        triples[1][..., -1].clamp_(-1, 1)  # the difference of two risks
        half = max(1, each.shape[2] // 2)  # the paths come in pairs with opposite noise
        pairs = (each[:, :, :half] + each[:, :, -half:]) / 2
        sampling = (pairs - pairs.mean(2, keepdim=True)) / half
        shared = torch.cat([at_site / math.sqrt(ERROR_DRAWS), sampling], dim=2).sum(1)
        rare = _rare(torch.minimum(paths.chance, other.chance))
    columns = dict(zip(NUMBER_COLUMNS, torch.cat(triples)[..., None, :], strict=False))
    return _frame(twin, origins, columns, times, rare).drop("path"), shared


def _widened(triple: Tensor, margin: Tensor) -> Tensor:
    """Add an independent error to a mean and its interval (3, ...)."""
    mean, below, above = triple[0], *torch.hypot(triple[1:] - triple[0], margin)
    return torch.stack([mean, mean - below, mean + above])


def _possible(network: TwinNetwork, triple: Tensor, last: Tensor) -> Tensor:
    """Keep a widened interval's measurements within their ranges, and its risk within 0 and 1."""
    measured, doses, risk = triple.tensor_split([last.shape[-1], -1], dim=-1)
    return torch.cat([plausible(network, measured, last), doses, risk.clamp(0, 1)], dim=-1)


def _simulate(
    network: TwinNetwork,
    origins: Origins,
    plan: np.ndarray,
    draws: PathNoise,
    routes: list[Route] | None,
    recorded: Tensor | None = None,
) -> Paths:
    """Simulate the paths from some of the origins, under the plan (H, O, A) of all of them."""
    doses = network.scaling.scale_plan(torch.from_numpy(plan[:, origins.index]).to(origins.doses))
    if routes:
        return paths_along(network, origins, doses, routes, draws)
    return run_paths(network, origins, doses, draws, recorded)


def _doses_and_risk(twin: TwinModel, paths: Paths) -> Tensor:
    """Return each path's doses in their units and then its risk, as (H, O, P, A + 1)."""
    doses = twin.network.scaling.doses_in_units(paths.doses)
    return torch.cat([doses, twin.calibrated(paths.logits).sigmoid()[..., None]], dim=-1)


def _rare(chance: Tensor) -> Tensor:
    """Mark the steps (H, O) at and after a choice that usual care seldom makes."""
    return (chance < RARE).any(-1).cumsum(0) > 0


def _names(twin: TwinModel) -> list[str]:
    """Return what a forecast calls the M measurements, the A treatments and the risk."""
    variables = sorted(twin.network.variables, key=lambda variable: variable.treatment)
    names = [f"{v.name} (measured)" if v.name.casefold() == RISK else v.name for v in variables]
    return [*names, RISK]


def _frame(
    twin: TwinModel,
    origins: Origins,
    columns: dict[str, Tensor],
    ahead: np.ndarray | None,
    rare: Tensor | None,
) -> pl.DataFrame:
    """Round the numbers, and lay them out with a row for each origin, path, step and variable.

    Each of `columns` has shape (H, O, P, M + A + 1). `ahead` (H, O or 1) has the times of the steps
    of a twin of visits.
    """
    variables = sorted(twin.network.variables, key=lambda variable: variable.treatment)
    # A variable that does not change within stays is left out until this stay has a value for it.
    known = (origins.twin_state.inputs.recency > 0) | twin.network.scaling.dynamic
    shown = np.tile([v.stays > 0 for v in variables] + [True], (len(known), 1))
    shown[:, : known.shape[1]] &= known.cpu().numpy()
    numbers = torch.stack(list(columns.values())).cpu().double().numpy()
    steps, count, paths, width = numbers.shape[1:]
    by_name = sorted(
        range(width - 1), key=lambda at: (variables[at].treatment, variables[at].name.casefold())
    )
    order = np.array([*by_name, width - 1])
    every = np.broadcast_to(shown[:, None, None, order], (count, paths, steps, width))
    origin, path, step, place = np.nonzero(every)
    variable = order[place]

    spreads = np.array([v.spread or 1.0 for v in variables] + [1e-4])
    factor = 10.0 ** (EXTRA_DIGITS - np.floor(np.log10(spreads)))
    numbers = ((numbers * factor).round() / factor + 0.0)[:, step, origin, path, variable]
    frame = pl.DataFrame(
        {
            "origin": origins.index[origin],
            "path": (path + 1).astype(np.int32),
            "step": (step + 1).astype(np.int32),
            "variable": pl.Series(_names(twin)).gather(variable),
            **dict(zip(columns, numbers, strict=True)),
        }
    )
    if rare is not None:
        flags = rare.cpu().numpy()[step, origin].astype(np.int8)
        frame = frame.with_columns(rare=flags, assumes=pl.lit(ASSUMES))
    if ahead is None:
        return frame
    times = np.broadcast_to(ahead, (steps, count))[step, origin]
    return frame.with_columns(ahead=pl.Series(times).round_sig_figs(6))
