"""How many live events wait for one consumer, and when a producer waits for it.

A blocking consumer that is full holds the run up. A dropping one should not, but a burst can fill
its mailbox before it has had the interpreter at all. So the run waits for a dropping consumer too,
as long as that consumer is quick. The consumer times itself to find out whether it is.
"""

import threading
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from agents_sync._concurrency.waits import time_slices
from agents_sync.model import CancelToken

T = TypeVar("T")

#: How long a run waits for a blocking consumer that takes nothing, before it is cancelled.
STALL_SECONDS = 300.0

# A consumer is slow once its time beyond _QUICK for each event adds up to more than _SLOW. One
# event adds at most _ONE_EVENT, because a single long pause may be the scheduler's doing.
_QUICK = 5e-6
_ONE_EVENT = 1e-3
_SLOW = 2.5e-3

# A consumer that stays stuck through this many waits is slow too. They are counted, not summed,
# because a pause of the whole process says nothing of the consumer.
_WAITS = 10
_WAIT_SECONDS = 0.005
_WAKING_SECONDS = 1.0


class Backpressure:
    def __init__(self, size: int, *, drops: bool) -> None:
        self.size = size
        self._drops = drops
        #: Producers write `given`, under their mailbox's lock. The consumer writes the next two.
        self.given = 0
        self.taken = 0
        self.asleep = False
        self._excess = 0.0
        self._lifts = 0
        # Guards _lifts and _wake_at. A producer sets _wake_at before it checks the level, and the
        # consumer lowers the level before it checks _wake_at, so no wake-up is missed.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._wake_at = -1

    @property
    def slow(self) -> bool:
        return self._excess > _SLOW

    def wait(self, token: CancelToken) -> bool:
        """Block while the mailbox is full. Returns False if a blocking consumer has stalled."""
        if self.given - self.taken < self.size or self._lifts or self._excess > _SLOW:
            return True
        with token.on_cancel(self._wake):
            if self._drops:
                self._wait_for_half(token)
                return True
            taken = self.taken
            while not self._wait_for_level(self.size - 1, STALL_SECONDS, token):
                if self.taken == taken:  # Or else other producers got the room first.
                    return False
                taken = self.taken
            return True

    def _wait_for_half(self, token: CancelToken) -> None:
        waits, waking_until = _WAITS, time.monotonic() + _WAKING_SECONDS
        while waits:
            if self._wait_for_level(self.size // 2, _WAIT_SECONDS, token):
                return
            if not self.asleep or time.monotonic() > waking_until:
                waits -= 1
        self._excess = 2 * _SLOW

    def _wait_for_level(self, level: int, seconds: float, token: CancelToken) -> bool:
        def ready() -> bool:
            self._wake_at = level
            released = token.cancelled or self._lifts > 0 or self.slow
            return self.given - self.taken <= level or released

        with self._lock:
            return any(self._changed.wait_for(ready, each) for each in time_slices(seconds))

    def taking(self, events: Iterable[T]) -> Iterator[T]:
        """Yield each event to the consumer, counting it and timing what the consumer does."""
        clock, timed = time.perf_counter, self._drops
        for event in events:
            self.taken += 1
            if self._wake_at >= 0 and (self.given - self.taken <= self._wake_at or self.slow):
                self._wake()
            began = clock() if timed else 0.0
            yield event
            if timed and ((excess := clock() - began - _QUICK) > 0 or self._excess):
                self._excess = min(max(self._excess + min(excess, _ONE_EVENT), 0.0), 2 * _SLOW)

    def _wake(self) -> None:
        with self._lock:
            self._wake_at = -1
            self._changed.notify_all()

    def lift(self) -> None:
        """Stop making producers wait, until a matching `lower`."""
        with self._lock:
            self._lifts += 1
            self._changed.notify_all()

    def lower(self) -> None:
        with self._lock:
            self._lifts -= 1
