"""Tell a table's header from the titles and comments above it, and from the rows of data."""

import re
from collections import Counter
from collections.abc import Sequence

from secondsite.tables.numbers import NO_NUMBER

COMMENT_MARKS = ("#", "//", "%", "!", "*")
MOST_COLUMNS = 100  # that are looked at to judge a row
_NUMBER = re.compile(r"[<>≤≥=]*\s*[-+−]?[\d.,]*\d[\d.,' ]*(e[-+]?\d+)?\s*[%+]?", re.I)

Row = Sequence[str]


def is_comment(row: Row) -> bool:
    """Return whether a row starts as a comment does. A header or a row of data may do so too."""
    return bool(row) and row[0].lstrip().startswith(COMMENT_MARKS)


def header_index(rows: Sequence[Row]) -> int:
    """Find the header below any titles: it is the first row over half as full as the fullest.

    A comment is the header only if the rows that follow it are data.
    """
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    plain = [count for count, row in zip(filled, rows, strict=True) if not is_comment(row)]
    # With hardly a plain row, the data too starts as comments do, and any real ones are above it.
    most = max(plain if sum(count > 1 for count in plain) > 1 else [*filter(None, filled)][-20:])
    full = [index for index, count in enumerate(filled) if 2 * count > most]
    marked = next((n for n, index in enumerate(full) if not is_comment(rows[index])), len(full))

    def is_data(n: int) -> bool:
        others = full[n + 1 : n + 101] or full[max(1, n - 100) : n]
        usual, unusual = likeness(rows[full[n]], [rows[index] for index in others])
        return usual > unusual

    if not marked or (marked < len(full) - 1 and not is_data(marked)):
        return full[marked]
    return full[next((n - 1 for n in range(1, len(full)) if n > marked or is_data(n)), 0)]


def likeness(row: Row, others: Sequence[Row]) -> tuple[int, int]:
    """Count a row's cells that are like those of the `others` in their column, and those that are
    unlike them. A column of free text counts for neither."""
    usual = unusual = 0
    for at, cell in enumerate(row[:MOST_COLUMNS]):
        if not (mine := shape(cell)):
            continue
        shapes = Counter(filter(None, (shape(other[at]) for other in others if at < len(other))))
        if mine == "9" or shapes[mine]:
            usual += 1
        elif shapes and (2 * len(shapes) <= shapes.total() or set(shapes) == {"9"}):
            unusual += 1
    return usual, unusual


def shape(cell: str) -> str:
    """Return "9" for any number, a pattern such as "a-9" for an id or a date, a word as it is, and
    "" for a missing value."""
    if (text := cell.strip().lower()) in NO_NUMBER:
        return ""
    if _NUMBER.fullmatch(text):
        return "9"
    coded = re.sub(r"\d+", "9", text)
    return text if coded == text else re.sub(r"[^\W\d]+", "a", coded)
