"""What a run adds to its stream at one flush, as JSON: `[seq, [group, ...]]`.

`seq` is that of the run's latest durable event: every live event before that one has now been
sent. A group is `[start, after, event, texts]`, with the event as JSON text. Each entry can be read
without the others, and `start` shows a reader what it has missed, or has had already.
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

_parse = json.JSONDecoder().raw_decode


class Encoder:
    """Writes one run's entries. It writes the event that a model call's tokens share only once."""

    def __init__(self) -> None:
        self._shared: dict[object, str] = {}

    def entry(self, seq: int, groups: Sequence[Group]) -> str:
        """A slow stream has an entry for each token, so this is quicker than `json.dumps`."""
        written = []
        for group in groups:
            try:
                texts = (
                    "null" if group.texts is None else f"[{','.join(map(_quoted, group.texts))}]"
                )
                written.append(f"[{group.start},{group.after},{self._event(group)},{texts}]")
            except (ValueError, TypeError, RecursionError):  # Its followers get a gap.
                continue
        return f"[{seq},[{','.join(written)}]]"

    def _event(self, group: Group) -> str:
        if group.texts is None:
            return _quoted(group.event.to_json())
        series, _ = split(group.event)
        if series not in self._shared:
            self._shared[series] = _quoted(with_text(group.event, "").to_json())
        return self._shared[series]


def decode(entry: str) -> tuple[int, list[Group]]:
    """Raises if this is no entry, or has an event of a newer release."""
    seq, groups = _parse(entry)[0]
    return int(seq), [
        Group(int(start), int(after), (_read if texts is None else _read_shared)(event), texts)
        for start, after, event, texts in groups
    ]


def _read(text: str) -> LiveEvent:
    return cast(LiveEvent, Event.from_json(text))


# These hold no text, so nothing that is erased stays here.
_read_shared = lru_cache(maxsize=4096)(_read)
