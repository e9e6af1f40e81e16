"""What all the decoders share. A decoder is pure: frames go in, and chunks come out."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

from agents_sync.events import Usage
from agents_sync.model import (
    ArgumentsChunk,
    CallFinishedChunk,
    CallStartedChunk,
    EndChunk,
    FinishReason,
    LlmChunk,
    Part,
    Source,
    ToolCall,
)
from agents_sync.model.chunks import CallIds
from agents_sync.providers.faults import Fault, cut_short, malformed
from agents_sync.providers.http.framing import DONE, Frames, WrittenNumber
from agents_sync.providers.text_filters import with_think_block


@dataclass(slots=True, eq=False, repr=False)
class PartialCall:
    """A tool call that is still arriving. It has an `id` once it has been announced."""

    id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    provider_data: dict[str, Any] | None = None

    def whole(self) -> ToolCall:
        return ToolCall(self.id, self.name, "".join(self.pieces), self.provider_data)


class Decoder(ABC):
    """Decodes one reply from the host `server`."""

    #: The key under which its parts keep their `provider_data`.
    protocol: ClassVar[str]
    json_lines: ClassVar[bool] = False
    #: The reply that is being read. Arguments that come as an object are taken `as_written`.
    frames: Frames

    def __init__(self, server: str = "") -> None:
        self.server = server
        self.ended = False  # The end marker has come, so nothing more is read.
        self.reason: FinishReason | None = None  # Without one, the reply is not whole.
        self.detail = ""  # The server's own words for why the reply ended.
        self.usage: Usage | None = None
        self._cited: dict[str, Source] = {}
        self._response_id = self._model = ""
        self._ids = CallIds()
        self._calls: dict[str, PartialCall] = {}

    @abstractmethod
    def feed(self, frame: dict[str, Any]) -> Iterator[LlmChunk]:
        """Yield a frame's chunks. A malformed frame may just raise `KeyError` or the like."""

    @abstractmethod
    def content(self) -> Iterator[Part]:
        """The parts of the whole reply."""

    def flush(self) -> Iterable[LlmChunk]:
        """Chunks that were held back for a frame that never came."""
        return ()

    def recover(self, fault: Fault) -> Iterable[LlmChunk]:
        """The rest of the reply, if this error holds it. Otherwise, raise the error."""
        raise fault

    def decode(self, reads: Iterable[bytes]) -> Iterator[LlmChunk]:
        """Yield the body's chunks, an `EndChunk` last. A bad body raises `ProviderError`."""
        return with_think_block(self._chunks(reads))

    def _chunks(self, reads: Iterable[bytes]) -> Iterator[LlmChunk]:
        self.frames = Frames(reads, json_lines=self.json_lines)
        try:
            try:
                for frame in self.frames:
                    if frame is DONE:
                        self.ended = True
                    else:
                        yield from self.feed(frame)
                    if self.ended:
                        break
            except Fault as fault:
                yield from self.recover(fault)
            yield from self.finish()
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise malformed(f"JSON of an unexpected shape ({error})") from None

    def _own(self, data: dict[str, Any]) -> dict[str, Any]:
        """A part's `provider_data`, marked so that only this server is sent it again."""
        return {self.protocol: {"server": self.server, **data}}

    def identify(self, reply: dict[str, Any]) -> None:
        """Note the reply's id, and the exact model that wrote it."""
        response_id, model = reply.get("id"), reply.get("model")
        self._response_id = response_id[:200] if isinstance(response_id, str) else ""
        self._model = model[:200] if isinstance(model, str) else ""

    def cite(self, citation: dict[str, Any]) -> None:
        """Note a page that the reply cites. Each page is one source, with its first quotation."""
        if source := source_in(citation):
            self._cited.setdefault(citation["url"], source)

    def start(self, call: PartialCall, wanted_id: Any) -> CallStartedChunk:
        """Announce a call, under the server's id if that is usable and new to this reply."""
        call.id = self._ids.start(wanted_id if isinstance(wanted_id, str) else "")
        self._calls[call.id] = call
        return CallStartedChunk(call.id, call.name)

    def finish(self) -> Iterator[LlmChunk]:
        # Calls finish only here, so none comes out of a reply that later fails.
        if self.reason is None:
            raise cut_short()
        yield from self.flush()
        for call in self._calls.values():
            if not any(map(str.strip, call.pieces)):
                call.pieces.append("{}")
                yield ArgumentsChunk(call.id, "{}")
            yield CallFinishedChunk(call.whole())
        reason = self.reason
        if reason in ("stop", "tool_calls"):
            reason = "tool_calls" if self._calls else "stop"
        yield EndChunk(
            self.usage,
            reason,
            tuple(self.content()),
            finish_detail=self.detail,
            id=self._response_id,
            model=self._model,
            sources=tuple(self._cited.values()),
        )


def source_in(page: dict[str, Any]) -> Source | None:
    """A search result or a citation as a source, if it is of a page on the web."""
    url = string(page.get("url"))
    return (
        Source(string(page.get("title")) or url, url, string(page.get("cited_text")))
        if url
        else None
    )


def string(value: Any) -> str:
    """A field that must be a string or null."""
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    raise TypeError(f"{type(value).__name__} in place of a string")


def count(value: Any) -> int:
    """A token count, or 0 if it is not one. A bad count must not fail the reply."""
    return int(value) if isinstance(value, int | float) and 0 < value < 2**53 else 0


def usage_from(
    prompt: int, output: int, cached: int = 0, reasoning: int = 0, written: int = 0
) -> Usage:
    """A `Usage` whose input includes the cached tokens, even if the server's count does not."""
    return Usage(max(prompt, cached + written), output, cached, reasoning, written)


def arguments_text(value: Any) -> str:
    """Arguments as text, whether the server sent text or an object."""
    if value is None or isinstance(value, str):
        return value or ""
    return _as_written(value)


def _as_written(value: Any) -> str:
    """JSON in which each number has all of its digits, so that a Decimal loses none."""
    if isinstance(value, dict):
        fields = [f"{_as_written(name)}: {_as_written(each)}" for name, each in value.items()]
        return f"{{{', '.join(fields)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_as_written, value))}]"
    return value.text if isinstance(value, WrittenNumber) else json.dumps(value, ensure_ascii=False)
