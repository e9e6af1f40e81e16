"""Puts a follower's relayed live events in their places among its durable ones.

The store decides what has happened: a follower reads a run's stream only once the thread's log has
named that run, and takes durable events from the log alone. Either side may be ahead. Live events
wait for the durable event that they come after. A durable event waits until the stream has passed
it, or else for `PATIENCE_SECONDS`, and then comes after a `LiveGap`.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

from agents_sync.events import DurableEvent, Outcome, RunEnded, RunQueued
from agents_sync.streaming.broadcaster import Broadcaster
from agents_sync.streaming.feed import Feed, Read
from agents_sync.streaming.mailbox import Mailbox
from agents_sync.streaming.tape import Group

PATIENCE_SECONDS = 2.0

# What came before an event of this age has been sent, or never will be, even if clocks differ.
_OLD_SECONDS = 30.0


@dataclass(eq=False)
class Reading:
    """A follower's place in one run's stream."""

    run: tuple[str, str]
    cursor: str = "0"
    #: How many of the run's live events have been read, and the `seq` that the stream has passed.
    count: int = 0
    seq: int = 0
    #: The groups not yet delivered, each with the number of events lost just before it.
    groups: deque[tuple[int, Group]] = field(default_factory=deque)


@dataclass
class _Step:
    """A durable event, or an action that comes after the last live event of the run before."""

    what: DurableEvent | Callable[[], object]
    #: The step stops waiting once a read of the stream has begun after this time.
    due: float


class MergingFeed(Feed):
    """A feed that merges a run's relayed live events with the durable events of the log.

    `want` asks for a read of the stream, and `read_log` for one of the log. Neither blocks.
    """

    muted = False

    def __init__(
        self,
        mailbox: Mailbox,
        want: Callable[["MergingFeed"], object],
        read_log: Callable[[], object],
    ) -> None:
        super().__init__(mailbox)
        self._want = want
        self._read_log = read_log
        self._incarnation = ""
        # It also wants the last event that the mailbox has had, which names the run under way.
        self._seq = max(mailbox.last_queued_seq - 1, 0)
        self._begun = False
        # Guards all below, and is held while the mailbox is filled, so that the follower's thread
        # and the reader's keep one order.
        self._lock = threading.RLock()
        self._steps: deque[_Step] = deque()
        self.reading: Reading | None = None
        self._skipped_run = ""  # It is in this process, or has only queued a turn.
        self._erased = False
        self._in_gap = False

    # The follower's side

    @property
    def seq(self) -> int:
        return self._seq

    def put(self, incarnation: str, events: Iterable[DurableEvent]) -> None:
        self._incarnation, steps = incarnation, []
        for event in events:
            old = time.time() - event.time > _OLD_SECONDS
            steps.append(_Step(event, time.monotonic() + (0 if old else PATIENCE_SECONDS)))
            self._seq = event.seq
        self._add(steps)

    def put_backlog(self, incarnation: str, seq: int, read: Read) -> None:
        if not self._begun:  # What happened before the subscription is not live.
            self._begun, self._seq = True, max(seq - 1, 0)
            self.mailbox.put_backlog(seq)
        self.put(incarnation, read(self._seq, seq))

    def join(self, run: Broadcaster, run_id: str, seq_before_run: int) -> None:
        # The mailbox may have to wait for its turn, and would miss events without the replay.
        self.hand_over(run_id, partial(run.follow, self.mailbox, seq_before_run, replay=True))

    def hand_over(self, run_id: str, put_tape: Callable[[], object]) -> None:
        def skip_run() -> None:
            self._skipped_run = run_id
            put_tape()

        self._then(skip_run)

    def no_run(self, seq: int) -> None:
        if seq >= self._seq:  # Or else a later read of the thread has overtaken this one.
            self._then(lambda: None)

    def erased(self) -> None:
        with self._lock:
            self._erased, self.reading = True, None

    def end(self, outcome: Outcome) -> None:
        self._then(partial(self.mailbox.end, outcome))

    def _then(self, action: Callable[[], object]) -> None:
        self._add([_Step(action, time.monotonic())])

    def _add(self, steps: Sequence[_Step]) -> None:
        with self._lock:
            self._steps += steps
            self._advance(read_at=0.0)
        if self.reading:
            self._want(self)

    # The reader's side

    def received(self, reading: Reading, seq: int, groups: Iterable[Group], read_at: float) -> None:
        """Take in the result of a read that began at `read_at`, which is infinity if it failed."""
        with self._lock:
            if reading is not self.reading:
                return
            for group in groups:
                if group.stop > reading.count:  # A write that timed out is repeated.
                    lost = max(group.start - reading.count, 0)
                    reading.groups.append((lost, group.since(reading.count)))
                    reading.count = group.stop
            news, reading.seq = seq > max(reading.seq, self._seq), max(reading.seq, seq)
            self._advance(read_at)
        if news:
            self._read_log()

    def _advance(self, read_at: float) -> None:
        reading = self.reading
        while True:
            self._put_live()
            if not self._steps:
                return
            step = self._steps[0]
            # `read_at` says nothing of a stream that was opened just now.
            overdue = self.reading is reading and read_at >= step.due
            if self.reading and not self._has_passed(self.reading, step, overdue):
                return
            self._steps.popleft()
            if isinstance(step.what, DurableEvent):
                self._put_durable(step.what)
            else:
                step.what()

    def _has_passed(self, reading: Reading, step: _Step, overdue: bool) -> bool:
        """Whether `step` need not wait for the stream, or not any longer."""
        event = step.what
        if isinstance(event, DurableEvent) and event.run_id == reading.run[1]:
            if overdue and reading.seq < event.seq:
                self._put_gap(0)
            return overdue or reading.seq >= event.seq
        if overdue:  # The run has no last event, so it crashed.
            self.reading = None
        return overdue

    def _put_durable(self, event: DurableEvent) -> None:
        self.mailbox.put_logged(event)
        if isinstance(event, RunQueued):
            self._skipped_run = event.run_id
        if isinstance(event, RunEnded) or event.run_id in ("", self._skipped_run) or self._erased:
            self.reading = None
        elif self.reading is None:
            self.reading = Reading((self._incarnation, event.run_id))

    def _put_live(self) -> None:
        """Deliver the live events that are due. Drop those that a durable event has overtaken."""
        waiting, seq = self.reading.groups if self.reading else None, self.mailbox.last_queued_seq
        batch: list[Group] = []
        while waiting and waiting[0][1].after <= seq:
            lost, group = waiting.popleft()
            if group.after == seq:
                if lost:
                    self.mailbox.put_groups(batch, self)
                    self._put_gap(lost)
                    batch = []
                batch.append(group)
                self._in_gap = False
        if batch:
            self.mailbox.put_groups(batch, self)

    def _put_gap(self, dropped: int) -> None:
        if not self._in_gap:
            self._in_gap = True
            self.mailbox.put_gap(dropped, self)
