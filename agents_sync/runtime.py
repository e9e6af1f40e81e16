"""Where runs run and threads are kept."""

import atexit
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

from agents_sync._concurrency import forks
from agents_sync._concurrency.interrupts import without_deadlock
from agents_sync._concurrency.waits import wait_all
from agents_sync._concurrency.workers import WorkerContext
from agents_sync.checks import check_list, check_seconds
from agents_sync.conversations.conversations import Conversations
from agents_sync.conversations.queue import TurnQueue
from agents_sync.conversations.status import ThreadStatus, status_of
from agents_sync.conversations.storage import Storage
from agents_sync.errors import ConfigurationError, InputError
from agents_sync.hooks.callbacks import guardrails
from agents_sync.hooks.middleware import Middleware
from agents_sync.kernel.context import Member
from agents_sync.kernel.registry import ActiveRun, Policy, Registry
from agents_sync.store import open_store
from agents_sync.store.base import Store
from agents_sync.streaming.subscription import (
    CAPACITY,
    AnyListener,
    listener_policy,
)

_CLOSE_SECONDS = 5.0
_EXIT_SECONDS = 0.5
_UNWIND_SECONDS = 0.5

_runtimes: weakref.WeakSet["Runtime"] = weakref.WeakSet()
_registries: weakref.WeakSet[Registry] = weakref.WeakSet()


class Runtime(Conversations):
    """Serves any number of agents and threads. An idle one has no operating-system threads.

    `store` is a `Store`, or a URL: `memory://`, `sqlite:///runs.db` or `postgresql://...`.
    Without one, only runs with no `thread_id` are possible. `lease` is how long a crashed run
    keeps its thread. `poll_interval` is how soon another process's cancellations are seen and,
    unless `watch` is false, its commits. Every worker runs inside `worker_context()`.

    `middleware` goes around every agent's own. `input_guardrails` see each turn's input before
    anything stores it. `listeners` get the events of every run.

    `queue(thread_id, tenant_id)` is called for each submitted turn. It must have some worker
    call `work` with those arguments. `relay` is a Redis URL. With it, followers also get the live
    events of other processes' runs.
    """

    def __init__(
        self,
        store: Store | str | None = None,
        *,
        lease: float = 30.0,
        poll_interval: float = 0.25,
        watch: bool = True,
        worker_context: WorkerContext | None = None,
        middleware: Sequence[Middleware] = (),
        input_guardrails: Sequence[Callable[..., Any]] = (),
        listeners: Sequence[AnyListener] = (),
        queue: Callable[[str, str | None], object] | None = None,
        relay: str | None = None,
    ) -> None:
        check_seconds("lease", lease, finite=True)
        check_seconds("poll_interval", poll_interval)
        if not isinstance(store, Store | str | None):
            raise ConfigurationError(
                f"store is a Store or a URL such as 'sqlite:///runs.db', not a "
                f"{type(store).__name__}."
            )
        if worker_context is not None and not callable(worker_context):
            raise ConfigurationError(
                "worker_context is a function that returns a context manager. Do not call it."
            )
        self._policy = Policy(
            worker_contexts=(worker_context,) if worker_context else (),
            middleware=tuple(check_list("middleware", middleware, Middleware)),
            input_guardrails=guardrails("input", check_list("input_guardrails", input_guardrails)),
            listeners=tuple(
                (each, listener_policy(each, CAPACITY, "drop", False))
                for each in check_list("listeners", listeners)
            ),
        )
        self._queue = TurnQueue(queue)
        if relay is not None and store is None:
            raise ConfigurationError(
                "A relay carries the live events of stored threads, so it needs a store too."
            )
        self._relay_url = relay
        self._owns_store = isinstance(store, str)
        self._store = open_store(store) if isinstance(store, str) else store
        self._timing = (lease, poll_interval, watch)
        self._make_registry()
        if serve := getattr(queue, "_serve", None):  # A CeleryQueue's tasks call `work`.
            serve(self)
        _runtimes.add(self)

    def _make_registry(self) -> None:
        """A forked child does this again, since it has none of the parent's runs or claims."""
        relay = None
        if self._relay_url is not None:
            from agents_sync.conversations.relay.relay import Relay

            relay = Relay(self._relay_url)
        storage = Storage(self._store, *self._timing, relay) if self._store is not None else None
        self._registry = Registry(storage, self._policy)
        _registries.add(self._registry)

    def _with_store(self, url: str) -> "Runtime":
        """A new runtime with this one's policy and registered runnables, and no queue or relay."""
        other = Runtime(url)
        other._policy = self._policy
        other._queue.registered.update(self._queue.registered)
        other._make_registry()
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy of a runnable shares its runtime."""
        return self

    def register(
        self,
        runnable: Member[Any, Any],
        *,
        context: Callable[[ThreadStatus], object] | None = None,
    ) -> None:
        """Let `work` and `sweep` run the turns of `runnable`, which they know by its name.

        A run's `context` is never stored, so a worker gets it from `context(status)`.
        """
        self._queue.register(runnable, context)

    def work(self, thread_id: str, tenant_id: str | None = None) -> ThreadStatus | None:
        """Run the thread's queued turn in this thread, or continue its interrupted one.

        Repeating this is safe. It returns how the thread then stands, or `None` if it is gone.
        "running" means that another worker holds it, and may have died: try again later.
        A turn's failure is stored and logged, not raised.
        """
        if row := self._find(thread_id, tenant_id):
            self._queue.work(self._registry, row)
            if relay := self._storage.relay:  # Some queues end the process, with no exit hooks.
                relay.flush()
            row = self._find(thread_id, tenant_id)
        return status_of(row) if row else None

    def sweep(self) -> int:
        """Queue again every tenant's registered turns that no worker has, and return how many.

        Those are turns that were interrupted, were cancelled by a shutdown, or have been queued
        for longer than a lease. With no `queue`, this runs them, one after another.
        """
        self._registry.check_open()
        return self._queue.sweep(self._registry)

    def close(self, timeout: float = _CLOSE_SECONDS) -> None:
        """Give runs `timeout` seconds to finish, cancel the rest and release their claims.

        Thread subscriptions are disconnected. A store that was given as a URL is closed.
        A signal handler may call this.
        """
        if timeout != 0:
            check_seconds("timeout", timeout, InputError)
        runs = self._registry.close()
        try:
            _wait_for(runs, timeout)
        finally:
            without_deadlock(partial(self._shut_down, runs))

    def _shut_down(self, runs: set[ActiveRun]) -> None:
        _stop(runs)
        self._close_storage()

    def _close_storage(self) -> None:
        if self._store is not None:
            self._registry.storage.subscriptions.close()
            if relay := self._registry.storage.relay:
                relay.close()
            if self._owns_store:  # A run that is still being admitted needs it to free its claim.
                self._registry.when_idle(self._store.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exc_info: object) -> None:
        # From here, `close` would take its caller for the runtime, and use another thread.
        runs = self._registry.close()
        try:
            _wait_for(runs, 0 if kind is KeyboardInterrupt else _CLOSE_SECONDS)
        finally:
            self._shut_down(runs)


def _wait_for(runs: set[ActiveRun], seconds: float) -> None:
    wait_all([run.finished.wait for run in runs if not run.is_caller], seconds)


def _stop(runs: set[ActiveRun]) -> None:
    for run in runs:
        run.cancel("shutdown")
    _wait_for(runs, _UNWIND_SECONDS)
    for run in runs:
        run.finish()


@atexit.register
def _at_exit() -> None:
    # A session can outlive the Runtime object that it came from, so this goes by registry.
    runs = {run for each in list(_registries) if not each.origin.inherited for run in each.close()}
    try:
        # Unlike `_wait_for`, this waits for the main thread's run: another thread may be ending it.
        wait_all([run.finished.wait for run in runs], _EXIT_SECONDS)
    finally:
        _stop(runs)
    for runtime in list(_runtimes):
        runtime._close_storage()


def _after_fork() -> None:
    for runtime in list(_runtimes):
        if not runtime._registry.closed:
            runtime._make_registry()


forks.in_child(_after_fork)

#: Serves the runnables that were given no runtime.
default_runtime = Runtime()
