"""The report's section on how forecasts change as they look further ahead."""

from collections.abc import Callable, Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from secondsite.evidence.forecasts import Horizon, Rollouts
from secondsite.evidence.measures import MEASURES
from secondsite.report.canvas import GUIDE, draw, label, point_style
from secondsite.report.page import Cell, Figure, ReportTable, Row, Section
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


def _by_horizon(sites: HorizonsBySite) -> list[tuple[Horizon, ...]]:
    """Regroup the results into one tuple for each horizon, with an entry for each site."""
    return list(zip(*sites.values(), strict=True))


def _paired(
    name: str, caption: str, sites: HorizonsBySite, show: Callable[[Rollouts], str]
) -> ReportTable:
    """Tabulate one free-running measure, with its teacher-forced value as a note."""
    rows: list[Row] = [
        [
            _ahead(each[0]),
            *(Cell(show(h.free_running), f"teacher-forced {show(h.teacher_forced)}") for h in each),
        ]
        for each in _by_horizon(sites)
    ]
    return ReportTable(name, f"{caption}, free-running", ["Ahead", *sites], rows, wide=True)


def _vitals(sites: HorizonsBySite) -> ReportTable:
    """Tabulate each vital's error and interval at the nearest and the furthest horizon."""

    def described(horizon: Horizon, name: str) -> Cell:
        if not (found := horizon.free_running.variables.get(name)):
            return Cell("–", "not measured")
        return Cell(f"{found.rmse:.3g}", f"covers {found.coverage:.0%}, {found.width:.3g} wide")

    steps = _by_horizon(sites)
    names = dict.fromkeys(name for first in steps[0] for name in first.free_running.variables)
    rows: list[Row] = [
        [f"{name}, {_ahead(each[0])}", *(described(horizon, name) for horizon in each)]
        for name in names
        for each in (steps[0], steps[-1])
    ]
    caption = "Each vital's RMSE and interval, free-running and in its own units"
    return ReportTable("forecast_vitals", caption, ["Vital", *sites], rows, wide=True)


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
    return ReportTable("forecast_risk", caption, header, rows)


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
