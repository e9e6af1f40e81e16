"""What a run adds to its stream at one flush, as JSON: `[seq, [group, ...]]`.

`seq` is that of the run's latest durable event: every live event before that one has now been
sent. A group is `[start, after, event, texts]`, with the event as JSON text. Each entry can be read
without the others, and `start` shows a reader what it has missed, or has had already.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import cast

from agents_sync.codec import encode
from agents_sync.events import Event, LiveEvent
from agents_sync.runtime.delivery.tape import Group, split, with_text


class Encoder:
    """Writes one run's entries. It writes the event that a model call's tokens share only once."""

    def __init__(self) -> None:
        self._shared: dict[object, str] = {}

    def entry(self, seq: int, groups: Sequence[Group]) -> str:
        written = []
        for group in groups:
            with suppress(ValueError, TypeError, RecursionError):  # Its followers get a gap.
                written.append((group.start, group.after, self._event(group), group.texts))
        return encode([seq, written])

    def _event(self, group: Group) -> str:
        if group.texts is None:
            return group.event.to_json()
        series, _ = split(group.event)
        if series not in self._shared:
            self._shared[series] = with_text(group.event, "").to_json()
        return self._shared[series]


def decode(entry: str) -> tuple[int, list[Group]]:
    """Raises if this is no entry, or has an event of a newer release."""
    seq, groups = json.loads(entry)
    return int(seq), [
        Group(int(start), int(after), (_read if texts is None else _read_shared)(event), texts)
        for start, after, event, texts in groups
    ]


def _read(text: str) -> LiveEvent:
    return cast(LiveEvent, Event.from_json(text))


# These hold no text, so nothing that is erased stays here.
_read_shared = lru_cache(maxsize=4096)(_read)
