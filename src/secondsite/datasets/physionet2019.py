"""Fetch the PhysioNet/CinC Challenge 2019 training sets. A second call resumes the first."""

import hashlib
import http.client
import re
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlencode
from xml.sax.saxutils import unescape

from secondsite.errors import InputError
from secondsite.notices import notice
from secondsite.progress import progress

CONNECTIONS = 8
ATTEMPTS = 4
PAUSE_SECONDS = 0.5  # before the second attempt; it doubles after each
TIMEOUT_SECONDS = 60
MAX_RESPONSE_BYTES = 32 * 2**20
MAX_LISTING_PAGES = 100

_STAY_FILE = re.compile(r"\bp\d{6}\.psv(?=[\"'<])")

T = TypeVar("T")


@dataclass
class Servers:
    """Where the sets are: the publisher's web folder, and its mirror in an S3 bucket."""

    folder: str
    bucket: str
    prefix: str
    mirror_first: bool = False  # it changes when one of the two stands in for the other


@dataclass(frozen=True)
class TrainingSet:
    """One hospital's set, with the number of its files and their expected hash."""

    name: str
    files: int
    sha256: str  # of the files joined in name order


SOURCE = Servers(
    "https://physionet.org/files/challenge-2019/1.0.0/training/",
    "https://physionet-open.s3.amazonaws.com/",
    "challenge-2019/1.0.0/training/",
)
SETS = (
    TrainingSet(
        "training_setA", 20_336, "8650920bb1779d4e85ffb6ddd415cfb6b124c7368b88c098a46c6b4b15cce6bc"
    ),
    TrainingSet(
        "training_setB", 20_000, "0077c753f3f69e2ff238043c92e7b58f910f7b6141d24083d3dd97df1e737dca"
    ),
)


class _Failed(Exception):
    """A transfer failed."""


def download_set(source: Servers, wanted: TrainingSet, parent: Path) -> Path:
    """Fetch one set. Its folder gets its final name only when every file is there."""
    final, partial = parent / wanted.name, parent / f".{wanted.name}.partial"
    folder = final if final.exists() else partial
    present = {file.name for file in folder.glob("p*.psv") if file.stat().st_size}
    if len(present) != wanted.files:
        names = _listing(source, wanted)
        folder.mkdir(parents=True, exist_ok=True)
        _fetch_all(source, wanted.name, sorted(names - present), folder)
    files = sorted(folder.glob("p*.psv"))
    if len(files) != wanted.files:
        raise InputError(
            f"{folder} holds {len(files):,} files where {wanted.files:,} are expected. "
            "Move the others away, and run the command again."
        )
    digest = hashlib.sha256()
    for file in files:
        digest.update(file.read_bytes())
    if digest.hexdigest() != wanted.sha256:
        notice(
            f"{wanted.name} has the SHA-256 {digest.hexdigest()}, not the {wanted.sha256} of the "
            "copy that secondsite was measured on. Its results may differ from those in the docs."
        )
    return folder.rename(final)


def _listing(source: Servers, wanted: TrainingSet) -> set[str]:
    """Return the names of a set's files.

    The publisher's listing is sometimes cut short, and the mirror's then completes it.
    """
    names: set[str] = set()

    def complete(mirror: bool) -> set[str]:
        names.update((_bucket_listing if mirror else _web_listing)(source, wanted.name))
        if len(names) != wanted.files:
            raise _Failed("the listing is not the expected one")
        return names

    try:
        return _from_either(source, complete)
    except _Failed as fault:
        raise InputError(
            f"The servers list {len(names):,} files of {wanted.name} where {wanted.files:,} are "
            f"expected ({fault}). Check the connection, and run the command again later."
        ) from None


def _web_listing(source: Servers, name: str) -> set[str]:
    return set(_STAY_FILE.findall(_get(f"{source.folder}{name}/").decode(errors="replace")))


def _bucket_listing(source: Servers, name: str) -> set[str]:
    names: set[str] = set()
    query = {"list-type": "2", "prefix": f"{source.prefix}{name}/"}
    for _ in range(MAX_LISTING_PAGES):
        page = _get(f"{source.bucket}?{urlencode(query)}").decode(errors="replace")
        names.update(_STAY_FILE.findall(page))
        token = re.search(r"<NextContinuationToken>([^<]+)<", page)
        if not token:
            break
        query["continuation-token"] = unescape(token[1])
    return names


def _fetch_all(source: Servers, name: str, files: list[str], folder: Path) -> None:
    """Fetch files on several connections. Each gets its name only when it is whole."""

    def fetch(file: str) -> None:
        temporary = folder / f".{file}.partial"
        temporary.write_bytes(_stay(source, f"{name}/{file}"))
        temporary.replace(folder / file)

    pool = ThreadPoolExecutor(CONNECTIONS)
    try:
        with progress(f"Downloading {name}", len(files)) as advance:
            for _ in pool.map(fetch, files):
                advance(1)
    except _Failed as fault:
        raise InputError(
            f"A transfer keeps failing ({fault}). Run the command again to carry on from here."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _stay(source: Servers, path: str) -> bytes:
    """Fetch the whole file of one stay."""

    def whole(mirror: bool) -> bytes:
        url = (source.bucket + source.prefix if mirror else source.folder) + path
        if not _is_whole_stay(content := _get(url)):
            raise _Failed(f"{url}: the response was cut short, or is another file")
        return content

    return _from_either(source, whole)


def _from_either(source: Servers, transfer: Callable[[bool], T]) -> T:
    """Try a transfer at the two servers in turn, telling it each time whether to use the mirror.

    A server that stands in for the other is asked first from then on, so a dead one is waited for
    only once. urllib3's `Retry` cannot replace this loop. It does not switch to the mirror, and it
    does not look at the content, so it accepts two of the four broken transfers in
    benchmarks/retries.py.
    """
    first, faults = source.mirror_first, []
    for attempt, mirror in zip(range(ATTEMPTS), cycle([first, not first])):
        time.sleep(attempt and PAUSE_SECONDS * 2 ** (attempt - 1))
        try:
            result = transfer(mirror)
        except _Failed as fault:
            faults.append(str(fault))
            continue
        if mirror != first:
            source.mirror_first = mirror
        return result
    raise _Failed("; ".join(dict.fromkeys(faults)))


def _get(url: str) -> bytes:
    """Make one request, and return the whole response."""
    try:
        with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response:
            content = response.read(MAX_RESPONSE_BYTES)
            if response.length or len(content) >= MAX_RESPONSE_BYTES:
                raise _Failed(f"{url}: the response was cut short")
            return content
    except (OSError, http.client.HTTPException) as error:
        if isinstance(error, urllib.error.HTTPError):
            error.close()
        raise _Failed(f"{url}: {error}") from None


def _is_whole_stay(content: bytes) -> bool:
    """Return whether a response is a complete `.psv` file, and not a login page or part of one."""
    lines = content.splitlines()
    regular = len({line.count(b"|") for line in lines}) == 1
    return len(lines) > 1 and b"ICULOS" in lines[0] and regular and not lines[-1].endswith(b"|")
