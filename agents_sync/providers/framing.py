"""From the reads of a body to its JSON frames, whether it is SSE, JSON lines or one document."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from pydantic_core import from_json
from sseclient import SSEClient

from agents_sync.providers.faults import Fault, cut_short, malformed, page_summary, reported

MAX_EVENT_BYTES = 16 * 2**20
MAX_REPLY_BYTES = 128 * 2**20
MAX_NESTING = 200  # The JSON parser's own limit.

DONE = object()  # The frame that stands for `data: [DONE]`.

_ERROR_FIELD = re.compile(rb"(?<![^\r\n])error:")
_INDENTED_JSON = re.compile(rb"[{\[]\s*[\r\n]")
_HIGH, _LOW = r"\\u[dD][89abAB][0-9a-fA-F]{2}", r"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_SURROGATES = rf'(?P<sound>\\\\|{_HIGH}{_LOW})|(?P<last>{_HIGH}(?="))|(?P<first>(?<="){_LOW})'


class Frames:
    """The frames of one body. Servers mislabel bodies, so the first bytes decide the format."""

    def __init__(self, reads: Iterable[bytes], *, json_lines: bool) -> None:
        self._reads = reads
        self._json_lines = json_lines
        self._unframed = 0  # Bytes read since the last frame.
        self._half = ""  # The first half of a surrogate pair that ended a string.

    def __iter__(self) -> Iterator[Any]:
        blocks = self._whole_lines()
        for block in blocks:
            if first := block.removeprefix(b"\xef\xbb\xbf").lstrip():
                break
        else:
            raise cut_short()
        body = chain([first], blocks)
        if first.startswith(b"<"):
            raise malformed(page_summary(first.decode(errors="replace")))
        if not first.startswith((b"{", b"[")):
            return self._events(body, first)
        if self._json_lines and not _INDENTED_JSON.match(first):
            return self._lines(body)
        document = self._parse(b"".join(body).decode(errors="replace"))
        if isinstance(document, list) and len(document) == 1:  # Gemini wraps errors so.
            document = document[0]
        return iter([document])

    def _whole_lines(self) -> Iterator[bytes]:
        """The body in blocks that end where a line does, within the limits."""
        total = 0
        partial: list[bytes] = []
        for data in self._reads:
            total += len(data)
            self._unframed += len(data)
            if self._unframed > MAX_EVENT_BYTES:
                raise Fault(f"sent an event over the limit of {MAX_EVENT_BYTES >> 20} MiB")
            if total > MAX_REPLY_BYTES:
                what = f"sent a reply over the limit of {MAX_REPLY_BYTES >> 20} MiB"
                raise Fault(what, remedy="Set max_tokens to bound it.")
            if end := max(data.rfind(b"\n"), data.rfind(b"\r")) + 1:
                yield b"".join([*partial, data[:end]])
                partial.clear()
            if end < len(data):
                partial.append(data[end:])
        yield b"".join(partial)

    def _events(self, blocks: Iterable[bytes], first: bytes) -> Iterator[Any]:
        # Some llama.cpp builds report failure in a field named `error`, which SSE ignores.
        standard = (
            _ERROR_FIELD.sub(b"event: error\ndata:", block) if b"error:" in block else block
            for block in blocks
        )
        event = None
        for event in SSEClient(standard).events():
            self._unframed = 0
            data = event.data
            if event.event == "error":
                raise reported(self._parse(data) if data.startswith("{") else data)
            if data.startswith("{"):
                yield self._parse(data)
            elif data.strip() == "[DONE]":
                yield DONE
            elif data.strip() and event.event == "message":  # Named events may be mere pings.
                yield self._parse(data)
        if event is None and not first.startswith((b":", b"data", b"event", b"id", b"retry")):
            raise malformed(first.decode(errors="replace"))

    def _lines(self, blocks: Iterable[bytes]) -> Iterator[Any]:
        for block in blocks:
            for line in block.decode(errors="replace").split("\n"):
                if line and not line.isspace():
                    self._unframed = 0
                    yield self._parse(line)

    def _parse(self, text: str) -> Any:
        try:
            return from_json(text)
        except ValueError:
            mended = self._mend_surrogates(text)
        try:
            return from_json(mended)
        except ValueError as error:
            if "recursion limit" in str(error):
                raise Fault(f"sent JSON nested over the limit of {MAX_NESTING} levels") from None
            raise cut_short() if "EOF" in str(error) else malformed(text) from None

    def _mend_surrogates(self, text: str) -> str:
        """Rejoin a pair that the server split between frames, and replace other lone halves."""
        earlier, self._half = self._half, ""

        def mend(match: re.Match[str]) -> str:
            if match["last"]:
                self._half = match[0]
                return ""
            if match["first"] and earlier:
                return earlier + match[0]
            return match["sound"] or "\ufffd"

        return re.sub(f"{_SURROGATES}|{_HIGH}|{_LOW}", mend, text)
