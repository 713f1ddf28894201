"""Read delimited text as people save it, by finding its separator and its header."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

import polars as pl

from secondsite.errors import InputError
from secondsite.tables.files import as_utf8
from secondsite.tables.headings import COMMENT_MARKS, header_index, is_comment

SEPARATORS = ",;\t| "
SAMPLE_ROWS, SAMPLE_BYTES = 200, 2**22
_COMMENTS = re.compile(rf"(?:(?:(?:{'|'.join(map(re.escape, COMMENT_MARKS))}).*|\r?)\n){{0,2000}}")


@dataclass(frozen=True)
class Delimited:
    """The cells of a text file, with what is needed to report its faults by line."""

    header: list[str]
    cells: pl.DataFrame  # text, with a row for each line under the header
    first_line: int
    ragged: list[tuple[int, int]]  # each line with the wrong number of fields, and that number
    ends_mid_line: bool
    has_apostrophes: bool
    separator: str


def parse_delimited(source: str, content: bytes, encoding: str | None = None) -> Delimited:
    """Parse a file's bytes. A clean file goes to polars as it is, so a large one is not copied."""
    content = as_utf8(source, content, encoding)
    if b"\r" in content and content.count(b"\r") != content.count(b"\r\n"):
        content = re.sub(rb"\r+\n?", b"\n", content)
    if not content or content.isspace():
        raise InputError(f"{source} is empty. Export it again.")
    try:
        return _parse(source, content)
    except (csv.Error, pl.exceptions.PolarsError) as error:
        cause = str(error).splitlines()[0][:100]
        raise InputError(
            f"{source} cannot be read as a table ({cause}). Check its quotes, or export it again."
        ) from None


def parse_headless(
    source: str, content: bytes, header: Sequence[str], skip: int, encoding: str | None
) -> Delimited:
    """Parse a file from the line after `skip`, and give its first columns the names in `header`."""
    body = "\n".join(as_utf8(source, content, encoding).decode().splitlines()[skip:]) + "\n"
    separator = _separator(body[:SAMPLE_BYTES])
    width = max(map(len, islice(_records(body, separator), SAMPLE_ROWS)))
    names = separator.join(f"c{index}" for index in range(max(width, len(header))))
    found = parse_delimited(source, f"{names}\n{body}".encode())
    ragged = [(line + skip - 1, fields) for line, fields in found.ragged]
    cells = found.cells[:, : len(header)]
    return replace(found, header=list(header), cells=cells, first_line=skip + 1, ragged=ragged)


def first_line(text: str) -> str:
    """Return the first line of any file's text or, if that is a comment, the header."""
    if is_comment([text]):
        with suppress(csv.Error):
            sample = _sample(text)[1]
            return ",".join(sample[_header_line(sample)])
    return text.partition("\n")[0]


def _records(text: str, separator: str) -> Iterator[list[str]]:
    lines = (line.group() for line in re.finditer(r".*\n|.+", text))
    if separator == " ":
        lines = (line.strip() for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _separator(text: str) -> str:
    """Return the separator that gives the most rows of one width. A space is the last resort."""

    def regularity(separator: str) -> tuple[bool, float, int]:
        rows = [row for row in islice(_records(text, separator), SAMPLE_ROWS) if row]
        widths = Counter(len(row) for row in rows if len(row) > 1)
        width, count = max(widths.items(), key=lambda item: item[::-1], default=(1, 0))
        return separator != " " and 2 * count > len(rows), count / max(len(rows), 1), width

    return max(SEPARATORS, key=regularity)


def _parse(source: str, content: bytes) -> Delimited:
    """Find the separator and the header from the first lines, and then read the cells."""
    text = content[:SAMPLE_BYTES].decode(errors="ignore")
    separator, sample = _sample(text)
    if not any(cell.strip() for row in sample for cell in row):
        raise InputError(f"{source} has no header in its first {SAMPLE_ROWS} lines. Add one.")
    top = _header_line(sample)
    header = sample[top]
    under = [row for row in sample[top + 1 :] if row]
    if under and separator in " \t" and all(len(row) == len(header) + 1 for row in under):
        # R writes its row names under no heading; other programs end each row with a separator.
        header = ["", *header] if all(row[-1] for row in under) else [*header, ""]
    above = top + 1 + sum(cell.count("\n") for row in sample[: top + 1] for cell in row)
    start = len("".join(line + "\n" for line in text.split("\n", above)[:above]).encode())
    schema = {str(index): pl.String for index in range(len(header))}
    ragged: list[tuple[int, int]] = []
    cells = _read_with_polars(content, start, above, separator, schema)
    if cells is None:
        cells, ragged = _read_line_by_line(content[start:].decode(), above, separator, schema)
    unended = not content.endswith(b"\n")
    return Delimited(header, cells, above + 1, ragged, unended, b"'" in content, separator)


def _read_with_polars(
    content: bytes, start: int, above: int, separator: str, schema: dict
) -> pl.DataFrame | None:
    """Return the cells, or None unless it is certain that every line has all its fields.

    That must be checked here, because polars fills up a short line without a warning.
    """
    mark = separator.encode()
    if separator == " " or (
        b'"' in content and (mark + b' "' in content or content.count(b'"') % 2)
    ):
        return None
    try:
        cells = pl.read_csv(
            content, has_header=False, separator=separator, schema=schema, skip_lines=above
        )
    except pl.exceptions.PolarsError:
        return None
    if len(cells) != content.count(b"\n", start) + (not content.endswith(b"\n")):
        return None
    if not cells.get_columns()[-1].has_nulls():
        return cells
    return cells if content.count(mark, start) == len(cells) * (len(schema) - 1) else None


def _read_line_by_line(
    body: str, above: int, separator: str, schema: dict
) -> tuple[pl.DataFrame, list[tuple[int, int]]]:
    """Return the cells, and the lines with the wrong number of fields, which are left empty."""
    width, body, clean, ragged = len(schema), body.rstrip("\r\n"), io.StringIO(), []
    writer = csv.writer(clean, lineterminator="\n")
    writer.writerow(schema)
    for line, row in enumerate(_records(body + "\n", separator), above + 1):
        if row and row[-1].endswith("\n") and not body.endswith('"') and body.count('"') % 2:
            raise csv.Error("a quote is never closed")
        if (whole := any(map(str.strip, row))) and (len(row) < width or any(row[width:])):
            ragged.append((line, len(row)))
            whole = False
        writer.writerow(row[:width] if whole else [""] * width)
    return pl.read_csv(clean.getvalue().encode(), schema=schema), ragged


def _sample(text: str) -> tuple[str, list[list[str]]]:
    """Return the separator and the first rows. Comments above the rest say nothing of the
    separator, and each is parsed alone, since it may open a quote that it never closes."""
    comments = re.findall(r".*\n", _COMMENTS.match(text)[0])  # type: ignore[index]
    rest = text[sum(map(len, comments)) :]
    last = "".join(comments[-20:]) + rest[: 2**16]  # where the data too starts with such a mark
    separator = _separator(rest if rest.count("\n", 0, 2**16) > 2 else last)
    above = [next(_records(line[:-1].rstrip("\r"), separator), []) for line in comments]
    return separator, [*above, *islice(_records(rest, separator), SAMPLE_ROWS)]


def _header_line(sample: list[list[str]]) -> int:
    """Find the header as `header_index` does, but skip lines with too few fields."""
    rows = [row for row in reversed(sample) if row]
    plain = [row for row in rows if not is_comment(row)]
    width = Counter(map(len, plain if len(plain) > 1 else rows[:20])).most_common(1)[0][0]
    plausible = [
        row if len(row) >= width - 1 and not _names_separator(row) else [] for row in sample
    ]
    return header_index(
        plausible if any(cell.strip() for row in plausible for cell in row) else sample
    )


def _names_separator(row: list[str]) -> bool:
    return bool(row) and row[0].lower().startswith("sep=")
