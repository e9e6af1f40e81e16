"""How a process tells the one that has a run that a browser is watching the run's thread.

The thread's row has a column for that. A format 1 store lacks it, so there each mark is an empty
row under a lease. Its id and tenant begin with a space, so no user of a `Runtime` can reach it.
"""

import math
import time
from contextlib import suppress

from agents_sync._concurrency.workers import logger, spawn
from agents_sync.errors import StoreError
from agents_sync.kernel.journal import new_id
from agents_sync.store.base import Store

_MIN_SECONDS = 1.0
_FORMAT_1_TENANT = " web"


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
        store, seconds = self._store, 3 * self.interval
        with suppress(StoreError):  # A mark lasts long enough for the next one to make up for it.
            if store.format_version >= 2:
                store.mark_watched(self._incarnation, seconds)
            else:
                _format_1_marks(store)
                mark_id = f" watching {self._incarnation} {new_id()}"
                store.claim(mark_id, _FORMAT_1_TENANT, seconds, create=True)


def is_watched(store: Store, thread_id: str) -> bool:
    """Whether a browser may be following the thread from another process. Blocks on the store."""
    try:
        row = store.thread(thread_id)
        if row is None:
            return False
        if store.format_version >= 2:
            return row.watched
        return row.incarnation in _format_1_marks(store)
    except StoreError as error:
        logger.warning("Could not see who follows thread %r: %s", thread_id, error)
        return True  # If the store stays down, the run loses its claim.


def _format_1_marks(store: Store) -> set[str]:
    """The incarnations that are marked. Marks that have run out are deleted."""
    watched = set()
    for row in store.threads(_FORMAT_1_TENANT):
        if row.held:
            watched.add(row.thread_id.split()[1])
        else:
            store.delete(row.incarnation)
    return watched
