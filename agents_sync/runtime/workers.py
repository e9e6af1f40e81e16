"""Operating-system threads. All are daemons, and each ends when it has nothing left to do."""

import logging
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar, copy_context
from typing import TYPE_CHECKING

from agents_sync.runtime.latch import waitable

if TYPE_CHECKING:
    from agents_sync.runtime.run import Run

WorkerContext = Callable[[], AbstractContextManager[object]]

logger = logging.getLogger("agents_sync")

ambient_contexts: ContextVar[tuple[WorkerContext, ...]] = ContextVar("ambient", default=())

#: The runs whose code is making the current call, innermost last.
enclosing_runs: ContextVar[tuple["Run", ...]] = ContextVar("enclosing", default=())


@contextmanager
def worker_context(factory: WorkerContext) -> Iterator[None]:
    """Runs started within this block enter `factory()` on their workers, like the runtime's own."""
    reset = ambient_contexts.set((*ambient_contexts.get(), factory))
    try:
        yield
    finally:
        ambient_contexts.reset(reset)


@contextmanager
def within(factories: Iterable[WorkerContext]) -> Iterator[None]:
    """Enter each context. They see what the block raises, but cannot swallow it."""
    raised: list[BaseException] = []
    with ExitStack() as stack:
        try:
            for factory in factories:
                stack.enter_context(factory())
            yield
        except BaseException as error:
            raised.append(error)
            raise
    if raised:
        raise raised.pop()


def spawn(role: str, target: Callable[[], object]) -> threading.Thread:
    """Start a thread that has the caller's context variables."""
    thread = threading.Thread(
        target=copy_context().run, args=(target,), name=f"agents_sync-{role}", daemon=True
    )
    thread.start()
    return thread


class Background:
    """A thread that calls `step` until it returns `None`, and that `poke` brings back.

    `step` must not raise. It returns how many seconds may pass before its next call.
    """

    def __init__(self, role: str, step: Callable[[], float | None]) -> None:
        self._name = f"agents_sync-{role}"
        self._step = step
        # Not an Event: a Ctrl-C in its `set` can leave it locked, and every later run stuck.
        self._pokes: queue.SimpleQueue[None] = queue.SimpleQueue()
        # Guards _thread. The thread leaves only if not poked, in one hold, so a poke never
        # goes to a thread that has already decided to end.
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    @property
    def running(self) -> bool:
        return self._thread is not None

    def poke(self) -> None:
        with self._lock:
            self.wake()
            if self._thread is None:
                thread: threading.Thread = threading.Thread(
                    target=lambda: self._loop(thread), name=self._name, daemon=True
                )
                thread.start()
                self._thread = thread

    def wake(self) -> None:
        """Have `step` called now, if the thread is running."""
        if self._pokes.empty():
            self._pokes.put(None)

    def _loop(self, thread: threading.Thread) -> None:
        with self._lock:
            if self._thread is not thread:  # its start was interrupted
                return
        delay: float | None = 0
        while True:
            with self._lock:
                if delay is None and self._pokes.empty():
                    self._thread = None
                    return
            with suppress(queue.Empty):
                self._pokes.get(timeout=waitable(delay or 0))
            delay = self._step()
