"""Passing a stored conversation's events to one follower's mailbox."""

from collections.abc import Callable, Iterable

from agents_sync.events import DurableEvent, Outcome
from agents_sync.streaming.broadcaster import Broadcaster
from agents_sync.streaming.mailbox import Mailbox

#: Reads the durable events after one `seq`, up to another.
Read = Callable[[int, int], Iterable[DurableEvent]]


class Feed:
    """Passes events straight to a mailbox. A relay's subclass puts live events in between.

    Its follower calls it from one thread at a time, in the order of the log.
    """

    def __init__(self, mailbox: Mailbox) -> None:
        self.mailbox = mailbox

    @property
    def seq(self) -> int:
        """The `seq` after which the feed wants durable events."""
        return self.mailbox.last_queued_seq

    def put(self, incarnation: str, events: Iterable[DurableEvent]) -> None:
        for event in events:
            self.mailbox.put_durable(event)

    def put_backlog(self, incarnation: str, seq: int, read: Read) -> None:
        """For a mailbox that fetches durable events by itself: the log now goes up to `seq`."""
        self.mailbox.put_backlog(seq)

    def join(self, run: Broadcaster, run_id: str, seq_before_run: int) -> None:
        """Have a run of this process send its events itself."""
        run.follow(self.mailbox, seq_before_run, replay=not self.mailbox.fetches)

    def hand_over(self, run_id: str, put_tape: Callable[[], object]) -> None:
        """Call `put_tape` after the events so far. The reader then reads the run's tape itself."""
        put_tape()

    def no_run(self, seq: int) -> None:
        """Note that no run held the conversation when its log went up to `seq`."""

    def erased(self) -> None:
        """Note that a guardrail blocked the turn, so its live events have been erased."""

    def end(self, outcome: Outcome) -> None:
        self.mailbox.end(outcome)
