"""How a process tells the one that has a run that a browser is watching the run's thread.

The mark is a column of the thread's row, and runs out unless it is renewed.
"""

import math
import time
from contextlib import suppress

from agents_sync._concurrency.workers import spawn
from agents_sync._log import logger
from agents_sync.errors import StoreError
from agents_sync.store.base import Store

_MIN_SECONDS = 1.0


class Watcher:
    """One response. Its mark outlives the browser by `grace`, and up to half as much again.

    With `grace=None` nothing is written.
    """

    def __init__(self, store: Store, incarnation: str, grace: float | None) -> None:
        self._store = store
        self._incarnation = incarnation
        self.interval = math.inf if grace is None else max(grace / 2, _MIN_SECONDS)
        self._due = math.inf if grace is None else -math.inf

    def renew(self) -> None:
        """Call it at least once in each `interval`. A short-lived thread does the writing."""
        if (now := time.monotonic()) >= self._due:
            self._due = now + self.interval
            spawn("watcher", self._mark)

    def _mark(self) -> None:
        with suppress(StoreError):  # A mark lasts long enough for the next one to make up for it.
            self._store.mark_watched(self._incarnation, 3 * self.interval)


def is_watched(store: Store, thread_id: str) -> bool:
    """Whether a browser may be following the thread from another process. Blocks on the store."""
    try:
        row = store.thread(thread_id)
        return row is not None and row.watched
    except StoreError as error:
        logger.warning("Could not see who follows thread %r: %s", thread_id, error)
        return True  # If the store stays down, the run loses its claim.
