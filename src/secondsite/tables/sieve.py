"""Drop the unwanted lines and columns of delimited text before it is parsed into cells.

Most rows of a hospital's largest table have items that nobody asked for. One pass over the bytes
finds each line's item, and checks that the line has all its fields, which polars does not do.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from secondsite.parallel import kernel

PIECE = 2**17  # bytes that are compared at once, so that they stay in the processor's cache
# Multiplied by a single bit, this de Bruijn sequence has that bit's own pattern in its top six.
_DE_BRUIJN = np.uint64(0x03F79D71B4CB0A89)
_PLACE_OF_BIT = np.argsort((_DE_BRUIJN << np.arange(64, dtype=np.uint64)) >> np.uint64(58))
QUOTE, NEWLINE, RETURN = b'"\n\r'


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
    lines: np.ndarray  # the number of each in its file, from 1
    dropped: Counter[str]  # the other lines, by item

    @classmethod
    def joined(cls, parts: Sequence["Sifted"]) -> "Sifted":
        dropped = Counter[str]()
        for part in parts:
            dropped.update(part.dropped)
        lines = np.concatenate([np.empty(0, np.int64), *(part.lines for part in parts)])
        return cls(b"".join(part.text for part in parts), lines, dropped)


def count_of(text: bytes | bytearray, mark: int) -> int:
    """Count a byte, several times as fast as `bytes.count` does for a common one."""
    pieces = _pieces(np.frombuffer(text, np.uint8))
    return sum(int(np.count_nonzero(piece == mark)) for piece in pieces)


@dataclass
class Sieve:
    """Keeps the lines whose field number `item` is wanted, or all lines if that is None."""

    separator: str
    width: int
    item: int | None
    wants: Callable[[str], bool]
    _unwanted: dict[int, str | None] = field(default_factory=dict)  # an item's name, by its hash

    def sift(self, text: bytearray, before: int) -> Sifted | None:
        """Return None unless every line is whole and has `width` fields. `before` counts the
        file's earlier lines."""
        if self.separator == " ":
            return None
        content = np.frombuffer(text, np.uint8)
        marks, item = _marks(content, ord(self.separator)), -1 if self.item is None else self.item
        found = np.empty((5, int(np.bitwise_count(marks).sum()) // self.width + 1), np.int64)
        if (count := _scan(content, marks, ord(self.separator), self.width, item, found)) < 0:
            return None
        starts, lines, hashes, item_starts, item_ends = found[:, :count]
        if self.item is None:
            return Sifted(bytes(text), before + 1 + lines, Counter())
        rows = pl.DataFrame({"hash": hashes}).with_row_index()
        kept, dropped = [], Counter[str]()
        for code, row, length in rows.group_by("hash").agg(pl.first("index"), pl.len()).iter_rows():
            if code not in self._unwanted:
                self._unwanted[code] = self._unwanted_name(text[item_starts[row] : item_ends[row]])
            if (name := self._unwanted[code]) is None:
                kept.append(code)
            else:
                dropped[name] += length
        chosen = rows["hash"].is_in(kept).arg_true().to_numpy()
        ends = np.r_[starts[1:], len(text)][chosen]
        text_kept = _joined(content, starts[chosen], ends).tobytes()
        return Sifted(text_kept, before + 1 + lines[chosen], dropped)

    def _unwanted_name(self, spelled: bytearray) -> str | None:
        """Only the parser knows the encoding and the ways of quoting, so an item that needs either
        is let through."""
        name = spelled.decode(errors="replace").strip().strip('"').strip()
        unsure = not spelled.isascii() or '"' in name or name.startswith("'")
        return None if unsure or self.wants(name) else name


def _pieces(content: np.ndarray) -> Iterator[np.ndarray]:
    return (content[start : start + PIECE] for start in range(0, len(content), PIECE))


def _marks(content: np.ndarray, separator: int) -> np.ndarray:
    """Return a bit for each byte, in words of 64, which is set at a separator, quote or newline."""
    masks = (
        (piece == separator) | (piece == QUOTE) | (piece == NEWLINE) for piece in _pieces(content)
    )
    bits = np.concatenate([np.packbits(mask, bitorder="little") for mask in masks])
    return np.pad(bits, (0, -len(bits) % 8)).view("<u8")


@kernel
def _scan(
    content: np.ndarray, marks: np.ndarray, separator: int, width: int, item: int, found: np.ndarray
) -> int:
    """Write each record's start, line, item's hash, item's start and item's end into the rows of
    `found`. Return the number of records, or −1 if the text is not regular."""
    count = line = first_line = start = field_start = fields = 0
    quoted = False
    for index in range(len(marks)):
        word = marks[index]
        while word:
            rest = word & (word - np.uint64(1))
            at = 64 * index + _PLACE_OF_BIT[((word ^ rest) * _DE_BRUIJN) >> np.uint64(58)]
            word, byte = rest, content[at]
            if byte == QUOTE:
                if not quoted and at != field_start and content[at - 1] != QUOTE:
                    return -1
                after = content[min(at + 1, len(content) - 1)]
                if quoted and after not in (separator, QUOTE, NEWLINE, RETURN):
                    return -1
                quoted = not quoted
                continue
            line += byte == NEWLINE
            if quoted:
                continue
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
                count, fields, start, first_line = count + 1, 0, at + 1, line
    return count if start == len(content) else -1


@kernel
def _joined(content: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    joined, filled = np.empty((ends - starts).sum(), np.uint8), 0
    for index in range(len(starts)):
        line = content[starts[index] : ends[index]]
        target = joined[filled : filled + len(line)]
        for at in range(len(line)):
            target[at] = line[at]
        filled += len(line)
    return joined
