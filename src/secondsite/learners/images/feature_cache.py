"""Keep each image's features on disk between runs, within a limit on their total size.

There is one SQLite file for each key, which identifies the weights and the preprocessing. Within
that file, an entry is named by the hash of the image's content.
"""

import contextlib
import sqlite3
import zlib
from typing import Self

from secondsite.notices import notice
from secondsite.sites.cache import cache_folder, tidy_cache

MOST_BYTES = 10 * 10**9  # of all the files together
_FILES = "features-*.sqlite"


class FeatureCache:
    """One cache file, opened in a `with` block.

    When the cache is full, the files of other backbones go first, and then the oldest entries that
    this block has not asked for. If the file is damaged or cannot be written, the user gets a
    notice and the features are computed again, so a result never depends on the cache.

    With `overflow`, what the file cannot take is kept in a temporary one until the block ends.
    """

    def __init__(self, key: str, *, overflow: bool = False) -> None:
        self._path, self._overflow = cache_folder() / f"features-{key}.sqlite", overflow
        self._database: sqlite3.Connection | None = None
        self._temporary: sqlite3.Connection | None = None
        self._wanted: set[bytes] = set()
        self._last_tried = 0  # the newest row that has been considered for removal

    def __enter__(self) -> Self:
        try:
            tidy_cache(_FILES)
            self._path.touch()
            self._database = _opened(str(self._path))
        except (OSError, sqlite3.Error) as error:
            self._give_up(error)
        self._temporary = _opened("") if self._overflow else None
        return self

    def __exit__(self, *_: object) -> None:
        for database in filter(None, (self._database, self._temporary)):
            database.close()

    def has(self, name: bytes) -> bool:
        """Return whether there is an entry, and keep it from being removed within the block."""
        self._wanted.add(name)
        return bool(self._row("1", name))

    def get(self, name: bytes) -> bytes | None:
        """Return an entry, or None if it is absent or fails its checksum."""
        row = self._row("value, crc", name)
        intact = row and isinstance(row[0], bytes) and _checksum(name, row[0]) == row[1]
        return row[0] if row and intact else None

    def put(self, name: bytes, value: bytes) -> None:
        self._wanted.add(name)
        try:
            if self._database and self._make_room(self._database, len(value)):
                return _write(self._database, name, value)
        except (OSError, sqlite3.Error) as error:
            self._give_up(error)
        if self._temporary:
            with contextlib.suppress(sqlite3.Error):  # the entry is then computed again
                _write(self._temporary, name, value)
        return None

    def _row(self, columns: str, name: bytes) -> tuple | None:
        query = f"SELECT {columns} FROM kept WHERE name = ?"
        if self._temporary and (row := self._temporary.execute(query, (name,)).fetchone()):
            return row
        try:
            return self._database.execute(query, (name,)).fetchone() if self._database else None
        except sqlite3.Error as error:
            self._give_up(error)
            return None

    def _make_room(self, database: sqlite3.Connection, size: int) -> bool:
        """Remove what must go for an entry of this size, and return whether it then fits."""
        others = {}
        for path in set(cache_folder().glob(_FILES)) - {self._path}:
            with contextlib.suppress(FileNotFoundError):  # another run has just removed it
                others[path] = path.stat()
        while _used_bytes(database) + sum(o.st_size for o in others.values()) + size > MOST_BYTES:
            if others:
                oldest = min(others, key=lambda path: others[path].st_mtime)
                oldest.unlink(missing_ok=True)
                del others[oldest]
                continue
            query = "SELECT rowid, name FROM kept WHERE rowid > ? ORDER BY rowid LIMIT 1"
            if not (row := database.execute(query, (self._last_tried,)).fetchone()):
                notice(
                    f"The features exceed the cache's {MOST_BYTES / 1e9:g} GB, so some will be "
                    "computed again when they are next needed."
                )
                return False
            self._last_tried = row[0]
            if row[1] not in self._wanted:
                with database:
                    database.execute("DELETE FROM kept WHERE rowid = ?", (row[0],))
        return True

    def _give_up(self, error: Exception) -> None:
        """Stop using the cache, delete its file if that is damaged, and tell the user."""
        if self._database:
            self._database.close()
        self._database = None
        if type(error) is sqlite3.DatabaseError:
            with contextlib.suppress(OSError):
                self._path.unlink()
            notice("The cache of features was damaged, and is made anew.")
        else:
            notice("Features cannot be cached. Set SECONDSITE_CACHE to a folder with room.")


def _opened(path: str) -> sqlite3.Connection:
    """Open a file of entries. SQLite takes an empty path for a temporary file of its own."""
    database = sqlite3.connect(path, timeout=30)
    try:
        database.execute("PRAGMA synchronous = OFF")  # entries have their checksums
        database.execute("CREATE TABLE IF NOT EXISTS kept (name PRIMARY KEY, value, crc)")
    except sqlite3.Error:
        database.close()
        raise
    return database


def _write(database: sqlite3.Connection, name: bytes, value: bytes) -> None:
    with database:
        database.execute(
            "REPLACE INTO kept VALUES (?, ?, ?)", (name, value, _checksum(name, value))
        )


def _checksum(name: bytes, value: bytes) -> int:
    return zlib.crc32(value, zlib.crc32(name))


def _used_bytes(database: sqlite3.Connection) -> int:
    pages, free, size = (
        database.execute(f"PRAGMA {key}").fetchone()[0]
        for key in ("page_count", "freelist_count", "page_size")
    )
    return (pages - free) * size
