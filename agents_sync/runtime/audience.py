"""A session's consumers, and the one start that they share."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from agents_sync.errors import UsageError
from agents_sync.events import Cancelled
from agents_sync.runtime.mailbox import Mailbox, Policy
from agents_sync.runtime.run import Run
from agents_sync.runtime.subscription import AnyListener, Subscription


class Audience:
    def __init__(self, run: Run) -> None:
        self.run = run
        # Guards all below. A listener that comes before the start gets its dispatcher from
        # whoever starts the run, so a session that never starts leaves no thread.
        self._lock = threading.Lock()
        self.started = False
        self._subscriptions: list[Subscription] = []
        self._owner: Mailbox | None = None
        self._result_wanted = False

    def check_process(self) -> None:
        if self.run.inherited:
            raise UsageError(
                "This session belongs to the process that this one was forked from. Make a new one."
            )

    # Joining

    def mailbox(self, policy: Policy, after_seq: int = 0) -> Mailbox:
        self.check_process()
        mailbox = Mailbox(policy, self.run.feed.fetch, after_seq)
        self.run.feed.subscribe(mailbox)
        return mailbox

    def owners_mailbox(self, policy: Policy) -> Mailbox:
        self.check_process()
        with self._lock:
            if self._owner:
                raise UsageError(
                    "A session's events can be iterated only once. "
                    "For another consumer, use observe() or subscribe()."
                )
            self._owner = self.mailbox(policy)
            if self._result_wanted:
                self._owner.room.lift()
            return self._owner

    def subscribe(self, listener: AnyListener, policy: Policy, after_seq: int = 0) -> Subscription:
        subscription = Subscription(self.mailbox(policy, after_seq), listener)
        with self._lock:
            others = [other for other in self._subscriptions if not other._done]
            self._subscriptions = [*others, subscription]
            started = self.started
        if started:
            subscription._start()
        return subscription

    # Starting and stopping

    def _take_start(self) -> list[Subscription] | None:
        """For the one caller that is to start the run: the listeners that wait for it."""
        with self._lock:
            first, self.started = not self.started, True
            return self._subscriptions if first else None

    def start(self, *, blocking: bool = True, joining: Sequence[Subscription] = ()) -> None:
        """Start the run unless it has started, or raise its refusal, which `joining` do not hear.

        If not `blocking`, admission is left to the worker.
        """
        self.check_process()
        waiting = self._take_start()
        if waiting is None:
            if refusal := self.run.refusal:
                raise refusal
            return

        def start_listeners() -> None:
            for subscription in waiting:
                subscription._start()

        try:
            self.run.start(start_listeners, blocking=blocking)
        except BaseException:
            for subscription in joining:
                subscription.cancel()
            _tell(waiting)
            raise

    def cancel(self) -> None:
        """Does not wait. A run that has not started never will."""
        waiting = self._take_start()
        if waiting is None:
            self.run.cancel()
        else:
            self.run.skip(Cancelled())
            _tell(waiting)

    # The result

    def want_result(self) -> None:
        """Let the run end even if its owner reads nothing."""
        self.check_process()
        if self.run.is_caller and not self.run.feed.outcome:
            raise UsageError("A run's own tool or hook cannot wait for that run's result.")
        with self._lock:
            self._result_wanted = True
            if self._owner:
                self._owner.room.lift()

    def listeners_done(self, seconds: float) -> bool:
        limit = time.monotonic() + seconds
        return all(each.wait(limit - time.monotonic()) for each in self._subscriptions)


def _tell(subscriptions: Sequence[Subscription]) -> None:
    """Let listeners hear of a run that never began, as far as threads are to be had."""
    for subscription in subscriptions:
        with suppress(RuntimeError):
            subscription._start()
