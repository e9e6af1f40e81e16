"""A `queue=` that needs no broker. A pool of threads runs the turns, and one more sweeps.

They start when the runtime first uses its store, and end when it closes. The store says what there
is to do, so nothing is lost with the process, and several processes may each have one of these.
"""

import threading
import time
from contextlib import suppress
from typing import Any

from agents_sync._concurrency import django_state, forks
from agents_sync._concurrency.workers import Background
from agents_sync._log import logger
from agents_sync.checks import check_limit
from agents_sync.compose import overrides
from agents_sync.conversations.managed_queue import ManagedQueue, QueueHost
from agents_sync.errors import ConfigurationError, TenantMismatchError

_Ids = tuple[str, str | None]


class ThreadQueue(ManagedQueue):
    """Runs a runtime's submitted turns in this process, on up to `workers` threads.

    It sweeps once in each `lease`, and whenever a timer or an expiry is due. It starts when the
    runtime is first used, so that importing it starts nothing. At exit, Python waits for the turns
    that are running, unless the runtime was closed. The others stay in the store.
    """

    _drops_repeats = True
    _is_local = True

    def __init__(self, workers: int = 8) -> None:
        check_limit("workers", workers)
        self._workers = workers
        self._host: QueueHost | None = None
        self._reset()

    def _reset(self) -> None:
        """Make this process's state. A forked child, which has no threads, does it again."""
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
            if self._host is None:
                raise ConfigurationError("Pass this ThreadQueue as Runtime(queue=...) first.")
            self._sweeper.start()
            self._started = True

    def __call__(self, thread_id: str, tenant_id: str | None) -> None:
        """Have a worker call `runtime.work`. This does not block."""
        self.start()
        with self._lock:
            ids = thread_id, tenant_id
            self._waiting[ids] = overrides.current() or self._waiting.get(ids, {})
        self._hand_out()

    def _attach(self, host: QueueHost) -> None:
        if self._host is not None:
            raise ConfigurationError("A ThreadQueue serves one runtime. Make another.")
        self._host = host

    def _start(self) -> None:
        self.start()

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
        host = self._host
        assert host is not None
        try:
            with django_state.capture()(), overrides.applying(overridden):
                try:
                    with host.on_worker():
                        host.work(*ids)
                except TenantMismatchError:
                    pass  # The conversation was deleted, and another tenant has its id now.
                except BaseException:
                    if not host.closed:
                        logger.exception("Thread %r waits for the next sweep", ids[0])
        finally:
            with self._lock:
                self._running -= 1
            self._hand_out()

    def _sweep(self) -> float | None:
        host, now = self._host, time.time()
        if host is None or host.closed:
            return None
        with self._lock:
            if now < self._next_sweep:
                return self._next_sweep - now
            self._next_sweep = now + host.lease
        try:
            host.sweep()
            if (due := host.next_due(now)) is not None:
                self._wake_at(due)
        except Exception:
            if not host.closed:
                logger.exception("The sweep failed, and will be tried again")
        return 0.0
