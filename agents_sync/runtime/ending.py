"""How a run ends: the one slot that every cause races for, and the timers that may fill it."""

import threading
from collections.abc import Callable

from agents_sync import events
from agents_sync.events import Cancelled, Completed, Failed, Outcome, Suspended
from agents_sync.runtime.feed import Feed
from agents_sync.runtime.journal import Entry
from agents_sync.runtime.watchdog import watchdog


class Ending:
    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        # Guards all below. Cancelling, timing out, losing the claim, failing and completing race
        # for `outcome`, and the first wins. Whoever then is `_closer` makes the last commit.
        self._lock = threading.Lock()
        self.outcome: Outcome | None = None
        self.answer: Entry | None = None
        self._closer: int | None = None
        self._timers: list[Callable[[], None]] = []

    @property
    def closing(self) -> bool:
        return self._closer is not None

    def settle(self, outcome: Outcome, answer: Entry | None = None) -> bool:
        """Whether this one won. A cancellation mutes live events before anyone can see it."""
        with self._lock:
            if self.outcome is not None:
                return False
            self._feed.muted = isinstance(outcome, Cancelled)
            self.answer, self.outcome = answer, outcome
            return True

    def close(self) -> Outcome | None:
        """The outcome, for the one thread that is to finish the run. It may ask again."""
        caller = threading.get_ident()
        with self._lock:
            if self.outcome is None or self._closer not in (None, caller):
                return None
            self._closer = caller
            return self.outcome

    def cancel_timers(self) -> None:
        for cancel in self._timers:
            cancel()

    def after(self, seconds: float, callback: Callable[[], object]) -> None:
        """Have the watchdog call `callback`, unless the run has ended by then."""
        with self._lock:
            if not self.closing:
                watchdog.after(seconds, callback, keep=self._timers.append)


def last_event(outcome: Outcome, deadline: BaseException | None) -> events.RunEnded:
    """The durable event for an outcome. Another run's `DeadlineExceededError` is a mere failure."""
    match outcome:
        case Completed():
            return events.RunCompleted()
        case Suspended():
            return events.RunSuspended()
        case Failed(cause=cause) if cause is deadline:
            return events.RunTimedOut()
        case Failed(cause=cause):
            return events.RunFailed(error_type=type(cause).__name__)
    return events.RunCancelled()
