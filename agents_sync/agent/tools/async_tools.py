"""Runs an async tool's coroutine for a worker that waits for it. Imported on first use.

The loop is that of the run's async caller, if it has one. Otherwise a tenant's call gets a new loop
on its own worker, so that a tool which blocks delays no other run. Runs with no tenant share one
loop, so that a script's pooled client works from one call to the next. That loop's thread lives
only while a tool is running.
"""

import asyncio
import sys
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from typing import Any

from agents_sync._concurrency import django_state, forks
from agents_sync._concurrency.event_loop import tool_loop
from agents_sync._concurrency.workers import Background
from agents_sync.errors import ToolError
from agents_sync.model import CancelToken
from agents_sync.model.cancel import Interrupted, on_cancel_inline

# Nothing reports a loop that stops with a task still waiting, so the worker checks this often.
_LOOK_SECONDS = 0.2
_EXECUTOR_THREADS = 1024
_WRONG_LOOP = (
    "This call of an async tool had an event loop of its own, and used something that belongs to "
    "another. Open the client inside the tool, use a sync client in a plain `def`, or start the "
    "run with `ainvoke` on the client's loop."
)


def run_async(coroutine: Coroutine[Any, Any, Any], token: CancelToken, *, for_tenant: bool) -> Any:
    """Block until the coroutine ends. Cancelling `token` cancels its task."""
    result: Future[Any] = Future()
    main = _await(coroutine, token, result, django_state.capture_locale())
    where = tool_loop.get()
    if isinstance(where, str):
        _run_alone(main, result)
    else:
        with where.for_tool() as loop:
            if loop:
                _run_on(loop, main, lambda: token.cancelled and not loop.is_running())
            elif for_tenant and not _threads_are_greenlets():
                _run_alone(main, result)
            else:
                with _shared.running() as shared:
                    _run_on(shared, main, lambda: False)
    if result.done():
        return result.result()
    raise Interrupted if token.cancelled else ToolError("The tool's own task was cancelled.")


def _threads_are_greenlets() -> bool:
    """Whether gevent has put all workers on one thread, where only one loop can run."""
    monkey = sys.modules.get("gevent.monkey")
    return bool(monkey and monkey.is_module_patched("threading"))


def _run_alone(main: Coroutine[Any, Any, None], result: Future[Any]) -> None:
    with asyncio.Runner() as runner:
        runner.get_loop().set_default_executor(_Executor())
        runner.run(main)
    error = result.exception() if result.done() else None
    if isinstance(error, RuntimeError) and "loop" in str(error):
        error.add_note(_WRONG_LOOP)


def _run_on(
    loop: asyncio.AbstractEventLoop, main: Coroutine[Any, Any, None], give_up: Callable[[], bool]
) -> None:
    ended: Future[None] = Future()
    task = asyncio.run_coroutine_threadsafe(main, loop)
    task.add_done_callback(lambda task: ended.set_result(None))
    while wait([ended], _LOOK_SECONDS).not_done and not (loop.is_closed() or give_up()):
        pass


async def _await(
    coroutine: Coroutine[Any, Any, Any],
    token: CancelToken,
    result: Future[Any],
    activate_locale: Callable[[], None],
) -> None:
    """Await the tool. Any exception goes to `result`, or a `SystemExit` would stop the loop."""
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task is not None

    def cancel() -> None:
        with suppress(RuntimeError):  # The loop has been closed.
            loop.call_soon_threadsafe(task.cancel)

    tool_loop.set("own")
    activate_locale()
    try:
        with on_cancel_inline(token, cancel), closing(coroutine):
            token.check()  # The loop may have been busy, or stopped, since the tool was called.
            async with django_state.borrow_in_async():
                value = await coroutine
            result.set_result(value)
    except (asyncio.CancelledError, GeneratorExit):
        pass
    except BaseException as error:
        result.set_exception(error)


class _Executor(ThreadPoolExecutor):
    """Runs `asyncio.to_thread` for our loops, and closes the connections that it opens."""

    def __init__(self) -> None:
        super().__init__(_EXECUTOR_THREADS, "agents_sync-executor")

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Shut down without waiting, since a cancelled tool may have left a thread behind."""
        super().shutdown(wait=False, cancel_futures=cancel_futures)

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        def call() -> Any:
            try:
                return function(*args, **kwargs)
            finally:
                django_state.close_connections()

        return super().submit(call)


class _SharedLoop:
    def __init__(self) -> None:
        # A forked child keeps its parent's loops, since closing one would break it in the parent.
        self._loops: list[asyncio.AbstractEventLoop] = []
        self._reset()
        forks.in_child(self._reset)

    def _reset(self) -> None:
        self._lock = threading.RLock()  # Guards the two below.
        self._loop: asyncio.AbstractEventLoop | None = None
        self._users = 0
        self._thread = Background("loop", self._step)

    @contextmanager
    def running(self) -> Iterator[asyncio.AbstractEventLoop]:
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                self._loops.append(self._loop)
            self._users += 1
        try:
            self._thread.start()
            yield self._loop
        finally:
            with self._lock:
                self._users -= 1
            self._loop.call_soon_threadsafe(self._stop_if_idle)

    def _stop_if_idle(self) -> None:
        if self._loop and not self._users:
            self._loop.stop()

    def _step(self) -> float | None:
        if not (self._loop and self._users):
            return None
        # The loop's own executor would keep its threads for ever, and has too few for all runs.
        executor = _Executor()
        self._loop.set_default_executor(executor)
        try:
            self._loop.run_forever()
        finally:
            executor.shutdown()
        return 0.0


_shared = _SharedLoop()
