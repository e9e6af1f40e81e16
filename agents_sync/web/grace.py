"""Cancelling a run that no browser has watched for a while, in this process or any other.

The watchdog keeps the time. It may do no store I/O, so each expiry gets a short-lived thread.
"""

import hashlib
import threading
from collections.abc import Callable
from contextlib import suppress

from agents_sync.errors import StoreError, ThreadBusyError
from agents_sync.runtime.watchdog import watchdog
from agents_sync.runtime.workers import logger, spawn
from agents_sync.store.base import Store

#: However short the grace, a response has this long to get from its view to its first read.
FIRST_READ_SECONDS = 10.0


class Mark:
    """How a process tells the one that has a thread's run that someone is watching.

    It is an empty row in the store, which watchers put there and the run's process takes away.
    Its id and tenant begin with a space, so no caller of a `Runtime` can name or list it.
    """

    def __init__(self, store: Store, thread_id: str) -> None:
        self._store = store
        self._id = f" watched {hashlib.sha256(thread_id.encode()).hexdigest()}"

    def put(self) -> None:
        if self._store.thread(self._id) is None:
            with suppress(ThreadBusyError):  # another watcher was first
                self._store.claim(self._id, " web", 1.0, create=True)

    def take(self) -> bool:
        """Remove it, and say whether it was there. If the store fails, nobody is watching."""
        with suppress(StoreError):
            if row := self._store.thread(self._id):
                self._store.delete(row.incarnation)
                return True
        return False


class Grace:
    """With `seconds=None` it never cancels."""

    def __init__(self, seconds: float | None, cancel: Callable[[], None], mark: Mark | None):
        self._seconds = seconds
        self._mark = mark
        # Guards all below. Any change of watchers begins a new period, so an expiry that is
        # already on its way finds its own period over, and does nothing.
        self._lock = threading.Lock()
        self._cancel: Callable[[], None] | None = cancel
        self._watchers: set[object] = set()
        self._period = 0
        self._stop_timer: Callable[[], None] = lambda: None

    def begin(self) -> None:
        with self._lock:
            self._new_period(at_least=FIRST_READ_SECONDS)

    def arrive(self, watcher: object) -> None:
        with self._lock:
            self._watchers.add(watcher)
            self._new_period()

    def leave(self, watcher: object) -> None:
        with self._lock:
            self._watchers.discard(watcher)
            self._new_period()

    def end(self) -> None:
        """The run is over. This lets go of its session, and of the `context` in that."""
        with self._lock:
            self._cancel = None
            self._new_period()

    def _new_period(self, at_least: float = 0.0) -> None:
        self._stop_timer()
        self._period = period = self._period + 1
        if self._cancel and self._seconds is not None and not self._watchers:
            self._stop_timer = watchdog.after(
                max(self._seconds, at_least), lambda: spawn("grace", lambda: self._expire(period))
            )

    def _expire(self, period: int) -> None:
        watched_elsewhere = self._mark is not None and self._mark.take()
        with self._lock:
            cancel = self._cancel
            if period != self._period or cancel is None:
                return
            if watched_elsewhere:
                return self._new_period()
        logger.info("Cancelling a run that no browser has watched for %g s", self._seconds)
        cancel()
