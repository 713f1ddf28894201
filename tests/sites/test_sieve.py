"""The sieve, which drops a large table's unwanted lines before they are parsed."""

import csv
import io
from collections import Counter

import numpy as np
import pytest

from secondsite.tables.sieve import SLOTS, Sieve


@pytest.mark.parametrize("items", [7, 3 * SLOTS])
def test_each_line_is_let_through_or_counted(items):
    """The second case has more items than the sieve has room for."""
    rng, text = np.random.default_rng(0), io.StringIO()
    notes = rng.choice(["", "a;b", 'say "x"', "two\nlines", "é"], 50_000)
    rows = [[note, str(rng.integers(items)), str(at)] for at, note in enumerate(notes)]
    csv.writer(text, delimiter=";", lineterminator="\n").writerows(rows)
    sieve, content = Sieve(";", 3, 1, lambda item: item.endswith("1")), text.getvalue().encode()
    assert sieve.sift(bytearray(content + b"one field too few;2\n"), 0) is None
    assert sieve.sift(bytearray(content), 10) == content.count(b"\n")
    sifted = sieve.take()
    passed = list(csv.reader(io.StringIO(sifted.text.decode()), delimiter=";"))
    assert [row for row in passed if row[1][-1] == "1"] == [r for r in rows if r[1][-1] == "1"]
    assert Counter(row[1] for row in passed) + sifted.dropped == Counter(row[1] for row in rows)
    assert sifted.dropped.total() > len(rows) / 2
    lines = 11 + np.arange(len(rows)) + np.r_[0, np.cumsum(notes == "two\nlines")[:-1]]
    np.testing.assert_array_equal(sifted.lines, lines[[int(row[2]) for row in passed]])
    assert not sieve.take().dropped
