"""The text and reasoning parts of one streamed message, and the steps that they are in."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

from agents_sync.web.sse.frames import Json

# Version 6 of the SDK cannot take a part back, so a part that is no longer true is marked.
_DISCARDED = {"providerMetadata": {"agents_sync": {"discarded": True}}}


@dataclass
class _ModelCall:
    #: The ids of its open parts, by their kind.
    parts: dict[str, str] = field(default_factory=dict)
    text: list[str] = field(default_factory=list)
    completed: bool = False


class Texts:
    """Tracks a message's open text parts. Its methods yield the chunks that open and end them.

    A text that may be the answer stays open, since a guardrail can still change or block it.
    """

    def __init__(self) -> None:
        self._calls: dict[str, _ModelCall] = {}
        self._ids = map(str, count())
        self._in_step = False

    def new_step(self) -> Iterator[Json]:
        """Begin a step, unless a model call is going on. A step makes the SDK forget open parts."""
        if all(call.completed for call in self._calls.values()):
            yield from self.finish()
            self._in_step = True
            yield {"type": "start-step"}

    def finish(self, *, discard: bool = False) -> Iterator[Json]:
        for task_id in list(self._calls):
            yield from self.close(task_id, discard=discard)
        if self._in_step:
            self._in_step = False
            yield {"type": "finish-step"}

    def begin(self, task_id: str) -> None:
        self._calls[task_id] = _ModelCall()

    def add(self, task_id: str, kind: str, text: str) -> Iterator[Json]:
        """Add text to a model call. If the call's start was missed, it is sent whole later."""
        if call := self._calls.get(task_id):
            if kind not in call.parts:
                yield from _end(call, "reasoning")
                call.parts[kind] = next(self._ids)
                yield {"type": f"{kind}-start", "id": call.parts[kind]}
            if kind == "text":
                call.text.append(text)
            yield {"type": f"{kind}-delta", "id": call.parts[kind], "delta": text}

    def complete(self, task_id: str) -> bool:
        """Mark a model call as complete, and return whether all of its text has been sent."""
        if call := self._calls.get(task_id):
            call.completed = True
        return call is not None

    def close(self, task_id: str, *, discard: bool = False) -> Iterator[Json]:
        if call := self._calls.pop(task_id, None):
            for kind in list(call.parts):
                yield from _end(call, kind, discard=discard)

    def discard_unfinished(self) -> Iterator[Json]:
        for task_id in [id for id, call in self._calls.items() if not call.completed]:
            yield from self.close(task_id, discard=True)

    def whole(self, kind: str, text: str) -> Iterator[Json]:
        if text:
            id = next(self._ids)
            yield {"type": f"{kind}-start", "id": id}
            yield {"type": f"{kind}-delta", "id": id, "delta": text}
            yield {"type": f"{kind}-end", "id": id}

    @property
    def open_texts(self) -> list[str]:
        return ["".join(call.text).strip() for call in self._calls.values() if call.text]


def _end(call: _ModelCall, kind: str, *, discard: bool = False) -> Iterator[Json]:
    if id := call.parts.pop(kind, None):
        yield {"type": f"{kind}-end", "id": id, **(_DISCARDED if discard else {})}
