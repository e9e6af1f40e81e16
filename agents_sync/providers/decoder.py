"""What the three decoders share. A decoder is pure: frames go in, and chunks come out."""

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
    ToolCall,
)
from agents_sync.model.chunks import new_call_id
from agents_sync.providers.faults import cut_short, malformed
from agents_sync.providers.framing import DONE, Frames


@dataclass(slots=True)
class Call:
    """A tool call in the making. It has an `id` once it has been announced."""

    id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    provider_data: dict[str, Any] | None = None

    def whole(self) -> ToolCall:
        return ToolCall(self.id, self.name, "".join(self.pieces), self.provider_data)


class Decoder(ABC):
    """Decodes one reply from `server`, the host whose name marks what only it may get back."""

    json_lines: ClassVar[bool] = False

    def __init__(self, server: str = "") -> None:
        self.server = server
        self.ended = False  # The end marker has come, so nothing more is read.
        self.reason: FinishReason | None = None  # Without one, the reply is not whole.
        self.usage: Usage | None = None
        self._calls: dict[str, Call] = {}

    @abstractmethod
    def feed(self, frame: dict[str, Any]) -> Iterator[LlmChunk]:
        """Take a frame. One of the wrong shape may raise what Python raises for it."""

    @abstractmethod
    def content(self) -> Iterator[Part]:
        """The parts of the whole reply."""

    def flush(self) -> Iterable[LlmChunk]:
        """Chunks that were held back for a frame that never came."""
        return ()

    def decode(self, reads: Iterable[bytes]) -> Iterator[LlmChunk]:
        """Any bytes give chunks, an `EndChunk` last, or a `ProviderError`."""
        try:
            for frame in Frames(reads, json_lines=self.json_lines):
                if frame is DONE:
                    self.ended = True
                else:
                    yield from self.feed(frame)
                if self.ended:
                    break
            yield from self.finish()
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise malformed(f"JSON of an unexpected shape ({error})") from None

    def start(self, call: Call, wanted_id: Any) -> CallStartedChunk:
        """Announce a call, under the server's id if that is usable and new to this reply."""
        usable = isinstance(wanted_id, str) and wanted_id and wanted_id not in self._calls
        call.id = wanted_id if usable else new_call_id()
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
        yield EndChunk(self.usage, reason, tuple(self.content()))


def string(value: Any) -> str:
    """A field that must be a string or null."""
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    raise TypeError(f"{type(value).__name__} in place of a string")


def count(value: Any) -> int:
    """A token count. A bad one is not worth losing the reply for."""
    return int(value) if isinstance(value, int | float) and 0 < value < 2**53 else 0


def arguments_text(value: Any) -> str:
    """Arguments as text, whether the server sent text or an object."""
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)
