"""Cancelling a run that no browser has watched for a while, in this process or any other.

Each run that a browser began has a `Grace`, and each response has a `Watcher`. A watcher in the
run's process tells the grace itself. Any other leaves a mark on the conversation's row, which
runs out unless it is renewed.

The watchdog keeps the time. It may do no store I/O, so each expiry and each mark gets a
short-lived thread.
"""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from agents_sync._concurrency import forks
from agents_sync._concurrency.watchdog import watchdog
from agents_sync._concurrency.workers import spawn
from agents_sync._log import logger
from agents_sync.conversations import Conversation
from agents_sync.errors import StoreError, ThreadNotFoundError, UsageError

#: However short the grace, a response has this long to get from its view to its first read.
FIRST_READ_SECONDS = 10.0
_MIN_INTERVAL_SECONDS = 1.0

_by_run: dict[str, "Grace"] = {}
forks.in_child(_by_run.clear)


class Grace:
    """Calls `cancel` once a run has had no watcher for `seconds`. With `None`, it never does."""

    def __init__(
        self,
        run_id: str,
        conversation: Conversation | None,
        seconds: float | None,
        cancel: Callable[[], None],
    ) -> None:
        self._run_id = run_id
        self._conversation = conversation
        self._seconds = seconds
        # Guards all below. Any change of watchers begins a new period, so an expiry that is
        # already on its way finds its own period over, and does nothing.
        self._lock = threading.RLock()
        self._cancel: Callable[[], None] | None = cancel
        self._watchers: set[object] = set()
        self._period = 0
        self._stop_timer: Callable[[], None] = lambda: None
        _by_run[run_id] = self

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
        """Let go of the run, which is over, and so of its `context`."""
        _by_run.pop(self._run_id, None)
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
        watched_elsewhere = self._conversation is not None and is_marked(self._conversation)
        with self._lock:
            cancel = self._cancel
            if period != self._period or cancel is None:
                return
            if watched_elsewhere:
                return self._new_period(at_least=_MIN_INTERVAL_SECONDS)
        logger.info("Cancelling a run that no browser has watched for %g s", self._seconds)
        cancel()


class Watcher:
    """Keeps alive the run that one response follows.

    `grace` is given if this response started the run. For a run in another process it writes a
    mark, which outlives the browser by 1 to 1.5 times `seconds`. With `None`, it writes nothing.
    """

    def __init__(
        self, conversation: Conversation | None, seconds: float | None, grace: Grace | None = None
    ) -> None:
        self._conversation = None if seconds is None else conversation
        self.interval = math.inf if seconds is None else max(seconds / 2, _MIN_INTERVAL_SECONDS)
        self._due = -math.inf
        self._run_id: str | None = None
        self._grace = grace
        self._left = False

    def watch(self, local_run: str | None) -> None:
        """Say that the browser is still there. Call this at least once in each `interval`."""
        if local_run != self._run_id:
            self._run_id, self._grace = local_run, _by_run.get(local_run or "")
            if grace := self._grace:
                grace.arrive(self)
                if self._left:  # Another thread called `leave` meanwhile.
                    grace.leave(self)
        if local_run is None and self._conversation and time.monotonic() >= self._due:
            self._due = time.monotonic() + self.interval
            spawn("watcher", self._mark)

    def leave(self) -> None:
        if not self._left:
            self._left = True
            if grace := self._grace:
                grace.leave(self)

    def _mark(self) -> None:
        # A mark lasts long enough for the next one to make up for a failure.
        with suppress(StoreError, ThreadNotFoundError, UsageError):
            if self._conversation:
                self._conversation.mark_watched(3 * self.interval)


def is_marked(conversation: Conversation) -> bool:
    """Whether a browser may be following from another process. Blocks on the store."""
    try:
        return conversation.is_watched()
    except UsageError:  # The runtime has been closed, which ends the run.
        return False
    except StoreError as error:
        logger.warning("Could not see who follows thread %r: %s", conversation.thread_id, error)
        return True  # If the store stays down, the run loses its claim.
