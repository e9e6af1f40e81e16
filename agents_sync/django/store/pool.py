"""The store's own connections to one of `DATABASES`.

A commit must not depend on the caller's transaction, and must not wait for Django's pool, which
requests can exhaust. So the store keeps a few connections, made from the alias's settings. During
a call one of them is this thread's connection for that alias, so the ORM uses it, and the test
runner's guards apply to it. The pool has no thread.
"""

import random
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

from django.db import Error, InterfaceError, OperationalError, connections, transaction
from django.db.utils import load_backend

from agents_sync._concurrency import forks, patience
from agents_sync._concurrency.semaphore import FairSemaphore
from agents_sync.django import lending
from agents_sync.errors import StoreError
from agents_sync.store import rules

T = TypeVar("T")

_CONNECTIONS = 4
#: How long a call waits for SQLite's lock, or for a server that has gone away to come back.
_TIMEOUT_SECONDS = 15.0
_DEADLOCKS = (1213, "40P01")  # As MariaDB and PostgreSQL name them.
_LOST = (1053, 1927, 2002, 2003, 2006, 2013, 4031)  # MariaDB's ways to lose a connection.
_NO_SUCH_TABLE = (1146, 1054, "42P01", "42703")  # These also cover a missing column.


class Pool(forks.ForkAware):
    def __init__(self, alias: str) -> None:
        self.alias = alias
        self._is_sqlite = connections[alias].vendor == "sqlite"
        self._closed = False
        self._has_worked = False
        #: The name of the test database, once a test has used it.
        self._test_database: object = None
        self._reset()
        self._follow_forks()

    def _reset(self) -> None:
        # SQLite has one writer. Threads wait for it more fairly here than in its own polling.
        self._writers = FairSemaphore(1)
        self._slots = FairSemaphore(_CONNECTIONS)
        # Guards _idle and _closed, so that no connection is kept after `close`.
        self._lock = threading.RLock()
        self._idle: list[Any] = []
        # This comes last, or another thread of a new child could take the parent's connection.
        self._origin = forks.Origin()

    def _before_fork(self) -> None:
        """Close SQLite connections, or the child would believe that it held the file's locks."""
        if self._is_sqlite:
            self._writers.enter(self)
            for ticket in range(_CONNECTIONS):
                self._slots.enter(ticket)
            self._close_idle()

    def _after_fork_in_parent(self) -> None:
        self._writers.leave(self)
        for ticket in range(_CONNECTIONS):
            self._slots.leave(ticket)

    def _after_fork_in_child(self) -> None:
        forks.inherited.append(self._idle)
        self._reset()

    def call(self, work: Callable[[Any], T], *, atomic: bool) -> T:
        """Call `work` with a connection, perhaps more than once. At most one call is committed."""
        if self._closed:
            raise rules.closed()
        if self._origin.inherited:  # Servers written in C may fork without Python's hooks.
            self._after_fork_in_child()
        name = connections.settings[self.alias]["NAME"]
        if self._test_database not in (None, name):
            raise StoreError("The tests have ended, and their database is gone.")
        try:
            result = self._call(work, atomic)
        except Error as error:
            raise self._explain(error) from error
        if lending.under_test():
            self._test_database = name
        return result

    def close(self) -> None:
        if self._origin.inherited:
            self._after_fork_in_child()
        with self._lock:
            self._closed = True
        self._close_idle()

    def _call(self, work: Callable[[Any], T], atomic: bool) -> T:
        if lending.under_test():
            with lending.in_test(self.alias) as is_lent:
                if is_lent:
                    return work(connections[self.alias])
        slots = self._writers if atomic and self._is_sqlite else self._slots
        result, hooks = slots.hold(lambda: self._retry(work, atomic))
        # A hook may call the store, so it runs after the slot is free.
        for _, hook, robust in hooks:
            transaction.on_commit(hook, self.alias, robust)
        return result

    def _retry(self, work: Callable[[Any], T], atomic: bool) -> tuple[T, list[Any]]:
        """Try again after a deadlock or a broken connection, unless it may have committed.

        Also returns the `on_commit` hooks that the application's signal receivers added.
        """
        began, pause = time.monotonic(), 0.01
        while True:
            wrapper, committing, keep = self._take(), False, False
            try:
                with lending.installed(wrapper):
                    with transaction.atomic(self.alias) if atomic else nullcontext():
                        result = work(wrapper)
                        hooks, wrapper.run_on_commit, committing = wrapper.run_on_commit, [], atomic
                self._has_worked = keep = True
                return result, hooks
            except Error as error:
                is_broken = _is_broken(error, wrapper)
                if is_broken:
                    self._close_idle()  # The others have most likely broken too.
                waited = time.monotonic() - began
                limit = patience.GRACE_SECONDS if patience.is_stopped() else _TIMEOUT_SECONDS
                may_pass = _code(error) in _DEADLOCKS or (is_broken and self._has_worked)
                if committing or not may_pass or waited > limit:
                    raise
            except Exception:  # One of our own errors. The connection has rolled back, and is fine.
                keep = True
                raise
            finally:
                self._give_back(wrapper, keep)
            time.sleep(random.uniform(0, pause))
            pause = min(pause * 2, 0.5)

    def _take(self) -> Any:
        settings = connections.settings[self.alias]
        with self._lock:
            wrapper = self._idle.pop() if self._idle else None
        if wrapper and wrapper.settings_dict["NAME"] != settings["NAME"]:
            wrapper.close()  # The test runner has put its database in place of the real one.
            wrapper = None
        return wrapper or _new_wrapper(self.alias)

    def _give_back(self, wrapper: Any, keep: bool) -> None:
        # An idle connection would stop the test runner from dropping its database.
        with self._lock:
            if keep and not self._closed and not lending.under_test():
                return self._idle.append(wrapper)
        try:
            wrapper.close()
        except Error:
            pass  # It was broken.

    def _close_idle(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, []
        for wrapper in idle:
            self._give_back(wrapper, keep=False)

    def _explain(self, error: Error) -> StoreError:
        if _code(error) in _NO_SUCH_TABLE or str(error).startswith("no such "):
            return StoreError(
                f"The database {self.alias!r} lacks the tables of agents_sync.django, or has "
                f"older ones. Run `manage.py migrate --database {self.alias}`."
            )
        # Later lines may quote the row, which can hold what a user wrote.
        reason = str(error).partition("\n")[0]
        return StoreError(f"The database {self.alias!r} failed: {type(error).__name__}: {reason}")


def _new_wrapper(alias: str) -> Any:
    settings, vendor = connections.settings[alias], connections[alias].vendor
    options = {name: value for name, value in settings["OPTIONS"].items() if name != "pool"}
    # After waiting for a row's lock, a transaction must see what the lock's holder wrote.
    if vendor == "sqlite":
        options = {"timeout": _TIMEOUT_SECONDS, **options, "transaction_mode": "IMMEDIATE"}
    elif vendor == "mysql":
        options["isolation_level"] = "read committed"
    elif vendor == "postgresql":
        from django.db.backends.postgresql.psycopg_any import IsolationLevel

        options["isolation_level"] = IsolationLevel.READ_COMMITTED
    own = {**settings, "OPTIONS": options, "AUTOCOMMIT": True}
    wrapper = load_backend(settings["ENGINE"]).DatabaseWrapper(own, alias)
    wrapper.inc_thread_sharing()
    wrapper.make_debug_cursor = wrapper.make_cursor  # DEBUG would keep messages and files in a log.
    return wrapper


def _code(error: Error) -> object:
    """The server's code for an error, from mysqlclient, psycopg 3 or psycopg2."""
    if error.args and isinstance(error.args[0], int):
        return error.args[0]
    return getattr(error.__cause__, "sqlstate", None) or getattr(error.__cause__, "pgcode", None)


def _is_broken(error: Error, wrapper: Any) -> bool:
    """Whether the connection was lost, or could not be made."""
    if wrapper.vendor == "sqlite" or not isinstance(error, OperationalError | InterfaceError):
        return False
    code = _code(error)
    return not code or code in _LOST or str(code).startswith(("08", "57P"))
