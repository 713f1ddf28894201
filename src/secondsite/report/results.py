"""Define what the commands return, and how a notebook or a console shows it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import polars as pl

from secondsite.errors import InputError
from secondsite.report.page import Page, ReportTable, Section
from secondsite.sites.records.dictionary import Entry
from secondsite.sites.records.profile import Profile, Shift
from secondsite.storage import run_folder
from secondsite.storage.model_file import ModelFile

_UNWRITTEN = "Nothing was written. For the whole report, name a folder as the argument 'out'."


@dataclass(frozen=True)
class Report:
    """The result of a command that makes a report.

    Attributes:
        folder: The folder that was written, or None if none was asked for.
        simulated: Whether any of the data was simulated.
        summary: The opening paragraphs of the report.
        table: The report's table of its main measures.
        excerpts: The other sections of the report that a notebook shows.
        metrics: The content of metrics.json, which for a validation has the measures at each site.
    """

    folder: Path | None
    simulated: bool
    summary: list[str]
    table: ReportTable
    excerpts: list[Section]
    metrics: dict[str, Any]

    @property
    def report(self) -> Path | None:
        """The path of the report, which is a single HTML file, or None if none was written."""
        return self.folder and self.folder / run_folder.REPORT

    def __init_subclass__(cls) -> None:
        cls.__repr__ = Report.__repr__  # type: ignore[method-assign]  # or `dataclass` makes one

    def __repr__(self) -> str:
        where = f"in {self.folder}" if self.folder else "not written to a folder"
        title = f"{type(self).__name__}{' on simulated data' * self.simulated}, {where}"
        return "\n".join([title, self.table.text()] if self.table.rows else [title, *self.summary])

    def _repr_html_(self) -> str:
        opening = Section("", self.summary, tables=[self.table] if self.table.rows else [])
        where = f"The whole report is {self.report}"
        closing = Section("", [where if self.report else _UNWRITTEN])
        return Page("", [opening, *self.excerpts, closing], self.simulated).notebook_html()


@dataclass(frozen=True)
class Run(Report):
    """The result of training or changing a model. It has the attributes of `Report` too.

    Attributes:
        predictions: The content of predictions.csv, which has the label and the risk of each row
            that was scored.
        file: The content of the model's file.
    """

    predictions: pl.DataFrame
    file: ModelFile | None = field(default=None, kw_only=True)

    @property
    def model(self) -> Any:
        """The path of the model's file or, if none was written, the fitted learner."""
        stored = not self.model_file().why_not_stored
        return self.folder / run_folder.MODEL if self.folder and stored else self.learner

    @property
    def learner(self) -> Any:
        """The fitted learner."""
        from secondsite.estimators import load  # scikit-learn is slow to import

        return load(self)

    def model_file(self) -> ModelFile:
        if self.file is None:
            raise InputError("This run has risks, but no model. Give one that `train` has made.")
        return self.file


@dataclass(frozen=True)
class PredictionFile:
    """The result of `predict`.

    Attributes:
        path: The file that was written, or None if none was asked for.
        predictions: The model's risks, with a row for each step of a stay, image or row of
            features.
    """

    path: Path | None
    predictions: pl.DataFrame

    def __repr__(self) -> str:
        where = f"in {self.path}" if self.path else "not written to a file"
        return f"Predictions, {where}\n{self.predictions}"

    def _repr_html_(self) -> str:
        return self.predictions._repr_html_()


@dataclass(frozen=True)
class Inspection:
    """The result of `inspect`. Each dict has the names of the sites as its keys.

    Attributes:
        sites: Each site's stays or photographs, as they were read.
        profiles: The distribution of each variable at each site. It is empty for photographs.
        shifts: How much each variable differs between the sites, with the most shifted first. It is
            empty for a single site, and for photographs.
        notices: What was left out at each site, or looks wrong there.
        sections: The text and the tables that the command prints.
        dictionaries: How each column of each site was read, as a list of entries. It is empty for
            photographs.
        contact_sheets: The path of each site's sheet of sample photographs. It is empty for stays.
    """

    sites: dict[str, Any] = field(repr=False)
    profiles: dict[str, dict[str, Profile]] = field(repr=False)
    shifts: list[Shift] = field(repr=False)
    notices: dict[str, list[str]]
    sections: list[Section] = field(repr=False)
    contact_sheets: dict[str, Path]
    dictionaries: dict[str, list[Entry]] = field(default_factory=dict, repr=False)

    def _repr_html_(self) -> str:
        return Page("", self.sections).notebook_html()
