"""The command `forecast`, and the function `follow`, which runs a twin as new rows arrive."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import polars as pl

from secondsite.arguments import PATHS, Ahead, ModelSource, Place, Sources, Times, checked
from secondsite.errors import InputError
from secondsite.forecasting.average import RISK
from secondsite.forecasting.forecast import ASSUMPTIONS, SiteForecast
from secondsite.forecasting.inputs import as_list, forecast_options
from secondsite.forecasting.live import LivePatient
from secondsite.learners.twin.model import load_forecaster
from secondsite.notices import keep_notices, notice
from secondsite.report.page import ReportTable, Row
from secondsite.report.patient import patient_page, require_chartable
from secondsite.sites.sources import in_sheet
from secondsite.storage.writing import (
    CSV,
    csv_chunks,
    require_named,
    require_replaceable,
    write_files,
)

_MOST_SHOWN = 10  # average effects in the terminal
_HEADER = b"id,time,step,variable,mean,lower,upper"


@dataclass(frozen=True)
class Forecast:
    """The result of `forecast`.

    Attributes:
        path: The CSV file, if one was written.
        forecast: The content of that file.
        chart: The patients' page, if one was asked for.
        assumptions: What a what-if or a counterfactual rests on. A plain forecast has None.
        units: A sentence that gives the units of the columns of times.
        average: The mean difference over the site's stays for each step and variable, with its 95%
            confidence interval and its E-value. A plain forecast has None.
    """

    path: Path | None
    forecast: pl.DataFrame = field(repr=False)
    chart: Path | None
    assumptions: str | None
    units: str = ""
    average: pl.DataFrame | None = field(default=None, repr=False)

    @property
    def table(self) -> ReportTable | None:
        """The last step's average effects on the risk and on the most changed variables."""
        if self.average is None:
            return None
        last = self.average.filter(pl.col("step") == pl.col("step").max())
        order = pl.col("variable") == RISK, "e_value_limit", "e_value"
        rows: list[Row] = []
        for row in last.sort(order, descending=True).head(_MOST_SHOWN).iter_rows(named=True):
            effect = "{difference:+.3g} ({difference_lower:+.3g} to {difference_upper:+.3g})"
            e_value = "" if row["e_value"] is None else "{e_value:.2f} ({e_value_limit:.2f})"
            rows.append([row["variable"], effect.format(**row), e_value.format(**row)])
        step, origins = last.select("step", "origins").row(0)
        return ReportTable(
            "average",
            f"The plan's average effect at step {step}, over {origins:,} origin(s)",
            ["Variable", "Difference (95% CI)", "E-value (for the CI)"],
            rows,
            "To explain an effect away, a hidden confounder would need a risk ratio of at least "
            "the E-value with both the treatment and the outcome.",
        )

    def _repr_html_(self) -> str:
        return f"<p>{self.units} {self.assumptions or ''}</p>{self.forecast._repr_html_()}"


@checked
@keep_notices()
def forecast(
    model: ModelSource,
    site: Sources,
    out: Place | None = None,
    *,
    steps: int | None = None,
    ahead: Ahead = None,
    at: Times = None,
    plan: Any = None,
    against: Any = None,
    counterfactual: bool = False,
    chart: str | int | Sequence[str | int] | None = None,
    paths: int = PATHS,
    seed: int = 0,
    device: str = "auto",
    force: bool = False,
    sheet: str | None = None,
) -> Forecast:
    """Forecast each stay's measurements and risk with a twin.

    Args:
        model: A twin's file or its run folder. In Python it may be a fitted learner or a run.
        site: The site whose stays to forecast.
        out: The CSV file to write. A what-if's average effects go into a second one beside it.
        steps: How many time steps to look ahead. For a twin of visits, a step is its usual gap.
        ahead: For a twin of visits, in place of `steps`: one or more times ahead, such as "6mo".
        at: One or more times to start from: a time into the stay such as "13h", a date, or "all"
            for every step. By default it is each stay's last step.
        plan: A table of doses, with the columns step, each treatment and optionally id. By default,
            care goes on as usual.
        against: A second plan to compare the first with. By default it is usual care.
        counterfactual: Replay what really followed `at`, as it would have gone under the plan.
        chart: The ids of one or more stays, whose page for a clinician is written beside `out`.
        paths: The number of simulated paths from each origin.
        seed: The seed of the paths' random draws.
        device: Where to compute: "cpu", "cuda", "mps", or "auto" for a GPU if there is one.
        force: Overwrite a file that is not an earlier forecast.
        sheet: The sheet to read in the site's Excel workbook, if there are several.

    Returns:
        The forecasts as a data frame, and the paths of any files.
    """
    (site,) = in_sheet(sheet, site)
    options = forecast_options(
        steps, ahead, at, plan, against, counterfactual, paths=paths, seed=seed
    )
    charted = list(dict.fromkeys(map(str, as_list(chart))))
    path = _free_path(out, force)
    page = _beside(path, "chart.html", b"<!DOCTYPE html>", bool(charted), force)
    means = _beside(path, "average.csv", b"step,variable,", options.causal, force)
    if charted and not page:
        raise InputError("A chart is written beside the forecast's file. Give `out` too.")
    prepared = SiteForecast.of(load_forecaster(model, device), site, options)
    require_chartable(charted, prepared.keys["id"])
    frame, average = prepared.summary()
    if path:
        charts = {page: patient_page(prepared, frame, charted).html()} if page else {}
        averages = {means: csv_chunks(average)} if means and average is not None else {}
        write_files({path: csv_chunks(frame), **averages, **charts})
    return Forecast(
        path,
        frame,
        page,
        ASSUMPTIONS if options.causal else None,
        prepared.stays.clock.units,
        average,
    )


def _free_path(out: Place | None, force: bool) -> Path | None:
    """Return the path of the CSV file, once it is known to be free."""
    if out is None:
        return None
    require_named(path := Path(out), CSV)
    require_replaceable(path, _HEADER, force)
    return path


def _beside(
    path: Path | None, ending: str, header: bytes, wanted: bool, force: bool
) -> Path | None:
    """Return the free path of a further file that starts with `header`, if it is `wanted`."""
    if path is None:
        return None
    other = path.with_name(f"{path.stem}-{ending}")
    if wanted:
        require_replaceable(other, header if path.exists() else None, force)
    elif other.exists():
        notice(f"{other.name} is of an earlier forecast, and has not been renewed.")
    return other if wanted else None


@checked
def follow(model: ModelSource) -> LivePatient:
    """Follow a new stay with a twin, one row at a time.

    The twin runs on the CPU.

    Args:
        model: A twin's file or its run folder, a fitted `Twin` or a run.

    Returns:
        A live patient, to be given each new row with `update`.
    """
    twin = load_forecaster(model, "cpu")
    if twin.card.simulated:
        notice("This twin has learned from simulated data.")
    return LivePatient(twin)
