"""A frame is an event as a browser may see it, with the id by which the browser can come back."""

import re
from collections.abc import Sequence
from json.encoder import encode_basestring_ascii
from typing import Any, NamedTuple

from agents_sync.codec import encode
from agents_sync.errors import InputError
from agents_sync.events import Pending
from agents_sync.streaming import Cursor

Json = dict[str, Any]

_ID = re.compile(r"([0-9a-z]{1,64})-([0-9]{1,18})-(?:end|([0-9]{1,18}))")


class Frame(NamedTuple):
    """One frame or, if it has `texts`, a series of frames that differ only in their text."""

    data: Json
    #: The id of the frame, or of the last in the series.
    cursor: Cursor | None = None
    texts: Sequence[str] | None = None
    #: What a suspended run waits for, so that each response can ask who may answer it.
    pending: Sequence[Pending] = ()


def parse_id(header: str | None) -> Cursor | None:
    """The cursor in a Last-Event-ID header."""
    if not (text := (header or "").strip()):
        return None
    if not (found := _ID.fullmatch(text)):
        raise InputError("Last-Event-ID is not the id of a frame. Send one, or omit it.")
    return Cursor(found[1], int(found[2]), int(found[3]) if found[3] else None)


def server_sent(data: Json, cursor: Cursor | None = None) -> str:
    """One server-sent event. Its JSON is one line of ASCII, so no text can break out of it.

    There is no `event:` line: a user's event named "error" or "open" would pass for
    EventSource's own.
    """
    line = f"data: {encode(data)}\n\n"
    if cursor is None:
        return line
    run_id, seq, live = cursor
    return f"id: {run_id}-{seq}-{'end' if live is None else live}\n{line}"


class Encoder:
    """Turns one response's frames into bytes. A subclass speaks another protocol."""

    # The latest series, and its JSON up to the text. Nearly every frame is one more token of it.
    _series: Json | None = None
    _opening = ""

    def blocks(self, frames: Sequence[Frame]) -> bool:
        """Whether encoding these may wait on the store or the application."""
        return False

    def encode(self, frames: Sequence[Frame]) -> bytes:
        pieces = []
        for data, cursor, texts, _ in frames:
            if texts is None or cursor is None or cursor.live is None:
                pieces.append(server_sent(data, cursor))
                continue
            if data is not self._series:
                others = {name: value for name, value in data.items() if name != "text"}
                self._series, self._opening = data, f'\ndata: {encode(others)[:-1]},"text":'
            id, opening = f"id: {cursor.run_id}-{cursor.seq}-", self._opening
            for live, text in enumerate(texts, cursor.live - len(texts) + 1):
                pieces.append(f"{id}{live}{opening}{encode_basestring_ascii(text)}}}\n\n")
        return "".join(pieces).encode()
