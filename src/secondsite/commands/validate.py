"""The `validate` workflow, which turns any model's predictions into a validation report."""

import math
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any, get_args

import polars as pl

from secondsite.arguments import MAX_RESAMPLES, RESAMPLES, Label, Place, checked
from secondsite.disclosure import LARGEST_LIMIT, MIN_CELL_COUNT
from secondsite.errors import InputError, require_choice, require_range, suggestion
from secondsite.experiments.validation import validate_predictions
from secondsite.metrics.sample_size import PRECISION
from secondsite.metrics.validation import Role
from secondsite.notices import keep_notices
from secondsite.report.participants import participants_in
from secondsite.report.results import Report
from secondsite.report.writer import Extras, write_report
from secondsite.sites.predictions.matching import read_against, read_beside
from secondsite.sites.predictions.reading import Columns, read_predictions
from secondsite.sites.predictions.table import Predictions
from secondsite.sites.site import SIMULATED_ID
from secondsite.sites.sources import names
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
    follow_up: str | None = None,
    horizon: float | None = None,
    competing: str | float | Sequence[str | float] = (),
    min_cell_count: int | None = None,
) -> Report:
    """Evaluate any model's predictions at each site, and write a report.

    Args:
        predictions: A table of labels and risks, as a path, a run folder, or a pandas or polars
            frame.
        out: The folder for the report. By default a temporary folder is made.
        against: A second model's predictions for the same rows, in any form that `predictions`
            takes. Rows are matched by their ids and times, never by position.
        against_risk: The column of the second model's risks, in `against` if that is given and
            otherwise in `predictions`.
        label: The column of outcomes, if it is not named `label`.
        risk: The column of predicted risks, if it is not named `risk`. With several outcomes, this
            is the prefix of the columns `risk_NAME`.
        patient: The column of patient ids, if it does not have a usual name such as `patient`. All
            rows of a patient are resampled together.
        site: The column of sites, if it is not named `site`. Without one, all rows belong to the
            site `all`.
        id: The column that identifies a stay or an image, if it is not named `id`.
        time: The column of hours or timestamps, if it is not named `time`.
        positive: The label that marks the event, for labels that are not a usual pair such as 0 and
            1.
        by: One or more columns that define subgroups, each of which is also evaluated separately.
        score: The column of a points score, in place of `risk`. A higher score must mean that the
            event is more likely. Only its discrimination is judged.
        missing: One or more codes, such as -1, that stand for a missing risk, score, label or
            subgroup.
        encoding: The encoding of text files that are not UTF-8, such as `"cp1250"`.
        precision: The widths of the 95 % intervals for which sample sizes are given, by measure:
            `"auroc"`, `"observed_expected"` or `"slope"`. The defaults are 0.1, 0.2 and 0.2.
        threshold: The prespecified risk or score at or above which an alarm is raised. Without it,
            a column named `alarm` is used if there is one.
        internal: The sites that are internal tests. All other sites then count as external.
        resamples: The number of bootstrap resamples for the confidence intervals, or 0 for no
            intervals.
        force: Whether to replace a finished run in `out`.
        follow_up: The column with the time from each prediction to the event, or to when the
            patient was last seen. The label then says how follow-up ended.
        horizon: The time that the risks are for, in that column's unit.
        competing: The label of a competing event, such as death from another cause, or several.
        min_cell_count: The count under which the report hides patients. By default it is that of
            the run that wrote the predictions, or else 11. With 1, everything is shown.

    Returns:
        The report, with its folder, its summary and the contents of `metrics.json`.
    """
    require_range("resamples", resamples, 0, MAX_RESAMPLES)
    require_range("threshold", threshold, *((-MAX_SCORE, MAX_SCORE) if score else (0, 1)))
    limit = report_limit(min_cell_count, predictions, against)
    for measure, width in (precision or {}).items():
        require_choice("precision", measure, PRECISION)
        require_range(f"precision={measure}", width, 0.001, 1 if measure == "auroc" else 10)
    if horizon is not None and not (isinstance(horizon, Real) and 0 < horizon < math.inf):
        raise InputError(
            f"`horizon` must be a positive number, in the unit of follow-up: not {horizon!r}."
        )
    if score and risk:
        raise InputError("`score` and `risk` both name the predictions. Give one of them.")
    risk = score or risk
    if out is not None:
        run_folder.require_free(Path(out), force)
    event = None if positive is None else str(positive)
    columns = Columns(
        label,
        risk,
        patient,
        site,
        id,
        time,
        event,
        names(by),
        bool(score),
        codes(missing),
        follow_up,
        horizon,
        codes(competing),
    )
    table = _table(predictions, "the table", encoding)
    first, second = read_predictions(table, columns, threshold), None
    titles = [(risk or "risk", against_risk or risk or "risk"), ("First", "Second")]
    if against is not None:
        other = _table(against, "the second model", encoding)
        second = read_against(other, columns, against_risk, threshold, first, table)
        if any(isinstance(given, str | PathLike) for given in (predictions, against)):
            titles.insert(0, (table.name, other.name))
        del other
    elif against_risk:
        second = read_beside(table, columns, against_risk, threshold, first)
    compared = next(pair for pair in titles if pair[0] != pair[1])
    source = table.name
    del table  # the table's text takes most of the memory

    run = _own_run(predictions)
    if (
        threshold is None
        and first.alarms is not None
        and _explains_alarms(run.get("threshold"), first)
    ):
        first = replace(first, threshold=run["threshold"])
    sites = first.keys["site"].unique(maintain_order=True).to_list()
    roles = _roles(sites, names(internal), run)
    validation = validate_predictions(
        first, roles, simulated_sites(first), resamples, limit, second, compared
    )
    validation = replace(validation, precision=PRECISION | dict(precision or {}))
    extras = Extras(
        "Validation report",
        participants=participants_in(first, validation),
        settings={"predictions": source} | ({"horizon": first.horizon} if first.horizon else {}),
        simulated=run.get("simulated") is True,
    )
    folder = Path(tempfile.mkdtemp(prefix="secondsite-") if out is None else out)
    return write_report(folder, validation, extras, force)


def report_limit(given: int | None, *sources: Any) -> int:
    """Return the limit that was given, or else the strictest of the runs that wrote the sources."""
    if given is not None:
        if isinstance(given, bool) or not isinstance(given, Integral):
            raise InputError(f"`min_cell_count` must be a whole number, not {given!r}.")
        require_range("min_cell_count", given, 1, LARGEST_LIMIT)
        return int(given)
    settings = (_own_run(source).get("settings") for source in sources if source is not None)
    limits = (
        found.get("min_cell_count") if isinstance(found, dict) else None for found in settings
    )
    return max(n if type(n) is int and 1 <= n <= LARGEST_LIMIT else MIN_CELL_COUNT for n in limits)


def _table(source: Any, name: str, encoding: str | None) -> Table:
    """Read the predictions from a file, a frame or a run folder."""
    a_run = isinstance(source, str | PathLike) and Path(source).is_dir()
    return table_of(
        Path(source) / run_folder.PREDICTIONS if a_run else source, name, encoding=encoding
    )


def codes(missing: str | float | Sequence[str | float]) -> list[str]:
    """Return one code or several, such as those of `missing`, as text."""
    return [
        str(code) for code in ([missing] if isinstance(missing, str | float | int) else missing)
    ]


def simulated_sites(predictions: Predictions) -> list[str]:
    """Return the sites whose ids show that our simulator made them."""
    own = predictions.keys.filter(pl.col("id").str.starts_with(SIMULATED_ID))
    return own["site"].unique().to_list()


def _own_run(source: Any) -> dict[str, Any]:
    """Return the metrics of the run that wrote these predictions, or {} if none did."""
    if not isinstance(source, str | PathLike):
        return {}
    path = Path(source)
    return run_folder.read_metrics(path.parent if path.name == run_folder.PREDICTIONS else path)


def _explains_alarms(threshold: object, predictions: Predictions) -> bool:
    """Return whether this threshold gives exactly the alarms that the predictions hold."""
    return isinstance(threshold, float) and bool(
        ((predictions.risks >= threshold) == predictions.alarms).all()
    )


def _roles(sites: list[str], internal: list[str], run: dict[str, Any]) -> dict[str, Role]:
    """Return each site's role, as far as it is known.

    The roles come from `internal`, or else from the run that wrote the predictions, or else from
    a site whose name is "internal" or "internal test".
    """
    spelled = {site.casefold(): site for site in sites}
    internal = [spelled.get(name.casefold(), name) for name in internal]
    for name in internal:
        if name not in sites:
            raise InputError(
                f"`internal={name}` is not a site of the predictions. {suggestion(name, sites)}"
            )
    known = run.get("roles")
    if not internal and isinstance(known, dict):
        return {name: known[name] for name in sites if known.get(name) in get_args(Role)}
    internal = internal or [
        name for name in sites if name.casefold() in ("internal", "internal test")
    ]
    return {name: "internal test" if name in internal else "external" for name in sites if internal}
