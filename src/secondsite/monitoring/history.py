"""The rows that monitoring has been given at one site, with their dates, from run to run.

Outcomes arrive long after their rows, so a later run needs the earlier rows. They are patients'
rows, and are therefore kept beside the model's file and never in it.
"""

import io
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

import numpy as np
import polars as pl
from pydantic import TypeAdapter

from secondsite.calibration.calibrator import Spread
from secondsite.calibration.dynamic import Posterior
from secondsite.disclosure import MIN_PATIENTS, Limits
from secondsite.errors import InputError
from secondsite.learners.card import Monitored
from secondsite.metrics.censoring import FollowUp
from secondsite.metrics.sample import Outcome
from secondsite.monitoring.dates import Dates, day_in_words
from secondsite.sites.predictions.columns import Columns
from secondsite.sites.predictions.table import KEYS, Predictions

BY, INPUT = "by:", "input:"  # begin the names of the columns of subgroups and of inputs
MORE_BLANK = 0.1  # a share of blank labels that exceeds the usual one by this much is no chance
BLOCK = 100  # rows in order of date, whose share of blank labels is compared with the others'
LONG_GAP = 30  # days
STRAY_DAYS = 3 * 365  # a gap that sets a few dates apart, unless the others span far more
_ABOUT = "secondsite"  # the key of the file's metadata


@dataclass(frozen=True)
class Options:
    """The user's options for reading a site that is one table, which the next run keeps."""

    columns: Columns = Columns()  # noqa: RUF009
    horizon: float | str | None = None
    limit: int | None = None  # on the report's counts

    def after(self, earlier: Self) -> Self:
        named = {key: value for key, value in vars(self.columns).items() if value}
        columns = replace(earlier.columns, **named)
        return type(self)(columns, self.horizon or earlier.horizon, self.limit or earlier.limit)


@dataclass(frozen=True)
class About:
    """What a history records beside its rows. Days count from 1970, or from the site's time 0."""

    site: str
    outcome: Outcome
    spreads: tuple[Spread, ...]
    limits: Limits
    dated: bool  # if not, the site's starts are numbers
    delay: float | None = None  # in hours, as is the horizon of any follow-up
    horizon: float | None = None
    as_of: int = 0  # the last day whose outcomes are known
    of_hazard: bool = False  # whether the update is to the log cumulative hazard
    simulated: bool = False
    named: bool = False  # whether the site's name comes from its rows, and not from a file's name
    is_table: bool = False  # whether the risks come from a table, and not from a model
    options: Options = Options()
    resumed: Monitored | None = None  # of a model's file that came without its history
    written_with: Monitored | None = None  # of the model that lies beside this history
    format_version: Literal[1] = 1


@dataclass(frozen=True)
class History:
    """N dated rows, each with its label and its original risk."""

    about: About
    rows: pl.DataFrame

    @classmethod
    def of(cls, about: About, given: Predictions, dates: Dates, inputs: pl.DataFrame) -> Self:
        """Keep the rows that have a date and a risk, and either a label or a stay's first step.

        `inputs` has a row for each of `given`.
        """
        keys = given.keys
        arrays = {"labels": given.labels.astype(np.float32), "risks": given.risks}
        if given.follow_up is not None and given.horizon:
            padded = np.pad(given.follow_up, ((0, 0), (0, 3 - given.follow_up.shape[1])))
            arrays["follow_up"] = padded / [given.horizon, 1, given.horizon]
        rows = keys.select("id", pl.coalesce("patient", "id").alias("patient")).with_columns(
            *keys.drop(KEYS).select(pl.all().name.prefix(BY)),
            *inputs.select(pl.all().name.prefix(INPUT)),
            day=dates.day,
            hours=dates.hours,
            **{name: pl.Series(values) for name, values in arrays.items()},
        )
        opens = rows.select(pl.struct("id", "day").is_first_distinct() | pl.col("id").is_null())
        useful = opens.to_series().to_numpy() | ~np.isnan(given.labels).all(1)
        kept = useful & ~np.isnan(dates.day) & ~np.isnan(given.risks).all(1)
        return cls(about, rows.filter(kept))

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def day(self) -> np.ndarray:
        """The (N,) date of each row."""
        return self.rows["day"].to_numpy()

    @cached_property
    def due(self) -> np.ndarray:
        """The (N,) day on which each outcome is known, whatever it is.

        A death is known sooner than a survival, so with follow-up all wait for the horizon.
        """
        wait = max(self.about.delay or 0, self.about.horizon or 0)
        return (self.rows["hours"].to_numpy() + wait) // 24

    @cached_property
    def risks(self) -> np.ndarray:
        return self.rows["risks"].to_numpy()

    @cached_property
    def labels(self) -> np.ndarray:
        """The (N, K) labels, which are NaN where one is blank or not due yet."""
        unknown = (self.due > self.about.as_of)[:, None] | np.isnan(self.risks)
        return np.where(unknown, np.nan, self.rows["labels"].to_numpy().astype(np.float64))

    @cached_property
    def patient(self) -> np.ndarray:
        """A number for each row's patient. A row that names none is a patient."""
        named = self.rows["patient"].rank("dense").cast(pl.Int64).fill_null(0).to_numpy()
        return np.where(named > 0, named, len(self) + 1 + np.arange(len(self)))

    @cached_property
    def follow_up(self) -> FollowUp | None:
        """The rows' follow-up, in horizons."""
        has = "follow_up" in self.rows.columns
        return FollowUp.of(np.nan_to_num(self.rows["follow_up"].to_numpy()), 1.0) if has else None

    def columns(self, kind: str) -> pl.DataFrame:
        """Return the columns of subgroups (`BY`) or of inputs (`INPUT`)."""
        names = [name for name in self.rows.columns if name.startswith(kind)]
        return self.rows.select(names).rename(lambda name: name.removeprefix(kind))

    @property
    def tracks(self) -> list[list[int]]:
        """The outcomes that are updated together: all the classes, or else each by itself."""
        each = range(len(self.about.outcome.names))
        return [list(each)] if self.about.outcome.task == "classes" else [[k] for k in each]

    def start_of(self, track: int) -> Posterior | None:
        """Return what earlier outcomes had shown, of which this history has no rows."""
        return self.about.resumed.posteriors[track] if self.about.resumed else None

    def patients_in(self, rows: np.ndarray) -> int:
        return pl.Series(self.patient[rows]).n_unique()

    @property
    def is_labelled(self) -> bool:
        """Whether any row has a label, even one that is not due yet."""
        return not np.isnan(self.rows["labels"].to_numpy()).all()

    @property
    def last_day(self) -> int:
        """The latest day that the rows speak of, by which they must have been exported.

        No single wrong number may move it. So a few dates after a long gap do not count, and a few
        rows must reach it by their follow-up.
        """
        hours, days = self.rows["hours"].to_numpy(), np.sort(self.day)
        gaps, first = np.diff(days), len(days) - 1 - self.few
        long = np.flatnonzero(gaps[first:] > max(LONG_GAP, 3 * gaps[:first].max(initial=0)))
        usual = self.day <= (days[first + long[0]] if len(long) else np.inf)
        hours, latest = np.where(usual, hours, -np.inf), hours[usual].max()
        if self.about.horizon and "follow_up" in self.rows.columns:
            followed = np.nan_to_num(self.rows["follow_up"].to_numpy()[:, 0]) * self.about.horizon
            latest = max(latest, np.sort(hours + followed)[-MIN_PATIENTS:][0])
        return int(latest // 24)

    @property
    def few(self) -> int:
        """How many rows could have a mistyped date."""
        return min(max(len(self) // 100, MIN_PATIENTS), len(self) // 10)

    def require_no_stray_dates(self) -> None:
        """Refuse a few dates that lie far from all the others. A mistyped year would make every
        outcome seem due, or let the first patients' outcomes seem known far too soon."""
        days, few = np.sort(self.day), self.few
        usual = days[few : len(days) - few]
        for ends in (days[: few + 1], days[-few - 1 :]):
            if few and (gaps := np.diff(ends)).max() > max(STRAY_DAYS, np.ptp(usual) / 2):
                far = ends[0] if ends[0] < usual[0] else ends[-1]
                raise InputError(
                    f"At {self.about.site}, a few dates such as "
                    f"{day_in_words(int(far), self.about.dated)} lie {gaps.max():,.0f} days from "
                    "all the others. Correct them, or leave them blank."
                )

    def require_enough_delay(self) -> None:
        """Refuse a delay after which the events are in, but not the other outcomes."""
        due = np.flatnonzero(self.due <= self.about.as_of)
        due = due[np.argsort(self.due[due], kind="stable")]
        block = np.arange(len(due)) * max(len(due) // BLOCK, 1) // max(len(due), 1)
        for labels, risks in zip(self.labels[due].T, self.risks[due].T, strict=True):
            blank = np.isnan(labels)
            if self.about.horizon or not blank.any():
                continue
            shares = np.bincount(block, blank) / np.bincount(block)
            is_late = (shares > shares.min() + 3 * MORE_BLANK)[block]
            late, early = (part & ~blank for part in (is_late, ~is_late))
            expected = risks[late].sum() * (labels[early].sum() + 1) / (risks[early].sum() + 1)
            if labels[late].sum() > max(
                (expected + late.sum()) / 2, expected + 3 * expected**0.5 + 3
            ):
                raise InputError(
                    f"At {self.about.site}, many of the latest labels are still blank after the "
                    "`delay`, and the others are mostly events. So events seem to be known sooner, "
                    "which would bias the update. Give the `delay` after which every outcome is "
                    "known, or give the site follow_up."
                )

    def to_keep(self, model: Monitored | None) -> Self:
        """Return what a later run may build on.

        If the labels that are not due yet are only partly in, those are the early events. They are
        dropped, so that they count only if their rows are given again with the rest.
        """
        labels, waiting = self.rows["labels"].to_numpy(), self.due > self.about.as_of
        blank, rows = np.isnan(labels).all(1), self.rows
        usual = blank[~waiting].mean() if not waiting.all() else 0
        if not self.about.horizon and waiting.any() and blank[waiting].mean() > usual + MORE_BLANK:
            rows = rows.with_columns(labels=pl.Series(np.where(waiting[:, None], np.nan, labels)))
        return type(self)(replace(self.about, written_with=model), rows)

    def to_bytes(self) -> bytes:
        about = TypeAdapter(About).dump_json(self.about).decode()
        self.rows.write_parquet(file := io.BytesIO(), metadata={_ABOUT: about})
        return file.getvalue()

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            content = path.read_bytes()
            about = TypeAdapter(About).validate_json(pl.read_parquet_metadata(content)[_ABOUT])
            return cls(about, pl.read_parquet(content))
        except (pl.exceptions.PolarsError, KeyError, ValueError):
            raise InputError(
                f"{path} is damaged, or is from a later version. Copy it again, or remove it and "
                "give all the site's rows."
            ) from None
