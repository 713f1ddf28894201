"""`inspect`, and the shift between sites that reports show too."""

from collections.abc import Sequence
from pathlib import Path

from secondsite.data.checks.leaks import warn_of_leaks
from secondsite.data.checks.profile import profiles, shifts
from secondsite.data.exports.sites import StayReader
from secondsite.data.images.recognise import holds_images
from secondsite.data.site import Site, with_distinct_names
from secondsite.data.stays import Stays
from secondsite.notices import keep_notices, kept_notices
from secondsite.report.sites import shift_section, site_section
from secondsite.workflows.image_inspection import inspect_images
from secondsite.workflows.reporting import Extras
from secondsite.workflows.results import Inspection
from secondsite.workflows.sites import Place, Sources, first_source, read_each, sources


def inspect(sites: Sources, *, positive: str | None = None, out: Place | None = None) -> Inspection:
    """Read sites, and say what was understood of each and how they differ.

    Sites of photographs each get a contact sheet, in `out` or else in a temporary folder.
    """
    if holds_images(first_source(sites)):
        return inspect_images(sites, positive, None if out is None else Path(out))
    reader, read, said = StayReader(positive), [], []
    for source in sources(sites):
        with keep_notices(quietly=True):
            parts, shared = read_each(reader, [source]), kept_notices()
        for index, site in enumerate(parts):
            with keep_notices(quietly=True):
                warn_of_leaks(site)
                said.append(shared * (index == 0) + kept_notices())
        read += parts
    read = with_distinct_names(read)
    found = {site.name: profiles(site.data) for site in read}
    notices = dict(zip(found, said, strict=True))
    moved = shifts(found) if len(read) > 1 else []
    sections = [site_section(site, found[site.name], notices[site.name]) for site in read]
    sections += [shift_section(moved)] if moved else []
    return Inspection({site.name: site.data for site in read}, found, moved, notices, sections, {})


def add_shift(extras: Extras, sites: Sequence[Site]) -> None:
    """Put the shift table into a run's report, if it has several sites of stays."""
    by_site = {site.name: profiles(site.data) for site in sites if isinstance(site.data, Stays)}
    if len(by_site) > 1 and (moved := shifts(by_site)):
        extras.sections.insert(0, shift_section(moved))
        extras.metrics["shift"] = {shift.name: shift.size for shift in moved}
