"""Recalibrate from a hospital's own count of events and patients, where its rows have no labels."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from secondsite.calibration.calibrator import (
    Spread,
    calibrated,
    refit_to_count,
    risks_of,
    scores_of,
)
from secondsite.commands.validate import model_files
from secondsite.disclosure import Limits, shown
from secondsite.errors import InputError
from secondsite.learners.base import Model
from secondsite.learners.predictions import predictions_of
from secondsite.learners.recalibration import with_risks_beside
from secondsite.learners.record import Step
from secondsite.metrics.calibration import Calibration
from secondsite.metrics.estimate import Undefined
from secondsite.report.page import Page, ReportTable, Row, Section, closing_sections
from secondsite.report.results import Run
from secondsite.report.words import count_text
from secondsite.report.writer import write_folder
from secondsite.sites.predictions.table import Predictions
from secondsite.sites.site import Site
from secondsite.storage import run_folder


@dataclass(frozen=True)
class EventCount:
    """The count, with the options of `recalibrate` that still apply."""

    events: int
    patients: int
    shrink: bool
    folder: Path | None
    force: bool

    def model(self, model: Model, site: Site) -> Run:
        before, card = predictions_of(model, site, measured=False), model.card
        line = self._fitted(before, card.spreads[0], site.data.limits, model.of_hazard)
        new = model.updated((line,))
        new.card.add_change(f"recalibrated at {site.name} from a count of events", [])
        steps = *card.record.calibration, Step("counted")
        new.card.record = replace(new.card.record, calibration=steps)
        after = replace(_updated(before, line, model.of_hazard), threshold=new.card.alarm_threshold)
        limit, simulated = site.data.limits.min_cell_count, site.simulated or card.simulated
        return self._write(before, after, line, limit, new, simulated)

    def table(self, rows: Predictions, limit: int) -> Run:
        line = self._fitted(rows, Spread(), Limits(min_cell_count=limit), False)
        return self._write(rows, _updated(rows, line, False), line, limit, None, False)

    def _fitted(
        self, rows: Predictions, spread: Spread, limits: Limits, of_hazard: bool
    ) -> Calibration:
        known = ~np.isnan(rows.risks[:, 0])
        if rows.outcome.task != "binary" or rows.keys["time"].n_unique() > 1:
            raise InputError(
                "A count of events needs one risk of one event for each patient. For risks at each "
                "step, or of several outcomes, give labels."
            )
        fewest = max(limits.min_patients, limits.min_cell_count)
        if min(self.patients, len(np.unique(rows.patients()[known]))) < fewest:
            raise InputError(f"The count and the site each need at least {fewest} patients.")
        scores = scores_of("binary", rows.risks[known, 0], of_hazard)
        try:
            prior = spread if self.shrink else None
            return refit_to_count(scores, self.events, self.patients, prior, of_hazard)
        except Undefined as reason:
            raise InputError(
                f"The count gives no update: {reason}. Leave `shrink=False` out."
            ) from None

    def _write(
        self,
        before: Predictions,
        after: Predictions,
        line: Calibration,
        limit: int,
        model: Model | None,
        simulated: bool,
    ) -> Run:
        events = shown(self.events, limit, self.patients)
        score = "log cumulative hazard" if model and model.of_hazard else "logit"
        update = f" The update is: new {score} = {line.intercept:z.2f} + old {score}."
        is_shown = isinstance(events, int)  # if not, the update would give the count away
        text = [
            f"The hospital counted {self.patients:,} patients, and the number with the event is "
            f"{count_text(events)}.{update * is_shown}"
            + " The update is shrunk towards none, the more so the fewer they are."
            * self.shrink,
            "This holds only if the counted patients were like the site's, and had the same "
            "outcome by the same time. A count says nothing of the slope or of discrimination, so "
            "the new risks have not been validated.",
        ]
        means = {"Original": before, "Recalibrated": after} if is_shown else {}
        risks = {name: float(np.nanmean(rows.risks)) for name, rows in means.items()}
        rows: list[Row] = [[name, f"{risk:.2%}"] for name, risk in risks.items()]
        table = ReportTable("recalibration", "The site's mean risk", ["Risks", "Mean"], rows)
        sections = [Section("Summary", text, tables=[table] * bool(rows))]
        settings = {"shrink": self.shrink, "min_cell_count": limit}
        page = Page("Recalibration report", sections + closing_sections(settings), simulated)
        file, files = model_files(model)
        files[run_folder.PREDICTIONS] = frame = with_risks_beside(
            after, {"original_": before.risks}
        )
        metrics: dict[str, object] = {
            "events": events,
            "patients": self.patients,
            "mean_risk": risks,
            "settings": settings,
        }
        metrics["recalibration"] = {"event": line} if is_shown else None
        fields = write_folder(
            self.folder,
            page,
            metrics,
            files,
            self.force,
            table=table,
            supersedes=[run_folder.MODEL],
        )
        return Run(**fields, predictions=frame, file=file)


def _updated(rows: Predictions, line: Calibration, of_hazard: bool) -> Predictions:
    scores = calibrated(scores_of("binary", rows.risks, of_hazard), [line])
    return replace(rows, risks=risks_of("binary", scores, of_hazard))
