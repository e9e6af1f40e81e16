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
        self._starter: object = None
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

    @property
    def started(self) -> bool:
        return self._starter is not None

    def _take_start(self, caller: object) -> bool:
        """True for the one caller that is to start the run, and the listeners that wait for it."""
        with self._lock:
            self._starter = self._starter or caller
            return self._starter is caller

    def start(self, *, blocking: bool = True, joining: Sequence[Subscription] = ()) -> None:
        """Start the run unless it has started, or raise its refusal, which `joining` do not hear.

        If not `blocking`, admission is left to the worker.
        """
        self.check_process()
        caller = object()
        try:
            if self._take_start(caller):
                self.run.start(self._start_listeners, blocking=blocking)
            elif refusal := self.run.refusal:
                raise refusal
        except BaseException as error:
            if self._starter is caller:
                self.run.abandon(error)
                for subscription in joining:
                    subscription.cancel()
                self._tell_listeners()
            raise

    def cancel(self) -> None:
        """Does not wait. A run that has not started never will."""
        if self._take_start(object()):
            self.run.skip(Cancelled())
            self._tell_listeners()
        else:
            self.run.cancel()

    def _start_listeners(self) -> None:
        for subscription in self._subscriptions:
            subscription._start()

    def _tell_listeners(self) -> None:
        """Let them hear of a run that never began, as far as threads are to be had."""
        for subscription in self._subscriptions:
            with suppress(RuntimeError):
                subscription._start()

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
