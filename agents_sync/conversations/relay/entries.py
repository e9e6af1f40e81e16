"""What a run adds to its stream at one flush, as JSON: `[seq, [group, ...]]`.

`seq` is that of the run's latest durable event: every live event before that one has now been
sent. A group is `[start, after, event, texts]`, with the event as JSON text. Each entry can be read
without the others, and `start` shows a reader what it has missed, or has had already.

All runs share Redis, which is often the broker too. So an event that is over a limit is left out,
and its followers get a `LiveGap`.
"""

import json
from collections.abc import Sequence
from functools import lru_cache
from json.encoder import encode_basestring_ascii as _quoted
from typing import cast

from agents_sync.events import Event, LiveEvent
from agents_sync.streaming.tape import Group, split, with_text

#: A stream is kept up to this long after its latest entry, and this long after its run has ended.
RUNNING_SECONDS = 600
ENDED_SECONDS = 60

#: The limit on one event, or on one model call's text within one flush.
EVENT_BYTES = 2**20
#: The limit on one entry. Only a backlog comes near it, and then the oldest events are left out.
ENTRY_BYTES = 2 * EVENT_BYTES
#: The limit on all of a run's events of more than `_SMALL_BYTES`, counting each time one is sent.
RUN_BYTES = 16 * EVENT_BYTES
_SMALL_BYTES = 16 * 2**10

_parse = json.JSONDecoder().raw_decode


class Encoder:
    """Writes one run's entries. It writes the event that a model call's tokens share only once."""

    def __init__(self) -> None:
        self._shared: dict[object, str] = {}
        self._allowance = RUN_BYTES

    def entry(self, seq: int, groups: Sequence[Group]) -> str:
        """Write one entry. There may be one for each token, and `json.dumps` would be slower."""
        written, room = [], ENTRY_BYTES
        for group in reversed(groups):
            limit = min(EVENT_BYTES, room, max(self._allowance, _SMALL_BYTES))
            if text := self._group(group, limit):
                written.append(text)
                room -= len(text)
                if len(text) > _SMALL_BYTES:
                    self._allowance -= len(text)
        return f"[{seq},[{','.join(reversed(written))}]]"

    def _group(self, group: Group, limit: int) -> str | None:
        """The group as JSON, if it has such a form within `limit` bytes."""
        texts = group.texts
        if _is_over(group.event, limit) if texts is None else sum(map(len, texts)) > limit:
            return None
        try:
            listed = "null" if texts is None else f"[{','.join(map(_quoted, texts))}]"
            text = f"[{group.start},{group.after},{self._event(group)},{listed}]"
        except (ValueError, TypeError, RecursionError):
            return None
        return text if len(text) <= limit else None

    def _event(self, group: Group) -> str:
        if group.texts is None:
            return _quoted(group.event.to_json())
        series, _ = split(group.event)
        if series not in self._shared:
            self._shared[series] = _quoted(with_text(group.event, "").to_json())
        return self._shared[series]


def _is_over(event: LiveEvent, limit: int) -> bool:
    """Whether the event's JSON is sure to exceed `limit`. Writing it out would delay every run."""
    waiting: list[object] = [event]
    while waiting and limit >= 0:
        value = waiting.pop()
        if isinstance(value, Event):
            value = vars(value)
        if isinstance(value, str | list | dict):
            limit -= len(value)
            if limit >= 0 and not isinstance(value, str):
                waiting += value.values() if isinstance(value, dict) else value
    return limit < 0


def decode(entry: str) -> tuple[int, list[Group]]:
    """Parse an entry. Raises if it is malformed, or has an event of a newer release."""
    seq, groups = _parse(entry)[0]
    return int(seq), [
        Group(int(start), int(after), (_read if texts is None else _read_shared)(event), texts)
        for start, after, event, texts in groups
    ]


def _read(text: str) -> LiveEvent:
    return cast(LiveEvent, Event.from_json(text))


# These hold no text, so nothing that is erased stays here.
_read_shared = lru_cache(maxsize=4096)(_read)
