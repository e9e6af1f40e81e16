"""A frame is an event as a browser may see it, with the id by which the browser can come back."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from agents_sync.codec import encode
from agents_sync.errors import InputError
from agents_sync.events import LiveGap, Pending

Json = dict[str, Any]

_ID = re.compile(r"([0-9a-z]{1,64})-([0-9]{1,18})-(?:end|([0-9]{1,18})(?:_([0-9]{1,18}))?)")


class Cursor(NamedTuple):
    """A frame's id: its run, the last durable `seq` up to it, and its place in the run's window.

    `position` is 0 in a frame that did not come from a window, and `None` in the outcome. `live`
    counts the run's live events since `seq`, if that is known. It is the same in every process.
    """

    run_id: str
    seq: int
    position: int | None
    live: int | None = None

    def __str__(self) -> str:
        text = f"{self.run_id}-{self.seq}-{'end' if self.position is None else self.position}"
        return text if self.live is None else f"{text}_{self.live}"

    @classmethod
    def parse(cls, header: str | None) -> Self | None:
        if not (text := (header or "").strip()):
            return None
        if not (found := _ID.fullmatch(text)):
            raise InputError("Last-Event-ID is not the id of a frame. Send one, or omit it.")
        position, live = [int(each) if each else None for each in found.groups()[2:]]
        return cls(found[1], int(found[2]), position, live)


class Frame(NamedTuple):
    """Many responses may share one, so nothing may change its `data`."""

    data: Json
    cursor: Cursor | None = None
    #: What a suspended run waits for, so that each response can ask who may answer it.
    pending: Sequence[Pending] = ()


def gap(dropped: int | None) -> Frame:
    """`dropped` is `None` where nobody has counted."""
    return Frame({"type": LiveGap.name, "version": LiveGap.version, "dropped": dropped})


def server_sent(data: Json, cursor: Cursor | None = None) -> str:
    """The JSON is one line of ASCII, so no text can break out of it.

    There is no `event:` line: a user's event named "error" or "open" would pass for
    EventSource's own.
    """
    line = f"data: {encode(data)}\n\n"
    return f"id: {cursor}\n{line}" if cursor else line


class Encoder:
    """Turns one response's frames into bytes. A subclass speaks another protocol."""

    def blocks(self, frames: Sequence[Frame]) -> bool:
        """Whether encoding these may wait on the store or the application."""
        return False

    def encode(self, frames: Sequence[Frame]) -> bytes:
        return "".join([server_sent(frame.data, frame.cursor) for frame in frames]).encode()
