"""Explain a model of tables: which variables move its risks, overall and for named patients."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import polars as pl

from secondsite.arguments import Sources
from secondsite.disclosure import Limits, is_small
from secondsite.errors import InputError, listed, suggestion
from secondsite.learners.abilities import Contributions, Explainable
from secondsite.notices import kept_notices, notice
from secondsite.report import contributions as sections
from secondsite.report.page import Page, Section
from secondsite.report.results import Report
from secondsite.report.writer import METRICS_FORMAT_VERSION, json_bytes
from secondsite.sites.records.stays import LEVEL_MARK, Stays
from secondsite.sites.records.visits import PHOTOGRAPH, Visits
from secondsite.sites.site import Site, with_distinct_names
from secondsite.sites.sources import read_each
from secondsite.storage import run_folder
from secondsite.storage.spreadsheet import csv_bytes

PATIENTS, CONTRIBUTIONS = "patients.html", "contributions.csv"
BASELINE = "(baseline)"
MOST_ROWS = 2000  # on which the variables are ranked
MOST_STAYS = 400  # from which those rows come, if stays have many steps
MOST_NAMED = 50


@dataclass(frozen=True)
class TableExplanation(Report):
    """The result of `explain` for a table.

    Attributes:
        importance: How far each variable moves the logit on average, with the furthest first.
        contributions: For each row of the named patients, each variable's part in the logit.
    """

    importance: pl.DataFrame = field(repr=False)
    contributions: pl.DataFrame = field(repr=False)

    @property
    def pages(self) -> dict[str, Path]:
        """The pages beside the report that show single patients, by name."""
        return (
            {"Patients": self.folder / PATIENTS} if self.folder and len(self.contributions) else {}
        )


def explain_table(
    model: Explainable, source: Sources, out: Path, patients: Sequence[str]
) -> tuple[TableExplanation, dict[str, bytes]]:
    """Return the explanation at the sites of one source, and the files that it consists of."""
    sites = with_distinct_names(read_each(model.reader(()), source))
    if not sites:
        raise InputError("No site was given. Name one.")
    for site in sites:
        model.check_site(site)
    named = _named_stays(sites, patients)
    simulated = model.card.simulated or any(site.simulated for site in sites)
    sample, chosen = _sample(sites)
    found = _calibrated(model, sample, chosen)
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
    overall = sections.importance_sections(
        dict(importance.rows()), int(chosen.sum()), found.meaning
    )
    closing = [Section("Notices", items=kept_notices())] if kept_notices() else []
    page = Page("What moves the risk", [*overall, *closing], simulated)
    metrics = {
        "format_version": METRICS_FORMAT_VERSION,
        "importance": dict(importance.rows()),
        "rows": int(chosen.sum()),
        "summary": overall[0].text,
        "simulated": simulated,
        "notices": kept_notices(),
    }
    files, each = page.attachments(), [_explained(model, site) for site in named]
    frame = pl.concat([own for own, _ in each], how="vertical_relaxed") if each else pl.DataFrame()
    if each:
        opening = Section("Summary", [found.meaning, sections.CAUTION])
        own = Page("What moves each patient's risk", [opening, *(s for _, s in each)], simulated)
        files |= {PATIENTS: own.html(), CONTRIBUTIONS: csv_bytes(frame)}
    metrics["attachments"] = list(files)
    files |= {run_folder.REPORT: page.html(), run_folder.METRICS: json_bytes(metrics)}
    shown = overall[0].text, overall[1].tables[0], overall[1:]
    return TableExplanation(out, simulated, *shown, metrics, importance, frame), files


def _calibrated(model: Explainable, stays: Stays, chosen: np.ndarray) -> Contributions:
    """Return the contributions to the logit of the calibrated risk."""
    found, (calibration,) = model.contributions(stays, chosen), model.card.calibration
    base = None if found.base is None else calibration.intercept + calibration.slope * found.base
    return replace(found, values=calibration.slope * found.values, base=base)


def _sample(sites: Sequence[Site[Stays]]) -> tuple[Stays, np.ndarray]:
    """Draw stays from all the sites, and the mask of some of their rows. The seed is fixed."""
    rng, sizes = np.random.default_rng(0), [len(site.data) for site in sites]
    drawn = rng.permutation(sum(sizes)) < (MOST_STAYS if sites[0].data.target.timed else MOST_ROWS)
    masks = np.split(drawn, np.cumsum(sizes)[:-1])
    stays = sites[0].data.pool([s.data.select(own) for s, own in zip(sites, masks, strict=True)])
    return stays, rng.permutation(len(stays.time)) < MOST_ROWS


def _named_stays(sites: Sequence[Site[Stays]], patients: Sequence[str]) -> list[Site[Stays]]:
    """Return each named stay as a site of its own. A patient's name stands for all their stays."""
    found = []
    for name in dict.fromkeys(patients):
        for key in ("ids", "patients"):
            masks = [(getattr(site.data, key) == name).to_numpy() for site in sites]
            if holding := [
                (site, own) for site, own in zip(sites, masks, strict=True) if own.any()
            ]:
                break
        else:
            ids = (own for site in sites for own in site.data.ids.head(1000))
            raise InputError(f"There is no patient or stay {name!r}. {suggestion(name, ids)}")
        if len(holding) > 1:
            notice("A name given with `patient` is at several sites, so each of them is explained.")
        for site, mask in holding:
            each = (np.arange(len(mask)) == at for at in np.flatnonzero(mask))
            found += [replace(site, data=site.data.select(own)) for own in each]
        if len(found) > MOST_NAMED:
            raise InputError(f"`patient` names over {MOST_NAMED} stays, which is the limit.")
    return found


def _explained(model: Explainable, site: Site[Stays]) -> tuple[pl.DataFrame, Section]:
    """Return one stay's contributions at every step, and a section on its highest risk."""
    stay = site.data
    found = _calibrated(model, stay, np.ones(len(stay.time), bool))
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
    return frame, sections.patient_section(title, time, float(risks[step]), found.base, parts)


def _latest_values(stay: Stays, step: int) -> dict[str, str]:
    """Return each variable's last value up to a step, as text, by its name in lower case."""
    latest = {}
    for name, column in zip(stay.variables, stay.values[: step + 1].T, strict=True):
        stem, _, level = name.partition(LEVEL_MARK)
        if len(known := column[~np.isnan(column)]) and (known[-1] or not level):
            latest[stem.casefold()] = level or f"{known[-1]:.6g}"
    if isinstance(stay, Visits) and stay.photographed[: step + 1].any():
        latest[PHOTOGRAPH] = "taken" if stay.photographed[step] else "taken earlier"
    return latest
