"""A `queue=` that needs no broker. A pool of threads runs the turns, and one more sweeps.

They start when the runtime first uses its store, and end when it closes. The store says what there
is to do, so nothing is lost with the process, and several processes may each have one of these.
"""

import math
import threading
import time
from contextlib import suppress
from typing import Any

from agents_sync._concurrency import django_state, forks
from agents_sync._concurrency.workers import Background
from agents_sync._log import logger
from agents_sync.checks import check_limit
from agents_sync.compose import overrides
from agents_sync.errors import ConfigurationError, TenantMismatchError
from agents_sync.runtime import Runtime

_Ids = tuple[str, str | None]


class ThreadQueue:
    """Runs a runtime's submitted turns in this process, on up to `workers` threads.

    It sweeps once in each `lease`, and whenever a timer or an expiry is due. It starts when the
    runtime is first used, so that importing it starts nothing. At exit, Python waits for the turns
    that are running, unless the runtime was closed. The others stay in the store.
    """

    def __init__(self, workers: int = 8) -> None:
        check_limit("workers", workers)
        self._workers = workers
        self._runtime: Runtime | None = None
        self._reset()

    def _reset(self) -> None:
        """A forked child does this again, since it has none of the parent's threads."""
        from concurrent.futures import ThreadPoolExecutor  # Most programs never need it.

        self._origin = forks.Origin()
        self._pool = ThreadPoolExecutor(self._workers, "agents_sync-queue")
        self._sweeper = Background("sweep", self._sweep)
        self._started = False
        # Guards all below. Turns wait here and not in the pool, which would run them all at exit.
        self._lock = threading.RLock()
        # Each has its submitter's overrides, so that a test's scripted model reaches the worker.
        self._waiting: dict[_Ids, Any] = {}
        self._running = 0
        self._next_sweep = 0.0

    def start(self) -> None:
        """Begin to sweep now. Only a process that does nothing else with the runtime needs this."""
        if self._origin.inherited:
            self._reset()
        if not self._started:
            if self._runtime is None:
                raise ConfigurationError("Pass this ThreadQueue as Runtime(queue=...) first.")
            self._sweeper.start()
            self._started = True

    _start = start  # A runtime calls this whenever it is used.

    def __call__(self, thread_id: str, tenant_id: str | None) -> None:
        """Have a worker call `runtime.work`. This does not block."""
        self.start()
        with self._lock:
            ids = thread_id, tenant_id
            self._waiting[ids] = overrides.current() or self._waiting.get(ids, {})
        self._hand_out()

    def _serve(self, runtime: Runtime) -> None:
        """A runtime calls this on its queue."""
        if self._runtime is not None:
            raise ConfigurationError("A ThreadQueue serves one runtime. Make another.")
        self._runtime = runtime

    def _wake_at(self, moment: float) -> None:
        """Sweep at this Unix time, unless a sweep comes sooner."""
        with self._lock:
            self._next_sweep = min(self._next_sweep, moment)
        self._sweeper.wake()

    def _close(self) -> None:
        if not self._origin.inherited:
            self._pool.shutdown(wait=False)
            self._sweeper.wake()

    def _hand_out(self) -> None:
        with self._lock, suppress(RuntimeError):  # The runtime has closed, or Python is exiting.
            while self._waiting and self._running < self._workers:
                ids = next(iter(self._waiting))
                self._pool.submit(self._work, ids, self._waiting[ids])
                del self._waiting[ids]
                self._running += 1

    def _work(self, ids: _Ids, overridden: Any) -> None:
        runtime: Any = self._runtime
        try:
            with django_state.capture()(), overrides.applying(overridden):
                try:
                    with runtime._on_worker():
                        runtime.work(*ids)
                except TenantMismatchError:
                    pass  # Its id was used again.
                except BaseException:
                    if not runtime._registry.closed:
                        logger.exception("Thread %r waits for the next sweep", ids[0])
        finally:
            with self._lock:
                self._running -= 1
            self._hand_out()

    def _sweep(self) -> float | None:
        runtime: Any = self._runtime
        if runtime._registry.closed:
            return None
        storage, now = runtime._storage, time.time()
        with self._lock:
            if now < self._next_sweep:
                return self._next_sweep - now
            self._next_sweep = now + storage.lease
        try:
            runtime.sweep()
            for row in storage.store.due_threads(math.inf, limit=1, after=(now, "")):
                self._wake_at(row.due_at)
        except Exception:
            if not runtime._registry.closed:
                logger.exception("The sweep failed, and will be tried again")
        return 0.0
