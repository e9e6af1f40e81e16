"""How a run tells blocked code to stop."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from agents_sync._concurrency.waits import Latch, Wakeup
from agents_sync._concurrency.workers import prepare
from agents_sync._log import logger


class Interrupted(BaseException):
    """Unwinds cancelled code. Not an `Exception`, so that no error handler swallows it."""


class CancelToken:
    """Tells a model call to stop.

    Set once, from any thread. `cancelled` is a plain attribute, cheap to read per token.
    """

    def __init__(self) -> None:
        self.cancelled = False
        # Guards _callbacks, and is held while they run: once `on_cancel_inline` has exited, its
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

        It runs on a thread of its own, so it may block, and the block does not end until it has
        returned. What it raises is logged.
        """
        returned, due = Latch(), []

        def call() -> None:
            try:
                callback()
            except Exception:
                logger.exception("An on_cancel callback raised")
            finally:
                returned.set()

        # Made here, so that the callback has this caller's context and not the canceller's.
        thread = prepare("on-cancel", call)

        def start() -> None:
            try:
                thread.start()
            except RuntimeError:  # No thread can start, as when Python is exiting.
                call()
            due.append(returned)

        if self.cancelled:
            call()
            yield
            return
        try:
            with on_cancel_inline(self, start):
                yield
        finally:
            if due:
                returned.wait()

    def sleep(self, seconds: float) -> None:
        """Block for `seconds`, or raise `Interrupted` as soon as the token is cancelled."""
        woken = Wakeup()
        with on_cancel_inline(self, woken.set):
            woken.wait(seconds)
        self.check()


@contextmanager
def on_cancel_inline(token: CancelToken, callback: Callable[[], object]) -> Iterator[None]:
    """Like `token.on_cancel`, but `callback` runs in the cancelling thread.

    That may be the watchdog, which serves every run. So this is for the library's own callbacks,
    such as shutting a socket down, which neither block nor raise.
    """
    key = object()
    try:
        with token._lock:
            token._callbacks[key] = callback
            if token.cancelled:
                callback()
        yield
    finally:
        with token._lock:
            token._callbacks.pop(key, None)
