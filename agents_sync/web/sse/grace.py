"""Cancelling a run that no browser has watched for a while, in this process or any other.

The watchdog keeps the time. It may do no store I/O, so each expiry gets a short-lived thread.
"""

import threading
from collections.abc import Callable

from agents_sync._concurrency.watchdog import watchdog
from agents_sync._concurrency.workers import spawn
from agents_sync._log import logger

#: However short the grace, a response has this long to get from its view to its first read.
FIRST_READ_SECONDS = 10.0
_MIN_CHECK_SECONDS = 1.0


class Grace:
    """With `seconds=None` it never cancels. `watched_elsewhere` may block."""

    def __init__(
        self,
        seconds: float | None,
        cancel: Callable[[], None],
        watched_elsewhere: Callable[[], bool],
    ) -> None:
        self._seconds = seconds
        self._watched_elsewhere = watched_elsewhere
        # Guards all below. Any change of watchers begins a new period, so an expiry that is
        # already on its way finds its own period over, and does nothing.
        self._lock = threading.RLock()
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
        watched_elsewhere = self._watched_elsewhere()
        with self._lock:
            cancel = self._cancel
            if period != self._period or cancel is None:
                return
            if watched_elsewhere:
                return self._new_period(at_least=_MIN_CHECK_SECONDS)
        logger.info("Cancelling a run that no browser has watched for %g s", self._seconds)
        cancel()
