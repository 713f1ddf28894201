"""The report's section on how forecasts change as they look further ahead."""

from collections.abc import Callable, Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from secondsite.metrics.forecasts import Horizon, Rollouts
from secondsite.metrics.measures import MEASURES
from secondsite.report.canvas import GUIDE, draw, label, point_style
from secondsite.report.page import MOST_SITE_ROWS, Cell, Figure, ReportTable, Row, Section
from secondsite.report.words import cell

TITLE = "Forecasts by horizon"
MAX_SITES_DRAWN = 4

HorizonsBySite = Mapping[str, Sequence[Horizon]]


def horizon_section(evaluated: HorizonsBySite) -> Section:
    """Return the section's text, tables and figures, from each site's results by horizon."""
    sites = {name: horizons for name, horizons in evaluated.items() if horizons}
    if not sites:
        return Section(TITLE, ["No stay has two steps, so no forecast could be scored."])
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
        _paired("forecast_error", error, sites, lambda kind: _number(kind.relative_mse, ".3f")),
        _paired("forecast_coverage", coverage, sites, lambda kind: _number(kind.coverage, ".1%")),
        _vitals(sites),
        _risks(sites),
    ]
    figures = [
        _curves("forecast_error", error, sites, "relative_mse", 1.0),
        _curves("forecast_coverage", coverage, sites, "coverage", 0.9),
    ]
    return Section(TITLE, [text], tables=tables, figures=figures)


def _number(value: float | None, form: str) -> str:
    return "–" if value is None else format(value, form)


def _ahead(horizon: Horizon) -> str:
    return "1 step" if horizon.steps == 1 else f"{horizon.steps} steps"


def _paired(
    name: str, caption: str, sites: HorizonsBySite, show: Callable[[Rollouts], str]
) -> ReportTable:
    """Tabulate one free-running measure, with its teacher-forced value as a note."""
    rows: list[Row] = [
        [
            site,
            *(Cell(show(h.free_running), f"teacher-forced {show(h.teacher_forced)}") for h in own),
        ]
        for site, own in sites.items()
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
        [site, name, described(own[0], name), described(own[-1], name)]
        for site, own in sites.items()
        for name in own[0].free_running.variables
    ]
    steps = next(iter(sites.values()))
    header = ["Site", "Vital", *(f"{_ahead(horizon)} ahead" for horizon in (steps[0], steps[-1]))]
    caption = "Each vital's RMSE and interval, free-running and in its own units"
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

    def plot(axes: Axes) -> None:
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
        axes.yaxis.set_major_formatter(PercentFormatter(1.0, decimals=0))
        if key == "coverage":
            axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 5, 10]))
            axes.set(ylim=(min(axes.get_ylim()[0], 0.8), 1.0), ylabel="Coverage")
        else:
            axes.set(ylim=(0, None), ylabel="Share of the carried value's error")

    return draw(
        name, f"{caption}. Solid lines are free-running, and dotted ones teacher-forced.", plot, 3.0
    )
