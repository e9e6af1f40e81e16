"""How many live events wait for one consumer, and how long producers wait when that is too many."""

import threading
import time

from agents_sync.model import CancelToken

#: How long a run waits for a blocking consumer that takes nothing, before it is cancelled.
STALL_SECONDS = 300.0

# A burst can fill the room before its consumer has been given the interpreter at all. So even a
# dropping consumer gets a few short turns in which to halve its queue. They are counted, not
# summed, since one pause of the whole process says nothing of the consumer. A turn in which it
# has yet to wake up is not counted.
_TURNS = 10
_TURN_SECONDS_PER_EVENT = 5e-6
_WAKING_SECONDS = 1.0


class Room:
    def __init__(self, size: int, *, drops: bool) -> None:
        self.size = size
        self._drops = drops
        #: Producers write `given`, under their mailbox's lock. The consumer writes the next three.
        self.given = 0
        self.taken = 0
        self.asleep = False
        self.slow = False  # set by a producer whose turns ran out; cleared on catching up
        self._lifts = 0
        # Guards _lifts and _wake_at. A producer sets _wake_at before it checks the level, and the
        # consumer lowers the level before it checks _wake_at: so no wake-up is missed. It is
        # re-entrant since a signal handler may cancel the run while the consumer holds it.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._wake_at = -1

    def make(self, token: CancelToken) -> bool:
        """If it is full, wait as long as the consumer deserves. False if that one has stalled."""
        if self.given - self.taken < self.size or self._lifts or self.slow:
            return True
        with token.on_cancel(self._wake):
            if self._drops:
                self.slow = not self._give_turns(token)
                return True
            taken = self.taken
            # Other producers may get the room first; that is no stall.
            while not self._wait_for_level(self.size - 1, STALL_SECONDS, token):
                if self.taken == taken:
                    return False
                taken = self.taken
            return True

    def _give_turns(self, token: CancelToken) -> bool:
        turns, waking_until = _TURNS, time.monotonic() + _WAKING_SECONDS
        while turns:
            if self._wait_for_level(self.size // 2, self.size * _TURN_SECONDS_PER_EVENT, token):
                return True
            if not self.asleep or time.monotonic() > waking_until:
                turns -= 1
        return False

    def _wait_for_level(self, level: int, seconds: float, token: CancelToken) -> bool:
        def ready() -> bool:
            self._wake_at = level
            return self.given - self.taken <= level or token.cancelled or self._lifts > 0

        with self._lock:
            return self._changed.wait_for(ready, seconds)

    def take(self) -> None:
        """The consumer has one more event."""
        self.taken += 1
        if self.given - self.taken <= self._wake_at:
            self._wake()

    def _wake(self) -> None:
        with self._lock:
            self._wake_at = -1
            self._changed.notify_all()

    def lift(self) -> None:
        """Hold no producer up, until a matching `lower`."""
        with self._lock:
            self._lifts += 1
            self._changed.notify_all()

    def lower(self) -> None:
        with self._lock:
            self._lifts -= 1
