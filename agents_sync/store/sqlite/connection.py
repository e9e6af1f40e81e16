"""The code that uses `sqlite3`. It is imported on first use."""

import sqlite3
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from agents_sync._concurrency import forks
from agents_sync.errors import StoreError
from agents_sync.store.sql import schema
from agents_sync.store.sql.dialect import Sql
from agents_sync.store.sql.migrations import migrate
from agents_sync.store.sqlite.dialect import DIALECT, padding

T = TypeVar("T")

Error = sqlite3.Error

_PAGE_BYTES = 512  # For a new file. It is the least there is, since content takes whole pages.
_LOG_BYTES = 2**20  # The log is folded into the database at this size; SQLite's default is 4 MB.
# Free-threaded Python leaves a cached statement to be freed by the thread that made it, and SQLite
# keeps the file open until then. A fork needs `close` to have closed it, so that build caches none.
_CACHED_STATEMENTS = 0 if "t" in getattr(sys, "abiflags", "") else 128

_DAMAGED = "is damaged, or is not a SQLite database. Check the path, or restore it from a backup"
_REMEDIES = {
    sqlite3.SQLITE_FULL: "cannot grow: the disk is full. Free some space, then try again",
    sqlite3.SQLITE_IOERR: "could not be read or written. Check the disk, its free space and quota",
    sqlite3.SQLITE_CORRUPT: _DAMAGED,
    sqlite3.SQLITE_NOTADB: _DAMAGED,
    sqlite3.SQLITE_CANTOPEN: "cannot be opened. Name a file in an existing, writable folder",
    sqlite3.SQLITE_READONLY: "is read-only. Let this user write to both the file and its folder",
    sqlite3.SQLITE_TOOBIG: "cannot hold so large a value. Keep large results elsewhere",
}


class Connection:
    dialect = DIALECT

    def __init__(self, path: str) -> None:
        self.origin = forks.Origin()
        self._raw = sqlite3.connect(
            path,
            timeout=0,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=_CACHED_STATEMENTS,
        )
        self._raw.create_function("agents_sync_now", 0, time.time)
        self.pack_bytes = 0
        self._page_bytes = _PAGE_BYTES
        self._encoding = "UTF-8"
        self._waits_for_disk: bool | None = None

    def prepare(self, place: str, fsync: bool, read_only: bool) -> None:
        """Check, create or migrate the tables, and set the connection up."""
        if read_only:
            self.run("PRAGMA query_only = ON")
            schema.require(self, place)
            return
        self.run(f"PRAGMA page_size = {_PAGE_BYTES}")
        # Check before any write, so that a refused database keeps even its journal mode.
        found = schema.version(self, place)
        if self.run("PRAGMA journal_mode = WAL") != [("wal",)]:
            raise StoreError(f"{place} cannot have a write-ahead log. Put it on a local disk.")
        self.wait_for_disk(fsync)
        self.run(f"PRAGMA fullfsync = {int(fsync)}")  # Or macOS leaves it in the drive's cache.
        self.run("PRAGMA secure_delete = ON")
        [(self._page_bytes,)] = self.run("PRAGMA page_size")
        [(self._encoding,)] = self.run("PRAGMA encoding")
        self.run(f"PRAGMA wal_autocheckpoint = {_LOG_BYTES // self._page_bytes}")
        self.run(f"PRAGMA journal_size_limit = {2 * _LOG_BYTES}")
        self.pack_bytes = 2 * self._page_bytes
        if found != schema.VERSION:
            self.transact(lambda sql: migrate.bring_up_to_date(sql, place))
            self.empty_log()  # It may be as large as the database.

    def wait_for_disk(self, wait: bool) -> None:
        """Choose whether the commits that follow are flushed to the disk before they return."""
        if wait != self._waits_for_disk:
            self._waits_for_disk = None  # It is unknown if Ctrl-C comes now.
            self.run(f"PRAGMA synchronous = {'FULL' if wait else 'NORMAL'}")
            self._waits_for_disk = wait

    def run(self, statement: str, parameters: Sequence[object] = (), /) -> list[Any]:
        return self._raw.execute(statement, parameters).fetchall()

    def change(self, statement: str, parameters: Sequence[object], /) -> int:
        return self._raw.execute(statement, parameters).rowcount

    def run_many(self, statement: str, rows: Iterable[Sequence[object]], /) -> None:
        self._raw.executemany(statement, rows)

    def erasable(self, *content: str | bytes | None) -> dict[str, object]:
        size = 0
        for value in content:
            if value:
                size += len(value.encode(self._encoding) if isinstance(value, str) else value)
        return {"padding": padding(size, self._page_bytes)}

    def transact(self, work: Callable[[Sql], T]) -> T:
        with self._raw:  # Commits, or rolls back.
            self._raw.execute("BEGIN IMMEDIATE")
            return work(self)

    def empty_log(self) -> bool:
        """Fold the write-ahead log into the database and cut it to nothing, unless it is in use."""
        [(busy, _, _)] = self.run("PRAGMA wal_checkpoint(TRUNCATE)")
        return not busy

    def close(self) -> None:
        self._raw.close()


def connect(path: str, place: str, fsync: bool, read_only: bool) -> Connection:
    connection = Connection(path)
    try:
        connection.prepare(place, fsync, read_only)
    except BaseException:
        connection.close()
        raise
    return connection


def is_busy(error: sqlite3.Error) -> bool:
    return _code(error) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)


def explain(error: sqlite3.Error, place: str) -> StoreError:
    if not _code(error):  # From Python's side, whose messages can quote what is stored.
        return StoreError(f"{place} was given, or holds, a value that is not text.")
    remedy = _REMEDIES.get(_code(error), "failed. Check that nothing else has changed its tables")
    return StoreError(f"{place} {remedy}. (SQLite: {error})")


def _code(error: sqlite3.Error) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF
