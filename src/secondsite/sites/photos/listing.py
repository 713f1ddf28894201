"""Turn any layout of photographs into one `Listing`, and choose the rows of it to use."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from os import PathLike
from pathlib import Path

import numpy as np
import polars as pl

from secondsite.errors import InputError, listed
from secondsite.notices import exclude, notice
from secondsite.sites.photos.description import ImageDescription, LabelFile, published_names
from secondsite.sites.photos.eye_names import patients_in_names
from secondsite.sites.photos.files import (
    MASK_FOLDER,
    Finder,
    composed,
    folded,
    is_image,
    told_apart,
    walk,
)
from secondsite.sites.photos.labels import label_columns, ungradable
from secondsite.sites.selection import matches
from secondsite.sites.site import START
from secondsite.sites.splits import PART_NAMES
from secondsite.tables.files import require_exists
from secondsite.tables.labels import binary_labels
from secondsite.tables.names import PATIENT_NAMES
from secondsite.tables.reading import (
    TABLE_SUFFIXES,
    headed_table,
    require_encoding_applies,
    require_sheet_applies,
    table_of,
)
from secondsite.tables.table import Table

IMAGE_NAMES = (
    "image",
    "image_id",
    "image_name",
    "image name",
    "image_path",
    "filename",
    "file",
    "path",
)
CLASS_FOLDERS = "class folders"
_USUAL_COLUMNS = {
    "patient": (*PATIENT_NAMES, "patient id"),
    "split": ("split",),
    "site": ("site",),
    "gradable": ("gradable",),
}
_DESCRIBE = "Describe it in a site.toml (docs/guides/images.md)"


@dataclass(frozen=True)
class Listing:
    """A site's images and what is known of them, before any image is opened."""

    layout: str  # how the site is laid out, in words for the user
    roles: pl.DataFrame  # id, path (null if no file has the name), patient, split, site, gradable
    labels: Table  # no column for a site without labels
    facts: pl.DataFrame  # the columns for subgroups and filters

    def take(self, rows: np.ndarray) -> "Listing":
        facts = self.facts.filter(rows) if self.facts.width else self.facts
        cells = self.labels.cells
        labels = self.labels.take(rows) if cells.width else self.labels
        return replace(self, roles=self.roles.filter(rows), labels=labels, facts=facts)


def read_listing(
    description: ImageDescription, wanted: Sequence[str], known: Sequence[str]
) -> Listing:
    """List a site's images from its label files or, if it has none, from its folders.

    Args:
        description: Where the data is, and how to read it.
        wanted: The further columns to read, for subgroups and filters.
        known: The names of the model's labels if it has several, and otherwise empty.
    """
    data = description.data
    root = Path(data) if isinstance(data, str | PathLike) else None
    if root:
        require_exists(root)
    if root and root.is_file() and is_image(root):
        require_sheet_applies(root, description.sheet)
        return _from_files(root.parent, [root], description, wanted)
    if root and root.suffix.lower() == ".zip":
        raise InputError(f"{root} is a zip. Photographs are read from a folder: unpack it.")
    if root and root.is_dir():
        found = _label_files(root, description.parts)
        if not found:
            require_sheet_applies(root, description.sheet)
            folder = description.images or root
            return _from_files(folder, list(walk(folder)), description, wanted)
    else:
        found = [(part, data) for part in description.parts or [LabelFile(data=data)]]
    require_encoding_applies((source for _, source in found), description.encoding)
    folder = Path() if root is None else root if root.is_dir() else root.parent
    alone = len({part.split for part, _ in found}) == 1  # then there is no split
    finders: dict[tuple[Path, ...], Finder] = {}
    listings = []
    for part, source in found:
        table = _read(source, part.sheet or description.sheet, description)
        folders: tuple[Path, ...] = ()  # none for a data frame, whose cells hold whole paths
        if root or description.images:
            folders = _image_folders(folder, description, part, alone)
        part = part.model_copy(update={"split": None}) if alone else part
        beside = Path(source).parent if isinstance(source, str | PathLike) else folder
        finder = finders[folders] = finders.get(folders) or Finder(folders)
        listings.append(_from_table(table, part, finder, beside, description, wanted, known))
    return _joined(listings, [part for part, _ in found])


def _label_files(root: Path, parts: Sequence[LabelFile]) -> list[tuple[LabelFile, Path]]:
    """Find the file of each described part or, with no parts, the one named `labels`."""
    tables = sorted(p for p in root.iterdir() if p.name.lower().endswith(TABLE_SUFFIXES))
    if not parts:
        named = [path for path in tables if path.name.lower().partition(".")[0] == "labels"]
        if len(named) > 1:
            raise InputError(f"{root} holds {listed(p.name for p in named)}. Keep one of them.")
        return [(LabelFile(data=path), path) for path in named]
    files, found = [path for path in walk(root) if not is_image(path)], []
    for part in parts:
        paths = [path for path in files if _matches(path, root, str(part.data))]
        if len(paths) > 1:
            names = told_apart(paths)
            raise InputError(f"{root}: {part.data} could be {names}. Name a folder with only one.")
        found += [(part, path) for path in paths]
    absent = dict.fromkeys(p.data for p in parts if all(p is not part for part, _ in found))
    if not found:
        raise InputError(f"{root} holds no {listed(absent)}. Name the label file as data.")
    if absent:
        notice(f"{root.resolve().name} has no {listed(absent)}, so that part is left out.")
    return found


def _matches(path: Path, root: Path, pattern: str) -> bool:
    """Return whether a path matches a pattern, at any depth and in any letter case."""
    return fnmatch(folded(f"/{path.relative_to(root).as_posix()}"), folded(f"*/{pattern}"))


def _read(source: object, sheet: str | None, description: ImageDescription) -> Table:
    if description.header and isinstance(source, str | PathLike):
        return headed_table(
            Path(source), description.header, description.skip_rows, description.encoding, sheet
        )
    return table_of(source, "the labels", encoding=description.encoding, sheet=sheet)


def _image_folders(
    folder: Path, description: ImageDescription, part: LabelFile, alone: bool
) -> tuple[Path, ...]:
    """Return the folders that hold one label file's images.

    `alone` says that the site's label files do not form a split.
    """
    if description.images and not (folder := description.images).is_dir():
        raise InputError(f"{folder} is not a folder. Check images in the site's description.")
    inside = walk(folder) if part.images else ()
    named = [path for path in inside if any(_matches(path, folder, n) for n in part.images)]
    if named := [path for path in named if path.is_dir()]:
        return tuple(named)
    usual = [path for path in sorted(folder.iterdir()) if path.name.casefold() == "images"]
    # The parts of a split may reuse file names, so each needs its own folder. A published set that
    # has no split is often repacked, and its images may then be anywhere.
    anywhere = description.published and not part.split
    if part.images and not (alone and (usual or description.images or anywhere)):
        raise InputError(
            f"{folder} holds no folder {' or '.join(part.images)}. Put the images there or, for "
            "one label file, name their folder as images."
        )
    return (folder if description.images else next(iter(usual), folder),)


def _from_table(
    table: Table,
    part: LabelFile,
    finder: Finder,
    beside: Path,
    description: ImageDescription,
    wanted: Sequence[str],
    known: Sequence[str],
) -> Listing:
    """List the images of one label file, which is in the folder `beside`."""
    columns = description.columns.model_copy(update=part.columns.model_dump(exclude_none=True))
    image = table.find(*IMAGE_NAMES) if columns.image is None else table.require(columns.image)
    if image is None:
        published = f', or give one with published = "{published_names()[0]}" or another name'
        image = table.require("image", f"{_DESCRIBE}{published}.")
    roles = {}
    for role, usual in _USUAL_COLUMNS.items():
        named = getattr(columns, role)
        roles[role] = table.require(named) if named else table.find(*usual)
    for column in filter(None, (image, roles["patient"])):
        table.ids(column)  # which refuses them if they were rounded
    pattern = part.file or description.file
    cells = table.filled(table.text(image))
    names = [
        composed(c if pattern == "{}" else pattern.replace("{}", c.lstrip("#"))) for c in cells
    ]
    paths = [finder.find(name, beside, table.where(row)) for row, name in enumerate(names)]
    frame = pl.DataFrame(
        {
            "id": [finder.names.get(p, n) if p else n for p, n in zip(paths, names, strict=True)],
            "path": [path and str(path) for path in paths],
            **{role: table.text(c) if c else [None] * len(table) for role, c in roles.items()},
        },
        schema=dict.fromkeys(["id", "path", *roles], pl.String),
    )
    if part.split:
        frame = frame.with_columns(split=pl.lit(part.split))
    start = table.require(columns.start) if columns.start else table.find("start")
    taken = [image, *filter(None, (*roles.values(), start)), *wanted]
    chosen = label_columns(table, columns.label, taken, known)
    labels = pl.DataFrame({name: table.categories(column) for name, column in chosen.items()})
    dates = table.cells[start] if start else cells.clear(len(cells))
    facts = pl.DataFrame(
        {n: dates if n == START else table.groups(table.require(n)) for n in wanted}
    )
    return Listing("a label file", frame, replace(table, cells=labels), facts)


def _joined(listings: list[Listing], parts: list[LabelFile]) -> Listing:
    """Join the listings of several label files, which must have the same label columns.

    If one id names different files, every id gets its part as a prefix.
    """
    if len(listings) == 1:
        return listings[0]
    tables = [listing.labels for listing in listings]
    if len({table.cells.width for table in tables}) > 1 or (
        tables[0].cells.width > 1 and len({frozenset(t.cells.columns) for t in tables}) > 1
    ):
        raise InputError(f"{listed(t.source for t in tables)} have different label columns.")
    named = tables[0].cells.columns
    cells = [
        t.cells.select(named) if len(named) > 1 else t.cells.select(pl.all().alias(*named or "_"))
        for t in tables
    ]
    ends = np.cumsum([len(table) for table in tables])

    def locate(row: int) -> str:
        index = int(ends.searchsorted(row, "right"))
        return tables[index].where(row - int(ends[index]))

    roles = [listing.roles for listing in listings]
    files = pl.concat(roles).select("id", "path").unique()
    if files["id"].is_duplicated().any():
        prefixes = [f"{part.split or index}/" for index, part in enumerate(parts, 1)]
        roles = [r.with_columns(id=p + pl.col("id")) for r, p in zip(roles, prefixes, strict=True)]
    return Listing(
        f"{len(listings)} lists of labels",
        pl.concat(roles),
        Table(tables[0].source, pl.concat(cells), np.arange(ends[-1]), locate=locate),
        pl.concat([listing.facts for listing in listings], how="vertical_relaxed"),
    )


def _from_files(
    root: Path, found: list[Path], description: ImageDescription, wanted: Sequence[str]
) -> Listing:
    """List a site that has no label file. Any classes and split come from its folders."""
    masks = description.masks or root / MASK_FOLDER
    files = [path for path in found if not path.is_dir() and masks not in path.parents]
    paths = [path for path in files if is_image(path)]
    if not paths:
        raise InputError(f"{root} holds no JPEG, PNG, TIFF or DICOM image. Check the path.")
    if column := next((name for name in wanted if name != START), None):
        raise InputError(f"{root} has no label file, so it has no column {column!r}. Add one.")
    others = {path.suffix.lower() for path in files if path.parent != root and not is_image(path)}
    if others := others - {".db", ".ini", ".txt", ".md"}:
        notice(f"{root.resolve().name}: files ending in {listed(sorted(others))} are not read.")
    if tables := [p.name for p in files if p.parent == root and p.name.endswith((".csv", ".xlsx"))]:
        notice(f"{listed(tables)} is not read. A label file is labels.csv, or data in a site.toml.")
    classes, split = read_folders(root, paths, labelled=description.columns.label != ())
    labels = pl.Series("the folder", classes, pl.String)
    labelled = labels.count() > 0
    ids = [composed(path.relative_to(root).as_posix()) for path in paths]
    if (repeated := pl.Series(ids).is_duplicated()).any():
        twice = ids[repeated.arg_true()[0]]
        names = told_apart([path for path, name in zip(paths, ids, strict=True) if name == twice])
        raise InputError(f"{root}: {names} are two spellings of one name. Remove or rename one.")
    if all(name.startswith("images/") for name in ids):  # the same ids as with a label file
        ids = [name.removeprefix("images/") for name in ids]
    roles = pl.DataFrame(
        {"id": ids, "path": list(map(str, paths)), **dict.fromkeys(_USUAL_COLUMNS), "split": split},
        schema=dict.fromkeys(["id", "path", *_USUAL_COLUMNS], pl.String),
    )
    cells = labels.to_frame() if labelled else pl.DataFrame()
    table = Table(str(root), cells, np.arange(len(paths)), locate=lambda row: str(paths[row]))
    undated = pl.DataFrame({name: [None] * len(paths) for name in wanted})
    return Listing(CLASS_FOLDERS if labelled else "a folder", roles, table, undated)


def read_folders(
    root: Path, paths: Sequence[Path], labelled: bool
) -> tuple[list[str | None], list[str | None]]:
    """Return each image's class and each image's part of the split, with None where unknown.

    Both `train/glaucoma/1.jpg` and `glaucoma/train/1.jpg` are understood. Unless `labelled` is set,
    no folder is taken as a class.
    """
    folders = [
        [composed(n) for n in path.relative_to(root).parts[:-1] if n.casefold() != "images"]
        for path in paths
    ]
    while all(len(f) > 1 and f[0] == folders[0][0] and not _split_part(f[0]) for f in folders):
        folders = [f[1:] for f in folders]  # one folder that wraps all the others
    split = [next(filter(None, map(_split_part, f[:2])), None) for f in folders]
    if any(split) and not all(split):
        outside = [p.relative_to(root) for p, part in zip(paths, split, strict=True) if not part]
        raise InputError(
            f"{root} is split into folders such as train and test, but these images are in none: "
            f"{listed(outside)}. Move them."
        )
    folders = [[name for name in f if not _split_part(name)] for f in folders]
    if labelled and any(len(f) > 1 for f in folders):
        notice(
            f"{root.resolve().name}: the first folder is the class, and those under it are "
            "ignored. If they are patients, list the images in a labels.csv."
        )
    classes = [f[0] if f and labelled else None for f in folders]
    return classes, split if len(set(split)) > 1 else [None] * len(paths)


def _split_part(name: str) -> str | None:
    """Return the part of a split that a name such as "Training Set" or "test_images" means."""
    named = re.fullmatch(r"(?:\w\. )?(\w+?)(?:[ _-]?(?:set|data|images))?", name.casefold())
    return named[1] if named and named[1] in PART_NAMES else None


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
    out = ungradable(listing.labels, description, len(listing.roles))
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
