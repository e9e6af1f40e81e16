"""One consumer's bounded queue. Iterators, listeners and the async bridge all read from one.

Producers call the methods of the first half, from any thread, and one consumer those of the
second. Live events that arrive while the consumer is busy share one item of the queue, so a
burst costs one hand-over, and a lone event still goes at once.
"""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Literal, Protocol

from agents_sync._concurrency.waits import Wakeup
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
from agents_sync.streaming.backpressure import Backpressure
from agents_sync.streaming.tape import Group

Overflow = Literal["block", "drop"]

#: Gives the next durable events after a `seq`; none means that they are gone.
Fetch = Callable[[int], Sequence[DurableEvent]]

#: Wakes a consumer. It must not block or raise, even if it is called twice after Ctrl-C.
Waker = Callable[[None], object]


class Sender(Protocol):
    """The run that a live event is from. Once it is `muted`, its queued events are skipped."""

    muted: bool


@frozen()
class MailboxPolicy:
    """Room for live and durable events (`None`: no limit), and which live ones are wanted."""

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
    def slots(self) -> float:
        """The most items ever queued: the events, and two others before each.

        A stream that is never disconnected is bounded by its producers' waiting instead.
        """
        return math.inf if self.durable is None else 3 * (self.live + self.durable + 1)


@dataclass(slots=True)
class _Burst:
    sender: Sender
    events: list[LiveEvent]


@dataclass(slots=True)
class _Batch:
    """Live events that were kept or relayed. They take the room of one."""

    sender: Sender
    events: Iterable[LiveEvent]


@dataclass(slots=True)
class _Gap:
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
    """`fetch` reads a backlog. A mailbox without it must be given every durable event."""

    def __init__(self, policy: MailboxPolicy, fetch: Fetch | None, after_seq: int = 0) -> None:
        self._policy = policy
        self._fetch: Fetch = fetch or (lambda after_seq: ())
        self.fetches = fetch is not None
        self._drops = policy.overflow == "drop"
        self.backpressure = Backpressure(policy.live, drops=self._drops)
        # Guards all below but the last two. Only the newest item may grow, which keeps the order.
        # The consumer finds no item and leaves its _waker in one hold, so no wake-up is missed.
        self._lock = threading.RLock()
        self._items: deque[_Item] = deque()
        self._slots = policy.slots
        self._waker: Waker | None = None
        self._ending: _Ending = None
        self.last_queued_seq = after_seq
        self._durable_waiting = 0
        self.closed = False  # Nothing more goes in.
        self.over = False  # Nothing more comes out.
        self.last_seq = after_seq
        self._wakeup = Wakeup()

    # Producers

    def put_live(self, event: LiveEvent, sender: Sender) -> None:
        """Never blocks. The producer calls `backpressure.wait` first."""
        if not self._policy.wants(event):
            return
        with self._lock:
            if self.closed:
                return
            count, tail = self.backpressure, self._items and self._items[-1]
            if self._drops and count.given - count.taken >= count.size:
                self._put_gap(1, sender)
            else:
                count.given += 1
                if type(tail) is _Burst and tail.sender is sender:
                    tail.events.append(event)
                else:
                    self._put(_Burst(sender, [event]))

    def put_groups(self, groups: Sequence[Group], sender: Sender) -> None:
        """Never blocks. However many events these are, they take the room of one."""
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
        if self._items and type(tail := self._items[-1]) is _Gap and tail.sender is sender:
            tail.dropped = tail.dropped + dropped if tail.dropped and dropped else 0
        else:
            self._put(_Gap(sender, dropped))

    def put_durable(self, event: DurableEvent) -> None:
        with self._lock:
            if event.seq > self.last_queued_seq and not self.closed:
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
            if self._items and type(tail := self._items[-1]) is _Backlog:
                tail.seq = self.last_queued_seq = seq
            else:
                self._put_counted(_Backlog(seq), slack=1)

    def _put_counted(self, item: DurableEvent | _Backlog, slack: int = 0) -> None:
        limit = self._policy.durable
        if limit is not None and self._durable_waiting >= limit + slack:
            self._close(_LAGGING)
            return
        try:
            self._durable_waiting += 1
            self.last_queued_seq = item.seq
            self._put(item)
        except BaseException:  # After Ctrl-C the item may be missing, so no other may follow it.
            self._close(_LAGGING)
            raise

    def _put(self, item: _Item) -> None:
        if len(self._items) > self._slots:
            self._close(_LAGGING)
        else:
            self._items.append(item)
            self._wake()

    def _wake(self) -> None:
        if waker := self._waker:
            waker(None)
            self._waker = None  # Only now, so that after Ctrl-C the next call still wakes it.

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
        """If Ctrl-C cuts this short, a second call completes it."""
        if not self.closed:
            self.closed = True
            self._ending = ending
        self.backpressure.lift()
        self._wake()

    # The consumer

    def poll(self, waker: Waker) -> Iterator[Event] | None:
        """The next item's events. If there is none, `waker` is called once when there is."""
        with self._lock:
            if self.over:
                return iter(())
            if not self._items:
                if self.closed:
                    return self._open_ending()
                self._waker = waker
                return None
            item = self._items.popleft()
            if type(item) is _Burst:
                return self._open_burst(item)
            if isinstance(item, DurableEvent | _Backlog):
                self._durable_waiting -= 1
        return self._open(item)

    def take(self) -> Iterator[Event]:
        """Block for the next item, and give its events."""
        while (events := self.poll(lambda _: self._wakeup.set())) is None:
            self.backpressure.asleep = True
            self._wakeup.wait()
            self.backpressure.asleep = False
        return events

    def __iter__(self) -> Iterator[Event]:
        """Block for each event, up to the last one."""
        while not self.over:
            yield from self.take()

    def _open_burst(self, burst: _Burst) -> Iterator[Event]:
        for event in self.backpressure.taking(burst.events):
            if not (burst.sender.muted or self.over):
                yield event

    def _open(self, item: _Item) -> Iterator[Event]:
        if isinstance(item, DurableEvent):
            yield from self._durable([item], item.seq)
        elif isinstance(item, _Backlog):
            yield from self._catch_up(item.seq)
        elif isinstance(item, _Batch):
            for events in self.backpressure.taking([item.events]):
                yield from (each for each in events if not (item.sender.muted or self.over))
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
