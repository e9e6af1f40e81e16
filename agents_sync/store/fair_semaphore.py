"""A semaphore that serves threads in the order they came."""

import threading
import time
from collections import deque
from collections.abc import Callable

_CHECK_SECONDS = 0.25


class FairSemaphore:
    """Lets `slots` threads in at once.

    With a plain lock, a thread that has just left can get back in ahead of those asleep. Among
    hundreds of runs, the one that renews the leases could then wait until they had run out.

    A waiter calls `while_waiting` now and then, with the time at which it came. If that raises,
    the waiter leaves the queue.
    """

    def __init__(
        self, slots: int = 1, while_waiting: Callable[[float], None] | None = None
    ) -> None:
        self._while_waiting = while_waiting
        # Guards _free and _waiting. A slot passes straight to the first waiter, so _free is
        # above zero only while nobody waits.
        self._lock = threading.Lock()
        self._free = slots
        self._waiting: deque[threading.Lock] = deque()

    def __enter__(self) -> None:
        turn = threading.Lock()
        turn.acquire()
        with self._lock:
            if self._free:
                self._free -= 1
                return
            self._waiting.append(turn)
        try:
            if self._while_waiting is None:
                turn.acquire()
                return
            since = time.monotonic()
            while not turn.acquire(timeout=_CHECK_SECONDS):
                self._while_waiting(since)
        except BaseException:  # Ctrl-C or a killed greenlet must not take a slot with it.
            with self._lock:
                if turn in self._waiting:
                    self._waiting.remove(turn)
                else:
                    self._pass_on()
            raise

    def __exit__(self, *exc_info: object) -> None:
        with self._lock:
            self._pass_on()

    def _pass_on(self) -> None:
        if self._waiting:
            self._waiting.popleft().release()
        else:
            self._free += 1
