"""Where runs run and threads are kept."""

import atexit
import math
import os
import time
import weakref
from typing import Self

from agents_sync.errors import ConfigurationError, InputError
from agents_sync.events import DurableEvent
from agents_sync.model import Message
from agents_sync.model.messages import well_formed
from agents_sync.runtime.engine import Engine, Storage
from agents_sync.runtime.job import check_id, check_seconds
from agents_sync.runtime.mailbox import Overflow
from agents_sync.runtime.records import read_contents, read_events
from agents_sync.runtime.subscription import CAPACITY, AnyListener, Subscription, listener_policy
from agents_sync.runtime.threads import ThreadStatus, cancel_thread, status_of
from agents_sync.runtime.workers import WorkerContext
from agents_sync.store import open_store, rules
from agents_sync.store.base import Store, ThreadRow

_EXIT_SECONDS = 0.5
_UNWIND_SECONDS = 0.5

_runtimes: weakref.WeakSet["Runtime"] = weakref.WeakSet()
_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


class Runtime:
    """Serves any number of agents and threads. An idle one has no operating-system threads.

    `store` is a `Store`, or a URL: `memory://`, `sqlite:///runs.db` or `postgresql://...`.
    Without one, only runs with no `thread_id` are possible. `lease` is how long a crashed run
    keeps its thread. `poll_interval` is how soon another process's cancellations are seen and,
    unless `watch` is false, its commits. Every worker runs inside `worker_context()`.

    The methods that take a thread block on the store. If the thread is another tenant's, they
    raise `TenantMismatchError`.
    """

    def __init__(
        self,
        store: Store | str | None = None,
        *,
        lease: float = 30.0,
        poll_interval: float = 0.25,
        watch: bool = True,
        worker_context: WorkerContext | None = None,
    ) -> None:
        check_seconds("lease", lease, ConfigurationError)
        check_seconds("poll_interval", poll_interval, ConfigurationError)
        if lease == math.inf:
            raise ConfigurationError("lease must be finite, or a crashed run would never let go.")
        if not isinstance(store, Store | str | None):
            raise ConfigurationError(
                f"store is a Store or a URL such as 'sqlite:///runs.db', not a "
                f"{type(store).__name__}."
            )
        if worker_context is not None and not callable(worker_context):
            raise ConfigurationError(
                "worker_context is a function that returns a context manager. Do not call it."
            )
        self._owns_store = isinstance(store, str)
        self._store = open_store(store) if isinstance(store, str) else store
        self._timing = (lease, poll_interval, watch)
        self._worker_context = worker_context
        self._begin()
        _runtimes.add(self)

    def _begin(self) -> None:
        storage = Storage(self._store, *self._timing) if self._store is not None else None
        self._engine = Engine(storage, self._worker_context)
        _engines.add(self._engine)

    def _find(self, thread_id: str, tenant_id: str | None) -> ThreadRow | None:
        check_id("thread_id", thread_id, optional=False)
        check_id("tenant_id", tenant_id)
        self._engine.check_open()
        row = self._engine.storage.store.thread(thread_id)
        if row:
            row.check_tenant(tenant_id)
        return row

    def status(self, thread_id: str, *, tenant_id: str | None = None) -> ThreadStatus:
        """Raises `ThreadNotFoundError` if there is no such thread."""
        row = self._find(thread_id, tenant_id)
        if row is None:
            raise rules.not_found(thread_id)
        return status_of(row)

    def threads(self, *, tenant_id: str | None = None) -> list[ThreadStatus]:
        """One tenant's threads, the last one written to first."""
        check_id("tenant_id", tenant_id)
        self._engine.check_open()
        return [status_of(row) for row in self._engine.storage.store.threads(tenant_id)]

    def events(
        self, thread_id: str, *, after_seq: int = 0, tenant_id: str | None = None
    ) -> list[DurableEvent]:
        """The thread's log. A thread that does not exist has none."""
        row = self._find(thread_id, tenant_id)
        _check_seq(after_seq)
        store = self._engine.storage.store
        return list(read_events(store, row.incarnation, after_seq)) if row else []

    def history(self, thread_id: str, *, tenant_id: str | None = None) -> list[Message]:
        """The conversation, with what an unfinished turn has said so far."""
        row = self._find(thread_id, tenant_id)
        if row is None:
            return []
        contents = read_contents(self._engine.storage.store, row)
        goes_on = status_of(row).state in ("running", "suspended")
        return [*contents.history, *(contents.said if goes_on else well_formed(contents.said))]

    def subscribe(
        self,
        thread_id: str,
        listener: AnyListener,
        after_seq: int = 0,
        tenant_id: str | None = None,
        *,
        capacity: int = CAPACITY,
        overflow: Overflow = "drop",
        nested: bool = False,
    ) -> Subscription:
        """Replay the log after `after_seq`, then follow every later run until cancelled.

        The thread need not exist yet. Live events come only from this runtime's own runs.
        """
        self._find(thread_id, tenant_id)
        _check_seq(after_seq)
        policy = listener_policy(listener, capacity, overflow, nested)
        followers = self._engine.storage.followers
        return followers.subscribe(thread_id, tenant_id, listener, policy, after_seq)

    def cancel(self, thread_id: str, *, tenant_id: str | None = None, wait: bool = True) -> bool:
        """Cancel the thread's run, in any process, or its suspended or interrupted turn.

        Returns whether there was one. A run that begins meanwhile is left alone. With `wait`, it
        blocks until the cancelled run has let go; after 5 s, it warns and returns.
        """
        row = self._find(thread_id, tenant_id)
        return row is not None and cancel_thread(self._engine.storage, row, wait)

    def delete_thread(self, thread_id: str, *, tenant_id: str | None = None) -> bool:
        """Delete a thread, and return whether there was one. A run on it loses its claim."""
        row = self._find(thread_id, tenant_id)
        if row is None:
            return False
        storage = self._engine.storage
        storage.followers.refresh(thread_id)  # those still waiting for it must learn it was there
        storage.store.delete(row.incarnation)
        if run := storage.holders.get(row.incarnation):
            run.lose_claim()
        storage.followers.refresh(thread_id)
        return True

    def close(self, timeout: float = 5.0) -> None:
        """Give runs `timeout` seconds to finish, cancel the rest and release their claims.

        Thread subscriptions are disconnected. A store that was given as a URL is closed.
        """
        if timeout != 0:
            check_seconds("timeout", timeout, InputError)
        _stop_runs([self._engine], timeout)
        if self._store is not None:
            self._engine.storage.followers.close()
            if self._owns_store:
                self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exc_info: object) -> None:
        if kind is KeyboardInterrupt:
            self.close(0)
        else:
            self.close()


def _check_seq(after_seq: object) -> None:
    if type(after_seq) is not int or not 0 <= after_seq < 2**63:
        raise InputError(f"after_seq is an event's seq, or 0 for all; not {after_seq!r}.")


def _stop_runs(engines: list[Engine], timeout: float) -> None:
    runs = [run for engine in engines for run in engine.stop_admitting()]

    def wait(seconds: float) -> None:
        limit = time.monotonic() + seconds
        for run in runs:
            if not run.is_caller:
                run.finished.wait(limit - time.monotonic())

    try:
        wait(timeout)
    finally:
        for run in runs:
            run.cancel()
    wait(_UNWIND_SECONDS)
    for run in runs:
        run.finish()


@atexit.register
def _at_exit() -> None:
    # By engine: a session can outlive the Runtime object that it came from.
    _stop_runs([engine for engine in _engines if engine.pid == os.getpid()], _EXIT_SECONDS)
    for runtime in list(_runtimes):
        runtime.close(0)


def _after_fork() -> None:
    for runtime in list(_runtimes):
        if not runtime._engine.closed:
            runtime._begin()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

#: Serves the runnables that were given no runtime.
default_runtime = Runtime()
