"""The command `validate`, which turns any model's predictions into a validation report."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from os import PathLike
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from secondsite.arguments import RESAMPLES, Label, Place, checked, require_type
from secondsite.disclosure import LARGEST_LIMIT, MIN_CELL_COUNT
from secondsite.errors import InputError, require_choice, require_range
from secondsite.experiments.validation import validate_table
from secondsite.metrics.sample_size import PRECISION
from secondsite.notices import keep_notices
from secondsite.report.participants import participants_in
from secondsite.report.results import PredictionFile, Report, Run
from secondsite.report.validation import Extras
from secondsite.report.writer import write_report
from secondsite.sites.predictions.matching import read_against, read_beside
from secondsite.sites.predictions.reading import Columns, read_predictions, require_usable_options
from secondsite.sites.predictions.table import Predictions
from secondsite.sites.sources import in_sheet, names
from secondsite.storage import run_folder
from secondsite.tables.reading import table_of
from secondsite.tables.table import Table

MAX_SCORE = 10**15


@checked
@keep_notices()
def validate(
    predictions: Any,
    out: Place | None = None,
    *,
    against: Any = None,
    against_risk: str | None = None,
    label: str | None = None,
    risk: str | None = None,
    patient: str | None = None,
    site: str | None = None,
    id: str | None = None,
    time: str | None = None,
    positive: Label | None = None,
    by: str | Sequence[str] = (),
    score: str | None = None,
    missing: str | float | Sequence[str | float] = (),
    encoding: str | None = None,
    precision: Mapping[str, float] | None = None,
    threshold: float | None = None,
    internal: str | Sequence[str] = (),
    resamples: int = RESAMPLES,
    force: bool = False,
    follow_up: str | Sequence[str] | None = None,
    horizon: float | None = None,
    competing: str | float | Sequence[str | float] = (),
    min_cell_count: int | None = None,
    entry: str | None = None,
    sheet: str | None = None,
    start: str | None = None,
) -> Report:
    """Evaluate any model's predictions, and write a report.

    Args:
        predictions: A table of labels and risks, or a run folder. In Python it may also be a data
            frame, or the result of `train`, `crossvalidate` or `predict`.
        out: The folder for the report. In Python it may be left out for a new temporary folder.
        against: A second model's predictions for the same rows, in any of the same forms. Rows are
            matched by their ids and times, never by position.
        against_risk: The column of the second model's risks. It is looked for in `against` if that
            is given, and otherwise beside the first model's.
        label: The column of outcomes, if it is not named "label".
        risk: The column of predicted risks, if it is not named "risk". With several outcomes, this
            is the prefix of their columns, as in "risk_NAME".
        patient: The column of patient ids, if it has no usual name such as "patient". All rows of a
            patient are resampled together.
        site: The column of sites, if it is not named "site". Without one, all rows belong to one
            site, named "all".
        id: The column that identifies a stay or an image, if it is not named "id".
        time: The column of hours or timestamps, if it is not named "time".
        positive: The label that marks the event, if the labels are not a usual pair such as 0 and
            1.
        by: One or more columns that define subgroups, each of which is also evaluated separately.
        score: The column of a points score, in place of risks. A higher score must mean that the
            event is more likely. Only its discrimination is judged.
        missing: One or more codes, such as -1, that stand for a missing risk, score, label, time
            of follow-up or subgroup.
        encoding: The encoding of text files that are not UTF-8, such as "cp1250".
        precision: The widths of the 95% intervals for which sample sizes are given, by measure. The
            defaults are auroc=0.1, observed_expected=0.2 and slope=0.2.
        threshold: The risk or score at or above which an alarm is raised. Without it, a column
            named "alarm" is used if there is one.
        internal: One or more sites that are internal tests. All other sites then count as external.
            By default a run's sites keep their roles.
        resamples: The number of bootstrap resamples for the confidence intervals, or 0 for no
            intervals.
        force: Whether to overwrite earlier results.
        follow_up: The column with the time from each prediction to the event, or to when the
            patient was last seen. The label then says how follow-up ended. Of several columns, the
            first that is filled counts.
        horizon: The time that the risks are for, in the unit of follow-up.
        competing: One or more labels of a competing event, such as death from another cause.
        min_cell_count: The count under which the report hides patients. By default it is that of
            the run that made the predictions, or else 11. With 1, everything is shown.
        entry: The column with the time at which each patient began to be followed, if that is after
            the time 0 from which the risks count. This is delayed entry, or left truncation.
        sheet: The sheet to read in each Excel workbook, if there are several.
        start: The column with the time from which each risk counts, if it is not named "start". It
            is on the clock of the follow-up, and is subtracted from that.

    Returns:
        The report, with its folder, its summary and the contents of `metrics.json`.
    """
    predictions, against = in_sheet(sheet, predictions, against)
    require_range("threshold", threshold, *((-MAX_SCORE, MAX_SCORE) if score else (0, 1)))
    limit = report_limit(min_cell_count, predictions, against)
    for measure, width in (precision or {}).items():
        require_choice("precision", measure, PRECISION)
        require_type(f"precision={measure}", width, float)
        require_range(f"precision={measure}", width, 0.001, 1 if measure == "auroc" else 10)
    if horizon is not None and not 0 < horizon < math.inf:
        raise InputError(
            f"`horizon` must be a positive number, in the unit of follow-up: not {horizon!r}."
        )
    if score and risk:
        raise InputError("`score` and `risk` both name the predictions. Give one of them.")
    folder = run_folder.free_folder(out, force)
    columns = Columns(
        label=label,
        risk=score or risk,
        patient=patient,
        site=site,
        id=id,
        time=time,
        positive=None if positive is None else str(positive),
        by=names(by),
        is_score=bool(score),
        missing=codes(missing),
        follow_up=names(follow_up or ()),
        entry=entry,
        start=start,
        horizon=horizon,
        competing=codes(competing),
    )
    source, first, second, compared = _read(
        predictions, against, columns, against_risk, threshold, encoding
    )
    run = _run_metrics(predictions)
    others = [second] if second else []
    compared = compared[: 1 + len(others)]
    validation = validate_table(first, others, compared, names(internal), run, resamples, limit)
    validation = replace(validation, precision=PRECISION | dict(precision or {}))
    extras = Extras(
        title="Validation report",
        participants=participants_in(first, validation),
        settings={"predictions": source} | ({"horizon": first.horizon} if first.horizon else {}),
        simulated=run.get("simulated") is True,
    )
    return write_report(folder or Path(mkdtemp(prefix="secondsite-")), validation, extras, force)


def _read(
    predictions: Any,
    against: Any,
    columns: Columns,
    against_risk: str | None,
    threshold: float | None,
    encoding: str | None,
) -> tuple[str, Predictions, Predictions | None, tuple[str, ...]]:
    """Return the table's name, both models' predictions, and names that tell the models apart.

    The tables, whose text takes most of the memory, are not kept.
    """
    table, risk = _table(predictions, "the table", encoding), columns.risk or "risk"
    first, second = read_predictions(table, columns, threshold), None
    require_usable_options(table, columns, first)
    titles = [(risk, against_risk or risk), ("First", "Second")]
    if against is not None:
        other = _table(against, "the second model", encoding)
        second = read_against(other, columns, against_risk, threshold, first, table)
        if any(isinstance(given, str | PathLike) for given in (predictions, against)):
            titles.insert(0, (table.name, other.name))
    elif against_risk:
        second = read_beside(table, columns, against_risk, threshold, first)
    return table.name, first, second, next(pair for pair in titles if pair[0] != pair[1])


def _table(source: Any, name: str, encoding: str | None) -> Table:
    """Read the predictions from a file, a frame, a run or its folder."""
    if isinstance(source, Run | PredictionFile):
        source = source.predictions
    elif isinstance(source, Report):
        raise InputError("This report has no predictions. Give a table of them, or a model's run.")
    elif isinstance(source, str | PathLike) and Path(source).is_dir():
        source = Path(source) / run_folder.PREDICTIONS
    return table_of(source, name, encoding=encoding)


def _run_metrics(source: Any) -> dict[str, Any]:
    """Return the metrics of the run that made these predictions, or {} if none did."""
    if isinstance(source, Run):
        return source.metrics
    if not isinstance(source, str | PathLike):
        return {}
    path = Path(source)
    return run_folder.read_metrics(path.parent if path.name == run_folder.PREDICTIONS else path)


def report_limit(given: int | None, *sources: Any) -> int:
    """Return the limit that was given, or else the strictest of the runs that made the sources."""
    if given is not None:
        require_range("min_cell_count", given, 1, LARGEST_LIMIT)
        return int(given)
    settings = (_run_metrics(source).get("settings") for source in sources if source is not None)
    limits = (
        found.get("min_cell_count") if isinstance(found, dict) else None for found in settings
    )
    usable = (n if type(n) is int and 1 <= n <= LARGEST_LIMIT else MIN_CELL_COUNT for n in limits)
    return max(usable, default=MIN_CELL_COUNT)


def codes(given: str | float | Sequence[str | float]) -> list[str]:
    """Return one code or several, such as those of `missing`, as text."""
    return [str(code) for code in ([given] if isinstance(given, str | Real) else given)]  # type: ignore[union-attr]
