"""A store in one SQLite file, which the processes of one machine may share.

It starts no thread. All threads take turns on one connection: SQLite has one writer at a time
in any case, and a second connection would lose its page cache at every commit of the first.
Only reads that may take seconds, such as a report of usage, get a connection of their own.
"""

import os
import random
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from agents_sync._concurrency import forks
from agents_sync._concurrency.semaphore import FairSemaphore
from agents_sync.errors import ConfigurationError, StoreError
from agents_sync.store import rules
from agents_sync.store.sql.dialect import Sql
from agents_sync.store.sql.store import SqlStore
from agents_sync.store.watchers import log

if TYPE_CHECKING:
    from agents_sync.store.sqlite.connection import Connection

T = TypeVar("T")

_FORK = object()  # The ticket with which a fork holds the connection.


class _LockedError(StoreError):
    """Another connection has the database locked, so the call can be tried again."""


class _Lane:
    """A connection that is opened on first use, and the queue of the threads that want it."""

    def __init__(self) -> None:
        # Guards the connection. No thread sleeps here, so reads go on while a writer waits.
        self.access = FairSemaphore()
        self.connection: Connection | None = None

    def disconnect(self) -> None:
        connection, self.connection = self.connection, None
        if connection and not connection.origin.inherited:
            connection.close()
        elif connection:
            forks.inherited.append(connection)


class SqliteStore(SqlStore, forks.ForkAware):
    """Keeps threads in the file at `path`, which is created on first use.

    `timeout` is how many seconds to wait while another connection has the database locked.
    Each commit waits for the disk, and so survives a power cut. With `fsync=False` it is faster,
    and survives only a crash of the process. With `read_only`, the file must already be a store.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        timeout: float = 10.0,
        fsync: bool = True,
        read_only: bool = False,
    ) -> None:
        path = os.fspath(path)
        if path.strip() in ("", ":memory:") or "\0" in path:
            raise ConfigurationError(
                "A SQLite store needs the path of a file, as in sqlite:///runs.db. "
                "For a store in memory, use memory://."
            )
        self._path = os.path.abspath(os.path.expanduser(path))
        self._timeout = rules.check_timeout(timeout)
        self._fsync = fsync
        self._read_only = read_only
        if read_only and not os.path.isfile(self._path):
            raise ConfigurationError(f"There is no database at {self._path!r}. Check the path.")
        # Writers queue here, so that only the first polls a locked database.
        self._writers = FairSemaphore()
        self._main, self._slow = _Lane(), _Lane()
        self._closed = False
        self._wrote_at = 0.0
        self._erase_due = False
        self._follow_forks()

    def __repr__(self) -> str:
        return f"SqliteStore({self._path!r})"

    def close(self) -> None:
        self._closed = True
        for lane in (self._slow, self._main):
            lane.access.hold(lane.disconnect)

    def _read(self, work: Callable[[Sql], T], *, slow: bool = False) -> T:
        return self._retry(work, time.monotonic(), self._slow if slow else self._main)

    def _write(
        self,
        work: Callable[[Sql], T],
        *,
        erase: bool = False,
        leases_only: bool = False,
        by_a_run: bool = False,
        bills: Sequence[str | None] = (),
    ) -> T:
        def transact(connection: "Connection") -> T:
            # A power cut ends every process that uses the file, so no lease need survive one.
            connection.wait_for_disk(self._fsync and not leases_only)
            result = connection.transact(work)
            self._wrote_at = time.monotonic()
            self._erase_due |= erase
            return result

        started = time.monotonic()
        # The time-out counts from the last successful write, not from joining the queue.
        result = self._writers.hold(
            lambda: self._retry(transact, max(started, self._wrote_at), self._main)
        )
        # The write is committed, so a failure to erase must not be reported as its failure.
        if erase:
            try:
                self._retry(self._erase, time.monotonic(), self._main)
            except StoreError as error:
                log.warning("Removed content stays on disk until a later write. %s", error)
        elif self._erase_due:
            with suppress(StoreError):
                self._attempt(self._erase, self._main)
        return result

    def _erase(self, connection: "Connection") -> None:
        if not connection.empty_log():
            raise self._locked()
        self._erase_due = False

    def _retry(self, work: Callable[["Connection"], T], since: float, lane: _Lane) -> T:
        """Try until the database is not locked.

        SQLite's own busy_timeout sleeps in C, where it would stop every greenlet.
        """
        pause = 0.0005
        while True:
            try:
                return self._attempt(work, lane)
            except _LockedError as error:
                if time.monotonic() - since >= self._timeout:
                    raise StoreError(str(error)) from error.__cause__
            time.sleep(random.uniform(0, pause))
            pause = min(pause * 2, 0.01)

    def _attempt(self, work: Callable[["Connection"], T], lane: _Lane) -> T:
        from agents_sync.store.sqlite import connection as driver

        place = f"The SQLite database {self._path}"

        def attempt() -> T:
            if self._closed:
                raise rules.closed()
            if lane.connection and lane.connection.origin.inherited:
                raise StoreError(
                    f"{place} was open when this process was forked without Python's fork hooks, "
                    "so its locks cannot be trusted. Use it only after the fork (uWSGI: lazy-apps)."
                )
            try:
                if lane.connection is None:
                    lane.connection = driver.connect(
                        self._path, place, self._fsync, self._read_only
                    )
                return work(lane.connection)
            except driver.Error as error:
                if driver.is_busy(error):
                    raise self._locked() from error
                lane.disconnect()  # The next call sees the file afresh, as it may be restored.
                raise driver.explain(error, place) from error

        return lane.access.hold(attempt)

    def _locked(self) -> _LockedError:
        return _LockedError(
            f"The SQLite database {self._path} stayed locked for {self._timeout:g} s. End the "
            "transaction that another connection has open on it, or give the store its own file. "
            "If another process is upgrading its format, wait for that."
        )

    def _before_fork(self) -> None:
        # A child inherits SQLite's record of the locks that the process holds, but not the locks.
        # Even its new connections would trust that record, and the parent could then delete the
        # log from under them. So no connection may be open across a fork.
        for lane in (self._slow, self._main):
            lane.access.enter(_FORK)
            lane.disconnect()

    def _after_fork_in_parent(self) -> None:
        for lane in (self._slow, self._main):
            lane.access.leave(_FORK)

    def _after_fork_in_child(self) -> None:
        self._writers, self._main, self._slow = FairSemaphore(), _Lane(), _Lane()
