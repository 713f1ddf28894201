"""Write CSV that is safe to open in a spreadsheet, where text could be run as a formula."""

from collections.abc import Iterator

import polars as pl

CHUNK_ROWS = 200_000
_FORMULA = r"^'*[=+\-@\t\r]"
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"


def csv_bytes(frame: pl.DataFrame, *, header: bool = True) -> bytes:
    """Return a table as CSV, with an apostrophe before any text or heading like a formula."""
    frame = frame.with_columns(_escaped(pl.col(pl.String)).name.keep())
    frame.columns = pl.select(_escaped(pl.lit(pl.Series(frame.columns)))).to_series().to_list()
    return frame.write_csv(include_header=header).encode()


def csv_chunks(frame: pl.DataFrame) -> Iterator[bytes]:
    """Yield `csv_bytes` in chunks of rows, so that a large table's text is never held whole."""
    for start in range(0, max(len(frame), 1), CHUNK_ROWS):
        yield csv_bytes(frame.slice(start, CHUNK_ROWS), header=not start)


def _escaped(text: pl.Expr) -> pl.Expr:
    formula = text.str.contains(_FORMULA) & ~text.str.contains(_NUMBER)
    return pl.when(formula).then(text.str.replace("^", "'")).otherwise(text)
