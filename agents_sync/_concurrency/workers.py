"""Operating-system threads. All are daemons, and each ends when it has nothing left to do.

A `spawn`ed thread serves one run or one listener, and may run the user's code. A `Background`
thread serves many runs, so it must not.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar, copy_context
from typing import Any

from agents_sync._concurrency import django_state
from agents_sync._concurrency.waits import Wakeup
from agents_sync._log import logger

WorkerContext = Callable[[], AbstractContextManager[object]]

#: The worker contexts that enclosing `worker_context` blocks have added.
ambient_contexts: ContextVar[tuple[WorkerContext, ...]] = ContextVar("ambient", default=())

#: The `Scope` of the run whose code is making the current call, or `None` outside any run.
calling_scope: ContextVar[Any] = ContextVar("calling_scope", default=None)

_RETRY_SECONDS = 0.25

_this_thread = threading.local()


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


def prepare(role: str, target: Callable[[], object]) -> threading.Thread:
    """Make a thread that has the caller's context variables, time zone and language."""
    callers_state = django_state.capture()

    def run() -> None:
        with callers_state():
            target()

    return threading.Thread(
        target=copy_context().run, args=(run,), name=f"agents_sync-{role}", daemon=True
    )


def spawn(role: str, target: Callable[[], object]) -> threading.Thread:
    """Start a thread as `prepare` makes it. Raises `RuntimeError` if no thread can start."""
    thread = prepare(role, target)
    thread.start()
    return thread


def on_shared_thread() -> bool:
    """Whether the caller is a `Background` thread, for which many runs may be waiting."""
    return hasattr(_this_thread, "shared")


class Quota:
    """How many more jobs may run at once under one fan-out, those of inner fan-outs included."""

    def __init__(self, free: int, outer: "Quota | None") -> None:
        self.free = free
        self._quotas: tuple[Quota, ...] = (self, *outer._quotas) if outer else (self,)
        # Guards `free` of all quotas under one outermost: a slot is taken in several at once.
        self._lock: threading.RLock = outer._lock if outer else threading.RLock()

    @contextmanager
    def slots(self, wanted: int) -> Iterator[int]:
        """Take up to `wanted` free slots. It never waits, so a job cannot starve its own jobs."""
        with self._lock:
            taken = min(wanted, *[quota.free for quota in self._quotas])
            for quota in self._quotas:
                quota.free -= taken
        try:
            yield taken
        finally:
            with self._lock:
                for quota in self._quotas:
                    quota.free += taken


class Background:
    """A thread that calls `step` until it returns `None`, and that `start` brings back.

    `step` returns how many seconds may pass before its next call. If it raises, it is tried again.
    """

    def __init__(self, role: str, step: Callable[[], float | None]) -> None:
        self._name = f"agents_sync-{role}"
        self._step = step
        self._wakeup = Wakeup()
        # Guards both. The thread ends only if nobody has called `start` since its last step
        # began, so no caller relies on a thread that has already decided to end.
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._wanted = False

    def start(self) -> None:
        """Make sure that `step` is called again. Raises `RuntimeError` if no thread can start."""
        with self._lock:
            self._wanted = True
            if not (self._thread and self._thread.is_alive()):
                thread: threading.Thread = threading.Thread(
                    target=lambda: self._run(thread), name=self._name, daemon=True
                )
                thread.start()
                self._thread = thread

    def wake(self) -> None:
        """Have `step` called now, if the thread is running."""
        self._wakeup.set()

    def _run(self, thread: threading.Thread) -> None:
        _this_thread.shared = True
        try:
            self._loop(thread)
        finally:
            django_state.close_connections()

    def _loop(self, thread: threading.Thread) -> None:
        delay: float | None = 0
        while True:
            with self._lock:
                if self._thread is not thread:  # Its start was interrupted.
                    return
                if delay is None and not self._wanted:
                    self._thread = None
                    return
                self._wanted = False
            self._wakeup.wait(delay or 0)
            try:
                delay = self._step()
            except BaseException:
                logger.exception("The %s thread failed, and will try again", self._name)
                delay = _RETRY_SECONDS
