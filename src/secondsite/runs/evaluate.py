"""Validate predictions, and write the metrics and the report.

`train`, `prune`, `recalibrate` and `validate` all end here.
"""

import json
import platform
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self, cast

from secondsite.data.predictions.table import Predictions
from secondsite.data.site import Site
from secondsite.data.stays.profile import shifts
from secondsite.evidence.estimate import Estimate
from secondsite.evidence.site import compare, evaluate_site
from secondsite.evidence.validation import EvaluatedSite, Role, Validation
from secondsite.models.base import Model, Supplement
from secondsite.notices import kept_notices, notice
from secondsite.report.page import Section
from secondsite.report.sites import shift_section
from secondsite.report.training import settings_section
from secondsite.report.validation import EXCERPTS, main_table, validation_page
from secondsite.runs.predictions import predictions_at
from secondsite.runs.results import Report, Run
from secondsite.storage import run_folder
from secondsite.storage.spreadsheet import csv_chunks

METRICS_FORMAT_VERSION = 1
RESAMPLES, ROUGH_RESAMPLES, MAX_RESAMPLES = 1000, 200, 20_000
MOST_APART = 12  # a report shows more development sites than this together


@dataclass
class Extras:
    """All that a command puts into its report and its folder beside the validation."""

    title: str
    opening: list[str] = field(default_factory=list)  # paragraphs that start the summary
    sections: list[Section] = field(default_factory=list)
    measures: dict[str, dict[str, Estimate]] = field(default_factory=dict)  # by site
    metrics: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, object] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)  # the sites' names, by their hashes
    files: dict[str, bytes | Iterable[bytes]] = field(default_factory=dict)
    simulated: bool = False  # whether the model has learned from simulated data

    def add(self, supplement: Supplement) -> None:
        """Append what a model has to say of itself."""
        self.opening += supplement.opening
        self.sections += supplement.sections
        self.measures |= supplement.measures
        self.metrics |= supplement.metrics


def validate_predictions(
    predictions: Predictions,
    roles: Mapping[str, Role],
    simulated: Collection[str],
    resamples: int,
    against: Predictions | None = None,
    compared: tuple[str, str] = ("", ""),
) -> Validation:
    """Measure the predictions at each site, with intervals from resamples of patients.

    `simulated` names the sites that are. `against` holds another model's risks for the same rows,
    and `compared` the names of the two models.
    """
    if 0 < resamples < ROUGH_RESAMPLES:
        notice(
            f"Intervals from under {ROUGH_RESAMPLES} resamples are rough; under 20 there are none."
        )
    samples, sites = predictions.samples(roles), []
    for name, sample in samples.items():
        evidence = evaluate_site(sample, resamples)
        sites.append(EvaluatedSite(name, roles.get(name), name in simulated, evidence))
        counts = evidence.counts
        if sample.stay is not None and counts.stays is None and not counts.missing_risk:
            notice(
                f"{name}: each stay is scored at its one labelled row. The other "
                f"{counts.missing_label:,} rows have no label.",
                name,
            )
        elif counts.missing_label or counts.missing_risk:
            notice(
                f"{name}: {counts.missing_label:,} row(s) have a missing label and "
                f"{counts.missing_risk:,} a missing risk. They are counted, and not scored.",
                name,
            )
    others = against.samples(roles) if against else {}
    for name, other in others.items():
        if unmatched := int((samples[name].usable & ~other.usable).any(1).sum()):
            notice(
                f"{name}: {unmatched:,} row(s) have no risk from {compared[1]}, "
                "and are not compared."
            )
    comparisons = {name: compare(samples[name], other, resamples) for name, other in others.items()}
    return Validation(
        predictions.outcome, sites, predictions.threshold, resamples, comparisons, compared
    )


def add_model(extras: Extras, model: Model, external: Mapping[str, str]) -> None:
    """Add the model's file, its settings, and the hashes of its own and the `external` sites."""
    card = model.card
    since = {"since_training": "; ".join(card.changes)} if card.changes else {}
    extras.settings = model.settings() | {"split_seed": card.split_seed} | since | extras.settings
    extras.digests = {site.digest: site.name for site in card.sites} | dict(external)
    if card.target and card.target.kind in ("stay", "event"):
        extras.opening.insert(0, f"The risk is that of {card.target.words}.")
    extras.add(model.describe())
    extras.simulated = card.simulated
    extras.files[run_folder.MODEL] = model.to_file().to_bytes()


def add_shift(extras: Extras, development: Sequence[Site], external: Sequence[Site]) -> None:
    """Put the shift table into a run's report, if it has several sites of stays.

    Many development sites, or many external ones, are taken together.
    """
    by_site = {}
    for role, sites in (("development", development), ("external", external)):
        if len(sites) > MOST_APART:
            pooled = sites[0].data.pool([site.data for site in sites])
            by_site[f"{len(sites):,} {role} sites"] = pooled.profiles()
        else:
            by_site |= {site.name: site.data.profiles() for site in sites}
    if len(by_site) > 1 and (moved := shifts(by_site)):
        extras.sections.insert(0, shift_section(moved, development[0].data.unit))
        extras.metrics["shift"] = {shift.name: shift.size for shift in moved}


def write_report(out: Path, validation: Validation, extras: Extras, force: bool) -> Report:
    """Write report.html, metrics.json, their figures and tables, and the files of `extras`."""
    packages = ["secondsite", "numpy", "polars"]
    if "device" in extras.settings:
        packages.append("torch")
    versions = [f"Python {platform.python_version()}", *(f"{p} {version(p)}" for p in packages)]
    settings = extras.settings | {
        "resamples": validation.resamples,
        "versions": ", ".join(versions),
    }
    notices, sites, together = kept_notices(), validation.sites, validation.together
    simulated = extras.simulated or any(site.simulated for site in sites)
    closing = [Section("Notices", items=notices)] if notices else []
    closing.append(settings_section(settings, extras.digests))
    page = validation_page(
        validation.shown, extras.title, extras.opening, extras.sections, closing, simulated
    )
    attachments = page.attachments()
    metrics = {
        "format_version": METRICS_FORMAT_VERSION,
        "sites": {s.name: s.evidence.measures | extras.measures.get(s.name, {}) for s in sites},
        **({"internal_tests": together.sites[0].evidence.measures} if together else {}),
        "summary": page.sections[0].text,
        "outcome": validation.outcome,
        "roles": {site.name: site.role for site in sites},
        "counts": {site.name: site.evidence.counts for site in sites},
        "threshold": validation.threshold,
        "simulated": simulated,
        "subgroups": {site.name: site.evidence.subgroups for site in sites},
        "comparisons": validation.comparisons,
        **extras.metrics,
        "settings": settings,
        "data_hashes": extras.digests,
        "notices": notices,
        "attachments": list(attachments),
    }
    text = json_bytes(metrics)
    files = {run_folder.REPORT: page.html(), run_folder.METRICS: text}
    run_folder.write_run(out, attachments | extras.files | files, force)
    with_utility = ["utility"] if all("caught" in s.evidence.measures for s in sites) else []
    summary, table = page.sections[0].text, main_table(validation.shown, with_utility)
    return Report(out, simulated, summary, table, page.titled(*EXCERPTS), json.loads(text))


def json_bytes(metrics: Mapping[str, Any]) -> bytes:
    """Return the content of metrics.json."""
    return (json.dumps(metrics, indent=2, allow_nan=False, default=_plain) + "\n").encode()


def _plain(value: Any) -> Any:
    return value.as_json() if isinstance(value, Estimate) else vars(value)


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

    def predictions(self, model: Model) -> Predictions:
        parts = [predictions_at(site, model.card, model.logits(site.data)) for site in self.sites]
        return Predictions.joined(parts)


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


def evaluate(
    model: Model,
    scored: ScoredSites,
    resamples: int,
    before: Predictions | None = None,
    compared: tuple[str, str] = ("", ""),
) -> Evaluation:
    """Predict at each site and validate the risks.

    `before` has the predictions that the model gave before it was changed. The two are compared
    under the names in `compared`.
    """
    predictions = scored.predictions(model)
    simulated = [site.name for site in scored.sites if site.simulated]
    validation = validate_predictions(
        predictions, scored.roles, simulated, resamples, before, compared
    )
    internal = [name for name, role in scored.roles.items() if role == "internal test"]
    if len(internal) > MOST_APART:
        name = f"{len(internal):,} sites together"
        ours, theirs = (own and own.as_one_site(internal, name) for own in (predictions, before))
        unreal = [name] if set(simulated) & set(internal) else []
        together = validate_predictions(
            cast(Predictions, ours), {name: "internal test"}, unreal, resamples, theirs, compared
        )
        validation = replace(validation, together=together)
    return Evaluation(model, scored, predictions, validation)


def write_run(out: Path, evaluation: Evaluation, extras: Extras, force: bool) -> Run:
    """Write the run folder: the model, its predictions, the metrics and the report."""
    scored, frame = evaluation.scored, evaluation.predictions.frame()
    external = {s.digest: s.name for s in scored.sites if scored.roles[s.name] == "external"}
    add_model(extras, evaluation.model, external)
    extras.files[run_folder.PREDICTIONS] = csv_chunks(frame)
    return Run(**vars(write_report(out, evaluation.validation, extras, force)), predictions=frame)
