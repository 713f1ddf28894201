"""CSV that is safe to open in a spreadsheet: text that looks like a formula stays text."""

from collections.abc import Iterator

import polars as pl

PIECE_ROWS = 200_000
_FORMULA = r"^'*[=+\-@\t\r]"
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"


def csv_bytes(frame: pl.DataFrame, *, header: bool = True) -> bytes:
    """An apostrophe goes before any text, headings included, that a spreadsheet would run."""
    frame = frame.with_columns(_guarded(pl.col(pl.String)).name.keep())
    frame.columns = pl.select(_guarded(pl.lit(pl.Series(frame.columns)))).to_series().to_list()
    return frame.write_csv(include_header=header).encode()


def csv_pieces(frame: pl.DataFrame) -> Iterator[bytes]:
    """The same in pieces, so that a large table's text is never in memory whole."""
    for start in range(0, max(len(frame), 1), PIECE_ROWS):
        yield csv_bytes(frame.slice(start, PIECE_ROWS), header=not start)


def _guarded(text: pl.Expr) -> pl.Expr:
    formula = text.str.contains(_FORMULA) & ~text.str.contains(_NUMBER)
    return pl.when(formula).then(text.str.replace("^", "'")).otherwise(text)
