"""How a process tells the one that has a run that a browser is watching it.

A mark is an empty row in the store, held by a lease that one response renews. Its id and tenant
begin with a space, so no caller of a `Runtime` can name or list it. No row is claimed twice, so
one whose lease has run out is dead for good, and anyone may remove it without a race.
"""

import math
import time
from contextlib import suppress

from agents_sync.errors import StoreError
from agents_sync.runtime.persistence.journal import new_id
from agents_sync.store.base import Claim, Store

_TENANT = " web"
_LEAST_SECONDS = 1.0


class Mark:
    """One response's. It outlives a browser that leaves by `grace`, and up to half as much again.

    With `grace=None` nothing is written. Its methods block on the store.
    """

    def __init__(self, store: Store, incarnation: str, grace: float | None) -> None:
        self._store = store
        self._incarnation = incarnation
        self.interval = math.inf if grace is None else max(grace / 2, _LEAST_SECONDS)
        self._claim: Claim | None = None
        self._due = math.inf if grace is None else -math.inf

    def keep(self) -> None:
        """Call it at least once in each `interval`."""
        now = time.monotonic()
        if now < self._due:
            return
        if not self._claim or self._store.standing([self._claim], renew=True) == ["lost"]:
            id = f" watching {self._incarnation} {new_id()}"
            self._claim = self._store.claim(id, _TENANT, 3 * self.interval, create=True)
        self._due = now + self.interval

    def remove(self) -> None:
        if self._claim:
            with suppress(StoreError):  # then it lapses, and is swept
                self._store.delete(self._claim.thread.incarnation)


def sweep(store: Store) -> set[str]:
    """Remove every mark that has lapsed, and give the incarnations that the others watch."""
    watched = set()
    for row in store.threads(_TENANT):
        if row.held:
            watched.add(row.thread_id.split()[1])
        else:
            store.delete(row.incarnation)
    return watched
