"""All that touches `sqlite3`, imported on first use."""

import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from agents_sync.errors import StoreError
from agents_sync.store import schema
from agents_sync.store.schema import Dialect, Sql

T = TypeVar("T")

Error = sqlite3.Error

_LOG_PAGES = 256  # The log is folded into the database at 1 MB; SQLite's default is 4 MB.

_DAMAGED = "is damaged, or is not a SQLite database. Check the path, or restore it from a backup"
_REMEDIES = {
    sqlite3.SQLITE_FULL: "cannot grow: the disk is full. Free some space, then try again",
    sqlite3.SQLITE_IOERR: "could not be read or written. Check the disk, its free space and quota",
    sqlite3.SQLITE_CORRUPT: _DAMAGED,
    sqlite3.SQLITE_NOTADB: _DAMAGED,
    sqlite3.SQLITE_CANTOPEN: "cannot be opened. It must be a file, in a writable folder that exists",
    sqlite3.SQLITE_READONLY: "is read-only. Let this user write to both the file and its folder",
    sqlite3.SQLITE_TOOBIG: "cannot hold so large a value. Keep large results elsewhere",
}


class Connection:
    def __init__(self, path: str) -> None:
        self.pid = os.getpid()
        self._raw = sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)
        self._raw.create_function("agents_sync_now", 0, time.time)

    def run(self, statement: str, parameters: Sequence[object] = (), /) -> list[Any]:
        return self._raw.execute(statement, parameters).fetchall()

    def run_many(self, statement: str, rows: Iterable[Sequence[object]], /) -> None:
        self._raw.executemany(statement, rows)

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


def connect(path: str, dialect: Dialect, place: str, fsync: bool) -> Connection:
    connection = Connection(path)
    try:
        # First, since even the journal mode of a database that we refuse must stay as it is.
        ready = schema.is_ready(connection, dialect, place)
        if connection.run("PRAGMA journal_mode = WAL") != [("wal",)]:
            raise StoreError(f"{place} cannot have a write-ahead log. Put it on a local disk.")
        connection.run(f"PRAGMA synchronous = {'FULL' if fsync else 'NORMAL'}")
        connection.run(f"PRAGMA fullfsync = {int(fsync)}")  # Or macOS leaves it in the drive.
        connection.run("PRAGMA secure_delete = ON")
        connection.run(f"PRAGMA wal_autocheckpoint = {_LOG_PAGES}")
        connection.run(f"PRAGMA journal_size_limit = {2 * _LOG_PAGES * 4096}")
        if not ready:
            connection.transact(lambda sql: schema.create(sql, dialect, place))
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
