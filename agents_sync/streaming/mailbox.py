"""One consumer's bounded `queue.Queue`. Iterators, listeners and the async bridge read from one.

Any thread may put events in a mailbox, and one consumer takes them out. Live events that arrive
while the consumer is busy share one item of the queue, so a burst costs one hand-over, and a lone
event still goes at once.

Putting never blocks, because a run's events are put under one lock for all of its consumers. A
producer that should wait for room does so beforehand, in `Backpressure.wait`.
"""

import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Literal, Protocol

from agents_sync._concurrency.event_loop import blocks_a_loop
from agents_sync._concurrency.waits import longest_wait, time_slices
from agents_sync.errors import ConfigurationError
from agents_sync.events import (
    Disconnected,
    DisconnectReason,
    DurableEvent,
    Event,
    LiveEvent,
    LiveGap,
    Outcome,
)
from agents_sync.frozen import frozen
from agents_sync.model.cancel import CancelToken, on_cancel_inline
from agents_sync.streaming.tape import Group

Overflow = Literal["block", "drop"]

#: Gives the next durable events after a `seq`; none means that they are gone.
Fetch = Callable[[int], Sequence[DurableEvent]]

#: Wakes a consumer. It must not block or raise.
Waker = Callable[[None], object]

#: How long a run waits for a blocking consumer that takes nothing, before it is cancelled.
STALL_SECONDS = 300.0

# A run waits this long for a dropping consumer, and then this much more for each event it takes.
_PATIENCE = 0.05
_PATIENCE_PER_EVENT = 1e-5


class Sender(Protocol):
    """The run that a live event is from. Once it is `muted`, its queued events are skipped."""

    muted: bool


@frozen()
class MailboxPolicy:
    """How many events a mailbox holds, and which live ones it wants. `None` means no limit."""

    live: int
    durable: int | None
    overflow: Overflow
    wants: Callable[[Event], bool]

    def __post_init__(self) -> None:
        if self.overflow not in ("block", "drop"):
            raise ConfigurationError(f"overflow is 'block' or 'drop', not {self.overflow!r}.")
        if type(self.live) is not int or self.live < 1:
            raise ConfigurationError(f"A buffer holds 1 event or more, not {self.live!r}.")

    @property
    def slots(self) -> int:
        """The size of the queue. A gap and a backlog marker may come before each event."""
        return 3 * (self.live + (self.durable or self.live) + 1)


class Backpressure:
    """Counts the live events that wait for one consumer, and blocks producers when it is full.

    With `overflow="block"`, producers wait until there is room. With "drop" they should not wait,
    but a burst can fill the mailbox before the consumer's thread has run at all. So they wait for a
    short allowance of time, which each event that the consumer takes tops up. A quick consumer
    never uses the allowance up, and loses nothing. Once a slow one has, producers do not wait for
    it again until it has taken a whole mailbox of events.
    """

    def __init__(self, size: int, *, drops: bool) -> None:
        self.size = size
        self._drops = drops
        #: Producers write `given`, under their mailbox's lock. The consumer writes the next two.
        self.given = 0
        self.taken = 0
        self.asleep = False
        # Guards all below. A producer sets `wake_at` before it checks the level, and the consumer
        # lowers the level before it checks `wake_at`, so no wake-up is missed.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self.wake_at = -1
        self._lifts = 0
        # The allowance is used up while `taken` is below this.
        self._waits_from = -_PATIENCE / _PATIENCE_PER_EVENT

    def wait(self, token: CancelToken) -> bool:
        """Block while the mailbox is full. Returns False if a blocking consumer has stalled."""
        if self.given - self.taken < self.size or self._lifts or self.taken < self._waits_from:
            return True
        if blocks_a_loop():  # The consumer may be a task of that loop.
            return True
        with on_cancel_inline(token, self.wake):
            if self._drops:
                self._wait_within_allowance(token)
                return True
            taken = self.taken
            while not self._wait_for_level(self.size - 1, STALL_SECONDS, token):
                if self.taken == taken:  # Otherwise other producers got the room first.
                    return False
                taken = self.taken
            return True

    def _wait_within_allowance(self, token: CancelToken) -> None:
        # The time that the consumer's thread takes to wake does not count against the allowance.
        # A pause of the whole process counts as one step at most.
        step, steps_at_work = _PATIENCE / 10, 0
        while self.taken >= self._waits_from:
            began, taken, waking = time.monotonic(), self.taken, self.asleep
            has_room = self._wait_for_level(self.size // 2, step, token)
            spent = 0.0 if waking else min(time.monotonic() - began, step)
            with self._lock:
                floor = taken - _PATIENCE / _PATIENCE_PER_EVENT
                self._waits_from = max(self._waits_from, floor) + spent / _PATIENCE_PER_EVENT
                if has_room:
                    return
                # Taking events without making room may be bad luck in one step, but not in two.
                steps_at_work += self.taken > taken
                if steps_at_work > 1 or self.taken < self._waits_from:
                    self._waits_from = self.taken + self.size
                    return

    def _wait_for_level(self, level: int, seconds: float, token: CancelToken) -> bool:
        def ready() -> bool:
            self.wake_at = level
            return self.given - self.taken <= level or token.cancelled or self._lifts > 0

        with self._lock:
            return any(self._changed.wait_for(ready, each) for each in time_slices(seconds))

    def wake(self) -> None:
        """Have the waiting producers look again."""
        with self._lock:
            self.wake_at = -1
            self._changed.notify_all()

    def lift(self) -> None:
        """Stop making producers wait, until a matching `lower`."""
        with self._lock:
            self._lifts += 1
            self._changed.notify_all()

    def lower(self) -> None:
        with self._lock:
            self._lifts -= 1


@dataclass(slots=True)
class _Burst:
    """Live events that came while the consumer was busy."""

    sender: Sender
    events: list[LiveEvent]


@dataclass(slots=True)
class _Batch:
    """Live events that were kept or relayed. They take the room of one."""

    sender: Sender
    events: Iterable[LiveEvent]


@dataclass(slots=True)
class _Gap:
    """Live events that did not fit."""

    sender: Sender
    dropped: int


@dataclass(slots=True)
class _Backlog:
    """Durable events up to `seq`, which the consumer fetches when it gets here."""

    seq: int


_Item = _Burst | _Batch | _Gap | _Backlog | DurableEvent
_Ending = Outcome | tuple[DisconnectReason, BaseException | None] | None
_LAGGING = (DisconnectReason.LAGGING, None)


class Mailbox:
    """The events that wait for one consumer.

    `fetch` reads a backlog of durable events. A mailbox without it must be given every one.
    """

    def __init__(self, policy: MailboxPolicy, fetch: Fetch | None, after_seq: int = 0) -> None:
        self._policy = policy
        self._fetch: Fetch = fetch or (lambda after_seq: ())
        self.fetches = fetch is not None
        self._drops = policy.overflow == "drop"
        self.backpressure = Backpressure(policy.live, drops=self._drops)
        # `None` comes last, and stands for the ending. It has a slot of its own.
        self._queue: queue.Queue[_Item | None] = queue.Queue(policy.slots + 1)
        # Guards all below but `last_seq`, and every put. Only the newest item may grow, which keeps
        # the order, and only until the consumer has taken it. `poll` finds no item and leaves its
        # waker in one hold, so no wake-up is missed.
        self._lock = threading.RLock()
        self._newest: _Item | None = None
        self._queued = 0
        self._waker: Waker | None = None
        self._ending: _Ending = None
        self.last_queued_seq = after_seq
        self._durable_waiting = 0
        self.closed = False  # Nothing more goes in.
        self.over = False  # Nothing more comes out.
        self.last_seq = after_seq

    # Producers

    def put_live(self, event: LiveEvent, sender: Sender) -> None:
        """Queue a live event, without blocking. The producer calls `backpressure.wait` first."""
        if not self._policy.wants(event):
            return
        with self._lock:
            if self.closed:
                return
            count, tail = self.backpressure, self._newest
            if self._drops and count.given - count.taken >= count.size:
                self._put_gap(1, sender)
            else:
                count.given += 1
                if type(tail) is _Burst and tail.sender is sender:
                    tail.events.append(event)
                else:
                    self._put(_Burst(sender, [event]))

    def put_groups(self, groups: Sequence[Group], sender: Sender) -> None:
        """Queue replayed live events, without blocking. Together they count as one event."""
        wanted = [group for group in groups if self._policy.wants(group.event)]
        with self._lock:
            if self.closed or not wanted:
                return
            count = self.backpressure
            if self._drops and count.given - count.taken >= count.size:
                self._put_gap(sum(group.stop - group.start for group in wanted), sender)
            else:
                count.given += 1
                self._put(_Batch(sender, chain.from_iterable(wanted)))

    def put_gap(self, dropped: int, sender: Sender) -> None:
        """Say that live events were lost on the way here. `dropped` is 0 if they are uncounted."""
        with self._lock:
            if not self.closed:
                self._put_gap(dropped, sender)

    def _put_gap(self, dropped: int, sender: Sender) -> None:
        if type(tail := self._newest) is _Gap and tail.sender is sender:
            tail.dropped = tail.dropped + dropped if tail.dropped and dropped else 0
        else:
            self._put(_Gap(sender, dropped))

    def put_durable(self, event: DurableEvent) -> None:
        """Queue a durable event. With no room, the consumer is disconnected or fetches it later."""
        with self._lock:
            if event.seq <= self.last_queued_seq or self.closed:
                return
            unlimited = self._policy.durable is None and self.fetches
            if unlimited and self._durable_waiting >= self._policy.live:
                self.put_backlog(event.seq)
            else:
                self._put_counted(event)

    def put_logged(self, event: DurableEvent) -> None:
        """Queue an event from the log. A mailbox that can fetch it needs no room for it."""
        if self.fetches:
            self.put_backlog(event.seq)
        else:
            self.put_durable(event)

    def put_backlog(self, seq: int) -> None:
        """Queue one marker that stands for every durable event up to `seq`."""
        with self._lock:
            if seq <= self.last_queued_seq or self.closed:
                return
            if type(tail := self._newest) is _Backlog:
                tail.seq = self.last_queued_seq = seq
            else:
                self._put_counted(_Backlog(seq), slack=1)

    def _put_counted(self, item: DurableEvent | _Backlog, slack: int = 0) -> None:
        limit = self._policy.durable
        if limit is not None and self._durable_waiting >= limit + slack:
            self._close(_LAGGING)
        else:
            self._durable_waiting += 1
            self.last_queued_seq = item.seq
            self._put(item)

    def _put(self, item: _Item) -> None:
        if self._queued + 1 >= self._queue.maxsize:
            if self._policy.durable is not None:
                self._close(_LAGGING)
                return
            # This consumer may lose nothing, and its producers have been told not to wait for it.
            self._queue.maxsize *= 2
        self._queued += 1
        self._hand_over(item)

    def _hand_over(self, item: _Item | None) -> None:
        self._newest = item
        self._queue.put(item, block=False)
        if waker := self._waker:
            self._waker = None
            waker(None)

    def end(self, outcome: Outcome) -> None:
        with self._lock:
            self._close(outcome)

    def disconnect(self, reason: DisconnectReason, error: BaseException | None = None) -> None:
        """End after what is queued. Any other reason replaces lagging, which is retryable."""
        with self._lock:
            if self._ending is _LAGGING:
                self._ending = (reason, error)
            self._close((reason, error))

    def leave(self) -> None:
        """End now, with no last event."""
        with self._lock:
            self.over = True
            self._close(None)

    def _close(self, ending: _Ending) -> None:
        if not self.closed:
            self.closed = True
            self._ending = ending
            self.backpressure.lift()
            self._hand_over(None)

    # The consumer

    def take(self) -> Iterator[Event]:
        """Block for the next item, and give its events."""
        self.backpressure.asleep = True
        try:
            while not self.over:
                try:
                    return self._open(self._queue.get(timeout=longest_wait()))
                except queue.Empty:
                    continue
            return iter(())
        finally:
            self.backpressure.asleep = False

    def poll(self, waker: Waker) -> Iterator[Event] | None:
        """Give the next item's events. If there is none, `waker` is called once when there is."""
        with self._lock:
            if self.over:
                return iter(())
            if self._queued or self.closed:
                return self._open(self._queue.get(block=False))
            self._waker = waker
            return None

    def __iter__(self) -> Iterator[Event]:
        """Block for each event, up to the last one."""
        while not self.over:
            yield from self.take()

    def _open(self, item: _Item | None) -> Iterator[Event]:
        """Note that `item` has left the queue, and give its events."""
        with self._lock:
            if item is None:
                # It goes back, so that no later read waits for an item that cannot come.
                self._queue.put(None, block=False)
                return self._open_ending()
            self._queued -= 1
            if item is self._newest:
                self._newest = None
            if type(item) is _Burst:
                return self._open_burst(item)
            if type(item) is _Batch:
                return self._open_batch(item)
            if isinstance(item, DurableEvent | _Backlog):
                self._durable_waiting -= 1
            return self._open_other(item)

    def _open_burst(self, burst: _Burst) -> Iterator[Event]:
        count, sender = self.backpressure, burst.sender
        for event in burst.events:
            count.taken += 1
            if count.given - count.taken <= count.wake_at:
                count.wake()
            if not (sender.muted or self.over):
                yield event

    def _open_batch(self, batch: _Batch) -> Iterator[Event]:
        count = self.backpressure
        count.taken += 1
        if count.given - count.taken <= count.wake_at:
            count.wake()
        for event in batch.events:
            if not (batch.sender.muted or self.over):
                yield event

    def _open_other(self, item: _Item) -> Iterator[Event]:
        if isinstance(item, DurableEvent):
            yield from self._durable([item], item.seq)
        elif isinstance(item, _Backlog):
            yield from self._catch_up(item.seq)
        elif isinstance(item, _Gap) and not (item.sender.muted or self.over):
            yield LiveGap(dropped=item.dropped)

    def _open_ending(self) -> Iterator[Event]:
        if isinstance(self._ending, tuple):
            yield from self._last(self.disconnection(*self._ending))
        elif self._ending:
            yield from self._last(self._ending)

    def _durable(self, events: Iterable[DurableEvent], up_to: int) -> Iterator[Event]:
        for event in events:
            if self.over or event.seq > up_to:
                return
            yield event
            self.last_seq = event.seq  # The consumer is back, so it has handled the event.

    def _catch_up(self, seq: int) -> Iterator[Event]:
        while self.last_seq < seq and not self.over:
            try:
                page = self._fetch(self.last_seq)
            except Exception as error:
                yield from self._last(self.disconnection(DisconnectReason.REPLAY_FAILED, error))
                return
            if not page:
                yield from self._last(self.disconnection(DisconnectReason.THREAD_DELETED))
            yield from self._durable(page, seq)

    def _last(self, event: Event) -> Iterator[Event]:
        if not self.over:
            self.leave()
            yield event

    def disconnection(
        self, reason: DisconnectReason, error: BaseException | None = None
    ) -> Disconnected:
        return Disconnected(last_seq=self.last_seq, reason=reason, error=error)
