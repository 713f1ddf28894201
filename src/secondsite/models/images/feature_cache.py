"""Keep each image's features on disk between runs.

There is one SQLite file for each key, which identifies the weights and the preprocessing. Within
that file, an entry is named by the hash of the image's content.
"""

import contextlib
import sqlite3
import zlib
from typing import Self

from secondsite.data.cache_folder import cache_folder, tidy_cache
from secondsite.notices import notice


class FeatureCache:
    """One cache file, opened in a `with` block.

    If the file is damaged or cannot be written, the user gets a notice and the features are
    computed again, so a result never depends on the cache.
    """

    def __init__(self, key: str) -> None:
        self._path = cache_folder() / f"features-{key}.sqlite"
        self._database: sqlite3.Connection | None = None

    def __enter__(self) -> Self:
        try:
            tidy_cache("features-*.sqlite")
            self._path.touch()
            self._database = sqlite3.connect(self._path, timeout=30)
            self._database.execute("PRAGMA synchronous = OFF")  # entries have their checksums
            self._database.execute("CREATE TABLE IF NOT EXISTS kept (name PRIMARY KEY, value, crc)")
        except (OSError, sqlite3.Error) as error:
            self._give_up(error)
        return self

    def __exit__(self, *_: object) -> None:
        if self._database:
            self._database.close()
        self._database = None

    def get(self, name: bytes) -> bytes | None:
        """Return an entry, or None if it is absent or fails its checksum."""
        try:
            query = "SELECT value, crc FROM kept WHERE name = ?"
            row = self._database and self._database.execute(query, (name,)).fetchone()
        except sqlite3.Error as error:
            self._give_up(error)
            return None
        intact = row and isinstance(row[0], bytes) and zlib.crc32(name + row[0]) == row[1]
        return row[0] if row and intact else None

    def put(self, entries: dict[bytes, bytes]) -> None:
        rows = [(name, value, zlib.crc32(name + value)) for name, value in entries.items()]
        try:
            if self._database:
                with self._database:
                    self._database.executemany("REPLACE INTO kept VALUES (?, ?, ?)", rows)
        except sqlite3.Error as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        """Stop using the cache, delete its file if that is damaged, and tell the user."""
        self.__exit__()
        if type(error) is sqlite3.DatabaseError:
            with contextlib.suppress(OSError):
                self._path.unlink()
            notice("The cache of features was damaged, and is made anew.")
        else:
            notice("Features cannot be cached. Set SECONDSITE_CACHE to a folder with room.")
