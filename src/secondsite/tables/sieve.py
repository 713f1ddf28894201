"""Drop the unwanted lines and columns of delimited text before it is parsed into cells.

Most rows of a hospital's largest table have items that nobody asked for. One pass over the bytes
finds each line's item, and checks that the line has all its fields, which polars does not do.
benchmarks/raw_tables.py compares it with DuckDB, which was slower, and with polars, which needed
several times the memory.
"""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import numpy as np

from secondsite.parallel import kernel

PIECE = 2**17  # bytes that are compared at once, so that they stay in the processor's cache
# Multiplied by a single bit, this de Bruijn sequence has that bit's own pattern in its top six.
_DE_BRUIJN = np.uint64(0x03F79D71B4CB0A89)
_PLACE_OF_BIT = np.argsort((_DE_BRUIJN << np.arange(64, dtype=np.uint64)) >> np.uint64(58))
_GATHER = np.uint64(0x0102040810204080)  # a product with it packs eight flags into its top byte
SLOTS, _SPREAD = 2**16, 0x2545F4914F6CDD1D  # a hash times this odd number gives its slot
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


def count_of(text: bytes | bytearray, mark: int) -> int:
    """Count a byte, several times as fast as `bytes.count` does for a common one."""
    content = np.frombuffer(text, np.uint8)
    pieces = (content[start : start + PIECE] for start in range(0, len(content), PIECE))
    return sum(int(np.count_nonzero(piece == mark)) for piece in pieces)


class Sieve:
    """Keeps the lines whose field number `item` is wanted, or all lines if that is None.

    Each item gets a slot in a hash table. Slot 0 lets through those for which there is no room.
    """

    def __init__(
        self, separator: str, width: int, item: int | None, wants: Callable[[str], bool]
    ) -> None:
        self.separator, self.width, self.wants = ord(separator), width, wants
        self.item = -1 if item is None else item
        self.waiting_bytes = 0
        self._texts: list[np.ndarray] = []
        self._lines: list[np.ndarray] = []
        self._hashes, self._dropped = np.zeros((2, SLOTS), np.int64)
        self._spans = np.zeros((SLOTS, 2), np.int64)  # where each item was first seen in its block
        self._added = np.zeros(SLOTS // 2 + 1, np.int64)  # how many slots are in use, and which
        self._judged = 0
        self._wanted = np.ones(SLOTS, bool)
        self._unwanted: dict[int, str] = {}  # an item's name, by its slot

    def sift(self, text: bytearray, before: int) -> int | None:
        """Keep the wanted lines, and return the number of all lines. Keep none and return None
        unless every line is whole and has `width` fields. `before` counts the earlier lines."""
        if self.separator == ord(" "):
            return None
        content = np.frombuffer(text, np.uint8)
        found = np.empty((len(text) // self.width + 2, 3), np.int32)
        form, slots = (self.separator, self.width, self.item), (self._hashes, self._spans)
        count = _scan(content, _marks(content, self.separator), *form, *slots, self._added, found)
        for slot in self._added[1 + self._judged : 1 + self._added[0]].tolist():
            if (name := self._unwanted_name(text[slice(*self._spans[slot])])) is not None:
                self._wanted[slot], self._unwanted[slot] = False, name
        self._judged = int(self._added[0])
        if count < 0:
            return None
        kept, lines = _wanted_lines(content, found[: count + 1], self._wanted, self._dropped)
        self._texts.append(kept)
        self._lines.append(before + 1 + lines)
        self.waiting_bytes += len(kept)
        return int(found[count, 1])

    def take(self) -> Sifted:
        """Return the lines that have passed since the last call."""
        dropped = Counter[str]()
        for slot in np.flatnonzero(self._dropped).tolist():
            dropped[self._unwanted[slot]] += int(self._dropped[slot])
        lines = np.concatenate([np.empty(0, np.int64), *self._lines])
        sifted = Sifted(b"".join(text.data for text in self._texts), lines, dropped)
        self._texts, self._lines, self.waiting_bytes, self._dropped[:] = [], [], 0, 0
        return sifted

    def _unwanted_name(self, spelled: bytearray) -> str | None:
        """Only the parser knows the encoding and the ways of quoting, so an item that needs either
        is let through."""
        name = spelled.decode(errors="replace").strip().strip('"').strip()
        unsure = not spelled.isascii() or '"' in name or name.startswith("'")
        return None if unsure or self.wants(name) else name


@kernel
def _marks(content: np.ndarray, separator: int) -> np.ndarray:
    """Return a bit for each byte, in words of 64, which is set at a separator, quote or newline.

    The inner loops are plain enough for the compiler to work on many bytes at once.
    """
    bits, flags = np.zeros((len(content) + 63) // 64 * 8, np.uint8), np.empty(4096, np.uint8)
    eights, mark = flags.view(np.uint64), np.uint8(separator)
    for start in range(0, len(content), len(flags)):
        piece, packed = content[start : start + len(flags)], bits[start // 8 :]
        for at in range(len(piece)):
            flags[at] = (piece[at] == mark) | (piece[at] == QUOTE) | (piece[at] == NEWLINE)
        flags[len(piece) :] = 0
        for at in range((len(piece) + 7) // 8):
            packed[at] = (eights[at] * _GATHER) >> np.uint64(56)
    return bits.view(np.uint64)


@kernel
def _scan(
    content: np.ndarray,
    marks: np.ndarray,
    separator: int,
    width: int,
    item: int,
    hashes: np.ndarray,
    spans: np.ndarray,
    added: np.ndarray,
    found: np.ndarray,
) -> int:
    """Write each record's start, line and item's slot into a row of `found`, and the start and
    line of the text's end into one more. Return the number of records, or −1 if the text is not
    regular. A new item is entered in `hashes`, `spans` and `added`."""
    count = line = field_start = fields = slot = 0
    quoted, found[0] = False, 0
    for index in range(len(marks)):
        word = marks[index]
        while word:
            rest = word & (word - np.uint64(1))
            at = 64 * index + _PLACE_OF_BIT[((word ^ rest) * _DE_BRUIJN) >> np.uint64(58)]
            word, byte = rest, content[np.uint64(at)]
            if byte == QUOTE:
                if not quoted and at != field_start and content[at - 1] != QUOTE:
                    return -1
                after = content[min(at + 1, len(content) - 1)]
                if quoted and after not in (separator, QUOTE, NEWLINE, RETURN):
                    return -1
                quoted = not quoted
                continue
            if quoted:
                line += byte == NEWLINE
                continue
            if fields == item:
                code = 1
                for place in range(field_start, at):
                    code = (code ^ content[np.uint64(place)]) * 1_099_511_628_211 + 1
                slot = (code * _SPREAD >> 40) & (SLOTS - 1) or 1
                while hashes[slot] != code and hashes[slot]:
                    slot = (slot + 1) & (SLOTS - 1) or 1
                if not hashes[slot]:
                    if code and added[0] + 1 < len(added):
                        added[0] += 1
                        added[added[0]], hashes[slot] = slot, code
                        spans[slot, 0], spans[slot, 1] = field_start, at
                    else:
                        slot = 0
            fields, field_start = fields + 1, at + 1
            if byte == NEWLINE:
                if fields != width:
                    return -1
                found[count, 2] = slot
                count, fields, line = count + 1, 0, line + 1
                found[count, 0], found[count, 1] = at + 1, line
    return count if found[count, 0] == len(content) else -1


@kernel
def _wanted_lines(
    content: np.ndarray, found: np.ndarray, wanted: np.ndarray, dropped: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the text and the lines of the wanted records, and count the others in `dropped`."""
    rows, count, size = np.empty(len(found), np.int64), 0, 0
    for row in range(len(found) - 1):
        keep, rows[count] = wanted[found[row, 2]], row
        dropped[found[row, 2]] += not keep
        count, size = count + keep, size + keep * (found[row + 1, 0] - found[row, 0])
    text, lines, filled = np.empty(size, np.uint8), np.empty(count, np.int64), 0
    for index, row in enumerate(rows[:count]):
        record, target = content[found[row, 0] : found[row + 1, 0]], text[filled:]
        for at in range(len(record)):
            target[at] = record[at]
        lines[index], filled = found[row, 1], filled + len(record)
    return text, lines
