"""Puts each of one run's events in every consumer's mailbox, in one order."""

import threading
from bisect import bisect_right
from collections.abc import Callable, Sequence
from itertools import groupby

from agents_sync._concurrency.waits import Latch
from agents_sync.events import DurableEvent, LiveEvent, Outcome
from agents_sync.model import CancelToken
from agents_sync.streaming.mailbox import Mailbox
from agents_sync.streaming.tape import Group, Tape

_PAGE = 256


class Broadcaster:
    """Fans one run's events out. The run calls `send_live`, `send_durable` and `end`.

    The other methods are for those who read the run. `on_stall` is called if a blocking consumer
    has stopped reading. Once the run sets `muted`, its queued live events are skipped.
    """

    def __init__(self, on_stall: Callable[[], object]) -> None:
        self._on_stall = on_stall
        # Guards all below. Each event reaches every mailbox in one hold, so all see one order.
        # A mailbox gets its backlog and joins in one hold, so it neither misses nor repeats an
        # event, and cannot join after the outcome and wait for ever.
        self._lock = threading.RLock()
        self._mailboxes: tuple[Mailbox, ...] = ()
        self._ending_with_run: list[Mailbox] = []
        self._log: list[DurableEvent] = []
        self.tape: Tape | None = None
        self.outcome: Outcome | None = None
        self.ended = Latch()
        self.muted = False

    def fetch(self, after_seq: int) -> Sequence[DurableEvent]:
        """Return the next page of the run's durable events after `after_seq`."""
        start = bisect_right(self._log, after_seq, key=lambda event: event.seq)
        return self._log[start : start + _PAGE]

    def record(self, seq_before_run: int = 0) -> Tape:
        """Keep the run's events on a tape. Call this before the first event."""
        with self._lock:
            if self.tape is None:
                self.tape = Tape()
            self.tape.seq_before_run = seq_before_run
            return self.tape

    def recorded(self, since: int) -> tuple[list[Group], int]:
        """The live events after the first `since`, and the `seq` of the latest durable one."""
        with self._lock:
            groups = self.tape.since(since) if self.tape else []
            return groups, self._log[-1].seq if self._log else 0

    def subscribe(self, mailbox: Mailbox) -> None:
        """Give a mailbox this run's durable events so far, what follows, and the outcome."""
        with self._lock:
            self._join(mailbox, 0)
            if self.outcome:
                mailbox.end(self.outcome)
            else:
                self._ending_with_run = [*_open(self._ending_with_run), mailbox]

    def follow(self, mailbox: Mailbox, seq_before_run: int, *, replay: bool) -> None:
        """Subscribe a mailbox that outlives the run, and so must not end with its outcome.

        With `replay`, it gets the live events so far too. One that cannot fetch needs that.
        """
        with self._lock:
            if mailbox not in self._mailboxes:
                if replay:
                    self._replay(mailbox)
                self._join(mailbox, seq_before_run)

    def _replay(self, mailbox: Mailbox) -> None:
        groups = self.tape.since(0) if self.tape else []
        places = {after: list(found) for after, found in groupby(groups, lambda each: each.after)}

        def put_live_after(seq: int) -> None:
            if (here := places.pop(seq, None)) and seq >= mailbox.last_queued_seq:
                if here[0] is groups[0] and here[0].start:
                    mailbox.put_gap(here[0].start, self)
                mailbox.put_groups(here, self)

        for event in self._log:
            mailbox.put_logged(event)
            put_live_after(event.seq)
        for seq in list(places):  # They came before the run's first commit.
            put_live_after(seq)

    def _join(self, mailbox: Mailbox, seq_before_run: int) -> None:
        if mailbox.fetches:
            mailbox.put_backlog(self._log[-1].seq if self._log else seq_before_run)
        self._mailboxes = (*_open(self._mailboxes), mailbox)

    def send_live(self, event: LiveEvent, token: CancelToken) -> None:
        """Blocks while a blocking consumer is full. Sends nothing once `token` is cancelled."""
        if not (self._mailboxes or self.tape):
            return
        for mailbox in self._mailboxes:
            if not mailbox.backpressure.wait(token):
                self._on_stall()
        with self._lock:
            if not token.cancelled and self.outcome is None:
                if self.tape:
                    self.tape.add(event)
                for mailbox in self._mailboxes:
                    mailbox.put_live(event, self)

    def send_durable(self, events: Sequence[DurableEvent]) -> None:
        """Send events that have been committed. This never blocks."""
        with self._lock:
            self._log += events
            if self.tape and events:
                self.tape.add_durable(events)
            for mailbox in self._mailboxes:
                for event in events:
                    mailbox.put_durable(event)

    def end(self, outcome: Outcome) -> None:
        """Send the outcome, unless there has been one."""
        with self._lock:
            if self.outcome is None:
                self.outcome = outcome
            for mailbox in self._ending_with_run:
                mailbox.end(self.outcome)
            self._ending_with_run.clear()
        if self.tape:
            self.tape.end(self.outcome)
        self.ended.set()


def _open(mailboxes: Sequence[Mailbox]) -> list[Mailbox]:
    return [mailbox for mailbox in mailboxes if not mailbox.closed]
