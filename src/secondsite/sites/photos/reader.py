"""Read sites of photographs from a path, a data frame or a description."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from secondsite.errors import InputError
from secondsite.metrics.sample import Outcome
from secondsite.notices import keep_notices, notice
from secondsite.sites import splits
from secondsite.sites.photos.description import ImageDescription, description_of
from secondsite.sites.photos.files import report_faults
from secondsite.sites.photos.labels import (
    label_matrix,
    names_nothing_known,
    outcome_of,
    standardised_labels,
)
from secondsite.sites.photos.lesions import masks_of
from secondsite.sites.photos.listing import (
    CLASS_FOLDERS,
    Listing,
    patients_of,
    read_listing,
    usable_rows,
)
from secondsite.sites.photos.photos import Photos
from secondsite.sites.photos.scanning import scan_images
from secondsite.sites.selection import cut_into_sites, named_sites, place_name, site_names
from secondsite.sites.site import SIMULATED_ID, Site
from secondsite.sites.sources import with_its_sheet
from secondsite.tables.table import Table


@dataclass
class PhotoReader:
    """Reads a run's sites one after another, all for one outcome."""

    positive: str | None = None
    by: Sequence[str] = ()
    outcome: Outcome | None = None  # the model's, or else the first labelled site's
    as_classes: bool = False  # take two words as two classes, where no event is named
    labels_needed: bool = True  # if not, labels that do not fit the outcome count as unknown
    _read: dict[Path, list[Site[Photos]]] = field(default_factory=dict)

    def __call__(self, source: Any) -> list[Site[Photos]]:
        if not isinstance(source, str | PathLike):
            description = description_of(source)
            return self._sites(description, place_name(description.data), None)

        def read(path: Path) -> list[Site[Photos]]:
            description = with_its_sheet(description_of(path), source)
            return self._sites(description, place_name(path), str(path))

        return named_sites(source, self._read, read)

    def card_fields(self, development: Sequence[Site[Photos]]) -> dict[str, Any]:
        return {"outcome": self.outcome or Outcome(), "positive": self.positive}

    def _sites(
        self, description: ImageDescription, name: str, source: str | None
    ) -> list[Site[Photos]]:
        """Read one source, which a column of sites may divide into several sites."""
        name = description.name or name
        source = source or name
        known = self.outcome.names if self.outcome and self.outcome.task == "labels" else ()
        listing = read_listing(description, list({*self.by, *description.filter}), known)
        listing = usable_rows(listing, description, name)
        labels = self._labels(listing, description, name)
        roles = listing.roles.with_columns(patient=patients_of(listing.roles, description, name))
        split = None
        if roles["split"].count():
            owners = roles["site"].fill_null("") + "/" + roles["patient"]
            split = splits.given_split(source, owners, roles["split"])

        contents, fingerprints, faults = scan_images(roles["path"].to_list())
        report_faults(source, name, roles["id"].to_list(), faults, description.skip_unusable)
        usable = contents != b""
        groups, masks = listing.facts.select(self.by), masks_of(description, roles["path"])
        photos = Photos(
            roles["id"],
            roles["patient"],
            roles["path"],
            contents,
            fingerprints,
            labels,
            groups,
            masks,
            description.limits,
        )
        simulated = description.simulated or roles["id"].str.contains(SIMULATED_ID).any()
        whole = Site(name, source, photos, simulated, split, listing.layout)
        whole = replace(whole, lines=np.arange(len(photos)))
        sites = roles["site"] if roles["site"].count() else None
        return cut_into_sites(whole, usable, site_names(sites, description.columns.site, name))

    def _labels(self, listing: Listing, description: ImageDescription, name: str) -> np.ndarray:
        """Return a site's (N, K) labels, NaN where unknown.

        If the reader has no outcome yet, the first labelled site sets it for all later sites.
        """
        words, rows = standardised_labels(listing.labels, description), len(listing.roles)
        first, site_event = self.outcome is None, description.positive
        outcome = self.outcome or outcome_of(words, description, self.positive, self.as_classes)
        unknown = np.full((rows, len(outcome.names)), np.nan, np.float32)
        guessed = listing.layout == CLASS_FOLDERS and not first and site_event is None
        if guessed and names_nothing_known(words, outcome, self.positive):
            notice(
                f"No folder of {name} is named as a label of the model, so its images have none. "
                "If they are classes, give positive or [rename] in a site.toml."
            )
            return unknown
        try:
            labels = label_matrix(words, outcome, description, self.positive, rows)
        except InputError:
            if self.labels_needed:
                raise
            notice(f"The labels of {name} are not the model's, so they are not shown.")
            return unknown
        if site_event is not None and self.positive is not None:
            self._compare_events(labels, words, description, name)
        if words.cells.width and first:  # later sites are read for this outcome and event
            self.outcome = outcome
            self.positive = self.positive or (
                ",".join(site_event) if isinstance(site_event, tuple) else site_event
            )
        return labels

    def _compare_events(
        self, labels: np.ndarray, words: Table, description: ImageDescription, name: str
    ) -> None:
        """Check a site's own `positive` against the run's.

        A site may have its own words for the same event. If they select other images, that is an
        error at the first site and a notice at any later one.
        """
        plain = description.model_copy(update={"positive": None})
        outcome = self.outcome or Outcome()
        try:
            with keep_notices(quietly=True):
                other = label_matrix(words, outcome, plain, self.positive, len(labels))
        except InputError:
            return
        if (other == 1).any() and not np.array_equal(labels, other, equal_nan=True):
            both = f"{name} has its own event, {description.positive!r}, not {self.positive!r}"
            if self.outcome is None:
                raise InputError(f"{both}. Leave `positive` out, or change its site.toml.")
            notice(f"{both}. Its own is used there.")
