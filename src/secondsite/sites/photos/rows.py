"""Choose the rows of a listing to use, and find the patient of each."""

import numpy as np
import polars as pl

from secondsite.errors import InputError
from secondsite.notices import exclude, notice
from secondsite.sites.photos import targets
from secondsite.sites.photos.description import ImageDescription
from secondsite.sites.photos.eye_names import patients_in_names
from secondsite.sites.photos.listing import Listing
from secondsite.sites.photos.spelling import composed
from secondsite.sites.selection import matches
from secondsite.tables.labels import binary_labels
from secondsite.tables.table import Table


def usable_rows(listing: Listing, description: ImageDescription, name: str) -> Listing:
    """Keep the images that pass the filters and can be graded, and keep each only once."""
    return _gradable(_once_each(_filtered(listing, description, name), name), description, name)


def _filtered(listing: Listing, description: ImageDescription, name: str) -> Listing:
    kept = np.ones(len(listing.roles), bool)
    for column, condition in description.filter.items():
        passing = matches(listing.facts[column], condition, name)
        exclude(name, f"the filter on {column}", (kept & ~passing).sum(), "image")
        kept &= passing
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
        exclude(name, "ungradable", out.sum(), "image")
    return listing.take(~out)


def _once_each(listing: Listing, name: str) -> Listing:
    """Drop repeated rows of an image, which must agree on its label, patient and split."""
    image = listing.roles["path"].fill_null(listing.roles["id"])
    first = image.is_first_distinct()
    if first.all():
        return listing
    content = listing.roles.drop("id", "path").with_columns(
        image, *(cells.alias(str(at)) for at, cells in enumerate(listing.labels.cells))
    )
    differs = content.select(pl.struct(pl.all()).is_first_distinct()).to_series() & ~first
    if differs.any():
        row = differs.arg_true()[0]
        raise InputError(
            f"{listing.labels.where(row)}: {listing.roles['id'][row]} is listed again with another "
            "label, patient or split. Keep one row, or give each image's folder in its name."
        )
    notice(f"{name}: {(~first).sum():,} row(s) repeat an earlier one, and count once.")
    exclude(name, "an image that is listed again", len(first) - first.arg_true().len(), "row")
    return listing.take(first.to_numpy())


def patients_of(roles: pl.DataFrame, description: ImageDescription, name: str) -> pl.Series:
    """Return the patient of each image.

    The patient comes from `patient_pattern`, or else from a column, or else from a file name such
    as `12_left.jpg`. Failing those, each image counts as a patient of its own.
    """
    ids, patients = roles["id"], roles["patient"]
    files = ids.str.extract(r"([^/]*)$")
    if pattern := description.patient_pattern:
        try:
            patients = files.str.extract(composed(pattern))
        except pl.exceptions.PolarsError:
            raise InputError(f"{name}: patient_pattern is not a regular expression.") from None
        if patients.has_nulls():
            raise InputError(
                f"{name}: patient_pattern finds no patient in {ids.filter(patients.is_null())[0]}. "
                "Put the patient's part of a file's name in (brackets)."
            )
    elif not patients.count():
        eyes = pl.Series(ids.name, patients_in_names(files.to_list()), pl.String)
        if 2 * eyes.count() <= len(eyes):
            notice(f"{name} names no patients, so each image counts as one.")
            return ids
        notice(
            f"{name}: the patient is taken from the file's name, before the mark for the eye. That "
            f"gives {eyes.drop_nulls().n_unique():,} patient(s). If it is wrong, set "
            "patient_pattern in a site.toml."
        )
        patients = eyes
    if patients.has_nulls():
        notice(
            f"{name}: {patients.null_count():,} image(s) name no patient, so each counts as one."
        )
    return patients.fill_null("image " + ids)
