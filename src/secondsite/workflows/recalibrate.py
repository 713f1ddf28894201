"""`recalibrate`."""

import copy
from collections.abc import Sequence
from pathlib import Path

from scipy.special import expit, logit

from secondsite.data.stays.stays import Stays
from secondsite.errors import InputError, require_range
from secondsite.evidence.calibration import Calibration
from secondsite.evidence.estimate import Undefined
from secondsite.evidence.recalibration import calibrated, refit
from secondsite.evidence.utility import best_threshold
from secondsite.models.base import load_model, remember
from secondsite.models.calibration import MIN_TUNE_EVENTS, TuneRows
from secondsite.models.card import Card
from secondsite.notices import keep_notices, notice
from secondsite.report.page import ReportTable, Row, Section
from secondsite.report.summary import MIN_VALIDATION_EVENTS
from secondsite.runs.cohort import Split, read_sites
from secondsite.runs.evaluate import MAX_RESAMPLES, RESAMPLES, Extras, Scored
from secondsite.runs.results import Run
from secondsite.runs.sources import Place, Sources, only_site, subgroup_columns
from secondsite.storage import run_folder


@keep_notices()
def recalibrate(
    model: Place,
    site: Sources,
    out: Place,
    *,
    intercept_only: bool = False,
    positive: str | None = None,
    by: str | Sequence[str] = (),
    resamples: int = RESAMPLES,
    seed: int | None = None,
    device: str = "auto",
    force: bool = False,
) -> Run:
    """Refit a model's intercept and slope on a site's train and tune patients, and a twin's
    intervals too. Show before and after on its other patients, and write the run folder `out`."""
    require_range("--resamples", resamples, 0, MAX_RESAMPLES)
    run_folder.require_free(Path(out), force)
    loaded = load_model(Path(model), site, positive, device, seed)
    card = loaded.card
    sites, _ = read_sites(loaded.reader(subgroup_columns(by)), site, (), card.sites, loaded.meet)
    read = only_site(sites, "A model is recalibrated")
    split = Split.of(read, card.split_seed)
    scored = Scored.of([split.test], [], "recalibrated here")
    before = scored.predictions(loaded)

    known = read.data.select(~read.data.ids.is_in(split.test.data.ids.implode()).to_numpy())
    rows = TuneRows.of(known, loaded.logits(known))
    logits = calibrated(rows.logits, card.calibration)
    try:
        fitted = refit(card.outcome.task, rows.labels, logits, slope=not intercept_only)
    except Undefined as reason:
        fix = "Give it more patients" + ", or try --intercept-only" * (not intercept_only)
        raise InputError(f"{read.source} cannot recalibrate the model: {reason}. {fix}.") from None
    if not intercept_only and rows.events < MIN_VALIDATION_EVENTS:
        notice(
            f"Under {MIN_VALIDATION_EVENTS} of the fitted patients have the event, so the slope is "
            "rough. --intercept-only may travel better."
        )
    original = copy.deepcopy(loaded) if isinstance(read.data, Stays) else None
    card.calibration = tuple(
        Calibration(new.intercept + new.slope * old.intercept, new.slope * old.slope)
        for old, new in zip(card.calibration, fitted, strict=True)
    )
    _renew_threshold(card, fitted[0], rows)
    card.changes += (f"recalibrated at {read.name}",)
    remember(card, [read])

    after = scored.predictions(loaded)
    validation = scored.judge(after, resamples, before, ("Recalibrated", "Original"))
    by_outcome = dict(zip(card.outcome.names, fitted, strict=True))
    extras = Extras(
        "Recalibration report",
        sections=[_section(by_outcome)],
        metrics={"recalibration": by_outcome},
    )
    if original:
        from secondsite.models.twin.report import renew_intervals  # it needs torch

        renew_intervals(extras, original, loaded, split, resamples)
    return scored.write_run(Path(out), loaded, after, validation, extras, force)


def _renew_threshold(card: Card, fitted: Calibration, rows: TuneRows) -> None:
    """The old one was a risk on the old scale."""
    if card.threshold is None:
        return
    if rows.events >= min(MIN_TUNE_EVENTS, card.threshold_events):
        card.threshold = best_threshold(rows.gains, card.risks(rows.logits)[:, 0])
        card.threshold_events = rows.events
    else:
        card.threshold = float(expit(fitted.intercept + fitted.slope * logit(card.threshold)))
        notice(
            f"Under {MIN_TUNE_EVENTS} of the fitted patients have the event, which is too few to "
            "choose an alarm threshold. It moves with the risks, so the same rows alarm as before."
        )


def _section(fitted: dict[str, Calibration]) -> Section:
    text = (
        "New logit = intercept + slope × old logit, fitted on the site's train and tune patients. "
        "An alarm threshold is chosen on them too, unless they have too few events."
    )
    rows: list[Row] = [
        [name, f"{c.intercept:z.3f}", f"{c.slope:.3f}"] for name, c in fitted.items()
    ]
    table = ReportTable("recalibration", "What was fitted", ["Outcome", "Intercept", "Slope"], rows)
    return Section("Recalibration", [text], tables=[table])
