"""One consumer's bounded queue. Iterators, listeners and the async bridge all read from one.

Producers call the methods of the first half, from any thread. One consumer takes items from the
buffer and turns each into events with `open`.
"""

import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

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
from agents_sync.model import CancelToken

Overflow = Literal["block", "drop"]

#: Gives the next durable events after a `seq`; none means that they are gone.
Fetch = Callable[[int], Sequence[DurableEvent]]

#: How long a run waits for a blocking consumer that takes nothing, before it is cancelled.
STALL_SECONDS = 300.0

# A burst can fill a mailbox before its consumer has been given the interpreter at all. So a
# producer that finds a dropping mailbox full lets the consumer run, but only while that consumer
# is as quick as this, per event, or has yet to be scheduled. A slower one forfeits that.
_QUICK_SECONDS = 50e-6
_UNSCHEDULED_SECONDS = 1.0


class Buffer(Protocol):
    def put_nowait(self, item: Any, /) -> None: ...

    def get(self) -> Any: ...


class Source(Protocol):
    """The run that a live event is from. Once it is `muted`, its queued events are skipped."""

    muted: bool


@dataclass(frozen=True)
class Policy:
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
    def slots(self) -> int:
        """The most items ever queued: the events, two markers before each, and the end.

        A blocking consumer is bounded by its producers' waiting instead, which can be lifted.
        """
        if self.overflow == "block" or self.durable is None:
            return 0
        return 3 * (self.live + self.durable + 1) + 1


@dataclass
class _Gap:
    source: Source
    dropped: int = 0


@dataclass
class _Backlog:
    """Durable events up to `seq`, which the consumer fetches when it gets here."""

    seq: int


_END = object()


class Mailbox:
    def __init__(self, policy: Policy, fetch: Fetch, after_seq: int = 0) -> None:
        self._policy = policy
        self._fetch = fetch
        self.slots = policy.slots
        self._buffer: Buffer = queue.Queue(self.slots)
        self._drops = policy.overflow == "drop"
        self._waited_for = True
        # Guards all that producers write, and _tail. A marker is the tail, and may grow, only
        # until something is queued behind it or the consumer takes it: so order is kept.
        self._lock = threading.Lock()
        self._tail: _Gap | _Backlog | None = None
        self._ending: Outcome | tuple[DisconnectReason, BaseException | None] | None = None
        self._promised = after_seq
        self._live_in = self._durable_in = 0
        self.closed = False
        # Written by the consumer alone. A producer sets _wake_at before it checks the level,
        # and the consumer lowers the level before it checks _wake_at: so no wake-up is missed.
        self._live_out = self._durable_out = 0
        self._room = threading.Condition(self._lock)
        self._wake_at = -1
        self._idle = False
        self.last_seq = after_seq
        self.over = False

    # Producers

    def make_room(self, token: CancelToken) -> bool:
        """Wait as the policy says, if live room is full. False if the consumer has stalled."""
        room = self._policy.live
        if self._live_in - self._live_out < room or not self._waited_for:
            return True
        if not self._drops:
            return self._wait_for_level(room - 1, STALL_SECONDS, token)
        limit = time.monotonic() + _UNSCHEDULED_SECONDS
        while not self._wait_for_level(room // 2, _QUICK_SECONDS * room / 2, token):
            if not self._idle or time.monotonic() > limit:
                self._waited_for = False
        return True

    def _wait_for_level(self, level: int, seconds: float, token: CancelToken) -> bool:
        def ready() -> bool:
            self._wake_at = level
            low = self._live_in - self._live_out <= level
            return low or token.cancelled or not self._waited_for

        with token.on_cancel(self._wake), self._room:
            taken = self._live_out
            # Other producers may take the room first; that is no stall.
            return self._room.wait_for(ready, seconds) or (
                not self._drops and self._live_out > taken
            )

    def _wake(self) -> None:
        with self._room:
            self._wake_at = -1
            self._room.notify_all()

    def lift(self) -> None:
        """Never hold a producer up again."""
        self._waited_for = False
        self._wake()

    def put_live(self, event: LiveEvent, source: Source) -> None:
        if not self._policy.wants(event):
            return
        with self._lock:
            if self.closed:
                return
            if self._drops and self._live_in - self._live_out >= self._policy.live:
                if not isinstance(self._tail, _Gap):
                    self._tail = _Gap(source)
                    self._buffer.put_nowait(self._tail)
                self._tail.dropped += 1
            else:
                self._live_in += 1
                self._tail = None
                self._buffer.put_nowait((event, source))

    def put_durable(self, event: DurableEvent) -> None:
        with self._lock:
            if event.seq > self._promised and self._take_durable_room(event.seq):
                self._tail = None
                self._buffer.put_nowait(event)

    def put_backlog(self, seq: int) -> None:
        """Promise every durable event up to `seq`. However many, they take the room of one."""
        with self._lock:
            if seq <= self._promised or self.closed:
                return
            if isinstance(self._tail, _Backlog):
                self._tail.seq = self._promised = seq
            elif self._take_durable_room(seq, slack=1):
                self._tail = _Backlog(seq)
                self._buffer.put_nowait(self._tail)

    def _take_durable_room(self, seq: int, slack: int = 0) -> bool:
        room = self._policy.durable
        if room is not None and self._durable_in - self._durable_out >= room + slack:
            self._close((DisconnectReason.LAGGING, None))
        if not self.closed:
            self._durable_in += 1
            self._promised = seq
        return not self.closed

    def end(self, outcome: Outcome) -> None:
        with self._lock:
            self._close(outcome)

    def disconnect(self, reason: DisconnectReason, error: BaseException | None = None) -> None:
        """End after what is queued. Any reason outranks lagging, which invites a retry."""
        with self._lock:
            if self._ending == (DisconnectReason.LAGGING, None):
                self._ending = (reason, error)
            self._close((reason, error))

    def leave(self) -> None:
        """End now, with no last event."""
        with self._lock:
            self.over = True
            self._close(None)

    def _close(
        self, ending: Outcome | tuple[DisconnectReason, BaseException | None] | None
    ) -> None:
        if not self.closed:
            self.closed = True
            self._ending = ending
            self._waited_for = False
            self._room.notify_all()
            self._buffer.put_nowait(_END)

    # The consumer

    def use_buffer(self, buffer: Buffer) -> None:
        """Move to another kind of buffer, with all that is queued."""
        with self._lock:
            old, self._buffer = self._buffer, buffer
            while isinstance(old, queue.Queue) and not old.empty():
                buffer.put_nowait(old.get_nowait())

    def __iter__(self) -> Iterator[Event]:
        """Block for each event, up to the last one."""
        while not self.over:
            self._idle = True
            item = self._buffer.get()
            self._idle = False
            yield from self.open(item)

    def open(self, item: Any) -> Iterable[Event]:
        """The events that an item of the buffer stands for."""
        if type(item) is not tuple:
            return self._open_slowly(item)
        self._live_out += 1
        if self._live_in - self._live_out <= self._wake_at:
            self._wake()
        return () if item[1].muted or self.over else item[:1]

    def _open_slowly(self, item: Any) -> Iterator[Event]:
        with self._lock:
            if self._tail is item:
                self._tail = None
        if isinstance(item, DurableEvent):
            self._durable_out += 1
            yield from self._durable([item], item.seq)
        elif isinstance(item, _Backlog):
            self._durable_out += 1
            yield from self._catch_up(item.seq)
        elif isinstance(item, _Gap):
            if not item.source.muted and not self.over:
                yield LiveGap(dropped=item.dropped)
        elif isinstance(self._ending, tuple):
            yield from self._last(self.disconnection(*self._ending))
        elif self._ending:
            yield from self._last(self._ending)

    def _durable(self, events: Iterable[DurableEvent], up_to: int) -> Iterator[Event]:
        for event in events:
            if self.over or event.seq > up_to:
                return
            yield event
            self.last_seq = event.seq  # only once the consumer has come back for more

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
