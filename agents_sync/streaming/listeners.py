"""Listeners. Each has a mailbox and a dispatcher thread, which calls it with one event at a time.

A dispatcher starts with its run, or at once if the run has started, and ends after its last event.
"""

import atexit
import inspect
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Self

from agents_sync._concurrency import forks
from agents_sync._concurrency.interrupts import without_deadlock
from agents_sync._concurrency.waits import time_slices, wait_all
from agents_sync._concurrency.workers import calling_scope, spawn
from agents_sync._log import logger
from agents_sync.errors import ConfigurationError, UsageError
from agents_sync.events import DisconnectReason, Event, EventHandlers, Listener, Nested
from agents_sync.streaming.broadcaster import Broadcaster
from agents_sync.streaming.mailbox import Mailbox, MailboxPolicy, Overflow

AnyListener = Callable[[Any], object]

#: How many live events, and how many durable ones, may wait for a listener.
CAPACITY = 1024

#: How long a result waits for listeners, before it warns.
LISTENER_SECONDS = 5.0

_EXIT_SECONDS = 0.5
_LAST_CALL_SECONDS = 0.1

_dispatching = threading.local()
_active: set["Subscription"] = set()


def wanted(nested: bool, listener: object = None) -> Callable[[Event], bool]:
    """Return the filter that picks the live events which a consumer wants."""
    if isinstance(listener, EventHandlers):
        return lambda event: listener._wants(event, nested)
    return lambda event: nested or type(event) is not Nested


def listener_policy(
    listener: AnyListener, capacity: int, overflow: Overflow, nested: bool
) -> MailboxPolicy:
    if not callable(listener) or isinstance(listener, type):
        raise ConfigurationError(
            f"A listener is a function of one event, or a Listener instance, not {listener!r}."
        )
    for function in _functions_of(listener):
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigurationError(
                "A listener runs on a thread of its own, so it cannot be `async def`. "
                "Use `async for event in session` instead."
            )
        if inspect.isgeneratorfunction(function):
            raise ConfigurationError(
                "Nothing would read what a listener yields. "
                "Use `for event in session.iter_events()` in your generator instead."
            )
    return MailboxPolicy(capacity, capacity, overflow, wanted(nested, listener))


def _functions_of(listener: AnyListener) -> Iterator[object]:
    yield from (listener, type(listener).__call__)
    if isinstance(listener, Listener):
        yield from (listener.on_event, listener.on_complete, listener.on_error)
    elif isinstance(listener, EventHandlers):
        for handler in listener._handlers():
            yield from _functions_of(handler)


class Subscription:
    """A listener's handle. As a context manager, it is cancelled on exit."""

    def __init__(
        self, mailbox: Mailbox, listener: AnyListener, on_end: Callable[[], object] = lambda: None
    ) -> None:
        self._mailbox = mailbox
        self._listener = listener
        self._on_end = on_end
        # Never released. Whoever acquires it, the dispatcher or a canceller, must call `_finish`.
        self._finisher = threading.Lock()
        # Guards _done and _awaits_result.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._done = False
        self._awaits_result = False

    @property
    def last_seq(self) -> int:
        """The `seq` of the last durable event that the listener returned from."""
        return self._mailbox.last_seq

    def cancel(self) -> None:
        """Deliver nothing more. This does not wait for a call that is under way."""
        if not self._done:
            without_deadlock(self._cancel)

    def _cancel(self) -> None:
        self._mailbox.leave()
        if self._finisher.acquire(blocking=False):
            self._finish()

    def wait(self, timeout: float | None = None) -> bool:
        """Block until the listener has had its last event. False if `timeout` came first.

        Listeners do not wait for one that is itself waiting for a run's result.
        """
        caller = current_subscription()

        def is_over() -> bool:
            return self._done or caller is self or bool(caller and self._awaits_result)

        with self._lock:
            return any(self._changed.wait_for(is_over, each) for each in time_slices(timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.cancel()

    def _note(self, *, awaits_result: bool = False, done: bool = False) -> None:
        with self._lock:
            self._awaits_result, self._done = awaits_result, done
            self._changed.notify_all()

    def _start(self) -> None:
        """Start the dispatcher, unless it has started or the subscription was cancelled."""
        if self._finisher.locked():
            return
        try:
            _active.add(self)
            spawn("dispatcher", self._dispatch)
        except BaseException:
            self._cancel()
            raise
        finally:
            if self._done:  # It was cancelled just before it was added.
                _active.discard(self)

    def _dispatch(self) -> None:
        if not self._finisher.acquire(blocking=False):
            return
        _dispatching.subscription = self
        calling_scope.set(None)  # A listener is no part of the run that subscribed it.
        mailbox = self._mailbox
        try:
            for event in mailbox:
                if (error := self._deliver(event)) is not None and not mailbox.over:
                    mailbox.leave()
                    self._deliver(mailbox.disconnection(DisconnectReason.LISTENER_FAILED, error))
                    break
        finally:
            mailbox.leave()
            self._finish()

    def _deliver(self, event: Event) -> BaseException | None:
        try:
            self._listener(event)
        except BaseException as error:
            logger.exception("A listener raised on %s, and is disconnected", event.name)
            return error
        return None

    def _finish(self) -> None:
        try:
            self._on_end()
        finally:
            self._note(done=True)
            _active.discard(self)


class Consumers:
    """One run's listeners, and the mailbox of its owner: the iterator whose leaving cancels it."""

    def __init__(self, broadcaster: Broadcaster) -> None:
        self._broadcaster = broadcaster
        # Guards all below. A listener that comes before the start gets its dispatcher from
        # whoever starts the run, so a session that never starts leaves no thread.
        self._lock = threading.RLock()
        self._started = False
        self._subscriptions: list[Subscription] = []
        self._owner: Mailbox | None = None
        self._result_wanted = False

    def mailbox(self, policy: MailboxPolicy, after_seq: int = 0) -> Mailbox:
        mailbox = Mailbox(policy, self._broadcaster.fetch, after_seq)
        self._broadcaster.subscribe(mailbox)
        return mailbox

    def owners_mailbox(self, policy: MailboxPolicy) -> Mailbox:
        with self._lock:
            if self._owner:
                raise UsageError(
                    "A session's events can be iterated only once. "
                    "For another consumer, use observe() or subscribe()."
                )
            self._owner = self.mailbox(policy)
            if self._result_wanted:
                self._owner.backpressure.lift()
            return self._owner

    def want_result(self) -> None:
        """Let the run end even if its owner reads nothing."""
        with self._lock:
            self._result_wanted = True
            if self._owner:
                self._owner.backpressure.lift()

    def subscribe(
        self, listener: AnyListener, policy: MailboxPolicy, after_seq: int = 0
    ) -> Subscription:
        subscription = Subscription(self.mailbox(policy, after_seq), listener)
        with self._lock:
            others = [other for other in self._subscriptions if not other._done]
            self._subscriptions = [*others, subscription]
            started = self._started
        if started:
            subscription._start()
        return subscription

    def _take_subscriptions(self) -> list[Subscription]:
        with self._lock:
            self._started = True
            return self._subscriptions

    def start(self) -> None:
        for subscription in self._take_subscriptions():
            subscription._start()

    def start_if_possible(self, without: Sequence[Subscription] = ()) -> None:
        """Start the listeners of a run that never began, if possible, so they get its outcome."""
        for subscription in without:
            subscription._cancel()
        for subscription in self._take_subscriptions():
            with suppress(RuntimeError):
                subscription._start()

    def listeners_done(self, seconds: float) -> bool:
        return wait_all([each.wait for each in self._subscriptions], seconds)

    def wait_for_listeners(self, seconds: float | None = None) -> None:
        if not self.listeners_done(LISTENER_SECONDS if seconds is None else seconds):
            warnings.warn(
                f"A listener is still busy {LISTENER_SECONDS:g} s after its run ended. "
                "The result does not wait any longer.",
                RuntimeWarning,
                stacklevel=3,
            )


def current_subscription() -> Subscription | None:
    """The subscription whose listener is making this call, if any."""
    return getattr(_dispatching, "subscription", None)


@contextmanager
def awaiting_result() -> Iterator[None]:
    """If a listener is making this call, neither runs nor other listeners wait for it meanwhile."""
    subscription = current_subscription()
    if subscription is None:
        yield
        return
    subscription._mailbox.backpressure.lift()
    subscription._note(awaits_result=True)
    try:
        yield
    finally:
        subscription._note(awaits_result=False)
        subscription._mailbox.backpressure.lower()


@atexit.register
def _at_exit() -> None:
    """After the runtimes have closed, let listeners handle their last events, then cancel them.

    Python aborts if it shuts down while a daemon thread is printing.
    """
    subscriptions = list(_active)
    wait_all([each.wait for each in subscriptions], _EXIT_SECONDS)
    for subscription in subscriptions:
        subscription._cancel()
    wait_all([each.wait for each in subscriptions], _LAST_CALL_SECONDS)


forks.in_child(_active.clear)
