"""A fake model for tests, which plays a script of replies."""

import json
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, get_args

from agents_sync.codec import jsonable
from agents_sync.errors import ConfigurationError, UsageError
from agents_sync.events import Usage
from agents_sync.model import (
    ArgumentsChunk,
    CallFinishedChunk,
    CallStartedChunk,
    EndChunk,
    LlmChunk,
    LlmRequest,
    LlmResponse,
    ModelClient,
    Price,
    TextChunk,
    ToolCall,
)
from agents_sync.model.chunks import from_chunks, new_call_id, to_chunks

_CHUNKS = get_args(LlmChunk)
_LOOK_SECONDS = 0.002

Piece = str | ToolCall | LlmChunk | float | threading.Event | BaseException | Callable[[], object]
Reply = str | ToolCall | LlmResponse | BaseException | Sequence[Piece]


def call(name: str, /, **arguments: Any) -> ToolCall:
    """A tool call for a script. It gets a new id each time that it is played."""
    return ToolCall("", name, json.dumps(jsonable(arguments)))


class ScriptedModel(ModelClient):
    """Plays one reply for each request, in order, and keeps the `requests`.

    A reply is text (streamed word by word), a `call(...)`, an `LlmResponse`, an exception to
    raise, or a list of pieces. A piece is text (one chunk), a call, a chunk, an exception,
    seconds to pause, a `threading.Event` to wait for, or a function to call at that point.
    Cancelling interrupts every wait.

    In place of a reply, a function of the request makes one. A script that is just one such
    function answers every request, which suits concurrent and resumed runs.
    `delay` is the pause before each piece, and `usage` is what each reply reports.
    """

    def __init__(
        self,
        *replies: Reply | Callable[[LlmRequest], Reply],
        delay: float = 0.0,
        usage: Usage | None = None,
        model: str = "scripted",
        price: Price | None = None,
    ) -> None:
        self.model = model
        self.price = price
        self.requests: list[LlmRequest] = []
        self._replies = replies
        self._delay = delay
        self._usage = usage
        self._lock = threading.RLock()  # Guards `requests`, so no two take the same reply.

    def chat(self, request: LlmRequest) -> LlmResponse:
        return from_chunks(self.chat_stream(request))

    def check_web_search(self) -> None:
        """Accept `WebSearch()`. A script plays a search as its chunks."""

    def chat_stream(self, request: LlmRequest) -> Iterator[LlmChunk]:
        finish: Literal["stop", "tool_calls"] = "stop"
        for piece in self._pieces(request):
            if self._delay:
                request.cancel.sleep(self._delay)
            if isinstance(piece, str):
                yield TextChunk(piece)
            elif isinstance(piece, ToolCall):
                finish, id = "tool_calls", piece.id or new_call_id()
                yield CallStartedChunk(id, piece.name)
                yield ArgumentsChunk(id, piece.arguments)
                yield CallFinishedChunk(replace(piece, id=id))
            elif isinstance(piece, _CHUNKS):
                yield piece
                if isinstance(piece, EndChunk):
                    return
            else:
                _act(piece, request)
        yield EndChunk(self._usage, finish)

    def _pieces(self, request: LlmRequest) -> Sequence[Any]:
        with self._lock:
            self.requests.append(request)
            index = len(self.requests) - 1
        if len(self._replies) == 1 and callable(self._replies[0]):
            index = 0
        if index >= len(self._replies):
            raise UsageError(
                f"This is request {index + 1}, but the script has only {len(self._replies)}. "
                "Add a reply, or give one function of the request."
            )
        reply = self._replies[index]
        if callable(reply):
            reply = reply(request)
        if isinstance(reply, str):
            return re.findall(r"\s*\S+\s*|\s+", reply)
        if isinstance(reply, LlmResponse):
            return list(to_chunks(reply))
        if isinstance(reply, list | tuple):
            return reply
        if not isinstance(reply, ToolCall | BaseException | threading.Event | LlmChunk):
            # A bare number is more likely a mistaken answer than a pause.
            raise _unplayable(reply)
        return [reply]


def _act(piece: object, request: LlmRequest) -> None:
    if isinstance(piece, BaseException):
        raise piece
    if isinstance(piece, int | float):
        request.cancel.sleep(piece)
    elif isinstance(piece, threading.Event):
        while not piece.wait(_LOOK_SECONDS):
            request.cancel.check()
    elif callable(piece) and not isinstance(piece, type):
        piece()
    else:
        raise _unplayable(piece)


def _unplayable(piece: object) -> ConfigurationError:
    return ConfigurationError(
        f"A script cannot play this {type(piece).__name__}. Give a typed answer as JSON text, "
        "and an exception as an instance."
    )
