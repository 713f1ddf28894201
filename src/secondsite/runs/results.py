"""What the workflows return, and how a notebook shows it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import polars as pl

from secondsite.data.stays.profile import Profile, Shift
from secondsite.report.page import Page, ReportTable, Section
from secondsite.storage import run_folder


@dataclass(frozen=True)
class Written:
    """A folder with a report."""

    folder: Path
    simulated: bool = field(repr=False)
    summary: list[str] = field(repr=False)  # the report's opening paragraphs
    table: ReportTable = field(repr=False)  # its main measures
    excerpts: list[Section] = field(repr=False)  # what a notebook shows of the rest

    @property
    def report(self) -> Path:
        return self.folder / run_folder.REPORT

    def _repr_html_(self) -> str:
        opening = Section("", self.summary, tables=[self.table] * bool(self.table.rows))
        closing = Section("", [f"The whole report is {self.report}"])
        return Page("", [opening, *self.excerpts, closing], self.simulated).notebook_html()


@dataclass(frozen=True)
class Report(Written):
    """A finished validation."""

    metrics: dict[str, Any] = field(repr=False)  # the content of metrics.json


@dataclass(frozen=True)
class Run(Report):
    """A validation of a model that the run has made or changed."""

    predictions: pl.DataFrame = field(repr=False)  # the content of predictions.csv

    @property
    def model(self) -> Path:
        return self.folder / run_folder.MODEL


@dataclass(frozen=True)
class PredictionFile:
    path: Path | None
    predictions: pl.DataFrame = field(repr=False)

    def _repr_html_(self) -> str:
        return self.predictions._repr_html_()


@dataclass(frozen=True)
class Inspection:
    sites: dict[str, Any] = field(repr=False)  # each one's stays or photographs
    profiles: dict[str, dict[str, Profile]] = field(repr=False)  # by site, then by variable
    shifts: list[Shift] = field(repr=False)  # the most shifted first; none for one site
    notices: dict[str, list[str]]  # by site: what was dropped or looks wrong
    sections: list[Section] = field(repr=False)  # all that, as the command shows it
    contact_sheets: dict[str, Path]

    def _repr_html_(self) -> str:
        return Page("", self.sections).notebook_html()
