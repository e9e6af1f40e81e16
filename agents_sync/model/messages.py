"""A conversation, in a form that belongs to no provider.

These classes are stored as JSON, so their field names and `kind` tags are for ever.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from agents_sync.model.files import File

# A field with this mark is left out of JSON while it has its default value.
_OMIT_DEFAULT = {"omit_default": True}


@dataclass(frozen=True, slots=True)
class Text:
    text: str
    kind: Literal["text"] = field(default="text", repr=False, kw_only=True)


@dataclass(frozen=True, slots=True)
class Thinking:
    """A model's reasoning.

    `provider_data` is JSON that a provider wants back, such as a signature. It is keyed by
    protocol, so a client resends only what is its own.
    """

    text: str
    provider_data: dict[str, Any] | None = None
    kind: Literal["thinking"] = field(default="thinking", repr=False, kw_only=True)


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call as the model wrote it: `arguments` is text, and may not be valid JSON."""

    id: str
    name: str
    arguments: str = "{}"
    provider_data: dict[str, Any] | None = None
    kind: Literal["tool_call"] = field(default="tool_call", repr=False, kw_only=True)


@dataclass(frozen=True, slots=True)
class ToolResult:
    """What the model is told of a call: its text, and any `files` that the tool returned."""

    call_id: str
    name: str
    content: str
    is_error: bool = False
    files: tuple[File, ...] = field(default=(), metadata=_OMIT_DEFAULT)
    kind: Literal["tool_result"] = field(default="tool_result", repr=False, kw_only=True)

    def __post_init__(self) -> None:
        if type(self.files) is not tuple:
            object.__setattr__(self, "files", tuple(self.files))


Part = Text | Thinking | ToolCall | ToolResult | File


@dataclass(frozen=True, slots=True)
class Message:
    """One message. A "tool" message holds one `ToolResult`.

    `agent` names the agent that has the conversation once this message is said. `stopped` marks
    the text of an answer that was cancelled; a model reads it as ordinary assistant text.
    """

    role: Literal["user", "assistant", "tool"]
    content: tuple[Part, ...]
    agent: str | None = field(default=None, compare=False)
    stopped: bool = field(default=False, metadata=_OMIT_DEFAULT)

    @classmethod
    def user(cls, text: str, files: Iterable[File] = ()) -> "Message":
        return cls("user", (Text(text), *files))

    @classmethod
    def assistant(cls, text: str) -> "Message":
        return cls("assistant", (Text(text),))

    @property
    def text(self) -> str:
        return "".join([part.text for part in self.content if isinstance(part, Text)])

    @property
    def thinking(self) -> str:
        return "".join([part.text for part in self.content if isinstance(part, Thinking)])

    @property
    def files(self) -> tuple[File, ...]:
        """The files attached to this message. Those of a tool are on its `ToolResult`."""
        return tuple([part for part in self.content if isinstance(part, File)])

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return tuple([part for part in self.content if isinstance(part, ToolCall)])

    @property
    def tool_results(self) -> tuple[ToolResult, ...]:
        return tuple([part for part in self.content if isinstance(part, ToolResult)])


_UNFINISHED = "The turn ended before this call had a result. It may or may not have run."


def well_formed(messages: Iterable[Message]) -> tuple[Message, ...]:
    """The conversation with exactly one result after each call, in call order.

    Every provider demands that. A call that has no result gets an error in its place, and a
    result that has no call is left out.
    """
    exchanges: list[tuple[Message, dict[str, Message]]] = []
    for message in messages:
        if message.role != "tool":
            exchanges.append((message, {}))
        elif exchanges:
            for result in message.tool_results:
                exchanges[-1][1][result.call_id] = replace(message, content=(result,))
    formed = []
    for message, results in exchanges:
        formed.append(message)
        for call in message.tool_calls:
            missing = ToolResult(call.id, call.name, _UNFINISHED, is_error=True)
            formed.append(results.get(call.id) or Message("tool", (missing,)))
    return tuple(formed)
