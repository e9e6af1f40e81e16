"""A model's reply, whole and in pieces, and the way from each form to the other."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import field, replace
from typing import Literal

from agents_sync.errors import OutputError, ProviderError
from agents_sync.events import Usage
from agents_sync.events.source import Source
from agents_sync.frozen import frozen
from agents_sync.model.messages import Message, Part, Text, Thinking, ToolCall

# "pause" asks for the reply to be sent back, so that the model can go on with it.
FinishReason = Literal["stop", "tool_calls", "length", "content_filter", "refusal", "pause"]


@frozen(slots=True)
class LlmResponse:
    """A whole reply.

    `finish_detail` is the provider's own account of a refusal or a filter. `id` and `model` are
    its names for the reply and for the exact model that wrote it. Each may be empty.
    `searches` are those that the provider ran for it.
    """

    message: Message
    usage: Usage | None = None
    finish_reason: FinishReason = "stop"
    finish_detail: str = field(default="", kw_only=True)
    id: str = field(default="", kw_only=True, compare=False)
    model: str = field(default="", kw_only=True, compare=False)
    searches: "tuple[SearchFinishedChunk, ...]" = field(default=(), kw_only=True)


@frozen(slots=True)
class TextChunk:
    """A piece of the reply's text."""

    text: str


@frozen(slots=True)
class ThinkingChunk:
    """A piece of the model's reasoning."""

    text: str


@frozen(slots=True)
class CallStartedChunk:
    """A tool call begins. Its id must be unique in the reply."""

    call_id: str
    name: str


@frozen(slots=True)
class ArgumentsChunk:
    """A piece of the JSON text of a tool call's arguments."""

    call_id: str
    delta_json: str


@frozen(slots=True)
class CallFinishedChunk:
    """A tool call's arguments are complete."""

    call: ToolCall


@frozen(slots=True)
class SearchStartedChunk:
    """The provider begins a web search. Its `query` is empty if that is not yet known."""

    search_id: str
    query: str = ""


@frozen(slots=True)
class SearchFinishedChunk:
    """A web search has its `results`, if the provider lists them, or else an `error`."""

    search_id: str
    query: str = ""
    results: tuple[Source, ...] = ()
    error: str = ""


@frozen(slots=True)
class EndChunk:
    """The last chunk of a whole reply.

    `content` replaces what the other chunks add up to. Give it when the reply has more than
    they can say, such as signed thinking or an order of blocks. `sources` are what the reply cites.
    The other fields are as on `LlmResponse`.
    """

    usage: Usage | None = None
    finish_reason: FinishReason = "stop"
    content: tuple[Part, ...] | None = None
    finish_detail: str = field(default="", kw_only=True)
    id: str = field(default="", kw_only=True, compare=False)
    model: str = field(default="", kw_only=True, compare=False)
    sources: tuple[Source, ...] = field(default=(), kw_only=True)


LlmChunk = (
    TextChunk
    | ThinkingChunk
    | CallStartedChunk
    | ArgumentsChunk
    | CallFinishedChunk
    | SearchStartedChunk
    | SearchFinishedChunk
    | EndChunk
)


def new_call_id() -> str:
    return f"call_{os.urandom(8).hex()}"


class CallIds:
    """Gives each call of one reply an id of its own, if it has none or shares one."""

    def __init__(self) -> None:
        self._taken = {""}
        self._started: dict[str, list[str]] = {}  # by the id that the calls came with

    def start(self, given: str) -> str:
        """The id for a call that begins in a stream."""
        unique = self._unique(given)
        self._started.setdefault(given, []).append(unique)
        return unique

    def latest(self, given: str) -> str:
        """The id for a piece of a call's arguments."""
        return self._started.get(given, [given])[-1]

    def apply(self, response: LlmResponse) -> LlmResponse:
        """The whole reply, its calls under the ids that they were started with."""
        if not response.message.tool_calls:
            return response
        content = []
        for part in response.message.content:
            if isinstance(part, ToolCall):
                started = self._started.get(part.id)
                id = started.pop(0) if started else self._unique(part.id)
                part = part if id == part.id else replace(part, id=id)
            content.append(part)
        if tuple(content) == response.message.content:
            return response
        return replace(response, message=replace(response.message, content=tuple(content)))

    def _unique(self, given: str) -> str:
        unique = new_call_id() if (given or "") in self._taken else given
        self._taken.add(unique)
        return unique


def with_call_ids(response: LlmResponse) -> LlmResponse:
    """A reply from a user's code, checked, and with an id for each call."""
    if not isinstance(response, LlmResponse) or not isinstance(response.message, Message):
        raise OutputError(
            "A model client or model middleware must return an LlmResponse that holds a Message, "
            f"as in LlmResponse(Message.assistant(text)). This {type(response).__name__} is not."
        )
    return CallIds().apply(checked(response))


def checked(response: LlmResponse) -> LlmResponse:
    for part in response.message.content:
        if isinstance(part, ToolCall):
            sound = isinstance(part.name, str) and isinstance(part.arguments, str)
        else:
            sound = isinstance(part, Text | Thinking) and isinstance(part.text, str)
        if not sound:
            raise OutputError(
                f"A model client's reply holds an unusable {type(part).__name__}. Its parts must "
                "be Text, Thinking or ToolCall, and a call's arguments JSON text, not a dict."
            )
    if not isinstance(response.usage, Usage | None):
        raise OutputError("A model client must report its usage as a Usage, or as None.")
    return response


def refusal_error(response: LlmResponse) -> ProviderError | None:
    """The error for a reply that the model refused to give, or that a filter stopped."""
    if response.finish_reason == "refusal":
        what = "The model's reply was a refusal"
    elif response.finish_reason == "content_filter":
        what = "The model's reply was stopped by the provider's content filter"
    else:
        return None
    detail = "".join(filter(str.isprintable, " ".join(response.finish_detail.split())))[:600]
    message = f"{what} ({detail})" if detail else what
    return ProviderError(f"{message}. Change the request, or the model.", kind="content_filter")


def to_chunks(response: LlmResponse) -> Iterator[LlmChunk]:
    """A whole reply as a stream: its text in one chunk, and each call in three."""
    message = with_call_ids(response).message
    if message.thinking:
        yield ThinkingChunk(message.thinking)
    for search in response.searches:
        yield SearchStartedChunk(search.search_id, search.query)
        yield search
    if message.text:
        yield TextChunk(message.text)
    for call in message.tool_calls:
        yield CallStartedChunk(call.id, call.name)
        yield ArgumentsChunk(call.id, call.arguments)
        yield CallFinishedChunk(call)
    yield EndChunk(
        response.usage,
        response.finish_reason,
        message.content,
        finish_detail=response.finish_detail,
        id=response.id,
        model=response.model,
        sources=message.sources,
    )


def from_chunks(chunks: Iterable[LlmChunk]) -> LlmResponse:
    """The reply that a stream adds up to. One with no `EndChunk` was cut short, and raises."""
    pieces = list(chunks)
    end = pieces[-1] if pieces else None
    if not isinstance(end, EndChunk):
        raise ProviderError("The model's stream ended before its reply did.", retryable=True)
    content = end.content
    if content is None:
        thinking = "".join([piece.text for piece in pieces if type(piece) is ThinkingChunk])
        text = "".join([piece.text for piece in pieces if type(piece) is TextChunk])
        content = (
            *([Thinking(thinking)] if thinking else []),
            *([Text(text)] if text else []),
            *[piece.call for piece in pieces if type(piece) is CallFinishedChunk],
        )
    return LlmResponse(
        Message("assistant", content, sources=end.sources),
        end.usage,
        end.finish_reason,
        finish_detail=end.finish_detail,
        id=end.id,
        model=end.model,
        searches=tuple([piece for piece in pieces if type(piece) is SearchFinishedChunk]),
    )
