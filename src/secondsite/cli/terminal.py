"""Fit text to a terminal whose encoding lacks some characters, such as cp1252 or ASCII."""

import codecs
import io
import sys

_HANDLER = "secondsite.plain"
_PLAIN = {"–": "-", "—": "-", "−": "-", "×": "x", "±": "+/-", "≥": ">=", "≤": "<=", "…": "..."}
_PLAIN |= {"’": "'", "²": "^2", "τ": "tau"}


def _plain(error: UnicodeError) -> tuple[str, int]:
    """Spell a symbol in ASCII, and give any other character as its escape, such as `\\u5317`."""
    assert isinstance(error, UnicodeEncodeError)
    lacking = error.object[error.start : error.end]
    return "".join(_PLAIN.get(c) or ascii(c)[1:-1] for c in lacking), error.end


codecs.register_error(_HANDLER, _plain)


def accept_any_text() -> None:
    """Make stdout and stderr replace the characters that they cannot encode."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=_HANDLER)


def as_printed(text: str, encoding: str) -> str:
    """Return text as a stream of this encoding will show it, so that its width can be measured."""
    return text.encode(encoding, _HANDLER).decode(encoding)
