"""What the workflows return."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import polars as pl

from secondsite.report.page import Table
from secondsite.storage import run_folder


@dataclass(frozen=True)
class Report:
    """A finished validation."""

    folder: Path
    metrics: dict[str, Any] = field(repr=False)  # the content of metrics.json
    summary: list[str] = field(repr=False)  # the report's opening paragraphs
    table: Table = field(repr=False)  # its main measures

    @property
    def report(self) -> Path:
        return self.folder / run_folder.REPORT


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
