"""Clean-up that the cycle collector may set off, as when it finalises a dropped iterator.

The collector interrupts any code, even ours while it holds a lock that the clean-up needs.
"""

import _thread
import gc
from collections.abc import Callable
from contextlib import suppress
from functools import partial


class _Collecting(_thread.RLock):  # type: ignore[misc]
    """Held by the thread in which the collector is running."""

    start = property(_thread.RLock.acquire)
    stop = property(_thread.RLock.release)


_collecting = _Collecting()

# The collector calls this with "start" or "stop", which reads the property of that name. No
# Python code runs: a Ctrl-C pressed during a collection would be raised in it, and be lost.
gc.callbacks.append(partial(getattr, _collecting))


def put_off(action: Callable[[], object]) -> bool:
    """If the collector is making this call, leave `action` to another thread and return True."""
    if not _collecting._is_owned():  # type: ignore[attr-defined]
        return False
    with suppress(RuntimeError):  # no thread can start while Python exits
        _thread.start_new_thread(action, ())  # `threading` would take locks of its own
    return True
