"""Turn a text file's bytes into UTF-8."""

from pathlib import Path

from secondsite.errors import InputError
from secondsite.notices import notice

# With any further encoding to choose from, a lone ñ or µ in Windows-1252 is often misread.
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_GUESSED = (*_UNICODE, "cp1252")


def as_utf8(source: str, content: bytes, encoding: str | None = None) -> bytes:
    """Return text in UTF-8, from its declared `encoding` or else from chardet's guess."""
    if not encoding and content.isascii() and b"\0" not in content:
        return content
    import chardet  # slow to import, and most files are ASCII

    used = (
        encoding
        or chardet.detect(content, max_bytes=len(content), include_encodings=_GUESSED)["encoding"]
    )
    try:
        text = content.decode(used or "latin-1", "strict" if encoding else "replace")
    except UnicodeError as error:
        line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise InputError(
            f"{source}, line {line}: this is not {used}. Check the encoding."
        ) from None
    except (LookupError, ValueError):
        raise InputError(f'The encoding {used!r} is unknown. Give one like "cp1250".') from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(
            f"{source}, line {line}: it has a NUL character, so it is damaged or is not a text "
            "table. Save it again as CSV, Excel or Parquet."
        )
    if not used:
        raise InputError(f"{source} is not a text table. Save it as CSV, Excel or Parquet.")
    if not encoding and not used.lower().startswith("utf-8"):
        notice(
            f"{Path(source).name} is not UTF-8, and is read as {used}, which is a guess. If its "
            'text looks wrong, set encoding = "cp1250" or the like in site.toml, or `encoding`.',
            Path(source).name,
        )
    return text.removeprefix("\ufeff").encode()
