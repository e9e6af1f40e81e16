"""A flag that is set once, and that Ctrl-C cannot break.

`threading.Event` takes its lock in Python code. An interrupt there leaves it locked, so that the
run could never end. This has no lock, and an interrupted `set` can be repeated.
"""

import queue
import threading
from contextlib import suppress


class Latch:
    def __init__(self) -> None:
        # `set` writes _set before it reads _bells, and `wait` does the reverse: so when they
        # race, at least one sees the other.
        self._set = False
        self._bells: list[queue.SimpleQueue[None]] = []

    def is_set(self) -> bool:
        return self._set

    def set(self) -> None:
        self._set = True
        for bell in self._bells.copy():
            bell.put(None)

    def wait(self, timeout: float | None = None) -> bool:
        bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._bells.append(bell)
        try:
            if not self._set:
                with suppress(queue.Empty):
                    bell.get(timeout=None if timeout is None else waitable(timeout))
        finally:
            self._bells.remove(bell)
        return self._set


def waitable(seconds: float) -> float:
    """A time-out that is past, or infinite, as the nearest that a wait accepts."""
    return min(max(seconds, 0), threading.TIMEOUT_MAX / 2)
