"""Hold records of visits: stays whose steps are as far apart as the visits were."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import polars as pl

from secondsite.metrics.censoring import known_by
from secondsite.metrics.stays import youden_gains
from secondsite.sites.photos.photos import Photos
from secondsite.sites.records.stays import Stays
from secondsite.sites.site import repeats
from secondsite.tables.durations import UNITS

# Every site of visits has this variable, so that a regression and trees know the gaps too.
GAP_VARIABLE = "years since the last visit"
PHOTOGRAPH = "photograph"  # what a visit's photograph is called among its variables


@dataclass(frozen=True)
class Visits(Stays):
    """A record is one patient's visits, or one eye's. Any model of stays can read them."""

    unit: ClassVar[str] = "record"

    # (R, 2) the `path` of each visit's photograph and the hash of its `content`, or null for none
    photos: pl.DataFrame | None = None

    @property
    def gaps(self) -> np.ndarray:
        """The (R,) hours since the visit before, which are NaN at a record's first visit."""
        return np.where(self.step_of_row > 0, np.diff(self.time, prepend=0), np.nan)

    @property
    def hours(self) -> None:
        return None

    @property
    def years(self) -> np.ndarray:
        return (self.time - self.time[self.offsets[:-1]].repeat(self.lengths)) / UNITS["years"]

    @property
    def photographed(self) -> np.ndarray:
        """The (R,) mask of the visits that have a photograph."""
        if self.photos is None:
            return np.zeros(len(self.time), bool)
        return self.photos["path"].is_not_null().to_numpy()

    def photographs(self) -> Photos:
        """Return the photographs in the order of their visits, each with the label that a twin
        learns there. That of a patient who was censored is unknown."""
        assert self.photos is not None
        rows, stay = self.photographed, self.stay_of_row
        labels, lost = self.label_matrix, np.zeros(len(stay), bool)
        if self.target.kind == "stay":
            labels, lost = self.unit_labels()[stay], self.lost_units()[stay]
        elif followed := self.followed():
            lost = known_by(*followed) == 0
        labels = np.where(lost[:, None], np.nan, labels)
        paths, contents = self.photos.filter(rows).get_columns()
        photos = Photos.of_files(
            paths, contents.to_numpy().astype("S64"), self.patients.gather(stay[rows]), labels[rows]
        )
        return replace(photos, limits=self.limits)

    def alarm_gains(self) -> np.ndarray:
        """The PhysioNet challenge's utility counts hours, so visits always use Youden's index."""
        return youden_gains(self.labels[~np.isnan(self.labels)])

    @classmethod
    def pool(cls, parts: Sequence[Self]) -> Self:
        pooled, each = super().pool(parts), [part.photos for part in parts]
        if not (found := [photos for photos in each if photos is not None]):
            return pooled
        filled = (
            found[0].clear(len(part.time)) if photos is None else photos
            for part, photos in zip(parts, each, strict=True)
        )
        return replace(pooled, photos=pl.concat(filled))

    def _cut(self, lengths: np.ndarray) -> Self:
        rows = self.step_of_row < np.repeat(lengths, self.lengths)
        photos = None if self.photos is None else self.photos.filter(rows)
        return replace(super()._cut(lengths), photos=photos)

    def _first_values(self) -> Self:
        return replace(super()._first_values(), photos=None)

    @classmethod
    def characteristics(cls, parts: Sequence[Self]) -> pl.DataFrame:
        """Give the number of visits and the years that they span, in place of the first gap."""
        spans = {
            "Visits": np.concatenate([part.lengths for part in parts]),
            "Years from the first visit to the last": np.concatenate(
                [part.years[part.offsets[1:] - 1] for part in parts]
            ),
        }
        firsts = super().characteristics(parts).drop(GAP_VARIABLE, strict=False)
        return firsts.with_columns(pl.DataFrame(spans).drop(firsts.columns, strict=False))

    def beyond_digest(self) -> bytes:
        contents = "" if self.photos is None else "\0".join(self.photos["content"].fill_null(""))
        return hashlib.sha256(contents.encode()).digest() + super().beyond_digest()

    def shared_with(self, other: Self) -> np.ndarray:
        """Records are also the same if they have a photograph in common."""
        pairs = super().shared_with(other)
        if self.photos is None or other.photos is None:
            return pairs
        same = self._contents().join(other._contents(), on="content").drop("content").to_numpy()
        return np.unique(np.concatenate([pairs, same]), axis=0)

    def copies(self) -> np.ndarray:
        if self.photos is None:
            return super().copies()
        contents = self._contents()
        return contents["stay"].to_numpy()[repeats(contents["content"].rank("dense").to_numpy())]

    def _contents(self) -> pl.DataFrame:
        """Return the hash of each photograph, with the record that it belongs to."""
        assert self.photos is not None
        return self.photos.select("content", stay=self.stay_of_row).drop_nulls()
