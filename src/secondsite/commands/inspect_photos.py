"""Inspect sites of photographs, and draw a contact sheet of each."""

import re
import tempfile
from pathlib import Path

import numpy as np

from secondsite.arguments import Sources
from secondsite.metrics.outcome import Outcome
from secondsite.notices import keep_notices, kept_notices
from secondsite.report import pictures
from secondsite.report.page import Section
from secondsite.report.results import Inspection
from secondsite.report.sites import photo_section
from secondsite.sites.photos.decoding import quiet_decoders
from secondsite.sites.photos.duplicates import report_copies
from secondsite.sites.photos.framing import Framing
from secondsite.sites.photos.photos import Photos
from secondsite.sites.photos.reader import PhotoReader
from secondsite.sites.site import Site, with_distinct_names
from secondsite.sites.sources import read_each, sources
from secondsite.storage.atomic import write_files

SHEET_PHOTOS, TILE_SIDE = 40, 160


def inspect_images(sites: Sources, positive: str | None, out: Path | None) -> Inspection:
    """Read and describe each site, and look for copies of photographs within and between them.

    Each site gets a reader of its own, so that it shows all its labels and not only those of the
    first site.
    """
    read, outcomes, site_notices = [], [], []
    for source in sources(sites):
        reader = PhotoReader(positive, as_classes=True)
        with keep_notices(quietly=True):
            parts = read_each(reader, [source])
            for site in parts:
                site.data.warn_of_split_copies(site.name, site.part_of_units(0))
            # The notices about a source are shown once, under the first of its sites.
            site_notices += [kept_notices(), *([] for _ in parts[1:])]
        read += parts
        outcomes += [reader.outcome or Outcome()] * len(parts)
    read = with_distinct_names(read)
    with keep_notices(quietly=True):
        report_copies(read)
        shared = kept_notices()
    folder = out or Path(tempfile.mkdtemp(prefix="secondsite-"))
    sheets, sections = {}, []
    for number, (site, outcome, notices) in enumerate(
        zip(read, outcomes, site_notices, strict=True), 1
    ):
        plain = re.sub(r"\W+", "-", site.name)[:60]
        sheets[site.name] = folder / f"contact-sheet-{number}-{plain}.jpg"
        content, colour = _contact_sheet(site, outcome)
        write_files({sheets[site.name]: content})
        sections.append(photo_section(site, outcome, colour, sheets[site.name], notices))
    if shared:
        sections.append(Section("Between the sites", items=shared))
    notices_by_site = dict(zip(sheets, site_notices, strict=True))
    return Inspection({s.name: s.data for s in read}, {}, [], notices_by_site, sections, sheets)


def _contact_sheet(site: Site[Photos], outcome: Outcome) -> tuple[bytes, np.ndarray]:
    """Return a JPEG of sample photographs, and their mean RGB colour without the black border.

    The sample takes a photograph of each label in turn, framed as a network would see it.
    """
    photos = site.data
    kind = np.unique(np.nan_to_num(photos.labels, nan=-1)[:, ::-1], axis=0, return_inverse=True)[1]
    order = np.lexsort((photos.contents, kind))
    rank_in_label = np.arange(len(order)) - np.searchsorted(kind[order], kind[order])
    chosen = order[np.sort(np.argsort(rank_in_label, kind="stable")[:SHEET_PHOTOS])].tolist()
    tiles = []
    with quiet_decoders():
        for index in chosen:
            names = [n for n, y in zip(outcome.names, photos.labels[index], strict=True) if y == 1]
            nothing = "no label" if np.isnan(photos.labels[index]).all() else "no event"
            caption = f"{', '.join(names) or nothing}\n{photos.ids[index]}"
            tiles.append((Framing(TILE_SIDE).pixels(Path(photos.paths[index])), caption))
    pixels = np.concatenate([picture.reshape(-1, 3) for picture, _ in tiles])
    lit = pixels[pixels.any(1)]
    colour = lit.mean(0) if len(lit) else np.zeros(3)
    return pictures.sheet(tiles, pictures.SHEET_COLUMNS, TILE_SIDE), colour
