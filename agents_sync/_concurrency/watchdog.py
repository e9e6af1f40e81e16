"""One thread for every run's deadlines. It lives only while a timer is set.

Its callbacks cancel tokens, which shuts sockets down, and hand outcomes to queues. They do no
store I/O and run no user code, so no run can delay another's deadline.
"""

import heapq
import itertools
import threading
import time
from collections.abc import Callable
from functools import partial

from agents_sync._concurrency import forks
from agents_sync._concurrency.workers import Background
from agents_sync._log import logger

Cancel = Callable[[], None]


class Watchdog:
    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._reset()
        forks.in_child(self._reset)

    def _reset(self) -> None:
        # Guards both. A cancelled timer leaves _callbacks at once, and _due when convenient.
        self._lock = threading.RLock()
        self._callbacks: dict[int, Callable[[], object]] = {}
        self._due: list[tuple[float, int]] = []
        self._thread = Background("watchdog", self._step)

    def after(self, seconds: float, callback: Callable[[], object]) -> Cancel:
        """Call `callback` in `seconds`, unless the returned function is called first.

        Raises `RuntimeError`, and sets no timer, if the thread cannot start.
        """
        number = next(self._numbers)
        cancel = partial(self._cancel, number)
        try:
            with self._lock:
                heapq.heappush(self._due, (time.monotonic() + seconds, number))
                self._callbacks[number] = callback
                is_next = self._due[0][1] == number
            self._thread.start()
            if is_next:
                self._thread.wake()
        except BaseException:
            cancel()
            raise
        return cancel

    def _cancel(self, number: int) -> None:
        with self._lock:
            self._callbacks.pop(number, None)
            if len(self._due) > 2 * len(self._callbacks):
                self._due = sorted(timer for timer in self._due if timer[1] in self._callbacks)
            idle = not self._due
        if idle:
            self._thread.wake()

    def _step(self) -> float | None:
        while True:
            with self._lock:
                if not self._callbacks:
                    self._due.clear()
                    return None
                when, number = self._due[0]
                if (delay := when - time.monotonic()) > 0 and number in self._callbacks:
                    return delay
                heapq.heappop(self._due)
                callback = self._callbacks.pop(number, None)
            try:
                if callback:
                    callback()
            except Exception:
                logger.exception("A timer failed")


watchdog = Watchdog()
