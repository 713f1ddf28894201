"""What a twin adds to a report: how well it forecasts, on a grid of steps or at later visits."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from secondsite.forecasting.scoring import (
    YEAR_BANDS,
    Band,
    Evidence,
    GridErrors,
    Horizon,
    NextStep,
    Pair,
    Rollouts,
    VisitErrors,
    horizon_errors,
    visit_errors,
)
from secondsite.learners.twin.model import TwinModel
from secondsite.metrics.forecasts import Paired
from secondsite.metrics.measures import MEASURES
from secondsite.report.canvas import GUIDE, draw, label, point_style
from secondsite.report.page import (
    MOST_SITE_ROWS,
    Cell,
    Figure,
    ReportTable,
    Row,
    Section,
    Supplement,
)
from secondsite.report.words import cell, significant, with_interval
from secondsite.sites.records.stays import Stays
from secondsite.sites.site import Site

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_SITES_DRAWN = 4
_PAIRED_HEADER = ("The twin", "The last value", "Difference", "Coverage")

HorizonsBySite = Mapping[str, Sequence[Horizon]]


def forecast_supplement(
    evidence: Mapping[str, Evidence], headings: Mapping[str, str]
) -> Supplement:
    """Return the sections and measures on forecasts. Both mappings are by the sites' names."""
    shown = {heading: evidence[name] for name, heading in headings.items()}
    if visits := {site: found for site, found in shown.items() if isinstance(found, VisitErrors)}:
        sections = [_visit_section(visits)]
    else:
        grids = {site: found for site, found in shown.items() if isinstance(found, GridErrors)}
        sections = [
            _next_step_section({site: found.next_step for site, found in grids.items()}),
            _horizon_section({site: found.by_time_ahead for site, found in grids.items()}),
        ]
    return Supplement(
        sections=sections,
        measures={name: found.measures() for name, found in evidence.items()},
        metrics={"forecasts": {name: found.by_time_ahead for name, found in evidence.items()}},
    )


def interval_supplement(
    original: TwinModel, recalibrated: TwinModel, site: Site[Stays], resamples: int
) -> Supplement:
    """Return the section that shows a twin's forecasts before and after recalibration."""
    twins = {"Original": original, "Recalibrated": recalibrated}
    before: object
    after: object
    if original.network.by_visit:
        visits = {name: visit_errors(twin, site.data, resamples) for name, twin in twins.items()}
        section = _visit_section(visits)
        before, after = (found.by_time_ahead for found in visits.values())
    else:
        grids = {name: horizon_errors(twin, site.data, resamples) for name, twin in twins.items()}
        section = _horizon_section(grids)
        before, after = grids.values()
    metrics = {"forecasts": {site.name: after}, "original_forecasts": {site.name: before}}
    return Supplement(sections=[section], metrics=metrics)


def _next_step_section(sites: Mapping[str, NextStep]) -> Section:
    """Tabulate the errors of forecasts one step ahead, from each site's results by its heading."""

    def versus(pair: Pair, baseline: str) -> Cell:
        twin, repeated = map(significant, pair)
        return twin if pair[0].value is None else Cell(twin.text, f"{baseline} {repeated.text}")

    names = list(dict.fromkeys(name for found in sites.values() for name in found.vital_rmse))
    header = ["Site", "Latent state (MSE)", *(f"{name} (RMSE)" for name in names)]
    rows: list[Row] = [
        [
            site,
            versus(found.latent_mse, "persistence"),
            *(versus(found.vital_rmse[n], "carried forward") for n in names),
        ]
        for site, found in sites.items()
    ]
    note = (
        "MSE is the mean squared error, and RMSE is its square root, in the units of each vital "
        "sign. The latent state is the twin's internal summary of a stay. Its scale differs "
        "between models, so compare its MSE only with that of persistence in the same cell."
    )
    caption = "The twin's error, compared with that of repeating the last value"
    table = ReportTable("next_step", caption, header, rows, note, 5, MOST_SITE_ROWS)
    return Section("Forecast of the next step", tables=[table])


def _horizon_section(evaluated: HorizonsBySite) -> Section:
    """Return the section's text, tables and figures, from each site's results by horizon."""
    title = "Forecasts by horizon"
    sites = {name: horizons for name, horizons in evaluated.items() if horizons}
    if not sites:
        return Section(title, ["No stay has two steps, so no forecast could be scored."])
    text = (
        "These forecasts start from a sample of origins, and assume usual care. A free-running "
        "forecast sees nothing after its origin. A teacher-forced forecast sees the real record up "
        "to the step before the one that it predicts, and for the risk it sees that step too. The "
        "gap between the two is therefore the cost of looking further ahead. Steps after the end "
        "of a stay are not scored."
    )
    error = "Mean squared error of the vitals, relative to that of carrying the last value forward"
    coverage = "Coverage of the vitals' 90% intervals"
    tables = [
        _by_horizon("forecast_error", error, sites, lambda kind: _number(kind.relative_mse, ".3f")),
        _by_horizon(
            "forecast_coverage", coverage, sites, lambda kind: _number(kind.coverage, ".1%")
        ),
        _vitals(sites),
        _risks(sites),
    ]
    figures = [
        _curves("forecast_error", error, sites, "relative_mse", 1.0),
        _curves("forecast_coverage", coverage, sites, "coverage", 0.9),
    ]
    return Section(title, [text], tables=tables, figures=figures)


def _number(value: float | None, form: str) -> str:
    return "–" if value is None else format(value, form)


def _ahead(horizon: Horizon) -> str:
    return "1 step" if horizon.steps == 1 else f"{horizon.steps} steps"


def _by_horizon(
    name: str, caption: str, sites: HorizonsBySite, show: Callable[[Rollouts], str]
) -> ReportTable:
    """Tabulate one free-running measure, with its teacher-forced value as a note."""
    rows: list[Row] = [
        [
            site,
            *(
                Cell(show(h.free_running), f"teacher-forced {show(h.teacher_forced)}")
                for h in horizons
            ),
        ]
        for site, horizons in sites.items()
    ]
    header = ["Site", *(f"{_ahead(horizon)} ahead" for horizon in next(iter(sites.values())))]
    return ReportTable(name, f"{caption}, free-running", header, rows, most_rows=MOST_SITE_ROWS)


def _vitals(sites: HorizonsBySite) -> ReportTable:
    """Tabulate each vital's error and interval at the nearest and the furthest horizon."""

    def described(horizon: Horizon, name: str) -> Cell:
        if not (found := horizon.free_running.variables.get(name)):
            return Cell("–", "measured in too few patients")
        return Cell(f"{found.rmse:.3g}", f"covers {found.coverage:.0%}, {found.width:.3g} wide")

    rows: list[Row] = [
        [site, name, described(horizons[0], name), described(horizons[-1], name)]
        for site, horizons in sites.items()
        for name in horizons[0].free_running.variables
    ]
    steps = next(iter(sites.values()))
    header = ["Site", "Vital", *(f"{_ahead(horizon)} ahead" for horizon in (steps[0], steps[-1]))]
    caption = "Each vital's RMSE and interval, free-running and in its units"
    return ReportTable("forecast_vitals", caption, header, rows, most_rows=MOST_SITE_ROWS)


def _risks(sites: HorizonsBySite) -> ReportTable:
    """Tabulate the calibration of the forecast risk at each site and horizon."""
    keys = ("observed_expected", "slope")
    header = ["Site", *(f"{MEASURES[k].name}, {kind}" for k in keys for kind in ("free", "forced"))]
    rows: list[Row] = [
        [
            f"{name}, {_ahead(h)}",
            *(cell(kind.risk[k], k) for k in keys for kind in (h.free_running, h.teacher_forced)),
        ]
        for name, horizons in sites.items()
        for h in horizons
    ]
    caption = "Calibration of the risk, free-running and teacher-forced"
    return ReportTable("forecast_risk", caption, header, rows, most_rows=MOST_SITE_ROWS)


def _curves(name: str, caption: str, sites: HorizonsBySite, key: str, guide: float) -> Figure:
    """Plot the measure `key` against the horizon, with a reference line at `guide`."""

    def plot(axes: "Axes") -> None:
        axes.axhline(guide, **GUIDE)
        for index, (site, horizons) in enumerate(list(sites.items())[-MAX_SITES_DRAWN:]):
            steps, style = [h.steps for h in horizons], point_style(index)
            free, forced = (
                [getattr(getattr(h, kind), key) for h in horizons]
                for kind in ("free_running", "teacher_forced")
            )
            del style["linestyle"]
            axes.plot(steps, free, "-", label=label(site), **style)
            axes.plot(steps, forced, ":", mfc="white", **style)
        axes.set(xlabel="Steps ahead", xticks=steps)
        axes.yaxis.set_major_formatter("{x:.0%}")
        if key == "coverage":
            axes.locator_params("y", nbins=5, steps=[1, 5, 10])
            axes.set(ylim=(min(axes.get_ylim()[0], 0.8), 1.0), ylabel="Coverage")
        else:
            axes.set(ylim=(0, None), ylabel="Share of the carried value's error")

    return draw(
        name, f"{caption}. Solid lines are free-running, and dotted ones teacher-forced.", plot, 3.0
    )


def _visit_section(sites: Mapping[str, VisitErrors]) -> Section:
    """Return the section's text and tables, from each site's results by its heading."""
    text = (
        "Each forecast starts at a visit, sees nothing after it, and assumes usual care. It is "
        "made for the time at which the later visit really took place, and is compared with "
        "carrying the last value forward. A negative difference favours the twin. Coverage is the "
        "share of the values that fell within their 90% intervals."
    )
    rows: list[Row] = [
        [name, site, *_cells(errors)]
        for site, found in sites.items()
        for name, errors in found.next_visit.items()
    ]
    caption = "The root mean squared error at the next visit, in each measurement's units"
    header = ["Measurement", "Site", *_PAIRED_HEADER]
    tables = [ReportTable("next_visit", caption, header, rows, most_rows=MOST_SITE_ROWS)]
    tables += [_states(sites), _by_time_ahead(sites)]
    return Section("Forecasts of later visits", [text], tables=[t for t in tables if t.rows])


def _cells(errors: Paired) -> list[Cell]:
    if errors.carried.value is None:
        return [significant(errors.carried), *[Cell("–")] * 3]
    decimals = max(0, 2 - math.floor(math.log10(errors.carried.value or 1)))
    three = errors.twin, errors.carried, errors.difference
    cells = [with_interval(one, f"z,.{decimals}f") for one in three]
    return [*cells, with_interval(errors.coverage, "z.0%")]


def _states(sites: Mapping[str, VisitErrors]) -> ReportTable:
    rows: list[Row] = []
    for site, found in sites.items():
        if found.image_state:
            rows.append(["Image state", site, *_cells(found.image_state)])
        rows.append(["Latent state", site, *map(significant, found.latent_mse), "–", "–"])
    note = (
        "The latent state is the twin's internal summary of a visit. Its scale differs between "
        "models, so compare its error only with that of the last value beside it."
    )
    if any(found.image_state for found in sites.values()):
        note += (
            " The image state is the few numbers by which the twin describes a photograph. Each "
            "had a variance of 1 in training."
        )
    caption = "The mean squared error of the twin's states at the next visit"
    header = ["State", "Site", *_PAIRED_HEADER]
    return ReportTable("next_state", caption, header, rows, note, most_rows=MOST_SITE_ROWS)


def _by_time_ahead(sites: Mapping[str, VisitErrors]) -> ReportTable:
    def cells(band: Band) -> Row:
        error, coverage = _number(band.relative_mse, ".2f"), _number(band.coverage, ".0%")
        return [f"{band.forecasts:,}", error, coverage]

    rows: list[Row] = [
        [_band_name(*band.years), site, *cells(band)]
        for site, found in sites.items()
        for band in found.by_time_ahead
    ]
    header = ["Time ahead", "Site", "Forecasts", "Relative error", "Coverage"]
    note = (
        "The relative error is the twin's mean squared error divided by that of the last value. It "
        "and the coverage are means over the measurements."
    )
    caption = "Forecasts of any later visit, by how far ahead it was"
    return ReportTable("forecast_error", caption, header, rows, note, most_rows=MOST_SITE_ROWS)


def _band_name(start: float, end: float) -> str:
    if end <= 1:
        return f"{12 * start:g} to {12 * end:g} months"
    return f"Over {start:g} years" if end == YEAR_BANDS[-1] else f"{start:g} to {end:g} years"
