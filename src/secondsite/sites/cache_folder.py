"""Keep prepared data between runs, in a folder that only its owner may read.

The data is about patients, so the folder is private and old entries are removed.
"""

import os
import shutil
import time
from pathlib import Path

from secondsite.errors import InputError

UNUSED_SECONDS = 30 * 24 * 3600  # an entry that goes unused for this long is removed


def cache_folder() -> Path:
    if named := os.environ.get("SECONDSITE_CACHE"):
        return Path(named)
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "secondsite"
    except RuntimeError:
        raise InputError(
            "This account has no home folder for the cache. Set SECONDSITE_CACHE to a folder."
        ) from None


def tidy_cache(entries: str) -> None:
    """Create the cache folder, and remove long-unused entries that match the pattern `entries`."""
    cache_folder().mkdir(0o700, parents=True, exist_ok=True)
    for old in cache_folder().glob(entries):
        if time.time() - old.stat().st_mtime > UNUSED_SECONDS:
            shutil.rmtree(old) if old.is_dir() else old.unlink(missing_ok=True)
