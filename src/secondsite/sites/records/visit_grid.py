"""Make each time at which a record has a row one step, and find each such visit's photograph."""

from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

import numpy as np
import polars as pl

from secondsite.errors import InputError
from secondsite.notices import exclude, notice
from secondsite.sites.photos.eye_names import patients_in_names
from secondsite.sites.photos.files import Finder, report_faults
from secondsite.sites.records.description import Description
from secondsite.sites.records.grid import MAX_STEPS, MAX_YEARS, Grid, stay_bounds
from secondsite.sites.records.raw import RawStays, Timeline
from secondsite.sites.records.stays import offsets_of
from secondsite.tables.durations import UNITS, duration_words

# Rows that are usually more hours apart than these are plainly visits. Plain numbers must be
# further apart, since they may be minutes for which no unit was given.
SPARSE_HOURS, SPARSE_NUMBERS = 100, 400
INTERVALS = "a table of intervals"  # the layout whose rows are visits, however close they are
_SECONDS = 3600  # in an hour; times within the same second are one visit
ODD_YEARS, ODD_GAPS = 10, 20  # a gap of more years and more usual gaps suggests a wrong date
SHORTEST_DURATION = 100  # one that fits this often into the usual gap has the wrong unit

# A cell with only such marks names no photograph. GRAPE writes a slash.
NO_PHOTOGRAPH = r"(?i)^([\W_]*|none|no)$"


@dataclass(frozen=True)
class VisitGrid(Grid):
    """The R visits of S records. Its `step` only sets how far off a time can possibly be."""

    visit_hours: np.ndarray  # (R,) since hour 0 of the record
    by_day: bool  # whether all of a record's rows on one date are one visit

    @property
    def time(self) -> np.ndarray:
        return self.visit_hours

    @property
    def stay(self) -> np.ndarray:
        """The (R,) record of each visit."""
        return np.repeat(np.arange(len(self.first)), np.diff(self.offsets))

    def cells(self, timeline: Timeline) -> np.ndarray:
        start, hours = (
            self.start_hours if self.by_day else None,
            self.hours(timeline.times, timeline.stay),
        )
        visits = _moments(self.stay, self.visit_hours, start).with_row_index()
        rows = _moments(timeline.stay, hours, start)
        found = rows.join(visits, ["stay", "moment"], "left", maintain_order="left")
        return found["index"].cast(pl.Int64).fill_null(-1).to_numpy()

    def hours_at(self, hour: float) -> np.ndarray:
        """Where a visit is a whole day, the time on a day with a visit is that of the visit."""
        hours, stay = super().hours_at(hour), self.stay
        if self.by_day:
            visit, asked = (
                _moments(stay, times, self.start_hours)["moment"]
                for times in (self.time, hours[stay])
            )
            that_day = visit.eq_missing(asked).to_numpy()
            hours[stay[that_day]] = self.time[that_day]
        return hours

    def steps_by(self, hours: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A record reaches a time if it has a visit then or later, or its given end is so late."""
        stay, size = self.stay, len(self.first)
        after = ((self.visit_hours - hours[stay]) * _SECONDS).round()
        later = np.bincount(stay, after >= 0, size) > 0
        given = np.isfinite(self.limits[1]) & (self.limits[1] >= hours)
        return np.bincount(stay, after <= 0, size), later | given

    def words(self, hours: float) -> str:
        return duration_words(hours)

    def moment(self, hours: float) -> str:
        return duration_words(hours) if hours else "time 0"

    def note_gaps(self, filled: np.ndarray) -> None:
        gaps = np.diff(self.visit_hours)[np.diff(self.stay) == 0]
        usual = np.median(gaps) if len(gaps) else 0
        if odd := (gaps > max(ODD_YEARS * UNITS["years"], ODD_GAPS * usual)).sum():
            notice(
                f"{self.raw.name}: {odd:,} gap(s) between visits are over {ODD_YEARS} years, and "
                "far longer than usual. Check their dates.",
                self.raw.name,
            )


def make_visit_grid(raw: RawStays, description: Description) -> VisitGrid:
    """Find the visits of each record, within any start, end and length that it has.

    Where dates are days apart, a visit is a whole day, and has the time of that day's last row.
    """
    _check_units(raw, description)
    count, step = len(raw.ids), MAX_YEARS * UNITS["years"] / MAX_STEPS
    bounds, each = stay_bounds(raw, step, description.length), []
    start = bounds.start_hours
    if by_day := raw.timeline.times.dated and bool(_gap_between_visits(raw, SPARSE_HOURS)):
        low, high = bounds.limits
        days = np.floor((start + low) / 24), np.floor((start + high) / 24) + 1 - 1e-6
        bounds = replace(bounds, limits=(24 * days[0] - start, 24 * days[1] - start))
    for timeline in raw.timelines:
        hours = bounds.hours_within(timeline)
        moments = _moments(timeline.stay, hours, start if by_day else None)
        each.append(moments.with_columns(hours=hours).drop_nulls())
    visits = pl.concat(each).group_by("stay", "moment").max().sort("stay", "moment")
    lengths = np.bincount(visits["stay"].to_numpy(), minlength=count)
    if not lengths.any():
        raise InputError(
            f"{raw.name} has no visit within a record. Check its times, start, end and length."
        )
    if lengths.max() > MAX_STEPS:
        raise InputError(
            f"{raw.name}: the record {raw.ids[int(lengths.argmax())]} has {lengths.max():,} "
            f"visits; the limit is {MAX_STEPS:,}. Set a step such as 1h in site.toml."
        )
    if dropped := (lengths == 0).sum():
        notice(
            f"{raw.name}: {dropped:,} record(s) have no start or no visit, and are left out.",
            raw.name,
        )
        exclude(raw.name, "no start or no usable row", dropped, raw.unit)
    offsets, hours = offsets_of(lengths), visits["hours"].to_numpy(writable=True)
    first = np.zeros(count)
    first[lengths > 0] = hours[offsets[:-1][lengths > 0]] / step
    return VisitGrid(raw, step, start, first, bounds.limits, offsets, hours, by_day)


def _check_units(raw: RawStays, description: Description) -> None:
    """Times and durations are in hours by default, which those of visits seldom are."""
    if not (raw.timeline.times.dated or "time_unit" in description.model_fields_set):
        notice(
            f"{raw.name}: the visits' times are read as hours. If they are days, months or years, "
            "set time_unit in site.toml.",
            raw.name,
        )
    for key in ("horizon", "at", "length"):
        hours = getattr(description, key)
        if hours and (gap := _gap_between_visits(raw, SHORTEST_DURATION * abs(hours))):
            raise InputError(
                f"{raw.name}: {key} is {duration_words(hours)}, but visits are usually "
                f'{duration_words(gap, rough=True)} apart. Give it a unit, as in "6mo" or "2y".'
            )


def _moments(stay: np.ndarray, hours: np.ndarray, start: np.ndarray | None) -> pl.DataFrame:
    """Return what the rows of one visit share: their second or, given each record's `start` as a
    date, their day."""
    moments = (hours * _SECONDS).round()
    if start is not None:
        moments = np.floor(((hours + start[stay]) * _SECONDS).round() / (24 * _SECONDS))
    whole = pl.Series(moments).cast(pl.Int64, strict=False)
    return pl.DataFrame({"stay": stay.astype(np.int64), "moment": whole})


def _gap_between_visits(raw: RawStays, hours: float) -> float | None:
    """Do as `_usual_gap_over` does, but let no gap within one date count."""
    times = raw.timeline.times
    days = np.floor(times.hours / 24) * 24 if times.dated else times.hours
    return _usual_gap_over(raw.timeline.stay, days, hours)


def _usual_gap_over(stay: np.ndarray, times: np.ndarray, hours: float) -> float | None:
    """Return the median hours between the rows of a stay, if that is more than `hours`."""
    sample = np.flatnonzero(stay % (1 + len(stay) // 200_000) == 0)  # of whole stays
    order = sample[np.lexsort((times[sample], stay[sample]))]
    gaps = np.diff(times[order])[np.diff(stay[order]) == 0]
    gaps = gaps[gaps > 0]
    return gap if len(gaps) > 2 and (gap := float(np.median(gaps))) > hours else None


def are_visits(raw: RawStays, length: float | None) -> bool:
    """Return whether a site that names no step is plainly one of visits, and give a notice.

    It is not, if its usual gap does not fit into the `length` that it declares.
    """
    if raw.layout == INTERVALS:
        return True
    times = raw.timeline.times
    in_no_unit = not times.dated and times.unit == 1
    gap = _gap_between_visits(raw, SPARSE_NUMBERS if in_no_unit else SPARSE_HOURS)
    if not gap or gap > (length or np.inf):
        return False
    notice(
        f"{raw.name}: a patient's rows are usually {duration_words(gap, rough=True)} apart, so "
        f'each is read as a visit. For a regular grid, set a step such as "30d" in site.toml.',
        raw.name,
    )
    return True


def require_dense(raw: RawStays, step: float) -> None:
    """Refuse a site whose rows are so far apart that nearly all these steps would be empty."""
    if gap := _usual_gap_over(raw.timeline.stay, raw.timeline.times.hours, SPARSE_NUMBERS * step):
        unit = "" if raw.timeline.times.dated else "If its times are not in hours, set time_unit. "
        raise InputError(
            f"{raw.name}: a stay's rows are usually {duration_words(gap, rough=True)} apart, so "
            f"nearly all its steps of {step:g} hour(s) would be empty. {unit}For visits, train a "
            'model with step = "visit" in the site.toml of its first site.'
        )


def photos_on(grid: Grid, description: Description, source: str) -> pl.DataFrame | None:
    """Return the path and the hash of each visit's photograph, or None if the site has none."""
    raw = grid.raw
    if description.images is None:
        return None
    if raw.images is None:
        raise InputError(
            f"{source} has a folder of images, but its table of visits has no column 'image'. Name "
            "that column as image under [columns]."
        )
    if not description.images.is_dir():
        raise InputError(f"{source}: images must be a folder, and {description.images} is not.")
    # This loads Pillow and SciPy, which a site without photographs should not wait for.
    from secondsite.sites.photos.scanning import scan_images

    rows = pl.DataFrame({"visit": grid.cells(raw.timeline), "name": raw.images}).with_row_index()
    rows = rows.filter(pl.col("visit") >= 0, ~pl.col("name").str.contains(NO_PHOTOGRAPH))
    rows = rows.unique(["visit", "name"], keep="first", maintain_order=True)
    if len(twice := rows.filter(~pl.col("visit").is_first_distinct())):
        raise InputError(
            f"{raw.timeline.where(twice['index'][0])}: this visit already has another photograph. "
            "If they are of two eyes, name the column of the eye as eye under [columns] in "
            "site.toml. Otherwise keep one."
        )
    finder, data = Finder([description.images]), description.data
    beside = Path(data).parent if isinstance(data, str | PathLike) else description.images
    found = (
        finder.find(name, beside, raw.timeline.where(row))
        for row, name in rows.select("index", "name").rows()
    )
    paths = [str(path) if path else None for path in found]
    contents, _, faults = scan_images(paths)
    report_faults(source, raw.name, rows["name"].to_list(), faults, description.skip_unusable)
    usable = rows.with_columns(
        path=pl.Series(paths, dtype=pl.String),
        content=pl.Series(contents.astype(str), dtype=pl.String),
    ).filter(contents != b"")
    visits = pl.DataFrame({"visit": np.arange(grid.offsets[-1])})
    return visits.join(usable, "visit", "left", maintain_order="left").select("path", "content")


def patients_of_eyes(raw: RawStays) -> pl.Series:
    """Return the patient of each record at a site that names none, so that a person's two eyes
    stay in one part. That is the start of an id such as `17_left`, or else the id itself."""
    eyes = pl.Series(raw.ids.name, patients_in_names(raw.ids.to_list()), pl.String)
    if 2 * eyes.count() <= len(eyes):
        return raw.ids
    notice(
        f"{raw.name}: the patient is taken from the id, before the mark for the eye. That gives "
        f"{eyes.drop_nulls().n_unique():,} patient(s). If it is wrong, name a column as patient.",
        raw.name,
    )
    return eyes.fill_null(raw.ids)
