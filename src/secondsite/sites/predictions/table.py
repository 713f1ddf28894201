"""A table of any model's predictions: each row's identity, label, risk, subgroups and flag."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import polars as pl

from secondsite.errors import InputError
from secondsite.metrics.censoring import joined_follow_up, known_by, labels_by
from secondsite.metrics.sample import Grouping, Outcome, Sample
from secondsite.metrics.stays import usual_step
from secondsite.notices import notice
from secondsite.sites.site import MAX_SITES
from secondsite.tables.names import in_one_case, places_in

KEYS = ("site", "patient", "id", "time")
YEARS_COLUMN = "years_since_first_visit"  # it marks the rows of a file as visits
FOLLOW_UP_COLUMNS = ("follow_up", "horizon")  # with both, a label says how follow-up ended
UNIT_COLUMN = "time_unit"  # beside those, their unit, if it is known
ENTRY_COLUMN = "delayed_entry"  # beside those, the time after which a row is at risk
LATEST_START = 48  # if stays usually start later than this hour, time does not count from admission

MAX_GROUPS = 50
MOST_UNBANDED = 10  # numbers with more distinct values than this are cut into bands
MISSING_GROUP = "missing"

FLAG_COLUMN = "image_flag"
DARK, BLURRED, UNUSUAL, UNFAMILIAR = 1, 2, 3, 4  # why not to trust a photograph; 0 is no flag
REJECTED = "no fundus, or unlike the training photographs"  # the unfamiliar ones, which get no risk
INPUT_FLAG_COLUMN = "input_flag"
BLANK, UNKNOWN_LEVEL = 5, 6  # a row has what the model has not learned from
FLAG_NAMES = (None, "dark", "blurred", "unusual", "unfamiliar", "blank", "unknown level")
_DOUBTS = {DARK: "nearly black", BLURRED: "badly blurred", UNUSUAL: "unlike the training ones"}


@dataclass(frozen=True)
class Predictions:
    """One model's labels and risks for N rows and K outcomes, at one or more sites."""

    outcome: Outcome
    keys: pl.DataFrame  # the columns of KEYS, all null where unknown; then those for subgroups
    labels: np.ndarray  # (N, K) NaN where unknown
    risks: np.ndarray  # (N, K) NaN where missing
    alarms: np.ndarray | None = None  # (N, K)
    threshold: float | None = None
    hours: np.ndarray | None = None  # (N,) the hour of the stay; `time` may be in other units
    is_score: bool = False  # `risks` holds the points of a score, which only orders the rows
    flags: np.ndarray | None = None  # (N,) why a row's risk is in doubt, or 0
    years: np.ndarray | None = None  # (N,) since the first visit, if the rows are visits
    follow_up: np.ndarray | None = None  # as in `Sample`
    horizon: float | None = None
    time_unit: str = ""  # of the follow-up and the horizon, if it is known
    imputed: np.ndarray | None = None  # as in `Sample`; no file has them

    @classmethod
    def joined(cls, parts: Sequence["Predictions"]) -> "Predictions":
        """Join one model's predictions at several sites."""
        spelled = parts[0].keys.columns  # sites may spell a subgroup's column in another case
        keys = [
            part.keys.rename(dict(zip(part.keys.columns, spelled, strict=True))) for part in parts
        ]
        hours = [part.hours for part in parts if part.hours is not None]
        years = [part.years for part in parts if part.years is not None]
        alarms = [part.alarms for part in parts if part.alarms is not None]
        flags = [np.zeros(len(p.keys), np.uint8) if p.flags is None else p.flags for p in parts]
        types = [k["time"].dtype for k in keys]
        if len({(kind.is_temporal(), getattr(kind, "time_zone", None)) for kind in types}) > 1:
            notice(
                "The sites' clocks are of different kinds, so time is written as "
                + ("the years since the first visit." if years else "the hour of the stay.")
            )
            keys = [k.with_columns(time=h) for k, h in zip(keys, years or hours, strict=True)]
        follow_up, imputed = None, None
        if copies := next((p.imputed.shape[1] for p in parts if p.imputed is not None), 0):
            imputed = np.concatenate(
                [
                    p.risks[:, None].repeat(copies, 1) if p.imputed is None else p.imputed
                    for p in parts
                ]
            )
        if horizon := next((part.horizon for part in parts if part.horizon), None):
            follow_up = joined_follow_up([part._follow_up_to(horizon) for part in parts])
        return cls(
            parts[0].outcome,
            pl.concat(keys, how="vertical_relaxed"),
            np.concatenate([part.labels for part in parts]),
            np.concatenate([part.risks for part in parts]),
            np.concatenate(alarms) if alarms else None,
            parts[0].threshold,
            np.concatenate(hours) if hours else None,
            flags=np.concatenate(flags) if any(p.flags is not None for p in parts) else None,
            years=np.concatenate(years) if years else None,
            follow_up=follow_up,
            horizon=horizon,
            time_unit=max(part.time_unit for part in parts),
            imputed=imputed,
        )

    def _follow_up_to(self, horizon: float) -> np.ndarray:
        """Beside sites with follow-up, one with plain labels gives each outcome at the horizon."""
        if self.follow_up is not None:
            return self.follow_up
        return np.column_stack([horizon + 0 * self.labels[:, 0], self.labels[:, 0]])

    def with_follow_up(
        self, follow_up: np.ndarray, horizon: float, unit: str = ""
    ) -> "Predictions":
        """Return the predictions with this follow-up, and its labels at the horizon."""
        labels = labels_by(follow_up, horizon)[:, None]
        return replace(self, labels=labels, follow_up=follow_up, horizon=horizon, time_unit=unit)

    def select(self, rows: np.ndarray) -> "Predictions":
        """Return the rows at which the (N,) mask is true."""
        arrays = {
            key: field[rows] for key, field in vars(self).items() if isinstance(field, np.ndarray)
        }
        return replace(self, keys=self.keys.filter(rows), **arrays)

    @property
    def rejected(self) -> np.ndarray:
        """The (N,) mask of the photographs that have no risk because they are unfamiliar."""
        return (self.flags == UNFAMILIAR) & np.isnan(self.risks).all(1)

    def patients(self, *others: "Predictions") -> np.ndarray:
        """Return a number for each row's patient, which does not depend on the order of the rows.

        Patients of different sites may have the same number. `others` have other models' risks for
        the same rows, which then tell apart the rows that are otherwise alike.
        """
        if who := next((n for n in ("patient", "id") if not self.keys[n].has_nulls()), None):
            return _codes(self.keys[who])
        theirs = (risks for other in others for risks in other.risks.T)
        content = *theirs, *self.labels.T, *self.risks.T
        return np.argsort(np.lexsort(content))  # each row is a patient

    def frame(self) -> pl.DataFrame:
        """Return the columns of `predictions.csv`."""
        names = self.outcome.names
        columns: dict[str, pl.Series] = {}
        given = self.labels if self.follow_up is None else self.follow_up[:, 1:2]
        labels = pl.DataFrame(given, nan_to_null=True, orient="row").fill_nan(None).cast(pl.Int8)
        risks = [pl.Series(column, nan_to_null=True) for column in self.risks.T]
        if self.outcome.task == "labels":
            columns |= {f"label_{n}": column for n, column in zip(names, labels, strict=True)}
        elif self.outcome.task == "classes":
            chosen = pl.Series(names).gather(self.labels.argmax(1))
            columns["label"] = chosen.set(labels.to_series().is_null(), None)
        if self.outcome.task == "binary":
            columns |= {"label": labels.to_series(), "risk": risks[0]}
            if (alarms := self._alarms()) is not None:
                columns["alarm"] = pl.Series(alarms[:, 0], dtype=pl.Int8).set(
                    risks[0].is_null(), None
                )
        else:
            columns |= {f"risk_{n}": column for n, column in zip(names, risks, strict=True)}
        frame = self.keys.select(KEYS).with_columns(**columns)
        frame = frame.with_columns(self.keys.drop(KEYS).get_columns())
        if self.follow_up is not None:
            time, horizon = FOLLOW_UP_COLUMNS
            times = pl.Series(time, self.follow_up[:, 0], nan_to_null=True)
            frame = frame.with_columns(times, pl.lit(self.horizon, pl.Float64).alias(horizon))
            if self.time_unit:
                frame = frame.with_columns(pl.lit(self.time_unit).alias(UNIT_COLUMN))
            if self.follow_up.shape[1] > 2:
                entry = pl.Series(ENTRY_COLUMN, self.follow_up[:, 2], nan_to_null=True)
                frame = frame.with_columns(entry)
        if self.years is not None:
            frame = frame.with_columns(pl.Series(YEARS_COLUMN, self.years))
        if self.flags is None:
            return frame
        name = INPUT_FLAG_COLUMN if (self.flags >= BLANK).any() else FLAG_COLUMN
        flags = pl.Series(name, FLAG_NAMES).gather(self.flags)
        return frame if name in frame.columns else frame.with_columns(flags)

    def samples(
        self, named: Iterable[str] = (), patient: np.ndarray | None = None
    ) -> dict[str, Sample]:
        """Return each site's rows as a sample to evaluate.

        The `named` sites come first, even if they have no rows, and the others follow as they
        appear. The order of the rows within a site does not affect any result. Two models that are
        compared must be given the same numbers as `patient`.
        """
        keys = self.keys
        sites = list(dict.fromkeys([*named, *keys["site"].unique(maintain_order=True)]))
        if len(sites) > MAX_SITES:
            raise InputError(
                f"The predictions have {len(sites):,} sites; the limit is {MAX_SITES}. "
                "Check the site column, or group small sites."
            )
        if len({name.casefold().strip(" .") for name in sites}) < len(sites):
            notice("Some sites' names are nearly the same. They count as different.")
        site = _codes(keys["site"], sites)
        patient = self.patients() if patient is None else patient
        stay, hour = self._clock(site)
        order = np.lexsort((patient, site) if stay is None or hour is None else (hour, stay, site))
        hour, years = (hour, None) if self.years is None else (None, hour)
        groups = {c.name: grouping(c, patient * len(sites) + site) for c in keys.drop(KEYS)}
        alarms = self._alarms()
        bounds = np.searchsorted(site[order], np.arange(len(sites) + 1))
        found = {}
        for code, name in enumerate(sites):
            rows = order[bounds[code] : bounds[code + 1]]
            found[name] = Sample(
                self.outcome,
                self.labels[rows],
                self.risks[rows],
                patient[rows],
                None if alarms is None else alarms[rows],
                self.threshold,
                None if stay is None else stay[rows],
                None if hour is None else hour[rows],
                {column: Grouping(g.names, g.of_row[rows]) for column, g in groups.items()},
                zlib.crc32(name.encode()),
                self.is_score,
                None if years is None else years[rows],
                None if self.follow_up is None else self.follow_up[rows],
                self.horizon,
                imputed=None if self.imputed is None else self.imputed[rows],
            )
            if stay is not None and hour is not None and self.hours is None:
                step = usual_step(stay[rows], hour[rows])
                if step != 1 and not keys["time"].dtype.is_temporal():
                    notice(
                        f"{name}: time is taken as hours, and rows are usually {step:g} apart.",
                        name,
                    )
        return found

    def units(self) -> tuple[pl.DataFrame, np.ndarray, np.ndarray]:
        """Return the first keys of each stay, image or patient that is scored, its labels, and
        whether it was censored.

        It has an outcome if any of its rows has, and it was censored if all of them were.
        """
        scored = ~np.isnan(self.labels + self.risks).all(1)
        keys, labels = self.keys.filter(scored), self.labels[scored]
        known = np.ones(len(labels))
        if self.follow_up is not None and self.horizon:
            known = known_by(self.follow_up[scored], self.horizon)
        if not (who := next((n for n in ("id", "patient") if not keys[n].has_nulls()), None)):
            return keys, labels, known == 0
        unit = keys.select(pl.struct("site", who).rank("dense")).to_series().to_numpy()
        order = np.lexsort((keys["time"].rank().fill_null(0).to_numpy(), unit))
        starts = np.flatnonzero(np.diff(unit[order], prepend=0))
        labels, known = (np.fmax.reduceat(by_row[order], starts) for by_row in (labels, known))
        return keys[order[starts]], labels, known == 0

    def _alarms(self) -> np.ndarray | None:
        """Return the given alarms, or else those of the threshold or of the most likely class."""
        if self.alarms is not None:
            return self.alarms
        if self.threshold is not None:
            return self.risks >= self.threshold
        if self.outcome.task == "classes":
            return self.risks.argmax(1)[:, None] == np.arange(self.risks.shape[1])
        return None

    def _clock(self, site: np.ndarray) -> tuple[np.ndarray | None, np.ndarray | None]:
        """Return each row's stay and its hour in that, or its year if the rows are visits."""
        ids, time = self.keys["id"], self.keys["time"]
        if self.outcome.task != "binary" or ids.has_nulls() or time.has_nulls() or ids.is_empty():
            return None, None
        stay = np.unique(_codes(ids) * (site.max() + 1) + site, return_inverse=True)[1]
        if stay.max() + 1 == len(stay):
            return None, None
        if self.years is not None:
            return stay, self.years
        time = time if self.hours is None else pl.Series(self.hours)
        dated = time.dtype.is_temporal()
        clock = (time.dt.epoch("ms") if dated else time).cast(pl.Float64).to_numpy()
        start = np.full(stay.max() + 1, np.inf)
        np.minimum.at(start, stay, clock)
        if dated or abs(np.median(start)) > LATEST_START:
            return stay, (clock - start[stay]) / (3_600_000 if dated else 1)
        return stay, clock


def _codes(column: pl.Series, levels: Sequence[str] | None = None) -> np.ndarray:
    """Number a column's values from 0, in the order of `levels` or else in sorted order."""
    order = column.unique().sort() if levels is None else levels
    return places_in(order, column).astype(np.int64)


def require_few_groups(column: pl.Series) -> None:
    """Refuse a column of too many categories."""
    if (
        column.dtype == pl.String
        and (count := in_one_case(column).drop_nulls().n_unique()) > MAX_GROUPS
    ):
        raise InputError(
            f"`by='{column.name}'` has {count:,} different values; the limit is {MAX_GROUPS}. "
            "Use a column of numbers, or of a few categories."
        )


def grouping(column: pl.Series, patient: np.ndarray) -> Grouping:
    """Sort the rows into subgroups by a column's values.

    Numbers with many distinct values are cut into bands, at round values near their quartiles over
    patients.
    """
    if column.dtype.is_numeric() and column.drop_nulls().n_unique() > MOST_UNBANDED:
        values = column.cast(pl.Float64).to_numpy()
        by_patient = pl.DataFrame({"patient": patient, "value": column}).drop_nulls().unique()
        cuts = _round_cuts(by_patient["value"].cast(pl.Float64).to_numpy())
        ends = [f"{cut:.10g}" for cut in cuts]
        middle = [f"{low} to under {high}" for low, high in pairwise(ends)]
        names = (f"under {ends[0]}", *middle, f"{ends[-1]} and over", MISSING_GROUP)
        return Grouping(
            names, np.where(np.isnan(values), len(names) - 1, np.digitize(values, cuts))
        )
    require_few_groups(column)
    column = in_one_case(column) if column.dtype == pl.String else column
    levels = column.drop_nulls().unique().sort()
    codes = column.rank("dense").cast(pl.Int64).fill_null(len(levels) + 1).to_numpy() - 1
    texts = (f"{level:.7g}" if isinstance(level, float) else str(level) for level in levels)
    return Grouping((*texts, MISSING_GROUP), codes)


def _round_cuts(values: np.ndarray) -> np.ndarray:
    """Return the quartiles, rounded to a unit of at most a third of the interquartile range."""
    quartiles = np.quantile(values, [0.25, 0.5, 0.75])
    if quartiles[0] == quartiles[2]:  # mostly one value
        quartiles = np.quantile(np.unique(values), [0.25, 0.5, 0.75])
    rough = (quartiles[2] - quartiles[0]) / 3
    power = 10.0 ** np.floor(np.log10(rough))
    unit = power * max(step for step in (1, 2, 5) if step * power <= rough * (1 + 1e-9))
    return np.unique(
        [float(f"{round(quartile / unit) * unit:.10g}") + 0.0 for quartile in quartiles]
    )


def all_rejected(source: str) -> str:
    """Return the message for a site at which the model gives no risk at all."""
    return (
        f"{source}: no photograph gets a risk, since each is {REJECTED}. Check that they are of "
        "the model's kind, which is either whole fundi or crops of the optic disc. If they are, "
        "train the model on such photographs too."
    )


def note_flags(site: str, flags: np.ndarray) -> None:
    """Give notices that count the flagged photographs of a site. They do not give its size, which
    a report may have to hide."""
    counts = np.bincount(flags, minlength=len(FLAG_NAMES))
    if counts[UNFAMILIAR] == len(flags) > 0:
        notice(all_rejected(site), site)
    elif counts[UNFAMILIAR]:
        notice(
            f"{site}: {counts[UNFAMILIAR]:,} photograph(s) are {REJECTED}. They get no risk and no "
            "alarm, and are left out of the measures. Someone must look at those that the column "
            f"{FLAG_COLUMN} of the model's predictions marks as {FLAG_NAMES[UNFAMILIAR]}.",
            site,
        )
    if reasons := [f"{counts[k]:,} {words}" for k, words in _DOUBTS.items() if counts[k]]:
        notice(
            f"{site}: the model should not judge {counts[list(_DOUBTS)].sum():,} photograph(s) "
            f"({'; '.join(reasons)}). They have risks and count in the measures, and the column "
            f"{FLAG_COLUMN} of the predictions marks them.",
            site,
        )
