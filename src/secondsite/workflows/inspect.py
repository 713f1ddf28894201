"""`inspect`."""

from pathlib import Path

from secondsite.data.photos.recognise import holds_images
from secondsite.data.site import with_distinct_names
from secondsite.data.stays.profile import shifts
from secondsite.data.stays.reader import StayReader
from secondsite.notices import keep_notices, kept_notices
from secondsite.report.sites import shift_section, site_section
from secondsite.runs.results import Inspection
from secondsite.runs.sources import Place, Sources, first_source, read_each, sources


def inspect(sites: Sources, *, positive: str | None = None, out: Place | None = None) -> Inspection:
    """Read sites, and say what was understood of each and how they differ.

    Sites of photographs each get a contact sheet, in `out` or else in a temporary folder.
    """
    if holds_images(first_source(sites)):
        from secondsite.workflows.inspect_photos import inspect_images  # loads Pillow and SciPy

        return inspect_images(sites, positive, None if out is None else Path(out))
    reader, read, said = StayReader(positive), [], []
    for source in sources(sites):
        with keep_notices(quietly=True):
            parts, shared = read_each(reader, [source]), kept_notices()
        for index, site in enumerate(parts):
            with keep_notices(quietly=True):
                site.data.warn_of_leaks(site.name)
                said.append(shared * (index == 0) + kept_notices())
        read += parts
    read = with_distinct_names(read)
    found = {site.name: site.data.profiles() for site in read}
    notices = dict(zip(found, said, strict=True))
    moved = shifts(found) if len(read) > 1 else []
    sections = [site_section(site, found[site.name], notices[site.name]) for site in read]
    sections += [shift_section(moved)] if moved else []
    return Inspection({site.name: site.data for site in read}, found, moved, notices, sections, {})
