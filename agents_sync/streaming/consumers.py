"""One run's listeners, and the mailbox of its owner: the iterator whose leaving cancels it."""

import threading
import warnings
from collections.abc import Sequence
from contextlib import suppress

from agents_sync._concurrency.waits import wait_all
from agents_sync.errors import UsageError
from agents_sync.streaming.broadcaster import Broadcaster
from agents_sync.streaming.mailbox import Mailbox, MailboxPolicy
from agents_sync.streaming.subscription import AnyListener, Subscription

#: How long a result waits for listeners, before it warns.
LISTENER_SECONDS = 5.0


class Consumers:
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
        """Let the listeners hear of a run that never began, if threads can be started."""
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
