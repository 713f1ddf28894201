"""CSV that is safe to open in a spreadsheet: text that looks like a formula stays text."""

import polars as pl

_FORMULA = r"^'*[=+\-@\t\r]"
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"


def csv_bytes(frame: pl.DataFrame, *, header: bool = True) -> bytes:
    """An apostrophe goes before any text, headings included, that a spreadsheet would run."""
    frame = frame.with_columns(_guarded(pl.col(pl.String)).name.keep())
    frame.columns = pl.select(_guarded(pl.lit(pl.Series(frame.columns)))).to_series().to_list()
    return frame.write_csv(include_header=header).encode()


def _guarded(text: pl.Expr) -> pl.Expr:
    formula = text.str.contains(_FORMULA) & ~text.str.contains(_NUMBER)
    return pl.when(formula).then(text.str.replace("^", "'")).otherwise(text)
