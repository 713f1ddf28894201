"""The command `forecast`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from secondsite.arguments import ModelSource, Place, Sources, checked
from secondsite.errors import InputError, listed, require_range, suggestion
from secondsite.forecasting.forecast import ForecastRequest, forecast_stays
from secondsite.forecasting.inputs.ahead import Ahead, hours_ahead, read_ahead
from secondsite.forecasting.inputs.origins import Time, origin_rows
from secondsite.forecasting.inputs.plans import Plan, read_plan, usual_plan
from secondsite.learners.twin.model import TwinModel, load_forecaster
from secondsite.learners.twin.paths import PATHS, RARE
from secondsite.notices import keep_notices, notice
from secondsite.report.fan_chart import MAX_CHARTS, fan_charts
from secondsite.sites.records.stays import Stays
from secondsite.sites.site import Site
from secondsite.sites.sources import only_site, read_each
from secondsite.storage.atomic import require_replaceable, write_files
from secondsite.storage.spreadsheet import csv_chunks

MAX_PATHS, MAX_ROWS = 10_000, 50_000_000
ASSUMPTIONS = (
    "This rests on two assumptions that data cannot check. No hidden confounding: the model's "
    "variables hold all that drove both treatment and outcome. Overlap: patients like these "
    "sometimes got such doses. The intervals leave out the model's own error."
)
_HEADER = b"id,time,step,variable,mean,lower,upper"


@dataclass(frozen=True)
class Forecast:
    """The result of `forecast`.

    Attributes:
        path: The CSV file, if one was written.
        forecast: The content of that file.
        chart: The page of fan charts, if any were drawn.
        assumptions: What a what-if or a counterfactual rests on. A plain forecast has None.
    """

    path: Path | None
    forecast: pl.DataFrame = field(repr=False)
    chart: Path | None
    assumptions: str | None

    def _repr_html_(self) -> str:
        return f"<p>{self.assumptions or ''}</p>{self.forecast._repr_html_()}"


@checked
@keep_notices()
def forecast(
    model: ModelSource,
    site: Sources,
    out: Place | None = None,
    *,
    steps: int | None = None,
    ahead: Ahead = None,
    at: Time | Sequence[Time] | None = None,
    plan: Any = None,
    against: Any = None,
    counterfactual: bool = False,
    chart: str | Sequence[str] | None = None,
    paths: int = PATHS,
    seed: int = 0,
    device: str = "auto",
    force: bool = False,
) -> Forecast:
    """Forecast each stay's measurements and risk with a twin.

    Args:
        model: A twin's file or its run folder.
        site: A path, a data frame or the result of `describe_site`.
        out: A CSV file to write the forecasts to.
        steps: How many time steps to look ahead. For a twin of visits, a step is its usual gap.
        ahead: For a twin of visits, in place of `steps`: a time ahead such as `"6mo"`, or a list.
        at: The origin, on the data's own clock, or a list of origins. By default it is each stay's
            last step.
        plan: The doses of a what-if, as a file or a data frame. By default, care goes on as usual.
        against: A second plan to compare the first with. By default it is usual care.
        counterfactual: Whether to replay what really followed the origin, under the plan.
        chart: The id of a stay, or a list of ids, whose fan charts go into an HTML file beside
            `out`.
        paths: The number of simulated paths from each origin.
        seed: The seed of the paths' random draws.
        device: `"auto"`, `"cpu"`, `"cuda"` or `"mps"`.
        force: Whether to overwrite earlier results.

    Returns:
        The forecasts as a data frame, and the paths of any files.
    """
    steps, hours = read_ahead(steps, ahead)
    require_rollout(paths, seed, plan, against)
    if counterfactual and hours is not None:
        raise InputError(
            "`counterfactual=True` replays the recorded visits. Give `steps`, not `ahead`."
        )
    if counterfactual and at is None:
        raise InputError(
            "`counterfactual=True` replays what followed a time. Give that time as `at`."
        )
    charted = list(
        dict.fromkeys(map(str, np.ravel(np.array(() if chart is None else chart, object))))
    )
    path, page = _free_paths(out, bool(charted), force)
    twin = load_forecaster(model, device)
    hours = hours_ahead(twin.network.settings, steps, hours)
    plans = [
        usual_plan(len(twin.treatments), steps)
        if source is None
        else read_plan(source, option, twin.treatments, steps)
        for option, source in (("`plan`", plan), ("`against`", against))
    ]
    causal = plan is not None or counterfactual
    read = read_stays(twin, site, causal=causal)
    stays = _planned(read, plans)
    rows = origin_rows(stays, at, read.name)
    keys = stays.keys().select("id", "time")[rows]
    _require_size(twin, keys, steps, charted)
    _warn_of_intervals(twin, stays, rows, steps, counterfactual)

    one, other = (each.for_stays(keys["id"]) for each in plans)
    request = ForecastRequest(
        one,
        other if causal else None,
        paths,
        seed,
        counterfactual,
        hours,
        stays.clock.duration_unit,
    )
    chunks = forecast_stays(twin, stays, rows, request)
    frame = pl.concat(keys[chunk["origin"]].hstack(chunk.drop("origin")) for chunk in chunks)
    if causal and (rare := frame.filter(rare=1)["id"].n_unique()):
        notice(
            f"For {rare:,} of {keys['id'].n_unique():,} {stays.unit}(s), a plan holds a choice "
            f"that under {RARE:.0%} of patients like them received. Those rows have rare = 1: "
            "distrust them."
        )
    assumptions = ASSUMPTIONS if causal else None
    if path:
        files: dict[Path, Any] = {path: csv_chunks(frame)}
        if page:
            simulated = read.simulated or twin.card.simulated
            kind = "Counterfactual" if counterfactual else "What-if" if causal else "Forecast"
            files[page] = fan_charts(kind, stays, frame, charted, assumptions, simulated).html()
        write_files(files)
    return Forecast(path, frame, page, assumptions)


def require_rollout(paths: int, seed: int, plan: Any = None, against: Any = None) -> None:
    """Refuse options with which no paths can be simulated."""
    for option, value in (("`paths`", paths), ("`seed`", seed)):
        if not isinstance(value, Integral):
            raise InputError(f"{option} must be a whole number, not {value!r}.")
    require_range("paths", paths, 2, MAX_PATHS)
    require_range("seed", seed, 0, 2**32 - 1)
    if against is not None and plan is None:
        raise InputError("`against` is what a plan is compared with. Give `plan` too.")


def read_stays(twin: TwinModel, site: Sources, *, causal: bool) -> Site[Stays]:
    """Read and check the one site of a forecast. `causal` says that treatments will be set."""
    read = only_site(read_each(twin.reader(()), site), "A twin is rolled forward")
    twin.check_site(read)
    if causal and (unrecorded := read.data.lacking(list(twin.treatments))):
        notice(
            f"{read.name} does not record {listed(unrecorded)}: none is taken to have been given."
        )
    if read.simulated or twin.card.simulated:
        notice("These results rest on simulated data.")
    return replace(read, data=twin.readable(read.data))


def _free_paths(out: Place | None, chart: bool, force: bool) -> tuple[Path | None, Path | None]:
    """Return the paths of the CSV file and of the charts, once they are known to be free."""
    if out is None:
        if chart:
            raise InputError("A chart is written beside the forecast's file. Give `out` too.")
        return None, None
    path = Path(out)
    require_replaceable(path, _HEADER, force)
    page = path.with_name(f"{path.stem}-chart.html")
    if not chart:
        if page.exists():
            notice(f"{page.name} is of an earlier forecast. Add `chart` to renew it.")
        return path, None
    require_replaceable(page, b"<!DOCTYPE html>" if path.exists() else None, force)
    return path, page


def _planned(site: Site[Stays], plans: list[Plan]) -> Stays:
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


def _require_size(twin: TwinModel, keys: pl.DataFrame, steps: int, charted: list[str]) -> None:
    if (size := len(keys) * steps * (len(twin.variables_in_use) + 1)) > MAX_ROWS:
        raise InputError(
            f"This forecast would have {size:,} rows, and the limit is {MAX_ROWS:,}. "
            "Ask for fewer steps, times or stays."
        )
    ids = set(keys["id"]) if charted else set()
    if absent := [name for name in charted if name not in ids]:
        hint = suggestion(absent[0], keys["id"].unique(maintain_order=True).head(2000))
        raise InputError(f"`chart={absent[0]}` is not among the stays that are forecast. {hint}")
    if (charts := keys["id"].is_in(charted).sum() if charted else 0) > MAX_CHARTS:
        raise InputError(
            f"`chart` would draw {charts:,} origins, and the limit is {MAX_CHARTS}. "
            "Name fewer stays or times."
        )


def _warn_of_intervals(
    twin: TwinModel, stays: Stays, rows: np.ndarray, steps: int, counterfactual: bool
) -> None:
    if not counterfactual:
        if rough := twin.uncalibrated:
            notice(
                f"The intervals of {listed(rough)} are not calibrated, since too few tune patients "
                "had them measured. `secondsite recalibrate` can do that at a site."
            )
    elif ending := (stays.steps_after(rows) < steps).sum():
        notice(
            f"The record ends within {steps} step(s) of {ending:,} origin(s). "
            "From there on, the counterfactual is a what-if."
        )
