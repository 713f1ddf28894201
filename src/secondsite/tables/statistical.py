"""Read the files of Stata, SPSS and SAS, with their value labels and declared missing values."""

from pathlib import Path
from typing import Any

import polars as pl

from secondsite.errors import InputError, listed
from secondsite.extras import require_extra
from secondsite.notices import notice
from secondsite.tables.files import require_bytes

_READERS = {
    ".dta": "read_dta",
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".por": "read_por",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
}
STATISTICAL_SUFFIXES = tuple(_READERS)
CELL_BYTES = 8  # what a cell counts for against the limit on size


def statistical_cells(path: Path, encoding: str | None) -> pl.DataFrame:
    """Return the file's cells. A value that the file declares as missing is null."""
    require_extra("stats", "pyreadstat")
    import pyreadstat

    read = getattr(pyreadstat, _READERS[path.suffix.lower()])
    options: dict[str, Any] = {"encoding": encoding} if encoding else {}
    try:
        _, about = read(str(path), metadataonly=True, output_format="polars", **options)
        require_bytes(path, (about.number_rows or 0) * about.number_columns * CELL_BYTES)
        cells, about = read(str(path), output_format="polars", **options)
        labels = about.variable_value_labels
        if catalogue := _catalogue(path):
            _, formats = pyreadstat.read_sas7bcat(str(catalogue), output_format="polars", **options)
            labels = {
                column: formats.value_labels[name]
                for column, name in about.variable_to_label.items()
                if name in formats.value_labels
            }
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
        raise InputError(
            f"{path} is damaged, or is not what its suffix says ({error}). Save it again or, if "
            "its text is the trouble, set encoding in site.toml."
        ) from None
    return cells.with_columns(
        _labelled(path.name, cells[column], own) for column, own in labels.items()
    )


def _catalogue(path: Path) -> Path | None:
    """Return the file beside a SAS data set that holds its value labels, if there is one."""
    beside = path.with_suffix(".sas7bcat"), path.with_name("formats.sas7bcat")
    is_sas = path.suffix.lower() == ".sas7bdat"
    return next((own for own in beside if is_sas and own.is_file()), None)


def _labelled(source: str, cells: pl.Series, labels: dict[Any, str]) -> pl.Series:
    """Replace a column's codes by their labels, if each code has one.

    Otherwise the column is a measurement with a few remarks, such as 999 for "not done".
    """
    values = cells.drop_nulls().unique().sort().to_list()
    used = {value: labels[value] for value in values if value in labels}
    if used and len(used) == len(values):
        return cells.replace_strict(used, default=None, return_dtype=pl.String)
    if used:
        remarks = listed(
            f"{v if isinstance(v, str) else format(v, 'g')} ({w})" for v, w in used.items()
        )
        notice(
            f"{source}: only some values of {cells.name} have a label, so all stay as they are: "
            f"{remarks}. If these mean missing, list them under missing in site.toml."
        )
    return cells
