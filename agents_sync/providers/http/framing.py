"""Splitting a response's body into JSON frames, whether it is SSE, JSON lines or one document."""

import json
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

_BOM = b"\xef\xbb\xbf"
_CR = ord("\r")  # Looking for a number in bytes is several times as fast as looking for bytes.
_BLANK_LINES = (b"\n\n", b"\n\r", b"\r\r")  # The second is the middle of CRLF CRLF.
_SSE_STARTS = (b":", b"data", b"event", b"id", b"retry", b"error:")
_PLAIN_EVENT = re.compile(rb"(?:event: (?!error)[\w.]+\n)?data: (\{.*)")
_ERROR_FIELD = re.compile(rb"(?<![^\r\n])error:")
_INDENTED_JSON = re.compile(rb"[{\[]\s*[\r\n]")
_HIGH, _LOW = r"\\u[dD][89abAB][0-9a-fA-F]{2}", r"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_SURROGATES = rf'(?P<sound>\\\\|{_HIGH}{_LOW})|(?P<last>{_HIGH}(?="))|(?P<first>(?<="){_LOW})'


class WrittenNumber(float):
    """A number that keeps the `text` it was written as, which may have more digits than a float."""

    text: str

    def __init__(self, text: str) -> None:
        self.text = text


class Frames:
    """The frames of one body. Servers mislabel bodies, so its first line decides the format."""

    def __init__(self, reads: Iterable[bytes], *, json_lines: bool) -> None:
        self._latest: bytes | str = ""
        self._reads = reads
        self._json_lines = json_lines
        self._unframed = 0  # Bytes read since the last frame ended.
        self._half = ""  # The first half of a surrogate pair that ended a string.

    def __iter__(self) -> Iterator[Any]:
        reads = self._within_limits()
        head = _first_line(reads)
        body = chain([head], reads)
        if not head:
            raise cut_short()
        if head.startswith(b"<"):
            raise malformed(page_summary(head.decode(errors="replace")))
        if not head.startswith((b"{", b"[")):
            return self._events(body, head)
        if self._json_lines and not _INDENTED_JSON.match(head):
            return self._lines(body)
        document = self._parse(b"".join(body))
        if isinstance(document, list) and len(document) == 1:  # Gemini wraps an error in a list.
            document = document[0]
        return iter([document])

    def as_written(self) -> Any:
        """The latest frame again, with each fraction as a `WrittenNumber`. This is slower."""
        frame = json.loads(self._latest, parse_float=WrittenNumber)
        return frame[0] if isinstance(frame, list) else frame

    def _within_limits(self) -> Iterator[bytes]:
        total = 0
        for data in self._reads:
            total += len(data)
            self._unframed += len(data)
            if self._unframed > MAX_EVENT_BYTES:
                raise Fault(f"sent an event over the limit of {MAX_EVENT_BYTES >> 20} MiB")
            if total > MAX_REPLY_BYTES:
                what = f"sent a reply over the limit of {MAX_REPLY_BYTES >> 20} MiB"
                raise Fault(what, remedy="Set max_tokens to bound it.")
            yield data

    def _bursts(self, reads: Iterable[bytes], ends: tuple[bytes, ...]) -> Iterator[bytes]:
        """Regroup the reads into pieces that each end in one of `ends`.

        The remainder comes last.
        """
        buffer = bytearray()
        for data in reads:
            if not buffer and data.endswith(ends):  # As nearly every read does.
                self._unframed = 0
                yield data
                continue
            start, end = max(len(buffer) - 1, 0), 0
            buffer += data
            for mark in ends:
                if (found := buffer.rfind(mark, start)) >= 0:
                    start = end = found + len(mark)
            if end:
                burst = bytes(buffer[:end])
                del buffer[:end]
                self._unframed = len(buffer)
                yield burst
        yield bytes(buffer)

    def _lines(self, reads: Iterable[bytes]) -> Iterator[Any]:
        for burst in self._bursts(reads, (b"\n",)):
            for line in burst.split(b"\n"):
                if line.strip():
                    yield self._parse(line)

    def _events(self, reads: Iterable[bytes], head: bytes) -> Iterator[Any]:
        framed = False
        for burst in self._bursts(reads, _BLANK_LINES):
            for text in burst.split(b"\n\n"):
                # An event that is one line of JSON needs no parser, which would double its cost.
                if (plain := _PLAIN_EVENT.fullmatch(text)) and _CR not in text:
                    framed = True
                    yield self._parse(plain[1])
                elif text == b"data: [DONE]":
                    framed = True
                    yield DONE
                elif text:
                    for frame in self._any_events(text):
                        framed = True
                        yield frame
        if not (framed or head.startswith(_SSE_STARTS)):
            raise malformed(head.decode(errors="replace"))

    def _any_events(self, text: bytes) -> Iterator[Any]:
        # Some llama.cpp builds report failure in a field named `error`, which SSE ignores.
        for event in SSEClient([_ERROR_FIELD.sub(b"event: error\ndata:", text)]).events():
            data = event.data.strip()
            if event.event == "error":
                raise reported(self._parse(data.encode()) if data.startswith("{") else data)
            if data == "[DONE]":
                yield DONE
            elif data.startswith("{") or (data and event.event == "message"):  # Else a ping.
                yield self._parse(data.encode())

    def _parse(self, data: bytes) -> Any:
        self._latest = data
        try:
            return from_json(data)
        except ValueError:
            text = self._latest = self._mend_surrogates(data.decode(errors="replace"))
        try:
            return from_json(text)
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


def _first_line(reads: Iterator[bytes]) -> bytes:
    """The body from its first visible byte to the end of that line, and maybe further."""
    head = bytearray()
    for data in reads:
        head += data
        if b"\n" in data or b"\r" in data:
            head = head.removeprefix(_BOM).lstrip()
            if b"\n" in head or b"\r" in head:
                break
    return bytes(head.removeprefix(_BOM).lstrip())
