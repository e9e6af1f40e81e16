"""The record of one run's events, which late readers replay from a cursor.

A stored run has a tape, and so has a run that a browser reads. The run only appends to it, so no
reader can slow the run, and a reader needs neither a thread nor a buffer of its own.

The tokens of one model call differ only in their text. So they are kept as one event and a list of
strings, which costs a pointer for each token, and is also how they cross to other processes.
"""

import copy
import threading
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

from agents_sync.errors import AgentsError
from agents_sync.events import (
    DurableEvent,
    Event,
    Failed,
    LiveEvent,
    LiveGap,
    Nested,
    Outcome,
    ThinkingDelta,
    Token,
    ToolCallArgumentsDelta,
)
from agents_sync.events.json_form import error_named
from agents_sync.frozen import copy_with

#: A tape keeps this many of the latest groups. A late reader gets a `LiveGap` for the others.
GROUPS = 10_000
#: One read gives at most this many events, so that catching up takes little memory.
PIECE = 256

Wake = Callable[[], object]

_SEQ, _STOP = attrgetter("seq"), attrgetter("stop")


class Cursor(NamedTuple):
    """How far a reader has come. It means the same in every process."""

    run_id: str
    #: The `seq` of the last durable event, or 0 before the run's first.
    seq: int
    #: How many of the run's live events have passed, or `None` after its outcome.
    live: int | None


@dataclass(slots=True)
class Group:
    """One live event or, if there are `texts`, a copy of it with each text."""

    #: How many live events of the run came before it.
    start: int
    #: The `seq` of the durable event that it comes after.
    after: int
    event: LiveEvent
    texts: list[str] | None

    @property
    def stop(self) -> int:
        return self.start + (1 if self.texts is None else len(self.texts))

    def since(self, count: int, limit: int | None = None) -> "Group":
        """A copy of up to `limit` of its events, without the run's first `count` live events."""
        skip = max(count - self.start, 0)
        texts = self.texts and self.texts[skip : limit and skip + limit]
        return Group(self.start + skip, self.after, self.event, texts)

    def __iter__(self) -> Iterator[LiveEvent]:
        if self.texts is None:
            return iter((self.event,))
        return (with_text(self.event, text) for text in self.texts)


#: An event or a group, and the cursor that follows it.
Entry = tuple[Event | Group, Cursor]


class Tape:
    """A run's durable events, its latest live ones and its outcome. Any thread may use it."""

    def __init__(self) -> None:
        #: Where the conversation's log ended when the run claimed it.
        self.seq_before_run = 0
        # Guards all below. A reader reaches the end and leaves its waker in one hold, so it
        # misses no wake-up.
        self._lock = threading.Lock()
        self._log: list[DurableEvent] = []
        self._counts: list[int] = []  # For each of those, how many live events came before it.
        self._groups: deque[Group] = deque(maxlen=GROUPS)
        self._series: object = None
        self._texts: list[str] = []
        self._count = 0
        self._wakers: set[Wake] = set()
        self._ending: Outcome | None = None
        self._on_end: list[Callable[[Outcome], object]] = []
        self.outcome: Outcome | None = None

    # The run's side

    def add(self, event: LiveEvent) -> None:
        series, text = split(event)
        with self._lock:
            if series is not None and series == self._series:
                self._texts.append(text)
            else:
                # Other processes learn of a run from its opening event, so nothing precedes that.
                after = self._log[-1].seq if self._log else self.seq_before_run + 1
                self._series, self._texts = series, [text]
                texts = None if series is None else self._texts
                self._groups.append(Group(self._count, after, event, texts))
            self._count += 1
            if self._wakers:
                self._wake()

    def add_durable(self, events: Sequence[DurableEvent]) -> None:
        with self._lock:
            self._log += events
            self._counts += [self._count] * len(events)
            self._series = None
            self._wake()

    def end(self, outcome: Outcome) -> None:
        """Record the outcome, unless there is one. Readers get it after the `on_end` callbacks."""
        with self._lock:
            if self._ending:
                return
            self._ending, callbacks, self._on_end = _without_traceback(outcome), self._on_end, []
        try:
            for callback in callbacks:
                callback(outcome)
        finally:
            with self._lock:
                self.outcome = self._ending
                self._wake()

    def _wake(self) -> None:
        while self._wakers:
            self._wakers.pop()()

    # The readers' side

    def on_end(self, callback: Callable[[Outcome], object]) -> None:
        """Have the thread that ends the run call this with the outcome. It must not block."""
        with self._lock:
            if self._ending is None:
                return self._on_end.append(callback)
        callback(self._ending)

    def since(self, count: int) -> list[Group]:
        """Copies of what came after the first `count` live events, as far as it is kept."""
        groups = []
        with self._lock:
            for group in reversed(self._groups):
                if group.stop <= count:
                    break
                groups.append(group.since(count))
        return groups[::-1]

    def read(self, cursor: Cursor, wake: Wake) -> list[Entry]:
        """The next entries after `cursor`. `wake` is called, now or later, if there are more."""
        run_id, seq, live = cursor
        entries: list[Entry] = []
        room = PIECE
        with self._lock:
            log, counts, groups = self._log, self._counts, self._groups
            index = bisect_right(log, seq, key=_SEQ)
            live = max(self._count if live is None else live, counts[index - 1] if index else 0)
            while room > 0:
                item: Event | Group
                if live < (until := counts[index] if index < len(log) else self._count):
                    group = groups[-1]
                    if live < group.start:
                        group = groups[bisect_right(groups, live, key=_STOP)]
                    if live < group.start:
                        item = LiveGap(dropped=min(group.start, until) - live)
                        live += item.dropped
                    else:
                        item = group.since(live, room)
                        live = item.stop
                        room -= live - item.start
                elif index < len(log):
                    item = log[index]
                    seq, index, room = item.seq, index + 1, room - 1
                else:
                    if self.outcome:
                        entries.append((self.outcome, Cursor(run_id, seq, None)))
                    else:
                        self._wakers.add(wake)
                    return entries
                entries.append((item, Cursor(run_id, seq, live)))
        wake()
        return entries


def _without_traceback(outcome: Outcome) -> Outcome:
    """Drop a failure's traceback, which would keep the run's objects alive as long as the tape."""
    if not isinstance(outcome, Failed):
        return outcome
    error = outcome.cause
    if isinstance(error, AgentsError) and type(error).__module__ == AgentsError.__module__:
        return copy_with(outcome, cause=copy.copy(error))
    return copy_with(outcome, cause=error_named(type(error).__name__, ""))


def split(event: Any) -> tuple[object, str]:
    """Return the key of an event's group, or `None` if it cannot be grouped, and its text."""
    kind = type(event)
    if kind is Token or kind is ThinkingDelta:
        return (kind, event.task_id, event.attempt), event.text
    if kind is ToolCallArgumentsDelta:
        return (kind, event.task_id, event.call_id), event.delta_json
    if kind is Nested:
        series, text = split(event.event)
        return series and (kind, series), text
    return None, ""


def with_text(event: Any, text: str) -> LiveEvent:
    """Copy an event with another text. `dataclasses.replace` would take ten times as long."""
    kind = type(event)
    copy: LiveEvent = object.__new__(kind)
    fields = copy.__dict__
    fields.update(event.__dict__)
    if kind is Nested:
        fields["event"] = with_text(event.event, text)
    else:
        fields["delta_json" if kind is ToolCallArgumentsDelta else "text"] = text
    return copy
