"""Server-sent events, and the ids by which a browser says where it left off."""

import re
from typing import NamedTuple, Self

from agents_sync.codec import encode
from agents_sync.events import LiveGap
from agents_sync.web.replies import Refusal
from agents_sync.web.reveal import Json

_ID = re.compile(r"([0-9a-z]{1,64})-([0-9]{1,18})-([0-9]{1,18}|end)")


class Cursor(NamedTuple):
    """A frame's id: its run, the last durable `seq` up to it, and its place in the run's window.

    `position` is 0 in a frame that was made from the store, and `None` in the outcome.
    """

    run_id: str
    seq: int
    position: int | None

    def __str__(self) -> str:
        return f"{self.run_id}-{self.seq}-{'end' if self.position is None else self.position}"

    @classmethod
    def parse(cls, header: str | None) -> Self | None:
        if not (text := (header or "").strip()):
            return None
        if not (found := _ID.fullmatch(text)):
            raise Refusal(
                400, "bad_request", "Last-Event-ID is not the id of a frame. Send one, or omit it."
            )
        run_id, seq, position = found.groups()
        return cls(run_id, int(seq), None if position == "end" else int(position))


def frame(data: Json, cursor: Cursor | None = None) -> bytes:
    """The JSON is one line of ASCII, so no text can break out of its frame.

    There is no `event:` line: a user's event named "error" or "open" would pass for
    EventSource's own.
    """
    line = f"data: {encode(data)}\n\n"
    return (f"id: {cursor}\n{line}" if cursor else line).encode()


def gap(dropped: int | None, cursor: Cursor | None = None) -> bytes:
    """`dropped` is `None` where nobody has counted."""
    return frame({"type": LiveGap.name, "version": LiveGap.version, "dropped": dropped}, cursor)
