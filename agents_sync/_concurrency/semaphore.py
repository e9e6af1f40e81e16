"""A semaphore that serves threads in the order they came, and shared threads first."""

import threading
import time
from collections.abc import Callable
from typing import TypeVar

from agents_sync._concurrency.waits import Wakeup
from agents_sync._concurrency.workers import on_shared_thread

T = TypeVar("T")

_CHECK_SECONDS = 0.25


class FairSemaphore:
    """Lets `slots` threads in at once.

    With a plain lock, a thread that has just left can get back in ahead of those asleep, and one of
    them may wait for ever. Shared threads go first because many runs depend on each: behind a
    thousand commits, the one that renews the leases could wait until they had run out.

    A waiter calls `while_waiting` now and then, with the time at which it came. If that raises,
    the waiter leaves the queue.
    """

    def __init__(
        self, slots: int = 1, while_waiting: Callable[[float], None] | None = None
    ) -> None:
        self._slots = slots
        self._while_waiting = while_waiting
        # Guards the three below. A slot passes straight to a waiter, so no newcomer can take it.
        self._lock = threading.RLock()
        self._inside: set[object] = set()
        self._shared: dict[object, Wakeup] = {}
        self._others: dict[object, Wakeup] = {}

    def hold(self, work: Callable[[], T]) -> T:
        """Wait for a slot, and call `work` in it."""
        ticket = object()
        try:
            self.enter(ticket)
            return work()
        finally:
            self.leave(ticket)

    def enter(self, ticket: object) -> None:
        """Wait for a slot. The caller must `leave`, even if this raises."""
        with self._lock:
            if len(self._inside) < self._slots:
                self._inside.add(ticket)
                return
            waiting = self._shared if on_shared_thread() else self._others
            waiting[ticket] = wakeup = Wakeup()
        if self._while_waiting is None:
            wakeup.wait()
            return
        since = time.monotonic()
        while not wakeup.wait(_CHECK_SECONDS):
            self._while_waiting(since)

    def leave(self, ticket: object) -> None:
        """Give up a slot, or a place in the queue."""
        with self._lock:
            self._inside.discard(ticket)
            self._shared.pop(ticket, None)
            self._others.pop(ticket, None)
            if len(self._inside) < self._slots and (waiting := self._shared or self._others):
                self._inside.add(following := next(iter(waiting)))
                waiting.pop(following).set()
