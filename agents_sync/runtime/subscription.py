"""A listener on its own dispatcher thread, which ends after the subscription's last event."""

import inspect
import threading
from collections.abc import Callable
from typing import Any, Self

from agents_sync.errors import ConfigurationError
from agents_sync.events import DisconnectReason, Event, EventHandlers, Nested
from agents_sync.runtime.mailbox import Mailbox, Overflow, Policy
from agents_sync.runtime.workers import logger, spawn

AnyListener = Callable[[Any], object]

#: How many live events, and how many durable ones, may wait for a listener.
CAPACITY = 1024

_dispatching = threading.local()


def wanted(nested: bool, listener: object = None) -> Callable[[Event], bool]:
    """Which live events a consumer has a use for."""
    if isinstance(listener, EventHandlers):
        return lambda event: listener._wants(event, nested)
    return lambda event: nested or type(event) is not Nested


def listener_policy(
    listener: AnyListener, capacity: int, overflow: Overflow, nested: bool
) -> Policy:
    if not callable(listener) or isinstance(listener, type):
        raise ConfigurationError(
            f"A listener is a function of one event, or a Listener instance, not {listener!r}."
        )
    if inspect.iscoroutinefunction(listener):
        raise ConfigurationError(
            "A listener runs on a thread of its own, so it cannot be `async def`. "
            "Use `async for event in session` instead."
        )
    return Policy(capacity, capacity, overflow, wanted(nested, listener))


class Subscription:
    """A listener's handle. As a context manager, it is cancelled on exit."""

    def __init__(
        self, mailbox: Mailbox, listener: AnyListener, on_end: Callable[[], object] = lambda: None
    ) -> None:
        self._mailbox = mailbox
        self._listener = listener
        self._on_end = on_end
        self._changed = threading.Condition()  # guards the next two
        self._done = False
        self._awaits_result = False

    @property
    def last_seq(self) -> int:
        """The `seq` of the last durable event that the listener returned from."""
        return self._mailbox.last_seq

    def cancel(self) -> None:
        """Deliver nothing more. Does not block, so a call under way may still be running."""
        self._mailbox.leave()

    def wait(self, timeout: float | None = None) -> bool:
        """Block until the listener has had its last event. False if `timeout` came first.

        Listeners do not wait for one that is itself waiting for a run's result.
        """
        caller = current_subscription()
        with self._changed:
            return self._changed.wait_for(
                lambda: self._done or caller is self or bool(caller and self._awaits_result),
                timeout,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.cancel()

    def _note(self, *, awaits_result: bool = False, done: bool = False) -> None:
        if awaits_result:
            self._mailbox.lift()
        with self._changed:
            self._awaits_result, self._done = awaits_result, done
            self._changed.notify_all()

    def _start(self) -> None:
        try:
            spawn("dispatcher", self._dispatch)
        except RuntimeError:
            self._finish()
            raise

    def _dispatch(self) -> None:
        _dispatching.subscription = self
        mailbox = self._mailbox
        try:
            for event in mailbox:
                if (error := self._deliver(event)) and not mailbox.over:
                    mailbox.leave()
                    self._deliver(mailbox.disconnection(DisconnectReason.LISTENER_FAILED, error))
                    break
        finally:
            self._finish()

    def _deliver(self, event: Event) -> BaseException | None:
        try:
            self._listener(event)
        except BaseException as error:
            logger.exception("A listener raised on %s, and is disconnected", event.name)
            return error
        return None

    def _finish(self) -> None:
        self._mailbox.leave()
        self._on_end()
        self._note(done=True)


def current_subscription() -> Subscription | None:
    """The subscription whose listener is making this call, if any."""
    return getattr(_dispatching, "subscription", None)
