"""Delimited text as people save it: find the encoding, the separator and the header."""

import contextlib
import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice

import polars as pl
from charset_normalizer import from_bytes

from secondsite.errors import InputError

SEPARATORS = ",;\t| "
SAMPLE_ROWS = 200


def parse_delimited(source: str, content: bytes) -> tuple[list[str], pl.DataFrame, int, str]:
    """The header, the cells under it as text, the line of their first row, and the separator."""
    text = decode(source, content)
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if not text.strip():
        raise InputError(f"{source} is empty. Export it again.")
    try:
        return _parse(source, text)
    except (csv.Error, pl.exceptions.PolarsError) as error:
        cause = str(error).splitlines()[0][:100]
        raise InputError(
            f"{source} cannot be read as a table ({cause}). Check its quotes, or export it again."
        ) from None


def header_index(rows: list[list[str]]) -> int:
    """Skip titles: the header is the first row that is over half as full as the fullest."""
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    return next(index for index, count in enumerate(filled) if 2 * count > max(filled))


def decode(source: str, content: bytes) -> str:
    """UTF-8, or else the encoding that fits best."""
    if b"\0" not in content:
        with contextlib.suppress(UnicodeDecodeError):
            return content.decode("utf-8-sig")
        # A lone ° or é is too little for a detector, and is nearly always Windows' Western page.
        if not re.search(rb"[\x80-\xff]{3}", content):
            return content.decode("cp1252", errors="replace")
    best = from_bytes(content).best()
    if best is None or "\0" in str(best):
        raise InputError(f"{source} is not a text table. Save it as CSV, Excel or Parquet.")
    return str(best).removeprefix("\ufeff")


def _records(text: str, separator: str) -> Iterator[list[str]]:
    lines = (line.group() for line in re.finditer(r".*\n|.+", text))
    if separator == " ":
        lines = (line.strip() for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _separator(text: str) -> str:
    """The separator that gives the most rows of one width. A space is the last resort."""

    def regularity(separator: str) -> tuple[bool, float, int]:
        rows = [row for row in islice(_records(text, separator), SAMPLE_ROWS) if row]
        widths = Counter(len(row) for row in rows if len(row) > 1)
        width, count = max(widths.items(), key=lambda item: item[::-1], default=(1, 0))
        return separator != " " and 2 * count > len(rows), count / max(len(rows), 1), width

    return max(SEPARATORS, key=regularity)


def _parse(source: str, text: str) -> tuple[list[str], pl.DataFrame, int, str]:
    separator = _separator(text)
    sample = list(islice(_records(text, separator), SAMPLE_ROWS))
    if not any(cell.strip() for row in sample for cell in row):
        raise InputError(f"{source} has no header in its first {SAMPLE_ROWS} lines. Add one.")
    top = _header_line(sample)
    header = sample[top]
    under = [row for row in sample[top + 1 :] if row]
    if under and separator in " \t" and all(len(row) == len(header) + 1 for row in under):
        # R writes its row names under no heading; other programs end each row with a separator.
        header = ["", *header] if all(row[-1] for row in under) else [*header, ""]
    schema = {str(index): pl.String for index in range(len(header))}

    # Without quotes, counting proves that every row is whole, and polars can take the text as is.
    above = top + 1 + sum(cell.count("\n") for row in sample[: top + 1] for cell in row)
    body = "".join(text.split("\n", above)[above:]).rstrip("\n")
    lines = body.count("\n") + 1
    if separator != " " and '"' not in text and body.count(separator) == lines * (len(header) - 1):
        try:
            cells = pl.read_csv(body.encode(), has_header=False, separator=separator, schema=schema)
            if len(cells) == lines:
                return header, cells, above + 1, separator
        except pl.exceptions.PolarsError:
            pass  # the careful pass names the line

    clean = io.StringIO()
    writer = csv.writer(clean, lineterminator="\n")
    writer.writerow(schema)
    row: list[str] = []
    for line, row in enumerate(_records(body + "\n", separator), above + 1):
        if not any(cell.strip() for cell in row):
            row = [""] * len(header)
        elif len(row) < len(header) or any(row[len(header) :]):
            raise InputError(
                f"{source}, line {line}: {len(row)} fields under a header of {len(header)}. "
                "The file may be cut short, or a separator is out of place; export it again."
            )
        writer.writerow(row[: len(header)])
    if row[-1].endswith("\n") and not body.endswith('"'):
        raise csv.Error("a quote is never closed")
    return header, pl.read_csv(clean.getvalue().encode(), schema=schema), above + 1, separator


def _header_line(sample: list[list[str]]) -> int:
    """Like `header_index`, but a title line of many words is told by its width as well."""
    width = Counter(len(row) for row in reversed(sample) if row).most_common(1)[0][0]
    plausible = [row if len(row) >= width - 1 and not _is_comment(row) else [] for row in sample]
    return header_index(plausible if any(map(any, plausible)) else sample)


def _is_comment(row: list[str]) -> bool:
    return bool(row) and (row[0].startswith("# ") or row[0].lower().startswith("sep="))
