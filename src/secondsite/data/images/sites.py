"""From a path, a frame or a description to sites of photographs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from secondsite.data import splits
from secondsite.data.description import Description, read_toml
from secondsite.data.images import targets
from secondsite.data.images.checking import check, report_faults
from secondsite.data.images.decoding import is_image
from secondsite.data.images.description import (
    ImageDescription,
    describes_images,
    image_description,
    read_image_description,
)
from secondsite.data.images.folders import walk
from secondsite.data.images.listing import CLASS_FOLDERS, Listing, read_listing
from secondsite.data.images.photos import Photos
from secondsite.data.labels import binary_labels
from secondsite.data.places import description_file, named_sites, place_name, whole_of
from secondsite.data.selection import cut_into_sites, matches, site_names
from secondsite.data.site import Site
from secondsite.data.tables import Table
from secondsite.errors import InputError
from secondsite.evidence.outcome import Outcome
from secondsite.notices import keep_notices, notice

SIMULATED_PREFIX = "simulated-"
GLANCE = 200  # files of a folder that tell its kind
_EYE = r"(?i)([^/]*\d[^/]*?)[ _.-]?(?:left|right|od|os)[ _.(-]*\d*\)?\.[^/.]+$"


@dataclass
class ImageReader:
    """Reads a run's sites one after another, all for one outcome."""

    positive: str | None = None
    by: Sequence[str] = ()
    outcome: Outcome | None = None  # the model's, or else the first labelled site's
    as_classes: bool = False  # take two words as two classes, where no event is named
    labels_needed: bool = True  # if not, labels that do not fit the outcome count as unknown
    _read: dict[Path, list[Site[Photos]]] = field(default_factory=dict)

    def __call__(self, source: Any) -> list[Site[Photos]]:
        if not isinstance(source, str | PathLike):
            description = described(source)
            return self._sites(description, place_name(description.data), None)
        return named_sites(
            source, self._read, lambda at: self._sites(described(at), place_name(at), str(at))
        )

    def _sites(
        self, description: ImageDescription, name: str, source: str | None
    ) -> list[Site[Photos]]:
        name = description.name or name
        source = source or name
        known = self.outcome.names if self.outcome and self.outcome.task == "labels" else ()
        listing = read_listing(description, list({*self.by, *description.filter}), known)
        listing = _once_each(_filtered(listing, description, name), name)
        listing = _gradable(listing, description, name)
        labels = self._labels(listing, description, name)
        roles = listing.roles.with_columns(patient=_patients(listing.roles, description, name))
        own_split = None
        if roles["split"].count():
            owners = roles["site"].fill_null("") + "/" + roles["patient"]
            own_split = splits.own_split(source, owners, roles["split"])

        contents, fingerprints, faults = check(roles["path"].to_list())
        report_faults(source, name, roles["id"].to_list(), faults, description.skip_unusable)
        usable = contents != b""
        groups = listing.facts.select(self.by)
        photos = Photos(
            roles["id"], roles["patient"], roles["path"], contents, fingerprints, labels, groups
        )
        simulated = description.simulated or roles["id"].str.contains(SIMULATED_PREFIX).any()
        whole = Site(name, source, photos, simulated, own_split, listing.layout)
        sites = roles["site"] if roles["site"].count() else None
        return cut_into_sites(whole, usable, site_names(sites, description.columns.site, name))

    def _labels(self, listing: Listing, description: ImageDescription, name: str) -> np.ndarray:
        words, rows = targets.in_our_words(listing.labels, description), len(listing.roles)
        first, own = self.outcome is None, description.positive
        outcome = self.outcome or targets.outcome_of(
            words, description, self.positive, self.as_classes
        )
        unknown = np.full((rows, len(outcome.names)), np.nan, np.float32)
        guessed = listing.layout == CLASS_FOLDERS and not first and own is None
        if guessed and targets.names_nothing_known(words, outcome, self.positive):
            notice(
                f"No folder of {name} is named as a label of the model, so its images have none. "
                "If they are classes, give positive or [rename] in a site.toml."
            )
            return unknown
        try:
            labels = targets.label_matrix(words, outcome, description, self.positive, rows)
        except InputError:
            if self.labels_needed:
                raise
            notice(f"The labels of {name} are not the model's, so they are not shown.")
            return unknown
        if own is not None and self.positive is not None:
            self._compare_events(labels, words, description, name)
        if words.cells.width and first:  # its outcome and its event travel on
            self.outcome = outcome
            self.positive = self.positive or (",".join(own) if isinstance(own, tuple) else own)
        return labels

    def _compare_events(
        self, labels: np.ndarray, words: Table, description: ImageDescription, name: str
    ) -> None:
        """A site may have its own words for the event. Another event is worth saying."""
        plain, outcome = (
            description.model_copy(update={"positive": None}),
            self.outcome or Outcome(),
        )
        try:
            with keep_notices(quietly=True):
                other = targets.label_matrix(words, outcome, plain, self.positive, len(labels))
        except InputError:
            return
        if (other == 1).any() and not np.array_equal(labels, other, equal_nan=True):
            both = f"{name} has its own event, {description.positive!r}, not {self.positive!r}"
            if self.outcome is None:
                raise InputError(f"{both}. Leave --positive out, or change its site.toml.")
            notice(f"{both}. Its own is used there.")


def described(source: Any) -> ImageDescription:
    if isinstance(source, Description):  # nothing in it said that it is of photographs
        given = {key: getattr(source, key) for key in source.model_fields_set - {"columns"}}
        columns = source.columns.model_dump(exclude_none=True)
        return image_description("describe_site", given | {"columns": columns})
    if isinstance(source, str | PathLike) and (file := description_file(whole_of(source)[0])):
        return read_image_description(file)
    return source if isinstance(source, ImageDescription) else ImageDescription(data=source)


def holds_images(source: Any) -> bool:
    """Whether a site is one of photographs, from a glance at it."""
    if isinstance(source, ImageDescription | Description):
        return isinstance(source, ImageDescription) or holds_images(source.data)
    if not isinstance(source, str | PathLike):
        return "image" in getattr(source, "columns", ())
    path = whole_of(source)[0]
    if file := description_file(path):
        settings = read_toml(file, ("data",))
        data = settings.get("data", file.parent)
        return describes_images(settings) or (data != file and _shows_images(data))
    return _shows_images(path)


def _shows_images(path: Path) -> bool:
    if path.is_dir():  # a stray figure beside tables of stays is no site of photographs
        files = [file for file in islice(walk(path), GLANCE) if not file.is_dir()]
        return 2 * sum(map(is_image, files)) > len(files) or _shows_images(path / "labels.csv")
    if not path.is_file():
        return False
    with path.open("rb") as file:
        header = file.readline(4096).replace(b"\0", b"")
    named = re.search(rb"(?i)(^|\W)(image|filename\W)", header)
    return is_image(path) or bool(named and not re.search(rb"(?i)time|iculos", header))


def _filtered(listing: Listing, description: ImageDescription, name: str) -> Listing:
    kept = np.ones(len(listing.roles), bool)
    for column, condition in description.filter.items():
        kept &= matches(listing.facts[column], condition, name)
    if not kept.any():
        raise InputError(f"{name}: the filters leave no image. Widen them in site.toml.")
    if not kept.all():
        notice(f"{name}: the filters leave out {(~kept).sum():,} image(s).")
    return listing.take(kept)


def _gradable(listing: Listing, description: ImageDescription, name: str) -> Listing:
    out = targets.ungradable(listing.labels, description, len(listing.roles))
    if listing.roles["gradable"].count():
        flags = Table(listing.labels.source, listing.roles, np.arange(len(out)) + 1)
        out |= binary_labels(flags, "gradable", None) == 0
    if out.all():
        raise InputError(f"{name}: every image is ungradable. Check its labels.")
    if out.any():
        notice(f"{name}: {out.sum():,} image(s) are ungradable, and are left out.")
    return listing.take(~out)


def _once_each(listing: Listing, name: str) -> Listing:
    """An image may be listed again only with the same label, patient and part."""
    image = listing.roles["path"].fill_null(listing.roles["id"])
    first = image.is_first_distinct()
    if first.all():
        return listing
    said = listing.roles.drop("id", "path").with_columns(
        image, *(cells.alias(str(at)) for at, cells in enumerate(listing.labels.cells))
    )
    differs = said.select(pl.struct(pl.all()).is_first_distinct()).to_series() & ~first
    if differs.any():
        row = differs.arg_true()[0]
        raise InputError(
            f"{listing.labels.where(row)}: {listing.roles['id'][row]} is listed again with another "
            "label, patient or split. Keep one row, or give each image's folder in its name."
        )
    notice(f"{name}: {(~first).sum():,} row(s) repeat an earlier one, and count once.")
    return listing.take(first.to_numpy())


def _patients(roles: pl.DataFrame, description: ImageDescription, name: str) -> pl.Series:
    ids, patients = roles["id"], roles["patient"]
    if pattern := description.patient_pattern:
        try:
            patients = ids.str.extract(r"([^/]*)$").str.extract(pattern)
        except pl.exceptions.PolarsError:
            raise InputError(f"{name}: patient_pattern is no regular expression.") from None
        if patients.has_nulls():
            raise InputError(
                f"{name}: patient_pattern finds no patient in {ids.filter(patients.is_null())[0]}. "
                "Put the patient's part of a file's name in (brackets)."
            )
    elif not patients.count():
        eyes = ids.str.extract(_EYE).str.to_lowercase()
        if 2 * eyes.count() <= len(eyes):
            notice(f"{name} names no patients, so each image counts as one.")
            return ids
        notice(f"{name}: the patient is taken from the file's name, before left, right, OD or OS.")
        patients = eyes
    if patients.has_nulls():
        notice(f"{name}: {patients.null_count():,} image(s) name no patient, so each is one.")
    return patients.fill_null("image " + ids)
