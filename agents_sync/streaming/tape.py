"""A stored run's live events so far, for followers who join late or are in another process.

The tokens of one model call differ only in their text. So they are kept as one event and a list of
strings, which costs a pointer for each token, and is also how they cross to other processes.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from agents_sync.events import LiveEvent, Nested, ThinkingDelta, Token, ToolCallArgumentsDelta

#: A tape keeps this many of the latest groups. A late follower gets a `LiveGap` for the others.
GROUPS = 10_000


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

    def since(self, count: int) -> "Group":
        """A copy without the run's first `count` live events. `count` is below `stop`."""
        start = max(count, self.start)
        return Group(start, self.after, self.event, self.texts and self.texts[start - self.start :])

    def __iter__(self) -> Iterator[LiveEvent]:
        if self.texts is None:
            return iter((self.event,))
        return (with_text(self.event, text) for text in self.texts)


class Tape:
    """It has no lock of its own. Its run's broadcaster guards it."""

    def __init__(self, seq_before_run: int) -> None:
        #: How many live events it has been given.
        self.count = 0
        #: The `seq` of the latest durable event. Until there is one, of the run's opening event,
        #: which is how followers learn of the run.
        self._seq = seq_before_run + 1
        self._groups: deque[Group] = deque(maxlen=GROUPS)
        self._series: object = None
        self._texts: list[str] = []

    def add(self, event: LiveEvent) -> None:
        series, text = split(event)
        if series is None:
            self._groups.append(Group(self.count, self._seq, event, None))
        elif series == self._series:
            self._texts.append(text)
        else:
            self._texts = [text]
            self._groups.append(Group(self.count, self._seq, event, self._texts))
        self._series = series
        self.count += 1

    def mark(self, seq: int) -> None:
        """Note that a durable event comes here."""
        self._seq, self._series = seq, None

    def since(self, count: int) -> list[Group]:
        """Copies of what came after the first `count` live events, as far as it is kept."""
        groups = []
        for group in reversed(self._groups):
            if group.stop > count:
                groups.append(group.since(count))
            if group.start <= count:
                break
        return groups[::-1]


def split(event: Any) -> tuple[object, str]:
    """What an event shares with those that differ only in their text, or `None`; and its text."""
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
    """`dataclasses.replace` would take ten times as long."""
    kind = type(event)
    copy: LiveEvent = object.__new__(kind)
    fields = copy.__dict__
    fields.update(event.__dict__)
    if kind is Nested:
        fields["event"] = with_text(event.event, text)
    else:
        fields["delta_json" if kind is ToolCallArgumentsDelta else "text"] = text
    return copy
