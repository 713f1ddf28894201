"""Drop the unwanted lines and columns of delimited text before it is parsed into cells.

Most rows of a hospital's largest table have items that nobody asked for. One pass over the bytes
finds each line's item, and checks that the line has all its fields, which polars does not do.
"""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from secondsite.parallel import kernel

QUOTE, NEWLINE = b'"\n'


@dataclass(frozen=True)
class Wanted:
    """What a reader needs of a table. It may be given more, but never less."""

    columns: Collection[str]  # in lower case; if empty, all of them
    item: str | None = None  # the column by which rows are wanted
    wants: Callable[[str], bool] = bool  # whether rows with this item are
    dropped: Counter[str] = field(default_factory=Counter)  # the rows that were not, by item

    def places(self, header: list[str]) -> list[int]:
        """Return the indices of the wanted columns."""
        names = [name.casefold() for name in header]
        return [at for at, name in enumerate(names) if name in self.columns or not self.columns]


@dataclass(frozen=True)
class Sifted:
    """The lines that passed."""

    text: bytes
    lines: np.ndarray  # the number of each among all the lines, from 0
    dropped: dict[str, int]


def sift(
    text: bytes, separator: str, width: int, item: int | None, wants: Callable[[str], bool]
) -> Sifted | None:
    """Keep the lines whose field number `item` is wanted, or all if that is None.

    Return None unless every line is whole and has `width` fields.
    """
    content = np.frombuffer(text, np.uint8)
    found = np.empty((5, np.count_nonzero(content == NEWLINE) + 1), np.int64)
    count = _scan(content, ord(separator), width, -1 if item is None else item, found)
    if count < 0:
        return None
    starts, lines, hashes, item_starts, item_ends = found[:, :count]
    if item is None:
        return Sifted(text, lines, {})
    rows = pl.DataFrame({"hash": hashes}).with_row_index()
    each = rows.group_by("hash").agg(pl.first("index"), pl.len())
    kept, dropped = [], Counter[str]()
    for code, row, length in each.iter_rows():
        spelled = text[item_starts[row] : item_ends[row]]
        name = spelled.decode(errors="replace").strip().strip('"').strip()
        # Only the parser knows the encoding, and how quotes are written within quotes.
        if not spelled.isascii() or '"' in name or name.startswith("'") or wants(name):
            kept.append(code)
        else:
            dropped[name] += length
    chosen = rows["hash"].is_in(kept).arg_true().to_numpy()
    ends = np.r_[starts[1:], len(text)][chosen]
    return Sifted(_joined(content, starts[chosen], ends).tobytes(), lines[chosen], dropped)


@kernel
def _scan(content: np.ndarray, separator: int, width: int, item: int, found: np.ndarray) -> int:
    """Write each record's start, line, item's hash, item's start and item's end into the rows of
    `found`. Return the number of records, or −1 if the text is not regular."""
    count = line = first_line = start = field_start = fields = at = 0
    size = len(content)
    while at < size:
        byte = content[at]
        if byte == QUOTE:
            if at != field_start and content[at - 1] != QUOTE:
                return -1
            at += 1
            while at < size and content[at] != QUOTE:
                line += content[at] == NEWLINE
                at += 1
        elif byte == separator or byte == NEWLINE:  # noqa: SIM109
            if fields == item:
                code = 0
                for place in range(field_start, at):
                    code = (code ^ content[place]) * 1_099_511_628_211 + 1
                found[2, count], found[3, count], found[4, count] = code, field_start, at
            fields, field_start = fields + 1, at + 1
            if byte == NEWLINE:
                if fields != width:
                    return -1
                found[0, count], found[1, count] = start, first_line
                count, line, fields, start = count + 1, line + 1, 0, at + 1
                first_line = line
        at += 1
    return count if start == size else -1


@kernel
def _joined(content: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    joined, filled = np.empty((ends - starts).sum(), np.uint8), 0
    for index in range(len(starts)):
        for at in range(starts[index], ends[index]):
            joined[filled] = content[at]
            filled += 1
    return joined
