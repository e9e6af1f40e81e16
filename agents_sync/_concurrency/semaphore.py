"""A semaphore that serves threads in the order they came, and shared threads first."""

import threading
import time
from collections.abc import Callable
from itertools import islice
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
        # Guards both. The first `slots` tickets of _queue are inside, and the rest wait.
        self._lock = threading.RLock()
        self._queue: dict[object, Wakeup] = {}
        self._shared: set[object] = set()

    def forget_threads(self) -> None:
        """Free every slot. Call this in a forked child, which has none of its parent's threads."""
        self._lock, self._queue, self._shared = threading.RLock(), {}, set()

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
            self._queue[ticket] = wakeup = Wakeup()
            if len(self._queue) <= self._slots:
                return
            if on_shared_thread():
                self._shared.add(ticket)
                everyone = list(self._queue.items())
                inside, waiting = everyone[: self._slots], everyone[self._slots :]
                waiting.sort(key=lambda each: each[0] not in self._shared)
                self._queue = dict(inside + waiting)
        if self._while_waiting is None:
            wakeup.wait()
            return
        since = time.monotonic()
        while not wakeup.wait(_CHECK_SECONDS):
            self._while_waiting(since)

    def leave(self, ticket: object) -> None:
        """Give up a slot, or a place in the queue."""
        with self._lock:
            self._queue.pop(ticket, None)
            self._shared.discard(ticket)
            for wakeup in islice(self._queue.values(), self._slots):
                wakeup.set()
