"""The results of `explain`, and its report on a model of tables: which variables move the risks."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from secondsite.disclosure import Limits, is_small
from secondsite.errors import InputError, listed, suggestion
from secondsite.learners.abilities import Contributions, Explainable
from secondsite.notices import notice
from secondsite.report.canvas import COLOURS, GUIDE, draw, label
from secondsite.report.page import (
    Content,
    Figure,
    Page,
    ReportTable,
    Row,
    Section,
    closing_sections,
)
from secondsite.report.results import Report
from secondsite.report.words import percent
from secondsite.report.writer import write_folder
from secondsite.sites.records.levels import level_of, variable_of
from secondsite.sites.records.stays import Stays
from secondsite.sites.records.visits import PHOTOGRAPH, Visits
from secondsite.sites.site import Site

if TYPE_CHECKING:
    from matplotlib.axes import Axes

PATIENTS, CONTRIBUTIONS, GALLERY = "patients.html", "contributions.csv", "gallery.html"
BASELINE = "(baseline)"
MOST_ROWS = 2000  # on which the variables are ranked
MOST_STAYS = 400  # from which those rows come, if stays have many steps
MOST_NAMED = 50
MOST_BARS = 15
CAUTION = (
    "This describes the model, and not what causes the event. Variables that are correlated share "
    "their part, and changing a variable need not change a patient's real risk."
)


@dataclass(frozen=True)
class TableExplanation(Report):
    """The result of `explain` for a table.

    Attributes:
        importance: How far each variable moves the logit on average, with the furthest first.
        contributions: For each row of the named patients, each variable's part in the logit.
    """

    importance: pl.DataFrame
    contributions: pl.DataFrame

    @property
    def pages(self) -> dict[str, Path]:
        """The pages beside the report that show single patients, by name."""
        written = len(self.contributions) and self.folder
        return {"Patients": written / PATIENTS} if written else {}


@dataclass(frozen=True)
class Explanation(Report):
    """The result of `explain` for photographs.

    Attributes:
        shares: For each image that has lesion masks, the share of each map that lies on them.
    """

    shares: pl.DataFrame

    @property
    def gallery(self) -> Path | None:
        """The page that shows the photographs with their maps."""
        return self.folder and self.folder / GALLERY

    @property
    def pages(self) -> dict[str, Path]:
        """The pages beside the report that show single patients, by name."""
        return {"Gallery": self.gallery} if self.gallery else {}


def explain_table(
    model: Explainable,
    sites: Sequence[Site[Stays]],
    patients: Sequence[str],
    out: Path | None,
    force: bool,
) -> TableExplanation:
    """Rank the variables at some sites, explain the named patients, and write it all to `out`."""
    named = _named_stays(sites, patients)
    simulated = model.card.simulated or any(site.simulated for site in sites)
    sample, chosen = _sample(sites)
    found = calibrated_contributions(model, sample, chosen)
    sizes = np.abs(found.values - found.values.mean(0)).mean(0)
    importance = pl.DataFrame({"variable": found.variables, "importance": sizes})
    limit = Limits.strictest(site.data.limits for site in sites).min_cell_count
    patient = sample.patients.gather(sample.stay_of_row[chosen])
    apart = found.values != np.quantile(found.values, 0.5, axis=0, method="lower")
    few = np.array([is_small(patient.filter(rows).n_unique(), limit) for rows in apart.T], bool)
    if few.any():  # the importance of a rare flag is its coefficient times twice its share
        notice(
            f"The importance of {listed(importance['variable'].filter(few))} is left out, since it "
            f"rests on under {limit} patients."
        )
    importance = importance.filter(~few).sort("importance", "variable", descending=[True, False])
    overall = _importance_sections(dict(importance.rows()), int(chosen.sum()), found.meaning)
    page = Page("What moves the risk", [*overall, *closing_sections()], simulated)
    metrics = {"importance": dict(importance.rows()), "rows": int(chosen.sum())}
    frame, files = pl.DataFrame(), dict[str, Content]()
    if named:
        frames, sections = zip(*(_explained(model, site) for site in named), strict=True)
        frame = pl.concat(frames, how="vertical_relaxed")
        opening = Section("Summary", [found.meaning, CAUTION])
        files[PATIENTS] = Page("What moves each patient's risk", [opening, *sections], simulated)
        files[CONTRIBUTIONS] = frame
    table, excerpts = overall[1].tables[0], overall[1:]
    fields = write_folder(out, page, metrics, files, force, table=table, excerpts=excerpts)
    return TableExplanation(**fields, importance=importance, contributions=frame)


def calibrated_contributions(model: Explainable, stays: Stays, chosen: np.ndarray) -> Contributions:
    """Return the contributions to the logit of the calibrated risk."""
    found, (calibration,) = model.contributions(stays, chosen), model.card.calibration
    base = None if found.base is None else calibration.intercept + calibration.slope * found.base
    return replace(found, values=calibration.slope * found.values, base=base)


def _sample(sites: Sequence[Site[Stays]]) -> tuple[Stays, np.ndarray]:
    """Draw stays from all the sites, and the mask of some of their rows. The seed is fixed."""
    rng, sizes = np.random.default_rng(0), [len(site.data) for site in sites]
    drawn = rng.permutation(sum(sizes)) < (MOST_STAYS if sites[0].data.target.timed else MOST_ROWS)
    masks = np.split(drawn, np.cumsum(sizes)[:-1])
    stays = sites[0].data.pool([s.data.select(m) for s, m in zip(sites, masks, strict=True)])
    return stays, rng.permutation(len(stays.time)) < MOST_ROWS


def _named_stays(sites: Sequence[Site[Stays]], patients: Sequence[str]) -> list[Site[Stays]]:
    """Return each named stay as a site of its own. A patient's name stands for all their stays."""
    found = []
    for name in dict.fromkeys(patients):
        for key in ("ids", "patients"):
            masks = [(getattr(site.data, key) == name).to_numpy() for site in sites]
            if holding := [(s, mask) for s, mask in zip(sites, masks, strict=True) if mask.any()]:
                break
        else:
            ids = (known for site in sites for known in site.data.ids.head(1000))
            raise InputError(f"There is no patient or stay {name!r}. {suggestion(name, ids)}")
        if len(holding) > 1:
            notice("A named patient is at several sites, so each of them is explained.")
        for site, mask in holding:
            each = (np.arange(len(mask)) == at for at in np.flatnonzero(mask))
            found += [replace(site, data=site.data.select(stay)) for stay in each]
        if len(found) > MOST_NAMED:
            raise InputError(f"`patient` names over {MOST_NAMED} stays, which is the limit.")
    return found


def _explained(model: Explainable, site: Site[Stays]) -> tuple[pl.DataFrame, Section]:
    """Return one stay's contributions at every step, and a section on its highest risk."""
    stay = site.data
    found = calibrated_contributions(model, stay, np.ones(len(stay.time), bool))
    risks, keys = model.card.risks(model.logits(stay))[:, 0], stay.keys()
    names, values = found.variables, found.values
    if found.base is not None:
        names, values = [BASELINE, *names], np.insert(values, 0, found.base, axis=1)
    row = np.repeat(np.arange(len(risks)), len(names))
    frame = keys[row].select(pl.lit(site.name).alias("site"), "patient", "id", "time")
    frame = frame.with_columns(
        risk=risks[row], variable=pl.Series(names * len(risks)), contribution=values.ravel()
    )
    step = int(risks.argmax())
    latest = _latest_values(stay, step)
    parts = {
        name: (latest.get(name.casefold(), "missing"), value)
        for name, value in zip(found.variables, found.values[step].tolist(), strict=True)
    }
    title, time = f"{stay.unit.capitalize()} {stay.ids[0]} at {site.name}", keys["time"][step]
    return frame, _patient_section(title, time, float(risks[step]), found.base, parts)


def _latest_values(stay: Stays, step: int) -> dict[str, str]:
    """Return each variable's last value up to a step, as text, by its name in lower case."""
    latest = {}
    for name, column in zip(stay.variables, stay.values[: step + 1].T, strict=True):
        stem, level = variable_of(name), level_of(name)
        if len(known := column[~np.isnan(column)]) and (known[-1] or not level):
            latest[stem.casefold()] = level or f"{known[-1]:.6g}"
    if isinstance(stay, Visits) and stay.photographed[: step + 1].any():
        latest[PHOTOGRAPH] = "taken" if stay.photographed[step] else "taken earlier"
    return latest


def _importance_sections(importance: Mapping[str, float], rows: int, meaning: str) -> list[Section]:
    """Return the summary, and the section on the variables, of which the first matters most."""
    leading = [name for name, size in importance.items() if size > 0][:3]
    verdict = f"These variables move the risk most: {listed(leading)}."
    text = (
        f"{meaning} A variable's importance is the mean distance of its contribution from its "
        f"average contribution, in {rows:,} rows of these data. It is on the scale of the logit."
    )
    cells: list[Row] = [[name, f"{size:.3f}"] for name, size in importance.items()]
    table = ReportTable("importance", "Importance", ["Variable", "Importance"], cells)
    figure = _bars("importance", "The most important variables.", importance, "Importance")
    return [
        Section("Summary", [verdict if leading else "No variable moves the risk here.", CAUTION]),
        Section("Importance of the variables", [text], tables=[table], figures=[figure]),
    ]


def _patient_section(
    title: str,
    time: object,
    risk: float,
    base: float | None,
    parts: Mapping[str, tuple[str, float]],
) -> Section:
    """Show one row's contributions. `parts` has each variable's value and its contribution."""
    ordered = sorted(parts.items(), key=lambda part: -abs(part[1][1]))
    when = "The risk is" if time is None else f"The risk is highest at time {time}, where it is"
    text = f"{when} {percent(risk)}."
    rows: list[Row] = [[name, value, f"{size:+z.3f}"] for name, (value, size) in ordered]
    if base is not None:
        logit = math.fsum([base, *(size for _, size in parts.values())])
        text += f" Its logit, {logit:z.3f}, is the baseline plus the contributions."
        rows = [["Baseline", "", f"{base:+z.3f}"], *rows, ["Logit", "", f"{logit:+z.3f}"]]
    header = ["Variable", "Value" if time is None else "Last value", "Contribution"]
    sizes = {f"{name}: {value}": size for name, (value, size) in ordered}
    caption = "The largest contributions. Those to the right raise the risk."
    figure = _bars("", caption, sizes, "Contribution to the logit")
    return Section(title, [text], tables=[ReportTable("", "", header, rows)], figures=[figure])


def _bars(name: str, caption: str, sizes: Mapping[str, float], axis: str) -> Figure:
    shown = dict(list(sizes.items())[:MOST_BARS])
    return draw(name, caption, partial(_plot_bars, shown, axis), height=0.8 + 0.26 * len(shown))


def _plot_bars(sizes: Mapping[str, float], axis: str, axes: "Axes") -> None:
    signed = min(sizes.values(), default=0) < 0
    colours = [COLOURS[1 if signed and size > 0 else 0] for size in sizes.values()]
    axes.axvline(0, **GUIDE)
    axes.barh(range(len(sizes)), list(sizes.values()), color=colours)
    axes.set_yticks(range(len(sizes)), [label(name, 28) for name in sizes], fontsize=9)
    axes.set(xlabel=axis, ylim=(max(1, len(sizes)) - 0.4, -0.6))
    axes.tick_params(left=False)
