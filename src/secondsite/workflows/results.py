"""What the workflows return, and the table of predictions that they share."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from secondsite.data.stays import Stays
from secondsite.report.page import Table
from secondsite.storage import run_folder

METRICS_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Run:
    """A finished run. `metrics` and `predictions` hold what its files of those names do."""

    folder: Path
    metrics: dict[str, Any] = field(repr=False)
    predictions: pl.DataFrame = field(repr=False)
    summary: Table = field(repr=False)  # the main measures, as the report shows them

    @property
    def model(self) -> Path:
        return self.folder / run_folder.MODEL

    @property
    def report(self) -> Path:
        return self.folder / run_folder.REPORT


@dataclass(frozen=True)
class Predictions:
    path: Path
    predictions: pl.DataFrame = field(repr=False)


def metrics_bytes(metrics: dict[str, Any]) -> bytes:
    return (json.dumps(metrics, indent=2, allow_nan=False) + "\n").encode()


def prediction_frame(site: str, stays: Stays, risks: np.ndarray, threshold: float) -> pl.DataFrame:
    stay = stays.stay_of_row
    return pl.DataFrame(
        {
            "site": pl.repeat(site, len(stay), dtype=pl.String, eager=True),
            "patient": stays.patients.gather(stay),
            "id": stays.ids.gather(stay),
            "time": stays.time,
            "label": pl.Series(stays.labels, nan_to_null=True).cast(pl.Int8),
            "risk": risks,
            "alarm": (risks >= threshold).astype(np.int8),
        }
    )
