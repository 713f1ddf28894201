"""The command `study`: run the trials that are not yet done, and write the table and the report."""

import json
import re
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import polars as pl
from joblib import cpu_count

from secondsite.arguments import Place, checked
from secondsite.errors import InputError
from secondsite.experiments.findings import findings, report_limit
from secondsite.experiments.jobs import Results, run_jobs
from secondsite.experiments.settings import (
    CalibrationKind,
    Scenario,
    Variant,
    located,
    read_scenario,
    read_study,
    variant_of,
)
from secondsite.experiments.trials import Entry, Trial, entries, run_trials, unpacked
from secondsite.learners.development import RunSites
from secondsite.learners.fingerprint import FILE_SETTINGS, hashed
from secondsite.learners.options import options_of
from secondsite.learners.registry import device_for
from secondsite.notices import keep_notices, repeat_notices, status
from secondsite.report.results import Report
from secondsite.report.study import findings_frame, latex, main_table, markdown, study_page
from secondsite.report.writer import write_folder
from secondsite.storage import run_folder
from secondsite.storage.checkpoints import JobStore

MAX_TRIALS = 10_000
TABLES = ("table.csv", "table.md", "table.tex")


@dataclass(frozen=True)
class Study(Report):
    """The result of `study`.

    Attributes:
        findings: The content of table.csv.
    """

    findings: pl.DataFrame


@checked
@keep_notices()
def study(
    study: Place | dict[str, Any],
    out: Place | None = None,
    *,
    cores: int | None = None,
    device: str = "auto",
    force: bool = False,
) -> Study:
    """Compare variants over seeds and orders of sites.

    Training runs whose results are already in the folder are not repeated, so an interrupted
    study resumes when it is run again.

    Args:
        study: The STUDY.toml that names the sites, variants and seeds. In Python it may be a dict
            of the same settings.
        out: The folder to write. In Python it may be left out, and then nothing is written.
        cores: How many training runs go on at once. By default there is one on each core.
        device: Where to compute: "cpu", "cuda", "mps", or "auto" for a GPU if there is one.
        force: Whether to replace the tables of a finished study that had other settings or data.

    Returns:
        The report, with every measure and paired difference as a data frame.
    """
    folder, (title, base, scenarios) = None if out is None else Path(out), read_study(study)
    earlier = folder and run_folder.read_metrics(folder).get("study")
    if folder:
        run_folder.require_free(folder, force or bool(earlier), also=TABLES)
    variants = {name: _variants(scenario, base, device) for name, scenario in scenarios.items()}
    read = _read_each(scenarios, base)
    planned = {name: _entries(name, scenarios[name], variants[name], read[name]) for name in read}
    every = [entry for some in planned.values() for entry in some]
    identity = hashed([(entry.trial.scenario, entry.variant, entry.key) for entry in every])
    if earlier not in (None, identity) and not force:
        raise InputError(
            f"{folder} holds a finished study with other settings or data. Choose another `out`, "
            "or add `force=True` to replace its tables. Training runs that still apply are kept."
        )

    store = JobStore(folder and folder / "trials")
    results = _run(every, scenarios, read, store, cores or cpu_count())
    for entry in every:
        repeat_notices(results[entry.key].details["notices"])
    measures = {key: unpacked(result) for key, result in results.items()}
    found = [f for name in planned for f in findings(planned[name], measures, read[name])]
    sites = [site for one in read.values() for site in (*one.development, *one.external)]
    simulated = any(site.simulated for site in sites)
    settings = {name: _described(scenarios[name], variants[name], read[name]) for name in read}
    digests, table = {site.public_digest: site.name for site in sites}, main_table(found, simulated)
    page = study_page(title, found, settings, digests, simulated)
    frame = findings_frame(found, simulated)
    metrics = {"study": identity, "findings": found, "settings": settings, "data_hashes": digests}
    files: dict[str, Any] = dict(zip(TABLES, (frame, markdown(table), latex(table)), strict=True))
    shown = main_table(found, simulated, brief=True)
    fields = write_folder(folder, page, metrics, files, force or bool(earlier), table=shown)
    return Study(**fields, findings=frame)


def _variants(scenario: Scenario, base: Path, device: str) -> list[Variant]:
    """Return the variants with their device and the full paths of any files that they name.

    A missing extra, backbone or device is refused here, before any data is read.
    """
    variants, tried = [], set()
    for variant in (variant_of(scenario, name) for name in scenario.variants):
        given = variant.options.settings
        named = {k: located(given[k], base) for k in FILE_SETTINGS if isinstance(given.get(k), str)}
        paths = {key: path for key, path in named.items() if path.exists()}
        options = options_of(
            variant.options, **paths, **{"device": device} if device != "auto" else {}
        )
        built_from = options.kind, *(str(given.get(key)) for key in ("preset", *FILE_SETTINGS))
        built_from += tuple(
            str(id(v)) for v in (given.get("classifier"), *options.modules.values())
        )
        if built_from not in tried:
            tried.add(built_from)
            device_for(options.model_class(), options.device)
            options.model_class().check_options(options)
        variants.append(replace(variant, options=options))
    return variants


def _read_each(scenarios: dict[str, Scenario], base: Path) -> dict[str, RunSites]:
    """Read each scenario's sites. Scenarios that have the same sites share one reading."""
    read: dict[str, RunSites] = {}
    found = {}
    for name, scenario in scenarios.items():
        options = scenario.options
        sources = options.kind, options.positive, scenario.sites, scenario.external
        if (key := json.dumps(sources, default=id)) not in read:
            read[key] = read_scenario(scenario, base)
        found[name] = read[key]
    return found


def _entries(
    name: str, scenario: Scenario, variants: list[Variant], sites: RunSites
) -> list[Entry]:
    found = list(islice(entries(name, scenario, variants, sites), MAX_TRIALS + 1))
    if len(found) > MAX_TRIALS:
        raise InputError(
            f"The study has over {MAX_TRIALS:,} training runs, which is the limit. "
            "Use fewer seeds, orders or variants."
        )
    return found


def _run(
    every: list[Entry],
    scenarios: dict[str, Scenario],
    read: dict[str, RunSites],
    store: JobStore,
    cores: int,
) -> Results:
    """Run the trials that have no result in the store, and return every result by its key."""
    distinct = {entry.key: entry for entry in every}
    results = store.found(distinct)
    waiting: dict[Trial, dict[CalibrationKind, str]] = {}
    for entry in distinct.values():
        if entry.key not in results:
            waiting.setdefault(entry.trial, {})[entry.calibration] = entry.key
    status(
        f"{len(waiting):,} training run(s) to do, with {len(results):,} result(s) already there."
    )
    groups: dict[Trial, dict[Trial, dict[CalibrationKind, str]]] = {}
    for trial, keys in waiting.items():  # to share a first visit gains nothing if cores are idle
        groups.setdefault(trial.start if len(waiting) > cores else trial, {})[trial] = keys
    jobs = [
        partial(run_trials, group, read[start.scenario], scenarios[start.scenario].resamples)
        for start, group in groups.items()
    ]
    return results | run_jobs("Study", jobs, len(waiting), store, cores)


def _described(scenario: Scenario, variants: list[Variant], sites: RunSites) -> dict[str, object]:
    """Return the settings for the report, with the sites' names in place of their paths."""
    options = scenario.options
    settings: dict[str, object] = {"model": options.name, "fragments": options.fragments}
    settings |= scenario.model_dump(include={"orders", "leave_one_out", "resamples"})
    settings["min_cell_count"] = report_limit(sites)
    settings["seeds"] = list(scenario.seeds)
    settings["sites"] = [site.name for site in sites.development]
    settings["external"] = [site.name for site in sites.external]
    for variant in variants:
        given = {"kind": variant.options.name} | variant.options.settings
        given |= {"alone": variant.alone, "calibration": variant.calibration}
        settings[f"variant {variant.name}"] = ", ".join(
            f"{key} {_in_words(key, value)}"
            for key, value in given.items()
            if value not in (None, False, ()) or (key == "frozen" and value is False)
            if key not in ("device", "fragments", "positive")
        )
    return settings


def _in_words(key: str, value: Any) -> str:
    """Return a setting as a report may show it, which is without any folder of this machine."""
    if isinstance(value, str):
        return Path(value).name if key in FILE_SETTINGS else value
    if hasattr(value, "get_params") or isinstance(value, int | float | tuple):
        return re.sub(r" at 0x\w+", "", " ".join(repr(value).split()))
    return getattr(value, "__name__", type(value).__name__)
