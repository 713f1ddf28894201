"""The commands `inspect` and `describe`, which show how a site is read before any training."""

import re
import tempfile
from os import PathLike
from pathlib import Path
from typing import Any

from secondsite.arguments import Label, Place, Sources, checked
from secondsite.errors import InputError
from secondsite.metrics.sample import Outcome
from secondsite.notices import keep_notices, kept_notices, notice
from secondsite.report.page import Section
from secondsite.report.results import Inspection
from secondsite.report.sites import dictionary_table, photo_section, shift_section, site_section
from secondsite.sites.photos.description import holds_images
from secondsite.sites.photos.photos import report_copies
from secondsite.sites.records.description import database_name
from secondsite.sites.records.layouts.roles import UnknownLayout, template
from secondsite.sites.records.leaks import check_leaks
from secondsite.sites.records.linked.databases import database_in, shipped_text
from secondsite.sites.records.linked.draft import draft
from secondsite.sites.records.profile import shifts
from secondsite.sites.records.reader import StayReader
from secondsite.sites.records.stays import Stays
from secondsite.sites.site import Site, with_distinct_names
from secondsite.sites.sources import first_source, in_sheet, read_each, sources
from secondsite.storage.writing import write_files
from secondsite.tables.files import require_exists
from secondsite.tables.names import toml_value
from secondsite.tables.reading import (
    InSheet,
    read_table,
    require_encoding_applies,
    require_sheet_applies,
)

SHEET_PHOTOS, TILE_SIDE = 40, 160


@checked
def inspect(
    sites: Sources,
    *,
    positive: Label | None = None,
    out: Place | None = None,
    sheet: str | None = None,
) -> Inspection:
    """Show how sites are read, and how they differ.

    For tables whose columns it does not know, it stops with a site.toml to start from.

    Args:
        sites: The sites, which are all tables or all photographs. Each is a file, a folder or a
            site.toml. In Python it may also be a data frame or the result of `describe_site`, and
            a dict gives the sites names.
        positive: The label that marks the event, if the labels are not 0 and 1.
        out: The folder for the contact sheets, which show a sample of each site's photographs. By
            default it is a new temporary folder. Nothing is written for sites of stays.
        sheet: The sheet to read in each Excel workbook, if there are several.

    Returns:
        An `Inspection`, with each site's data, the notices about it, and any contact sheets.
    """
    (sites,) = in_sheet(sheet, sites)
    positive = None if positive is None else str(positive)
    if holds_images(first_source(sites)):
        return _inspect_photos(sites, positive, out)
    return _inspect_records(sites, positive)


def _inspect_records(sites: Sources, positive: str | None) -> Inspection:
    """Describe each site. The sites of one export share their dictionary and their notices."""
    reader, read, site_notices, exports = StayReader(positive), list[Site[Stays]](), [], {}
    for source in sources(sites):
        with keep_notices(quietly=True):
            parts = _read(reader, source)
            site_notices += [kept_notices(), *([] for _ in parts[1:])]
        exports[len(read)] = [site.data for site in parts]
        read += parts
    read = with_distinct_names(read)
    with keep_notices(quietly=True):
        check_leaks(read, refuse=False)
        for question in dict.fromkeys(site.unstated_time for site in read if site.unstated_time):
            notice(f"Training would be refused. {question}")
        site_notices[0][:0] = kept_notices()
    found = {site.name: site.data.profiles() for site in read}
    notices, sections = dict(zip(found, site_notices, strict=True)), []
    for at, site in enumerate(read):
        table = None
        if len(each := exports.get(at, [])) == 1:
            table = dictionary_table(site.dictionary, site.data, found[site.name])
        elif each:
            whole = site.data.pool(each)
            shared = dictionary_table(site.dictionary, whole, whole.profiles())
            sections.append(
                Section(f"The columns of the next {len(each):,} sites", tables=[shared])
            )
        sections.append(site_section(site, notices[site.name], table))
    limit = 1  # what inspect prints stays at the hospital
    shifted = shifts(found, limit) if len(read) > 1 else []
    sections += [shift_section(shifted, read[0].data.unit, limit)] if shifted else []
    data = {site.name: site.data for site in read}
    dictionaries = {site.name: list(site.dictionary) for site in read}
    return Inspection(data, found, shifted, notices, sections, {}, dictionaries)


def _read(reader: StayReader, source: Any) -> list[Site[Stays]]:
    """Read one source. The error for an unknown folder of tables gets a draft of its site.toml."""
    try:
        return read_each(reader, [source])
    except UnknownLayout as error:
        if isinstance(given := first_source([source]), str | PathLike) and Path(given).is_dir():
            error.template = draft(Path(given), None) or error.template
        elif isinstance(given, InSheet):
            error.template = f"sheet = {toml_value(given.sheet)}\n{error.template}"
        raise


def _inspect_photos(sites: Sources, positive: str | None, out: Place | None) -> Inspection:
    """Read and describe each site, and look for copies of photographs within and between them.

    Each site gets a reader of its own, so that it shows all its labels and not only those of the
    first site.
    """
    # These load Pillow and SciPy, which sites of stays should not wait for.
    from secondsite.report.pictures import SHEET_COLUMNS, sheet
    from secondsite.sites.photos.reader import PhotoReader
    from secondsite.sites.photos.scanning import mean_colour, sample_tiles

    read, outcomes, site_notices = [], [], []
    for source in sources(sites):
        reader = PhotoReader(positive, as_classes=True)
        with keep_notices(quietly=True):
            parts = read_each(reader, [source])
            for site in parts:
                site.note_split_copies(0)
            # The notices about a source are shown once, under the first of its sites.
            site_notices += [kept_notices(), *([] for _ in parts[1:])]
        read += parts
        outcomes += [reader.outcome or Outcome()] * len(parts)
    read = with_distinct_names(read)
    with keep_notices(quietly=True):
        report_copies(read)
        shared = kept_notices()
    folder = Path(tempfile.mkdtemp(prefix="secondsite-") if out is None else out)
    sheets, sections = {}, []
    for number, (site, outcome, notices) in enumerate(
        zip(read, outcomes, site_notices, strict=True), 1
    ):
        plain = re.sub(r"\W+", "-", site.name)[:60]
        sheets[site.name] = folder / f"contact-sheet-{number}-{plain}.jpg"
        tiles = sample_tiles(site.data, outcome, SHEET_PHOTOS, TILE_SIDE)
        write_files({sheets[site.name]: sheet(tiles, SHEET_COLUMNS, TILE_SIDE)})
        colour = mean_colour([picture for picture, _ in tiles])
        sections.append(photo_section(site, outcome, colour, sheets[site.name], notices))
    if shared:
        sections.append(Section("Between the sites", items=shared))
    notices_by_site = dict(zip(sheets, site_notices, strict=True))
    return Inspection({s.name: s.data for s in read}, {}, [], notices_by_site, sections, sheets)


@checked
def describe(site: Place, *, encoding: str | None = None, sheet: str | None = None) -> str:
    """Draft a site.toml to save and edit.

    For MIMIC-III, MIMIC-IV and eICU it is the description that ships with the package. For any
    other folder of tables, or for one table, it is a draft whose guesses you must check.

    Args:
        site: A folder of tables, one table, or one of the names mimic3, mimic4 and eicu.
        encoding: The encoding of text files that are not UTF-8, such as cp1250.
        sheet: The sheet to read, if the table is an Excel workbook with several.

    Returns:
        The text, in TOML.
    """
    require_sheet_applies(path := Path(site), sheet)
    if not path.exists():
        try:
            return shipped_text(database_name(str(site)))
        except ValueError:
            require_exists(path)
    require_encoding_applies([path], encoding)
    declared = f"encoding = {toml_value(encoding)}\n" if encoding else ""
    if not path.is_dir():
        declared += f"sheet = {toml_value(sheet)}\n" if sheet else ""
        return declared + template(read_table(path, lenient=True, encoding=encoding, sheet=sheet))
    if name := database_in(path):
        data = toml_value(path.resolve().as_posix())
        return f"data = {data}\n{declared}{shipped_text(name)}"
    if not (text := draft(path, encoding)):
        raise InputError(
            f"{path} has no table with a row for each stay and another with their measurements, as "
            "far as their columns show. docs/guides/raw-tables.md explains how to write a "
            "site.toml."
        )
    return declared + text
