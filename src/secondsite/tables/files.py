"""Read files, folders and zips within the limits on size, and decode text as UTF-8.

Nothing is unpacked to disk.
"""

import gzip
import lzma
import zipfile
import zlib
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from secondsite.errors import InputError
from secondsite.notices import notice

GZIP = b"\x1f\x8b"  # the first bytes of a gzipped file
MAX_MEMBERS = 1_000_000
MAX_BYTES = 4 * 2**30  # unpacked, of one table or of all the files of a site

_ZIP_FAULTS = (
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    OSError,
    RuntimeError,  # an encrypted member, or a compression that Python lacks
    ValueError,
)

# With any further encoding to choose from, a lone ñ or µ in Windows-1252 is often misread.
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_GUESSED = (*_UNICODE, "cp1252")


@dataclass(frozen=True)
class Member:
    """A file in a folder or a zip."""

    name: str  # its path inside, with forward slashes
    size: int
    read: Callable[[], bytes]


def require_exists(path: Path) -> None:
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")


def read_bytes(path: Path) -> bytes:
    """Return a file's content, unpacked if it is gzipped."""
    require_exists(path)
    if not path.is_file():
        raise InputError(f"{path} is not a file. Name the table itself.")
    require_bytes(path, path.stat().st_size)
    content = path.read_bytes()
    if not content.startswith(GZIP):
        return content
    try:
        with gzip.open(path) as packed:
            size = 0
            while block := packed.read(2**24):  # measure first, so that a refusal takes no memory
                require_bytes(path, size := size + len(block))
        return gzip.decompress(content)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise damaged_gzip(path, error) from None


def damaged_gzip(path: Path, error: Exception) -> InputError:
    return InputError(f"{path} is damaged or cut short ({error}). Copy it again.")


@contextmanager
def members(path: Path, suffix: str) -> Iterator[list[Member]]:
    """Yield the files with this suffix at any depth of a folder or zip, except hidden ones."""

    def wanted(name: str) -> bool:
        hidden = any(part.startswith((".", "__MACOSX")) and part != "." for part in name.split("/"))
        return name.lower().endswith(suffix) and not hidden

    if path.is_dir():
        files = {file.relative_to(path).as_posix(): file for file in path.rglob("*")}
        found = [
            Member(name, file.stat().st_size, file.read_bytes)
            for name, file in files.items()
            if wanted(name)
        ]
        yield _within_limits(path, found)
        return
    try:
        archive = zipfile.ZipFile(path)
    except _ZIP_FAULTS as error:
        raise InputError(
            f"{path} is not a whole zip file: it is empty, cut short or unreadable ({error}). "
            "Copy or download it again."
        ) from None
    with archive:
        found = [
            Member(name, info.file_size, partial(_unzip, archive, info))
            for info in archive.infolist()
            if wanted(name := info.filename.replace("\\", "/"))
        ]
        yield _within_limits(path, found)


def _unzip(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> bytes:
    try:
        with archive.open(info) as member:
            # A sized read unpacks no more than the size that was checked against the limits.
            return member.read(info.file_size + 1)
    except _ZIP_FAULTS as error:
        raise InputError(
            f"{archive.filename}: {info.filename} cannot be unpacked ({error}). "
            "Copy the zip again, or create it again without a password."
        ) from None


def _within_limits(path: Path, found: list[Member]) -> list[Member]:
    if len(found) > MAX_MEMBERS:
        raise InputError(
            f"{path} holds {len(found):,} files; the limit is {MAX_MEMBERS:,}. "
            "Split it into several sites."
        )
    require_bytes(path, sum(member.size for member in found))
    return found


def require_bytes(path: Path, size: int) -> None:
    """Refuse data that takes more than `MAX_BYTES` when it is unpacked."""
    if size > MAX_BYTES:
        raise InputError(
            f"{path} holds more than the limit of {MAX_BYTES / 2**30:g} GiB, unpacked. "
            "Split it into several sites."
        )


def require_encoding(encoding: str | None) -> None:
    """Refuse a name that Python has for no encoding of text."""
    try:
        b"text".decode(encoding or "ascii", "replace")
    except (LookupError, ValueError):
        raise InputError(f'The encoding {encoding!r} is unknown. Give one like "cp1250".') from None


def as_utf8(source: str, content: bytes, encoding: str | None = None) -> bytes:
    """Return text in UTF-8, from its declared `encoding` or else from chardet's guess."""
    require_encoding(encoding)
    if (
        encoding
        and content.startswith(BOM_UTF8)
        and BOM_UTF8.decode(encoding, "replace") not in "\ufeff"
    ):
        raise InputError(f"{source} says that it is UTF-8, and not {encoding}. Leave encoding out.")
    if not encoding and content.isascii() and b"\0" not in content:
        return content
    import chardet  # slow to import, and most files are ASCII

    used = (
        encoding
        or chardet.detect(content, max_bytes=len(content), include_encodings=_GUESSED)["encoding"]
    )
    if not used:
        _require_no_nul(source, content)
        raise InputError(f"{source} is not a text table. Save it as CSV, Excel or Parquet.")
    try:
        text = content.decode(used, "strict" if encoding else "replace")
    except UnicodeError as error:
        line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise InputError(
            f"{source}, line {line}: this is not {used}. Check the encoding."
        ) from None
    content = text.removeprefix("\ufeff").encode()
    _require_no_nul(source, content)
    if not encoding and not used.lower().startswith("utf-8"):
        notice(
            f"{Path(source).name} is not UTF-8, and is read as {used}, which is a guess. If its "
            'text looks wrong, set encoding = "cp1250" or the like in site.toml, or give '
            "`encoding`.",
            Path(source).name,
        )
    return content


def _require_no_nul(source: str, content: bytes) -> None:
    if (at := content.find(b"\0")) >= 0:
        line = content.count(b"\n", 0, at) + 1
        raise InputError(
            f"{source}, line {line}: it has a NUL character, so it is damaged or is not a text "
            "table. Save it again as CSV, Excel or Parquet."
        )
