"""The command `validate`, which turns a model at a site, or its predictions, into a report."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial, wraps
from numbers import Real
from os import PathLike
from pathlib import Path
from tempfile import mkdtemp
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import polars as pl

from secondsite.arguments import (
    RESAMPLES,
    HoldsModel,
    Label,
    Place,
    Sources,
    checked,
    one_or_several,
    require_type,
)
from secondsite.commands.predict import open_model, require_one_meaning, set_horizon
from secondsite.disclosure import LARGEST_LIMIT, MIN_CELL_COUNT
from secondsite.errors import InputError, listed, require_choice, require_range
from secondsite.experiments.comparison import distinct_names
from secondsite.experiments.validation import validate_predictions, validate_table
from secondsite.learners.base import Model
from secondsite.learners.development import read_sites
from secondsite.learners.predictions import predictions_of
from secondsite.metrics.sample_size import PRECISION
from secondsite.metrics.validation import Validation
from secondsite.notices import keep_notices
from secondsite.report.development import with_threshold_of
from secondsite.report.page import Content
from secondsite.report.participants import participants_at, participants_in
from secondsite.report.results import PredictionFile, Report, Run
from secondsite.report.validation import Extras
from secondsite.report.writer import KEEP_VALIDATIONS, ScoredSites, add_model, write_report
from secondsite.sites.predictions.columns import Columns
from secondsite.sites.predictions.follow_up import with_horizon
from secondsite.sites.predictions.matching import read_against, read_beside
from secondsite.sites.predictions.reading import read_predictions, require_usable_options
from secondsite.sites.predictions.table import Predictions, all_rejected
from secondsite.sites.selection import description_file, split_site_path
from secondsite.sites.site import Site
from secondsite.sites.sources import (
    describe_site,
    in_sheet,
    names,
    sources,
    subgroup_columns,
    with_its_sheet,
)
from secondsite.storage import run_folder
from secondsite.storage.model_file import ModelFile
from secondsite.tables.durations import UNITS, Duration, bare_number
from secondsite.tables.reading import TABLE_SUFFIXES, is_frame, require_encoding_applies, table_of
from secondsite.tables.table import Table

if TYPE_CHECKING:
    from secondsite.learners.equations.model import EquationModel

MAX_SCORE = 10**15
MOST_VALIDATIONS = 20  # that a model's file keeps
EQUATION = "equation.toml"  # in a run's folder


class _OtherModel(NamedTuple):
    """Where the risks of a model to compare with are, and any name that the user has given it."""

    source: Any  # None for the first model's table
    risk: str | None
    name: str | None


def _with_sites(function: Callable[..., Report]) -> Callable[..., Report]:
    """Accept `validate(model, site, out)` beside `validate(predictions, out)`.

    A run is both a model and its predictions. What follows it is a folder for the report, unless
    that could only be a site, or another folder is given.
    """

    @wraps(function)
    def call(*args: Any, **named: Any) -> Report:
        first = args[0] if args else named.get("predictions")
        if "sites" not in named and (_is_model(first) or _is_run(first)):
            if len(args) > 1 and args[1] is not None:
                if _is_model(first) or len(args) > 2 or "out" in named or _is_site(args[1]):
                    args, named = (first, *args[2:]), named | {"sites": args[1]}
            elif named.get("site") is not None and (_is_model(first) or _is_site(named["site"])):
                named["sites"] = named.pop("site")
        return function(*args, **named)

    return call


@_with_sites
@checked
@keep_notices()
def validate(
    predictions: Any,
    out: Place | None = None,
    *,
    against: Any | Sequence[Any] = None,
    against_risk: str | Sequence[str] | dict[str, str] | None = None,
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
    docx: bool = False,
    follow_up: str | Sequence[str] | None = None,
    horizon: float | str | timedelta | None = None,
    competing: str | float | Sequence[str | float] = (),
    min_cell_count: int | None = None,
    entry: str | None = None,
    sheet: str | None = None,
    start: str | None = None,
    time_unit: str | None = None,
    sites: Sources = (),
) -> Report:
    """Evaluate a model at some sites, or any model's predictions, and write a report.

    If a site is a plain table, the options that name columns, labels and times describe it as a
    site.toml would. In Python the sites follow the model, as in `validate(model, site, out)`.

    Args:
        predictions: A table of labels and risks, or a run folder. With sites, it is a model's file
            or run folder, or an equation. In Python it may also be a data frame, a fitted learner,
            or the result of `train`, `crossvalidate` or `predict`.
        out: The folder for the report. In Python it may be left out for a new temporary folder.
        against: The predictions of one or more other models for the same rows, in any of the same
            forms. Rows are matched by their ids and times, never by position. With sites, they may
            be models too. In Python a dict gives the models names.
        against_risk: One or more columns of other models' risks. They are looked for in `against`
            if that is given, and otherwise beside the first model's. With several of both, they
            are paired in order. In Python a dict gives the models names.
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
        docx: Whether to write report.docx too, which is the report as a manuscript for Word.
        follow_up: The column with the time from each prediction to the event, or to when the
            patient was last seen. The label then says how follow-up ended. Of several columns, the
            first that is filled counts.
        horizon: The time that the risks are for: a number in the unit of follow-up, or a text such
            as `"2y"`.
        competing: One or more labels of a competing event, such as death from another cause.
        min_cell_count: The count under which the report hides patients. By default it is that of
            the run that made the predictions, or else 11. With 1, everything is shown.
        entry: The column with the time at which each patient began to be followed, if that is after
            the time 0 from which the risks count. This is delayed entry, or left truncation.
        sheet: The sheet to read in each Excel workbook, if there are several.
        start: The column with the time from which each risk counts, if it is not named "start". It
            is on the clock of the follow-up, and is subtracted from that.
        time_unit: The unit of the follow-up, such as "days". The report then names it. A run's
            predictions state their own.
        sites: The sites at which to validate a model.

    Returns:
        The report, with its folder, its summary and the contents of `metrics.json`. For a model at
        some sites, it is a run, which has the predictions too.
    """
    predictions, against, sites = in_sheet(sheet, predictions, against, sites)
    require_range("threshold", threshold, *((-MAX_SCORE, MAX_SCORE) if score else (0, 1)))
    models = _other_models(against, against_risk)
    limit = report_limit(min_cell_count, predictions, *(model.source for model in models))
    for measure, width in (precision or {}).items():
        require_choice("precision", measure, PRECISION)
        require_type(f"precision={measure}", width, float)
        require_range(f"precision={measure}", width, 0.001, 1 if measure == "auroc" else 10)
    if time_unit is not None:
        require_choice("time_unit", time_unit, UNITS)
    if score and risk:
        raise InputError("`score` and `risk` both name the predictions. Give one of them.")
    folder = run_folder.free_folder(out, force)
    widths = PRECISION | dict(precision or {})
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
        time_unit=time_unit or "",
        competing=codes(competing),
    )
    if sources(sites):
        of_tables = {"risk": risk, "score": score, "internal": internal, "time": time}
        if odd := next((name for name, given in of_tables.items() if given), None):
            raise InputError(f"`{odd}` is for a table of predictions. With a model, leave it out.")
        if not (_is_model(predictions) or _is_run(predictions)):
            raise InputError(
                "A site follows a model or an equation, and not a table of predictions. Name the "
                "folder for the report as `out`."
            )
        model = open_model(predictions, sites, positive, "auto").shareable()
        own = model.card.target
        sites = described_tables(model, sites, columns, horizon, encoding, min_cell_count)
        compared = _names(predictions, "model", models)
        checks = partial(require_one_meaning, model, horizon)
        scoring = _Scoring(sites, by, positive, threshold, checks)
        extras = Extras(title="Validation report", docx=docx)
        validation, frame = scoring.validated(model, models, compared, resamples, extras)
        if threshold is not None or model.card.target != own:  # it is no longer the user's model
            extras.model = None
            extras.files.pop(EQUATION, None)
        folder = folder or Path(mkdtemp(prefix="secondsite-"))
        report = write_report(folder, replace(validation, precision=widths), extras, force)
        return Run(**vars(report), predictions=frame, file=extras.model)
    if any(map(_is_model, (predictions, *(model.source for model in models)))):
        raise InputError("A model holds no data. After it, name the site to validate it at.")
    source, first, others = _read(predictions, models, columns, horizon, threshold, encoding)
    run, compared = _run_metrics(predictions), _names(predictions, columns.risk or "risk", models)
    validation = validate_table(first, others, compared, names(internal), run, resamples, limit)
    validation = replace(validation, precision=widths)
    extras = Extras(
        title="Validation report",
        docx=docx,
        participants=participants_in(first, validation),
        settings={"predictions": source} | ({"horizon": first.horizon} if first.horizon else {}),
        time_unit=first.time_unit,
        simulated=run.get("simulated") is True,
    )
    return write_report(folder or Path(mkdtemp(prefix="secondsite-")), validation, extras, force)


def _is_model(source: Any) -> bool:
    """Return whether this is a model, and has no predictions of its own."""
    if not isinstance(source, str | PathLike):
        return isinstance(source, HoldsModel) and not isinstance(source, Run)
    return Path(source).suffix.lower() in (".toml", ".safetensors", ".npz")


def _is_run(source: Any) -> bool:
    if isinstance(source, str | PathLike):
        return Path(source).is_dir() and (Path(source) / run_folder.MODEL).exists()
    return isinstance(source, Run) and source.file is not None


def _is_site(source: Any) -> bool:
    """Return whether this cannot be the name of a folder to write, or of a column."""
    if not isinstance(source, str | PathLike):
        return True
    path = split_site_path(source)[0]
    return path.is_file() or bool(description_file(path))


def described_tables(
    model: Model,
    sites: Sources,
    columns: Columns,
    horizon: Duration | None,
    encoding: str | None,
    limit: int | None,
) -> Sources:
    """Give the options that stand for settings of site.toml to each site, which must be a table.

    A model that has learned from follow-up takes on the `horizon`.
    """
    if horizon is not None and model.card.target and model.card.target.horizon:
        set_horizon(model, horizon)
    elif horizon is not None and not columns.follow_up:
        raise InputError("`horizon` needs `follow_up`, or a model that has one. Leave it out.")
    roles = "label", "patient", "site", "id", "entry", "start", "follow_up"
    settings: dict[str, Any] = {
        "columns": {role: name for role in roles if (name := getattr(columns, role))},
        "missing": [code if (x := bare_number(code)) is None else x for code in columns.missing],
        "competing": columns.competing,
        "time_unit": columns.time_unit,
        "encoding": encoding,
        "horizon": columns.follow_up and horizon,
        "min_cell_count": limit,
    }
    return _described(sites, {key: value for key, value in settings.items() if value})


def is_plain_table(site: Any) -> bool:
    return is_frame(site) or Path(str(site)).suffix.lower() in TABLE_SUFFIXES


def _described(sites: Sources, settings: Mapping[str, Any]) -> Sources:
    if not settings:
        return sites
    if isinstance(sites, Mapping):
        return {name: _described(one, settings)[0] for name, one in sites.items()}
    if not all(map(is_plain_table, sources(sites))):
        given = [*settings.get("columns", ()), *(key for key in settings if key != "columns")]
        raise InputError(
            f"`{given[0]}` is for a site that is one table. For this one, give it in site.toml."
        )
    return [with_its_sheet(describe_site(one, **settings), one) for one in sources(sites)]


@dataclass(frozen=True)
class _Scoring:
    """The sites at which models are validated, each of which reads them in its own way."""

    sites: Sources
    by: str | Sequence[str]
    positive: Label | None
    threshold: float | None
    check: Callable[[Site], None]

    def at_sites(self, model: Model) -> tuple[list[Site], Predictions, list[str]]:
        """Return the sites, the model's risks there, and the names of those that it has seen."""
        if self.threshold is not None:
            model.card.give_threshold(self.threshold)
        reader = model.reader(subgroup_columns(self.by))
        sites, _ = read_sites(reader, self.sites, (), (), model.check_site)
        for site in sites:
            self.check(site)
        seen = [site.name for site in sites if model.card.has_seen(site.public_digest)]
        return sites, Predictions.joined([predictions_of(model, site) for site in sites]), seen

    def validated(
        self,
        model: Model,
        others: Sequence[_OtherModel],
        compared: tuple[str, ...],
        resamples: int,
        extras: Extras,
    ) -> tuple[Validation, pl.DataFrame]:
        """Return the validation and the predictions, and add the rest of the run to `extras`."""
        sites, first, seen = self.at_sites(model)
        if len(first.keys) and first.rejected.all():
            raise InputError(all_rejected(listed(site.name for site in sites)))
        learned, against, frame = dict[str, list[str]](), [], first.frame()
        for other, name in zip(others, compared[1:], strict=True):
            if other.source is None:
                raise InputError(
                    "With a model, `against_risk` names a column of `against`. Give that."
                )
            threshold, source = self.threshold, other.source
            if not other.risk and (_is_model(source) or _is_run(source)):
                second = open_model(source, self.sites, self.positive, "auto")
                here, theirs = getattr(sites[0].data, "target", None), second.card.target
                if here and here.horizon and theirs and theirs.horizon:
                    stated = here.time_unit and theirs.time_unit
                    set_horizon(
                        second, timedelta(hours=here.horizon) if stated else first.horizon or 0
                    )
                elif here and here.horizon and second.kind == "equation":  # it may have no horizon
                    second.card.target = here
                _, risks, learned[name] = self.at_sites(second)
                source, threshold = replace(risks, follow_up=None).frame(), risks.threshold
            table, own = _table(source, name, None), table_of(frame, compared[0])
            against.append(read_against(table, Columns(), other.risk, threshold, first, own))
        extras.cautions += [
            f"{name} has learned from {listed(names)}, so its results there are no validation."
            for name, names in learned.items()
            if names
        ]
        inside, outside = ([s for s in sites if (s.name in seen) is was] for was in (True, False))
        external = {site.public_digest: site.name for site in outside}
        scored = ScoredSites.of(inside, outside, "apparent")
        simulated, roles, limit = [s.name for s in sites if s.simulated], scored.roles, scored.limit
        found = validate_predictions(first, roles, simulated, resamples, limit, against, compared)
        found, earlier = with_threshold_of(model.card, found), model.card.validations
        extras.participants = participants_at(inside, outside, None, found)
        add_model(extras, model, external, found)
        if model.kind in KEEP_VALIDATIONS:  # it is unchanged, so its earlier validations still hold
            new = model.card.validations
            kept = (one for one in earlier if one not in new)
            model.card.validations = (*kept, *new)[-MOST_VALIDATIONS:]
            extras.model = model.to_file()
        if model.kind == "equation":
            extras.files[EQUATION] = equation_file(model)
        extras.files[run_folder.PREDICTIONS] = frame
        return found, frame


def equation_file(model: Model) -> bytes:
    """Return the TOML file of a model that is an equation."""
    from secondsite.learners.equations.file import equation_as_toml

    return equation_as_toml(cast("EquationModel", model).whole_equation()).encode()


def model_files(model: Model | None) -> tuple[ModelFile | None, dict[str, Content]]:
    """Return the content of any model's file, and the files that store it in a run's folder."""
    if model is None:
        return None, {}
    file = model.to_file()
    files: dict[str, Content] = {} if file.why_not_stored else {run_folder.MODEL: file}
    if model.kind == "equation":
        files[EQUATION] = equation_file(model)
    return file, files


def _other_models(against: Any, against_risk: Any) -> list[_OtherModel]:
    """Pair the tables of `against` with the columns of `against_risk`. One of either serves all."""
    tables, risks = one_or_several("against", against), one_or_several("against_risk", against_risk)
    for _, risk in risks:
        require_type("against_risk", risk, str)
    if isinstance(against, Mapping) and isinstance(against_risk, Mapping):
        if unknown := [name for name in against_risk if name not in against]:
            raise InputError(f"`against_risk` names {listed(unknown)}, and `against` does not.")
        return [_OtherModel(table, against_risk.get(name), name) for name, table in tables]
    count = max(len(tables), len(risks))
    if 1 < min(len(tables), len(risks)) < count:
        raise InputError(
            f"`against` has {len(tables)} tables, and `against_risk` has {len(risks)} columns. "
            "Give one column for each table, or one for them all."
        )
    for each in (tables, risks):
        if len(each) < count:
            each[:] = [(None, each[0][1] if each else None)] * count
    return [
        _OtherModel(table, risk, name or name_of_column)
        for (name, table), (name_of_column, risk) in zip(tables, risks, strict=True)
    ]


def _read(
    predictions: Any,
    models: Sequence[_OtherModel],
    columns: Columns,
    horizon: Duration | None,
    threshold: float | None,
    encoding: str | None,
) -> tuple[str, Predictions, list[Predictions]]:
    """Return the table's name, the first model's predictions, and those of the others.

    The tables, whose text takes most of the memory, are not kept.
    """
    require_encoding_applies([predictions, *(model.source for model in models)], encoding)
    table = _table(predictions, "the table", encoding)
    columns = with_horizon(table, columns, horizon)
    first, others = read_predictions(table, columns, threshold), []
    require_usable_options(table, columns, first)
    for number, model in enumerate(models, 2):
        if model.source is not None:
            other = _table(model.source, model.name or f"model {number}", encoding)
            others.append(read_against(other, columns, model.risk, threshold, first, table))
        elif model.risk:
            others.append(read_beside(table, columns, model.risk, threshold, first))
        else:
            raise InputError(f"`against` has None for model {number}. Give its predictions.")
    return table.name, first, others


def _names(predictions: Any, risk: str, models: Sequence[_OtherModel]) -> tuple[str, ...]:
    """Name each model by its file or run, by its column, or by as much as tells it apart.

    A whole path is never used, since reports are shared.
    """

    def candidates(source: Any, column: str) -> list[str]:
        if isinstance(source, Run | PredictionFile):
            stored = source.folder if isinstance(source, Run) else source.path
            if stored is None and isinstance(source, Run) and source.file:
                return [source.file.kind]
            source = stored
        if not isinstance(source, str | PathLike):
            return [column]
        path = Path(source).absolute()
        if path.name == run_folder.PREDICTIONS and _run_metrics(path):
            path = path.parent
        return [path.name, f"{path.parent.name}/{path.name}", f"{path.name}: {column}"]

    if not models:
        return ()
    each = [(predictions, risk)] + [
        (predictions if model.source is None else model.source, model.risk or risk)
        for model in models
    ]
    found = [candidates(source, column) for source, column in each]
    if len(found[0]) > 1 and all(names[:-1] == found[0][:-1] for names in found):  # of one file
        found = [[column] for _, column in each]
    return distinct_names(found, [None, *(model.name for model in models)])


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
