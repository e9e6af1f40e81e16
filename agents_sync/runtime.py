"""`Runtime`, which joins a store, a queue and the application's policies to the kernel."""

import atexit
import math
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import datetime, timedelta
from functools import partial
from typing import Any, Literal, NamedTuple, Self

from agents_sync import conversations
from agents_sync._concurrency import forks
from agents_sync._concurrency.interrupts import without_deadlock
from agents_sync._concurrency.waits import wait_all
from agents_sync._concurrency.workers import WorkerContext, within
from agents_sync.checks import (
    AnyUser,
    IdLike,
    UserScope,
    as_id,
    check_list,
    check_seconds,
)
from agents_sync.conversations.managed_queue import ManagedQueue
from agents_sync.conversations.states import ListedState
from agents_sync.conversations.status import ThreadStatus
from agents_sync.errors import ConfigurationError, InputError, ThreadNotFoundError
from agents_sync.events import DurableEvent, Outcome, StreamEvent
from agents_sync.hooks.callbacks import guardrails
from agents_sync.hooks.middleware import Middleware
from agents_sync.hooks.policy import RuntimePolicy
from agents_sync.kernel.context import Member
from agents_sync.kernel.journal import Journal
from agents_sync.kernel.request import RunRequest
from agents_sync.kernel.run import Registry, Run
from agents_sync.limits.ledger import Ledger
from agents_sync.limits.limit import Limit
from agents_sync.limits.meter import MeteredJournal
from agents_sync.model import Message
from agents_sync.store import open_store
from agents_sync.store.base import Store
from agents_sync.store.ledger import Grouping, UsageRow
from agents_sync.streaming.listeners import (
    CAPACITY,
    AnyListener,
    Subscription,
    listener_policy,
)
from agents_sync.streaming.mailbox import Overflow
from agents_sync.streaming.stream import Stream

_CLOSE_SECONDS = 5.0
_EXIT_SECONDS = 0.5
_UNWIND_SECONDS = 0.5

_NO_STORE = (
    "A thread needs a store. Pass runtime=Runtime('sqlite:///runs.db'), or use .with_runtime(...)."
)

_runtimes: weakref.WeakSet["Runtime"] = weakref.WeakSet()
_registries: weakref.WeakSet[Registry] = weakref.WeakSet()


class Runtime:
    """Runs turns and stores conversations, for any number of agents. Idle, it has no threads.

    `store` is a `Store`, or a URL: `memory://`, `sqlite:///runs.db`, `postgresql://...` or
    `django://default`. Without one, only runs with no `thread_id` are possible. `lease` is how long
    a crashed run keeps its thread. `poll_interval` is how soon another process's cancellations are
    seen and, unless `watch` is false, its commits. Every worker runs inside `worker_context()`.

    `middleware` goes around every agent's own. `input_guardrails` see each turn's input before
    anything stores it. `listeners` get the events of every run. `limits` cap what each tenant
    or user may use, across all processes that share the store.

    `queue(thread_id, tenant_id)` is called for each submitted turn. It must have some worker
    call `work` with those arguments. `relay` is a Redis URL. With it, followers also get the live
    events of other processes' runs.

    The methods for stored conversations block on the store. None reaches past one tenant, which by
    default is `None`, unless `all_tenants` is given. Another tenant's conversation raises
    `TenantMismatchError`.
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
        limits: Sequence[Limit] = (),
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
        self._policy = RuntimePolicy(
            worker_contexts=(worker_context,) if worker_context else (),
            middleware=tuple(check_list("middleware", middleware, Middleware)),
            input_guardrails=guardrails("input", check_list("input_guardrails", input_guardrails)),
            listeners=tuple(
                (each, listener_policy(each, CAPACITY, "drop", False))
                for each in check_list("listeners", listeners)
            ),
        )
        is_stored = store is not None or queue is not None
        self._optional_queue = conversations.TurnQueue(queue) if is_stored else None
        if relay is not None and store is None:
            raise ConfigurationError(
                "A relay carries the live events of stored threads, so it needs a store too."
            )
        self._limits = check_list("limits", limits, Limit)
        if self._limits and store is None:
            raise ConfigurationError(
                "Limits are counted in the store, so they need one, as in "
                'Runtime("sqlite:///runs.db", limits=...).'
            )
        self._relay_url = relay
        self._owns_store = isinstance(store, str)
        self._store = open_store(store) if isinstance(store, str) else store
        self._timing = (lease, poll_interval, watch)
        self._make_registry()
        if isinstance(queue, ManagedQueue):
            queue._attach(_QueueHost(self))
        _runtimes.add(self)

    def _make_registry(self) -> None:
        """Make this process's state. A forked child, which has no runs or claims, does it again."""
        relay = None
        if self._relay_url is not None:
            from agents_sync.conversations.relay.relay import Relay

            relay = Relay(self._relay_url)
        self._registry = Registry(self._policy)
        self._optional_storage = None
        if self._store is not None:
            ledger = Ledger(self._store, self._limits, self._timing[0], self._queue.wake)
            self._optional_storage = conversations.Storage(
                self._registry, ledger, self._queue, *self._timing, relay
            )
        _registries.add(self._registry)

    @property
    def _queue(self) -> "conversations.TurnQueue":
        """The queue and the registered runnables. With no store, it is made only on first use."""
        self._optional_queue = self._optional_queue or conversations.TurnQueue(None)
        return self._optional_queue

    @property
    def _storage(self) -> "conversations.Storage":
        if self._optional_storage is None:
            raise ConfigurationError(_NO_STORE)
        return self._optional_storage

    def _new_run(self, request: RunRequest) -> Run:
        """Make a run, with the journal that it needs. Its request is checked when it starts."""
        storage = self._optional_storage
        if request.thread_id is None:
            journal = MeteredJournal(storage.ledger) if storage else Journal()
            return Run(self._registry, request, journal)
        journal = conversations.StoredJournal(storage) if storage else _NoStore()
        return Run(self._registry, request, journal)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy of a runnable shares its runtime."""
        return self

    # One conversation

    def status(
        self, thread_id: str, *, tenant_id: str | None = None, user_id: AnyUser = ...
    ) -> ThreadStatus:
        """Return a snapshot of the conversation, or raise `ThreadNotFoundError`."""
        return conversation_of(self, thread_id, tenant_id, user_id).status()

    def history(
        self, thread_id: str, *, tenant_id: str | None = None, user_id: AnyUser = ...
    ) -> list[Message]:
        """The whole conversation, with what an unfinished turn has said so far."""
        return conversation_of(self, thread_id, tenant_id, user_id).history_with_files()

    def events(
        self,
        thread_id: str,
        *,
        after_seq: int = 0,
        tenant_id: str | None = None,
        user_id: AnyUser = ...,
    ) -> list[DurableEvent]:
        """The thread's log. A thread that does not exist has none."""
        return conversation_of(self, thread_id, tenant_id, user_id).events(after_seq)

    def follow(
        self,
        thread_id: str,
        request_id: str | None = None,
        *,
        tenant_id: str | None = None,
        user_id: AnyUser = ...,
        after_seq: int = 0,
        nested: bool = False,
    ) -> Stream[StreamEvent[Any]]:
        """One turn's events and then its outcome, for `for` or `async for`, from any process.

        It is the turn of `request_id`, or else the latest. The outcome's output is JSON data.
        It waits while a submitted turn is queued, or has lost its worker.
        The live events so far come too, if the run is this runtime's or there is a relay.
        Leaving early does not cancel the turn. In an event loop this never blocks, and the first
        read raises if there is no such turn.
        """
        conversation = conversation_of(self, thread_id, tenant_id, user_id)
        return conversation.follow(request_id, after_seq=after_seq, nested=nested)

    def subscribe(
        self,
        thread_id: str,
        listener: AnyListener,
        after_seq: int = 0,
        tenant_id: str | None = None,
        *,
        user_id: AnyUser = ...,
        capacity: int = CAPACITY,
        overflow: Overflow = "drop",
        nested: bool = False,
    ) -> Subscription:
        """Replay the log after `after_seq`, then follow every later run until cancelled.

        The thread need not exist yet. Without a relay, only this runtime's own runs are live.
        """
        conversation = conversation_of(self, thread_id, tenant_id, user_id)
        policy = listener_policy(listener, capacity, overflow, nested)
        return conversation.subscribe(listener, after_seq, policy)

    def cancel(
        self,
        thread_id: str,
        *,
        tenant_id: str | None = None,
        user_id: AnyUser = ...,
        wait: bool = True,
    ) -> bool:
        """Cancel the thread's run, in any process, or the turn that waits to go on.

        It also withdraws the user's messages from the inbox, but no hidden or timed ones.
        Returns whether there was any of these. A run that begins meanwhile is left alone. With
        `wait`, it blocks until the cancelled run has let go; after 5 s, it warns and returns.
        """
        return conversation_of(self, thread_id, tenant_id, user_id).cancel(wait=wait)

    def rewind(
        self,
        thread_id: str,
        turns: int = 1,
        *,
        tenant_id: str | None = None,
        user_id: AnyUser = ...,
    ) -> list[Message]:
        """Take the last turns out of the history, finished or not, and return their messages.

        Their files and request ids are erased too. The log keeps its events. Raises
        `ThreadBusyError` while a turn runs or is queued.
        """
        return conversation_of(self, thread_id, tenant_id, user_id).rewind(turns)

    def update_thread(
        self,
        thread_id: str,
        *,
        title: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        tenant_id: str | None = None,
        user_id: AnyUser = ...,
    ) -> ThreadStatus:
        """Replace the title, the metadata or both. This works while a run holds the thread.

        A title may have 200 characters, and the metadata 16 kB as JSON.
        """
        return conversation_of(self, thread_id, tenant_id, user_id).update(
            title=title, metadata=metadata
        )

    def rate(
        self,
        thread_id: str,
        message_id: str,
        rating: Literal[1, -1] | None,
        comment: str | None = None,
        *,
        tenant_id: str | None = None,
        user_id: AnyUser = ...,
    ) -> None:
        """Say whether an assistant's message was good, or with `None` take that back.

        It replaces any earlier rating and comment, and is erased with the message. This works while
        a run holds the thread.
        """
        conversation_of(self, thread_id, tenant_id, user_id).rate(message_id, rating, comment)

    def reassign(
        self,
        thread_id: str,
        *,
        to_tenant: UserScope = ...,
        to_user: AnyUser = ...,
        tenant_id: str | None = None,
        user_id: AnyUser = ...,
    ) -> ThreadStatus:
        """Give a thread to another tenant, another user or both, as when a guest signs in.

        What it has used so far stays on its earlier owner's account. A run that is under way goes
        on, with the ids that it began with.
        """
        conversation = conversation_of(self, thread_id, tenant_id, user_id)
        return conversation.reassign(to_tenant, as_id("to_user", to_user))

    def delete_thread(
        self, thread_id: str, *, tenant_id: str | None = None, user_id: AnyUser = ...
    ) -> bool:
        """Delete a thread, and return whether there was one. A run on it loses its claim."""
        return conversation_of(self, thread_id, tenant_id, user_id).delete()

    # The inbox, and people

    def withdraw(
        self,
        thread_id: str,
        request_id: str,
        *,
        tenant_id: str | None = None,
        user_id: AnyUser = ...,
    ) -> bool:
        """Remove a message that waits in the inbox, and return whether there was one."""
        return conversation_of(self, thread_id, tenant_id, user_id).withdraw(request_id) is not None

    def append(
        self,
        thread_id: str,
        text: str,
        *,
        by: str,
        request_id: str | None = None,
        tenant_id: str | None = None,
        user_id: AnyUser = ...,
    ) -> str:
        """Add an assistant's message that a person wrote, with no model call, and return its id.

        If a turn is running, the message goes in after it. Repeating a `request_id` adds nothing.
        """
        conversation = conversation_of(self, thread_id, tenant_id, user_id)
        return conversation.append(text, by=by, request_id=request_id)

    def take_over(
        self, thread_id: str, *, by: str, tenant_id: str | None = None, user_id: AnyUser = ...
    ) -> None:
        """Keep the agent from running until `hand_back`. Submitted messages are only stored.

        This cancels a running or queued turn, and keeps a suspended one.
        """
        conversation_of(self, thread_id, tenant_id, user_id).take_over(by)

    def hand_back(
        self, thread_id: str, *, tenant_id: str | None = None, user_id: AnyUser = ...
    ) -> None:
        """Let the agent run again. It reads what was said meanwhile in its next turn."""
        conversation_of(self, thread_id, tenant_id, user_id).hand_back()

    # Many conversations

    def threads(
        self,
        *,
        tenant_id: str | None = None,
        user_id: AnyUser = ...,
        all_tenants: bool = False,
        about: IdLike | None = None,
        search: str | None = None,
        rating: Literal[1, -1] | None = None,
        state: ListedState | None = None,
        limit: int | None = None,
        before: ThreadStatus | None = None,
    ) -> list[ThreadStatus]:
        """List conversations, the most recently written first.

        With a `limit`, the cost does not grow with the store. For the next page, pass the last
        status of this one as `before`. `search` finds those whose title and shown messages have
        all its words, in any letter case. `rating` finds those that have a message rated so. These
        two look at each of the user's threads, or else the tenant's, until the page is full.
        """
        owned = self._owned_by(tenant_id, user_id, all_tenants)
        return owned.page(about, search, rating, state, limit, before)

    def delete_threads(
        self,
        *,
        tenant_id: str | None = None,
        user_id: AnyUser = ...,
        all_tenants: bool = False,
        older_than: timedelta | datetime | None = None,
    ) -> int:
        """Delete a tenant's or a user's threads, or those older than a time, and count them.

        It goes in batches, so other turns go on. By age, it spares a thread that is running. The
        items that `map(resume=)` has kept go too, and are not counted.
        """
        return self._owned_by(tenant_id, user_id, all_tenants).delete(older_than)

    def usage(
        self,
        *,
        tenant_id: str | None = None,
        user_id: AnyUser = ...,
        all_tenants: bool = False,
        thread_id: str | None = None,
        since: datetime | float | None = None,
        until: datetime | float | None = None,
        by: Grouping | Collection[Grouping] = (),
    ) -> list[UsageRow]:
        """What model calls used, by tenant and model, from `since` to just before `until`.

        `by` also splits the rows by any of "user", "thread" and "day", which is a UTC date. The
        figures outlive the threads.
        """
        return self._owned_by(tenant_id, user_id, all_tenants).usage(thread_id, since, until, by)

    def _owned_by(
        self, tenant_id: str | None, user_id: AnyUser, all_tenants: bool
    ) -> "conversations.Listing":
        user = as_id("user_id", user_id)
        return conversations.Listing(self._storage, tenant_id, user, all_tenants)

    # Workers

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
        """Run the thread's queued or interrupted turn, or what is due in its inbox, in this thread.

        Repeating this is safe. It returns the thread's status afterwards, or `None` if it is gone.
        "running" means that another worker holds it, and may have died: try again later.
        A turn's failure is stored and logged, not raised.
        """
        conversation = conversation_of(self, thread_id, tenant_id)
        if row := conversation.find():
            self._queue.work(self._storage, row)
            if relay := self._storage.relay:  # Some queues end the process, with no exit hooks.
                relay.flush()
        with suppress(ThreadNotFoundError):
            return conversation.status()
        return None

    def sweep(self) -> int:
        """Queue again every tenant's registered turns that no worker has, and return how many.

        Those are turns that were interrupted, were cancelled by a shutdown, or have been queued
        for longer than a lease, and the inboxes' items that are due. With no `queue`, this runs
        them, one after another. Later sweeps repeat a backlog's messages only if they seem lost.
        """
        self._registry.check_open()
        return self._queue.sweep(self._storage)

    # Closing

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

    def _shut_down(self, runs: set[Run]) -> None:
        _stop(runs)
        self._close_storage()

    def _close_storage(self) -> None:
        if self._optional_queue:
            self._optional_queue.close()
        if self._store is not None:
            self._storage.subscriptions.close()
            self._storage.ledger.close()
            if relay := self._storage.relay:
                relay.close()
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


def conversation_of(
    runtime: Runtime, thread_id: str, tenant_id: str | None, user_id: AnyUser = ...
) -> "conversations.Conversation":
    """The internal handle on a conversation. Raises `ConfigurationError` if there is no store."""
    user_id = as_id("user_id", user_id)
    return conversations.Conversation(runtime._storage, thread_id, tenant_id, user_id)


class Setup(NamedTuple):
    """What a runtime was given, for the adapters that have to inspect it."""

    store: Store | None
    storage: "conversations.Storage | None"
    #: The registered runnables, by name.
    runnables: Mapping[str, Member[Any, Any]]
    has_workers: bool


def setup_of(runtime: Runtime) -> Setup:
    """Describe a runtime. This starts no thread and makes no query."""
    queue = runtime._queue
    runnables = {name: each.runnable for name, each in queue.registered.copy().items()}
    return Setup(runtime._store, runtime._optional_storage, runnables, queue.has_workers)


def open_runtimes() -> list[Runtime]:
    """Every runtime in this process that has not been closed."""
    return [each for each in list(_runtimes) if not each._registry.closed]


def with_store(runtime: Runtime, store: Store | str) -> Runtime:
    """A new runtime with this one's policy and registered runnables, and no queue or relay."""
    other = Runtime(store)
    other._policy, other._limits = runtime._policy, runtime._limits
    other._queue.registered.update(runtime._queue.registered)
    other._make_registry()
    return other


def without_local_workers(runtime: Runtime) -> AbstractContextManager[Runtime]:
    """The runtime, or a copy with no queue if its workers would be threads of this process.

    It is for a command that soon exits. Such threads would take up other conversations' turns,
    and leave those that still wait at the exit.
    """
    if runtime._store is not None and runtime._queue.has_local_workers:
        return with_store(runtime, runtime._store)
    return nullcontext(runtime)


class _QueueHost:
    """Implements `managed_queue.QueueHost` for one runtime."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.lease = runtime._timing[0]

    @property
    def closed(self) -> bool:
        return self._runtime._registry.closed

    def on_worker(self) -> AbstractContextManager[None]:
        return within(self._runtime._policy.worker_contexts)

    def work(self, thread_id: str, tenant_id: str | None) -> ThreadStatus | None:
        return self._runtime.work(thread_id, tenant_id)

    def sweep(self) -> int:
        return self._runtime.sweep()

    def next_due(self, after: float) -> float | None:
        rows = self._runtime._storage.store.due_threads(math.inf, limit=1, after=(after, ""))
        return rows[0].due_at if rows else None


class _NoStore(Journal):
    """Refuses a run that has a `thread_id`, on a runtime that has no store."""

    def _open(self, run: Run) -> Outcome | None:
        raise ConfigurationError(_NO_STORE)


# Shutting down, and forking


def _wait_for(runs: set[Run], seconds: float) -> None:
    wait_all([run.finished.wait for run in runs if not run.is_caller], seconds)


def _stop(runs: set[Run]) -> None:
    for run in runs:
        run.cancel("shutdown")
    try:
        _wait_for(runs, _UNWIND_SECONDS)
        for run in runs:
            run.close_now()
    except KeyboardInterrupt:
        for run in runs:  # Or else the exit would wait for them again.
            run.registry.remove(run)
        raise


@atexit.register
def _at_exit() -> None:
    # A session can outlive the Runtime object that it came from, so this goes by registry.
    runs = {run for each in list(_registries) if not each.origin.inherited for run in each.close()}
    try:
        # Unlike `_wait_for`, this waits for the main thread's run: another thread may be ending it.
        wait_all([run.finished.wait for run in runs], _EXIT_SECONDS)
    except KeyboardInterrupt:
        # For a run that is already stopping, this is the second Ctrl-C, which waits for nothing.
        _stop({run for run in runs if not run.stopping})
        raise
    _stop(runs)
    for runtime in list(_runtimes):
        runtime._close_storage()


def _after_fork() -> None:
    for runtime in list(_runtimes):
        if not runtime._registry.closed:
            runtime._make_registry()
        if runtime._optional_queue:
            runtime._optional_queue.reset_backlog()


forks.in_child(_after_fork)

#: Serves the runnables that were given no runtime.
default_runtime = Runtime()
