"""A store in PostgreSQL, which any number of machines may share.

Its pool has no thread. The only one is the listener's, which runs while someone watches.
"""

import math
import os
import random
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, TypeVar, cast

from agents_sync._concurrency import forks
from agents_sync._concurrency.semaphore import FairSemaphore
from agents_sync.errors import ConfigurationError
from agents_sync.store import rules
from agents_sync.store.ledger import Cap, Excess, Reservation, UsageRow
from agents_sync.store.postgres import ledger
from agents_sync.store.postgres.notifier import Notifier
from agents_sync.store.sql import ledger as shared_ledger
from agents_sync.store.sql.dialect import Sql
from agents_sync.store.sql.store import SqlStore
from agents_sync.store.watchers import Watcher, call_watchers, log

if TYPE_CHECKING:
    from agents_sync.store.postgres.connection import Connection
    from agents_sync.store.postgres.listener import Listener

T = TypeVar("T")


class PostgresStore(SqlStore, forks.ForkAware):
    """Keeps threads in the database at `url`, whose tables are created on first use.

    It opens up to `max_connections`, and one more while watched. `timeout` is how many seconds
    a call waits for a lock, for an answer, or for a server that has gone away to come back. With
    `read_only`, the database must already be a store.
    """

    notifies = True

    def __init__(
        self, url: str, *, max_connections: int = 8, timeout: float = 15.0, read_only: bool = False
    ) -> None:
        try:
            from agents_sync.store.postgres.server import Server
        except ImportError as error:
            raise ConfigurationError(
                "The PostgreSQL store needs psycopg 3. Install this package's `postgres` extra, "
                'or run: pip install "psycopg[binary]"'
            ) from error
        if not isinstance(max_connections, int) or max_connections < 1:
            raise ConfigurationError(f"max_connections must be 1 or more, not {max_connections!r}.")
        self._timeout = rules.check_timeout(timeout)
        self._server = Server(url, timeout, read_only)
        self._max_connections = max_connections
        self._closed = False
        self._read_only = read_only
        self._reset()
        self._follow_forks()

    def _reset(self) -> None:
        """Create the pool, the locks and the watchers, which a forked child must not share."""
        self._origin = forks.Origin()
        self._slots = FairSemaphore(self._max_connections, self._server.give_up_if_stopped)
        self._notifier = Notifier(FairSemaphore(1, self._server.give_up_if_stopped))
        # Guards _closed and what follows, so that nothing joins a store after its close.
        self._lock = threading.RLock()
        self._idle: list[Connection] = []
        self._watchers: dict[object, Watcher] = {}
        self._listener: Listener | None = None

    def __repr__(self) -> str:
        return f"<PostgresStore {self._server.address}>"

    def watch(self, changed: Watcher) -> Callable[[], None]:
        from agents_sync.store.postgres.listener import Listener

        key = object()
        self._check_for_fork()
        with self._lock:
            if self._closed:
                raise rules.closed()
            self._listener = self._listener or Listener(self._server, self._changed)
            self._watchers[key] = changed

        def stop() -> None:
            with self._lock:
                self._watchers.pop(key, None)
                if self._listener and not self._watchers:
                    self._listener.stop()
                    self._listener = None

        return stop

    def close(self) -> None:
        self._check_for_fork()
        with self._lock:
            self._closed = True
            listener, self._listener = self._listener, None
            watchers, self._watchers = self._watchers, {}
        self._close_idle()
        if listener:
            listener.stop()
            listener.join()
        call_watchers(watchers.values(), None)

    def _reserve(self, asked: Reservation, caps: Sequence[Cap]) -> list[Excess]:
        receipt, is_repeat = os.urandom(16).hex(), False

        def work(connection: "Connection") -> list[Excess] | None:
            nonlocal is_repeat
            if is_repeat and ledger.was_granted(connection, asked, receipt):
                return []
            is_repeat = True
            if ledger.try_to_reserve(connection, asked, caps, receipt):
                return []
            found = shared_ledger.check(connection, asked, caps)  # A refusal needs no lock.
            return found[1] if found and found[1] else None

        if asked.writes and not self._read_only and (excesses := self._call(work)) is not None:
            return excesses
        return self._write(partial(ledger.reserve, asked=asked, caps=caps))

    def _record(
        self, db: Sql, rows: Sequence[UsageRow], settles: Sequence[Reservation], now: float
    ) -> None:
        ledger.record(cast("Connection", db), rows, settles, now)

    def _announce(self, db: Sql, thread_id: str) -> None:
        cast("Connection", db).announced.add(thread_id)

    def _changed(self, thread_id: str | None) -> None:
        with self._lock:
            watchers = list(self._watchers.values())
        call_watchers(watchers, thread_id)

    def _read(self, work: Callable[[Sql], T], *, slow: bool = False) -> T:
        return self._call(work)

    def _write(
        self,
        work: Callable[[Sql], T],
        *,
        erase: bool = False,
        leases_only: bool = False,
        by_a_run: bool = False,
        bills: Sequence[str | None] = (),
    ) -> T:
        if self._read_only:
            raise rules.read_only()
        # A connection can break after the server has committed and before it has said so. Each
        # write therefore leaves a receipt, which tells its next attempt that the last one worked.
        receipt = os.urandom(16).hex()
        results: list[T] = []
        announced: set[str] = set()

        def transact(connection: "Connection") -> T:
            if connection.begin(receipt, ledger.gate(bills[0]) if bills else None):
                results.append(work(connection))
                announced.update(connection.announced)
            connection.commit(receipt)
            if announced:
                self._notify(connection, announced)
            return results[-1]

        return self._call(transact, in_doubt=lambda: bool(results))

    def _notify(self, connection: "Connection", thread_ids: set[str]) -> None:
        """Notify other processes. The write is already committed, so a failure is only logged."""
        from agents_sync.store.postgres.connection import Error

        try:
            self._notifier.send(connection, thread_ids)
        except Error as error:
            log.info("Watchers were not told of a commit. %s", self._server.explain(error))

    def _call(
        self, work: Callable[["Connection"], T], in_doubt: Callable[[], bool] = lambda: False
    ) -> T:
        """Wait for a connection, call `work` with it, and translate psycopg's errors."""
        from agents_sync.store.postgres.connection import Error

        self._check_for_fork()
        queued_at = time.monotonic()

        def in_slot() -> T:
            # Fail if no call has succeeded for a whole time-out. Otherwise each call would wait
            # out the time-outs of all those ahead of it in the queue.
            if time.monotonic() - max(queued_at, self._server.worked_at or 0) > self._timeout:
                raise self._server.stalled()
            return self._retry(work)

        try:
            self._server.give_up_if_stopped(queued_at)
            return self._slots.hold(in_slot)
        except Error as error:
            raise self._server.explain(error, in_doubt()) from error

    def _retry(self, work: Callable[["Connection"], T]) -> T:
        """Retry transient errors, unless the server was never reached: that is a wrong URL."""
        from agents_sync.store.postgres.connection import Error, NoAnswerError
        from agents_sync.store.postgres.server import is_transient

        began, deadline, pause = time.monotonic(), math.inf, 0.01
        while True:
            try:
                with self._borrow() as connection:
                    result = work(connection)
                self._server.worked_at = time.monotonic()
                return result
            except Error as error:
                if is_transient(error) or isinstance(error, NoAnswerError):
                    self._close_idle()  # The other connections have most likely broken too.
                deadline = min(deadline, time.monotonic() + self._timeout)
                in_time = self._server.worked_at is not None and time.monotonic() < deadline
                if not (in_time and is_transient(error)):
                    raise
            self._server.give_up_if_stopped(began)
            time.sleep(random.uniform(0, pause))
            pause = min(pause * 2, 0.5)

    @contextmanager
    def _borrow(self) -> Iterator["Connection"]:
        with self._lock:
            if self._closed:
                raise rules.closed()
            connection = self._idle.pop() if self._idle else None
        if connection is None:
            connection = self._server.connect()
            self._server.worked_at = self._server.worked_at or time.monotonic()
        try:
            yield connection
        finally:
            reusable = connection.reset()
            with self._lock:
                if keep := reusable and not self._closed:
                    self._idle.append(connection)
            if not keep:
                connection.close()

    def _close_idle(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()

    def _check_for_fork(self) -> None:
        if self._origin.inherited:  # Servers written in C may fork without Python's hooks.
            self._after_fork_in_child()

    def _after_fork_in_child(self) -> None:
        forks.inherited.append((self._idle, self._listener))
        self._reset()
