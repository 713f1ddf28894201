"""The command `monitor`, which follows a model at one hospital from before its first outcome."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from secondsite.arguments import Label, Place, Sources, checked
from secondsite.calibration.calibrator import Spread
from secondsite.commands.predict import open_model, require_one_meaning
from secondsite.commands.recalibrate import is_table
from secondsite.commands.validate import (
    codes,
    described_tables,
    is_plain_table,
    model_files,
    report_limit,
)
from secondsite.disclosure import Limits
from secondsite.errors import InputError, require_choice
from secondsite.learners.base import Model
from secondsite.learners.predictions import predictions_of
from secondsite.learners.recalibration import spreads_of_table, with_risks_beside
from secondsite.learners.record import GIVEN
from secondsite.learners.registry import load
from secondsite.monitoring.case_mix import CaseMix, case_mix, expectation, inputs_by_row
from secondsite.monitoring.continuation import continued, resumed
from secondsite.monitoring.dates import Dates, day_in_words, day_of
from secondsite.monitoring.history import About, History, Options
from secondsite.monitoring.model_file import CHANGE, model_of_table, with_update, without_update
from secondsite.monitoring.periods import performance
from secondsite.monitoring.updating import course_of
from secondsite.notices import keep_notices, notice
from secondsite.report.monitoring import Findings, monitoring_metrics, monitoring_sections
from secondsite.report.page import Content, Page, closing_sections
from secondsite.report.results import Run
from secondsite.report.writer import write_folder
from secondsite.sites.features import FeatureRows
from secondsite.sites.predictions.columns import Columns
from secondsite.sites.predictions.follow_up import with_horizon
from secondsite.sites.predictions.reading import ONE_SITE, read_any_predictions, rows_of_one_site
from secondsite.sites.predictions.table import Predictions
from secondsite.sites.records.cohorts import CohortTable
from secondsite.sites.site import LANDMARK, SIMULATED_ID, START, Site
from secondsite.sites.sources import in_sheet, only_site, read_each, sources, subgroup_columns
from secondsite.storage import run_folder
from secondsite.tables.durations import (
    UNITS,
    Duration,
    bare_number,
    duration_words,
    hours_of,
    stated_hours,
)
from secondsite.tables.reading import require_encoding_applies, table_of


@dataclass(frozen=True)
class Monitoring(Run):
    """The result of `monitor`. It has the attributes of `Run` too, and the next run can follow it.

    Attributes:
        alarms: A row for each alarm, with its date, its kind and its likely variable.
    """

    alarms: pl.DataFrame = field(kw_only=True)
    _history: History | None = field(kw_only=True)


@dataclass(frozen=True)
class _Given:
    """The rows of this run, with their original risks."""

    about: About
    predictions: Predictions
    dates: Dates
    inputs: pl.DataFrame = field(default_factory=pl.DataFrame)
    has_ids: bool = True  # if not, any ids only number the rows
    model: Model | None = None  # before any update
    sites: Sequence[Site] = ()
    case_mix: CaseMix | None = None
    ahead: float = 0  # the hours within which the model or the site counts an event, if it says


@checked
@keep_notices()
def monitor(
    model: Any,
    site: Sources = (),
    out: Place | None = None,
    *,
    delay: float | str | timedelta | None = None,
    as_of: date | str | float | None = None,
    by: str | Sequence[str] = (),
    start: str | None = None,
    label: str | None = None,
    risk: str | None = None,
    patient: str | None = None,
    id: str | None = None,
    site_column: str | None = None,
    positive: Label | None = None,
    follow_up: str | Sequence[str] | None = None,
    entry: str | None = None,
    horizon: float | str | timedelta | None = None,
    competing: str | float | Sequence[str | float] = (),
    time_unit: str | None = None,
    missing: str | float | Sequence[str | float] = (),
    encoding: str | None = None,
    min_cell_count: int | None = None,
    sheet: str | None = None,
    device: str = "auto",
    force: bool = False,
) -> Monitoring:
    """Keep a model calibrated at a hospital as its outcomes arrive, and raise alarms on changes.

    Before any outcome, it says how the patients differ from those that the model learned from, and
    what calibration to expect. With outcomes, it updates the intercept and the slope in order of
    date, so that each patient's risk uses only the outcomes that were known before then.

    To go on next month, give this run's folder as the model, with the new rows or with all of them.
    If the site is a plain table, the options that name columns and times describe it as a
    site.toml would, and the next run keeps them.

    Args:
        model: A model's file or run folder, an equation, somebody else's linear head, a table of
            anybody's predictions, or an earlier run of this command. In Python it may be a fitted
            learner, a run or a data frame.
        site: The hospital's data, which need not have labels. A patient's date is its start. After
            a table of predictions with several sites, it is the name of one. After an earlier run
            on such a table, it is the next table.
        out: The run folder to write.
        delay: The time from a patient's date until their outcome is known, whichever it is, such as
            `"30d"`. Follow-up needs none. By default it is that of the earlier run.
        as_of: The date on which the data was exported, up to which outcomes count as known. By
            default it is the latest date in the data.
        by: One or more columns that form subgroups. They are watched for changes too.
        start: The column of the patients' dates, if it is not named "start".
        label: The column of outcomes, if it is not named "label".
        risk: The column of risks in a table of predictions, if it is not named "risk".
        patient: The column of patient ids, if it does not have a usual name.
        id: The column that identifies a row or a stay, if it is not named "id".
        site_column: The column of sites in a table of predictions, if it is not named "site".
        positive: The label that stands for the event, if the labels are not 0 and 1.
        follow_up: The column with the time to the event, or to when the patient was last seen. Of
            several columns, the first that is filled counts.
        entry: The column with the time at which each patient began to be followed, if that is late.
        horizon: The time that the risks are for: a number in the unit of follow-up, or a text such
            as `"2y"`.
        competing: One or more labels of a competing event.
        time_unit: The unit of follow-up, and of any times that are numbers, such as "days".
        missing: One or more codes, such as -1, that stand for a missing value.
        encoding: The encoding of a text file that is not UTF-8.
        min_cell_count: The count under which the report hides patients. It is 11 by default.
        sheet: The sheet to read in each Excel workbook, if there are several.
        device: Where to compute: "cpu", "cuda", "mps", or "auto" for a GPU if there is one.
        force: Whether to overwrite earlier results.

    Returns:
        The run, with the updated model, each patient's risk, the alarms and the report.
    """
    model, site = in_sheet(sheet, model, site)
    folder = run_folder.free_folder(out, force, also=(run_folder.HISTORY,))
    if time_unit is not None:
        require_choice("time_unit", time_unit, UNITS)
    earlier, hours = _earlier_history(model), _delay_hours(delay)
    columns = Columns(
        label,
        risk,
        patient,
        site_column,
        id,
        positive=None if positive is None else str(positive),
        by=subgroup_columns(by),
        missing=codes(missing),
        follow_up=codes(follow_up or ()),
        entry=entry,
        start=start,
        time_unit=time_unit or "",
        competing=codes(competing),
    )
    stated = f"{hours_of(horizon)}h" if isinstance(horizon, timedelta) else horizon
    options = Options(columns, stated, min_cell_count)
    if earlier and earlier.about.is_table:
        if len(sources(site)) != 1:
            raise InputError("After a run on a table of predictions, give the next such table.")
        options = options.after(earlier.about.options)
        given = _from_table(sources(site)[0], (), options, encoding, earlier.about)
    elif is_table(model):
        given = _from_table(model, sources(site), options, encoding, None)
    else:
        loaded = open_model(model, site, positive, device).shareable()
        if earlier and earlier.about.written_with != loaded.card.monitoring:
            earlier = None  # another command has since written its model into that folder
        if earlier:  # any other site than a plain table has a site.toml of its own
            kept = earlier.about.options
            plain = all(map(is_plain_table, sources(site)))
            options = options.after(kept if plain else Options(Columns(by=kept.columns.by)))
        given = _from_model(loaded, site, options, encoding)
    history = _history(given, earlier, hours, as_of)
    return _write(folder, given, history, force)


def _delay_hours(delay: Duration | None) -> float | None:
    hours = 0.0 if bare_number(delay) == 0 else stated_hours(delay, "delay")
    if delay is not None and (hours is None or hours < 0):
        raise InputError(f"`delay={delay}` must be a time with its unit, such as 30d or 6mo.")
    return hours


def _earlier_history(model: Any) -> History | None:
    """Return the history that comes with an earlier run, or that lies beside its model's file."""
    if isinstance(model, Monitoring):
        return model._history
    if not isinstance(model, str | PathLike):
        return None
    path = run_folder.model_path(Path(model))
    beside = path.with_name(run_folder.HISTORY)
    if path.name != run_folder.MODEL or not beside.is_file():
        return None
    history = History.read(beside)
    if history.about.is_table and path.exists():
        return history if load(path, "cpu").card.monitoring == history.about.written_with else None
    return history


def _from_model(
    monitored: Model, source: Sources, options: Options, encoding: str | None
) -> _Given:
    columns, horizon = options.columns, options.horizon
    if not sources(source):
        raise InputError("A model holds no data. After it, name the site to monitor it at.")
    if columns.risk or columns.site:
        raise InputError(
            "`risk` and `site_column` are for a table of predictions. With a model, leave them out."
        )
    state, model = monitored.card.monitoring, without_update(monitored)
    card = model.card
    if not state and any(change.startswith(CHANGE) for change in card.changes):
        notice(
            "This model has been monitored before, and that cannot be undone from this file. Give "
            "only patients who came since, or else the run's folder."
        )
    source = described_tables(model, source, columns, horizon, encoding, options.limit)
    site = only_site(read_each(model.reader([*columns.by, START]), source), "A model is monitored")
    dates = Dates.at_site(site.data)
    groups = site.data.groups.drop(START, LANDMARK, strict=False)
    site = replace(site, data=replace(site.data, groups=groups if groups.width else pl.DataFrame()))
    model.check_site(site)
    require_one_meaning(model, horizon, site)
    if site.public_digest in card.trained_at:
        notice(f"The model has learned from {site.name}, so these results flatter it.")
    predictions = predictions_of(model, site, measured=False)
    limits = Limits.strictest([card.limits or Limits(), site.data.limits])
    limits = replace(limits, min_cell_count=site.data.limits.min_cell_count)
    target = getattr(site.data, "target", None)
    about = About(
        site.name,
        card.outcome,
        card.spreads,
        limits,
        dates.dated,
        delay=state.delay if state else None,
        horizon=target.horizon if predictions.horizon and target and target.time_unit else None,
        of_hazard=model.of_hazard,
        simulated=site.simulated or card.simulated,
        named=any(entry.type == "site" for entry in site.dictionary),
        options=options,
        resumed=state if state and any(state.posteriors) else None,
    )
    mix = case_mix(model, site.data, predictions.flags, limits.min_cell_count)
    inputs = inputs_by_row(model, site.data)
    horizons = (one.horizon for one in (card, replace(card, target=target)))
    ahead = max(stated_hours(one, "horizon") or 0 for one in horizons)
    return _Given(about, predictions, dates, inputs, _has_ids(site), model, [site], mix, ahead)


def _has_ids(site: Site) -> bool:
    if isinstance(site.data, CohortTable):
        return any(entry.type in ("id", "patient") for entry in site.dictionary)
    numbers = pl.int_range(len(site.data), eager=True).cast(pl.String)
    return not (isinstance(site.data, FeatureRows) and site.data.ids.equals(numbers))


def _from_table(
    source: Any, names: Sequence[Any], options: Options, encoding: str | None, earlier: About | None
) -> _Given:
    """Read one site's rows of a table of predictions. Any other sites show how sites differ."""
    require_encoding_applies([source], encoding)
    table = table_of(source, "the predictions", encoding=encoding)
    columns = with_horizon(table, options.columns, options.horizon)
    is_clock = (
        columns.start
        and columns.follow_up
        and table.cells[table.require(columns.start)].dtype.is_numeric()
    )
    as_read = replace(columns, start=columns.start if is_clock else None, ongoing=True)
    whole = read_any_predictions(table, as_read, earlier.outcome if earlier else None)
    dates = Dates.in_table(table, columns, whole)
    several = whole.keys["site"].n_unique() > 1
    here = rows_of_one_site(whole, [earlier.site] if earlier and several else names, table.source)
    name, spreads = whole.keys["site"].filter(here)[0], (Spread(),) * len(whole.outcome.names)
    if earlier or several:
        spreads = earlier.spreads if earlier else spreads_of_table(whole.select(~here))
    limit = report_limit(options.limit, source)
    about = About(
        table.name if name == ONE_SITE else name,
        whole.outcome,
        spreads,
        Limits(min_cell_count=limit),
        dates.dated,
        horizon=whole.horizon * UNITS[whole.time_unit]
        if whole.horizon and whole.time_unit
        else None,
        simulated=bool(whole.keys["id"].str.starts_with(SIMULATED_ID).any()),
        named=name != ONE_SITE,
        is_table=True,
        options=replace(options, limit=limit),
    )
    dates = Dates(dates.day[here], dates.hours[here], dates.dated)
    return _Given(about, whole.select(here), dates, model=model_of_table(about))


def _history(
    given: _Given, earlier: History | None, delay: float | None, as_of: Any
) -> History | None:
    """Return the rows of all the runs so far, or None if these have no dates and need none."""
    about, rows, undated = given.about, given.predictions, np.isnan(given.dates.day)
    labelled = not np.isnan(rows.labels).all()
    if undated.all():
        if not (labelled or earlier or about.resumed):
            return None
        raise InputError(
            f"{about.site} has no dates, so its patients cannot be put in order. Name the column "
            "of each patient's date with `start`, or as start under [columns] in site.toml. "
            "Numbers need a time_unit. To update on all the patients at once, use recalibrate."
        )
    if undated.any():
        notice(
            f"{about.site}: {undated.sum():,} row(s) have no date, so they keep their original "
            "risks and are not used."
        )
    if labelled and rows.horizon and not about.horizon:
        raise InputError(
            f"The follow-up of {about.site} has no unit, so it does not say when an outcome was "
            "known. Give `time_unit`, or time_unit in site.toml."
        )
    if delay is None:
        delay = earlier.about.delay if earlier else about.delay
    if given.ahead > (delay or 0) and labelled and not about.horizon:
        if delay is not None:
            notice(
                "An outcome is known only at the horizon, so the delay is "
                f"{duration_words(given.ahead)}."
            )
        delay = given.ahead
    if labelled and delay is None and not about.horizon:
        raise InputError(
            "Say how long after a patient's date their outcome is known, as in `delay='30d'`. For "
            "death within 30 days, that is 30 days, even for those who died sooner."
        )
    if not given.has_ids:
        rows = replace(
            rows, keys=rows.keys.with_columns(pl.col("id", "patient").cast(pl.String) + None)
        )
    history = History.of(replace(about, delay=delay), rows, given.dates, given.inputs)
    if not len(history):
        raise InputError(f"{about.site} has no row with both a date and a risk.")
    if earlier:
        history = continued(earlier, history, visits=bool(given.sites) and rows.years is not None)
    elif about.resumed:
        history = resumed(history)
    history.require_no_stray_dates()
    last = history.last_day if as_of is None else day_of(as_of, about.dated)
    if later := int((history.day > last).sum()):
        if later > history.few:
            latest = day_in_words(int(history.day.max()), about.dated)
            raise InputError(f"`as_of={as_of}` is before the latest patient's date, {latest}.")
        notice(
            f"{about.site}: {later:,} row(s) are dated after what seems to be the export. Check "
            "their years, or give a later `as_of`."
        )
    history = History(replace(history.about, as_of=last), history.rows)
    history.require_enough_delay()
    return history


def _patients(rows: Predictions) -> int:
    named = rows.keys.select(pl.coalesce("patient", "id")).to_series()
    return len(named) if named.has_nulls() else named.n_unique()


def _write(folder: Path | None, given: _Given, history: History | None, force: bool) -> Monitoring:
    original, model = given.predictions, given.model
    about, updated = history.about if history else given.about, original
    course = course_of(history) if history else None
    results, files = {}, dict[str, Content]()
    if course and history:
        results = performance(history, course.risks(history.risks, history.day))
        updated = replace(original, risks=course.risks(original.risks, given.dates.day))
        if model and original.threshold and model.card.record.threshold != GIVEN:
            # A threshold that we chose moves with the risks, so the same rows alarm as before.
            updated = replace(updated, alarms=original.risks >= original.threshold)
        model = model and with_update(model, course, given.sites)
        history = history.to_keep(model.card.monitored if model else None)
        files[run_folder.HISTORY] = map(History.to_bytes, [history])
    files[run_folder.PREDICTIONS] = frame = with_risks_beside(
        updated, {"original_": original.risks}
    )
    file, stored = model_files(model)
    files |= stored

    limit = about.limits.min_cell_count
    enough = _patients(original) >= limit and not np.isnan(original.risks).all(0).any()
    each = zip(about.outcome.names, original.risks.T, about.spreads, strict=True)
    expected = {name: expectation(risks, spread) for name, risks, spread in each if enough}
    found = Findings(about, course, results, expected, given.case_mix if enough else None)
    sections, table = monitoring_sections(found)
    settings = (model.settings() if model and not about.is_table else {}) | {
        "delay": "none" if about.delay is None else duration_words(about.delay),
        "min_cell_count": limit,
    }
    digests = {site.public_digest: site.name for site in given.sites}
    page = Page(
        "Monitoring report", sections + closing_sections(settings, digests), about.simulated
    )
    metrics: dict[str, Any] = monitoring_metrics(found) | {
        "settings": settings,
        "data_hashes": digests,
    }
    superseded = run_folder.MODEL, run_folder.HISTORY
    fields = write_folder(folder, page, metrics, files, force, table=table, supersedes=superseded)
    names = "date", "since", "kind", "outcome", "variable", "change"
    alarms = pl.DataFrame(metrics["alarms"], dict.fromkeys(names, pl.String))
    return Monitoring(**fields, predictions=frame, file=file, alarms=alarms, _history=history)
