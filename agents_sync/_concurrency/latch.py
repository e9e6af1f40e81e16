"""A flag that is set once. Ctrl-C cannot break it, unlike `threading.Event`."""

import time
from collections.abc import Callable, Iterable

from agents_sync._concurrency.waits import Wakeup


class Latch:
    def __init__(self) -> None:
        # `set` writes _set before it reads _waiters, and `wait` does the reverse. So when they
        # race, at least one sees the other.
        self._set = False
        self._waiters: list[Wakeup] = []

    def is_set(self) -> bool:
        return self._set

    def set(self) -> None:
        self._set = True
        for waiter in self._waiters.copy():
            waiter.set()

    def wait(self, timeout: float | None = None) -> bool:
        waiter = Wakeup()
        self._waiters.append(waiter)
        try:
            if not self._set:
                waiter.wait(timeout)
        finally:
            self._waiters.remove(waiter)
        return self._set


def wait_all(waits: Iterable[Callable[[float], bool]], seconds: float) -> bool:
    """Call each wait with what is left of `seconds`. Returns whether all of them succeeded."""
    limit = time.monotonic() + seconds
    return all(wait(limit - time.monotonic()) for wait in waits)
