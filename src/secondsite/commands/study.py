"""The command `study`: run the trials that are not yet done, and write the table and the report."""

import hashlib
import json
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import polars as pl

from secondsite.errors import InputError, require_range
from secondsite.experiments.cohorts import located, read_scenario
from secondsite.experiments.design import Entry, Trial, entries
from secondsite.experiments.findings import findings, report_limit
from secondsite.experiments.settings import (
    BACKBONE_SETTINGS,
    CalibrationKind,
    Scenario,
    learner_class,
    read_study,
    train_options,
    variant_of,
)
from secondsite.experiments.trial import run_trials
from secondsite.experiments.trial_results import TrialResult, read_result
from secondsite.experiments.workers import in_workers
from secondsite.learners.development import Cohort
from secondsite.learners.registry import device_for
from secondsite.notices import keep_notices, kept_notices, notice, status
from secondsite.parallel import core_count
from secondsite.report.manuscript import latex, markdown
from secondsite.report.results import Report
from secondsite.report.study import findings_frame, main_table, study_page
from secondsite.report.writer import METRICS_FORMAT_VERSION, json_bytes
from secondsite.sites.sources import Place
from secondsite.storage import run_folder
from secondsite.storage.spreadsheet import csv_bytes

MAX_TRIALS = 10_000
TABLES = ("table.csv", "table.md", "table.tex")


@dataclass(frozen=True)
class Study(Report):
    """The result of `study`.

    Attributes:
        findings: The content of table.csv.
    """

    findings: pl.DataFrame = field(repr=False)


@keep_notices()
def study(
    study: Place | dict[str, Any],
    out: Place,
    *,
    cores: int | None = None,
    device: str = "auto",
    force: bool = False,
) -> Study:
    """Train and compare variants over seeds and orders of sites.

    Training runs whose results are already in the folder are not repeated, so the same call resumes
    an interrupted study.

    Args:
        study: The path of a STUDY.toml, or a dict of the same settings.
        out: The folder to write.
        cores: How many training runs go on at once. By default there is one on each core.
        device: `"auto"`, `"cpu"`, `"cuda"` or `"mps"`.
        force: Whether to replace the tables of a finished study that had other settings or data.

    Returns:
        The report, with every measure and paired difference as a data frame.
    """
    require_range("--cores", cores, 1, 1024)
    folder, (title, base, scenarios) = Path(out), read_study(study)
    earlier = run_folder.read_metrics(folder).get("study")
    run_folder.require_free(folder, force or bool(earlier), also=TABLES)
    scenarios = {name: _with_paths(scenario, base) for name, scenario in scenarios.items()}
    for scenario in scenarios.values():
        _check_learners(scenario, device)
    cohorts = _cohorts(scenarios, base)
    planned = {name: _entries(name, scenarios[name], cohorts[name]) for name in scenarios}
    every = [entry for own in planned.values() for entry in own]
    named = [(entry.trial.scenario, entry.variant, entry.key) for entry in every]
    identity = hashlib.sha256(json.dumps(named).encode()).hexdigest()
    if earlier not in (None, identity) and not force:
        raise InputError(
            f"{folder} holds a finished study with other settings or data. Choose another --out, "
            "or add --force to replace its tables. Training runs that still apply are kept."
        )

    results = _run(every, scenarios, cohorts, folder / "trials", cores or core_count(), device)
    for message in dict.fromkeys(m for result in results.values() for m in result.notices):
        notice(message)
    found = [f for name, own in planned.items() for f in findings(own, results, cohorts[name])]
    sites = [site for c in cohorts.values() for site in (*c.development, *c.external)]
    simulated = any(site.simulated for site in sites)
    settings = {name: _described(scenario, cohorts[name]) for name, scenario in scenarios.items()}
    digests, table = {site.public_digest: site.name for site in sites}, main_table(found, simulated)
    page = study_page(title, found, settings, digests, kept_notices(), simulated)
    frame, attachments = findings_frame(found, simulated), page.attachments()
    metrics = {"format_version": METRICS_FORMAT_VERSION, "study": identity, "findings": found}
    metrics |= {"summary": page.sections[0].text, "simulated": simulated, "settings": settings}
    metrics |= {"data_hashes": digests, "notices": kept_notices(), "attachments": list(attachments)}
    files = dict(zip(TABLES, (csv_bytes(frame), markdown(table), latex(table)), strict=True))
    files |= {run_folder.REPORT: page.html(), run_folder.METRICS: json_bytes(metrics)}
    run_folder.write_run(folder, attachments | files, force or bool(earlier))
    shown = main_table(found, simulated, brief=True)
    summary, stored = page.sections[0].text, json.loads(files[run_folder.METRICS])
    return Study(folder, simulated, summary, shown, [], stored, frame)


def _with_paths(scenario: Scenario, base: Path) -> Scenario:
    """Return the scenario with the full paths of any files of weights that it names."""
    given = {"backbone": scenario.backbone, "weights": scenario.weights}
    paths = {key: located(name, base) for key, name in given.items() if name}
    return scenario.model_copy(update={k: str(path) for k, path in paths.items() if path.exists()})


def _check_learners(scenario: Scenario, device: str) -> None:
    """Refuse a missing extra, backbone or device before any data is read."""
    methods = (variant_of(scenario, name).method for name in scenario.variants)
    for method in {(method.kind, method.preset): method for method in methods}.values():
        learner = learner_class(method.kind)
        device_for(learner, device)
        learner.check_options(train_options(scenario, method, seed=0))


def _cohorts(scenarios: dict[str, Scenario], base: Path) -> dict[str, Cohort]:
    """Read each scenario's sites. Scenarios that have the same sites share one reading."""
    read: dict[str, Cohort] = {}
    found = {}
    for name, scenario in scenarios.items():
        sources = scenario.model, scenario.positive, scenario.sites, scenario.external
        if (key := json.dumps(sources, default=id)) not in read:
            read[key] = read_scenario(scenario, base)
        found[name] = read[key]
    return found


def _entries(name: str, scenario: Scenario, cohort: Cohort) -> list[Entry]:
    found = list(islice(entries(name, scenario, cohort), MAX_TRIALS + 1))
    if len(found) > MAX_TRIALS:
        raise InputError(
            f"The study has over {MAX_TRIALS:,} training runs, which is the limit. "
            "Use fewer seeds, orders or variants."
        )
    return found


def _run(
    every: list[Entry],
    scenarios: dict[str, Scenario],
    cohorts: dict[str, Cohort],
    folder: Path,
    cores: int,
    device: str,
) -> dict[str, TrialResult]:
    """Run the trials that have no result in `folder`, and return every result by its key."""
    files = {entry.key: folder / f"{entry.key}.json" for entry in every}
    waiting: dict[Trial, dict[CalibrationKind, Path]] = {}
    for entry in {entry.key: entry for entry in every}.values():
        if read_result(files[entry.key]) is None:
            waiting.setdefault(entry.trial, {})[entry.calibration] = files[entry.key]
    done = len(files) - sum(map(len, waiting.values()))
    status(f"{len(waiting):,} training run(s) to do, with {done:,} result(s) already there.")
    groups: dict[Trial, dict[Trial, dict[CalibrationKind, Path]]] = {}
    for trial, own in waiting.items():  # to share a first visit gains nothing if cores are idle
        groups.setdefault(trial.start if len(waiting) > cores else trial, {})[trial] = own
    jobs = [
        partial(run_trials, group, scenarios[start.scenario], cohorts[start.scenario], device)
        for start, group in groups.items()
    ]
    in_workers("Study", jobs, len(waiting), cores)
    results = {key: result for key, path in files.items() if (result := read_result(path))}
    if len(results) < len(files):
        raise InputError(f"A result in {folder} was removed while the study ran. Run it again.")
    return results


def _described(scenario: Scenario, cohort: Cohort) -> dict[str, object]:
    """Return the settings for the report, with the sites' names in place of their paths."""
    shown = {"model", "fragments", "orders", "leave_one_out", "resamples", *BACKBONE_SETTINGS}
    settings = scenario.model_dump(include=shown - {"weights"}, exclude_none=True)
    if scenario.backbone:
        settings["backbone"] = Path(scenario.backbone).name
    settings["min_cell_count"] = report_limit(cohort)
    settings["seeds"] = list(scenario.seeds)
    settings["sites"] = [site.name for site in cohort.development]
    settings["external"] = [site.name for site in cohort.external]
    for name in scenario.variants:
        variant = variant_of(scenario, name)
        own = vars(variant.method) | {"alone": variant.alone, "calibration": variant.calibration}
        settings[f"variant {name}"] = ", ".join(f"{k} {v}" for k, v in own.items() if v)
    return settings
