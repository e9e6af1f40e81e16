"""How a run tells blocked code to stop."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from agents_sync._concurrency.waits import Wakeup


class Interrupted(BaseException):
    """Unwinds cancelled code. Not an `Exception`, so that no error handler swallows it."""


class CancelToken:
    """Tells a model call to stop.

    Set once, from any thread. `cancelled` is a plain attribute, cheap to read per token.
    """

    def __init__(self) -> None:
        self.cancelled = False
        # Guards _callbacks, and is held while they run: once `on_cancel` has exited, its
        # callback is neither running nor due, so it cannot hit a socket that is back in the pool.
        self._lock = threading.RLock()
        self._callbacks: dict[object, Callable[[], object]] = {}

    def cancel(self) -> None:
        """Cancel the work that holds this token. Any thread may call it, any number of times."""
        with self._lock:
            if not self.cancelled:
                self.cancelled = True
                for callback in self._callbacks.values():
                    callback()

    def check(self) -> None:
        """Raise `Interrupted` if cancelled."""
        if self.cancelled:
            raise Interrupted

    @contextmanager
    def on_cancel(self, callback: Callable[[], object]) -> Iterator[None]:
        """Call `callback` if the token is, or becomes, cancelled within the block.

        It runs in the cancelling thread, and must not block, raise or use this token.
        """
        key = object()
        try:
            with self._lock:
                self._callbacks[key] = callback
                if self.cancelled:
                    callback()
            yield
        finally:
            with self._lock:
                self._callbacks.pop(key, None)

    def sleep(self, seconds: float) -> None:
        """Block for `seconds`, or raise `Interrupted` as soon as the token is cancelled."""
        woken = Wakeup()
        with self.on_cancel(woken.set):
            woken.wait(seconds)
        self.check()
