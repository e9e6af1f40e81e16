"""A conversation, in a form that belongs to no provider.

These classes are stored as JSON, so their field names and `kind` tags must never change.
"""

import base64
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import field, fields, replace
from typing import Any, Literal

from agents_sync.codec.plain import fields_of, from_fields, omitted_if
from agents_sync.conversion import Content
from agents_sync.conversion.formats import MAX_FILE_BYTES, SENT_AS_BYTES
from agents_sync.errors import InputError
from agents_sync.events.live import ResultOutcome
from agents_sync.events.source import Source
from agents_sync.frozen import frozen
from agents_sync.model.files import File, restored

#: A key of `Thinking.provider_data`. It marks the result of a tool that the provider ran, such as
#: the pages of a web search, and gives its size. Compaction treats such a part as a file.
RESULT_TOKENS = "result_tokens"


@frozen(slots=True)
class Text:
    """A message's text.

    `provider_data` is as on `Thinking`.
    """

    text: str
    provider_data: dict[str, Any] | None = omitted_if(None, repr=False, compare=False, kw_only=True)
    kind: Literal["text"] = field(default="text", repr=False, kw_only=True)


@frozen(slots=True)
class Thinking:
    """A model's reasoning.

    `provider_data` is JSON that a provider wants back, such as a signature. It is keyed by
    protocol, so a client resends only what is its own.
    """

    text: str
    provider_data: dict[str, Any] | None = None
    kind: Literal["thinking"] = field(default="thinking", repr=False, kw_only=True)


@frozen(slots=True)
class ToolCall:
    """A call as the model wrote it: `arguments` is text, and may not be valid JSON."""

    id: str
    name: str
    arguments: str = "{}"
    provider_data: dict[str, Any] | None = None
    kind: Literal["tool_call"] = field(default="tool_call", repr=False, kw_only=True)


@frozen(slots=True)
class ToolResult:
    """How a tool call ended, and what it returned.

    `content` is the returned value as text or, if `is_error`, what went wrong. `note` is what only
    the model is told besides, such as that an approver changed the arguments. In a request, the
    agent has put the note at the start of `content`. `sources` are those that the model may cite.
    """

    call_id: str
    name: str
    content: str
    is_error: bool = False
    files: tuple[File, ...] = omitted_if(())
    outcome: ResultOutcome = omitted_if("succeeded", kw_only=True)
    note: str = omitted_if("", kw_only=True)
    sources: tuple[Source, ...] = omitted_if((), kw_only=True)
    #: Whether the tool returned other data than text, which `content` then holds as JSON.
    is_json: bool = omitted_if(False, kw_only=True, compare=False, repr=False)
    kind: Literal["tool_result"] = field(default="tool_result", repr=False, kw_only=True)

    def __post_init__(self) -> None:
        if type(self.files) is not tuple:
            object.__setattr__(self, "files", tuple(self.files))
        if self.outcome != "succeeded":
            object.__setattr__(self, "is_error", True)
        elif self.is_error:
            object.__setattr__(self, "outcome", "errored")

    @property
    def data(self) -> Any:
        """The returned value as plain data. It equals the call's `ToolCallFinished.result`."""
        return json.loads(self.content) if self.is_json else self.content


TurnEnding = Literal["failed", "stopped", "cut_off"]
Part = Text | Thinking | ToolCall | ToolResult | File


@frozen()
class Message:
    """One message. A "tool" message holds one `ToolResult`.

    `agent` names the agent that has the conversation once this message is said. `stopped` marks
    the text of an answer that was cancelled, which a model reads as ordinary assistant text.
    `refused` marks a query or a tool's result that the provider would not take. It is not resent.
    `sources` are what an assistant's message cites.

    `ending` is set on the last message of a turn that gave no whole answer. `by` names a person,
    other than the user, who wrote the message. A `hidden` one is from the application.

    A stored message has a lasting `id`, a Unix `time`, and the number of its `turn`, from 1.
    `rating` and `rating_comment` are what `Runtime.rate` was last given for it.
    """

    role: Literal["user", "assistant", "tool"]
    content: tuple[Part, ...]
    agent: str | None = field(default=None, compare=False)
    stopped: bool = omitted_if(False)
    refused: bool = omitted_if(False)
    sources: tuple[Source, ...] = omitted_if((), kw_only=True)
    ending: TurnEnding | None = omitted_if(None, kw_only=True, compare=False)
    by: str | None = omitted_if(None, kw_only=True)
    hidden: bool = omitted_if(False, kw_only=True)
    id: str = omitted_if("", kw_only=True, compare=False, repr=False)
    time: float = omitted_if(0.0, kw_only=True, compare=False, repr=False)
    turn: int = omitted_if(0, kw_only=True, compare=False, repr=False)
    rating: int | None = omitted_if(None, kw_only=True, compare=False, repr=False)
    rating_comment: str | None = omitted_if(None, kw_only=True, compare=False, repr=False)

    @classmethod
    def user(cls, text: str, files: Iterable[File] = ()) -> "Message":
        """A user's message, with any files that are attached to it."""
        return cls("user", (Text(text), *files))

    @classmethod
    def assistant(cls, text: str) -> "Message":
        """An assistant's message that has only text."""
        return cls("assistant", (Text(text),))

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON data, with any file's bytes in base64."""
        data: dict[str, Any] = json.loads(encode_with(self, _file_to_dict))
        return data

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "Message":
        """Read what `to_dict` or `dataclasses.asdict` gave, or `{"role": ..., "content": text}`."""
        try:
            if isinstance(data["content"], str):
                data = {**data, "content": [{"kind": "text", "text": data["content"]}]}
            return _checked(read_message(data, _file_from_dict))
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise InputError(f"This is not a message that to_dict() gave: {error!r}.") from error

    @property
    def text(self) -> str:
        """Its text parts, joined. Thinking is not included."""
        return "".join([part.text for part in self.content if isinstance(part, Text)])

    @property
    def thinking(self) -> str:
        """Its thinking parts, joined."""
        return "".join([part.text for part in self.content if isinstance(part, Thinking)])

    @property
    def files(self) -> tuple[File, ...]:
        """The files attached to this message. Those of a tool are on its `ToolResult`."""
        return tuple([part for part in self.content if isinstance(part, File)])

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        """The calls that an assistant's message asks for, in order."""
        return tuple([part for part in self.content if isinstance(part, ToolCall)])

    @property
    def tool_results(self) -> tuple[ToolResult, ...]:
        """The results that a tool message carries, in order."""
        return tuple([part for part in self.content if isinstance(part, ToolResult)])


#: Makes a `File` from its JSON form, which is not the same in a store as in `to_dict`.
FileReader = Callable[[Mapping[str, Any]], File]

_PARTS: dict[str, Any] = {
    "text": Text,
    "thinking": Thinking,
    "tool_call": ToolCall,
    "tool_result": ToolResult,
}


def encode_with(value: object, write_file: Callable[[File], object]) -> str:
    """Like `encode`, for a value that may have files in it."""

    def plain(part: object) -> object:
        return write_file(part) if isinstance(part, File) else fields_of(part)

    return json.dumps(value, separators=(",", ":"), default=plain)


def read_message(data: Mapping[str, Any], read_file: FileReader) -> Message:
    """Build a message from its JSON data. `decode` would be too slow for a long history."""
    parts = tuple([read_part(part, read_file) for part in data["content"]])
    sources = read_sources(data) if "sources" in data else ()
    return from_fields(Message, {**data, "content": parts, "sources": sources})


def read_part(data: Mapping[str, Any], read_file: FileReader) -> Any:
    if data["kind"] == "file":
        return read_file(data)
    if "files" in data:
        data = {**data, "files": tuple(map(read_file, data["files"]))}
    if "sources" in data:
        data = {**data, "sources": read_sources(data)}
    return from_fields(_PARTS[data["kind"]], data)


def read_sources(data: Mapping[str, Any]) -> tuple[Source, ...]:
    return tuple([from_fields(Source, each) for each in data["sources"]])


def map_files(message: Message, change: Callable[[File], File]) -> Message:
    if not files_in(message):
        return message

    def changed(part: Part) -> Part:
        if isinstance(part, ToolResult):
            return replace(part, files=tuple(map(change, part.files)))
        return change(part) if isinstance(part, File) else part

    return replace(message, content=tuple(map(changed, message.content)))


def has_files(messages: Iterable[Message]) -> bool:
    """Whether any of the messages has a file. Each turn asks this of its whole history."""
    for message in messages:
        for part in message.content:
            if type(part) is Text or type(part) is ToolCall:
                continue
            if part.files if type(part) is ToolResult else isinstance(part, File):
                return True
    return False


def files_in(message: Message) -> list[File]:
    """Return the files attached to a message, and those of its tool results."""
    files: list[File] = []
    for part in message.content:
        if type(part) is ToolResult:
            files += part.files
        elif type(part) is not Text and isinstance(part, File):
            files.append(part)
    return files


def _file_to_dict(file: File) -> dict[str, Any]:
    data = base64.b64encode(file.data).decode()
    read = {name: value for name in ("encoding", "markdown") if (value := getattr(file, name))}
    return {"data": data, "media_type": file.media_type, "name": file.name, **read, "kind": "file"}


def _file_from_dict(file: Mapping[str, Any]) -> File:
    data = file["data"]
    data = base64.b64decode(data, validate=True) if isinstance(data, str) else data
    content = Content(data, file["media_type"], *map(file.get, ("name", "encoding", "markdown")))
    is_valid = type(data) is bytes and 0 < len(data) <= MAX_FILE_BYTES
    is_valid = is_valid and all(isinstance(each, str | None) for each in content[1:])
    if is_valid and (content.markdown or content.media_type in SENT_AS_BYTES):
        return restored(content)  # Its conversion is not repeated.
    return File(data, content.media_type, content.name, encoding=content.encoding)


def _checked(message: Message) -> Message:
    if message.role not in ("user", "assistant", "tool"):
        raise InputError(
            f"A message's role is 'user', 'assistant' or 'tool', not {message.role!r}. "
            "A system prompt goes in the agent's prompt=."
        )
    for part in message.content:
        for each in fields(part):
            if each.type is str and not isinstance(getattr(part, each.name), str):
                raise TypeError(f"{each.name} must be text")
    return message
