"""Score a model, and write the metrics and the report.

Every folder with a report is written by `write_folder`. `write_report` builds a validation's report
for it, and `write_run` adds a model and its predictions to that.
"""

import json
import platform
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import polars as pl

from secondsite.arguments import Place
from secondsite.disclosure import WITHHELD, Count, Limits, is_small, shown
from secondsite.errors import InputError, listed
from secondsite.experiments.validation import validate_predictions
from secondsite.learners.base import Model
from secondsite.learners.card import Card, Development, Validated
from secondsite.learners.predictions import predictions_of
from secondsite.metrics.calibration import Calibration
from secondsite.metrics.counts import Counts
from secondsite.metrics.estimate import Estimate
from secondsite.metrics.meta_analysis import Pooled
from secondsite.metrics.publishing import measures_beside
from secondsite.metrics.validation import MOST_APART, EvaluatedSite, Role, Validation
from secondsite.notices import kept_notices, notice
from secondsite.report.calibration import calibration_metrics
from secondsite.report.comparison import comparison_metrics
from secondsite.report.development import development_supplement, has_alarms, with_threshold_of
from secondsite.report.models import model_supplement
from secondsite.report.page import Content, Page, ReportTable, Section, closing_sections
from secondsite.report.participants import participants_at, whole_flow
from secondsite.report.results import Report, Run
from secondsite.report.sample_size import development_sentences, needed_at
from secondsite.report.sites import dictionary_section, shift_section
from secondsite.report.subgroups import subgroup_metrics
from secondsite.report.validation import EXCERPTS, Extras, brief_table, validation_page
from secondsite.report.words import count_text, counted
from secondsite.sites.predictions.table import Predictions
from secondsite.sites.records.dictionary import VARIABLES
from secondsite.sites.records.profile import shifts
from secondsite.sites.site import Site
from secondsite.storage import run_folder
from secondsite.storage.model_file import ModelFile
from secondsite.storage.writing import csv_chunks

METRICS_FORMAT_VERSION = 1
# The kinds of model that a calculator can show. The file of any other depends on its fit alone.
KEEP_VALIDATIONS = "regression", "equation"


def write_folder(
    out: Path | None,
    page: Page,
    metrics: Mapping[str, Any],
    files: Mapping[str, Content],
    force: bool,
    *,
    table: ReportTable,
    excerpts: Sequence[Section] = (),
    supersedes: Sequence[str] = (),
) -> dict[str, Any]:
    """Write report.html, its figures and tables, metrics.json and further files, all or none.

    A command calls `run_folder.require_free` before its work if it has a folder, and ends with:

        fields = write_folder(out, page, {"rows": 7}, {"plan.csv": best}, force, table=main)
        return Plans(**fields, plan=best)  # a subclass of `Report`

    Args:
        out: The folder. With None, nothing is written, and no figure or page is drawn.
        page: The report. Its first section is the summary.
        metrics: The command's keys of metrics.json, which may hold estimates and dataclasses.
            `format_version`, `summary`, `simulated`, `notices` and `attachments` are added here.
        files: Further files by name. Give a frame (CSV), a page (HTML) or a model as it is, so that
            it becomes bytes only if it is written. A file that only some runs write must match
            `run_folder.ATTACHMENT`, so that a later run in the same folder removes it.
        force: Whether to overwrite earlier results.
        table: The table that a notebook shows under the summary.
        excerpts: The sections that a notebook shows after it.
        supersedes: An earlier run's files that are removed unless `files` replaces them.

    Returns:
        The fields of a `Report`, by name.
    """
    attachments = page.attachments() if out else {}
    occasional = filter(run_folder.ATTACHMENT.fullmatch, files) if out else ()
    summary = page.summary
    metrics = {
        "format_version": METRICS_FORMAT_VERSION,
        "summary": summary,
        "simulated": page.simulated,
        **metrics,
        "notices": kept_notices(),
        "attachments": [*attachments, *occasional],
    }
    text = (json.dumps(metrics, indent=2, allow_nan=False, default=_plain) + "\n").encode()
    if out:
        every = {**attachments, **files, run_folder.REPORT: page, run_folder.METRICS: text}
        encoded = {name: _encoded(content) for name, content in every.items()}
        run_folder.write_run(out, encoded, force, supersedes)
    return vars(Report(out, page.simulated, summary, table, list(excerpts), json.loads(text)))


def _encoded(content: Content) -> bytes | Iterable[bytes]:
    if isinstance(content, pl.DataFrame):
        return csv_chunks(content)
    if isinstance(content, Page):
        return content.html()
    return content.to_bytes() if isinstance(content, ModelFile) else content


def add_model(
    extras: Extras, model: Model, external: Mapping[str, str], validation: Validation
) -> None:
    """Add the model's file, its settings, and the hashes of its own and the `external` sites."""
    card = model.card
    since = {"since_training": "; ".join(card.changes)} if card.changes else {}
    none = all(line == Calibration() for line in card.calibration)
    done = {"calibration_applied": not none, "split_seed": card.split_seed}
    extras.settings = model.settings() | done | since | extras.settings
    extras.digests = {site.digest: site.name for site in card.sites} | dict(external)
    # A column that is only called "label" says nothing of the outcome.
    columns = [e.column for e in card.dictionary if e.type == "label" and e.column != "label"]
    if columns:
        extras.opening.insert(0, f"The outcome is in the column {listed(columns)}.")
    if card.target and (card.target.kind in ("stay", "event") or card.target.horizon):
        words = card.target.words.replace(", judged at ", ", as predicted at ")
        extras.opening.insert(0, f"The risk is that of {words}.")
        extras.time_unit = card.target.time_unit
        extras.states_outcome = card.target.kind == "event"
    cross_validated = any(site.role in ("left out", "cross-validated") for site in validation.sites)
    judged, extras.development = extras.development, []  # how it was judged follows what it is
    extras.add(development_supplement(model, cross_validated=cross_validated))
    extras.add(model_supplement(model))
    extras.development += judged
    _add_development(extras, card, validation)
    if card.dictionary:
        extras.sections.append(dictionary_section(card.dictionary))
        extras.metrics["dictionary"] = card.dictionary
    extras.simulated = card.simulated
    if model.kind in KEEP_VALIDATIONS:
        card.validations = tuple(one for one in _validations(validation) if one.role != "apparent")
    card.record = replace(card.record, folds=())  # they describe this run, and not the model
    extras.model = model.to_file()
    if extras.model.why_not_stored:
        notice(f"The model is not stored. {extras.model.why_not_stored}")


def _validations(validation: Validation) -> Iterator[Validated]:
    """Sum up a published validation for the model's card: the sites of each role by their
    meta-analysis, or else together, or else one by one."""
    keys = "auroc", "observed_expected", "slope"

    def summary(sites: list[EvaluatedSite], counts: Counts, found: list[Estimate]) -> Validated:
        ends = ((e.value, e.lower, e.upper) for e in found)
        auroc, ratio, slope = (Estimate(*(n and round(n, 3) for n in e)) for e in ends)  # type: ignore[arg-type]
        names = tuple(site.name for site in sites) if len(sites) <= MOST_APART else ()
        sizes = counts.shown("patients"), counts.shown("patients_with_event", 0)
        return Validated(
            sites[0].role or "external", len(sites), names, *sizes, auroc, ratio, slope
        )

    for role, total in validation.by_role.items():
        sites = [site for site in validation.sites if site.role == role]
        if sites == validation.assessed and validation.across["auroc"].value is not None:
            means = [validation.across[key].mean for key in keys]
            yield replace(summary(sites, total.counts, means), averaged=True)
            continue
        joint = [(sites, one) for one in validation.totals if one.role == role]
        for each, one in joint[:1] or [([site], site) for site in sites[:MOST_APART]]:
            counts, measures = one.evidence.counts, one.evidence.measures
            if counts.patients:
                yield summary(each, counts, [measures.get(key, Estimate(None)) for key in keys])


def _add_development(extras: Extras, card: Card, validation: Validation) -> None:
    """Say how many patients and events the model was developed on, as far as its file tells."""
    if not (counts := card.development):
        extras.sample_size.append("The model's file does not record its numbers of patients.")
    elif counts.patients:
        sites = [site for site in card.sites if site.trained]
        total, with_event = _development_counts(counts, card, extras, validation)
        names = ["the event"] if card.outcome.task == "binary" else card.outcome.names
        most = "at most " if counts.rounded else ""
        each = (
            f"{most * isinstance(n, int)}{count_text(n)} with {name}"
            for n, name in zip(with_event, names, strict=True)
        )
        size = (
            "a withheld number of patients"
            if total == WITHHELD
            else most * isinstance(total, int) + counted(total, "patient")
        )
        parts = ", in their training and tune parts"
        if not any(site.drawn and not site.whole for site in sites):
            parts = "" if all(site.whole for site in sites) else ", without their own test parts"
        developed = (
            f"The model was developed on {size} at "
            f"{counted(len(sites), 'site')}{parts}: {listed(each, 12)}."
            + (" These numbers are rounded up, so that no small count follows." * counts.rounded)
        )
        predictors = len({e.variable.casefold() for e in card.dictionary if e.type in VARIABLES})
        needed, small = development_sentences(
            total, with_event, extras.coefficients, predictors, rounded=counts.rounded
        )
        extras.sample_size += [developed, *needed]
        extras.limitations += small
        extras.development[0] = f"{developed} {extras.development[0]}"
        extras.metrics["development"] = {
            "sites": len(sites),
            "patients": total,
            "events": with_event,
            "too_small": bool(small),
            **({"rounded": True} if counts.rounded else {}),
        }


def _development_counts(
    counts: Development, card: Card, extras: Extras, validation: Validation
) -> tuple[Count, list[Count]]:
    """Return the model's numbers of patients and events as they may be published.

    Table 1 less the patients would be the size of the test part. The patients that were scored in
    folds are the very ones that the model learned from, except in a consortium, which has no flow.
    """
    limit, patients = max(validation.limit, card.min_cell_count), counts.patients
    each = [shown(count, limit, patients) for count in counts.events]
    whole = ("left out", "cross-validated", "apparent") if extras.participants.flow else ()
    same = next((total for role, total in validation.by_role.items() if role in whole), None)
    if extras.participants.parts_hidden or (same and same.counts.hides("patients")):
        total: Count = shown(patients, limit) if is_small(patients, limit) else WITHHELD
    else:
        total = shown(patients, limit)
    unscored = same and is_small(patients - same.counts.patients, limit)  # as sites shared them
    if (
        (same and same.counts.hides_events)
        or unscored
        or any(isinstance(count, str) for count in each)
    ):
        each = [count if isinstance(count, str) else WITHHELD for count in each]
    return total, each


def add_sites(
    extras: Extras,
    development: Sequence[Site],
    external: Sequence[Site],
    seed: int | None,
    validation: Validation,
) -> None:
    """Describe a run's participants and, if it has several sites of stays, the shift between them.

    `seed` is that of any split. Many development sites, or many external ones, are taken together.
    """
    extras.participants = participants_at(development, external, seed, validation)
    by_site, limit = {}, validation.limit
    for role, sites in (("development", development), ("external", external)):
        if len(sites) > MOST_APART:
            pooled = sites[0].data.pool([site.data for site in sites])
            by_site[f"{len(sites):,} {role} sites"] = pooled.profiles()
        else:
            by_site |= {site.name: site.data.profiles() for site in sites}
    if len(by_site) > 1 and (moved := shifts(by_site, limit)):
        extras.sections.insert(0, shift_section(moved, development[0].data.unit, limit))
        extras.metrics["shift"] = {shift.name: shift.shown_size for shift in moved}


def require_folder_for_docx(out: Place | None, docx: bool, force: bool) -> None:
    if docx and out is None:
        raise InputError("`docx=True` writes report.docx into a folder. Name that as `out`.")
    if docx and out and not force and (Path(out) / run_folder.MANUSCRIPT).exists():
        run_folder.require_free(Path(out), force, also=(run_folder.MANUSCRIPT,))


def write_report(out: Path | None, validation: Validation, extras: Extras, force: bool) -> Report:
    """Write report.html, metrics.json, their figures and tables, and the files of `extras`.

    With no folder `out`, the result is only returned.
    """
    validation = replace(validation, time_unit=extras.time_unit)
    packages = ["secondsite", "numpy", "polars"]
    if "device" in extras.settings:
        packages.append("torch")
    versions = [f"Python {platform.python_version()}", *(f"{p} {version(p)}" for p in packages)]
    settings = extras.settings | {
        "resamples": validation.resamples,
        "min_cell_count": validation.limit,
        "versions": ", ".join(versions),
    }
    sites = validation.sites
    simulated = extras.simulated or any(site.simulated for site in sites)
    closing = closing_sections(settings, extras.digests)
    page = validation_page(validation, extras, closing, simulated)
    metrics = {
        "sites": {s.name: s.evidence.measures | extras.measures.get(s.name, {}) for s in sites},
        **_joint_metrics(validation),
        "outcome": validation.outcome,
        "roles": {site.name: site.role for site in sites},
        "counts": {site.name: site.evidence.counts for site in sites},
        "threshold": validation.threshold,
        "threshold_source": validation.threshold_source,
        **({"horizon": validation.horizon} if validation.horizon else {}),
        "subgroups": {site.name: site.evidence.subgroups for site in sites},
        **subgroup_metrics(validation),
        **calibration_metrics(validation),
        **comparison_metrics(validation),
        "flow": whole_flow(validation, extras.participants),
        "sample_size": _sample_sizes(validation),
        **extras.metrics,
        "settings": settings,
        "data_hashes": extras.digests,
    }
    files = dict(extras.files)
    if extras.model and not extras.model.why_not_stored:
        files[run_folder.MODEL] = extras.model
    if extras.docx:
        from secondsite.report.manuscript import manuscript  # python-docx is slow to import

        files[run_folder.MANUSCRIPT] = manuscript(page)
    fields = write_folder(
        out,
        page,
        metrics,
        files,
        force,
        table=brief_table(validation),
        excerpts=page.titled(*EXCERPTS),
        # A report with no model of its own, such as that of `validate`, may share a run's folder.
        supersedes=(run_folder.MODEL, run_folder.PREDICTIONS) if extras.model else (),
    )
    return Report(**fields)


def _joint_metrics(validation: Validation) -> dict[str, object]:
    """Return the keys of metrics.json that only several sites have."""
    if not (overall := validation.overall):
        return {}
    found: dict[str, object] = {
        "overall": overall.evidence.measures,
        "across_sites": validation.across,
    }
    for group in validation.together:
        if group.internal:
            found["internal_tests"] = group.evidence.measures
    return found


def _sample_sizes(validation: Validation) -> dict[str, object]:
    """Return the widths wanted, and the patients that they need at each site and overall."""

    def sizes(site: EvaluatedSite) -> dict[str, int]:
        each = (needed_at(validation, site, k) for k in range(len(validation.outcome.names)))
        return {
            validation.key(measure, k): size
            for k, needed in enumerate(each)
            for measure, size in (needed.patients if needed else {}).items()
        }

    overall = {"overall": sizes(validation.overall)} if validation.overall else {}
    by_site = {site.name: sizes(site) for site in validation.sites}
    return {"widths": validation.precision, "sites": by_site, **overall}


def _plain(value: Any) -> Any:
    return value.as_json() if isinstance(value, Estimate | Pooled | Counts) else vars(value)


@dataclass(frozen=True)
class ScoredSites:
    """The sites at which one of our own models is scored, and the role of each by its name."""

    sites: list[Site]
    roles: dict[str, Role]

    @classmethod
    def of(
        cls, inside: Sequence[Site], outside: Sequence[Site], role: Role = "internal test"
    ) -> Self:
        roles: dict[str, Role] = {site.name: role for site in inside}
        return cls([*inside, *outside], roles | {site.name: "external" for site in outside})

    @property
    def limit(self) -> int:
        """The count under which a report on these sites hides patients."""
        return Limits.strictest(site.data.limits for site in self.sites).min_cell_count

    def predictions(self, model: Model) -> Predictions:
        return Predictions.joined([predictions_of(model, site) for site in self.sites])


@dataclass(frozen=True)
class Evaluation:
    """A model, its predictions at the scored sites, and their validation."""

    model: Model
    scored: ScoredSites
    predictions: Predictions
    validation: Validation

    @property
    def headings(self) -> dict[str, str]:
        """The heading under which each site appears in the report, by its name."""
        return {site.name: site.heading for site in self.validation.sites}

    def publishable(
        self, by_site: Mapping[str, Mapping[str, Estimate]]
    ) -> dict[str, dict[str, Estimate]]:
        """Return further measures at the scored sites as they may be published."""
        found = self.validation
        counts = {site.name: site.evidence.counts for site in found.sites}
        return {
            name: measures_beside(measures, counts[name], found.outcome, found.limit)
            for name, measures in by_site.items()
        }


def evaluate(
    model: Model,
    scored: ScoredSites,
    resamples: int,
    against: Sequence[Predictions] = (),
    compared: tuple[str, ...] = (),
    held_out: Predictions | None = None,
) -> Evaluation:
    """Validate the model's risks at each site, or else the `held_out` risks of its folds' models.

    They are compared with any other predictions, `against`, under the names in `compared`.
    Where the model scores patients that it was fitted to, the results are marked as apparent.
    """
    card, in_folds = model.card, held_out is not None and bool(model.card.record.folds)
    predictions = scored.predictions(model) if held_out is None else held_out
    if in_folds and not has_alarms(card, cross_validated=True):
        each = predictions, *against
        predictions, *against = (replace(one, threshold=None) for one in each)
    if held_out is None and any(map(card.fitted_whole, scored.sites)):
        roles = scored.roles.items()
        scored = replace(scored, roles={n: r if r == "external" else "apparent" for n, r in roles})
    simulated = [site.name for site in scored.sites if site.simulated]
    validation = validate_predictions(
        predictions, scored.roles, simulated, resamples, scored.limit, against, compared
    )
    validation = with_threshold_of(card, validation, cross_validated=in_folds)
    return Evaluation(model, scored, predictions, validation)


def write_run(out: Path | None, evaluation: Evaluation, extras: Extras, force: bool) -> Run:
    """Write the run folder: the model, its predictions, the metrics and the report."""
    scored, frame = evaluation.scored, evaluation.predictions.frame()
    external = {s.public_digest: s.name for s in scored.sites if scored.roles[s.name] == "external"}
    add_model(extras, evaluation.model, external, evaluation.validation)
    extras.files[run_folder.PREDICTIONS] = frame
    report = write_report(out, evaluation.validation, extras, force)
    return Run(**vars(report), predictions=frame, file=extras.model)
