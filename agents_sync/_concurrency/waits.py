"""Waits that end on time, and that Ctrl-C is sure to end.

Python runs a signal's handler only in the main thread, between two instructions. A signal that
comes just before that thread blocks does not wake it, so the main thread waits in short slices.
"""

import math
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

_SLICE_SECONDS = 0.1


def in_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def waitable(seconds: float) -> float:
    """Clamp a time-out that is negative or infinite to what a wait accepts."""
    return min(max(seconds, 0), threading.TIMEOUT_MAX / 2)


def longest_wait() -> float | None:
    """The time-out for one slice of a wait that has no limit."""
    return _SLICE_SECONDS if in_main_thread() else None


def time_slices(seconds: float | None) -> Iterator[float]:
    """Time-outs to wait for in turn, until `seconds` have passed. `None` means no limit.

    Any thread but the main one gets the whole time as one slice.
    """
    left = math.inf if seconds is None else seconds
    if not in_main_thread():
        yield waitable(left)
        return
    limit = time.monotonic() + left
    yield waitable(min(left, _SLICE_SECONDS))
    while (left := limit - time.monotonic()) > 0:
        yield min(left, _SLICE_SECONDS)


class Wakeup:
    """Wakes one waiting thread, or ends its next wait. Any thread or signal handler may `set` it.

    A handler that sets a `threading.Event` can deadlock on its lock. And in Python 3.11, a
    `queue.SimpleQueue` waits for ever if its time-out passes while the thread is held up.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lock.acquire()

    def set(self) -> None:
        try:
            self._lock.release()
        except RuntimeError:  # It is set already.
            return

    def wait(self, seconds: float | None = None) -> bool:
        """Block until it is set, and clear it. False if `seconds` passed first."""
        return any(self._lock.acquire(timeout=timeout) for timeout in time_slices(seconds))


class Latch:
    """A flag that is set once. Unlike `threading.Event`, a signal handler may set it."""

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


def get(items: "queue.Queue[T]", seconds: float | None = None) -> T:
    """Like `items.get(timeout=seconds)`, but Ctrl-C is sure to end it."""
    for timeout in time_slices(seconds):
        with suppress(queue.Empty):
            return items.get(timeout=timeout)
    raise queue.Empty
