"""Where runs run and threads are kept."""

import atexit
import os
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

from agents_sync.checks import check_id, check_list, check_seconds, check_seq
from agents_sync.errors import ConfigurationError, InputError
from agents_sync.events import DurableEvent, StreamEvent
from agents_sync.model import Message
from agents_sync.model.messages import well_formed
from agents_sync.runtime.concurrency.event_loop import running_loop
from agents_sync.runtime.concurrency.interrupts import without_deadlock
from agents_sync.runtime.concurrency.latch import wait_all
from agents_sync.runtime.concurrency.workers import WorkerContext
from agents_sync.runtime.delivery.mailbox import MailboxPolicy, Overflow
from agents_sync.runtime.delivery.stream import Stream
from agents_sync.runtime.delivery.subscription import (
    CAPACITY,
    AnyListener,
    Subscription,
    listener_policy,
    wanted,
)
from agents_sync.runtime.execution.registry import ActiveRun, Policy, Registry
from agents_sync.runtime.hooks import guardrails
from agents_sync.runtime.middleware import Middleware
from agents_sync.runtime.persistence.followers import LogFollower, TurnFollower
from agents_sync.runtime.persistence.records import read_contents, read_events
from agents_sync.runtime.persistence.status import ThreadStatus, cancel_thread, status_of
from agents_sync.runtime.persistence.storage import Storage
from agents_sync.store import open_store, rules
from agents_sync.store.base import Store, ThreadRow

_CLOSE_SECONDS = 5.0
_EXIT_SECONDS = 0.5
_UNWIND_SECONDS = 0.5

_runtimes: weakref.WeakSet["Runtime"] = weakref.WeakSet()
_registries: weakref.WeakSet[Registry] = weakref.WeakSet()


class Runtime:
    """Serves any number of agents and threads. An idle one has no operating-system threads.

    `store` is a `Store`, or a URL: `memory://`, `sqlite:///runs.db` or `postgresql://...`.
    Without one, only runs with no `thread_id` are possible. `lease` is how long a crashed run
    keeps its thread. `poll_interval` is how soon another process's cancellations are seen and,
    unless `watch` is false, its commits. Every worker runs inside `worker_context()`.

    `middleware` goes around every agent's own. `input_guardrails` see each turn's input before
    anything stores it. `listeners` get the events of every run.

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
        middleware: Sequence[Middleware] = (),
        input_guardrails: Sequence[Callable[..., Any]] = (),
        listeners: Sequence[AnyListener] = (),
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
        self._owns_store = isinstance(store, str)
        self._store = open_store(store) if isinstance(store, str) else store
        self._timing = (lease, poll_interval, watch)
        self._begin()
        _runtimes.add(self)

    def _begin(self) -> None:
        storage = Storage(self._store, *self._timing) if self._store is not None else None
        self._registry = Registry(storage, self._policy)
        _registries.add(self._registry)

    def _with_store(self, url: str) -> "Runtime":
        """A new runtime that has this one's policy."""
        other = Runtime(url)
        other._policy = self._policy
        other._begin()
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy of a runnable shares its runtime."""
        return self

    @property
    def _storage(self) -> Storage:
        return self._registry.storage

    def _find(self, thread_id: str, tenant_id: str | None) -> ThreadRow | None:
        check_id("thread_id", thread_id, optional=False)
        check_id("tenant_id", tenant_id)
        self._registry.check_open()
        row = self._storage.store.thread(thread_id)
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
        self._registry.check_open()
        return [status_of(row) for row in self._storage.store.threads(tenant_id)]

    def events(
        self, thread_id: str, *, after_seq: int = 0, tenant_id: str | None = None
    ) -> list[DurableEvent]:
        """The thread's log. A thread that does not exist has none."""
        row = self._find(thread_id, tenant_id)
        check_seq(after_seq)
        store = self._storage.store
        return list(read_events(store, row.incarnation, after_seq)) if row else []

    def history(self, thread_id: str, *, tenant_id: str | None = None) -> list[Message]:
        """The conversation, with what an unfinished turn has said so far."""
        row = self._find(thread_id, tenant_id)
        if row is None:
            return []
        contents = read_contents(self._storage.store, row)
        goes_on = status_of(row).state in ("running", "suspended")
        return [*contents.history, *(contents.turn if goes_on else well_formed(contents.turn))]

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
        check_seq(after_seq)
        policy = listener_policy(listener, capacity, overflow, nested)
        subscriptions = self._storage.subscriptions
        follower = LogFollower(self._storage.store, thread_id, tenant_id, policy, after_seq)
        subscriptions.add(follower)
        on_end = partial(subscriptions.remove, follower)
        subscription = Subscription(follower.mailbox, listener, on_end)
        subscription._start()
        return subscription

    def follow(
        self,
        thread_id: str,
        request_id: str | None = None,
        *,
        tenant_id: str | None = None,
        after_seq: int = 0,
        nested: bool = False,
    ) -> Stream[StreamEvent[Any]]:
        """One turn's events and then its outcome, for `for` or `async for`, from any process.

        It is the turn of `request_id`, or else the latest. The outcome's output is JSON data.
        Leaving early does not cancel the turn. In an event loop this never blocks, and the first
        read raises if there is no such turn.
        """
        check_id("thread_id", thread_id, optional=False)
        check_id("request_id", request_id)
        check_id("tenant_id", tenant_id)
        check_seq(after_seq)
        self._registry.check_open()
        policy = MailboxPolicy(CAPACITY, None, "drop", wanted(nested))
        storage = self._storage
        follower = TurnFollower(storage.store, thread_id, tenant_id, policy, after_seq, request_id)
        return storage.subscriptions.stream(follower, blocking=running_loop() is None)

    def cancel(self, thread_id: str, *, tenant_id: str | None = None, wait: bool = True) -> bool:
        """Cancel the thread's run, in any process, or its suspended or interrupted turn.

        Returns whether there was one. A run that begins meanwhile is left alone. With `wait`, it
        blocks until the cancelled run has let go; after 5 s, it warns and returns.
        """
        row = self._find(thread_id, tenant_id)
        return row is not None and cancel_thread(self._storage, row, wait)

    def delete_thread(self, thread_id: str, *, tenant_id: str | None = None) -> bool:
        """Delete a thread, and return whether there was one. A run on it loses its claim."""
        row = self._find(thread_id, tenant_id)
        if row is None:
            return False
        storage = self._storage
        storage.subscriptions.refresh(thread_id)  # Those who wait for it must learn that it came.
        storage.store.delete(row.incarnation)
        storage.claims.lose_all(lambda lease: lease.claim.thread.incarnation == row.incarnation)
        storage.subscriptions.refresh(thread_id)
        return True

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
        if self._store is not None:
            self._registry.storage.subscriptions.close()
            if self._owns_store:  # A run that is still being admitted needs it to free its claim.
                self._registry.when_idle(self._store.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exc_info: object) -> None:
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
    runs = {run for each in list(_registries) if each.pid == os.getpid() for run in each.close()}
    try:
        _wait_for(runs, _EXIT_SECONDS)
    finally:
        _stop(runs)
    for runtime in list(_runtimes):
        runtime._shut_down(set())


def _after_fork() -> None:
    for runtime in list(_runtimes):
        if not runtime._registry.closed:
            runtime._begin()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

#: Serves the runnables that were given no runtime.
default_runtime = Runtime()
