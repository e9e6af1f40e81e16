"""Waits that Ctrl-C is sure to end.

Python runs a signal's handler only in the main thread, between two instructions. A signal that
comes just before that thread blocks does not wake it, so the main thread waits in short slices.
"""

import math
import queue
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

_SLICE_SECONDS = 0.1


def in_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def waitable(seconds: float) -> float:
    """Clamp a time-out that is negative or infinite to what a wait accepts."""
    return min(max(seconds, 0), threading.TIMEOUT_MAX / 2)


def time_slices(seconds: float | None = None) -> Iterator[float | None]:
    """Time-outs to wait for in turn, until `seconds` have passed. `None` means no limit."""
    if not in_main_thread():
        yield None if seconds is None else waitable(seconds)
        return
    left = math.inf if seconds is None else seconds
    limit = time.monotonic() + left
    yield waitable(min(left, _SLICE_SECONDS))
    while (left := limit - time.monotonic()) > 0:
        yield min(left, _SLICE_SECONDS)


def next_item(items: queue.SimpleQueue[T]) -> T:
    """Like `items.get()`."""
    timeout = _SLICE_SECONDS if in_main_thread() else None
    while True:
        with suppress(queue.Empty):
            return items.get(timeout=timeout)
