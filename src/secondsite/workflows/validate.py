"""`validate`."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, get_args

import polars as pl

from secondsite.data.examples.simulated_stays import ID_PREFIX
from secondsite.data.predictions.matching import read_against, read_beside
from secondsite.data.predictions.reading import Columns, read_predictions
from secondsite.data.predictions.table import Predictions
from secondsite.data.tables.reading import table_of
from secondsite.data.tables.table import Table
from secondsite.errors import InputError, require_range, suggestion
from secondsite.evidence.validation import Role
from secondsite.notices import keep_notices
from secondsite.runs.evaluate import MAX_RESAMPLES, RESAMPLES, Extras, judge, write_report
from secondsite.runs.results import Report
from secondsite.runs.sources import Place, names
from secondsite.storage import run_folder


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
    positive: str | None = None,
    by: str | Sequence[str] = (),
    threshold: float | None = None,
    internal: str | Sequence[str] = (),
    resamples: int = RESAMPLES,
    force: bool = False,
) -> Report:
    """Judge any model's predictions at each site, and write a report into the folder `out`,
    or else into a temporary one.

    `predictions` and `against` are paths, or pandas or polars frames. The other arguments are the
    command's options: `label` to `time` name columns that do not have those names.
    """
    require_range("--resamples", resamples, 0, MAX_RESAMPLES)
    require_range("--threshold", threshold, 0, 1)
    if out is not None:
        run_folder.require_free(Path(out), force)
    columns = Columns(
        label, risk, patient, site, id, time, None if positive is None else str(positive), names(by)
    )
    table = _table(predictions, "the table")
    first, second = read_predictions(table, columns, threshold), None
    titles = [(risk or "risk", against_risk or risk or "risk"), ("First", "Second")]
    if against is not None:
        other = _table(against, "the second model")
        second = read_against(other, columns, against_risk, threshold, first, table)
        if any(isinstance(given, str | PathLike) for given in (predictions, against)):
            titles.insert(0, (table.name, other.name))
        del other
    elif against_risk:
        second = read_beside(table, columns, against_risk, threshold, first)
    compared = next(pair for pair in titles if pair[0] != pair[1])
    source = table.name
    del table  # its text is most of the memory

    run = _own_run(predictions)
    if (
        threshold is None
        and first.alarms is not None
        and _explains_alarms(run.get("threshold"), first)
    ):
        first = replace(first, threshold=run["threshold"])
    sites = first.keys["site"].unique(maintain_order=True).to_list()
    simulated = (
        first.keys.filter(pl.col("id").str.starts_with(ID_PREFIX))["site"].unique().to_list()
    )
    validation = judge(
        first, _roles(sites, names(internal), run), simulated, resamples, second, compared
    )
    extras = Extras(
        "Validation report",
        settings={"predictions": source},
        simulated=run.get("simulated") is True,
    )
    folder = Path(tempfile.mkdtemp(prefix="secondsite-") if out is None else out)
    return write_report(folder, validation, extras, force)


def _table(source: Any, name: str) -> Table:
    a_run = isinstance(source, str | PathLike) and Path(source).is_dir()
    return table_of(Path(source) / run_folder.PREDICTIONS if a_run else source, name)


def _own_run(source: Any) -> dict[str, Any]:
    """The metrics of the run that wrote these predictions, which know each site's role."""
    if not isinstance(source, str | PathLike):
        return {}
    path = Path(source)
    return run_folder.read_metrics(path.parent if path.name == run_folder.PREDICTIONS else path)


def _explains_alarms(threshold: object, predictions: Predictions) -> bool:
    return isinstance(threshold, float) and bool(
        ((predictions.risks >= threshold) == predictions.alarms).all()
    )


def _roles(sites: list[str], internal: list[str], run: dict[str, Any]) -> dict[str, Role]:
    for name in internal:
        if name not in sites:
            raise InputError(
                f"--internal {name} is not a site of the predictions. {suggestion(name, sites)}"
            )
    known = run.get("roles")
    if not internal and isinstance(known, dict):
        return {name: known[name] for name in sites if known.get(name) in get_args(Role)}
    internal = internal or [
        name for name in sites if name.casefold() in ("internal", "internal test")
    ]
    return {name: "internal test" if name in internal else "external" for name in sites if internal}
