"""The lock to use in a `with` block, which Ctrl-C cannot leave held."""

import sys
import threading
from contextlib import suppress
from functools import cache
from typing import Any


def new_lock() -> "threading.RLock":
    """A re-entrant lock."""
    lock = threading.RLock()
    base: type = type(lock)
    return lock if sys.version_info < (3, 14) else _guarded(base)()


@cache
def _guarded(base: Any) -> Any:
    """Subclass the standard lock, or gevent's, to give it an `__enter__` written in Python.

    From Python 3.14, Ctrl-C can come between a built-in `__enter__` and the start of the `with`
    block, which leaves the lock held. An `__enter__` written in Python has no such gap.
    """

    class Lock(base):  # type: ignore[misc]
        __slots__ = ()

        def __enter__(self) -> None:
            try:
                self.acquire()
            except BaseException:
                with suppress(RuntimeError):  # It was interrupted before it had the lock.
                    self.release()
                raise

    return Lock
