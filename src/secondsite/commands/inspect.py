"""Show how sites are read, and how they differ, before any model is trained."""

from os import PathLike
from pathlib import Path
from typing import Any

from secondsite.arguments import Label, Place, Sources, checked
from secondsite.notices import keep_notices, kept_notices
from secondsite.report.results import Inspection
from secondsite.report.sites import shift_section, site_section
from secondsite.sites.photos.recognise import holds_images
from secondsite.sites.records.layouts.roles import UnknownLayout
from secondsite.sites.records.linked.draft import draft
from secondsite.sites.records.profile import shifts
from secondsite.sites.records.reader import StayReader
from secondsite.sites.records.stays import Stays
from secondsite.sites.site import Site, with_distinct_names
from secondsite.sites.sources import first_source, read_each, sources


@checked
def inspect(
    sites: Sources, *, positive: Label | None = None, out: Place | None = None
) -> Inspection:
    """Read sites, and report what was understood of each and how they differ.

    Args:
        sites: A site, a list of sites, or a dict of sites by name. Each is a path, a data frame or
            the result of `describe_site`. They must be all stays or all photographs.
        positive: The label that marks the event, if the labels are not 0 and 1.
        out: The folder for the contact sheets, which show a sample of each site's photographs. By
            default it is a new temporary folder. Nothing is written for sites of stays.

    Returns:
        An `Inspection`, with each site's data, the notices about it, and any contact sheets.
    """
    positive = None if positive is None else str(positive)
    if holds_images(first_source(sites)):
        from secondsite.commands.inspect_photos import inspect_images  # loads Pillow and SciPy

        return inspect_images(sites, positive, None if out is None else Path(out))
    reader, read, site_notices = StayReader(positive), [], []
    for source in sources(sites):
        with keep_notices(quietly=True):
            parts, shared = _read(reader, source), kept_notices()
        for site in parts:
            with keep_notices(quietly=True):
                site.data.warn_of_leaks(site.name)
                site_notices.append(shared + kept_notices())
            shared = []  # the notices about a source are shown with its first site only
        read += parts
    read = with_distinct_names(read)
    found = {site.name: site.data.profiles() for site in read}
    notices = dict(zip(found, site_notices, strict=True))
    limit = 1  # what inspect prints stays at the hospital
    shifted = shifts(found, limit) if len(read) > 1 else []
    sections = [site_section(site, found[site.name], notices[site.name]) for site in read]
    sections += [shift_section(shifted, read[0].data.unit, limit)] if shifted else []
    return Inspection(
        {site.name: site.data for site in read}, found, shifted, notices, sections, {}
    )


def _read(reader: StayReader, source: Any) -> list[Site[Stays]]:
    """Read one source. The error for an unknown folder of tables gets a draft of its site.toml."""
    try:
        return read_each(reader, [source])
    except UnknownLayout as error:
        if isinstance(given := first_source([source]), str | PathLike) and Path(given).is_dir():
            error.template = draft(Path(given), None) or error.template
        raise
