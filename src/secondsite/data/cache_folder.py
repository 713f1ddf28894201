"""Where prepared data is kept between runs. It is about patients, so only its owner may read it."""

import os
import shutil
import time
from pathlib import Path

UNUSED_SECONDS = 30 * 24 * 3600  # after which an entry is removed


def cache_folder() -> Path:
    if named := os.environ.get("SECONDSITE_CACHE"):
        return Path(named)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "secondsite"


def tidy_cache(entries: str) -> None:
    """Make the folder, and remove those of the `entries`, a pattern, that have long lain unused."""
    cache_folder().mkdir(0o700, parents=True, exist_ok=True)
    for old in cache_folder().glob(entries):
        if time.time() - old.stat().st_mtime > UNUSED_SECONDS:
            shutil.rmtree(old) if old.is_dir() else old.unlink(missing_ok=True)
