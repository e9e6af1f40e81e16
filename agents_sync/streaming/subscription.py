"""A listener on its own dispatcher thread, which ends after the subscription's last event."""

import atexit
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from agents_sync._concurrency import forks
from agents_sync._concurrency.interrupts import without_deadlock
from agents_sync._concurrency.waits import time_slices, wait_all
from agents_sync._concurrency.workers import calling_scope, spawn
from agents_sync._log import logger
from agents_sync.errors import ConfigurationError
from agents_sync.events import DisconnectReason, Event, EventHandlers, Listener, Nested
from agents_sync.streaming.mailbox import Mailbox, MailboxPolicy, Overflow

AnyListener = Callable[[Any], object]

#: How many live events, and how many durable ones, may wait for a listener.
CAPACITY = 1024

_EXIT_SECONDS = 0.5
_LAST_CALL_SECONDS = 0.1

_dispatching = threading.local()
_active: set["Subscription"] = set()


def wanted(nested: bool, listener: object = None) -> Callable[[Event], bool]:
    """Which live events a consumer has a use for."""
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
        """Deliver nothing more. Does not block, so a call under way may still be running."""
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
        without_deadlock(self._cancel)

    def _note(self, *, awaits_result: bool = False, done: bool = False) -> None:
        with self._lock:
            self._awaits_result, self._done = awaits_result, done
            self._changed.notify_all()

    def _start(self) -> None:
        """Give it its dispatcher, unless it has one or has been cancelled."""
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
    """After the runtimes have closed, let listeners hear their last events, then silence them.

    Python aborts if it shuts down while a daemon thread is printing.
    """
    subscriptions = list(_active)
    wait_all([each.wait for each in subscriptions], _EXIT_SECONDS)
    for subscription in subscriptions:
        subscription._cancel()
    wait_all([each.wait for each in subscriptions], _LAST_CALL_SECONDS)


forks.in_child(_active.clear)
