"""Fetch the PhysioNet/CinC Challenge 2019 training sets. A second call resumes the first.

The files are asked for by their numbers, because the publisher's listing of so large a folder has
been reported to be cut short.
"""

import hashlib
import http.client
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

from secondsite.errors import InputError
from secondsite.notices import notice
from secondsite.progress import progress

CONNECTIONS = 8
ATTEMPTS = 4
PAUSE_SECONDS = 0.5  # before the second attempt; it doubles after each
TIMEOUT_SECONDS = 60
MAX_RESPONSE_BYTES = 32 * 2**20
SOURCE = "https://physionet.org/files/challenge-2019/1.0.0/training/"


@dataclass(frozen=True)
class TrainingSet:
    """One hospital's set, with the number of its files and their expected hash."""

    name: str
    numbers: range  # those of its stays, with a few between them that no stay has
    files: int
    sha256: str  # of the files joined in name order


SETS = (
    TrainingSet(
        "training_setA",
        range(1, 20_644),
        20_336,
        "8650920bb1779d4e85ffb6ddd415cfb6b124c7368b88c098a46c6b4b15cce6bc",
    ),
    TrainingSet(
        "training_setB",
        range(100_001, 120_001),
        20_000,
        "0077c753f3f69e2ff238043c92e7b58f910f7b6141d24083d3dd97df1e737dca",
    ),
)


class _Failed(Exception):
    """A transfer failed."""


def download_set(wanted: TrainingSet, parent: Path) -> Path:
    """Fetch one set. Its folder gets its final name only when every file is there."""
    final, partial = parent / wanted.name, parent / f".{wanted.name}.partial"
    folder = final if final.exists() else partial
    present = {file.name for file in folder.glob("p*.psv") if file.stat().st_size}
    if len(present) != wanted.files:
        names = [f"p{number:06}.psv" for number in wanted.numbers]
        folder.mkdir(parents=True, exist_ok=True)
        _fetch_all(wanted, [name for name in names if name not in present], folder)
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


def _fetch_all(wanted: TrainingSet, files: list[str], folder: Path) -> None:
    """Fetch files on several connections. Each gets its name only when it is whole."""

    def fetch(file: str) -> bool:
        if content := fetch_stay(f"{SOURCE}{wanted.name}/{file}"):
            temporary = folder / f".{file}.partial"
            temporary.write_bytes(content)
            temporary.replace(folder / file)
        return bool(content)

    pool, absent = ThreadPoolExecutor(CONNECTIONS), 0
    try:
        with progress(f"Downloading {wanted.name}", len(files)) as advance:
            for found in pool.map(fetch, files):
                advance(1)
                absent += not found
                if absent > len(wanted.numbers) - wanted.files:
                    raise InputError(
                        f"{SOURCE}{wanted.name}/ lacks some of the {wanted.files:,} files that are "
                        "expected. Check whether the set has moved, or run the command again later."
                    )
    except _Failed as fault:
        raise InputError(
            f"A transfer keeps failing ({fault}). Run the command again to carry on from here."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def fetch_stay(url: str) -> bytes | None:
    """Return the whole file of one stay, or None if the publisher has no such stay.

    urllib3's `Retry` does not look at the content, so it accepts two of the four broken transfers
    in benchmarks/retries.py.
    """
    for attempt in range(ATTEMPTS):
        time.sleep(attempt and PAUSE_SECONDS * 2 ** (attempt - 1))
        try:
            with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response:
                content = response.read(MAX_RESPONSE_BYTES)
                whole = not response.length and len(content) < MAX_RESPONSE_BYTES
            if whole and _is_whole_stay(content):
                return content
            fault = "the response was cut short, or is another file"
        except urllib.error.HTTPError as error:
            error.close()
            if error.code == HTTPStatus.NOT_FOUND:
                return None
            fault = str(error)
        except (OSError, http.client.HTTPException) as error:
            fault = str(error)
    raise _Failed(f"{url}: {fault}")


def _is_whole_stay(content: bytes) -> bool:
    """Return whether a response is a complete `.psv` file, and not a login page or part of one."""
    lines = content.splitlines()
    regular = len({line.count(b"|") for line in lines}) == 1
    return len(lines) > 1 and b"ICULOS" in lines[0] and regular and not lines[-1].endswith(b"|")
