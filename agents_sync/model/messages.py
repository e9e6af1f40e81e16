"""A conversation, in a form that belongs to no provider.

These classes are stored as JSON, so their field names and `kind` tags are for ever.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from agents_sync.model.files import File

# A field with this mark is left out of JSON while it has its default value.
_OMIT_DEFAULT = {"omit_default": True}


@dataclass(frozen=True, slots=True)
class Text:
    """`provider_data` is as on `Thinking`."""

    text: str
    provider_data: dict[str, Any] | None = field(
        default=None, repr=False, compare=False, kw_only=True, metadata=_OMIT_DEFAULT
    )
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


def pair_results(calls: Sequence[ToolCall], results: Sequence[ToolResult]) -> list[ToolResult]:
    """Exactly one result for each call, in call order, as every provider demands.

    A call that has no result gets an error in its place, and a result that has no call is left
    out. Calls that share an id take that id's last results, in order.
    """
    if len(calls) == len(results) == 1 and calls[0].id == results[0].call_id:
        return [results[0]]
    by_id: dict[str, list[ToolResult]] = {}
    for result in results:
        by_id.setdefault(result.call_id, []).append(result)
    wanted = Counter([call.id for call in calls])
    waiting = {call_id: iter(by_id.get(call_id, [])[-n:]) for call_id, n in wanted.items()}
    return [
        next(waiting[call.id], None) or ToolResult(call.id, call.name, _UNFINISHED, is_error=True)
        for call in calls
    ]


def well_formed(messages: Iterable[Message]) -> tuple[Message, ...]:
    """The conversation with each call followed by one "tool" message, as `pair_results` says."""
    exchanges: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if message.role != "tool":
            exchanges.append((message, []))
        elif exchanges:
            exchanges[-1][1].append(message)
    formed = []
    for message, answers in exchanges:
        formed.append(message)
        if calls := message.tool_calls:
            agents = {id(result): each.agent for each in answers for result in each.tool_results}
            results = [result for each in answers for result in each.tool_results]
            for result in pair_results(calls, results):
                formed.append(Message("tool", (result,), agents.get(id(result))))
    return tuple(formed)
